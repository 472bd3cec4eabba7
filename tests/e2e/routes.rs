//! Routes and ip rules that an owner declares.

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
