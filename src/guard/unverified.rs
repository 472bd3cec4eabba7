//! What the Kubernetes API does for one store: it confirms or undoes writes that were followed
//! without knowing their writer, and takes stale endpoints out of a repair, before or after it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::change::Change;
use super::mismatch::{Reversal, StoreSnapshot};
use super::repair_check::{RepairCheck, RepairResult};
use super::ruleset_state::OwnerId;
use super::{Action, Guard, Suspension};
use crate::model::HashSet;
use crate::model::incident::Outcome;
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Version, items_of, put};
use crate::model::reason::Reason;
use crate::model::service::DesiredState;
use crate::model::update::{Plan, Update, Writer};

/// A write that the API has not contradicted by then stands.
const MAX_UNVERIFIED: Duration = Duration::from_secs(60);
/// Damage older than this may have made kube-proxy's syncs fail, leaving the expected state behind.
const MAX_FRESH_DAMAGE: Duration = Duration::from_millis(500);
pub const MISSED_ELEMENTS: &str = "its sync may have missed restored elements";

/// A write that was followed without knowing its writer.
#[derive(Clone)]
pub struct UnverifiedChange {
    /// What was expected before it.
    pub earlier: Version,
    pub since: Instant,
}

impl Guard {
    /// Follows changes that may not be the owner's, and remembers the way back.
    pub(super) fn follow_unverified(&mut self, owner: OwnerId, changes: &[&Change], now: Instant) {
        let mut unverified = Vec::new();
        if self.policy.has_api && self.proxy() == Some(owner) && self.rules.has_objects(owner) {
            for Change { key, .. } in changes.iter().filter(|change| change.owner.is_some()) {
                let earlier = match self.unverified.get(key) {
                    Some(change) => change.earlier.clone(),
                    None => self.rules.expected().get(key).cloned(),
                };
                unverified.push((key.clone(), UnverifiedChange { earlier, since: now }));
            }
        }
        self.decide_on(Reason::CouldBeOwner, changes);
        self.follow(owner, changes, now);
        self.unverified.extend(unverified);
    }

    pub fn has_unverified(&self) -> bool {
        !self.unverified.is_empty()
    }

    /// Whether a comparison with the API has repairs to settle.
    pub fn has_unchecked_repairs(&self) -> bool {
        !self.unchecked.is_empty()
    }

    pub(super) fn expire_unverified(&mut self, now: Instant) {
        if self.unchecked.expire(now) {
            self.request_resync(MISSED_ELEMENTS);
        }
        self.unverified.retain(|_, change| now < change.since + MAX_UNVERIFIED);
    }

    /// This store as it is to be compared with the API. Known drift is left out, since it has an
    /// incident already, and so are other programs' look-alike chains.
    pub fn snapshot(&self) -> StoreSnapshot {
        let mut rules = self.rules.live.clone();
        for key in self.rules.foreign() {
            rules.remove(key);
        }
        for key in self.drift.drifted.keys() {
            put(&mut rules, key, self.rules.expected().get(key).cloned());
        }
        let mut ipv6 = rules.keys().filter(|key| key.scope.family == Family::Ipv6);
        let has_ipv6 =
            ipv6.any(|key| self.rules.owner_of(key).is_some_and(|id| Some(id) == self.proxy()));
        StoreSnapshot {
            decoder: self.rules.decoder,
            rules,
            has_ipv6,
            unverified: self.unverified.clone(),
            repairs: self.unchecked.clone(),
        }
    }

    /// Lets the writes stand that a comparison at `taken` found nothing against.
    pub(super) fn mark_verified(&mut self, taken: Instant) {
        self.unverified.retain(|_, change| change.since > taken);
    }

    /// Goes back to what the API agrees with, unless any of it has been written again since.
    pub(super) fn revert(&mut self, reversal: &Reversal, now: Instant) {
        let is_current = reversal.iter().all(|(key, compared)| {
            let expected = self.rules.expected().get(key);
            self.unverified.contains_key(key)
                && compared.as_ref().map(Arc::as_ptr) == expected.map(Arc::as_ptr)
        });
        if !is_current {
            return;
        }
        let mut since = now;
        for (key, _) in reversal {
            if let Some(change) = self.unverified.remove(key) {
                since = since.min(change.since);
                self.rules.expect(key, change.earlier);
            }
        }
        let cause = Update::unexplained(Writer::Unknown(None), since);
        self.update_drift(Some(&cause), Outcome::Resolved, now);
        self.decide(Reason::ContradictedByApi, reversal.iter().map(|(key, _)| key));
    }

    /// Ends the check of the last repairs, or takes out of them what the API has dropped.
    pub(super) fn correct_repairs(&mut self, check: &RepairCheck, now: Instant) {
        let Some(proxy) = self.proxy().filter(|_| self.unchecked.is_current(check)) else { return };
        match &check.result {
            RepairResult::Clean => self.unchecked.clear(),
            RepairResult::Stale(edits) if self.hold_on(proxy, now).is_none() => {
                self.remove_stale(proxy, edits, now)
            }
            _ => {}
        }
    }

    fn remove_stale(&mut self, proxy: OwnerId, edits: &Plan, now: Instant) {
        if edits.iter().any(|edit| edit.live.as_ref() != self.rules.expected().get(&edit.key)) {
            return;
        }
        self.decide(Reason::StaleEndpoints, edits.iter().map(|edit| &edit.key));
        let mut released = Vec::new();
        for edit in edits {
            released.extend(self.rules.refs(&edit.key, items_of(edit.live.as_ref())));
            self.rules.expect(&edit.key, edit.want.clone());
        }
        for key in self.orphans_of(proxy, released) {
            if self.unchecked.holds(&key) {
                self.rules.expect(&key, None);
            }
        }
        self.update_drift(None, Outcome::Resolved, now);
    }

    /// Takes the endpoints that the API no longer lists out of damage that is old or may be stale,
    /// which makes it safe to replay. Fresh damage by a known writer is not held up for this.
    pub(super) fn prune_stale_endpoints(&mut self, desired: &DesiredState, now: Instant) {
        let Some(proxy) = self.proxy().filter(|id| self.drift.owners().contains(id)) else {
            return;
        };
        // The view must be newer than the rules that were lost. What kube-proxy has written since
        // is in the kernel, so a busy cluster does not put that moment off.
        let lost_rules_written = self.owner_states[proxy].last_write.min(self.drift.newest(proxy));
        if lost_rules_written.is_some_and(|written| desired.as_of < written) {
            // The view must be fit for use at the moment when a pause ends.
            if self.suspension == Some(Suspension::Paused) {
                self.actions.push(Action::Confirm);
            }
            return;
        }
        if self.hold_on(proxy, now).is_some() {
            return;
        }
        let old_before = now.checked_sub(MAX_FRESH_DAMAGE);
        let Some(was_maybe_stale) = self.drift.mark_pruned(proxy, desired.as_of, old_before) else {
            return;
        };
        let pruned = self.rules.decoder.without(self.rules.expected(), &|frontend, endpoint| {
            !desired.allows(frontend, endpoint)
        });
        let lost = pruned.iter().map(|(key, _)| key).filter(|key| self.drift.holds(key));
        self.decide(Reason::StaleEndpoints, Vec::from_iter(lost));
        let (mut released, mut kept) = (Vec::new(), Vec::new());
        for (key, version) in pruned {
            let earlier = self.rules.expect(&key, version);
            released.extend(self.rules.refs(&key, items_of(earlier.as_ref())));
            kept.push((self.with_live_items(&key, earlier), key));
        }
        // Before the live items return, so that no lost chain is restored for their sake.
        self.drop_orphans(proxy, released);
        for (version, key) in kept {
            self.rules.expect(&key, version);
        }
        self.update_drift(None, Outcome::Resolved, now);
        if was_maybe_stale {
            self.request_resync("the restored rules may lack what it wrote unseen");
        }
    }

    /// A pruned object with what the kernel still has of its `earlier` version. That stays
    /// kube-proxy's business, and may be newer than the view.
    fn with_live_items(&self, key: &Key, earlier: Version) -> Version {
        let pruned = self.rules.expected().get(key);
        if !self.drift.holds(key) {
            return earlier;
        }
        let (Kind::Set, Some(earlier)) = (key.kind, earlier) else { return pruned.cloned() };
        let staying = items_of(pruned).iter().chain(items_of(self.rules.live.get(key)));
        let staying: HashSet<_> = staying.map(|item| item.hash).collect();
        let items = earlier.items.iter().filter(|item| staying.contains(&item.hash));
        Some(Arc::new(earlier.with_items(items.cloned().collect())))
    }
}
