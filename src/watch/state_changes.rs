//! A large state as its difference from the last whole one, so that the cost of a save follows
//! the change and not the cluster.

use std::mem::take;

use serde::{Deserialize, Serialize};

use super::state_file::SavedState;
use crate::model::key::Key;
use crate::model::object::{Difference, Object, Ruleset};

/// A state with fewer objects and items than this is as quickly written whole.
const MIN_SIZE: usize = 2000;
/// The state is written whole again once more than one part in this many has changed.
const MAX_CHANGED_PART: usize = 8;

/// The live objects of each store, as a whole state file holds them.
pub struct Base {
    checksum: u64,
    live: Vec<Ruleset>,
    size: usize,
}

/// The content of `state.changes`. The order of the fields is the format.
#[derive(Serialize, Deserialize)]
pub struct Changes {
    base_checksum: u64,
    /// For each store, the base's objects that are gone.
    removed: Vec<Vec<Key>>,
    /// Whole, but for the live objects that are as in the base.
    state: SavedState,
}

impl Base {
    /// Takes the live objects out of a state that has just been written with this checksum.
    pub fn new(state: &mut SavedState, checksum: u64) -> Self {
        let live: Vec<_> = state.stores.iter_mut().map(|it| take(it.guard.live_mut())).collect();
        let size = live.iter().flat_map(Ruleset::values).map(|object| size(object)).sum();
        Self { checksum, live, size }
    }

    /// Takes `state`, unless it is better written whole.
    pub fn changes(&self, state: &mut SavedState) -> Option<Changes> {
        let (mut changed, mut removed, mut changed_size) = (Vec::new(), Vec::new(), 0);
        for (store, base) in state.stores.iter_mut().zip(&self.live) {
            let (mut written, mut gone) = (Ruleset::default(), Vec::new());
            for Difference { key, old, new } in store.guard.live_mut().differences(base) {
                // The base keeps removed objects in memory, so they count too.
                changed_size += new.or(old).map_or(0, |object| size(object));
                if changed_size > self.size / MAX_CHANGED_PART {
                    return None;
                }
                match new {
                    Some(object) => drop(written.insert(key.clone(), object.clone())),
                    None => gone.push(key.clone()),
                }
            }
            changed.push(written);
            removed.push(gone);
        }
        if self.size < MIN_SIZE {
            return None;
        }
        for (store, written) in state.stores.iter_mut().zip(changed) {
            *store.guard.live_mut() = written;
        }
        Some(Changes { base_checksum: self.checksum, removed, state: take(state) })
    }
}

impl Changes {
    /// Brings a whole state up to date, if it is the one that these changes were made from.
    pub fn apply(mut self, base: &mut SavedState, checksum: u64) {
        if checksum != self.base_checksum {
            return;
        }
        let earlier = Base::new(base, checksum).live.into_iter().zip(self.removed);
        for (store, (mut live, removed)) in self.state.stores.iter_mut().zip(earlier) {
            for key in &removed {
                live.remove(key);
            }
            live.extend(take(store.guard.live_mut()));
            *store.guard.live_mut() = live;
        }
        *base = self.state;
    }
}

fn size(object: &Object) -> usize {
    1 + object.items.len()
}
