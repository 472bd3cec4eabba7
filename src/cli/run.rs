//! `nfmend run`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::config::Options;

/// `state_dir` is the flag or the environment's, which the config file yields to.
pub fn run(options: Options, state_dir: Option<PathBuf>) -> anyhow::Result<ExitCode> {
    crate::daemon::run(Options { state_dir_flag: state_dir, ..options })
}
