//! Tells the guard which of the CNI plugins' rules belong to pods that have gone.

use std::time::Instant;

use crate::channel::{Report, Reporter};
use crate::cni::{Pods, Reason};
use crate::guard::Guard;

/// Runs after each read of a store, before its incidents, and again before each plan: a pod may
/// go without a write while its repair waits.
pub fn forget_departed(
    pods: &mut Pods,
    guard: &mut Guard,
    is_first_read: bool,
    is_poll: bool,
    reporter: &Reporter,
) {
    let is_due = guard.take_changed(crate::owners::cni::NAME)
        || is_first_read
        || is_poll && pods.is_watching()
        || guard.has_drift() && pods.has_lost_link();
    if !is_due {
        return;
    }
    let now = Instant::now();
    let departed = pods.departed(guard.expected(), guard.live(), now);
    if !departed.is_empty() {
        let unattributed = guard.unattributed_drift(crate::owners::cni::NAME);
        let is_obsolete = |key: &_, item: &_| match departed.reason(key, item) {
            Some(Reason::PodGone | Reason::NoLink) => true,
            Some(Reason::LooksDeleted) => unattributed.contains(key),
            None => false,
        };
        guard.forget(crate::owners::cni::NAME, &is_obsolete, now);
        departed.warning().into_iter().for_each(|text| reporter.send(Report::Warning(text)));
    }
}
