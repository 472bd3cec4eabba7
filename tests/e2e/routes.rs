//! Routes and ip rules that an owner declares, and a pod network's way to other nodes.

use crate::scenario::stop_cleanly;
use crate::support::*;

const FLANNEL: &str = r#"
[[owner]]
name = "flannel"
writers = ["flanneld"]
routes = [{ to = "10.5.0.0/16" }, { to = "fd05::/16" }]
ip_rules = [{ priority = 512 }]
"#;
const LINK: &str = "ip link add a0 type veth peer name b0; ip link set a0 up; ip link set b0 up
    ip addr add 192.0.2.1/24 dev a0";

fn declared(node: &Netns) -> String {
    node.sh("ip route show root 10.5.0.0/16; ip -6 route show root fd05::/16; ip rule show priority 512")
}

#[test]
fn declared_routes_follow_their_owner_and_nobody_else() {
    let node = Netns::new(Iptables::Nft);
    node.sh(LINK);
    node.sh("ip route add 10.5.1.0/24 via 192.0.2.2; ip route add 10.6.0.0/24 via 192.0.2.2");
    let mut flannel = node.resident("flanneld");
    let daemon = Daemon::on(&node).config(FLANNEL).start();
    flannel.sh("ip route add 10.5.2.0/24 via 192.0.2.3; ip route add 10.5.3.0/24 via 192.0.2.4
                ip route add fd05:1::/64 dev a0; ip rule add priority 512 to 10.5.0.0/16 lookup 100");
    daemon.wait_in_sync();
    flannel.sh("ip route del 10.5.3.0/24");
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0);
    let before = declared(&node);
    assert_eq!(before.lines().count(), 4, "{before}");

    for damage in [
        "ip route del 10.6.0.0/24; ip route del 10.5.1.0/24",
        "ip route replace 10.5.2.0/24 via 192.0.2.9",
        "ip -6 route del fd05:1::/64",
        "ip rule del priority 512",
    ] {
        let earlier = daemon.incidents().len();
        node.sh_as("networkd", &format!("{damage}; true"));
        let incident = daemon.wait_for_incident(earlier, |one| one["outcome"] == "repaired");
        assert_eq!(incident["writer"], "networkd", "{incident}");
        assert_eq!(declared(&node), before, "after {damage}");
    }
    // A poll may come between one write and its event, but not every time.
    assert!(daemon.incidents().iter().any(|incident| incident["source"] == "event"));
    assert_eq!(node.sh("ip route show 10.6.0.0/24"), "", "nobody declared it");

    let earlier = daemon.incidents().len();
    node.sh("ip link set a0 down");
    daemon.wait_for_incident(earlier, |one| one["reason"].to_string().contains("link a0 is down"));
    assert_eq!(daemon.owner("flannel", "route")["in_sync"], false);
    node.sh("ip link set a0 up");
    wait_until("the routes to return with their link", || declared(&node) == before);
    daemon.wait_in_sync();
}

#[test]
fn a_declared_route_returns_when_its_link_is_made_again() {
    let node = Netns::new(Iptables::Nft);
    node.sh(LINK);
    node.sh("ip route add 10.5.1.0/24 via 192.0.2.2");
    let daemon = Daemon::on(&node).config(FLANNEL).start();
    let before = declared(&node);
    node.sh_as("networkd", "ip link del a0");
    daemon.wait_for_incident(0, |one| one["outcome"] != "repaired");
    node.sh_as("networkd", LINK);
    wait_until("the route", || declared(&node) == before);
    daemon.wait_in_sync();
}

const POD_RANGES: &str = "for range in iptables:10.244.0.0/15 ip6tables:fd00:244::/56; do
    ${range%%:*} -N FLANNEL-FWD; ${range%%:*} -A FORWARD -j FLANNEL-FWD
    ${range%%:*} -A FLANNEL-FWD -s ${range#*:} -j ACCEPT; done";

fn paths(node: &Netns) -> String {
    node.sh("(ip route show table all; ip rule; ip -6 rule; ip neigh show nud permanent) |
        grep -v -e fe80 -e ff00 | sort")
}

/// Direct routes are known by the pod network's rules, and the others by who wrote them.
#[test]
fn the_way_to_another_node_returns_after_a_bounce_and_a_network_manager() {
    for network in PodNetwork::ALL {
        let node = Node::new(Iptables::Nft);
        let (peer, mut flannel) = (Peer::attach(&node, network), node.resident("flanneld"));
        flannel.sh(POD_RANGES);
        if network == PodNetwork::Direct {
            flannel.sh(&peer.way_there());
        }
        let daemon = Daemon::start(&node);
        if network != PodNetwork::Direct {
            flannel.sh(&peer.way_there());
        }
        wait_until("the routes", || daemon.owner("flannel", "route")["state"] == "guarding");
        daemon.wait_in_sync();
        let bounce = match network {
            PodNetwork::Vxlan => "ip link set overlay down; sleep 0.2; ip link set overlay up",
            _ => {
                "ip link set eth1 down; sleep 0.2; ip link set eth1 up
                ip addr add fd00:31::1/64 dev eth1 nodad"
            }
        };
        let manager = "ip route del 10.245.0.0/24 table 0 || ip route del 10.245.0.0/24 table 100
            ip rule del priority 100 || true";
        let before = paths(&node);
        for (seen, (program, damage)) in
            [("admin", bounce), ("systemd-networkd", manager)].into_iter().enumerate()
        {
            node.sh_as(program, damage);
            daemon.wait_for_incident(seen, |it| it["outcome"] == "repaired");
            daemon.wait_in_sync();
            assert_eq!(paths(&node), before, "{network:?} after {damage}");
            for plan in [V4, V6] {
                wait_for("the far pod", || node.app.get((plan.remote_pod(0), POD_PORT)));
            }
            if seen == 0 {
                let opened = daemon.incidents().into_iter().filter(|it| it["follow_up"] == false);
                assert_eq!(opened.count(), 1, "{network:?}: {:#?}", daemon.incidents());
            }
        }
    }
}

#[test]
fn the_route_to_a_node_that_left_while_the_tunnel_was_down_stays_gone() {
    let node = Netns::new(Iptables::Nft);
    let mut flannel = node.resident("flanneld");
    flannel.sh(POD_RANGES);
    flannel.sh("ip link add flannel.1 up type vxlan id 1 dstport 8472 nolearning
        for node in 1 2 3 4; do
            ip neigh add 10.244.$node.0 lladdr 02:00:00:00:00:0$node dev flannel.1
            bridge fdb add 02:00:00:00:00:0$node dev flannel.1 dst 192.0.2.$node self permanent
            ip route add 10.244.$node.0/24 via 10.244.$node.0 dev flannel.1 onlink
        done");
    let daemon = Daemon::start(&node);
    wait_until("the routes", || daemon.owner("flannel", "route")["state"] == "guarding");
    // One node leaves before nfmend has seen the link go down, one after, and one after its restart.
    daemon.signal(Signal::STOP);
    node.sh("ip link set flannel.1 down");
    flannel.sh("bridge fdb del 02:00:00:00:00:03 dev flannel.1 self");
    daemon.signal(Signal::CONT);
    daemon.wait_for_incident(0, |it| it["reason"].to_string().contains("link flannel.1 is down"));
    flannel.sh("bridge fdb del 02:00:00:00:00:02 dev flannel.1 self");
    wait_until("two nodes' routes", || daemon.owner("flannel", "route")["objects"]["route"] == 2);
    let seen = daemon.incidents().len();
    stop_cleanly(daemon);
    let daemon = Daemon::start(&node);
    daemon.wait_for_incident(seen, |it| it["reason"].to_string().contains("flannel.1 is down"));
    flannel.sh("bridge fdb del 02:00:00:00:00:04 dev flannel.1 self");
    node.sh("ip link set flannel.1 up");
    daemon.wait_in_sync();
    let paths = paths(&node);
    let counts = [1, 2, 3, 4].map(|node| paths.matches(&format!("10.244.{node}.0 ")).count());
    assert_eq!(counts, [2, 0, 0, 0], "{paths}");
}

#[test]
fn the_route_to_a_node_whose_ip_rule_went_while_the_link_was_down_stays_gone() {
    let node = Netns::new(Iptables::Nft);
    node.sh(LINK);
    let mut flannel = node.resident("flanneld");
    flannel.sh(POD_RANGES);
    let daemon = Daemon::start(&node);
    flannel.sh("for node in 2 3; do
            ip route add 10.244.$node.0/24 via 192.0.2.$node table 100
            ip rule add priority 100 to 10.244.$node.0/24 lookup 100
        done");
    wait_until("the routes", || daemon.owner("flannel", "route")["objects"]["route"] == 2);
    node.sh("ip link set a0 down");
    daemon.wait_for_incident(0, |it| it["reason"].to_string().contains("link a0 is down"));
    flannel.sh("ip rule del priority 100 to 10.244.3.0/24");
    node.sh("ip link set a0 up");
    daemon.wait_in_sync();
    assert_eq!(node.sh("ip route show table 100").trim(), "10.244.2.0/24 via 192.0.2.2 dev a0");
}
