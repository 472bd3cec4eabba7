//! `nfmend status`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use serde_json::json;

use crate::config::duration::brief;
use crate::daemon::control::{Overview, client};
use crate::model::incident::{Incident, MAX_NAMED};
use crate::model::key::printable;
use crate::model::owner::Mode;
use crate::model::probe::{ProbeState, ProbeStatus};
use crate::model::status::{OwnerStatus, StandbyMode, StandbyState, StandbyStatus, State, Status};
use crate::model::traffic::ServicesStatus;
use crate::report::health::{gone_owners, has_objects, has_rules, is_fine, is_in_sync};
use crate::report::health::{read_error, traffic_lines, working};
use crate::report::journal;
use crate::report::summary::{count, summary};

/// How many causes, Services, notes and warnings fit on one screen.
const MAX_SHOWN: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also exit with 1 during a pause
    #[arg(long)]
    fail_if_paused: bool,
    /// Also print each owner's objects, fingerprints and last incident, and longer lists
    #[arg(long, short, conflicts_with = "json")]
    verbose: bool,
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    let mut overview = client::status(state_dir)?;
    let incidents = journal::read(state_dir).unwrap_or_else(|error| {
        overview.guard.warnings.push(format!("cannot read the journal: {error}"));
        Vec::new()
    });
    let lines = if args.json {
        vec![as_json(&overview, &incidents).to_string()]
    } else {
        as_text(&overview, &incidents, args.verbose)
            .iter()
            .map(|line| printable(line.as_bytes()))
            .collect()
    };
    let fails_for_pause = args.fail_if_paused && overview.guard.paused_seconds_left.is_some();
    super::verdict(
        is_fine(&overview.guard) && !fails_for_pause,
        writeln!(io::stdout(), "{}", lines.join("\n")),
    )
}

fn last_of<'a>(owner: &OwnerStatus, incidents: &'a [Incident]) -> Option<&'a Incident> {
    incidents.iter().rfind(|incident| {
        let mut drift = incident.drift.iter();
        drift.any(|drift| drift.owner == owner.owner && drift.backend == owner.backend)
    })
}

fn as_json(overview: &Overview, incidents: &[Incident]) -> serde_json::Value {
    let mut all = json!(overview);
    for (index, owner) in overview.guard.owners.iter().enumerate() {
        all["owners"][index]["last_incident"] = json!(last_of(owner, incidents));
    }
    all["in_sync"] = json!(is_in_sync(&overview.guard));
    all["last_incident"] = json!(incidents.last());
    all
}

fn as_text(overview: &Overview, incidents: &[Incident], is_verbose: bool) -> Vec<String> {
    let Overview { version, guard, .. } = overview;
    let mut lines = traffic_lines(guard, if is_verbose { MAX_NAMED } else { MAX_SHOWN });
    for owner in gone_owners(guard) {
        lines.push(format!("{owner} is NOT RUNNING, so nothing keeps its rules up to date"));
    }
    for watcher in &guard.watchers {
        if let Some(error) = &watcher.error {
            let name = &watcher.name;
            lines.push(format!("{name} CANNOT BE READ, so damage there goes unseen: {error}"));
        }
    }
    let mode = match guard.paused_seconds_left {
        Some(left) => format!("paused for another {}", brief(left)),
        None if guard.audit => "in audit mode, so it repairs nothing".into(),
        None => "running".into(),
    };
    lines.extend([format!("nfmend {version} is {mode}"), String::new()]);
    for owner in guard.owners.iter().filter(|owner| !is_idle(guard, owner)) {
        lines.push(headline(owner, &sync_state(overview, owner)));
        if is_verbose {
            lines.extend(details(owner, last_of(owner, incidents)));
        }
    }
    if is_in_sync(guard) && guard.owners.iter().all(|owner| is_idle(guard, owner)) {
        lines.push("Nothing to guard yet: waiting for an owner's rules.".into());
    }
    lines.push(String::new());
    let rows = rows(overview, incidents.last(), is_verbose);
    lines.extend(rows.into_iter().map(|(label, text)| format!("{label:13}{text}")));
    lines
}

/// The table at the end, as labels and texts.
fn rows(
    overview: &Overview,
    last: Option<&Incident>,
    is_verbose: bool,
) -> Vec<(&'static str, String)> {
    let Overview { guard, api, standby_mode, .. } = overview;
    let mut rows = Vec::new();
    rows.extend(
        guard.services.iter().filter(|it| it.traced > 0).map(|it| ("Services", counts(it))),
    );
    if !guard.probes.is_empty() {
        rows.push(("probes", probes(&guard.probes)));
    }
    if is_verbose {
        rows.extend(guard.probes.iter().map(|it| ("", probe(it))));
        let names: Vec<_> = guard.watchers.iter().map(|watcher| &*watcher.name).collect();
        rows.push(("watchers", names.join(", ")));
    }
    rows.push(("attribution", guard.attribution.to_string()));
    let api = api.as_ref().map_or("not used".into(), |api| match &api.error {
        None if api.synced => {
            format!("synced, {} on {}", count(api.frontends, "frontend"), api.node)
        }
        None => "not synced yet".into(),
        Some(error) => format!("no evidence: {error}"),
    });
    rows.push(("API", api));
    rows.push(("standby", standby(&guard.standby, *standby_mode)));
    for (label, texts) in [("", &guard.standby.notes), ("warning", &guard.warnings)] {
        let shown = if is_verbose { texts.len() } else { MAX_SHOWN };
        rows.extend(texts.iter().take(shown).map(|text| (label, text.clone())));
        if texts.len() > shown {
            rows.push((label, format!("and {} more; see --verbose", texts.len() - shown)));
        }
    }
    rows.extend(last.map(|last| ("incident", dated(last))));
    rows
}

/// For example: `3 work, 1 broken`, with the counts that are 0 left out.
fn nonzero(counts: &[(usize, &str)]) -> String {
    let counts = counts.iter().filter(|(number, _)| *number > 0);
    counts.map(|(number, what)| format!("{number} {what}")).collect::<Vec<_>>().join(", ")
}

fn counts(services: &ServicesStatus) -> String {
    nonzero(&[
        (working(services), "working"),
        (services.broken, "broken"),
        (services.degraded, "degraded"),
        (services.intended, "blocked as meant"),
        (services.unknown, "unknown"),
    ])
}

fn probes(probes: &[ProbeStatus]) -> String {
    let number = |state| probes.iter().filter(|probe| probe.state == state).count();
    nonzero(&[
        (number(ProbeState::Works), "answered"),
        (number(ProbeState::Fails), "failing"),
        (number(ProbeState::NeverWorked), "never answered on this node, and so not counted"),
    ])
}

fn probe(ProbeStatus { service, frontend, error, .. }: &ProbeStatus) -> String {
    format!("{service} at {frontend}: {}", error.as_deref().unwrap_or("answered"))
}

fn dated(incident: &Incident) -> String {
    format!("{} {}", incident.time, summary(incident))
}

/// An entry with nothing to guard and nothing amiss.
fn is_idle(status: &Status, owner: &OwnerStatus) -> bool {
    let is_guarded = has_objects(owner) && has_rules(status, &owner.owner);
    !is_guarded && (owner.in_sync || read_error(status, owner.backend).is_some())
}

fn standby(standby: &StandbyStatus, mode: StandbyMode) -> String {
    let state = match standby.state {
        StandbyState::Active => format!("active, {}", count(standby.frontends, "frontend")),
        state => state.to_string(),
    };
    match mode {
        StandbyMode::OnDemand => {
            format!("{state} (on demand: up from damage until its repair)")
        }
        StandbyMode::Auto => {
            format!("{state} (auto: kept up in the iptables modes, else on demand)")
        }
        StandbyMode::KeptUp => format!("{state} (kept up)"),
        StandbyMode::Never => format!("{state} (never raised: standby = false)"),
    }
}

fn sync_state(overview: &Overview, owner: &OwnerStatus) -> String {
    if let Some(error) = read_error(&overview.guard, owner.backend) {
        format!("SYNC UNKNOWN (cannot read the kernel: {error})")
    } else if owner.in_sync {
        "in sync".into()
    } else if owner.drifted > 0 {
        format!("OUT OF SYNC ({} drifted; see `nfmend check`)", count(owner.drifted, "object"))
    } else if overview.api.is_some() {
        "OUT OF SYNC (disagrees with the Kubernetes API; see `nfmend check`)".into()
    } else {
        "OUT OF SYNC (see `nfmend check`)".into()
    }
}

fn headline(owner: &OwnerStatus, sync: &str) -> String {
    let state = match (&owner.fighting_with, owner.state) {
        (Some(program), State::Fighting) => format!("fighting with {program}"),
        (_, state) if owner.mode == Mode::RestoreOnly => format!("{state} (restore-only)"),
        (_, state) => state.to_string(),
    };
    format!("{} on {}: {state}, {sync}", owner.owner, owner.backend)
}

fn details(owner: &OwnerStatus, last: Option<&Incident>) -> [String; 3] {
    let live = match owner.drifted {
        0 => String::new(),
        _ => format!(" expected, {} live", owner.live_fingerprint),
    };
    let counts = owner.objects.iter().filter(|(_, number)| **number > 0);
    let counts: Vec<_> = counts.map(|(kind, &number)| count(number, kind)).collect();
    let last = last.map_or("none".into(), dated);
    [
        format!("  objects        {}", counts.join(", ")),
        format!("  fingerprint    {}{live}", owner.fingerprint),
        format!("  last incident  {last}"),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::key::Backend;

    /// The text and the verdict for a healthy node after `change`.
    fn shown(change: impl FnOnce(&mut Status)) -> (String, bool) {
        let mut guard = crate::report::health::sample();
        change(&mut guard);
        let standby_mode = StandbyMode::OnDemand;
        let overview = Overview { version: "1".into(), guard, api: None, standby_mode };
        (as_text(&overview, &[], false).join("\n"), is_in_sync(&overview.guard))
    }

    #[test]
    fn it_leads_with_the_traffic_and_fits_one_screen() {
        let traced = ServicesStatus { traced: 9, intended: 2, ..ServicesStatus::default() };
        let (text, _) = shown(|status| status.services = Some(traced.clone()));
        assert!(text.starts_with("Traffic flows to 7 of 9 frontends\n"), "{text}");
        assert!(!text.contains("fingerprint"), "{text}");

        let cause = json!({
            "what": "a rule", "writer": "fw", "from": ["pods"], "frontends": 50, "paths": [],
            "service_count": 50, "services": vec!["default/web"; MAX_NAMED], "host_ports": [],
        });
        let causes = vec![serde_json::from_value(cause).unwrap(); MAX_NAMED];
        let (text, _) = shown(|status| {
            status.services = Some(ServicesStatus { broken: 7, causes, ..traced });
            status.owners = vec![status.owners[0].clone(); 6];
            status.warnings = vec!["a warning".into(); 30];
        });
        assert!(text.starts_with("Services are BROKEN") && text.lines().count() <= 24, "{text}");
    }

    #[test]
    fn out_of_sync_never_comes_with_a_count_of_zero() {
        let (text, is_fine) = shown(|status| status.owners[0].in_sync = false);
        assert!(!is_fine && text.contains("OUT OF SYNC") && !text.contains("0 objects"), "{text}");
    }

    #[test]
    fn a_watcher_that_cannot_read_is_never_fine() {
        let (text, is_fine) = shown(|status| status.watchers[0].error = Some("busy".into()));
        assert!(!is_fine && text.contains("SYNC UNKNOWN") && !text.contains("in sync"), "{text}");
        let (text, is_fine) = shown(|status| {
            status.watchers[0].error = Some("busy".into());
            status.owners.clear();
        });
        assert!(!is_fine && !text.contains("Nothing to guard"), "{text}");
    }

    #[test]
    fn an_owner_is_missed_only_where_it_has_rules() {
        let (text, _) = shown(|status| status.owners[0].running = Some(false));
        assert!(text.contains("kube-proxy is NOT RUNNING"), "{text}");
        let (text, _) = shown(|status| {
            (status.owners[0].running, status.owners[0].backend) = (Some(false), Backend::Sysctl);
        });
        assert!(!text.contains("NOT RUNNING"), "{text}");
    }
}
