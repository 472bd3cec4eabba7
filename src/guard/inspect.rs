//! What the guard can tell without changing anything.

use std::sync::Arc;
use std::time::Instant;

use super::change::{Change, missing_from};
use super::drift::DriftReport;
use super::owner_state::Suspension;
use super::ruleset_state::OwnerId;
use super::{Action, Guard, jumps};
use crate::model::decoder::RuleDecoder;
use crate::model::diff::{Step, steps};
use crate::model::incident::{Drift, DriftKind};
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Item, Object, Ruleset, Version, items_of};
use crate::model::status::{Difference, OwnerStatus, State};
use crate::model::update::Update;

const MAX_LINES: usize = 200;

/// The kinds that a back end's gauges show even at zero.
fn usual_kinds(backend: Backend) -> &'static [&'static str] {
    match backend {
        Backend::IptablesNft | Backend::IptablesLegacy => &["chain", "rule", "jump"],
        Backend::Nftables => &["table", "chain", "rule", "set", "element"],
        Backend::Ipvs => &["virtual-server", "element"],
        Backend::Ipset => &["set", "element"],
        Backend::Address => &["address"],
        Backend::Route => &["route", "ip-rule"],
        Backend::Sysctl => &["setting"],
    }
}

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
        let mut live_tallies = self.rules.totals.clone();
        for key in self.drift.drifted.keys() {
            self.rules.count(
                &mut live_tallies,
                key,
                self.rules.expected().get(key).map(Arc::as_ref),
                -1,
            );
            self.rules.count(&mut live_tallies, key, self.rules.guarded_live(key).as_deref(), 1);
        }
        let mut statuses = Vec::new();
        for (id, owner) in self.policy.owners.iter().enumerate() {
            for &backend in backends
                .iter()
                .filter(|backend| owner.claims.iter().any(|claim| claim.backends.contains(backend)))
            {
                let [total, live] = [&self.rules.totals, &live_tallies]
                    .map(|totals| totals.get(&(id, backend)).cloned().unwrap_or_default());
                let here = |key: &Key| key.scope.backend == backend;
                let drifted = self
                    .drift
                    .drifted
                    .iter()
                    .filter(|(key, drifted)| here(key) && drifted.owners.contains(&id))
                    .count();
                let fight =
                    self.fights.fights.iter().find(|(key, _)| here(key) && self.concerns(key, id));
                let is_empty = total.counts.values().all(|&count| count == 0) && drifted == 0;
                let zeros = usual_kinds(backend).iter().map(|&kind| (kind, 0));
                statuses.push(OwnerStatus {
                    owner: owner.name.clone(),
                    backend,
                    state: match self.suspension {
                        _ if is_empty => State::Waiting,
                        Some(Suspension::Audit) => State::Audit,
                        Some(Suspension::Paused) => State::Paused,
                        None if self.has_stood_down(id, now) => State::StoodDown,
                        None if fight.is_some() => State::Fighting,
                        None => State::Guarding,
                    },
                    in_sync: drifted == 0,
                    running: owner.profile.resident.then(|| !self.is_gone(id)),
                    objects: zeros
                        .chain(total.counts)
                        .map(|(kind, count)| (kind.to_owned(), count.unsigned_abs()))
                        .collect(),
                    drifted,
                    fingerprint: format!("{:016x}", total.fingerprint),
                    live_fingerprint: format!("{:016x}", live.fingerprint),
                    fighting_with: fight.map(|(_, fight)| fight.writer.clone()),
                });
            }
        }
        statuses
    }

    fn concerns(&self, key: &Key, owner: OwnerId) -> bool {
        let jumps_there = || {
            items_of(self.rules.expected().get(key))
                .iter()
                .any(|item| self.rules.jump_owner(key, item) == Some(owner))
        };
        self.rules.owner_of(key).map_or_else(jumps_there, |holder| holder == owner)
    }

    pub fn has_drift(&self) -> bool {
        !self.drift.drifted.is_empty()
    }

    pub fn drifted_objects(&self) -> usize {
        self.drift.drifted.len()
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

    /// Reports what someone has put in the way of Service traffic, and leaves it there.
    pub(super) fn note_obstructions(&mut self, changes: &[Change], update: &Update, now: Instant) {
        let Some(id) = self.proxy() else { return };
        let shared = changes.iter().filter(|change| change.owner.is_none());
        let found: Vec<_> = shared
            .filter_map(|change| Some((change.key.clone(), self.obstruction(id, change)?)))
            .collect();
        let Some((first, reason)) = found.first().cloned() else { return };
        let owner = self.policy.owners[id].name.clone();
        let drift = vec![Drift {
            backend: first.scope.backend,
            owner,
            kind: DriftKind::Obstructed,
            objects: found.len(),
        }];
        let report =
            DriftReport::new(update, drift, found.into_iter().map(|(key, _)| key).collect(), now);
        self.actions.push(Action::Report(DriftReport { reason: Some(reason), ..report }));
    }

    fn obstruction(&self, owner: OwnerId, change: &Change) -> Option<String> {
        let (decoder, key, new) = (self.rules.decoder, &change.key, change.new.as_deref()?);
        let is_in_use = match key.kind {
            Kind::Table => self.rules.objects_of(owner).any(|(other, _)| other.scope == key.scope),
            _ => self.concerns(key, owner),
        };
        if !is_in_use {
            return None;
        }
        if decoder.blocks_traffic(key, new)
            && !change.old.as_ref().is_some_and(|old| decoder.blocks_traffic(key, old))
        {
            return Some(format!(
                "not guarded, so left in place: {}",
                decoder.show_object(key, new)
            ));
        }
        // A firewall that is reloading has only brought its own rules back.
        if self.drift.holds(key) {
            return None;
        }
        let guarded = items_of(self.rules.expected().get(key));
        let last_jump = new.items.iter().rposition(|item| {
            jumps::contains(guarded, item) && self.rules.jump_owner(key, item) == Some(owner)
        })?;
        let is_foreign = |item: &&Item| !jumps::contains(guarded, item);
        let ahead = missing_from(&new.items[..last_jump], change.old_items())
            .into_iter()
            .find(is_foreign)?;
        Some(format!(
            "not guarded, so left ahead of the jumps: {}",
            decoder.show_item(key, new, ahead)
        ))
    }
}
