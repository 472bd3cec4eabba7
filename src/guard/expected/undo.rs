//! The ways back from writes that were followed on trust: those of unknown origin, removals that
//! may have begun a wipe, and the last `nfmend accept`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::guard::roster::OwnerId;
use crate::model::HashMap;
use crate::model::key::Key;
use crate::model::object::{Item, Ruleset, Version, items_of};

/// A write that the API has not contradicted by then stands.
const MAX_UNVERIFIED: Duration = Duration::from_secs(60);
/// A route for each node of the largest cluster, in both families.
const MAX_REMOVALS: usize = 10_000;
/// A wipe's steps come within this time of each other.
const MAX_REMOVAL_AGE: Duration = Duration::from_secs(2);

/// A write that was followed without knowing its writer.
#[derive(Clone)]
pub struct UnverifiedChange {
    /// What was expected before it.
    pub earlier: Version,
    pub since: Instant,
}

/// What was expected of an object before and after a removal was followed.
pub(super) struct Removal {
    pub owner: OwnerId,
    pub key: Key,
    pub before: Version,
    pub after: Version,
    pub program: u32,
    pub at: Instant,
}

/// One object of the last `accept`.
pub struct AcceptedObject {
    pub key: Key,
    pub owners: Vec<OwnerId>,
    pub earlier: Version,
    /// For a shared chain, the places of its jumps.
    pub layout: Version,
    /// The fingerprint of what became expected, once that has been settled.
    pub taken: Option<u64>,
    pub at: Instant,
}

#[derive(Default)]
pub struct UndoLog {
    pub(super) unverified: HashMap<Key, UnverifiedChange>,
    pub(super) removals: VecDeque<Removal>,
    pub(super) accepted: Vec<AcceptedObject>,
}

impl UndoLog {
    pub fn unverified(&self) -> &HashMap<Key, UnverifiedChange> {
        &self.unverified
    }

    pub fn accepted(&self) -> &[AcceptedObject] {
        &self.accepted
    }

    /// The items that an undo could bring back to an object.
    pub(super) fn items_of(&self, key: &Key) -> impl Iterator<Item = &Item> {
        let accepted = self.accepted.iter().filter(|it| it.key == *key).map(|it| &it.earlier);
        let removed = self.removals.iter().filter(|it| it.key == *key).map(|it| &it.before);
        accepted.chain(removed).flat_map(|version| items_of(version.as_ref()))
    }

    pub(super) fn note_removal(&mut self, removal: Removal) {
        self.removals.push_back(removal);
        if self.removals.len() > MAX_REMOVALS {
            self.removals.pop_front();
        }
    }

    /// Takes out one program's removals from an owner, the latest first.
    pub(super) fn take_removals(&mut self, owner: OwnerId, program: u32) -> Vec<Removal> {
        let (taken, rest): (VecDeque<_>, _) =
            self.removals.drain(..).partition(|it| (it.owner, it.program) == (owner, program));
        self.removals = rest;
        taken.into_iter().rev().collect()
    }

    /// Notes what became of the objects that have just been accepted, which are the last ones.
    pub(super) fn seal_accept(&mut self, expected: &Ruleset) {
        for object in self.accepted.iter_mut().rev().take_while(|it| it.taken.is_none()) {
            let version = expected.get(&object.key);
            object.taken = Some(version.map_or(0, |it| it.fingerprint(&object.key)));
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.unverified.retain(|_, change| now < change.since + MAX_UNVERIFIED);
        self.removals.retain(|removal| now < removal.at + MAX_REMOVAL_AGE);
    }
}
