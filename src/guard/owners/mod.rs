//! What the guard knows of each owner as a program: whether it runs, how far its syncs have come,
//! which back end it uses, and what was restored in its absence.

mod state;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::state::{OwnerState, SyncProgress};
use super::change::Change;
use super::roster::{OwnerId, Roster};
use super::saved::{Saved, SavedOwner};
use crate::model::HashMap;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::Version;
use crate::model::owner::{Presence, covered};
use crate::model::update::Edit;

/// An owner that has run this long has written its rules, even if that showed no change.
const FIRST_SYNC: Duration = Duration::from_secs(120);
const MAX_STRANGERS: usize = 256;

pub struct Owners {
    roster: Arc<Roster>,
    /// One for every id of the roster.
    states: Vec<OwnerState>,
    stand_down_after: Duration,
    /// Rises whenever there is something new to save.
    revision: u64,
}

impl Owners {
    pub fn new(roster: Arc<Roster>, stand_down_after: Duration, now: Instant) -> Self {
        let states = roster.all_ids().map(|_| OwnerState::new(now)).collect();
        Self { roster, states, stand_down_after, revision: 0 }
    }

    /// Keeps what is known of the owners that stay. One that is new, or is back, starts afresh.
    pub fn reconfigure(&mut self, roster: Arc<Roster>, stand_down_after: Duration, now: Instant) {
        let mut next = Self::new(roster, stand_down_after, now);
        for &id in self.roster.ids() {
            std::mem::swap(&mut next.states[id.index()], &mut self.states[id.index()]);
        }
        *self = Self { revision: self.revision, ..next };
    }

    pub fn roster(&self) -> &Arc<Roster> {
        &self.roster
    }

    pub fn state(&self, id: OwnerId) -> &OwnerState {
        &self.states[id.index()]
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Whether an owner that should run all the time does not.
    pub fn is_gone(&self, id: OwnerId) -> bool {
        self.roster[id].profile.resident && self.state(id).gone_since.is_some()
    }

    /// Whether an owner has been gone so long that its rules are not to be replayed.
    pub fn has_stood_down(&self, id: OwnerId, now: Instant) -> bool {
        let gone_for = self.state(id).gone_since.map(|since| now.saturating_duration_since(since));
        gone_for.is_some_and(|gone_for| gone_for >= self.stand_down_after)
            && self.roster[id].profile.resident
            && !self.roster.is_restore_only(id)
    }

    /// Whether a wipe of an owner's objects is left as it is, because the owner does not run.
    pub fn is_released(&self, id: OwnerId) -> bool {
        self.is_gone(id) && self.roster.is_restore_only(id)
    }

    /// Takes whether each owner runs, in the order of the policy. Returns the owners whose drift is
    /// not worth replaying: one that is back after a long absence is about to write anew.
    pub fn set_presence(&mut self, presence: &[Presence], now: Instant) -> Vec<OwnerId> {
        let mut outdated = Vec::new();
        for (&id, &presence) in self.roster.ids().iter().zip(presence) {
            let is_back = presence != Presence::Gone && self.has_stood_down(id, now);
            self.revision += u64::from(presence != Presence::Gone && !self.state(id).seen);
            self.states[id.index()].set_presence(presence, now);
            if is_back || self.is_released(id) {
                outdated.push(id);
            }
        }
        outdated
    }

    /// Notes objects that an unknown writer has made. Without fork records an owner is seen only a
    /// while after its start, so they may turn out to be its first writes. Returns whether any may.
    pub fn note_strangers(&mut self, keys: &[Key], now: Instant) -> bool {
        let mut is_in_doubt = false;
        for key in keys {
            let Some(id) = self.roster.claimant(key) else { continue };
            let state = &mut self.states[id.index()];
            if !state.seen && state.strangers.len() < MAX_STRANGERS {
                state.strangers.insert(key.clone(), now);
                is_in_doubt = true;
            }
        }
        is_in_doubt
    }

    /// Takes those that were made after the start of an owner that has now been seen.
    pub fn take_first_writes(&mut self) -> Vec<Key> {
        let seen = self.states.iter_mut().filter(|state| state.seen);
        seen.flat_map(|state| std::mem::take(&mut state.strangers).into_keys()).collect()
    }

    /// Counts an update that touched these owners' objects.
    pub fn note_update<'a>(&mut self, ids: impl Iterator<Item = &'a OwnerId>) {
        ids.for_each(|id| self.states[id.index()].updates += 1);
    }

    /// Notes a write that is known to be the owner's. A pinned owner's set-up goes on meanwhile.
    pub fn note_setup(&mut self, id: OwnerId, now: Instant) {
        self.states[id.index()].note_setup(now);
    }

    /// Takes changes that count as the owner's own, and says how much of a sync they are.
    pub fn note_writes(&mut self, id: OwnerId, changes: &[&Change], now: Instant) -> SyncProgress {
        self.states[id.index()].note_writes(&self.roster[id].profile, changes, now)
    }

    /// The back end to which these changes of an owner's show it to write Services, if they do.
    pub fn backend_shown_by(&self, id: OwnerId, changes: &[&Change]) -> Option<Backend> {
        let profile = &self.roster[id].profile;
        // Old kubelets write the static chains, perhaps with another iptables than kube-proxy's.
        let sync = changes.iter().find(|change| {
            let key = &change.key;
            change.owner.is_some()
                && change.is_refill()
                && profile.syncs_to(key.scope.backend)
                && (profile.is_sync_marker(key) || !covered(&profile.static_objects, key))
        });
        sync.map(|change| change.key.scope.backend)
    }

    /// Notes where an owner has just synced. It uses one back end at a time, so its rules on the
    /// others are going stale. Returns whether this one is new.
    pub fn note_backend(&mut self, id: OwnerId, backend: Backend) -> bool {
        let owner = &self.roster[id];
        // kube-proxy needs kubelet's KUBE-FIREWALL too, and does not write what it finds in place.
        for other in owner.co_writers.iter().filter_map(|name| self.roster.named(name)) {
            self.states[other.index()].restored.retain(|key, _| key.scope.backend != backend);
        }
        let state = &mut self.states[id.index()];
        state.restored.retain(|key, _| {
            key.scope.backend != backend && owner.profile.syncs_to(key.scope.backend)
        });
        let is_new = state.backend.replace(backend) != Some(backend);
        if is_new {
            state.moved_to = Some(backend);
        }
        is_new
    }

    /// Notes that the back ends which an owner has left are given up.
    pub fn end_move(&mut self, id: OwnerId) {
        self.states[id.index()].moved_to = None;
    }

    /// Takes a removal of an absent owner's objects. `remover` has taken some of their rules.
    pub fn note_teardown(&mut self, id: OwnerId, removals: &[&Change], remover: Option<u32>) {
        let state = &mut self.states[id.index()];
        state.remover = remover.or(state.remover);
        for change in removals.iter().filter(|change| change.owner.is_some()) {
            state.restored.remove(&change.key);
        }
    }

    /// Takes one edit of a repair. `holder` owns the object, and it was restored for `ids`.
    pub fn note_repair(
        &mut self,
        edit: &Edit,
        holder: Option<OwnerId>,
        ids: &[OwnerId],
        now: Instant,
    ) {
        if let (Kind::Set, Some(holder)) = (edit.key.kind, holder) {
            self.states[holder.index()].restored_sets.insert(edit.key.scope.clone(), now);
        }
        for &id in ids {
            // Whatever replaces kube-proxy needs forwarding too, so settings are never taken out.
            if self.is_gone(id) && edit.key.kind != Kind::Setting {
                self.states[id.index()].restored.insert(edit.key.clone(), edit.live.clone());
            }
        }
    }

    /// Takes what was restored for an owner that is not coming back to it, each object as the
    /// repair found it.
    pub fn take_unwanted_restores(&mut self, id: OwnerId, now: Instant) -> HashMap<Key, Version> {
        let is_unwanted = self.state(id).moved_to.is_some() || self.has_stood_down(id, now);
        let state = &mut self.states[id.index()];
        if is_unwanted {
            return std::mem::take(&mut state.restored);
        }
        if state.has_run_for(FIRST_SYNC, now) {
            state.restored.clear();
        }
        HashMap::default()
    }

    pub fn save(&self, saved: &mut Saved) {
        for (id, owner) in self.roster.iter() {
            let OwnerState { seen, mid_sync, restored, .. } = self.state(id);
            let (name, mid_sync) = (owner.name.clone(), mid_sync.clone());
            for (key, found) in restored {
                saved.restored.push((name.clone(), key.clone(), found.clone()));
            }
            saved.rules.owners.push(SavedOwner { name, seen: *seen, mid_sync });
        }
    }

    pub fn restore(&mut self, saved: &Saved) {
        for known in &saved.rules.owners {
            if let Some(id) = self.roster.named(&known.name) {
                let state = &mut self.states[id.index()];
                (state.seen, state.mid_sync) = (known.seen, known.mid_sync.clone());
            }
        }
        for (name, key, found) in &saved.restored {
            if let Some(id) = self.roster.named(name) {
                self.states[id.index()].restored.insert(key.clone(), found.clone());
            }
        }
    }
}
