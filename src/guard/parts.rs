//! Sends a repair in parts when it keeps losing the race against other programs' commits.
//!
//! Any commit in the network namespace fails a conditional batch, and the kernel copies the batch
//! before it checks. A very large one can take longer to copy than a busy neighbour ever pauses.

use super::Guard;
use crate::model::key::{Key, Kind};
use crate::model::object::items_of;
use crate::model::update::{Edit, Plan};
use crate::model::{HashMap, HashSet};

/// A repair is split after this many conflicts in a row.
const MAX_CONFLICTS: u32 = 2;
const MIN_PART_ITEMS: usize = 8;

/// How large the next transaction may be.
#[derive(Default)]
pub struct PartSize {
    conflicts: u32,
    max_items: Option<usize>,
}

fn size(edit: &Edit) -> usize {
    1 + items_of(edit.want.as_ref()).len()
}

impl PartSize {
    pub fn note_conflict(&mut self, plan: &Plan) {
        self.conflicts += 1;
        // A back end without handles replaces whole tables, so a part would be no quicker.
        let has_handles =
            plan.iter().any(|edit| edit.want.as_ref().is_some_and(|it| it.handle != 0));
        if self.conflicts >= MAX_CONFLICTS && has_handles {
            self.max_items = Some(MIN_PART_ITEMS.max(plan.iter().map(size).sum::<usize>() / 4));
            self.conflicts = 0;
        }
    }

    pub fn note_success(&mut self) {
        self.conflicts = 0;
    }
}

impl Guard {
    /// The part of a plan to send now. Whatever a rule leads to goes before that rule, and base
    /// chains go last, so traffic never enters a Service whose rules are half there.
    pub(super) fn first_part(&self, mut plan: Plan) -> Plan {
        let Some(mut room) = self.part_size.max_items else { return plan };
        let (mut order, mut seen) = (Vec::new(), HashSet::default());
        for edit in &plan {
            self.visit_targets_first(&edit.key, &mut seen, &mut order);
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
    fn visit_targets_first(&self, key: &Key, seen: &mut HashSet<Key>, order: &mut Vec<Key>) {
        if seen.insert(key.clone()) {
            for target in self.rules.refs(key, items_of(self.rules.expected().get(key))) {
                self.visit_targets_first(&target, seen, order);
            }
            order.push(key.clone());
        }
    }
}
