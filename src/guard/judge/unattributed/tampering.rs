//! What a running owner never does to itself, and so is drift whoever wrote it.

use super::{ChangeClass, Evidence, lists};
use crate::guard::change::Change;
use crate::guard::expected::Rulesets;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::owner::{Style, covered};
use crate::model::reason::Reason;

/// What one change shows by itself. `strays` is from `stray_objects`.
pub fn classify(
    rules: &Rulesets,
    evidence: &Evidence<'_>,
    change: &Change,
    strays: &HashSet<&Key>,
) -> ChangeClass {
    if strays.contains(&change.key) {
        return ChangeClass::Tampering(Reason::StrayObject);
    }
    if change.key.kind == Kind::Setting {
        if change.is_loss() && evidence.has_been_seen {
            return ChangeClass::Tampering(Reason::StaticObjectChanged);
        }
        return ChangeClass::Plausible;
    }
    if evidence.may_clean_up || change.old.is_none() {
        return ChangeClass::Plausible;
    }
    if let Some(reason) = tampering(evidence, change) {
        return ChangeClass::Tampering(reason);
    }
    if change.owner.is_some() && change.is_loss() && !is_emptied_by_sync(evidence, change)
        || lists::map_strands_chains(rules, evidence, change)
    {
        return ChangeClass::Loss;
    }
    ChangeClass::Plausible
}

fn tampering(evidence: &Evidence<'_>, change: &Change) -> Option<Reason> {
    let (owner, key) = (evidence.owner, &change.key);
    if change.owner.is_none() {
        // A declared owner may be a script that removes and adds its own jumps.
        let is_certain = owner.profile.direct || evidence.is_indiscriminate;
        return is_certain.then_some(Reason::JumpChanged);
    }
    if owner.style_of(key) == Style::Rewrites {
        // kube-proxy flushes and refills a chain; it never edits one rule.
        if change.is_in_place() {
            return Some(Reason::EditedInPlace);
        }
        if evidence.unsynced.iter().any(|(table, _)| *table == key.scope) {
            return Some(Reason::ChangedWithoutSync);
        }
    }
    if covered(&owner.profile.static_objects, key) && harms_static_object(evidence, change) {
        return Some(Reason::StaticObjectChanged);
    }
    None
}

/// Only an upgrade of kube-proxy gives a chain such as KUBE-FORWARD other attributes, and nothing
/// takes its rules away.
fn harms_static_object(evidence: &Evidence<'_>, change: &Change) -> bool {
    change.changes_attrs() && (change.keeps_handle() || evidence.is_same_run)
        || change.is_in_place() && !change.removed().is_empty()
        || change.is_loss() && !is_emptied_by_sync(evidence, change)
}

/// KUBE-NODEPORTS is empty after a sync that finds no node port.
fn is_emptied_by_sync(evidence: &Evidence<'_>, change: &Change) -> bool {
    let profile = &evidence.owner.profile;
    change.new.is_some()
        && covered(&profile.rewritten_on_sync, &change.key)
        && evidence.changes.iter().any(|other| {
            other.key.scope == change.key.scope
                && other.is_refill()
                && profile.is_sync_marker(&other.key)
        })
}

/// New objects of sorts that kube-proxy makes only at its start, or never: base chains, unused
/// sets, and old chains under a new name.
pub fn stray_objects<'a>(rules: &Rulesets, evidence: &Evidence<'a>) -> HashSet<&'a Key> {
    let changes = evidence.changes;
    let new: Vec<_> =
        changes.iter().filter(|it| is_new_in_old_table(rules, evidence, it)).collect();
    if new.is_empty() || !evidence.is_same_run {
        return HashSet::default();
    }
    let used: HashSet<_> =
        changes.iter().flat_map(|it| rules.refs(&it.key, it.new_items())).collect();
    let mut old_handles = HashSet::default();
    for change in changes.iter().filter(|it| it.key.kind == Kind::Chain && !it.reborn) {
        if let Some(old) = change.old.as_ref().filter(|old| old.handle != 0) {
            old_handles.insert((&change.key.scope, old.handle));
        }
    }
    let mut strays = HashSet::default();
    for Change { key, new, .. } in new {
        let Some(object) = new else { continue };
        let is_stray = match key.kind {
            Kind::Chain => {
                object.is_base_chain || old_handles.contains(&(&key.scope, object.handle))
            }
            _ => !used.contains(key),
        };
        if is_stray {
            strays.insert(key);
        }
    }
    strays
}

fn is_new_in_old_table(rules: &Rulesets, evidence: &Evidence<'_>, change: &Change) -> bool {
    let (profile, expected, key) = (&evidence.owner.profile, rules.expected(), &change.key);
    let markers = profile.every_sync.iter().chain(&profile.full_sync);
    let mut markers = markers.filter_map(|marker| marker.key_in(&key.scope));
    change.old.is_none()
        && change.owner.is_some()
        && !expected.contains_key(key)
        && !covered(&profile.static_objects, key)
        && !covered(&profile.rewritten_on_sync, key)
        && markers.any(|marker| expected.contains_key(&marker))
}
