//! Probes the Services in `must_work` with real connections. The results are only reported.

mod send;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::Instant;

use crate::channel::LoopEnd;
use crate::channel::worker::Worker;
use crate::guard::node::probes::{Probes, Proven};
use crate::model::probe::{ProbeState, ProbeStatus, ProbeTarget};

/// The prober's thread, and what it has found.
pub struct Prober {
    worker: Worker<Vec<ProbeTarget>, Vec<(ProbeTarget, Option<String>)>>,
    pub probes: Probes,
}

impl Prober {
    /// `proven` is what earlier daemons found to work.
    pub fn start(channels: &LoopEnd, proven: Proven, now: Instant) -> io::Result<Self> {
        let worker = Worker::start("prober", 1, send::probe, channels.waker())?;
        Ok(Self { worker, probes: Probes::new(proven, now) })
    }

    /// Takes a finished round. Returns what is proven, if that has grown.
    pub fn collect(&mut self) -> Option<Proven> {
        let results = self.worker.collect().last()?;
        let before = self.probes.status();
        let proven = self.probes.finish(results).cloned();
        for status in self.probes.status() {
            log_change(&before, &status);
        }
        proven
    }

    /// Starts a round if one is due.
    pub fn send_if_due(&mut self, now: Instant) {
        let random = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        if let Some(targets) = self.probes.start(random, now) {
            // The queue is empty, since one round runs at a time.
            let _ = self.worker.offer(targets);
        }
    }
}

fn log_change(before: &[ProbeStatus], status: &ProbeStatus) {
    let ProbeStatus { service, frontend, state, error } = status;
    let was = before.iter().find(|it| it.frontend == *frontend).map(|it| it.state);
    match state {
        _ if was == Some(*state) => {}
        ProbeState::Fails => tracing::warn!(service, frontend, error, "a probe fails"),
        ProbeState::NeverWorked => {
            tracing::info!(service, frontend, error, "a probe fails, but has never worked here");
        }
        ProbeState::Works if was.is_some() => tracing::info!(service, frontend, "a probe works"),
        ProbeState::Works => {}
    }
}
