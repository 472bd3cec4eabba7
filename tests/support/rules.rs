//! A node's rules as the stock tools print them, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};

use super::netns::Netns;
use super::wait::eventually;

/// `nft` cannot print iptables' tables faithfully, so each tool lists its own.
const DUMP: &str = r#"
echo '# ip'; iptables-save; echo '# ip6'; ip6tables-save; echo '# nft'
nft list tables | while read -r _ family name; do
  case "${family%6}/$name" in
    ip/filter | ip/nat | ip/mangle | ip/raw | ip/security) ;;
    *) nft --stateless list table "$family" "$name" ;;
  esac
done"#;

/// Objects by name, each with its lines, less counters and what traffic writes.
///
/// An iptables chain is `ip nat KUBE-SERVICES`; a built-in one starts with `policy ACCEPT`.
/// nftables objects are `table ip kube-proxy` and `ip kube-proxy chain services` (or `set`, `map`).
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Rules(pub BTreeMap<String, Vec<String>>);

impl Netns {
    /// Everything: iptables on this node's back end, and nftables.
    #[track_caller]
    pub fn rules(&self) -> Rules {
        eventually("a dump of the rules", || {
            // It fails when a table goes while it is being listed.
            let dump = self.try_sh(DUMP);
            if dump.success() { Ok(Rules::parse(&dump.stdout)) } else { Err(dump.stderr) }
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
    fn parse(dump: &str) -> Self {
        let (iptables, nft) = dump.split_once("# nft\n").expect("a whole dump");
        let mut rules = Self::default();
        rules.add_iptables(iptables);
        rules.add_nft(nft);
        rules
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

    fn add_nft(&mut self, text: &str) {
        let (mut table, mut object) = ("", String::new());
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let (depth, content) = (line.len() - line.trim_start().len(), line.trim());
            let opened = content.split_once(" {").map(|(name, _)| name);
            match (depth, opened) {
                _ if content.is_empty() || content == "}" => continue,
                (0, Some(name)) => (table, object) = (&name["table ".len()..], name.into()),
                (1, Some(name)) => object = format!("{table} {name}"),
                _ => {}
            }
            let body = self.0.entry(object.clone()).or_default();
            if let Some(first) = content.strip_prefix("elements = {") {
                let mut all = first.to_owned();
                while !all.ends_with('}') {
                    all += lines.next().expect("the end of the elements");
                }
                if !body.iter().any(|line| line.starts_with("flags") && line.contains("dynamic")) {
                    let elements = all.trim_end_matches('}').split(',').map(str::trim);
                    body.extend(elements.map(String::from).collect::<BTreeSet<_>>());
                }
            } else if depth > 1 || opened.is_none() {
                body.push(content.into());
            }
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
