//! The real CNI plugins, from `NFMEND_CNI_PATH` or Debian's package.

use serde_json::{Value, json};

use crate::support::traffic::Responder;
use crate::support::{
    Daemon, Iptables, Netns, Node, Output, POD_PORT, Rules, Signal, V4, eventually, holds_for,
    wait_for, wait_until,
};

/// A pod with masquerading and one hostPort.
pub struct Pod {
    node: Netns,
    netns: Netns,
    id: String,
    config: Value,
    host_port: u16,
    _responder: Responder,
}

impl Pod {
    /// `plugin` is `bridge` or `ptp`, and `host` the last part of the pod's address.
    pub fn add(node: &Node, plugin: &str, id: &str, host: u8, host_port: u16) -> Self {
        Self::add_on("iptables", node, plugin, id, host, host_port)
    }

    fn add_on(
        backend: &str,
        node: &Node,
        plugin: &str,
        id: &str,
        host: u8,
        host_port: u16,
    ) -> Self {
        let netns = node.sibling();
        let network = if plugin == "bridge" { 88 } else { 89 };
        let address = json!({
            "address": format!("10.{network}.0.{host}/24"), "gateway": format!("10.{network}.0.1"),
        });
        let ports = [json!({"hostPort": host_port, "containerPort": POD_PORT, "protocol": "tcp"})];
        let config = json!({
            "cniVersion": "1.0.0", "name": "pods", "type": plugin, "isGateway": true, "ipMasq": true,
            "ipam": {"type": "static", "addresses": [address], "routes": [{"dst": "0.0.0.0/0"}]},
            "runtimeConfig": {"portMappings": ports}, "backend": backend, "ipMasqBackend": backend,
        });
        let _responder = Responder::start(&netns, id, POD_PORT);
        let mut pod =
            Self { node: (**node).clone(), netns, id: id.into(), config, host_port, _responder };
        pod.config["prevResult"] =
            serde_json::from_str(&pod.call(plugin, "ADD")).expect("a result");
        pod.call("portmap", "ADD");
        pod
    }

    fn call(&self, plugin: &str, verb: &str) -> String {
        self.try_call(plugin, verb).expect(plugin)
    }

    fn try_call(&self, plugin: &str, verb: &str) -> Output {
        let path = std::env::var("NFMEND_CNI_PATH").unwrap_or_else(|_| "/usr/lib/cni".into());
        let mut command = self.node.command(&[format!("{path}/{plugin}")]);
        command.env("CNI_COMMAND", verb).env("CNI_CONTAINERID", &self.id).env("CNI_PATH", path);
        command.env("CNI_NETNS", self.netns.path()).env("CNI_IFNAME", "eth0");
        self.node.output(command, &self.config.to_string())
    }

    /// A DEL that finds no chain fails after removing the link, and a runtime tries it again.
    fn delete_link(&self) {
        let plugin = self.config["type"].as_str().expect("a plugin");
        if !self.try_call(plugin, "DEL").success() {
            self.call(plugin, "DEL");
        }
    }

    pub fn delete(&self) {
        self.call("portmap", "DEL");
        self.delete_link();
    }

    #[track_caller]
    pub fn wait_reachable(&self, node: &Node) {
        let reply = wait_for("the hostPort", || node.client.get((V4.node, self.host_port)));
        assert_eq!(reply.pod, self.id);
    }

    /// The node's other pods see a masqueraded pod as their gateway.
    #[track_caller]
    fn wait_masqueraded(&self) {
        let source = || self.netns.get((V4.pod(0), POD_PORT)).map(|reply| reply.source);
        wait_until("masquerading", || source() == Some(V4.gateway()));
    }
}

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

fn pause(node: &Netns) {
    node.nfmend(&["pause", "--for", "10m"]).expect("pause");
}

fn resume(node: &Netns) {
    node.nfmend(&["resume"]).expect("resume");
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
    let sorted = |mut rules: Rules| {
        rules.0.values_mut().for_each(|lines| lines.sort());
        rules
    };
    sorted(rules).assert_same(&sorted(cni_rules(&node)), "the old pod's rules, once each");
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
    a_pod_added_in_the_gap_joins_the_others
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
