//! The daemon knows who wrote each commit.

use serde_json::Value;

use crate::scenario::{assert_no_drift, in_modes};
use crate::support::*;

in_modes!([iptables legacy nftables]: without_fork_records_a_flush_is_repaired_and_nobody_is_wronged);

fn blamed(daemon: &Daemon, damage: impl FnOnce()) -> Value {
    let seen = daemon.incidents().len();
    damage();
    let incident = daemon.wait_for_incident(seen, |incident| incident["outcome"] == "repaired");
    daemon.wait_in_sync();
    incident
}

fn drift(daemon: &Daemon) -> f64 {
    daemon.metric("nfmend_drift_total", &[])
}

const INSERT: &str = "iptables -t nat -I KUBE-SERVICES -d 203.0.113.1 -j RETURN";

#[test]
fn writers_are_named_and_kube_proxy_is_not_blamed() {
    let mut cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    assert_eq!(daemon.status()["attribution"], "perf");
    let node: Netns = (**cluster).clone();

    // A tool that only adds exits as soon as it has committed.
    for round in 0..20 {
        let script = format!("{INSERT} -m comment --comment {round}");
        let name = format!("careless-{round}");
        let incident = blamed(&daemon, || drop(node.sh_as(&name, &script)));
        assert_eq!(incident["writer"], name, "{incident}");
        assert_eq!(incident["tool"]["name"], "iptables", "{incident}");
        assert_eq!(incident["parent"]["pid"], std::process::id(), "{incident}");
    }

    let mut agent = node.resident("fw-agent");
    let wrapped = "timeout 60 env A=1 flock lock nice iptables -t nat -F";
    let incident = blamed(&daemon, || drop(agent.sh(wrapped)));
    assert_eq!(incident["program"]["pid"], agent.pid(), "{incident}");
    assert!(incident["program"]["cmdline"].as_str().unwrap().ends_with("fw-agent"), "{incident}");

    // As `kubectl exec` into kube-proxy's pod would be, or a pod that k3s started.
    let mut proxy = node.resident("k3s-server");
    for shell in ["sh -c 'exec iptables -t nat -F'", "sh -c 'iptables -t nat -F; true'"] {
        let incident = blamed(&daemon, || drop(proxy.sh(shell)));
        assert_eq!(incident["writer"], "sh", "{incident}");
        assert_eq!(incident["parent"]["pid"], proxy.pid(), "{incident}");
    }
    drop(proxy);

    let before = drift(&daemon);
    for pods in [&[0][..], &[1, 2], &[], &[0, 1, 2]] {
        cluster.scale_web(pods);
    }
    cluster.restart_proxy();
    daemon.wait_in_sync();
    assert_eq!(drift(&daemon), before);
}

/// kube-proxy starts second, so it may write before nfmend has found it in `/proc`.
fn without_fork_records_a_flush_is_repaired_and_nobody_is_wronged(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    let blind = ["setpriv", "--bounding-set", "-perfmon,-sys_admin"];
    let daemon = Daemon::on(&cluster).wrapper(&blind).start();
    let allowed = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    let anyone_may = allowed.trim().parse::<i32>().unwrap() <= 0;
    assert_eq!(daemon.status()["attribution"], if anyone_may { "perf" } else { "proc" });

    cluster.start_proxy();
    wait_until("kube-proxy", || daemon.owner("kube-proxy", mode.backend())["running"] == true);
    let rules = cluster.kube_rules();
    // On legacy iptables, a flush within a second of kube-proxy's commands may only be reported.
    assert_no_drift(&daemon);
    let incident = blamed(&daemon, || drop(cluster.sh_as("careless", mode.flush())));
    assert!(incident["writer"] == "careless" || incident["writer"] == "unknown", "{incident}");
    cluster.wait_for_kube_rules(&rules, "the repair");
}
