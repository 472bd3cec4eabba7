//! `nfmend drill`.

use std::path::Path;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _state_dir: &Path) -> anyhow::Result<ExitCode> {
    anyhow::bail!("this build has no `drill` command")
}
