//! When the next round of traces may start.

use std::time::{Duration, Instant};

/// Tracing takes at most one part in this many of a core, unless that would mean `MAX_REST`.
const REST_PER_WORK: u32 = 30;
const MAX_REST: Duration = Duration::from_secs(5);

/// Lets one round run at a time, with a rest after each.
pub struct TracePace {
    is_busy: bool,
    rest_until: Instant,
    /// When a round is due though nothing has changed.
    again_at: Option<Instant>,
}

impl TracePace {
    /// The first round is due at once.
    pub fn new(now: Instant) -> Self {
        Self { is_busy: false, rest_until: now, again_at: Some(now) }
    }

    /// Only a tick or a waiting caller starts a round, so that a burst of changes is traced once.
    pub fn may_start(&self, is_tick: bool, is_asked: bool, now: Instant) -> bool {
        !self.is_busy && (is_asked || is_tick && now >= self.rest_until)
    }

    /// Whether a round is due even if nothing has changed.
    pub fn is_due(&self, now: Instant) -> bool {
        self.again_at.is_some_and(|at| now >= at)
    }

    /// A round has gone to the tracer's thread.
    pub fn start(&mut self) {
        self.is_busy = true;
    }

    /// A round has ended. It took `cost` of a core, and may have asked for another.
    pub fn finish(&mut self, cost: Duration, again_at: Option<Instant>, now: Instant) {
        self.is_busy = false;
        self.rest_until = now + MAX_REST.min(cost * REST_PER_WORK);
        self.again_at = again_at;
    }
}
