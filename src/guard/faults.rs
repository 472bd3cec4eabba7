//! Gives up an expected state that leaves Services broken. Putting it back would undo the cure of
//! an operator who deletes the table and restarts kube-proxy.

use std::sync::Arc;
use std::time::Instant;

use super::Guard;
use crate::model::incident::Outcome;
use crate::model::key::{Key, Scope};
use crate::model::object::{Object, Version};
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

    /// The tables with a fault that kube-proxy has not written over since.
    pub(super) fn faulty_tables(&self) -> Vec<Scope> {
        let stands = |(key, was): &&Fault| fingerprint(key, self.rules.expected().get(key)) == *was;
        self.faults.iter().filter(stands).map(|(key, _)| key.scope.clone()).collect()
    }

    /// Follows what someone has done to kube-proxy's rules in the back end and family of a fault.
    pub(super) fn yield_broken_state(&mut self, faulty: &[Scope], now: Instant) {
        let Some(proxy) = self.proxy().filter(|_| !faulty.is_empty()) else { return };
        let mut keys = self.drift.keys_of(proxy);
        keys.retain(|Key { scope, .. }| {
            faulty.iter().any(|it| (it.backend, it.family) == (scope.backend, scope.family))
        });
        for key in &keys {
            // Its incident ends before the decisions are added to those that are open.
            self.drift.note(&Decision {
                reason: Reason::BrokenState,
                key: key.clone(),
                objects: 1,
            });
            self.rules.adopt(key, Some(proxy));
        }
        self.decide(Reason::BrokenState, &keys);
        self.update_drift(None, Outcome::Accepted, now);
    }
}

pub(super) fn fingerprint(key: &Key, version: Option<&Arc<Object>>) -> u64 {
    version.map_or(0, |object| object.fingerprint(key))
}
