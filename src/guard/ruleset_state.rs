//! The live and the expected state of a store, and who owns what in them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::change::{Change, drift_kind};
use super::jumps;
use super::shared_chains::LostPredecessor;
use crate::model::decoder::RuleDecoder;
use crate::model::incident::DriftKind;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Item, Object, Ruleset, Version, items_of, put};
use crate::model::owner::{Owner, Pattern};
use crate::model::{HashMap, HashSet};

/// A position in the list of owners.
pub type OwnerId = usize;

/// One owner's counts and rolled-up fingerprint on one back end.
#[derive(Clone, Default)]
pub struct OwnerTotals {
    pub fingerprint: u64,
    pub counts: BTreeMap<&'static str, isize>,
}

/// The totals of each owner on each back end.
pub type Totals = HashMap<(OwnerId, Backend), OwnerTotals>;

/// What one store holds, and what it should hold.
pub struct RulesetState {
    pub decoder: &'static dyn RuleDecoder,
    owners: Arc<[Owner]>,
    pub live: Ruleset,
    /// Owned objects; shared chains with their guarded jumps only; shared tables, as patterns
    /// to recreate them from. Whatever is in sync shares its memory with `live`.
    expected: Ruleset,
    /// Each shared chain as it last was in sync, to tell a lost jump's neighbours.
    pub layouts: Ruleset,
    /// Obsolete jumps that may still be in a shared chain, and are to be taken out.
    retired: HashMap<Key, Vec<Item>>,
    /// Objects with a claimed name that someone else made, or that their owner has left behind.
    foreign: HashSet<Key>,
    /// The owners of rules in shared chains that jump nowhere, by chain and fingerprint. The guard
    /// treats them as it does jumps.
    pub plain_rules: HashMap<Key, HashMap<u64, OwnerId>>,
    /// Shared chains whose jumps have drifted.
    pub unhooked: HashSet<Key>,
    pub lost_predecessors: HashMap<Key, Vec<LostPredecessor>>,
    pub totals: Totals,
    pub revision: u64,
    /// The keys that changed since their drift was last worked out, and since the loop was told.
    touched: Vec<Key>,
    moved: Vec<Key>,
}

impl RulesetState {
    pub fn new(decoder: &'static dyn RuleDecoder, owners: Arc<[Owner]>) -> Self {
        Self {
            decoder,
            owners,
            live: Ruleset::default(),
            expected: Ruleset::default(),
            layouts: Ruleset::default(),
            retired: HashMap::default(),
            foreign: HashSet::default(),
            plain_rules: HashMap::default(),
            unhooked: HashSet::default(),
            lost_predecessors: HashMap::default(),
            totals: Totals::default(),
            revision: 0,
            touched: Vec::new(),
            moved: Vec::new(),
        }
    }

    pub fn expected(&self) -> &Ruleset {
        &self.expected
    }

    pub fn owner_of(&self, key: &Key) -> Option<OwnerId> {
        if self.is_foreign(key) { None } else { self.claimant(key) }
    }

    pub fn is_foreign(&self, key: &Key) -> bool {
        self.has_foreign() && self.foreign.contains(key)
    }

    pub fn has_foreign(&self) -> bool {
        !self.foreign.is_empty()
    }

    pub fn foreign(&self) -> impl Iterator<Item = &Key> {
        self.foreign.iter()
    }

    /// Marks an object that is not expected as someone else's.
    pub fn disown(&mut self, key: &Key) {
        self.foreign.insert(key.clone());
    }

    pub fn forget_foreign(&mut self, key: &Key) {
        self.foreign.remove(key);
    }

    /// The first owner that claims the name, whoever made the object.
    pub fn claimant(&self, key: &Key) -> Option<OwnerId> {
        let mut last_resort = None;
        for (id, owner) in self.owners.iter().enumerate() {
            match owner.claims.iter().find(|claim| claim.covers(key)) {
                // A claim on a whole table of iptables' leaves the other owners their chains.
                Some(claim) if claim.name == Pattern::NotBuiltIn => {
                    last_resort = last_resort.or(Some(id))
                }
                Some(_) => return Some(id),
                None => {}
            }
        }
        last_resort
    }

    /// The owner of a rule in a shared chain: of a plain one, or of the chain that it jumps to.
    pub fn jump_owner(&self, key: &Key, item: &Item) -> Option<OwnerId> {
        if let Some(&owner) = self.plain_rules.get(key).and_then(|rules| rules.get(&item.hash)) {
            return Some(owner);
        }
        let targets = self.decoder.refs(key, item);
        targets
            .iter()
            .filter(|target| target.kind == Kind::Chain)
            .find_map(|target| self.owner_of(target))
    }

    /// The owners whose jumps a change to an unowned object may concern.
    pub fn owners_jumping(&self, change: &Change) -> BTreeSet<OwnerId> {
        if self.is_foreign(&change.key) {
            return BTreeSet::new();
        }
        let entries = [change.new.as_ref(), self.expected.get(&change.key)];
        let items = entries
            .into_iter()
            .flatten()
            .filter(|object| object.is_base_chain)
            .flat_map(|object| &object.items);
        items.filter_map(|item| self.jump_owner(&change.key, item)).collect()
    }

    pub fn has_objects(&self, owner: OwnerId) -> bool {
        self.totals.keys().any(|&(id, backend)| id == owner && self.has_objects_on(id, backend))
    }

    pub fn has_objects_on(&self, owner: OwnerId, backend: Backend) -> bool {
        self.totals.get(&(owner, backend)).is_some_and(|it| it.counts.values().any(|&n| n > 0))
    }

    /// How many chains an owner is expected to have.
    pub fn chains_of(&self, owner: OwnerId) -> usize {
        let own = self.totals.iter().filter(|((id, _), _)| *id == owner);
        let chains = own.filter_map(|(_, total)| total.counts.get(Kind::Chain.label()));
        chains.sum::<isize>().unsigned_abs()
    }

    /// The owner's own objects in the expected state.
    pub fn objects_of(&self, owner: OwnerId) -> impl Iterator<Item = (&Key, &Arc<Object>)> {
        self.expected.iter().filter(move |(key, _)| self.owner_of(key) == Some(owner))
    }

    /// Takes new versions into the live state.
    pub fn record(&mut self, versions: Vec<(Key, Version)>) -> Vec<Change> {
        let mut reborn = Vec::new();
        for (key, new) in versions.iter().filter(|(key, _)| key.kind == Kind::Table) {
            if self.live.get(key).map(|old| old.handle) != new.as_ref().map(|new| new.handle) {
                reborn.push(key.scope.clone());
            }
        }
        self.revision += u64::from(!versions.is_empty());
        self.touched.extend(versions.iter().map(|(key, _)| key.clone()));
        let record = |(key, new): (Key, Version)| {
            let old = put(&mut self.live, &key, new.clone());
            Change {
                owner: self.owner_of(&key),
                reborn: reborn.contains(&key.scope),
                key,
                old,
                new,
            }
        };
        versions.into_iter().map(record).collect()
    }

    /// Moves the expected state, and returns what it was.
    pub fn expect(&mut self, key: &Key, version: Version) -> Version {
        let earlier = put(&mut self.expected, key, version.clone());
        let mut totals = std::mem::take(&mut self.totals);
        self.count(&mut totals, key, earlier.as_deref(), -1);
        self.count(&mut totals, key, version.as_deref(), 1);
        self.totals = totals;
        self.revision += 1;
        self.touched.push(key.clone());
        earlier
    }

    /// Adds an object to `totals`, or with a `sign` of -1 takes it out.
    pub fn count(&self, totals: &mut Totals, key: &Key, object: Option<&Object>, sign: isize) {
        let Some(object) = object else { return };
        let mut add = |owner, fingerprint: u64, label, count: usize| {
            let total = totals.entry((owner, key.scope.backend)).or_default();
            total.fingerprint =
                total.fingerprint.wrapping_add(fingerprint.wrapping_mul(sign as u64));
            *total.counts.entry(label).or_default() += sign * count as isize;
        };
        if let Some(owner) = self.owner_of(key) {
            add(owner, object.fingerprint(key), key.kind.label(), 1);
            add(
                owner,
                0,
                if key.kind.is_ordered() { "rule" } else { "element" },
                object.items.len(),
            );
            return;
        }
        let mut by_owner: BTreeMap<OwnerId, Object> = BTreeMap::new();
        for item in &object.items {
            if let Some(owner) = self.jump_owner(key, item) {
                by_owner.entry(owner).or_default().items.push(item.clone());
            }
        }
        for (owner, jumps) in by_owner {
            add(owner, jumps.fingerprint(key), "jump", jumps.items.len());
        }
    }

    pub fn retire(&mut self, key: &Key, jumps: Vec<Item>) {
        self.retired.entry(key.clone()).or_default().extend(jumps);
    }

    pub fn retired(&self, key: &Key) -> &[Item] {
        self.retired.get(key).map_or(&[], Vec::as_slice)
    }

    /// What of a live object is guarded: all of an owned one, the known jumps of a shared one.
    pub fn guarded_live(&self, key: &Key) -> Version {
        let live = self.live.get(key)?;
        if self.owner_of(key).is_some() {
            return Some(live.clone());
        }
        let guarded = jumps::among(
            &live.items,
            &[items_of(self.expected.get(key)), self.retired(key)].concat(),
        );
        Some(Arc::new(live.with_items(guarded)))
    }

    /// Expects an object as it is now. In a shared chain, `only` limits that to one owner's jumps.
    pub fn adopt(&mut self, key: &Key, only: Option<OwnerId>) {
        self.retired.remove(key);
        let version = match (self.owner_of(key), self.expected.get(key)) {
            (Some(_), _) => self.live.get(key).cloned(),
            (None, None) => return,
            (None, Some(expected)) => {
                let present = jumps::among(items_of(self.live.get(key)), &expected.items);
                let is_others = |item: &Item| only.is_some() && self.jump_owner(key, item) != only;
                let kept = jumps::merge_jumps(
                    &present,
                    &expected.items,
                    &expected.items,
                    is_others,
                    |_| true,
                );
                Some(Arc::new(expected.with_items(kept)))
            }
        };
        self.expect(key, version);
    }

    /// Whether an object is in sync. If so, the expected state takes over its handles.
    pub fn reconcile(&mut self, key: &Key, now: Instant) -> bool {
        if self.is_foreign(key) {
            return true;
        }
        let live = self.live.get(key);
        if self.owner_of(key).is_some() {
            return match (live, self.expected.get_mut(key)) {
                (Some(live), Some(expected))
                    if Arc::ptr_eq(live, expected) || live.same_content(expected) =>
                {
                    *expected = live.clone();
                    true
                }
                (live, expected) => live.is_none() && expected.is_none(),
            };
        }
        if let (Kind::Table, Some(table)) = (key.kind, live) {
            self.expected.insert(key.clone(), table.clone());
        }
        let (Kind::Chain, Some(expected)) = (key.kind, self.expected.get(key)) else {
            return true;
        };
        if !jumps::among(items_of(live), self.retired(key)).is_empty() {
            return false;
        }
        self.retired.remove(key);
        if expected.items.is_empty() {
            self.expected.remove(key);
            self.layouts.remove(key);
            self.unhooked.remove(key);
            return true;
        }
        let Some((live, guarded)) =
            live.zip(self.guarded_live(key)).filter(|(_, guarded)| guarded.same_items(expected))
        else {
            self.unhooked.insert(key.clone());
            return false;
        };
        if !self.overtaking_jumps(key).is_empty() {
            return false;
        }
        if live.is_base_chain {
            let live = live.clone();
            self.note_lost_predecessors(key, now);
            self.layouts.insert(key.clone(), live);
            self.expected.insert(key.clone(), guarded);
        }
        true
    }

    /// Whether the guarded part of an object differs from what is expected.
    pub fn differs(&self, key: &Key) -> bool {
        match (self.guarded_live(key), self.expected.get(key)) {
            (Some(live), Some(expected)) => !live.same_content(expected),
            (live, expected) => live.is_some() != expected.is_some(),
        }
    }

    /// Whether an object is an owner's, or holds its jumps.
    pub fn concerns(&self, key: &Key, owner: OwnerId) -> bool {
        match self.owner_of(key) {
            Some(holder) => holder == owner,
            None => !self.jumps_of(owner, key, self.expected.get(key)).items.is_empty(),
        }
    }

    /// Whether the present claims let `version` be expected for one of `owners`.
    pub fn may_hold(&self, key: &Key, version: &Version, owners: &[OwnerId]) -> bool {
        match self.owner_of(key) {
            Some(owner) => owners.contains(&owner),
            None => version.as_ref().is_some_and(|chain| {
                chain.is_base_chain
                    && chain.items.iter().all(|rule| self.jump_owner(key, rule).is_some())
            }),
        }
    }

    fn jumps_of(&self, owner: OwnerId, key: &Key, chain: Option<&Arc<Object>>) -> Object {
        let own = items_of(chain).iter().filter(|rule| self.jump_owner(key, rule) == Some(owner));
        Object::default().with_items(own.cloned().collect())
    }

    /// Stops expecting the items of an object that `is_dropped` picks by what they refer to.
    pub fn drop_items(&mut self, key: &Key, is_dropped: impl Fn(&[Key]) -> bool) {
        let Some(object) = self.expected.get(key) else { return };
        let mut kept = object.items.clone();
        kept.retain(|item| !is_dropped(&self.decoder.refs(key, item)));
        if kept.len() < object.items.len() {
            self.expect(key, Some(Arc::new(object.with_items(kept))));
        }
    }

    /// Stops expecting these chains. A rule that picks among several keeps the others.
    pub fn leave_out(&mut self, gone: &HashSet<Key>) {
        if gone.is_empty() {
            return;
        }
        let is_gone = |target: &Key| gone.contains(target);
        let mut versions: Vec<_> = gone.iter().map(|key| (key.clone(), None)).collect();
        for (key, object) in self.expected.iter().filter(|(key, _)| !is_gone(key)) {
            if self.refs(key, &object.items).any(|target| is_gone(&target)) {
                let items = object.items.iter();
                let kept = items.filter_map(|it| self.decoder.without_targets(key, it, &is_gone));
                versions.push((key.clone(), Some(Arc::new(object.with_items(kept.collect())))));
            }
        }
        for (key, version) in versions {
            self.expect(&key, version);
        }
    }

    /// Whose objects have drifted at `key`, and how.
    pub fn drift_kinds(&self, key: &Key) -> Vec<(OwnerId, DriftKind)> {
        let (expected, live) = (self.expected.get(key), self.live.get(key));
        if let Some(owner) = self.owner_of(key) {
            // A setting that is off has no object, but nobody has deleted it.
            if key.kind == Kind::Setting {
                return vec![(owner, DriftKind::Attribute)];
            }
            return vec![(owner, drift_kind(expected.map(Arc::as_ref), live.map(Arc::as_ref)))];
        }
        let guarded = self.guarded_live(key);
        let all_jumps = items_of(expected).iter().chain(self.retired(key));
        let owners: BTreeSet<_> = all_jumps.filter_map(|it| self.jump_owner(key, it)).collect();
        let mut kinds = Vec::new();
        for &owner in &owners {
            let wanted = self.jumps_of(owner, key, expected);
            let present = self.jumps_of(owner, key, guarded.as_ref());
            if wanted.same_items(&present) {
                continue;
            }
            kinds.push(match drift_kind(Some(&wanted), live.map(|_| &present)) {
                DriftKind::Flushed if !items_of(live).is_empty() => (owner, DriftKind::Deleted),
                kind => (owner, kind),
            });
        }
        if kinds.is_empty() {
            kinds.extend(owners.into_iter().map(|owner| (owner, DriftKind::Reordered)));
        }
        kinds
    }

    /// The keys whose drift must be worked out again, each once.
    pub fn take_touched(&mut self) -> Vec<Key> {
        let mut seen = HashSet::default();
        let mut touched = std::mem::take(&mut self.touched);
        touched.retain(|key| seen.insert(key.clone()));
        self.moved.extend(seen);
        touched
    }

    pub fn take_moved(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.moved)
    }
}
