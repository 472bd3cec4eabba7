//! Letting an owner's rules go: after it has exited, or has moved to another back end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::change::{Change, missing_from};
use super::ruleset_state::OwnerId;
use super::{Guard, jumps};
use crate::model::HashSet;
use crate::model::incident::Outcome;
use crate::model::key::{Backend, Key, Kind, Scope};
use crate::model::object::{Ruleset, items_of};
use crate::model::reason::Reason;
use crate::model::update::{Edit, WriterProcess};

/// An owner that has run this long has written its rules, even if that showed no change.
const FIRST_SYNC: Duration = Duration::from_secs(120);

/// Whether a commit took things without regard to whose they were: it flushed a whole table, or
/// left no table at all, as `nft flush ruleset` does. `live` is what it left.
pub fn is_wipe(all: &[Change], live: &Ruleset) -> bool {
    let is_deleted_table = |it: &&Change| it.key.kind == Kind::Table && it.new.is_none();
    let deleted: Vec<_> = all.iter().filter(is_deleted_table).collect();
    if deleted.iter().any(|table| table.owner.is_none()) || deleted.len() > 1 && live.is_empty() {
        return true;
    }
    let (entries, inner): (Vec<_>, Vec<_>) = all
        .iter()
        .filter(|it| it.key.kind == Kind::Chain && it.is_emptied())
        .partition(|it| it.new.as_ref().is_some_and(|new| new.is_base_chain));
    let is_empty = |scope: &Scope| {
        let mut chains =
            live.iter().filter(|(key, _)| key.scope == *scope && key.kind == Kind::Chain);
        chains.all(|(_, chain)| chain.items.is_empty())
    };
    !inner.is_empty() && entries.iter().any(|entry| is_empty(&entry.key.scope))
}

/// Whether a change only takes things away. Other people's rules in a shared chain do not count.
pub fn is_removal(change: &Change) -> bool {
    change.owner.is_none()
        || change.old.is_some()
            && !change.changes_attrs()
            && missing_from(change.new_items(), change.old_items()).is_empty()
}

impl Guard {
    /// Whether a program that does an owner's job in another way takes some of its rules away.
    pub(super) fn is_replacing(&self, owner: OwnerId, own: &[&Change], by: &WriterProcess) -> bool {
        self.policy.owners[owner].profile.successors.iter().any(|name| by.program.is(name))
            && own.iter().any(|it| it.key.is_in_table() && self.takes_from(owner, it))
    }

    /// Follows someone's removal of an absent owner's objects, and returns the other changes.
    /// A wipe is not followed, since the owner may only be restarting.
    pub(super) fn follow_teardown<'a>(
        &mut self,
        owner: OwnerId,
        own: &[&'a Change],
        all: &[Change],
        writer: &WriterProcess,
        now: Instant,
    ) -> Vec<&'a Change> {
        // Several steps of a removal look like a flush when one read of legacy iptables finds them.
        let is_removing = self.owner_states[owner].remover == Some(writer.program.pid);
        // The `-X` after a wipe's `-F` deletes only chains that have drifted already.
        let follows_wipe = own.iter().any(|change| self.drift.holds(&change.key))
            && !self.has_stood_down(owner, now);
        if !is_removing && (follows_wipe || is_wipe(all, &self.rules.live)) {
            return own.to_vec();
        }
        let (removals, rest): (Vec<_>, Vec<_>) = own.iter().copied().partition(|it| is_removal(it));
        for change in &removals {
            let earlier = items_of(self.rules.expected().get(&change.key)).len();
            self.rules.adopt(&change.key, Some(owner));
            if items_of(self.rules.expected().get(&change.key)).len() < earlier {
                self.owner_states[owner].remover = Some(writer.program.pid);
            }
            if change.owner.is_some() {
                self.owner_states[owner].restored.remove(&change.key);
            }
        }
        self.decide_on(Reason::Teardown, &removals);
        self.unhook_what_is_deleted(&removals);
        rest
    }

    /// Remembers what a repair found, where it restores the rules of an owner that is gone.
    pub(super) fn note_restore(&mut self, edit: &Edit) {
        // Whatever replaces kube-proxy needs forwarding too.
        if edit.key.kind == Kind::Setting {
            return;
        }
        let Some(drifted) = self.drift.drifted.get(&edit.key) else { return };
        for &owner in &drifted.owners {
            if self.is_gone(owner) && !drifted.is_cleanup {
                self.owner_states[owner].restored.insert(edit.key.clone(), edit.live.clone());
            }
        }
    }

    /// Takes out what was restored for each owner that is not coming back to it, and gives up the
    /// back ends that an owner has left.
    pub(super) fn clean_up(&mut self, now: Instant) {
        for owner in 0..self.owner_states.len() {
            let state = &mut self.owner_states[owner];
            if state.has_run_for(FIRST_SYNC, now) && state.moved_to.is_none() {
                state.restored.clear();
            }
            let (moved_to, has_restored) = (state.moved_to, !state.restored.is_empty());
            if has_restored && (moved_to.is_some() || self.has_stood_down(owner, now)) {
                self.withdraw_restores(owner, now);
            }
            if let Some(backend) = moved_to
                && !self.drift.is_cleaning_up(owner)
            {
                self.abandon_others(owner, backend, now);
            }
        }
    }

    /// Expects each restored object as the repair found it.
    fn withdraw_restores(&mut self, owner: OwnerId, now: Instant) {
        let restored = std::mem::take(&mut self.owner_states[owner].restored);
        for (key, found) in &restored {
            let Some(expected) = self.rules.expected().get(key).cloned() else { continue };
            let is_shared = self.rules.owner_of(key).is_none();
            let present: HashSet<_> = items_of(found.as_ref()).iter().map(|it| it.hash).collect();
            let (kept, gone): (Vec<_>, Vec<_>) = expected.items.iter().cloned().partition(|item| {
                present.contains(&item.hash)
                    || is_shared && self.rules.jump_owner(key, item) != Some(owner)
            });
            let stays = is_shared || found.is_some();
            self.rules.expect(key, stays.then(|| Arc::new(expected.with_items(kept))));
            if is_shared {
                self.rules.retire(key, jumps::among(items_of(self.rules.live.get(key)), &gone));
            }
        }
        self.update_drift(None, Outcome::Accepted, now);
        self.drift.mark_cleanup(restored.keys());
        self.decide(Reason::RestoreWithdrawn, restored.keys());
    }

    /// Notes where an owner has just synced. It uses one back end at a time, so its rules on the
    /// others are going stale.
    pub(super) fn note_backend(&mut self, owner: OwnerId, backend: Backend) {
        // kube-proxy needs kubelet's KUBE-FIREWALL too, and does not write what it finds in place.
        for name in &self.policy.owners[owner].co_writers {
            if let Some(other) = self.owner_named(name) {
                self.owner_states[other].restored.retain(|key, _| key.scope.backend != backend);
            }
        }
        let (profile, state) = (&self.policy.owners[owner].profile, &mut self.owner_states[owner]);
        state
            .restored
            .retain(|key, _| key.scope.backend != backend && profile.syncs_to(key.scope.backend));
        if state.backend.replace(backend) != Some(backend) {
            state.moved_to = Some(backend);
        }
    }

    fn abandon_others(&mut self, owner: OwnerId, used: Backend, now: Instant) {
        self.owner_states[owner].moved_to = None;
        let profile = &self.policy.owners[owner].profile;
        let is_left = |key: &Key| key.scope.backend != used && profile.syncs_to(key.scope.backend);
        let keys = self.rules.expected().keys().chain(self.drift.drifted.keys());
        let left = keys.filter(|key| is_left(key) && self.rules.owner_of(key) == Some(owner));
        let left: HashSet<_> = left.cloned().collect();
        self.decide(Reason::BackendLeft, &left);
        self.rules.abandon(&left);
        // A rewrite with the same rules shows no change on legacy iptables.
        self.adopt_foreign(|guard, claimant, key| {
            claimant == owner && key.scope.backend == used && guard.has_exact_name(owner, key)
        });
        self.update_drift(None, Outcome::Accepted, now);
    }
}
