//! Judges a change whose writer is unknown, by what a running owner never does to itself.
//!
//! `tampering` finds what the owner cannot have done, and `losses` sorts what was emptied or
//! deleted. Whatever the owner could have done is followed, for the API to confirm or contradict.
//! `staleness` then decides whether the expected state is still safe to replay.

mod lists;
mod losses;
pub mod staleness;
mod tampering;

use std::collections::BTreeMap;

use super::{Case, follow};
use crate::guard::change::{Change, missing_from};
use crate::guard::expected::Rulesets;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling, keys_of};
use crate::guard::view::View;
use crate::model::key::{Kind, Scope};
use crate::model::owner::{Owner, Style, covered};
use crate::model::reason::Reason;
use crate::model::update::Span;

/// What one change shows by itself.
enum ChangeClass {
    /// The owner may have done it.
    Plausible,
    Tampering(Reason),
    /// An object, all its items or a way to a chain went, which is damage only if it is still needed.
    Loss,
}

/// What the whole of an update says about one owner.
struct Evidence<'a> {
    id: OwnerId,
    owner: &'a Owner,
    /// The changes to the owner's objects, and to shared chains with its jumps.
    changes: &'a [&'a Change],
    span: Span,
    /// It took other people's objects or static ones too, as a flush does and an owner does not.
    is_indiscriminate: bool,
    /// One process of the owner has run all the while, so no upgrade explains a new layout.
    is_same_run: bool,
    /// The owner is stopped or starting, and may be removing its own rules.
    may_clean_up: bool,
    has_been_seen: bool,
    /// The tables that the owner cannot have synced, each with its place in the order of a sync.
    unsynced: Vec<(Scope, usize)>,
}

/// What is left to judge once the plausible changes have been followed. Whether a lost object is
/// still needed depends on them.
pub struct Remainder<'a> {
    evidence: Evidence<'a>,
    lost: Vec<&'a Change>,
    plausible: Vec<&'a Change>,
    is_tampered: bool,
    /// The tables whose expected state is current.
    current: Vec<Scope>,
}

/// Rules on the changes that speak for themselves.
pub fn judge<'a>(view: &View<'_>, case: &'a Case<'a>) -> (Vec<Ruling<'a>>, Remainder<'a>) {
    let (Case { id, owner, update, .. }, state) = (case, view.owners.state(case.id));
    let evidence = Evidence {
        id: *id,
        owner,
        changes: &case.own,
        span: update.span,
        is_indiscriminate: is_indiscriminate(view.rules, *id, owner, &case.own, case.all),
        is_same_run: state.is_same_run(update.since),
        may_clean_up: owner.profile.resident && state.may_clean_up(view.now),
        has_been_seen: state.seen,
        unsynced: staleness::unsynced_tables(view.rules, owner, &case.own),
    };
    let strays = tampering::stray_objects(view.rules, &evidence);
    let (mut plausible, mut lost) = (Vec::new(), Vec::new());
    let mut tampered: BTreeMap<Reason, Vec<&Change>> = BTreeMap::new();
    for &change in &case.own {
        match tampering::classify(view.rules, &evidence, change, &strays) {
            ChangeClass::Plausible => plausible.push(change),
            ChangeClass::Loss => lost.push(change),
            ChangeClass::Tampering(reason) => tampered.entry(reason).or_default().push(change),
        }
    }
    let shared = tampered.values().flatten().filter(|change| change.owner.is_none());
    let mut rulings: Vec<Ruling<'a>> =
        shared.flat_map(|it| follow::added_jumps(view, *id, it)).collect();
    rulings.extend(follow_unverified(view, *id, &plausible));
    for (&reason, changes) in &mut tampered {
        changes.retain(|change| harms_owner(view.rules, *id, change));
        rulings.push(Ruling::stand(reason, changes));
    }
    let is_tampered = tampered.values().any(|changes| !changes.is_empty());
    let current = staleness::current_tables(&evidence, state);
    (rulings, Remainder { evidence, lost, plausible, is_tampered, current })
}

/// Rules on what was emptied or deleted, and on whether the damage is safe to replay.
pub fn judge_remainder<'a>(view: &View<'_>, remainder: Remainder<'a>) -> Vec<Ruling<'a>> {
    let Remainder { evidence, lost, plausible, is_tampered, current } = remainder;
    let (damaged, dropped) = losses::split(view.rules, &evidence, lost, is_tampered);
    let mut rulings = vec![Ruling::stand(Reason::LostWhileNeeded, &damaged)];
    rulings.extend(follow_unverified(view, evidence.id, &dropped));
    if evidence.span != Span::Many || evidence.owner.profile.style == Style::Edits {
        rulings.push(Ruling::stand(Reason::NoUnseenSync, &damaged));
        return rulings;
    }
    // Signs of damage cast doubt on the rest, unless the API will check that.
    let is_suspect = !view.has_api
        && (is_tampered
            || plausible.iter().any(|it| lists::may_strand_chains(view.rules, &evidence, it)));
    if staleness::may_hide_edits(&evidence, &plausible, is_suspect) {
        let why = "someone else may have edited what it wrote";
        rulings.push(Ruling::resync(Reason::MayHideEdits, why).naming(keys_of(&plausible)));
    }
    rulings.extend(staleness::judge(view, &evidence, &damaged, &current));
    rulings
}

/// Expects what a new claim on pinned objects finds.
pub fn pin_new_objects<'a>(view: &View<'_>, case: &Case<'a>) -> Ruling<'a> {
    let mut new = case.own.clone();
    new.retain(|it| {
        it.old.is_none() && (it.owner.is_none() || !view.rules.expected().contains_key(&it.key))
    });
    Ruling::follow(Reason::CouldBeOwner, case.id, &new)
}

/// Follows changes that may not be the owner's, and remembers the way back where the API can tell.
fn follow_unverified<'a>(
    view: &View<'_>,
    owner: OwnerId,
    changes: &[&'a Change],
) -> [Ruling<'a>; 2] {
    let can_verify = view.has_api
        && view.roster.proxy() == Some(owner)
        && view.rules.totals().has_objects(owner);
    let mut notes = Vec::new();
    for Change { key, .. } in changes.iter().filter(|it| can_verify && it.owner.is_some()) {
        let before = match view.rules.undo_log().unverified().get(key) {
            Some(change) => change.earlier.clone(),
            None => view.rules.expected().get(key).cloned(),
        };
        notes.push(Amendment::NoteUnverified { key: key.clone(), before, at: view.now });
    }
    [
        Ruling::follow(Reason::CouldBeOwner, owner, changes),
        Ruling::amend(Reason::CouldBeOwner, notes),
    ]
}

/// The owner, if any, of each rule that a shared chain lost.
fn owners_of_lost_rules(rules: &Rulesets, change: &Change) -> Vec<Option<OwnerId>> {
    let lost = missing_from(change.old_items(), change.new_items());
    lost.into_iter().map(|rule| rules.jump_owner(&change.key, rule)).collect()
}

/// A shared chain that lost only other people's rules says nothing about this owner.
fn harms_owner(rules: &Rulesets, owner: OwnerId, change: &Change) -> bool {
    change.owner.is_some()
        || change.new.is_none()
        || owners_of_lost_rules(rules, change).contains(&Some(owner))
}

fn harms_others(rules: &Rulesets, owner: OwnerId, change: &Change) -> bool {
    match change.owner {
        Some(other) => other != owner && change.is_loss(),
        None if change.new.is_none() => true,
        None => owners_of_lost_rules(rules, change).iter().any(|&other| other != Some(owner)),
    }
}

fn is_indiscriminate(
    rules: &Rulesets,
    id: OwnerId,
    owner: &Owner,
    own: &[&Change],
    all: &[Change],
) -> bool {
    // An owner that tears down its chains removes the jumps to them in a step of its own.
    let flushes_all = own.len() > 1
        && own.iter().all(|change| change.is_emptied())
        && own.iter().any(|change| change.owner.is_none());
    flushes_all
        || own.iter().any(|it| it.is_loss() && covered(&owner.profile.static_objects, &it.key))
        || all.iter().any(|it| it.key.kind != Kind::Set && harms_others(rules, id, it))
}
