//! Decides when the state is saved, and has that done on a thread of its own.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::memory::FreeMemory;
use super::reconciler::StoreReconciler;
use super::state_disk::{LoadedState, StateDisk};
use super::state_file::SavedState;
use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Report};
use crate::guard::node::outages::SavedOutage;

const MIN_REST: Duration = Duration::from_millis(25);
/// Saving takes at most one part in this many of a core.
const REST_PER_WORK: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The file's time says until when it was right, which dates damage done while nfmend is down.
const TOUCH_INTERVAL: Duration = Duration::from_secs(10);

/// What tells one state from another.
#[derive(Default, PartialEq)]
struct Mark {
    /// Each guard's revision and its store's generation.
    stores: Vec<(u64, Option<u32>)>,
    outages: Vec<SavedOutage>,
}

enum Job {
    Save(SavedState),
    /// At the end, so that the next release finds one file.
    SaveWhole(SavedState),
    Touch,
}

/// Decides when the state is saved, and has a worker write it.
pub struct Saver {
    /// A save answers with the time that it took, unless it failed.
    worker: Worker<Job, Option<Duration>>,
    saved: Mark,
    is_busy: bool,
    is_stale: bool,
    rest_until: Instant,
    touched: Instant,
}

fn mark(reconcilers: &[StoreReconciler], outages: &[SavedOutage]) -> Mark {
    let stores = reconcilers.iter().map(|it| (it.guard.revision(), it.store.generation()));
    Mark { stores: stores.collect(), outages: outages.to_vec() }
}

fn state(reconcilers: &[StoreReconciler], outages: &[SavedOutage]) -> SavedState {
    let stores = reconcilers.iter().map(StoreReconciler::save).collect();
    SavedState { stores, outages: outages.to_vec() }
}

impl Saver {
    pub fn start(state_dir: &Path, channels: &LoopEnd) -> anyhow::Result<(Self, LoadedState)> {
        let (path, reporter) = (state_dir.join("state"), channels.reporter.clone());
        let mut disk = StateDisk::new(path.clone())
            .context("cannot identify this boot and namespace; is /proc mounted?")?;
        let loaded = disk.load();
        let (mut last_error, mut memory) = (None, FreeMemory::default());
        let work = move |job| {
            let (began, has_changed) = (Instant::now(), !matches!(job, Job::Touch));
            let result = match job {
                Job::Save(state) => disk.save(state),
                Job::SaveWhole(state) => disk.save_whole(state),
                Job::Touch => disk.touch(),
            };
            let took = began.elapsed();
            memory.tend(has_changed, began);
            let error = result.err().map(|error| error.to_string());
            if error.is_some() {
                reporter.send(Report::SaveFailed);
            }
            // A full disk fails every save in the same way; once is enough for the log.
            if error.is_some() && error != last_error {
                tracing::warn!(?path, error, "cannot save the expected state; repairs go on");
            }
            last_error = error;
            last_error.is_none().then_some(took)
        };
        let (worker, now) = (Worker::start("saver", 2, work, channels.waker())?, Instant::now());
        Ok((
            Self {
                worker,
                saved: Mark::default(),
                is_busy: false,
                is_stale: false,
                rest_until: now,
                touched: now,
            },
            loaded,
        ))
    }

    pub fn next_due(&self) -> Option<Instant> {
        (self.is_stale && !self.is_busy).then_some(self.rest_until)
    }

    pub fn tend(&mut self, reconcilers: &[StoreReconciler], outages: &[SavedOutage], now: Instant) {
        if let Some(took) = self.worker.collect().last() {
            self.is_busy = false;
            self.rest_until = now
                + took
                    .map_or(AFTER_FAILURE, |took| (took * REST_PER_WORK).clamp(MIN_REST, MAX_REST));
            if took.is_none() {
                self.saved = Mark::default();
            }
        }
        let mark = mark(reconcilers, outages);
        self.is_stale = mark != self.saved;
        let is_wanted = self.is_stale || now >= self.touched + TOUCH_INTERVAL;
        if is_wanted && !self.is_busy && now >= self.rest_until {
            let job =
                if self.is_stale { Job::Save(state(reconcilers, outages)) } else { Job::Touch };
            self.is_busy = self.worker.offer(job).is_ok();
            (self.saved, self.is_stale, self.touched) = (mark, false, now);
        }
    }

    pub fn finish(&mut self, reconcilers: &[StoreReconciler], outages: &[SavedOutage]) {
        // The queue has room for this job behind the one that may be under way.
        let _ = self.worker.offer(Job::SaveWhole(state(reconcilers, outages)));
        self.worker.finish();
    }
}
