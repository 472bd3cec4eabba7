//! A node's rules as the stock tools print them, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};

use nftables::schema::NfListObject;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::netns::Netns;
use super::wait::eventually;

/// `nft` cannot print iptables' tables faithfully, so each tool lists its own.
///
/// The JSON of nft 1.0.6 leaves out some declarations, so a table's text precedes it. It is corrupt
/// for a table with a flag (`dormant`, `owner`), so such a table is given only as text. `$1` is how
/// the line with those flags starts, and `$2` names tables to leave out.
const DUMP: &str = r##"
echo '# ip'; iptables-save; echo '# ip6'; ip6tables-save
nft list tables | while read -r _ family name; do
  case "${family%6}/$name" in ip/filter | ip/nat | ip/mangle | ip/raw | ip/security | */nfmend-standby-* | */"$2") continue ;; esac
  table="$family $name"
  text=$(nft --stateless list table "$table")
  printf '# nft %s\n%s\n' "$table" "$text"
  case $text in *"$1"*) ;; *) nft --json --stateless list table "$table" ;; esac
done"##;

/// Objects by name, each with its lines, less counters and what traffic writes.
///
/// An iptables chain is `ip nat KUBE-SERVICES`; a built-in one starts with `policy ACCEPT`.
/// nftables objects are `table ip kube-proxy` and `ip kube-proxy chain services` (or `set`, `map`),
/// with a line of JSON for each rule and element.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Rules(pub BTreeMap<String, Vec<String>>);

/// What `nft --json list` prints.
#[derive(Deserialize)]
struct Listing {
    nftables: Vec<Value>,
}

impl Netns {
    /// Everything but the standby: iptables on this node's back end, and nftables.
    #[track_caller]
    pub fn rules(&self) -> Rules {
        self.rules_without("")
    }

    /// The same, less the nftables tables of that name, which saves the time to list them.
    #[track_caller]
    pub fn rules_without(&self, table: &str) -> Rules {
        eventually("a dump of the rules", || {
            // It fails when a table goes while it is being listed.
            let dump = self.try_run(&["sh", "-ec", DUMP, "sh", "\n\tflags", table]);
            if dump.success() { Rules::parse(&dump.stdout) } else { Err(dump.stderr) }
        })
    }

    /// Only what kube-proxy and kubelet own.
    #[track_caller]
    pub fn kube_rules(&self) -> Rules {
        self.rules().kube()
    }

    /// Waits until [`Self::kube_rules`] gives exactly these, order included.
    #[track_caller]
    pub fn wait_for_kube_rules(&self, wanted: &Rules, what: &str) {
        eventually(what, || wanted.same_as(&self.kube_rules()));
    }
}

impl Rules {
    fn parse(dump: &str) -> Result<Self, String> {
        let mut sections = dump.split("# nft ");
        let mut rules = Self::default();
        rules.add_iptables(sections.next().unwrap_or_default());
        for section in sections {
            let (table, listed) = section.split_once('\n').unwrap_or_default();
            let Some(start) = listed.find("{\"nftables\"") else {
                let lines = listed.lines().map(|line| line.trim().into());
                rules.0.insert(format!("table {table}"), lines.collect());
                continue;
            };
            let (text, json) = listed.split_at(start);
            rules.add_declarations(table, text);
            let listing: Listing =
                serde_json::from_str(json).map_err(|error| format!("{error}: {json}"))?;
            for object in listing.nftables {
                rules.add_nft(table, object);
            }
        }
        Ok(rules)
    }

    /// Adds the lines of a table's text that its JSON may lack.
    fn add_declarations(&mut self, table: &str, text: &str) {
        let mut object = format!("table {table}");
        for line in text.lines() {
            if let Some(header) = line.strip_prefix('\t').and_then(|it| it.strip_suffix(" {"))
                && !header.starts_with('\t')
            {
                let kind_and_name: Vec<_> = header.split(' ').take(2).collect();
                object = format!("{table} {}", kind_and_name.join(" "));
            }
            let line = line.trim();
            if ["comment", "flags", "typeof", "auto-merge"].iter().any(|it| line.starts_with(it)) {
                self.0.entry(object.clone()).or_default().push(line.into());
            }
        }
    }

    fn add_iptables(&mut self, text: &str) {
        let (mut family, mut table) = ("", "");
        for line in text.lines() {
            if let "# ip" | "# ip6" = line {
                family = &line[2..];
            } else if let Some(name) = line.strip_prefix('*') {
                table = name;
            } else if let Some((chain, rest)) = line.strip_prefix(':').and_then(first_word) {
                let policy = rest.split(' ').next().filter(|&policy| policy != "-");
                let lines = policy.map(|policy| format!("policy {policy}")).into_iter().collect();
                self.0.insert(format!("{family} {table} {chain}"), lines);
            } else if let Some(rule) = line.strip_prefix("-A ") {
                let (chain, rule) = first_word(rule).unwrap_or((rule, ""));
                self.0.entry(format!("{family} {table} {chain}")).or_default().push(rule.into());
            } else if line.contains("incompatible") {
                self.0.insert(format!("{family} KUBE-UNREADABLE"), vec![line.into()]);
            }
        }
    }

    /// The lines are nft's own JSON, since the crate's types drop the fields that they do not know.
    fn add_nft(&mut self, table: &str, object: Value) {
        let (kind, body) = object.as_object().and_then(|it| it.iter().next()).expect("an object");
        let name = match NfListObject::deserialize(&object) {
            Ok(NfListObject::MetainfoObject(_)) => return,
            Ok(NfListObject::Table(_)) => format!("table {table}"),
            Ok(NfListObject::Chain(chain)) => format!("{table} chain {}", chain.name),
            Ok(NfListObject::Rule(rule)) => format!("{table} chain {}", rule.chain),
            Ok(NfListObject::Set(set)) => format!("{table} set {}", set.name),
            // The crate has no type for a verdict map, nor for every expression.
            _ => match body["chain"].as_str() {
                Some(chain) => format!("{table} chain {chain}"),
                None => format!("{table} {kind} {}", body["name"].as_str().expect("a name")),
            },
        };
        let mut fields = Map::deserialize(body).expect("an object's fields");
        fields.retain(|key, _| !["family", "table", "chain", "name", "handle"].contains(&&**key));
        let elements = fields.remove("elem").unwrap_or_default();

        let lines = self.0.entry(name).or_default();
        let is_dynamic = lines.iter().any(|it| it.starts_with("flags") && it.contains("dynamic"));
        if !fields.is_empty() {
            lines.push(Value::from(fields).to_string());
        }
        if !is_dynamic && let Value::Array(elements) = elements {
            lines.extend(elements.iter().map(Value::to_string).collect::<BTreeSet<_>>());
        }
    }

    /// The `KUBE-` chains less the canaries, the jumps to them, and the `kube-proxy` tables.
    pub fn kube(mut self) -> Self {
        self.0.retain(|name, lines| {
            if name.contains(" KUBE-") || name.split(' ').any(|word| word == "kube-proxy") {
                return !name.ends_with("-CANARY");
            }
            lines.retain(|line| line.contains("-j KUBE-"));
            !lines.is_empty()
        });
        self
    }

    /// What a firewall or an operator made: nothing of kube-proxy, the CNI plugins or nfmend, and
    /// no built-in chain that might as well not exist.
    pub fn foreign(mut self) -> Self {
        let is_guarded = |text: &str| {
            ["KUBE-", "CNI-", "kube-proxy", "nfmend"].iter().any(|name| text.contains(name))
        };
        self.0.retain(|name, lines| {
            lines.retain(|line| !is_guarded(line));
            !is_guarded(name) && *lines != ["policy ACCEPT"]
        });
        self
    }

    /// A built-in chain with no rules that accepts might as well not exist.
    pub fn without_empty_built_in_chains(mut self) -> Self {
        self.0.retain(|_, lines| *lines != ["policy ACCEPT"]);
        self
    }

    /// Without what differs between two runs of kube-proxy: the order of its dispatch rules and
    /// jumps, and the empty chains that it has yet to delete.
    pub fn unordered(mut self) -> Self {
        const DISPATCH: &str = "KUBE-SERVICES KUBE-NODEPORTS KUBE-EXTERNAL-SERVICES \
            KUBE-PROXY-FIREWALL INPUT OUTPUT FORWARD";
        self.0.retain(|name, lines| {
            if DISPATCH.split(' ').any(|chain| name.rsplit(' ').next() == Some(chain)) {
                lines.sort();
            }
            let is_a_services = name.contains(" KUBE-SVC-")
                || name.contains(" kube-proxy chain ") && name.contains('/');
            !(lines.is_empty() && is_a_services)
        });
        self
    }

    /// The lines of one object; none if it does not exist.
    pub fn lines(&self, object: &str) -> &[String] {
        self.0.get(object).map_or(&[], Vec::as_slice)
    }

    pub fn has(&self, object: &str) -> bool {
        self.0.contains_key(object)
    }

    /// Whether any name or line contains `text`.
    pub fn mention(&self, text: &str) -> bool {
        self.0
            .iter()
            .any(|(name, lines)| name.contains(text) || lines.iter().any(|l| l.contains(text)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails with the start of the difference: `-` for what `found` lacks, `+` for its extras.
    pub fn same_as(&self, found: &Self) -> Result<(), String> {
        let mut report = String::new();
        let names: BTreeSet<_> = self.0.keys().chain(found.0.keys()).collect();
        for name in names.into_iter().filter(|&name| self.0.get(name) != found.0.get(name)) {
            let state = match (self.has(name), found.has(name)) {
                (true, false) => "is missing",
                (false, true) => "is extra",
                _ => "differs (only in order or number, if no line follows)",
            };
            writeln!(report, "{name} {state}").expect("a string");
            for (sign, ours, theirs) in [('-', self, found), ('+', found, self)] {
                for line in ours.lines(name).iter().filter(|l| !theirs.lines(name).contains(l)) {
                    writeln!(report, "  {sign} {line}").expect("a string");
                }
            }
        }
        let start: Vec<_> = report.lines().take(40).collect();
        if start.is_empty() { Ok(()) } else { Err(start.join("\n")) }
    }

    #[track_caller]
    pub fn assert_same(&self, found: &Self, what: &str) {
        if let Err(difference) = self.same_as(found) {
            panic!("{what}\n{difference}");
        }
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, lines)| writeln!(f, "{name}\n  {}", lines.join("\n  ")))
    }
}

fn first_word(text: &str) -> Option<(&str, &str)> {
    text.split_once(' ')
}
