//! `nfmend accept`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use crate::daemon::control::client;
use crate::report::summary::count;

pub fn run(state_dir: &Path) -> anyhow::Result<ExitCode> {
    match client::accept(state_dir)? {
        0 => writeln!(io::stdout(), "nothing had drifted; the live state is the expected state")?,
        objects => writeln!(io::stdout(), "accepted {} as expected", count(objects, "object"))?,
    }
    Ok(ExitCode::SUCCESS)
}
