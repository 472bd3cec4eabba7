//! Who refers to whom in a ruleset.

use super::decoder::RuleDecoder;
use super::key::Key;
use super::object::{Ruleset, items_of};
use super::{HashMap, HashSet};

/// A ruleset, seen as objects and the references between them.
pub struct Graph<'a> {
    pub decoder: &'a dyn RuleDecoder,
    pub rules: &'a Ruleset,
}

impl Graph<'_> {
    fn targets(&self, key: &Key) -> impl Iterator<Item = Key> {
        items_of(self.rules.get(key)).iter().flat_map(move |item| self.decoder.refs(key, item))
    }

    /// The target of each reference in the ruleset.
    pub fn references(&self) -> impl Iterator<Item = Key> {
        self.rules.keys().flat_map(|key| self.targets(key))
    }

    /// Everything that packets can reach, from the base chains, but not by way of `emptied`.
    pub fn reachable(&self, emptied: &[&Key]) -> HashSet<Key> {
        self.reachable_from(self.rules.base_chains().map(|(key, _)| key.clone()).collect(), emptied)
    }

    /// The same from any objects, which are part of the result.
    pub fn reachable_from(&self, mut waiting: Vec<Key>, emptied: &[&Key]) -> HashSet<Key> {
        let mut reached: HashSet<_> = waiting.iter().cloned().collect();
        while let Some(key) = waiting.pop() {
            if !emptied.contains(&&key) {
                waiting.extend(self.targets(&key).filter(|target| reached.insert(target.clone())));
            }
        }
        reached
    }

    /// Those of `released` that nothing refers to any more, and what only they refer to.
    pub fn orphans(&self, released: Vec<Key>, may_die: impl Fn(&Key) -> bool) -> Vec<Key> {
        if released.is_empty() {
            return released;
        }
        let mut uses: HashMap<Key, usize> = HashMap::default();
        self.references().for_each(|target| *uses.entry(target).or_default() += 1);
        let (mut waiting, mut dead) = (released, HashSet::default());
        while let Some(key) = waiting.pop() {
            if uses.get(&key).is_some_and(|&count| count > 0)
                || !may_die(&key)
                || !dead.insert(key.clone())
            {
                continue;
            }
            for target in self.targets(&key) {
                uses.entry(target.clone()).and_modify(|count| *count -= 1);
                waiting.push(target);
            }
        }
        dead.into_iter().collect()
    }
}
