//! Whose a new object is. A name alone never makes it an owner's: other programs choose names
//! like kube-proxy's, and undoing their writes would break them.

use super::Guard;
use super::change::Change;
use super::observe::Role;
use super::ruleset_state::OwnerId;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::items_of;
use crate::model::owner::covered;
use crate::model::reason::Reason;

impl Guard {
    /// Settles the owner of each changed object, and adds a change for each object that an
    /// owner's write has taken over without changing it.
    pub(super) fn assign_owners(&mut self, changes: &mut Vec<Change>, roles: &[Role]) {
        // A table's owner decides for what is in it.
        changes.sort_by_key(|change| change.key.kind != Kind::Table);
        let mut taken = Vec::new();
        let mut disowned = Vec::new();
        for change in changes.iter() {
            let Some(claimant) = change.owner.or_else(|| self.rules.claimant(&change.key)) else {
                continue;
            };
            let role = roles[claimant];
            if self.rules.is_foreign(&change.key) {
                if self.takes_over(claimant, role, change) {
                    taken.push(change.key.clone());
                }
            } else if self.is_new(change) && !self.is_owners_creation(claimant, role, &change.key) {
                self.rules.disown(&change.key);
                disowned.push(change.key.clone());
            }
        }
        if !self.rules.has_foreign() {
            return;
        }
        taken.extend(self.foreign_targets(changes, &taken, roles));
        let mut taken = self.take_over(taken);
        self.decide(Reason::NotTheOwners, disowned.iter().filter(|key| !taken.contains(key)));
        for change in changes.iter_mut() {
            change.owner = self.rules.owner_of(&change.key);
            taken.remove(&change.key);
            if change.new.is_none() {
                self.rules.forget_foreign(&change.key);
            }
        }
        for key in taken {
            let (owner, new) = (self.rules.owner_of(&key), self.rules.live.get(&key).cloned());
            changes.push(Change { key, owner, old: None, new, reborn: false });
        }
    }

    fn is_new(&self, change: &Change) -> bool {
        change.old.is_none()
            && !self.rules.expected().contains_key(&change.key)
            && !self.drift.holds(&change.key)
    }

    fn is_owners_creation(&self, owner: OwnerId, role: Role, key: &Key) -> bool {
        let table = key.scope.table_key();
        if key.kind != Kind::Table && self.rules.claimant(&table) == Some(owner) {
            return !self.rules.is_foreign(&table);
        }
        match role {
            Role::Owner => true,
            Role::Unknown => self.has_exact_name(owner, key),
            Role::Foreign => self.policy.owners[owner].claims_all_of(key.scope.backend),
        }
    }

    /// Whether a write makes someone else's object the claimant's.
    fn takes_over(&self, owner: OwnerId, role: Role, change: &Change) -> bool {
        let profile = &self.policy.owners[owner].profile;
        match role {
            Role::Owner => change.new.is_some(),
            Role::Unknown => change.is_refill() && profile.is_sync_marker(&change.key),
            Role::Foreign => false,
        }
    }

    /// Whether the owner is known to give this very name.
    pub(super) fn has_exact_name(&self, owner: OwnerId, key: &Key) -> bool {
        let profile = &self.policy.owners[owner].profile;
        if profile.exact_names.is_empty() || covered(&profile.exact_names, key) {
            return true;
        }
        // EdgeMesh uses the names of kube-proxy's userspace mode, beside a kube-proxy in another.
        covered(&profile.edited, key)
            && self.owner_states[owner].seen
            && !self.rules.live.keys().any(|other| profile.is_sync_marker(other))
    }

    /// The foreign objects that an owner's changed rules lead to. After a foreign write, only
    /// those that it made in the same commit count, as when an old backup is restored.
    fn foreign_targets(&self, changes: &[Change], taken: &[Key], roles: &[Role]) -> Vec<Key> {
        let created: HashSet<_> =
            changes.iter().filter(|change| change.old.is_none()).map(|it| &it.key).collect();
        let owned = changes.iter().filter(|change| self.rules.owner_of(&change.key).is_some());
        let mut waiting: Vec<_> = owned.map(|it| &it.key).chain(taken).cloned().collect();
        let mut found = HashSet::default();
        while let Some(key) = waiting.pop() {
            let Some(owner) = self.rules.claimant(&key) else { continue };
            for target in self.rules.refs(&key, items_of(self.rules.live.get(&key))) {
                if self.rules.is_foreign(&target)
                    && self.rules.claimant(&target) == Some(owner)
                    && (roles[owner] != Role::Foreign
                        || created.contains(&target)
                        || self.is_restore_only(owner))
                    && found.insert(target.clone())
                {
                    waiting.push(target);
                }
            }
        }
        found.into_iter().collect()
    }

    /// Makes foreign objects their claimants', with the rest of any claimed table that holds them.
    /// Returns all that it took.
    pub(super) fn take_over(&mut self, keys: Vec<Key>) -> HashSet<Key> {
        let tables: HashSet<_> = keys
            .iter()
            .map(|key| key.scope.table_key())
            .filter(|table| self.rules.is_foreign(table))
            .collect();
        let mut taken: HashSet<_> = keys.into_iter().collect();
        if !tables.is_empty() {
            let inside = self.rules.foreign().filter(|key| tables.contains(&key.scope.table_key()));
            taken.extend(inside.cloned());
        }
        self.rules.reclaim(&taken);
        taken
    }

    /// Takes over the foreign objects that `wanted` picks, and expects them as they are.
    pub(super) fn adopt_foreign(&mut self, wanted: impl Fn(&Self, OwnerId, &Key) -> bool) {
        let is_wanted =
            |key: &&Key| self.rules.claimant(key).is_some_and(|owner| wanted(self, owner, key));
        let keys = self.rules.foreign().filter(is_wanted).cloned().collect();
        for key in self.take_over(keys) {
            self.rules.adopt(&key, None);
        }
    }
}
