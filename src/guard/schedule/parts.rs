//! Has a repair sent in parts when it keeps losing the race against other programs' commits.
//!
//! Any commit in the network namespace fails a conditional batch, and the kernel copies the batch
//! before it checks. A very large one can take longer to copy than a busy neighbour ever pauses.

use crate::model::object::items_of;
use crate::model::update::{Edit, Plan};

/// A repair is split after this many conflicts in a row.
const MAX_CONFLICTS: u32 = 2;
const MIN_PART_ITEMS: usize = 8;

/// How large the next transaction may be.
#[derive(Default)]
pub struct PartSize {
    conflicts: u32,
    max_items: Option<usize>,
}

/// How much an edit adds to a transaction: the object and each of its items.
pub fn size(edit: &Edit) -> usize {
    1 + items_of(edit.want.as_ref()).len()
}

impl PartSize {
    /// In the units of `size`. `None` if there is no limit.
    pub fn max_items(&self) -> Option<usize> {
        self.max_items
    }

    pub(super) fn note_conflict(&mut self, plan: &Plan) {
        self.conflicts += 1;
        // A back end without handles replaces whole tables, so a part would be no quicker.
        let has_handles =
            plan.iter().any(|edit| edit.want.as_ref().is_some_and(|it| it.handle != 0));
        if self.conflicts >= MAX_CONFLICTS && has_handles {
            self.max_items = Some(MIN_PART_ITEMS.max(plan.iter().map(size).sum::<usize>() / 4));
            self.conflicts = 0;
        }
    }

    pub(super) fn note_success(&mut self) {
        self.conflicts = 0;
    }
}
