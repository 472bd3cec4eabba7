//! A guard's memory, across a restart or a change of owners. Each part fills in its own share.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::key::{Backend, Family, Key};
use crate::model::object::{Object, Ruleset, Version};

/// A guard's part of the state file. The order of the fields in these types is the format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub(super) rules: SavedRules,
    /// Other programs' objects with claimed names. Format version 1 did not tell them apart.
    pub(super) foreign: Option<Vec<Key>>,
    /// What was restored for an absent owner: its name, and each object as the repair found it.
    pub(super) restored: Vec<(String, Key, Version)>,
    /// Objects that break Services, each with the fingerprint of the version that does.
    pub(super) faults: Vec<(Key, u64)>,
    /// Plain rules in shared chains: the chain, the fingerprint and the owner's name.
    pub(super) plain_rules: Vec<(Key, u64, String)>,
}

impl Saved {
    /// The live objects, which are nearly all of it.
    pub fn live_mut(&mut self) -> &mut Ruleset {
        &mut self.rules.live
    }
}

impl From<SavedRules> for Saved {
    fn from(rules: SavedRules) -> Self {
        Self { rules, ..Self::default() }
    }
}

/// The live state and the exceptions to it: whatever else in it is claimed is as expected.
/// This is all that format version 1 held.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedRules {
    pub(super) live: Ruleset,
    pub(super) drifted: Vec<SavedDrift>,
    /// Shared tables and chains as they last were in sync.
    pub(super) patterns: Vec<(Key, Arc<Object>)>,
    /// Fingerprints of other people's jumps to guarded chains.
    pub(super) foreign_jumps: BTreeSet<(Key, u64)>,
    pub(super) owners: Vec<SavedOwner>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedDrift {
    pub key: Key,
    pub expected: Version,
    pub maybe_stale: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedOwner {
    pub name: String,
    pub seen: bool,
    pub mid_sync: BTreeSet<(Backend, Family)>,
}
