//! Turns drift into one transaction. It only reads.

pub mod canaries;
pub mod parts;

use std::sync::Arc;

use super::expected::Rulesets;
use super::jumps;
use super::schedule::hold::{Hold, Holds};
use crate::model::key::Key;
use crate::model::object::{Item, items_of};
use crate::model::update::{Edit, Plan, sort_for_kernel};
use crate::model::{HashMap, HashSet};

/// Everything that can be repaired now.
pub fn repair(rules: &Rulesets, holds: &Holds<'_>) -> Plan {
    let (live, expected) = (rules.live(), rules.expected());
    let (mut plan, mut shared, mut held) = (Plan::new(), Vec::new(), HashMap::default());
    for (key, hold) in holds.all() {
        if let Some(hold) = hold {
            held.insert(key, hold);
        } else if rules.owner_of(key).is_some() {
            let (live, want) = (live.get(key).cloned(), expected.get(key).cloned());
            plan.push(Edit { key: key.clone(), live, want });
        } else {
            shared.push(key);
        }
    }
    if !held.is_empty() {
        skip_creations_in_stale_tables(&mut plan, &held);
        add_empty_stand_ins(&mut plan, rules, &held);
        skip_what_needs_held_objects(&mut plan, rules, holds);
    }
    let created: HashSet<_> =
        plan.iter().filter(|edit| edit.live.is_none()).map(|edit| &edit.key).collect();
    let mut extra: Plan =
        shared.into_iter().filter_map(|key| restore_jumps(key, &created, rules, holds)).collect();
    let new = plan.iter().chain(&extra).filter(|edit| edit.live.is_none());
    for scope in new.map(|edit| edit.key.scope.clone()).collect::<HashSet<_>>() {
        let key = scope.table_key();
        if !live.contains_key(&key)
            && !created.contains(&key)
            && let Some(table) = rules.empty_accepting(&key)
        {
            extra.push(Edit { key, live: None, want: Some(table) });
        }
    }
    plan.extend(extra);
    sort_for_kernel(&mut plan);
    plan
}

/// Creates nothing in a table with objects that may be stale. While they are missing, kube-proxy's
/// partial sync fails and it falls back to a full sync, which is what the node needs.
fn skip_creations_in_stale_tables(plan: &mut Plan, held: &HashMap<&Key, Hold>) {
    let stale = held.iter().filter(|(_, hold)| matches!(hold, Hold::MaybeStale(_)));
    let tables: HashSet<_> = stale.map(|(key, _)| &key.scope).collect();
    plan.retain(|edit| edit.live.is_some() || !tables.contains(&edit.key.scope));
}

/// A chain whose rules the kernel refuses comes back empty, so that the jumps to it can.
fn add_empty_stand_ins(plan: &mut Plan, rules: &Rulesets, held: &HashMap<&Key, Hold>) {
    let used = plan.iter().flat_map(|it| rules.refs(&it.key, items_of(it.want.as_ref())));
    let used: HashSet<_> = used.collect();
    for (&key, hold) in held {
        if matches!(hold, Hold::Refused(_))
            && used.contains(key)
            && !rules.live().contains_key(key)
            && let Some(expected) = rules.expected().get(key)
            && !expected.items.is_empty()
        {
            let want = Some(Arc::new(expected.with_items(Vec::new())));
            plan.push(Edit { key: key.clone(), live: None, want });
        }
    }
}

/// The kernel would refuse the whole plan for one jump to a chain that is not being restored.
fn skip_what_needs_held_objects(plan: &mut Plan, rules: &Rulesets, holds: &Holds<'_>) {
    loop {
        let planned: HashSet<_> = plan.iter().map(|edit| edit.key.clone()).collect();
        let before = plan.len();
        plan.retain(|edit| {
            let targets = rules.refs(&edit.key, items_of(edit.want.as_ref()));
            targets.chain([edit.key.scope.table_key()]).all(|key| {
                rules.live().contains_key(&key)
                    || planned.contains(&key)
                    || !holds.has_drifted(&key)
            })
        });
        if plan.len() == before {
            return;
        }
    }
}

/// Puts the guarded jumps of a shared chain right, and leaves its other rules as they are.
fn restore_jumps(
    key: &Key,
    created: &HashSet<&Key>,
    rules: &Rulesets,
    holds: &Holds<'_>,
) -> Option<Edit> {
    let (live, guarded) = (rules.live().get(key), &rules.expected().get(key)?.items);
    let mut mendable = guarded.clone();
    mendable.retain(|jump| {
        let targets = rules.decoder().refs(key, jump);
        rules.jump_owner(key, jump).is_some_and(|owner| holds.on_owner(owner).is_none())
            && targets.iter().all(|it| rules.live().contains_key(it) || created.contains(it))
    });
    let overtaking = jumps::among(&rules.overtaking_jumps(key), &mendable);
    let mut staying = items_of(live).to_vec();
    staying.retain(|rule| !jumps::contains(&overtaking, rule));
    let layout = rules.layout(key);
    let first = layout.first().filter(|_| layout.len() > guarded.len());
    let mut items = jumps::merge_jumps(
        &staying,
        &mendable,
        &layout,
        |_| true,
        |jump| first.is_some_and(|first| first.hash == jump.hash) || is_put_first(key, jump, rules),
    );
    items.retain(|rule| !jumps::contains(rules.retired(key), rule));
    let pinner = rules.roster().pinner(key).filter(|&owner| holds.on_owner(owner).is_none());
    let pinned = pinner.and_then(|_| rules.expected().get(key));
    let want = pinned.or(live).cloned().or_else(|| rules.empty_accepting(key))?.with_items(items);
    if live.map_or(want.items.is_empty() && pinned.is_none(), |live| live.same_content(&want)) {
        return None;
    }
    Some(Edit { key: key.clone(), live: live.cloned(), want: Some(Arc::new(want)) })
}

fn is_put_first(key: &Key, jump: &Item, rules: &Rulesets) -> bool {
    rules.jump_owner(key, jump).is_some_and(|owner| rules.roster()[owner].profile.jumps_first)
}
