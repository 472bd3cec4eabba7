//! The daemon from start to exit.

use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

use super::control::server;
use super::control::socket::ControlSocket;
use super::records::{Outlets, Records};
use super::reports::Reports;
use super::shared::Shared;
use super::{lock, panic, pause, reload};
use crate::channel::{self, Command, Commander, Inbox, LoopHandle};
use crate::cluster::{ApiWatcher, Connector};
use crate::config::Options;
use crate::config::duration::brief;
use crate::config::reload::FileWatch;
use crate::report::http::{self, Pages};
use crate::report::journal::Journal;
use crate::report::metrics::Metrics;
use crate::report::{downtime, log, systemd};

/// How long the guard loop may take to save its state and end.
const STOP_TIME: Duration = Duration::from_secs(15);

type GuardEnd = oneshot::Receiver<anyhow::Result<()>>;

struct Daemon {
    shared: Arc<Shared>,
    inbox: Inbox,
    reports: Reports,
    guard_end: GuardEnd,
    /// None of these ends by itself.
    tasks: JoinSet<()>,
    terminate: Signal,
    interrupt: Signal,
    _lock: lock::NamespaceLock,
}

/// An error means that it never started. Later failures go to the log, which cannot block the exit.
pub fn run(options: Options) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    log::start(options.log_level)?;
    panic::exit_on_any();
    let outcome = runtime.block_on(async {
        let mut daemon = start(options).await?;
        let outcome = daemon.serve().await;
        daemon.finish();
        let Err(error) = outcome else { return Ok(ExitCode::SUCCESS) };
        tracing::error!(error = %format_args!("{error:#}"), "exiting");
        Ok(ExitCode::from(2))
    });
    runtime.shutdown_background();
    log::drain();
    outcome
}

async fn start(options: Options) -> anyhow::Result<Daemon> {
    let terminate = signal(SignalKind::terminate())?;
    let interrupt = signal(SignalKind::interrupt())?;
    let hangup = signal(SignalKind::hangup())?;
    // With a handler, a file size limit fails the write instead of ending the process.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);

    let file = FileWatch::new(options.path());
    let config = options.load()?;
    let settings = Arc::new(config.settings.clone());
    let state_dir = settings.state_dir.clone();
    let connector = Connector::new(&config.api)?;
    let lock = lock::namespace()?;
    let control = ControlSocket::open(&state_dir)?;
    let listener = TcpListener::bind(settings.listen).await.with_context(|| {
        format!("cannot listen on {} (choose another address with --listen)", settings.listen)
    })?;

    let metrics = Arc::new(Metrics::new()?);
    metrics.config_valid.set(1);
    metrics.api_configured.set(connector.is_some().into());
    let journal =
        Journal::start(&state_dir, metrics.save_failures.with_label_values(&["journal"]))?;

    let (channels, LoopHandle { commander, reports: inbox, status, heartbeat }) =
        channel::channels()?;
    carry_on_pause(&state_dir, &commander)?;
    let guard_end =
        await_end(crate::watch::start(settings.clone(), connector.is_some(), channels)?)?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        audit = settings.audit,
        ?state_dir,
        listen = %listener.local_addr()?,
        "nfmend started"
    );

    let mut tasks = JoinSet::new();
    let api_watcher =
        connector.map(|to| ApiWatcher::start(to, &commander, &metrics, status.clone(), &mut tasks));
    let outlets = Outlets { metrics: metrics.clone(), journal, api_watcher: api_watcher.clone() };
    let shared = Arc::new(Shared {
        commander,
        metrics: metrics.clone(),
        api_watcher,
        records: Records::start(outlets)?,
        status: status.clone(),
        heartbeat: heartbeat.clone(),
        config: Mutex::new(config),
        config_problem: Mutex::default(),
        disk_problem: Mutex::default(),
    });
    tasks.spawn(reload::follow(shared.clone(), options, file, hangup));
    tasks.spawn(server::serve(shared.clone(), control));
    tasks.spawn(downtime::follow_tracer(status.clone(), metrics.clone()));
    tasks.spawn(systemd::attend(heartbeat.clone(), status.clone()));
    tasks.spawn(http::serve(listener, Pages { metrics, status, heartbeat }));

    let reports = Reports::new(shared.clone());
    Ok(Daemon { shared, inbox, reports, guard_end, tasks, terminate, interrupt, _lock: lock })
}

/// Queued before the loop starts, so that it is in force before the first repair.
fn carry_on_pause(state_dir: &Path, commander: &Commander) -> anyhow::Result<()> {
    match pause::left(state_dir) {
        Ok(Some(left)) => {
            let queued = commander.send(Command::Pause(Some(left), oneshot::channel().0));
            anyhow::ensure!(queued, "cannot carry on with the pause");
            tracing::info!(left = brief(left.as_secs_f64()), "still paused");
            return Ok(());
        }
        Ok(None) => {}
        Err(error) => tracing::warn!(%error, "ignoring the saved pause, which is unreadable"),
    }
    // Reserves the file's space; a failure is reported when a pause needs it.
    let _ = pause::save(state_dir, None);
    Ok(())
}

fn await_end(guard: JoinHandle<anyhow::Result<()>>) -> anyhow::Result<GuardEnd> {
    let (tell, end) = oneshot::channel();
    thread::Builder::new().name("guard-end".into()).spawn(move || {
        let _ = tell.send(guard.join().unwrap_or_else(|_| Err(anyhow!("it panicked"))));
    })?;
    Ok(end)
}

impl Daemon {
    async fn serve(&mut self) -> anyhow::Result<()> {
        let outcome = loop {
            tokio::select! {
                Some(report) = self.inbox.recv() => self.reports.handle(report),
                _ = self.terminate.recv() => break Ok(()),
                _ = self.interrupt.recv() => break Ok(()),
                _ = self.tasks.join_next() => break Err(anyhow!("a task of the daemon failed")),
                end = &mut self.guard_end => {
                    end?.context("the guard loop failed")?;
                    bail!("the guard loop ended unasked");
                }
            }
        };
        systemd::stopping();
        timeout(STOP_TIME, self.stop_guard()).await.context("the guard loop did not stop")??;
        tracing::info!("stopped; the rules stay as they are");
        outcome
    }

    async fn stop_guard(&mut self) -> anyhow::Result<()> {
        let (mut asked, mut retry) = (false, interval(Duration::from_millis(20)));
        loop {
            tokio::select! {
                _ = retry.tick(), if !asked => asked = self.shared.commander.send(Command::Stop),
                Some(report) = self.inbox.recv() => self.reports.handle(report),
                end = &mut self.guard_end => return end?.context("the guard loop failed"),
            }
        }
    }

    fn finish(&mut self) {
        while let Ok(report) = self.inbox.try_recv() {
            self.reports.handle(report);
        }
        self.shared.records.drain();
    }
}
