//! The standby, under a real kube-proxy and real traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::thread;

use serde_json::Value;

use crate::cni::Pod;
use crate::scenario::*;
use crate::support::node::Plan;
use crate::support::traffic::ask;
use crate::support::*;

in_modes!([iptables legacy nftables]:
    alone_it_treats_traffic_as_kube_proxy_does,
    no_connection_fails_across_a_flush,
    a_sticky_client_keeps_the_pod_that_kube_proxy_chose,
);

/// Empties kube-proxy's NAT chains in both families.
pub fn flush(mode: Mode) -> &'static str {
    match mode {
        Mode::Nftables => "nft 'flush table ip kube-proxy; flush table ip6 kube-proxy'",
        _ => "iptables -w -t nat -F; ip6tables -w -t nat -F",
    }
}

fn start(cluster: &Cluster, config: &str) -> Daemon {
    let daemon = Daemon::on(cluster).config(&format!("standby = true\n{config}")).start();
    wait_until("the standby", || tables(cluster).len() == 2);
    daemon
}

/// Such as `table ip nfmend-standby-0a1b2c3d`.
pub fn tables(netns: &Netns) -> Vec<String> {
    let all = netns.sh("nft list tables");
    all.lines().filter(|line| line.contains("nfmend-standby-")).map(String::from).collect()
}

fn listing(netns: &Netns) -> String {
    tables(netns).iter().map(|table| netns.sh(&format!("nft --stateless list {table}"))).collect()
}

fn status(daemon: &Daemon) -> Value {
    daemon.status()["standby"].clone()
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Seen {
    /// By this pod, which saw this source.
    Answered(String, IpAddr),
    Failed(ErrorKind),
}

/// What many connections meet. With two pods, one is missed once in 2^29 times.
fn observe(from: &Netns, to: SocketAddr, udp: bool) -> BTreeSet<Seen> {
    let mut seen = BTreeSet::new();
    for _ in 0..if to.port() == NODE_PORT { 60 } else { 30 } {
        match if udp { from.connect_udp(to).and_then(ask) } else { from.connect(to).and_then(ask) }
        {
            Ok(Reply { pod, source }) => seen.insert(Seen::Answered(pod, source)),
            Err(error) => {
                seen.insert(Seen::Failed(error.kind()));
                break;
            }
        };
    }
    seen
}

/// Every kind of client against every frontend of every shape but SCTP and affinity.
fn survey(cluster: &Cluster) -> BTreeMap<(&'static str, SocketAddr), BTreeSet<Seen>> {
    let clients: [(_, &Netns); 4] = [
        ("outside", &cluster.client),
        ("pod", &cluster.app),
        ("endpoint", &cluster.pods[0]),
        ("node", cluster),
    ];
    let mut targets = Vec::new();
    for plan in [V4, V6] {
        targets.extend(
            [10, 11, 14, 15, 16, 17, 18, 19, 20].map(|n| SocketAddr::new(plan.cluster_ip(n), 80)),
        );
        targets.extend([16, 17, 18, 19].map(|n| SocketAddr::new(plan.external_ip(n), 80)));
        targets.extend([0, 11, 14, 15, 16, 17, 18].map(|n| plan.node_port(NODE_PORT + n)));
        // Not a node port, though it has the number of one.
        targets.push(SocketAddr::new(plan.pod(1), NODE_PORT));
    }
    let is_udp = |to: SocketAddr| {
        to.port() == 30011 || [V4, V6].iter().any(|it| it.cluster_ip(11) == to.ip())
    };
    thread::scope(|scope| {
        let each = |&(name, from)| {
            let chunks = targets.chunks(targets.len().div_ceil(4));
            chunks.map(move |some| {
                scope.spawn(move || {
                    Vec::from_iter(
                        some.iter().map(|&to| ((name, to), observe(from, to, is_udp(to)))),
                    )
                })
            })
        };
        let threads: Vec<_> = clients.iter().flat_map(each).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn alone_it_treats_traffic_as_kube_proxy_does(mode: Mode) {
    let cluster = Cluster::with_shapes(mode);
    // A refusal is told from a drop by its ICMP error, so none may be held back.
    cluster.set_sysctl("net.ipv4.icmp_ratemask", "0");
    cluster.sh("echo > /proc/sys/net/ipv6/icmp/ratemask");
    // pod-2 also plays the endpoint on another node.
    for plan in [V4, V6] {
        let remote = plan.remote_pod(60_000);
        cluster.pods[2].sh(&format!("ip addr add {remote} dev eth0"));
        cluster.sh(&format!("ip route add {remote} via {} dev v-pod-2", plan.pod(2)));
    }
    let real = survey(&cluster);
    let count = |wanted: fn(&Seen) -> bool| real.values().flatten().filter(|it| wanted(it)).count();
    assert!(count(|it| matches!(it, Seen::Answered(..))) > 150);
    assert!(count(|it| *it == Seen::Failed(ErrorKind::ConnectionRefused)) >= 16, "{real:?}");
    assert!(count(|it| *it == Seen::Failed(ErrorKind::TimedOut)) >= 8);
    let assert_as_real = |when: &str| {
        let now = survey(&cluster);
        let differs = real.iter().filter(|(case, seen)| now[case] != **seen);
        let lines =
            differs.map(|(case, seen)| format!("{case:?}: {seen:?}, now {:?}\n", now[case]));
        assert_eq!(lines.collect::<String>(), "", "{when}");
    };

    let daemon = start(&cluster, "");
    let notes = status(&daemon)["notes"].clone();
    assert!(
        notes.as_array().unwrap().iter().all(|it| it.as_str().unwrap().contains("affinity")),
        "{notes}"
    );
    assert_as_real("beside the real rules");

    cluster.proxy().signal(Signal::STOP);
    daemon.signal(Signal::STOP);
    if mode != Mode::Nftables {
        cluster.sh(flush(mode));
        assert_as_real("beside the real filter rules");
        cluster.sh(damage::wipe(mode));
    }
    cluster.sh("nft flush ruleset");
    assert_eq!(cluster.sh("nft list tables").lines().count(), 2);
    assert_as_real("alone");
    for plan in [V4, V6] {
        let sticky = Vec::from_iter(observe(&cluster.app, (plan.cluster_ip(13), 80).into(), false));
        assert!(
            matches!(sticky[..], [Seen::Answered(_, source)] if source == plan.app()),
            "{sticky:?}"
        );
        // The kernel may have no SCTP sockets, so this one shape is checked in the table.
        let sctp = format!("{} . sctp . 80 . 0:1 : {} . 8080", plan.cluster_ip(12), plan.pod(1));
        assert!(listing(&cluster).contains(&sctp));
    }
}

fn no_connection_fails_across_a_flush(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = start(&cluster, "");
    cluster.scale_web(&[1, 2]);
    wait_until("the standby to follow", || !listing(&cluster).contains(&V4.pod(0).to_string()));
    let before = cluster.kube_rules().unordered();
    let probes = [
        Probe::start(&cluster.client, V4.node_port(NODE_PORT), 500, 4),
        Probe::start(&cluster.app, V6.web(), 500, 4),
    ];
    let mut scripts = vec![flush(mode), damage::wipe(mode)];
    if mode != Mode::IptablesLegacy {
        scripts.push("nft flush ruleset");
    }
    for script in scripts {
        // Once at full speed, and once with the repair held back so that the gap is wide.
        for held_back in [false, true] {
            let seen = daemon.incidents().len();
            daemon.signal(if held_back { Signal::STOP } else { Signal::CONT });
            cluster.sh(script);
            probes.iter().for_each(Probe::wait_healthy);
            daemon.signal(Signal::CONT);
            let incident = daemon
                .wait_for_incident(seen, |it| it["outcome"] == "repaired" && it["standby"] == true);
            assert_eq!(incident["outage_seconds"], 0.0);
            assert_eq!(incident["open_connections_at_risk"], false);
            eventually(script, || before.same_as(&cluster.kube_rules().unordered()));
            daemon.wait_in_sync();
        }
    }
    for traffic in probes.map(Probe::stop) {
        assert_eq!((traffic.failed(), traffic.broken), (0, 0), "of {}", traffic.attempts.len());
        assert_eq!(traffic.pods(), ["pod-1", "pod-2"].into());
    }
}

fn a_sticky_client_keeps_the_pod_that_kube_proxy_chose(mode: Mode) {
    const COUNT: usize = 6;
    let cluster = Cluster::start(mode);
    let sticky = |n: usize| {
        let service = Service::new(&format!("sticky-{n}"), 30 + n).node_port(30100 + n as u16);
        service.with("sessionAffinity", "ClientIP")
    };
    (0..COUNT).for_each(|n| cluster.api.create(&sticky(n)));
    cluster.settle();
    let daemon = start(&cluster, "");
    let pods = |address: fn(&Plan, usize) -> SocketAddr| {
        let mut pods = Vec::new();
        for plan in [V4, V6] {
            for from in [&cluster.client, &cluster.app] {
                pods.extend(
                    (0..COUNT).map(|n| wait_for("an answer", || from.get(address(&plan, n))).pod),
                );
            }
        }
        pods
    };
    let node_ports = |plan: &Plan, n| plan.node_port(30100 + n as u16);
    let cluster_ips = |plan: &Plan, n| SocketAddr::new(plan.cluster_ip(30 + n), 80);

    // The flush makes kube-proxy forget, so in the second round it has chosen again.
    for _ in 0..2 {
        let chosen = pods(node_ports);
        daemon.signal(Signal::STOP);
        let before = cluster.kube_rules().unordered();
        cluster.sh(damage::wipe(mode));
        assert_eq!(pods(node_ports), chosen);
        assert_eq!(pods(cluster_ips), chosen, "a Service's frontends share their clients");
        daemon.signal(Signal::CONT);
        eventually("the repair", || before.same_as(&cluster.kube_rules().unordered()));
    }

    pods(node_ports);
    (0..COUNT).for_each(|n| cluster.api.scale(&sticky(n).pods(&[2])));
    cluster.scale_web(&[2]);
    wait_until("the standby to follow", || {
        let text = listing(&cluster);
        [V4, V6].iter().all(|plan| (0..2).all(|n| !text.contains(&format!(": {} .", plan.pod(n)))))
    });
    daemon.signal(Signal::STOP);
    cluster.sh(flush(mode));
    assert!(pods(node_ports).iter().all(|pod| pod == "pod-2"), "a removed pod keeps no client");
}

#[test]
fn a_pod_reaches_itself_in_the_layout_of_kube_proxy_1_36() {
    let node = Node::new(Iptables::Nft);
    let (web, pod) = (V4.web().ip(), V4.pod(0));
    let rules = format!(
        "table ip kube-proxy {{
         set cluster-ips {{ type ipv4_addr; elements = {{ {web} }}; }}
         set hairpin-connections {{ type ipv4_addr . ipv4_addr . inet_proto . inet_service
           elements = {{ {pod} . {pod} . tcp . {POD_PORT} }}; }}
         chain service-AAAAAAAA-default/web/tcp/p {{
           meta l4proto tcp dnat ip addr . port to {pod} . {POD_PORT}; }}
         map service-ips {{ type ipv4_addr . inet_proto . inet_service : verdict
           elements = {{ {web} . tcp . 80 : goto service-AAAAAAAA-default/web/tcp/p }}; }}
         chain services {{
           ip daddr @cluster-ips ip saddr != 10.244.0.0/16 mark set mark or 0x4000
           ip daddr . meta l4proto . th dport vmap @service-ips; }}
         chain masquerading {{
           mark and 0x4000 != 0 mark set mark xor 0x4000 masquerade fully-random
           ct status dnat ip saddr . ip daddr . meta l4proto . th dport @hairpin-connections masquerade fully-random; }}
         chain nat-prerouting {{ type nat hook prerouting priority -100; jump services; }}
         chain nat-output {{ type nat hook output priority -100; jump services; }}
         chain nat-postrouting {{ type nat hook postrouting priority 100; jump masquerading; }}
         }}"
    );
    let mut proxy = node.resident("kube-proxy");
    proxy.sh(&format!("nft -f {}", node.write("rules.nft", rules).display()));
    let daemon = Daemon::on(&node).args(&["--standby"]).start();
    wait_until("the standby", || tables(&node).len() == 1);
    daemon.signal(Signal::STOP);
    for damage in ["true", "nft flush chain ip kube-proxy masquerading", "nft flush ruleset"] {
        node.sh(damage);
        let sources = [&node.pods[0], &node.app, &node.client]
            .map(|from| wait_for("an answer", || from.get(V4.web())).source);
        assert_eq!(sources, [V4.gateway(), V4.app(), V4.gateway()], "{damage}");
    }
}

#[test]
fn on_nftables_a_reload_leaves_it_up() {
    let cluster = Cluster::start(Mode::Nftables);
    let daemon = start(&cluster, "proxy_lag = \"19s\"\n");
    let before = tables(&cluster);
    cluster.write("config.toml", "standby = true\nproxy_lag = \"20s\"\n");
    daemon.signal(Signal::HUP);
    daemon.wait_for_log("reloaded");
    heals(&cluster, &daemon, "nft flush ruleset");
    assert_eq!(tables(&cluster), before, "a table that was lifted comes back under a new name");
}

#[test]
fn what_another_rule_exempts_stays_exempt() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = start(&cluster, "");
    let (client, app) = (V4.client, V4.app());
    cluster.sh(&format!(
        "iptables -t nat -N SKIP; iptables -t nat -A SKIP -s {client} -j ACCEPT
         iptables -t nat -I PREROUTING -p tcp --dport {NODE_PORT} -j SKIP
         iptables -t nat -I POSTROUTING -s {app} -j RETURN"
    ));
    wait_until("the exemptions", || listing(&cluster).contains(&format!("ip saddr {app} accept")));
    let assert_exempt = || {
        assert_eq!(cluster.client.get(V4.node_port(NODE_PORT)), None);
        assert_eq!(wait_for("an answer", || cluster.client.get(V4.web())).source, V4.gateway());
        assert_eq!(wait_for("an answer", || cluster.app.get(V4.node_port(NODE_PORT))).source, app);
    };
    assert_exempt();
    daemon.signal(Signal::STOP);
    cluster.sh("iptables -t nat -F KUBE-SERVICES; iptables -t nat -F KUBE-POSTROUTING");
    assert_exempt();
    cluster.sh("iptables -t nat -F");
    assert_exempt();
}

#[test]
fn a_diverted_client_never_reaches_a_pod_and_a_udp_flow_leaves_a_removed_one() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let dns = |pod| Service::new("dns", 53).protocol("UDP").pods(&[pod]);
    cluster.api.create(&dns(0));
    cluster.settle();
    let daemon = start(&cluster, "");

    // The stopped daemon leaves the standby behind kube-proxy, as a large ruleset does.
    let flow = cluster.app.connect_udp((V4.cluster_ip(53), 80)).unwrap();
    assert_eq!(ask(&flow).unwrap().pod, "pod-0");
    daemon.signal(Signal::STOP);
    cluster.api.scale(&dns(1));
    wait_until("kube-proxy to move the flow", || ask(&flow).is_ok_and(|it| it.pod == "pod-1"));
    cluster.proxy().signal(Signal::STOP);
    cluster.sh("iptables -t nat -F PREROUTING; conntrack -D -p udp");
    assert_eq!(ask(&flow).unwrap().pod, "pod-0");
    daemon.signal(Signal::CONT);
    wait_until("the flow to leave", || ask(&flow).is_ok_and(|it| it.pod == "pod-1"));
    daemon.wait_in_sync();

    cluster.sh(&format!(
        "iptables -t nat -I PREROUTING -s {} -p tcp --dport {NODE_PORT} -j REDIRECT --to-ports 9
         iptables -t nat -I PREROUTING -s {} -p tcp --dport 80 -j DNAT --to {}:9",
        V4.client,
        V4.app(),
        V4.gateway()
    ));
    wait_until("the copy", || listing(&cluster).contains(&format!("ip saddr {} ", V4.app())));
    daemon.signal(Signal::STOP);
    cluster.sh("iptables -t nat -F");
    assert_eq!(cluster.client.get(V4.node_port(NODE_PORT)), None);
    assert_eq!(cluster.app.get(V4.web()), None);
    wait_for("an answer to the others", || cluster.client.get(V4.web()));
}

#[test]
fn a_redirect_in_another_table_outlasts_a_flush_of_the_ruleset_on_nftables() {
    let cluster = Cluster::start(Mode::Nftables);
    let daemon = start(&cluster, "");
    cluster.sh(&format!(
        "nft 'table inet firewall {{ chain early {{ type nat hook prerouting priority -110
           ip saddr {} accept; ip6 saddr ::1 redirect
           meta nfproto ipv4 tcp dport {{ 81, {NODE_PORT} }} redirect to :9; }}; }}'",
        V4.app()
    ));
    wait_until("the copy", || listing(&cluster).contains(&format!("ip saddr {} return", V4.app())));
    assert_eq!(status(&daemon)["notes"].to_string(), "[]");
    crate::on_demand::wrapped(&cluster, "nft flush ruleset", || {
        daemon.never_breaks("no diverted client reaches a pod", || {
            cluster.client.get(V4.node_port(NODE_PORT)).is_none()
        });
        for (from, plan) in [(&cluster.app, V4), (&cluster.client, V6)] {
            wait_for("an answer to the others", || from.get(plan.node_port(NODE_PORT)));
        }
    });
}

#[test]
fn pause_standing_down_and_exit_remove_it_on_nftables() {
    let mut cluster = Cluster::start(Mode::Nftables);
    let mut daemon = start(&cluster, "stand_down_after = \"2s\"\n");
    let wait_for_tables =
        |netns: &Netns, count| wait_until("the tables", || tables(netns).len() == count);
    assert_eq!(status(&daemon)["state"], "active");

    pause(&cluster);
    assert_eq!(tables(&cluster), [""; 0], "a pause is in force once it returns");
    assert_eq!(status(&daemon)["state"], "lifted");
    resume(&cluster);
    wait_for_tables(&cluster, 2);

    cluster.stop_proxy();
    wait_for_state(&daemon, Mode::Nftables, "stood-down");
    wait_for_tables(&cluster, 0);
    cluster.start_proxy();
    wait_for_tables(&cluster, 2);

    daemon.stop(Signal::KILL);
    wait_for_tables(&cluster, 0);
    stop_cleanly(start(&cluster, ""));
    wait_for_tables(&cluster, 0);
}

#[test]
fn the_stock_tools_work_beside_it() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let save = || cluster.sh("iptables-save 2>&1 | grep -v '^#.* on ' | sed 's/\\[[0-9:]*\\]//'");
    let before = save();
    let daemon = start(&cluster, "");
    assert_eq!(save(), before);
    let standby = listing(&cluster);
    cluster.sh("iptables-save | iptables-restore");
    assert!(!cluster.try_sh(&format!("nft delete {}", tables(&cluster)[0])).success());
    daemon.wait_in_sync();
    assert_eq!(listing(&cluster), standby);
}

in_modes!([iptables legacy]:
    by_default_it_is_kept_up_in_a_table_that_any_tool_may_change,
    it_carries_host_ports_and_the_pods_masquerading,
);

fn it_carries_host_ports_and_the_pods_masquerading(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::start(&cluster);
    let pod = Pod::add(&cluster, "bridge", "web", 2, 8443);
    wait_until("the copy", || listing(&cluster).contains("dnat to 10.88.0.2:"));
    assert_eq!(status(&daemon)["notes"].to_string(), "[]");

    cluster.proxy().signal(Signal::STOP);
    daemon.signal(Signal::STOP);
    cluster.sh("iptables -t nat -F");
    pod.wait_reachable(&cluster);
    pod.wait_masqueraded();
    let unmasqueraded = wait_for("an answer", || cluster.app.get((V4.pod(0), POD_PORT)));
    assert_eq!(unmasqueraded.source, V4.app());
    daemon.signal(Signal::CONT);
    let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    assert_eq!((&incident["standby"], &incident["outage_seconds"]), (&true.into(), &0.0.into()));

    pod.delete();
    wait_until("the copy to go", || !listing(&cluster).contains("10.88.0.2"));
}

fn by_default_it_is_kept_up_in_a_table_that_any_tool_may_change(mode: Mode) {
    let cluster = Cluster::start(mode);
    let mut daemon = Daemon::start(&cluster);
    wait_until("the standby", || tables(&cluster).len() == 2);
    let content = || {
        let listed =
            cluster.try_sh("nft list tables | grep standby | sort | sed 's/^/list /' | nft -f -");
        Vec::from_iter(listed.stdout.lines().filter(|it| !it.contains("expires")).map(String::from))
    };
    let (whole, table) = (content(), &tables(&cluster)[0]["table ".len()..]);
    cluster.sh(&format!("nft list table {table} | sed 's/standby-/standby-old/' > old.nft"));
    for edit in [
        format!("nft flush table {table}"),
        format!("nft flush set {table} lease"),
        format!("nft insert rule {table} nat-prerouting accept"),
        format!("nft add table {table} '{{ flags dormant; }}'"),
        format!("(echo delete table {table}; nft list table {table}) | nft -f -"),
        "nft list tables | grep standby | while read -r it; do nft delete $it; done".into(),
        "nft -f old.nft".into(),
    ] {
        cluster.sh(&edit);
        wait_until(&edit, || content() == whole && listing(&cluster).contains("timeout 3m"));
    }
    assert_eq!(daemon.incidents().len(), 0);

    let probe = Probe::start(&cluster.client, V4.node_port(NODE_PORT), 500, 4);
    let incident = heals(&cluster, &daemon, "iptables -t nat -F");
    assert_eq!((&incident["standby"], &incident["outage_seconds"]), (&true.into(), &0.0.into()));
    probe.wait_healthy();
    let traffic = probe.stop();
    assert_eq!((traffic.failed(), traffic.broken), (0, 0));
    assert_eq!(incident["open_connections_at_risk"], false);
    if mode == Mode::IptablesNft {
        assert!(!cluster.nfmend(&["doctor"]).stdout.contains("standby = true"));
        let incident = heals(&cluster, &daemon, "nft flush ruleset");
        assert_eq!(incident["open_connections_at_risk"], true, "{incident}");
        assert!(cluster.nfmend(&["doctor"]).stdout.contains("set `standby = true`"));
        wait_until("the standby", || content() == whole);
    }

    // What a killed daemon leaves behind serves only while its lease lasts.
    daemon.stop(Signal::KILL);
    cluster.proxy().signal(Signal::STOP);
    cluster.sh("iptables -t nat -F");
    wait_for("an answer", || cluster.client.get(V4.node_port(NODE_PORT)));
    let left = tables(&cluster);
    for table in left.iter().map(|it| &it["table ".len()..]) {
        cluster.sh(&format!(
            "nft 'flush set {table} lease; add element {table} lease {{ 0 timeout 50ms }}'"
        ));
    }
    wait_until("the lease to end", || cluster.client.get(V4.node_port(NODE_PORT)).is_none());
    let daemon = Daemon::start(&cluster);
    wait_until("the old copies to go", || tables(&cluster).iter().all(|it| !left.contains(it)));
    stop_cleanly(daemon);
    assert_eq!(tables(&cluster), [""; 0]);
}

#[test]
fn a_saved_ruleset_loads_once_its_standby_is_gone_on_nftables() {
    let cluster = Cluster::with_shapes(Mode::Nftables);
    let daemon = start(&cluster, "");
    let saved = cluster.dir().join("saved.nft").display().to_string();
    cluster.sh(&format!("(echo flush ruleset; nft list ruleset) > {saved}"));

    let refused = cluster.try_sh(&format!("nft -f {saved}"));
    assert!(refused.stderr.contains("Operation not permitted"), "{}", refused.stderr);
    // The recipe in docs/standby.md.
    cluster.sh(&format!("sed '/^table .* nfmend-standby-/,/^}}/d' {saved} | nft -f -"));

    stop_cleanly(daemon);
    let daemon = start(&cluster, "");
    let own = tables(&cluster);
    cluster.sh(&format!("nft -f {saved}"));
    assert_eq!(tables(&cluster), own, "the saved copy goes when nft exits");
    daemon.wait_in_sync();
    wait_for("an answer", || cluster.client.get(V4.node_port(NODE_PORT)));
}

#[test]
#[ignore = "is for a kernel without owner tables: scripts/guest --kernel 5.10"]
fn an_old_kernel_is_named_and_repair_goes_on() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::on(&cluster).args(&["--standby"]).start();
    let incident = heals(&cluster, &daemon, "iptables -t nat -F");
    let (is_old, status) = (cluster.sh("uname -r").starts_with("5.10."), status(&daemon));
    assert_eq!(status["state"], if is_old { "unavailable" } else { "active" });
    assert_eq!(status["notes"].to_string().contains("no owner tables"), is_old, "{status}");
    assert_eq!(incident["standby"], !is_old);
    stop_cleanly(daemon);
    let daemon = Daemon::start(&cluster);
    wait_until("the default standby", || tables(&cluster).len() == 2);
    assert_eq!(heals(&cluster, &daemon, "iptables -t nat -F")["standby"], true);
}
