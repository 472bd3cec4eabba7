//! What the guard loop's status amounts to, for `status`, `doctor`, the gauges and systemd alike.

use std::collections::BTreeSet;

use crate::model::key::Backend;
use crate::model::status::{OwnerStatus, Status};

/// Nothing has drifted, and every back end can be read.
pub fn is_in_sync(status: &Status) -> bool {
    status.owners.iter().all(|owner| owner.in_sync)
        && status.watchers.iter().all(|watcher| watcher.error.is_none())
}

/// Why the back end's watcher cannot read the kernel, if it cannot.
pub fn read_error(status: &Status, backend: Backend) -> Option<&str> {
    let name = match backend {
        Backend::IptablesNft | Backend::Nftables => "nf_tables",
        _ => backend.label(),
    };
    status.watchers.iter().find(|watcher| watcher.name == name)?.error.as_deref()
}

pub fn has_objects(owner: &OwnerStatus) -> bool {
    owner.objects.values().any(|&number| number > 0)
}

/// Sysctls alone are no sign of their owner: they are on where it has never run.
pub fn has_rules(status: &Status, owner: &str) -> bool {
    let entries = status.owners.iter().filter(|entry| entry.owner == owner);
    entries.filter(|entry| entry.backend != Backend::Sysctl).any(has_objects)
}

/// The owners that have rules here and should be running, but are not.
pub fn gone_owners(status: &Status) -> BTreeSet<&str> {
    let stopped = status.owners.iter().filter(|entry| entry.running == Some(false));
    stopped.map(|entry| &*entry.owner).filter(|owner| has_rules(status, owner)).collect()
}

/// kube-proxy, running and in sync on iptables-nft.
#[cfg(test)]
pub fn sample() -> Status {
    let json = serde_json::json!({
        "audit": false, "attribution": "perf", "warnings": [],
        "owners": [{
            "owner": "kube-proxy", "backend": "iptables-nft", "state": "guarding", "in_sync": true,
            "running": true, "objects": {"chain": 2}, "drifted": 0,
            "fingerprint": "0", "live_fingerprint": "0",
        }],
        "watchers": [{"name": "nf_tables", "rereads": 0}],
        "standby": {"state": "off", "frontends": 0, "notes": []},
    });
    serde_json::from_value(json).unwrap()
}
