//! What the guard loop's status amounts to, for `status`, `doctor`, the gauges and systemd alike.

use std::collections::BTreeSet;

use super::summary::count;
use crate::model::incident::MAX_NAMED;
use crate::model::key::Backend;
use crate::model::probe::ProbeStatus;
use crate::model::status::{OwnerStatus, Status};
use crate::model::traffic::{Cause, Origin, PathKind, ServicesStatus};

/// Nothing has drifted, and every back end can be read.
pub fn is_in_sync(status: &Status) -> bool {
    status.owners.iter().all(|owner| owner.in_sync)
        && status.watchers.iter().all(|watcher| watcher.error.is_none())
}

/// It is in sync, and no traffic is cut off or beyond the tracer's sight.
pub fn is_fine(status: &Status) -> bool {
    is_in_sync(status)
        && !status.probes.iter().any(ProbeStatus::counts_as_failed)
        && status.services.as_ref().is_none_or(|it| !it.is_cut_off() && it.error.is_none())
}

/// For example: `a, b and c`.
fn list(words: &[impl AsRef<str>]) -> String {
    let words: Vec<_> = words.iter().map(AsRef::as_ref).collect();
    match words.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => words.concat(),
    }
}

/// A kind of path in plain words.
pub fn describe_path(path: PathKind) -> &'static str {
    match path {
        PathKind::Egress => "pods' egress",
        PathKind::HostPort => "hostPorts",
        PathKind::FromNodes => "traffic from other nodes",
        PathKind::HealthCheck => "health check ports",
        PathKind::Probe => "probes",
    }
}

/// One thing that cuts traffic off, as a sentence that names at most this many Services.
pub fn describe_cause(cause: &Cause, max_named: usize) -> String {
    let mut text = cause.what.clone();
    if cause.writer != "unknown" {
        text += &format!(", since a change by {}", cause.writer);
    }
    let mut hit: Vec<_> = cause.services.iter().take(max_named).cloned().collect();
    if cause.service_count > hit.len() {
        hit.push(format!("{} more", cause.service_count - hit.len()));
    }
    hit.extend(cause.paths.iter().map(|&path| describe_path(path).to_owned()));
    if !hit.is_empty() {
        text += &format!("; it hits {}", list(&hit));
    }
    let mut clients = cause.from.clone();
    if clients.contains(&Origin::Node.to_string()) {
        clients.retain(|client| *client != Origin::Loopback.to_string());
    }
    if !clients.is_empty() {
        text += &format!(", from {}", list(&clients));
    }
    text
}

/// For example: `no connection to default/dns at 10.96.0.10:53/udp: no answer`.
pub fn describe_failed_probe(ProbeStatus { service, frontend, error, .. }: &ProbeStatus) -> String {
    format!("no connection to {service} at {frontend}: {}", error.as_deref().unwrap_or_default())
}

/// What is cut off, if anything is.
pub fn service_lines(services: &ServicesStatus) -> Vec<String> {
    outage_lines(services, MAX_NAMED)
}

/// The same, with at most this many causes and Services for each.
fn outage_lines(services: &ServicesStatus, max_named: usize) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(error) = &services.error {
        lines.push(format!("Services CANNOT BE TRACED: {error}"));
    }
    if services.broken > 0 {
        let frontends = count(services.broken, "frontend");
        lines.push(format!("Services are BROKEN: new connections to {frontends} fail"));
    }
    if services.degraded > 0 {
        let frontends = count(services.degraded, "frontend");
        lines.push(format!("Services are DEGRADED: some new connections to {frontends} fail"));
    }
    let paths: Vec<_> = services.paths_broken.keys().map(|&path| describe_path(path)).collect();
    if !paths.is_empty() {
        lines.push(format!("Traffic is CUT OFF: {}", list(&paths)));
    }
    for cause in services.causes.iter().take(max_named) {
        lines.push(format!("  {}", describe_cause(cause, max_named)));
    }
    if services.causes.len() > max_named {
        lines.push("  and more causes; see `nfmend status --verbose`".into());
    }
    lines
}

/// How many frontends every kind of client reaches.
pub fn working(services: &ServicesStatus) -> usize {
    let ServicesStatus { traced, broken, degraded, intended, unknown, .. } = *services;
    traced.saturating_sub(broken + degraded + intended + unknown)
}

/// Whether traffic flows, and if not, why. It names at most this many of each kind of thing.
pub fn traffic_lines(status: &Status, max_named: usize) -> Vec<String> {
    let Some(services) = &status.services else {
        return vec!["Cannot tell yet whether traffic flows: the first trace has not ended".into()];
    };
    let mut lines = outage_lines(services, max_named);
    let failed: Vec<_> = status.probes.iter().filter(|it| it.counts_as_failed()).collect();
    if !failed.is_empty() {
        let probes = count(failed.len(), "frontend");
        lines.push(format!(
            "Probes FAIL: real connections to {probes} in must_work do not get through"
        ));
    }
    for probe in failed.into_iter().take(max_named) {
        lines.push(format!("  {}", describe_failed_probe(probe)));
    }
    if lines.is_empty() {
        lines.push(match (services.traced, working(services)) {
            (0, _) => {
                "No Service traffic to judge: no rule on this node leads to an endpoint".into()
            }
            (all, 0) => format!(
                "Cannot tell whether traffic flows: none of {} is known to work",
                count(all, "frontend")
            ),
            (all, works) => format!("Traffic flows to {works} of {}", count(all, "frontend")),
        });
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
        "audit": false, "attribution": "perf", "warnings": [], "probes": [],
        "owners": [{
            "owner": "kube-proxy", "backend": "iptables-nft", "state": "guarding", "in_sync": true,
            "mode": "strict", "running": true, "objects": {"chain": 2}, "drifted": 0,
            "fingerprint": "0", "live_fingerprint": "0",
        }],
        "watchers": [{"name": "nf_tables", "rereads": 0}],
        "standby": {"state": "off", "frontends": 0, "notes": []},
    });
    serde_json::from_value(json).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_names_each_client_once() {
        let cause = Cause {
            host_ports: Vec::new(),
            what: "there is no route".into(),
            writer: "vpn".into(),
            from: [Origin::Pod, Origin::Node, Origin::Loopback].map(|it| it.to_string()).into(),
            frontends: 9,
            service_count: 5,
            services: ["a/b", "c/d", "e/f"].map(String::from).into(),
            paths: vec![PathKind::Egress],
        };
        assert_eq!(
            describe_cause(&cause, 2),
            "there is no route, since a change by vpn; it hits a/b, c/d, 3 more and pods' egress, \
             from pods and the node"
        );
    }
}
