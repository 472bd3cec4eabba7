//! Running the stock tools.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::model::key::printable;

/// The caller's `PATH`, and the folders that only root's has.
pub fn search_path() -> OsString {
    let mut path =
        std::env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or("/bin".into());
    path.push(":/usr/local/sbin:/usr/sbin:/sbin:/usr/bin");
    path
}

/// nfmend's own executable.
pub fn nfmend() -> anyhow::Result<PathBuf> {
    std::env::current_exe().context("cannot find nfmend's own executable")
}

pub fn locate(program: &str) -> anyhow::Result<PathBuf> {
    let package = match program {
        "ip" => "iproute2",
        "nft" => "nftables",
        "sysctl" => "procps",
        "sh" => "dash",
        _ if program.contains("tables") => "iptables",
        _ => program,
    };
    std::env::split_paths(&search_path())
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
        .with_context(|| format!("`{program}` was not found; install the {package} package"))
}

/// Runs `words` to their end with a short `input`.
pub fn run(words: &[impl AsRef<str>], input: &str) -> anyhow::Result<()> {
    let words: Vec<_> = words.iter().map(AsRef::as_ref).collect();
    let (program, arguments) = words.split_first().context("an empty command")?;
    let mut command = Command::new(locate(program)?);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot start `{program}`"))?;
    // A tool that ends without reading says why itself.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output().with_context(|| format!("lost track of `{program}`"))?;
    let complaint = printable(output.stderr.trim_ascii());
    ensure!(output.status.success(), "`{}` failed: {complaint}", words.join(" "));
    Ok(())
}
