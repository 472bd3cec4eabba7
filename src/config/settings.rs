//! The daemon's settings, once flags, environment and file are merged.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::model::owner::Owner;
use crate::model::status::StandbyMode;
use crate::model::traffic::ClientKind;
use crate::owners::kube_proxy::ESSENTIAL_SERVICES;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    pub audit: bool,
    pub standby: StandbyMode,
    /// How often a store with events is checked anyway.
    pub poll_interval: Duration,
    /// How often such a store is read in full.
    pub reread_interval: Duration,
    /// The shortest interval for a store without events.
    pub fast_poll_interval: Duration,
    /// How long a resident owner may be gone before its objects are only reported on.
    pub stand_down_after: Duration,
    /// How far the rules may trail the Kubernetes API before that counts as broken.
    pub proxy_lag: Duration,
    /// Makes kube-proxy write everything again: a program and its arguments, or nothing.
    pub resync_command: Vec<String>,
    /// The least time between two requests for a resync.
    pub resync_interval: Duration,
    /// Whether kube-proxy may be restarted where nothing else makes it resync.
    pub restart_kube_proxy: bool,
    /// The kinds of client whose connections are traced.
    pub trace_from: Vec<ClientKind>,
    /// `namespace/name` of the Services that are probed, and whose blocks are never meant.
    pub must_work: Vec<String>,
    /// The sysctls that are kept on, in dotted form.
    pub sysctls: Vec<String>,
    /// Whether the pod networks and runtimes that nfmend knows are guarded.
    pub detect: bool,
    /// The owners that the user declared, in the file's order.
    pub owners: Vec<Owner>,
}

impl Settings {
    /// The built-in, the declared and the detected owners, in order of precedence.
    pub fn all_owners(&self) -> Vec<Owner> {
        crate::owners::all(&self.sysctls, &self.owners, self.detect)
    }

    /// The names under which kube-proxy may run.
    pub fn proxy_writers(&self) -> Vec<String> {
        let proxy = self.all_owners().into_iter().find(|owner| owner.profile.routes_services);
        proxy.map(|owner| owner.writers).unwrap_or_default()
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/nfmend".into(),
            listen: ([127, 0, 0, 1], 10293).into(),
            audit: false,
            standby: StandbyMode::Auto,
            poll_interval: Duration::from_secs(1),
            reread_interval: Duration::from_secs(600),
            fast_poll_interval: Duration::from_millis(100),
            stand_down_after: Duration::from_secs(300),
            proxy_lag: Duration::from_secs(45),
            resync_command: Vec::new(),
            resync_interval: Duration::from_secs(120),
            restart_kube_proxy: true,
            trace_from: ClientKind::ALL.into(),
            must_work: ESSENTIAL_SERVICES.map(String::from).into(),
            sysctls: [
                "net.ipv4.ip_forward",
                "net.ipv6.conf.all.forwarding",
                "net.bridge.bridge-nf-call-iptables",
                "net.bridge.bridge-nf-call-ip6tables",
            ]
            .map(String::from)
            .into(),
            detect: true,
            owners: Vec::new(),
        }
    }
}
