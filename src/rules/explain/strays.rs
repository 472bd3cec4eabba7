//! Finds damage that leaves no frontend to start from: an emptied list, or a Service's chain that
//! nothing leads to any more.

use std::collections::BTreeSet;

use super::Target;
use crate::model::HashSet;
use crate::model::key::Key;
use crate::owners::kube_proxy;
use crate::rules::dispatch::DispatchRules;
use crate::rules::ir::{Rule, Side, Test};
use crate::rules::paths::behind;
use crate::rules::view::{self, View};

/// `is_concerned` says that the target has frontends in this view.
pub fn breaks(
    view: &View<'_>,
    dispatch_rules: &DispatchRules,
    target: &Target,
    is_concerned: bool,
) -> BTreeSet<String> {
    let mut reached = HashSet::default();
    for (frontend, own) in &dispatch_rules.of {
        let rules = own.iter().map(|it| (&it.way.chain, &it.steps[..]));
        reached.extend(behind(view, frontend, rules).objects);
    }
    let addresses: HashSet<_> =
        dispatch_rules.of.keys().filter_map(|frontend| frontend.address).collect();
    let is_candidate =
        |key: &&Key| kube_proxy::is_nat_chain(key) && target.covers(key.scope.family);
    let mut breaks = BTreeSet::new();
    for key in view.rules.keys().filter(is_candidate) {
        let items = &view.rules[key].items;
        if kube_proxy::lists_services(key) && items.is_empty() {
            breaks.insert(format!("{key} is empty, so no Service is translated"));
        }
        let name = key.name.as_bytes();
        if dispatch_rules.read.contains(key) || kube_proxy::is_endpoint_chain(key) {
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
            Target::NodePort { .. } | Target::Path(_) => false,
        };
        if let Some(address) = address.filter(|address| is_its && !addresses.contains(address)) {
            breaks.insert(format!("no rule leads from the cluster IP {address} to {key}"));
        } else if is_its && !reached.contains(key) {
            breaks.insert(format!("nothing leads to {key}"));
        }
    }
    breaks
}
