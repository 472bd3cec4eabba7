//! iptables-legacy, beside a real kube-proxy.

use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::cni::Pod;
use crate::scenario::assert_no_drift;
use crate::support::*;

const BACKEND: (&str, &str) = ("backend", "iptables-legacy");

#[test]
fn legacy_damage_is_undone_and_kube_proxys_churn_is_not() {
    let mut cluster = Cluster::with_shapes(Mode::IptablesLegacy);
    let daemon = Daemon::start(&cluster);

    for pods in [&[0][..], &[1], &[], &[0, 1, 2]] {
        cluster.scale_web(pods);
    }
    cluster.api.remove(&Service::new("cluster-ip", 10));
    cluster.restart_proxy();
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0, "{:?}", daemon.incidents());

    let before = cluster.kube_rules();
    let probe = Probe::start(&cluster.client, V4.node_port(NODE_PORT), 200, 2);
    cluster.sh_as("firewall", "iptables -t nat -F; true");
    let incident = daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert_eq!(
        (&incident["backend"], &incident["writer"]),
        (&json!(BACKEND.1), &json!("firewall"))
    );
    probe.wait_healthy();
    drop(probe);

    cluster.sh("iptables -t nat -A POSTROUTING -s 203.0.113.1 -c 7 700");
    for damage in [
        "ip6tables -t nat -F; ip6tables -t nat -X || true",
        "iptables -F",
        "iptables -t nat -D PREROUTING 1",
        "iptables -t nat -I KUBE-SERVICES -j RETURN",
        "iptables -t nat -R KUBE-MARK-MASQ 1 -j MARK --or-mark 1",
        // Neither a lock to wake on nor a change of size.
        "XTABLES_LOCKFILE=other.lock iptables -t nat -R KUBE-MARK-MASQ 1 -j MARK --or-mark 2",
    ] {
        cluster.sh(damage);
        cluster.wait_for_kube_rules(&before, damage);
    }
    assert!(
        cluster.sh("iptables-save -c -t nat").contains("[7:700] -A POSTROUTING -s 203.0.113.1")
    );
    assert!(daemon.metric("nfmend_repairs_total", &[BACKEND, ("result", "ok")]) >= 7.0);
    // A poll may come between one write and the release of the lock, but not every time.
    assert!(daemon.metric("nfmend_detection_seconds_count", &[BACKEND, ("source", "event")]) > 0.0);
    wait_for("an IPv6 answer", || cluster.client.get(V6.node_port(NODE_PORT)));

    let holder = cluster.spawn(
        "holder",
        &[
            "flock",
            "xtables.lock",
            "sh",
            "-c",
            "XTABLES_LOCKFILE=other.lock iptables -t nat -F KUBE-SERVICES; sleep 600",
        ],
    );
    wait_until("a warning", || {
        daemon.status()["warnings"].to_string().contains("is held by flock")
    });
    drop(holder);
    cluster.wait_for_kube_rules(&before, "a repair once the lock is free");

    cluster.scale_web(&[2]);
    cluster.wait_for_fresh_rules("after all that");
    cluster.sh("iptables-nft -A INPUT");
    wait_until("a warning", || daemon.status()["warnings"].to_string().contains("are split"));
}

/// Stops nfmend's repair thread alone. Its other threads go on taking in the whole machine's
/// process records, which would otherwise overflow whenever another test is busy.
struct Stalled(libc::pid_t);

impl Stalled {
    fn new(daemon: &Daemon) -> Self {
        let threads = std::fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
        let repairing = threads
            .filter(|thread| {
                std::fs::read(thread.path().join("comm")).is_ok_and(|n| n == b"guard\n")
            })
            .filter_map(|thread| thread.file_name().to_str()?.parse().ok());
        let tid: libc::pid_t = repairing.min().expect("the repair thread");
        // SAFETY: none of these calls is given a pointer to read or write through.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, tid, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, tid, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(tid, std::ptr::null_mut(), libc::__WALL), tid);
        }
        Self(tid)
    }
}

impl Drop for Stalled {
    fn drop(&mut self) {
        // SAFETY: the call is given no pointer.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

/// A stalled nfmend finds several programs' writes in one read, as a busy one would.
#[test]
fn writes_that_are_seen_together_are_told_apart() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    let daemon = Daemon::start(&cluster);
    let old = Pod::add(&cluster, "bridge", "old", 2, 8001);
    let unseen = |writes: &mut dyn FnMut()| {
        daemon.wait_in_sync();
        let _stalled = Stalled::new(&daemon);
        writes();
    };

    let mut new = None;
    unseen(&mut || {
        old.delete();
        new = Some(Pod::add(&cluster, "bridge", "new", 3, 8002));
        cluster.scale_web(&[1]);
    });
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0, "{:?}", daemon.incidents());

    let before = cluster.kube_rules();
    unseen(&mut || {
        cluster.sh_as("one", "iptables -t nat -I KUBE-SERVICES -j RETURN");
        cluster.sh_as("two", "iptables -t nat -A OUTPUT");
    });
    let incident = daemon.wait_for_incident(0, |one| one["outcome"] == "repaired");
    // The second is cleared only if its arguments could be read before it exited.
    assert!(incident["writer"] == "one" || incident["writer"] == "one or two", "{incident}");
    cluster.wait_for_kube_rules(&before, "the repair");

    // The hard case: kube-proxy drops an endpoint from a table that is then flushed.
    unseen(&mut || {
        cluster.scale_web(&[2]);
        cluster.sh_as("firewall", "iptables -t nat -F");
    });
    new.expect("a pod").wait_reachable(&cluster);
    holds_for(1.0, "the removed endpoint stays away", || {
        !cluster.kube_rules().mention(&format!("{}:", V4.pod(1)))
    });
}

#[test]
fn writes_whose_writers_were_lost_revive_nothing() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    let daemon = Daemon::start(&cluster);
    let old = Pod::add(&cluster, "bridge", "old", 2, 8001);
    daemon.wait_in_sync();
    daemon.signal(Signal::STOP);
    old.delete();
    let new = Pod::add(&cluster, "bridge", "new", 3, 8002);
    cluster.scale_web(&[1]);
    // More processes than the rings of process records hold.
    cluster.sh("for _ in $(seq $((2500 + 300 * $(nproc)))); do /bin/true; done");
    // This would be put down to its writer if the records of it had survived.
    cluster.sh_as("dockerd", "iptables -P FORWARD DROP; true");
    let written = cluster.rules();
    daemon.signal(Signal::CONT);
    daemon.wait_in_sync();
    holds_for(1.0, "the rules stay as written", || {
        written.assert_same(&cluster.rules(), "something was revived");
        true
    });
    let incident = daemon.wait_for_incident(0, |one| one["drift"][0]["kind"] == "obstructed");
    assert_eq!(incident["writer"], "unknown", "the rings did not overflow");
    cluster.sh("iptables -P FORWARD ACCEPT");
    new.wait_reachable(&cluster);
}

/// Ten endpoint changes a second until `work` is done.
fn under_churn(cluster: &Cluster, work: impl FnOnce()) {
    let (stop, stopped) = mpsc::channel::<()>();
    let api = &cluster.api;
    thread::scope(|scope| {
        scope.spawn(move || {
            for round in 0.. {
                api.scale(&Service::web().pods(&[0, 1 + round % 2]));
                if stopped.recv_timeout(Duration::from_millis(100)) != Err(Timeout) {
                    break;
                }
            }
        });
        work();
        drop(stop);
    });
    cluster.settle();
}

#[test]
fn a_busy_neighbour_neither_starves_a_repair_nor_is_blamed() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    cluster.sh("iptables -t nat -N MINE");
    let daemon = Daemon::start(&cluster);
    let before = cluster.kube_rules();
    // Each holds the lock for a while and is queued for it again at once, so it is never free.
    let hold = "while flock xtables.lock sleep 0.02; do :; done";
    let _holders = ["one", "two", "three"].map(|name| cluster.spawn(name, &["sh", "-c", hold]));
    for _ in 0..3 {
        let seen = daemon.incidents().len();
        cluster.sh_as("neighbour", "iptables -w -t nat -A MINE -j RETURN");
        cluster.sh_as("firewall", "iptables -w -t nat -F KUBE-SERVICES");
        let incident = daemon.wait_for_incident(seen, |one| one["outcome"] == "repaired");
        assert_eq!(incident["writer"], "firewall", "{incident}");
        cluster.wait_for_kube_rules(&before, "a repair between the neighbours' turns");
    }
}

#[test]
fn a_neighbours_own_chain_is_no_drift_while_endpoints_churn() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    cluster.sh("iptables -t nat -N MINE");
    let daemon = Daemon::start(&cluster);
    let edits = "for _ in $(seq 60); do
        iptables -w -t nat -A MINE -j RETURN; sleep 0.02; iptables -w -t nat -D MINE 1; done";
    under_churn(&cluster, || drop(cluster.sh_as("neighbour", edits)));
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0, "{:?}", daemon.incidents());
}

#[test]
fn what_is_put_in_the_way_is_reported_and_left() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    let daemon = Daemon::start(&cluster);
    for (writer, change, first_lines) in [
        ("dockerd", "iptables -P FORWARD DROP", &["policy DROP"][..]),
        ("ufw", "iptables -I FORWARD -j REJECT", &["policy DROP", "-j REJECT"]),
    ] {
        cluster.sh_as(writer, change);
        let incident = daemon.wait_for_incident(0, |one| one["writer"] == writer);
        assert_eq!(incident["outcome"], "reported");
        assert_eq!(incident["drift"][0]["kind"], "obstructed");
        daemon.wait_in_sync();
        let rules = cluster.rules();
        let mut lines = rules.lines("ip filter FORWARD").iter();
        assert!(
            first_lines
                .iter()
                .all(|start| lines.next().is_some_and(|line| line.starts_with(start)))
        );
    }
}

#[test]
fn a_node_on_nft_gets_no_legacy_table() {
    let node = Netns::new(Iptables::Nft);
    let tables = || node.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names || true");
    let before = tables();
    let daemon = Daemon::start(&node);
    node.sh("iptables -A INPUT; touch xtables.lock");
    daemon.wait_in_sync();
    assert_eq!(tables(), before);
}

#[test]
#[ignore = "needs an old release: scripts/test --kube-proxy 1.25.3 userspace --ignored"]
fn the_userspace_modes_chains_are_kube_proxys() {
    let mut cluster = Cluster::without_proxy(Mode::IptablesLegacy);
    assert!(cluster.setup.minor <= 25, "kube-proxy lost its userspace mode in 1.26");
    // This mode reads Endpoints, and its own periodic sync must not be what mends the rules.
    let subset =
        json!({"addresses": [{"ip": V4.pod(0)}], "ports": [{"name": "p", "port": POD_PORT}]});
    let endpoints = json!({"metadata": {"name": "web"}, "subsets": [subset]});
    cluster.api.post("/api/v1/namespaces/default/endpoints", &endpoints);
    // The gate lets it start in a user namespace, where the limit on open files may be low.
    let flags = format!(
        "--proxy-mode=userspace --iptables-sync-period=1h --bind-address={} \
         --feature-gates=KubeletInUserNamespace=true",
        V4.node
    );
    cluster.setup.flags = flags.split(' ').map(String::from).collect();

    let daemon = Daemon::start(&cluster);
    let proxy = cluster.spawn("kube-proxy", &cluster.setup.argv(&cluster));
    let answers = || wait_for("an answer", || cluster.client.get(V4.node_port(NODE_PORT)));
    answers();
    let extra = Service::new("extra", 10).ipv4_only();
    let has_extra = || cluster.kube_rules().mention("default/extra");
    cluster.api.create(&extra);
    wait_until("the new Service's rules", has_extra);
    cluster.api.remove(&extra);
    wait_until("its rules to go", || !has_extra());
    // Without fork records, a flush within a second of kube-proxy's commands may only be reported.
    proxy.signal(Signal::STOP);
    assert_no_drift(&daemon);

    let before = cluster.kube_rules();
    assert!(before.has("ip nat KUBE-PORTALS-CONTAINER") && before.has("ip nat KUBE-NODEPORT-HOST"));
    cluster.sh("iptables -t nat -F");
    cluster.wait_for_kube_rules(&before, "the userspace mode's rules");
    proxy.signal(Signal::CONT);
    let incident = daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert_eq!(incident["drift"][0]["owner"], "kube-proxy");
    assert_eq!(answers().pod, "pod-0");
}
