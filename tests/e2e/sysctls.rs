//! Sysctls that are kept on.

use crate::support::*;

const FORWARD: &str = "net.ipv4.ip_forward";
const FORWARD6: &str = "net.ipv6.conf.all.forwarding";
const EXTRA: &str = "net.ipv4.ip_nonlocal_bind";

#[test]
fn what_was_on_while_kube_proxy_ran_is_kept_on_on_nftables() {
    let cluster = Cluster::start(Mode::Nftables);
    cluster.set_sysctl(FORWARD6, "0");
    cluster.set_sysctl(EXTRA, "1");
    let daemon = Daemon::on(&cluster).config("").start();
    let comes_back = |name: &str| {
        let earlier = daemon.incidents().len();
        cluster.set_sysctl(name, "0");
        let incident = daemon.wait_for_incident(earlier, |one| one["outcome"] == "repaired");
        assert_eq!(incident["backend"], "sysctl");
        assert!(incident["objects"].to_string().contains(name), "{incident}");
        assert_eq!(cluster.sysctl(name), "1");
    };

    comes_back(FORWARD);
    wait_for("an answer", || cluster.client.get(V4.node_port(NODE_PORT)));
    assert_eq!(cluster.sysctl(FORWARD6), "0", "it was never on");
    cluster.set_sysctl(FORWARD6, "1");
    daemon.wait_in_sync();
    comes_back(FORWARD6);

    cluster.write("config.toml", format!("sysctls = [{EXTRA:?}, \"net.bridge.none\"]"));
    let warnings = || daemon.status()["warnings"].to_string();
    wait_until("the new list", || warnings().contains("net.bridge.none"));
    comes_back(EXTRA);
    cluster.set_sysctl(FORWARD, "0");
    daemon.wait_in_sync();
    assert_eq!(cluster.sysctl(FORWARD), "0", "it is off the list");
}

#[test]
#[ignore = "unloads a module: scripts/guest e2e sysctls"]
fn an_unloaded_br_netfilter_is_reported_and_left_unloaded() {
    const BRIDGE: &str = "net.bridge.bridge-nf-call-iptables";
    let node = Netns::new(Iptables::Nft);
    assert_eq!(node.sh("grep -c guest_init= /proc/cmdline || true"), "1\n", "not in the guest");
    node.sh("modprobe br_netfilter; ip link add cni0 up type bridge
        ip addr add 10.244.0.1/24 dev cni0; ip link add pod0 master cni0 up type veth");
    let _proxy = node.resident("kube-proxy");
    let daemon = Daemon::start(&node);
    let warns = || daemon.status()["warnings"].to_string().contains("br_netfilter is not loaded");

    node.set_sysctl(BRIDGE, "0");
    wait_until("the sysctl to return", || node.sysctl(BRIDGE) == "1");
    assert!(!warns());
    node.sh("rmmod br_netfilter");
    wait_until("a warning", warns);
    holds_for(2.0, "it stays unloaded", || !node.sh("lsmod").contains("br_netfilter"));
    node.sh("modprobe br_netfilter");
    daemon.wait_in_sync();
    assert!(!warns());
}
