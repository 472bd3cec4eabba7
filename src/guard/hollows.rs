//! Clears the way for a resync: even at its start, kube-proxy takes an endpoint's chain that exists
//! for one that is whole.

use std::sync::Arc;
use std::time::Instant;

use super::Guard;
use crate::model::HashSet;
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind};
use crate::model::object::Item;
use crate::model::owner::covered;

impl Guard {
    /// Gives up the empty chains that their owner would not fill again, with the rules that lead
    /// nowhere else. One that shares a rule with a working chain stays, as that rule carries traffic.
    pub(super) fn drop_hollows(&mut self, now: Instant) {
        let is_written_once = |key: &Key| {
            let owner = self.book.owner_of(key).map(|id| &self.policy.owners[id]);
            owner.is_some_and(|owner| covered(&owner.habits.written_once, key))
        };
        let empty = self.book.expected().iter().filter(|(_, chain)| chain.items.is_empty());
        let hollows: HashSet<_> =
            empty.map(|(key, _)| key.clone()).filter(is_written_once).collect();
        if hollows.is_empty() {
            return;
        }
        let mut thinned = Vec::new();
        for (key, object) in self.book.expected() {
            let is_of_use = |item: &&Item| {
                let mut targets = self.book.lens.refs(key, item);
                targets.retain(|target| target.kind == Kind::Chain);
                targets.is_empty() || !targets.iter().all(|target| hollows.contains(target))
            };
            let kept: Vec<_> = object.items.iter().filter(is_of_use).cloned().collect();
            if kept.len() < object.items.len() {
                thinned.push((key.clone(), Arc::new(object.with_items(kept))));
            }
        }
        for (key, object) in thinned {
            self.book.expect(&key, Some(object));
        }
        for key in self.book.orphans(hollows.iter().cloned().collect(), |key| hollows.contains(key))
        {
            self.book.expect(&key, None);
        }
        self.settle(None, Outcome::Resolved, now);
    }
}
