//! A wipe may come one object at a time, and its first steps look like targeted edits. They are
//! followed, and taken back if the same process goes on to wipe.

use std::time::{Duration, Instant};

use super::Guard;
use super::change::Change;
use super::ruleset_state::OwnerId;
use super::teardown::is_removal;
use crate::model::key::Key;
use crate::model::object::{Version, items_of};
use crate::model::update::Writer;

/// A route for each node of the largest cluster, in both families.
const MAX_REMOVALS: usize = 10_000;
const REMEMBERED_FOR: Duration = Duration::from_secs(2);

/// What was expected of an object before and after a removal was followed.
pub struct Removal {
    pub owner: OwnerId,
    pub key: Key,
    pub before: Version,
    after: Version,
    program: u32,
    at: Instant,
}

fn program_of(writer: &Writer) -> Option<u32> {
    match writer {
        Writer::Known(process) if process.program.pid != 0 => Some(process.program.pid),
        _ => None,
    }
}

impl Guard {
    /// Follows targeted edits, and remembers those of a named writer that only remove.
    pub(super) fn follow_for_now(
        &mut self,
        owner: OwnerId,
        changes: &[&Change],
        writer: &Writer,
        now: Instant,
    ) {
        let program = program_of(writer).filter(|_| changes.iter().all(|it| is_removal(it)));
        let Some(program) = program else { return self.follow(owner, changes, now) };
        let removed = changes.iter().map(|it| &it.key);
        let earlier: Vec<_> =
            removed.map(|key| (key.clone(), self.rules.expected().get(key).cloned())).collect();
        self.follow(owner, changes, now);
        for (key, before) in earlier {
            let after = self.rules.expected().get(&key).cloned();
            self.removals.push_back(Removal { owner, key, before, after, program, at: now });
            if self.removals.len() > MAX_REMOVALS {
                self.removals.pop_front();
            }
        }
    }

    /// Expects again what this writer has just removed, unless someone has changed it since.
    pub(super) fn take_back_removals(&mut self, owner: OwnerId, writer: &Writer) {
        for removal in std::mem::take(&mut self.removals).into_iter().rev() {
            if removal.owner != owner || Some(removal.program) != program_of(writer) {
                self.removals.push_front(removal);
            } else if self.is_as_left_by(&removal) {
                self.rules.expect(&removal.key, removal.before);
            }
        }
    }

    fn is_as_left_by(&self, removal: &Removal) -> bool {
        let (now, after) = (self.rules.expected().get(&removal.key), removal.after.as_ref());
        // A shared chain leaves the expected state with its last guarded rule.
        let is_shared = self.rules.owner_of(&removal.key).is_none();
        now == after || is_shared && now.is_none() && items_of(after).is_empty()
    }

    pub(super) fn expire_removals(&mut self, now: Instant) {
        self.removals.retain(|removal| now < removal.at + REMEMBERED_FOR);
    }
}
