//! Giving up an owner's rules that are known to be obsolete, such as those of a deleted pod.

use std::sync::Arc;
use std::time::Instant;

use super::{Action, Guard, jumps};
use crate::model::HashSet;
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, items_of};
use crate::model::update::Writer;

impl Guard {
    /// Stops expecting an owner's obsolete items, and removes those that the kernel has.
    ///
    /// A chain that is left unused is not restored. It leaves the kernel only if its rules or the
    /// jump to it are removed here, and never when empty: a CNI plugin's ADD or DEL may need it.
    pub(super) fn forget(
        &mut self,
        owner: &str,
        is_obsolete: &dyn Fn(&Key, &Item) -> bool,
        now: Instant,
    ) {
        let Some(owner) = self.owner_named(owner) else {
            return;
        };
        let (mut thinned, mut unused, mut removed) = (Vec::new(), Vec::new(), HashSet::default());
        for (key, object) in self.rules.expected() {
            if key.kind != Kind::Chain {
                continue;
            }
            let holder = self.rules.owner_of(key);
            if holder.is_some_and(|holder| holder != owner) {
                continue;
            }
            let (gone, kept): (Vec<_>, Vec<_>) = object.items.iter().cloned().partition(|item| {
                is_obsolete(key, item)
                    && holder.or_else(|| self.rules.jump_owner(key, item)) == Some(owner)
            });
            let present = jumps::among(items_of(self.rules.live.get(key)), &gone);
            removed.extend(self.rules.refs(key, &present));
            if kept.is_empty() && holder.is_some() && !object.is_base_chain {
                unused.push(key.clone());
                if !present.is_empty() {
                    removed.insert(key.clone());
                }
            }
            if !gone.is_empty() {
                thinned.push((key.clone(), object.with_items(kept), holder.is_none(), gone));
            }
        }
        for (key, object, is_shared, gone) in thinned {
            self.rules.expect(&key, Some(Arc::new(object)));
            if is_shared {
                self.rules.retire(&key, gone);
            }
        }
        unused.extend(removed.iter().cloned());
        for key in self.orphans_of(owner, unused) {
            let live = self.rules.live.get(&key);
            if live.is_none_or(|chain| removed.contains(&key) && !chain.items.is_empty()) {
                self.rules.expect(&key, None);
            }
        }
        self.update_drift(None, Outcome::Resolved, now);
        // The rules of a pod that has gone were no damage.
        self.actions.retain(|it| !matches!(it, Action::Report(report) if !report.has_had_effect()));
    }

    /// An owner's drifted objects whose writer is unknown, and so may be the owner.
    pub fn unattributed_drift(&self, owner: &str) -> HashSet<Key> {
        let Some(owner) = self.owner_named(owner) else {
            return HashSet::default();
        };
        let mut keys = self.drift.keys_of(owner);
        keys.retain(|key| matches!(self.drift.writer_of(key), Some(Writer::Unknown(_))));
        keys.into_iter().collect()
    }
}
