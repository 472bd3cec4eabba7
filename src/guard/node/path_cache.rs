//! Where one store's rules lead each frontend, worked out again only for what has changed.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::model::HashSet;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, Kind};
use crate::model::object::{Difference, Item, Ruleset, items_of};
use crate::model::service::{Frontend, ServicePaths};

/// The rules that were last compared, and their paths.
#[derive(Default)]
pub struct PathCache {
    rules: Ruleset,
    paths: ServicePaths,
}

impl PathCache {
    pub fn paths(&self) -> &ServicePaths {
        &self.paths
    }

    /// kube-proxy shuffles its list of Services in every sync, so a new order counts as a change
    /// only where `may_be_edited`.
    pub fn update(
        &mut self,
        decoder: &dyn RuleDecoder,
        rules: &Ruleset,
        may_be_edited: impl Fn(&Key) -> bool,
    ) {
        let differences = rules.differences(&self.rules);
        let changed = differences.filter(|it| !is_same(it, may_be_edited(it.key)));
        let changed: HashSet<&Key> = changed.map(|it| it.key).collect();
        if !changed.is_empty() {
            match self.changed_paths(decoder, rules, &changed) {
                Some(paths) => self.paths.extend(paths),
                None => {
                    // The old ones go first, or both would be in memory.
                    self.paths.clear();
                    self.paths = decoder.paths(rules);
                }
            }
        }
        self.rules.clone_from(rules);
    }

    /// The new paths of the frontends that lead through the changed objects. `None` if the change
    /// may reach further, as when a Service comes or goes.
    fn changed_paths(
        &self,
        decoder: &dyn RuleDecoder,
        rules: &Ruleset,
        changed: &HashSet<&Key>,
    ) -> Option<ServicePaths> {
        let (mut touched, mut on_paths) = (BTreeSet::<&Frontend>::new(), HashSet::default());
        for (frontend, path) in &self.paths {
            if path.via.iter().any(|key| changed.contains(key)) {
                touched.insert(frontend);
                on_paths.extend(&path.via);
            }
        }
        if touched.len() == self.paths.len() {
            return None;
        }
        let mut paths = decoder.paths(&excerpt(decoder, rules, &on_paths, changed));
        paths.retain(|_, path| path.via.iter().any(|key| changed.contains(key)));
        on_paths.extend(paths.values().flat_map(|path| &path.via));
        let is_contained = paths.keys().eq(touched)
            && changed.iter().all(|key| on_paths.contains(key) || self.is_unused(key, rules));
        is_contained.then_some(paths)
    }

    /// Whether an object that changed beside every path cannot have changed one.
    fn is_unused(&self, key: &Key, rules: &Ruleset) -> bool {
        let (old, new) = (self.rules.get(key), rules.get(key));
        // The kernel deletes only what nothing refers to.
        let is_idle = new.is_none() || items_of(old).is_empty() && items_of(new).is_empty();
        is_idle && key.kind != Kind::Table && !old.or(new).is_some_and(|it| it.is_base_chain)
    }
}

fn is_same(Difference { old, new, .. }: &Difference<'_>, heeds_order: bool) -> bool {
    old.zip(*new).is_some_and(|(old, new)| {
        old.same_content(new) || !heeds_order && !new.is_base_chain && old.same_unordered(new)
    })
}

/// The objects on some paths and all that the changed ones lead to, with no jump to any other.
fn excerpt(
    decoder: &dyn RuleDecoder,
    rules: &Ruleset,
    on_paths: &HashSet<&Key>,
    changed: &HashSet<&Key>,
) -> Ruleset {
    let mut needed: HashSet<Key> = HashSet::default();
    let mut waiting: Vec<Key> = changed.iter().map(|&key| key.clone()).collect();
    while let Some(key) = waiting.pop() {
        if needed.insert(key.clone()) {
            waiting.extend(items_of(rules.get(&key)).iter().flat_map(|it| decoder.refs(&key, it)));
        }
    }
    needed.extend(on_paths.iter().map(|&key| key.clone()));

    let mut excerpt = Ruleset::default();
    waiting.extend(needed.iter().cloned());
    while let Some(key) = waiting.pop() {
        let Some(object) = rules.get(&key).filter(|_| !excerpt.contains_key(&key)) else {
            continue;
        };
        let mut items: Vec<Item> = Vec::new();
        for item in &object.items {
            let targets = decoder.refs(&key, item);
            if targets.iter().all(|it| it.kind != Kind::Chain || needed.contains(it)) {
                items.push(item.clone());
                waiting.extend(targets);
            }
        }
        waiting.push(key.scope.table_key());
        excerpt.insert(key, Arc::new(object.with_items(items)));
    }
    excerpt
}
