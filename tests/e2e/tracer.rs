//! The tracer against real connections, under seeded random rules of other programs.

use std::net::SocketAddr;
use std::thread;

use fastrand::Rng;
use serde_json::Value;

use crate::scenario::*;
use crate::support::*;

in_modes!([iptables legacy nftables]: it_never_calls_broken_what_works);

const NODE_PORT: u16 = 30050;

/// Each as iptables and as nft write it.
const MATCHES: &[(&str, &str)] = &[
    ("", ""),
    ("-p tcp", "meta l4proto tcp"),
    ("-p udp", "meta l4proto udp"),
    ("-p tcp --dport 8080", "tcp dport 8080"),
    ("-p tcp ! --dport 8080", "tcp dport != 8080"),
    ("-p tcp --sport 8080", "tcp sport 8080"),
    ("-p tcp -m multiport --dports 22,80", "tcp dport { 22, 80 }"),
    ("-p tcp --dport 30000:32767", "tcp dport 30000-32767"),
    ("-s 10.244.0.0/15", "ip saddr 10.244.0.0/15"),
    ("! -s 10.244.0.0/15", "ip saddr != 10.244.0.0/15"),
    ("-s 192.0.2.0/24", "ip saddr 192.0.2.0/24"),
    ("-s 203.0.113.7", "ip saddr { 203.0.113.7, 203.0.113.9 }"),
    ("-d 10.244.0.10", "ip daddr 10.244.0.10"),
    ("-d 10.96.0.0/16", "ip daddr { 10.96.0.0/16, 10.98.0.0/16 }"),
    ("! -d 192.0.2.0/24", "ip daddr != 192.0.2.0/24"),
    ("-i v-client", "iifname v-client"),
    ("! -i v-client", "iif != v-client"),
    ("-o v-pod+", "oifname \"v-pod*\""),
    ("-m conntrack --ctstate NEW", "ct state new"),
    ("-m conntrack --ctstate ESTABLISHED,RELATED", "ct state { established, related }"),
    ("-m conntrack --ctstate DNAT", "ct status dnat"),
    ("-m mark --mark 0x4000/0x4000", "meta mark and 0x4000 == 0x4000"),
    ("-m mark --mark 1/1", "meta mark and 1 == 1"),
    ("-m addrtype --dst-type LOCAL", "fib daddr type local"),
    ("-p tcp --syn", "tcp flags and (syn | ack) == syn"),
    ("-m length --length 0:1000", "meta length < 1000"),
];
const TARGETS: &[(&str, &str)] = &[
    ("DROP", "drop"),
    ("DROP", "drop"),
    ("REJECT", "reject"),
    ("ACCEPT", "accept"),
    ("ACCEPT", "accept"),
    ("RETURN", "return"),
    ("SITE", "jump site"),
    ("MARK --or-mark 1", "meta mark set meta mark or 1"),
    ("NOTRACK", "notrack"),
];
const CHAINS: &[(&str, &str, i32)] = &[
    ("raw", "PREROUTING", -300),
    ("mangle", "PREROUTING", -150),
    ("nat", "PREROUTING", -110),
    ("filter", "INPUT", 0),
    ("filter", "FORWARD", 0),
    ("filter", "FORWARD", 10),
    ("filter", "SITE", 0),
    ("filter", "OUTPUT", 0),
    ("nat", "OUTPUT", -110),
    ("mangle", "POSTROUTING", -150),
];

fn pick<T: Copy>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())]
}

/// A command that adds one rule. The tools refuse some, such as an output link at prerouting.
fn random_rule(random: &mut Rng) -> String {
    let (table, chain, priority) = pick(random, CHAINS);
    let (test, target) = (pick(random, MATCHES), pick(random, TARGETS));
    if random.bool() {
        let place = pick(random, &["-I", "-A"]);
        return format!("iptables -t {table} {place} {chain} {} -j {}", test.0, target.0);
    }
    let hook = chain.to_lowercase();
    let name = if chain == "SITE" { hook.clone() } else { format!("{hook}{}", priority.abs()) };
    let base =
        format!("add chain inet site {name} {{ type filter hook {hook} priority {priority}; }};");
    format!(
        "nft '{} add rule inet site {name} {} {}'",
        if chain == "SITE" { "" } else { &base },
        test.1,
        target.1
    )
}

/// What `explain` says of one origin.
fn traced(cluster: &Cluster, target: &str, origin: &str) -> &'static str {
    let report: Value =
        serde_json::from_str(&cluster.nfmend(&["explain", "--json", target]).stdout).unwrap();
    let report = report.to_string();
    if report.contains(&format!("connections from {origin} are blocked")) {
        "blocked"
    } else if report.contains(&format!("cannot tell whether connections from {origin} get")) {
        "unknown"
    } else {
        "open"
    }
}

fn it_never_calls_broken_what_works(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    cluster.api.create(&Service::new("one", 50).ipv4_only().node_port(NODE_PORT).pods(&[0]));
    cluster.start_proxy();
    // The rules below would cut it off from its API server.
    cluster.stop_proxy();
    cluster.sh("iptables -N SITE");
    // A table that does not exist yet is not saved, and so would keep each round's rules.
    let empty = ["raw", "mangle", "nat"].map(|table| format!("*{table}\nCOMMIT\n")).concat();
    let clean = empty + &cluster.run(&["iptables-save"]);
    let cluster_ip = SocketAddr::from((V4.cluster_ip(50), 80));
    let clients = [
        ("outside on v-client", &cluster.client, V4.node_port(NODE_PORT), format!(":{NODE_PORT}")),
        ("pods", &cluster.app, cluster_ip, cluster_ip.to_string()),
        ("the node", &**cluster, cluster_ip, cluster_ip.to_string()),
    ];
    let rounds = std::env::var("NFMEND_TRACER_ROUNDS").map_or(25, |it| it.parse().unwrap());
    let (mut random, mut failures) = (Rng::with_seed(mode as u64), Vec::new());
    for _ in 0..rounds {
        cluster.feed(&["iptables-restore"], &clean);
        cluster.sh("nft 'add table inet site; delete table inet site; add table inet site; add chain inet site site'");
        let mut commands: Vec<_> =
            (0..random.usize(2..9)).map(|_| random_rule(&mut random)).collect();
        if random.usize(..5) == 0 {
            commands.push(format!("iptables -P {} DROP", pick(&mut random, &["INPUT", "FORWARD"])));
        }
        commands.retain(|command| cluster.try_sh(command).success());
        thread::scope(|scope| {
            let answers = clients
                .each_ref()
                .map(|(_, client, to, _)| scope.spawn(|| client.get(*to).is_some()));
            for ((origin, _, _, target), answer) in clients.iter().zip(answers) {
                let (verdict, works) = (traced(&cluster, target, origin), answer.join().unwrap());
                assert!(
                    !works || verdict != "blocked",
                    "from {origin}, after:\n{}",
                    commands.join("\n")
                );
                if !works && verdict == "open" {
                    println!("called open from {origin}: {}", commands.join("; "));
                }
                failures.extend((!works).then_some(verdict));
            }
        });
    }
    let count = |verdict| failures.iter().filter(|&&it| it == verdict).count();
    let [blocked, unknown, open] = ["blocked", "unknown", "open"].map(count);
    println!(
        "{mode:?}: of {} connections {} failed: {blocked} blocked, {unknown} unknown, {open} open",
        3 * rounds,
        failures.len()
    );
    assert!(blocked > unknown + open, "{blocked} blocked, {unknown} unknown, {open} open");
}
