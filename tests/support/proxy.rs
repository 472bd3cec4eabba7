//! How to start a real kube-proxy, and how to tell that it has synced.

use std::path::PathBuf;
use std::sync::OnceLock;

use super::Signal;
use super::http::Metrics;
use super::netns::Netns;
use super::node::{Iptables, NODE_NAME, V4, V6};
use super::process::{Process, locate};
use super::wait::within;

const METRICS_PORT: u16 = 10249;
pub(super) const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    IptablesNft,
    IptablesLegacy,
    Nftables,
    Ipvs,
}

impl Mode {
    /// nfmend's name for the back end that holds this mode's Services.
    pub fn backend(self) -> &'static str {
        match self {
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
            Self::Nftables => "nftables",
            Self::Ipvs => "ipvs",
        }
    }

    pub fn iptables(self) -> Iptables {
        if self == Self::IptablesLegacy { Iptables::Legacy } else { Iptables::Nft }
    }

    /// The classic accident: a command that takes every Service away.
    pub fn flush(self) -> &'static str {
        match self {
            Self::IptablesNft | Self::IptablesLegacy => "iptables -t nat -F",
            Self::Nftables => "nft flush ruleset",
            Self::Ipvs => "ipvsadm -C",
        }
    }
}

/// A change takes effect at the next start.
#[derive(Clone, Debug)]
pub struct ProxySetup {
    pub mode: Mode,
    pub program: PathBuf,
    /// Words before the program, such as `unshare --pid --fork`.
    pub wrapper: Vec<String>,
    /// Flags after the usual ones.
    pub flags: Vec<String>,
    /// The N of its release 1.N.
    pub minor: u32,
}

impl ProxySetup {
    pub fn new(netns: &Netns, mode: Mode) -> Self {
        static VERSION: OnceLock<String> = OnceLock::new();
        let program = std::env::var_os("KUBE_PROXY").filter(|path| !path.is_empty());
        let program = program.map_or_else(|| locate("kube-proxy"), PathBuf::from);
        let version =
            VERSION.get_or_init(|| netns.run(&[program.as_os_str(), "--version".as_ref()]));
        let minor = version.split('.').nth(1).and_then(|minor| minor.parse().ok());
        let minor = minor.unwrap_or_else(|| panic!("an odd kube-proxy version: {version}"));
        Self { mode, program, wrapper: Vec::new(), flags: Vec::new(), minor }
    }

    pub fn argv(&self, netns: &Netns) -> Vec<String> {
        let mode = self.mode.backend().split('-').next().unwrap_or_default();
        // The conntrack and OOM defaults would reach outside the namespace.
        let mut flags = format!(
            "--kubeconfig={}/proxier.kubeconfig --hostname-override={NODE_NAME} \
             --proxy-mode={mode} --cluster-cidr={},{} --v=2 --iptables-min-sync-period=0s \
             --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
             --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0",
            netns.dir().display(),
            V4.pod_cidr,
            V6.pod_cidr
        );
        if self.mode == Mode::Nftables && self.minor < 31 {
            flags += " --feature-gates=NFTablesProxyMode=true";
        }
        let program = vec![self.program.display().to_string()];
        let flags = flags.split_whitespace().map(String::from).collect();
        [self.wrapper.clone(), program, flags, self.flags.clone()].concat()
    }

    /// Starts it and waits for the first sync of both families.
    pub(super) fn start(&self, netns: &Netns) -> Process {
        for _ in 0..3 {
            let mut proxy = self.start_once(netns);
            if !self.missed_service_ranges(netns) {
                return proxy;
            }
            proxy.stop(Signal::KILL);
        }
        self.start_once(netns)
    }

    /// kube-proxy does not sync when it learns the ServiceCIDRs, so a first sync that beats them
    /// lacks a rule, and differs from another kube-proxy's.
    fn missed_service_ranges(&self, netns: &Netns) -> bool {
        let lacks = |family| {
            let chain =
                netns.try_sh(&format!("nft list chain {family} kube-proxy cluster-ips-check"));
            chain.stdout.contains("reject") && !chain.stdout.contains("drop")
        };
        self.mode == Mode::Nftables && self.minor >= 33 && ["ip", "ip6"].into_iter().any(lacks)
    }

    fn start_once(&self, netns: &Netns) -> Process {
        let mut proxy = netns.spawn("kube-proxy", &self.argv(netns));
        within(900.0, "kube-proxy's first sync", || {
            assert_eq!(proxy.exited(), None, "kube-proxy ended");
            let failures = proxy.log().matches("Sync failed").count();
            assert!(failures < 50, "this kube-proxy cannot load its rules here; skip this mode");
            let metrics = metrics(netns)?;
            let syncs = metrics.values("kubeproxy_sync_proxy_rules_duration_seconds_count", &[]);
            // Older releases have one series for both families.
            let times = metrics.values(LAST_SYNC, &[]);
            let done = syncs.iter().sum::<f64>() >= 2.0
                && times.iter().all(|&time| time > 0.0)
                && (self.minor < 33 || times.len() == 2)
                && !is_syncing(&proxy);
            done.then_some(()).ok_or_else(String::new)
        });
        proxy
    }
}

pub(super) fn metrics(netns: &Netns) -> Result<Metrics, String> {
    let (_, text) = netns.http(METRICS_PORT, "/metrics").map_err(|error| error.to_string())?;
    Ok(Metrics(text))
}

/// No metric tells whether a sync is under way.
pub(super) fn is_syncing(proxy: &Process) -> bool {
    let log = proxy.log();
    let count = |message: &str| log.matches(message).count();
    count("\"Syncing iptables rules\"") + count("\"Syncing nftables rules\"")
        > count("\"SyncProxyRules complete\"")
}
