//! Owners whose objects come back after a wipe, and are otherwise left to whoever edits them.
//!
//! Such an owner's programs may be renamed or joined by helpers. Their writes are then followed as
//! targeted edits, so not knowing them does no harm.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::change::{Change, missing_from};
use super::ruleset_state::OwnerId;
use super::teardown::{is_removal, is_wipe};
use super::{Guard, jumps};
use crate::model::HashSet;
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, items_of};
use crate::model::owner::{Mode, covered};
use crate::model::reason::Reason;
use crate::model::update::{Span, Update, Writer};

/// Over a longer gap the owner may have changed its rules before they were wiped.
const MAX_UNSEEN_TIME: Duration = Duration::from_secs(3);

/// Whether the writer's tool was given one of these arguments.
fn has_word(writer: &Writer, words: &[&str]) -> bool {
    let Writer::Known(writer) = writer else { return false };
    writer.tool.cmdline.iter().flat_map(|line| line.split(' ')).any(|word| words.contains(&word))
}

impl Guard {
    pub(super) fn is_restore_only(&self, owner: OwnerId) -> bool {
        self.policy.owners[owner].mode() == Mode::RestoreOnly
    }

    /// Leaves what a wipe took as drift, and follows everything else that is not the owner's write.
    pub(super) fn judge_restore_only(
        &mut self,
        owner: OwnerId,
        own: &[&Change],
        all: &[Change],
        update: &Update,
        now: Instant,
    ) {
        let is_stale = update.span == Span::Many
            && matches!(update.writer, Writer::Unknown(_))
            && now > update.since + MAX_UNSEEN_TIME;
        let is_wiped =
            !self.is_gone(owner) && !is_stale && self.is_wipe_of(owner, own, all, update);
        let (mut lost, mut followed) = (Vec::new(), Vec::new());
        for &change in own {
            if covered(&self.policy.owners[owner].profile.admin_chains, &change.key)
                && (is_wiped || self.drift.holds(&change.key))
            {
                self.keep_admin_chain(owner, change);
            } else if is_wiped && is_removal(change) {
                lost.push(change);
            } else if change.owner.is_some() || self.concerns_jumps_of(owner, change) {
                followed.push(change);
            }
        }
        lost.retain(|change| self.rules.differs(&change.key));
        self.decide_on(Reason::Wiped, &lost);
        self.decide_on(Reason::TargetedEdit, &followed);
        if is_wiped {
            self.take_back_removals(owner, &update.writer);
        }
        self.follow_for_now(owner, &followed, &update.writer, now);
    }

    /// Whether an update took the owner's objects without regard to whose they were.
    fn is_wipe_of(&self, owner: OwnerId, own: &[&Change], all: &[Change], update: &Update) -> bool {
        let losses: Vec<_> = own.iter().copied().filter(|it| self.takes_from(owner, it)).collect();
        let Some(first) = losses.first() else { return false };
        if !first.key.is_in_table() {
            return self.is_flush_outside_tables(owner, &losses, update);
        }
        // The `-X` after a `-F`, or the next table's turn.
        let goes_on = losses.iter().any(|it| self.drift.holds(&it.key) && it.owner.is_some())
            || self.drift.owners().contains(&owner)
                && self.holdoff.incident_of(&update.writer).is_some();
        if goes_on {
            return true;
        }
        let mut unhooked = losses.iter().filter(|it| self.is_unhooked_by(owner, it));
        let Some(hook) = unhooked.find(|it| !self.is_renaming(it, all)) else { return false };
        let is_shared = hook.owner.is_none();
        // `iptables-restore` replaces a whole table, and may put everyone else's rules back as they were.
        let is_replaced = is_shared && losses.len() > 1 && self.has_nothing_left(owner, &hook.key);
        let is_flushed = is_shared
            && hook.new_items().is_empty()
            && (hook.old_items().len() > 1 || has_word(&update.writer, &["-F", "--flush"]));
        is_replaced
            || is_flushed
            || self.takes_from_others(owner, all)
            || is_shared && is_wipe(all, &self.rules.live)
    }

    pub(super) fn takes_from(&self, owner: OwnerId, change: &Change) -> bool {
        if change.owner.is_some() {
            return change.is_loss();
        }
        let lost = missing_from(change.old_items(), change.new_items());
        lost.into_iter().any(|rule| self.rules.jump_owner(&change.key, rule) == Some(owner))
    }

    /// Whether a base chain has lost all that the owner had in it. An owner that runs keeps its hooks.
    fn is_unhooked_by(&self, owner: OwnerId, change: &Change) -> bool {
        let is_owners = |rule: &Item| {
            change.owner.is_some() || self.rules.jump_owner(&change.key, rule) == Some(owner)
        };
        change.old.as_ref().is_some_and(|old| old.is_base_chain)
            && !change.new_items().iter().any(is_owners)
    }

    /// Whether a base chain now jumps to a new chain with the rules of one that it used to jump to.
    /// Cilium renames its chains to `OLD_CILIUM_*` before it builds new ones.
    fn is_renaming(&self, hook: &Change, all: &[Change]) -> bool {
        let before: HashSet<_> = self.rules.refs(&hook.key, hook.old_items()).collect();
        let after: HashSet<_> = self.rules.refs(&hook.key, hook.new_items()).collect();
        let left = all.iter().filter(|it| before.contains(&it.key) && !after.contains(&it.key));
        let created = all.iter().filter(|it| it.old.is_none() && after.contains(&it.key));
        left.filter_map(|it| it.old.as_ref()).any(|old| {
            created.clone().filter_map(|it| it.new.as_ref()).any(|new| new.same_items(old))
        })
    }

    fn has_nothing_left(&self, owner: OwnerId, in_table_of: &Key) -> bool {
        let mut chains = self.rules.live.iter().filter(|(key, _)| key.scope == in_table_of.scope);
        chains.all(|(key, chain)| match self.rules.owner_of(key) {
            Some(holder) => holder != owner || chain.items.is_empty(),
            None => {
                !chain.is_base_chain
                    || chain.items.iter().all(|it| self.rules.jump_owner(key, it) != Some(owner))
            }
        })
    }

    /// Whether someone else has lost a rule in a base chain too, or a whole table.
    fn takes_from_others(&self, owner: OwnerId, all: &[Change]) -> bool {
        let mut others = all.iter().filter(|it| it.owner != Some(owner));
        others.any(|change| match &change.old {
            Some(_) if change.key.kind == Kind::Table => change.new.is_none(),
            Some(old) if old.is_base_chain => {
                let lost = missing_from(&old.items, change.new_items());
                lost.into_iter().any(|rule| self.rules.jump_owner(&change.key, rule) != Some(owner))
            }
            _ => false,
        })
    }

    /// Routes, ip rules and ipsets are wiped when a program leaves none of the owner's.
    fn is_flush_outside_tables(&self, owner: OwnerId, losses: &[&Change], update: &Update) -> bool {
        let Some(lost) = losses.first().map(|it| &it.key) else { return false };
        let is_named = |it: &&Change| {
            let name = it.key.name.to_string();
            has_word(&update.writer, &[name.split(' ').next().unwrap_or_default()])
        };
        let is_ipset = lost.kind == Kind::Set;
        let is_by_a_program = match &update.writer {
            // The kernel has no process id, and drops the routes of a link that the owner removes.
            Writer::Known(writer) => is_ipset || writer.tool.pid != 0,
            _ => is_ipset && losses.len() > 1,
        };
        let is_alike = |(key, _): &(&Key, _)| (&key.scope, key.kind) == (&lost.scope, lost.kind);
        let mut remaining = self.rules.objects_of(owner).filter(is_alike);
        is_by_a_program
            && !losses.iter().any(is_named)
            && remaining.all(|(key, _)| items_of(self.rules.live.get(key)).is_empty())
    }

    /// Whether a change to a shared chain adds, removes or moves one of the owner's rules.
    fn concerns_jumps_of(&self, owner: OwnerId, change: &Change) -> bool {
        let guarded = items_of(self.rules.expected().get(&change.key));
        // The owner's rules, and a zero for each other guarded one.
        let outline = |rules: &[Item]| -> Vec<u64> {
            let place = |rule: &Item| match self.rules.jump_owner(&change.key, rule) {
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
    fn keep_admin_chain(&mut self, owner: OwnerId, change: &Change) {
        let Some(expected) = self.rules.expected().get(&change.key).cloned() else { return };
        let is_owners = |rule: &&Item| {
            self.policy.owners[owner].has_plain_rule(&self.show_plain_rule(
                &change.key,
                &expected,
                rule,
            ))
        };
        let mut rules = change.new_items().to_vec();
        rules.extend(
            expected
                .items
                .iter()
                .filter(is_owners)
                .filter(|it| !jumps::contains(change.new_items(), it))
                .cloned(),
        );
        let chain = change.new.as_ref().unwrap_or(&expected).with_items(rules);
        self.rules.expect(&change.key, Some(Arc::new(chain)));
    }

    /// An owner that found its rule gone may add it just after nfmend has put it back. Only one
    /// copy is expected then.
    pub(super) fn drop_second_copies(&mut self, change: &Change, now: Instant) {
        let Some(new) =
            change.new.as_ref().filter(|_| self.fights.repaired_lately(&change.key, now))
        else {
            return;
        };
        let restored: HashSet<_> = change.old_items().iter().map(|rule| rule.hash).collect();
        let mut rules = new.items.clone();
        for copy in missing_from(&new.items, change.old_items())
            .into_iter()
            .filter(|it| restored.contains(&it.hash))
        {
            if let Some(at) = rules.iter().rposition(|rule| rule.hash == copy.hash) {
                rules.remove(at);
            }
        }
        if rules.len() < new.items.len() {
            self.decide(Reason::DuplicateJump, [&change.key]);
            self.rules.expect(&change.key, Some(Arc::new(new.with_items(rules))));
        }
    }

    /// What a wipe took from an owner that has gone since is not put back.
    pub(super) fn release_if_restore_only(&mut self, owner: OwnerId, now: Instant) {
        if self.is_restore_only(owner)
            && self.is_gone(owner)
            && self.drift.owners().contains(&owner)
        {
            for key in self.drift.keys_of(owner) {
                self.rules.adopt(&key, Some(owner));
            }
            self.update_drift(None, Outcome::Accepted, now);
        }
    }
}
