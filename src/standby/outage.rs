//! What some damage cut, and whether the standby carried all of it. If unsure, it did not.

use std::time::{Duration, Instant};

use super::carried::{drops_by_default, has_foreign_filtering, is_filter, is_kubernetes};
use super::mirror::is_frontend_list;
use super::shared::Coverage;
use super::{History, dialect};
use crate::model::HashSet;
use crate::model::incident::{Drift, DriftKind};
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Object, Ruleset};
use crate::model::service::{Frontend, ServicePath, ServicePaths};
use crate::owners::{KUBE_PROXY, is_kube_proxys, kubelet};
use crate::rules::dialect::Hook;
use crate::rules::dispatch;
use crate::rules::ir::{Action, Step, Test, Verdict};
use crate::rules::masquerade::masquerade;
use crate::rules::view::View;
use crate::rules::{dialect_of, is_host_port};

/// One incident's damage.
pub struct Damage<'a> {
    pub expected: &'a Ruleset,
    /// The live base chains of the store, which may have been repaired already.
    pub base_chains: &'a Ruleset,
    pub drift: &'a [Drift],
    pub keys: &'a [Key],
    /// The expected routes that pass through `keys`.
    pub routes: &'a ServicePaths,
    pub since: Instant,
    /// When the rules were back, if they are.
    pub until: Option<Instant>,
}

/// How traffic fared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// The damage kept no connection from a Service.
    NothingCut,
    /// The standby carried all that was cut, this long after the damage.
    Carried(Duration),
    /// Some traffic may have been cut until the rules were back.
    UntilRepair,
}

/// What the standby did for the traffic that this damage cut.
pub fn outage(damage: &Damage<'_>, history: &History) -> Outage {
    if damage.is_mere_reordering() {
        return Outage::NothingCut;
    }
    let mut filters = damage.other_owners_chains().filter(|key| is_filter(&key.scope));
    if !damage.drift.iter().all(is_loss_of_rules)
        || filters.any(|key| has_foreign_filtering(damage.expected, key))
    {
        return Outage::UntilRepair;
    }
    let dropping = damage.dropping_hooks();
    if damage.keys.iter().all(|key| is_filter(&key.scope)) && dropping.is_empty() {
        return Outage::NothingCut;
    }
    // No table can overrule a drop, and KUBE-FORWARD is what lets Service traffic past this one.
    if dropping.contains(&Hook::Forward) {
        return Outage::UntilRepair;
    }
    match history.at(damage.until) {
        Some(coverage) if damage.is_covered_by(&coverage) => {
            Outage::Carried(coverage.since.saturating_duration_since(damage.since))
        }
        _ => Outage::UntilRepair,
    }
}

/// Whether the damage may have turned NAT off, which resets the open connections that send a
/// packet meanwhile. A standby that was up all along keeps it on.
pub fn risks_open_connections(damage: &Damage<'_>, history: &History) -> bool {
    [Family::Ipv4, Family::Ipv6].into_iter().any(|family| damage.turns_nat_off(family))
        && history.at(damage.until).is_none_or(|stay| stay.since > damage.since)
}

/// The standby sees only what the real rules left untranslated, so an added or edited rule wins
/// over it.
fn is_loss_of_rules(drift: &Drift) -> bool {
    matches!(drift.kind, DriftKind::Flushed | DriftKind::Deleted)
        && matches!(
            drift.backend,
            Backend::IptablesNft | Backend::Nftables | Backend::IptablesLegacy
        )
}

impl Damage<'_> {
    fn is_legacy(&self) -> bool {
        self.drift.iter().any(|drift| drift.backend == Backend::IptablesLegacy)
    }

    /// kube-proxy itself writes its lists of frontends in another order at each sync.
    fn is_mere_reordering(&self) -> bool {
        let view = View::new(dialect(self.is_legacy()), self.expected);
        // Before 1.24, a rule that marks has to stay ahead of its frontend's jump.
        self.drift.iter().all(|drift| drift.kind == DriftKind::Reordered)
            && self.keys.iter().all(|key| is_frontend_list(key) && !sets_mark(&view, key))
    }

    /// The kernel does NAT only while some NAT base chain exists, and some rule needs conntrack.
    /// Tables that nfmend does not follow may have kept either.
    fn turns_nat_off(&self, family: Family) -> bool {
        let damaged: HashSet<_> = self.keys.iter().collect();
        let mut left = self.expected.iter().chain(self.base_chains).filter(|(key, _)| {
            key.kind == Kind::Chain && key.scope.family == family && !is_lost(&damaged, key)
        });
        let is_all_deleted = self.drift.iter().all(|drift| drift.kind == DriftKind::Deleted);
        let has_hooks = self.is_legacy()
            || !is_all_deleted
            || left.clone().any(|(key, chain)| {
                !is_filter(&key.scope) && (chain.is_base_chain || !chain.items.is_empty())
            });
        let has_services =
            self.routes.iter().any(|(to, it)| to.family == family && !it.endpoints.is_empty());
        has_services && !(has_hooks && left.any(|(key, chain)| needs_conntrack(key, chain)))
    }

    /// The damaged chains that may have held rules of others than kube-proxy and kubelet.
    fn other_owners_chains(&self) -> impl Iterator<Item = &Key> + Clone {
        let has_others =
            self.drift.iter().any(|it| ![KUBE_PROXY, kubelet::NAME].contains(&&*it.owner));
        let chains = self.keys.iter().filter(|key| key.kind == Kind::Chain && !is_kubernetes(key));
        chains.filter(move |key| {
            has_others || self.expected.get(key).is_some_and(|it| !it.is_base_chain)
        })
    }

    /// Whether every base chain of a table lost kube-proxy's jumps. Only then does the standby
    /// stand in for other owners.
    fn is_unhooked(&self, table: &Scope, damaged: &HashSet<&Key>) -> bool {
        let mut base_chains = self.expected.base_chains().filter(|(key, _)| key.scope == *table);
        self.drift.iter().any(|drift| drift.owner == KUBE_PROXY)
            && base_chains.all(|(key, chain)| chain.items.is_empty() || is_lost(damaged, key))
    }

    /// The hooks at which a damaged table drops whatever no rule accepts.
    fn dropping_hooks(&self) -> Vec<Hook> {
        let scopes: HashSet<_> = self.keys.iter().map(|key| &key.scope).collect();
        let view = View::new(dialect(self.is_legacy()), self.base_chains);
        let mut entries = view.entries();
        entries.retain(|(_, key)| scopes.contains(&key.scope) && drops_by_default(view.rules, key));
        entries.into_iter().map(|(entry, _)| entry.hook).collect()
    }

    fn is_covered_by(&self, coverage: &Coverage) -> bool {
        if coverage.is_legacy != self.is_legacy() {
            return false;
        }
        let damaged: HashSet<_> = self.keys.iter().collect();
        let mut others = self.other_owners_chains().filter(|key| !is_filter(&key.scope));
        let tables: HashSet<_> = others.clone().map(|key| &key.scope).collect();
        if !others.all(|key| coverage.has_other_owners(key))
            || !tables.iter().all(|table| self.is_unhooked(table, &damaged))
        {
            return false;
        }
        let mut carried_any = false;
        for family in [Family::Ipv4, Family::Ipv6] {
            let view = View::new(dialect(coverage.is_legacy), self.expected).only(family);
            let mut cut: Vec<(&Frontend, &ServicePath)> = self.routes.iter().collect();
            cut.retain(|(frontend, route)| {
                frontend.family == family && !route.endpoints.is_empty()
            });
            let mut lost_masquerade = false;
            if let Some(it) = masquerade(&view) {
                let lost_jump = it.jump.0 != it.chain && is_lost(&damaged, &it.jump.0);
                lost_masquerade = lost_jump || is_lost(&damaged, &it.chain);
                // What is left of the chain may clear the mark ahead of the standby.
                let is_whole =
                    lost_jump || self.is_flush() || damaged.contains(&it.chain.scope.table_key());
                if lost_masquerade && !is_whole {
                    return false;
                }
            }
            if cut.is_empty() && !lost_masquerade {
                continue;
            }
            let dispatch = dispatch::find(&view);
            // kube-proxy writes both families, also where one has no Service.
            if dispatch.of.is_empty() {
                continue;
            }
            let marking =
                dispatch.read.iter().filter(|key| sets_mark(&view, key)).cloned().collect();
            let is_carried = |(frontend, route): &(&Frontend, &ServicePath)| {
                (!is_host_port(route) || route.via.iter().all(|key| coverage.has_other_owners(key)))
                    && !coverage.left_out.contains(frontend)
                    && self.is_untranslated(route, &damaged, &view, &dispatch.read, &marking)
            };
            if !coverage.families.contains(&family) || !cut.iter().all(is_carried) {
                return false;
            }
            carried_any = true;
        }
        carried_any
    }

    fn is_flush(&self) -> bool {
        self.drift.iter().all(|drift| drift.kind == DriftKind::Flushed)
    }

    /// Whether every connection that the damage touched is left untranslated. One that lost only
    /// its mark for masquerading is still translated, and so never comes to the standby.
    fn is_untranslated(
        &self,
        route: &ServicePath,
        damaged: &HashSet<&Key>,
        view: &View<'_>,
        dispatch: &HashSet<Key>,
        marking: &HashSet<Key>,
    ) -> bool {
        let (lost, mut hooked): (Vec<_>, Vec<_>) =
            route.via.iter().partition(|key| is_lost(damaged, key));
        hooked.retain(|key| view.rules.get(key).is_some_and(|it| it.is_base_chain));
        !lost.is_empty()
            && lost.into_iter().all(|key| {
                // With the jump from every base chain gone, no rule of this table runs.
                if !hooked.iter().any(|base| base.scope == key.scope) {
                    true
                } else if dispatch.contains(key) {
                    self.is_flush() || !marking.contains(key)
                } else {
                    self.is_flush()
                        && is_kube_proxys(key)
                        && actions(view, key).iter().any(|it| !is_mark(it))
                }
            })
    }
}

fn needs_conntrack(key: &Key, chain: &Object) -> bool {
    let rules = chain.items.iter().map(|item| dialect_of(key).rule(key, item));
    rules.flat_map(|rule| rule.steps).any(|step| match step {
        Step::If(condition) => matches!(condition.test, Test::State(_)),
        Step::Do(action) => matches!(
            action,
            Action::Dnat { .. }
                | Action::DnatMap(_)
                | Action::Masquerade { .. }
                | Action::OtherNat(_)
        ),
        _ => false,
    })
}

fn is_lost(damaged: &HashSet<&Key>, key: &Key) -> bool {
    damaged.contains(key) || damaged.contains(&key.scope.table_key())
}

/// What the rules of a chain do. A set has no actions.
fn actions(view: &View<'_>, key: &Key) -> Vec<Action> {
    match view.rules.get(key) {
        Some(chain) if key.kind == Kind::Chain => {
            let rules = chain.items.iter().map(|item| view.dialect.rule(key, item));
            rules.flat_map(|rule| Vec::from_iter(rule.actions().cloned())).collect()
        }
        _ => Vec::new(),
    }
}

fn is_mark(action: &Action) -> bool {
    matches!(action, Action::Mark { .. })
}

/// Whether a chain marks packets itself, or through a chain such as KUBE-MARK-MASQ.
fn sets_mark(view: &View<'_>, key: &Key) -> bool {
    actions(view, key).iter().any(|action| match action {
        Action::Verdict(Verdict::Jump(name)) => {
            let target = actions(view, &key.scope.key(Kind::Chain, name.clone()));
            !target.is_empty() && target.iter().all(is_mark)
        }
        _ => is_mark(action),
    })
}
