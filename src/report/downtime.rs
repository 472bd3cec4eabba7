//! The time in which some Service did not work, for the SLO.
//!
//! Incidents time a short outage, the tracer times one that nfmend does not repair, and both time a
//! long one that it repairs. Each moment counts once.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::metrics::Metrics;
use crate::kernel::drill_lock;
use crate::model::incident::Incident;
use crate::model::status::Status;

/// An incident arrives soon after its outage, so it can overlap only the latest ones.
const MAX_OUTAGES: usize = 256;

/// The latest outages. No two overlap.
#[derive(Default)]
pub struct Outages(Vec<Range<Instant>>);

impl Outages {
    /// Returns the part of `outage` that no earlier one covers.
    pub fn add(&mut self, outage: Range<Instant>) -> Duration {
        let (mut merged, mut covered) = (outage.clone(), Duration::ZERO);
        for known in self.0.extract_if(.., |it| it.start <= outage.end && outage.start <= it.end) {
            covered += known.end - known.start;
            merged = merged.start.min(known.start)..merged.end.max(known.end);
        }
        if self.0.len() >= MAX_OUTAGES {
            self.0.remove(0);
        }
        self.0.push(merged.clone());
        (merged.end - merged.start).saturating_sub(covered)
    }
}

/// From an incident's damage until traffic flowed again.
pub fn outage_of(incident: &Incident) -> Option<Range<Instant>> {
    let length = Duration::try_from_secs_f64(incident.outage_seconds?).ok()?;
    let age = humantime::parse_rfc3339(&incident.time).ok()?.elapsed().unwrap_or_default();
    let start = Instant::now().checked_sub(age)?;
    Some(start..start.checked_add(length)?)
}

/// Counts the time in which the tracer finds Services broken, drills aside. Never returns.
pub async fn follow_tracer(mut status: watch::Receiver<Option<Status>>, metrics: Arc<Metrics>) {
    let mut broken_at = None;
    // While Services are broken, the status changes every second.
    while status.changed().await.is_ok() {
        let now = Instant::now();
        if let Some(start) = broken_at {
            metrics.count_downtime(start..now);
        }
        let broken = status.borrow().as_ref().and_then(|it| Some(it.services.as_ref()?.broken));
        broken_at = (broken > Some(0) && !drill_lock::is_held_by_root()).then_some(now);
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_moment_counts_once() {
        let (zero, mut outages) = (Instant::now(), Outages::default());
        let mut add = |from, to| {
            outages.add(zero + Duration::from_secs(from)..zero + Duration::from_secs(to)).as_secs()
        };
        // The tracer twice, the same outage as its incident, and then a flush of its own.
        assert_eq!([add(2, 10), add(10, 20), add(0, 19), add(30, 33)], [8, 10, 2, 3]);
        assert_eq!([add(5, 6), add(0, 40)], [0, 17]);
    }
}
