//! What commands ask of a running daemon.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;

use super::{ANSWER_TIME, Overview, Request, with_address};
use crate::model::status::Check;

const LARGEST_ANSWER: u64 = 256 << 20;

pub fn status(state_dir: &Path) -> anyhow::Result<Overview> {
    ask(state_dir, &Request::Status)
}

pub fn check(state_dir: &Path) -> anyhow::Result<Check> {
    ask(state_dir, &Request::Check)
}

/// In force once this returns. Gives a warning if a restart of the daemon would forget it.
pub fn pause(state_dir: &Path, length: Duration) -> anyhow::Result<Option<String>> {
    ask(state_dir, &Request::Pause { millis: length.as_millis().try_into()? })
}

/// Gives a warning if a restart of the daemon would forget it.
pub fn resume(state_dir: &Path) -> anyhow::Result<Option<String>> {
    ask(state_dir, &Request::Resume)
}

/// Gives the number of drifted objects that were accepted.
pub fn accept(state_dir: &Path) -> anyhow::Result<usize> {
    ask(state_dir, &Request::Accept)
}

fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> anyhow::Result<T> {
    let mut stream = connect(state_dir)?;
    let mut answer = Vec::new();
    stream.set_read_timeout(Some(ANSWER_TIME + Duration::from_secs(5)))?;
    let exchange = writeln!(stream, "{}", serde_json::to_string(request)?)
        .and_then(|()| stream.take(LARGEST_ANSWER).read_to_end(&mut answer));
    match exchange {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("the daemon does not answer; see whether it is stopped or stuck")
        }
        Ok(0) | Err(_) => bail!("the daemon hung up without an answer; see its log"),
        Ok(_) => {}
    }
    let answer: Result<T, String> = serde_json::from_slice(&answer)
        .context("cannot understand the daemon; if nfmend was upgraded, restart it")?;
    answer.map_err(|error| anyhow!(error))
}

fn connect(state_dir: &Path) -> anyhow::Result<UnixStream> {
    let folder = state_dir.display();
    with_address(state_dir, |address| UnixStream::connect(address)).map_err(|error| {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                "no daemon is running with the state directory {folder}; start `nfmend run`, \
                 or name its directory with --state-dir"
            ),
            ErrorKind::PermissionDenied => anyhow!(
                "permission denied: only the daemon's user may use the socket in {folder}; try sudo"
            ),
            _ => anyhow!("cannot reach the daemon through {folder}: {error}"),
        }
    })
}
