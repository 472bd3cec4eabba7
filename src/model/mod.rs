//! The vocabulary that every other module shares. No I/O.

#![forbid(unsafe_code)]

pub mod decoder;
pub mod diff;
pub mod flows;
pub mod graph;
pub mod incident;
pub mod key;
pub mod object;
pub mod obstacle;
pub mod owner;
pub mod probe;
pub mod reason;
pub mod record;
pub mod redact;
mod ruleset;
pub mod service;
pub mod status;
pub mod topology;
pub mod traffic;
pub mod update;
pub mod volatile;
pub mod who;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(not(test))]
type Hasher = foldhash::fast::RandomState;
/// Tests iterate in a fixed order, so that a seed fixes a whole run of the model test.
#[cfg(test)]
type Hasher = foldhash::fast::FixedState;

pub type HashMap<K, V> = std::collections::HashMap<K, V, Hasher>;
pub type HashSet<T> = std::collections::HashSet<T, Hasher>;

/// A panic on any thread ends the daemon, so a poisoned lock is never used for long.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
