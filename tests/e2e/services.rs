//! "Fine" means that Services work: what breaks them is reported while it lasts, and a broken state
//! is never defended.

mod baseline;
mod probes;

use serde_json::Value;

use crate::scenario::*;
use crate::support::traffic::Responder;
use crate::support::*;

in_modes!([iptables legacy nftables]: what_cuts_services_off_is_named_while_it_lasts);
in_modes!([iptables nftables]: what_is_meant_is_no_outage, a_node_that_was_broken_first_can_be_cured);
in_both_modes!(each_endpoint_is_judged, a_family_with_no_rules_is_an_outage);

/// Whether each kind of client gets an answer from `web`.
fn all_answer(cluster: &Cluster) -> bool {
    cluster.client.get(V4.node_port(NODE_PORT)).is_some()
        && cluster.app.get(V4.web()).is_some()
        && cluster.get(V4.web()).is_some()
}

fn what_cuts_services_off_is_named_while_it_lasts(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::start(&cluster);
    let native = "nft 'add table inet site; add chain inet site forward { type filter hook forward \
                  priority 5; }; add rule inet site forward ct state vmap { established : accept, \
                  new : drop }'";
    let route = "ip route add blackhole 10.0.0.0/8 table 52; ip rule add pref 5270 lookup 52";
    let mut faults = vec![
        ("iptables -A FORWARD -j REJECT", "iptables -D FORWARD -j REJECT", "-A FORWARD -j REJECT"),
        (native, "nft delete table inet site", "chain inet site forward"),
        (
            route,
            "ip rule del pref 5270; ip route flush table 52",
            "table 52, which the ip rule 5270",
        ),
        (
            "sysctl -w net.ipv4.conf.v-client.forwarding=0",
            "sysctl -w net.ipv4.conf.v-client.forwarding=1",
            "v-client.forwarding is 0",
        ),
        (
            "iptables -t raw -A OUTPUT -d 10.96.0.0/16 -j NOTRACK",
            "iptables -t raw -F",
            "keeps them from NAT",
        ),
        ("iptables -I INPUT -i v-pod+ -j DROP", "iptables -D INPUT 1", "stops their replies"),
    ];
    if mode != Mode::Nftables {
        faults.push((
            "iptables -t nat -I PREROUTING -j ACCEPT",
            "iptables -t nat -D PREROUTING 1",
            "past kube-proxy's NAT",
        ));
    }
    for (fault, cure, what) in faults {
        let seen = daemon.incidents().len();
        cluster.sh_as("hardening", fault);
        let cause = wait_until_broken(&cluster, &daemon, what);
        assert!(!all_answer(&cluster), "`{fault}` breaks nothing");
        assert_eq!(cause["writer"], "hardening", "{cause}");
        assert!(cause["services"].to_string().contains("default/web"), "{cause}");
        for command in [&["doctor"][..], &["explain", "default/web"]] {
            let output = cluster.nfmend(command);
            assert!(output.code == 1 && output.stdout.contains(what), "{command:?}: {output:?}");
        }
        let opened = daemon.wait_for_incident(seen, |one| one["outcome"] == "reported");
        assert!(has_kind(&opened, "obstructed") && opened["writer"] == "hardening", "{opened}");

        cluster.sh(cure);
        let closed = daemon.wait_for_incident(seen, |one| one["outcome"] == "resolved");
        assert!(closed["outage_seconds"].as_f64() > Some(0.0), "{closed}");
        wait_until_fine(&cluster);
        assert!(all_answer(&cluster), "after `{cure}`");
    }
    assert_eq!(daemon.metric("nfmend_repairs_total", &[]), 0.0);
    assert!(daemon.metric("nfmend_services_broken_seconds_total", &[]) > 0.0);
}

fn what_is_meant_is_no_outage(mode: Mode) {
    let cluster = Cluster::with_shapes(mode);
    cluster.sh("iptables -t mangle -A PREROUTING -i v-client -p tcp --dport 30000:32767 -j DROP");
    let daemon = Daemon::start(&cluster);
    assert_eq!(cluster.client.get(V4.node_port(NODE_PORT)), None);
    cluster.sh("iptables -N bans; iptables -A bans -s 203.0.113.7 -j REJECT
        iptables -I INPUT -p tcp --dport 22 -j bans; iptables -I FORWARD -j bans
        iptables -I FORWARD -m limit --limit 1/hour -j LOG
        iptables -N cali-FORWARD; iptables -A cali-FORWARD -d 10.244.0.12 -j DROP
        iptables -I FORWARD -j cali-FORWARD");
    cluster.api.scale(&Service::new("cluster-ip", 10).pods(&[]));
    cluster.settle();
    daemon.never_breaks("the node is fine", || cluster.nfmend(&["status"]).success());
    assert_eq!(daemon.incidents(), [] as [Value; 0]);
    let services = daemon.status()["services"].clone();
    assert!(
        services["traced"].as_u64() > Some(30) && services["intended"].as_u64() > Some(0),
        "{services}"
    );
}

/// Also the runbook's cure by hand.
fn a_node_that_was_broken_first_can_be_cured(mode: Mode) {
    let mut cluster = Cluster::start(mode);
    let (damage, removal) = match mode {
        Mode::Nftables => ("nft flush table ip kube-proxy", "nft delete table ip kube-proxy"),
        _ => ("iptables -t nat -F", "iptables -t nat -X"),
    };
    cluster.sh(damage);
    assert_eq!(cluster.nfmend(&["doctor"]).code, 1, "with no daemon");
    let launch = Daemon::on(&cluster).config("restart_kube_proxy = false");
    stop_cleanly(launch.start());
    let daemon = launch.start();
    wait_until_broken(&cluster, &daemon, "");
    wait_until("a resync", || daemon.metric("nfmend_resyncs_total", &[]) > 0.0);

    cluster.sh(removal);
    let incident = daemon.wait_for_incident(0, |one| one["outcome"] == "repaired");
    assert!(incident["decisions"].to_string().contains("broken-state"), "{incident}");
    assert_eq!(cluster.nfmend(&["status"]).code, 1);
    cluster.restart_proxy();
    wait_until("traffic", || all_answer(&cluster));
    wait_until_fine(&cluster);
    heals(&cluster, &daemon, mode.flush());
}

/// kube-proxy does not refill an emptied endpoint chain, even after a restart.
#[test]
fn one_emptied_nftables_endpoint_chain_is_cured_and_costs_no_other_rule_its_guard() {
    let mut cluster = brisk_cluster(Mode::Nftables);
    let empty_one = "nft flush chain ip kube-proxy \
        $(nft list table ip kube-proxy | grep -om1 'endpoint-[^ ]*/web/tcp[^ ]*')";
    cluster.sh(empty_one);
    let daemon = Daemon::on(&cluster).config("restart_kube_proxy = false").start();
    wait_until_degraded(&cluster, &daemon, "is empty");
    cluster.sh("nft flush ruleset");
    daemon.wait_for_incident(0, |one| one["outcome"] == "repaired");
    assert!((0..20).all(|_| all_answer(&cluster)));
    cluster.restart_proxy();
    cluster.wait_for_fresh_rules("a restart by hand");
    stop_cleanly(daemon);

    std::fs::remove_file(cluster.state_dir().join("state")).unwrap();
    cluster.sh(empty_one);
    let _daemon = able_to_resync(&cluster).start();
    assert_eq!(converge(&mut cluster, "one emptied chain"), 1);
}

fn each_endpoint_is_judged(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::start(&cluster);
    let (first, last) = (V4.pod(0), V6.pod(2));
    for (fault, cure, what, endpoint) in [
        (
            format!("iptables -I FORWARD -d {first} -j DROP"),
            "iptables -D FORWARD 1".to_owned(),
            "-j DROP",
            first,
        ),
        (
            format!("ip route add unreachable {last} metric 1"),
            format!("ip route del unreachable {last} metric 1"),
            "unreachable",
            last,
        ),
    ] {
        cluster.sh(&fault);
        wait_until_degraded(&cluster, &daemon, what);
        assert_eq!(daemon.metric("nfmend_services_broken", &[]), 0.0);
        assert_eq!(cluster.app.get((endpoint, POD_PORT)), None);
        assert_eq!(cluster.nfmend(&["doctor"]).code, 1);
        let explained = cluster.nfmend(&["explain", "default/web"]);
        let marked = format!("to {} are blocked", std::net::SocketAddr::new(endpoint, POD_PORT));
        assert!(explained.code == 1 && explained.stdout.contains(&marked), "{explained:?}");
        cluster.sh(&cure);
        wait_until_fine(&cluster);
    }
}

/// The other family's Services work, and the damage is older than nfmend.
fn a_family_with_no_rules_is_an_outage(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    cluster.setup.flags.push("--iptables-sync-period=1h".into());
    cluster.start_proxy();
    cluster.sh(match mode {
        Mode::Nftables => "nft delete table ip6 kube-proxy",
        _ => "iptables -t nat -F; iptables -t nat -X",
    });
    let daemon = Daemon::on(&cluster).config("restart_kube_proxy = false").start();
    let family = if mode == Mode::Nftables { "IPv6" } else { "IPv4" };
    wait_until_broken(&cluster, &daemon, &format!("has no {family} rules"));
    cluster.restart_proxy();
    wait_until_fine(&cluster);
}

#[test]
fn a_resync_cures_an_emptied_nftables_table() {
    let mut cluster = brisk_cluster(Mode::Nftables);
    cluster.sh("nft flush table ip kube-proxy");
    let _daemon = able_to_resync(&cluster).start();
    assert!(converge(&mut cluster, "an emptied table") > 0);
    wait_until_fine(&cluster);
}

#[test]
fn no_nftables_rules_are_an_outage_and_kube_proxy_is_not_ended_unless_it_would_start_again() {
    let mut cluster = Cluster::start(Mode::Nftables);
    cluster.sh("nft flush ruleset");
    let daemon = Daemon::start(&cluster);
    wait_until_broken(&cluster, &daemon, "has no rules");
    daemon.wait_for_log("nfmend has no way to ask");
    assert!(cluster.nfmend(&["doctor"]).stdout.contains("no way to ask"));
    assert_eq!(cluster.proxy.as_mut().unwrap().exited(), None);
    cluster.restart_proxy();
    wait_until_fine(&cluster);
}

#[test]
fn damage_shows_as_broken_services_while_repairs_are_off() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::on(&cluster).args(&["--audit"]).api(&cluster).start();
    cluster.sh_as("nightly-compliance-hardening", "iptables -t nat -F KUBE-SERVICES; sleep 0.2");
    let cause = wait_until_broken(&cluster, &daemon, "KUBE-SERVICES is empty");
    assert_eq!(cause["writer"], "nightly-compliance-hardening");
    assert_eq!(daemon.metric("nfmend_resyncs_total", &[]), 0.0);
    wait_until("an Event", || {
        cluster.api.get("/api/v1/events").to_string().contains("ServicesBroken")
    });
    assert!(!daemon.incidents().iter().any(|one| has_kind(one, "obstructed")), "it is the drift's");
}

#[test]
fn route_localnet_and_bridge_netfilter_are_traced() {
    let cluster = Cluster::start(Mode::IptablesNft);
    // Two pods on a bridge, with the addresses of pods 10 and 11.
    cluster.sh(
        "ip link add cni0 type bridge; ip addr add 10.244.0.17/28 dev cni0; ip link set cni0 up",
    );
    let pods = [10, 11].map(|index| {
        let pod = cluster.sibling();
        cluster.sh(&format!(
            "ip link add v{index} up master cni0 type veth peer name eth0 netns {}",
            pod.path()
        ));
        pod.sh(&format!(
            "ip link set eth0 up; ip addr add {}/28 dev eth0; ip route add default via 10.244.0.17",
            V4.pod(index)
        ));
        pod
    });
    let _server = Responder::start(&pods[0], "bridged", POD_PORT);
    cluster.api.create(&Service::new("bridged", 90).ipv4_only().pods(&[10]));
    cluster.settle();
    let daemon = Daemon::on(&cluster).config("sysctls = []").start();
    for (name, client, to) in [
        ("net.bridge.bridge-nf-call-iptables", &pods[1], (V4.cluster_ip(90), 80)),
        ("net.ipv4.conf.all.route_localnet", &**cluster, ([127, 0, 0, 1].into(), NODE_PORT)),
    ] {
        cluster.set_sysctl(name, "1");
        wait_for("an answer", || client.get(to));
        wait_until_fine(&cluster);
        cluster.set_sysctl(name, "0");
        wait_until_broken(&cluster, &daemon, name);
        assert_eq!(client.get(to), None);
        cluster.set_sysctl(name, "1");
    }
}

in_both_modes!(a_change_to_one_service_has_only_that_one_traced_again);

fn a_change_to_one_service_has_only_that_one_traced_again(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    (0..40).for_each(|index| cluster.api.create(&Service::filler(index, 2)));
    cluster.start_proxy();
    let daemon = Daemon::on(&cluster).args(&["--log-level", "debug"]).start();
    wait_until_fine(&cluster);
    let before = daemon.log().len();
    cluster.scale_web(&[1]);
    wait_until_fine(&cluster);
    let counts = || -> Vec<usize> {
        let log = daemon.log().split_off(before);
        log.split(" traced=")
            .skip(1)
            .map(|rest| rest.split(' ').next().unwrap().parse().unwrap())
            .collect()
    };
    wait_until("a trace", || counts().iter().sum::<usize>() > 0);
    // Its cluster IP and its node port, in both families.
    assert!(counts().iter().all(|&count| count <= 4), "{:?}", counts());

    let rounds = counts().len();
    cluster.sh("ip link del v-pod-2");
    wait_until("a trace after a pod's end", || counts().len() > rounds);
    assert!(counts().iter().all(|&count| count < 40), "{:?}", counts());
}

#[test]
fn a_block_stays_an_outage_across_restarts_until_it_is_accepted_as_meant() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    wait_until_fine(&cluster);
    cluster.sh("iptables -t mangle -A PREROUTING -i v-client -p tcp --dport 30000:32767 -j DROP");
    daemon.wait_for_incident(0, |one| has_kind(one, "obstructed"));
    daemon.crash();

    let daemon = Daemon::start(&cluster);
    wait_until_broken(&cluster, &daemon, "30000:32767");
    daemon.wait_for_incident(1, |one| has_kind(one, "obstructed"));
    cluster.nfmend(&["accept"]).expect("nfmend accept");
    cluster.nfmend(&["accept", "--blocks", "--dry-run"]).expect("a dry run");
    assert_eq!(cluster.nfmend(&["status"]).code, 1);
    cluster.nfmend(&["accept", "--blocks"]).expect("nfmend accept --blocks");
    assert_eq!(cluster.client.get(V4.node_port(NODE_PORT)), None);
    daemon.wait_for_incident(2, |one| one["outcome"] == "accepted");
    stop_cleanly(daemon);

    let daemon = Daemon::start(&cluster);
    daemon.never_breaks("the block is meant", || cluster.nfmend(&["status"]).success());
    cluster.sh("iptables -I FORWARD -j DROP");
    wait_until_broken(&cluster, &daemon, "FORWARD");
    let refused = cluster.nfmend(&["accept", "--blocks"]);
    assert!(refused.code == 1 && refused.stdout.contains("cannot be taken"), "{refused:?}");
}

/// The stand-in's `iptables-restore` runs until its input ends.
#[test]
fn a_long_first_sync_is_an_outage_but_is_not_begun_anew() {
    let netns = Netns::new(Iptables::Nft);
    let first_sync = "iptables -t mangle -N KUBE-PROXY-CANARY
        { touch begun; until [ -e synced ]; do sleep 0.1; done; } | iptables-restore --noflush
        sleep 600";
    let _proxy = netns.spawn_as("kube-proxy", first_sync);
    wait_until("the first sync", || netns.dir().join("begun").exists());
    let daemon = Daemon::start(&netns);
    let has_canary = || netns.rules().has("ip mangle KUBE-PROXY-CANARY");
    daemon.wait_for_incident(0, |one| one["reason"] == "kube-proxy runs, but has no rules");
    daemon.never_breaks("no resync during the sync", has_canary);

    netns.write("synced", "");
    wait_until("a resync, since that sync wrote nothing", || !has_canary());
}

#[test]
fn a_long_first_sync_that_succeeds_is_not_followed_by_a_resync() {
    let netns = Netns::new(Iptables::Nft);
    let rules = "*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-NODEPORTS - [0:0]\n\
        -A PREROUTING -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES\n\
        -A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS\nCOMMIT\n";
    netns.write("rules", rules);
    let first_sync = "iptables -t mangle -N KUBE-PROXY-CANARY
        { touch begun; until [ -e synced ]; do sleep 0.1; done; cat rules; } |
            iptables-restore --noflush
        sleep 600";
    let _proxy = netns.spawn_as("kube-proxy", first_sync);
    wait_until("the first sync", || netns.dir().join("begun").exists());
    let daemon = Daemon::start(&netns);
    daemon.wait_for_incident(0, |one| one["reason"] == "kube-proxy runs, but has no rules");
    let has_not_asked = || daemon.metrics().sum("nfmend_resyncs_total", &[]) == 0.0;
    daemon.never_breaks("no resync during the sync", has_not_asked);

    netns.write("synced", "");
    daemon.wait_for_incident(0, |one| one["outcome"] == "resolved");
    daemon.never_breaks("no resync after the sync", has_not_asked);
    assert!(netns.rules().has("ip mangle KUBE-PROXY-CANARY"));
}
