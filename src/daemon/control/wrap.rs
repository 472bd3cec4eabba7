//! The daemon's side of `nfmend wrap`: repairs are held back for as long as a connection lasts.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::{await_answer, tell};
use crate::channel::{Command, Commander, Refusal};
use crate::config::duration::brief;

const MAX_HOLDS: usize = 32;
const RETRY_AFTER: Duration = Duration::from_millis(20);

/// Begins and ends holds in the guard loop, in pairs.
#[derive(Clone)]
pub struct Wraps {
    commander: Commander,
    places: Arc<Semaphore>,
}

impl Wraps {
    pub fn new(commander: Commander) -> Self {
        Self { commander, places: Arc::new(Semaphore::new(MAX_HOLDS)) }
    }

    /// Holds repairs back until the client stops sending or dies, or for `limit`.
    pub async fn hold(self, mut client: UnixStream, limit: Duration) -> io::Result<()> {
        let Ok(_place) = self.places.try_acquire() else {
            return refuse(&mut client, Refusal::TooManyWraps(MAX_HOLDS)).await;
        };
        let pid = client.peer_cred()?.pid().unwrap_or_default();
        let (done, begun) = oneshot::channel();
        if !self.commander.send(Command::BeginWrap(done)) {
            return refuse(&mut client, Refusal::TooBusy).await;
        }
        // From here on every path must reach `end`, or repairs would be held back for good.
        tracing::info!(pid, "holding repairs back for `nfmend wrap`");
        let _ = tell(&mut client, await_answer(begun).await).await;
        let is_late = timeout(limit, client.read_u8()).await.is_err();
        let repaired = self.end().await;
        if !is_late {
            tracing::info!(pid, "`nfmend wrap` no longer holds repairs back");
            return tell(&mut client, repaired).await;
        }
        let limit = brief(limit.as_secs_f64());
        tracing::warn!(pid, limit, "repairs resume while the command of `nfmend wrap` still runs");
        refuse(&mut client, Refusal::HoldExpired(limit)).await
    }

    async fn end(&self) -> Result<(), Refusal> {
        loop {
            let (done, ended) = oneshot::channel();
            if self.commander.send(Command::EndWrap(done)) {
                return await_answer(ended).await;
            }
            sleep(RETRY_AFTER).await;
        }
    }
}

async fn refuse(client: &mut UnixStream, refusal: Refusal) -> io::Result<()> {
    tell(client, Err::<(), _>(refusal)).await
}
