//! The daemon's end of the control socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::socket::ControlSocket;
use super::wrap::Wraps;
use super::{ANSWER_TIME, Answer, Message, Overview, Request, TRANSFER_TIME, VERSION};
use super::{await_answer, change, encode, tell};
use crate::channel::{Command, Refusal};
use crate::cluster::ApiWatcher;
use crate::config::describe;
use crate::config::duration::MAX_DURATION;
use crate::daemon::pause;
use crate::daemon::shared::Shared;
use crate::model::key::printable;
use crate::model::lock;
use crate::report::clients::Clients;

const MAX_CLIENTS: usize = 128;
const MAX_REQUEST_BYTES: u64 = 1024;
/// How often the daemon checks that its socket is still there.
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Answers clients and keeps the socket in place, until the daemon ends.
pub async fn serve(shared: Arc<Shared>, mut socket: ControlSocket) {
    let wraps = Wraps::new(shared.commander.clone());
    let mut clients = Clients::new(MAX_CLIENTS);
    let mut renewals = interval(RENEW_INTERVAL);
    renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        *lock(&shared.disk_problem) = socket.problem.as_ref().map(ToString::to_string);
        tokio::select! {
            client = socket.accept() => match client {
                Ok(stream) => {
                    let conversation = converse(shared.clone(), stream, wraps.clone());
                    // A client's failure is its own business.
                    clients.admit(async { drop(conversation.await) }).await;
                }
                Err(_) => sleep(RETRY_INTERVAL).await,
            },
            _ = renewals.tick() => {
                let shared = shared.clone();
                let Ok(renewed) = spawn_blocking(move || renew(&shared, socket)).await else {
                    return;
                };
                socket = renewed;
            }
        }
    }
}

/// A state directory that was removed has lost the saved pause too.
fn renew(shared: &Shared, mut socket: ControlSocket) -> ControlSocket {
    if socket.renew() {
        let left = shared.status.borrow().as_ref().and_then(|status| status.paused_seconds_left);
        if pause::save(&shared.settings().state_dir, left.map(Duration::from_secs_f64)).is_err() {
            shared.metrics.save_failures.with_label_values(&["pause"]).inc();
        }
    }
    socket
}

async fn converse(shared: Arc<Shared>, mut stream: UnixStream, wraps: Wraps) -> io::Result<()> {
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
        Some(Request::Status) => overview(&shared).await.and_then(encode),
        Some(Request::Check) => ask(&shared, Command::Check).await.flatten().and_then(encode),
        Some(Request::Discover) => ask(&shared, Command::Discover).await.and_then(encode),
        Some(Request::PreviewRepair) => {
            ask(&shared, Command::PreviewRepair).await.flatten().and_then(encode)
        }
        Some(Request::Config) => encode(describe(&lock(&shared.config))),
        Some(Request::Metrics) => metrics(&shared),
        Some(Request::Change(change)) => tokio::select! {
            biased;
            () = departure(&stream) => return Ok(()),
            answer = change::request(shared.clone(), change, peer) => answer,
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
    shared: &Shared,
    command: impl FnOnce(oneshot::Sender<T>) -> Command,
) -> Result<T, Refusal> {
    let (tell, answer) = oneshot::channel();
    if !shared.commander.send(command(tell)) {
        return Err(Refusal::TooBusy);
    }
    await_answer(answer).await
}

async fn overview(shared: &Shared) -> Result<Overview, Refusal> {
    // Before the first read there is no drift to tell of, which would pass for "in sync".
    let mut status = shared.status.clone();
    if timeout(ANSWER_TIME, status.wait_for(Option::is_some)).await.is_err() {
        return Err(Refusal::NoAnswer);
    }
    let mut guard = ask(shared, Command::Status).await?;
    guard.warnings.extend(lock(&shared.config_problem).clone());
    guard.warnings.extend(lock(&shared.disk_problem).clone());
    guard.warnings.extend(shared.api_watcher.iter().filter_map(ApiWatcher::warning));
    guard.warnings = guard.warnings.iter().map(|text| printable(text.as_bytes())).collect();
    let api = shared.api_watcher.as_ref().map(ApiWatcher::status);
    let standby_mode = shared.settings().standby;
    Ok(Overview { version: VERSION.into(), guard, api, standby_mode })
}

fn metrics(shared: &Shared) -> Answer {
    // A copy, because the guard loop cannot publish while this is borrowed.
    let status = shared.status.borrow().clone();
    let page = shared.metrics.render(status.as_ref(), &shared.heartbeat, None);
    encode(page.map_err(|error| Refusal::Encoding(error.to_string()))?)
}

/// Returns once the client has hung up. It asks the kernel and not the runtime, which has yet to
/// learn of a client that gave up while the daemon was stopped.
async fn departure(client: &UnixStream) {
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    while matches!(rustix::net::recv(client, &mut [0u8; 1], flags), Err(Errno::AGAIN)) {
        sleep(RETRY_INTERVAL).await;
    }
}
