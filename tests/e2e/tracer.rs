//! The tracer against real connections, on two nodes, under seeded random changes of other programs'
//! rules and of the routes, ip rules, links, addresses and sysctls.

mod paths;

use std::net::SocketAddr;
use std::thread;

use fastrand::Rng;

use crate::scenario::*;
use crate::support::*;

in_modes!([iptables legacy nftables]: it_agrees_with_real_traffic);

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
    ("CONNMARK --set-mark 1", "ct mark set 1"),
    ("CONNMARK --restore-mark", "meta mark set ct mark"),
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

/// Each with the command that undoes it, unless `RESET` or the pod network does.
const CHANGES: &[(&str, &str)] = &[
    ("ip route del 10.244.0.10", ""),
    ("ip route del default", ""),
    ("ip route del 10.245.0.0/24 || ip route flush table 100", ""),
    ("ip route replace blackhole 10.244.0.10", ""),
    ("ip route add unreachable 10.245.0.1", "ip route del 10.245.0.1"),
    ("ip route add blackhole 10.244.0.0/24", "ip route del 10.244.0.0/24"),
    ("ip route add prohibit default table 200", ""),
    ("ip route add default dev sink table 200", ""),
    ("ip route add 10.244.0.10 dev v-pod-0 table 200", ""),
    ("ip rule add pref 50 from 10.244.0.10 lookup 200", ""),
    ("ip rule add pref 50 to 10.244.0.10 lookup 200", ""),
    ("ip rule add pref 50 fwmark 1/1 lookup 200", ""),
    ("ip rule add pref 50 iif v-client lookup 200", ""),
    ("ip rule add pref 50 to 10.245.0.0/24 prohibit", ""),
    ("ip rule add pref 50 ipproto tcp dport 8080 blackhole", ""),
    ("ip rule add pref 50 ipproto udp dport 53 blackhole", ""),
    ("ip rule del pref 100", ""),
    ("ip link set v-pod-0 down", ""),
    ("ip link set eth1 down", ""),
    ("ip link set overlay down", ""),
    ("ip neigh del 10.245.0.254 dev overlay", ""),
    ("bridge fdb del 02:00:00:00:01:02 dev overlay self", ""),
    ("ip -4 addr flush dev v-pod-0", ""),
    ("ip -4 addr flush dev eth1", ""),
    ("ip addr add 198.18.0.1/24 dev sink", "ip -4 addr flush dev sink"),
    ("sysctl -w net.ipv4.ip_forward=0", ""),
    ("sysctl -w net.ipv4.conf.v-client.forwarding=0", ""),
    ("sysctl -w net.ipv4.conf.all.rp_filter=1", ""),
    ("sysctl -w net.ipv4.conf.all.rp_filter=2", ""),
    ("iptables -P INPUT DROP", ""),
    ("iptables -P FORWARD DROP", ""),
];
/// Many of these fail, since most of it is in place.
const RESET: &str = "set +e
    nft 'add table inet site; delete table inet site; add table inet site; add chain inet site site'
    sysctl -w net.ipv4.ip_forward=1 net.ipv4.conf.v-client.forwarding=1 net.ipv4.conf.all.rp_filter=0
    while ip rule del pref 50; do :; done
    ip -force -batch - <<END
        route flush table 200
        link set v-pod-0 up
        link set eth1 up
        link set overlay up
        addr replace 10.244.0.1 dev v-pod-0
        addr replace 172.31.0.1/24 dev eth1
        neigh replace 10.244.0.10 lladdr 02:00:00:00:00:02 dev v-pod-0
        route replace 10.244.0.10 dev v-pod-0
        route replace default via 192.0.2.2
END
";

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

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Open,
    Unknown,
    Blocked,
}

/// What `explain` says of one origin. `None` if it traces no such client.
fn traced(cluster: &Cluster, target: &str, origin: &str) -> Option<Verdict> {
    let report = cluster.nfmend(&["explain", target]).stdout;
    let mut lines = report.lines().filter(|it| it.contains(&format!("connections from {origin}")));
    let mut lines = lines.by_ref().filter(|it| !it.contains("127.0.0.1"));
    match lines.next() {
        Some(line) if line.contains("are blocked") => Some(Verdict::Blocked),
        Some(line) if line.contains("cannot tell") => Some(Verdict::Unknown),
        _ => (!report.is_empty()).then_some(Verdict::Open),
    }
}

/// Makes some changes. Gives those that took, and what undoes them.
fn change(cluster: &Cluster, random: &mut Rng) -> (Vec<String>, String) {
    let mut changes: Vec<_> = (0..random.usize(1..6)).map(|_| (random_rule(random), "")).collect();
    for _ in 0..random.usize(..4) {
        let (command, undo) = pick(random, CHANGES);
        changes.push((command.into(), undo));
    }
    changes.retain(|(command, _)| cluster.try_sh(command).success());
    let undo = changes.iter().map(|(_, undo)| format!("{undo}\n")).collect();
    (changes.into_iter().map(|(command, _)| command).collect(), undo)
}

/// A rule that picks out some outsiders leaves the way open for others than the test's client.
fn tells_outsiders_apart(command: &str) -> bool {
    command.contains("192.0.2.0/24") || command.contains("203.0.113.7")
}

fn it_agrees_with_real_traffic(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    let peer = Peer::attach(&cluster, PodNetwork::ALL[mode as usize]);
    cluster.api.create(&Service::new("one", 50).ipv4_only().node_port(NODE_PORT).pods(&[0]));
    cluster.api.create(&Service::new("far", 51).ipv4_only().remote([0]));
    cluster.start_proxy();
    // The rules below would cut it off from its API server.
    cluster.stop_proxy();
    cluster.sh("iptables -N SITE; ip link del v-app; ip route del 10.245.0.0/16; ip tuntap add sink mode tun
        ip link set sink up");
    // A real uplink is known by its kind. A veth is one only while some gateway is behind it.
    cluster.sh("ip route add 198.51.100.0/24 via 192.0.2.2");
    // A table that does not exist yet is not saved, and so would keep each round's rules.
    let empty = ["raw", "mangle", "nat"].map(|table| format!("*{table}\nCOMMIT\n")).concat();
    let clean = empty + &cluster.run(&["iptables-save"]);
    let [one, far] = [50, 51].map(|host| SocketAddr::from((V4.cluster_ip(host), 80)));
    let endpoint = SocketAddr::from((V4.pod(0), POD_PORT));
    let clients = [
        ("outside on v-client", &cluster.client, V4.node_port(NODE_PORT)),
        ("pods", &cluster.pods[1], one),
        ("pods", &cluster.pods[1], far),
        ("the node", &**cluster, one),
        ("other nodes", &peer.pod, endpoint),
    ];
    // It remembers the routes to pods, which `explain` asks it about.
    let daemon = Daemon::on(&cluster).args(&["--audit"]).start();
    let rounds = std::env::var("NFMEND_TRACER_ROUNDS").map_or(16, |it| it.parse().unwrap());
    // Traffic leaves an unresolved entry in the place of a deleted one.
    let way_there = peer.way_there().replace("neigh add", "neigh replace");
    let mut random = Rng::with_seed(mode as u64);
    let (mut undo, mut changes, mut results, mut wrong) =
        (String::new(), 0, Vec::new(), Vec::new());
    for _ in 0..rounds {
        cluster.feed(&["iptables-restore"], &clean);
        cluster.try_sh(&format!("{RESET}{undo}{way_there}"));
        wait_until("every client", || {
            clients.iter().all(|(_, client, to)| client.get(*to).is_some())
        });
        daemon.status();
        let commands;
        (commands, undo) = change(&cluster, &mut random);
        changes += commands.len();
        let answers = thread::scope(|scope| {
            let tries = clients.each_ref().map(|(_, client, to)| scope.spawn(|| client.get(*to)));
            tries.map(|it| it.join().unwrap().is_some())
        });
        for ((origin, _, to), works) in clients.iter().zip(answers) {
            let verdict = traced(&cluster, &to.to_string(), origin);
            let is_excused = origin.starts_with("outside")
                && commands.iter().any(|it| tells_outsiders_apart(it));
            match (works, verdict) {
                (false, Some(Verdict::Open)) if is_excused => continue,
                (true, Some(Verdict::Blocked)) | (false, Some(Verdict::Open)) => {
                    wrong.push(format!(
                        "{verdict:?} from {origin} to {to}: {}",
                        commands.join("; ")
                    ));
                }
                (_, Some(Verdict::Unknown)) => {
                    println!("unknown {origin} {to}: {}", commands.join("; "))
                }
                _ => {}
            }
            results.extend(verdict);
        }
    }
    let count = |verdict| results.iter().filter(|&&it| it == verdict).count();
    let [open, unknown, blocked] = [Verdict::Open, Verdict::Unknown, Verdict::Blocked].map(count);
    println!("{mode:?}: {changes} changes; {open} open, {blocked} blocked, {unknown} unknown");
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(blocked > rounds && 20 * unknown <= results.len());
}
