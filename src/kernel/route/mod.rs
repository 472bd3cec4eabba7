//! What rtnetlink holds: the owners' paths to other nodes, and the addresses on `kube-ipvs0`.

mod addresses;
mod authors;
mod claims;
pub mod links;
mod losses;
mod requests;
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
