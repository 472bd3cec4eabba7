//! What an owner no longer wants, or wants after all, where damage hid that from its write's events.

use std::sync::Arc;

use crate::guard::change::Change;
use crate::guard::jumps;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling};
use crate::guard::view::View;
use crate::model::HashSet;
use crate::model::graph::Graph;
use crate::model::key::{Key, Scope};
use crate::model::object::{Ruleset, Version, put};
use crate::model::owner::covered;
use crate::model::reason::Reason;

/// If a flush already emptied KUBE-NODEPORTS, a sync that leaves it empty shows no event. So after
/// a sync of these tables, what such a chain lacks is not wanted.
pub fn emptied_by_sync(view: &View<'_>, owner: OwnerId, synced: &[Scope]) -> Ruling<'static> {
    let mut keys = view.drift.keys();
    // A sync creates them all, so one that is missing was deleted after it.
    keys.retain(|key| {
        synced.contains(&key.scope)
            && covered(&view.roster[owner].profile.rewritten_on_sync, key)
            && view.rules.live().contains_key(key)
            && view.rules.differs(key)
    });
    Ruling::expect(Reason::DroppedByOwner, as_live(view, keys))
}

/// The live versions of these objects.
pub fn as_live(view: &View<'_>, keys: Vec<Key>) -> Vec<(Key, Version)> {
    keys.into_iter().map(|key| (key.clone(), view.rules.live().get(&key).cloned())).collect()
}

/// Creating a chain that someone else has already created shows no event, but a jump to it does.
pub fn used_after_all(view: &View<'_>, owner: OwnerId, changes: &[&Change]) -> Ruling<'static> {
    let mut used = view.rules.targets(changes.iter().map(|change| &change.key));
    used.retain(|key| {
        !view.rules.expected().contains_key(key) && view.rules.owner_of(key) == Some(owner)
    });
    Ruling::amend(Reason::MergedIntoDamage, used.into_iter().map(|key| Amendment::Adopt(key, None)))
}

/// A chain can only be deleted once nothing jumps to it. If damage removed those jumps first, their
/// removal by the owner showed no event.
pub fn jumps_to_deleted(view: &View<'_>, changes: &[&Change]) -> Ruling<'static> {
    let deleted = changes.iter().filter(|change| change.new.is_none() && change.owner.is_some());
    let deleted: HashSet<_> = deleted.map(|change| change.key.clone()).collect();
    let drifted = view.drift.iter().map(|(key, _)| key);
    Ruling::amend(Reason::DroppedByOwner, unhook(view, drifted, &deleted))
}

/// Stops expecting the items of these objects that lead to one of `targets`.
pub fn unhook<'a>(
    view: &View<'_>,
    keys: impl Iterator<Item = &'a Key>,
    targets: &HashSet<Key>,
) -> Vec<Amendment> {
    let mut amendments = Vec::new();
    for key in keys.take_while(|_| !targets.is_empty()) {
        let Some(object) = view.rules.expected().get(key) else { continue };
        let mut kept = object.items.clone();
        kept.retain(|item| {
            !view.rules.decoder().refs(key, item).iter().any(|it| targets.contains(it))
        });
        if kept.len() < object.items.len() {
            amendments
                .push(Amendment::Expect(key.clone(), Some(Arc::new(object.with_items(kept)))));
        }
    }
    amendments
}

/// If a flush already removed a KUBE-SEP chain, kube-proxy sends no delete for it. So when it drops
/// the last jump to a drifted chain, that chain's missing rules are no longer expected. `released`
/// has lost a reference on the way to `expected`.
pub fn drop_orphans(
    view: &View<'_>,
    expected: &Ruleset,
    owner: OwnerId,
    released: Vec<Key>,
) -> Ruling<'static> {
    let (mut keys, mut amendments) = (orphans(view, expected, owner, released), Vec::new());
    keys.retain(|key| view.drift.holds(key));
    for (key, object) in keys.iter().filter_map(|key| expected.get_key_value(key)) {
        let live = view.rules.live().get(key);
        let left = live.map(|live| object.with_items(jumps::among(&live.items, &object.items)));
        amendments.push(Amendment::Expect(key.clone(), left.map(Arc::new)));
    }
    Ruling::amend(Reason::DroppedByOwner, amendments).naming(keys)
}

/// Those of `released` that nothing in `rules` refers to, and what only they refer to.
pub fn orphans(view: &View<'_>, rules: &Ruleset, owner: OwnerId, released: Vec<Key>) -> Vec<Key> {
    let static_objects = &view.roster[owner].profile.static_objects;
    Graph { decoder: view.rules.decoder(), rules }.orphans(released, |key| {
        view.rules.owner_of(key) == Some(owner) && !covered(static_objects, key)
    })
}

/// The expected state as it would be with these versions.
pub fn amended(view: &View<'_>, versions: &[(Key, Version)]) -> Ruleset {
    let mut rules = view.rules.expected().clone();
    for (key, version) in versions {
        put(&mut rules, key, version.clone());
    }
    rules
}

/// Expects new versions of an owner's objects, and gives up the damage that only the old ones
/// led to.
pub fn replace(
    view: &View<'_>,
    reason: Reason,
    owner: OwnerId,
    versions: Vec<(Key, Version)>,
) -> [Ruling<'static>; 2] {
    let released = view.rules.targets(versions.iter().map(|(key, _)| key));
    let orphans = drop_orphans(view, &amended(view, &versions), owner, released);
    [Ruling::expect(reason, versions), orphans]
}
