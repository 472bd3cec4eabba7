//! When the writer is unknown, or nothing is safe to replay.

use std::fs;

use crate::scenario::*;
use crate::support::*;

in_both_modes!(
    in_its_own_pid_namespace,
    a_node_that_was_broken_before_it_started,
    the_api_keeps_stale_endpoints_out_and_is_never_waited_for,
);

fn in_its_own_pid_namespace(mode: Mode) {
    let cluster = Cluster::start(mode);
    let wrapper = ["unshare", "--pid", "--fork", "--mount-proc"];
    let daemon = Daemon::on(&cluster).api(&cluster).wrapper(&wrapper).start();
    assert_eq!(daemon.status()["attribution"], "evidence");
    daemon.wait_for_log("PID namespace");

    cluster.api.create(&other());
    for pods in [&[0, 1][..], &[], &[2], &[0, 2]] {
        cluster.scale_web(pods);
    }
    cluster.api.remove(&other());
    cluster.settle();
    assert_no_drift(&daemon);

    heals(&cluster, &daemon, damage::lose_one_rule(mode));
    cluster.sh(mode.flush());
    cluster.wait_for_fresh_rules("a flush by an unknown writer");
}

fn a_node_that_was_broken_before_it_started(mode: Mode) {
    let mut cluster = brisk_cluster(mode);
    cluster.sh(mode.flush());
    let daemon = able_to_resync(&cluster).api(&cluster).start();
    daemon.wait_for_incident(0, |incident| has_kind(incident, "stale"));
    daemon.wait_for_log("resync");
    let restarts = converge(&mut cluster, "a resync");
    assert_eq!(restarts > 0, mode == Mode::Nftables);
    daemon.wait_in_sync();
    heals(&cluster, &daemon, damage::lose_one_rule(mode));
}

#[test]
fn requests_for_a_resync_are_rate_limited_on_nftables() {
    let cluster = Cluster::start(Mode::Nftables);
    cluster.sh("nft flush map ip kube-proxy service-nodeports");
    let calls = cluster.dir().join("calls");
    let config = format!(
        "proxy_lag = \"1s\"\nresync_interval = \"1h\"\n\
         resync_command = [\"sh\", \"-c\", \"echo >>{}\"]\n",
        calls.display()
    );
    let _daemon = Daemon::on(&cluster).api(&cluster).config(&config).start();
    let count = || fs::read(&calls).map_or(0, |bytes| bytes.len());
    wait_until("the command to run", || count() > 0);
    holds_for(4.0, "one request", || count() == 1);
    let check = cluster.nfmend(&["check"]);
    assert!(check.code == 1 && check.stdout.contains("default/web"), "{check:?}");
}

fn the_api_keeps_stale_endpoints_out_and_is_never_waited_for(mode: Mode) {
    let mut cluster = brisk_cluster(mode);
    let daemon = able_to_resync(&cluster).api(&cluster).start();
    daemon.wait_in_sync();

    // kube-proxy is late with a removal, so the last rules that it wrote are stale.
    let probe = probe(&cluster);
    pause(&cluster);
    cluster.proxy().signal(Signal::STOP);
    cluster.api.scale(&Service::web().pods(&[0, 1]));
    cluster.sh(mode.flush());
    eventually("the API's view to arrive", || {
        let check = cluster.nfmend(&["check"]).stdout;
        if check.contains("which is not one of its endpoints") { Ok(()) } else { Err(check) }
    });
    let resumed = std::time::Instant::now();
    resume(&cluster);
    probe.wait_healthy();
    assert_eq!(probe.since(resumed).pods(), ["pod-0", "pod-1"].into());
    drop(probe);
    cluster.proxy().signal(Signal::CONT);
    converge(&mut cluster, "kube-proxy catching up");
    daemon.wait_in_sync();

    // Stopped, kube-proxy cannot be the one that repairs.
    cluster.settle();
    cluster.proxy().signal(Signal::STOP);
    cluster.api.server.signal(Signal::STOP);
    heals(&cluster, &daemon, mode.flush());
    cluster.api.stop_server();
    heals(&cluster, &daemon, mode.flush());
}
