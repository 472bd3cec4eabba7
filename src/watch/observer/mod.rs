//! Finds out on another thread what pod networks and host-network pods own, from what they write.

mod file;
mod ledger;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::ledger::Ledger;
pub use self::ledger::Sighting;
use super::Watch;
use crate::channel::LoopEnd;
use crate::channel::worker::Worker;
use crate::config::Settings;
use crate::guard::Policy;
use crate::kernel::process::ProcessTracker;
use crate::model::object::Ruleset;
use crate::model::owner::Owner;
use crate::owners::observed::{self, Records};

/// New claims make every guard sort its objects again. That may take one part in this many of the
/// guard's time.
const TIME_SHARE: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(30);

/// One round's input.
struct Job {
    owners: Arc<[Owner]>,
    sightings: Vec<Sighting>,
    /// Each store's expected and live objects, if there is anything to learn from them.
    stores: Vec<[Ruleset; 2]>,
}

/// The loop's end of the `observer` thread.
pub struct Observer {
    /// Answers with the records, and whether it has put something off until the next round.
    worker: Worker<Job, (Records, bool)>,
    /// What the policy holds.
    records: Records,
    /// What it is to hold, once no repair is under way.
    next: Option<Records>,
    is_busy: bool,
    has_deferred: bool,
    /// Which owners had objects at the last round.
    in_use: Vec<bool>,
    rest_until: Instant,
}

impl Observer {
    /// Takes up what an earlier run has learnt.
    pub fn start(
        state_dir: &Path,
        processes: ProcessTracker,
        channels: &LoopEnd,
    ) -> io::Result<Self> {
        let mut ledger = Ledger::load(state_dir.join("owners"), processes);
        let records = ledger.records().clone();
        let work = move |job| (ledger.learn(&job).clone(), ledger.has_deferred());
        Ok(Self {
            worker: Worker::start("observer", 1, work, channels.waker())?,
            records,
            next: None,
            is_busy: false,
            has_deferred: false,
            in_use: Vec::new(),
            rest_until: Instant::now(),
        })
    }

    /// The policy of these settings, with what has been observed.
    pub fn policy(&self, settings: &Settings, has_api: bool) -> Policy {
        let mut owners = settings.all_owners();
        if settings.detect {
            observed::extend(&mut owners, &self.records);
        }
        Policy { owners: owners.into(), ..super::policy(settings, has_api) }
    }

    /// Whether an owner was seen to write, though it may have no objects yet.
    pub fn knows(&self, owner: &Owner) -> bool {
        self.records.contains_key(&owner.name)
    }
}

impl Watch {
    /// Gives every guard and store the present settings and observed owners.
    pub(super) fn renew_policy(&mut self, now: Instant) {
        self.policy = self.observer.policy(&self.settings, self.policy.has_api);
        for reconciler in &mut self.reconcilers {
            reconciler.reconfigure(&self.settings, &self.policy, now);
        }
        self.liveness.in_use.clear();
        self.refresh_presence(now);
    }

    /// Takes a finished round into the policy, and at a tick starts another if there is cause.
    pub(super) fn tend_observer(&mut self, is_tick: bool, now: Instant) {
        let observer = &mut self.observer;
        if let Some((records, has_deferred)) = observer.worker.collect().last() {
            observer.next = Some(records).filter(|records| *records != observer.records);
            (observer.is_busy, observer.has_deferred) = (false, has_deferred);
        }
        if now >= observer.rest_until
            && !self.reconcilers.iter().any(|it| it.guard.is_waiting(now))
            && let Some(records) = observer.next.take()
        {
            observer.records = records;
            self.renew_policy(now);
            self.observer.rest_until = now + MAX_REST.min(now.elapsed() * TIME_SHARE);
        }
        if is_tick && !self.observer.is_busy && self.observer.next.is_none() {
            let job = self.observer_job();
            self.observer.is_busy = job.is_some_and(|job| self.observer.worker.offer(job).is_ok());
        }
    }

    fn observer_job(&mut self) -> Option<Job> {
        let mut sightings = Vec::new();
        for reconciler in &mut self.reconcilers {
            sightings.append(&mut reconciler.sightings);
            sightings
                .extend(reconciler.store.take_unclaimed().into_iter().map(Sighting::of_creation));
        }
        if !self.settings.detect {
            return None;
        }
        let has_news = !sightings.is_empty()
            || self.observer.has_deferred
            || self.observer.in_use != self.liveness.in_use;
        self.observer.in_use.clone_from(&self.liveness.in_use);
        let guards = self.guards().filter(|_| has_news);
        let stores = guards.map(|it| [it.expected().clone(), it.live().clone()]).collect();
        let has_pods = self.observer.records.values().any(|record| record.pod.is_some());
        (has_news || has_pods).then(|| Job {
            owners: self.policy.owners.clone(),
            sightings,
            stores,
        })
    }
}
