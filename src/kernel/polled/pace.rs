//! Spaces reads by what they cost, so that CPU stays bounded however large the rules grow.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Reads that something has called for may take one part in this many of a core.
const HURRIED_SHARE: u32 = 10;
/// A read that costs less than this is never put off once called for.
const TRIFLE: Duration = Duration::from_millis(5);

/// When something was last read, and what that cost.
pub struct Pace {
    pub share: u32,
    read_at: Instant,
    cost: Duration,
}

/// A read under way.
pub struct Reading {
    pub at: Instant,
    cpu: Duration,
}

impl Reading {
    /// In this thread's CPU time, so that a busy machine does not slow the polls down.
    pub fn cost(&self) -> Duration {
        cpu_time().saturating_sub(self.cpu)
    }
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

impl Pace {
    /// Routine reads may take one part in `share` of a core.
    pub fn new(share: u32, read_at: Instant) -> Self {
        Self { share, read_at, cost: Duration::ZERO }
    }

    pub fn start() -> Reading {
        Reading { at: Instant::now(), cpu: cpu_time() }
    }

    pub fn record(&mut self, at: Instant, cost: Duration) {
        (self.read_at, self.cost) = (at, cost);
    }

    /// When the last read began.
    pub fn read_at(&self) -> Instant {
        self.read_at
    }

    pub fn cost(&self) -> Duration {
        self.cost
    }

    /// Whether a routine read fits in its share by now.
    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.read_at + self.cost * self.share
    }

    /// The same for a read that something has called for.
    pub fn may_hurry(&self, now: Instant) -> bool {
        self.until_it_may_hurry(now).is_zero()
    }

    pub fn until_it_may_hurry(&self, now: Instant) -> Duration {
        if self.cost < TRIFLE {
            return Duration::ZERO;
        }
        (self.read_at + self.cost * HURRIED_SHARE).saturating_duration_since(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gap_between_reads_grows_with_their_cost() {
        let start = Instant::now();
        let after = |ms| start + Duration::from_millis(ms);
        let mut pace = Pace::new(100, start);
        pace.record(start, Duration::from_micros(500));
        assert!(pace.is_due(after(100)) && pace.may_hurry(start));
        pace.record(start, Duration::from_millis(20));
        assert!(!pace.is_due(after(1999)) && pace.is_due(after(2000)));
        assert!(!pace.may_hurry(after(199)) && pace.may_hurry(after(200)));
    }
}
