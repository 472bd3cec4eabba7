//! Bookkeeping that leaves the meaning of the expected state alone: taking in the live state,
//! finding what is in sync, and forgetting what is old.

use std::sync::Arc;
use std::time::Instant;

use super::Rulesets;
use crate::guard::change::Change;
use crate::guard::jumps;
use crate::guard::roster::OwnerId;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::{Version, items_of, put};

const MAX_FAULTS: usize = 64;

impl Rulesets {
    /// Takes new versions into the live state.
    pub fn record(&mut self, read: Vec<(Key, Version)>) -> Vec<Change> {
        // All copies are made before anything that was read is freed, so that whole pages go back.
        let versions: Vec<_> = read.iter().map(|(key, new)| self.shared(key, new)).collect();
        drop(read);
        let mut reborn = Vec::new();
        for (key, new) in versions.iter().filter(|(key, _)| key.kind == Kind::Table) {
            if self.live.get(key).map(|old| old.handle) != new.as_ref().map(|new| new.handle) {
                reborn.push(key.scope.clone());
            }
        }
        self.revision += u64::from(!versions.is_empty());
        self.touched.extend(versions.iter().map(|(key, _)| key.clone()));
        let record = |(key, new): (Key, Version)| {
            let old = put(&mut self.live, &key, new.clone());
            Change {
                owner: self.owner_of(&key),
                reborn: reborn.contains(&key.scope),
                key,
                old,
                new,
            }
        };
        versions.into_iter().map(record).collect()
    }

    /// A full sync or a repair brings the same rules again, while other threads still hold the
    /// earlier ones.
    fn shared(&self, key: &Key, version: &Version) -> (Key, Version) {
        let Some((key, known)) = self.expected.get_key_value(key) else {
            return (key.clone(), version.clone());
        };
        let version = version.as_ref().map(|new| match new {
            _ if new == known => known.clone(),
            _ if new.items.is_empty() && !known.items.is_empty() => new.clone(),
            _ => Arc::new(new.sharing_with(known)),
        });
        (key.clone(), version)
    }

    /// Gives each change the owner that its object has now, and adds a change for each object that
    /// an owner has `taken` over without changing it.
    pub fn update_owners(&mut self, changes: &mut Vec<Change>, mut taken: HashSet<Key>) {
        for change in changes.iter_mut() {
            change.owner = self.owner_of(&change.key);
            taken.remove(&change.key);
            if change.new.is_none() {
                self.foreign.remove(&change.key);
            }
        }
        for key in taken {
            let (owner, new) = (self.owner_of(&key), self.live.get(&key).cloned());
            changes.push(Change { key, owner, old: None, new, reborn: false });
        }
    }

    /// The objects that have changed since the last call, each with whether it is in sync.
    pub fn settle(&mut self, now: Instant) -> Vec<(Key, bool)> {
        let (mut seen, mut settled) = (HashSet::default(), Vec::new());
        for key in std::mem::take(&mut self.touched) {
            if seen.insert(key.clone()) {
                let is_in_sync = self.reconcile(&key, now);
                settled.push((key, is_in_sync));
            }
        }
        self.undo.seal_accept(&self.expected);
        settled
    }

    /// Whether an object is in sync. If so, the expected state takes over its handles.
    fn reconcile(&mut self, key: &Key, now: Instant) -> bool {
        if self.is_foreign(key) {
            return true;
        }
        let live = self.live.get(key);
        if self.owner_of(key).is_some() {
            return match (live, self.expected.get(key)) {
                (Some(live), Some(expected))
                    if Arc::ptr_eq(live, expected) || live.same_content(expected) =>
                {
                    self.expected.insert(key.clone(), live.clone());
                    true
                }
                (live, expected) => live.is_none() && expected.is_none(),
            };
        }
        if let (Kind::Table, Some(table)) = (key.kind, live) {
            self.expected.insert(key.clone(), table.clone());
        }
        key.kind != Kind::Chain || self.reconcile_shared_chain(key, now)
    }

    fn reconcile_shared_chain(&mut self, key: &Key, now: Instant) -> bool {
        let (live, Some(expected)) = (self.live.get(key), self.expected.get(key)) else {
            return true;
        };
        if !jumps::among(items_of(live), self.retired(key)).is_empty() {
            return false;
        }
        self.retired.remove(key);
        if expected.items.is_empty() && self.roster.pinner(key).is_none() {
            self.expected.remove(key);
            self.layouts.remove(key);
            return true;
        }
        let Some((live, guarded)) =
            live.zip(self.guarded_live(key)).filter(|(_, guarded)| guarded.same_items(expected))
        else {
            self.layouts.note_unhooked(key);
            return false;
        };
        if !self.overtaking_jumps(key).is_empty() || self.lacks_pinned_attrs(key) {
            return false;
        }
        if live.is_base_chain {
            let mut layouts = std::mem::take(&mut self.layouts);
            let is_foreign = |rule: &_| self.jump_owner(key, rule).is_none();
            layouts.note_in_sync(key, live, &guarded.items, is_foreign, now);
            self.layouts = layouts;
            self.expected.insert(key.clone(), guarded);
        }
        true
    }

    /// Takes kube-proxy's objects that the tracer blames, each in the version that it saw.
    pub fn note_faults(&mut self, proxy: OwnerId, found: &[(Key, Version)]) {
        let mut faults = Vec::new();
        for (key, seen) in found {
            let [live, seen] =
                [self.live.get(key), seen.as_ref()].map(|it| it.map(|it| it.fingerprint(key)));
            if live == seen && self.totals.has_objects_on(proxy, key.scope.backend) {
                faults.push((key.clone(), self.fingerprint(key)));
            }
        }
        faults.truncate(MAX_FAULTS);
        self.revision += u64::from(faults != self.faults);
        self.faults = faults;
    }

    pub fn end_initial_read(&mut self) {
        self.is_initial_read = false;
    }

    /// Lets the writes stand that a comparison with the API at `taken` found nothing against.
    pub fn mark_verified(&mut self, taken: Instant) {
        self.undo.unverified.retain(|_, change| change.since > taken);
    }

    /// The last `accept` can no longer be undone.
    pub fn forget_accept(&mut self) {
        self.undo.accepted = Vec::new();
    }

    pub fn tick(&mut self, now: Instant) {
        self.undo.expire(now);
        self.layouts.expire(now);
        self.expire_plain_rules();
    }

    /// Forgets the plain rules that their owners have removed, unless the undo log has them.
    fn expire_plain_rules(&mut self) {
        let mut all = std::mem::take(&mut self.plain_rules);
        all.retain(|key, owners| {
            let kept = items_of(self.expected.get(key)).iter().chain(self.retired(key));
            let kept: HashSet<_> = kept.chain(self.undo.items_of(key)).map(|it| it.hash).collect();
            owners.retain(|hash, _| kept.contains(hash));
            !owners.is_empty()
        });
        self.plain_rules = all;
    }
}
