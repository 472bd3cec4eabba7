//! When the standby may serve this store's rules, and when an on-demand one is raised.

use std::time::{Duration, Instant};

use super::Guard;
use crate::model::object::items_of;

/// The guard's side of the standby.
#[derive(Default)]
pub struct StandbyDemand {
    /// How long a raise would take. `None` if there is nothing to raise.
    pub load_time: Option<Duration>,
    pub is_raised: bool,
    loss: Option<Loss>,
}

/// Rules that route Services are missing. The standby is no help against other damage.
#[derive(Clone, Copy)]
struct Loss {
    since: Instant,
    repair_time: Duration,
}

impl Guard {
    /// How many objects that route Services this store holds.
    pub fn service_objects(&self) -> usize {
        self.proxy().map_or(0, |proxy| self.rules.chains_of(proxy))
    }

    /// Whether the standby may serve the expected state: only if the guard would replay it.
    pub fn can_serve(&self, now: Instant) -> bool {
        self.guards_services(now) && !self.proxy().is_some_and(|id| self.drift.has_maybe_stale(id))
    }

    /// Whether an on-demand standby should be up.
    pub fn needs_standby(&self) -> bool {
        self.standby.is_raised || self.holdoff.is_wrapped()
    }

    /// Estimates the repair, after an update that changed what has drifted.
    pub(super) fn measure_loss(&mut self, now: Instant) {
        let (mut lost, mut backend) = (0, None);
        let proxy = self.proxy();
        for (key, drifted) in &self.drift.drifted {
            if !drifted.owners.iter().any(|&owner| Some(owner) == proxy) {
                continue;
            }
            let expected = items_of(self.rules.expected().get(key)).len();
            let present = items_of(self.rules.guarded_live(key).as_ref()).len();
            if present < expected {
                lost += expected - present;
                backend = Some(key.scope.backend);
            }
        }
        let since = self.standby.loss.map_or(now, |loss| loss.since);
        self.standby.loss = backend.map(|backend| Loss {
            since,
            repair_time: backend.repair_time(lost, self.service_objects()),
        });
    }

    /// Raises the standby once the outage is sure to outlast its load, and lowers it when the
    /// rules are back. A raise that came sooner would only delay a quick repair.
    pub(super) fn decide_on_standby(&mut self, now: Instant) {
        if self.drift.drifted.is_empty() {
            self.standby.loss = None;
        }
        let Some(loss) = self.standby.loss else {
            self.standby.is_raised = false;
            return;
        };
        let repair_starts = self.holdoff.quiet_until(now).unwrap_or(now);
        let outage = repair_starts.saturating_duration_since(loss.since) + loss.repair_time;
        self.standby.is_raised |= self.standby.load_time.is_some_and(|load| outage > load);
    }
}
