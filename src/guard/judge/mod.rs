//! Every decision about what is expected. A judge reads a `View` and returns rulings; it changes
//! nothing. So whether nfmend can undo an owner's write is settled in this folder.
//!
//! The judges of an update, in the order in which they are asked:
//!
//! | judge | question |
//! | --- | --- |
//! | `ownership` | Whose is each new object and rule? |
//! | `reencoded` | Do the rules only have other bytes? |
//! | `restore_only` | For such an owner: is this a wipe? |
//! | `teardown` | Is someone removing the rules of an owner that has gone? |
//! | `strict` | The writer is known: is it the owner? |
//! | `unattributed` | The writer is unknown: could the owner have done this? |
//! | `follow`, `unused` | What does a write that is followed mean, if its objects are damaged? |
//! | `faults` | Did the expected version break Services anyway? |
//!
//! `api`, `accept` and `departed` rule on the Kubernetes API's word, an operator's, and pods that
//! have gone.

pub mod accept;
pub mod api;
pub mod departed;
pub mod faults;
pub mod follow;
mod merge;
pub mod ownership;
pub mod reencoded;
pub mod restore_only;
pub mod strict;
pub mod teardown;
pub mod unattributed;
pub mod unused;
mod wipe;

use std::collections::BTreeMap;

use super::change::Change;
use super::drift::DriftTracker;
use super::roster::{OwnerId, Roster};
use super::view::View;
use crate::model::owner::Owner;
use crate::model::update::{Update, Writer};

/// What a writer is to one owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Owner,
    Foreign,
    Unknown,
}

pub type Roles = BTreeMap<OwnerId, Role>;

/// One update, as it concerns one owner.
#[derive(Clone)]
pub struct Case<'a> {
    pub id: OwnerId,
    pub owner: &'a Owner,
    pub role: Role,
    /// The changes to the owner's objects, and to shared chains with its jumps.
    pub own: Vec<&'a Change>,
    pub all: &'a [Change],
    pub update: &'a Update,
}

/// What a writer is to each owner.
pub fn roles(view: &View<'_>, writer: &Writer) -> Roles {
    view.roster.ids().iter().map(|&id| (id, role(view, id, writer))).collect()
}

fn role(view: &View<'_>, id: OwnerId, writer: &Writer) -> Role {
    let (owner, state) = (&view.roster[id], view.owners.state(id));
    match writer {
        Writer::Nfmend => Role::Foreign,
        Writer::Unknown(_) if view.rules.is_initial_read() => Role::Unknown,
        _ if owner.is_pinned() => {
            let is_set_up = view.rules.totals().has_objects(id) && !state.is_setting_up(view.now);
            if is_set_up { Role::Foreign } else { Role::Owner }
        }
        Writer::Unknown(_) => Role::Unknown,
        Writer::Known(process) if owner.wrote(process) => Role::Owner,
        // It may be the owner under a name that nfmend does not know.
        _ if owner.profile.resident && !state.seen && !view.roster.is_restore_only(id) => {
            Role::Unknown
        }
        _ => Role::Foreign,
    }
}

/// Splits an update into one case for each owner whom it concerns.
pub fn cases<'a>(
    roster: &'a Roster,
    drift: &DriftTracker,
    mut by_owner: BTreeMap<OwnerId, Vec<&'a Change>>,
    roles: &Roles,
    all: &'a [Change],
    update: &'a Update,
) -> Vec<Case<'a>> {
    // Unseen writes matter to what was already damaged, though nothing shows.
    if matches!(update.writer, Writer::Unknown(_)) {
        for owner in drift.owners() {
            by_owner.entry(owner).or_default();
        }
    }
    let cases = by_owner.into_iter();
    cases
        .map(|(id, own)| Case { id, owner: &roster[id], role: roles[&id], own, all, update })
        .collect()
}

/// For each owner, a chain, set or table that the writer has left drifted, so that the repair must
/// wait for it. A repair of anything else, such as a route, cannot make its next command fail.
pub fn damage_to_wait_for<'a>(
    drift: &DriftTracker,
    cases: &[Case<'a>],
    is_new_drift: bool,
) -> Vec<&'a Change> {
    let mut damage = Vec::new();
    for Case { role, own, .. } in cases {
        // kube-proxy's unattributed syncs touch drifted objects too, and must not prolong the wait.
        let may_be_sync =
            *role == Role::Unknown && !is_new_drift && !own.iter().all(|it| it.is_loss());
        if *role == Role::Owner || may_be_sync {
            continue;
        }
        // A flush that is followed as a tear-down leaves no drift of its own, but the repair of
        // earlier damage would still put jumps back before the script's `-X`.
        let awaits_any_loss = *role == Role::Foreign && !drift.is_empty();
        let mut in_tables = own.iter().copied().filter(|it| it.key.is_in_table());
        damage.extend(in_tables.find(|it| drift.holds(&it.key) || awaits_any_loss && it.is_loss()));
    }
    damage
}
