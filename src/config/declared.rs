//! The `[[owner]]` entries of the config file.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;

use super::Settings;
use super::file::Fault;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::owner::{Claim, Owner, Pattern, WriteProfile};
use crate::owners;

const SHARED_CHAINS: [&str; 5] = ["INPUT", "FORWARD", "OUTPUT", "PREROUTING", "POSTROUTING"];
const CANARIES: [&str; 2] = [owners::CANARY, "KUBE-KUBELET-CANARY"];
const IPTABLES_TABLES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

type Text = Spanned<String>;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Entry {
    name: Option<Text>,
    writers: Vec<Text>,
    resident: bool,
    chains: Vec<Text>,
    tables: Vec<Text>,
    routes: Vec<Route>,
    ip_rules: Vec<IpRule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Route {
    to: Text,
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
    let refuse = |message: &str| Err(Fault::at(spanned, message.to_owned()));
    let Some(name) = &entry.name else { return refuse("this owner needs a `name`") };
    let name = read(name, label)?;
    let writers: Vec<_> =
        entry.writers.iter().map(|text| read(text, writer)).collect::<Result<_, _>>()?;
    let claims: Vec<_> = (entry.chains.iter().map(|text| read(text, chains)))
        .chain(entry.tables.iter().map(|text| read(text, table)))
        .chain(entry.routes.iter().map(|route| read(&route.to, routes)))
        .chain(entry.ip_rules.iter().map(|rule| Ok(ip_rule(rule.priority))))
        .collect::<Result<_, _>>()?;

    let built_in = Settings::default().all_owners().iter().any(|owner| owner.name == name);
    if claims.is_empty() && !built_in {
        return refuse("this owner has nothing to guard; add chains, tables, routes or ip_rules");
    }
    if entry.resident && writers.is_empty() && !built_in {
        return refuse("a resident owner is one whose writer always runs; add `writers`");
    }
    let profile = WriteProfile { resident: entry.resident, ..WriteProfile::default() };
    Ok(Owner { name, writers, claims, profile, ..Owner::default() })
}

fn read<T>(text: &Text, parse: fn(&str) -> Result<T, String>) -> Result<T, Fault> {
    parse(text.get_ref().trim()).map_err(|message| Fault::at(text, message))
}

fn label(name: &str) -> Result<String, String> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if plain && (1..=63).contains(&name.len()) {
        return Ok(name.to_owned());
    }
    Err(format!("{name:?} cannot name an owner; use 1 to 63 letters, digits, '-', '_' or '.'"))
}

fn writer(program: &str) -> Result<String, String> {
    let relative = program.contains('/') && !program.starts_with('/');
    if program.is_empty() || relative || program.ends_with('/') || program.contains(['*', ',']) {
        return Err(format!("writer {program:?} must be one program's name or absolute path"));
    }
    Ok(program.to_owned())
}

fn chains(glob: &str) -> Result<Claim, String> {
    if glob.is_empty() || glob.contains(char::is_whitespace) {
        return Err(format!(
            "{glob:?} is not a chain name; give each its own string, without a table"
        ));
    }
    let claim = Claim::chains(glob);
    let scope = Scope::new(Backend::IptablesNft, Family::Ipv4, "filter");
    let covered = |name: &&str| claim.covers(&scope.key(Kind::Chain, *name));
    if let Some(name) = SHARED_CHAINS.into_iter().find(covered) {
        return Err(format!(
            "{glob:?} covers the built-in chain {name}, which everyone shares; name the owner's \
             own chains, and the jumps into them are guarded too"
        ));
    }
    if let Some(name) = CANARIES.into_iter().find(covered) {
        return Err(format!(
            "{glob:?} covers {name}, which must stay deleted for Kubernetes to notice a flush; \
             narrow the pattern"
        ));
    }
    Ok(claim)
}

fn table(text: &str) -> Result<Claim, String> {
    let family_of = |word: &str| {
        let family = Family::ALL.iter().find(|family| family.label().eq_ignore_ascii_case(word));
        family.copied().ok_or_else(|| {
            format!("{word:?} is not a family; use ip, ip6, inet, arp, bridge or netdev")
        })
    };
    let (family, name) = match text.split_whitespace().collect::<Vec<_>>()[..] {
        [name] => (None, name),
        [family, name] | ["table", family, name] => (Some(family_of(family)?), name),
        _ => return Err(format!("{text:?} is not a table; write one like \"ip flannel-ipv4\"")),
    };
    if name.contains(['*', '?']) {
        return Err(format!("{text:?} is a pattern; name each table in full"));
    }
    if IPTABLES_TABLES.contains(&name) && matches!(family, None | Some(Family::Ipv4 | Family::Ipv6))
    {
        return Err(format!(
            "{text:?} is an iptables table, which everyone shares; list the owner's `chains` instead"
        ));
    }
    if name == "nfmend" || name.starts_with("nfmend-") {
        return Err(format!("{text:?} is a name that nfmend keeps for its own tables; remove it"));
    }
    Ok(Claim::table(family, name))
}

fn routes(to: &str) -> Result<Claim, String> {
    let prefix = to.parse::<IpNet>().or_else(|_| to.parse::<IpAddr>().map(IpNet::from));
    let prefix = prefix.map_err(|_| format!("{to:?} is not a prefix like \"10.5.0.0/16\""))?;
    let name = Pattern::Within(prefix.trunc());
    Ok(Claim { kind: Some(Kind::Route), name, ..Claim::named(Backend::Route, "") })
}

fn ip_rule(priority: u32) -> Claim {
    Claim { kind: Some(Kind::IpRule), ..Claim::named(Backend::Route, &priority.to_string()) }
}
