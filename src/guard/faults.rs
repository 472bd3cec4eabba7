//! Gives up the expected objects that break Services, and no others. Putting them back would undo
//! an operator's cure.

use std::sync::Arc;
use std::time::Instant;

use super::Guard;
use super::ruleset_state::OwnerId;
use crate::model::HashSet;
use crate::model::incident::Outcome;
use crate::model::key::Key;
use crate::model::object::{Object, Version};
use crate::model::owner::covered;
use crate::model::reason::{Decision, Reason};

const MAX_FAULTS: usize = 64;

/// An object that breaks Services, with the fingerprint of the expected version that does.
pub type Fault = (Key, u64);

impl Guard {
    /// Takes the objects that the tracer blames, each in the version that it saw.
    pub(super) fn note_faults(&mut self, found: &[(Key, Version)]) {
        let Some(proxy) = self.proxy().filter(|id| !self.drift.owners().contains(id)) else {
            return;
        };
        let is_current = |(key, seen): &&(Key, Version)| {
            let fingerprint = |version: Option<&_>| fingerprint(key, version);
            self.rules.has_objects_on(proxy, key.scope.backend)
                && fingerprint(self.rules.live.get(key)) == fingerprint(seen.as_ref())
        };
        let current = found.iter().filter(is_current).take(MAX_FAULTS);
        let faults: Vec<_> = current
            .map(|(key, _)| (key.clone(), fingerprint(key, self.rules.expected().get(key))))
            .collect();
        self.rules.revision += u64::from(faults != self.faults);
        self.faults = faults;
    }

    /// The blamed objects that kube-proxy has not written over since.
    pub(super) fn standing_faults(&self) -> Vec<Key> {
        let stands = |(key, was): &&Fault| fingerprint(key, self.rules.expected().get(key)) == *was;
        self.faults.iter().filter(stands).map(|(key, _)| key.clone()).collect()
    }

    /// Follows what someone has done to the faulty objects. A deleted one comes back empty, so
    /// that the jumps to it can, and its Services are still seen to be broken.
    pub(super) fn yield_faulty_objects(&mut self, faults: &[Key], now: Instant) {
        let Some(proxy) = self.proxy().filter(|_| !faults.is_empty()) else { return };
        let mut keys = self.drift.keys_of(proxy);
        keys.retain(|key| self.rules.owner_of(key) == Some(proxy));
        // The tracer blames only the first fault on a connection's way.
        keys.retain(|key| {
            faults.contains(key)
                || self.is_emptied_for_good(proxy, key)
                    && faults.iter().any(|fault| fault.scope == key.scope)
        });
        let mut gone = HashSet::default();
        for key in &keys {
            // Its incident ends before the decisions are added to those that are open.
            self.drift.note(&Decision {
                reason: Reason::BrokenState,
                key: key.clone(),
                objects: 1,
            });
            let is_deleted = !self.rules.live.contains_key(key);
            if is_deleted && self.is_written_once(proxy, key) {
                gone.insert(key.clone());
            } else if is_deleted {
                self.rules.expect(key, self.empty_accepting(key));
            } else {
                self.rules.adopt(key, Some(proxy));
            }
        }
        if !gone.is_empty() {
            self.rules.leave_out(&gone);
            self.request_resync("it has to write a faulty endpoint's chain anew");
        }
        self.decide(Reason::BrokenState, &keys);
        self.update_drift(None, Outcome::Accepted, now);
    }

    /// In nftables mode kube-proxy takes an `endpoint-` chain that exists for a sound one, even at
    /// its start. So the empty and the faulty ones must go before it is restarted.
    pub(super) fn prepare_restart(&mut self, now: Instant) {
        let Some(proxy) = self.proxy() else { return };
        let mut gone: HashSet<_> = self.standing_faults().into_iter().collect();
        gone.retain(|key| self.is_written_once(proxy, key));
        let keys = self.rules.expected().keys();
        gone.extend(keys.filter(|key| self.is_emptied_for_good(proxy, key)).cloned());
        self.rules.leave_out(&gone);
        self.update_drift(None, Outcome::Resolved, now);
    }

    fn is_written_once(&self, owner: OwnerId, key: &Key) -> bool {
        covered(&self.policy.owners[owner].profile.written_once, key)
            && self.rules.owner_of(key) == Some(owner)
    }

    /// Whether a chain is expected empty, and its owner will not fill it while it exists.
    fn is_emptied_for_good(&self, owner: OwnerId, key: &Key) -> bool {
        self.rules.expected().get(key).is_some_and(|chain| chain.items.is_empty())
            && self.is_written_once(owner, key)
    }
}

pub(super) fn fingerprint(key: &Key, version: Option<&Arc<Object>>) -> u64 {
    version.map_or(0, |object| object.fingerprint(key))
}
