//! `nfmend check`.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use super::pods;
use crate::daemon::control::client;
use crate::model::incident::MAX_NAMED;
use crate::model::key::printable;
use crate::model::status::Check;
use crate::model::traffic::{Cause, HostPort};
use crate::report::health::describe_cause;
use crate::report::summary::count;

/// The JSON object.
#[derive(serde::Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    check: &'a Check,
    /// What cuts traffic off, even where the rules are in sync.
    causes: &'a [Cause],
}

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    let check = client::check(state_dir)?;
    let causes = client::status(state_dir)?.guard.services.unwrap_or_default().causes;
    let mut out = BufWriter::new(io::stdout().lock());
    let printed = if args.json {
        writeln!(out, "{}", serde_json::to_string(&Answer { check: &check, causes: &causes })?)
    } else {
        print(&check, &causes, &mut out)
    };
    super::verdict(in_sync(&check), printed.and_then(|()| out.flush()))
}

fn in_sync(check: &Check) -> bool {
    check.differences.is_empty() && check.omitted == 0 && check.disagreements.is_empty()
}

pub(super) fn print(check: &Check, causes: &[Cause], out: &mut impl Write) -> io::Result<()> {
    let mut say = |line: &str| writeln!(out, "{}", printable(line.as_bytes()));
    // Drift has lines of its own below.
    for cause in causes.iter().filter(|it| in_sync(check) || !it.paths.is_empty()) {
        say(&format!("cuts traffic off: {}", describe_cause(cause, MAX_NAMED)))?;
    }
    let cut_off = causes.iter().flat_map(|cause| &cause.host_ports);
    for HostPort { frontend, pod_address } in BTreeSet::from_iter(cut_off.chain(&check.host_ports))
    {
        let pod = pods::name(*pod_address).unwrap_or_else(|| format!("at {pod_address}"));
        say(&format!("hostPort affected: {frontend} of the pod {pod}"))?;
    }
    if in_sync(check) {
        return say("in sync");
    }
    for difference in &check.differences {
        say(&format!("{} ({} on {})", difference.object, difference.owner, difference.backend))?;
        difference.lines.iter().try_for_each(|line| say(line))?;
        say("")?;
    }
    if check.omitted > 0 {
        say(&format!("({} more not shown)", check.omitted))?;
    }
    for disagreement in &check.disagreements {
        say(&format!("disagrees with the Kubernetes API: {disagreement}"))?;
    }
    if !check.services.is_empty() {
        say(&format!("Services affected: {}", check.services.join(", ")))?;
    }
    match check.differences.len() + check.omitted {
        0 => say("out of sync with the Kubernetes API"),
        objects => say(&format!(
            "out of sync: {} (- missing from the kernel, + not expected)",
            count(objects, "object")
        )),
    }
}
