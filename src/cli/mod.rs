//! The command line: one file per command, or pair of commands.

mod accept;
mod bundle;
mod check;
mod discover;
mod doctor;
mod drill;
mod explain;
mod foreground;
mod incidents;
mod packaging;
mod pause;
mod pods;
#[cfg(test)]
mod reference;
mod repair;
mod run;
mod status;
mod wrap;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::{Options, Settings};
use crate::model::key::{printable, shorten};
use crate::model::redact;

/// The exit status of a command that could not do its job.
const TROUBLE: u8 = 2;
/// Room for the help, which clap prints as an error when no command is named.
const MAX_USAGE_BYTES: usize = 4096;

/// Restores a Kubernetes node's routing rules in milliseconds when something wipes or edits them.
///
/// nfmend remembers what kube-proxy, kubelet and the CNI plugins last wrote, and puts that back
/// when any other program changes it. Other people's rules are left alone. `nfmend run` is the
/// daemon; it needs no configuration, and reads /etc/nfmend/config.toml if that exists.
///
/// To change guarded rules by hand, run `nfmend pause --for 10m`, make the change, then run
/// `nfmend accept` and `nfmend resume`.
#[derive(Parser)]
#[command(name = "nfmend", version, max_term_width = 100)]
#[command(
    after_help = "Exit status: 0 fine, 1 drift, a broken Service or a failed drill, 2 could not do the job."
)]
struct Cli {
    /// Holds the saved state, the incident journal and the control socket [default: /var/lib/nfmend]
    #[arg(long, global = true, env = "NFMEND_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Guard this node's rules (the daemon)
    Run(run::Args),
    /// Show whether Services work, what is guarded, and whether it is in sync
    Status(status::Args),
    /// Compare the kernel with the expected state, and print the difference
    Check(check::Args),
    /// Print the incident journal
    Incidents(incidents::Args),
    /// Write one archive for a post-mortem: config, status, journal, metrics and rules
    Bundle(bundle::Args),
    /// Stop repairs for a while, for maintenance
    Pause(pause::Args),
    /// End a pause
    Resume,
    /// Repair what has drifted once, now, even in audit mode or a pause
    Repair(repair::Args),
    /// Take the live state as expected, after showing what that takes
    Accept(accept::Args),
    /// Run a command, such as a slow firewall script, with repairs held back and the standby up
    Wrap(wrap::Args),
    /// Show a flush with and without nfmend, on a throwaway node
    Demo,
    /// Trace a Service, address or node port through the live rules to its pods
    Explain(explain::Args),
    /// Damage this node on purpose and measure the recovery
    Drill(drill::Args),
    /// Say what would stop nfmend from working on this node, and how to mend it
    Doctor(doctor::Args),
    /// List the rules that nobody guards, by writer, as config entries that would guard them
    Discover(discover::Args),
    /// Print a shell's completion script
    Completions(packaging::Completions),
    /// Write the man pages
    #[command(hide = true)]
    Manual(packaging::Manual),
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() => return refuse(&mistake),
        Err(help) => help.exit(),
    };
    let state_dir = || cli.state_dir.clone().unwrap_or_else(configured_state_dir);
    let outcome = match cli.command {
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(args, &state_dir()),
        Command::Check(args) => check::run(args, &state_dir()),
        Command::Incidents(args) => incidents::run(args, &state_dir()),
        Command::Bundle(args) => bundle::run(args),
        Command::Pause(args) => pause::run(args, &state_dir()),
        Command::Resume => pause::resume(&state_dir()),
        Command::Repair(args) => repair::run(args, &state_dir()),
        Command::Accept(args) => accept::run(args, &state_dir()),
        Command::Wrap(args) => wrap::run(args, &state_dir()),
        Command::Demo => drill::demo(),
        Command::Explain(args) => explain::run(args, &state_dir()),
        Command::Drill(args) => drill::run(args, &state_dir()),
        Command::Doctor(args) => doctor::run(args),
        Command::Discover(args) => discover::run(args),
        Command::Completions(args) => packaging::completions(args),
        Command::Manual(args) => packaging::manual(args),
    };
    match outcome {
        Ok(code) => code,
        Err(error) if reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            remark(&format!("{error:#}"));
            ExitCode::from(TROUBLE)
        }
    }
}

/// clap quotes the argument that it refuses, whatever is in it.
fn refuse(mistake: &clap::Error) -> ExitCode {
    for line in shorten(mistake.to_string(), MAX_USAGE_BYTES).lines() {
        let words = Vec::from_iter(line.split('\'').map(redact::url));
        let _ = writeln!(io::stderr(), "{}", printable(words.join("'").as_bytes()));
    }
    ExitCode::from(TROUBLE)
}

/// A write to stdout is the only one whose error commands pass on without context.
fn reader_left(error: &anyhow::Error) -> bool {
    let broken = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    error.chain().count() == 1 && error.downcast_ref().is_some_and(broken)
}

/// Where a daemon started without flags keeps its state. A broken config file must not keep an
/// operator from `pause`, so it counts as none.
fn configured_state_dir() -> PathBuf {
    let loaded = Options::without_flags().load();
    loaded.map_or_else(|_| Settings::default(), |config| config.settings).state_dir
}

fn remark(text: &str) {
    // With stderr gone, the exit status is all that is left to say.
    let _ = writeln!(io::stderr(), "nfmend: {}", printable(text.as_bytes()));
}

/// Asks on the terminal. Anything but a yes is a no.
fn agrees(question: &str) -> io::Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

/// The exit status of a command that judges, which stands even if its reader left early.
fn verdict(fine: bool, printed: io::Result<()>) -> anyhow::Result<ExitCode> {
    match printed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(if fine { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_collide() {
        super::Cli::command().debug_assert();
    }
}
