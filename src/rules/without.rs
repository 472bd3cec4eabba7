//! Takes endpoints out of the rules as kube-proxy would.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::dialect::Dialect;
use super::dispatch::{self, DispatchRule};
use super::ir::{Action, Element, Field, Rule, Set, Step, Test, Verdict};
use super::machine::action_of;
use super::paths::{Behind, behind, behind_dispatch};
use super::view::View;
use super::{sets, xt};
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Ruleset, Version};
use crate::model::service::Frontend;

/// See `RuleDecoder::without`. Frontends share chains, so an endpoint leaves a chain only if it is stale
/// for all that use it. A frontend whose endpoints are all stale loses its own rule or element.
pub fn without(
    dialect: &dyn Dialect,
    rules: &Ruleset,
    stale: &dyn Fn(&Frontend, &SocketAddr) -> bool,
) -> Vec<(Key, Version)> {
    let view = View::new(dialect, rules);
    let mut shut: BTreeMap<Key, BTreeSet<usize>> = BTreeMap::new();
    let mut users: BTreeMap<Key, Vec<Frontend>> = BTreeMap::new();
    let mut candidates = BTreeSet::new();
    for (frontend, mut dispatch_rules) in dispatch::find(&view).of {
        dispatch_rules.retain(|dispatch_rule| !dispatch_rule.is_host_port());
        let behind = behind_dispatch(&view, &frontend, &dispatch_rules);
        let is_partly_stale =
            !behind.is_unknown && behind.endpoints.iter().any(|it| stale(&frontend, it));
        if is_all_stale(&behind, &frontend, stale) {
            let translates = |dispatch_rule: &&DispatchRule| {
                dispatch_rule.way.entry.is_some_and(|entry| entry.nat)
            };
            for dispatch_rule in dispatch_rules.iter().filter(translates) {
                let own_rule = || (dispatch_rule.way.chain.clone(), dispatch_rule.rule);
                let (key, index) = dispatch_rule.element.clone().unwrap_or_else(own_rule);
                shut.entry(key).or_default().insert(index);
            }
            continue;
        }
        for key in behind.objects.into_iter().filter(|key| key.kind == Kind::Chain) {
            if is_partly_stale {
                candidates.insert(key.clone());
            }
            users.entry(key).or_default().push(frontend);
        }
    }

    let mut changes = Vec::new();
    for (key, indices) in &shut {
        let Some(object) = rules.get(key) else { continue };
        let kept = object.items.iter().enumerate().filter(|(index, _)| !indices.contains(index));
        let items = kept.map(|(_, item)| item.clone()).collect();
        changes.push((key.clone(), Some(Arc::new(object.with_items(items)))));
    }
    for key in candidates.iter().filter(|key| !shut.contains_key(key)) {
        let (Some(chain), Some(users)) = (rules.get(key), users.get(key)) else { continue };
        let is_stale = |steps: &[Step]| {
            users.iter().all(|it| is_all_stale(&behind(&view, it, [(key, steps)]), it, stale))
        };
        if let Some(items) = thin(&view, key, &chain.items, &is_stale) {
            changes.push((key.clone(), Some(Arc::new(chain.with_items(items)))));
        }
    }
    changes
}

fn is_all_stale(
    behind: &Behind,
    frontend: &Frontend,
    stale: &dyn Fn(&Frontend, &SocketAddr) -> bool,
) -> bool {
    let Behind { endpoints, is_unknown, .. } = behind;
    !is_unknown && !endpoints.is_empty() && endpoints.iter().all(|it| stale(frontend, it))
}

/// A chain's rules less those that lead only to stale endpoints; `None` if that is no change.
fn thin(
    view: &View<'_>,
    key: &Key,
    items: &[Item],
    is_stale: &dyn Fn(&[Step]) -> bool,
) -> Option<Vec<Item>> {
    let mut kept = Vec::new();
    // Places in `kept` of the rules that share the traffic by chance, the last one included.
    let mut sharers = Vec::new();
    let mut changed = false;
    for item in items {
        let rule = view.dialect.rule(key, item);
        let translates_itself =
            rule.actions().any(|it| matches!(it, Action::Dnat { .. } | Action::DnatMap(_)));
        if let Some(mut choices) = choices(&rule) {
            let count = choices.len();
            choices.retain(|element| !is_stale(&[Step::Do(action_of(element))]));
            let indices: Vec<_> = choices.iter().map(|element| element.index).collect();
            changed |= indices.len() < count;
            if indices.len() == count {
                kept.push(item.clone());
            } else if !indices.is_empty() {
                kept.push(view.dialect.with_choices(item, &indices)?);
            }
        } else if !translates_itself && is_stale(&rule.steps) {
            // An endpoint's own chain stays whole: it is orphaned, not emptied.
            changed = true;
        } else {
            let by_chance = rule.conditions().any(|it| matches!(it.test, Test::Chance(_)));
            let takes_the_rest = !sharers.is_empty() && rule.conditions().next().is_none();
            sharers.extend((by_chance || takes_the_rest).then_some(kept.len()));
            kept.push(item.clone());
        }
    }
    if !changed {
        return None;
    }
    for (nth, &place) in sharers.iter().enumerate() {
        let left = sharers.len() - nth;
        let item =
            view.dialect.with_chance(key, &kept[place], (left > 1).then(|| xt::one_in(left)))?;
        if item.hash != kept[place].hash {
            kept[place] = item;
        }
    }
    Some(kept)
}

/// A rule that picks a chain at random, less the choices that are gone. `None` if none is left, or
/// if it is another kind of rule.
pub fn without_choices(
    dialect: &dyn Dialect,
    key: &Key,
    item: &Item,
    is_gone: &dyn Fn(&Key) -> bool,
) -> Option<Item> {
    let (rule, mut kept) = (dialect.rule(key, item), Vec::new());
    let choices = choices(&rule)?;
    for element in &choices {
        match &element.verdict {
            Some(Verdict::Jump(name) | Verdict::Goto(name))
                if is_gone(&key.scope.key(Kind::Chain, name.clone())) => {}
            _ => kept.push(element.index),
        }
    }
    if kept.is_empty() || kept.len() == choices.len() {
        return None;
    }
    dialect.with_choices(item, &kept)
}

/// The elements, by number, of a map that a rule picks from at random.
fn choices(rule: &Rule) -> Option<Vec<&Element>> {
    rule.actions().find_map(|action| {
        let (Action::VerdictMap(map) | Action::DnatMap(map)) = action else { return None };
        let ([Field::Random(_)], Set::Inline(elements)) = (&map.key[..], &map.set) else {
            return None;
        };
        let mut elements: Vec<_> = elements.iter().collect();
        elements.sort_by_key(|element| sets::number(&element.key));
        Some(elements)
    })
}
