//! Pure codecs between the kernel's bytes and the model. No I/O.

pub mod address;
pub mod conntrack;
pub mod ipset;
pub mod ipvs;
pub mod netlink;
pub mod nftables;
pub mod path;
pub mod references;
pub mod route;
pub mod topology;
pub mod xtables;
