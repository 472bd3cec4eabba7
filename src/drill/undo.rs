//! What is left to put back after a fault, given that others have been writing since. No I/O.
//!
//! The guard's planner must leave other programs' rules and chain policies alone, and this one must
//! put them back. So the two share only the diff, the graph of references and the order of a plan.

use std::sync::Arc;

use super::fault::{Effect, MARK};
use crate::model::decoder::RuleDecoder;
use crate::model::diff::{Step, steps};
use crate::model::graph::Graph;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Object, Ruleset, items_of};
use crate::model::owner::{Owner, Style, covered};
use crate::model::update::{Edit, Plan, sort_for_kernel};
use crate::model::{HashMap, HashSet};

/// One store's objects before a fault and now.
pub struct Undo<'a> {
    pub effect: &'a Effect,
    pub before: &'a Ruleset,
    pub live: &'a Ruleset,
    pub owners: &'a [Owner],
    pub decoder: &'a dyn RuleDecoder,
}

impl Undo<'_> {
    /// Puts back what the fault took, and removes what it made.
    pub fn plan(&self) -> Plan {
        let mut wanted = Ruleset::default();
        // An owner's chain comes back only if something still leads to it.
        let mut if_reached = Ruleset::default();
        let mut synced = HashMap::default();
        for (key, was) in self.before.iter().filter(|(key, _)| self.effect.hits(key)) {
            let now = self.live.get(key);
            if now.is_none() && !self.effect.deletes_objects() {
                continue;
            }
            match self.owner(key).filter(|owner| owner.profile.style == Style::Rewrites) {
                Some(owner) => {
                    let has_synced = || self.has_synced(owner, key);
                    let rewritten_on_sync = covered(&owner.profile.rewritten_on_sync, key)
                        || key.kind == Kind::VirtualServer;
                    let rewritten =
                        rewritten_on_sync && *synced.entry(&key.scope).or_insert_with(has_synced);
                    if !rewritten && self.is_unchanged_since_fault(was, now) {
                        if_reached.insert(key.clone(), was.clone());
                    }
                }
                None => wanted.extend(self.merged(key, was, now).map(|want| (key.clone(), want))),
            }
        }
        self.add_reached(&mut wanted, if_reached);
        // A chain that jumps to one of the fault's own is rewritten without that jump.
        for (key, now) in self.live.iter().filter(|(key, _)| self.effect.hits(key)) {
            if now.is_base_chain && self.jumps_to_created(key, now) {
                wanted.insert(key.clone(), wanted.get(key).unwrap_or(now).clone());
            }
        }

        let exists = |key: &Key| {
            !self.effect.creates(key) && (wanted.contains_key(key) || self.live.contains_key(key))
        };
        let edit = |(key, want): (&Key, &Arc<Object>)| {
            let stands = |item: &&Item| self.decoder.refs(key, item).iter().all(exists);
            let want = want.with_items(want.items.iter().filter(stands).cloned().collect());
            let live = self.live.get(key).cloned();
            let differs = live.as_ref().is_none_or(|live| !live.same_content(&want));
            differs.then(|| Edit { key: key.clone(), live, want: Some(Arc::new(want)) })
        };
        let mut plan: Plan = wanted.iter().filter_map(edit).collect();
        for (key, now) in self.live.iter().filter(|(key, _)| self.effect.creates(key)) {
            plan.push(Edit { key: key.clone(), live: Some(now.clone()), want: None });
        }
        sort_for_kernel(&mut plan);
        plan
    }

    fn jumps_to_created(&self, key: &Key, chain: &Object) -> bool {
        let mut targets = chain.items.iter().flat_map(|item| self.decoder.refs(key, item));
        targets.any(|target| self.effect.creates(&target))
    }

    /// Whether an edit is one that nfmend should have made.
    pub fn is_guarded(&self, edit: &Edit) -> bool {
        let is_lost_jump = |step: &Step<'_>| match step {
            Step::Add(item)
                if !items_of(edit.live.as_ref()).iter().any(|live| live.hash == item.hash) =>
            {
                self.decoder.refs(&edit.key, item).iter().any(|to| self.owner(to).is_some())
            }
            _ => false,
        };
        let entry = edit.want.as_ref().filter(|want| want.is_base_chain);
        self.owner(&edit.key).is_some()
            || entry.is_some_and(|want| {
                steps(items_of(edit.live.as_ref()), &want.items).iter().any(is_lost_jump)
            })
    }

    fn owner(&self, key: &Key) -> Option<&Owner> {
        self.owners.iter().find(|owner| covered(&owner.claims, key))
    }

    /// Whether the owner, or nfmend, has refilled this table. What is empty then is meant to be.
    fn has_synced(&self, owner: &Owner, rewritten_on_sync: &Key) -> bool {
        let is_sign = |(key, now): (&Key, &Arc<Object>)| {
            let refilled =
                covered(&owner.profile.every_sync, key) || covered(&owner.profile.full_sync, key);
            let is_sign = key.kind == Kind::VirtualServer || refilled && !now.items.is_empty();
            is_sign && self.effect.hits(key)
        };
        let is_near = |key: &Key| {
            key.scope == rewritten_on_sync.scope || rewritten_on_sync.kind == Kind::VirtualServer
        };
        self.live.iter().filter(|(key, _)| is_near(key)).any(is_sign)
    }

    /// Whether nobody has written the object since the fault.
    fn is_unchanged_since_fault(&self, was: &Object, now: Option<&Arc<Object>>) -> bool {
        match (self.effect, now) {
            (Effect::Rule(_, damaged), Some(now)) => {
                let marked =
                    |item: &Item| item.body.windows(MARK.len()).any(|part| part == MARK.as_bytes());
                let left = was.items.iter().map(|item| item.hash).filter(|hash| hash != damaged);
                now.items.iter().filter(|item| !marked(item)).map(|item| item.hash).eq(left)
            }
            (_, Some(now)) => now.items.is_empty() && !was.items.is_empty(),
            (_, None) => true,
        }
    }

    /// The lost items in their old order, with anything new after them. `None` if none is lost.
    fn merged(
        &self,
        key: &Key,
        was: &Arc<Object>,
        now: Option<&Arc<Object>>,
    ) -> Option<Arc<Object>> {
        let Some(now) = now else { return Some(was.clone()) };
        let mut unmatched: HashMap<u64, isize> = HashMap::default();
        was.items.iter().for_each(|item| *unmatched.entry(item.id).or_default() += 1);
        now.items.iter().for_each(|item| *unmatched.entry(item.id).or_default() -= 1);
        // A chain that was made anew to hold a jump has lost its policy.
        let attrs = if self.effect.deletes_objects() { &was.attrs } else { &now.attrs };
        if unmatched.values().all(|&count| count <= 0) && *attrs == now.attrs {
            return None;
        }
        let (mut items, mut newer) = (Vec::new(), Vec::new());
        for step in steps(&now.items, &was.items) {
            match step {
                Step::Keep(item) => {
                    items.append(&mut newer);
                    items.push(item.clone());
                }
                Step::Add(item) => items.push(item.clone()),
                Step::Remove(item) => {
                    if let Some(count) = unmatched.get_mut(&item.id).filter(|count| **count < 0) {
                        *count += 1;
                        newer.push(item.clone());
                    }
                }
            }
        }
        items.append(&mut newer);
        if !key.kind.is_ordered() {
            items.sort_by_key(|item| item.id);
        }
        Some(Arc::new(Object { attrs: attrs.clone(), ..was.with_items(items) }))
    }

    /// Wants those of `candidates` that something leads to, or that nothing ever led to.
    fn add_reached(&self, wanted: &mut Ruleset, mut candidates: Ruleset) {
        if candidates.is_empty() {
            return;
        }
        let decoder = self.decoder;
        let was_used: HashSet<_> = Graph { decoder, rules: self.before }.references().collect();
        let mut roots =
            Vec::from_iter(candidates.keys().filter(|it| !was_used.contains(it)).cloned());
        for rules in [self.live, wanted] {
            roots.extend(Graph { decoder, rules }.references());
        }
        let reached = Graph { decoder, rules: &candidates }.reachable_from(roots, &[]);
        candidates.retain(|key, _| reached.contains(key));
        wanted.extend(candidates);
    }
}
