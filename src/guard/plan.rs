//! From drift to a transaction, and what follows from the kernel's answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::drift::{Drifted, Hold};
use super::owner_state::Suspension;
use super::{Action, Guard, jumps};
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Version, items_of};
use crate::model::update::{ApplyError, Edit, Plan};
use crate::model::{HashMap, HashSet};

/// How long doubt waits for the API before it is reported.
const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LOCK_RETRY: Duration = Duration::from_millis(20);
/// A lock that is held for longer than this is reported.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 8;
/// A store may need a few transactions for one object. More mean that it is not converging.
const MAX_ACCEPTED_ATTEMPTS: u32 = 4;

impl Guard {
    fn hold(&self, key: &Key, drifted: &Drifted, now: Instant) -> Option<Hold> {
        let mut owners = drifted.owners.iter().map(|&owner| self.hold_on(owner, now));
        let first = owners.next().flatten();
        let first = first.filter(|hold| !drifted.is_cleanup || *hold != Hold::StoodDown);
        first
            .filter(|_| owners.all(|hold| hold.is_some()))
            .or(drifted.doubt.map(Hold::Doubt))
            .or_else(|| {
                self.fights.backs_off_until(key).filter(|&until| now < until).map(|_| Hold::Fight)
            })
            .or_else(|| {
                drifted
                    .refusal
                    .as_ref()
                    .filter(|(_, retry)| now < *retry)
                    .map(|(reason, _)| Hold::Refused(reason.clone()))
            })
    }

    /// Everything that can be repaired now.
    pub(super) fn plan(&self, now: Instant) -> Plan {
        if self.suspension.is_some() || self.drift.drifted.is_empty() {
            return Plan::new();
        }
        let (live, expected) = (&self.rules.live, self.rules.expected());
        let (mut plan, mut shared, mut held) = (Plan::new(), Vec::new(), HashMap::default());
        for (key, drifted) in &self.drift.drifted {
            if let Some(hold) = self.hold(key, drifted, now) {
                held.insert(key, hold);
            } else if self.rules.owner_of(key).is_some() {
                plan.push(Edit {
                    key: key.clone(),
                    live: live.get(key).cloned(),
                    want: expected.get(key).cloned(),
                });
            } else {
                shared.push(key);
            }
        }
        if !held.is_empty() {
            self.make_whole(&mut plan, &held);
        }
        let created: HashSet<_> =
            plan.iter().filter(|edit| edit.live.is_none()).map(|edit| &edit.key).collect();
        let exists = |key: &Key| live.contains_key(key) || created.contains(key);
        let shared: Vec<_> =
            shared.into_iter().filter_map(|key| self.mend_jumps(key, &exists, now)).collect();
        let homeless = plan
            .iter()
            .chain(&shared)
            .filter(|edit| edit.live.is_none())
            .map(|edit| &edit.key.scope);
        let tables = homeless.collect::<HashSet<_>>().into_iter().map(|scope| scope.table_key());
        let tables: Vec<_> = tables
            .filter(|key| !exists(key))
            .filter_map(|key| {
                Some(Edit { want: Some(self.empty_accepting(&key)?), live: None, key })
            })
            .collect();
        plan.extend(shared.into_iter().chain(tables));
        plan.sort_by_cached_key(|edit| {
            (edit.key.kind != Kind::Table, edit.want.as_ref().map(|want| want.handle))
        });
        plan
    }

    fn empty_accepting(&self, key: &Key) -> Version {
        Some(Arc::new(self.rules.decoder.empty_accepting(key, self.rules.expected().get(key)?)))
    }

    /// Leaves a plan that the kernel can accept although some objects are held back.
    fn make_whole(&self, plan: &mut Plan, held: &HashMap<&Key, Hold>) {
        let (live, expected) = (&self.rules.live, self.rules.expected());
        // An empty frame could let the owner's partial syncs succeed, and so delay its full one.
        let doubted: HashSet<_> = held
            .iter()
            .filter(|(_, hold)| matches!(hold, Hold::Doubt(_)))
            .map(|(key, _)| &key.scope)
            .collect();
        plan.retain(|edit| edit.live.is_some() || !doubted.contains(&edit.key.scope));

        // A chain whose rules are refused comes back empty, so that jumps to it can.
        let used: HashSet<_> = plan
            .iter()
            .flat_map(|edit| self.rules.refs(&edit.key, items_of(edit.want.as_ref())))
            .collect();
        for (&key, _) in held.iter().filter(|(key, hold)| {
            matches!(hold, Hold::Refused(_)) && used.contains(**key) && !live.contains_key(key)
        }) {
            let shell = expected
                .get(key)
                .filter(|object| !object.items.is_empty())
                .map(|object| Arc::new(object.with_items(Vec::new())));
            plan.extend(shell.map(|shell| Edit {
                key: key.clone(),
                live: None,
                want: Some(shell),
            }));
        }
        loop {
            let planned: HashSet<_> = plan.iter().map(|edit| edit.key.clone()).collect();
            let is_absent = |key: &Key| {
                !live.contains_key(key) && !planned.contains(key) && self.drift.holds(key)
            };
            let before = plan.len();
            plan.retain(|edit| {
                let mut needs = self.rules.refs(&edit.key, items_of(edit.want.as_ref()));
                !is_absent(&edit.key.scope.table_key()) && !needs.any(|key| is_absent(&key))
            });
            if plan.len() == before {
                return;
            }
        }
    }

    fn mend_jumps(&self, key: &Key, exists: &dyn Fn(&Key) -> bool, now: Instant) -> Option<Edit> {
        let (live, expected) = (self.rules.live.get(key), self.rules.expected().get(key)?);
        let owner = |item: &Item| self.rules.jump_owner(key, item);
        let mendable = |item: &Item| {
            owner(item).is_some_and(|owner| self.hold_on(owner, now).is_none())
                && self.rules.decoder.refs(key, item).iter().all(exists)
        };
        let layout = &self.rules.layout(key);
        let goes_first = |item: &Item| {
            let led_others = layout.len() > expected.items.len() && layout[0].hash == item.hash;
            led_others
                || owner(item).is_some_and(|owner| self.policy.owners[owner].profile.jumps_first)
        };
        let overtaking = self.rules.overtaking_jumps(key);
        let mut staying = items_of(live).to_vec();
        staying.retain(|item| !(jumps::contains(&overtaking, item) && mendable(item)));
        let mut items = jumps::merge_jumps(&staying, &expected.items, layout, mendable, goes_first);
        items.retain(|item| !jumps::contains(self.rules.retired(key), item));
        let want = live.cloned().or_else(|| self.empty_accepting(key))?.with_items(items);
        let is_idle = live.map_or(want.items.is_empty(), |live| live.same_items(&want));
        (!is_idle).then(|| Edit {
            key: key.clone(),
            live: live.cloned(),
            want: Some(Arc::new(want)),
        })
    }

    /// Takes the kernel's answer to a plan that was handed over at `sent`.
    pub(super) fn applied(
        &mut self,
        plan: &Plan,
        answer: &Result<(), ApplyError>,
        sent: Instant,
        now: Instant,
    ) {
        match answer {
            Ok(()) => self.note_repair(plan, sent, now),
            Err(ApplyError::Conflict) => {}
            Err(ApplyError::Locked(reason)) => {
                plan.iter().for_each(|edit| self.await_lock(&edit.key, reason, now))
            }
            Err(ApplyError::Whole(reason)) => {
                plan.iter().for_each(|edit| self.postpone(&edit.key, reason, now))
            }
            Err(ApplyError::Objects { keys, reason }) => {
                // An error that follows from another object's is not this one's fault.
                let blamed: HashSet<_> = keys.iter().collect();
                let is_missing =
                    |key: &Key| blamed.contains(key) && !self.rules.live.contains_key(key);
                let follows = |edit: &&Edit| {
                    self.rules
                        .refs(&edit.key, items_of(edit.want.as_ref()))
                        .any(|key| is_missing(&key) && self.is_first_refusal(&key))
                };
                let mut culprits: Vec<_> = plan
                    .iter()
                    .filter(|edit| blamed.contains(&edit.key))
                    .filter(|edit| !follows(edit))
                    .map(|edit| &edit.key)
                    .collect();
                if !culprits.iter().any(|key| self.drift.holds(key) && self.is_due(key, now)) {
                    // Only a table or an empty stand-in is blamed, so all that needs it must wait.
                    let scopes: HashSet<_> = keys.iter().map(|key| &key.scope).collect();
                    culprits = plan
                        .iter()
                        .map(|edit| &edit.key)
                        .filter(|key| scopes.is_empty() || scopes.contains(&key.scope))
                        .collect();
                }
                culprits.into_iter().for_each(|key| self.postpone(key, reason, now));
            }
        }
    }

    fn is_first_refusal(&self, key: &Key) -> bool {
        self.drift.drifted.get(key).is_some_and(|drifted| drifted.refusal.is_none())
    }

    fn is_due(&self, key: &Key, now: Instant) -> bool {
        self.drift
            .drifted
            .get(key)
            .and_then(|drifted| drifted.refusal.as_ref())
            .is_none_or(|(_, retry)| now >= *retry)
    }

    fn await_lock(&mut self, key: &Key, reason: &str, now: Instant) {
        if let Some(drifted) = self.drift.drifted.get_mut(key) {
            let since = *drifted.locked_since.get_or_insert(now);
            drifted.refusal = Some((reason.to_owned(), now + LOCK_RETRY.max((now - since) / 8)));
        }
    }

    fn postpone(&mut self, key: &Key, reason: &str, now: Instant) {
        if let Some(drifted) = self.drift.drifted.get_mut(key) {
            drifted.refusal = Some((
                reason.to_owned(),
                now + FIRST_RETRY * (1 << drifted.attempts.min(MAX_DOUBLINGS)),
            ));
            drifted.attempts += 1;
        }
    }

    fn note_repair(&mut self, plan: &Plan, sent: Instant, now: Instant) {
        let mut new_fights: BTreeMap<_, Vec<Key>> = BTreeMap::new();
        self.holdoff.note_repair(now);
        for edit in plan {
            self.note_restore(edit);
            let sets = Some(&edit.key).filter(|key| key.kind == Kind::Set);
            if let Some(owner) = sets.and_then(|key| self.rules.owner_of(key)) {
                self.owner_states[owner].restored_sets.insert(edit.key.scope.clone(), now);
            }
            let Some(report) = self.drift.report_on(&edit.key) else { continue };
            report.repair = Some((report.repair.map_or(sent, |(first, _)| first), now));
            let begins_fight = self.fights.count(edit, report.since, report.writer.name(), now);
            let writer = begins_fight.then(|| report.writer.name().to_owned());
            let Some(drifted) = self.drift.drifted.get_mut(&edit.key) else { continue };
            if let Some((writer, &owner)) = writer.zip(drifted.owners.first()) {
                new_fights
                    .entry((edit.key.scope.backend, owner, writer))
                    .or_default()
                    .push(edit.key.clone());
            }
            if drifted.attempts >= MAX_ACCEPTED_ATTEMPTS {
                self.postpone(
                    &edit.key,
                    "the kernel accepts the repair, but the object still differs",
                    now,
                );
            } else {
                drifted.attempts += 1;
            }
        }
        for ((backend, owner, writer), objects) in new_fights {
            self.actions.push(Action::Fight {
                backend,
                owner: self.policy.owners[owner].name.clone(),
                writer,
                objects,
            });
        }
    }

    /// Reports what is stuck. To be called when nothing more can be planned.
    pub(super) fn review(&mut self, now: Instant) {
        if self.drift.drifted.is_empty() {
            return;
        }
        // Drift that nothing holds back and no plan covers must not go unreported.
        if self.drift.drifted.iter().all(|(key, drifted)| self.hold(key, drifted, now).is_none()) {
            self.drift.doubt(&self.drift.keys(), now);
        }
        let reported = |reason: &str| Some((Outcome::Reported, reason.to_owned()));
        let explain = |key: &Key, drifted: &Drifted| match self.hold(key, drifted, now)? {
            Hold::Suspension(Suspension::Audit) => reported("nfmend only audits"),
            Hold::Suspension(Suspension::Paused) => reported("nfmend is paused"),
            Hold::StoodDown => {
                reported("its owner has been gone too long for its rules to be replayed")
            }
            Hold::Doubt(since) if now >= since + self.patience() => {
                reported("its owner may have written unseen, so there is nothing safe to replay")
            }
            Hold::Refused(reason)
                if drifted.attempts > 1
                    || drifted.locked_since.is_some_and(|since| now >= since + MAX_LOCK_WAIT) =>
            {
                Some((Outcome::Failed, format!("{key}: {reason}")))
            }
            Hold::Doubt(_) | Hold::Refused(_) | Hold::Fight => None,
        };
        let reasons = self
            .drift
            .unreported()
            .filter_map(|(key, drifted)| Some((drifted.case, explain(key, drifted)?)))
            .collect();
        self.actions.extend(self.drift.report(reasons).into_iter().map(Action::Report));

        if self.policy.has_api && self.doubts_on_services(now).next().is_some() {
            self.actions.push(Action::Confirm);
        }
    }

    fn patience(&self) -> Duration {
        if self.policy.has_api { PATIENCE } else { Duration::ZERO }
    }

    /// Since when each object that routes Services has been held in doubt alone.
    fn doubts_on_services(&self, now: Instant) -> impl Iterator<Item = Instant> {
        let is_helped = move |&id: &usize| {
            self.policy.owners[id].profile.routes_services && self.hold_on(id, now).is_none()
        };
        let drifted =
            self.drift.drifted.values().filter(move |drifted| drifted.owners.iter().any(is_helped));
        drifted.filter_map(|drifted| drifted.doubt)
    }

    /// Whether there is damage that only the owner can mend.
    pub fn needs_resync(&self, now: Instant) -> bool {
        self.doubts_on_services(now).any(|since| now >= since + self.patience())
    }

    /// Forgets what has aged. To be called about once a second.
    pub(super) fn tick(&mut self, now: Instant) {
        self.fights.expire(|key| self.drift.holds(key), now);
        self.expire_unverified(now);
        self.rules.expire_lost_predecessors(now);
    }

    /// When a held repair comes due.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        if self.is_waiting(now) {
            return self.holdoff.next_due(now);
        }
        let waits = self.drift.drifted.iter().flat_map(|(key, drifted)| {
            [drifted.refusal.as_ref().map(|(_, retry)| *retry), self.fights.backs_off_until(key)]
        });
        waits.flatten().filter(|&due| due > now).min()
    }
}
