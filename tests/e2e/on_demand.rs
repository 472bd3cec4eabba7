//! The standby on demand: at the damage, and only until the repair.

use std::net::{SocketAddr, UdpSocket};

use crate::scenario::in_modes;
use crate::standby::{flush, tables};
use crate::support::traffic::ask;
use crate::support::*;

in_modes!([iptables legacy nftables]: it_carries_the_traffic_while_the_repair_waits);

/// Runs `script` under `nfmend wrap`, which holds the repair back until `meanwhile` is done.
pub fn wrapped(cluster: &Cluster, script: &str, meanwhile: impl FnOnce()) {
    let [damaged, done] = ["damaged", "done"].map(|stem| cluster.fresh_path(stem));
    let script = format!(
        "{script}; touch {}; until [ -e {} ]; do sleep 0.02; done",
        damaged.display(),
        done.display()
    );
    let mut wrap = cluster.spawn("wrap", &[&daemon::binary(), "wrap", "--", "sh", "-ec", &script]);
    wait_until("the damage", || damaged.exists());
    meanwhile();
    std::fs::write(done, "").unwrap();
    assert_eq!(wrap.wait(), 0);
}

fn it_carries_the_traffic_while_the_repair_waits(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::on(&cluster).args(&["--standby=on-demand"]).start();
    cluster.scale_web(&[1, 2]);
    assert_eq!(tables(&cluster), [""; 0], "a healthy node has nothing in the kernel");
    let before = cluster.kube_rules().unordered();

    wrapped(&cluster, flush(mode), || {
        wait_until("the standby", || daemon.status()["standby"]["state"] == "active");
        for plan in [V4, V6] {
            let probe = Probe::start(&cluster.client, plan.node_port(NODE_PORT), 500, 0);
            probe.wait_healthy();
            let traffic = probe.stop();
            assert_eq!((traffic.failed(), traffic.pods()), (0, ["pod-1", "pod-2"].into()));
        }
        assert!(before.same_as(&cluster.kube_rules().unordered()).is_err(), "not yet repaired");
    });
    let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    assert_eq!(incident["standby"], true, "{incident}");
    assert!(
        incident["outage_seconds"].as_f64().unwrap()
            < incident["recovery_seconds"].as_f64().unwrap()
    );
    wait_until("the standby to go", || tables(&cluster).is_empty());
    wait_until("its state", || daemon.status()["standby"]["state"] == "off");
}

#[test]
fn flows_that_began_in_the_gap_are_released_as_soon_as_it_is_up() {
    let cluster = Cluster::start(Mode::IptablesNft);
    cluster.api.create(&Service::new("dns", 53).protocol("UDP"));
    cluster.settle();
    let daemon = Daemon::on(&cluster).args(&["--standby=on-demand"]).start();
    daemon.wait_in_sync();
    // Keeps NAT switched on through the flush, as any other rule would.
    cluster.sh("nft 'table ip other { chain post { type nat hook postrouting priority 0;
           ip daddr 203.0.113.1 masquerade; }; }'");
    let to = SocketAddr::new(V4.cluster_ip(53), 80);
    let stuck: UdpSocket = cluster.app.connect_udp(to).unwrap();
    // What a first packet leaves behind when it meets no rule.
    let from = stuck.local_addr().unwrap();
    cluster.sh(&format!(
        "conntrack -I -p udp -s {} --sport {} -d {} --dport 80 -t 600",
        from.ip(),
        from.port(),
        to.ip()
    ));
    assert!(ask(&stuck).is_err());

    wrapped(&cluster, "iptables -t nat -F", || {
        wait_until("the UDP flow to be answered", || ask(&stuck).is_ok());
    });
    let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    assert_eq!(incident["flows_released"], 1, "{incident}");
}

#[test]
fn an_outage_that_it_could_not_end_lasts_until_the_repair() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::on(&cluster).args(&["--standby=on-demand"]).start();
    cluster.sh("iptables -P FORWARD DROP");
    wait_for("an answer", || cluster.client.get(V4.node_port(NODE_PORT)));
    wrapped(&cluster, "iptables -F; iptables -t nat -F", || {
        wait_until("the standby", || !tables(&cluster).is_empty());
        assert_eq!(cluster.client.get(V4.node_port(NODE_PORT)), None);
    });
    let is_filters = |it: &serde_json::Value| it["objects"].to_string().contains("FORWARD");
    let incident = daemon.wait_for_incident(0, is_filters);
    assert_eq!(incident["standby"], false, "{incident}");
    assert_eq!(incident["outage_seconds"], incident["recovery_seconds"]);
}
