//! When to repair: after the writers have finished, not too often in a fight, again after a refusal,
//! in parts on a busy node, and with the standby up meanwhile.

mod canaries;
mod fights;
pub mod hold;
pub mod holdoff;
pub mod parts;
mod retries;
mod standby;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use self::canaries::CanaryDeletion;
use self::fights::Fights;
use self::hold::Holds;
use self::holdoff::RepairHoldoff;
use self::parts::PartSize;
use self::retries::Retries;
use self::standby::StandbyDemand;
use super::drift::{DriftTracker, IncidentId};
use super::expected::Rulesets;
use super::message::Action;
use super::owners::Owners;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::items_of;
use crate::model::reason::Reason;
use crate::model::update::{ApplyError, Plan};

/// Why the operator wants nothing written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspension {
    Audit,
    Paused,
}

/// The timers and counts of one store's repairs. Each is a small state machine of its own.
#[derive(Default)]
pub struct Schedule {
    pub suspension: Option<Suspension>,
    /// `nfmend repair` is being carried out.
    pub is_ordered: bool,
    pub writers: RepairHoldoff,
    pub fights: Fights,
    pub retries: Retries,
    pub parts: PartSize,
    pub standby: StandbyDemand,
    pub canaries: CanaryDeletion,
    /// Objects that may be stale can wait for the API's word.
    has_api: bool,
}

impl Schedule {
    pub fn new(has_api: bool) -> Self {
        Self { has_api, ..Self::default() }
    }

    pub fn reconfigure(&mut self, has_api: bool) {
        self.has_api = has_api;
    }

    pub fn tick(&mut self, drift: &DriftTracker, now: Instant) {
        self.fights.expire(|key| drift.holds(key), now);
    }

    /// What may not be repaired at this moment.
    pub fn holds<'a>(
        &'a self,
        owners: &'a Owners,
        drift: &'a DriftTracker,
        now: Instant,
    ) -> Holds<'a> {
        Holds { schedule: self, owners, drift, now, is_ordered: self.is_ordered }
    }

    /// Whether a repair is waiting for a writer to finish.
    pub fn is_waiting(&self, drift: &DriftTracker, now: Instant) -> bool {
        !drift.is_empty() && !self.is_ordered && self.writers.is_waiting(now)
    }

    /// When a held repair comes due.
    pub fn next_due(&self, drift: &DriftTracker, now: Instant) -> Option<Instant> {
        if self.is_waiting(drift, now) {
            return self.writers.next_due(now);
        }
        let waits = drift
            .iter()
            .flat_map(|(key, _)| [self.retries.due(key), self.fights.backs_off_until(key)]);
        waits.flatten().chain(self.canaries.due()).filter(|&due| due > now).min()
    }

    /// Takes stock of the damage, after an update that changed what has drifted.
    pub fn note_drift(&mut self, rules: &Rulesets, drift: &DriftTracker, now: Instant) {
        self.standby.measure_loss(rules, drift, now);
        self.writers.set_flushed(&flushed_incidents(rules, drift), now);
    }

    /// Starts afresh, once nothing more can be planned.
    pub fn note_nothing_to_repair(&mut self) {
        self.parts = PartSize::default();
        self.writers.clear();
    }

    /// Takes the kernel's answer to a repair.
    pub fn note_answer(
        &mut self,
        plan: &Plan,
        answer: &Result<(), ApplyError>,
        rules: &Rulesets,
        drift: &DriftTracker,
        now: Instant,
    ) -> Vec<Action> {
        let all: Vec<_> = plan.iter().map(|edit| &edit.key).collect();
        let mut actions = Vec::new();
        let (refused, reason) = match answer {
            Ok(()) => {
                self.writers.note_repair(now);
                self.parts.note_success();
                actions = self.count_towards_fights(plan, rules, drift, now);
                let unmended = self.retries.count_accepted(all, drift);
                (unmended, "the kernel accepts the repair, but the object still differs")
            }
            Err(ApplyError::Conflict) => {
                self.parts.note_conflict(plan);
                return Vec::from_iter(Action::decided(Reason::Conflict, all));
            }
            Err(ApplyError::Locked(reason)) => {
                self.retries.await_lock(&all, reason, drift, now);
                return actions;
            }
            Err(ApplyError::Whole(reason)) => (all, reason.as_str()),
            Err(ApplyError::Objects { keys, reason }) => {
                (self.retries.to_leave_out(plan, keys, rules, drift, now), reason.as_str())
            }
        };
        self.retries.try_later(&refused, reason, drift, now);
        actions.extend(Action::decided(Reason::Refused, refused));
        actions
    }

    /// Returns an action for each fight that this repair begins.
    fn count_towards_fights(
        &mut self,
        plan: &Plan,
        rules: &Rulesets,
        drift: &DriftTracker,
        now: Instant,
    ) -> Vec<Action> {
        let mut new_fights: BTreeMap<_, Vec<Key>> = BTreeMap::new();
        for edit in plan {
            let key = &edit.key;
            let Some((drifted, report)) = drift.get(key).zip(drift.report_on(key)) else {
                continue;
            };
            let is_detected = drifted.owners.iter().any(|&id| rules.roster()[id].is_detected);
            if key.kind == Kind::Chain
                && edit.want.as_ref().is_some_and(|it| it.is_base_chain || is_detected)
            {
                self.fights.note_repaired(key, now);
            }
            let writer = report.writer.name();
            if self.fights.count(edit, report.since, writer, now)
                && let Some(&owner) = drifted.owners.first()
            {
                new_fights.entry((key.scope.backend, owner, writer)).or_default().push(key.clone());
            }
        }
        let mut actions = Vec::new();
        for ((backend, owner, writer), objects) in new_fights {
            let owner = rules.roster()[owner].name.clone();
            actions.push(Action::Fight { backend, owner, writer: writer.to_owned(), objects });
        }
        actions
    }
}

/// The incidents that have emptied a chain in a table that has lost its guarded hooks too, as
/// `iptables -F` does. Only then can an `iptables -X` follow, which a repair would make fail.
fn flushed_incidents(rules: &Rulesets, drift: &DriftTracker) -> BTreeSet<IncidentId> {
    let (mut unhooked, mut emptied) = (HashSet::default(), HashSet::default());
    for (key, drifted) in drift.iter().filter(|(key, _)| key.kind == Kind::Chain) {
        let Some(chain) = rules.live().get(key) else { continue };
        if chain.is_base_chain && items_of(rules.guarded_live(key).as_ref()).is_empty() {
            unhooked.insert(&key.scope);
        } else if chain.items.is_empty() {
            emptied.insert((&key.scope, drifted.incident));
        }
    }
    emptied.into_iter().filter(|(table, _)| unhooked.contains(table)).map(|(_, id)| id).collect()
}
