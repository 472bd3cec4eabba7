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
    pub(super) fn prune_empty_endpoint_chains(&mut self, now: Instant) {
        let is_written_once = |key: &Key| {
            let owner = self.rules.owner_of(key).map(|id| &self.policy.owners[id]);
            owner.is_some_and(|owner| covered(&owner.profile.written_once, key))
        };
        let empty = self.rules.expected().iter().filter(|(_, chain)| chain.items.is_empty());
        let empty: HashSet<_> = empty.map(|(key, _)| key.clone()).filter(is_written_once).collect();
        if empty.is_empty() {
            return;
        }
        let mut thinned = Vec::new();
        for (key, object) in self.rules.expected() {
            let is_of_use = |item: &&Item| {
                let mut targets = self.rules.decoder.refs(key, item);
                targets.retain(|target| target.kind == Kind::Chain);
                targets.is_empty() || !targets.iter().all(|target| empty.contains(target))
            };
            let kept: Vec<_> = object.items.iter().filter(is_of_use).cloned().collect();
            if kept.len() < object.items.len() {
                thinned.push((key.clone(), Arc::new(object.with_items(kept))));
            }
        }
        for (key, object) in thinned {
            self.rules.expect(&key, Some(object));
        }
        for key in self.rules.orphans(empty.iter().cloned().collect(), |key| empty.contains(key)) {
            self.rules.expect(&key, None);
        }
        self.settle(None, Outcome::Resolved, now);
    }
}
