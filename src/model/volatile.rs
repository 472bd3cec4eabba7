//! The elements of sets in which they come and go without a commit: those with timeouts, and
//! those that rules add to. They are no part of an `Object`, so they never drift. A store keeps
//! them only to put them back with their set.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::key::Key;

/// A clone shares the sets.
pub type VolatileSets = BTreeMap<Key, Arc<VolatileSet>>;

/// What one set was last known to hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolatileSet {
    /// The set's declaration. The elements may not fit another.
    pub attrs: Arc<[u8]>,
    /// By the hash of their key.
    pub elements: BTreeMap<u64, VolatileElement>,
    /// It held more elements than there was room for.
    pub is_partial: bool,
}

/// One element, or one range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolatileElement {
    /// What the back end replays, without the times.
    pub body: Box<[u8]>,
    /// Where a range takes two elements, the one that ends it.
    pub end: Option<Box<[u8]>>,
    /// Its own timeout in milliseconds, where it does not take the set's.
    pub timeout: Option<u64>,
    /// In milliseconds of `CLOCK_MONOTONIC`, which holds for as long as a saved state does.
    pub expires_at: Option<u64>,
}
