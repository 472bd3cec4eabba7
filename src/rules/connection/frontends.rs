//! The frontends to trace, read from kube-proxy's lists even if nothing leads to those any more.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::HashSet;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Family, Key, Kind, Name, Scope};
use crate::model::object::{Object, Ruleset};
use crate::model::service::Frontend;
use crate::model::topology::Topology;
use crate::model::traffic::{Blocker, BlockerKind, Extent, Untraceable};
use crate::owners::kube_proxy::{self, picks_endpoint, service_named};
use crate::owners::processes::IPVS_LINK;
use crate::rules::ir::{Action, Field, Side};
use crate::rules::site::Site;
use crate::rules::{NftDecoder, dialect_of, dispatch, ipvs};
use crate::wire::ipset;

const FAMILIES: [Family; 2] = [Family::Ipv4, Family::Ipv6];

/// What kube-proxy's lists say of a frontend.
#[derive(Clone, Debug)]
pub struct Listed {
    /// The table that lists it.
    pub scope: Scope,
    pub service: Option<Arc<str>>,
    pub is_cluster_ip: bool,
}

impl Listed {
    fn new(list: &Key, frontend: &Frontend, target: &Name, comment: Option<&str>) -> Self {
        Self {
            scope: list.scope.clone(),
            service: service_named(comment, Some(target.as_bytes())).map(Arc::from),
            is_cluster_ip: frontend.address.is_some() && picks_endpoint(target),
        }
    }
}

/// Every frontend that has endpoints. `rules` needs only the lists, the virtual servers and the
/// ipsets.
pub fn list_frontends(rules: &Ruleset) -> BTreeMap<Frontend, Listed> {
    let mut all = BTreeMap::new();
    for family in FAMILIES {
        for key in kube_proxy::frontend_lists(family) {
            match rules.get(&key) {
                Some(chain) if key.kind == Kind::Chain => list_chain(&key, chain, &mut all),
                Some(map) => list_map(&key, map, &mut all),
                None => {}
            }
        }
        list_virtual_servers(rules, family, &mut all);
    }
    all
}

fn list_chain(key: &Key, chain: &Object, all: &mut BTreeMap<Frontend, Listed>) {
    for rule in chain.items.iter().map(|item| dialect_of(key).rule(key, item)) {
        let target = rule.actions().find_map(Action::chain);
        if let Some((frontend, target)) = dispatch::matched(key.scope.family, &rule).zip(target) {
            all.insert(frontend, Listed::new(key, &frontend, target, rule.comment()));
        }
    }
}

fn list_map(key: &Key, map: &Object, all: &mut BTreeMap<Frontend, Listed>) {
    let address = Field::Address { side: Side::Destination, v6: key.scope.family == Family::Ipv6 };
    let fields = [address, Field::Protocol, Field::Port(Side::Destination)];
    for element in dialect_of(key).elements(map) {
        // A node port's key is two padded fields.
        let fields = if element.key.len() == 8 { &fields[1..] } else { &fields };
        let target = element.verdict.as_ref().and_then(|verdict| verdict.chain());
        if let Some((frontend, target)) =
            dispatch::frontend_of(key.scope.family, fields, &element).zip(target)
        {
            all.insert(frontend, Listed::new(key, &frontend, target, None));
        }
    }
}

fn list_virtual_servers(rules: &Ruleset, family: Family, all: &mut BTreeMap<Frontend, Listed>) {
    let set = Scope::new(Backend::Ipset, Family::Inet, "")
        .key(Kind::Set, kube_proxy::cluster_ip_set(family));
    let members = rules.get(&set).into_iter().flat_map(|set| &set.items);
    let cluster_ips: HashSet<_> = members.filter_map(ipset::address).collect();
    for (key, server) in rules.iter().filter(|(key, _)| key.kind == Kind::VirtualServer) {
        if let Some(frontend) = ipvs::frontend(server).filter(|it| it.family == family)
            && server.items.iter().any(|real| ipvs::serving(real).is_some())
        {
            let is_cluster_ip = frontend
                .address
                .is_some_and(|it| cluster_ips.is_empty() || cluster_ips.contains(&it));
            all.insert(frontend, Listed { scope: key.scope.clone(), service: None, is_cluster_ip });
        }
    }
}

/// A running kube-proxy's lists that are not there at all.
pub fn missing_rules(
    stores: &[Ruleset],
    topology: &Topology,
    frontends: &BTreeMap<Frontend, Listed>,
) -> Option<Untraceable> {
    let keys = || stores.iter().flat_map(Ruleset::keys);
    // A later kube-proxy may keep its lists under other names.
    let has_other_lists = || {
        keys()
            .any(|key| key.kind == Kind::VirtualServer || key.name == *kube_proxy::USERSPACE_CHAIN)
            || stores.iter().any(|rules| NftDecoder.hides_frontends(rules))
    };
    let links = topology.links.iter().filter(|it| it.name == *IPVS_LINK);
    let ipvs_addresses = links.map(|it| it.addresses.len()).sum();
    if frontends.is_empty()
        && ipvs_addresses > 0
        && !keys().any(|it| it.kind == Kind::VirtualServer)
    {
        return Some(fault("IPVS has no virtual servers".into(), None, ipvs_addresses));
    }
    let is_missing = |&family: &Family| {
        !frontends.keys().any(|it| it.family == family) && list_backend(stores, family).is_none()
    };
    let text = match FAMILIES.into_iter().filter(is_missing).collect::<Vec<_>>()[..] {
        [_, _] => "kube-proxy runs, but has no rules",
        [family] if !is_needed(family, stores, topology, frontends.is_empty()) => return None,
        [Family::Ipv4] => "kube-proxy runs, but has no IPv4 rules",
        [_] => "kube-proxy runs, but has no IPv6 rules",
        _ => return None,
    };
    (!has_other_lists()).then(|| fault(text.into(), None, 1))
}

/// Where the chain is that looks this family's Services up, unless it is gone or empty.
fn list_backend(stores: &[Ruleset], family: Family) -> Option<Backend> {
    let (list, _) = stores.iter().flatten().find(|(key, chain)| {
        key.scope.family == family
            && kube_proxy::lists_services(key)
            && kube_proxy::is_nat_chain(key)
            && !chain.items.is_empty()
    })?;
    Some(list.scope.backend)
}

/// Whether the node needs kube-proxy's rules in a family that has none. An old kube-proxy, or one
/// that lacks ip6tables, writes none for IPv6; in nftables mode it always does.
fn is_needed(
    family: Family,
    stores: &[Ruleset],
    topology: &Topology,
    has_no_service: bool,
) -> bool {
    let is_filter_chain =
        |key: &Key| key.scope.family == family && key.name == *kube_proxy::FILTER_CHAINS[0];
    let is_written = family == Family::Ipv4
        || list_backend(stores, Family::Ipv4) == Some(Backend::Nftables)
        || stores.iter().flat_map(Ruleset::keys).any(is_filter_chain);
    is_written && {
        let site = Site::new(topology, family);
        !site.pod_links.is_empty() || has_no_service && site.node_address().is_some()
    }
}

fn fault(text: String, key: Option<&Key>, frontends: usize) -> Untraceable {
    let (kind, keys) = (BlockerKind::ProxyFault, key.into_iter().cloned().collect());
    let blocker = Arc::new(Blocker { kind, extent: Extent::General, text, keys, rule: None });
    Untraceable { blocker, frontends, services: Vec::new() }
}

/// Services' chains beside an empty list. kube-proxy leaves such chains behind for a while, but in
/// nftables mode it empties them, and in iptables mode its list is never empty.
pub fn unlisted_chains(stores: &[Ruleset], family: Family) -> Option<Untraceable> {
    let mut lists = kube_proxy::frontend_lists(family);
    lists.retain(|key| key.name == *kube_proxy::SERVICES || key.name == *"service-ips");
    lists.retain(|key| {
        stores.iter().any(|rules| rules.get(key).is_some_and(|it| it.items.is_empty()))
    });
    lists.iter().find_map(|list| {
        let is_services = |(key, chain): &(&Key, &Arc<Object>)| {
            key.scope == list.scope
                && key.kind == Kind::Chain
                && picks_endpoint(&key.name)
                && (list.kind == Kind::Chain || !chain.items.is_empty())
        };
        let chains: Vec<_> = stores.iter().flatten().filter(is_services).collect();
        let name = |(key, chain): &(&Key, &Arc<Object>)| {
            let rule =
                chain.items.first().map(|item| dialect_of(key).rule(key, item)).unwrap_or_default();
            service_named(rule.comment(), Some(key.name.as_bytes()))
        };
        let services =
            chains.iter().filter_map(name).collect::<BTreeSet<_>>().into_iter().collect();
        (!chains.is_empty()).then(|| Untraceable {
            services,
            ..fault(format!("{list} is empty"), Some(list), chains.len())
        })
    })
}
