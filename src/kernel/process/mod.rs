//! Who is behind a write, and whether an owner is running.
//!
//! The kernel names a thread that is usually gone a millisecond later. So its records of forks,
//! execs and exits are followed all the time, and a question first takes in those that are still
//! queued. Where they cannot be had, `/proc` answers. Any uncertainty gives an unknown writer.

mod activity;
pub mod cgroup;
mod feed;
mod image;
mod listeners;
pub mod names;
mod perf;
pub mod place;
pub mod pods;
mod presence;
mod procfs;
mod record;
mod status;
pub mod supervised;
mod table;
#[cfg(test)]
mod tests;
mod threads;
pub mod tool;

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::ClockId;

use self::feed::Feed;
use self::image::ProcessInfo;
use self::listeners::Listeners;
use self::presence::LivenessCache;
use self::status::Status;
pub use self::table::Run;
use self::table::{Entry, Lookup, Table};
use crate::model::key::printable;
use crate::model::lock;
use crate::model::owner::{Owner, Presence};
use crate::model::status::Attribution;
use crate::model::update::{Process, Writer, WriterProcess};
use crate::owners::KUBE_PROXY;

const QUEUED_READS: usize = 256;
/// How long `start` waits for the command lines of what is already running.
const FIRST_READS: Duration = Duration::from_millis(500);

/// Follows every process on the machine. Clones share one table and its threads.
#[derive(Clone)]
pub struct ProcessTracker(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Apart from `state`, so that a slow look into `/proc` costs no records.
    liveness: Mutex<Liveness>,
    /// The kernel's thread ids mean nothing in this PID namespace.
    isolated: bool,
    /// This network namespace, as `/proc` and as the records identify it.
    network: Option<u64>,
    network_inode: Option<u64>,
    to_read: SyncSender<Vec<ProcessInfo>>,
    /// The thread that lists `/proc`, where there are no records.
    lister: OnceLock<Thread>,
}

struct State {
    feed: Feed,
    table: Table,
}

struct Liveness {
    cache: LivenessCache,
    listeners: Option<Listeners>,
}

impl ProcessTracker {
    /// Watches on behalf of the calling thread's network namespace, until the last clone is gone.
    pub fn start() -> Self {
        let initial = procfs::in_initial_pid_namespace();
        Self::start_with(if initial { Attribution::Perf } else { Attribution::Evidence })
    }

    /// As in a PID namespace of its own.
    #[cfg(test)]
    pub fn isolated() -> Self {
        Self::start_with(Attribution::Evidence)
    }

    fn start_with(best: Attribution) -> Self {
        let isolated = best == Attribution::Evidence;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).ok();
        let feed = epoll.as_ref().map_or(Feed::None, |epoll| Feed::open(best, epoll));
        let epoll = if matches!(feed, Feed::None) { None } else { epoll };
        let state = Mutex::new(State { feed, table: Table::default() });
        let liveness =
            Liveness { cache: LivenessCache::default(), listeners: Listeners::open().ok() };
        let (to_read, requests) = sync_channel(QUEUED_READS);
        let (network, network_inode) = (procfs::network("thread-self"), procfs::network_inode());
        let (liveness, lister) = (Mutex::new(liveness), OnceLock::new());
        let shared =
            Arc::new(Shared { state, liveness, isolated, network, network_inode, to_read, lister });

        // Should a thread fail to start, each question still drains the records itself.
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let (for_reader, for_follower) = (Arc::downgrade(&shared), Arc::downgrade(&shared));
        let (to_place, unplaced) = sync_channel(QUEUED_READS);
        let _ = thread("places").spawn(move || threads::read_places(&unplaced));
        let _ = thread("cmdlines")
            .spawn(move || threads::read_details(&for_reader, &requests, &to_place));
        shared.list(&procfs::pids());
        let _ = thread("processes").spawn(move || match epoll {
            Some(epoll) => threads::follow_records(&for_follower, &epoll),
            None => threads::follow_listings(&for_follower),
        });
        shared.await_reads();
        Self(shared)
    }

    pub fn attribution(&self) -> Attribution {
        if self.0.isolated { Attribution::Evidence } else { self.0.current().feed.attribution() }
    }

    /// Without fork records, has `/proc` listed now, on another thread.
    pub fn list_soon(&self) {
        self.0.lister.get().into_iter().for_each(Thread::unpark);
    }

    /// Who is behind thread `tid` of the initial PID namespace, which had `name` when it wrote.
    pub fn writer(&self, tid: u32, name: Option<&[u8]>) -> Writer {
        let name = name.map(printable);
        if self.0.isolated {
            return Writer::Unknown(name);
        }
        let state = self.0.current();
        let recorded = match state.feed {
            Feed::None => Lookup::Unseen,
            _ => state.table.writer(tid, name.as_deref(), Instant::now()),
        };
        let writer_process = match recorded {
            Lookup::Found(writer_process) => Some(writer_process),
            Lookup::Unseen => state.trace(tid, name.as_deref()).map(Box::new),
            Lookup::Ambiguous => None,
        };
        writer_process.map_or(Writer::Unknown(name), Writer::Known)
    }

    /// The processes that `is_tool` picks among those alive at any time since `since`, less those
    /// known to be in another network namespace. `None` if any may be missing or unexplained.
    pub fn runs_since(
        &self,
        since: Instant,
        is_tool: &dyn Fn(&Process) -> bool,
    ) -> Option<Vec<Run>> {
        let state = self.0.current();
        let is_elsewhere = |entry: &Entry| self.0.is_elsewhere(entry, &state.feed);
        match state.feed {
            Feed::None => None,
            _ => state.table.runs_since(since, &is_elsewhere, is_tool),
        }
    }

    /// Who is behind each of `runs_since`.
    pub fn writers_since(
        &self,
        since: Instant,
        is_tool: &dyn Fn(&Process) -> bool,
    ) -> Option<Vec<WriterProcess>> {
        Some(self.runs_since(since, is_tool)?.into_iter().map(|run| run.writer_process).collect())
    }

    /// Who has run `iptables` or `nft` here since then, to write. Some may be missing.
    pub fn rule_writers_since(&self, since: Instant) -> Vec<WriterProcess> {
        let state = self.0.current();
        let mut tools: Vec<_> = state.table.started_or_ended_since(since).collect();
        tools.retain(|it| {
            !self.0.is_elsewhere(it, &state.feed) && tool::may_write_rules(&it.image.who.process())
        });
        tools.sort_by_key(|entry| entry.started);
        tools.into_iter().filter_map(|entry| entry.image.writer_process()).collect()
    }

    /// False only for a process that is known to have lived until `at`.
    pub fn had_exited(&self, pid: u32, at: Instant) -> bool {
        self.0.current().table.get(pid).is_none_or(|entry| entry.ended.is_some_and(|end| end < at))
    }

    /// Whether the write came from a firewall tool that has not exited yet.
    pub fn is_tool_running(&self, writer: &WriterProcess) -> bool {
        procfs::status(writer.tool.pid).is_some_and(|status| {
            !matches!(status.state, b'Z' | b'X') && names::is_firewall_tool(&status.name)
        })
    }

    /// Whether the operation that made a write at `since` may be about to write again.
    pub fn is_working(&self, writer_process: &WriterProcess, since: Instant) -> bool {
        activity::is_working(&self.0, writer_process, since)
    }

    /// Whether one of an owner's writers runs in this network namespace.
    pub fn presence(&self, owner: &Owner) -> Presence {
        if let Some(pid) = owner.main_process {
            let state = self.0.current();
            let main = state.table.get(pid).filter(|entry| entry.ended.is_none());
            return main.map_or(Presence::Gone, |entry| Presence::Running { since: entry.started });
        }
        let Liveness { cache, listeners } = &mut *lock(&self.0.liveness);
        let candidates = cache.candidates(owner, &self.0.current().table, Instant::now());
        let is_here = |pid| procfs::network(pid).is_some_and(|n| Some(n) == self.0.network);
        // k3s runs on with its kube-proxy switched off, and hides its arguments.
        let needs_proof = |writer: &str| owner.name == KUBE_PROXY && writer.starts_with("k3s");
        let counts = |pid, writer: &str| {
            !needs_proof(writer) || listeners.as_mut().is_none_or(|all| all.are_held_by(pid))
        };
        let seen = cache.call(owner, candidates, is_here, counts);
        let is_proxy = owner.writers.iter().any(|writer| writer == KUBE_PROXY);
        // Asked even when the process is seen, so that a restart is dated when it happens.
        let listeners = if is_proxy && self.0.isolated { listeners.as_mut() } else { None };
        match listeners.map(Listeners::presence) {
            Some(heard) if seen == Presence::Gone => heard,
            _ => seen,
        }
    }
}

impl Shared {
    /// The state, with every record so far taken in.
    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        let records = state.feed.drain();
        if !records.is_empty() {
            let (now, clock) = (Instant::now(), procfs::since_boot(ClockId::Monotonic));
            let apply = |record: record::Record| {
                let age = clock.saturating_sub(Duration::from_nanos(record.time));
                state.table.apply(record.event, now.checked_sub(age).unwrap_or(now))
            };
            self.read_later(records.into_iter().filter_map(apply).collect());
        }
        state
    }

    /// A tool in a pod's namespace is often gone before `/proc` can be asked about it.
    fn is_elsewhere(&self, entry: &Entry, feed: &Feed) -> bool {
        // `nsenter` moves and then execs, so only the records can tell that a process has stayed.
        let earlier = || entry.earlier_network.filter(|_| feed.has_namespaces());
        let read = || entry.read_network().or_else(earlier).zip(self.network);
        let known = entry.network.zip(self.network_inode).or_else(read);
        known.is_some_and(|(theirs, ours)| theirs != ours)
    }

    fn read_later(&self, processes: Vec<ProcessInfo>) {
        if !processes.is_empty() {
            // With the reader stuck, processes go by their names alone.
            let _ = self.to_read.try_send(processes);
        }
    }

    /// Adds running processes to the table, unless records are lost meanwhile.
    fn list(&self, pids: &[u32]) {
        let epoch = self.current().table.epoch;
        let listing = procfs::list(pids);
        let mut state = self.current();
        if state.table.epoch == epoch {
            self.read_later(state.table.fill(listing, Instant::now()));
        }
    }

    /// Requests are served in order, so the rest are done when the reader drops a marker.
    fn await_reads(&self) {
        let marker = ProcessInfo::new(0, "");
        self.read_later(vec![marker.clone()]);
        let deadline = Instant::now() + FIRST_READS;
        while Arc::strong_count(&marker.details) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl State {
    /// Asks `/proc`, which knows only the living.
    fn trace(&self, tid: u32, name: Option<&str>) -> Option<WriterProcess> {
        let thread =
            procfs::status(tid).filter(|found| name.is_none_or(|name| name == found.name))?;
        let who = |status: &Status| {
            let known = self.table.get(status.pid).map(|entry| &entry.image.who);
            let known = known.filter(|who| *who.name == *status.name);
            known.cloned().unwrap_or_else(|| ProcessInfo::new(status.pid, &status.name))
        };
        status::trace(thread.pid, &procfs::status, &who)?.writer_process()
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let (mut records, mut table, now) = (Vec::new(), Table::default(), Instant::now());
    record::decode_perf(data, &mut records);
    records.extend(record::decode_connector(data));
    records.into_iter().for_each(|record| drop(table.apply(record.event, now)));
    let _ = (record::is_consent(data), listeners::inode(data), Status::parse(data));
    let _ = (status::start_ticks(data), status::details(Some(data), data, None));
}
