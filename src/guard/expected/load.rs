//! Saves the rulesets, and builds them again from what was saved, under the present claims.

use std::sync::Arc;

use super::Rulesets;
use crate::guard::change::Change;
use crate::guard::jumps;
use crate::guard::roster::{OwnerId, Roster};
use crate::guard::saved::{Saved, SavedDrift};
use crate::model::key::Key;
use crate::model::object::{Object, Version, items_of};

fn shared(entry: (&Key, &Arc<Object>)) -> (Key, Arc<Object>) {
    (entry.0.clone(), entry.1.clone())
}

impl Rulesets {
    /// Cheap: it shares the objects.
    pub fn save(&self, saved: &mut Saved) {
        saved.rules.live = self.live.clone();
        let tables = self.expected.tables().filter(|(key, _)| self.owner_of(key).is_none());
        saved.rules.patterns = self.layouts.iter().chain(tables).map(shared).collect();
        for (key, chain) in self.live.base_chains().filter(|(key, _)| self.owner_of(key).is_none())
        {
            let guarded = items_of(self.expected.get(key));
            for rule in &chain.items {
                if !jumps::contains(guarded, rule) && self.jump_owner(key, rule).is_some() {
                    saved.rules.foreign_jumps.insert((key.clone(), rule.hash));
                }
            }
        }
        saved.foreign = Some(self.foreign.iter().cloned().collect());
        saved.faults.clone_from(&self.faults);
        for (key, owners) in &self.plain_rules {
            for (&hash, &owner) in owners {
                saved.plain_rules.push((key.clone(), hash, self.roster[owner].name.clone()));
            }
        }
    }

    /// Starts afresh under other claims, with nothing but the undo log. `load_live` comes next.
    pub fn reconfigure(&mut self, roster: Arc<Roster>) {
        let earlier = std::mem::replace(self, Self::new(self.decoder, roster));
        (self.revision, self.undo) = (earlier.revision, earlier.undo);
        self.undo.unverified.clear();
    }

    /// The first half of loading. Returns the objects as changes, for their owners to be settled.
    pub fn load_live(&mut self, saved: &Saved) -> Vec<Change> {
        self.revision += 1;
        self.faults.clone_from(&saved.faults);
        let live = saved.rules.live.iter().map(|(key, object)| (key.clone(), Some(object.clone())));
        let objects = self.record(live.collect());
        // Whoever claims a name later takes its object as it finds it.
        let claimed =
            saved.foreign.iter().flatten().filter(|key| self.roster.claimant(key).is_some());
        self.foreign.extend(claimed.cloned());
        for (key, hash, name) in &saved.plain_rules {
            let Some(owner) = self.roster.named(name) else { continue };
            // A declared owner's rules are those that its patterns match now.
            if self.roster[owner].is_detected
                || saved.rules.drifted.iter().any(|it| it.key == *key)
                || self.undo.accepted.iter().any(|it| it.key == *key)
            {
                self.plain_rules.entry(key.clone()).or_default().insert(*hash, owner);
            }
        }
        objects
    }

    /// The second half: whatever is claimed is expected as it was live, but for the saved drift.
    pub fn load_expected(&mut self, saved: &Saved) {
        for (key, pattern) in &saved.rules.patterns {
            if pattern.is_base_chain {
                self.layouts.set(key, Some(pattern.clone()));
            } else if self.owner_of(key).is_none() {
                self.expect(key, Some(pattern.clone()));
            }
        }
        for (key, object) in &saved.rules.live {
            if let Some(guarded) = self.guarded_part(key, object, saved)
                && !self.is_foreign(key)
            {
                self.expect(key, Some(guarded));
            }
        }
        for SavedDrift { key, expected, .. } in &saved.rules.drifted {
            self.expect(key, expected.as_ref().and_then(|it| self.guarded_part(key, it, saved)));
        }
        // What the claims now give to someone else, or to nobody, cannot be taken back.
        let mut undo = std::mem::take(&mut self.undo);
        undo.accepted.retain(|it| self.may_hold(&it.key, &it.earlier, &it.owners));
        undo.removals.retain(|it| self.may_hold(&it.key, &it.before, &[it.owner]));
        self.undo = undo;
    }

    /// All of an owned object, and of a shared chain the jumps that an owner wrote.
    fn guarded_part(&self, key: &Key, object: &Arc<Object>, saved: &Saved) -> Version {
        if self.owner_of(key).is_some() {
            return Some(object.clone());
        }
        if !object.is_base_chain {
            return None;
        }
        let mut jumps = object.items.clone();
        jumps.retain(|rule| {
            self.jump_owner(key, rule).is_some()
                && !saved.rules.foreign_jumps.contains(&(key.clone(), rule.hash))
        });
        Some(Arc::new(object.with_items(jumps)))
    }

    /// Whether the present claims let `version` be expected for one of `owners`.
    fn may_hold(&self, key: &Key, version: &Version, owners: &[OwnerId]) -> bool {
        match self.owner_of(key) {
            Some(owner) => owners.contains(&owner),
            None => version.as_ref().is_some_and(|chain| {
                chain.is_base_chain
                    && chain.items.iter().all(|rule| self.jump_owner(key, rule).is_some())
            }),
        }
    }
}
