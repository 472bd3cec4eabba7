//! Whose a new object or rule is. A name alone never makes it an owner's: other programs choose
//! names like kube-proxy's, and undoing their writes would break them.

use std::sync::Arc;

use super::{Role, Roles};
use crate::guard::change::{Change, missing_from};
use crate::guard::jumps;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Effect, Ruling};
use crate::guard::view::View;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Object, items_of};
use crate::model::owner::{Style, covered};
use crate::model::reason::Reason;

/// The new objects that someone else has made under a claimed name. Tables must come first in
/// `changes`, since a table's owner decides for what is in it.
pub fn strangers(view: &View<'_>, changes: &[Change], roles: &Roles) -> Vec<Key> {
    let mut strangers = Vec::new();
    let mut foreign_tables = HashSet::default();
    for Change { key, owner, .. } in changes.iter().filter(|change| is_new(view, change)) {
        let Some(owner) = *owner else { continue };
        let table = key.scope.table_key();
        let is_owners = if key.kind != Kind::Table && view.roster.claimant(&table) == Some(owner) {
            !view.rules.is_foreign(&table) && !foreign_tables.contains(&table)
        } else {
            match roles[&owner] {
                Role::Owner => true,
                Role::Unknown => has_exact_name(view, owner, key),
                Role::Foreign => view.roster[owner].claims_all_of(key.scope.backend),
            }
        };
        if !is_owners {
            foreign_tables.extend((key.kind == Kind::Table).then_some(table));
            strangers.push(key.clone());
        }
    }
    strangers
}

pub fn disown(strangers: &[Key]) -> Ruling<'static> {
    Ruling::amend(Reason::NotTheOwners, strangers.iter().cloned().map(Amendment::Disown))
}

fn is_new(view: &View<'_>, change: &Change) -> bool {
    change.old.is_none()
        && !view.rules.expected().contains_key(&change.key)
        && !view.drift.holds(&change.key)
}

/// Whether the owner is known to give this very name.
pub fn has_exact_name(view: &View<'_>, owner: OwnerId, key: &Key) -> bool {
    let profile = &view.roster[owner].profile;
    if profile.exact_names.is_empty() || covered(&profile.exact_names, key) {
        return true;
    }
    // EdgeMesh uses the names of kube-proxy's userspace mode, beside a kube-proxy in another.
    covered(&profile.edited, key)
        && view.owners.state(owner).seen
        && !view.rules.live().keys().any(|other| profile.is_sync_marker(other))
}

/// The foreign objects that an update makes their claimants': those that an owner writes to, and
/// those that its rules lead to.
pub fn taken_over(view: &View<'_>, changes: &[Change], roles: &Roles) -> HashSet<Key> {
    let mut taken = Vec::new();
    // The change of an object that was disowned only in this update still has an owner.
    for change in changes.iter().filter(|it| it.owner.is_none() && view.rules.is_foreign(&it.key)) {
        let Some(owner) = view.roster.claimant(&change.key) else { continue };
        let is_taken = match roles[&owner] {
            Role::Owner => change.new.is_some(),
            Role::Unknown => {
                change.is_refill() && view.roster[owner].profile.is_sync_marker(&change.key)
            }
            Role::Foreign => false,
        };
        taken.extend(is_taken.then(|| change.key.clone()));
    }
    taken.extend(foreign_targets(view, changes, &taken, roles));
    with_their_tables(view, taken)
}

/// The foreign objects that an owner's changed rules lead to. After a foreign write, only
/// those that it made in the same commit count, as when an old backup is restored.
fn foreign_targets(view: &View<'_>, changes: &[Change], taken: &[Key], roles: &Roles) -> Vec<Key> {
    let created: HashSet<_> =
        changes.iter().filter(|change| change.old.is_none()).map(|it| &it.key).collect();
    let owned = changes.iter().filter(|change| view.rules.owner_of(&change.key).is_some());
    let mut waiting: Vec<_> = owned.map(|it| &it.key).chain(taken).cloned().collect();
    let mut found = HashSet::default();
    while let Some(key) = waiting.pop() {
        let Some(owner) = view.roster.claimant(&key) else { continue };
        for target in view.rules.refs(&key, items_of(view.rules.live().get(&key))) {
            if view.rules.is_foreign(&target)
                && view.roster.claimant(&target) == Some(owner)
                && (roles[&owner] != Role::Foreign
                    || created.contains(&target)
                    || view.roster.is_restore_only(owner))
                && found.insert(target.clone())
            {
                waiting.push(target);
            }
        }
    }
    found.into_iter().collect()
}

/// Adds the rest of any foreign table that holds one of `keys`.
fn with_their_tables(view: &View<'_>, keys: Vec<Key>) -> HashSet<Key> {
    let tables = keys.iter().map(|key| key.scope.table_key());
    let tables: HashSet<_> = tables.filter(|table| view.rules.is_foreign(table)).collect();
    let mut taken: HashSet<_> = keys.into_iter().collect();
    if !tables.is_empty() {
        let inside = view.rules.foreign().filter(|key| tables.contains(&key.scope.table_key()));
        taken.extend(inside.cloned());
    }
    taken
}

/// Gives the `taken` objects to their claimants, and names the `strangers` that stay foreign.
pub fn take_over(
    view: &View<'_>,
    taken: &HashSet<Key>,
    mut strangers: Vec<Key>,
) -> [Ruling<'static>; 2] {
    strangers.retain(|key| !taken.contains(key));
    [
        Ruling::amend(Reason::OwnerWrote, reclaim(view, taken)),
        Ruling::new(Reason::NotTheOwners, strangers, Effect::None),
    ]
}

/// Makes foreign objects their claimants'. The jumps to them become guarded too, because an owner
/// that finds its jump in place does not write it.
fn reclaim(view: &View<'_>, keys: &HashSet<Key>) -> Vec<Amendment> {
    if keys.is_empty() {
        return Vec::new();
    }
    let mut amendments: Vec<_> = keys.iter().cloned().map(Amendment::Reclaim).collect();
    let base_chains = view.rules.live().base_chains();
    for (key, chain) in base_chains.filter(|(key, _)| view.roster.claimant(key).is_none()) {
        let mut found = chain.items.clone();
        found
            .retain(|jump| view.rules.decoder().refs(key, jump).iter().any(|it| keys.contains(it)));
        if !found.is_empty() {
            let guarded = items_of(view.rules.expected().get(key));
            let all = jumps::merge_jumps(guarded, &found, &chain.items, |_| true, |_| true);
            amendments.push(Amendment::Expect(key.clone(), Some(Arc::new(chain.with_items(all)))));
        }
    }
    amendments
}

/// Takes over the foreign objects that `is_wanted` picks, and expects them as they are.
pub fn adopt_foreign(view: &View<'_>, is_wanted: impl Fn(OwnerId, &Key) -> bool) -> Vec<Amendment> {
    let foreign = view.rules.foreign();
    let wanted =
        foreign.filter(|key| view.roster.claimant(key).is_some_and(|id| is_wanted(id, key)));
    let taken = with_their_tables(view, wanted.cloned().collect());
    let mut amendments = reclaim(view, &taken);
    amendments.extend(taken.into_iter().map(|key| Amendment::Adopt(key, None)));
    amendments
}

/// Judges again what an unknown writer made just after an owner's start, now that it has been seen.
pub fn first_writes(view: &View<'_>, keys: &[Key]) -> Ruling<'static> {
    let taken = adopt_foreign(view, |id, key| keys.contains(key) && has_exact_name(view, id, key));
    Ruling::amend(Reason::CouldBeOwner, taken)
}

/// Gives each new rule in a built-in chain that jumps nowhere, such as Docker's masquerading, to
/// the owner that wrote it, or may have and is known to write such.
pub fn plain_rules(view: &View<'_>, changes: &[Change], roles: &Roles) -> Ruling<'static> {
    let mut candidates: Vec<_> = view.roster.iter().collect();
    candidates.retain(|(id, owner)| roles[id] != Role::Foreign && !owner.plain_rules.is_empty());
    let mut amendments = Vec::new();
    for change in changes.iter().filter(|it| it.owner.is_none()) {
        let Some(chain) = change.new.as_ref().filter(|it| it.is_base_chain) else { continue };
        let key = &change.key;
        let pinner = view.roster.pinner(key).filter(|id| roles[id] != Role::Foreign);
        if candidates.is_empty() && pinner.is_none() {
            continue;
        }
        for rule in missing_from(&chain.items, change.old_items()) {
            if view.rules.decoder().refs(key, rule).iter().any(|it| it.kind == Kind::Chain)
                || view.rules.plain_rule_owner(key, rule).is_some()
            {
                continue;
            }
            let line = show_plain_rule(view, key, chain, rule);
            let found = candidates.iter().find(|(id, owner)| {
                // A bridge can have any name. An owner that rewrites whole tables writes other
                // people's rules too.
                let wrote_it = owner.is_detected
                    && roles[id] == Role::Owner
                    && owner.profile.style == Style::Edits;
                owner.claims_on(key.scope.backend) && (wrote_it || owner.has_plain_rule(&line))
            });
            let owner = found.map(|&(id, _)| id).or(pinner);
            amendments.extend(owner.map(|id| Amendment::AssignRule(key.clone(), rule.hash, id)));
        }
    }
    Ruling::amend(Reason::OwnerWrote, amendments)
}

/// A rule in the form that `Owner::plain_rules` matches.
pub fn show_plain_rule(view: &View<'_>, key: &Key, chain: &Object, rule: &Item) -> String {
    format!("-t {} {}", key.scope.table, view.rules.decoder().show_item(key, chain, rule))
}
