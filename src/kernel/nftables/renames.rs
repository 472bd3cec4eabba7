//! Renamed chains. The event of a rename looks like that of a new chain, but has an old handle.

use std::collections::VecDeque;

use super::changeset::ChangesetBuilder;
use crate::model::HashMap;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::Ruleset;
use crate::model::update::Edit;

const MAX_REMEMBERED: usize = 1024;

/// The chains that were renamed, so that a repair can rename them back.
#[derive(Default)]
pub struct Renames {
    /// The highest chain handle of each table.
    newest: HashMap<Scope, u64>,
    /// The old key, the new key and the handle.
    recent: VecDeque<(Key, Key, u64)>,
}

impl Renames {
    /// Takes the handles of a full read, in place of all others.
    pub fn survey(&mut self, rules: &Ruleset) {
        self.newest.clear();
        self.add_tables(rules);
    }

    /// Takes the handles of tables that were not followed before.
    pub fn add_tables(&mut self, rules: &Ruleset) {
        for (key, chain) in rules.iter().filter(|(key, _)| key.kind == Kind::Chain) {
            let newest = self.newest.entry(key.scope.clone()).or_default();
            *newest = chain.handle.max(*newest);
        }
    }

    /// Whether a commit renamed a chain. With `remember`, that can be undone later.
    pub fn note(&mut self, changeset: &ChangesetBuilder, live: &Ruleset, remember: bool) -> bool {
        // A table that is made anew counts from 1 again, and its chains may be anyone's.
        for scope in &changeset.dropped_tables {
            self.newest.remove(scope);
            self.recent.retain(|(old, ..)| old.scope != *scope);
        }
        let mut reused: HashMap<(&Scope, u64), &Key> = HashMap::default();
        for (key, handle) in &changeset.named {
            let newest = self.newest.entry(key.scope.clone()).or_default();
            if handle <= newest && !changeset.dropped_tables.contains(&key.scope) {
                reused.insert((&key.scope, *handle), key);
            }
            *newest = (*newest).max(*handle);
        }
        if remember && !reused.is_empty() {
            for (old, chain) in live.iter().filter(|(key, _)| key.kind == Kind::Chain) {
                let new = reused.get(&(&old.scope, chain.handle)).filter(|&&new| new != old);
                self.recent.extend(new.map(|&new| (old.clone(), new.clone(), chain.handle)));
            }
            self.recent.drain(..self.recent.len().saturating_sub(MAX_REMEMBERED));
        }
        !reused.is_empty()
    }

    /// Whether a chain's handle was given out before, so that a new name with it is a rename.
    pub fn is_old_handle(&self, scope: &Scope, handle: u64) -> bool {
        self.newest.get(scope).is_some_and(|&newest| handle <= newest)
    }

    /// The chains that a plan would create but that only need their names back, each with its
    /// position in the plan, from 1, and its handle.
    pub fn to_undo<'a>(&self, plan: &'a [Edit], live: &Ruleset) -> Vec<(u32, &'a Key, u64)> {
        let in_force = self
            .recent
            .iter()
            .filter(|(_, new, handle)| live.get(new).is_some_and(|chain| chain.handle == *handle));
        let handles: HashMap<_, _> = in_force.map(|(old, _, handle)| (old, *handle)).collect();
        let missing = plan.iter().zip(1..).filter(|(edit, _)| edit.live.is_none());
        missing
            .take_while(|_| !handles.is_empty())
            .filter_map(|(edit, sequence)| Some((sequence, &edit.key, *handles.get(&edit.key)?)))
            .collect()
    }
}
