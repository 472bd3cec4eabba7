//! The vocabulary that every other module shares. No I/O.

pub mod diff;
pub mod incident;
pub mod key;
pub mod lens;
pub mod object;
pub mod owner;
pub mod service;
pub mod status;
pub mod update;

pub type HashMap<K, V> = foldhash::HashMap<K, V>;
pub type HashSet<T> = foldhash::HashSet<T>;
