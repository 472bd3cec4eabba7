//! Judges one update by its writer: an owner's write moves the expected state, and anyone else's
//! is drift.

use std::collections::BTreeMap;
use std::time::Instant;

use super::change::Change;
use super::drift::{DriftReport, IncidentId, NewDrift};
use super::ruleset_state::OwnerId;
use super::{Action, Guard};
use crate::model::incident::Outcome;
use crate::model::key::Key;
use crate::model::reason::Reason;
use crate::model::update::{Update, Writer};

/// What a writer is to one owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Owner,
    Foreign,
    Unknown,
}

impl Guard {
    pub(super) fn observe(&mut self, mut update: Update, now: Instant) {
        let mut changes = self.rules.record(std::mem::take(&mut update.changes));
        if changes.is_empty() {
            self.drift.retry_refused(now);
        }
        if update.writer == Writer::Nfmend {
            self.group_by_owner(&changes);
            self.update_drift(None, Outcome::Repaired, now);
            self.measure_loss(now);
            return;
        }
        let faults = self.standing_faults();
        let owners = 0..self.policy.owners.len();
        let roles: Vec<_> = owners.map(|owner| self.role(owner, &update.writer, now)).collect();
        self.assign_owners(&mut changes, &roles);
        self.note_unguarded_losses(&changes, &update.writer, now);
        let keys = changes.iter().map(|change| &change.key);
        let reencoded: Vec<_> = keys.filter(|key| self.rules.adopt_reencoded(key)).collect();
        self.decide(Reason::Reencoded, reencoded);
        self.assign_plain_rules(&changes, &roles);

        let mut by_owner = self.group_by_owner(&changes);
        // Unseen writes matter to what was already damaged, though nothing shows.
        if matches!(update.writer, Writer::Unknown(_)) {
            for owner in self.drift.owners() {
                by_owner.entry(owner).or_default();
            }
        }
        let mut maybe_stale = Vec::new();
        for (&owner, own) in &by_owner {
            maybe_stale.extend(self.judge(owner, roles[owner], own, &changes, &update, now));
        }
        let earlier = self.holdoff.incident_of(&update.writer);
        let incident = self.update_incident(earlier, Some(&update), Outcome::Resolved, now);
        self.drift.mark_maybe_stale(&maybe_stale, now);
        if self.proxy().is_some_and(|proxy| roles[proxy] != Role::Owner) {
            self.yield_faulty_objects(&faults, now);
        }

        let mut damage = Vec::new();
        for (&owner, own) in &by_owner {
            damage.extend(self.damage_to_wait_for(roles[owner], own, incident.is_some()));
        }
        if !damage.is_empty() {
            let is_joined = incident.is_some() && incident == earlier;
            self.decide_on(
                if is_joined { Reason::SameOperation } else { Reason::WaitedForWriter },
                &damage,
            );
            self.holdoff.note_damage(&update, incident, now);
        } else if !changes.is_empty() && changes.iter().all(|change| change.owner.is_none()) {
            self.holdoff.note_write(&update.writer, now);
        }
        if !by_owner.is_empty() {
            self.measure_loss(now);
        }
    }

    fn role(&self, id: OwnerId, writer: &Writer, now: Instant) -> Role {
        let (owner, state) = (&self.policy.owners[id], &self.owner_states[id]);
        match writer {
            Writer::Nfmend => Role::Foreign,
            Writer::Unknown(_) if self.is_initial_read => Role::Unknown,
            _ if owner.is_pinned() => {
                let is_set_up = self.rules.has_objects(id) && !state.is_setting_up(now);
                if is_set_up { Role::Foreign } else { Role::Owner }
            }
            Writer::Known(process) if owner.wrote(process) => Role::Owner,
            // It may be the owner under a name that nfmend does not know.
            Writer::Known(_)
                if owner.profile.resident && !state.seen && !self.is_restore_only(id) =>
            {
                Role::Unknown
            }
            Writer::Known(_) => Role::Foreign,
            Writer::Unknown(_) => Role::Unknown,
        }
    }

    /// Moves one owner's expected state as far as the writer's role allows. Returns the damaged
    /// objects whose expected version may be stale.
    fn judge(
        &mut self,
        owner: OwnerId,
        role: Role,
        own: &[&Change],
        all: &[Change],
        update: &Update,
        now: Instant,
    ) -> Vec<Key> {
        if role == Role::Owner {
            self.decide_on(Reason::OwnerWrote, own);
            self.owner_states[owner].note_setup(now);
            self.follow(owner, own, now);
            return Vec::new();
        }
        if self.is_restore_only(owner) {
            self.judge_restore_only(owner, own, all, update, now);
            return Vec::new();
        }
        let mut rest = match &update.writer {
            Writer::Known(writer)
                if self.is_gone(owner) || self.is_replacing(owner, own, writer) =>
            {
                self.follow_teardown(owner, own, all, writer, now)
            }
            _ => own.to_vec(),
        };
        if role == Role::Unknown {
            return self.classify_unattributed(owner, &rest, all, update, now);
        }
        rest.retain(|change| self.rules.differs(&change.key));
        self.decide_on(Reason::ForeignWrite, &rest);
        self.count_edit(owner, &rest, all, &update.writer, now);
        Vec::new()
    }

    /// The chains, sets and tables that the writer has left drifted. A repair of anything else,
    /// such as a route, cannot make its next command fail.
    fn damage_to_wait_for<'a>(
        &self,
        role: Role,
        own: &[&'a Change],
        is_new_drift: bool,
    ) -> Option<&'a Change> {
        // kube-proxy's unattributed syncs touch drifted objects too, and must not prolong the wait.
        let may_be_sync =
            role == Role::Unknown && !is_new_drift && !own.iter().all(|it| it.is_loss());
        if role == Role::Owner || may_be_sync {
            return None;
        }
        // A flush that is followed as a tear-down leaves no drift of its own, but the repair of
        // earlier damage would still put jumps back before the script's `-X`.
        let is_teardown = |it: &Change| role == Role::Foreign && it.is_loss() && self.has_drift();
        let mut in_tables = own.iter().copied().filter(|it| it.key.is_in_table());
        in_tables.find(|it| self.drift.holds(&it.key) || is_teardown(it))
    }

    /// Sorts changes by the owners whom they concern, and counts them as news for each. A shared
    /// chain may concern several.
    fn group_by_owner<'a>(&mut self, changes: &'a [Change]) -> BTreeMap<OwnerId, Vec<&'a Change>> {
        let mut by_owner: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for change in changes {
            if let Some(owner) = change.owner {
                by_owner.entry(owner).or_default().push(change);
                continue;
            }
            for owner in self.rules.owners_jumping(change) {
                by_owner.entry(owner).or_default().push(change);
            }
        }
        for &owner in by_owner.keys() {
            self.owner_states[owner].updates += 1;
        }
        by_owner
    }

    /// Brings the record of drift up to date with every key that was touched. New drift is
    /// blamed on `cause`; without one it is nfmend's own clean-up, and no incident. Drift that has
    /// ended is reported with `outcome`.
    pub(super) fn update_drift(&mut self, cause: Option<&Update>, outcome: Outcome, now: Instant) {
        self.update_incident(None, cause, outcome, now);
    }

    /// Like `update_drift`, adding new drift to `incident` if that is still open. Returns the
    /// incident that holds the new drift.
    fn update_incident(
        &mut self,
        incident: Option<IncidentId>,
        cause: Option<&Update>,
        outcome: Outcome,
        now: Instant,
    ) -> Option<IncidentId> {
        let (mut damaged, mut overtaken, mut mended) = (Vec::new(), Vec::new(), Vec::new());
        let mut again = Vec::new();
        for key in self.rules.take_touched() {
            let (is_in_sync, was_in_sync) =
                (self.rules.reconcile(&key, now), !self.drift.holds(&key));
            if !is_in_sync && !was_in_sync && cause.is_some() {
                again.push(key.clone());
            }
            if is_in_sync && !was_in_sync {
                mended.push(key);
            } else if was_in_sync && !is_in_sync {
                let list =
                    if self.rules.is_only_overtaken(&key) { &mut overtaken } else { &mut damaged };
                list.push(NewDrift { kinds: self.rules.drift_kinds(&key), key });
            } else if !is_in_sync && self.rules.layouts.contains_key(&key) {
                // A shared chain may be mended for one owner and not for another.
                self.drift
                    .set_owners(&key, self.rules.drift_kinds(&key).iter().map(|it| it.0).collect());
            }
        }
        self.decide(Reason::ForeignRuleReturned, overtaken.iter().map(|drift| &drift.key));
        self.drift.open(overtaken, None, None, &self.policy.owners, now);
        let cause = cause.filter(|update| !self.is_owners_doing(&update.writer, &damaged));
        let chosen = super::samples::choose(&damaged);
        let opened = self.drift.open(damaged, cause, incident, &self.policy.owners, now);
        self.keep_samples(chosen, again);
        for key in mended {
            if let Some(report) = self.drift.close(&key, outcome)
                && !self.is_own_write_in_steps(&report)
            {
                self.actions.push(Action::Report(report));
            }
        }
        opened
    }

    /// Drift that an owner's own write leaves, such as a second copy of its jump, is no incident.
    fn is_owners_doing(&self, writer: &Writer, drift: &[NewDrift]) -> bool {
        let Writer::Known(process) = writer else { return false };
        let mut owners = drift.iter().flat_map(|drift| &drift.kinds);
        owners.all(|&(owner, _)| self.policy.owners[owner].wrote(process))
    }

    /// Whether unattributed drift that ended by itself was a one-shot owner at work. The first
    /// commit of a CNI DEL looks like a lost jump, until a later one deletes its chain.
    fn is_own_write_in_steps(&self, report: &DriftReport) -> bool {
        let mut owners = report.drift.iter().map(|drift| self.owner_named(&drift.owner));
        report.outcome == Outcome::Resolved
            && matches!(report.writer, Writer::Unknown(_))
            && !report.has_had_effect()
            && owners.all(|id| id.is_some_and(|id| self.policy.owners[id].profile.is_one_shot()))
    }
}
