//! Judges one update by its writer: an owner's write moves the expected state, and anyone else's
//! is drift.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::Action;
use super::Guard;
use super::change::Change;
use super::drift::{DriftReport, IncidentId};
use super::ruleset_state::OwnerId;
use crate::model::incident::Outcome;
use crate::model::key::Key;
use crate::model::update::{Update, Writer};

/// What a writer is to one owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Owner,
    Foreign,
    Unknown,
}

/// What one update's writer is to each owner.
pub struct Roles(Vec<Role>);

impl Roles {
    pub fn of(&self, owner: OwnerId) -> Role {
        self.0[owner]
    }

    /// For objects that were there before nfmend looked.
    pub fn unknown(owners: usize) -> Self {
        Self(vec![Role::Unknown; owners])
    }
}

impl Guard {
    pub(super) fn observe(&mut self, mut update: Update, now: Instant) {
        if update.changes.is_empty() {
            self.drift.retry_refused(now);
        }
        let mut changes = self.rules.record(std::mem::take(&mut update.changes));
        if update.writer == Writer::Nfmend {
            self.changed_owners.extend(self.group(&changes).keys());
            self.settle(None, Outcome::Repaired, now);
            self.measure_loss(now);
            return;
        }
        let owners = 0..self.policy.owners.len();
        let roles = Roles(owners.map(|owner| self.role(owner, &update.writer, now)).collect());
        self.assign_owners(&mut changes, &roles);
        for change in &changes {
            self.rules.adopt_reencoded(&change.key);
        }
        let mut by_owner = self.group(&changes);
        // Unseen writes matter to what was already damaged, though nothing shows.
        if matches!(update.writer, Writer::Unknown(_)) {
            for owner in self.drift.owners() {
                by_owner.entry(owner).or_default();
            }
        }
        self.changed_owners.extend(by_owner.keys());

        let mut doubted = Vec::new();
        for (&owner, own) in &by_owner {
            doubted.extend(self.judge(owner, roles.of(owner), own, &changes, &update, now));
        }
        let earlier = self.holdoff.incident_of(&update.writer);
        let incident = self.settle_into(earlier, Some(&update), Outcome::Resolved, now);
        self.drift.doubt(&doubted, now);

        if by_owner.iter().any(|(&id, own)| self.is_damage_to_rules(roles.of(id), own, incident)) {
            self.holdoff.note_damage(&update, incident, now);
        } else if !changes.is_empty() && changes.iter().all(|change| change.owner.is_none()) {
            self.holdoff.note_write(&update.writer, now);
        }
        if !by_owner.is_empty() {
            self.measure_loss(now);
        }
        let is_by_an_owner = by_owner.keys().any(|&owner| roles.of(owner) == Role::Owner);
        if !is_by_an_owner && !self.is_initial_read {
            self.note_obstructions(&changes, &update, now);
        }
    }

    /// Moves one owner's expected state as far as the writer's role allows. Returns the damaged
    /// objects whose expected state may be stale.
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
            self.owner_states[owner].note_setup(now);
            self.follow(owner, own, now);
            return Vec::new();
        }
        let rest = match &update.writer {
            Writer::Known(writer) if self.is_gone(owner) => {
                self.follow_teardown(owner, own, all, writer, now)
            }
            _ => own.to_vec(),
        };
        if role == Role::Foreign {
            return Vec::new();
        }
        self.classify_unattributed(owner, &rest, all, update, now)
    }

    /// Whether the writer has left a chain, set or table drifted. A repair of anything else, such
    /// as a route, cannot make its next command fail.
    fn is_damage_to_rules(&self, role: Role, own: &[&Change], opened: Option<IncidentId>) -> bool {
        let is_drifted = |it: &&Change| it.key.is_in_table() && self.drift.holds(&it.key);
        let is_suspect = match role {
            Role::Owner => false,
            Role::Foreign => true,
            // kube-proxy's syncs touch drifted objects too, and must not prolong the wait.
            Role::Unknown => opened.is_some() || own.iter().all(|change| change.is_loss()),
        };
        is_suspect && own.iter().any(is_drifted)
    }

    /// Sorts changes by the owners whom they concern. A shared chain may concern several.
    fn group<'a>(&self, changes: &'a [Change]) -> BTreeMap<OwnerId, Vec<&'a Change>> {
        let mut by_owner: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for change in changes {
            let owners = match change.owner {
                Some(owner) => {
                    by_owner.entry(owner).or_default().push(change);
                    continue;
                }
                None => self.rules.owners_jumping(change),
            };
            for owner in owners {
                by_owner.entry(owner).or_default().push(change);
            }
        }
        by_owner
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
            Writer::Known(culprit) if owner.wrote(culprit) => Role::Owner,
            // It may be the owner under a name that nfmend does not know.
            Writer::Known(_) if owner.profile.resident && !state.seen => Role::Unknown,
            Writer::Known(_) => Role::Foreign,
            Writer::Unknown(_) => Role::Unknown,
        }
    }

    /// Brings the record of drift up to date with every key that was touched. New drift is
    /// blamed on `cause`; without one it is nfmend's own tidying, and no incident.
    pub(super) fn settle(&mut self, cause: Option<&Update>, outcome: Outcome, now: Instant) {
        self.settle_into(None, cause, outcome, now);
    }

    /// Like `settle`, but drift that ends before it was ever reported is no incident.
    pub(super) fn settle_quietly(&mut self, now: Instant) {
        let known = self.actions.len();
        self.settle(None, Outcome::Resolved, now);
        let mut new = self.actions.split_off(known);
        new.retain(|action| match action {
            Action::Report(report) => report.follow_up || report.repair.is_some(),
            _ => true,
        });
        self.actions.extend(new);
    }

    /// Like `settle`, adding new drift to `incident` if that is still open. Returns the incident
    /// that holds the new drift.
    fn settle_into(
        &mut self,
        incident: Option<IncidentId>,
        cause: Option<&Update>,
        outcome: Outcome,
        now: Instant,
    ) -> Option<IncidentId> {
        let (mut damaged, mut untidy, mut mended) = (Vec::new(), Vec::new(), Vec::new());
        for key in self.rules.take_touched() {
            if self.rules.reconcile(&key, now) {
                if self.drift.holds(&key) {
                    mended.push(key);
                }
            } else if !self.drift.holds(&key) {
                let list =
                    if self.rules.is_only_overtaken(&key) { &mut untidy } else { &mut damaged };
                list.push((key.clone(), self.rules.findings(&key)));
            }
        }
        let owners: BTreeSet<_> =
            damaged.iter().flat_map(|(_, findings)| findings).map(|(owner, _)| *owner).collect();
        let is_owners_doing = |update: &Update| match &update.writer {
            Writer::Known(culprit) => {
                owners.iter().all(|&id| self.policy.owners[id].wrote(culprit))
            }
            _ => false,
        };
        let cause = cause.filter(|update| !is_owners_doing(update));
        self.drift.open(untidy, None, None, &self.policy.owners, now);
        let opened = self.drift.open(damaged, cause, incident, &self.policy.owners, now);
        for key in mended {
            if let Some(report) = self.drift.close(&key, outcome)
                && !self.is_own_write_in_steps(&report)
            {
                self.actions.push(Action::Report(report));
            }
        }
        opened
    }

    /// Whether unattributed drift that ended by itself was a one-shot owner at work. The first
    /// commit of a CNI DEL looks like a lost jump, until a later one deletes its chain.
    fn is_own_write_in_steps(&self, report: &DriftReport) -> bool {
        let is_one_shot = |name: &str| {
            let profile = self.owner_named(name).map(|id| &self.policy.owners[id].profile);
            profile.is_some_and(|profile| profile.direct && !profile.resident)
        };
        report.outcome == Outcome::Resolved
            && matches!(report.writer, Writer::Unknown(_))
            && !report.follow_up
            && report.repair.is_none()
            && report.drift.iter().all(|drift| is_one_shot(&drift.owner))
    }
}
