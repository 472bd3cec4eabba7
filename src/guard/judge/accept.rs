//! `nfmend accept`, which makes the live state the expected one, and the way back from it.

use super::ownership::adopt_foreign;
use crate::guard::drift::DriftTracker;
use crate::guard::expected::Rulesets;
use crate::guard::expected::undo::AcceptedObject;
use crate::guard::owners::Owners;
use crate::guard::roster::{OwnerId, Roster};
use crate::guard::ruling::{Amendment, Effect, Ruling};
use crate::guard::view::View;
use crate::model::key::Key;
use crate::model::reason::Reason;

/// The drifted objects that an `accept` would take: one owner's, or all.
pub fn acceptable(roster: &Roster, drift: &DriftTracker, owner: Option<&str>) -> Vec<Key> {
    match owner {
        None => drift.keys(),
        Some(name) => roster.named(name).map(|id| drift.keys_of(id)).unwrap_or_default(),
    }
}

/// Takes the drift.
pub fn judge(view: &View<'_>, owner: Option<&str>) -> Ruling<'static> {
    let only = owner.and_then(|name| view.roster.named(name));
    let (keys, mut amendments) = (acceptable(view.roster, view.drift, owner), Vec::new());
    for key in &keys {
        let owners = view.drift.get(key).map(|drifted| drifted.owners.clone()).unwrap_or_default();
        amendments.push(Amendment::Accept { key: key.clone(), owners, only, at: view.now });
    }
    Ruling::amend(Reason::Accepted, amendments).naming(keys)
}

/// Takes what someone has added under a pinned owner's claims.
pub fn pinned_additions(view: &View<'_>, owner: Option<&str>) -> Ruling<'static> {
    let amendments = adopt_foreign(view, |id, _| {
        view.roster[id].is_pinned() && owner.is_none_or(|name| view.roster[id].name == name)
    });
    Ruling::amend(Reason::Accepted, amendments)
}

/// The objects of the last `accept` that can be expected as before. What an owner has written since
/// then stands. Only kube-proxy's earlier rules can be checked for being out of date.
pub fn undoable<'a>(
    rules: &'a Rulesets,
    owners: &'a Owners,
) -> impl Iterator<Item = &'a AcceptedObject> {
    let proxy = rules.roster().proxy();
    rules.undo_log().accepted().iter().filter(move |object| {
        object.taken == Some(rules.fingerprint(&object.key))
            && object
                .owners
                .iter()
                .all(|&id| Some(id) == proxy || !has_written_since(owners, id, object))
    })
}

fn has_written_since(owners: &Owners, id: OwnerId, object: &AcceptedObject) -> bool {
    owners.state(id).last_write.is_some_and(|written| written > object.at)
}

pub fn undo(view: &View<'_>) -> [Ruling<'static>; 2] {
    let (mut keys, mut stale) = (Vec::new(), Vec::new());
    for object in undoable(view.rules, view.owners) {
        keys.push(object.key.clone());
        if object.owners.iter().any(|&id| has_written_since(view.owners, id, object)) {
            stale.push(object.key.clone());
        }
    }
    let undo = Amendment::UndoAccept(keys.iter().cloned().collect());
    [
        Ruling::amend(Reason::AcceptUndone, [undo]).naming(keys),
        Ruling::new(Reason::MaybeStale, stale, Effect::MaybeStale),
    ]
}
