//! Who refers to whom in the expected state.

use super::ruleset_state::RulesetState;
use crate::model::key::Key;
use crate::model::object::{Item, items_of};
use crate::model::{HashMap, HashSet};

impl RulesetState {
    pub fn refs<'a>(&'a self, key: &'a Key, items: &'a [Item]) -> impl Iterator<Item = Key> + 'a {
        items.iter().flat_map(move |item| self.decoder.refs(key, item))
    }

    /// Everything that packets can reach, from the base chains, but not by way of `emptied`.
    pub fn reachable(&self, emptied: &[&Key]) -> HashSet<Key> {
        let roots = self.expected().iter().filter(|(_, object)| object.is_base_chain);
        let mut waiting: Vec<_> = roots.map(|(key, _)| key.clone()).collect();
        let mut reached: HashSet<_> = waiting.iter().cloned().collect();
        while let Some(key) = waiting.pop() {
            let object = if emptied.contains(&&key) { None } else { self.expected().get(&key) };
            let targets = self.refs(&key, items_of(object));
            waiting.extend(targets.filter(|target| reached.insert(target.clone())));
        }
        reached
    }

    /// Those of `released` that nothing refers to any more, and what only they refer to.
    pub fn orphans(&self, released: Vec<Key>, may_die: impl Fn(&Key) -> bool) -> Vec<Key> {
        if released.is_empty() {
            return released;
        }
        let mut uses: HashMap<Key, usize> = HashMap::default();
        for (key, object) in self.expected() {
            self.refs(key, &object.items).for_each(|target| *uses.entry(target).or_default() += 1);
        }
        let (mut waiting, mut dead) = (released, HashSet::default());
        while let Some(key) = waiting.pop() {
            if uses.get(&key).is_some_and(|&count| count > 0)
                || !may_die(&key)
                || !dead.insert(key.clone())
            {
                continue;
            }
            for target in self.refs(&key, items_of(self.expected().get(&key))) {
                uses.entry(target.clone()).and_modify(|count| *count -= 1);
                waiting.push(target);
            }
        }
        dead.into_iter().collect()
    }
}
