//! The live and the expected state of a store, and who owns what in them.
//!
//! The fields are private to this folder. `Rulesets::apply` is the only way to change what is
//! expected, and it decides nothing. This file only reads.

mod apply;
mod layouts;
mod load;
mod settle;
mod totals;
pub mod undo;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::layouts::Layouts;
pub use self::totals::Totals;
use self::undo::UndoLog;
use super::change::{Change, drift_kind};
use super::jumps;
use super::roster::{OwnerId, Roster};
use crate::model::decoder::RuleDecoder;
use crate::model::incident::DriftKind;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Object, Ruleset, Version, items_of};
use crate::model::{HashMap, HashSet};

/// What one store holds, and what it should hold.
pub struct Rulesets {
    decoder: &'static dyn RuleDecoder,
    roster: Arc<Roster>,
    live: Ruleset,
    /// Owned objects; shared chains with their guarded jumps only; shared tables, as patterns
    /// to recreate them from. Whatever is in sync shares its memory with `live`.
    expected: Ruleset,
    layouts: Layouts,
    /// Obsolete jumps that may still be in a shared chain, and are to be taken out.
    retired: HashMap<Key, Vec<Item>>,
    /// Objects with a claimed name that someone else made, or that their owner has left behind.
    foreign: HashSet<Key>,
    /// The owners of rules in shared chains that jump nowhere, by chain and fingerprint. The guard
    /// treats them as it does jumps.
    plain_rules: HashMap<Key, HashMap<u64, OwnerId>>,
    /// The objects that break Services, each with the fingerprint of the version that does.
    faults: Vec<(Key, u64)>,
    undo: UndoLog,
    totals: Totals,
    /// The claims are new, so objects that turn up were there all along.
    is_initial_read: bool,
    revision: u64,
    /// The keys that changed since they were last settled.
    touched: Vec<Key>,
}

impl Rulesets {
    pub fn new(decoder: &'static dyn RuleDecoder, roster: Arc<Roster>) -> Self {
        Self {
            decoder,
            roster,
            live: Ruleset::default(),
            expected: Ruleset::default(),
            layouts: Layouts::default(),
            retired: HashMap::default(),
            foreign: HashSet::default(),
            plain_rules: HashMap::default(),
            faults: Vec::new(),
            undo: UndoLog::default(),
            totals: Totals::default(),
            is_initial_read: true,
            revision: 0,
            touched: Vec::new(),
        }
    }

    pub fn decoder(&self) -> &'static dyn RuleDecoder {
        self.decoder
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn live(&self) -> &Ruleset {
        &self.live
    }

    pub fn expected(&self) -> &Ruleset {
        &self.expected
    }

    pub fn undo_log(&self) -> &UndoLog {
        &self.undo
    }

    /// The counts and fingerprints of the expected state.
    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn is_initial_read(&self) -> bool {
        self.is_initial_read
    }

    /// Rises whenever there is something new to save.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// `None` for a shared object, and for another program's.
    pub fn owner_of(&self, key: &Key) -> Option<OwnerId> {
        if self.is_foreign(key) { None } else { self.roster.claimant(key) }
    }

    /// Whether an object is another program's, though an owner claims its name.
    pub fn is_foreign(&self, key: &Key) -> bool {
        self.has_foreign() && self.foreign.contains(key)
    }

    pub fn has_foreign(&self) -> bool {
        !self.foreign.is_empty()
    }

    pub fn foreign(&self) -> impl Iterator<Item = &Key> {
        self.foreign.iter()
    }

    /// The owner of a rule in a shared chain that jumps nowhere.
    pub fn plain_rule_owner(&self, key: &Key, rule: &Item) -> Option<OwnerId> {
        self.plain_rules.get(key)?.get(&rule.hash).copied()
    }

    /// The owner of a rule in a shared chain: of a plain one, or of the chain that it jumps to.
    pub fn jump_owner(&self, key: &Key, item: &Item) -> Option<OwnerId> {
        if let Some(owner) = self.plain_rule_owner(key, item) {
            return Some(owner);
        }
        let targets = self.decoder.refs(key, item);
        targets
            .iter()
            .filter(|target| target.kind == Kind::Chain)
            .find_map(|target| self.owner_of(target))
    }

    /// The chains and sets that some of an object's items refer to.
    pub fn refs<'a>(&'a self, key: &'a Key, items: &'a [Item]) -> impl Iterator<Item = Key> + 'a {
        items.iter().flat_map(move |item| self.decoder.refs(key, item))
    }

    /// What the expected versions of these objects refer to.
    pub fn targets<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Vec<Key> {
        let mut targets = Vec::new();
        for key in keys {
            targets.extend(self.refs(key, items_of(self.expected.get(key))));
        }
        targets
    }

    /// Sorts changes by the owners whom they concern. A shared chain may concern several.
    pub fn by_owner<'a>(&self, changes: &'a [Change]) -> BTreeMap<OwnerId, Vec<&'a Change>> {
        let mut by_owner: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for change in changes {
            if let Some(owner) = change.owner {
                by_owner.entry(owner).or_default().push(change);
                continue;
            }
            for owner in self.owners_jumping(change) {
                by_owner.entry(owner).or_default().push(change);
            }
        }
        by_owner
    }

    /// The owners whose jumps a change to an unowned object may concern.
    fn owners_jumping(&self, change: &Change) -> BTreeSet<OwnerId> {
        if self.is_foreign(&change.key) {
            return BTreeSet::new();
        }
        let entries = [change.new.as_ref(), self.expected.get(&change.key)];
        let chains = entries.into_iter().flatten().filter(|object| object.is_base_chain);
        let pinner = chains.clone().next().and_then(|_| self.roster.pinner(&change.key));
        let items = chains.flat_map(|object| &object.items);
        items.filter_map(|item| self.jump_owner(&change.key, item)).chain(pinner).collect()
    }

    /// The owner's own objects in the expected state.
    pub fn objects_of(&self, owner: OwnerId) -> impl Iterator<Item = (&Key, &Arc<Object>)> {
        self.expected.iter().filter(move |(key, _)| self.owner_of(key) == Some(owner))
    }

    /// The jumps that are to be taken out of a shared chain.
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

    /// What would be expected of an object if it were taken as it is now. In a shared chain, `only`
    /// limits that to one owner's jumps.
    pub fn adopted(&self, key: &Key, only: Option<OwnerId>) -> Version {
        if self.owner_of(key).is_some() {
            return self.live.get(key).cloned();
        }
        let expected = self.expected.get(key)?;
        let (all, live) = (&expected.items, items_of(self.live.get(key)));
        let is_others = |item: &Item| only.is_some() && self.jump_owner(key, item) != only;
        let kept = jumps::merge_jumps(&jumps::among(live, all), all, all, is_others, |_| true);
        let pinner = self.roster.pinner(key).filter(|&id| only.is_none_or(|only| only == id));
        match (pinner, self.live.get(key)) {
            (Some(_), Some(live)) => Some(Arc::new(live.with_items(kept))),
            (Some(_), None) if kept.is_empty() => None,
            _ => Some(Arc::new(expected.with_items(kept))),
        }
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
            None => {
                !self.jumps_of(owner, key, self.expected.get(key)).items.is_empty()
                    || self.roster.pinner(key) == Some(owner)
            }
        }
    }

    fn jumps_of(&self, owner: OwnerId, key: &Key, chain: Option<&Arc<Object>>) -> Object {
        let own = items_of(chain).iter().filter(|rule| self.jump_owner(key, rule) == Some(owner));
        Object::default().with_items(own.cloned().collect())
    }

    /// Whether a built-in chain of a pinned table is gone, or has another hook or policy.
    fn lacks_pinned_attrs(&self, key: &Key) -> bool {
        let pinned = self.expected.get(key).filter(|_| self.roster.pinner(key).is_some());
        pinned.is_some_and(|it| self.live.get(key).is_none_or(|live| live.attrs != it.attrs))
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
        if let Some(pinner) = self.roster.pinner(key)
            && self.lacks_pinned_attrs(key)
            && kinds.iter().all(|&(owner, _)| owner != pinner)
        {
            kinds.push((pinner, live.map_or(DriftKind::Deleted, |_| DriftKind::Attribute)));
        }
        if kinds.is_empty() {
            kinds.extend(owners.into_iter().map(|owner| (owner, DriftKind::Reordered)));
        }
        kinds
    }

    /// The blamed objects that kube-proxy has not written over since.
    pub fn standing_faults(&self) -> Vec<Key> {
        let faults = self.faults.iter().filter(|(key, was)| self.fingerprint(key) == *was);
        faults.map(|(key, _)| key.clone()).collect()
    }

    /// The fingerprint of an object's expected version, or 0 if it has none.
    pub fn fingerprint(&self, key: &Key) -> u64 {
        self.expected.get(key).map_or(0, |object| object.fingerprint(key))
    }

    /// An expected object as it comes back when its rules cannot: empty, and accepting by default.
    pub fn empty_accepting(&self, key: &Key) -> Version {
        Some(Arc::new(self.decoder.empty_accepting(key, self.expected.get(key)?)))
    }

    /// Whether a shared chain has ever been in sync with guarded jumps in it.
    pub fn has_layout(&self, key: &Key) -> bool {
        self.layouts.get(key).is_some()
    }

    /// A shared chain as it last was in sync, with the lost foreign rules in their old places.
    pub fn layout(&self, key: &Key) -> Vec<Item> {
        self.layouts.with_lost_rules(key)
    }

    /// The jumps that stand ahead of a returned foreign rule which used to precede them.
    pub fn overtaking_jumps(&self, key: &Key) -> Vec<Item> {
        let (live, guarded) = (items_of(self.live.get(key)), items_of(self.expected.get(key)));
        self.layouts.overtaking_jumps(key, live, guarded)
    }

    /// Whether every jump is there, and only has to go behind a returned rule again.
    pub fn is_only_overtaken(&self, key: &Key) -> bool {
        if !self.layouts.has_lost_rules(key) {
            return false;
        }
        let (live, expected) = (self.guarded_live(key), self.expected().get(key));
        live.zip(expected).is_some_and(|(live, expected)| live.same_items(expected))
    }
}
