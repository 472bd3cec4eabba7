//! A node without nfmend, to show how the same work ends there.

use std::ops::Deref;

use super::netns::Netns;
use super::node::Node;

/// Dereferences to its own namespace, which has no links, no kube-proxy and no nfmend.
pub struct Twin {
    netns: Netns,
    original: Netns,
}

impl Twin {
    pub fn of(node: &Node) -> Self {
        Self { netns: Netns::new(node.iptables), original: (**node).clone() }
    }

    /// Gives the twin the iptables rules and the `kube-proxy` tables that the node has now.
    #[track_caller]
    pub fn copy_rules(&self) {
        for family in ["ip", "ip6"] {
            let saved = self.original.run(&[format!("{family}tables-save")]);
            self.feed(&[format!("{family}tables-restore")], &without_nfacct(&saved));
            let table = format!("table {family} kube-proxy");
            let listed = self.original.try_sh(&format!("nft list {table}")).stdout;
            self.feed(&["nft", "-f", "-"], &format!("add {table}\ndelete {table}\n{listed}"));
        }
    }

    /// Runs a program on the node and, from the same rules, on the twin. It must succeed on both.
    #[track_caller]
    pub fn run_on_both(&self, argv: &[&str]) {
        self.copy_rules();
        self.try_run(argv).expect(&format!("without nfmend: {}", argv.join(" ")));
        self.original.try_run(argv).expect(&format!("with nfmend: {}", argv.join(" ")));
    }

    #[track_caller]
    pub fn assert_same_foreign_rules(&self, what: &str) {
        let what = format!("the rules differ from those without nfmend after: {what}");
        self.rules().foreign().assert_same(&self.original.rules().foreign(), &what);
    }

    /// Whether the node has the same `KUBE-` and `CNI-` chains and `kube-proxy` tables too.
    pub fn same_rules(&self) -> Result<(), String> {
        let [ours, mut theirs] = [&self.netns, &self.original].map(|netns| {
            let mut rules = netns.rules();
            rules.0.retain(|_, lines| *lines != ["policy ACCEPT"]);
            rules
        });
        theirs.0.values_mut().flatten().for_each(|line| *line = without_nfacct(line));
        ours.same_as(&theirs)
    }
}

/// kube-proxy makes these counters itself, and no rule that names one loads without it.
fn without_nfacct(rules: &str) -> String {
    let mut parts = rules.split("-m nfacct --nfacct-name ");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |text, part| text + part.trim_start().split_once(' ').unwrap_or_default().1)
}

impl Deref for Twin {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
