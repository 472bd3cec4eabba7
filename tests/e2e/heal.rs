//! The main job: a real kube-proxy's rules come back, whatever was done to them.

use std::time::{Duration, Instant};

use crate::scenario::*;
use crate::support::*;

/// A node that lacks one family's rules for longer than this has an outage.
const MAX_TIME_WITHOUT_RULES: Duration = Duration::from_secs(3);

in_both_modes!(every_damage_to_every_shape, a_flush_under_traffic, the_owner_is_never_drift);

fn every_damage_to_every_shape(mode: Mode) {
    let cluster = Cluster::with_shapes(mode);
    let daemon = Daemon::start(&cluster);
    let fingerprint = || daemon.owner("kube-proxy", mode.backend())["fingerprint"].clone();
    let (before, first_fingerprint) = (cluster.kube_rules(), fingerprint());
    assert!(first_fingerprint.is_string());

    // What traffic writes is no drift.
    for plan in [V4, V6] {
        wait_for("a sticky answer", || cluster.app.get((plan.cluster_ip(13), 80)));
    }
    assert_no_drift(&daemon);

    for damage in damage::single(mode) {
        let incident = heals(&cluster, &daemon, &damage.script);
        let named = damage.kind.is_none_or(|kind| has_kind(&incident, kind));
        assert!(named, "`{}` is not {:?}: {incident}", damage.script, damage.kind);
    }
    for edit in damage::EDITS {
        heals(&cluster, &daemon, &damage::everywhere(&cluster, mode, edit));
    }
    daemon.wait_in_sync();
    assert_eq!(fingerprint(), first_fingerprint);

    // These take the canaries too, so kube-proxy may rewrite its rules in another order.
    let before = before.unordered();
    for script in ["nft flush ruleset", damage::wipe(mode)] {
        let seen = daemon.incidents().len();
        cluster.sh(script);
        daemon.wait_for_incident(seen, |incident| incident["outcome"] == "repaired");
        eventually(script, || before.same_as(&cluster.kube_rules().unordered()));
    }
    assert_shapes_answer(&cluster);
    // kube-proxy's next partial sync must find everything that it refers to.
    cluster.scale_web(&[1]);
    cluster.wait_for_fresh_rules("a sync on top of repaired rules");
}

fn a_flush_under_traffic(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::start(&cluster);
    let (before, backend) = (cluster.kube_rules(), [("backend", mode.backend())]);
    let mut script = cluster.resident("firewall-sync");
    let probe = Probe::start(&cluster.client, V4.node_port(NODE_PORT), 1000, 0);

    let began = Instant::now();
    script.sh(mode.flush());
    let incident = daemon.wait_for_incident(0, |_| true);
    let elapsed = began.elapsed();
    probe.wait_healthy();
    let traffic = probe.since(began);
    drop(probe);
    daemon.wait_in_sync();
    before.assert_same(&cluster.kube_rules(), "after the repair");

    assert_eq!(daemon.incidents().len(), 1, "one flush is one incident");
    assert_eq!(incident["outcome"], "repaired");
    assert_eq!(incident["backend"], mode.backend());
    assert_eq!(incident["source"], "event");
    assert_eq!(incident["writer"], "firewall-sync");
    assert_eq!(incident["program"]["pid"], script.pid());
    assert_eq!(incident["parent"]["pid"], std::process::id());
    assert!(incident["services"].as_array().unwrap().contains(&"default/web".into()), "{incident}");

    let seconds = |field: &str| Duration::from_secs_f64(incident[field].as_f64().expect(field));
    let recovery = seconds("recovery_seconds");
    assert!(seconds("planning_seconds") <= recovery && seconds("detection_seconds") <= recovery);
    assert!(!recovery.is_zero() && recovery <= elapsed, "{recovery:?} of {elapsed:?}");
    assert!(traffic.outage() <= recovery + patience(1.0), "{:?}, {recovery:?}", traffic.outage());

    let metrics = daemon.metrics();
    assert_eq!(metrics.sum("nfmend_recovery_seconds_count", &backend), 1.0);
    let observed = metrics.sum("nfmend_recovery_seconds_sum", &backend);
    assert!((observed - recovery.as_secs_f64()).abs() < 1e-6);
    assert_eq!(metrics.sum("nfmend_repairs_total", &[backend[0], ("result", "ok")]), 1.0);
    assert_eq!(metrics.sum("nfmend_in_sync", &[backend[0], ("owner", "kube-proxy")]), 1.0);

    daemon.wait_for_log("firewall-sync");
    let log = daemon.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("firewall-sync")).collect();
    assert!(lines.len() == 1 && lines[0].contains(&script.pid().to_string()), "{lines:?}");

    stop_cleanly(daemon);
    before.assert_same(&cluster.kube_rules(), "after SIGTERM");
}

fn the_owner_is_never_drift(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    let config = "poll_interval = \"50ms\"\nreread_interval = \"1s\"\n";
    let daemon = Daemon::on(&cluster).config(config).start();
    let began = Instant::now();
    cluster.start_proxy();
    let first_sync = began.elapsed();
    wait_for_state(&daemon, mode, "guarding");

    let shapes = Service::shapes();
    shapes.iter().for_each(|service| cluster.api.create(service));
    for round in 0..20 {
        cluster.api.scale(&Service::web().pods(&[0, 1, 2][round % 4..]));
        cluster.api.scale(&shapes[round % shapes.len()].clone().remote(round..round + round % 3));
    }
    cluster.settle();
    cluster.restart_proxy();
    shapes[..6].iter().for_each(|service| cluster.api.remove(service));
    cluster.scale_web(&[0]);
    drop(cluster.proxy.take());
    cluster.api.remove(&shapes[6]);
    cluster.start_proxy();
    daemon.wait_in_sync();
    daemon.never_breaks("no repair", || daemon.metric("nfmend_repairs_total", &[]) == 0.0);
    for incident in daemon.incidents() {
        assert!(is_slow_first_sync(&incident) && first_sync > MAX_TIME_WITHOUT_RULES, "{incident}");
    }

    // Expected state has followed: a repair gives the latest rules.
    heals(&cluster, &daemon, damage::lose_one_rule(mode));
    cluster.sh(mode.flush());
    cluster.wait_for_fresh_rules("a flush after churn");
}

#[test]
fn without_privileges_it_exits_at_once_and_says_which() {
    let netns = Netns::new(Iptables::Nft);
    let drop_it = ["setpriv", "--bounding-set=-net_admin", "--inh-caps=-all"];
    let mut daemon = Daemon::on(&netns).wrapper(&drop_it).spawn();
    assert_eq!(daemon.wait(), 2);
    assert!(daemon.log().contains("CAP_NET_ADMIN"), "{}", daemon.log());
}
