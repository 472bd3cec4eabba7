//! Adds to a report what the tracer finds outside kube-proxy's rules.

use std::path::Path;

use crate::config::Settings;
use crate::daemon::control::client;
use crate::model::object::Ruleset;
use crate::model::traffic::{Cause, Cut, Origin, Passage, PathKind, Traced};
use crate::report::health::describe_failed_probe;
use crate::rules::explain::{Report, Target};
use crate::watch::trace_once;

/// One line of a report.
enum Finding {
    Break(String),
    Note(String),
}

/// Says whether the target stands for any traffic that is not in the report's frontends. A daemon
/// knows whether a block is meant, and who made it.
pub fn add(report: &mut Report, target: &Target, rules: Ruleset, state_dir: &Path) -> bool {
    let settings = Settings { state_dir: state_dir.into(), ..Settings::default() };
    let (status, mut traces) = match trace_once(rules, &settings, false) {
        Ok(traced) => traced,
        Err(error) => {
            report.notes.push(format!("cannot read the routes: {error}"));
            return false;
        }
    };
    let daemon = client::status(state_dir).ok().map(|it| (it.guard.services, it.guard.probes));
    let (daemons, probes) = daemon.unwrap_or_default();
    let status = daemons.unwrap_or(status);
    let cuts = traces.iter().flat_map(|it| &it.passages).flat_map(|(_, passage)| passage.cuts());
    let (seen, unseen): (Vec<_>, Vec<_>) = status.causes.iter().partition(|cause| {
        cause.from.is_empty() || cuts.clone().any(|cut| cut.blocker.text == cause.what)
    });
    for explained in &mut report.frontends {
        let own = probes.iter().filter(|it| it.frontend == explained.frontend.to_string());
        explained.breaks.extend(own.filter(|it| it.counts_as_failed()).map(describe_failed_probe));
        for traced in traces.extract_if(.., |traced| traced.frontend == explained.frontend) {
            for finding in findings(&traced, &seen, &unseen) {
                finding.file("", &mut explained.breaks, &mut explained.notes);
            }
        }
    }
    traces.retain(|traced| {
        traced.path.is_some_and(|path| {
            *target == Target::Path(path)
                || target.matches(&traced.frontend, traced.service.as_deref())
        })
    });
    for traced in &traces {
        for finding in findings(traced, &seen, &unseen) {
            finding.file(&subject(traced), &mut report.breaks, &mut report.notes);
        }
    }
    !traces.is_empty()
}

impl Finding {
    fn file(self, subject: &str, breaks: &mut Vec<String>, notes: &mut Vec<String>) {
        match self {
            Self::Break(text) => breaks.push(format!("{subject}{text}")),
            Self::Note(text) => notes.push(format!("{subject}{text}")),
        }
    }

    fn outage(text: String, cause: &Cause) -> Self {
        match cause.writer.as_str() {
            "unknown" => Self::Break(text),
            writer => Self::Break(format!("{text}, since a change by {writer}")),
        }
    }
}

fn subject(Traced { frontend, path, .. }: &Traced) -> String {
    match path {
        Some(PathKind::Egress) => format!("egress ({}): ", frontend.family),
        Some(PathKind::HostPort) => format!("hostPort {frontend}: "),
        Some(PathKind::HealthCheck) => format!("health check port {frontend}: "),
        _ => format!("endpoint {frontend}: "),
    }
}

/// `unseen` are the outages that only the daemon knows of, as of a route that it has not stored yet.
fn findings(traced: &Traced, seen: &[&Cause], unseen: &[&Cause]) -> Vec<Finding> {
    let name = traced.service.as_deref().map_or_else(|| traced.frontend.to_string(), String::from);
    let is_hit = |cause: &&&Cause| {
        traced.path.map_or(cause.services.contains(&name), |path| cause.paths.contains(&path))
    };
    let mut found = Vec::new();
    for (origin, passage) in &traced.passages {
        let client = origin.to_string();
        if let Some(cause) = unseen.iter().filter(is_hit).find(|it| it.from.contains(&client)) {
            let text = format!("connections from {origin} are blocked: {}", cause.what);
            found.push(Finding::outage(text, cause));
        } else if *passage == Passage::Unknown {
            let text = format!("cannot tell whether connections from {origin} get through");
            found.push(Finding::Note(text));
        } else if *passage == Passage::Open && traced.path.is_some() {
            found.push(Finding::Note(format!("connections from {origin} get through")));
        }
        for cut in
            passage.cuts().iter().filter(|it| traced.path.is_some() || !it.blocker.is_proxys())
        {
            let text = describe_cut(origin, cut, passage.is_blocked());
            found.push(
                match seen
                    .iter()
                    .find(|it| it.what == cut.blocker.text && it.from.contains(&client))
                {
                    Some(cause) => Finding::outage(text, cause),
                    None => Finding::Note(text),
                },
            );
        }
    }
    found
}

/// Names the endpoints that are cut off, unless all are.
fn describe_cut(origin: &Origin, cut: &Cut, is_total: bool) -> String {
    let endpoints: Vec<_> = cut.endpoints.iter().map(ToString::to_string).collect();
    let to = if is_total { String::new() } else { format!(" to {}", endpoints.join(", ")) };
    format!("connections from {origin}{to} are blocked: {}", cut.blocker.text)
}
