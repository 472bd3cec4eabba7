//! The only write to the expected state: carrying out a ruling.

use std::sync::Arc;

use super::Rulesets;
use super::undo::{AcceptedObject, Removal, UnverifiedChange};
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Effect, Ruling};
use crate::model::HashSet;
use crate::model::key::Key;
use crate::model::object::{Version, items_of, put};

impl Rulesets {
    /// Makes a ruling's amendments, in their order.
    pub fn apply(&mut self, ruling: Ruling<'_>) {
        if let Effect::Amend(amendments) = ruling.effect {
            amendments.into_iter().for_each(|amendment| self.amend(amendment));
        }
    }

    fn amend(&mut self, amendment: Amendment) {
        match amendment {
            Amendment::Expect(key, version) => self.expect(&key, version),
            Amendment::Follow(key, version) => {
                self.undo.unverified.remove(&key);
                self.expect(&key, version);
            }
            Amendment::Adopt(key, only) => self.adopt(&key, only),
            Amendment::Retire(key, jumps) => self.retired.entry(key).or_default().extend(jumps),
            Amendment::LeaveOut(gone) => self.leave_out(&gone),
            Amendment::Disown(key) => drop(self.foreign.insert(key)),
            Amendment::Reclaim(key) => drop(self.foreign.remove(&key)),
            Amendment::AssignRule(key, hash, owner) => {
                self.plain_rules.entry(key).or_default().insert(hash, owner);
            }
            Amendment::NoteUnverified { key, before, at } => {
                self.undo.unverified.insert(key, UnverifiedChange { earlier: before, since: at });
            }
            Amendment::Revert(key) => {
                if let Some(change) = self.undo.unverified.remove(&key) {
                    self.expect(&key, change.earlier);
                }
            }
            Amendment::NoteRemoval { key, owner, before, program, at } => {
                let after = self.expected.get(&key).cloned();
                self.undo.note_removal(Removal { owner, key, before, after, program, at });
            }
            Amendment::TakeBackRemovals { owner, program } => self.take_back(owner, program),
            Amendment::Accept { key, owners, only, at } => {
                let earlier = self.expected.get(&key).cloned();
                let layout = self.layouts.get(&key).cloned();
                self.layouts.forget_lost_rules(&key);
                self.adopt(&key, only);
                let object = AcceptedObject { key, owners, earlier, layout, taken: None, at };
                self.undo.accepted.push(object);
            }
            Amendment::UndoAccept(keys) => self.undo_accept(&keys),
        }
    }

    pub(super) fn expect(&mut self, key: &Key, version: Version) {
        let earlier = put(&mut self.expected, key, version.clone());
        let mut totals = std::mem::take(&mut self.totals);
        totals.replace(self, key, earlier.as_deref(), version.as_deref());
        self.totals = totals;
        self.revision += 1;
        self.touched.push(key.clone());
    }

    fn adopt(&mut self, key: &Key, only: Option<OwnerId>) {
        self.retired.remove(key);
        if self.owner_of(key).is_some() || self.expected.contains_key(key) {
            self.expect(key, self.adopted(key, only));
        }
    }

    fn leave_out(&mut self, gone: &HashSet<Key>) {
        if gone.is_empty() {
            return;
        }
        let is_gone = |target: &Key| gone.contains(target);
        let mut versions: Vec<_> = gone.iter().map(|key| (key.clone(), None)).collect();
        for (key, object) in self.expected.iter().filter(|(key, _)| !is_gone(key)) {
            if self.refs(key, &object.items).any(|target| is_gone(&target)) {
                let items = object.items.iter();
                let kept = items.filter_map(|it| self.decoder.without_targets(key, it, &is_gone));
                versions.push((key.clone(), Some(Arc::new(object.with_items(kept.collect())))));
            }
        }
        for (key, version) in versions {
            self.expect(&key, version);
        }
    }

    fn take_back(&mut self, owner: OwnerId, program: u32) {
        for removal in self.undo.take_removals(owner, program) {
            let (now, after) = (self.expected.get(&removal.key), removal.after.as_ref());
            // A shared chain leaves the expected state with its last guarded rule.
            let is_shared = self.owner_of(&removal.key).is_none();
            if now == after || is_shared && now.is_none() && items_of(after).is_empty() {
                self.expect(&removal.key, removal.before);
            }
        }
    }

    fn undo_accept(&mut self, keys: &HashSet<Key>) {
        for object in std::mem::take(&mut self.undo.accepted) {
            if keys.contains(&object.key) {
                self.layouts.set(&object.key, object.layout);
                self.expect(&object.key, object.earlier);
            }
        }
        self.faults.clear();
    }
}
