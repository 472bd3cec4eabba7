//! All that a guard knows at one moment, read-only.

use std::time::Instant;

use super::drift::DriftTracker;
use super::expected::Rulesets;
use super::owners::Owners;
use super::roster::Roster;
use super::schedule::Schedule;
use super::schedule::hold::Holds;

/// What judges and reports are given. Nothing can be changed through it.
pub struct View<'a> {
    pub roster: &'a Roster,
    pub owners: &'a Owners,
    pub rules: &'a Rulesets,
    pub drift: &'a DriftTracker,
    pub schedule: &'a Schedule,
    /// The Kubernetes API is configured, so evidence from it may come.
    pub has_api: bool,
    pub now: Instant,
}

impl<'a> View<'a> {
    pub fn holds(&self) -> Holds<'a> {
        self.schedule.holds(self.owners, self.drift, self.now)
    }
}
