//! Whether the standby's mode suits this node, by what a flush would cost. No I/O.

use std::collections::BTreeMap;

use super::{Finding, Topic};
use crate::model::incident::Incident;
use crate::model::key::{Backend, Kind, printable};
use crate::model::object::Ruleset;
use crate::model::status::StandbyMode;
use crate::owners::KUBE_PROXY;
use crate::owners::kube_proxy;

/// Above this outage, the standby is worth keeping up.
const MAX_OUTAGE_MILLIS: f64 = 100.0;

/// The largest table of Service rules, which is the costliest to lose.
#[derive(Clone, Copy)]
pub struct ServiceTable {
    backend: Backend,
    /// Rules and set elements.
    items: usize,
}

impl ServiceTable {
    /// `None` without kube-proxy's rules, and in IPVS mode, which the standby does not cover.
    pub fn largest(rules: &Ruleset) -> Option<Self> {
        if rules.keys().any(|key| key.kind == Kind::VirtualServer) {
            return None;
        }
        let mut sizes = BTreeMap::new();
        for (key, object) in rules {
            let is_in_nat = key.scope.table == *"nat" && kube_proxy::has_kube_prefix(&key.name);
            if is_in_nat || key.scope.table == *KUBE_PROXY {
                *sizes.entry(&key.scope).or_insert(0) += object.items.len();
            }
        }
        let (scope, items) = sizes.into_iter().max_by_key(|&(_, items)| items)?;
        Some(Self { backend: scope.backend, items })
    }

    /// Straight lines through the full flushes in docs/performance.md, measured on two cores.
    fn outage_millis(self, mode: StandbyMode) -> f64 {
        let (fixed, per_item, share_on_demand) = match self.backend {
            Backend::IptablesLegacy => (2.0, 0.0035, 0.65),
            Backend::Nftables => (5.0, 0.033, 0.23),
            _ => (15.0, 0.02, 0.27),
        };
        let share = if mode == StandbyMode::Never { 1.0 } else { share_on_demand };
        fixed + per_item * share * self.items as f64
    }
}

pub fn finding(
    mode: StandbyMode,
    table: Option<ServiceTable>,
    has_owner_tables: bool,
    incidents: &[Incident],
) -> Finding {
    let topic = Topic("standby");
    let is_iptables = table.is_some_and(|table| table.backend != Backend::Nftables);
    let is_kept_up = mode == StandbyMode::KeptUp || mode == StandbyMode::Auto && is_iptables;
    let name = match mode {
        StandbyMode::Never => "off",
        _ if is_kept_up => "kept up",
        _ => "raised on demand",
    };
    if mode == StandbyMode::KeptUp && !has_owner_tables {
        return topic.warning(
            "this kernel may lack the owner tables that it needs; repairs work without it",
            "use Linux 5.12 or later, or set `standby = \"auto\"`",
        );
    }
    let mut risky = incidents.iter().filter(|it| it.open_connections_at_risk && !it.drill);
    if let Some(last) = risky.next_back().filter(|_| mode != StandbyMode::KeptUp) {
        return topic.warning(
            format!(
                "{name}; {} turned NAT off at {}, which can reset open connections",
                printable(last.writer_name().as_bytes()),
                last.time
            ),
            "set `standby = true`, whose table survives `nft flush ruleset` and keeps NAT on",
        );
    }
    let Some(table) = table else {
        return topic
            .ok(format!("{name}; there are no iptables or nftables Service rules to copy"));
    };
    if is_kept_up {
        return topic.ok(format!("{name}, beside the rules on {}", table.backend));
    }
    let millis = table.outage_millis(mode);
    let detail = format!(
        "{name}; a flush of the {} rules on {} would cut Services off for roughly {millis:.0} ms",
        table.items, table.backend
    );
    if millis > MAX_OUTAGE_MILLIS {
        let mode = if is_iptables { "\"auto\"" } else { "true" };
        let mend = format!("set `standby = {mode}` to keep it up and lose no connection");
        return topic.warning(detail, mend);
    }
    topic.ok(detail)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Level;

    #[test]
    fn keeping_it_up_is_recommended_where_a_flush_costs_over_100_ms() {
        for (backend, items, mode, level) in [
            (Backend::IptablesNft, 1_700, StandbyMode::Never, Level::Ok),
            (Backend::IptablesNft, 5_000, StandbyMode::Never, Level::Warning),
            (Backend::IptablesNft, 5_000, StandbyMode::OnDemand, Level::Ok),
            (Backend::Nftables, 23_000, StandbyMode::OnDemand, Level::Warning),
            (Backend::Nftables, 23_000, StandbyMode::Auto, Level::Warning),
            (Backend::IptablesNft, 64_000, StandbyMode::Auto, Level::Ok),
            (Backend::Nftables, 23_000, StandbyMode::KeptUp, Level::Ok),
            (Backend::IptablesLegacy, 16_000, StandbyMode::OnDemand, Level::Ok),
            (Backend::IptablesLegacy, 32_000, StandbyMode::OnDemand, Level::Ok),
            (Backend::IptablesLegacy, 64_000, StandbyMode::OnDemand, Level::Warning),
        ] {
            let finding = finding(mode, Some(ServiceTable { backend, items }), true, &[]);
            assert_eq!(finding.level, level, "{finding:?}");
        }
    }

    #[test]
    fn an_old_kernel_matters_only_for_an_owned_table() {
        assert_eq!(finding(StandbyMode::KeptUp, None, false, &[]).level, Level::Warning);
        assert_eq!(finding(StandbyMode::Auto, None, false, &[]).level, Level::Ok);
    }
}
