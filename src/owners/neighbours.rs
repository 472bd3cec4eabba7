//! What nfmend knows of other programs on a Kubernetes node.

use crate::model::key::{Key, Name};

fn starts_with_any(name: &Name, prefixes: &str) -> bool {
    prefixes.split_whitespace().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
}

/// Whether a chain enforces NetworkPolicies, so that what it drops is meant to be dropped.
pub fn enforces_network_policy(key: &Key) -> bool {
    const CHAINS: &str = "cali- KUBE-ROUTER-INPUT KUBE-ROUTER-FORWARD KUBE-ROUTER-OUTPUT \
        KUBE-POD-FW- KUBE-NWPLCY- ANTREA-POL- WEAVE-NPC AZURE-NPM";
    const TABLES: &str =
        "calico kube-router-filter- kube-network-policies kindnet-network-policies";
    starts_with_any(&key.name, CHAINS) || starts_with_any(&key.scope.table, TABLES)
}

/// Whether a link serves containers or machines that are not pods, or carries only traffic that
/// eBPF has already routed.
pub fn is_unrelated_link(name: &Name) -> bool {
    starts_with_any(name, "docker br- podman virbr lxdbr lxcbr incusbr cilium_")
}

/// Whether a program with this name removes the routes and addresses that it did not configure.
pub fn is_network_manager(program: &str) -> bool {
    // The kernel cuts `systemd-networkd` short.
    ["systemd-network", "networkd", "NetworkManager", "wickedd", "connmand"].contains(&program)
}

/// Whether routes of this protocol are those of a daemon that follows the links by itself: Zebra,
/// BIRD, DHCP, Babel, BGP, IS-IS, OSPF, RIP or EIGRP.
pub fn is_routing_daemons(protocol: u8) -> bool {
    matches!(protocol, 11 | 12 | 16 | 42 | 186..=192)
}
