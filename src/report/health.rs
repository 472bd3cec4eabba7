//! What the guard loop's status amounts to, for `status`, `doctor`, the gauges and systemd alike.

use std::collections::BTreeSet;

use super::summary::count;
use crate::model::key::Backend;
use crate::model::status::{OwnerStatus, Status};
use crate::model::traffic::{Cause, ServicesStatus};

/// Nothing has drifted, and every back end can be read.
pub fn is_in_sync(status: &Status) -> bool {
    status.owners.iter().all(|owner| owner.in_sync)
        && status.watchers.iter().all(|watcher| watcher.error.is_none())
}

/// It is in sync, and no Service is broken or beyond the tracer's sight.
pub fn is_fine(status: &Status) -> bool {
    is_in_sync(status)
        && status.services.as_ref().is_none_or(|it| it.broken == 0 && it.error.is_none())
}

/// One cause of broken Services, as a sentence.
pub fn describe_cause(cause: &Cause) -> String {
    let mut text = cause.what.clone();
    if cause.writer != "unknown" {
        text += &format!(", since a change by {}", cause.writer);
    }
    if !cause.services.is_empty() {
        text += &format!("; it cuts off {}", cause.services.join(", "));
    }
    if cause.service_count > cause.services.len() {
        text += &format!(" and {} more", cause.service_count - cause.services.len());
    }
    if !cause.from.is_empty() {
        text += &format!(" from {}", cause.from.join(" and "));
    }
    text
}

/// What is broken, if anything is.
pub fn service_lines(services: &ServicesStatus) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(error) = &services.error {
        lines.push(format!("Services CANNOT BE TRACED: {error}"));
    }
    if services.broken > 0 {
        lines.push(format!(
            "Services are BROKEN: new connections to {} fail",
            count(services.broken, "frontend")
        ));
        lines.extend(services.causes.iter().map(|cause| format!("  {}", describe_cause(cause))));
    }
    lines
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
