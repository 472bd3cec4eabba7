//! The Node's condition, with the rights that the chart gives.

use std::fs;

use serde_json::{Value, json};

use crate::support::api::NODES;
use crate::support::process::locate;
use crate::support::*;

/// Installs the chart. Returns a token as its pod on this node would have, and a kubeconfig for it.
fn install_chart(cluster: &Cluster) -> (String, String) {
    let (helm, admin) = (locate("helm"), cluster.api.kubeconfig("admin"));
    cluster.sh(&format!(
        "'{}' --kubeconfig '{}' -n kube-system install nfmend '{}/deploy/helm/nfmend' \
         --set image.repository=example/nfmend --no-hooks",
        helm.display(),
        admin.display(),
        env!("CARGO_MANIFEST_DIR")
    ));
    let bound = json!({"apiVersion": "v1", "kind": "Node", "name": NODE_NAME});
    let path = "/api/v1/namespaces/kube-system/serviceaccounts/nfmend/token";
    let issued = cluster.api.post(path, &json!({"spec": {"boundObjectRef": bound}}));
    let token = &issued["status"]["token"];
    let mut config: Value = serde_json::from_slice(&fs::read(admin).unwrap()).unwrap();
    config["users"][0]["user"]["token"] = token.clone();
    let kubeconfig = cluster.write("pod.kubeconfig", config.to_string());
    (token.as_str().unwrap().into(), kubeconfig.display().to_string())
}

/// The server's answer to a dry run of a patch of a Node's status.
fn try_patch(cluster: &Cluster, token: &str, node: &str, patch: &Value) -> String {
    cluster.sh(&format!(
        "curl -sS --noproxy '*' --cacert api.crt -X PATCH -H 'Authorization: Bearer {token}' \
         -H 'Content-Type: application/strategic-merge-patch+json' -d '{patch}' \
         'https://127.0.0.1:6443{NODES}/{node}/status?dryRun=All'"
    ))
}

#[track_caller]
fn wait_for_condition(cluster: &Cluster, status: &str) -> Value {
    eventually(&format!("the condition to be {status}"), || {
        let node = cluster.api.get(&format!("{NODES}/{NODE_NAME}"));
        let mut all = node["status"]["conditions"].as_array().into_iter().flatten();
        let found = all.find(|it| it["type"] == "ServiceRoutingProblem" && it["status"] == status);
        found.cloned().ok_or_else(|| node["status"].to_string())
    })
}

#[test]
fn a_dark_node_says_so_on_its_own_node_and_can_write_nothing_else() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let own_status = format!("{NODES}/{NODE_NAME}/status");
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    cluster.api.patch(&own_status, &ready);
    cluster.api.post(NODES, &json!({"metadata": {"name": "node-2"}}));
    let (token, kubeconfig) = install_chart(&cluster);

    let problem = json!({"type": "ServiceRoutingProblem", "status": "True"});
    eventually("the policy to be in force", || {
        let patch = json!({"status": {"conditions": [problem]}});
        let answer = try_patch(&cluster, &token, "node-2", &patch);
        if answer.contains("only to the Node that its pod runs on") { Ok(()) } else { Err(answer) }
    });
    for patch in [
        json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
        json!({"status": {"capacity": {"cpu": "99"}}}),
        json!({"status": {"addresses": null}}),
        json!({"metadata": {"labels": {"trusted": "yes"}}}),
    ] {
        let answer = try_patch(&cluster, &token, NODE_NAME, &patch);
        assert!(answer.contains("only the condition"), "{patch}: {answer}");
    }

    let flags = ["--kubeconfig", &kubeconfig, "--node-name", NODE_NAME, "--log-level", "debug"];
    let launch = Daemon::on(&cluster).args(&flags);
    let daemon = launch.start();
    wait_for_condition(&cluster, "False");
    crate::api::wait_synced(&daemon, true);
    assert!(cluster.nfmend(&["doctor"]).stdout.contains("sets ServiceRoutingProblem"));
    drop(daemon);

    let daemon = launch.start();
    crate::api::wait_synced(&daemon, true);
    crate::scenario::heals(&cluster, &daemon, cluster.mode().flush());
    cluster.sh("iptables -I FORWARD -j DROP");
    let dark = wait_for_condition(&cluster, "True");
    assert!(dark["reason"] == "NodeDark" && dark["message"].to_string().contains("DROP"), "{dark}");
    let from_the_plugin =
        json!({"type": "ServiceRoutingProblem", "status": "True", "reason": "ServicesBroken"});
    cluster.api.patch(&own_status, &json!({"status": {"conditions": [from_the_plugin]}}));
    wait_until("the reason to return", || {
        wait_for_condition(&cluster, "True")["reason"] == "NodeDark"
    });
    cluster.sh("iptables -D FORWARD 1");
    wait_for_condition(&cluster, "False");
    let log = daemon.log();
    let writes = log.lines().filter(|line| line.contains("PATCH") && line.contains(&own_status));
    assert_eq!(writes.count(), 3, "neither the restart nor the repair is a change");

    cluster.api.patch(&own_status, &ready);
    wait_for_condition(&cluster, "False");
}
