//! The Helm chart on a real kubelet. Where a machine cannot run one, `scripts/test` says so and
//! leaves out the tests whose names contain `on_a_real_node`.

mod docker;
mod engine;
mod image;
mod kubelet;
mod observed;
mod podman;
mod sandbox;

use serde_json::{Value, json};

use self::kubelet::{PODS, RealNode, SYSTEM_PODS};
use crate::support::api::SERVICES;
use crate::support::wait::within;
use crate::support::{Mode, NODE_PORT, POD_PORT, V4, eventually, wait_for, wait_until};

const HOST_PORT: u16 = 8081;
const SHOP_NODE_PORT: u16 = 30080;

#[test]
fn on_a_real_node_with_iptables_nft() {
    pods_come_and_go_around_repairs(Mode::IptablesNft);
}

#[test]
fn on_a_real_node_with_iptables_legacy() {
    pods_come_and_go_around_repairs(Mode::IptablesLegacy);
}

/// nftables mode has no canary, so nfmend has kubelet restart kube-proxy.
#[test]
fn on_a_real_node_an_nftables_table_that_was_emptied_before_nfmend_came_is_cured() {
    let node = RealNode::start(Mode::Nftables);
    wait_for_answer(&node, NODE_PORT, "pod-");
    node.sh("nft flush table ip kube-proxy");
    node.install_chart();
    within(90.0, "traffic", || {
        node.client.get((V4.node, NODE_PORT)).ok_or_else(|| node.pod_logs())
    });
    assert!(node.pod_logs().contains("to be started again by kubelet"), "{}", node.pod_logs());
    wait_for("a fine node", || node.nfmend(&["status"]).success().then_some(()));
    let doctor = node.nfmend(&["doctor"]).stdout;
    assert!(doctor.contains("by ending kube-proxy"), "{doctor}");
}

#[test]
fn on_a_real_node_a_hosts_script_pauses_nfmend_and_helm_notices() {
    let node = RealNode::start(Mode::IptablesNft);
    node.install_chart();
    node.sh("host/nfmend wrap -- host/nfmend pause --for 10m; host/nfmend status");
    assert!(!node.helm("test nfmend").success());
    assert_test_pod_goes(&node);
    node.sh("host/nfmend resume");
    node.helm("test nfmend").expect("helm test");
    assert_test_pod_goes(&node);

    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/nfmend");
    let upgrade =
        node.helm(&format!("upgrade nfmend '{chart}' --reuse-values --set config=typo=1"));
    assert!(upgrade.stderr.contains("pre-upgrade hooks failed"), "{upgrade:?}");
    assert_eq!(node.api.get("/apis/batch/v1/jobs")["items"], json!([]));
}

/// With an older Helm the pod must stay, for `helm test --logs`.
#[track_caller]
fn assert_test_pod_goes(node: &RealNode) {
    let version = node.helm("version --short").stdout;
    let is_old = ["v3.", "v4.0.", "v4.1."].iter().any(|old| version.starts_with(old));
    let path = format!("{SYSTEM_PODS}?labelSelector=app.kubernetes.io/name%3Dnfmend-job");
    wait_until("the test's pod to go", || {
        node.api.get(&path)["items"].as_array().map(Vec::len) == Some(is_old.into())
    });
}

/// One story, because a node is slow to start.
fn pods_come_and_go_around_repairs(mode: Mode) {
    let node = RealNode::start(mode);
    node.install_chart();
    let port = json!({"port": 80, "targetPort": POD_PORT, "nodePort": SHOP_NODE_PORT});
    let spec = json!({"type": "NodePort", "selector": {"app": "shop"}, "ports": [port]});
    node.api.post(SERVICES, &json!({"metadata": {"name": "shop"}, "spec": spec}));
    node.add_pod("shop", HOST_PORT);
    wait_for_answer(&node, HOST_PORT, "shop");
    wait_for_answer(&node, SHOP_NODE_PORT, "shop");

    let proxy = node.wait_for_pod(SYSTEM_PODS, "kube-proxy");
    node.delete_pod(SYSTEM_PODS, &proxy);
    let proxy = node.wait_for_pod(SYSTEM_PODS, "kube-proxy");
    node.wait_for_proxy_sync();
    assert_eq!(incidents(&node), [] as [Value; 0], "a new pod and a new kube-proxy are no drift");

    node.sh(mode.flush());
    wait_for_answer(&node, HOST_PORT, "shop");
    wait_for_answer(&node, SHOP_NODE_PORT, "shop");
    let repair = wait_for("an incident", || incidents(&node).pop());
    assert_eq!(repair["outcome"], "repaired", "{repair}");

    node.delete_pod(PODS, "shop");
    node.add_pod("heir", HOST_PORT);
    wait_for_answer(&node, HOST_PORT, "heir");
    wait_for_answer(&node, NODE_PORT, "pod-");
    let rules = node.sh("iptables -t nat -S");
    let pods_chains = rules.lines().filter(|line| line.starts_with("-N CNI-"));
    assert_eq!(pods_chains.filter(|line| !line.contains("HOSTPORT")).count(), 2, "{rules}");
    assert_eq!(incidents(&node), [repair]);
    let mut warnings = node.warnings();
    warnings
        .retain(|text| text.contains("FailedKillPod") || text.contains("FailedCreatePodSandBox"));
    assert_eq!(warnings, [""; 0]);

    // A process that exits at once may be gone before its cgroup is read.
    node.exec(&proxy, "sh -c 'sleep 1; iptables -t nat -F; sleep 1; exit'");
    let flush = wait_for("a second incident", || incidents(&node).into_iter().nth(1));
    let place = ["namespace", "pod", "container"].map(|field| flush["who"][field].as_str());
    assert_eq!(place, ["kube-system", &proxy, "kube-proxy"].map(Some), "{flush}");
}

#[track_caller]
fn wait_for_answer(node: &RealNode, port: u16, pod: &str) {
    let reply = wait_for(&format!("port {port}"), || node.client.get((V4.node, port)));
    assert!(reply.pod.starts_with(pod), "{reply:?}");
}

/// The journal, once nfmend is in sync.
#[track_caller]
fn incidents(node: &RealNode) -> Vec<Value> {
    eventually("nfmend check to pass", || {
        let check = node.nfmend(&["check"]);
        if check.success() { Ok(()) } else { Err(check.stdout + &check.stderr) }
    });
    let journal = node.nfmend(&["incidents", "--json"]).expect("nfmend incidents");
    journal.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}
