//! Seeded random rules, damaged and restored.

use fastrand::Rng;

use super::{Bench, NATIVE, nft_listing};
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::key::{Family, Kind};
use crate::wire::nftables::uapi;

fn iptables_listing() -> Vec<String> {
    let text = sh("iptables-nft-save; ip6tables-nft-save");
    let mut tables: Vec<String> = text
        .split("COMMIT")
        .map(|table| table.lines().filter(|line| !line.starts_with('#')).collect())
        .collect();
    tables.iter_mut().for_each(|table| *table = table.replace("[0:0]", ""));
    tables.sort();
    tables
}

fn pick<'a>(rng: &mut Rng, options: &[&'a str]) -> &'a str {
    options[rng.usize(..options.len())]
}

fn iptables_rule(rng: &mut Rng, chain: usize, ipv6: bool) -> String {
    let address =
        if ipv6 { format!("fd00::{:x}", rng.u16(1..)) } else { format!("10.0.0.{}", rng.u8(1..)) };
    let source = pick(rng, &["", "-s", "! -s", "-d"]);
    let source = if source.is_empty() { String::new() } else { format!("{source} {address}") };
    let transport = pick(
        rng,
        &[
            "",
            "-p tcp -m tcp --dport 80",
            "-p udp --sport 5:9",
            "-p sctp --dport 7",
            "! -p tcp",
            "-p tcp -m multiport --dports 1,2",
        ],
    );
    let extra = pick(
        rng,
        &[
            "",
            "-m comment --comment hello",
            "-m statistic --mode random --probability 0.25",
            "-m recent --set --name seen",
            "-m conntrack --ctstate NEW",
            "-m addrtype --dst-type LOCAL",
            "-m limit --limit 5/s",
            "-m mark --mark 4/4",
        ],
    );
    let (jump, dnat) =
        (format!("-j C{}", chain + 1), format!("-j DNAT --to-destination {address}"));
    format!(
        "{source} {transport} {extra} {}",
        pick(rng, &["", "-j RETURN", "-j MARK --or-mark 4", &jump, &dnat])
    )
}

#[test]
fn generated_iptables_rules_come_back_exactly() {
    in_namespace(|| {
        let mut rng = Rng::with_seed(7);
        for (tool, ipv6) in [("iptables-nft", false), ("ip6tables-nft", true)] {
            let mut script =
                String::from("*nat\n:C0 -\n:C1 -\n:C2 -\n:C3 -\n:C4 -\n-A PREROUTING -j C0\n");
            for index in 0..80 {
                script +=
                    &format!("-A C{} {}\n", index % 4, iptables_rule(&mut rng, index % 4, ipv6));
            }
            sh(&format!("{tool}-restore <<E\n{script}COMMIT\nE"));
        }
        let mut bench = Bench::new();
        for damage in [
            "iptables-nft -t nat -F",
            "ip6tables-nft -t nat -F; ip6tables-nft -t nat -X",
            "nft flush ruleset",
            "iptables-nft -t nat -E C2 OTHER",
            "iptables-nft -t nat -N EXTRA; iptables-nft -t nat -I C1 -j EXTRA",
            "iptables-nft -t nat -R C1 1 -j ACCEPT",
        ] {
            bench.survives(damage, iptables_listing);
        }
        for _ in 0..25 {
            let mut script = String::new();
            for _ in 0..rng.usize(1..6) {
                let (chain, place) = (rng.usize(..4), rng.usize(1..15));
                let rule = iptables_rule(&mut rng, chain, false);
                script += &match rng.u8(..3) {
                    0 => format!("-I C{chain} {place} {rule}\n"),
                    1 => format!("-A C{chain} {rule}\n"),
                    _ => format!("-D C{chain} {place}\n"),
                };
            }
            bench.survives(
                &format!("iptables-nft-restore --noflush <<E\n*nat\n{script}COMMIT\nE"),
                iptables_listing,
            );
        }
    });
}

#[test]
fn generated_native_rules_come_back_exactly() {
    in_namespace(|| {
        let mut rng = Rng::with_seed(11);
        let rule = |rng: &mut Rng| {
            let test = pick(
                rng,
                &[
                    "",
                    "ip saddr @ranges",
                    "ip saddr != { 192.0.2.0/28, 198.51.100.10, 203.0.113.0/24 }",
                    "tcp dport { 22, 80, 443 }",
                    "ip saddr . tcp dport @boxes",
                    "ct state new",
                    "fib saddr type local",
                    "limit rate 5/second",
                    "quota 9 mbytes",
                ],
            );
            let action = pick(
                rng,
                &[
                    "counter",
                    "counter name seen",
                    "update @sticky { ip saddr }",
                    "meta mark set meta mark | 4",
                    "numgen random mod 2 vmap { 0 : goto a, 1 : goto b }",
                    "reject",
                    "jump b comment \"why\"",
                ],
            );
            format!("{test} {action}")
        };
        let rules: String =
            (0..60).map(|_| format!("add rule ip t c {}\n", rule(&mut rng))).collect();
        sh(&format!("nft -f - <<'E'\n{NATIVE}\n{rules}E"));
        let mut bench = Bench::new();
        for damage in [
            "flush ruleset",
            "flush table ip t",
            "delete table ip t; add table ip t",
            "add table ip t { flags dormant; }",
            "add chain ip t in { policy drop; }",
            "delete chain ip t in; add chain ip t in { type filter hook input priority 4; }",
            "flush map ip t ports; flush set ip t ranges; flush set ip t boxes",
            "add element ip t ranges { 10.3.0.0/16 }; add element ip t plain { 10.0.0.2 }",
            "delete element ip t ports { tcp . 80 }; add element ip t ports { tcp . 80 : drop }",
            "flush chain ip t c; delete set ip t plain; add set ip t plain { type inet_service; }",
            "flush chain ip t c; delete counter ip t seen; delete set ip t sticky",
            "add counter ip t extra; add set ip t more { type mark; }; add chain ip t d; add rule ip t d jump a",
            "rename chain ip t b z",
        ] {
            bench.survives(&format!("nft '{damage}'"), nft_listing);
        }
        for _ in 0..20 {
            let key = uapi::scope(Family::Ipv4, b"t").key(Kind::Chain, "c");
            let mut handles: Vec<_> =
                bench.live[&key].items.iter().map(|item| item.handle).collect();
            let mut script = String::new();
            for _ in 0..rng.usize(1..6) {
                let handle =
                    handles.remove(if rng.bool() { 0 } else { rng.usize(..handles.len()) });
                script += &match pick(&mut rng, &["insert", "add", "replace", "delete"]) {
                    "delete" => format!("delete rule ip t c handle {handle}\n"),
                    // nft 1.0.6 aborts on a replacement that holds an interval set.
                    "replace" => {
                        format!("replace rule ip t c handle {handle} tcp dport {{ 1, 2 }}\n")
                    }
                    verb => format!("{verb} rule ip t c handle {handle} {}\n", rule(&mut rng)),
                };
            }
            bench.survives(&format!("nft -f - <<'E'\n{script}E"), nft_listing);
        }
    });
}
