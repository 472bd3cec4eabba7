//! `nfmend accept`, which makes the live state the expected one, and the way back from it.

use std::time::Instant;

use super::Guard;
use super::faults::fingerprint;
use super::fights::Fights;
use super::ruleset_state::OwnerId;
use crate::model::incident::Outcome;
use crate::model::key::Key;
use crate::model::object::{Version, put};
use crate::model::update::{Update, Writer};

/// One object of the last `accept`.
pub struct AcceptedObject {
    pub key: Key,
    pub owners: Vec<OwnerId>,
    pub earlier: Version,
    /// For a shared chain, the places of its jumps.
    layout: Version,
    /// The fingerprint of what became expected.
    taken: u64,
    at: Instant,
}

impl Guard {
    /// The drifted objects that an `accept` would take: one owner's, or all.
    pub fn acceptable(&self, owner: Option<&str>) -> Vec<Key> {
        match owner.map(|name| self.owner_named(name)) {
            None => self.drift.keys(),
            Some(owner) => owner.map(|id| self.drift.keys_of(id)).unwrap_or_default(),
        }
    }

    pub(super) fn accept(&mut self, owner: Option<&str>, now: Instant) {
        let (only, mut accepted) = (owner.and_then(|name| self.owner_named(name)), Vec::new());
        for key in self.acceptable(owner) {
            let owners =
                self.drift.drifted.get(&key).map(|it| it.owners.clone()).unwrap_or_default();
            let (earlier, layout) =
                (self.rules.expected().get(&key).cloned(), self.rules.layouts.get(&key).cloned());
            self.rules.lost_predecessors.remove(&key);
            self.rules.adopt(&key, only);
            accepted.push(AcceptedObject { key, owners, earlier, layout, taken: 0, at: now });
        }
        self.adopt_foreign(|guard, id, _| {
            guard.policy.owners[id].is_pinned() && (owner.is_none() || only == Some(id))
        });
        self.update_drift(None, Outcome::Accepted, now);
        for object in &mut accepted {
            object.taken = fingerprint(&object.key, self.rules.expected().get(&object.key));
        }
        self.accepted.extend(accepted);
        if owner.is_none() || only == self.proxy() {
            self.unverified.clear();
            self.fights = Fights::default();
        }
    }

    /// Whether an object of the last `accept` can be expected as before. What an owner has written
    /// since then stands. Only kube-proxy's earlier rules can be checked for being out of date.
    fn can_take_back(&self, object: &AcceptedObject) -> bool {
        fingerprint(&object.key, self.rules.expected().get(&object.key)) == object.taken
            && object
                .owners
                .iter()
                .all(|&id| Some(id) == self.proxy() || !self.has_written_since(id, object))
    }

    fn has_written_since(&self, owner: OwnerId, object: &AcceptedObject) -> bool {
        self.owner_states[owner].last_write.is_some_and(|written| written > object.at)
    }

    /// How many objects `Input::UndoAccept` would take back.
    pub fn undoable(&self) -> usize {
        self.accepted.iter().filter(|object| self.can_take_back(object)).count()
    }

    pub(super) fn undo_accept(&mut self, now: Instant) {
        let mut objects = std::mem::take(&mut self.accepted);
        objects.retain(|object| self.can_take_back(object));
        let mut maybe_stale = Vec::new();
        for object in objects {
            if object.owners.iter().any(|&id| self.has_written_since(id, &object)) {
                maybe_stale.push(object.key.clone());
            }
            put(&mut self.rules.layouts, &object.key, object.layout);
            self.rules.expect(&object.key, object.earlier);
        }
        self.faults.clear();
        self.update_drift(
            Some(&Update::unexplained(Writer::Unknown(None), now)),
            Outcome::Resolved,
            now,
        );
        self.drift.mark_maybe_stale(&maybe_stale, now);
        self.measure_loss(now);
    }

    /// kube-proxy's objects as they were before an `accept` that it has not synced over.
    pub fn before_accept(&self) -> impl Iterator<Item = (&Key, &Version)> {
        let is_proxys = |object: &&AcceptedObject| {
            let proxy = self.proxy().filter(|id| object.owners.contains(id));
            proxy.is_some_and(|id| self.owner_states[id].last_sync.is_none_or(|at| at <= object.at))
        };
        self.accepted.iter().filter(is_proxys).map(|object| (&object.key, &object.earlier))
    }
}
