//! Turns drift into one transaction.

use std::sync::Arc;
use std::time::Instant;

use super::hold::Hold;
use super::{Guard, jumps};
use crate::model::key::Key;
use crate::model::object::{Item, Version, items_of};
use crate::model::update::{Edit, Plan, sort_for_kernel};
use crate::model::{HashMap, HashSet};

impl Guard {
    /// Everything that can be repaired now.
    pub(super) fn plan(&self, now: Instant) -> Plan {
        if self.suspension.is_some() || !self.has_drift() {
            return Plan::new();
        }
        let (live, expected) = (&self.rules.live, self.rules.expected());
        let (mut plan, mut shared, mut held) = (Plan::new(), Vec::new(), HashMap::default());
        for (key, drifted) in &self.drift.drifted {
            if let Some(hold) = self.hold(key, drifted, now) {
                held.insert(key, hold);
            } else if self.rules.owner_of(key).is_some() {
                let (live, want) = (live.get(key).cloned(), expected.get(key).cloned());
                plan.push(Edit { key: key.clone(), live, want });
            } else {
                shared.push(key);
            }
        }
        if !held.is_empty() {
            skip_creations_in_stale_tables(&mut plan, &held);
            self.add_empty_stand_ins(&mut plan, &held);
            self.skip_what_needs_held_objects(&mut plan);
        }
        let created: HashSet<_> =
            plan.iter().filter(|edit| edit.live.is_none()).map(|edit| &edit.key).collect();
        let mut extra: Plan =
            shared.into_iter().filter_map(|key| self.restore_jumps(key, &created, now)).collect();
        let new = plan.iter().chain(&extra).filter(|edit| edit.live.is_none());
        for scope in new.map(|edit| edit.key.scope.clone()).collect::<HashSet<_>>() {
            let key = scope.table_key();
            if !live.contains_key(&key)
                && !created.contains(&key)
                && let Some(table) = self.empty_accepting(&key)
            {
                extra.push(Edit { key, live: None, want: Some(table) });
            }
        }
        plan.extend(extra);
        sort_for_kernel(&mut plan);
        plan
    }

    pub(super) fn empty_accepting(&self, key: &Key) -> Version {
        Some(Arc::new(self.rules.decoder.empty_accepting(key, self.rules.expected().get(key)?)))
    }

    /// A chain whose rules the kernel refuses comes back empty, so that the jumps to it can.
    fn add_empty_stand_ins(&self, plan: &mut Plan, held: &HashMap<&Key, Hold>) {
        let used = plan.iter().flat_map(|it| self.rules.refs(&it.key, items_of(it.want.as_ref())));
        let used: HashSet<_> = used.collect();
        for (&key, hold) in held {
            if matches!(hold, Hold::Refused(_))
                && used.contains(key)
                && !self.rules.live.contains_key(key)
                && let Some(expected) = self.rules.expected().get(key)
                && !expected.items.is_empty()
            {
                let want = Some(Arc::new(expected.with_items(Vec::new())));
                plan.push(Edit { key: key.clone(), live: None, want });
            }
        }
    }

    /// The kernel would refuse the whole plan for one jump to a chain that is not being restored.
    fn skip_what_needs_held_objects(&self, plan: &mut Plan) {
        loop {
            let planned: HashSet<_> = plan.iter().map(|edit| edit.key.clone()).collect();
            let before = plan.len();
            plan.retain(|edit| {
                let targets = self.rules.refs(&edit.key, items_of(edit.want.as_ref()));
                targets.chain([edit.key.scope.table_key()]).all(|key| {
                    self.rules.live.contains_key(&key)
                        || planned.contains(&key)
                        || !self.drift.holds(&key)
                })
            });
            if plan.len() == before {
                return;
            }
        }
    }

    /// Puts the guarded jumps of a shared chain right, and leaves its other rules as they are.
    fn restore_jumps(&self, key: &Key, created: &HashSet<&Key>, now: Instant) -> Option<Edit> {
        let (live, expected) = (self.rules.live.get(key), self.rules.expected().get(key)?);
        let layout = &self.rules.layout(key);
        let can_restore = |jump: &Item| self.can_restore_jump(key, jump, created, now);
        let goes_first = |jump: &Item| {
            let led_foreign_rules =
                layout.len() > expected.items.len() && layout[0].hash == jump.hash;
            let owner = self.rules.jump_owner(key, jump);
            led_foreign_rules || owner.is_some_and(|id| self.policy.owners[id].profile.jumps_first)
        };
        let overtaking = self.rules.overtaking_jumps(key);
        let mut staying = items_of(live).to_vec();
        staying.retain(|rule| !(jumps::contains(&overtaking, rule) && can_restore(rule)));
        let mut rules =
            jumps::merge_jumps(&staying, &expected.items, layout, can_restore, goes_first);
        rules.retain(|rule| !jumps::contains(self.rules.retired(key), rule));
        let want = live.cloned().or_else(|| self.empty_accepting(key))?.with_items(rules);
        if live.map_or(want.items.is_empty(), |live| live.same_items(&want)) {
            return None;
        }
        Some(Edit { key: key.clone(), live: live.cloned(), want: Some(Arc::new(want)) })
    }

    fn can_restore_jump(
        &self,
        key: &Key,
        jump: &Item,
        created: &HashSet<&Key>,
        now: Instant,
    ) -> bool {
        let targets = self.rules.decoder.refs(key, jump);
        self.rules.jump_owner(key, jump).is_some_and(|owner| self.hold_on(owner, now).is_none())
            && targets.iter().all(|it| self.rules.live.contains_key(it) || created.contains(it))
    }
}

/// Creates nothing in a table with objects that may be stale. While they are missing, kube-proxy's
/// partial sync fails and it falls back to a full sync, which is what the node needs.
fn skip_creations_in_stale_tables(plan: &mut Plan, held: &HashMap<&Key, Hold>) {
    let stale = held.iter().filter(|(_, hold)| matches!(hold, Hold::MaybeStale(_)));
    let tables: HashSet<_> = stale.map(|(key, _)| &key.scope).collect();
    plan.retain(|edit| edit.live.is_some() || !tables.contains(&edit.key.scope));
}
