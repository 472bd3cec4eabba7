//! Owners whose objects come back after a wipe, and are otherwise left to whoever edits them.
//!
//! Such an owner's programs may be renamed or joined by helpers. Their writes are then followed as
//! targeted edits, so not knowing them does no harm. A wipe may come one object at a time, so that
//! its first steps look like such edits. They are taken back if the same process goes on to wipe.

use std::sync::Arc;
use std::time::Duration;

use super::Case;
use super::ownership::show_plain_rule;
use super::wipe::is_wipe_of;
use crate::guard::change::Change;
use crate::guard::jumps;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling, keys_of};
use crate::guard::view::View;
use crate::model::object::{Item, items_of};
use crate::model::owner::{Owner, covered};
use crate::model::reason::Reason;
use crate::model::update::{Span, Writer};

/// Over a longer gap the owner may have changed its rules before they were wiped.
const MAX_UNSEEN_TIME: Duration = Duration::from_secs(3);

/// Leaves what a wipe took as drift, and follows everything else.
pub fn judge<'a>(view: &View<'_>, case: &Case<'a>) -> Vec<Ruling<'a>> {
    let Case { id, owner, update, .. } = *case;
    let is_stale = update.span == Span::Many
        && matches!(update.writer, Writer::Unknown(_))
        && view.now > update.since + MAX_UNSEEN_TIME;
    let is_wiped = !view.owners.is_gone(id) && !is_stale && is_wipe_of(view, case);
    let (mut amendments, mut lost, mut followed) = (Vec::new(), Vec::new(), Vec::new());
    for &change in &case.own {
        if covered(&owner.profile.admin_chains, &change.key)
            && (is_wiped || view.drift.holds(&change.key))
        {
            amendments.extend(keep_admin_chain(view, owner, change));
        } else if is_wiped && change.is_removal() {
            lost.push(change);
        } else if change.owner.is_some() || concerns_jumps_of(view, id, change) {
            followed.push(change);
        }
    }
    lost.retain(|change| view.rules.differs(&change.key));
    let program = program_of(&update.writer);
    if let Some(program) = program.filter(|_| is_wiped) {
        amendments.push(Amendment::TakeBackRemovals { owner: id, program });
    }
    let mut rulings = vec![
        Ruling::amend(Reason::Wiped, amendments).naming(keys_of(&lost)),
        Ruling::follow(Reason::TargetedEdit, id, &followed),
    ];
    if let Some(program) = program.filter(|_| followed.iter().all(|it| it.is_removal())) {
        let removals = keys_of(&followed).into_iter().map(|key| {
            let before = view.rules.expected().get(&key).cloned();
            Amendment::NoteRemoval { key, owner: id, before, program, at: view.now }
        });
        rulings.push(Ruling::amend(Reason::TargetedEdit, removals));
    }
    rulings
}

fn program_of(writer: &Writer) -> Option<u32> {
    match writer {
        Writer::Known(process) if process.program.pid != 0 => Some(process.program.pid),
        _ => None,
    }
}

/// Whether a change to a shared chain adds, removes or moves one of the owner's rules.
fn concerns_jumps_of(view: &View<'_>, owner: OwnerId, change: &Change) -> bool {
    let guarded = items_of(view.rules.expected().get(&change.key));
    // The owner's rules, and a zero for each other guarded one.
    let outline = |rules: &[Item]| -> Vec<u64> {
        let place = |rule: &Item| match view.rules.jump_owner(&change.key, rule) {
            Some(holder) if holder == owner => Some(rule.hash),
            _ => jumps::contains(guarded, rule).then_some(0),
        };
        rules.iter().filter_map(place).collect()
    };
    let (mut old, mut new) = (outline(change.old_items()), outline(change.new_items()));
    if old.len() != new.len() {
        old.retain(|&hash| hash != 0);
        new.retain(|&hash| hash != 0);
    }
    old != new
}

/// A chain such as DOCKER-USER must exist for the jump to it, but holds the admin's rules. It is
/// expected as it is now, with the owner's own rule last.
fn keep_admin_chain(view: &View<'_>, owner: &Owner, change: &Change) -> Option<Amendment> {
    let (key, expected) = view.rules.expected().get_key_value(&change.key)?;
    let mut rules = change.new_items().to_vec();
    for rule in expected.items.iter().filter(|it| !jumps::contains(change.new_items(), it)) {
        if owner.has_plain_rule(&show_plain_rule(view, key, expected, rule)) {
            rules.push(rule.clone());
        }
    }
    let chain = change.new.as_ref().unwrap_or(expected).with_items(rules);
    Some(Amendment::Expect(key.clone(), Some(Arc::new(chain))))
}
