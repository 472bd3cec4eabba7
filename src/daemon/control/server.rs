//! The daemon's end of the control socket.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::UCred;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::wrap::Wraps;
use super::{
    ANSWER_TIME, Overview, Request, SOCKET, TOO_BUSY, TRANSFER_TIME, await_answer, caller,
    with_address,
};
use crate::channel::{Command, Commander, Heartbeat};
use crate::cluster::ApiWatcher;
use crate::config::duration::{MAX_DURATION, brief};
use crate::config::{ApiAccess, Config, Settings, describe};
use crate::daemon::pause;
use crate::daemon::records::Records;
use crate::model::record::{CommandKind, CommandRecord, Record};
use crate::model::status::Status;
use crate::report::metrics::Metrics;

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST_BYTES: u64 = 1024;

/// The caller holds the state directory's lock, so a socket found there is a dead daemon's.
pub fn bind(state_dir: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(state_dir.join(SOCKET));
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // The file takes its mode from the socket, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    with_address(state_dir, |address| Ok(net::bind(&socket, &SocketAddrUnix::new(address)?)?))?;
    net::listen(&socket, 128)?;
    UnixListener::from_std(socket.into())
}

pub struct Server {
    pub state_dir: PathBuf,
    pub commander: Commander,
    pub metrics: Arc<Metrics>,
    pub api_watcher: Option<ApiWatcher>,
    pub settings: watch::Receiver<Arc<Settings>>,
    /// `None` until the guard loop has first read the kernel.
    pub status: watch::Receiver<Option<Status>>,
    pub config_problem: watch::Receiver<Option<String>>,
    pub api: ApiAccess,
    pub records: Arc<Records>,
    pub heartbeat: Arc<Heartbeat>,
}

impl Server {
    pub async fn serve(self, listener: UnixListener) {
        let wraps = Wraps::new(self.commander.clone());
        let (server, mut clients) = (Arc::new(self), JoinSet::new());
        loop {
            tokio::select! {
                Some(_) = clients.join_next() => {}
                client = listener.accept(), if clients.len() < MAX_CLIENTS => match client {
                    Ok((stream, _)) => drop(clients.spawn(server.clone().converse(stream, wraps.clone()))),
                    Err(_) => sleep(Duration::from_millis(50)).await,
                },
            }
        }
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream, wraps: Wraps) -> io::Result<()> {
        let peer = stream.peer_cred()?;
        let user = peer.uid();
        if user != 0 && user != rustix::process::geteuid().as_raw() {
            return Ok(());
        }
        let mut line = Vec::new();
        let mut reader = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES));
        timeout(TRANSFER_TIME, reader.read_until(b'\n', &mut line)).await??;
        let answer = match serde_json::from_slice(&line) {
            Ok(Request::Status) => encode(self.overview().await),
            Ok(Request::Check) => encode(self.ask(Command::Check).await.flatten()),
            Ok(Request::Pause { millis }) => encode(
                self.pause(peer, Some(Duration::from_millis(millis).min(MAX_DURATION))).await,
            ),
            Ok(Request::Resume) => encode(self.pause(peer, None).await),
            Ok(Request::Accept) => encode(self.accept(peer, None).await),
            Ok(Request::AcceptOwner { owner }) => encode(self.accept(peer, Some(owner)).await),
            Ok(Request::Discover) => encode(self.ask(Command::Discover).await),
            Ok(Request::UndoAccept) => encode(self.undo_accept(peer).await),
            Ok(Request::AcceptBlocks) => encode(self.accept_blocks(peer).await),
            Ok(Request::Config) => encode(Ok(self.config())),
            Ok(Request::Metrics) => encode(self.metrics()),
            Ok(Request::Wrap { millis }) => {
                // A task of its own, so that a long hold takes no other client's place.
                tokio::spawn(wraps.hold(stream, Duration::from_millis(millis).min(MAX_DURATION)));
                return Ok(());
            }
            Err(_) => encode::<()>(Err("the daemon does not know this request; restart it".into())),
        }?;
        timeout(TRANSFER_TIME, stream.write_all(&answer)).await?
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, String> {
        let (tell, answer) = oneshot::channel();
        if !self.commander.send(command(tell)) {
            return Err(TOO_BUSY.into());
        }
        await_answer(answer).await
    }

    async fn overview(&self) -> Result<Overview, String> {
        // Before the first read there is no drift to tell of, which would pass for "in sync".
        let mut status = self.status.clone();
        if timeout(ANSWER_TIME, status.wait_for(Option::is_some)).await.is_err() {
            return Err("the daemon has not read the kernel yet; see its log".into());
        }
        let mut guard = self.ask(Command::Status).await?;
        guard.warnings.extend(self.config_problem.borrow().clone());
        guard.warnings.extend(self.api_watcher.iter().filter_map(ApiWatcher::warning));
        let api = self.api_watcher.as_ref().map(ApiWatcher::status);
        let standby_mode = Some(self.settings.borrow().standby);
        Ok(Overview { version: env!("CARGO_PKG_VERSION").into(), guard, api, standby_mode })
    }

    fn config(&self) -> String {
        let settings = Settings::clone(&self.settings.borrow());
        describe(&Config { settings, api: self.api.clone() })
    }

    fn metrics(&self) -> Result<String, String> {
        let page = self.metrics.render(self.status.borrow().as_ref(), &self.heartbeat);
        page.map_err(|error| error.to_string())
    }

    fn journal(&self, record: CommandRecord) {
        self.records.add(Record::Command(Box::new(record)));
    }

    async fn accept(&self, peer: UCred, owner: Option<String>) -> Result<usize, String> {
        let record = caller::record(peer, CommandKind::Accept).await;
        let objects = self.ask(|done| Command::Accept(owner.clone(), done)).await.flatten()?;
        self.journal(CommandRecord { owner, object_count: Some(objects), ..record });
        tracing::info!(drifted = objects, "the live state is now expected");
        Ok(objects)
    }

    async fn undo_accept(&self, peer: UCred) -> Result<usize, String> {
        let record = caller::record(peer, CommandKind::UndoAccept).await;
        let objects = self.ask(Command::UndoAccept).await?;
        self.journal(CommandRecord { object_count: Some(objects), ..record });
        tracing::info!(objects, "the expected state is as before the last accept");
        Ok(objects)
    }

    async fn accept_blocks(&self, peer: UCred) -> Result<(), String> {
        let record = caller::record(peer, CommandKind::AcceptBlocks).await;
        self.ask(Command::AcceptBlocks).await?;
        self.journal(record);
        Ok(())
    }

    async fn pause(&self, peer: UCred, length: Option<Duration>) -> Result<Option<String>, String> {
        let kind = if length.is_some() { CommandKind::Pause } else { CommandKind::Resume };
        let record = caller::record(peer, kind).await;
        self.ask(|done| Command::Pause(length, done)).await?;
        self.journal(CommandRecord { seconds: length.map(|it| it.as_secs_f64()), ..record });
        match length {
            Some(length) => {
                tracing::info!(length = brief(length.as_secs_f64()), "paused by command")
            }
            None => tracing::info!("resumed by command"),
        }
        let state_dir = self.state_dir.clone();
        let saved = tokio::task::spawn_blocking(move || pause::save(&state_dir, length)).await;
        Ok(saved.unwrap_or_else(|error| Err(error.into())).err().map(|error| {
            self.metrics.save_failures.with_label_values(&["pause"]).inc();
            format!("a restart of the daemon would forget this, as it cannot be saved: {error}")
        }))
    }
}

fn encode<T: Serialize>(answer: Result<T, String>) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&answer)
}
