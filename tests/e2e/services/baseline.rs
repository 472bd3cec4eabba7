//! A node's verdict does not depend on what happened to it before.

use crate::scenario::*;
use crate::support::*;

/// Closes every node port but that of `web` to outsiders.
const FIREWALL: &str = "nft 'add table ip fw; flush table ip fw
    add chain ip fw in { type filter hook prerouting priority -200; }
    add rule ip fw in tcp dport 30000 accept
    add rule ip fw in iifname v-client tcp dport { 30000-32767 } counter drop'";

#[track_caller]
fn assert_stays_fine(cluster: &Cluster, daemon: &Daemon, what: &str) {
    wait_until_fine(cluster);
    daemon.never_breaks(what, || cluster.nfmend(&["status"]).success());
}

/// All rules and the saved state are gone, and then the firewall, nfmend and kube-proxy start.
fn reboot(cluster: &mut Cluster, daemon: Daemon, firewall: &str) -> Daemon {
    stop_cleanly(daemon);
    cluster.stop_proxy();
    cluster.sh(&format!("nft flush ruleset; rm state/state; {firewall}"));
    let daemon = Daemon::start(cluster);
    cluster.start_proxy();
    wait_until("a trace", || daemon.status()["services"]["traced"].as_u64() > Some(0));
    daemon
}

#[test]
fn a_firewall_stays_meant_and_a_block_stays_an_outage() {
    let mut cluster = Cluster::start(Mode::IptablesNft);
    cluster.sh(FIREWALL);
    let daemon = Daemon::start(&cluster);
    cluster.api.create(&other());
    cluster.settle();
    assert_eq!(cluster.client.get(V4.node_port(30001)), None);
    assert_stays_fine(&cluster, &daemon, "a new Service behind the firewall");

    pause(&cluster);
    cluster.sh("nft flush ruleset");
    wait_until_broken(&cluster, &daemon, "");
    resume(&cluster);
    wait_for("an answer", || cluster.client.get(V4.node_port(30001)));
    wait_until_fine(&cluster);
    cluster.sh(FIREWALL);
    assert_stays_fine(&cluster, &daemon, "the same firewall after a flush");

    let edited = FIREWALL.replace("add rule ip fw in tcp dport 30000 accept", "");
    cluster.sh(&edited);
    let cause = wait_until_broken(&cluster, &daemon, "30000-32767");
    assert_eq!(cause["services"].to_string(), r#"["default/web"]"#);
    daemon.wait_for_incident(0, |one| has_kind(one, "obstructed"));
    cluster.scale_web(&[]);
    wait_until_fine(&cluster);
    cluster.scale_web(&[0]);
    let daemon = reboot(&mut cluster, daemon, &edited);
    let cause = wait_until_broken(&cluster, &daemon, "30000-32767");
    assert_eq!(cause["services"].to_string(), r#"["default/web"]"#);

    let daemon = reboot(&mut cluster, daemon, FIREWALL);
    assert_stays_fine(&cluster, &daemon, "the first firewall after a reboot");
}

#[test]
fn on_nftables_an_endpoint_in_a_closed_range_is_no_outage_but_a_lost_route_is() {
    let cluster = Cluster::start(Mode::Nftables);
    let (unreachable, dropped) = (V4.remote_pod(1), V4.remote_pod(256));
    cluster.sh(&format!(
        "ip route add unreachable {unreachable}; iptables -A FORWARD -d {dropped}/24 -j DROP"
    ));
    let daemon = Daemon::start(&cluster);
    cluster.api.create(&Service::new("mistyped", 90).ipv4_only().remote([1, 256]));
    cluster.settle();
    // As Calico keeps one for the node's block. A pod goes before its endpoint does.
    cluster.sh("ip route add blackhole 10.244.0.0/26");
    wait_until_fine(&cluster);
    cluster.sh("ip link del v-pod-2");
    assert_stays_fine(&cluster, &daemon, "nothing was changed that blocks");
    assert_eq!(daemon.status()["services"]["intended"], 3);

    cluster.sh(&format!("ip route del {}", V4.pod(1)));
    wait_until_degraded(&cluster, &daemon, "blackhole");
}
