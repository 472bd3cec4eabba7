//! `nfmend run`.

use std::io::{self, Write};
use std::path::PathBuf;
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

/// `state_dir` is the flag's or the environment's, which the config file yields to.
pub fn run(args: Args, state_dir: Option<PathBuf>) -> anyhow::Result<ExitCode> {
    let options = Options { state_dir_flag: state_dir, ..args.options };
    if !args.check_config {
        return crate::daemon::run(options);
    }
    writeln!(io::stdout(), "{}", describe(&options.load()?))?;
    Ok(ExitCode::SUCCESS)
}
