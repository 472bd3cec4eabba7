//! nfmend beside the real CNI plugins.

mod pod;

pub use self::pod::{Pod, plugin_dir};
use crate::scenario::{pause, resume};
use crate::support::{
    Daemon, Iptables, Netns, Node, POD_PORT, Rules, Signal, V4, eventually, holds_for, wait_until,
};

/// The plugins' chains and the jumps to them.
fn cni_rules(node: &Netns) -> Rules {
    let mut rules = node.rules();
    rules.0.retain(|name, lines| {
        lines.retain(|line| !line.starts_with("policy"));
        name.contains("CNI-") || name.contains(" cni_") || !lines.is_empty()
    });
    rules
}

#[track_caller]
fn wait_for_rules(node: &Netns, wanted: &Rules, what: &str) {
    eventually(what, || wanted.same_as(&cni_rules(node)));
}

const FLUSH: &str = "iptables -t nat -F";
const WIPE: &str = "printf '*nat\\nCOMMIT\\n' | iptables-restore";

fn adds_and_dels_are_followed_and_damage_is_repaired(iptables: Iptables) {
    let node = Node::new(iptables);
    let early = Pod::add(&node, "bridge", "early", 2, 8001);
    let daemon = Daemon::start(&node);
    let late = Pod::add(&node, "ptp", "late", 3, 8002);
    let rules = cni_rules(&node);
    Pod::add(&node, "bridge", "brief", 4, 8003).delete();
    daemon.wait_in_sync();
    rules.assert_same(&cni_rules(&node), "a DEL was undone");
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0);

    for damage in
        [FLUSH, WIPE, "iptables -t nat -D CNI-HOSTPORT-DNAT 1", "iptables -t nat -F POSTROUTING"]
    {
        node.sh(damage);
        wait_for_rules(&node, &rules, damage);
        for pod in [&early, &late] {
            pod.wait_reachable(&node);
            pod.wait_masqueraded();
        }
    }
    assert!(daemon.metric("nfmend_drift_total", &[("owner", "cni")]) >= 4.0);

    pause(&node);
    node.sh(FLUSH);
    let checked = node.nfmend(&["check"]).stdout;
    assert!(checked.contains("hostPort affected: :8002/tcp (ip) of the pod at "), "{checked}");
}

fn a_deleted_pod_never_comes_back(iptables: Iptables) {
    let node = Node::new(iptables);
    let mut daemon = Daemon::start(&node);
    let stays = Pod::add(&node, "bridge", "stays", 2, 8001);
    let rules = cni_rules(&node);
    let settled = |daemon: &Daemon, what: &str| {
        wait_for_rules(&node, &rules, what);
        daemon.wait_in_sync();
        stays.wait_reachable(&node);
    };

    for damage in [FLUSH, WIPE] {
        let goes = Pod::add(&node, "bridge", "in-pause", 3, 8002);
        pause(&node);
        node.sh(damage);
        goes.delete();
        resume(&node);
        settled(&daemon, "a DEL during a pause");
    }

    let goes = Pod::add(&node, "ptp", "across-repair", 3, 8002);
    pause(&node);
    node.sh(WIPE);
    goes.call("portmap", "DEL");
    resume(&node);
    stays.wait_reachable(&node);
    goes.delete_link();
    settled(&daemon, "a repair between the two plugins' DELs");

    // Its address passes to a pod that has no rules to tell the two apart by.
    let goes = Pod::add(&node, "bridge", "while-down", 3, 8002);
    daemon.wait_in_sync();
    daemon.stop(Signal::TERM);
    node.sh(WIPE);
    goes.delete();
    let heir = node.sibling();
    node.sh(&format!(
        "ip link add heir master cni0 type veth peer name eth0 netns {}",
        heir.path()
    ));
    heir.sh("ip addr add 10.88.0.3/24 dev eth0");
    let daemon = Daemon::start(&node);
    settled(&daemon, "a DEL while nfmend was down");
}

/// The plugins make their shared chains again, and nfmend must not double them.
fn a_pod_added_in_the_gap_joins_the_others(iptables: Iptables) {
    let node = Node::new(iptables);
    let daemon = Daemon::start(&node);
    let old = Pod::add(&node, "bridge", "old", 2, 8001);
    let rules = cni_rules(&node);
    pause(&node);
    node.sh(WIPE);
    let new = Pod::add(&node, "bridge", "new", 3, 8002);
    resume(&node);
    for pod in [&old, &new] {
        pod.wait_reachable(&node);
        pod.wait_masqueraded();
    }
    new.delete();
    daemon.wait_in_sync();
    sorted(rules).assert_same(&sorted(cni_rules(&node)), "the old pod's rules, once each");
}

fn sorted(mut rules: Rules) -> Rules {
    rules.0.values_mut().for_each(|lines| lines.sort());
    rules
}

/// `bridge` and `ptp` remove the link first, and fail if their chain has gone by the next step.
fn a_del_succeeds_after_a_repair_and_during_flushes(iptables: Iptables) {
    let node = Node::new(iptables);
    let daemon = Daemon::start(&node);
    let stays = Pod::add(&node, "bridge", "stays", 2, 8001);
    let rules = cni_rules(&node);
    for (plugin, meanwhile) in [("bridge", "sleep 0.4"), ("ptp", FLUSH)] {
        let goes = Pod::add(&node, plugin, "goes", 3, 8002);
        daemon.wait_in_sync();
        node.sh(FLUSH);
        goes.wait_reachable(&node);
        goes.delete_stepwise(&|| {
            node.sh(meanwhile);
            daemon.wait_in_sync();
        });
        daemon.wait_in_sync();
        rules.assert_same(&cni_rules(&node), "the other pod's rules alone");
        stays.wait_reachable(&node);
    }
}

fn an_add_survives_a_flush_before_each_of_its_writes(iptables: Iptables) {
    let undisturbed = Node::new(iptables);
    let node = Node::new(iptables);
    let _old = [&undisturbed, &node].map(|node| Pod::add(node, "ptp", "old", 2, 8002));
    let _twin = Pod::add(&undisturbed, "bridge", "new", 2, 8001);
    let daemon = Daemon::start(&node);
    let pod = Pod::add_stepwise(&node, "new", 2, 8001, &|| {
        daemon.wait_in_sync();
        node.sh(FLUSH);
        daemon.wait_in_sync();
    });
    sorted(cni_rules(&undisturbed)).assert_same(&sorted(cni_rules(&node)), "the whole ADD");
    pod.wait_reachable(&node);
    pod.wait_masqueraded();
}

/// In a PID namespace of its own nfmend knows no writer.
fn adds_and_dels_by_an_unknown_writer_are_no_incident(iptables: Iptables) {
    let node = Node::new(iptables);
    let launch = Daemon::on(&node).wrapper(&["unshare", "--pid", "--fork", "--mount-proc"]);
    let daemon = launch.start();
    Pod::add(&node, "ptp", "only", 3, 8002).delete();
    let stays = Pod::add(&node, "bridge", "stays", 2, 8001);
    let rules = cni_rules(&node);
    Pod::add_stepwise(&node, "slow", 3, 8002, &|| daemon.wait_in_sync())
        .delete_stepwise(&|| daemon.wait_in_sync());

    // While nfmend is stopped, the plugins' writes and a neighbour's pile up into one read.
    let daemon_pid = format!("$(cat /proc/{0}/task/{0}/children)", daemon.pid());
    let unseen = |work: &dyn Fn()| {
        node.sh("iptables -t nat -A OUTPUT -d 203.0.113.1");
        daemon.wait_in_sync();
        node.sh(&format!("kill -s STOP {daemon_pid}"));
        work();
        node.sh(&format!("iptables -t nat -D OUTPUT -d 203.0.113.1; kill -s CONT {daemon_pid}"));
        daemon.wait_in_sync();
    };
    let goes = Pod::add(&node, "bridge", "by-halves", 3, 8002);
    unseen(&|| drop(goes.call("portmap", "DEL")));
    assert!(!cni_rules(&node).mention("8002"), "portmap's DEL was undone");
    unseen(&|| goes.delete_link());
    let goes = Pod::add(&node, "bridge", "at-once", 3, 8002);
    unseen(&|| goes.delete());
    rules.assert_same(&cni_rules(&node), "a DEL was undone");

    // Incidents come in order, so this one shows that there was none before it.
    node.sh(WIPE);
    wait_for_rules(&node, &rules, "a wipe by an unknown writer");
    stays.wait_reachable(&node);
    daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert_eq!(daemon.incidents().len(), 1, "{:#?}", daemon.incidents());
}

fn pods_that_come_and_go_while_nfmend_is_down_are_no_incident(iptables: Iptables) {
    let node = Node::new(iptables);
    let mut daemon = Daemon::start(&node);
    let _stays = Pod::add(&node, "bridge", "stays", 2, 8001);
    let goes = Pod::add(&node, "bridge", "goes", 3, 8002);
    daemon.wait_in_sync();
    daemon.stop(Signal::TERM);
    goes.delete();
    let new = Pod::add(&node, "ptp", "new", 4, 8002);
    let rules = cni_rules(&node);
    let daemon = Daemon::start(&node);
    daemon.wait_in_sync();
    rules.assert_same(&cni_rules(&node), "the rules that nfmend found");

    node.sh(FLUSH);
    new.wait_reachable(&node);
    daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert_eq!(daemon.incidents().len(), 1, "{:#?}", daemon.incidents());
}

/// The AWS VPC CNI's `egress-cni` removes its chains itself, also those from before nfmend started.
#[test]
fn chains_of_other_cni_plugins_are_left_alone() {
    let node = Node::new(Iptables::Nft);
    let [old, new] = ["CNI-E4-0123456789abcdef01234", "CNI-E6-0123456789abcdef01234"];
    let add = |chain: &str| {
        let rules = format!("-N {chain}\n-A {chain} -j MASQUERADE\n-A POSTROUTING -j {chain}");
        node.sh_as("egress-cni", &format!("echo '{rules}' | xargs -L1 iptables -t nat"));
    };
    add(old);
    let daemon = Daemon::start(&node);
    add(new);
    let delete = format!("-D POSTROUTING -j {old}\n-F {old}\n-X {old}");
    node.sh_as("egress-cni", &format!("echo '{delete}' | xargs -L1 iptables -t nat"));
    daemon.wait_in_sync();
    let rules = node.rules();
    assert!(rules.mention(&format!("-j {new}")) && !rules.mention(old), "{rules:?}");
    assert_eq!(daemon.owner("cni", "iptables-nft")["objects"]["chain"], 0);
}

macro_rules! on_both {
    ($($name:ident),+) => {$(
        mod $name {
            use super::Iptables;

            #[test]
            fn nft() {
                super::$name(Iptables::Nft);
            }

            #[test]
            fn legacy() {
                super::$name(Iptables::Legacy);
            }
        }
    )+};
}

on_both!(
    adds_and_dels_are_followed_and_damage_is_repaired,
    a_deleted_pod_never_comes_back,
    a_pod_added_in_the_gap_joins_the_others,
    a_del_succeeds_after_a_repair_and_during_flushes,
    an_add_survives_a_flush_before_each_of_its_writes,
    adds_and_dels_by_an_unknown_writer_are_no_incident,
    pods_that_come_and_go_while_nfmend_is_down_are_no_incident
);

/// Debian's plugins are too old to write nftables, so a shell by the name of `portmap` writes
/// rules of the same shape, for pods that the test bed made.
#[test]
fn host_ports_on_nftables() {
    let node = Node::new(Iptables::Nft);
    let daemon = Daemon::start(&node);
    let add = |index: usize| {
        let (pod, table) = (V4.pod(index), "ip cni_hostport");
        let script = format!(
            "nft 'add table {table}; add chain {table} hostports
             add chain {table} prerouting {{ type nat hook prerouting priority -100; }}
             flush chain {table} prerouting; add rule {table} prerouting jump hostports
             add rule {table} hostports tcp dport 800{index} dnat to {pod}:{POD_PORT} comment id{index}'"
        );
        node.sh_as("portmap", &script);
    };
    let reaches = |index: u16| node.client.get((V4.node, 8000 + index)).is_some();
    add(0);
    let first = cni_rules(&node);
    add(1);
    let both = cni_rules(&node);
    for damage in ["nft flush ruleset", "nft flush table ip cni_hostport"] {
        node.sh(damage);
        wait_for_rules(&node, &both, damage);
        wait_until("both hostPorts", || reaches(0) && reaches(1));
    }

    pause(&node);
    node.sh("nft flush ruleset; ip link del v-pod-1");
    add(2);
    resume(&node);
    wait_until("the living pods' hostPorts", || reaches(0) && reaches(2));
    daemon.wait_in_sync();
    holds_for(1.5, "the deleted pod stays away", || !node.rules().mention("id1"));
    let entry = "ip cni_hostport chain prerouting";
    assert_eq!(cni_rules(&node).lines(entry), first.lines(entry));
}

#[test]
#[ignore = "needs plugins 1.6 or later: NFMEND_CNI_PATH=DIR scripts/test cni:: --ignored"]
fn the_real_plugins_on_nftables() {
    let node = Node::new(Iptables::Nft);
    let add =
        |plugin, id, host| Pod::add_on("nftables", &node, plugin, id, host, 8000 + u16::from(host));
    let early = add("bridge", "early", 2);
    let tables = node.sh("nft list tables");
    assert!(
        tables.contains("cni_hostport") && tables.contains("cni_plugins_masquerade"),
        "{tables}"
    );
    let mut daemon = Daemon::start(&node);
    let late = add("ptp", "late", 3);
    add("bridge", "brief", 4).delete();
    let rules = cni_rules(&node);
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0, "{:?}", daemon.incidents());
    let serve = |pods: &[&Pod]| {
        for pod in pods {
            pod.wait_reachable(&node);
            pod.wait_masqueraded();
        }
    };
    let pods_rules = |rules: &Rules| {
        let mut lines: Vec<_> = rules.0.values().flatten().cloned().collect();
        lines.retain(|line| line.contains("10.88.") || line.contains("10.89."));
        lines
    };
    let settled = |daemon: &Daemon, what: &str| {
        eventually(what, || {
            let found = cni_rules(&node);
            if pods_rules(&found) == pods_rules(&rules) { Ok(()) } else { rules.same_as(&found) }
        });
        daemon.wait_in_sync();
        serve(&[&early, &late]);
    };

    let damages = [
        "nft flush ruleset",
        "nft flush table ip cni_hostport",
        "nft delete table inet cni_plugins_masquerade",
    ];
    for damage in damages {
        node.sh(damage);
        wait_for_rules(&node, &rules, damage);
        serve(&[&early, &late]);
    }
    // An address that is used again would lead to the last pod's MAC.
    for (host, damage) in (6..).zip(damages) {
        let goes = add("bridge", "goes", 5);
        pause(&node);
        node.sh(damage);
        goes.delete();
        let new = add("bridge", "new", host);
        resume(&node);
        serve(&[&early, &late, &new]);
        new.delete();
        settled(&daemon, &format!("a DEL and an ADD after {damage}"));
    }

    let goes = add("bridge", "while-down", 5);
    daemon.wait_in_sync();
    daemon.stop(Signal::TERM);
    node.sh("nft flush ruleset");
    goes.delete();
    settled(&Daemon::start(&node), "a DEL while nfmend was down");
}
