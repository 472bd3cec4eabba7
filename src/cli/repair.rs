//! `nfmend repair`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use crate::daemon::control::client;
use crate::model::key::printable;
use crate::model::record::RepairSummary;
use crate::report::summary::count;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if no drift is left, or would be; 1 if some is.")]
pub struct Args {
    /// Show what would be repaired, but write nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    if !args.dry_run {
        let summary = client::repair(state_dir)?;
        return super::verdict(summary.left.is_empty(), print(&summary, "repaired", "left"));
    }
    let (check, summary) = (client::check(state_dir)?, client::preview_repair(state_dir)?);
    let printed = super::check::print(&check, &[], &mut io::stdout())
        .and_then(|()| print(&summary, "would repair", "would leave"));
    super::verdict(summary.left.is_empty(), printed)
}

fn print(summary: &RepairSummary, repaired: &str, left: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if summary.repaired == 0 && summary.left.is_empty() {
        return writeln!(out, "nothing has drifted; `nfmend status` says whether Services work");
    }
    writeln!(out, "{repaired} {}", count(summary.repaired, "object"))?;
    for (reason, &objects) in &summary.left {
        writeln!(out, "{left} {}: {}", count(objects, "object"), printable(reason.as_bytes()))?;
    }
    Ok(())
}
