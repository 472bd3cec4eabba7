//! What a judge returns: a reason, and what is to follow from it.

use std::time::Instant;

use super::change::Change;
use super::roster::OwnerId;
use crate::model::HashSet;
use crate::model::key::Key;
use crate::model::object::{Item, Version};
use crate::model::reason::Reason;

/// One decision. Rulings take effect in the order in which a judge gives them.
pub struct Ruling<'a> {
    pub reason: Reason,
    /// The objects that the log and the incident name. A step that only completes an earlier
    /// ruling names none.
    pub keys: Vec<Key>,
    pub effect: Effect<'a>,
}

pub enum Effect<'a> {
    /// The expected state stays, so whatever differs from it is drift.
    None,
    /// These changes count as the owner's own. `judge::follow` says what they mean.
    Follow(OwnerId, Vec<&'a Change>),
    Amend(Vec<Amendment>),
    /// The expected versions of the named objects may be stale, and are not to be replayed as is.
    MaybeStale,
    /// kube-proxy is to write everything again, for this reason.
    Resync(&'static str),
}

/// One write to the expected state.
pub enum Amendment {
    Expect(Key, Version),
    /// Expect what an owner wrote, which also ends any doubt about the object.
    Follow(Key, Version),
    /// Expect the object as it is live. In a shared chain, an owner limits that to its own jumps.
    Adopt(Key, Option<OwnerId>),
    /// Take these jumps out of a shared chain.
    Retire(Key, Vec<Item>),
    /// Stop expecting these chains. A rule that picks among several keeps the others.
    LeaveOut(HashSet<Key>),
    /// The object is another program's, though an owner claims its name.
    Disown(Key),
    /// The object is its claimant's again.
    Reclaim(Key),
    /// The rule with this fingerprint in a shared chain is the owner's, though it jumps nowhere.
    AssignRule(Key, u64, OwnerId),
    /// Note that an object was `before` until a write of unknown origin, which the API may refute.
    NoteUnverified {
        key: Key,
        before: Version,
        at: Instant,
    },
    /// Go back to what was expected before that write.
    Revert(Key),
    /// Note that an object was `before` until a program removed from it, which may begin a wipe.
    NoteRemoval {
        key: Key,
        owner: OwnerId,
        before: Version,
        program: u32,
        at: Instant,
    },
    /// Expect again what that program has just removed, unless someone has changed it since.
    TakeBackRemovals {
        owner: OwnerId,
        program: u32,
    },
    /// Like `Adopt`, for an object that has drifted for `owners`, and with a way back.
    Accept {
        key: Key,
        owners: Vec<OwnerId>,
        only: Option<OwnerId>,
        at: Instant,
    },
    /// Take that way back for these objects, and forget it for the rest.
    UndoAccept(HashSet<Key>),
}

impl<'a> Ruling<'a> {
    pub fn new(reason: Reason, keys: Vec<Key>, effect: Effect<'a>) -> Self {
        Self { reason, keys, effect }
    }

    /// Gives a reason for changes, and leaves the expected state as it is.
    pub fn stand(reason: Reason, changes: &[&Change]) -> Self {
        Self::new(reason, keys_of(changes), Effect::None)
    }

    pub fn follow(reason: Reason, owner: OwnerId, changes: &[&'a Change]) -> Self {
        Self::new(reason, keys_of(changes), Effect::Follow(owner, changes.to_vec()))
    }

    /// Expects new versions, and names their objects.
    pub fn expect(reason: Reason, versions: Vec<(Key, Version)>) -> Self {
        let keys = versions.iter().map(|(key, _)| key.clone()).collect();
        let amendments = versions.into_iter().map(|(key, version)| Amendment::Expect(key, version));
        Self::amend(reason, amendments).naming(keys)
    }

    /// Amends the expected state, and names no object.
    pub fn amend(reason: Reason, amendments: impl IntoIterator<Item = Amendment>) -> Self {
        Self::new(reason, Vec::new(), Effect::Amend(amendments.into_iter().collect()))
    }

    pub fn resync(reason: Reason, why: &'static str) -> Self {
        Self::new(reason, Vec::new(), Effect::Resync(why))
    }

    pub fn naming(self, keys: Vec<Key>) -> Self {
        Self { keys, ..self }
    }
}

pub fn keys_of(changes: &[&Change]) -> Vec<Key> {
    changes.iter().map(|change| change.key.clone()).collect()
}
