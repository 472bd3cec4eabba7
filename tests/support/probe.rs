//! Steady traffic in the background: new connections at a fixed rate, and long-lived ones.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketFlags, SocketType};

use super::netns::Netns;
use super::traffic::{REQUEST, Reply, answer_time, ask};
use super::wait::{patience, wait_until};

/// So many successes in a row that one dead endpoint in three would have shown.
const HEALTHY_RUN: usize = 40;
const LONGEST_LIFE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub struct Attempt {
    /// When the SYN was sent.
    pub at: Instant,
    pub result: Result<Reply, ErrorKind>,
}

#[derive(Clone, Debug)]
pub struct Traffic {
    /// In the order in which they began.
    pub attempts: Vec<Attempt>,
    /// Long-lived connections that were reset or went silent.
    pub broken: usize,
    pub interval: Duration,
}

impl Traffic {
    pub fn failed(&self) -> usize {
        self.attempts.iter().filter(|attempt| attempt.result.is_err()).count()
    }

    /// From the first failed attempt to the success that follows the last one.
    pub fn outage(&self) -> Duration {
        let failed = |attempt: &Attempt| attempt.result.is_err();
        let (Some(first), Some(last)) =
            (self.attempts.iter().position(failed), self.attempts.iter().rposition(failed))
        else {
            return Duration::ZERO;
        };
        let after = self.attempts.get(last + 1).map(|attempt| attempt.at);
        after.unwrap_or(self.attempts[last].at + self.interval) - self.attempts[first].at
    }

    pub fn recovered(&self) -> bool {
        let healthy = self.attempts.iter().rev().take_while(|attempt| attempt.result.is_ok());
        healthy.take(HEALTHY_RUN).count() == HEALTHY_RUN
    }

    pub fn pods(&self) -> BTreeSet<&str> {
        self.attempts.iter().filter_map(|a| Some(a.result.as_ref().ok()?.pod.as_str())).collect()
    }
}

#[derive(Default)]
struct Shared {
    stopping: AtomicBool,
    /// Ended attempts, in the order in which they ended.
    attempts: Mutex<Vec<Attempt>>,
    broken: AtomicUsize,
}

pub struct Probe {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    interval: Duration,
}

impl Probe {
    /// Opens `rate` connections a second and keeps `held` more busy. Returns once traffic flows.
    #[track_caller]
    pub fn start(from: &Netns, to: impl Into<SocketAddr>, rate: u32, held: usize) -> Self {
        let (to, interval) = (to.into(), Duration::from_secs(1) / rate);
        let shared = Arc::new(Shared::default());
        let streams = (0..held).map(|_| from.connect(to).expect("a long-lived connection"));
        let streams: Vec<_> = streams.collect();
        let (netns, state) = (from.clone(), shared.clone());
        let opener = thread::spawn(move || netns.enter(|| open(&netns, to, interval, &state)));
        let (netns, state) = (from.clone(), shared.clone());
        let holder = thread::spawn(move || hold(&netns, to, streams, &state));
        let probe = Self { shared, threads: vec![opener, holder], interval };
        probe.wait_healthy();
        probe
    }

    /// The attempts begun since then that have ended.
    pub fn since(&self, start: Instant) -> Traffic {
        let all = self.shared.attempts.lock().expect("the probe");
        let mut attempts: Vec<_> = all.iter().filter(|a| a.at >= start).cloned().collect();
        drop(all);
        attempts.sort_by_key(|attempt| attempt.at);
        Traffic { attempts, broken: self.shared.broken.load(Relaxed), interval: self.interval }
    }

    /// Waits for a run of successes that began after this call.
    #[track_caller]
    pub fn wait_healthy(&self) {
        let start = Instant::now();
        wait_until("traffic to flow", || self.since(start).recovered());
    }

    /// Lets the attempts under way end, and returns everything.
    pub fn stop(mut self) -> Traffic {
        self.shared.stopping.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            thread.join().expect("the probe");
        }
        let first = self.shared.attempts.lock().expect("the probe").iter().map(|a| a.at).min();
        self.since(first.unwrap_or_else(Instant::now))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Relaxed);
    }
}

struct Pending {
    socket: OwnedFd,
    at: Instant,
    asked: bool,
}

impl Pending {
    fn advance(&mut self) -> io::Result<Option<Reply>> {
        if !self.asked {
            net::send(&self.socket, REQUEST, SendFlags::NOSIGNAL)?;
            self.asked = true;
            return Ok(None);
        }
        let mut buffer = [0; 512];
        let length = rustix::io::read(&self.socket, &mut buffer)?;
        Reply::parse(&buffer[..length]).map(Some)
    }
}

/// Attempts overlap, so a dropped SYN does not slow the rate.
fn open(netns: &Netns, to: SocketAddr, interval: Duration, shared: &Shared) {
    let record =
        |at, result| shared.attempts.lock().expect("the probe").push(Attempt { at, result });
    let (began, timeout) = (Instant::now(), answer_time());
    let (mut due, mut pending) = (began, Vec::<Pending>::new());
    loop {
        let now = Instant::now();
        let sending = !shared.stopping.load(Relaxed) && now - began < LONGEST_LIFE;
        if !sending && pending.is_empty() {
            return;
        }
        if now >= due {
            due = now.max(due + interval);
            if sending {
                let socket = netns.socket(to, SocketType::STREAM, SocketFlags::NONBLOCK);
                match net::connect(&socket, &to) {
                    Ok(()) | Err(Errno::INPROGRESS) => {
                        pending.push(Pending { socket, at: now, asked: false });
                    }
                    Err(error) => record(now, Err(error.kind())),
                }
            }
        }
        let wanted = |asked| if asked { PollFlags::IN } else { PollFlags::OUT };
        let mut fds: Vec<_> =
            pending.iter().map(|one| PollFd::new(&one.socket, wanted(one.asked))).collect();
        let pause = Timespec::try_from(due.saturating_duration_since(Instant::now()));
        let _ = poll(&mut fds, Some(&pause.expect("a short pause")));
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        pending.retain_mut(|one| {
            let result = if ready.next() == Some(true) {
                one.advance().map_err(|error| error.kind()).transpose()
            } else {
                (now - one.at > timeout).then_some(Err(ErrorKind::TimedOut))
            };
            result.map(|result| record(one.at, result)).is_none()
        });
    }
}

/// A broken connection is counted once, and replaced when that becomes possible.
fn hold(netns: &Netns, to: SocketAddr, mut streams: Vec<TcpStream>, shared: &Shared) {
    let (began, wanted) = (Instant::now(), streams.len());
    while !shared.stopping.load(Relaxed) && began.elapsed() < LONGEST_LIFE {
        streams.retain(|stream| {
            let alive = stream.set_read_timeout(Some(patience(10.0))).and_then(|()| ask(stream));
            shared.broken.fetch_add(usize::from(alive.is_err()), Relaxed);
            alive.is_ok()
        });
        while streams.len() < wanted
            && let Ok(stream) = netns.connect(to)
        {
            streams.push(stream);
        }
        thread::sleep(Duration::from_millis(20));
    }
}
