//! The threads that keep the table current. One drains records. Another reads command lines,
//! because that can block for as long as a process is stuck, and a third reads cgroups.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Weak;
use std::sync::mpsc::{Receiver, SyncSender};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};

use super::feed::Feed;
use super::image::ProcessInfo;
use super::record::Event;
use super::{Shared, place, procfs};
use crate::model::HashSet;
use crate::model::status::Attribution;

const TIDY_EVERY: Duration = Duration::from_secs(5);
const LIST_EVERY: Duration = Duration::from_secs(2);
const MIN_LIST_GAP: Duration = Duration::from_millis(100);
/// In a storm of forks, records are taken in batches this far apart, once a burst is used up.
const PACE: Duration = Duration::from_millis(4);
const BURST: Duration = Duration::from_secs(4);
/// An exec is recorded a little before the new command line can be read.
const EXEC_TAKES: Duration = Duration::from_micros(200);
const EXEC_MAY_TAKE: Duration = Duration::from_millis(500);

/// A tool lives for a few milliseconds. Without the right to hurry, fewer command lines are read.
fn hurry() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -10);
}

/// Drains the kernel's records until the tracker is dropped.
pub fn follow_records(shared: &Weak<Shared>, epoll: &OwnedFd) {
    hurry();
    let timeout = Timespec { tv_sec: TIDY_EVERY.as_secs() as _, tv_nsec: 0 };
    let (mut tidied, mut paid_until) = (Instant::now(), Instant::now());
    loop {
        let mut events = [MaybeUninit::uninit(); 16];
        // An interrupted wait only brings the next drain forward.
        let _ = epoll::wait(epoll, &mut events, Some(&timeout));
        let Some(shared) = shared.upgrade() else { return };
        let now = Instant::now();
        let mut state = shared.current();
        let mut nameless = Vec::new();
        if now > tidied + TIDY_EVERY {
            tidied = now;
            state.table.expire(now);
            let living = state.table.living().map(|entry| &entry.image);
            nameless.extend(living.filter(|image| image.is_nameless()).map(|image| image.who.pid));
            if state.feed.is_outdated() {
                state.feed = Feed::open(Attribution::Perf, epoll);
                state.table.apply(Event::Lost, now);
            }
        }
        let (complete, unfed) = (state.table.is_complete(), matches!(state.feed, Feed::None));
        drop(state);
        if unfed {
            break;
        }
        if !complete {
            shared.list(&procfs::pids());
        } else if !nameless.is_empty() {
            shared.list(&nameless);
        }
        paid_until = (paid_until.max(now) + PACE).min(now + BURST + PACE);
        if paid_until > now + BURST {
            sleep(PACE);
        }
    }
    follow_listings(shared);
}

/// Without records, the table serves only for presence and command lines.
pub fn follow_listings(shared: &Weak<Shared>) {
    if let Some(shared) = shared.upgrade() {
        shared.lister.get_or_init(std::thread::current);
    }
    loop {
        std::thread::park_timeout(LIST_EVERY);
        let Some(shared) = shared.upgrade() else { return };
        let mut pids: HashSet<u32> = procfs::pids().into_iter().collect();
        let mut state = shared.current();
        // A young process may be a wrapper that has since become its program.
        state.table.retain(|entry| {
            let who = &entry.image.who;
            let same = || procfs::status(who.pid).is_some_and(|status| *status.name == *who.name);
            pids.contains(&who.pid) && (entry.started.elapsed() > 30 * LIST_EVERY || same())
        });
        pids.retain(|&pid| state.table.get(pid).is_none());
        drop(state);
        shared.list(&Vec::from_iter(pids));
        sleep(MIN_LIST_GAP);
    }
}

/// Reads new processes' command lines until the tracker is dropped.
pub fn read_details(
    shared: &Weak<Shared>,
    requests: &Receiver<Vec<ProcessInfo>>,
    to_place: &SyncSender<ProcessInfo>,
) {
    hurry();
    let mut waiting: Vec<(ProcessInfo, Instant)> = Vec::new();
    loop {
        let youngest = waiting.iter().map(|(_, asked)| asked.elapsed()).min();
        let newer = match youngest {
            Some(age) => requests.recv_timeout(age.max(EXEC_TAKES)).ok(),
            None => requests.recv().ok(),
        };
        let Some(shared) = shared.upgrade() else { return };
        let now = Instant::now();
        waiting.extend(newer.into_iter().flatten().map(|who| (who, now)));
        waiting.retain(|(who, asked)| {
            !describe(&shared, who, to_place) && now < *asked + EXEC_MAY_TAKE
        });
    }
}

/// Repairs on the polled back ends depend on command lines, which must not wait for a cgroup.
pub fn read_places(requests: &Receiver<ProcessInfo>) {
    hurry();
    for who in requests {
        if let Some(place) = place::read(who.pid) {
            who.notes.set_place(place);
        }
    }
}

/// False if it is too early.
fn describe(shared: &Shared, who: &ProcessInfo, to_place: &SyncSender<ProcessInfo>) -> bool {
    let Some(details) = procfs::details(who.pid) else { return true };
    if details.cmdline.is_none() {
        // A kernel thread has neither, now or later.
        return details.exe.is_none() && procfs::status(who.pid).is_none_or(|s| s.is_kernels());
    }
    // What was read belongs to this program only if no exec has been recorded since.
    let state = shared.current();
    let now = state.table.get(who.pid).map(|entry| &entry.image.who.details);
    if now.is_some_and(|slot| std::sync::Arc::ptr_eq(slot, &who.details)) {
        let is_here = details.network == shared.network;
        who.set_details(details);
        drop(state);
        if is_here {
            let _ = to_place.try_send(who.clone());
        }
    }
    true
}
