//! What an owner means an object to be, when it writes to a damaged version of it.

use std::sync::Arc;

use crate::guard::change::Change;
use crate::guard::jumps;
use crate::model::HashSet;
use crate::model::key::Kind;
use crate::model::object::{Item, Object, Version};
use crate::model::owner::Style;

/// The expected version after `change`, which was made to the damaged one.
pub fn merge(expected: Option<&Object>, change: &Change, style: Style) -> Version {
    let (Some(expected), Some(new)) = (expected, &change.new) else { return change.new.clone() };
    let (added, removed) = (change.added(), change.removed());
    // A chain that is only created is about to be filled, so that alone is no rewrite.
    let is_flushed_and_refilled =
        change.key.kind == Kind::Chain && !change.is_in_place() && added.len() + removed.len() > 0;
    let is_rewrite = match style {
        Style::Edits => false,
        Style::Rewrites => is_flushed_and_refilled,
        Style::Unknown => is_flushed_and_refilled || change.old.is_none(),
    };
    let items = if is_rewrite {
        new.items.clone()
    } else if change.key.kind.is_ordered() {
        edit_rules(&expected.items, change.new_items(), &added, &removed)
    } else {
        edit_members(&expected.items, &added, &removed)
    };
    let declared = if change.old.is_none() || change.changes_attrs() { new } else { expected };
    Some(Arc::new(declared.with_items(items)))
}

fn edit_rules(expected: &[Item], live: &[Item], added: &[&Item], removed: &[&Item]) -> Vec<Item> {
    let mut rules = expected.to_vec();
    for gone in removed.iter().filter(|gone| !jumps::contains(live, gone)) {
        rules.retain(|rule| rule.hash != gone.hash);
    }
    let new = added.iter().copied().filter(|rule| !jumps::contains(&rules, rule));
    jumps::merge_jumps(&rules, &Vec::from_iter(new.cloned()), live, |_| true, |_| false)
}

fn edit_members(expected: &[Item], added: &[&Item], removed: &[&Item]) -> Vec<Item> {
    let replaced: HashSet<_> = added.iter().chain(removed).map(|member| member.id).collect();
    let kept = expected.iter().filter(|member| !replaced.contains(&member.id));
    let mut members: Vec<_> = kept.chain(added.iter().copied()).cloned().collect();
    members.sort_by_key(|member| member.id);
    members
}
