//! `nfmend incidents`.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::model::key::printable;
use crate::report::journal::Tail;
use crate::report::summary::{count, summary};

const FOLLOW_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Keep printing incidents as they happen
    #[arg(long, short)]
    follow: bool,
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    let folder = state_dir.display();
    ensure!(
        args.follow || state_dir.try_exists().unwrap_or(true),
        "{folder} does not exist; name the daemon's state directory with --state-dir"
    );
    let (mut tail, mut out) = (Tail::new(state_dir), BufWriter::new(io::stdout().lock()));
    loop {
        let incidents = tail.more().with_context(|| {
            format!("cannot read the journal in {folder}, which only the daemon's user may")
        })?;
        for incident in &incidents {
            if args.json {
                writeln!(out, "{}", serde_json::to_string(incident)?)?;
            } else {
                writeln!(out, "{} {}", printable(incident.time.as_bytes()), summary(incident))?;
            }
        }
        out.flush()?;
        if tail.skipped > 0 {
            let lines = count(std::mem::take(&mut tail.skipped), "line");
            super::remark(&format!("skipped {lines} of the journal: torn, or from a newer nfmend"));
        }
        if !args.follow && !args.json && incidents.is_empty() {
            super::remark("no incidents");
        }
        if !args.follow || reader_leaves() {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// Waits one interval. Without this, `nfmend incidents -f | head -1` would outlast its reader.
fn reader_leaves() -> bool {
    let stdout = io::stdout();
    poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&FOLLOW_INTERVAL)) == Ok(1)
}
