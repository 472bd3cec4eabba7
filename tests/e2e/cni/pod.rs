//! A pod that the real plugins attach, from `NFMEND_CNI_PATH` or Debian's package.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::support::traffic::Responder;
use crate::support::{Netns, Node, Output, POD_PORT, V4, wait_for, wait_until};

/// Stands before `iptables` in a plugin's `PATH`, and holds each write until the test lets it go.
const GATE: &str = r#"#!/bin/sh
case " $* " in *" -"[NAIDFX]" "*) echo "$*" >gate/new; mv gate/new gate/write
  while [ -e gate/write ]; do sleep 0.01; done
esac
exec bin/iptables "$@""#;

/// Where the plugins are.
pub fn plugin_dir() -> String {
    std::env::var("NFMEND_CNI_PATH").unwrap_or_else(|_| "/usr/lib/cni".into())
}

/// A pod with masquerading and one hostPort.
pub struct Pod {
    pub(super) node: Netns,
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

    pub(super) fn add_on(
        backend: &str,
        node: &Node,
        plugin: &str,
        id: &str,
        host: u8,
        host_port: u16,
    ) -> Self {
        let mut pod = Self::unattached(backend, node, plugin, id, host, host_port);
        pod.config["prevResult"] =
            serde_json::from_str(&pod.call(plugin, "ADD")).expect("a result");
        pod.call("portmap", "ADD");
        pod
    }

    /// A `bridge` pod, added with a call of `before_write` ahead of each of the plugins' writes.
    pub(super) fn add_stepwise(
        node: &Node,
        id: &str,
        host: u8,
        host_port: u16,
        before_write: &dyn Fn(),
    ) -> Self {
        let mut pod = Self::unattached("iptables", node, "bridge", id, host, host_port);
        let result = pod.call_stepwise("bridge", "ADD", before_write);
        pod.config["prevResult"] = serde_json::from_str(&result).expect("a result");
        pod.call_stepwise("portmap", "ADD", before_write);
        pod
    }

    fn unattached(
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
        Self { node: (**node).clone(), netns, id: id.into(), config, host_port, _responder }
    }

    pub(super) fn call(&self, plugin: &str, verb: &str) -> String {
        self.try_call(plugin, verb).expect(plugin)
    }

    fn try_call(&self, plugin: &str, verb: &str) -> Output {
        self.node.output(self.command(plugin, verb), &self.config.to_string())
    }

    fn command(&self, plugin: &str, verb: &str) -> Command {
        let path = plugin_dir();
        let mut command = self.node.command(&[format!("{path}/{plugin}")]);
        command.env("CNI_COMMAND", verb).env("CNI_CONTAINERID", &self.id).env("CNI_PATH", path);
        command.env("CNI_NETNS", self.netns.path()).env("CNI_IFNAME", "eth0");
        command
    }

    /// The call must succeed at its first try, and must write something.
    fn call_stepwise(&self, plugin: &str, verb: &str, before_write: &dyn Fn()) -> String {
        let (node, dir) = (&self.node, self.node.dir());
        node.feed(&["install", "-D", "/dev/stdin", "gate/iptables"], GATE);
        let mut command = self.command(plugin, verb);
        command.env("PATH", format!("{0}/gate:{0}/bin:/usr/bin:/bin", dir.display()));
        let (netns, config) = (node.clone(), self.config.to_string());
        let call = thread::spawn(move || netns.output(command, &config));
        let (held, mut writes) = (dir.join("gate/write"), String::new());
        while !call.is_finished() {
            if let Ok(write) = fs::read_to_string(&held) {
                writes += &write;
                before_write();
                fs::remove_file(&held).expect("opening the gate");
            }
            thread::sleep(Duration::from_millis(5));
        }
        let output = call.join().expect("a plugin").expect(&format!("{plugin} {verb}:\n{writes}"));
        assert!(!writes.is_empty(), "{plugin} {verb} wrote nothing");
        output
    }

    pub(super) fn delete_stepwise(&self, before_write: &dyn Fn()) {
        self.call_stepwise("portmap", "DEL", before_write);
        self.call_stepwise(self.config["type"].as_str().expect("a plugin"), "DEL", before_write);
    }

    /// A DEL that finds no chain fails after removing the link, and a runtime tries it again.
    pub(super) fn delete_link(&self) {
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
    pub fn wait_masqueraded(&self) {
        let source = || self.netns.get((V4.pod(0), POD_PORT)).map(|reply| reply.source);
        wait_until("masquerading", || source() == Some(V4.gateway()));
    }
}
