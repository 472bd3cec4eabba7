//! A host-network pod that nfmend has never heard of, on a real kubelet.

use serde_json::json;

use super::kubelet::{PODS, RealNode, SYSTEM_PODS};
use crate::support::{Mode, eventually, holds_for, wait_until};

/// It writes only what is missing, so its second pod writes nothing.
const AGENT: &str = "iptables -C FORWARD -i acme+ -j ACCEPT || {
    iptables -t nat -N ACME-MASQ; iptables -t nat -A ACME-MASQ -d 203.0.113.0/24 -j MASQUERADE
    iptables -t nat -A POSTROUTING -j ACME-MASQ; iptables -A FORWARD -i acme+ -j ACCEPT
    ipset create peers hash:ip; ipset add peers 203.0.113.5
    iptables -A INPUT -m set --match-set peers src -m comment --comment acme -j ACCEPT
    nft 'add table inet acme; add chain inet acme deny
         add rule inet acme deny ip saddr 203.0.113.6 drop'
    ip route add 203.0.113.0/24 dev lo table 77; }
    exec sleep 1000";
const WIPE: &str = "iptables -F; iptables -t nat -F; nft flush ruleset; ipset flush
    ip route flush table 77 || true";

fn start_agent(node: &RealNode, name: &str) {
    let proxy =
        node.api.get(&format!("{SYSTEM_PODS}/{}", node.wait_for_pod(SYSTEM_PODS, "kube-proxy")));
    let container = json!({
        "name": "agent", "image": proxy["spec"]["containers"][0]["image"], "command": ["sh", "-ec", AGENT],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
    });
    let spec =
        json!({"hostNetwork": true, "containers": [container], "terminationGracePeriodSeconds": 1});
    node.api.post(PODS, &json!({"metadata": {"name": name}, "spec": spec}));
    node.wait_for_pod(PODS, name);
}

/// The rules, ipset members and routes that the pod writes.
fn rules_and_routes(node: &RealNode) -> Vec<String> {
    let listing = node.try_sh(
        "set +e; iptables-save | grep -i '^-A.*acme'; ipset save | grep '^add peers'
         nft list table inet acme | grep saddr; ip route show table all | grep 'table 77'",
    );
    listing.stdout.lines().map(String::from).collect()
}

/// The back ends on which the pod is guarded.
fn guarded(node: &RealNode) -> usize {
    let status = node.nfmend(&["status", "--json"]).stdout;
    let status: serde_json::Value = serde_json::from_str(&status).unwrap_or_default();
    let owners = status["owners"].as_array().into_iter().flatten();
    owners.filter(|it| it["owner"] == "pod-acme" && it["state"] == "guarding").count()
}

#[track_caller]
fn survives_a_wipe(node: &RealNode, rules: &[String], what: &str) {
    eventually(what, || match guarded(node) {
        4 => Ok(()),
        _ => Err(node.nfmend(&["status"]).stdout + &node.pod_logs()),
    });
    node.sh(WIPE);
    eventually(what, || {
        let now = rules_and_routes(node);
        if now == rules { Ok(()) } else { Err(format!("{now:#?}\n{}", node.pod_logs())) }
    });
}

#[test]
fn on_a_real_node_a_pod_owns_what_it_writes_for_as_long_as_it_runs() {
    let node = RealNode::start(Mode::IptablesNft);
    node.install_chart();
    start_agent(&node, "acme-bcdfg");
    wait_until("the pod's rules", || rules_and_routes(&node).len() == 7);
    let rules = rules_and_routes(&node);
    node.exec("acme-bcdfg", "sh -c 'iptables -A FORWARD -o acme+ -j DROP; sleep 2'");
    survives_a_wipe(&node, &rules, "the pod's own rules, and not those of an exec");

    node.delete_pod(SYSTEM_PODS, &node.wait_for_pod(SYSTEM_PODS, "nfmend"));
    node.delete_pod(PODS, "acme-bcdfg");
    wait_until("the first pod's end", || guarded(&node) == 0);
    start_agent(&node, "acme-hjklm");
    node.wait_for_pod(SYSTEM_PODS, "nfmend");
    survives_a_wipe(&node, &rules, "the rules of the pod's successor, after nfmend's restart");

    node.delete_pod(PODS, "acme-hjklm");
    wait_until("the pod's end", || guarded(&node) == 0);
    node.sh(WIPE);
    holds_for(1.5, "nothing returns for a pod that has gone", || {
        rules_and_routes(&node).is_empty()
    });
}
