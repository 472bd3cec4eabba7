//! When to delete kube-proxy's canary chains, whose absence makes it write everything again.

use std::time::{Duration, Instant};

use crate::model::update::{ApplyError, Plan};

const LOCK_RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct CanaryDeletion {
    /// When to try, while the deletion is wanted.
    due: Option<Instant>,
}

impl CanaryDeletion {
    pub fn request(&mut self, now: Instant) {
        self.due = Some(now);
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// The deletion to send now, if one is due. It is done when no canary is left.
    pub fn take_due(&mut self, deletion: impl FnOnce() -> Plan, now: Instant) -> Plan {
        if self.due.is_none_or(|due| now < due) {
            return Plan::new();
        }
        let plan = deletion();
        self.due = self.due.filter(|_| !plan.is_empty());
        plan
    }

    pub fn note_answer(&mut self, answer: &Result<(), ApplyError>, now: Instant) {
        self.due = match answer {
            Err(ApplyError::Conflict) => Some(now),
            Err(ApplyError::Locked(_)) => Some(now + LOCK_RETRY),
            _ => None,
        };
    }
}
