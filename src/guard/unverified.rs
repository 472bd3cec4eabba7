//! What the Kubernetes API can do for one store: clear or convict suspects, and lift doubt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::change::Change;
use super::mismatch::{Reversal, StoreSnapshot};
use super::ruleset_state::OwnerId;
use super::{Action, Guard, Suspension};
use crate::model::incident::Outcome;
use crate::model::key::{Family, Key};
use crate::model::object::{Version, items_of};
use crate::model::service::DesiredState;
use crate::model::update::{Update, Writer};

/// A suspect that the API has not contradicted by then is let go.
const MAX_UNVERIFIED: Duration = Duration::from_secs(60);
/// Damage older than this may have made the owner's syncs fail, leaving the expected state behind.
const AGED: Duration = Duration::from_millis(500);

fn is_same(a: &Version, b: Option<&Arc<crate::model::object::Object>>) -> bool {
    a.as_ref().map(Arc::as_ptr) == b.map(Arc::as_ptr)
}

impl Guard {
    /// Follows changes that may not be the owner's, and remembers the way back.
    pub(super) fn follow_unverified(&mut self, owner: OwnerId, changes: &[&Change], now: Instant) {
        let is_first_look = !self.rules.has_objects(owner);
        let can_be_judged = self.policy.has_api
            && self.policy.owners[owner].profile.routes_services
            && !is_first_look;
        let way_back = |change: &&Change| {
            let earlier = self.unverified.get(&change.key).map(|(version, _)| version.clone());
            (
                change.key.clone(),
                (earlier.unwrap_or_else(|| self.rules.expected().get(&change.key).cloned()), now),
            )
        };
        let judged = changes.iter().filter(|change| can_be_judged && change.owner.is_some());
        let unverified: Vec<_> = judged.map(way_back).collect();
        self.follow(owner, changes, now);
        self.unverified.extend(unverified);
    }

    pub fn has_unverified(&self) -> bool {
        !self.unverified.is_empty()
    }

    pub(super) fn expire_unverified(&mut self, now: Instant) {
        self.unverified.retain(|_, (_, since)| now < *since + MAX_UNVERIFIED);
    }

    /// This store as the API is to judge it. Known drift is left out: it has an incident already.
    pub fn snapshot(&self) -> StoreSnapshot {
        let mut rules = self.rules.live.clone();
        for key in self.rules.foreign() {
            rules.remove(key);
        }
        for key in self.drift.keys() {
            crate::model::object::put(&mut rules, &key, self.rules.expected().get(&key).cloned());
        }
        let is_proxys = |key: &Key| {
            self.rules
                .owner_of(key)
                .is_some_and(|id| self.policy.owners[id].profile.routes_services)
        };
        let has_ipv6 = rules.keys().any(|key| key.scope.family == Family::Ipv6 && is_proxys(key));
        StoreSnapshot {
            decoder: self.rules.decoder,
            rules,
            has_ipv6,
            unverified: self.unverified.clone(),
        }
    }

    /// Lets go of the suspects that an examination at `taken` found nothing against.
    pub(super) fn mark_verified(&mut self, taken: Instant) {
        self.unverified.retain(|_, (_, since)| *since > taken);
    }

    /// Goes back to what the API agrees with, unless any of it has been written again since.
    pub(super) fn revert(&mut self, reversal: &Reversal, now: Instant) {
        let is_unchanged = |(key, examined, _): &(_, Version, Version)| {
            self.unverified.contains_key(key) && is_same(examined, self.rules.expected().get(key))
        };
        if !reversal.iter().all(is_unchanged) {
            return;
        }
        let mut since = now;
        for (key, _, earlier) in reversal {
            since = self.unverified.remove(key).map_or(since, |(_, at)| at.min(since));
            self.rules.expect(key, earlier.clone());
        }
        let cause = Update::unexplained(Writer::Unknown(None), since);
        self.settle(Some(&cause), Outcome::Resolved, now);
    }

    /// Takes what the API no longer wants out of what is about to be replayed, which lifts any
    /// doubt. Fresh damage from a known writer is not held up for this.
    pub(super) fn prune_stale_endpoints(&mut self, desired: &DesiredState, now: Instant) {
        for owner in self.drift.owners() {
            let is_current =
                self.owner_states[owner].last_write.is_none_or(|written| desired.as_of >= written);
            if !self.policy.owners[owner].profile.routes_services {
                continue;
            }
            // So that the view is fit to be used at the moment when the pause ends.
            if !is_current && self.suspension == Some(Suspension::Paused) {
                self.actions.push(Action::Confirm);
            }
            if !is_current || self.hold_on(owner, now).is_some() {
                continue;
            }
            let Some(had_doubt) = self.drift.vet(owner, desired.as_of, now.checked_sub(AGED))
            else {
                continue;
            };
            let is_stale = |frontend: &_, endpoint: &_| {
                desired
                    .frontends
                    .get(frontend)
                    .is_none_or(|wanted| !wanted.allowed.contains(endpoint))
            };
            let mut released = Vec::new();
            for (key, thinned) in self.rules.decoder.without(self.rules.expected(), &is_stale) {
                // What is in place stays the owner's business.
                if self.drift.holds(&key) {
                    let earlier = self.rules.expect(&key, thinned);
                    released.extend(self.rules.refs(&key, items_of(earlier.as_ref())));
                }
            }
            self.drop_orphans(owner, released);
            self.settle(None, Outcome::Resolved, now);
            if had_doubt {
                self.actions.push(Action::Resync(
                    "the restored rules may lack what it wrote unseen".into(),
                ));
            }
        }
    }
}
