//! iptables-legacy, IPv4 and IPv6.
//!
//! The kernel holds each table as one blob, replaces it whole and tells nobody. Three things
//! stand in for events: a writer closing the lock file, a poll of each table's shape, and a full
//! read, paced by its cost, for edits of equal size by writers that skip the lock.

mod blame;
mod command;
mod lock;
mod repair;
mod socket;
mod split;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod waiter;

use std::io;
use std::path::PathBuf;

pub use crate::rules::legacy::LegacyDecoder;
#[cfg(any(test, fuzzing))]
pub use crate::rules::legacy::fuzz;

use super::process::ProcessTracker;
use super::store::Store;
use crate::model::key::{Backend, Family, Scope};
use crate::model::object::{Ruleset, put};

pub fn open(processes: ProcessTracker) -> io::Result<Box<dyn Store>> {
    let lock = std::env::var_os("XTABLES_LOCKFILE").filter(|path| !path.is_empty());
    open_with_lock(lock.map_or_else(|| "/run/xtables.lock".into(), PathBuf::from), processes)
}

pub(super) fn open_with_lock(
    lock: PathBuf,
    processes: ProcessTracker,
) -> io::Result<Box<dyn Store>> {
    Ok(Box::new(store::Legacy::new(lock, processes)?))
}

/// Every legacy table that exists.
pub fn read() -> io::Result<Ruleset> {
    let mut rules = Ruleset::default();
    for scope in scopes()? {
        let socket = socket::TableSocket::open(&scope)?;
        for (key, version) in table::changes(&scope, &socket, &socket.read()?, &rules)? {
            put(&mut rules, &key, version);
        }
    }
    Ok(rules)
}

fn scopes() -> io::Result<Vec<Scope>> {
    let mut scopes = Vec::new();
    for family in [Family::Ipv4, Family::Ipv6] {
        let names = socket::table_names(family)?.into_iter();
        scopes.extend(names.map(|name| Scope::new(Backend::IptablesLegacy, family, name)));
    }
    Ok(scopes)
}
