//! Splits a repair, so that it can win the race against other programs' commits.

use crate::guard::expected::Rulesets;
use crate::guard::schedule::parts::size;
use crate::model::key::{Key, Kind};
use crate::model::update::Plan;
use crate::model::{HashMap, HashSet};

/// The part of a plan to send now. Whatever a rule leads to goes before that rule, and base
/// chains go last, so traffic never enters a Service whose rules are half there.
pub fn first_part(mut plan: Plan, max_items: Option<usize>, rules: &Rulesets) -> Plan {
    let Some(mut room) = max_items else { return plan };
    let (mut order, mut seen) = (Vec::new(), HashSet::default());
    for edit in &plan {
        visit_targets_first(rules, &edit.key, &mut seen, &mut order);
    }
    let planned: HashMap<_, _> = plan.iter().map(|edit| (&edit.key, edit)).collect();
    let mut edits: Vec<_> = order.iter().filter_map(|key| planned.get(key)).collect();
    edits.retain(|edit| {
        edit.key.kind != Kind::Table && edit.want.as_ref().is_some_and(|it| !it.is_base_chain)
    });
    if edits.iter().map(|edit| size(edit)).sum::<usize>() <= room {
        return plan;
    }
    let mut part = HashSet::default();
    for edit in edits {
        part.extend([edit.key.clone(), edit.key.scope.table_key()]);
        room = room.saturating_sub(size(edit));
        if room == 0 {
            break;
        }
    }
    plan.retain(|edit| part.contains(&edit.key));
    plan
}

/// The recursion ends at the kernel's limit of 16 nested jumps.
fn visit_targets_first(rules: &Rulesets, key: &Key, seen: &mut HashSet<Key>, order: &mut Vec<Key>) {
    if seen.insert(key.clone()) {
        for target in rules.targets([key]) {
            visit_targets_first(rules, &target, seen, order);
        }
        order.push(key.clone());
    }
}
