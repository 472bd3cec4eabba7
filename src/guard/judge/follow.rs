//! What the expected state becomes with a write that counts as its owner's.
//!
//! For an object that is in sync this is a copy. The hard case is a write to a damaged object: its
//! events tell only what differed from the damage, so the rest is inferred from how the owner writes.

use std::sync::Arc;

use super::merge::merge;
use crate::guard::change::{Change, missing_from};
use crate::guard::jumps;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling};
use crate::guard::view::View;
use crate::model::key::Key;
use crate::model::object::{Item, Version, items_of};
use crate::model::reason::Reason;

/// The new expected version of one object.
struct Followed {
    version: Version,
    /// The owner has added a rule that nfmend had just restored, and one copy is left out.
    has_duplicate: bool,
}

/// Expects each changed object as its owner means it. `reason` is why the changes are followed.
pub fn judge(
    view: &View<'_>,
    reason: Reason,
    owner: OwnerId,
    changes: &[&Change],
) -> Vec<Ruling<'static>> {
    let (mut rulings, mut amendments, mut merged) = (Vec::new(), Vec::new(), Vec::new());
    for &change in changes {
        let (key, expected) = (&change.key, view.rules.expected().get(&change.key));
        let Followed { version, has_duplicate } = if change.owner.is_none() {
            with_added_jumps(view, owner, change, without_removed_jumps(view, owner, change))
        } else if view.drift.holds(key) {
            merged.push(key.clone());
            let version =
                merge(expected.map(Arc::as_ref), change, view.roster[owner].style_of(key));
            Followed { version, has_duplicate: false }
        } else {
            without_second_copies(view, owner, change)
        };
        rulings.extend(has_duplicate.then(|| duplicate(key)));
        amendments.push(Amendment::Follow(key.clone(), version));
    }
    rulings.push(Ruling::amend(reason, amendments));
    rulings.push(Ruling::amend(Reason::MergedIntoDamage, []).naming(merged));
    rulings
}

/// Expects the jumps to an owner's chains that were added to a shared chain, and no other change.
pub fn added_jumps(view: &View<'_>, owner: OwnerId, change: &Change) -> Vec<Ruling<'static>> {
    let key = &change.key;
    let followed = with_added_jumps(view, owner, change, view.rules.expected().get(key).cloned());
    let ruling =
        Ruling::amend(Reason::CouldBeOwner, [Amendment::Expect(key.clone(), followed.version)]);
    followed.has_duplicate.then(|| duplicate(key)).into_iter().chain([ruling]).collect()
}

fn duplicate(key: &Key) -> Ruling<'static> {
    Ruling::amend(Reason::DuplicateJump, []).naming(vec![key.clone()])
}

fn copies(items: &[Item], item: &Item) -> usize {
    items.iter().filter(|other| other.hash == item.hash).count()
}

/// A shared chain's guarded jumps, less those of its own that an owner removed.
fn without_removed_jumps(view: &View<'_>, owner: OwnerId, change: &Change) -> Version {
    let expected = view.rules.expected().get(&change.key)?;
    let mut guarded = expected.items.clone();
    for jump in missing_from(change.old_items(), change.new_items()) {
        if view.rules.jump_owner(&change.key, jump) == Some(owner)
            && copies(&guarded, jump) > copies(change.new_items(), jump)
            && let Some(index) = guarded.iter().rposition(|other| other.hash == jump.hash)
        {
            guarded.remove(index);
        }
    }
    Some(Arc::new(expected.with_items(guarded)))
}

fn with_added_jumps(
    view: &View<'_>,
    owner: OwnerId,
    change: &Change,
    expected: Version,
) -> Followed {
    let (key, mut has_duplicate) = (&change.key, false);
    let base_chain = change.new.as_ref().filter(|chain| chain.is_base_chain);
    // kube-proxy makes a missing chain for its jump, but not with the pinned policy.
    let pinned =
        expected.as_ref().filter(|_| view.roster.pinner(key).is_some_and(|id| id != owner));
    let Some(chain) = pinned.or(base_chain).or(expected.as_ref()) else {
        return Followed { version: None, has_duplicate };
    };
    let (guarded, live) = (items_of(expected.as_ref()), change.new_items());
    let mut added: Vec<_> = missing_from(live, change.old_items()).into_iter().cloned().collect();
    added.retain(|rule| view.rules.jump_owner(key, rule) == Some(owner));

    let all = if view.drift.holds(key) || view.schedule.fights.repaired_lately(key, view.now) {
        // kube-proxy adds a jump that it found gone, perhaps just after nfmend restored it.
        has_duplicate = added.iter().any(|it| jumps::contains(guarded, it) && copies(live, it) > 1);
        added.retain(|jump| !jumps::contains(guarded, jump));
        let goes_first = view.roster[owner].profile.jumps_first;
        jumps::merge_jumps(guarded, &added, live, |_| true, |_| goes_first)
    } else {
        // The owner's order counts, around any jumps whose loss is not its doing.
        let present = jumps::among(live, &[guarded, &added].concat());
        jumps::merge_jumps(
            &present,
            guarded,
            guarded,
            |it| !jumps::contains(&present, it),
            |_| true,
        )
    };
    Followed { version: Some(Arc::new(chain.with_items(all))), has_duplicate }
}

/// A detected owner that found its rule gone may add it just after nfmend has put it back. Only one
/// copy is expected then.
fn without_second_copies(view: &View<'_>, owner: OwnerId, change: &Change) -> Followed {
    let may_repeat = view.roster[owner].is_detected
        && view.schedule.fights.repaired_lately(&change.key, view.now);
    let Some(new) = change.new.as_ref().filter(|_| may_repeat) else {
        return Followed { version: change.new.clone(), has_duplicate: false };
    };
    let mut rules = new.items.clone();
    for added in missing_from(&new.items, change.old_items()) {
        if jumps::contains(change.old_items(), added)
            && let Some(at) = rules.iter().rposition(|rule| rule.hash == added.hash)
        {
            rules.remove(at);
        }
    }
    let has_duplicate = rules.len() < new.items.len();
    Followed { version: Some(Arc::new(new.with_items(rules))), has_duplicate }
}
