//! Netlink messages and their attributes.

pub mod attr;
pub mod message;
