//! What the tracer knows of other programs on a Kubernetes node.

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
