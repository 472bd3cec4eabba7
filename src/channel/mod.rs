//! What passes between the guard loop and the rest of the daemon. Neither side ever waits.

mod refusal;
pub mod worker;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{Notify, mpsc, oneshot, watch};

pub use self::refusal::Refusal;
use crate::config::Settings;
use crate::guard::node::resync::ResyncMethod;
use crate::model::incident::Incident;
use crate::model::key::{Backend, labelled};
use crate::model::lock;
use crate::model::record::RepairSummary;
use crate::model::service::DesiredState;
use crate::model::status::{Check, Status, Unguarded};

const COMMANDS: usize = 64;
const REPORTS: usize = 1024;

/// To the guard loop.
pub enum Command {
    Status(oneshot::Sender<Status>),
    /// Reads the kernel again first; the error says why that failed.
    Check(oneshot::Sender<Result<Check, Refusal>>),
    /// Pauses for that long; `None` resumes. Answers once it is in force.
    Pause(Option<Duration>, oneshot::Sender<()>),
    /// For one owner, or for all. Answers with the number of drifted objects that were accepted.
    Accept(Option<String>, oneshot::Sender<Result<usize, Refusal>>),
    /// Answers with the number of objects that are expected as before the last `Accept`.
    UndoAccept(oneshot::Sender<usize>),
    /// Takes the blocks that now break Services as meant. The next status shows the result.
    AcceptBlocks(oneshot::Sender<()>),
    /// Repairs what has drifted, even in audit mode or a pause.
    Repair(oneshot::Sender<Result<RepairSummary, Refusal>>),
    /// Answers with what `Repair` would do.
    PreviewRepair(oneshot::Sender<Result<RepairSummary, Refusal>>),
    Discover(oneshot::Sender<Vec<Unguarded>>),
    /// Holds repairs back for `nfmend wrap`. Answers once the standby is up.
    BeginWrap(oneshot::Sender<()>),
    /// Ends one `BeginWrap`. Answers once the repairs that it held back have been tried.
    EndWrap(oneshot::Sender<()>),
    Reconfigure(Arc<Settings>),
    /// The API's latest view, or `None` while it is configured but is no evidence.
    DesiredState(Option<DesiredState>),
    /// The restart that a `Report::Resync` asked for has not taken place.
    RestartRefused,
    /// Saves the state and ends the loop.
    Stop,
}

labelled! {
    RepairResult {
        Ok = "ok",
        Raced = "raced",
        Refused = "refused",
    }
}

/// From the guard loop. Log lines do not come this way: `tracing` has a queue of its own.
#[derive(Debug)]
pub enum Report {
    Incident(Box<Incident>),
    /// An outage that the journal has as drift, and of which only a Kubernetes Event is due.
    Event(Box<Incident>),
    /// One attempt to apply a plan.
    Repair(Backend, RepairResult),
    /// Asks for a `DesiredState` whose `as_of` is later than now.
    Confirm,
    /// kube-proxy must resync. The loop limits the rate and deletes the canary itself; the
    /// receiver logs it, and runs the command or has kube-proxy restarted.
    Resync {
        method: ResyncMethod,
        reason: String,
    },
    /// A program keeps undoing repairs, and the loop has begun to back off.
    Fight {
        backend: Backend,
        owner: String,
    },
    /// Writing the saved state failed.
    SaveFailed,
}

/// The guard loop's signs of life.
pub struct Heartbeat {
    started: Instant,
    beat_millis: AtomicU64,
    ready: AtomicBool,
    /// Reports that found the queue full.
    pub dropped: AtomicU64,
}

impl Heartbeat {
    /// The loop calls this at least once a second while it is idle.
    pub fn beat(&self, ready: bool) {
        self.beat_millis.store(self.started.elapsed().as_millis() as u64, Ordering::Relaxed);
        self.ready.store(ready, Ordering::Relaxed);
    }

    /// The time since the last beat.
    pub fn silence(&self) -> Duration {
        let beat = Duration::from_millis(self.beat_millis.load(Ordering::Relaxed));
        self.started.elapsed().saturating_sub(beat)
    }

    /// Expected state is loaded and every watcher is running.
    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }
}

fn ring(wakeup_fd: &OwnedFd) {
    // A full counter is already readable, which is all that this write is for.
    let _ = rustix::io::write(wakeup_fd, &1u64.to_ne_bytes());
}

/// Ties a command to its caller. The loop sends on it just before it begins the command, and skips
/// the command if the caller has dropped or closed the other end.
pub type Ticket = oneshot::Sender<()>;

/// Queues commands for the guard loop.
#[derive(Clone)]
pub struct Commander {
    queue: SyncSender<(Command, Option<Ticket>)>,
    wakeup_fd: Arc<OwnedFd>,
}

impl Commander {
    /// False if the loop is too busy to queue it, or has ended.
    #[must_use]
    pub fn send(&self, command: Command) -> bool {
        self.queue(command, None)
    }

    /// As `send`, for a command that must not run once its caller has given up.
    #[must_use]
    pub fn send_with(&self, command: Command, ticket: Ticket) -> bool {
        self.queue(command, Some(ticket))
    }

    fn queue(&self, command: Command, ticket: Option<Ticket>) -> bool {
        let queued = self.queue.try_send((command, ticket)).is_ok();
        ring(&self.wakeup_fd);
        queued
    }
}

/// The reports that ask for an action, which a flood of others must not push out. One that
/// still waits stands for any later one of its kind, so there are never more than a few.
#[derive(Default)]
struct Requests {
    waiting: Mutex<VecDeque<Report>>,
    added: Notify,
}

impl Requests {
    fn add(&self, request: Report) {
        let mut waiting = lock(&self.waiting);
        if !waiting.iter().any(|earlier| is_same_request(earlier, &request)) {
            waiting.push_back(request);
        }
        self.added.notify_one();
    }
}

fn is_same_request(one: &Report, other: &Report) -> bool {
    match (one, other) {
        (Report::Confirm, Report::Confirm) => true,
        (Report::Resync { method, .. }, Report::Resync { method: other, .. }) => method == other,
        _ => false,
    }
}

/// Receives what every [`Reporter`] sends, requests first.
pub struct Inbox {
    queue: mpsc::Receiver<Report>,
    incidents: mpsc::Receiver<Report>,
    requests: Arc<Requests>,
}

impl Inbox {
    pub fn try_recv(&mut self) -> Result<Report, TryRecvError> {
        let request = lock(&self.requests.waiting).pop_front();
        request.map_or_else(|| self.queue.try_recv(), Ok).or_else(|_| self.incidents.try_recv())
    }

    /// `None` once every reporter is gone. Cancelling it loses nothing.
    pub async fn recv(&mut self) -> Option<Report> {
        loop {
            if let Some(request) = lock(&self.requests.waiting).pop_front() {
                return Some(request);
            }
            tokio::select! {
                biased;
                () = self.requests.added.notified() => {}
                Some(report) = self.queue.recv() => return Some(report),
                incident = self.incidents.recv() => return incident,
            }
        }
    }
}

/// Sends reports from the guard loop and its workers.
#[derive(Clone)]
pub struct Reporter {
    queue: mpsc::Sender<Report>,
    /// A queue of their own, so that the counts of a fight's many repairs push no incident out.
    incidents: mpsc::Sender<Report>,
    requests: Arc<Requests>,
    heartbeat: Arc<Heartbeat>,
}

impl Reporter {
    /// Never waits. Requests always arrive; anything else is dropped if its queue is full.
    pub fn send(&self, report: Report) {
        let queue = match report {
            Report::Resync { .. } | Report::Confirm => return self.requests.add(report),
            Report::Incident(_) => &self.incidents,
            _ => &self.queue,
        };
        if queue.try_send(report).is_err() {
            self.heartbeat.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// The guard loop's end.
pub struct LoopEnd {
    commands: Receiver<(Command, Option<Ticket>)>,
    wakeup_fd: Arc<OwnedFd>,
    pub reporter: Reporter,
    pub status: watch::Sender<Option<Status>>,
    pub heartbeat: Arc<Heartbeat>,
}

impl LoopEnd {
    /// Readable when a command or a worker's result waits.
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        self.wakeup_fd.as_fd()
    }

    /// Wakes the loop from one of its workers.
    pub fn waker(&self) -> impl Fn() + Send + 'static {
        let wakeup_fd = self.wakeup_fd.clone();
        move || ring(&wakeup_fd)
    }

    /// Each command counts as begun when the iterator yields it.
    pub fn take_commands(&self) -> impl Iterator<Item = Command> + use<> {
        // Only resets the eventfd; an unset one answers EAGAIN.
        let _ = rustix::io::read(&self.wakeup_fd, &mut [0; 8]);
        let queued = Vec::from_iter(self.commands.try_iter().take(COMMANDS));
        queued.into_iter().filter_map(|(command, ticket)| {
            ticket.is_none_or(|ticket| ticket.send(()).is_ok()).then_some(command)
        })
    }
}

/// Everyone else's end.
pub struct LoopHandle {
    pub commander: Commander,
    pub reports: Inbox,
    /// Published whenever it changes; `None` until the first read is done.
    pub status: watch::Receiver<Option<Status>>,
    pub heartbeat: Arc<Heartbeat>,
}

/// Makes both ends.
pub fn channels() -> std::io::Result<(LoopEnd, LoopHandle)> {
    let wakeup_fd = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let heartbeat = Arc::new(Heartbeat {
        started: Instant::now(),
        beat_millis: AtomicU64::new(0),
        ready: AtomicBool::new(false),
        dropped: AtomicU64::new(0),
    });
    let (command_queue, commands) = sync_channel(COMMANDS);
    let (report_queue, reports) = mpsc::channel(REPORTS);
    let (incident_queue, incidents) = mpsc::channel(REPORTS);
    let (publish, status) = watch::channel(None);
    let commander = Commander { queue: command_queue, wakeup_fd: wakeup_fd.clone() };
    let requests = Arc::<Requests>::default();
    let reports = Inbox { queue: reports, incidents, requests: requests.clone() };
    let reporter = Reporter {
        queue: report_queue,
        incidents: incident_queue,
        requests,
        heartbeat: heartbeat.clone(),
    };
    let channels =
        LoopEnd { commands, wakeup_fd, reporter, status: publish, heartbeat: heartbeat.clone() };
    Ok((channels, LoopHandle { commander, reports, status, heartbeat }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resync(method: ResyncMethod) -> Report {
        Report::Resync { method, reason: String::new() }
    }

    #[test]
    fn a_flood_of_reports_loses_no_request() {
        let (channels, mut outside) = channels().unwrap();
        (0..REPORTS + 7).for_each(|_| channels.reporter.send(Report::SaveFailed));
        for _ in 0..REPORTS {
            channels.reporter.send(resync(ResyncMethod::Canary));
            channels.reporter.send(resync(ResyncMethod::Command));
            channels.reporter.send(Report::Confirm);
        }
        assert_eq!(outside.heartbeat.dropped.load(Ordering::Relaxed), 7);
        for sent in [resync(ResyncMethod::Canary), resync(ResyncMethod::Command), Report::Confirm] {
            assert!(is_same_request(&outside.reports.try_recv().unwrap(), &sent));
        }
        assert!(matches!(outside.reports.try_recv(), Ok(Report::SaveFailed)));
    }

    #[test]
    fn a_flood_of_reports_loses_no_incident() {
        let (channels, mut outside) = channels().unwrap();
        (0..=REPORTS).for_each(|_| channels.reporter.send(Report::SaveFailed));
        channels.reporter.send(Report::Incident(Box::new(crate::report::summary::sample())));
        let last = std::iter::from_fn(|| outside.reports.try_recv().ok()).last();
        assert!(matches!(last, Some(Report::Incident(_))));
    }

    #[test]
    fn a_command_is_skipped_if_its_caller_gives_up_before_its_turn() {
        let (channels, outside) = channels().unwrap();
        let [(first, mut begun), (second, given_up)] = [oneshot::channel(), oneshot::channel()];
        assert!(outside.commander.send_with(Command::Stop, first));
        assert!(outside.commander.send_with(Command::Stop, second));
        let mut commands = channels.take_commands();
        assert!(commands.next().is_some() && begun.try_recv().is_ok());
        drop(given_up);
        assert!(commands.next().is_none());
    }

    #[tokio::test]
    async fn a_request_wakes_a_receiver_that_waits() {
        let (channels, mut outside) = channels().unwrap();
        let receiver = tokio::spawn(async move { outside.reports.recv().await });
        tokio::task::yield_now().await;
        channels.reporter.send(resync(ResyncMethod::Command));
        let received = tokio::time::timeout(Duration::from_secs(60), receiver).await;
        assert!(matches!(received, Ok(Ok(Some(Report::Resync { .. })))));
    }
}
