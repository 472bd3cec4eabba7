//! What the tests of the guard's behaviour share.

use std::fs;

use serde_json::Value;

use crate::support::daemon::Launch;
use crate::support::wait::within;
use crate::support::*;

/// Makes the tests `NAME::iptables` and `NAME::nftables` of each `fn NAME(mode: Mode)`.
macro_rules! in_both_modes {
    ($($name:ident),+ $(,)?) => {
        crate::scenario::in_modes!([iptables nftables]: $($name),+);
    };
}
pub(crate) use in_both_modes;

/// The same for the modes given: `in_modes!([iptables legacy]: NAME, …)`.
macro_rules! in_modes {
    ($modes:tt: $($name:ident),+ $(,)?) => {$(
        mod $name {
            crate::scenario::in_modes!(@tests $name $modes);
        }
    )+};
    (@tests $name:ident [$($mode:ident)+]) => {$(
        #[test]
        fn $mode() {
            super::$name(crate::scenario::in_modes!(@mode $mode));
        }
    )+};
    (@mode iptables) => { crate::support::Mode::IptablesNft };
    (@mode legacy) => { crate::support::Mode::IptablesLegacy };
    (@mode nftables) => { crate::support::Mode::Nftables };
}
pub(crate) use in_modes;

/// A cluster whose kube-proxy checks its canary, and retries a failed sync, after two seconds.
pub fn brisk_cluster(mode: Mode) -> Cluster {
    let mut cluster = Cluster::without_proxy(mode);
    cluster.setup.flags.push("--iptables-sync-period=2s".into());
    cluster.api.create(&other());
    cluster.start_proxy();
    cluster
}

/// A second Service, on pods 0 and 1.
pub fn other() -> Service {
    Service::new("other", 81).node_port(30001)
}

/// A daemon that can ask for a resync: by the canary, or by a file that [`converge`] looks for.
pub fn able_to_resync(cluster: &Cluster) -> Launch {
    let mut config = String::from("proxy_lag = \"3s\"\nresync_interval = \"5s\"\n");
    if cluster.mode() == Mode::Nftables {
        config += &format!("resync_command = [\"touch\", {:?}]\n", cluster.dir().join("resync"));
    }
    Daemon::on(cluster).config(&config)
}

/// nfmend restarts no kube-proxy that is under 10 s old, so until then "no resync" shows nothing.
pub fn let_proxy_age() {
    std::thread::sleep(std::time::Duration::from_secs(10));
}

/// Waits for the rules of a fresh kube-proxy, restarting the node's own whenever nfmend asks for
/// that, as an operator's command would. Returns how often it asked.
#[track_caller]
pub fn converge(cluster: &mut Cluster, what: &str) -> usize {
    let (fresh, mut restarts) = (cluster.fresh_rules(), 0);
    within(90.0, &format!("the rules of a fresh kube-proxy: {what}"), || {
        if fs::remove_file(cluster.dir().join("resync")).is_ok() {
            cluster.restart_proxy();
            restarts += 1;
        }
        fresh.same_as(&cluster.kube_rules().unordered())
    });
    restarts
}

/// Does the damage, and sees exactly the same rules come back. Returns the first incident.
#[track_caller]
pub fn heals(netns: &Netns, daemon: &Daemon, script: &str) -> Value {
    let (before, seen) = (netns.kube_rules(), daemon.incidents().len());
    netns.sh(script);
    netns.wait_for_kube_rules(&before, &format!("the repair of `{script}`"));
    daemon.wait_for_incident(seen, |incident| incident["outcome"] == "repaired")
}

/// The daemon guards something, and has had no incident and made no repair. An incident is
/// written some time after `check` passes, so this waits for as long as one could take.
#[track_caller]
pub fn assert_no_drift(daemon: &Daemon) {
    daemon.wait_in_sync();
    daemon.never_breaks("no drift and no repair", || {
        let metrics = daemon.metrics();
        metrics.sum("nfmend_drift_total", &[]) + metrics.sum("nfmend_repairs_total", &[]) == 0.0
    });
    assert_eq!(daemon.incidents(), [] as [Value; 0]);
    let status = daemon.status();
    let owners = status["owners"].as_array().expect("a list of owners");
    assert!(owners.iter().any(|owner| owner["state"] == "guarding"), "it guards nothing: {status}");
}

/// A program that edits nothing but a chain of its own, about 30 times a second, until dropped.
/// On iptables that chain is in kube-proxy's table.
pub fn busy_neighbour(netns: &Netns, mode: Mode) -> Process {
    let edit = if mode == Mode::Nftables {
        "nft 'add table ip neighbour; add chain ip neighbour bans; flush chain ip neighbour bans
           add rule ip neighbour bans ip saddr 203.0.113.5 return'"
    } else {
        "iptables -w -t nat -D BANS 1 || iptables -w -t nat -A BANS -s 203.0.113.5 -j RETURN ||
           iptables -w -t nat -N BANS"
    };
    let script = format!("while :; do {{ {edit}; }} 2>/dev/null && echo edited; sleep 0.025; done");
    let neighbour = netns.spawn_as("neighbour", &script);
    wait_until("the neighbour's first edit", || neighbour.log().contains("edited"));
    neighbour
}

pub fn has_kind(incident: &Value, kind: &str) -> bool {
    incident["drift"].as_array().is_some_and(|all| all.iter().any(|drift| drift["kind"] == kind))
}

/// Whether it is the outage of a node whose kube-proxy has yet to write, as an emulated one may be.
pub fn is_slow_first_sync(incident: &Value) -> bool {
    incident["reason"].as_str().is_some_and(|it| it.starts_with("kube-proxy runs, but has no "))
}

#[track_caller]
pub fn wait_for_state(daemon: &Daemon, mode: Mode, state: &str) -> Value {
    within(90.0, &format!("the state {state}"), || {
        let owner = daemon.owner("kube-proxy", mode.backend());
        if owner["state"] == state { Ok(owner) } else { Err(owner.to_string()) }
    })
}

/// Waits until `status` and the gauge say that Services are broken by something that
/// mentions `what`. Returns that cause.
#[track_caller]
pub fn wait_until_broken(netns: &Netns, daemon: &Daemon, what: &str) -> Value {
    wait_for_cause(netns, daemon, what, "nfmend_services_broken")
}

/// The same for Services that have lost only some endpoints.
#[track_caller]
pub fn wait_until_degraded(netns: &Netns, daemon: &Daemon, what: &str) -> Value {
    wait_for_cause(netns, daemon, what, "nfmend_services_degraded")
}

#[track_caller]
fn wait_for_cause(netns: &Netns, daemon: &Daemon, what: &str, gauge: &str) -> Value {
    let cause = eventually(&format!("Services to be broken by {what}"), || {
        let services = daemon.status()["services"].clone();
        let mut causes = services["causes"].as_array().into_iter().flatten();
        let cause = causes.find(|cause| cause["what"].as_str().is_some_and(|it| it.contains(what)));
        cause.cloned().ok_or_else(|| services.to_string())
    });
    assert_eq!(netns.nfmend(&["status"]).code, 1);
    wait_until("the gauge", || daemon.metric(gauge, &[]) > 0.0);
    cause
}

#[track_caller]
pub fn wait_until_fine(netns: &Netns) {
    eventually("nfmend status to pass", || {
        let status = netns.nfmend(&["status"]);
        if status.success() { Ok(()) } else { Err(status.stdout + &status.stderr) }
    });
}

#[track_caller]
pub fn pause(netns: &Netns) {
    netns.nfmend(&["pause", "--for", "1h"]).expect("nfmend pause");
}

#[track_caller]
pub fn resume(netns: &Netns) {
    netns.nfmend(&["resume"]).expect("nfmend resume");
}

/// Traffic to `web` from outside.
#[track_caller]
pub fn probe(node: &Node) -> Probe {
    Probe::start(&node.client, V4.node_port(NODE_PORT), 300, 0)
}

#[track_caller]
pub fn stop_cleanly(mut daemon: Daemon) {
    assert_eq!(daemon.stop(Signal::TERM), 0, "{}", daemon.log());
}

/// A daemon that has saved the node's present rules, and was then killed.
pub fn crash_after_saving(launch: &Launch) {
    stop_cleanly(launch.start());
    launch.start().stop(Signal::KILL);
}

/// Masquerading, Local policy, source ranges, UDP and affinity, in both families.
pub fn assert_shapes_answer(cluster: &Cluster) {
    for plan in [V4, V6] {
        let source = |to| wait_for("an answer", || cluster.client.get(to)).source;
        assert_eq!(source(plan.node_port(NODE_PORT)), plan.gateway());
        assert_eq!(source(plan.node_port(30015)), plan.client);
        assert_eq!(source((plan.external_ip(16), 80).into()), plan.gateway());
        assert_eq!(cluster.client.get((plan.external_ip(17), 80)), None);
        wait_for("a UDP answer", || cluster.app.get_udp((plan.cluster_ip(11), 80)));
        wait_for("a sticky answer", || cluster.app.get((plan.cluster_ip(13), 80)));
    }
}
