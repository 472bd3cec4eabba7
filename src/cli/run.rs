//! `nfmend run`.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::config::{Options, describe};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Print the settings that would be in force, without secrets, and exit
    #[arg(long)]
    check_config: bool,
}

pub fn run(Args { options, check_config }: Args) -> anyhow::Result<ExitCode> {
    if !check_config {
        return crate::daemon::run(options);
    }
    writeln!(io::stdout(), "{}", describe(&options.load()?))?;
    Ok(ExitCode::SUCCESS)
}
