//! `nfmend manual`, for packagers.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write nfmend.1 and a page for each command
    directory: PathBuf,
}

pub fn run(Args { directory }: Args) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(super::Cli::command(), &directory)
        .with_context(|| format!("cannot write the man pages to {}", directory.display()))?;
    Ok(ExitCode::SUCCESS)
}
