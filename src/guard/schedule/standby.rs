//! When an on-demand standby is raised and lowered.

use std::time::{Duration, Instant};

use crate::guard::drift::DriftTracker;
use crate::guard::expected::Rulesets;
use crate::model::object::items_of;

/// The guard's side of the standby.
#[derive(Default)]
pub struct StandbyDemand {
    is_raised: bool,
    loss: Option<Loss>,
}

/// Rules that route Services are missing. The standby is no help against other damage.
#[derive(Clone, Copy)]
struct Loss {
    since: Instant,
    repair_time: Duration,
}

impl StandbyDemand {
    pub fn is_raised(&self) -> bool {
        self.is_raised
    }

    pub fn raise(&mut self) {
        self.is_raised = true;
    }

    /// Estimates the repair, after an update that changed what has drifted.
    pub fn measure_loss(&mut self, rules: &Rulesets, drift: &DriftTracker, now: Instant) {
        let Some(proxy) = rules.roster().proxy() else { return };
        let (mut lost, mut backend) = (0, None);
        for (key, _) in drift.of(proxy) {
            let expected = items_of(rules.expected().get(key)).len();
            let present = items_of(rules.guarded_live(key).as_ref()).len();
            if present < expected {
                lost += expected - present;
                backend = Some(key.scope.backend);
            }
        }
        let since = self.loss.map_or(now, |loss| loss.since);
        self.loss = backend.map(|backend| Loss {
            since,
            repair_time: backend.repair_time(lost, rules.totals().chains_of(proxy)),
        });
    }

    /// Raises the standby once the outage is sure to outlast its load, and lowers it when the
    /// rules are back. A raise that came sooner would only delay a quick repair. `load_time` is
    /// `None` if there is nothing to raise.
    pub fn decide(
        &mut self,
        drift: &DriftTracker,
        load_time: Option<Duration>,
        repair_starts: Instant,
    ) {
        let Some(loss) = self.loss.filter(|_| !drift.is_empty()) else {
            return *self = Self::default();
        };
        let outage = repair_starts.saturating_duration_since(loss.since) + loss.repair_time;
        self.is_raised |= load_time.is_some_and(|load| outage > load);
    }
}
