//! Legacy iptables.
