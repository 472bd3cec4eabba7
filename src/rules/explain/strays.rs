//! Finds damage that leaves no frontend to start from: an emptied list, or a Service's chain that
//! nothing leads to any more.

use std::collections::BTreeSet;

use super::Target;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::owners::is_kube_proxys;
use crate::rules::dispatch::DispatchRules;
use crate::rules::ir::{Rule, Side, Test};
use crate::rules::paths::{Reach, Targets};
use crate::rules::view::{self, View};

/// `is_concerned` says that the target has frontends in this view.
pub fn breaks(
    view: &View<'_>,
    doors: &DispatchRules,
    target: &Target,
    is_concerned: bool,
) -> BTreeSet<String> {
    let mut leads = Targets::default();
    for door in doors.of.values().flatten() {
        leads.add(view, &door.way.chain.scope, &door.steps);
    }
    let reached: HashSet<_> = Reach::new(view).all(leads, 0).objects.into_iter().collect();
    let addresses: HashSet<_> = doors.of.keys().filter_map(|frontend| frontend.address).collect();
    let is_candidate = |key: &&Key| {
        let translates = key.scope.table == *"nat" || key.scope.table == *"kube-proxy";
        key.kind == Kind::Chain
            && translates
            && is_kube_proxys(key)
            && target.covers(key.scope.family)
    };
    let mut breaks = BTreeSet::new();
    for key in view.rules.keys().filter(is_candidate) {
        let items = &view.rules[key].items;
        if (key.name == *"KUBE-SERVICES" || key.name == *"services") && items.is_empty() {
            breaks.insert(format!("{key} is empty, so no Service is translated"));
        }
        let name = key.name.as_bytes();
        if doors.read.contains(key)
            || name.starts_with(b"KUBE-SEP-")
            || name.starts_with(b"endpoint-")
        {
            continue;
        }
        let rules: Vec<Rule> = items.iter().map(|item| view.dialect.rule(key, item)).collect();
        let service = rules.iter().find_map(|rule| view::service_named(rule.comment(), Some(name)));
        // A Service's chain names its cluster IP, to decide on masquerading.
        let address = rules.iter().flat_map(Rule::conditions).find_map(|it| match &it.test {
            Test::Address(Side::Destination, nets) => nets.first().map(|net| net.addr()),
            _ => None,
        });
        let is_its = match target {
            Target::Service(wanted) => service.as_ref() == Some(wanted),
            Target::Address { address: wanted, .. } => !is_concerned && address == Some(*wanted),
            Target::NodePort { .. } => false,
        };
        if let Some(address) = address.filter(|address| is_its && !addresses.contains(address)) {
            breaks.insert(format!("no rule leads from the cluster IP {address} to {key}"));
        } else if is_its && !reached.contains(key) {
            breaks.insert(format!("nothing leads to {key}"));
        }
    }
    breaks
}
