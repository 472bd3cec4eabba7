//! An incident, or an operator's command, in one sentence.

use std::collections::BTreeSet;

use crate::config::duration::brief;
use crate::model::incident::{Drift, DriftKind, Incident, NotRestored, Outcome};
use crate::model::key::{Backend, printable};
use crate::model::record::{CommandKind, CommandRecord};
use crate::model::status::Unguarded;
use crate::model::who::Who;

const MAX_IN_A_SENTENCE: usize = 3;

pub fn count(number: usize, noun: &str) -> String {
    let plural = if noun.ends_with('s') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { plural })
}

/// Nothing guarded changed, but Services were broken.
pub fn is_obstruction(incident: &Incident) -> bool {
    let kinds = || incident.drift.iter().map(|drift| drift.kind);
    kinds().next().is_some() && kinds().all(|kind| kind == DriftKind::Obstructed)
}

/// For example: `12 rules by fail2ban (3 drop or reject) in f2b-sshd`.
pub fn describe_unguarded(group: &Unguarded) -> String {
    let mut text = format!(
        "{} by {}",
        count(group.rule_count, "rule"),
        group.writer.as_deref().unwrap_or("an unknown writer")
    );
    if group.blocking_count > 0 {
        text += &format!(" ({} drop or reject)", group.blocking_count);
    }
    let built_in = (!group.rules.is_empty()).then_some("built-in chains");
    let places =
        group.chains.iter().chain(&group.tables).map(String::as_str).take(MAX_IN_A_SENTENCE);
    let places: Vec<_> = places.chain(built_in).collect();
    if places.is_empty() { text } else { format!("{text} in {}", places.join(", ")) }
}

fn verb(drift: &Drift) -> &'static str {
    let kind = drift.kind;
    match kind {
        DriftKind::Attribute | DriftKind::Deleted if drift.backend == Backend::Sysctl => {
            "turned off"
        }
        DriftKind::Added => "added to",
        DriftKind::Attribute => "altered",
        _ => kind.label(),
    }
}

fn joined<'a>(words: impl Iterator<Item = &'a str>) -> String {
    words.collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(", ")
}

/// How many rules or elements went, if that is all and their objects are still there.
fn items_deleted(incident: &Incident) -> Option<String> {
    let diff = incident.diff.as_ref().filter(|diff| diff.objects.iter().all(|it| it.remains))?;
    if diff.omitted_objects > 0 || incident.drift.iter().any(|it| verb(it) != "deleted") {
        return None;
    }
    let lines = diff.objects.iter().map(|object| object.lines.len()).sum::<usize>();
    let is_chains = diff.objects.iter().all(|it| it.object.starts_with("chain "));
    Some(count(lines + diff.omitted_lines, if is_chains { "rule" } else { "element" }))
}

/// For example: `40 objects of kube-proxy flushed on iptables-nft by firewalld`.
fn what_happened(incident: &Incident) -> String {
    let (backend, writer) = (incident.backend, incident.writer_name());
    let owners = joined(incident.drift.iter().map(|drift| &*drift.owner));
    if is_obstruction(incident) {
        let is_services = incident.service_count > 0 || incident.objects.is_empty();
        return match (incident.outcome, is_services) {
            (Outcome::Accepted, _) => format!("traffic stays blocked, as meant, by {writer}"),
            (Outcome::Resolved, true) => {
                format!("Services work again; they were obstructed by {writer}")
            }
            (Outcome::Resolved, false) => {
                format!("traffic flows again; it was obstructed by {writer}")
            }
            (_, true) => format!("Services are obstructed by {writer}"),
            (_, false) => format!("traffic is obstructed by {writer}"),
        };
    }
    if let [Drift { kind: DriftKind::Stale, objects, .. }] = incident.drift[..] {
        return format!(
            "rules of {owners} on {backend} are stale for {}",
            count(objects, "frontend")
        );
    }
    let objects = match &incident.objects[..] {
        [only] if incident.object_count == 1 => only.clone(),
        _ => count(incident.object_count, "object"),
    };
    if let Some(items) = items_deleted(incident) {
        return format!("{items} deleted from {objects} of {owners} on {backend} by {writer}");
    }
    let kinds = joined(incident.drift.iter().map(verb));
    format!("{objects} of {owners} {kinds} on {backend} by {writer}")
}

/// For example: `3 unguarded rules in chain ip filter INPUT, with 1 that dropped or rejected`.
fn describe_lost(lost: &NotRestored) -> String {
    let chains = &lost.chains[..lost.chains.len().min(MAX_IN_A_SENTENCE)];
    let mut text = match lost.rule_count {
        0 => format!("the DROP policy of {}", chains.join(", ")),
        rules => format!("{} in {}", count(rules, "unguarded rule"), chains.join(", ")),
    };
    if lost.chain_count > chains.len() {
        text += &format!(" and {} more", lost.chain_count - chains.len());
    }
    if lost.rule_count > 0 && lost.blocking_count > 0 {
        text += &format!(", with {} that dropped or rejected", lost.blocking_count);
    }
    text
}

/// For example: `repaired in 21.3 ms: 40 objects of kube-proxy flushed on iptables-nft by
/// firewalld (pid 812); affects default/web`.
pub fn summary(incident: &Incident) -> String {
    let mut text = incident.outcome.to_string();
    if let Some(seconds) = incident.recovery_seconds {
        text += &format!(" in {}", brief(seconds));
    }
    text += &format!(": {}", what_happened(incident));
    if let Some(program) = &incident.program {
        let named = incident.tool.as_ref().filter(|_| program.is_container_runtime());
        text += &format!(" (pid {})", named.unwrap_or(program).pid);
        // Init starts every unit's commands, so only the command tells which unit it was.
        if let Some(tool) = incident.tool.as_ref().filter(|tool| program.pid == 1 && tool.pid != 1)
        {
            text += &format!(" running `{:.80}`", tool.cmdline.as_ref().unwrap_or(&tool.name));
        }
    }
    if incident.drill {
        text += " in a drill";
    }
    text.extend(incident.who.iter().map(whereabouts));
    if let Some(reason) = &incident.reason {
        text += &format!("; {reason}");
    }
    if let Some(would) = &incident.would {
        text += &format!("; enforcing would {would}");
    }
    let named = &incident.services[..incident.services.len().min(MAX_IN_A_SENTENCE)];
    if !named.is_empty() {
        let named: Vec<_> = named.iter().map(|name| with_flows(incident, name)).collect();
        text += &format!("; affects {}", named.join(", "));
        if incident.service_count > named.len() {
            text += &format!(" and {} more", incident.service_count - named.len());
        }
    }
    if incident.flows_hit > 0 {
        text += &format!("; {} hit", count(incident.flows_hit, "flow"));
    }
    if let Some(lost) = &incident.not_restored {
        text += &format!("; NOT RESTORED: {}", describe_lost(lost));
    }
    if incident.standby {
        text += "; the standby carried the traffic";
    }
    if let Some(seconds) = incident.outage_seconds {
        text += &format!("; outage {}", brief(seconds));
    }
    if incident.open_connections_at_risk {
        text += "; NAT was off, so open connections may have been reset";
    }
    printable(text.as_bytes())
}

fn with_flows(incident: &Incident, service: &str) -> String {
    match incident.traffic.iter().find(|it| it.service == service) {
        Some(traffic) => format!("{service} ({})", count(traffic.flows, "flow")),
        None => service.into(),
    }
}

/// For example: ` [unit cron.service, user alice, started by sh < cron]`. Empty if nothing is known.
fn whereabouts(who: &Who) -> String {
    let mut parts = Vec::new();
    parts.extend(who.place.unit.iter().map(|unit| format!("unit {unit}")));
    match (&who.namespace, &who.pod, &who.place.pod_uid) {
        (Some(namespace), Some(pod), _) => parts.push(format!("pod {namespace}/{pod}")),
        (.., Some(uid)) => parts.push(format!("pod {uid}")),
        _ => {}
    }
    match (&who.container, &who.place.container_id) {
        (Some(name), _) => parts.push(format!("container {name}")),
        (None, Some(id)) => parts.push(format!("container {id:.12}")),
        (None, None) => {}
    }
    let user = who.user.clone().or(who.place.login_uid.map(|uid| uid.to_string()));
    parts.extend(user.map(|user| format!("user {user}")));
    let mut ancestors: Vec<_> = who.ancestors.iter().map(|it| it.name.as_str()).collect();
    ancestors.dedup();
    ancestors.truncate(MAX_IN_A_SENTENCE);
    if !ancestors.is_empty() {
        parts.push(format!("started by {}", ancestors.join(" < ")));
    }
    if parts.is_empty() { String::new() } else { format!(" [{}]", parts.join(", ")) }
}

/// For example: `paused for 60.00 s by uid 0 (pid 812) [user alice, started by sudo < bash]`.
pub fn describe_command(record: &CommandRecord) -> String {
    let objects = count(record.object_count.unwrap_or(0), "object");
    let mut text = match record.command {
        CommandKind::Pause => format!("paused for {}", brief(record.seconds.unwrap_or(0.0))),
        CommandKind::Resume => "resumed".into(),
        CommandKind::Accept => format!("accept of {objects}"),
        CommandKind::UndoAccept => format!("accept of {objects} undone"),
        CommandKind::AcceptBlocks => "blocks accepted as meant".into(),
        CommandKind::Repair => format!("repair of {objects} ordered"),
    };
    text.extend(record.owner.iter().map(|owner| format!(" of {owner}")));
    text += &format!(" by uid {}", record.uid);
    text.extend(record.pid.map(|pid| format!(" (pid {pid})")));
    text.extend(record.who.iter().map(whereabouts));
    printable(text.as_bytes())
}

#[cfg(test)]
pub fn sample() -> Incident {
    let json = serde_json::json!({
        "time": "2026-01-02T03:04:05.678Z", "outcome": "repaired", "backend": "iptables-nft",
        "source": "event", "follow_up": false, "writer": "fire\nwalld",
        "drift": [{ "backend": "iptables-nft", "owner": "kube-proxy", "kind": "flushed", "objects": 40 }],
        "program": { "pid": 812, "name": "firewalld" },
        "object_count": 40, "objects": ["chain ip nat KUBE-SERVICES"],
        "service_count": 5, "services": ["a/b", "c/d", "e/f", "g/h"],
        "detection_seconds": 0.001, "recovery_seconds": 0.0213, "flows_released": 7, "standby": false,
    });
    serde_json::from_value(json).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn services_with_traffic_come_first_even_from_beyond_the_list() {
        use crate::model::flows::{FlowCount, HitFrontend};
        use crate::model::key::Family;
        use crate::model::service::{Frontend, Protocol};

        let at =
            |port| Frontend { family: Family::Ipv4, protocol: Protocol::Tcp, address: None, port };
        let hit = |port, name: &str, released| HitFrontend {
            frontend: at(port),
            service: Some(name.into()),
            released,
        };
        let frontends = vec![hit(1, "a/b", 0), hit(2, "e/f", 0), hit(3, "y/z", 7)];
        let mut incident = Incident { frontends, ..sample() };
        let counts =
            [(at(2), FlowCount { all: 90, stuck: 0 }), (at(3), FlowCount { all: 3, stuck: 1 })];
        incident.rank_services(&counts.into());
        assert_eq!(incident.services, ["y/z", "e/f", "a/b", "c/d", "g/h"]);
        let text = summary(&incident);
        assert!(
            text.ends_with("y/z (10 flows), e/f (90 flows), a/b and 2 more; 8 flows hit"),
            "{text}"
        );
    }

    #[test]
    fn the_words_are_true() {
        use crate::model::incident::{Diff, ObjectDiff};

        let of_kind = |kind| {
            let mut incident = Incident { object_count: 1, ..sample() };
            incident.drift[0].kind = kind;
            incident
        };
        let deleted = |remains| {
            let object = "chain ip nat KUBE-SERVICES".into();
            let objects = vec![ObjectDiff { object, remains, lines: vec!["- a line".into()] }];
            Incident {
                diff: Some(Diff { objects, ..Diff::default() }),
                ..of_kind(DriftKind::Deleted)
            }
        };
        let chains = vec!["chain ip filter INPUT".into()];
        let policy =
            NotRestored { chain_count: 1, chains, blocking_count: 1, ..Default::default() };
        for (incident, words) in [
            (deleted(true), ": 1 rule deleted from chain ip nat KUBE-SERVICES of kube-proxy on"),
            (deleted(false), ": chain ip nat KUBE-SERVICES of kube-proxy deleted on"),
            (of_kind(DriftKind::Stale), "are stale for 40 frontends"),
            (
                Incident { outcome: Outcome::Accepted, ..of_kind(DriftKind::Obstructed) },
                "traffic stays blocked",
            ),
            (
                Incident { not_restored: Some(policy), ..sample() },
                "NOT RESTORED: the DROP policy of chain ip filter INPUT",
            ),
        ] {
            assert!(summary(&incident).contains(words), "{}", summary(&incident));
        }
    }

    #[test]
    fn an_incident_is_one_line_whatever_its_writer_is_called() {
        assert_eq!(
            summary(&sample()),
            "repaired in 21.3 ms: 40 objects of kube-proxy flushed on iptables-nft by fire\\nwalld \
             (pid 812); affects a/b, c/d, e/f and 2 more"
        );
        let carried = summary(&Incident { standby: true, outage_seconds: Some(0.004), ..sample() });
        assert!(carried.ends_with("; the standby carried the traffic; outage 4.0 ms"), "{carried}");
    }
}
