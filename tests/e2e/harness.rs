//! The test bed itself, so that a fault in it is not taken for one in nfmend.

use std::fs;
use std::path::Path;

use crate::scenario::assert_shapes_answer;
use crate::support::*;

#[test]
fn commands_run_in_a_namespace_that_leaves_nothing_behind() {
    let node = Node::new(Iptables::Legacy);
    let ours = fs::read_link("/proc/thread-self/ns/net").unwrap();
    assert_ne!(node.sh("readlink /proc/self/ns/net").trim(), ours.to_str().unwrap());
    assert!(node.sh("iptables --version").contains("legacy"));

    let parent = "sh -c 'cat /proc/$PPID/comm'";
    assert_eq!(node.sh_as("flanneld", parent), "flanneld\n");
    assert_eq!(node.resident("kubelet").sh(parent), "kubelet\n");

    let shell = node.spawn("shell", &["sh", "-c", "sleep 600 & echo $!; wait"]);
    let grandchild: u32 = wait_for("a pid", || shell.log().trim().parse().ok());
    let dir = node.dir().to_owned();
    drop((shell, node));
    wait_until("the grandchild to end", || !Path::new(&format!("/proc/{grandchild}/cwd")).exists());
    assert!(!dir.exists());
}

fn kube_proxy_serves_every_shape(mode: Mode) {
    let cluster = Cluster::with_shapes(mode);
    assert_shapes_answer(&cluster);
    cluster.scale_web(&[1]);
    cluster.wait_for_fresh_rules("an undisturbed node");

    let before = cluster.kube_rules();
    let probe = Probe::start(&cluster.client, V4.node_port(NODE_PORT), 1000, 2);
    cluster.sh(mode.flush());
    let flushed = std::time::Instant::now();
    wait_until("failures", || probe.since(flushed).failed() > 10);
    let traffic = probe.stop();
    assert_eq!(traffic.pods(), ["pod-1"].into());
    assert!(!traffic.recovered() && !traffic.outage().is_zero());
    assert!(before.same_as(&cluster.kube_rules()).is_err());
}

#[test]
fn kube_proxy_serves_every_shape_on_iptables() {
    kube_proxy_serves_every_shape(Mode::IptablesNft);
}

#[test]
fn kube_proxy_serves_every_shape_on_nftables() {
    kube_proxy_serves_every_shape(Mode::Nftables);
}

#[test]
fn pods_of_both_nodes_reach_each_other_on_every_pod_network() {
    for network in PodNetwork::ALL {
        for node in [Node::new(Iptables::Nft), Node::bridged(Iptables::Nft)] {
            let peer = Peer::attach(&node, network);
            node.sh(&peer.way_there());
            for plan in [V4, V6] {
                let there =
                    wait_for("the peer's pod", || node.app.get((plan.remote_pod(0), POD_PORT)));
                assert_eq!((there.pod.as_str(), there.source), ("far", plan.app()), "{network:?}");
                let here = wait_for("our pod", || peer.pod.get((plan.pod(0), POD_PORT)));
                assert_eq!(here.source, plan.remote_pod(0), "{network:?}");
            }
        }
    }
}

#[test]
fn a_comparison_of_nftables_rules_misses_no_detail() {
    const TABLE: &str = r#"flush ruleset
        table ip t { comment "table";
          chain a { comment "chain"; tcp dport 80 drop comment "rule"; udp dport 53 accept; }
          chain b { type filter hook input priority 0; policy accept; }
          set s { type ipv4_addr; size 9; flags timeout; comment "set"; }
          map m { type ipv4_addr : verdict; elements = { 10.0.0.1 comment "element" : goto a }; }
        }"#;
    let netns = Netns::new(Iptables::Nft);
    let load = |text: &str| {
        netns.feed(&["nft", "-f", "-"], text);
        netns.rules()
    };
    let original = load(TABLE);
    original.assert_same(&load(TABLE), "the same table again");
    for (old, new) in [
        ("\"table\"", "\"other\""),
        ("\"chain\"", "\"other\""),
        ("\"rule\"", "\"other\""),
        ("\"set\"", "\"other\""),
        ("\"element\"", "\"other\""),
        ("table ip t {", "table ip t { flags dormant;"),
        ("flags timeout", "flags dynamic,timeout"),
        ("policy accept", "policy drop"),
        ("dport 53", "dport 54"),
        ("goto a", "jump a"),
    ] {
        assert_ne!(load(&TABLE.replace(old, new)), original, "{old} became {new}");
    }
}
