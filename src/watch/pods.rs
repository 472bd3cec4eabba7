//! Finds the CNI plugins' rules that belong to pods that have gone.

use std::path::PathBuf;
use std::time::Instant;

use crate::cni::{Pods, Reason};
use crate::guard::{Action, Guard, Input};
use crate::owners::cni;

/// The pods that have rules in one store.
pub struct PodWatch {
    pods: Pods,
    /// The guard's count of updates to the plugins' objects at the last look.
    updates: Option<u64>,
}

impl PodWatch {
    pub fn new(file: PathBuf) -> Self {
        Self { pods: Pods::new(Some(file)), updates: None }
    }

    /// Has the guard forget departed pods' rules. It runs after each read of the store, and again
    /// before each plan, since a pod may go without a write while its repair waits.
    pub fn forget_departed(&mut self, guard: &mut Guard, is_poll: bool) -> Vec<Action> {
        let updates = Some(guard.updates_to(cni::NAME));
        let is_due = std::mem::replace(&mut self.updates, updates) != updates
            || is_poll && self.pods.is_watching()
            || guard.has_drift() && self.pods.has_lost_link();
        if !is_due {
            return Vec::new();
        }
        let now = Instant::now();
        let departed = self.pods.departed(guard.expected(), guard.live(), now);
        if departed.is_empty() {
            return Vec::new();
        }
        if departed.unproven() > 0 {
            tracing::warn!(
                rules = departed.unproven(),
                "lost CNI rules are not restored, because no link shows that their pods still run; \
                 restart any pod that has lost its hostPort or masquerading"
            );
        }
        let unattributed = guard.unattributed_drift(cni::NAME);
        let is_obsolete = &|key: &_, item: &_| match departed.reason(key, item) {
            Some(Reason::PodGone | Reason::NoLink) => true,
            Some(Reason::LooksDeleted) => unattributed.contains(key),
            None => false,
        };
        guard.handle(Input::Obsolete { owner: cni::NAME, is_obsolete }, now)
    }
}
