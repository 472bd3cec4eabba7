//! Spaces out the requests that kube-proxy write everything again.

use std::time::{Duration, Instant};

const MAX_DOUBLINGS: u32 = 5;

/// Whether kube-proxy can be asked now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyState {
    Running,
    /// nfmend is paused or only audits, so a request waits.
    OffLimits,
    /// A kube-proxy that starts writes everything anyway.
    Gone,
}

/// The pending request for a resync, and the time of the last one.
#[derive(Default)]
pub struct ResyncQueue {
    pending: Option<String>,
    last: Option<Instant>,
    /// Requests since the node last needed none.
    in_vain: u32,
}

impl ResyncQueue {
    pub fn request(&mut self, reason: String) {
        self.pending = Some(reason);
    }

    /// The reason for a request that is due. `need` is a fault that lasts until a resync helps.
    pub fn take_due(
        &mut self,
        proxy: ProxyState,
        need: Option<&str>,
        interval: Duration,
        now: Instant,
    ) -> Option<String> {
        if proxy == ProxyState::Gone {
            self.pending = None;
        }
        let rest = interval.saturating_mul(1 << self.in_vain.saturating_sub(1).min(MAX_DOUBLINGS));
        let is_too_soon = self.last.is_some_and(|last| now.saturating_duration_since(last) < rest);
        if proxy != ProxyState::Running || is_too_soon {
            return None;
        }
        self.in_vain = if need.is_some() { self.in_vain.saturating_add(1) } else { 0 };
        let reason = self.pending.take().or(need.map(String::from))?;
        self.last = Some(now);
        Some(reason)
    }
}

#[cfg(test)]
mod tests {
    use super::ProxyState::{Gone, OffLimits, Running};
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(10);

    #[test]
    fn requests_that_do_not_help_get_rarer() {
        let (mut queue, start) = (ResyncQueue::default(), Instant::now());
        let is_due = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            queue.take_due(Running, Some("broken"), INTERVAL, now).is_some()
        };
        let requests: Vec<_> = (0..1000).filter(is_due).collect();
        assert_eq!(requests, [0, 10, 30, 70, 150, 310, 630, 950]);
    }

    #[test]
    fn a_request_waits_for_its_turn_and_through_a_pause_but_not_through_a_restart() {
        for (meanwhile, expected) in
            [(Running, Some("again")), (OffLimits, Some("again")), (Gone, None)]
        {
            let (mut queue, start) = (ResyncQueue::default(), Instant::now());
            queue.take_due(Running, Some("broken"), INTERVAL, start);
            queue.request("again".into());
            assert_eq!(queue.take_due(meanwhile, None, INTERVAL, start + INTERVAL / 2), None);
            let due = queue.take_due(Running, None, INTERVAL, start + INTERVAL);
            assert_eq!(due.as_deref(), expected, "{meanwhile:?}");
            assert_eq!(queue.take_due(Running, None, INTERVAL, start + INTERVAL * 9), None);
        }
    }
}
