//! Judges a change whose writer is unknown, by what a running owner never does to itself.
//!
//! `tampering` finds what the owner cannot have done, and `losses` sorts what was emptied or
//! deleted. Whatever the owner could have done is followed, for the API to confirm or contradict.
//! `staleness` then decides whether the expected state is still safe to replay.

mod losses;
mod staleness;
mod tampering;

use std::collections::BTreeMap;
use std::time::Instant;

use super::Guard;
use super::change::{Change, missing_from};
use super::ruleset_state::{OwnerId, RulesetState};
use crate::model::key::{Key, Kind, Scope};
use crate::model::owner::{Owner, Style, covered};
use crate::model::reason::Reason;
use crate::model::update::{Span, Update};

/// What one change shows by itself.
enum ChangeClass {
    /// The owner may have done it.
    Plausible,
    Tampering(Reason),
    /// An object or all its items went, which is damage only if it is still needed.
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

impl Guard {
    /// Moves the expected state as far as the evidence allows. Returns the damaged objects whose
    /// expected version may be stale.
    pub(super) fn classify_unattributed(
        &mut self,
        id: OwnerId,
        changes: &[&Change],
        all: &[Change],
        update: &Update,
        now: Instant,
    ) -> Vec<Key> {
        let owners = self.policy.owners.clone();
        let (owner, state) = (&owners[id], &self.owner_states[id]);
        if owner.is_pinned() {
            self.pin_new_objects(id, changes, now);
            return Vec::new();
        }
        let evidence = Evidence {
            id,
            owner,
            changes,
            span: update.span,
            is_indiscriminate: is_indiscriminate(&self.rules, id, owner, changes, all),
            is_same_run: state.is_same_run(update.since),
            may_clean_up: owner.profile.resident && state.may_clean_up(now),
            has_been_seen: state.seen,
            unsynced: staleness::unsynced_tables(&self.rules, owner, changes),
        };
        let current = staleness::current_tables(&evidence, state);
        let strays = tampering::stray_objects(&self.rules, &evidence);

        let (mut plausible, mut lost) = (Vec::new(), Vec::new());
        let mut tampered: BTreeMap<Reason, Vec<&Change>> = BTreeMap::new();
        for &change in changes {
            match tampering::classify(&evidence, change, &strays) {
                ChangeClass::Plausible => plausible.push(change),
                ChangeClass::Loss => lost.push(change),
                ChangeClass::Tampering(reason) => tampered.entry(reason).or_default().push(change),
            }
        }
        for change in tampered.values().flatten().filter(|change| change.owner.is_none()) {
            self.follow_added_jumps(id, change, now);
        }
        self.follow_unverified(id, &plausible, now);
        for (&reason, changes) in &mut tampered {
            changes.retain(|change| harms_owner(&self.rules, id, change));
            self.decide_on(reason, changes);
        }
        let is_tampered = tampered.values().any(|changes| !changes.is_empty());
        let (damaged, dropped) = losses::split(&self.rules, &evidence, lost, is_tampered);
        self.decide_on(Reason::LostWhileNeeded, &damaged);
        self.follow_unverified(id, &dropped, now);

        if update.span == Span::One || owner.profile.style == Style::Edits {
            self.decide_on(Reason::NoUnseenSync, &damaged);
            return Vec::new();
        }
        // Certain damage casts doubt on the rest, unless the API will check that.
        if staleness::may_hide_edits(&evidence, &plausible, is_tampered && !self.policy.has_api) {
            self.decide_on(Reason::MayHideEdits, &plausible);
            self.request_resync("someone else may have edited what it wrote");
        }
        self.find_maybe_stale(&evidence, &damaged, &current)
    }

    /// Expects what a new claim on pinned objects finds.
    fn pin_new_objects(&mut self, owner: OwnerId, changes: &[&Change], now: Instant) {
        for change in changes.iter().filter(|change| change.old.is_none()) {
            if !self.rules.expected().contains_key(&change.key) || change.owner.is_none() {
                self.follow(owner, &[change], now);
            }
        }
    }
}

/// The owner, if any, of each rule that a shared chain lost.
fn owners_of_lost_rules(rules: &RulesetState, change: &Change) -> Vec<Option<OwnerId>> {
    let lost = missing_from(change.old_items(), change.new_items());
    lost.into_iter().map(|rule| rules.jump_owner(&change.key, rule)).collect()
}

/// A shared chain that lost only other people's rules says nothing about this owner.
fn harms_owner(rules: &RulesetState, owner: OwnerId, change: &Change) -> bool {
    change.owner.is_some()
        || change.new.is_none()
        || owners_of_lost_rules(rules, change).contains(&Some(owner))
}

fn harms_others(rules: &RulesetState, owner: OwnerId, change: &Change) -> bool {
    match change.owner {
        Some(other) => other != owner && change.is_loss(),
        None if change.new.is_none() => true,
        None => owners_of_lost_rules(rules, change).iter().any(|&other| other != Some(owner)),
    }
}

fn is_indiscriminate(
    rules: &RulesetState,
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
