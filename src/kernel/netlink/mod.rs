//! Netlink framing and sockets, shared by the back ends.

pub mod socket;
