//! Why the daemon did not do what a command asked.

use serde::{Deserialize, Serialize};

/// It travels over the control socket, and the command prints it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the guard loop is too busy to take a command; try again")]
    TooBusy,
    #[error("the daemon is stopping")]
    Stopping,
    #[error("the guard loop does not answer, so nothing was changed; see the daemon's log")]
    NoAnswer,
    #[error("the daemon has begun, but is not done yet; `nfmend incidents` will show when it is")]
    Unfinished,
    #[error("cannot read {store}: {error}")]
    Unreadable { store: String, error: String },
    #[error("too many checks are running; try again")]
    TooManyChecks,
    #[error("{0} other commands are wrapped already")]
    TooManyWraps(usize),
    #[error(
        "repairs resumed after {0}, while the command still ran; allow it longer with --max-hold"
    )]
    HoldExpired(String),
    #[error("the daemon does not know this request; restart it, so that it is of the same build")]
    UnknownRequest,
    #[error("the daemon cannot encode its answer: {0}")]
    Encoding(String),
}
