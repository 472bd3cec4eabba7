//! Opens TCP connections at a steady rate, whether or not earlier ones have been answered.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::timeline::{Attempt, Traffic};
use crate::model::lock;

/// Less than TCP's first retransmission, so that a retry cannot hide a lost packet.
const ANSWER_TIME: Duration = Duration::from_millis(900);
/// So many successes in a row that one dead endpoint among a few would have shown.
const HEALTHY_RUN: usize = 30;
const MAX_KEPT: usize = 1 << 20;

/// Finished attempts, in the order in which they began, with none missing in between.
type Log = Mutex<VecDeque<Attempt>>;

/// Stops when it is dropped.
pub struct Probe {
    log: Arc<Log>,
    interval: Duration,
}

impl Probe {
    /// Connects from the calling thread's network namespace, `rate` times a second.
    pub fn start(to: SocketAddr, rate: u32) -> io::Result<Self> {
        // Every unanswered attempt holds a descriptor.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let (log, interval) = (Arc::default(), Duration::from_secs(1) / rate.max(1));
        let weak = Arc::downgrade(&log);
        std::thread::Builder::new().name("probe".into()).spawn(move || run(to, interval, &weak))?;
        Ok(Self { log, interval })
    }

    /// Waits for a run of successes that began after this call. False if `patience` ends first.
    pub fn await_health(&self, patience: Duration) -> bool {
        let start = Instant::now();
        let deadline = start + patience + self.interval * HEALTHY_RUN as u32 + ANSWER_TIME;
        loop {
            let log = lock(&self.log);
            let run = log.iter().rev().take_while(|one| one.connected && one.at >= start);
            let healthy = run.take(HEALTHY_RUN).count() == HEALTHY_RUN;
            drop(log);
            if healthy || Instant::now() > deadline {
                return healthy;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// The attempts that began in a span of time, once they have ended. Earlier ones are dropped.
    pub fn take(&self, from: Instant, to: Instant) -> Traffic {
        let deadline = to + self.interval + 3 * ANSWER_TIME;
        while lock(&self.log).back().is_none_or(|last| last.at < to) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        let mut log = lock(&self.log);
        let end = log.partition_point(|attempt| attempt.at < to);
        let attempts = log.drain(..end).filter(|attempt| attempt.at >= from).collect();
        Traffic { attempts, interval: self.interval }
    }
}

/// An attempt, with its socket for as long as it is unanswered.
struct Open(Attempt, Option<OwnedFd>);

fn run(to: SocketAddr, interval: Duration, log: &Weak<Log>) {
    let (mut due, mut open) = (Instant::now(), VecDeque::<Open>::new());
    while let Some(log) = log.upgrade() {
        let now = Instant::now();
        if now >= due {
            due = now.max(due + interval);
            open.push_back(Open(Attempt { at: now, connected: false }, connect(to).ok()));
        }
        let sockets = open.iter().filter_map(|one| one.1.as_ref());
        let mut fds: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::OUT)).collect();
        let pause = Timespec::try_from(due.saturating_duration_since(Instant::now()));
        // An interrupted wait leaves every attempt open.
        let _ = poll(&mut fds, Some(&pause.unwrap_or_default()));
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        for (Open(attempt, socket), ready) in
            open.iter_mut().filter(|one| one.1.is_some()).zip(ready)
        {
            if let Some(socket) = socket.take_if(|_| ready || attempt.at + ANSWER_TIME < now) {
                attempt.connected = ready && sockopt::socket_error(&socket) == Ok(Ok(()));
            }
        }
        let ended = open.iter().take_while(|one| one.1.is_none()).count();
        let mut log = lock(&log);
        log.extend(open.drain(..ended).map(|one| one.0));
        let excess = log.len().saturating_sub(MAX_KEPT);
        log.drain(..excess);
    }
}

fn connect(to: SocketAddr) -> io::Result<OwnedFd> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    // Closing with a reset keeps ports and conntrack entries from piling up.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
