//! `nfmend pause` and `nfmend resume`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use crate::config::duration;
use crate::daemon::control::client;

#[derive(clap::Args)]
pub struct Args {
    /// How long, such as 90s, 15m or "1h 30m"; repairs then resume by themselves
    #[arg(long = "for", value_name = "DURATION", value_parser = duration::parse)]
    length: Duration,
}

pub fn run(Args { length }: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(length.as_millis() > 0, "a pause needs a length; `nfmend resume` ends one");
    client::pause(state_dir, length)?.iter().for_each(|warning| super::remark(warning));
    let length = humantime::format_duration(length);
    writeln!(
        io::stdout(),
        "paused for {length}; guarded rules that you change or flush come back when it ends, unless \
         you accept them: see `nfmend accept --dry-run`"
    )?;
    Ok(ExitCode::SUCCESS)
}

pub fn resume(state_dir: &Path) -> anyhow::Result<ExitCode> {
    client::resume(state_dir)?.iter().for_each(|warning| super::remark(warning));
    writeln!(io::stdout(), "resumed")?;
    Ok(ExitCode::SUCCESS)
}
