//! `nfmend resume`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use crate::daemon::control::client;

pub fn run(state_dir: &Path) -> anyhow::Result<ExitCode> {
    client::resume(state_dir)?.iter().for_each(|warning| super::remark(warning));
    writeln!(io::stdout(), "resumed")?;
    Ok(ExitCode::SUCCESS)
}
