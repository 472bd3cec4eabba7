//! When kube-proxy is made to write all its rules again, and how.
//!
//! Every node sees the same API objects at the same moment, so a cause is always something on this
//! node: damage, or a traced fault. Each cause gets one resync. If that does not help, another
//! would not either, and an operator is told instead.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::model::key::labelled;
use crate::model::traffic::ServicesStatus;

/// Whatever damages one node may damage them all, so each waits a part of this before a restart.
const MAX_DELAY: Duration = Duration::from_secs(20);
/// A cause that has been gone this long is cured. A resync itself can hide it for a moment.
const MIN_CURED: Duration = Duration::from_secs(10);
const MAX_CAUSES: usize = 64;
const MAX_DOUBLINGS: u32 = 5;
/// A younger kube-proxy is about to write everything anyway, or what it wrote is yet to be traced.
const MIN_AGE_FOR_RESTART: Duration = Duration::from_secs(10);
/// On a large cluster, kube-proxy's `iptables-restore` can run for many minutes. A resync would
/// only begin it anew. After the end of this range, the tool is taken for hung.
const LONG_SYNC: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(1800);
/// A fault that a long sync has cured is still on record until its rules are read and traced.
const MIN_TIME_AFTER_LONG_SYNC: Duration = Duration::from_secs(10);

labelled! {
    /// How kube-proxy is asked.
    ResyncMethod {
        Canary = "canary",
        Command = "command",
        /// Needed, but there is no way to ask.
        None = "none",
        Restart = "restart",
    }
}

impl ResyncMethod {
    /// The operator's way if there is one, else the gentlest that works here.
    pub fn choose(has_command: bool, has_canary: bool, may_restart: bool) -> Self {
        if has_command {
            Self::Command
        } else if has_canary {
            Self::Canary
        } else if may_restart {
            Self::Restart
        } else {
            Self::None
        }
    }

    /// Whether it ends kube-proxy, as the operator's command is taken to.
    pub fn restarts(self) -> bool {
        matches!(self, Self::Command | Self::Restart)
    }
}

/// Whether a third or more of the node's frontends are cut off, as when one of two families is.
pub fn is_dark(services: &ServicesStatus) -> bool {
    services.broken > 0 && 3 * services.broken >= services.traced
}

/// A fault that lasts until kube-proxy resyncs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResyncCause {
    pub reason: String,
    /// When the damage behind it was done, which tells it from earlier damage of the same kind.
    pub damaged_at: Option<Instant>,
}

/// kube-proxy and the node, at a moment when a resync is wanted.
pub struct ProxyFacts {
    pub method: ResyncMethod,
    /// `None` while kube-proxy does not run.
    pub running_since: Option<Instant>,
    /// When it last wrote its rules for the first time after a start.
    pub first_sync: Option<Instant>,
    /// When each of its `iptables-restore` and `nft` children that still run began.
    pub tools_since: Vec<Instant>,
    /// nfmend is paused, only audits, or waits for `nfmend wrap`.
    pub is_held: bool,
    pub is_dark: bool,
}

impl ProxyFacts {
    /// When it first synced, or else when its process began. `None` while it does not run.
    fn started(&self) -> Option<Instant> {
        let since = self.running_since?;
        Some(self.first_sync.map_or(since, |synced| synced.max(since)))
    }
}

/// A request that is due.
#[derive(Debug, PartialEq, Eq)]
pub struct Resync {
    pub method: ResyncMethod,
    pub reason: String,
}

struct KnownCause {
    cause: ResyncCause,
    first_seen: Instant,
    last_seen: Instant,
    is_present: bool,
    /// When the first resync for it was asked for.
    asked_at: Option<Instant>,
    /// It has had its resync.
    is_spent: bool,
}

/// The node's reasons for a resync, and what has been done about them.
pub struct ResyncPolicy {
    interval: Duration,
    /// This node's share of the longest delay, from 0 to 1.
    delay_share: f64,
    /// A reason that shows no fault, and since when it has waited.
    doubt: Option<(String, Instant)>,
    causes: Vec<KnownCause>,
    last: Option<Instant>,
    /// Requests since the node last had no cause.
    requests: u32,
    long_sync_seen_at: Option<Instant>,
    was_in_vain: bool,
}

impl ResyncPolicy {
    /// `interval` is the least time between two requests, and `delay_share` a random number.
    pub fn new(interval: Duration, delay_share: f64) -> Self {
        Self {
            interval,
            delay_share,
            doubt: None,
            causes: Vec::new(),
            last: None,
            requests: 0,
            long_sync_seen_at: None,
            was_in_vain: false,
        }
    }

    pub fn reconfigure(&mut self, interval: Duration) {
        self.interval = interval;
    }

    /// After damage, a guard cannot tell whether kube-proxy's rules are all that it meant.
    pub fn note_doubt(&mut self, reason: String, now: Instant) {
        self.doubt = Some((reason, now));
    }

    /// A fault that had gone and comes back after new damage is a new one.
    pub fn note_damage(&mut self) {
        self.causes.retain(|known| known.is_present);
    }

    /// The last restart did not take place, so its causes may have another.
    pub fn note_refusal(&mut self) {
        self.causes.iter_mut().for_each(|known| known.is_spent = false);
    }

    /// Takes the causes that there are now.
    pub fn tick(&mut self, present: Vec<ResyncCause>, now: Instant) {
        for known in &mut self.causes {
            known.is_present = present.contains(&known.cause);
            if known.is_present {
                known.last_seen = now;
            }
        }
        self.causes.retain(|known| now < known.last_seen + MIN_CURED);
        for cause in present {
            if self.causes.len() < MAX_CAUSES && self.causes.iter().all(|it| it.cause != cause) {
                self.causes.push(KnownCause {
                    cause,
                    first_seen: now,
                    last_seen: now,
                    is_present: true,
                    asked_at: None,
                    is_spent: false,
                });
            }
        }
        if self.causes.is_empty() {
            self.requests = 0;
        }
    }

    /// Whether `take_due` has anything to decide.
    pub fn is_wanted(&self) -> bool {
        self.doubt.is_some() || self.open_cause().is_some()
    }

    /// A cause that has outlasted its resync by a whole interval.
    pub fn in_vain(&self, now: Instant) -> Option<&str> {
        let mut present = self.causes.iter().filter(|known| known.is_present);
        let found = present.find(|it| it.asked_at.is_some_and(|at| now >= at + self.interval));
        found.map(|known| known.cause.reason.as_str())
    }

    /// Like `in_vain`, but only once for as long as there is such a cause.
    pub fn take_newly_in_vain(&mut self, now: Instant) -> Option<&str> {
        let is_in_vain = self.in_vain(now).is_some();
        let was_in_vain = std::mem::replace(&mut self.was_in_vain, is_in_vain);
        self.in_vain(now).filter(|_| !was_in_vain)
    }

    /// The request to make now, if any.
    pub fn take_due(&mut self, facts: &ProxyFacts, now: Instant) -> Option<Resync> {
        // A kube-proxy that starts writes everything anyway.
        self.doubt.take_if(|(_, at)| facts.started().is_none_or(|started| started > *at));
        if !self.can_be_asked(facts, now) {
            return None;
        }
        let method = facts.method;
        let (reason, since) = match self.open_cause() {
            Some(known) => (known.cause.reason.clone(), known.first_seen),
            // Unless the operator has set a command, a doubt is not worth a restart.
            None if method == ResyncMethod::Restart => {
                let (reason, _) = self.doubt.take()?;
                return Some(Resync { method: ResyncMethod::None, reason });
            }
            None => self.doubt.clone()?,
        };
        if now < since + self.delay(facts) || self.is_too_soon(now) {
            return None;
        }
        for known in self.causes.iter_mut().filter(|known| known.is_present) {
            known.asked_at.get_or_insert(now);
            known.is_spent = true;
        }
        (self.doubt, self.last) = (None, Some(now));
        self.requests = self.requests.saturating_add(1);
        Some(Resync { method, reason })
    }

    fn open_cause(&self) -> Option<&KnownCause> {
        self.causes.iter().find(|known| known.is_present && !known.is_spent)
    }

    fn can_be_asked(&mut self, facts: &ProxyFacts, now: Instant) -> bool {
        let Some(started) = facts.started() else { return false };
        if facts.tools_since.iter().any(|&at| LONG_SYNC.contains(&(now - at))) {
            self.long_sync_seen_at = Some(now);
        }
        let is_syncing =
            self.long_sync_seen_at.is_some_and(|seen| now < seen + MIN_TIME_AFTER_LONG_SYNC);
        let is_too_young = facts.method.restarts() && now < started + MIN_AGE_FOR_RESTART;
        !(facts.is_held || is_syncing || is_too_young)
    }

    /// A deleted canary needs no delay: each kube-proxy looks for it at a time of its own.
    fn delay(&self, facts: &ProxyFacts) -> Duration {
        if facts.method.restarts() && !facts.is_dark {
            MAX_DELAY.min(self.interval).mul_f64(self.delay_share)
        } else {
            Duration::ZERO
        }
    }

    /// Causes that keep coming, with no cure in between, are served ever more rarely.
    fn is_too_soon(&self, now: Instant) -> bool {
        let doublings = self.requests.saturating_sub(1).min(MAX_DOUBLINGS);
        self.last.is_some_and(|last| now - last < self.interval.saturating_mul(1 << doublings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(30);

    /// A node whose kube-proxy has run for a minute, and whose delay is half of the longest.
    struct Node {
        policy: ResyncPolicy,
        facts: ProxyFacts,
        start: Instant,
    }

    impl Node {
        fn new(method: ResyncMethod) -> Self {
            let since = Instant::now();
            let facts = ProxyFacts {
                method,
                running_since: Some(since),
                first_sync: None,
                tools_since: Vec::new(),
                is_held: false,
                is_dark: false,
            };
            Self { policy: ResyncPolicy::new(INTERVAL, 0.5), facts, start: since + 2 * INTERVAL }
        }

        fn at(&self, second: u64) -> Instant {
            self.start + Duration::from_secs(second)
        }

        /// The seconds at which it asks, while these faults last.
        fn run(&mut self, seconds: Range<u64>, faults: &[&str]) -> Vec<u64> {
            let mut asked = Vec::new();
            for second in seconds {
                let causes =
                    faults.iter().map(|&it| ResyncCause { reason: it.into(), damaged_at: None });
                self.policy.tick(causes.collect(), self.at(second));
                asked.extend(self.policy.take_due(&self.facts, self.at(second)).map(|_| second));
            }
            asked
        }
    }

    #[test]
    fn a_cause_gets_one_resync_and_then_an_alert_and_does_not_use_up_anothers() {
        let mut node = Node::new(ResyncMethod::Restart);
        assert_eq!(node.run(0..39, &["a"]), [10]);
        assert_eq!(node.policy.in_vain(node.at(39)), None);
        assert_eq!(node.run(39..44, &[]), [0; 0], "hidden for a moment");
        assert_eq!(node.run(44..9000, &["a"]), [0; 0]);
        assert_eq!(node.policy.in_vain(node.at(9000)), Some("a"));
        assert_eq!(node.run(9000..9100, &["a", "b"]), [9010]);

        node.run(9100..9120, &[]);
        assert_eq!(node.policy.in_vain(node.at(9120)), None);
        assert_eq!(node.run(9120..9200, &["a"]), [9130], "cured, and back");
    }

    #[test]
    fn only_a_restart_on_a_node_that_still_serves_is_delayed() {
        use ResyncMethod::{Canary, Command, Restart};
        for (method, is_dark, second) in
            [(Restart, false, 10), (Command, false, 10), (Restart, true, 0), (Canary, false, 0)]
        {
            let mut node = Node::new(method);
            node.facts.is_dark = is_dark;
            assert_eq!(node.run(0..100, &["a"]), [second], "{method}, dark: {is_dark}");
        }
        assert_eq!(Node::new(Restart).run(0..9, &["gone in time"]), [0; 0]);
    }

    #[test]
    fn a_restart_that_was_refused_is_tried_again_ever_more_rarely() {
        let (mut node, mut asked) = (Node::new(ResyncMethod::Restart), Vec::new());
        for second in 0..2000 {
            asked.extend(node.run(second..second + 1, &["a"]));
            node.policy.note_refusal();
        }
        assert_eq!(asked, [10, 40, 100, 220, 460, 940, 1900]);
        assert_eq!(node.policy.in_vain(node.at(2000)), Some("a"));
    }

    #[test]
    fn a_request_waits_until_a_long_sync_has_been_traced() {
        let mut node = Node::new(ResyncMethod::Canary);
        node.facts.tools_since.push(node.start);
        assert_eq!(node.run(1..601, &["a"]), [0; 0]);
        node.facts.tools_since.clear();
        assert_eq!(node.run(601..700, &["a"]), [610]);
    }

    #[test]
    fn a_kube_proxy_that_is_starting_is_not_restarted_for_what_its_first_sync_cures() {
        for method in [ResyncMethod::Command, ResyncMethod::Restart] {
            for (cured_at, expected) in [(12, &[][..]), (100, &[19])] {
                let mut node = Node::new(method);
                node.facts.is_dark = true;
                node.facts.running_since = Some(node.start);
                assert_eq!(node.run(0..9, &["a"]), [0; 0], "{method}");
                node.facts.first_sync = Some(node.at(9));
                assert_eq!(node.run(9..cured_at, &["a"]), expected, "{method}");
            }
        }
    }

    #[test]
    fn a_doubt_from_before_kube_proxys_first_sync_needs_no_other() {
        for (first_sync, expected) in [(3, &[][..]), (1, &[20])] {
            let mut node = Node::new(ResyncMethod::Command);
            node.facts.running_since = Some(node.start);
            node.facts.first_sync = Some(node.at(first_sync));
            node.policy.note_doubt("unsure".into(), node.at(2));
            assert_eq!(node.run(20..500, &[]), expected);
        }
    }

    #[test]
    fn a_doubt_waits_through_a_pause_but_not_through_a_restart_and_causes_none() {
        for (is_restarted, expected) in [(false, &[50][..]), (true, &[])] {
            let mut node = Node::new(ResyncMethod::Command);
            node.policy.note_doubt("unsure".into(), node.start);
            node.facts.is_held = true;
            assert_eq!(node.run(0..50, &[]), [0; 0]);
            node.facts.is_held = false;
            if is_restarted {
                node.facts.running_since = Some(node.at(20));
            }
            assert_eq!(node.run(50..500, &[]), expected);
        }
        let mut node = Node::new(ResyncMethod::Restart);
        node.policy.note_doubt("unsure".into(), node.start);
        let due = node.policy.take_due(&node.facts, node.start);
        assert_eq!(due.map(|it| it.method), Some(ResyncMethod::None));
    }
}
