//! `nfmend accept`.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::ensure;

use crate::daemon::control::client;
use crate::model::key::printable;
use crate::model::status::Check;
use crate::report::health::service_lines;
use crate::report::summary::count;

const MAX_SHOWN_OBJECTS: usize = 20;
const MAX_SHOWN_LINES: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// Show what would be taken, and which Services that leaves broken, but take nothing
    #[arg(long)]
    dry_run: bool,
    /// Take only this owner's objects
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// Take the last accept back, so that what it took is repaired
    #[arg(long, conflicts_with_all = ["dry_run", "owner"])]
    undo: bool,
    /// Take no rules, but say that the firewall rules which now block Services are meant
    #[arg(long, conflicts_with_all = ["owner", "undo"])]
    blocks: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    if args.undo {
        return undo(state_dir);
    }
    if args.blocks {
        return accept_blocks(&args, state_dir);
    }
    let mut check = client::check(state_dir)?;
    let status = client::status(state_dir)?.guard;
    let mut drifted = check.differences.len() + check.omitted;
    if let Some(name) = &args.owner {
        let entries = || status.owners.iter().filter(|entry| entry.owner == *name);
        ensure!(
            entries().next().is_some(),
            "there is no owner called {name:?}; `nfmend status` lists them"
        );
        drifted = entries().map(|entry| entry.drifted).sum();
        check.differences.retain(|it| it.owner.split(", ").any(|owner| owner == name));
    }
    let mut lines = preview(&check, drifted);
    let is_broken = status.services.as_ref().is_some_and(|services| services.is_cut_off());
    if drifted > 0
        && !check.services.is_empty()
        && (!is_broken || check.services.len() <= MAX_SHOWN_OBJECTS)
    {
        let services = &check.services[..check.services.len().min(MAX_SHOWN_OBJECTS)];
        lines.push(format!("drifted rules are on the way to {}", services.join(", ")));
    }
    if is_broken {
        lines.extend(status.services.iter().flat_map(service_lines));
        lines.push("accepting mends none of that, and what it takes is no longer repaired".into());
    }
    if args.dry_run {
        lines.push(format!("would accept {} as expected", count(drifted, "object")));
    }
    // A reader that has left must not keep the accept from happening.
    let printed = print(&lines);
    if args.dry_run {
        return super::verdict(true, printed);
    }
    if drifted > 0 {
        confirm(&args, "Take this as the expected state?")?;
    }
    match client::accept(state_dir, args.owner)? {
        0 => writeln!(io::stdout(), "nothing had drifted; the live state is the expected state")?,
        objects => writeln!(io::stdout(), "accepted {} as expected", count(objects, "object"))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn preview(check: &Check, drifted: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for it in check.differences.iter().take(MAX_SHOWN_OBJECTS) {
        lines.push(format!("{} ({} on {})", it.object, it.owner, it.backend));
        lines.extend(it.lines.iter().take(MAX_SHOWN_LINES).map(|line| format!("  {line}")));
        if it.lines.len() > MAX_SHOWN_LINES {
            lines.push("  and more; see `nfmend check`".into());
        }
    }
    if let more @ 1.. = drifted.saturating_sub(check.differences.len().min(MAX_SHOWN_OBJECTS)) {
        lines.push(format!("and {more} more; see `nfmend check`"));
    }
    lines
}

fn print(lines: &[String]) -> io::Result<()> {
    lines.iter().try_for_each(|line| writeln!(io::stdout(), "{}", printable(line.as_bytes())))
}

fn confirm(args: &Args, question: &str) -> anyhow::Result<()> {
    let is_meant = args.yes || !io::stdin().is_terminal() || super::agrees(question)?;
    ensure!(is_meant, "nothing was accepted");
    Ok(())
}

fn accept_blocks(args: &Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    let broken = || -> anyhow::Result<Vec<String>> {
        Ok(client::status(state_dir)?.guard.services.iter().flat_map(service_lines).collect())
    };
    let before = broken()?;
    if before.is_empty() {
        return super::verdict(true, writeln!(io::stdout(), "no Service is broken"));
    }
    let printed = print(&before);
    if args.dry_run {
        return super::verdict(true, printed);
    }
    confirm(args, "Are these blocks meant? nfmend will no longer report them.")?;
    client::accept_blocks(state_dir)?;
    let left = broken()?;
    let outcome = if left.is_empty() {
        "accepted as meant; the traffic stays blocked"
    } else {
        "these cannot be taken as meant, so mend their cause, or see the settings must_work and trace_from:"
    };
    super::verdict(left.is_empty(), print(&[outcome.into()]).and_then(|()| print(&left)))
}

fn undo(state_dir: &Path) -> anyhow::Result<ExitCode> {
    let objects = client::undo_accept(state_dir)?;
    ensure!(
        objects > 0,
        "there is no accept to take back: none since the daemon started or its owners changed, or \
         the owners have written those objects since"
    );
    writeln!(io::stdout(), "{} are expected as before the last accept", count(objects, "object"))?;
    Ok(ExitCode::SUCCESS)
}
