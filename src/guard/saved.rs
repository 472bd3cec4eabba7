//! A guard's memory, across a restart or a change of owners.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::book::Book;
use super::observe::Roles;
use super::standing::Standing;
use super::{Guard, Policy, jumps};
use crate::model::incident::Outcome;
use crate::model::key::{Backend, Family, Key};
use crate::model::object::{Object, Version, items_of};
use crate::model::update::{Update, Writer};

/// A guard's part of the state file. The order of the fields in these types is the format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    rules: SavedRules,
    /// Other programs' objects with claimed names. Format version 1 did not tell them apart.
    foreign: Option<Vec<Key>>,
    /// What was restored for an absent owner: its name, and each object as the repair found it.
    restored: Vec<(String, Key, Version)>,
}

impl From<SavedRules> for Saved {
    fn from(rules: SavedRules) -> Self {
        Self { rules, foreign: None, restored: Vec::new() }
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
    strangers: BTreeSet<(Key, u64)>,
    owners: Vec<SavedOwner>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedDrift {
    key: Key,
    expected: Version,
    in_doubt: bool,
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
        for (owner, standing) in self.policy.owners.iter().zip(&self.standings) {
            for (key, found) in &standing.restored {
                restored.push((owner.name.clone(), key.clone(), found.clone()));
            }
        }
        let foreign = Some(self.book.foreign().cloned().collect());
        Saved { rules: self.save_rules(), foreign, restored }
    }

    fn save_rules(&self) -> SavedRules {
        let Book { live, layouts, .. } = &self.book;
        let expected = self.book.expected();
        let pair = |(key, object): (&Key, &Arc<Object>)| (key.clone(), object.clone());
        let mut strangers = BTreeSet::new();
        for (key, chain) in
            live.iter().filter(|(key, chain)| chain.entry && self.book.owner_of(key).is_none())
        {
            let unguarded = chain
                .items
                .iter()
                .filter(|item| !jumps::contains(items_of(expected.get(key)), item));
            strangers.extend(
                unguarded
                    .filter(|item| self.book.jump_owner(key, item).is_some())
                    .map(|item| (key.clone(), item.hash)),
            );
        }
        let tables = expected.iter().filter(|(key, _)| key.kind == crate::model::key::Kind::Table);
        let owners = self.policy.owners.iter().zip(&self.standings);
        SavedRules {
            live: live.iter().map(pair).collect(),
            drifted: (self.cases.drifted.iter())
                .map(|(key, drifted)| SavedDrift {
                    key: key.clone(),
                    expected: expected.get(key).cloned(),
                    in_doubt: drifted.doubt.is_some(),
                })
                .collect(),
            patterns: layouts
                .iter()
                .chain(tables.filter(|(key, _)| self.book.owner_of(key).is_none()))
                .map(pair)
                .collect(),
            strangers,
            owners: owners
                .map(|(owner, standing)| SavedOwner {
                    name: owner.name.clone(),
                    seen: standing.seen,
                    mid_sync: standing.mid_sync.clone(),
                })
                .collect(),
        }
    }

    /// Takes up where a guard left off at `since`.
    pub(super) fn restore(&mut self, saved: Saved, since: Instant, now: Instant) {
        for (owner, standing) in self.policy.owners.iter().zip(&mut self.standings) {
            if let Some(known) = saved.rules.owners.iter().find(|known| known.name == owner.name) {
                (standing.seen, standing.mid_sync) = (known.seen, known.mid_sync.clone());
            }
        }
        for (name, key, found) in &saved.restored {
            if let Some(owner) = self.owner_named(name) {
                self.standings[owner].restored.insert(key.clone(), found.clone());
            }
        }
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
        let standing_of = |name: &str| {
            Some(
                self.standings[earlier.owners.iter().position(|owner| owner.name == name)?].clone(),
            )
        };
        self.standings = owners
            .iter()
            .map(|owner| standing_of(&owner.name).unwrap_or_else(|| Standing::new(now)))
            .collect();
        self.cases
            .renumber(|id| owners.iter().position(|owner| owner.name == earlier.owners[id].name));
        self.suspects.clear();
        self.load(saved, now, now);
    }

    fn load(&mut self, saved: Saved, since: Instant, now: Instant) {
        let Saved { rules: saved, foreign, .. } = saved;
        let revision = self.book.revision + 1;
        self.book = Book::new(self.book.lens, self.policy.owners.clone());
        self.book.revision = revision;
        self.surveying = true;
        let live = saved.live.into_iter().map(|(key, object)| (key, Some(object)));
        let mut objects = self.book.record(live.collect());
        match foreign {
            Some(keys) => keys.iter().for_each(|key| self.book.disown(key)),
            None => self.assign_owners(&mut objects, &Roles::unknown(self.standings.len())),
        }
        let book = &mut self.book;
        let guarded_jumps = |book: &Book, key: &Key, chain: &Object| {
            let is_guarded = |item: &&crate::model::object::Item| {
                book.jump_owner(key, item).is_some()
                    && !saved.strangers.contains(&(key.clone(), item.hash))
            };
            Arc::new(chain.with_items(chain.items.iter().filter(is_guarded).cloned().collect()))
        };
        for (key, pattern) in saved.patterns {
            if pattern.entry {
                book.layouts.insert(key, pattern);
            } else if book.owner_of(&key).is_none() {
                book.expect(&key, Some(pattern));
            }
        }
        for change in objects {
            match (book.owner_of(&change.key), change.new) {
                _ if book.is_foreign(&change.key) => {}
                (Some(_), version) => drop(book.expect(&change.key, version)),
                (None, Some(chain)) if chain.entry => {
                    drop(book.expect(&change.key, Some(guarded_jumps(book, &change.key, &chain))))
                }
                (None, _) => {}
            }
        }
        for SavedDrift { key, expected, .. } in &saved.drifted {
            let version = match (book.owner_of(key), expected) {
                (Some(_), version) => version.clone(),
                (None, chain) => chain
                    .as_ref()
                    .filter(|chain| chain.entry)
                    .map(|chain| guarded_jumps(book, key, chain)),
            };
            book.expect(key, version);
        }
        self.settle(
            Some(&Update::unexplained(Writer::Unknown(None), since)),
            Outcome::Accepted,
            now,
        );
        let doubted: Vec<_> = saved
            .drifted
            .into_iter()
            .filter(|drift| drift.in_doubt)
            .map(|drift| drift.key)
            .collect();
        self.cases.doubt(&doubted, now);
        self.measure_loss(now);
    }
}
