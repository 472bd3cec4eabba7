//! What commands ask of a running daemon.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;

use super::{ANSWER_TIME, Overview, Request, with_address};
use crate::model::status::{Check, Unguarded};

const HUNG_UP: &str = "the daemon hung up without an answer; see its log";
const MAX_ANSWER_BYTES: u64 = 256 << 20;
/// A stuck daemon must not keep a firewall from loading for longer than this.
const MAX_WAIT_FOR_HOLD: Duration = Duration::from_secs(20);

pub fn status(state_dir: &Path) -> anyhow::Result<Overview> {
    ask(state_dir, &Request::Status)
}

pub fn check(state_dir: &Path) -> anyhow::Result<Check> {
    ask(state_dir, &Request::Check)
}

pub fn discover(state_dir: &Path) -> anyhow::Result<Vec<Unguarded>> {
    ask(state_dir, &Request::Discover)
}

/// The settings in force as a config file, without secrets.
pub fn config(state_dir: &Path) -> anyhow::Result<String> {
    ask(state_dir, &Request::Config)
}

/// The page `/metrics`, wherever the daemon listens.
pub fn metrics(state_dir: &Path) -> anyhow::Result<String> {
    ask(state_dir, &Request::Metrics)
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
pub fn accept(state_dir: &Path, owner: Option<String>) -> anyhow::Result<usize> {
    ask(state_dir, &owner.map_or(Request::Accept, |owner| Request::AcceptOwner { owner }))
}

/// Gives the number of objects that are expected as before.
pub fn undo_accept(state_dir: &Path) -> anyhow::Result<usize> {
    ask(state_dir, &Request::UndoAccept)
}

pub fn accept_blocks(state_dir: &Path) -> anyhow::Result<()> {
    ask(state_dir, &Request::AcceptBlocks)
}

/// Repairs are held back until this is ended or dropped, or the process dies.
pub struct Hold(BufReader<UnixStream>);

impl Hold {
    /// In force, for at most `limit`, once this returns.
    pub fn begin(state_dir: &Path, limit: Duration) -> anyhow::Result<Self> {
        let mut hold = Self(BufReader::new(connect(state_dir)?));
        let request = Request::Wrap { millis: limit.as_millis().try_into()? };
        writeln!(hold.0.get_mut(), "{}", serde_json::to_string(&request)?).context(HUNG_UP)?;
        hold.await_answer(MAX_WAIT_FOR_HOLD)?;
        Ok(hold)
    }

    /// Returns once the repairs have been tried. An error says why the hold ended early.
    pub fn end(mut self) -> anyhow::Result<()> {
        self.0.get_ref().shutdown(Shutdown::Write).context(HUNG_UP)?;
        self.await_answer(ANSWER_TIME + Duration::from_secs(5))
    }

    fn await_answer(&mut self, patience: Duration) -> anyhow::Result<()> {
        self.0.get_ref().set_read_timeout(Some(patience))?;
        let mut answer = Vec::new();
        let read = (&mut self.0).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut answer);
        decode(read, &answer)
    }
}

fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> anyhow::Result<T> {
    let mut stream = connect(state_dir)?;
    let mut answer = Vec::new();
    stream.set_read_timeout(Some(ANSWER_TIME + Duration::from_secs(5)))?;
    let exchange = writeln!(stream, "{}", serde_json::to_string(request)?)
        .and_then(|()| stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer));
    decode(exchange, &answer)
}

fn decode<T: DeserializeOwned>(read: io::Result<usize>, answer: &[u8]) -> anyhow::Result<T> {
    match read {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("the daemon does not answer; see whether it is stopped or stuck")
        }
        Ok(0) | Err(_) => bail!(HUNG_UP),
        Ok(_) => {}
    }
    let answer: Result<T, String> = serde_json::from_slice(answer)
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
