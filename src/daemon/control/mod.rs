//! The control socket: one JSON request and one JSON answer per connection. Only `wrap` gets two
//! answers, one as its hold begins and one as it ends.

mod caller;
mod change;
pub mod client;
pub(super) mod server;
pub(super) mod socket;
mod wrap;

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::channel::Refusal;
use crate::cluster::ApiStatus;
use crate::model::status::{StandbyMode, Status};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How long the guard loop may take over a request: `check` reads the whole kernel state.
const ANSWER_TIME: Duration = Duration::from_secs(60);
const TRANSFER_TIME: Duration = Duration::from_secs(10);

/// A request or an answer, with its sender's version. Neither side reads the body of another
/// version's message, so the body may change from release to release.
#[derive(Serialize, Deserialize)]
struct Message<T> {
    version: String,
    body: T,
}

impl<T: Serialize> Message<T> {
    fn line(body: T) -> serde_json::Result<String> {
        Ok(serde_json::to_string(&Self { version: VERSION.into(), body })? + "\n")
    }
}

#[derive(Debug, Serialize, Deserialize)]
enum Request {
    Status,
    Check,
    Discover,
    PreviewRepair,
    /// The settings in force, without secrets.
    Config,
    Metrics,
    Change(Change),
    /// Holds repairs back until the client stops sending, or for this long.
    Wrap(Duration),
}

/// A request that changes what the daemon does, and so goes into the journal.
#[derive(Debug, Serialize, Deserialize)]
enum Change {
    Pause(Duration),
    Resume,
    /// For one owner, or for all.
    Accept(Option<String>),
    UndoAccept,
    AcceptBlocks,
    Repair,
}

/// The answer to `status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub version: String,
    #[serde(flatten)]
    pub guard: Status,
    /// `None` where the API is not used.
    pub api: Option<ApiStatus>,
    pub standby_mode: StandbyMode,
}

/// What the daemon sends back, before the client reads it as the type that it asked for.
type Answer = Result<serde_json::Value, Refusal>;

fn encode(value: impl Serialize) -> Answer {
    serde_json::to_value(value).map_err(|error| Refusal::Encoding(error.to_string()))
}

async fn tell(client: &mut UnixStream, answer: Result<impl Serialize, Refusal>) -> io::Result<()> {
    let line = Message::line(answer)?;
    timeout(TRANSFER_TIME, client.write_all(line.as_bytes())).await?
}

/// Waits for the guard loop's answer to a command that it has been sent.
async fn await_answer<T>(answer: oneshot::Receiver<T>) -> Result<T, Refusal> {
    let answer = timeout(ANSWER_TIME, answer).await.map_err(|_| Refusal::NoAnswer)?;
    answer.map_err(|_| Refusal::Stopping)
}
