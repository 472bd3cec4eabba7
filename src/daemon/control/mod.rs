//! The control socket: one JSON request and one JSON answer per connection. Only `wrap` gets two
//! answers, one as its hold begins and one as it ends.

mod caller;
pub mod client;
pub(super) mod server;
mod wrap;

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::cluster::ApiStatus;
use crate::model::status::{StandbyMode, Status};

const SOCKET: &str = "control.sock";
/// How long the guard loop may take over a request: `check` reads the whole kernel state.
const ANSWER_TIME: Duration = Duration::from_secs(60);
const TRANSFER_TIME: Duration = Duration::from_secs(10);
const TOO_BUSY: &str = "the guard loop is too busy to take a command; try again";

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
enum Request {
    Status,
    Check,
    Pause {
        millis: u64,
    },
    Resume,
    Accept,
    /// A request of its own, so that an older daemon does not take it for `Accept`.
    AcceptOwner {
        owner: String,
    },
    UndoAccept,
    AcceptBlocks,
    Discover,
    /// The settings in force, without secrets.
    Config,
    Metrics,
    /// Holds repairs back until the client stops sending, or for this long.
    Wrap {
        millis: u64,
    },
}

/// The answer to `status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub version: String,
    #[serde(flatten)]
    pub guard: Status,
    /// `None` where the API is not used.
    pub api: Option<ApiStatus>,
    /// `None` from a daemon of release 0.1.0.
    pub standby_mode: Option<StandbyMode>,
}

/// Waits for the guard loop's answer to a command that it has been sent.
async fn await_answer<T>(answer: oneshot::Receiver<T>) -> Result<T, String> {
    match timeout(ANSWER_TIME, answer).await {
        Ok(answer) => answer.map_err(|_| "the daemon is stopping".into()),
        Err(_) => Err("the guard loop does not answer; see the daemon's log".into()),
    }
}

/// A socket's address holds only 107 bytes, so this names it through a descriptor of its folder.
fn with_address<T>(state_dir: &Path, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(state_dir, flags, Mode::empty())?;
    act(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
}
