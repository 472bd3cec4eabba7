//! Giving up an owner's rules that are known to be obsolete, such as those of a deleted pod.

use std::sync::Arc;

use super::unused;
use crate::guard::jumps;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling};
use crate::guard::view::View;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, items_of};
use crate::model::reason::Reason;

/// Stops expecting an owner's obsolete items, and removes those that the kernel has.
///
/// A chain that is left unused is not restored. It leaves the kernel only if its rules or the jump
/// to it are removed here, and never when empty: a CNI plugin's ADD or DEL may need it.
pub fn judge(
    view: &View<'_>,
    owner: OwnerId,
    is_obsolete: &dyn Fn(&Key, &Item) -> bool,
) -> [Ruling<'static>; 2] {
    let rules = view.rules;
    let (mut thinned, mut amendments) = (Vec::new(), Vec::new());
    let (mut released, mut removed) = (Vec::new(), HashSet::default());
    for (key, object) in rules.expected().iter().filter(|(key, _)| key.kind == Kind::Chain) {
        let holder = rules.owner_of(key);
        if holder.is_some_and(|holder| holder != owner) {
            continue;
        }
        let (gone, kept): (Vec<_>, Vec<_>) = object.items.iter().cloned().partition(|item| {
            is_obsolete(key, item) && holder.or_else(|| rules.jump_owner(key, item)) == Some(owner)
        });
        let present = jumps::among(items_of(rules.live().get(key)), &gone);
        removed.extend(rules.refs(key, &present));
        if kept.is_empty() && holder.is_some() && !object.is_base_chain {
            released.push(key.clone());
            removed.extend((!present.is_empty()).then(|| key.clone()));
        }
        if !gone.is_empty() {
            thinned.push((key.clone(), Some(Arc::new(object.with_items(kept)))));
            amendments.extend(holder.is_none().then(|| Amendment::Retire(key.clone(), gone)));
        }
    }
    released.extend(removed.iter().cloned());
    for key in unused::orphans(view, &unused::amended(view, &thinned), owner, released) {
        let live = rules.live().get(&key);
        if live.is_none_or(|chain| removed.contains(&key) && !chain.items.is_empty()) {
            amendments.push(Amendment::Expect(key, None));
        }
    }
    [Ruling::expect(Reason::PodGone, thinned), Ruling::amend(Reason::PodGone, amendments)]
}
