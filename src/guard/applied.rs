//! What follows from the kernel's answer to a repair: retries, and the count towards a fight.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::drift::Refusal;
use super::{Action, Guard};
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::items_of;
use crate::model::reason::Reason;
use crate::model::update::{ApplyError, Plan};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const MAX_DOUBLINGS: u32 = 8;
const MIN_LOCK_RETRY: Duration = Duration::from_millis(20);
/// A store may need a few transactions for one object. More mean that it is not converging.
const MAX_ACCEPTED_ATTEMPTS: u32 = 4;

impl Guard {
    /// Takes the kernel's answer to a plan that was handed over at `sent`.
    pub(super) fn applied(
        &mut self,
        plan: &Plan,
        answer: &Result<(), ApplyError>,
        sent: Instant,
        now: Instant,
    ) {
        if self.is_canary_deletion(plan) {
            return self.note_canary_deletion(answer, now);
        }
        let all = plan.iter().map(|edit| &edit.key);
        match answer {
            Ok(()) => self.note_repair(plan, sent, now),
            Err(ApplyError::Conflict) => {
                self.part_size.note_conflict(plan);
                self.decide(Reason::Conflict, all);
            }
            Err(ApplyError::Locked(reason)) => {
                all.for_each(|key| self.await_lock(key, reason, now))
            }
            Err(ApplyError::Whole(reason)) => {
                self.retry_later(&all.collect::<Vec<_>>(), reason, now)
            }
            Err(ApplyError::Objects { keys, reason }) => {
                self.retry_later(&self.refused_objects(plan, keys, now), reason, now);
            }
        }
    }

    /// The objects to leave out of the next plan, given those that the kernel's errors name.
    fn refused_objects<'a>(&self, plan: &'a Plan, named: &[Key], now: Instant) -> Vec<&'a Key> {
        let named: HashSet<_> = named.iter().collect();
        let mut refused = Vec::new();
        for edit in plan.iter().filter(|edit| named.contains(&edit.key)) {
            // A jump fails if its chain was refused just before, which is not the jump's fault.
            let mut targets = self.rules.refs(&edit.key, items_of(edit.want.as_ref()));
            if !targets
                .any(|target| named.contains(&target) && self.is_first_failed_creation(&target))
            {
                refused.push(&edit.key);
            }
        }
        if refused.iter().any(|key| self.drift.drifted.get(key).is_some_and(|it| it.is_due(now))) {
            return refused;
        }
        // The errors name only a table or an empty stand-in, so all that needs it must wait.
        let tables: HashSet<_> = named.iter().map(|key| &key.scope).collect();
        let all = plan.iter().map(|edit| &edit.key);
        all.filter(|key| tables.is_empty() || tables.contains(&key.scope)).collect()
    }

    fn is_first_failed_creation(&self, key: &Key) -> bool {
        !self.rules.live.contains_key(key)
            && self.drift.drifted.get(key).is_some_and(|drifted| drifted.refusal.is_none())
    }

    fn await_lock(&mut self, key: &Key, reason: &str, now: Instant) {
        if let Some(drifted) = self.drift.drifted.get_mut(key) {
            let waited = now - *drifted.locked_since.get_or_insert(now);
            let retry_at = now + MIN_LOCK_RETRY.max(waited / 8);
            drifted.refusal = Some(Refusal { reason: reason.to_owned(), retry_at });
        }
    }

    fn retry_later(&mut self, keys: &[&Key], reason: &str, now: Instant) {
        self.decide(Reason::Refused, keys.iter().copied());
        for key in keys {
            if let Some(drifted) = self.drift.drifted.get_mut(key) {
                let retry_at = now + FIRST_RETRY * (1 << drifted.attempts.min(MAX_DOUBLINGS));
                drifted.refusal = Some(Refusal { reason: reason.to_owned(), retry_at });
                drifted.attempts += 1;
            }
        }
    }

    fn note_repair(&mut self, plan: &Plan, sent: Instant, now: Instant) {
        self.holdoff.note_repair(now);
        self.part_size.note_success();
        let mut new_fights: BTreeMap<_, Vec<Key>> = BTreeMap::new();
        let (mut unmended, proxy) = (Vec::new(), self.proxy());
        for edit in plan {
            let key = &edit.key;
            self.note_restore(edit);
            if let Some(owner) = self.rules.owner_of(key) {
                if key.kind == Kind::Set {
                    self.owner_states[owner].restored_sets.insert(key.scope.clone(), now);
                }
                if self.policy.has_api && Some(owner) == proxy {
                    self.unchecked.note_repair(edit, now);
                }
            }
            let Some((drifted, report)) = self.drift.get_mut(key) else { continue };
            let is_detected = drifted.owners.iter().any(|&id| self.policy.owners[id].is_detected);
            if key.kind == Kind::Chain
                && edit.want.as_ref().is_some_and(|it| it.is_base_chain || is_detected)
            {
                self.fights.note_repaired(key, now);
            }
            report.repair = Some((report.repair.map_or(sent, |(first, _)| first), now));
            let writer = report.writer.name();
            if self.fights.count(edit, report.since, writer, now)
                && let Some(&owner) = drifted.owners.first()
            {
                let fight = (key.scope.backend, owner, writer.to_owned());
                new_fights.entry(fight).or_default().push(key.clone());
            }
            if drifted.attempts >= MAX_ACCEPTED_ATTEMPTS {
                unmended.push(key);
            } else {
                drifted.attempts += 1;
            }
        }
        self.retry_later(
            &unmended,
            "the kernel accepts the repair, but the object still differs",
            now,
        );
        for ((backend, owner, writer), objects) in new_fights {
            let owner = self.policy.owners[owner].name.clone();
            self.actions.push(Action::Fight { backend, owner, writer, objects });
        }
    }
}
