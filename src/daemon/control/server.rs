//! The daemon's end of the control socket.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::socket::ControlSocket;
use super::wrap::Wraps;
use super::{ANSWER_TIME, Answer, Message, Overview, Request, TRANSFER_TIME, VERSION};
use super::{await_answer, change, encode, tell};
use crate::channel::{Command, Commander, Heartbeat, Refusal};
use crate::cluster::ApiWatcher;
use crate::config::duration::MAX_DURATION;
use crate::config::{ApiAccess, Config, Settings, describe};
use crate::daemon::pause;
use crate::daemon::records::Records;
use crate::model::key::printable;
use crate::model::status::Status;
use crate::report::clients::Clients;
use crate::report::metrics::Metrics;

const MAX_CLIENTS: usize = 128;
const MAX_REQUEST_BYTES: u64 = 1024;
/// How often the daemon checks that its socket is still there.
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// What the answers to requests are made from.
pub struct Server {
    pub state_dir: PathBuf,
    pub commander: Commander,
    pub metrics: Arc<Metrics>,
    pub api_watcher: Option<ApiWatcher>,
    pub settings: watch::Receiver<Arc<Settings>>,
    /// `None` until the guard loop has first read the kernel.
    pub status: watch::Receiver<Option<Status>>,
    pub config_problem: watch::Receiver<Option<String>>,
    /// Why the state directory cannot be written.
    pub disk_problem: watch::Sender<Option<String>>,
    pub api: ApiAccess,
    pub records: Arc<Records>,
    pub heartbeat: Arc<Heartbeat>,
}

impl Server {
    /// Answers clients and keeps the socket in place, until the daemon ends.
    pub async fn serve(self, mut socket: ControlSocket) {
        let wraps = Wraps::new(self.commander.clone());
        let (server, mut clients) = (Arc::new(self), Clients::new(MAX_CLIENTS));
        let mut renewals = interval(RENEW_INTERVAL);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            server.disk_problem.send_replace(socket.problem.as_ref().map(ToString::to_string));
            tokio::select! {
                client = socket.accept() => match client {
                    Ok(stream) => {
                        let conversation = server.clone().converse(stream, wraps.clone());
                        // A client's failure is its own business.
                        clients.admit(async { drop(conversation.await) }).await;
                    }
                    Err(_) => sleep(RETRY_INTERVAL).await,
                },
                _ = renewals.tick() => {
                    let server = server.clone();
                    let Ok(renewed) = spawn_blocking(move || server.renew(socket)).await else {
                        return;
                    };
                    socket = renewed;
                }
            }
        }
    }

    /// A state directory that was removed has lost the saved pause too.
    fn renew(&self, mut socket: ControlSocket) -> ControlSocket {
        if socket.renew() {
            let left = self.status.borrow().as_ref().and_then(|status| status.paused_seconds_left);
            if pause::save(&self.state_dir, left.map(Duration::from_secs_f64)).is_err() {
                self.metrics.save_failures.with_label_values(&["pause"]).inc();
            }
        }
        socket
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream, wraps: Wraps) -> io::Result<()> {
        let peer = stream.peer_cred()?;
        if peer.uid() != 0 && peer.uid() != rustix::process::geteuid().as_raw() {
            return Ok(());
        }
        let mut line = Vec::new();
        let mut reader = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES));
        timeout(TRANSFER_TIME, reader.read_until(b'\n', &mut line)).await??;
        let message = serde_json::from_slice::<Message<Request>>(&line).ok();
        let answer = match message.filter(|it| it.version == VERSION).map(|it| it.body) {
            None => Err(Refusal::UnknownRequest),
            Some(Request::Status) => self.overview().await.and_then(encode),
            Some(Request::Check) => self.ask(Command::Check).await.flatten().and_then(encode),
            Some(Request::Discover) => self.ask(Command::Discover).await.and_then(encode),
            Some(Request::PreviewRepair) => {
                self.ask(Command::PreviewRepair).await.flatten().and_then(encode)
            }
            Some(Request::Config) => encode(self.config()),
            Some(Request::Metrics) => self.metrics(),
            Some(Request::Change(change)) => tokio::select! {
                biased;
                () = departure(&stream) => return Ok(()),
                answer = change::request(self.clone(), change, peer) => answer,
            },
            Some(Request::Wrap(limit)) => {
                // A task of its own, so that a long hold need not make room for other clients.
                tokio::spawn(wraps.hold(stream, limit.min(MAX_DURATION)));
                return Ok(());
            }
        };
        tell(&mut stream, answer).await
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, Refusal> {
        let (tell, answer) = oneshot::channel();
        if !self.commander.send(command(tell)) {
            return Err(Refusal::TooBusy);
        }
        await_answer(answer).await
    }

    async fn overview(&self) -> Result<Overview, Refusal> {
        // Before the first read there is no drift to tell of, which would pass for "in sync".
        let mut status = self.status.clone();
        if timeout(ANSWER_TIME, status.wait_for(Option::is_some)).await.is_err() {
            return Err(Refusal::NoAnswer);
        }
        let mut guard = self.ask(Command::Status).await?;
        guard.warnings.extend(self.config_problem.borrow().clone());
        guard.warnings.extend(self.disk_problem.borrow().clone());
        guard.warnings.extend(self.api_watcher.iter().filter_map(ApiWatcher::warning));
        guard.warnings = guard.warnings.iter().map(|text| printable(text.as_bytes())).collect();
        let api = self.api_watcher.as_ref().map(ApiWatcher::status);
        let standby_mode = self.settings.borrow().standby;
        Ok(Overview { version: VERSION.into(), guard, api, standby_mode })
    }

    fn config(&self) -> String {
        let settings = Settings::clone(&self.settings.borrow());
        describe(&Config { settings, api: self.api.clone() })
    }

    fn metrics(&self) -> Answer {
        // A copy, because the guard loop cannot publish while this is borrowed.
        let status = self.status.borrow().clone();
        let page = self.metrics.render(status.as_ref(), &self.heartbeat, None);
        encode(page.map_err(|error| Refusal::Encoding(error.to_string()))?)
    }
}

/// Returns once the client has hung up. It asks the kernel and not the runtime, which has yet to
/// learn of a client that gave up while the daemon was stopped.
async fn departure(client: &UnixStream) {
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    while matches!(rustix::net::recv(client, &mut [0u8; 1], flags), Err(Errno::AGAIN)) {
        sleep(RETRY_INTERVAL).await;
    }
}
