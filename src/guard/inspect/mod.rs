//! What a guard can tell the rest of the daemon without changing anything.

mod differences;
mod status;

use std::sync::Arc;

pub use self::differences::DriftSnapshot;
pub use self::status::status;
use super::drift::DriftTracker;
use super::expected::Rulesets;
use super::node::comparison::StoreSnapshot;
use super::owners::Owners;
use super::repair_check::UncheckedRepairs;
use crate::model::HashSet;
use crate::model::key::{Family, Key};
use crate::model::object::{Ruleset, Version, put};
use crate::model::update::Writer;

/// The expected state, less what a wipe would not bring back because its owner does not run.
pub fn protected(rules: &Rulesets, owners: &Owners) -> Ruleset {
    let mut protected = Ruleset::default();
    for (key, object) in rules.expected() {
        let version = match rules.owner_of(key) {
            Some(owner) => (!owners.is_released(owner)).then(|| object.clone()),
            None if object.is_base_chain => {
                let mut jumps = object.items.clone();
                jumps.retain(|it| {
                    rules.jump_owner(key, it).is_some_and(|id| !owners.is_released(id))
                });
                Some(Arc::new(object.with_items(jumps)))
            }
            None => None,
        };
        put(&mut protected, key, version);
    }
    protected
}

/// A store as it is to be compared with the API. Known drift is left out, since it has an incident
/// already, and so are other programs' look-alike chains.
pub fn for_api(
    rules: &Rulesets,
    drift: &DriftTracker,
    repairs: &UncheckedRepairs,
) -> StoreSnapshot {
    let mut compared = rules.live().clone();
    for key in rules.foreign() {
        compared.remove(key);
    }
    for (key, _) in drift.iter() {
        put(&mut compared, key, rules.expected().get(key).cloned());
    }
    let proxy = rules.roster().proxy();
    let has_ipv6 = proxy.is_some()
        && compared.keys().any(|it| it.scope.family == Family::Ipv6 && rules.owner_of(it) == proxy);
    StoreSnapshot {
        decoder: rules.decoder(),
        has_ipv6,
        rules: compared,
        unverified: rules.undo_log().unverified().clone(),
        lists: proxy
            .map_or_else(Vec::new, |id| rules.roster()[id].profile.rewritten_on_sync.clone()),
        repairs: repairs.clone(),
    }
}

/// kube-proxy's objects as they were before an `accept` that it has not synced over.
pub fn before_accept<'a>(
    rules: &'a Rulesets,
    owners: &Owners,
) -> impl Iterator<Item = (&'a Key, &'a Version)> + use<'a> {
    let proxy = rules.roster().proxy();
    let last_sync = proxy.and_then(|proxy| owners.state(proxy).last_sync);
    let accepted = rules.undo_log().accepted().iter().filter(move |object| {
        proxy.is_some_and(|id| object.owners.contains(&id))
            && last_sync.is_none_or(|at| at <= object.at)
    });
    accepted.map(|object| (&object.key, &object.earlier))
}

/// An owner's drifted objects whose writer is unknown, and so may be the owner.
pub fn unattributed_drift(rules: &Rulesets, drift: &DriftTracker, owner: &str) -> HashSet<Key> {
    let mut keys = rules.roster().named(owner).map(|id| drift.keys_of(id)).unwrap_or_default();
    keys.retain(|key| {
        drift.report_on(key).is_some_and(|it| matches!(it.writer, Writer::Unknown(_)))
    });
    keys.into_iter().collect()
}
