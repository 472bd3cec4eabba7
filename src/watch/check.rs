//! Answers `nfmend check` on a worker, since it traces every Service.

use std::collections::BTreeSet;
use std::io;

use tokio::sync::oneshot;

use super::post_repair;
use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Refusal};
use crate::guard::DriftSnapshot;
use crate::model::status::Check;
use crate::model::traffic::HostPort;
use crate::rules::is_host_port;

const MAX_DIFFERENCES: usize = 500;
const MAX_QUEUED: usize = 4;

/// Where one caller's answer goes.
pub type Answer = oneshot::Sender<Result<Check, Refusal>>;

struct Job {
    stores: Vec<DriftSnapshot>,
    disagreements: Vec<String>,
    answers: Vec<Answer>,
}

/// The callers of `check`, from their request until their answer.
pub struct Checks {
    worker: Worker<Job, ()>,
    /// They wait for the stores' full reads to end.
    pub waiting: Vec<Answer>,
}

impl Checks {
    pub fn start(channels: &LoopEnd) -> io::Result<Self> {
        let work = |job: Job| answer(job.answers, &Ok(compare(&job.stores, job.disagreements)));
        let worker = Worker::start("check", MAX_QUEUED, work, channels.waker())?;
        Ok(Self { worker, waiting: Vec::new() })
    }

    /// Has everyone who waits answered from this state.
    pub fn answer(&mut self, stores: Vec<DriftSnapshot>, disagreements: Vec<String>) {
        self.worker.collect().for_each(drop);
        let job = Job { stores, disagreements, answers: std::mem::take(&mut self.waiting) };
        if let Err(job) = self.worker.offer(job) {
            answer(job.answers, &Err(Refusal::TooManyChecks));
        }
    }

    pub fn fail(&mut self, error: Refusal) {
        answer(std::mem::take(&mut self.waiting), &Err(error));
    }
}

/// A caller that has stopped waiting is no error.
fn answer(answers: Vec<Answer>, result: &Result<Check, Refusal>) {
    for answer in answers {
        let _ = answer.send(result.clone());
    }
}

fn compare(stores: &[DriftSnapshot], disagreements: Vec<String>) -> Check {
    let mut check = Check { disagreements, ..Check::default() };
    let mut services = BTreeSet::new();
    for store in stores {
        let (drifted, room) = (store.keys(), MAX_DIFFERENCES - check.differences.len());
        check.differences.extend(store.differences(room));
        check.omitted += drifted.len().saturating_sub(room);
        let affected = post_repair::affected(store.decoder, &store.expected, &drifted);
        for (frontend, route) in affected {
            if let Some(pod) = route.endpoints.first().filter(|_| is_host_port(&route)) {
                let (frontend, pod_address) = (frontend.to_string(), pod.ip());
                check.host_ports.push(HostPort { frontend, pod_address });
            }
            services.extend(route.service);
        }
    }
    check.host_ports.truncate(MAX_DIFFERENCES);
    Check { services: services.into_iter().take(MAX_DIFFERENCES).collect(), ..check }
}
