//! What happened while nfmend was down, and saved state that cannot be trusted.

use std::fs;

use crate::scenario::*;
use crate::support::*;

in_both_modes!(
    after_a_crash_with_the_api,
    after_a_crash_without_the_api,
    every_damage_behind_an_unseen_sync,
    a_service_unlisted_behind_an_unseen_sync_of_its_endpoints
);

/// A standby that a killed daemon leaves up serves its last copy until its lease ends, which would
/// hide what the next daemon replays.
const ON_DEMAND: &[&str] = &["--standby=on-demand"];

fn after_a_crash_with_the_api(mode: Mode) {
    // This kube-proxy would take half a minute to resync, so only nfmend's own repair is in time.
    let cluster = Cluster::with_shapes(mode);
    let launch = Daemon::on(&cluster).api(&cluster).args(ON_DEMAND);

    crash_after_saving(&launch);
    cluster.scale_web(&[0, 2]);
    assert_no_drift(&launch.start());

    crash_after_saving(&launch);
    cluster.proxy().signal(Signal::STOP);
    let before = cluster.kube_rules();
    cluster.sh(mode.flush());
    let daemon = launch.start();
    cluster.wait_for_kube_rules(&before, "the repair of damage done while it was down");
    let incident = daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert_eq!(incident["writer"], "unknown");
    cluster.proxy().signal(Signal::CONT);
    drop(daemon);

    crash_after_saving(&launch);
    cluster.scale_web(&[0]);
    cluster.api.remove(&Service::shapes()[0]);
    cluster.settle();
    let probe = probe(&cluster);
    cluster.proxy().signal(Signal::STOP);
    cluster.sh(mode.flush());
    let _daemon = launch.start();
    probe.wait_healthy();
    assert_eq!(probe.stop().pods(), ["pod-0"].into(), "a removed endpoint came back");
    assert_eq!(cluster.app.get((V4.cluster_ip(10), 80)), None, "a deleted Service came back");
}

fn after_a_crash_without_the_api(mode: Mode) {
    let mut cluster = brisk_cluster(mode);
    let launch = able_to_resync(&cluster).args(ON_DEMAND);

    crash_after_saving(&launch);
    cluster.api.remove(&other());
    cluster.settle();
    assert_no_drift(&launch.start());

    crash_after_saving(&launch);
    let before = cluster.kube_rules();
    cluster.sh(damage::lose_one_rule(mode));
    let daemon = launch.start();
    cluster.wait_for_kube_rules(&before, "the repair of what kube-proxy never does to itself");
    drop(daemon);

    crash_after_saving(&launch);
    cluster.scale_web(&[0, 1]);
    let probe = probe(&cluster);
    cluster.sh(mode.flush());
    let daemon = launch.start();
    converge(&mut cluster, "an endpoint removed and a flush, both unseen");
    probe.wait_healthy();
    assert!(!probe.stop().pods().contains("pod-2"), "a removed endpoint came back");
    daemon.wait_in_sync();
}

/// The sync gives every chain that it touches new rules, so the damage looks like part of it.
fn every_damage_behind_an_unseen_sync(mode: Mode) {
    let mut cluster = brisk_cluster(mode);
    let launch = able_to_resync(&cluster).api(&cluster);
    let scripts = damage::single(mode).into_iter().map(|one| one.script);
    let mut daemon = launch.start();
    for (round, script) in scripts.filter(|script| !script.contains("ip6")).enumerate() {
        stop_cleanly(daemon);
        cluster.scale_web(&[round % 3]);
        cluster.sh(&script);
        daemon = launch.start();
        converge(&mut cluster, &script);
        daemon.wait_in_sync();
    }
}

/// Only the list may go back, and not even that if the sync added a Service to it or removed one.
fn a_service_unlisted_behind_an_unseen_sync_of_its_endpoints(mode: Mode) {
    let mut cluster = brisk_cluster(mode);
    let launch = able_to_resync(&cluster).api(&cluster);
    let unlist = match mode {
        Mode::Nftables => {
            let element = format!("{} . tcp . {}", V4.web().ip(), V4.web().port());
            format!("nft 'delete element ip kube-proxy service-ips {{ {element} }}'")
        }
        _ => damage::unlist_web("iptables"),
    };
    let mut daemon = launch.start();
    for (pod, also) in ["nothing", "a removal", "an addition"].into_iter().enumerate() {
        stop_cleanly(daemon);
        match also {
            "a removal" => cluster.api.remove(&other()),
            "an addition" => cluster.api.create(&other()),
            _ => {}
        }
        cluster.scale_web(&[pod]);
        cluster.sh(&unlist);
        daemon = launch.start();
        converge(&mut cluster, &format!("new endpoints and {also}"));
        daemon.wait_in_sync();
        let metrics = daemon.metrics();
        let repairs = metrics.sum("nfmend_repairs_total", &[]);
        assert_eq!(metrics.sum("nfmend_repairs_total", &[("result", "ok")]), repairs, "{also}");
        if also == "nothing" {
            assert_eq!(metrics.sum("nfmend_resyncs_total", &[]), 0.0);
        }
    }
}

/// Not even a restart makes kube-proxy 1.34 fill an endpoint's chain that exists.
#[test]
fn a_resync_mends_emptied_endpoint_chains_on_nftables() {
    let mut cluster = brisk_cluster(Mode::Nftables);
    let flush = "nft flush table ip kube-proxy";
    cluster.sh(flush);
    cluster.restart_proxy();
    let daemon = able_to_resync(&cluster).api(&cluster).start();
    converge(&mut cluster, "a flush before nfmend's first start");

    stop_cleanly(daemon);
    cluster.scale_web(&[0, 1]);
    cluster.sh(flush);
    let daemon = able_to_resync(&cluster).start();
    converge(&mut cluster, "an unseen sync and a flush, without the API");
    daemon.wait_in_sync();
}

const PINNED: &str = "[[owner]]\nname = \"mine\"\nwriters = []\nchains = [\"MINE\"]\n";

fn host_with_rule(source: &str) -> Netns {
    let netns = Netns::new(Iptables::Nft);
    netns.sh(&format!("iptables -N MINE; iptables -A MINE -s {source} -j DROP"));
    netns
}

#[track_caller]
fn assert_guards(netns: &Netns) {
    let before = netns.rules();
    netns.sh("iptables -F MINE");
    eventually("a repair", || before.same_as(&netns.rules()));
}

#[test]
fn a_bad_state_file_is_set_aside() {
    let (netns, elsewhere) = (host_with_rule("203.0.113.1"), host_with_rule("203.0.113.2"));
    let [good, foreign] = [&netns, &elsewhere].map(|netns| {
        stop_cleanly(Daemon::on(netns).config(PINNED).start());
        fs::read(netns.state_dir().join("state")).unwrap()
    });
    let changed_at = |at: usize| {
        let mut bytes = good.clone();
        bytes[at] ^= 0x55;
        bytes
    };
    let mut bad = vec![Vec::new(), good[..good.len() / 2].to_vec(), foreign];
    // The first bytes hold the format's name and version.
    bad.extend([0, 6, 7, 8, good.len() / 2, good.len() - 1].map(changed_at));

    let path = netns.state_dir().join("state");
    for (index, bytes) in bad.iter().enumerate() {
        // Saved state would undo this.
        netns.sh(&format!("iptables -R MINE 1 -s 198.51.100.{index} -j DROP"));
        let before = netns.rules();
        fs::write(&path, bytes).unwrap();
        let daemon = Daemon::on(&netns).config(PINNED).start();
        daemon.wait_for_log(path.to_str().unwrap());
        daemon.wait_in_sync();
        before.assert_same(&netns.rules(), "a bad state file was used");
        let mut files = fs::read_dir(netns.state_dir()).unwrap().flatten();
        let kept = files.any(|file| {
            file.path() != path && fs::read(file.path()).is_ok_and(|found| found == *bytes)
        });
        assert!(kept, "bad file {index} was not kept");
        assert_guards(&netns);
        stop_cleanly(daemon);
    }
}

#[test]
fn a_full_disk_does_not_stop_repairs() {
    let netns = host_with_rule("203.0.113.1");
    let full =
        "mount -t tmpfs none /run; mkdir state; mount -t tmpfs -o size=16k,mode=700 none state
        cat /dev/zero >state/filler; exec \"$@\"";
    let wrapper = ["unshare", "--mount", "sh", "-c", full, "sh"];
    let daemon = Daemon::on(&netns).config(PINNED).wrapper(&wrapper).start();
    for _ in 0..3 {
        assert_guards(&netns);
    }
    wait_until("the failure to be logged", || daemon.log().contains("No space left on device (os"));
    assert_guards(&netns);
}

#[test]
fn a_second_daemon_in_the_namespace_refuses_to_start() {
    let netns = host_with_rule("203.0.113.1");
    let _first = Daemon::on(&netns).config(PINNED).start();
    let apart = ["--state-dir", "elsewhere", "--listen", "127.0.0.1:10294"];
    let mut second = Daemon::on(&netns).args(&apart).spawn();
    assert_eq!(second.wait(), 2);
    assert!(second.log().contains("already"), "{}", second.log());
    assert_guards(&netns);
}
