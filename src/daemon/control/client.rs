//! What commands ask of a running daemon.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};

use super::{ANSWER_TIME, Change, Message, Overview, Request, VERSION, socket};
use crate::channel::Refusal;
use crate::model::record::RepairSummary;
use crate::model::status::{Check, Unguarded};

const MAX_ANSWER_BYTES: u64 = 256 << 20;
/// Longer than the daemon waits for its guard loop, so that its own reason arrives first.
const MAX_WAIT: Duration = ANSWER_TIME.saturating_add(Duration::from_secs(5));
/// A stuck daemon must not keep a firewall from loading for longer than this.
const MAX_WAIT_FOR_HOLD: Duration = Duration::from_secs(20);

/// Why a command got no result from the daemon.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no daemon is running with the state directory {0}; start `nfmend run`, or name its \
         directory with --state-dir"
    )]
    NoDaemon(PathBuf),
    #[error("permission denied: only the daemon's user may use the socket in {0}; try sudo")]
    Forbidden(PathBuf),
    #[error("cannot reach the daemon through {0}: {1}")]
    Unreachable(PathBuf, io::Error),
    #[error("the daemon does not answer; see whether it is stopped or stuck")]
    Silent,
    #[error("the daemon hung up without an answer; see its log")]
    HungUp,
    #[error(
        "the daemon is of another version ({0}) than this command ({VERSION}), so nothing was \
         done; if nfmend was upgraded, restart the daemon, or else use the daemon's own binary"
    )]
    OtherVersion(String),
    #[error("cannot understand the daemon ({0}); restart it, so that it is of the same build")]
    Garbled(serde_json::Error),
    #[error(transparent)]
    Refused(Refusal),
}

type Result<T> = std::result::Result<T, Error>;

pub fn status(state_dir: &Path) -> Result<Overview> {
    ask(state_dir, &Request::Status)
}

pub fn check(state_dir: &Path) -> Result<Check> {
    ask(state_dir, &Request::Check)
}

pub fn discover(state_dir: &Path) -> Result<Vec<Unguarded>> {
    ask(state_dir, &Request::Discover)
}

/// The settings in force as a config file, without secrets.
pub fn config(state_dir: &Path) -> Result<String> {
    ask(state_dir, &Request::Config)
}

/// The page `/metrics`, wherever the daemon listens.
pub fn metrics(state_dir: &Path) -> Result<String> {
    ask(state_dir, &Request::Metrics)
}

/// In force once this returns. Gives a warning if a restart of the daemon would forget it.
pub fn pause(state_dir: &Path, length: Duration) -> Result<Option<String>> {
    ask(state_dir, &Request::Change(Change::Pause(length)))
}

/// Gives a warning if a restart of the daemon would forget it.
pub fn resume(state_dir: &Path) -> Result<Option<String>> {
    ask(state_dir, &Request::Change(Change::Resume))
}

/// Gives the number of drifted objects that were accepted.
pub fn accept(state_dir: &Path, owner: Option<String>) -> Result<usize> {
    ask(state_dir, &Request::Change(Change::Accept(owner)))
}

/// Gives the number of objects that are expected as before.
pub fn undo_accept(state_dir: &Path) -> Result<usize> {
    ask(state_dir, &Request::Change(Change::UndoAccept))
}

pub fn accept_blocks(state_dir: &Path) -> Result<()> {
    ask(state_dir, &Request::Change(Change::AcceptBlocks))
}

/// Repairs once, even in audit mode or a pause.
pub fn repair(state_dir: &Path) -> Result<RepairSummary> {
    ask(state_dir, &Request::Change(Change::Repair))
}

/// What `repair` would do.
pub fn preview_repair(state_dir: &Path) -> Result<RepairSummary> {
    ask(state_dir, &Request::PreviewRepair)
}

/// Repairs are held back until this is ended or dropped, or the process dies.
pub struct Hold(Connection);

impl Hold {
    /// In force, for at most `limit`, once this returns.
    pub fn begin(state_dir: &Path, limit: Duration) -> Result<Self> {
        let mut connection = Connection::open(state_dir, &Request::Wrap(limit))?;
        connection.answer(MAX_WAIT_FOR_HOLD).map(|()| Self(connection))
    }

    /// Returns once the repairs have been tried. An error says why the hold ended early.
    pub fn end(mut self) -> Result<()> {
        self.0.0.get_ref().shutdown(Shutdown::Write).map_err(|_| Error::HungUp)?;
        self.0.answer(MAX_WAIT)
    }
}

fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<T> {
    Connection::open(state_dir, request)?.answer(MAX_WAIT)
}

struct Connection(BufReader<UnixStream>);

impl Connection {
    fn open(state_dir: &Path, request: &Request) -> Result<Self> {
        let mut stream = socket::connect(state_dir).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NoDaemon(state_dir.into()),
            ErrorKind::PermissionDenied => Error::Forbidden(state_dir.into()),
            _ => Error::Unreachable(state_dir.into(), error),
        })?;
        let line = Message::line(request).map_err(Error::Garbled)?;
        stream.write_all(line.as_bytes()).map_err(|_| Error::HungUp)?;
        Ok(Self(BufReader::new(stream)))
    }

    fn answer<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        self.0.get_ref().set_read_timeout(Some(patience)).map_err(|_| Error::HungUp)?;
        let mut line = Vec::new();
        match (&mut self.0).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(Error::Silent),
            Ok(0) | Err(_) => Err(Error::HungUp),
            Ok(_) => decode(&line),
        }
    }
}

fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    match serde_json::from_slice::<Message<IgnoredAny>>(line) {
        Ok(message) if message.version == VERSION => {}
        Ok(message) => return Err(Error::OtherVersion(message.version)),
        Err(error) if error.is_data() => return Err(Error::OtherVersion("an earlier one".into())),
        Err(_) => return Err(Error::HungUp),
    }
    let message: Message<std::result::Result<T, Refusal>> =
        serde_json::from_slice(line).map_err(Error::Garbled)?;
    message.body.map_err(Error::Refused)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemon_of_another_version_is_named_with_the_mend() {
        for (answer, version) in [
            (r#"{"version":"9.0.0","body":{"Ok":7}}"#, "(9.0.0)"),
            (r#"{"Err":"the daemon does not know this request; restart it"}"#, "(an earlier one)"),
        ] {
            let error = decode::<usize>(answer.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(version) && error.contains("restart the daemon"), "{error}");
        }
        let own = Message::line(Ok::<_, Refusal>(7)).unwrap();
        assert_eq!(decode::<usize>(own.as_bytes()).unwrap(), 7);
    }
}
