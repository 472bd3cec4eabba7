//! One drift from start to finish, as logs, the journal and Kubernetes Events tell it.

use serde::{Deserialize, Serialize};

use super::HashSet;
use super::decoder::RuleDecoder;
use super::key::{Backend, Key, labelled};
use super::object::Object;
use super::reason::Reason;
use super::update::{Process, Source};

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
