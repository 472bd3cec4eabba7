//! What the guards together know of kube-proxy's rules, as far as the tracer needs it.

use std::time::{Duration, Instant};

use crate::guard::Guard;
use crate::model::key::Key;
use crate::model::object::{Ruleset, put};

/// How long a kube-proxy may have no rules: one that was there first, and one that is starting.
const MAX_TIME_WITHOUT_RULES: Duration = Duration::from_secs(3);
const MAX_FIRST_SYNC: Duration = Duration::from_secs(60);

/// The state of kube-proxy's rules, as the guards see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProxyDamage {
    /// They have drifted, and that has an incident of its own.
    pub has_drift: bool,
    /// Drift was accepted, and kube-proxy has not synced since.
    pub is_accepted: bool,
    /// The standby is up in their place.
    pub is_carried: bool,
}

impl ProxyDamage {
    /// Sums up the guards of the stores that can hold kube-proxy's rules.
    pub fn of(guards: &[&Guard], is_standby_up: bool) -> Self {
        let has_drift = guards.iter().any(|guard| guard.has_proxy_drift());
        Self {
            has_drift,
            is_accepted: guards.iter().any(|guard| guard.before_accept().next().is_some()),
            is_carried: has_drift && is_standby_up,
        }
    }
}

/// Whether a kube-proxy that has run `since` then has had time to write its rules.
pub fn has_had_time_to_write(guards: &[&Guard], since: Instant, now: Instant) -> bool {
    let is_starting = guards.iter().all(|guard| guard.is_proxy_starting());
    let first_write = guards.iter().filter_map(|guard| guard.proxy_first_write()).max();
    let first_write_after = first_write.and_then(|at| at.checked_duration_since(since));
    now >= since + time_to_write(is_starting, first_write_after)
}

/// The first sync goes one IP family at a time, so the second gets as long as the first took.
fn time_to_write(is_starting: bool, first_write_after: Option<Duration>) -> Duration {
    match first_write_after {
        Some(first) => MAX_FIRST_SYNC.min(first + first.max(MAX_TIME_WITHOUT_RULES)),
        None if is_starting => MAX_FIRST_SYNC,
        None => MAX_TIME_WITHOUT_RULES,
    }
}

/// The rules from which the Services are listed: as kube-proxy wrote them, so that damage cannot
/// take a Service out of sight.
pub fn intended_rules(guard: &Guard, now: Instant) -> &Ruleset {
    if guard.has_proxy_stood_down(now) { guard.live() } else { guard.expected() }
}

/// Puts `lists` back as they were before an `accept`, which must not hide a Service either.
pub fn undo_accept(
    guard: &Guard,
    lists: &mut Ruleset,
    is_list: impl Fn(&Key) -> bool,
    now: Instant,
) {
    if guard.has_proxy_stood_down(now) {
        return;
    }
    for (key, earlier) in guard.before_accept().filter(|(key, _)| is_list(key)) {
        put(lists, key, earlier.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_family_of_a_first_sync_has_time_too() {
        for (is_starting, first_write_after, seconds) in [
            (true, None, 60),
            (false, None, 3),
            (false, Some(1), 4),
            (false, Some(20), 40),
            (false, Some(50), 60),
        ] {
            let time = time_to_write(is_starting, first_write_after.map(Duration::from_secs));
            assert_eq!(time, Duration::from_secs(seconds), "{first_write_after:?}");
        }
    }
}
