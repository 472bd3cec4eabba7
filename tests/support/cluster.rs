//! A node with a real etcd, kube-apiserver and kube-proxy.

use std::ops::Deref;
use std::time::{Instant, UNIX_EPOCH};

use serde_json::json;

use super::api::{Api, NODES};
use super::http::Metrics;
use super::node::{NODE_NAME, Node, V4, V6};
use super::process::{Process, Signal};
use super::proxy::{self, LAST_SYNC, Mode, ProxySetup};
use super::rules::Rules;
use super::service::Service;
use super::wait::{eventually, patience, within};

/// Dereferences to its [`Node`], and so to the node's namespace.
pub struct Cluster {
    pub proxy: Option<Process>,
    pub setup: ProxySetup,
    pub api: Api,
    pub node: Node,
}

impl Cluster {
    /// With [`Service::web`], and kube-proxy in sync.
    pub fn start(mode: Mode) -> Self {
        let mut cluster = Self::without_proxy(mode);
        cluster.start_proxy();
        cluster
    }

    /// With [`Service::shapes`] as well.
    pub fn with_shapes(mode: Mode) -> Self {
        let mut cluster = Self::without_proxy(mode);
        Service::shapes().iter().for_each(|service| cluster.api.create(service));
        cluster.start_proxy();
        cluster
    }

    pub fn without_proxy(mode: Mode) -> Self {
        Self::on(Node::new(mode.iptables()), mode)
    }

    /// Adds the API to a node, but does not start kube-proxy.
    pub fn on(node: Node, mode: Mode) -> Self {
        let api = Api::start(&node);
        let addresses = [V4, V6].map(|plan| json!({"type": "InternalIP", "address": plan.node}));
        let object = json!({"metadata": {"name": NODE_NAME}, "status": {"addresses": addresses}});
        api.post(NODES, &object);
        api.create(&Service::web());
        api.kubeconfig("proxier");
        Self { proxy: None, setup: ProxySetup::new(&node, mode), api, node }
    }

    /// Another node of the same name, mode and flags on this API, without kube-proxy.
    pub fn twin(&self) -> Self {
        let node = Node::new(self.mode().iptables());
        let api = self.api.share_with(&node);
        api.kubeconfig("proxier");
        Self { proxy: None, setup: self.setup.clone(), api, node }
    }

    pub fn mode(&self) -> Mode {
        self.setup.mode
    }

    /// A kubeconfig with only the rights of `system:node-proxier`.
    pub fn kubeconfig(&self) -> String {
        self.api.kubeconfig("proxier").display().to_string()
    }

    pub fn start_proxy(&mut self) {
        assert!(self.proxy.is_none(), "kube-proxy is already running");
        self.proxy = Some(self.setup.start(&self.node));
        self.settle();
    }

    /// Its rules stay.
    pub fn stop_proxy(&mut self) {
        let mut proxy = self.proxy.take().expect("a running kube-proxy");
        if self.setup.wrapper.is_empty() {
            proxy.stop(Signal::TERM);
        }
        drop(proxy);
        super::wait_until("kube-proxy to end", || proxy::metrics(self).is_err());
    }

    /// Causes a full sync.
    pub fn restart_proxy(&mut self) {
        self.stop_proxy();
        self.start_proxy();
    }

    pub fn proxy(&self) -> &Process {
        self.proxy.as_ref().expect("a running kube-proxy")
    }

    #[track_caller]
    pub fn proxy_metrics(&self) -> Metrics {
        eventually("kube-proxy's metrics", || proxy::metrics(self))
    }

    /// Waits until kube-proxy has acted on every write to the API, and is idle.
    #[track_caller]
    pub fn settle(&self) {
        let written = self.api.last_write().duration_since(UNIX_EPOCH).expect("a sane clock");
        // In these two cases the flag that lifts the one-second rate limit does not apply.
        let limited =
            self.mode() == Mode::Ipvs || self.mode() == Mode::Nftables && self.setup.minor < 31;
        let quiet = patience(if limited { 1.3 } else { 0.25 });
        let (mut seen, mut since) = (Vec::new(), Instant::now());
        within(600.0, "kube-proxy to sync", || {
            // Each scrape costs kube-proxy about as much as a sync does.
            std::thread::sleep(quiet / 5);
            let syncs = proxy::metrics(self)?.values(LAST_SYNC, &[]);
            if syncs != seen || proxy::is_syncing(self.proxy()) {
                (seen, since) = (syncs, Instant::now());
            }
            // A write that changes nothing causes no sync.
            let acted = seen.iter().any(|&time| time > written.as_secs_f64());
            let idle = since.elapsed() > if acted { quiet } else { patience(3.0) };
            idle.then_some(()).ok_or_else(String::new)
        });
    }

    /// Sets the pods behind `web`, and settles.
    #[track_caller]
    pub fn scale_web(&self, pods: &[usize]) {
        self.api.scale(&Service::web().pods(pods));
        self.settle();
    }

    /// What another kube-proxy writes on an empty node with the same addresses, unordered.
    pub fn fresh_rules(&self) -> Rules {
        let twin = self.sibling();
        twin.sh(&format!(
            "ip link add eth0 type veth peer name eth1; ip link set eth0 up; ip link set eth1 up
             ip addr add {} dev eth0; ip addr add {} dev eth0
             ip addr add {} dev eth1; ip addr add {} dev eth1",
            V4.node,
            V6.node,
            V4.gateway(),
            V6.gateway()
        ));
        let _relay = self.api.relay_to(&twin);
        let _proxy = ProxySetup { wrapper: Vec::new(), ..self.setup.clone() }.start(&twin);
        let mut last = Rules::default();
        eventually("a fresh kube-proxy's rules", || {
            let rules = twin.kube_rules().unordered();
            rules.same_as(&std::mem::replace(&mut last, rules.clone())).map(|()| rules)
        })
    }

    /// Waits until the node's rules are the ones that a fresh kube-proxy writes.
    #[track_caller]
    pub fn wait_for_fresh_rules(&self, what: &str) {
        let fresh = self.fresh_rules();
        let what = format!("the rules of a fresh kube-proxy: {what}");
        within(60.0, &what, || fresh.same_as(&self.kube_rules().unordered()));
    }
}

impl Deref for Cluster {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
