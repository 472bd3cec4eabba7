//! The `[[owner]]` entries of the config file.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;

use super::Settings;
use super::error::BadValue;
use super::file::Fault;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::owner::{BUILT_IN_CHAINS, Claim, Mode, Owner, Pattern, WriteProfile};
use crate::owners;

const CANARIES: [&str; 2] = [owners::CANARY, "KUBE-KUBELET-CANARY"];
const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

type Text = Spanned<String>;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Entry {
    name: Option<Text>,
    writers: Vec<Text>,
    resident: bool,
    mode: Option<Text>,
    chains: Vec<Text>,
    rules: Vec<Text>,
    tables: Vec<Text>,
    ipsets: Vec<Text>,
    routes: Vec<Spanned<Route>>,
    ip_rules: Vec<IpRule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Route {
    to: Option<Text>,
    table: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IpRule {
    priority: u32,
}

pub fn owners(entries: &[Spanned<Entry>]) -> Result<Vec<Owner>, Fault> {
    let mut owners: Vec<Owner> = Vec::new();
    for entry in entries {
        let owner = owner(entry)?;
        if owners.iter().any(|earlier| earlier.name == owner.name) {
            let message = format!("owner {:?} is declared twice; merge the two", owner.name);
            return Err(Fault::at(entry, message));
        }
        owners.push(owner);
    }
    Ok(owners)
}

fn owner(spanned: &Spanned<Entry>) -> Result<Owner, Fault> {
    let entry = spanned.get_ref();
    let refuse = |message: &str| Err(Fault::at(spanned, message));
    let Some(name) = &entry.name else { return refuse("this owner needs a `name`") };
    let name = read(name, label)?;
    let writers: Vec<_> =
        entry.writers.iter().map(|text| read(text, writer)).collect::<Result<_, _>>()?;
    let mut claims: Vec<_> = (entry.chains.iter().map(|text| read(text, chains)))
        .chain(entry.ipsets.iter().map(|text| read(text, ipsets)))
        .chain(entry.routes.iter().map(routes))
        .chain(entry.ip_rules.iter().map(|rule| Ok(Claim::ip_rule(rule.priority))))
        .collect::<Result<_, _>>()?;
    for text in &entry.tables {
        claims.extend(read(text, table)?);
    }
    let plain_rules: Vec<_> =
        entry.rules.iter().map(|text| read(text, plain_rule)).collect::<Result<_, _>>()?;
    let mode = entry.mode.as_ref().map(|text| read(text, mode)).transpose()?;

    let known = Settings::default().all_owners().into_iter().find(|owner| owner.name == name);
    let has_claims = !claims.is_empty() || !plain_rules.is_empty();
    let built_in = known.is_some_and(|owner| !owner.is_detected || !has_claims);
    if !has_claims && !built_in {
        return refuse(
            "this owner has nothing to guard; add chains, rules, tables, ipsets, routes or ip_rules",
        );
    }
    if entry.resident && writers.is_empty() && !built_in {
        return refuse("a resident owner is one whose writer always runs; add `writers`");
    }
    let profile = WriteProfile { resident: entry.resident, ..WriteProfile::default() };
    Ok(Owner { name, writers, claims, plain_rules, mode, profile, ..Owner::default() })
}

fn read<T>(text: &Text, parse: fn(&str) -> Result<T, BadValue>) -> Result<T, Fault> {
    parse(text.get_ref().trim()).map_err(|error| Fault::at(text, error))
}

fn label(name: &str) -> Result<String, BadValue> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if plain && (1..=63).contains(&name.len()) {
        return Ok(name.to_owned());
    }
    Err(BadValue::new(name, "cannot name an owner; use 1 to 63 letters, digits, '-', '_' or '.'"))
}

fn writer(program: &str) -> Result<String, BadValue> {
    let relative = program.contains('/') && !program.starts_with('/');
    if program.is_empty() || relative || program.ends_with('/') || program.contains(['*', ',']) {
        return Err(BadValue::new(
            program,
            "is not a writer; give one program's name or absolute path",
        ));
    }
    Ok(program.to_owned())
}

fn chains(glob: &str) -> Result<Claim, BadValue> {
    if glob.is_empty() || glob.contains(char::is_whitespace) {
        return Err(BadValue::new(
            glob,
            "is not a chain name; give each its own string, without a table",
        ));
    }
    let claim = Claim::chains(glob);
    let scope = Scope::new(Backend::IptablesNft, Family::Ipv4, "filter");
    let covered = |name: &&str| claim.covers(&scope.key(Kind::Chain, *name));
    if let Some(name) = BUILT_IN_CHAINS.into_iter().find(covered) {
        return Err(BadValue::new(
            glob,
            format!(
                "covers the built-in chain {name}, which everyone shares; name the owner's \
             own chains, and the jumps into them are guarded too"
            ),
        ));
    }
    if let Some(name) = CANARIES.into_iter().find(covered) {
        return Err(BadValue::new(
            glob,
            format!(
                "covers {name}, which must stay deleted for Kubernetes to notice a flush; \
             narrow the pattern"
            ),
        ));
    }
    Ok(claim)
}

fn mode(text: &str) -> Result<Mode, BadValue> {
    let word = text.to_lowercase().replace(['_', ' '], "-");
    Mode::from_label(&word).ok_or_else(|| {
        BadValue::new(text, "is not a mode; use \"strict\", \"restore-only\" or \"audit\"")
    })
}

/// A rule without a table is matched in every one.
fn plain_rule(text: &str) -> Result<String, BadValue> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let text = if text.starts_with("-A ") { format!("-t * {text}") } else { text };
    match text.split(' ').collect::<Vec<_>>()[..] {
        ["-t", _, "-A", chain, _, ..] if BUILT_IN_CHAINS.contains(&chain) => Ok(text),
        _ => Err(BadValue::new(
            &text,
            "is not a rule in a built-in chain; write one like \"-t nat -A POSTROUTING -o \
             wg0 -j *\", as `nfmend discover` prints it",
        )),
    }
}

fn ipsets(glob: &str) -> Result<Claim, BadValue> {
    if glob.is_empty() || glob.contains(char::is_whitespace) {
        return Err(BadValue::new(glob, "is not an ipset's name; give each its own string"));
    }
    Ok(Claim::ipsets(glob))
}

fn table(text: &str) -> Result<Vec<Claim>, BadValue> {
    let family_of = |word: &str| {
        Family::from_label(&word.to_ascii_lowercase()).ok_or_else(|| {
            BadValue::new(word, "is not a family; use ip, ip6, inet, arp, bridge or netdev")
        })
    };
    let (family, name) = match text.split_whitespace().collect::<Vec<_>>()[..] {
        [name] => (None, name),
        [family, name] | ["table", family, name] => (Some(family_of(family)?), name),
        _ => return Err(BadValue::new(text, "is not a table; write one like \"ip flannel-ipv4\"")),
    };
    if name.contains(['*', '?']) {
        return Err(BadValue::new(text, "is a pattern; name each table in full"));
    }
    if name == "nfmend" || name.starts_with("nfmend-") {
        return Err(BadValue::new(
            text,
            "is a name that nfmend keeps for its own tables; remove it",
        ));
    }
    let mut claims = vec![Claim::table(family, name)];
    // iptables keeps its own chains in a table of this name too.
    if IPTABLES_TABLES.contains(&name) && matches!(family, None | Some(Family::Ipv4 | Family::Ipv6))
    {
        let backends = vec![Backend::IptablesNft];
        claims.push(Claim { backends, name: Pattern::NotBuiltIn, ..Claim::table(family, name) });
    }
    Ok(claims)
}

fn routes(route: &Spanned<Route>) -> Result<Claim, Fault> {
    let Route { to, table } = route.get_ref();
    if to.is_none() && table.is_none() {
        return Err(Fault::at(route, "these routes need `to`, `table` or both"));
    }
    let to = to.as_ref().map(|text| read(text, prefix)).transpose()?;
    Ok(Claim::routes(Pattern::Route { to, table: *table }))
}

fn prefix(to: &str) -> Result<IpNet, BadValue> {
    let prefix = to.parse::<IpNet>().or_else(|_| to.parse::<IpAddr>().map(IpNet::from));
    prefix
        .map(|it| it.trunc())
        .map_err(|_| BadValue::new(to, "is not a prefix like \"10.5.0.0/16\""))
}
