//! `nfmend wrap`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::{foreground, remark};
use crate::config::duration;
use crate::daemon::control::client::Hold;

/// The exit statuses that a shell gives.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const SIGNAL_BASE: i32 = 128;

#[derive(clap::Args)]
#[command(after_help = "Exit status: the command's; 128 plus the signal if one ended it; 126 if \
                        it cannot be run, 127 if it is not found.")]
pub struct Args {
    /// Repairs resume after this long, even if the command still runs
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration::parse)]
    max_hold: Duration,
    /// The program and its arguments; no shell is involved
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(Args { max_hold, command }: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    ensure!(max_hold.as_millis() > 0, "--max-hold needs a length, such as 10m");
    let (program, arguments) = command.split_first().context("name a command")?;
    // Whatever is wrong with the daemon, a firewall must still load.
    let hold = Hold::begin(state_dir, max_hold).inspect_err(|error| {
        remark(&format!("warning: running the command without holding repairs back: {error:#}"));
    });
    let ended = foreground::run(Command::new(program).args(arguments));
    if let Ok(Err(error)) = hold.map(Hold::end) {
        remark(&format!("warning: {error:#}"));
    }
    Ok(ExitCode::from(match ended {
        Ok(status) => status.code().unwrap_or(SIGNAL_BASE + status.signal().unwrap_or(0)) as u8,
        Err(error) => {
            remark(&format!("cannot run {program:?}: {error}"));
            if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }
        }
    }))
}
