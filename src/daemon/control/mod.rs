//! The control socket: one JSON request and one JSON answer per connection.

pub mod client;
pub(super) mod server;

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::cluster::ApiStatus;
use crate::model::status::Status;

const SOCKET: &str = "control.sock";
/// How long the guard loop may take over a request: `check` reads the whole kernel state.
const ANSWER_TIME: Duration = Duration::from_secs(60);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
enum Request {
    Status,
    Check,
    Pause { millis: u64 },
    Resume,
    Accept,
}

/// The answer to `status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub version: String,
    #[serde(flatten)]
    pub guard: Status,
    /// `None` where the API is not used.
    pub api: Option<ApiStatus>,
}

/// A socket's address holds only 107 bytes, so this names it through a descriptor of its folder.
fn with_address<T>(state_dir: &Path, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(state_dir, flags, Mode::empty())?;
    act(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
}
