//! The tracer's latest verdict, and for how long Services have been broken.

use std::time::Instant;

use super::impact::Judgement;
use super::outages::SavedOutage;
use crate::model::traffic::ServicesStatus;

/// What the guard loop knows of the Services between two rounds of traces.
pub struct ServiceHealth {
    status: Option<ServicesStatus>,
    counted_at: Instant,
    outages: Vec<SavedOutage>,
}

impl ServiceHealth {
    /// `outages` are those that the last daemon left open.
    pub fn new(outages: Vec<SavedOutage>, now: Instant) -> Self {
        Self { status: None, counted_at: now, outages }
    }

    /// `None` until the first round has ended.
    pub fn status(&self) -> Option<&ServicesStatus> {
        self.status.as_ref()
    }

    /// The open outages, for the state file.
    pub fn outages(&self) -> &[SavedOutage] {
        &self.outages
    }

    /// Adds the time since the last call, if Services are broken.
    pub fn tick(&mut self, now: Instant) {
        if let Some(status) = self.status.as_mut().filter(|status| status.broken > 0) {
            status.broken_seconds += (now - self.counted_at).as_secs_f64();
        }
        self.counted_at = now;
    }

    /// Takes a round's verdict.
    pub fn take(&mut self, judgement: &Judgement) {
        let broken_seconds = self.status.as_ref().map_or(0.0, |status| status.broken_seconds);
        self.status = Some(ServicesStatus { broken_seconds, ..judgement.status.clone() });
        self.outages.clone_from(&judgement.saved);
    }

    /// A round has failed, so the last verdict stands. Returns whether the one before had worked.
    pub fn fail(&mut self, error: String) -> bool {
        self.status.get_or_insert_default().error.replace(error).is_none()
    }
}
