//! How often kube-proxy may be asked to write everything again.

use std::time::{Duration, Instant};

const MAX_DOUBLINGS: u32 = 5;
/// A fault that a long sync has cured is still on record until its rules are read and traced.
const MIN_TIME_AFTER_LONG_SYNC: Duration = Duration::from_secs(10);

/// Whether kube-proxy can be asked now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyState {
    Running,
    /// nfmend is paused or only audits, or kube-proxy has just started, so a request waits.
    OffLimits,
    /// kube-proxy is still writing, so a request waits for the result.
    InLongSync,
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
    long_sync_seen_at: Option<Instant>,
}

impl ResyncQueue {
    pub fn request(&mut self, reason: String) {
        self.pending = Some(reason);
    }

    pub fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Ends the doubling once a request has had its time, and has helped.
    pub fn note_no_need(&mut self, interval: Duration, now: Instant) {
        if !self.is_too_soon(interval, now) {
            self.in_vain = 0;
        }
    }

    fn is_too_soon(&self, interval: Duration, now: Instant) -> bool {
        let rest = interval.saturating_mul(1 << self.in_vain.saturating_sub(1).min(MAX_DOUBLINGS));
        self.last.is_some_and(|last| now.saturating_duration_since(last) < rest)
    }

    /// Takes a request that came with no lasting fault, without using up a turn.
    pub fn take_pending(&mut self) -> Option<String> {
        self.pending.take()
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
        if proxy == ProxyState::InLongSync {
            self.long_sync_seen_at = Some(now);
        }
        let has_just_synced =
            self.long_sync_seen_at.is_some_and(|seen| now < seen + MIN_TIME_AFTER_LONG_SYNC);
        if proxy != ProxyState::Running || has_just_synced || self.is_too_soon(interval, now) {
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
    use super::ProxyState::{Gone, InLongSync, OffLimits, Running};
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
    fn a_request_waits_until_a_long_sync_has_been_traced() {
        let (mut queue, start) = (ResyncQueue::default(), Instant::now());
        let mut is_due = |proxy, second| {
            let now = start + Duration::from_secs(second);
            queue.take_due(proxy, Some("broken"), INTERVAL, now).is_some()
        };
        assert!(!is_due(InLongSync, 0));
        assert!(!is_due(InLongSync, 600));
        assert!(!is_due(Running, 609));
        assert!(is_due(Running, 610));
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
