//! The command line: one file per command.

mod demo;
mod drill;
mod explain;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::Settings;

/// The exit status of a command that could not do its job.
const TROUBLE: u8 = 2;

/// Restores a Kubernetes node's routing rules in milliseconds when something wipes or edits them.
#[derive(Parser)]
#[command(name = "nfmend", version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 fine, 1 drift or a failed drill, 2 could not do the job.")]
struct Cli {
    /// Holds the saved state, the incident journal and the control socket [default: /var/lib/nfmend]
    #[arg(long, global = true, env = "NFMEND_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show a flush with and without nfmend, on a throwaway node
    Demo(demo::Args),
    /// Trace a Service, address or node port through the live rules to its pods
    Explain(explain::Args),
    /// Damage this node on purpose and measure the recovery
    Drill(drill::Args),
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let state_dir = cli.state_dir.unwrap_or_else(|| Settings::default().state_dir);
    let outcome = match cli.command {
        Command::Demo(args) => demo::run(args, &state_dir),
        Command::Explain(args) => explain::run(args, &state_dir),
        Command::Drill(args) => drill::run(args, &state_dir),
    };
    match outcome {
        Ok(code) => code,
        Err(error) if reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            // With stderr gone too, the status is all that is left to say.
            let _ = writeln!(io::stderr(), "nfmend: {error:#}");
            ExitCode::from(TROUBLE)
        }
    }
}

/// A write to stdout is the only one whose error commands pass on without context.
fn reader_left(error: &anyhow::Error) -> bool {
    let broken = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    error.chain().count() == 1 && error.downcast_ref().is_some_and(broken)
}
