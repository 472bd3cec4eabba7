//! `nfmend demo`.

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

/// The demo keeps its state in memory, and never in the host's state directory.
pub fn run(_args: Args, _state_dir: &Path) -> anyhow::Result<ExitCode> {
    let healed = crate::drill::demo::run(&mut std::io::stdout())?;
    Ok(if healed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
