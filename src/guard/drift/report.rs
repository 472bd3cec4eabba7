//! The guard's account of one incident.

use std::time::Instant;

use crate::guard::roster::Roster;
use crate::model::incident::{Drift, DriftKind, LostRules, Outcome, Sample, Would};
use crate::model::key::{Backend, Key};
use crate::model::reason::Reason;
use crate::model::update::{Source, Update, Writer};

/// What the guard knows of an incident. A worker adds the Services and the flows.
#[derive(Clone, Debug)]
pub struct DriftReport {
    pub outcome: Outcome,
    /// Why it was not repaired.
    pub reason: Option<String>,
    pub decisions: Vec<Reason>,
    /// It has been reported before, while it was still open.
    pub follow_up: bool,
    pub writer: Writer,
    pub source: Source,
    pub drift: Vec<Drift>,
    pub keys: Vec<Key>,
    /// The unguarded chains that the same operation took rules from, each with just those rules.
    pub unguarded: Vec<LostRules>,
    pub samples: Vec<Sample>,
    /// Set where audit mode is why it was not repaired.
    pub would: Option<Would>,
    pub since: Instant,
    pub detected: Instant,
    /// When the first repair was handed to the kernel, and when the last was accepted.
    pub repair: Option<(Instant, Instant)>,
}

impl DriftReport {
    pub fn new(cause: &Update, drift: Vec<Drift>, keys: Vec<Key>, now: Instant) -> Self {
        Self {
            outcome: Outcome::Reported,
            reason: None,
            decisions: Vec::new(),
            follow_up: false,
            writer: cause.writer.clone(),
            source: cause.source,
            drift,
            keys,
            unguarded: Vec::new(),
            samples: Vec::new(),
            would: None,
            since: cause.since,
            detected: now,
            repair: None,
        }
    }

    /// Whether an operator has been told of it, or nfmend has written because of it.
    pub fn has_had_effect(&self) -> bool {
        self.follow_up || self.repair.is_some()
    }

    pub(super) fn count(&mut self, backend: Backend, owner: &str, kind: DriftKind) {
        let mut all = self.drift.iter_mut();
        match all.find(|it| it.backend == backend && it.kind == kind && it.owner == owner) {
            Some(drift) => drift.objects += 1,
            None => self.drift.push(Drift { backend, owner: owner.into(), kind, objects: 1 }),
        }
    }

    /// Whether unattributed drift that ended by itself was a one-shot owner at work. The first
    /// commit of a CNI DEL looks like a lost jump, until a later one deletes its chain.
    pub(super) fn is_own_write_in_steps(&self, roster: &Roster) -> bool {
        let mut owners = self.drift.iter().map(|drift| roster.named(&drift.owner));
        self.outcome == Outcome::Resolved
            && matches!(self.writer, Writer::Unknown(_))
            && !self.has_had_effect()
            && owners.all(|id| id.is_some_and(|id| roster[id].profile.is_one_shot()))
    }
}
