//! What the Kubernetes API does for a repair, on a busy cluster and after a failed sync.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use crate::api::wait_synced;
use crate::scenario::*;
use crate::support::*;

in_both_modes!(what_a_lost_sync_would_have_removed_does_not_stay);

/// Without the canary's resync, only nfmend can bring the rules back.
#[test]
fn churn_does_not_put_off_a_repair_that_waits_for_the_api() {
    let cluster = Cluster::start(Mode::IptablesNft);
    cluster.api.create(&other());
    let launch = Daemon::on(&cluster).api(&cluster).config("resync_command = ['true']");
    stop_cleanly(launch.start());
    cluster.scale_web(&[0, 1]);
    cluster.sh(cluster.mode().flush());

    let (is_done, began) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0..).take_while(|_| began.elapsed() < patience(40.0)) {
                cluster.api.scale(&other().pods(&[round % 3]));
                thread::sleep(patience(0.1));
                if is_done.load(Ordering::Relaxed) {
                    break;
                }
            }
        });
        let daemon = launch.start();
        let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
        is_done.store(true, Ordering::Relaxed);
        assert!(incident["decisions"].to_string().contains("stale-endpoints"), "{incident}");
    });
    let probe = probe(&cluster);
    probe.wait_healthy();
    assert_eq!(probe.stop().pods(), ["pod-0", "pod-1"].into());
}

/// A stopped kube-proxy stands in for one whose sync the flush has failed.
fn what_a_lost_sync_would_have_removed_does_not_stay(mode: Mode) {
    let cluster = brisk_cluster(mode);
    let empty = Service::new("empty", 82).pods(&[]);
    cluster.api.create(&empty);
    cluster.settle();
    let daemon = Daemon::on(&cluster).api(&cluster).start();
    wait_synced(&daemon, true);

    cluster.proxy().signal(Signal::STOP);
    cluster.api.scale(&Service::web().pods(&[0, 1]));
    cluster.api.remove(&other());
    cluster.api.remove(&empty);
    cluster.sh("nft flush ruleset");
    daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    wait_until("the removed pod to go", || !cluster.kube_rules().mention(&V4.pod(2).to_string()));
    let probe = probe(&cluster);
    probe.wait_healthy();
    assert_eq!(probe.stop().pods(), ["pod-0", "pod-1"].into());
    if mode == Mode::Nftables {
        cluster.wait_for_fresh_rules("the deleted Services to leave every map");
    }

    cluster.proxy().signal(Signal::CONT);
    cluster.wait_for_fresh_rules("kube-proxy to catch up");
    assert_eq!(daemon.incidents().len(), 1);
    assert_eq!(daemon.metrics().sum("nfmend_resyncs_total", &[]), 0.0);
}
