//! A guard's memory, across a restart or a change of owners.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::faults::Fault;
use super::observe::Role;
use super::owner_state::OwnerState;
use super::ruleset_state::RulesetState;
use super::{Guard, Policy, jumps};
use crate::model::incident::Outcome;
use crate::model::key::{Backend, Family, Key, Kind};
use crate::model::object::{Item, Object, Version, items_of};
use crate::model::update::{Update, Writer};

/// A guard's part of the state file. The order of the fields in these types is the format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    rules: SavedRules,
    /// Other programs' objects with claimed names. Format version 1 did not tell them apart.
    foreign: Option<Vec<Key>>,
    /// What was restored for an absent owner: its name, and each object as the repair found it.
    restored: Vec<(String, Key, Version)>,
    faults: Vec<Fault>,
    /// Plain rules in shared chains: the chain, the fingerprint and the owner's name.
    plain_rules: Vec<(Key, u64, String)>,
}

impl Saved {
    /// The live objects, which are nearly all of it.
    pub fn live_mut(&mut self) -> &mut Vec<(Key, Arc<Object>)> {
        &mut self.rules.live
    }
}

impl From<SavedRules> for Saved {
    fn from(rules: SavedRules) -> Self {
        Self { rules, ..Self::default() }
    }
}

/// The live state and the exceptions to it: whatever else in it is claimed is as expected.
/// This is all that format version 1 held.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedRules {
    live: Vec<(Key, Arc<Object>)>,
    drifted: Vec<SavedDrift>,
    /// Shared tables and chains as they last were in sync.
    patterns: Vec<(Key, Arc<Object>)>,
    /// Fingerprints of other people's jumps to guarded chains.
    foreign_jumps: BTreeSet<(Key, u64)>,
    owners: Vec<SavedOwner>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedDrift {
    key: Key,
    expected: Version,
    maybe_stale: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedOwner {
    name: String,
    seen: bool,
    mid_sync: BTreeSet<(Backend, Family)>,
}

impl Guard {
    /// Cheap: it shares the objects.
    pub fn save(&self) -> Saved {
        let mut restored = Vec::new();
        for (owner, state) in self.policy.owners.iter().zip(&self.owner_states) {
            for (key, found) in &state.restored {
                restored.push((owner.name.clone(), key.clone(), found.clone()));
            }
        }
        let foreign = Some(self.rules.foreign().cloned().collect());
        let named = |(key, hash, id): (&Key, u64, usize)| {
            (key.clone(), hash, self.policy.owners[id].name.clone())
        };
        let plain_rules = self.plain_rules().map(named).collect();
        Saved {
            rules: self.save_rules(),
            foreign,
            restored,
            faults: self.faults.clone(),
            plain_rules,
        }
    }

    fn save_rules(&self) -> SavedRules {
        let RulesetState { live, layouts, .. } = &self.rules;
        let expected = self.rules.expected();
        let pair = |(key, object): (&Key, &Arc<Object>)| (key.clone(), object.clone());
        let mut foreign_jumps = BTreeSet::new();
        for (key, chain) in live
            .iter()
            .filter(|(key, chain)| chain.is_base_chain && self.rules.owner_of(key).is_none())
        {
            let unguarded = chain
                .items
                .iter()
                .filter(|item| !jumps::contains(items_of(expected.get(key)), item));
            foreign_jumps.extend(
                unguarded
                    .filter(|item| self.rules.jump_owner(key, item).is_some())
                    .map(|item| (key.clone(), item.hash)),
            );
        }
        let tables = expected.iter().filter(|(key, _)| key.kind == Kind::Table);
        let owners = self.policy.owners.iter().zip(&self.owner_states);
        SavedRules {
            live: live.iter().map(pair).collect(),
            drifted: (self.drift.drifted.iter())
                .map(|(key, drifted)| SavedDrift {
                    key: key.clone(),
                    expected: expected.get(key).cloned(),
                    maybe_stale: drifted.maybe_stale.is_some(),
                })
                .collect(),
            patterns: layouts
                .iter()
                .chain(tables.filter(|(key, _)| self.rules.owner_of(key).is_none()))
                .map(pair)
                .collect(),
            foreign_jumps,
            owners: owners
                .map(|(owner, state)| SavedOwner {
                    name: owner.name.clone(),
                    seen: state.seen,
                    mid_sync: state.mid_sync.clone(),
                })
                .collect(),
        }
    }

    /// Takes up where a guard left off at `since`.
    pub(super) fn restore(&mut self, saved: Saved, since: Instant, now: Instant) {
        for (owner, state) in self.policy.owners.iter().zip(&mut self.owner_states) {
            if let Some(known) = saved.rules.owners.iter().find(|known| known.name == owner.name) {
                (state.seen, state.mid_sync) = (known.seen, known.mid_sync.clone());
            }
        }
        for (name, key, found) in &saved.restored {
            if let Some(owner) = self.owner_named(name) {
                self.owner_states[owner].restored.insert(key.clone(), found.clone());
            }
        }
        self.faults.clone_from(&saved.faults);
        self.load(saved, since, now);
    }

    /// What the new owners claim is expected as it is; drift that they still claim stays drift.
    pub(super) fn reconfigure(&mut self, policy: Policy, now: Instant) {
        if policy.owners == self.policy.owners {
            self.policy = policy;
            return;
        }
        let saved = self.save();
        let earlier = std::mem::replace(&mut self.policy, policy);
        let owners = self.policy.owners.clone();
        let state_of = |name: &str| {
            Some(
                self.owner_states[earlier.owners.iter().position(|owner| owner.name == name)?]
                    .clone(),
            )
        };
        self.owner_states = owners
            .iter()
            .map(|owner| state_of(&owner.name).unwrap_or_else(|| OwnerState::new(now)))
            .collect();
        let number =
            |id: usize| owners.iter().position(|owner| owner.name == earlier.owners[id].name);
        self.drift.renumber(number);
        self.removals.retain_mut(|it| number(it.owner).map(|id| it.owner = id).is_some());
        for object in &mut self.accepted {
            object.owners = object.owners.iter().filter_map(|&id| number(id)).collect();
        }
        self.unverified.clear();
        self.editors.clear();
        self.load(saved, now, now);
        // What the new claims give to someone else, or to nobody, cannot be taken back.
        self.accepted.retain(|it| self.rules.may_hold(&it.key, &it.earlier, &it.owners));
        self.removals.retain(|it| self.rules.may_hold(&it.key, &it.before, &[it.owner]));
    }

    fn load(&mut self, saved: Saved, since: Instant, now: Instant) {
        let Saved { rules: saved, foreign, plain_rules, .. } = saved;
        let revision = self.rules.revision + 1;
        self.rules = RulesetState::new(self.rules.decoder, self.policy.owners.clone());
        self.rules.revision = revision;
        self.is_initial_read = true;
        let live = saved.live.into_iter().map(|(key, object)| (key, Some(object)));
        let mut objects = self.rules.record(live.collect());
        let roles = vec![Role::Unknown; self.owner_states.len()];
        match foreign {
            Some(keys) => keys.iter().for_each(|key| self.rules.disown(key)),
            None => self.assign_owners(&mut objects, &roles),
        }
        for (key, hash, name) in plain_rules {
            // A declared owner's rules are those that its patterns match now.
            let is_kept = |&id: &usize| {
                self.policy.owners[id].is_detected
                    || saved.drifted.iter().any(|it| it.key == key)
                    || self.accepted.iter().any(|it| it.key == key)
            };
            if let Some(owner) = self.owner_named(&name).filter(is_kept) {
                self.rules.plain_rules.entry(key).or_default().insert(hash, owner);
            }
        }
        self.assign_plain_rules(&objects, &roles);
        let rules = &mut self.rules;
        let guarded_jumps = |rules: &RulesetState, key: &Key, chain: &Object| {
            let is_guarded = |item: &&Item| {
                rules.jump_owner(key, item).is_some()
                    && !saved.foreign_jumps.contains(&(key.clone(), item.hash))
            };
            Arc::new(chain.with_items(chain.items.iter().filter(is_guarded).cloned().collect()))
        };
        for (key, pattern) in saved.patterns {
            if pattern.is_base_chain {
                rules.layouts.insert(key, pattern);
            } else if rules.owner_of(&key).is_none() {
                rules.expect(&key, Some(pattern));
            }
        }
        for change in objects {
            match (rules.owner_of(&change.key), change.new) {
                _ if rules.is_foreign(&change.key) => {}
                (Some(_), version) => drop(rules.expect(&change.key, version)),
                (None, Some(chain)) if chain.is_base_chain => {
                    drop(rules.expect(&change.key, Some(guarded_jumps(rules, &change.key, &chain))))
                }
                (None, _) => {}
            }
        }
        for SavedDrift { key, expected, .. } in &saved.drifted {
            let version = match (rules.owner_of(key), expected) {
                (Some(_), version) => version.clone(),
                (None, chain) => chain
                    .as_ref()
                    .filter(|chain| chain.is_base_chain)
                    .map(|chain| guarded_jumps(rules, key, chain)),
            };
            rules.expect(key, version);
        }
        self.update_drift(
            Some(&Update::unexplained(Writer::Unknown(None), since)),
            Outcome::Accepted,
            now,
        );
        let stale: Vec<_> = saved
            .drifted
            .into_iter()
            .filter(|drift| drift.maybe_stale)
            .map(|drift| drift.key)
            .collect();
        self.drift.mark_maybe_stale(&stale, now);
        self.measure_loss(now);
    }
}
