//! What the guard can tell without changing anything.

use std::sync::Arc;
use std::time::Instant;

use super::Guard;
use super::owner_state::Suspension;
use super::ruleset_state::OwnerId;
use crate::model::decoder::RuleDecoder;
use crate::model::diff::{Step, steps};
use crate::model::key::{Backend, Key};
use crate::model::object::{Object, Ruleset, Version};
use crate::model::owner::Mode;
use crate::model::status::{Difference, OwnerStatus, State};

const MAX_LINES: usize = 200;

/// One store's drift.
pub struct DriftSnapshot {
    pub decoder: &'static dyn RuleDecoder,
    pub expected: Ruleset,
    objects: Vec<DriftedObject>,
}

struct DriftedObject {
    key: Key,
    owner: String,
    is_owned: bool,
    /// Its guarded part.
    live: Version,
}

impl DriftSnapshot {
    pub fn keys(&self) -> Vec<Key> {
        self.objects.iter().map(|object| object.key.clone()).collect()
    }

    /// How the first `limit` objects differ, in their stock tool's syntax.
    pub fn differences(&self, limit: usize) -> Vec<Difference> {
        let mut objects: Vec<_> = self.objects.iter().collect();
        objects.sort_by_key(|object| &object.key);
        objects.into_iter().take(limit).map(|object| self.difference(object)).collect()
    }

    fn difference(&self, object: &DriftedObject) -> Difference {
        let (decoder, key) = (self.decoder, &object.key);
        let (live, expected) = (object.live.as_deref(), self.expected.get(key).map(Arc::as_ref));
        let mut lines = Vec::new();
        let declarations = live.zip(expected).map(|(live, expected)| live.attrs == expected.attrs);
        if declarations.is_none_or(|are_equal| object.is_owned && !are_equal) {
            lines.extend(expected.map(|object| format!("- {}", decoder.show_object(key, object))));
            lines.extend(live.map(|object| format!("+ {}", decoder.show_object(key, object))));
        }
        let nothing = Object::default();
        let (live, expected) = (live.unwrap_or(&nothing), expected.unwrap_or(&nothing));
        let mut edits =
            steps(&live.items, &expected.items).into_iter().filter_map(|step| match step {
                Step::Add(item) => Some(('-', expected, item)),
                Step::Remove(item) => Some(('+', live, item)),
                Step::Keep(_) => None,
            });
        for (sign, holder, item) in edits.by_ref().take(MAX_LINES) {
            lines.push(format!("{sign} {}", decoder.show_item(key, holder, item)));
        }
        if let more @ 1.. = edits.count() {
            lines.push(format!("  and {more} more"));
        }
        let (owner, backend) = (object.owner.clone(), key.scope.backend);
        Difference { owner, backend, object: key.to_string(), lines }
    }
}

impl Guard {
    /// One entry for each owner that claims something on one of `backends`.
    pub fn status(&self, backends: &[Backend], now: Instant) -> Vec<OwnerStatus> {
        let mut live = self.rules.totals.clone();
        for key in self.drift.drifted.keys() {
            self.rules.count(&mut live, key, self.rules.expected().get(key).map(Arc::as_ref), -1);
            self.rules.count(&mut live, key, self.rules.guarded_live(key).as_deref(), 1);
        }
        let mut statuses = Vec::new();
        for (id, owner) in self.policy.owners.iter().enumerate() {
            let is_shown = |backend| {
                if owner.is_detected {
                    self.rules.has_objects_on(id, backend)
                } else {
                    owner.claims_on(backend)
                }
            };
            for &backend in backends.iter().filter(|&&backend| is_shown(backend)) {
                let fingerprint = live.get(&(id, backend)).map_or(0, |total| total.fingerprint);
                statuses.push(self.owner_status(id, backend, fingerprint, now));
            }
        }
        statuses
    }

    fn owner_status(
        &self,
        id: OwnerId,
        backend: Backend,
        live_fingerprint: u64,
        now: Instant,
    ) -> OwnerStatus {
        let owner = &self.policy.owners[id];
        let total = self.rules.totals.get(&(id, backend)).cloned().unwrap_or_default();
        let here = self.drift.drifted.iter().filter(|(key, _)| key.scope.backend == backend);
        let drifted = here.filter(|(_, drifted)| drifted.owners.contains(&id)).count();
        let mut fights = self.fights.fights.iter();
        let fight =
            fights.find(|(key, _)| key.scope.backend == backend && self.rules.concerns(key, id));
        let state = match self.suspension {
            _ if drifted == 0 && total.counts.values().all(|&count| count == 0) => State::Waiting,
            _ if self.is_restore_only(id) && self.is_gone(id) => State::Waiting,
            _ if owner.mode() == Mode::Audit => State::Audit,
            Some(Suspension::Audit) => State::Audit,
            Some(Suspension::Paused) => State::Paused,
            None if self.has_stood_down(id, now) => State::StoodDown,
            None if fight.is_some() => State::Fighting,
            None => State::Guarding,
        };
        let counts = backend.usual_kinds().iter().map(|&kind| (kind, 0)).chain(total.counts);
        OwnerStatus {
            owner: owner.name.clone(),
            backend,
            state,
            in_sync: drifted == 0,
            mode: Some(owner.mode()),
            // Nothing is amiss when Docker, say, is stopped and leaves its rules.
            running: (owner.profile.resident && !(owner.is_detected && self.is_gone(id)))
                .then_some(!self.is_gone(id)),
            objects: counts.map(|(kind, count)| (kind.to_owned(), count.unsigned_abs())).collect(),
            drifted,
            fingerprint: format!("{:016x}", total.fingerprint),
            live_fingerprint: format!("{live_fingerprint:016x}"),
            fighting_with: fight.map(|(_, fight)| fight.writer.clone()),
        }
    }

    pub fn has_drift(&self) -> bool {
        !self.drift.drifted.is_empty()
    }

    /// What has drifted, to be written up on another thread. It shares the objects.
    pub fn drift_snapshot(&self) -> DriftSnapshot {
        let object = |key: Key| {
            let owners = self.drift.drifted.get(&key).into_iter().flat_map(|it| &it.owners);
            let owners: Vec<_> = owners.map(|&id| self.policy.owners[id].name.as_str()).collect();
            DriftedObject {
                owner: owners.join(", "),
                is_owned: self.rules.owner_of(&key).is_some(),
                live: self.rules.guarded_live(&key),
                key,
            }
        };
        let objects: Vec<_> = self.drift.keys().into_iter().map(object).collect();
        let expected =
            if objects.is_empty() { Ruleset::default() } else { self.expected().clone() };
        DriftSnapshot { decoder: self.rules.decoder, expected, objects }
    }
}
