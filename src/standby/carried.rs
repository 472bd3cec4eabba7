//! Whether the standby does the work of all the rules that are missing now, so that their repair
//! can wait. If unsure, it does not.

use std::sync::LazyLock;

use super::shared::Coverage;
use crate::model::HashSet;
use crate::model::key::{Backend, Key, Kind, Scope};
use crate::model::object::{Item, Ruleset, items_of};
use crate::model::owner::{Claim, covered};
use crate::owners::{is_kube_proxys, kubelet};
use crate::rules::ir::{Action, Verdict};
use crate::rules::{decoder_of, dialect_of};

/// One store's rules, and what the standby holds.
pub struct Loss<'a> {
    pub expected: &'a Ruleset,
    pub live: &'a Ruleset,
    pub coverage: &'a Coverage,
}

impl Loss<'_> {
    /// `lost` are all the objects that differ from what is expected.
    pub fn is_carried<'k>(&self, lost: impl IntoIterator<Item = &'k Key>) -> bool {
        let mut tables = HashSet::default();
        for key in lost {
            let is_new_table = tables.insert(&key.scope);
            if is_new_table && !self.may_carry(&key.scope) || !self.carries(key) {
                return false;
            }
        }
        true
    }

    fn may_carry(&self, table: &Scope) -> bool {
        let is_copied = match table.backend {
            Backend::IptablesLegacy => self.coverage.is_legacy,
            Backend::IptablesNft | Backend::Nftables => !self.coverage.is_legacy,
            _ => false,
        };
        is_copied
            && self.coverage.families.contains(&table.family)
            && !self.coverage.left_out.iter().any(|frontend| frontend.family == table.family)
            && !self.base_chains(table).any(|key| self.is_behind_a_drop(key))
    }

    fn base_chains(&self, table: &Scope) -> impl Iterator<Item = &Key> {
        self.expected.base_chains().map(|(key, _)| key).filter(move |key| key.scope == *table)
    }

    /// No table can overrule a drop, so nothing stands in for a rule that accepted ahead of one.
    fn is_behind_a_drop(&self, base_chain: &Key) -> bool {
        drops_by_default(self.live, base_chain)
            && reaches(self.expected, base_chain, |_, action| {
                *action == Action::Verdict(Verdict::Accept)
            })
    }

    fn carries(&self, key: &Key) -> bool {
        let Some(expected) = self.expected.get(key) else { return false };
        let live = self.live.get(key);
        if key.kind != Kind::Chain {
            return live.is_none() && (key.kind == Kind::Table || is_kube_proxys(key));
        }
        // The standby sees only what the real rules leave alone, so half a chain may hide traffic.
        let is_shared = expected.is_base_chain && key.scope.backend != Backend::Nftables;
        let is_loss =
            if is_shared { self.missing(key).next().is_some() } else { items_of(live).is_empty() };
        if !is_loss {
            return false;
        }
        if is_filter(&key.scope) {
            return !has_foreign_filtering(self.expected, key);
        }
        let is_kube_proxys_work = if is_shared {
            self.missing(key).all(|item| jumps_to_kube_proxy(key, item))
        } else {
            is_kubernetes(key) && !self.only_marks(key)
        };
        // The rest is stood in for only along with kube-proxy's jumps.
        is_kube_proxys_work
            || (is_kubernetes(key) || self.coverage.has_other_owners(key))
                && self.is_unhooked(&key.scope)
    }

    /// The expected rules of a chain that the kernel lacks.
    fn missing(&self, key: &Key) -> impl Iterator<Item = &Item> {
        let live = items_of(self.live.get(key));
        let expected = items_of(self.expected.get(key)).iter();
        expected.filter(move |item| live.iter().all(|it| it.hash != item.hash))
    }

    /// A connection that lost only its mark is still translated, so the standby never sees it.
    fn only_marks(&self, key: &Key) -> bool {
        let mut rules = items_of(self.expected.get(key)).iter();
        // Thousands of chains may be lost, and one that only marks has one rule.
        let (Some(item), None) = (rules.next(), rules.next()) else { return false };
        dialect_of(key).rule(key, item).actions().all(|it| matches!(it, Action::Mark { .. }))
    }

    fn is_unhooked(&self, table: &Scope) -> bool {
        self.base_chains(table)
            .all(|key| self.missing(key).count() == items_of(self.expected.get(key)).len())
    }
}

impl Coverage {
    /// Whether the standby held the other owners' rules in this chain of a NAT table.
    pub fn has_other_owners(&self, key: &Key) -> bool {
        key.scope.backend != Backend::Nftables
            && key.name != *"INPUT"
            && self.with_other_owners.contains(&key.scope.family)
    }
}

/// Whether a rule in this chain, or in one behind it, has such an action.
fn reaches(rules: &Ruleset, start: &Key, is_wanted: fn(&Key, &Action) -> bool) -> bool {
    let (mut waiting, mut seen) = (vec![start.clone()], HashSet::default());
    while let Some(key) = waiting.pop() {
        for item in items_of(rules.get(&key)) {
            if dialect_of(&key).rule(&key, item).actions().any(|it| is_wanted(&key, it)) {
                return true;
            }
            let targets = decoder_of(&key).refs(&key, item).into_iter();
            waiting.extend(targets.filter(|it| it.kind == Kind::Chain && seen.insert(it.clone())));
        }
    }
    false
}

/// Whether it is one of iptables' tables that translate nothing.
pub fn is_filter(table: &Scope) -> bool {
    table.backend != Backend::Nftables && table.table != *"nat"
}

/// Whether a base chain drops whatever no rule accepts.
pub fn drops_by_default(rules: &Ruleset, key: &Key) -> bool {
    let Some(chain) = rules.get(key) else { return false };
    let mut rules = chain.items.iter().map(|item| dialect_of(key).rule(key, item));
    decoder_of(key).blocks_traffic(key, chain)
        || rules.any(|rule| rule.conditions().next().is_none() && rule.actions().any(Action::stops))
}

/// Whether it is kube-proxy's or kubelet's.
pub fn is_kubernetes(key: &Key) -> bool {
    static KUBELET: LazyLock<Vec<Claim>> = LazyLock::new(|| kubelet::owner().claims);
    is_kube_proxys(key) || covered(&KUBELET, key)
}

/// Whether a chain leads to another owner's rule that does more than let traffic pass, as those of
/// a NetworkPolicy do.
pub fn has_foreign_filtering(rules: &Ruleset, chain: &Key) -> bool {
    reaches(rules, chain, |key, action| {
        !is_kubernetes(key) && (action.stops() || !matches!(action, Action::Verdict(_)))
    })
}

fn jumps_to_kube_proxy(key: &Key, item: &Item) -> bool {
    decoder_of(key).refs(key, item).iter().any(is_kube_proxys)
}
