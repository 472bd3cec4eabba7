//! The tables of legacy iptables.

pub mod codec;
pub mod entry;
