//! A large state as its difference from the last whole one, so that the cost of a save follows
//! the change and not the cluster.

use std::mem::take;

use serde::{Deserialize, Serialize};

use super::state_file::SavedState;
use crate::model::key::Key;
use crate::model::object::{Object, Ruleset};

/// A state with fewer objects and items than this is as quickly written whole.
const MIN_SIZE: usize = 2000;
/// The state is written whole again once more than one part in this many has changed.
const MAX_CHANGED_PART: usize = 8;

/// The live objects of each store, as a whole state file holds them.
pub struct Base {
    checksum: u64,
    live: Vec<Ruleset>,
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
        let live = state.stores.iter_mut().map(|store| store.guard.live_mut().drain(..).collect());
        Self { checksum, live: live.collect() }
    }

    /// Takes `state`, unless it is better written whole.
    pub fn changes(&self, state: &mut SavedState) -> Option<Changes> {
        let (mut total_size, mut changed_size) = (0, 0);
        let (mut changed, mut removed) = (Vec::new(), Vec::new());
        for (store, base) in state.stores.iter_mut().zip(&self.live) {
            let (mut differing, mut unseen) = (Vec::new(), base.clone());
            for (key, object) in store.guard.live_mut().iter() {
                total_size += size(object);
                if unseen.remove(key).as_ref() != Some(object) {
                    changed_size += size(object);
                    differing.push((key.clone(), object.clone()));
                }
            }
            // The base keeps removed objects in memory.
            changed_size += unseen.values().map(|object| size(object)).sum::<usize>();
            changed.push(differing);
            removed.push(unseen.into_keys().collect());
        }
        if total_size < MIN_SIZE || changed_size > total_size / MAX_CHANGED_PART {
            return None;
        }
        for (store, differing) in state.stores.iter_mut().zip(changed) {
            *store.guard.live_mut() = differing;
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
            *store.guard.live_mut() = live.into_iter().collect();
        }
        *base = self.state;
    }
}

fn size(object: &Object) -> usize {
    1 + object.items.len()
}
