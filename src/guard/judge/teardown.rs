//! Letting an owner's rules go: after it has exited, or has moved to another back end.

use std::sync::Arc;

use super::ownership::{adopt_foreign, has_exact_name};
use super::wipe::{is_wipe, takes_from};
use super::{Case, unused};
use crate::guard::change::Change;
use crate::guard::jumps;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling, keys_of};
use crate::guard::view::View;
use crate::model::key::{Backend, Key};
use crate::model::object::{Version, items_of};
use crate::model::reason::Reason;
use crate::model::update::Writer;
use crate::model::{HashMap, HashSet};

/// Someone's removal of an owner's objects, which is followed.
pub struct Teardown<'a> {
    pub ruling: Ruling<'static>,
    pub removals: Vec<&'a Change>,
    /// The other changes, which are yet to be judged.
    pub rest: Vec<&'a Change>,
    /// The writer, if it has taken any of the owner's rules.
    pub remover: Option<u32>,
}

/// Finds a removal of an absent owner's objects. A wipe is none, since the owner may only be
/// restarting.
pub fn judge<'a>(view: &View<'_>, case: &Case<'a>) -> Option<Teardown<'a>> {
    let (id, runs) = (case.id, case.update.writer.runs());
    let program = runs.first()?.program.pid;
    if !view.owners.is_gone(id) && !is_replacing(view, case) {
        return None;
    }
    // Several steps of a removal look like a flush when one read of legacy iptables finds them.
    let is_removing = runs.iter().any(|run| view.owners.state(id).remover == Some(run.program.pid));
    // The `-X` after a wipe's `-F` deletes only chains that have drifted already.
    let follows_wipe = case.own.iter().any(|change| view.drift.holds(&change.key))
        && !view.owners.has_stood_down(id, view.now);
    if !is_removing && (follows_wipe || is_wipe(case.all, view.rules.live())) {
        return None;
    }
    let (removals, rest): (Vec<_>, _) = case.own.iter().copied().partition(|it| it.is_removal());
    let takes_rules = removals.iter().any(|Change { key, .. }| {
        let left = view.rules.adopted(key, Some(id));
        items_of(left.as_ref()).len() < items_of(view.rules.expected().get(key)).len()
    });
    let ruling = adopt(Reason::Teardown, id, keys_of(&removals));
    Some(Teardown { ruling, removals, rest, remover: takes_rules.then_some(program) })
}

/// Whether a program that does an owner's job in another way takes some of its rules away.
fn is_replacing(view: &View<'_>, case: &Case<'_>) -> bool {
    let Writer::Known(writer) = &case.update.writer else { return false };
    case.owner.profile.successors.iter().any(|name| writer.program.is(name))
        && case.own.iter().any(|it| it.key.is_in_table() && takes_from(view, case.id, it))
}

fn adopt(reason: Reason, owner: OwnerId, keys: Vec<Key>) -> Ruling<'static> {
    let amendments = keys.iter().map(|key| Amendment::Adopt(key.clone(), Some(owner)));
    Ruling::amend(reason, amendments).naming(keys)
}

/// Gives up the drift of an owner whose absence has made its expected rules worthless.
pub fn drop_drift(view: &View<'_>, owner: OwnerId) -> Ruling<'static> {
    adopt(Reason::OwnerGone, owner, view.drift.keys_of(owner))
}

/// Expects each object that was restored for an absent owner as the repair found it.
pub fn withdraw(
    view: &View<'_>,
    owner: OwnerId,
    restored: &HashMap<Key, Version>,
) -> Ruling<'static> {
    let mut amendments = Vec::new();
    for (key, found) in restored {
        let Some(expected) = view.rules.expected().get(key) else { continue };
        let is_shared = view.rules.owner_of(key).is_none();
        let present: HashSet<_> = items_of(found.as_ref()).iter().map(|it| it.hash).collect();
        let (kept, gone): (Vec<_>, Vec<_>) = expected.items.iter().cloned().partition(|item| {
            present.contains(&item.hash)
                || is_shared && view.rules.jump_owner(key, item) != Some(owner)
        });
        let stays = is_shared || found.is_some();
        let version = stays.then(|| Arc::new(expected.with_items(kept)));
        amendments.push(Amendment::Expect(key.clone(), version));
        if is_shared {
            let live = items_of(view.rules.live().get(key));
            amendments.push(Amendment::Retire(key.clone(), jumps::among(live, &gone)));
        }
    }
    Ruling::amend(Reason::RestoreWithdrawn, amendments).naming(restored.keys().cloned().collect())
}

/// Gives up an owner's objects on the back ends other than `used`, with the jumps to them.
pub fn leave_other_backends(view: &View<'_>, owner: OwnerId, used: Backend) -> Ruling<'static> {
    let (rules, profile) = (view.rules, &view.roster[owner].profile);
    let keys = rules.expected().keys().chain(view.drift.iter().map(|(key, _)| key));
    let keys = keys.filter(|key| key.scope.backend != used && profile.syncs_to(key.scope.backend));
    let left: HashSet<_> = keys.filter(|key| rules.owner_of(key) == Some(owner)).cloned().collect();
    let base_chains = rules.expected().base_chains();
    let shared = base_chains.map(|(key, _)| key).filter(|key| view.roster.claimant(key).is_none());
    let mut amendments = unused::unhook(view, shared, &left);
    for key in &left {
        amendments.push(Amendment::Expect(key.clone(), None));
        amendments.extend(rules.live().contains_key(key).then(|| Amendment::Disown(key.clone())));
    }
    // A rewrite with the same rules shows no change on legacy iptables.
    amendments.extend(adopt_foreign(view, |claimant, key| {
        claimant == owner && key.scope.backend == used && has_exact_name(view, owner, key)
    }));
    Ruling::amend(Reason::BackendLeft, amendments).naming(left.into_iter().collect())
}
