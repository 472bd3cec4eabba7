//! Tells the guard which of the CNI plugins' rules belong to pods that have gone.

use std::time::Instant;

use crate::cni::{self, Pods};
use crate::daemon::link::{Report, Reporter};
use crate::guard::Guard;

/// Runs after each read of a store, and before its incidents and its repair.
pub fn forget_departed(
    pods: &mut Pods,
    guard: &mut Guard,
    is_first_read: bool,
    is_poll: bool,
    reporter: &Reporter,
) {
    if !(guard.take_stirred(cni::NAME) || is_first_read || is_poll && pods.is_watching()) {
        return;
    }
    let now = Instant::now();
    let departed = pods.departed(guard.expected(), guard.live(), now);
    if !departed.is_empty() {
        guard.forget(cni::NAME, &|key, item| departed.has(key, item), now);
        departed.warning().into_iter().for_each(|text| reporter.send(Report::Warning(text)));
    }
}
