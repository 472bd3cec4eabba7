//! When the writer is unknown, or nothing is safe to replay.

use std::{fs, thread};

use serde_json::json;

use crate::scenario::*;
use crate::support::*;

in_both_modes!(
    in_its_own_pid_namespace,
    a_node_that_was_broken_before_it_started,
    the_api_keeps_stale_endpoints_out_and_is_never_waited_for,
);
in_modes!([iptables legacy nftables]:
    the_standby_serves_nothing_that_is_unsafe_to_replay,
    an_address_that_left_a_list_is_told_from_one_that_left_the_api,
);

fn in_its_own_pid_namespace(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::on(&cluster).api(&cluster).in_pid_namespace().start();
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
    // Whichever finds it first: the API or the tracer.
    daemon.wait_for_incident(0, |it| has_kind(it, "stale") || has_kind(it, "obstructed"));
    daemon.wait_for_log("resync");
    let restarts = converge(&mut cluster, "a resync");
    assert_eq!(restarts > 0, mode == Mode::Nftables);
    daemon.wait_in_sync();
    heals(&cluster, &daemon, damage::lose_one_rule(mode));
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

fn the_standby_serves_nothing_that_is_unsafe_to_replay(mode: Mode) {
    let mut cluster = Cluster::start(mode);
    for standby in ["true", "\"on-demand\""] {
        let launch = Daemon::on(&cluster).config(&format!("standby = {standby}\n"));
        stop_cleanly(launch.start());
        cluster.scale_web(&[1]);
        cluster.sh(mode.flush());
        let daemon = launch.start();
        daemon.never_breaks(&format!("standby = {standby}: removed pods get nothing"), || {
            let mut replies = (0..5).filter_map(|_| cluster.client.get(V4.node_port(NODE_PORT)));
            replies.all(|reply| reply.pod == "pod-1")
        });
        drop(daemon);
        fs::remove_dir_all(cluster.state_dir()).unwrap();
        cluster.api.scale(&Service::web());
        cluster.restart_proxy();
    }
}

/// Nothing but the rules tells nfmend who it was: it is down, and has no API.
fn an_address_that_left_a_list_is_told_from_one_that_left_the_api(mode: Mode) {
    let mut cluster = brisk_cluster(mode);
    cluster.api.create(&Service::new("wide", 82).load_balancer(30082));
    cluster.settle();
    let launch = able_to_resync(&cluster);
    stop_cleanly(launch.start());
    let no_address = json!({"status": {"loadBalancer": {"ingress": null}}});
    cluster.api.patch(&format!("{}/wide/status", api::SERVICES), &no_address);
    cluster.settle();
    let daemon = launch.start();
    if mode == Mode::Nftables {
        let_proxy_age();
    }
    assert_no_drift(&daemon);
    assert_eq!(daemon.metric("nfmend_resyncs_total", &[]), 0.0);
    stop_cleanly(daemon);

    let port = "element ip kube-proxy service-nodeports { tcp . 30000";
    let scripts = match mode {
        Mode::Nftables => {
            vec![
                format!("nft 'delete {port} }}'"),
                format!("nft 'delete {port} }}; add {port} : drop }}'"),
            ]
        }
        _ => vec![damage::unlist_web("iptables")],
    };
    for script in scripts {
        cluster.sh(&script);
        let daemon = launch.start();
        converge(&mut cluster, &script);
        daemon.wait_in_sync();
        stop_cleanly(daemon);
    }
}

/// Changes `web`'s endpoints ten times a second.
fn churn(cluster: &Cluster, changes: usize) {
    for round in 0..changes {
        cluster.api.scale(&Service::web().pods(&[0, 1, 2][round % 3..]));
        thread::sleep(patience(0.1));
    }
}

#[test]
fn with_unknown_writers_on_legacy_all_of_kube_proxys_writes_stand() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    let daemon = Daemon::on(&cluster).in_pid_namespace().start();
    // Each of these empties a chain or takes away a single rule, as damage would.
    for service in [other().pods(&[]), other(), Service::new("udp", 11).protocol("UDP")] {
        cluster.api.create(&service);
        cluster.settle();
        cluster.api.remove(&service);
        cluster.settle();
    }
    let ports = [json!({"name": "p", "port": 80, "targetPort": POD_PORT})];
    let no_node_port = json!({"spec": {"type": "ClusterIP", "ports": ports}});
    cluster.api.patch(&format!("{}/web", api::SERVICES), &no_node_port);
    cluster.settle();
    daemon.never_breaks("the last node port stays closed", || {
        cluster.client.get(V4.node_port(NODE_PORT)).is_none()
    });
    cluster.scale_web(&[]);
    cluster.api.remove(&Service::web());
    cluster.settle();
    assert_no_drift(&daemon);
    cluster.wait_for_fresh_rules("an undisturbed node");
}

/// Legacy iptables replaces a whole table, so one read can hold both programs' writes.
#[test]
fn a_legacy_neighbour_that_keeps_to_its_own_chain_is_no_drift() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    for launch in [Daemon::on(&cluster), Daemon::on(&cluster).in_pid_namespace()] {
        let daemon = launch.start();
        let neighbour = busy_neighbour(&cluster, Mode::IptablesLegacy);
        for _ in 0..3 {
            cluster.api.create(&other());
            churn(&cluster, 5);
            cluster.api.remove(&other());
            churn(&cluster, 5);
        }
        cluster.settle();
        assert!(neighbour.log().lines().count() > 10, "{}", neighbour.log());
        drop(neighbour);
        assert_no_drift(&daemon);
        daemon.crash();
    }
    cluster.wait_for_fresh_rules("churn beside a neighbour");
}

/// A flush that gets the lock right behind a sync can erase it before anyone has read it; see
/// `the_standby_serves_nothing_that_is_unsafe_to_replay`. So this one first has nfmend catch up,
/// while the next sync queues for the lock.
#[test]
fn legacy_flushes_during_churn_are_repaired() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    let daemon = Daemon::start(&cluster);
    let flush = format!(
        "exec 9>>$XTABLES_LOCKFILE; flock 9; {} check >/dev/null
        XTABLES_LOCKFILE=$XTABLES_LOCKFILE.own iptables -t nat -F; true",
        daemon::binary()
    );
    for _ in 0..12 {
        let seen = daemon.incidents().len();
        thread::scope(|scope| {
            scope.spawn(|| churn(&cluster, 5));
            thread::sleep(patience(0.2));
            cluster.sh_as("firewall", &flush);
        });
        let incident = daemon.wait_for_incident(seen, |_| true);
        assert_eq!(incident["outcome"], "repaired", "{incident}");
    }
    cluster.wait_for_fresh_rules("flushes during churn");
}

/// Behind an unseen sync, the extra rule may be kube-proxy's: only a resync can remove it.
#[test]
fn a_pause_keeps_a_pending_resync() {
    let mut cluster = brisk_cluster(Mode::IptablesNft);
    let launch = able_to_resync(&cluster);
    let daemon = launch.start();
    pause(&cluster);
    stop_cleanly(daemon);
    cluster.scale_web(&[0]);
    cluster.sh("iptables -A KUBE-FORWARD -s 203.0.113.9 -j DROP");

    let daemon = launch.start();
    wait_for_state(&daemon, Mode::IptablesNft, "paused");
    daemon.never_breaks("no resync during the pause", || {
        cluster.rules().has("ip mangle KUBE-PROXY-CANARY") && !daemon.log().contains("must resync")
    });
    resume(&cluster);
    daemon.wait_for_log("resync");
    converge(&mut cluster, "the resync that waited for the pause");
}
