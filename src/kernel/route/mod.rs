//! What rtnetlink holds: declared routes and ip rules, and the addresses on `kube-ipvs0`.

mod addresses;
mod authors;
mod codec;
mod lens;
mod links;
mod routes;
#[cfg(test)]
mod tests;

use std::io;

#[cfg(any(test, fuzzing))]
pub use lens::fuzz;
pub use links::{IPVS_LINK, link_index};

use super::polled::Polled;
use super::process::Lineage;
use super::store::Store;

pub fn open(lineage: Lineage) -> io::Result<Box<dyn Store>> {
    Ok(Polled::boxed(routes::Routes::open(lineage)?))
}

pub fn open_addresses(lineage: Lineage) -> io::Result<Box<dyn Store>> {
    Ok(Polled::boxed(addresses::Addresses::open(lineage)?))
}
