//! A copy of kube-proxy's rules. Loading it takes a tenth of the work of a restart of kube-proxy.

use crate::support::*;

const FAMILIES: [&str; 2] = ["ip", "ip6"];

/// Each family's rules, as the mode's own tool prints them.
pub struct Backup([String; 2]);

impl Backup {
    pub fn of(cluster: &Cluster) -> Self {
        Self(FAMILIES.map(|family| match cluster.mode() {
            Mode::Nftables => cluster.run(&["nft", "list", "table", family, "kube-proxy"]),
            _ => cluster.run(&[format!("{family}tables-save")]),
        }))
    }

    /// Other programs' rules stay as they are now.
    pub fn restore(self, cluster: &Cluster) {
        for (family, saved) in FAMILIES.iter().zip(self.0) {
            if cluster.mode() == Mode::Nftables {
                let table = format!("table {family} kube-proxy");
                cluster.feed(&["nft", "-f", "-"], &format!("add {table}\ndelete {table}\n{saved}"));
            } else {
                let live = cluster.run(&[format!("{family}tables-save")]);
                cluster.feed(&[&format!("{family}tables-restore"), "-w"], &merge(&saved, &live));
            }
        }
    }
}

/// The `live` tables, each with kube-proxy's lines from `saved` ahead of the others' lines.
fn merge(saved: &str, live: &str) -> String {
    let mut merged = Vec::new();
    for line in live.lines().filter(|line| !line.contains("KUBE")) {
        merged.push(line);
        if line.starts_with('*') {
            let table = saved.lines().skip_while(|&it| it != line).take_while(|&it| it != "COMMIT");
            merged.extend(table.filter(|line| line.contains("KUBE")));
        }
    }
    merged.join("\n") + "\n"
}
