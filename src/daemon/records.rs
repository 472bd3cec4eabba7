//! Completes incidents and operators' commands on a thread of their own, and publishes them.
//!
//! Names come from the disk, and traffic from a walk of the whole conntrack table. Neither a
//! repair, nor the release of the next incident's flows, nor a scrape may wait for those.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::channel::worker::Queue;
use crate::cluster::ApiWatcher;
use crate::kernel::conntrack;
use crate::kernel::process::place::look_up_names;
use crate::model::incident::Incident;
use crate::model::record::Record;
use crate::report::journal::Journal;
use crate::report::log;
use crate::report::metrics::Metrics;

/// An incident may list every frontend, so few may wait.
const BACKLOG: usize = 64;
/// After a count of flows that took longer, none is made for ten times as long.
const SLOW_COUNT: Duration = Duration::from_millis(250);
const REST_PER_WORK: u32 = 10;

/// Everyone who is told of a record.
pub struct Outlets {
    pub metrics: Arc<Metrics>,
    pub journal: Journal,
    pub api_watcher: Option<ApiWatcher>,
}

impl Outlets {
    fn publish(&self, record: Record) {
        if let Record::Incident(incident) = &record {
            self.metrics.count(incident);
            log::incident(incident);
            if let Some(api_watcher) = &self.api_watcher {
                api_watcher.announce(incident);
            }
        }
        self.journal.add(record);
    }
}

/// The queue of the `records` thread.
pub struct Records {
    queue: Queue<Record>,
    outlets: Arc<Outlets>,
}

impl Records {
    pub fn start(outlets: Outlets) -> io::Result<Self> {
        let outlets = Arc::new(outlets);
        let (for_thread, mut rest_until) = (outlets.clone(), Instant::now());
        let queue = Queue::start("records", BACKLOG, move |mut record: Record| {
            record.who_mut().into_iter().for_each(look_up_names);
            if let Record::Incident(incident) = &mut record {
                count_flows(incident, &mut rest_until);
            }
            for_thread.publish(record);
        })?;
        Ok(Self { queue, outlets })
    }

    /// With the thread behind, a record goes out as it is.
    pub fn add(&self, record: Record) {
        if let Err(mut record) = self.queue.offer(record) {
            if let Record::Incident(incident) = &mut record {
                incident.rank_services(&conntrack::Counts::new());
            }
            self.outlets.publish(record);
        }
    }

    /// Waits a bounded time for the queued records to reach the journal.
    pub fn drain(&self) {
        self.queue.drain();
        self.outlets.journal.drain();
    }
}

fn count_flows(incident: &mut Incident, rest_until: &mut Instant) {
    let (began, mut counts) = (Instant::now(), conntrack::Counts::new());
    if began >= *rest_until {
        let frontends = incident.frontends.iter().map(|it| it.frontend).collect();
        // `doctor` and the release of flows already tell of a conntrack table that cannot be read.
        counts = conntrack::count(&frontends).unwrap_or_default();
        if began.elapsed() > SLOW_COUNT {
            *rest_until = Instant::now() + began.elapsed() * REST_PER_WORK;
        }
    }
    incident.rank_services(&counts);
}
