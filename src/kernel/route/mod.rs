//! What rtnetlink holds: declared routes and ip rules, and the addresses on `kube-ipvs0`.

mod addresses;
mod authors;
pub mod links;
mod routes;
#[cfg(test)]
mod tests;
pub mod topology;

use std::io;

#[cfg(any(test, fuzzing))]
pub use crate::rules::route::fuzz;
pub use links::link_index;

use super::polled::Polled;
use super::process::ProcessTracker;
use super::store::Store;

pub fn open(processes: ProcessTracker) -> io::Result<Box<dyn Store>> {
    Ok(Polled::boxed(routes::Routes::open(processes)?))
}

pub fn open_addresses(processes: ProcessTracker) -> io::Result<Box<dyn Store>> {
    Ok(Polled::boxed(addresses::Addresses::open(processes)?))
}
