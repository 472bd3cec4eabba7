//! `nfmend status`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use serde_json::json;

use crate::config::duration::brief;
use crate::daemon::control::{Overview, client};
use crate::model::incident::Incident;
use crate::model::key::printable;
use crate::model::owner::Mode;
use crate::model::status::{OwnerStatus, StandbyMode, StandbyState, StandbyStatus, State, Status};
use crate::report::health::{gone_owners, has_objects, has_rules, is_fine, is_in_sync};
use crate::report::health::{read_error, service_lines};
use crate::report::journal;
use crate::report::summary::{count, summary};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also exit with 1 during a pause
    #[arg(long)]
    fail_if_paused: bool,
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
        as_text(&overview, &incidents).iter().map(|line| printable(line.as_bytes())).collect()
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

fn as_text(overview: &Overview, incidents: &[Incident]) -> Vec<String> {
    let Overview { version, guard, api, standby_mode } = overview;
    let mode = match guard.paused_seconds_left {
        Some(left) => format!("paused for another {}", brief(left)),
        None if guard.audit => "in audit mode, so it repairs nothing".into(),
        None => "running".into(),
    };
    let mut lines = vec![format!("nfmend {version} is {mode}")];
    lines.extend(guard.services.iter().flat_map(service_lines));
    for owner in gone_owners(guard) {
        lines.push(format!("{owner} is NOT RUNNING, so nothing keeps its rules up to date"));
    }
    for watcher in guard.watchers.iter().filter(|watcher| watcher.error.is_some()) {
        lines.push(format!("{} CANNOT BE READ, so damage there goes unseen", watcher.name));
    }
    lines.push(String::new());
    for owner in guard.owners.iter().filter(|owner| !is_idle(guard, owner)) {
        lines.extend(describe(owner, sync_state(overview, owner), last_of(owner, incidents)));
    }
    if is_in_sync(guard) && guard.owners.iter().all(|owner| is_idle(guard, owner)) {
        lines.extend(["Nothing to guard yet: waiting for an owner's rules.".into(), String::new()]);
    }

    lines.extend(guard.services.iter().filter(|it| it.traced > 0).map(|it| {
        let (traced, works) = (count(it.traced, "frontend"), it.traced.saturating_sub(it.broken + it.intended + it.unknown));
        format!("Services     {traced} traced: {works} work, {} broken, {} blocked from the start, {} unknown", it.broken, it.intended, it.unknown)
    }));
    let watchers = guard.watchers.iter().map(|watcher| match &watcher.error {
        Some(error) => format!("{} (failing: {error})", watcher.name),
        None => watcher.name.clone(),
    });
    lines.push(format!("watchers     {}", watchers.collect::<Vec<_>>().join(", ")));
    lines.push(format!("attribution  {}", guard.attribution));
    let api = api.as_ref().map_or("not used".into(), |api| match &api.error {
        None if api.synced => {
            format!("synced, {} on {}", count(api.frontends, "frontend"), api.node)
        }
        None => "not synced yet".into(),
        Some(error) => format!("no evidence: {error}"),
    });
    lines.push(format!("API          {api}"));
    lines.push(format!("standby      {}", standby(&guard.standby, *standby_mode)));
    lines.extend(guard.standby.notes.iter().map(|note| format!("             {note}")));
    lines.extend(guard.warnings.iter().map(|warning| format!("warning      {warning}")));
    lines
}

/// An entry with nothing to guard and nothing amiss.
fn is_idle(status: &Status, owner: &OwnerStatus) -> bool {
    let is_guarded = has_objects(owner) && has_rules(status, &owner.owner);
    !is_guarded && (owner.in_sync || read_error(status, owner.backend).is_some())
}

fn standby(standby: &StandbyStatus, mode: Option<StandbyMode>) -> String {
    let state = match standby.state {
        StandbyState::Active => format!("active, {}", count(standby.frontends, "frontend")),
        state => state.to_string(),
    };
    match mode {
        Some(StandbyMode::OnDemand) => {
            format!("{state} (on demand: up from damage until its repair)")
        }
        Some(StandbyMode::Auto) => {
            format!("{state} (auto: kept up in the iptables modes, else on demand)")
        }
        Some(StandbyMode::KeptUp) => format!("{state} (kept up)"),
        Some(StandbyMode::Never) => format!("{state} (never raised: standby = false)"),
        None => state,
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

fn describe(owner: &OwnerStatus, sync: String, last: Option<&Incident>) -> [String; 5] {
    let state = match (&owner.fighting_with, owner.state) {
        (Some(program), State::Fighting) => format!("fighting with {program}"),
        (_, state) if owner.mode == Some(Mode::RestoreOnly) => format!("{state} (restore-only)"),
        (_, state) => state.to_string(),
    };
    let live = match owner.drifted {
        0 => String::new(),
        _ => format!(" expected, {} live", owner.live_fingerprint),
    };
    let counts = owner.objects.iter().filter(|(_, number)| **number > 0);
    let counts: Vec<_> = counts.map(|(kind, &number)| count(number, kind)).collect();
    let last = last.map_or("none".into(), |last| format!("{} {}", last.time, summary(last)));
    [
        format!("{} on {}: {state}, {sync}", owner.owner, owner.backend),
        format!("  objects        {}", counts.join(", ")),
        format!("  fingerprint    {}{live}", owner.fingerprint),
        format!("  last incident  {last}"),
        String::new(),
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
        let standby_mode = Some(StandbyMode::OnDemand);
        let overview = Overview { version: "1".into(), guard, api: None, standby_mode };
        (as_text(&overview, &[]).join("\n"), is_in_sync(&overview.guard))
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
