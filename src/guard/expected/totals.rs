//! Each owner's counts and fingerprint, kept up to date one object at a time.

use std::collections::BTreeMap;

use super::Rulesets;
use crate::guard::roster::OwnerId;
use crate::model::HashMap;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::Object;

/// One owner's counts and rolled-up fingerprint on one back end.
#[derive(Clone, Default)]
pub struct OwnerTotals {
    pub fingerprint: u64,
    pub counts: BTreeMap<&'static str, isize>,
}

/// The totals of each owner on each back end.
#[derive(Clone, Default)]
pub struct Totals(HashMap<(OwnerId, Backend), OwnerTotals>);

impl Totals {
    pub fn of(&self, owner: OwnerId, backend: Backend) -> OwnerTotals {
        self.0.get(&(owner, backend)).cloned().unwrap_or_default()
    }

    pub fn has_objects(&self, owner: OwnerId) -> bool {
        self.0.keys().any(|&(id, backend)| id == owner && self.has_objects_on(id, backend))
    }

    pub fn has_objects_on(&self, owner: OwnerId, backend: Backend) -> bool {
        self.0.get(&(owner, backend)).is_some_and(|it| it.counts.values().any(|&n| n > 0))
    }

    /// How many chains an owner is expected to have.
    pub fn chains_of(&self, owner: OwnerId) -> usize {
        let own = self.0.iter().filter(|((id, _), _)| *id == owner);
        let chains = own.filter_map(|(_, total)| total.counts.get(Kind::Chain.label()));
        chains.sum::<isize>().unsigned_abs()
    }

    /// Counts the `new` version of an object in place of the `old` one.
    pub fn replace(
        &mut self,
        rules: &Rulesets,
        key: &Key,
        old: Option<&Object>,
        new: Option<&Object>,
    ) {
        old.into_iter().for_each(|object| self.count(rules, key, object, -1));
        new.into_iter().for_each(|object| self.count(rules, key, object, 1));
    }

    fn count(&mut self, rules: &Rulesets, key: &Key, object: &Object, sign: isize) {
        if let Some(owner) = rules.owner_of(key) {
            let total = self.0.entry((owner, key.scope.backend)).or_default();
            total.add(object.fingerprint(key), key.kind.label(), 1, sign);
            let label = if key.kind.is_ordered() { "rule" } else { "element" };
            return total.add(0, label, object.items.len(), sign);
        }
        let mut by_owner: BTreeMap<OwnerId, Object> = BTreeMap::new();
        for item in &object.items {
            if let Some(owner) = rules.jump_owner(key, item) {
                by_owner.entry(owner).or_default().items.push(item.clone());
            }
        }
        for (owner, jumps) in by_owner {
            let total = self.0.entry((owner, key.scope.backend)).or_default();
            total.add(jumps.fingerprint(key), "jump", jumps.items.len(), sign);
        }
    }
}

impl OwnerTotals {
    fn add(&mut self, fingerprint: u64, label: &'static str, count: usize, sign: isize) {
        self.fingerprint = self.fingerprint.wrapping_add(fingerprint.wrapping_mul(sign as u64));
        *self.counts.entry(label).or_default() += sign * count as isize;
    }
}
