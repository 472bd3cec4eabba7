//! `nfmend doctor` on healthy and unhealthy nodes.

use serde_json::Value;

use crate::cli::as_nobody;
use crate::support::daemon::binary;
use crate::support::*;

#[track_caller]
fn assert_finds(output: &Output, topic: &str, level: &str, words: &str) {
    let findings: Vec<Value> = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let matches = |finding: &Value| {
        finding["topic"] == topic
            && finding["level"] == level
            && finding.to_string().contains(words)
    };
    assert!(findings.iter().any(matches), "no {level} on {topic} with {words:?}: {findings:#?}");
    assert!(findings.iter().all(|one| one["mend"].is_string() == (one["level"] != "ok")));
    let fine = findings.iter().all(|finding| finding["level"] != "problem");
    assert_eq!(output.code, i32::from(!fine));
}

#[test]
fn it_names_each_fault_of_a_cluster_node_with_its_mend() {
    let mut cluster = Cluster::start(Mode::IptablesNft);
    let doctor = |cluster: &Cluster, user: &str, node: &str| {
        let file = cluster.api.kubeconfig(user);
        let file = file.to_str().unwrap();
        cluster.nfmend(&["doctor", "--json", "--kubeconfig", file, "--node-name", node])
    };
    let daemon = Daemon::on(&cluster).api(&cluster).args(&["--standby=false"]).start();
    crate::api::wait_synced(&daemon, true);
    let without_flags = cluster.nfmend(&["doctor", "--json"]);
    assert_finds(&without_flags, "api", "ok", "the daemon");
    assert_finds(&without_flags, "standby", "ok", "off; a flush of the");
    let healthy = doctor(&cluster, "proxier", NODE_NAME);
    assert_finds(&healthy, "kube-proxy", "ok", "iptables mode on iptables-nft");
    assert_finds(&healthy, "kube-proxy", "ok", &format!("pid {}", cluster.proxy().pid()));
    for topic in
        ["privileges", "daemon", "nf_tables", "conntrack", "back-ends", "forwarding", "api"]
    {
        assert_finds(&healthy, topic, "ok", "");
    }
    assert_finds(&healthy, "condition", "warning", "patch nodes/status");
    assert!(healthy.success());
    drop(daemon);

    assert_finds(&doctor(&cluster, "nobody", NODE_NAME), "api", "problem", "system:node-proxier");
    cluster.stop_proxy();
    cluster.set_sysctl("net.ipv4.ip_forward", "0");
    cluster.set_sysctl("net.ipv6.conf.all.forwarding", "0");
    cluster.sh("iptables-legacy -A INPUT -s 198.51.100.7 -j DROP");
    let sick = doctor(&cluster, "proxier", "typo");
    assert_finds(&sick, "api", "warning", "no Node called typo");
    assert_finds(&sick, "kube-proxy", "warning", "no such process");
    assert_finds(&sick, "forwarding", "warning", "net.ipv4.ip_forward=1");
    assert_finds(&sick, "back-ends", "warning", "split");
    assert_finds(&sick, "daemon", "warning", "not running");
    cluster.api.stop_server();
    assert_finds(&doctor(&cluster, "proxier", NODE_NAME), "api", "problem", "unreachable");
}

#[test]
fn it_sees_its_own_confinement_and_changes_nothing() {
    let host = Netns::new(Iptables::Nft);
    assert_finds(
        &as_nobody(&host, &["doctor", "--json"]),
        "privileges",
        "problem",
        "CAP_NET_ADMIN",
    );
    let boxed = host.try_run(&["unshare", "-pf", "--mount-proc", &binary(), "doctor", "--json"]);
    assert_finds(&boxed, "attribution", "warning", "hostPID");
    host.write("bad.toml", "audti = true");
    let bad = host.nfmend(&["doctor", "--json", "--config", "bad.toml"]);
    assert_finds(&bad, "config", "problem", "line 1");
    assert!(host.nfmend(&["doctor"]).expect("doctor").contains("0 problems"));
    assert_eq!(host.sh("nft list ruleset; cat /proc/net/ip_tables_names 2>/dev/null || true"), "");
    assert!(!host.state_dir().exists());
}
