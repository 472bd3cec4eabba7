//! The edge at which nfmend reads, watches and writes the kernel.

pub mod conntrack;
pub mod drill_lock;
pub mod ipset;
pub mod ipvs;
pub mod netlink;
pub mod nftables;
pub mod polled;
pub mod process;
mod references;
pub mod route;
pub mod store;
pub mod sysctl;
#[cfg(test)]
pub mod testbed;
pub mod xtables;
