//! Remembers the unguarded rules that were taken lately, so that an incident can say what the same
//! operation took and nfmend did not put back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::change::Change;
use super::drift::DriftReport;
use super::holdoff::{MAX_WAIT, are_related};
use super::{Action, Guard};
use crate::model::HashSet;
use crate::model::incident::LostRules;
use crate::model::key::{Key, Kind};
use crate::model::object::{Object, Ruleset};
use crate::model::owner::covered;
use crate::model::update::Writer;

const MAX_LOSSES: usize = 1024;
/// How long before the damage an unnamed writer's loss may still be part of it.
const MAX_UNNAMED_LEAD: Duration = Duration::from_secs(1);

/// A chain as it was before someone took from it.
pub struct Loss {
    key: Key,
    old: Arc<Object>,
    writer: Arc<Writer>,
    at: Instant,
}

/// Whether two writes may be steps of one operation.
pub fn is_same_operation(one: &Writer, other: &Writer) -> bool {
    match (one, other) {
        (Writer::Known(one), Writer::Known(other)) => are_related(one, other),
        (Writer::Unknown(_), Writer::Unknown(_)) => true,
        _ => false,
    }
}

impl Guard {
    pub(super) fn note_unguarded_losses(
        &mut self,
        changes: &[Change],
        writer: &Writer,
        now: Instant,
    ) {
        let mut shared_writer = None;
        for change in changes.iter().filter(|it| it.key.kind == Kind::Chain) {
            let is_unguarded = change.owner.is_none_or(|id| {
                self.is_restore_only(id)
                    && (self.is_gone(id)
                        || covered(&self.policy.owners[id].profile.admin_chains, &change.key))
            });
            let Some(old) = change.old.as_ref().filter(|_| is_unguarded) else { continue };
            if change.new_items().len() < old.items.len()
                || change.new.is_none()
                || !change.is_in_place()
            {
                let writer = shared_writer.get_or_insert_with(|| Arc::new(writer.clone())).clone();
                self.losses.push_back(Loss {
                    key: change.key.clone(),
                    old: old.clone(),
                    writer,
                    at: now,
                });
                if self.losses.len() > MAX_LOSSES {
                    self.losses.pop_front();
                }
            }
        }
    }

    pub(super) fn expire_losses(&mut self, now: Instant) {
        // An operation is waited for at most this long, after its first damage.
        self.losses.retain(|loss| now < loss.at + 3 * MAX_WAIT);
    }

    /// Adds to each first report what its operation took that is still gone.
    pub(super) fn add_unguarded_losses(&mut self) {
        if self.losses.is_empty() {
            return;
        }
        let mut actions = std::mem::take(&mut self.actions);
        for action in &mut actions {
            if let Action::Report(report) = action
                && !report.follow_up
            {
                report.unguarded = self.still_lost(report);
            }
        }
        self.actions = actions;
    }

    fn still_lost(&self, report: &DriftReport) -> Vec<LostRules> {
        let lead =
            if matches!(report.writer, Writer::Known(_)) { MAX_WAIT } else { MAX_UNNAMED_LEAD };
        let mut seen = HashSet::default();
        let losses = self.losses.iter().filter(|loss| {
            loss.at + lead >= report.since
                && is_same_operation(&loss.writer, &report.writer)
                && seen.insert(&loss.key)
        });
        let lost = |Loss { key, old, .. }: &Loss| {
            let mut old = Object::clone(old);
            let guarded = self.rules.expected().get(key).map_or(&[][..], |chain| &chain.items);
            old.items.retain(|rule| guarded.iter().all(|other| other.hash != rule.hash));
            LostRules::between(
                self.rules.decoder,
                key,
                &old,
                self.rules.live.get(key).map(Arc::as_ref),
            )
        };
        losses.filter_map(lost).collect()
    }

    /// The expected state, less what a wipe would not bring back because its owner does not run.
    pub fn protected(&self) -> Ruleset {
        let is_protected = |owner| !(self.is_restore_only(owner) && self.is_gone(owner));
        let protected = |(key, object): (&Key, &Arc<Object>)| match self.rules.owner_of(key) {
            Some(owner) => is_protected(owner).then(|| (key.clone(), object.clone())),
            None if object.is_base_chain => {
                let mut rules = object.items.clone();
                rules.retain(|rule| self.rules.jump_owner(key, rule).is_some_and(is_protected));
                Some((key.clone(), Arc::new(object.with_items(rules))))
            }
            None => None,
        };
        self.rules.expected().iter().filter_map(protected).collect()
    }
}
