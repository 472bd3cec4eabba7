//! Whether kube-proxy may have synced during missed commits, which would make a replay stale.

use super::Evidence;
use crate::guard::change::Change;
use crate::guard::expected::Rulesets;
use crate::guard::judge::unused;
use crate::guard::owners::OwnerState;
use crate::guard::ruling::{Effect, Ruling, keys_of};
use crate::guard::view::View;
use crate::model::key::{Kind, Scope};
use crate::model::object::items_of;
use crate::model::owner::{Owner, covered};
use crate::model::reason::Reason;

/// The tables that the owner cannot have synced, because a chain that every sync refills still has
/// rules with their old handles. Each comes with its place in the order of a sync.
pub(super) fn unsynced_tables(
    rules: &Rulesets,
    owner: &Owner,
    changes: &[&Change],
) -> Vec<(Scope, usize)> {
    let mut unsynced = Vec::new();
    if owner.profile.every_sync.is_empty() {
        return unsynced;
    }
    for table in rules.live().keys().filter(|key| key.kind == Kind::Table) {
        for (step, marker) in owner.profile.every_sync.iter().enumerate() {
            let Some(key) = marker.key_in(&table.scope) else { continue };
            let has_old_rules = match changes.iter().find(|change| change.key == key) {
                Some(change) => change.is_in_place(),
                None => items_of(rules.live().get(&key)).first().is_some_and(|it| it.handle != 0),
            };
            if has_old_rules {
                unsynced.push((table.scope.clone(), step));
            }
        }
    }
    unsynced
}

/// The tables whose expected state is current. kube-proxy commits `filter` before `nat`, so a sync
/// that never reached the first did not reach the second, unless it was already under way.
pub(super) fn current_tables(evidence: &Evidence<'_>, state: &OwnerState) -> Vec<Scope> {
    let mut current = Vec::new();
    for (scope, step) in &evidence.unsynced {
        current.push(scope.clone());
        if !state.is_mid_sync(scope) {
            let later = evidence.owner.profile.every_sync.iter().skip(step + 1);
            let names = later.filter_map(|marker| marker.table.as_deref());
            current.extend(names.map(|name| Scope::new(scope.backend, scope.family, name)));
        }
    }
    current
}

/// Whether someone else may have edited what was followed, where nothing would show it: in a static
/// chain such as KUBE-FORWARD or, with `doubts_all`, in any of kube-proxy's objects.
pub(super) fn may_hide_edits(
    evidence: &Evidence<'_>,
    followed: &[&Change],
    doubts_all: bool,
) -> bool {
    let profile = &evidence.owner.profile;
    if !profile.routes_services || evidence.may_clean_up {
        return false;
    }
    followed.iter().any(|change| {
        let is_rewritten = evidence.is_same_run && change.changes_items();
        doubts_all && change.owner.is_some()
            || covered(&profile.static_objects, &change.key) && (change.is_loss() || is_rewritten)
    })
}

/// Sorts the owner's new and earlier damage by whether an unseen sync may have changed it.
pub(super) fn judge(
    view: &View<'_>,
    evidence: &Evidence<'_>,
    damaged: &[&Change],
    current: &[Scope],
) -> [Ruling<'static>; 2] {
    let profile = &evidence.owner.profile;
    let mut keys = view.drift.keys();
    keys.retain(|key| view.rules.owner_of(key) == Some(evidence.id));
    keys.extend(keys_of(damaged));
    let (safe, stale) = keys.into_iter().partition(|key| {
        current.contains(&key.scope)
            || covered(&profile.static_objects, key)
            || covered(&profile.written_once, key) && view.rules.live().contains_key(key)
    });
    [
        Ruling::new(Reason::NoUnseenSync, safe, Effect::None),
        Ruling::new(Reason::MaybeStale, stale, Effect::MaybeStale),
    ]
}

/// On legacy iptables, a sync that leaves a chain such as KUBE-NODEPORTS empty shows nothing, so not
/// even a resync could clear it. Once only such chains may be stale, they are followed.
pub fn invisible_syncs(view: &View<'_>) -> Vec<Ruling<'static>> {
    let Some(proxy) = view.roster.proxy().filter(|&id| view.drift.has_maybe_stale(id)) else {
        return Vec::new();
    };
    let keys: Vec<_> = view.drift.maybe_stale().cloned().collect();
    let are_all_invisible = keys.iter().all(|key| {
        view.roster[proxy].profile.may_be_left_empty(key)
            && view.rules.live().get(key).is_some_and(|chain| chain.handle == 0)
    });
    if !are_all_invisible || !view.holds().has_nothing_to_replay() {
        return Vec::new();
    }
    let reason = Reason::MaybeEmptiedBySync;
    let [emptied, orphans] = unused::replace(view, reason, proxy, unused::as_live(view, keys));
    vec![
        emptied,
        orphans,
        Ruling::resync(reason, "someone else may have emptied one of its chains"),
    ]
}
