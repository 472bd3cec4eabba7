//! What the guard knows of chains that owners share with other programs, and of rules that were
//! written again in another encoding.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::jumps;
use super::ruleset_state::RulesetState;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, items_of};

/// How long after a repair a firewall may take to bring its own rules back.
const RELOAD_TIME: Duration = Duration::from_secs(300);
const MAX_LOST_PREDECESSORS: usize = 1024;

/// A foreign rule that stood ahead of a guarded jump, and went with the same damage.
#[derive(Clone)]
pub struct LostPredecessor {
    rule: Item,
    /// The fingerprint of the first jump behind it.
    jump: u64,
    until: Instant,
}

impl RulesetState {
    /// Notes which foreign rules ahead of the jumps are missing, when the jumps are back.
    pub(super) fn note_lost_predecessors(&mut self, key: &Key, now: Instant) {
        let mut lost = self.lost_predecessors.remove(key).unwrap_or_default();
        let was_damaged = self.unhooked.remove(key);
        let (live, guarded) = (items_of(self.live.get(key)), items_of(self.expected().get(key)));
        let layout = if was_damaged { items_of(self.layouts.get(key)) } else { &[] };
        let mut next_jump = None;
        for rule in layout.iter().rev() {
            if jumps::contains(guarded, rule) {
                next_jump = Some(rule.hash);
            } else if let Some(jump) = next_jump
                && self.jump_owner(key, rule).is_none()
                && !jumps::contains(live, rule)
            {
                lost.push(LostPredecessor { rule: rule.clone(), jump, until: now + RELOAD_TIME });
            }
        }
        lost.retain(|it| {
            !jumps::contains(live, &it.rule) && guarded.iter().any(|j| j.hash == it.jump)
        });
        lost.truncate(MAX_LOST_PREDECESSORS);
        if !lost.is_empty() {
            self.lost_predecessors.insert(key.clone(), lost);
        }
    }

    pub(super) fn expire_lost_predecessors(&mut self, now: Instant) {
        self.lost_predecessors.retain(|_, lost| {
            lost.retain(|it| now < it.until);
            !lost.is_empty()
        });
    }

    /// The jumps that stand ahead of a returned foreign rule which used to precede them.
    pub(super) fn overtaking_jumps(&self, key: &Key) -> Vec<Item> {
        let (live, guarded) = (items_of(self.live.get(key)), items_of(self.expected().get(key)));
        let place = |hash: u64| live.iter().position(|item| item.hash == hash);
        let mut overtaking = Vec::new();
        for lost in self.lost_predecessors.get(key).into_iter().flatten() {
            let Some(returned) = place(lost.rule.hash) else { continue };
            let behind = guarded.iter().skip_while(|jump| jump.hash != lost.jump);
            overtaking.extend(
                behind.filter(|it| place(it.hash).is_some_and(|at| at < returned)).cloned(),
            );
        }
        overtaking
    }

    /// Whether every jump is there, and only has to go behind a returned rule again.
    pub(super) fn is_only_overtaken(&self, key: &Key) -> bool {
        if !self.lost_predecessors.contains_key(key) {
            return false;
        }
        let (live, expected) = (self.guarded_live(key), self.expected().get(key));
        live.zip(expected).is_some_and(|(live, expected)| live.same_items(expected))
    }

    /// A shared chain as it last was in sync, with the lost foreign rules in their old places.
    pub(super) fn layout(&self, key: &Key) -> Vec<Item> {
        let mut layout = items_of(self.layouts.get(key)).to_vec();
        for lost in self.lost_predecessors.get(key).into_iter().flatten().rev() {
            if let Some(place) = layout.iter().position(|item| item.hash == lost.jump) {
                layout.insert(place, lost.rule.clone());
            }
        }
        layout
    }

    /// Expects the live encoding of rules that mean what was expected. kube-router saves and
    /// restores whole tables, perhaps with another version of iptables than kube-proxy's. Returns
    /// whether there were any.
    pub(super) fn adopt_reencoded(&mut self, key: &Key) -> bool {
        let (Some(live), Some(expected)) = (self.live.get(key), self.expected().get(key)) else {
            return false;
        };
        if key.kind != Kind::Chain || live.items.is_empty() {
            return false;
        }
        let is_same = |one: &Item, other: &Item| {
            one.hash == other.hash || self.decoder.same_meaning(key, one, other)
        };
        let items = if self.owner_of(key).is_some() {
            let mut pairs = live.items.iter().zip(&expected.items);
            if live.items.len() != expected.items.len() || !pairs.all(|(a, b)| is_same(a, b)) {
                return false;
            }
            live.items.clone()
        } else {
            let twin = |jump: &Item| {
                let mut rules = live.items.iter();
                let exact = rules.clone().find(|rule| rule.hash == jump.hash);
                exact.or_else(|| rules.find(|rule| is_same(rule, jump))).unwrap_or(jump).clone()
            };
            expected.items.iter().map(twin).collect()
        };
        let (expected, reencoded) = (expected.clone(), expected.with_items(items));
        let is_new = !reencoded.same_items(&expected);
        if is_new {
            if let Some(owners) = self.plain_rules.get_mut(key) {
                for (old, new) in expected.items.iter().zip(&reencoded.items) {
                    owners.extend(owners.get(&old.hash).map(|&owner| (new.hash, owner)));
                }
            }
            self.expect(key, Some(Arc::new(reencoded)));
        }
        is_new
    }

    /// Gives owned objects up as someone else's, with the jumps to them.
    pub(super) fn abandon(&mut self, keys: &HashSet<Key>) {
        if keys.is_empty() {
            return;
        }
        for key in self.shared_base_chains() {
            self.drop_items(&key, |targets| targets.iter().any(|it| keys.contains(it)));
        }
        for key in keys {
            self.expect(key, None);
            if self.live.contains_key(key) {
                self.disown(key);
            }
        }
    }

    /// Makes foreign objects their claimants'. The jumps to them become guarded too, because an
    /// owner that finds its jump in place does not write it.
    pub(super) fn reclaim(&mut self, keys: &HashSet<Key>) {
        if keys.is_empty() {
            return;
        }
        keys.iter().for_each(|key| self.forget_foreign(key));
        for key in self.shared_base_chains() {
            let Some(chain) = self.live.get(&key).cloned() else { continue };
            let mut found = chain.items.clone();
            found.retain(|jump| self.decoder.refs(&key, jump).iter().any(|it| keys.contains(it)));
            if !found.is_empty() {
                let guarded = items_of(self.expected().get(&key));
                let all = jumps::merge_jumps(guarded, &found, &chain.items, |_| true, |_| true);
                self.expect(&key, Some(Arc::new(chain.with_items(all))));
            }
        }
    }

    fn shared_base_chains(&self) -> HashSet<Key> {
        let entries =
            self.live.iter().chain(self.expected()).filter(|(_, chain)| chain.is_base_chain);
        entries.map(|(key, _)| key).filter(|key| self.claimant(key).is_none()).cloned().collect()
    }
}
