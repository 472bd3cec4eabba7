//! Follows the mismatches with the API from one comparison to the next.
//!
//! kube-proxy may trail the API, and nfmend's view of the API may trail kube-proxy. So a mismatch
//! counts only once it has lasted, and the view has been confirmed since. Even then it is only
//! reported, unless it began with damage on this node.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::comparison::{Findings, Mismatch};
use super::resync::ResyncCause;
use crate::model::service::Frontend;

/// After an outage of the API, kube-proxy's client waits up to this long before it tries again.
const MAX_PROXY_BACKOFF: Duration = Duration::from_secs(65);
/// A mismatch that damage has caused shows in the next comparison, which is no later than this.
const MAX_TIME_TO_SHOW: Duration = Duration::from_secs(15);

/// The present mismatches, with their ages.
#[derive(Default)]
pub struct MismatchTracker {
    seen: BTreeMap<Frontend, Seen>,
    last_damage: Option<Instant>,
    /// The start of the damage that came after the last comparison.
    uncompared_since: Option<Instant>,
    api_returned: Option<Instant>,
}

struct Seen {
    mismatch: Mismatch,
    since: Instant,
    follows_damage: bool,
    /// It has outlasted kube-proxy's lag.
    is_established: bool,
}

/// What one comparison has changed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct MismatchStatus {
    /// Since when the node has been broken, if that has only now been established.
    pub broken_since: Option<Instant>,
    /// A newer view of the API would settle something.
    pub needs_confirming: bool,
}

impl MismatchTracker {
    /// kube-proxy's rules were damaged from `since` until `now`. The repair may have cured a
    /// mismatch, so only a later comparison can say which ones the damage has left.
    pub fn note_damage(&mut self, since: Instant, now: Instant) {
        self.last_damage = Some(now);
        self.uncompared_since = Some(self.uncompared_since.map_or(since, |it| it.min(since)));
    }

    pub fn note_api_returned(&mut self, now: Instant) {
        self.api_returned = Some(now);
    }

    /// There is nothing to compare, as kube-proxy or the API has gone.
    pub fn forget(&mut self) {
        self.seen.clear();
    }

    pub fn record(&mut self, findings: &Findings, lag: Duration) -> MismatchStatus {
        if let Some(since) = findings.broken_by_write_at {
            self.note_damage(since, findings.taken);
        }
        let is_after_damage = self.last_damage.is_some_and(|at| findings.taken >= at);
        if let Some(since) = self.uncompared_since.take_if(|_| is_after_damage) {
            self.seen.values_mut().for_each(|seen| seen.follows_damage |= seen.since >= since);
        }
        let (was_broken, earlier) = (self.is_broken(), std::mem::take(&mut self.seen));
        let mut status =
            MismatchStatus { broken_since: None, needs_confirming: findings.needs_proof() };
        let is_near_damage =
            self.last_damage.is_some_and(|at| findings.taken < at + MAX_TIME_TO_SHOW);
        for (frontend, mismatch) in &findings.mismatches {
            // Under churn the rules may always be behind, but each time about something else.
            let same = earlier.get(frontend).filter(|seen| seen.mismatch == *mismatch);
            let (since, follows_damage) =
                same.map_or((findings.taken, is_near_damage), |it| (it.since, it.follows_damage));
            let due = self.due(since, lag);
            let is_established = findings.as_of >= due;
            status.needs_confirming |= !is_established && findings.taken >= due;
            if is_established && !was_broken {
                status.broken_since = Some(since);
            }
            let seen = Seen { mismatch: mismatch.clone(), since, follows_damage, is_established };
            self.seen.insert(*frontend, seen);
        }
        status
    }

    /// When kube-proxy has had all its time for something that it lacked at `since`.
    fn due(&self, since: Instant, lag: Duration) -> Instant {
        self.api_returned.map_or(since + lag, |at| (since + lag).max(at + MAX_PROXY_BACKOFF))
    }

    /// Those that have outlasted kube-proxy's lag.
    pub fn established(&self) -> impl Iterator<Item = (&Frontend, &Mismatch)> {
        let established = self.seen.iter().filter(|(_, seen)| seen.is_established);
        established.map(|(frontend, seen)| (frontend, &seen.mismatch))
    }

    pub fn is_broken(&self) -> bool {
        self.established().next().is_some()
    }

    /// Whether some mismatch is still too young to count, or was last seen before damage.
    pub fn has_pending(&self) -> bool {
        self.seen.values().any(|seen| !seen.is_established || self.uncompared_since.is_some())
    }

    /// Since when each present mismatch has been seen.
    pub fn first_seen(&self) -> BTreeMap<Frontend, Instant> {
        self.seen.iter().map(|(frontend, seen)| (*frontend, seen.since)).collect()
    }

    /// The latest damage that has left a lasting mismatch.
    pub fn resync_cause(&self) -> Option<ResyncCause> {
        let lasting = self.seen.values().filter(|it| it.is_established && it.follows_damage);
        Some(ResyncCause {
            reason: "its rules have disagreed with the Kubernetes API since they were damaged"
                .into(),
            damaged_at: Some(lasting.map(|seen| seen.since).max()?),
        })
    }
}
