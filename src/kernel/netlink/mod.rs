//! Netlink framing and sockets, shared by the back ends.

pub mod attr;
pub mod message;
pub mod socket;
