//! One drift from start to finish, as logs, the journal and Kubernetes Events tell it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::HashSet;
use super::decoder::RuleDecoder;
use super::flows::{HitFrontend, ServiceTraffic};
use super::key::{Backend, Key, labelled};
use super::object::{Object, Version};
use super::reason::Reason;
use super::update::{Process, Source};
use super::who::Who;

/// The most objects and Services that one incident names.
pub const MAX_NAMED: usize = 20;

labelled! {
    /// How an object differs from what is expected.
    DriftKind {
        /// An object lost all its items.
        Flushed = "flushed",
        /// An object, or some of its items, is gone.
        Deleted = "deleted",
        Added = "added",
        Replaced = "replaced",
        Reordered = "reordered",
        Attribute = "attribute",
        /// The rules disagree with the Kubernetes API.
        Stale = "stale",
        /// A rule, setting or route keeps connections from Services.
        Obstructed = "obstructed",
    }
}

labelled! {
    /// How an incident ended, or why it is reported while still open.
    Outcome {
        Repaired = "repaired",
        /// Seen, and left as it is for the given reason.
        Reported = "reported",
        /// The kernel refused the repair.
        Failed = "failed",
        /// Someone else, usually the owner, put it right.
        Resolved = "resolved",
        Accepted = "accepted",
    }
}

/// One line of the journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// When the damage happened, in RFC 3339.
    pub time: String,
    pub outcome: Outcome,
    /// Why it was not repaired, or not in full.
    pub reason: Option<String>,
    /// The rules by which the guard judged and handled it, in the order in which they applied.
    #[serde(default)]
    pub decisions: Vec<Reason>,
    /// The back end with the most damage.
    pub backend: Backend,
    pub source: Source,
    /// One entry per back end, owner and kind.
    pub drift: Vec<Drift>,
    /// This ends a drift that an earlier incident reported and counted.
    pub follow_up: bool,
    /// The name of the program that did it, or `unknown`.
    pub writer: String,
    pub program: Option<Process>,
    pub parent: Option<Process>,
    /// The process that talked to the kernel for `program`.
    pub tool: Option<Process>,
    pub object_count: usize,
    pub objects: Vec<String>,
    pub service_count: usize,
    pub services: Vec<String>,
    /// What the same operation took that nobody guards, and so stays lost.
    #[serde(default)]
    pub not_restored: Option<NotRestored>,
    pub detection_seconds: f64,
    /// From seeing the damage to handing the repair to the kernel.
    pub planning_seconds: Option<f64>,
    /// From the damage to the kernel's acceptance of the repair.
    pub recovery_seconds: Option<f64>,
    /// From the damage until traffic flowed again, through the standby or the repair.
    #[serde(default)]
    pub outage_seconds: Option<f64>,
    /// Conntrack entries deleted after the repair.
    pub flows_released: usize,
    /// The standby carried the traffic meanwhile.
    pub standby: bool,
    /// The damage turned NAT off, so open connections may have been reset.
    #[serde(default)]
    pub open_connections_at_risk: bool,
    /// More about `program`.
    #[serde(default)]
    pub who: Option<Who>,
    #[serde(default)]
    pub diff: Option<Diff>,
    /// The affected Services that had flows, the worst hit first.
    #[serde(default)]
    pub traffic: Vec<ServiceTraffic>,
    #[serde(default)]
    pub busy_service_count: usize,
    /// Flows that began while their rules were missing, released or not.
    #[serde(default)]
    pub flows_hit: usize,
    /// Kept only until `rank_services` has made `traffic` of them.
    #[serde(skip)]
    pub frontends: Vec<HitFrontend>,
    /// `nfmend drill` did the damage.
    #[serde(default)]
    pub drill: bool,
    /// In audit mode, what enforcing would have done.
    #[serde(default)]
    pub would: Option<String>,
}

impl Incident {
    /// The writer's name in full, or its script's.
    pub fn writer_name(&self) -> &str {
        self.who.as_ref().map_or(&self.writer, |who| &who.name)
    }

    /// Takes the values out of its command lines.
    pub fn redact(&mut self) {
        for process in [&mut self.program, &mut self.parent, &mut self.tool].into_iter().flatten() {
            *process = process.redacted();
        }
    }
}

/// What nfmend would do if it did not only audit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Would {
    Nothing,
    Restore(usize),
    /// kube-proxy may have written unseen, so that depends on the API.
    RestoreIfConfirmed(usize),
    Resync,
}

impl fmt::Display for Would {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Nothing => f.write_str("do nothing"),
            Self::Restore(1) => f.write_str("restore 1 object"),
            Self::Restore(count) => write!(f, "restore {count} objects"),
            Self::RestoreIfConfirmed(count) => {
                write!(f, "{} once the API confirms, or {}", Self::Restore(count), Self::Resync)
            }
            Self::Resync => f.write_str("ask kube-proxy to resync"),
        }
    }
}

/// One drifted object, as it was expected and as it was found.
#[derive(Clone, Debug)]
pub struct Sample {
    pub key: Key,
    pub expected: Version,
    /// In a shared chain, only the guarded jumps.
    pub found: Version,
    pub is_owned: bool,
    /// Something was added or changed, not just lost.
    pub is_edit: bool,
}

/// Some of what an incident changed, additions and edits first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diff {
    pub objects: Vec<ObjectDiff>,
    /// Lines that did not fit, among the objects that were sampled.
    pub omitted_lines: usize,
    /// Drifted objects of which no line is shown.
    pub omitted_objects: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectDiff {
    pub object: String,
    /// The kernel still had the object, though not as expected.
    #[serde(default)]
    pub remains: bool,
    /// In the stock tool's syntax: `- ` for what the kernel lacked, `+ ` for what it had extra.
    pub lines: Vec<String>,
}

/// How many of one owner's objects drifted in one way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drift {
    pub backend: Backend,
    pub owner: String,
    pub kind: DriftKind,
    pub objects: usize,
}

/// Unguarded rules that are gone. The lists are bounded, and what blocked traffic comes first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotRestored {
    pub chain_count: usize,
    pub chains: Vec<String>,
    pub rule_count: usize,
    /// How many of them dropped or rejected, DROP policies included.
    pub blocking_count: usize,
    pub rules: Vec<String>,
}

/// What one chain has lost.
#[derive(Clone, Debug)]
pub struct LostRules {
    pub key: Key,
    /// The chain as it was, with only the rules that are gone.
    pub chain: Object,
    pub has_lost_drop_policy: bool,
}

impl LostRules {
    /// `None` if the chain has lost nothing.
    pub fn between(
        decoder: &dyn RuleDecoder,
        key: &Key,
        old: &Object,
        new: Option<&Object>,
    ) -> Option<Self> {
        let kept: HashSet<_> = new.iter().flat_map(|it| &it.items).map(|rule| rule.hash).collect();
        let lost: Vec<_> =
            old.items.iter().filter(|rule| !kept.contains(&rule.hash)).cloned().collect();
        let blocks = |chain: &Object| decoder.blocks_traffic(key, chain);
        let has_lost_drop_policy = blocks(old) && !new.is_some_and(blocks);
        (has_lost_drop_policy || !lost.is_empty()).then(|| Self {
            key: key.clone(),
            chain: old.with_items(lost),
            has_lost_drop_policy,
        })
    }
}
