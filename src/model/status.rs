//! What the guard loop says of itself, for `status`, `check` and the gauges.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::key::{Backend, labelled};
use super::owner::Mode;
use super::probe::ProbeStatus;
use super::traffic::{HostPort, ServicesStatus};

labelled! {
    State {
        /// Nothing to guard yet, or a restore-only owner does not run.
        Waiting = "waiting",
        Guarding = "guarding",
        Audit = "audit",
        Paused = "paused",
        /// The owner has been gone too long for its rules to be trusted.
        StoodDown = "stood-down",
        /// Backing off from a program that keeps undoing repairs.
        Fighting = "fighting",
    }
}

labelled! {
    /// How writers are identified.
    Attribution {
        Perf = "perf",
        Connector = "proc-connector",
        /// Only `/proc`, which a writer may leave before it is read.
        Proc = "proc",
        /// Not at all: nfmend has a PID namespace of its own.
        Evidence = "evidence",
    }
}

labelled! {
    /// When the standby's tables are in the kernel.
    StandbyMode {
        Never = "false",
        /// From the damage until its repair.
        OnDemand = "on-demand",
        /// Always, in tables that only nfmend can change.
        KeptUp = "true",
        /// Always in the iptables modes, and on demand in nftables mode.
        Auto = "auto",
    }
}

impl From<bool> for StandbyMode {
    fn from(is_kept_up: bool) -> Self {
        if is_kept_up { Self::KeptUp } else { Self::Never }
    }
}

labelled! {
    StandbyState {
        /// No table is up, and none is meant to be.
        Off = "off",
        Active = "active",
        /// Asked for, but removed while nfmend does not repair.
        Lifted = "lifted",
        Unavailable = "unavailable",
    }
}

/// The guard loop's part of `status`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub audit: bool,
    pub paused_seconds_left: Option<f64>,
    pub attribution: Attribution,
    pub owners: Vec<OwnerStatus>,
    pub watchers: Vec<WatcherStatus>,
    pub standby: StandbyStatus,
    /// `None` until the first trace.
    pub services: Option<ServicesStatus>,
    /// The fault that a resync was asked for, and has not cured.
    pub resync_in_vain: Option<String>,
    /// The Services in `must_work` that have been probed.
    pub probes: Vec<ProbeStatus>,
    /// Conditions that last and that an operator should know of.
    pub warnings: Vec<String>,
}

/// One owner on one back end that it claims.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerStatus {
    pub owner: String,
    pub backend: Backend,
    pub state: State,
    pub mode: Mode,
    pub in_sync: bool,
    /// Whether the owner's process runs. `None` for an owner that is not meant to run all the time.
    pub running: Option<bool>,
    /// Counts by kind, items (`rule`, `jump`, `element`) included; zero for kinds that it lacks.
    pub objects: BTreeMap<String, usize>,
    pub drifted: usize,
    /// Of the expected state, and of the same objects in the kernel; 16 hex digits each.
    pub fingerprint: String,
    pub live_fingerprint: String,
    /// The program being backed off from.
    pub fighting_with: Option<String>,
}

/// The health of one store's reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatcherStatus {
    pub name: String,
    /// Why its last read failed, if it did.
    pub error: Option<String>,
    /// Times that it lost events and read everything again.
    pub rereads: u64,
}

/// The standby's part of `status`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandbyStatus {
    pub state: StandbyState,
    /// Frontends that it would carry.
    pub frontends: usize,
    /// What it leaves out, or why it is unavailable. Bounded.
    pub notes: Vec<String>,
}

/// The answer to `check`. Nothing in it means in sync.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub differences: Vec<Difference>,
    /// Differences beyond the bound on an answer's size.
    pub omitted: usize,
    /// `namespace/name` of the Services whose traffic passes through the differences.
    pub services: Vec<String>,
    /// The hostPorts whose traffic does.
    pub host_ports: Vec<HostPort>,
    /// Where the rules disagree with the Kubernetes API.
    pub disagreements: Vec<String>,
}

/// How one object differs from what is expected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    pub owner: String,
    pub backend: Backend,
    pub object: String,
    /// In the stock tool's syntax: `- ` for what the kernel lacks, `+ ` for what it has extra.
    pub lines: Vec<String>,
}

/// Rules that nobody guards and that belong together, with the claims that would guard them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unguarded {
    /// The writer's name, or else the word that the chains' names start with.
    pub name: String,
    pub writer: Option<String>,
    pub rule_count: usize,
    /// How many of them drop or reject.
    pub blocking_count: usize,
    pub chains: Vec<String>,
    pub rules: Vec<String>,
    pub tables: Vec<String>,
}
