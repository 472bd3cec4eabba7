//! What may make kube-proxy resync, and what may not.

use std::fs;

use crate::api::wait_synced;
use crate::scenario::*;
use crate::support::daemon::Launch;
use crate::support::*;

/// Its `resync_command` only adds a line to a file.
fn impatient(cluster: &Cluster) -> Launch {
    let command = format!("echo >>{}", cluster.dir().join("calls").display());
    let times = "proxy_lag = '1s'\nresync_interval = '1s'";
    let config = format!("{times}\nresync_command = ['sh', '-c', {command:?}]\n");
    Daemon::on(cluster).api(cluster).config(&config)
}

fn calls(cluster: &Cluster) -> usize {
    fs::read(cluster.dir().join("calls")).map_or(0, |bytes| bytes.len())
}

#[test]
fn a_mismatch_alone_is_only_reported_and_one_that_began_with_damage_gets_one_resync() {
    let cluster = Cluster::start(Mode::Nftables);
    let daemon = impatient(&cluster).start();
    wait_synced(&daemon, true);
    cluster.proxy().signal(Signal::STOP);
    cluster.api.create(&other());
    daemon.wait_for_incident(0, |it| has_kind(it, "stale"));
    holds_for(2.0, "no resync", || calls(&cluster) == 0);
    let check = cluster.nfmend(&["check"]);
    assert!(check.code == 1 && check.stdout.contains("default/other"), "{check:?}");

    heals(&cluster, &daemon, cluster.mode().flush());
    cluster.api.create(&Service::new("lost", 82).ipv4_only());
    wait_until("the alert's gauge", || daemon.metric("nfmend_resync_in_vain", &[]) == 1.0);
    holds_for(3.0, "one resync", || calls(&cluster) == 1);
    let events = cluster.api.get("/api/v1/events?fieldSelector=reason%3DKubeProxyRestarted");
    assert_eq!(events["items"][0]["count"], 1, "{events}");

    cluster.proxy().signal(Signal::CONT);
    wait_until_fine(&cluster);
    assert_eq!(daemon.metric("nfmend_resync_in_vain", &[]), 0.0);
}
