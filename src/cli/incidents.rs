//! `nfmend incidents`.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::model::incident::Diff;
use crate::model::key::printable;
use crate::model::record::Record;
use crate::report::journal::Tail;
use crate::report::summary::{count, describe_command, summary};

const FOLLOW_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Keep printing incidents as they happen
    #[arg(long, short)]
    follow: bool,
    /// Only what happened this recently, such as 15m, 2h or 7d
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Print the rules that each incident changed; JSON always has them
    #[arg(long)]
    diff: bool,
    /// With --json, also print pauses, resumes and accepts; text always has them
    #[arg(long)]
    commands: bool,
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    let folder = state_dir.display();
    ensure!(
        args.follow || state_dir.try_exists().unwrap_or(true),
        "{folder} does not exist; name the daemon's state directory with --state-dir"
    );
    let (mut tail, mut out) = (Tail::new(state_dir), BufWriter::new(io::stdout().lock()));
    let earliest = args.since.and_then(|since| SystemTime::now().checked_sub(since));
    loop {
        let mut records = tail.more_records().with_context(|| {
            format!("cannot read the journal in {folder}, which only the daemon's user may")
        })?;
        records.retain(|record| !earliest.is_some_and(|earliest| is_before(record, earliest)));
        for record in &records {
            lines(record, &args)?.iter().try_for_each(|line| writeln!(out, "{line}"))?;
        }
        out.flush()?;
        if tail.skipped > 0 {
            let lines = count(std::mem::take(&mut tail.skipped), "line");
            super::remark(&format!("skipped {lines} of the journal: torn, or from a newer nfmend"));
        }
        if !args.follow && !args.json && !records.iter().any(|it| matches!(it, Record::Incident(_)))
        {
            super::remark("no incidents");
        }
        if !args.follow || reader_leaves() {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// A time that cannot be read hides nothing.
fn is_before(record: &Record, earliest: SystemTime) -> bool {
    humantime::parse_rfc3339(record.time()).is_ok_and(|time| time < earliest)
}

fn lines(record: &Record, args: &Args) -> serde_json::Result<Vec<String>> {
    let mut lines = match record {
        Record::Command(_) if args.json && !args.commands => return Ok(Vec::new()),
        _ if args.json => return Ok(vec![serde_json::to_string(record)?]),
        Record::Command(command) => vec![format!("{} {}", command.time, describe_command(command))],
        Record::Incident(incident) => vec![format!("{} {}", incident.time, summary(incident))],
    };
    if let Record::Incident(incident) = record
        && args.diff
    {
        lines.extend(incident.diff.iter().flat_map(diff_lines));
    }
    Ok(lines.iter().map(|line| printable(line.as_bytes())).collect())
}

fn diff_lines(diff: &Diff) -> Vec<String> {
    let mut lines = Vec::new();
    for object in &diff.objects {
        lines.push(format!("  {}", object.object));
        lines.extend(object.lines.iter().map(|line| format!("    {line}")));
    }
    let omitted = count(diff.omitted_lines, "line");
    match (diff.omitted_lines, diff.omitted_objects) {
        (0, 0) => {}
        (_, 0) => lines.push(format!("  not shown: {omitted}")),
        (_, objects) => lines.push(format!(
            "  not shown: {}, and at least {omitted} in all",
            count(objects, "object")
        )),
    }
    lines
}

/// Waits one interval. Without this, `nfmend incidents -f | head -1` would outlast its reader.
fn reader_leaves() -> bool {
    let stdout = io::stdout();
    poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&FOLLOW_INTERVAL)) == Ok(1)
}
