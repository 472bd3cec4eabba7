//! Why a drifted object is not being repaired, and the report of what stays drifted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::drift::Drifted;
use super::owner_state::Suspension;
use super::ruleset_state::OwnerId;
use super::{Action, Guard};
use crate::model::incident::Outcome;
use crate::model::key::Key;
use crate::model::owner::Mode;

/// How long an object that may be stale waits for the API before it is reported.
const MAX_API_WAIT: Duration = Duration::from_secs(5);
/// A lock that is held for longer than this is reported.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(1);

/// Why an object is not being repaired.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    Suspended(Suspension),
    StoodDown,
    /// Since then it is known that its owner may have written unseen.
    MaybeStale(Instant),
    Refused(String),
    Fight,
}

impl Guard {
    /// Why nothing of an owner's may be written now.
    pub(super) fn hold_on(&self, owner: OwnerId, now: Instant) -> Option<Hold> {
        if let Some(suspension) = self.suspension {
            return Some(Hold::Suspended(suspension));
        }
        if self.policy.owners[owner].mode() == Mode::Audit {
            return Some(Hold::Suspended(Suspension::Audit));
        }
        self.has_stood_down(owner, now).then_some(Hold::StoodDown)
    }

    pub(super) fn hold(&self, key: &Key, drifted: &Drifted, now: Instant) -> Option<Hold> {
        if let Some(suspension) = self.suspension {
            return Some(Hold::Suspended(suspension));
        }
        // A shared chain is repaired as long as one of the owners with jumps in it is guarded.
        let is_held = |&owner: &OwnerId| self.hold_on(owner, now).is_some();
        if !drifted.is_cleanup
            && drifted.owners.iter().all(is_held)
            && let Some(&owner) = drifted.owners.first()
        {
            return self.hold_on(owner, now);
        }
        if let Some(since) = drifted.maybe_stale {
            return Some(Hold::MaybeStale(since));
        }
        if self.fights.backs_off_until(key).is_some_and(|until| now < until) {
            return Some(Hold::Fight);
        }
        let refusal = drifted.refusal.as_ref().filter(|refusal| now < refusal.retry_at)?;
        Some(Hold::Refused(refusal.reason.clone()))
    }

    /// Whether the rules that route Services would be repaired now.
    pub fn guards_services(&self, now: Instant) -> bool {
        self.proxy().is_some_and(|proxy| self.hold_on(proxy, now).is_none())
    }

    /// Reports the drift that is left when nothing more can be planned.
    pub(super) fn report_held(&mut self, now: Instant) {
        if !self.has_drift() {
            return;
        }
        // Drift that nothing holds back and no plan covers must not go unreported.
        if self.drift.drifted.iter().all(|(key, drifted)| self.hold(key, drifted, now).is_none()) {
            self.drift.mark_maybe_stale(&self.drift.keys(), now);
        }
        let mut reasons = BTreeMap::new();
        for (key, drifted) in self.drift.unreported() {
            if let Some(reason) = self.lasting_hold(key, drifted, now) {
                reasons.insert(drifted.incident, reason);
            }
        }
        for mut report in self.drift.report(reasons) {
            report.would = self.would(&report.keys, now);
            self.actions.push(Action::Report(report));
        }
        if self.policy.has_api && self.maybe_stale_since(now).is_some() {
            self.actions.push(Action::Confirm);
        }
    }

    /// What to report of a hold, unless it may end in a moment.
    fn lasting_hold(
        &self,
        key: &Key,
        drifted: &Drifted,
        now: Instant,
    ) -> Option<(Outcome, String)> {
        let is_locked_out = drifted.locked_since.is_some_and(|since| now >= since + MAX_LOCK_WAIT);
        let text = match self.hold(key, drifted, now)? {
            Hold::Suspended(Suspension::Audit) => "nfmend only audits",
            Hold::Suspended(Suspension::Paused) => "nfmend is paused",
            Hold::StoodDown => "its owner has been gone too long for its rules to be replayed",
            Hold::MaybeStale(since) if now >= since + self.api_wait() => {
                "its owner may have written unseen, so there is nothing safe to replay"
            }
            Hold::Refused(reason) if drifted.attempts > 1 || is_locked_out => {
                return Some((Outcome::Failed, format!("{key}: {reason}")));
            }
            Hold::MaybeStale(_) | Hold::Refused(_) | Hold::Fight => return None,
        };
        Some((Outcome::Reported, text.to_owned()))
    }

    fn api_wait(&self) -> Duration {
        if self.policy.has_api { MAX_API_WAIT } else { Duration::ZERO }
    }

    /// Since when some of kube-proxy's damage has been held back only because it may be stale.
    fn maybe_stale_since(&self, now: Instant) -> Option<Instant> {
        let proxy = self.proxy().filter(|&id| self.hold_on(id, now).is_none())?;
        let own = self.drift.drifted.values().filter(|drifted| drifted.owners.contains(&proxy));
        own.filter_map(|drifted| drifted.maybe_stale).min()
    }

    /// Whether there is damage that only kube-proxy can mend.
    pub fn needs_resync(&self, now: Instant) -> bool {
        self.has_nothing_to_replay(now) || self.is_proxy_repair_refused(now)
    }

    /// Whether some of kube-proxy's damage may be stale, and the API has had its time to say.
    pub(super) fn has_nothing_to_replay(&self, now: Instant) -> bool {
        self.maybe_stale_since(now).is_some_and(|since| now >= since + self.api_wait())
    }

    /// Whether the kernel has refused one of kube-proxy's objects more than once, lock waits aside.
    fn is_proxy_repair_refused(&self, now: Instant) -> bool {
        let Some(proxy) = self.proxy().filter(|&id| self.hold_on(id, now).is_none()) else {
            return false;
        };
        self.drift.drifted.values().any(|it| {
            let is_refused = it.refusal.is_some() && it.attempts > 1 && it.locked_since.is_none();
            is_refused && !it.is_cleanup && it.owners.contains(&proxy)
        })
    }

    /// When a held repair comes due.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        if self.is_waiting(now) {
            return self.holdoff.next_due(now);
        }
        let waits = self.drift.drifted.iter().flat_map(|(key, drifted)| {
            [drifted.refusal.as_ref().map(|it| it.retry_at), self.fights.backs_off_until(key)]
        });
        waits.flatten().chain(self.delete_canaries_at).filter(|&due| due > now).min()
    }
}
