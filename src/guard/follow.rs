//! Moving the expected state with an owner's writes.
//!
//! For an object that is in sync this is a copy. The hard case is a write to a damaged object:
//! its events tell only what differed from the damage, so what the owner meant is worked out from
//! its habits.

use std::sync::Arc;
use std::time::Instant;

use super::change::{Change, missing_from};
use super::jumps;
use super::ruleset_state::OwnerId;
use super::{Action, Guard};
use crate::model::HashSet;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Item, Object, Version, items_of};
use crate::model::owner::{Style, covered};

impl Guard {
    pub(super) fn follow(&mut self, owner: OwnerId, changes: &[&Change], now: Instant) {
        let is_damaged = self.drift.owners().contains(&owner);
        let mut released = Vec::new();
        for change in changes {
            let earlier = self.rules.expected().get(&change.key).cloned();
            if change.owner.is_none() {
                self.follow_jumps(owner, change, true, now);
            } else if self.drift.holds(&change.key) {
                let merged = merge(
                    earlier.as_deref(),
                    change,
                    self.policy.owners[owner].style_of(&change.key),
                );
                self.rules.expect(&change.key, merged);
            } else {
                self.rules.expect(&change.key, change.new.clone());
            }
            self.unverified.remove(&change.key);
            if change.owner.is_some() {
                self.owner_states[owner].restored.remove(&change.key);
            }
            if is_damaged {
                released.extend(self.rules.refs(&change.key, items_of(earlier.as_ref())));
            }
        }
        let synced = self.note_syncs(owner, changes, now);
        self.note_use_of_backend(owner, changes);
        if is_damaged {
            released.extend(self.sweep(owner, &synced));
            // Doubt about what a sync has no use for would otherwise never end.
            released
                .extend(self.drift.doubted().filter(|key| synced.contains(&key.scope)).cloned());
            self.keep_what_is_used(owner, changes);
            self.unhook_what_is_deleted(changes);
            self.drop_orphans(owner, released);
        }
    }

    /// Tells the other guards when kube-proxy begins to write Services to another back end.
    fn note_use_of_backend(&mut self, owner: OwnerId, changes: &[&Change]) {
        let profile = &self.policy.owners[owner].profile;
        // Old kubelets write the fixed chains, perhaps with another iptables than kube-proxy's.
        let is_sync = |change: &&&Change| {
            change.owner.is_some()
                && change.is_refill()
                && profile.syncs_to(change.key.scope.backend)
                && (profile.is_sync_marker(&change.key)
                    || !covered(&profile.static_objects, &change.key))
        };
        let Some(backend) = changes.iter().find(is_sync).map(|it| it.key.scope.backend) else {
            return;
        };
        if self.is_initial_read {
            return;
        }
        if self.owner_states[owner].backend != Some(backend) {
            self.actions.push(Action::Synced(backend));
        }
        self.note_backend(owner, backend);
    }

    /// Records the write, and returns the tables in which it was a whole sync.
    fn note_syncs(&mut self, id: OwnerId, changes: &[&Change], now: Instant) -> Vec<Scope> {
        let (profile, state) = (&self.policy.owners[id].profile, &mut self.owner_states[id]);
        let own = || changes.iter().filter(|change| change.owner.is_some());
        if own().next().is_some() {
            state.wrote(own().any(|change| change.is_refill()), now);
        }
        let mut synced = Vec::new();
        for (step, marker) in profile.every_sync.iter().enumerate() {
            // Without handles an unchanged marker shows nothing, but any write to its table is a sync.
            let is_sync = |change: &&&Change| match change.has_handles() {
                true => marker.covers(&change.key) && change.is_refill(),
                false => change.is_refill() && marker.covers_scope(&change.key.scope),
            };
            for scope in own().filter(is_sync).map(|change| &change.key.scope) {
                state.note_sync(scope, step + 1 == profile.every_sync.len());
                synced.push(scope.clone());
            }
        }
        let full =
            own().filter(|change| covered(&profile.full_sync, &change.key) && change.is_refill());
        for scope in full.map(|change| &change.key.scope) {
            // A full sync deletes only the elements that it listed at its start.
            if state.may_have_read_the_gap(scope, now) {
                self.actions
                    .push(Action::Resync("its sync may have missed restored elements".into()));
            }
            synced.push(scope.clone());
        }
        state.restored_sets.retain(|scope, _| own().all(|change| change.key.scope != *scope));
        synced.dedup();
        synced
    }

    /// Emptying a chain that damage had emptied shows no event. After a sync, what such an object
    /// lacks is not wanted. Returns what the dropped items referred to.
    fn sweep(&mut self, owner: OwnerId, synced: &[Scope]) -> Vec<Key> {
        let mut released = Vec::new();
        for key in self.drift.keys() {
            // A sync creates them all, so one that is missing was deleted after it.
            if synced.contains(&key.scope)
                && covered(&self.policy.owners[owner].profile.rewritten_on_sync, &key)
                && self.rules.live.contains_key(&key)
            {
                let earlier = self.rules.expect(&key, self.rules.live.get(&key).cloned());
                released.extend(self.rules.refs(&key, items_of(earlier.as_ref())));
            }
        }
        released
    }

    /// Creating what a stranger has already created shows no event either, but using it does.
    fn keep_what_is_used(&mut self, owner: OwnerId, changes: &[&Change]) {
        for change in changes {
            let used: Vec<_> = self
                .rules
                .refs(&change.key, items_of(self.rules.expected().get(&change.key)))
                .collect();
            for key in used {
                if !self.rules.expected().contains_key(&key)
                    && self.rules.owner_of(&key) == Some(owner)
                {
                    self.rules.adopt(&key, None);
                }
            }
        }
    }

    /// An owner deletes only what it has unhooked, though damage may have done that for it.
    pub(super) fn unhook_what_is_deleted(&mut self, changes: &[&Change]) {
        let deleted = changes.iter().filter(|change| change.new.is_none());
        let deleted: HashSet<_> =
            deleted.filter(|change| change.owner.is_some()).map(|change| &change.key).collect();
        if deleted.is_empty() {
            return;
        }
        for key in self.drift.keys() {
            let Some(object) = self.rules.expected().get(&key) else { continue };
            let stands = |item: &&Item| {
                !self.rules.decoder.refs(&key, item).iter().any(|target| deleted.contains(target))
            };
            let kept: Vec<_> = object.items.iter().filter(stands).cloned().collect();
            if kept.len() < object.items.len() {
                self.rules.expect(&key, Some(Arc::new(object.with_items(kept))));
            }
        }
    }

    /// An owner does not delete what damage has deleted for it. Whatever it has just unhooked
    /// keeps only what it still has.
    pub(super) fn drop_orphans(&mut self, owner: OwnerId, released: Vec<Key>) {
        for key in self.orphans_of(owner, released) {
            let (live, expected) = (self.rules.live.get(&key), self.rules.expected().get(&key));
            let left = live.zip(expected).map(|(live, expected)| {
                Arc::new(expected.with_items(jumps::among(&live.items, &expected.items)))
            });
            if expected.is_some() && self.drift.holds(&key) {
                self.rules.expect(&key, left);
            }
        }
    }

    pub(super) fn orphans_of(&self, owner: OwnerId, released: Vec<Key>) -> Vec<Key> {
        let fixed = &self.policy.owners[owner].profile.static_objects;
        self.rules.orphans(released, |key| {
            self.rules.owner_of(key) == Some(owner) && !covered(fixed, key)
        })
    }

    /// Follows the jumps that an owner added to a shared chain and, if `removals`, those it removed.
    pub(super) fn follow_jumps(
        &mut self,
        owner: OwnerId,
        change: &Change,
        removals: bool,
        now: Instant,
    ) {
        let Change { key, .. } = change;
        let expected = self.rules.expected().get(key);
        let Some(pattern) = change.new.as_ref().filter(|chain| chain.is_base_chain).or(expected)
        else {
            return;
        };
        let is_own = |item: &&Item| self.rules.jump_owner(key, item) == Some(owner);
        let mut guarded = items_of(expected).to_vec();

        // An owner that found its jump gone adds it again, perhaps just after nfmend did.
        let is_contested = self.drift.holds(key) || self.fights.repaired_lately(key, now);
        let copies = |items: &[Item], item: &Item| {
            items.iter().filter(|other| other.hash == item.hash).count()
        };
        for item in missing_from(change.old_items(), change.new_items())
            .into_iter()
            .filter(is_own)
            .filter(|_| removals)
        {
            if copies(&guarded, item) > copies(change.new_items(), item) {
                guarded
                    .iter()
                    .rposition(|other| other.hash == item.hash)
                    .map(|index| guarded.remove(index));
            }
        }
        let added: Vec<_> = missing_from(change.new_items(), change.old_items())
            .into_iter()
            .filter(is_own)
            .cloned()
            .collect();
        if !is_contested {
            // The owner's order counts, around any jumps whose loss is not its doing.
            let present = jumps::among(change.new_items(), &[guarded.as_slice(), &added].concat());
            let is_lost = |item: &Item| !jumps::contains(&present, item);
            guarded = jumps::merge_jumps(&present, &guarded, &guarded, is_lost, |_| true);
        } else {
            let first = self.policy.owners[owner].profile.jumps_first;
            let new: Vec<_> =
                added.into_iter().filter(|item| !jumps::contains(&guarded, item)).collect();
            guarded = jumps::merge_jumps(&guarded, &new, change.new_items(), |_| true, |_| first);
        }
        self.rules.expect(key, Some(Arc::new(pattern.with_items(guarded))));
    }
}

/// What the owner means an object to be, when it writes to a damaged version of it.
fn merge(expected: Option<&Object>, change: &Change, style: Style) -> Version {
    let (Some(expected), Some(new)) = (expected, &change.new) else { return change.new.clone() };
    let (added, removed) = (change.added(), change.removed());
    let is_rewrite = match style {
        Style::Edits => false,
        // A chain that is only created is about to be filled.
        Style::Rewrites => {
            change.key.kind == Kind::Chain
                && !change.is_in_place()
                && added.len() + removed.len() > 0
        }
        Style::Unknown => {
            change.old.is_none()
                || change.key.kind == Kind::Chain
                    && !change.is_in_place()
                    && added.len() + removed.len() > 0
        }
    };
    let items = if is_rewrite {
        new.items.clone()
    } else {
        edit(&expected.items, change, &added, &removed)
    };
    let declared = if change.old.is_none() || change.changes_attrs() { new } else { expected };
    Some(Arc::new(declared.with_items(items)))
}

/// Makes the owner's additions and removals to the expected items.
fn edit(expected: &[Item], change: &Change, added: &[&Item], removed: &[&Item]) -> Vec<Item> {
    let mut items = expected.to_vec();
    if change.key.kind.is_ordered() {
        for gone in removed.iter().filter(|gone| !jumps::contains(change.new_items(), gone)) {
            items.retain(|item| item.hash != gone.hash);
        }
        let new: Vec<_> = added
            .iter()
            .filter(|item| !jumps::contains(&items, item))
            .map(|&item| item.clone())
            .collect();
        return jumps::merge_jumps(&items, &new, change.new_items(), |_| true, |_| false);
    }
    let replaced: HashSet<_> = added.iter().chain(removed).map(|item| item.id).collect();
    items.retain(|item| !replaced.contains(&item.id));
    items.extend(added.iter().map(|&item| item.clone()));
    items.sort_by_key(|item| item.id);
    items
}
