//! Tells a wipe, which takes things without regard to whose they are, from a targeted removal.

use super::Case;
use crate::guard::change::{Change, missing_from};
use crate::guard::roster::OwnerId;
use crate::guard::view::View;
use crate::model::HashSet;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Item, Ruleset, items_of};
use crate::model::update::{Span, Update, Writer};

/// Whether a commit took things without regard to whose they were: it flushed a whole table, or
/// left no table at all, as `nft flush ruleset` does. `live` is what it left.
pub fn is_wipe(all: &[Change], live: &Ruleset) -> bool {
    let is_deleted_table = |it: &&Change| it.key.kind == Kind::Table && it.new.is_none();
    let deleted: Vec<_> = all.iter().filter(is_deleted_table).collect();
    if deleted.iter().any(|table| table.owner.is_none()) || deleted.len() > 1 && live.is_empty() {
        return true;
    }
    let (entries, inner): (Vec<_>, Vec<_>) = all
        .iter()
        .filter(|it| it.key.kind == Kind::Chain && it.is_emptied())
        .partition(|it| it.new.as_ref().is_some_and(|new| new.is_base_chain));
    let is_empty = |scope: &Scope| {
        let mut chains =
            live.iter().filter(|(key, _)| key.scope == *scope && key.kind == Kind::Chain);
        chains.all(|(_, chain)| chain.items.is_empty())
    };
    !inner.is_empty() && entries.iter().any(|entry| is_empty(&entry.key.scope))
}

/// Whether an update took one owner's objects along, though it may have spared other people's.
pub fn is_wipe_of(view: &View<'_>, case: &Case<'_>) -> bool {
    let Case { id: owner, all, update, .. } = *case;
    if update.span == Span::Sweep {
        return true;
    }
    let losses: Vec<_> =
        case.own.iter().copied().filter(|it| takes_from(view, owner, it)).collect();
    let Some(first) = losses.first() else { return false };
    if !first.key.is_in_table() {
        return is_flush_outside_tables(view, owner, &losses, update);
    }
    // The `-X` after a `-F`, or the next table's turn.
    let goes_on = losses.iter().any(|it| view.drift.holds(&it.key) && it.owner.is_some())
        || view.drift.affects(owner) && view.schedule.writers.incident_of(&update.writer).is_some();
    if goes_on {
        return true;
    }
    let mut unhooked = losses.iter().filter(|it| is_unhooked_by(view, owner, it));
    let Some(hook) = unhooked.find(|it| !is_renaming(view, it, all)) else { return false };
    let is_shared = hook.owner.is_none();
    // `iptables-restore` replaces a whole table, and may put everyone else's rules back as they were.
    let is_replaced = is_shared && losses.len() > 1 && has_nothing_left(view, owner, &hook.key);
    let is_flushed = is_shared
        && hook.new_items().is_empty()
        && (hook.old_items().len() > 1 || has_word(&update.writer, &["-F", "--flush"]));
    is_replaced
        || is_flushed
        || takes_from_others(view, owner, all)
        || is_shared && is_wipe(all, view.rules.live())
}

/// Whether a change empties or deletes one of an owner's objects, or removes one of its jumps.
pub fn takes_from(view: &View<'_>, owner: OwnerId, change: &Change) -> bool {
    if change.owner.is_some() {
        return change.is_loss();
    }
    let lost = missing_from(change.old_items(), change.new_items());
    lost.into_iter().any(|rule| view.rules.jump_owner(&change.key, rule) == Some(owner))
}

/// Whether a base chain has lost all that the owner had in it. An owner that runs keeps its hooks.
fn is_unhooked_by(view: &View<'_>, owner: OwnerId, change: &Change) -> bool {
    let is_owners = |rule: &Item| {
        change.owner.is_some() || view.rules.jump_owner(&change.key, rule) == Some(owner)
    };
    change.old.as_ref().is_some_and(|old| old.is_base_chain)
        && !change.new_items().iter().any(is_owners)
}

/// Whether a base chain now jumps to a new chain with the rules of one that it used to jump to.
/// Cilium renames its chains to `OLD_CILIUM_*` before it builds new ones.
fn is_renaming(view: &View<'_>, hook: &Change, all: &[Change]) -> bool {
    let before: HashSet<_> = view.rules.refs(&hook.key, hook.old_items()).collect();
    let after: HashSet<_> = view.rules.refs(&hook.key, hook.new_items()).collect();
    let left = all.iter().filter(|it| before.contains(&it.key) && !after.contains(&it.key));
    let created = all.iter().filter(|it| it.old.is_none() && after.contains(&it.key));
    left.filter_map(|it| it.old.as_ref())
        .any(|old| created.clone().filter_map(|it| it.new.as_ref()).any(|new| new.same_items(old)))
}

fn has_nothing_left(view: &View<'_>, owner: OwnerId, in_table_of: &Key) -> bool {
    let mut chains = view.rules.live().iter().filter(|(key, _)| key.scope == in_table_of.scope);
    chains.all(|(key, chain)| match view.rules.owner_of(key) {
        Some(holder) => holder != owner || chain.items.is_empty(),
        None => {
            !chain.is_base_chain
                || chain.items.iter().all(|it| view.rules.jump_owner(key, it) != Some(owner))
        }
    })
}

/// Whether someone else has lost a rule in a base chain too, or a whole table.
fn takes_from_others(view: &View<'_>, owner: OwnerId, all: &[Change]) -> bool {
    let mut others = all.iter().filter(|it| it.owner != Some(owner));
    others.any(|change| match &change.old {
        Some(_) if change.key.kind == Kind::Table => change.new.is_none(),
        Some(old) if old.is_base_chain => {
            let lost = missing_from(&old.items, change.new_items());
            lost.into_iter().any(|rule| view.rules.jump_owner(&change.key, rule) != Some(owner))
        }
        _ => false,
    })
}

/// Routes, ip rules and ipsets are wiped when a program leaves none of the owner's.
fn is_flush_outside_tables(
    view: &View<'_>,
    owner: OwnerId,
    losses: &[&Change],
    update: &Update,
) -> bool {
    let Some(lost) = losses.first().map(|it| &it.key) else { return false };
    let is_named = |it: &&Change| {
        let name = it.key.name.to_string();
        has_word(&update.writer, &[name.split(' ').next().unwrap_or_default()])
    };
    let is_ipset = lost.kind == Kind::Set;
    let is_by_a_program = match &update.writer {
        // The kernel has no process id, and drops the routes of a link that the owner removes.
        Writer::Known(writer) => is_ipset || writer.tool.pid != 0,
        Writer::OneOf(_) => is_ipset,
        _ => is_ipset && losses.len() > 1,
    };
    let is_alike = |(key, _): &(&Key, _)| (&key.scope, key.kind) == (&lost.scope, lost.kind);
    let mut remaining = view.rules.objects_of(owner).filter(is_alike);
    is_by_a_program
        && !losses.iter().any(is_named)
        && remaining.all(|(key, _)| items_of(view.rules.live().get(key)).is_empty())
}

/// Whether the writer's tool was given one of these arguments.
fn has_word(writer: &Writer, words: &[&str]) -> bool {
    let Writer::Known(writer) = writer else { return false };
    writer.tool.cmdline.iter().flat_map(|line| line.split(' ')).any(|word| words.contains(&word))
}
