//! `nfmend status`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use serde_json::json;

use crate::config::duration::brief;
use crate::daemon::control::{Overview, client};
use crate::model::incident::Incident;
use crate::model::key::{Backend, printable};
use crate::model::status::{OwnerStatus, StandbyState, State};
use crate::report::journal;
use crate::report::summary::{count, summary};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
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
    let in_sync = overview.guard.owners.iter().all(|owner| owner.in_sync);
    super::verdict(in_sync, writeln!(io::stdout(), "{}", lines.join("\n")))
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
    all["in_sync"] = json!(overview.guard.owners.iter().all(|owner| owner.in_sync));
    all["last_incident"] = json!(incidents.last());
    all
}

fn as_text(Overview { version, guard, api }: &Overview, incidents: &[Incident]) -> Vec<String> {
    let mode = match guard.paused_seconds_left {
        Some(left) => format!("paused for another {}", brief(left)),
        None if guard.audit => "in audit mode, so it repairs nothing".into(),
        None => "running".into(),
    };
    let mut lines = vec![format!("nfmend {version} is {mode}"), String::new()];
    // Sysctls alone are no sign of their owner: they are on where it has never run.
    let has_rules = |name: &str| {
        let entries = guard.owners.iter().filter(|entry| entry.owner == name);
        entries.filter(|entry| entry.backend != Backend::Sysctl).any(has_objects)
    };
    let idle =
        |owner: &OwnerStatus| owner.in_sync && !(has_objects(owner) && has_rules(&owner.owner));
    for owner in guard.owners.iter().filter(|owner| !idle(owner)) {
        lines.extend(describe(owner, last_of(owner, incidents)));
    }
    if guard.owners.iter().all(idle) {
        lines.extend(["Nothing to guard yet: waiting for an owner's rules.".into(), String::new()]);
    }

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
    lines.push(match guard.standby.state {
        StandbyState::Active => {
            format!("standby      active, {}", count(guard.standby.frontends, "frontend"))
        }
        state => format!("standby      {state}"),
    });
    lines.extend(guard.standby.notes.iter().map(|note| format!("             {note}")));
    lines.extend(guard.warnings.iter().map(|warning| format!("warning      {warning}")));
    lines
}

fn has_objects(owner: &OwnerStatus) -> bool {
    owner.objects.values().any(|&number| number > 0)
}

fn describe(owner: &OwnerStatus, last: Option<&Incident>) -> [String; 5] {
    let state = match (&owner.fighting_with, owner.state) {
        (Some(program), State::Fighting) => format!("fighting with {program}"),
        (_, state) => state.to_string(),
    };
    let (sync, live) = match (owner.in_sync, owner.drifted) {
        (true, _) => ("in sync".into(), String::new()),
        (false, drifted) => (
            format!("OUT OF SYNC ({} drifted; see `nfmend check`)", count(drifted, "object")),
            format!(" expected, {} live", owner.live_fingerprint),
        ),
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
