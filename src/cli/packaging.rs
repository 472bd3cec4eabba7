//! `nfmend completions` and `nfmend manual`, whose output goes into the packages.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell to complete for
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct Manual {
    /// Where to write nfmend.1 and a page for each command
    directory: PathBuf,
}

pub fn completions(args: Completions) -> anyhow::Result<ExitCode> {
    // Through a buffer, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::Cli::command(), "nfmend", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn manual(Manual { directory }: Manual) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(super::Cli::command(), &directory)
        .with_context(|| format!("cannot write the man pages to {}", directory.display()))?;
    Ok(ExitCode::SUCCESS)
}
