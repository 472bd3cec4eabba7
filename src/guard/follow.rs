//! Moves the expected state with an owner's writes.
//!
//! For an object that is in sync this is a copy. The hard case is a write to a damaged object: its
//! events tell only what differed from the damage, so the rest is inferred from how the owner writes.

use std::sync::Arc;
use std::time::Instant;

use super::change::{Change, missing_from};
use super::ruleset_state::OwnerId;
use super::unverified::MISSED_ELEMENTS;
use super::{Action, Guard, jumps, merge};
use crate::model::HashSet;
use crate::model::key::{Key, Scope};
use crate::model::object::{Item, items_of};
use crate::model::owner::{Claim, covered};
use crate::model::reason::Reason;

/// Without handles an unchanged marker chain shows nothing, so any refill in its table is a sync.
fn shows_sync(marker: &Claim, change: &Change) -> bool {
    let is_marked = if change.has_handles() {
        marker.covers(&change.key)
    } else {
        marker.covers_scope(&change.key.scope)
    };
    is_marked && change.is_refill()
}

fn copies(items: &[Item], item: &Item) -> usize {
    items.iter().filter(|other| other.hash == item.hash).count()
}

impl Guard {
    pub(super) fn follow(&mut self, owner: OwnerId, changes: &[&Change], now: Instant) {
        let is_damaged = self.drift.owners().contains(&owner);
        let (mut released, mut merged) = (Vec::new(), Vec::new());
        for &change in changes {
            let key = &change.key;
            let earlier = self.rules.expected().get(key).cloned();
            if change.owner.is_none() {
                self.follow_removed_jumps(owner, change);
                self.follow_added_jumps(owner, change, now);
            } else if self.drift.holds(key) {
                let style = self.policy.owners[owner].style_of(key);
                self.rules.expect(key, merge::merge(earlier.as_deref(), change, style));
                merged.push(change);
            } else {
                self.rules.expect(key, change.new.clone());
                if self.policy.owners[owner].is_detected {
                    self.drop_second_copies(change, now);
                }
            }
            self.unverified.remove(key);
            if change.owner.is_some() {
                self.owner_states[owner].restored.remove(key);
            }
            if is_damaged {
                released.extend(self.rules.refs(key, items_of(earlier.as_ref())));
            }
        }
        self.decide_on(Reason::MergedIntoDamage, &merged);
        let synced = self.note_syncs(owner, changes, now);
        self.note_use_of_backend(owner, changes);
        if is_damaged {
            released.extend(self.follow_silent_rewrites(owner, &synced));
            // A chain that the sync has no use for would otherwise count as maybe stale for ever.
            released
                .extend(self.drift.maybe_stale().filter(|it| synced.contains(&it.scope)).cloned());
            self.keep_what_is_used(owner, changes);
            self.unhook_what_is_deleted(changes);
            self.drop_orphans(owner, released);
        }
    }

    /// Tells the other guards when kube-proxy begins to write Services to another back end.
    fn note_use_of_backend(&mut self, owner: OwnerId, changes: &[&Change]) {
        let profile = &self.policy.owners[owner].profile;
        // Old kubelets write the static chains, perhaps with another iptables than kube-proxy's.
        let sync = changes.iter().find(|change| {
            let key = &change.key;
            change.owner.is_some()
                && change.is_refill()
                && profile.syncs_to(key.scope.backend)
                && (profile.is_sync_marker(key) || !covered(&profile.static_objects, key))
        });
        let (Some(sync), false) = (sync, self.is_initial_read) else { return };
        let backend = sync.key.scope.backend;
        if self.owner_states[owner].backend != Some(backend) {
            self.actions.push(Action::Synced(backend));
        }
        self.note_backend(owner, backend);
    }

    /// Records the write, and returns the tables in which it was a whole sync.
    fn note_syncs(&mut self, id: OwnerId, changes: &[&Change], now: Instant) -> Vec<Scope> {
        let (profile, state) = (&self.policy.owners[id].profile, &mut self.owner_states[id]);
        let own: Vec<_> = changes.iter().copied().filter(|change| change.owner.is_some()).collect();
        if !own.is_empty() {
            state.note_write(own.iter().any(|change| change.is_refill()), now);
        }
        let (mut synced, mut overlapping) = (Vec::new(), Vec::new());
        for (step, marker) in profile.every_sync.iter().enumerate() {
            for change in own.iter().filter(|change| shows_sync(marker, change)) {
                state.note_sync(&change.key.scope, step + 1 == profile.every_sync.len());
                synced.push(change.key.scope.clone());
            }
        }
        for &change in
            own.iter().filter(|it| covered(&profile.full_sync, &it.key) && it.is_refill())
        {
            if state.may_have_listed_the_gap(&change.key.scope, now) {
                overlapping.push(change);
            }
            synced.push(change.key.scope.clone());
        }
        if !synced.is_empty() {
            state.last_sync = Some(now);
        }
        state.restored_sets.retain(|scope, _| own.iter().all(|change| change.key.scope != *scope));
        // A full sync in nftables mode deletes only the elements that it listed at its start.
        if !overlapping.is_empty() {
            self.decide_on(Reason::SyncListedTheGap, &overlapping);
            if !self.unchecked.note_gap() {
                self.request_resync(MISSED_ELEMENTS);
            }
        }
        // kube-proxy deletes unused chains in a transaction of their own, ahead of a sync.
        if self.proxy() == Some(id) {
            for change in own.iter().filter(|change| change.new.is_some()) {
                self.unchecked.note_sync(&change.key.scope);
            }
        }
        synced.dedup();
        synced
    }

    /// If a flush already emptied KUBE-NODEPORTS, a sync that leaves it empty shows no event. So
    /// after a sync, what such a chain lacks is not wanted. Returns what the dropped rules led to.
    fn follow_silent_rewrites(&mut self, owner: OwnerId, synced: &[Scope]) -> Vec<Key> {
        let rewritten = &self.policy.owners[owner].profile.rewritten_on_sync;
        let mut keys = self.drift.keys();
        // A sync creates them all, so one that is missing was deleted after it.
        keys.retain(|key| {
            synced.contains(&key.scope)
                && covered(rewritten, key)
                && self.rules.live.contains_key(key)
        });
        keys.retain(|key| self.rules.differs(key));
        self.decide(Reason::DroppedByOwner, &keys);
        self.expect_as_live(&keys)
    }

    /// Expects objects as they are. Returns what their earlier versions referred to.
    pub(super) fn expect_as_live(&mut self, keys: &[Key]) -> Vec<Key> {
        let mut released = Vec::new();
        for key in keys {
            let earlier = self.rules.expect(key, self.rules.live.get(key).cloned());
            released.extend(self.rules.refs(key, items_of(earlier.as_ref())));
        }
        released
    }

    /// Creating a chain that someone else has already created shows no event, but a jump to it does.
    fn keep_what_is_used(&mut self, owner: OwnerId, changes: &[&Change]) {
        for Change { key, .. } in changes {
            let used: Vec<_> =
                self.rules.refs(key, items_of(self.rules.expected().get(key))).collect();
            for key in used {
                if !self.rules.expected().contains_key(&key)
                    && self.rules.owner_of(&key) == Some(owner)
                {
                    self.rules.adopt(&key, None);
                }
            }
        }
    }

    /// A chain can only be deleted once nothing jumps to it. If damage removed those jumps first,
    /// their removal by the owner showed no event.
    pub(super) fn unhook_what_is_deleted(&mut self, changes: &[&Change]) {
        let deleted =
            changes.iter().filter(|change| change.new.is_none() && change.owner.is_some());
        let deleted: HashSet<_> = deleted.map(|change| &change.key).collect();
        if deleted.is_empty() {
            return;
        }
        for key in self.drift.keys() {
            self.rules.drop_items(&key, |targets| targets.iter().any(|it| deleted.contains(it)));
        }
    }

    /// If a flush already removed a KUBE-SEP chain, kube-proxy sends no delete for it. So when it
    /// drops the last jump to a drifted chain, that chain's missing rules are no longer expected.
    pub(super) fn drop_orphans(&mut self, owner: OwnerId, released: Vec<Key>) {
        let mut orphans = self.orphans_of(owner, released);
        orphans.retain(|key| self.drift.holds(key));
        self.decide(Reason::DroppedByOwner, &orphans);
        for key in orphans {
            let Some(expected) = self.rules.expected().get(&key) else { continue };
            let live = self.rules.live.get(&key);
            let left =
                live.map(|live| expected.with_items(jumps::among(&live.items, &expected.items)));
            self.rules.expect(&key, left.map(Arc::new));
        }
    }

    pub(super) fn orphans_of(&self, owner: OwnerId, released: Vec<Key>) -> Vec<Key> {
        let static_objects = &self.policy.owners[owner].profile.static_objects;
        self.rules.orphans(released, |key| {
            self.rules.owner_of(key) == Some(owner) && !covered(static_objects, key)
        })
    }

    /// Stops expecting the jumps that an owner removed from a shared chain.
    fn follow_removed_jumps(&mut self, owner: OwnerId, change: &Change) {
        let Some(expected) = self.rules.expected().get(&change.key).cloned() else { return };
        let mut guarded = expected.items.clone();
        for jump in missing_from(change.old_items(), change.new_items()) {
            if self.rules.jump_owner(&change.key, jump) == Some(owner)
                && copies(&guarded, jump) > copies(change.new_items(), jump)
                && let Some(index) = guarded.iter().rposition(|other| other.hash == jump.hash)
            {
                guarded.remove(index);
            }
        }
        self.rules.expect(&change.key, Some(Arc::new(expected.with_items(guarded))));
    }

    /// Expects the jumps to an owner's chains that a change added to a shared chain.
    pub(super) fn follow_added_jumps(&mut self, owner: OwnerId, change: &Change, now: Instant) {
        let key = &change.key;
        let expected = self.rules.expected().get(key).cloned();
        let base_chain = change.new.as_ref().filter(|chain| chain.is_base_chain);
        let Some(chain) = base_chain.or(expected.as_ref()) else { return };
        let (guarded, live) = (items_of(expected.as_ref()), change.new_items());
        let mut added: Vec<_> =
            missing_from(live, change.old_items()).into_iter().cloned().collect();
        added.retain(|rule| self.rules.jump_owner(key, rule) == Some(owner));

        let all = if self.drift.holds(key) || self.fights.repaired_lately(key, now) {
            // kube-proxy adds a jump that it found gone, perhaps just after nfmend restored it.
            if added.iter().any(|jump| jumps::contains(guarded, jump) && copies(live, jump) > 1) {
                self.decide(Reason::DuplicateJump, [key]);
            }
            added.retain(|jump| !jumps::contains(guarded, jump));
            let goes_first = self.policy.owners[owner].profile.jumps_first;
            jumps::merge_jumps(guarded, &added, live, |_| true, |_| goes_first)
        } else {
            // The owner's order counts, around any jumps whose loss is not its doing.
            let present = jumps::among(live, &[guarded, &added].concat());
            let is_lost = |jump: &Item| !jumps::contains(&present, jump);
            jumps::merge_jumps(&present, guarded, guarded, is_lost, |_| true)
        };
        self.rules.expect(key, Some(Arc::new(chain.with_items(all))));
    }
}
