//! Giving up an owner's rules that are known to be obsolete, such as those of a deleted pod.

use std::sync::Arc;
use std::time::Instant;

use super::Guard;
use crate::model::incident::Outcome;
use crate::model::key::Key;
use crate::model::object::Item;

impl Guard {
    /// Drops an owner's items that are known to be obsolete, and the chains that only they
    /// reached. If the kernel has them, they are removed from it.
    pub fn forget(&mut self, owner: &str, is_obsolete: &dyn Fn(&Key, &Item) -> bool, now: Instant) {
        let Some(owner) = self.owner_named(owner) else {
            return;
        };
        let (mut thinned, mut released) = (Vec::new(), Vec::new());
        for (key, object) in self.book.expected() {
            let holder = self.book.owner_of(key);
            let goes = |item: &Item| {
                holder.or_else(|| self.book.jump_owner(key, item)) == Some(owner)
                    && is_obsolete(key, item)
            };
            if holder.is_none_or(|holder| holder == owner) && object.items.iter().any(goes) {
                let (gone, kept): (Vec<_>, Vec<_>) = object.items.iter().cloned().partition(goes);
                released.extend(self.book.refs(key, &gone));
                // The jump to it may have been given up already.
                released.extend(
                    (kept.is_empty() && holder.is_some() && !object.entry).then(|| key.clone()),
                );
                thinned.push((
                    key.clone(),
                    object.with_items(kept),
                    holder.is_none().then_some(gone),
                ));
            }
        }
        for (key, object, jumps) in thinned {
            self.book.expect(&key, Some(Arc::new(object)));
            jumps.into_iter().for_each(|jumps| self.book.retire(&key, jumps));
        }
        for key in self.orphans_of(owner, released) {
            self.book.expect(&key, None);
        }
        self.settle(None, Outcome::Resolved, now);
    }
}
