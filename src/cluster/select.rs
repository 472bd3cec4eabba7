//! kube-proxy's rules for choosing endpoints. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::objects::{AddressType, Endpoint, Hints, Named, Policy, Port, Service, Slice};
use crate::model::key::Family;
use crate::model::service::Frontend;

/// This node.
#[derive(Clone, Copy)]
pub struct Here<'a> {
    pub name: &'a str,
    pub zone: Option<&'a str>,
}

/// The endpoints of one frontend.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    /// What every release of kube-proxy picks.
    pub selected: BTreeSet<SocketAddr>,
    /// What any release may pick, whichever topology features are on.
    pub allowed: BTreeSet<SocketAddr>,
    /// On a cluster IP, the Service's `healthCheckNodePort`.
    pub health_check_port: Option<u16>,
    /// Some clients may find no endpoint, though others do.
    pub refuses_some: bool,
}

impl Choice {
    fn new(selected: BTreeSet<SocketAddr>, allowed: BTreeSet<SocketAddr>) -> Self {
        Self { selected, allowed, ..Self::default() }
    }

    /// For a frontend that, in some modes, also leads to the endpoints of `other`.
    fn allowing(&self, other: &Self) -> Self {
        Self { allowed: &self.allowed | &other.allowed, ..self.clone() }
    }

    /// For a frontend that may get either choice, as when two Services claim it.
    pub fn or(&self, other: &Self) -> Self {
        let refuses_some = self.refuses_some || other.refuses_some;
        Self {
            refuses_some,
            health_check_port: self.health_check_port.or(other.health_check_port),
            ..Self::new(&self.selected & &other.selected, &self.allowed | &other.allowed)
        }
    }
}

type Candidate<'a> = (SocketAddr, &'a Endpoint);

/// Every frontend of one Service. `here` is `None` if the API does not know this node, and then
/// any endpoint might be a local one.
pub fn frontends(
    service: &Service,
    slices: &[&Slice],
    here: Option<Here>,
) -> BTreeMap<Frontend, Choice> {
    let mut frontends = frontends_with(service, slices, here);
    if service.may_be_ignored || slices.iter().any(|slice| slice.may_be_ignored) {
        let mut heeded = slices.to_vec();
        heeded.retain(|slice| !service.may_be_ignored && !slice.may_be_ignored);
        let narrow = frontends_with(service, &heeded, here);
        for (choice, narrow) in frontends.values_mut().zip(narrow.values()) {
            *choice = choice.or(narrow);
        }
    }
    frontends
}

fn frontends_with(
    service: &Service,
    slices: &[&Slice],
    here: Option<Here>,
) -> BTreeMap<Frontend, Choice> {
    let spec = &service.spec;
    let balancers = service.status.load_balancer.ingress.iter();
    let balancers = balancers.filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"));
    let external: Vec<IpAddr> = (balancers.map(|ingress| &ingress.ip).chain(&spec.external_ips))
        .filter_map(|ip| ip.0)
        .collect();
    // Headless and ExternalName Services have none.
    let cluster_ips: BTreeSet<_> =
        spec.cluster_ips.iter().chain([&spec.cluster_ip]).filter_map(|ip| ip.0).collect();

    let mut frontends = BTreeMap::new();
    for (&cluster_ip, port) in
        cluster_ips.iter().flat_map(|ip| spec.ports.iter().map(move |p| (ip, p)))
    {
        let (Some(protocol), Some(number)) = (port.protocol(), usable(port.port)) else { continue };
        let family = Family::of(cluster_ip);
        let candidates = candidates(slices, port, family);
        let (anywhere, nearby) = (cluster_wide(&candidates, here), local(&candidates, here));
        let outside = match spec.external_traffic_policy {
            // IPVS mode picks the local endpoints alone, if there are any. In the other modes, pods
            // and the node itself still reach every endpoint through an external address.
            Policy::Local if !nearby.allowed.is_empty() => nearby.allowing(&anywhere),
            Policy::Local => Choice { refuses_some: true, ..anywhere.clone() },
            Policy::Cluster => anywhere.clone(),
        };
        let is_exposed = !external.is_empty() || usable(port.node_port).is_some();
        let inside = match spec.internal_traffic_policy {
            Policy::Cluster => anywhere,
            // With no local endpoint, IPVS mode falls back on those that it has for outside traffic.
            Policy::Local if is_exposed && nearby.selected.is_empty() => nearby.allowing(&anywhere),
            Policy::Local => nearby,
        };

        let frontend = |address, port| Frontend { family, protocol, address, port };
        for &address in external.iter().filter(|&&address| Family::of(address) == family) {
            frontends.insert(frontend(Some(address), number), outside.clone());
        }
        if let Some(node_port) = usable(port.node_port) {
            frontends.insert(frontend(None, node_port), outside);
        }
        let health_check_port = usable(spec.health_check_node_port);
        frontends
            .insert(frontend(Some(cluster_ip), number), Choice { health_check_port, ..inside });
    }
    frontends
}

fn usable(port: i64) -> Option<u16> {
    u16::try_from(port).ok().filter(|&port| port != 0)
}

fn candidates<'a>(slices: &[&'a Slice], wanted: &Port, family: Family) -> Vec<Candidate<'a>> {
    let mut found = Vec::new();
    for slice in slices.iter().filter(|slice| slice.address_type == AddressType::Ip) {
        let same = |port: &&Port| port.name == wanted.name && port.protocol() == wanted.protocol();
        let Some(port) = slice.ports.iter().find(same).and_then(|port| usable(port.port)) else {
            continue;
        };
        found.extend(slice.endpoints.iter().filter_map(|endpoint| {
            let address = endpoint.address.0.filter(|&address| Family::of(address) == family)?;
            Some((SocketAddr::new(address, port), endpoint))
        }));
    }
    found
}

fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.ready != Some(false)
}

fn is_draining(endpoint: &Endpoint) -> bool {
    endpoint.conditions.serving != Some(false) && endpoint.conditions.terminating == Some(true)
}

fn those(candidates: &[Candidate], test: impl Fn(&Endpoint) -> bool) -> BTreeSet<SocketAddr> {
    candidates.iter().filter(|(_, endpoint)| test(endpoint)).map(|(address, _)| *address).collect()
}

/// The ready ones. With none, kube-proxy 1.26 and later use those that still serve while they
/// terminate.
fn best(candidates: &[Candidate], within: impl Fn(&Endpoint) -> bool) -> Choice {
    let ready = those(candidates, |endpoint| within(endpoint) && is_ready(endpoint));
    let draining = || those(candidates, |endpoint| within(endpoint) && is_draining(endpoint));
    // Where two slices disagree about one endpoint, kube-proxy may believe either.
    let sure = &ready - &those(candidates, |endpoint| !is_ready(endpoint));
    let allowed = if sure.is_empty() { &ready | &draining() } else { ready };
    Choice::new(sure, allowed)
}

fn local(candidates: &[Candidate], here: Option<Here>) -> Choice {
    match here {
        Some(here) => best(candidates, |endpoint| endpoint.node_name.as_deref() == Some(here.name)),
        None => {
            let allowed = those(candidates, |endpoint| is_ready(endpoint) || is_draining(endpoint));
            Choice::new(BTreeSet::new(), allowed)
        }
    }
}

fn cluster_wide(candidates: &[Candidate], here: Option<Here>) -> Choice {
    let mut choice = best(candidates, |_| true);
    let for_node = here.and_then(|here| hinted(candidates, here.name, |hints| &hints.for_nodes));
    let for_zone = || hinted(candidates, here?.zone?, |hints| &hints.for_zones);
    if let Some(preferred) = for_node.or_else(for_zone) {
        choice.selected = &choice.selected & &preferred;
    }
    choice
}

/// Hints count only if every ready endpoint has one, and at least one names `place`.
fn hinted(
    candidates: &[Candidate],
    place: &str,
    list: fn(&Hints) -> &[Named],
) -> Option<BTreeSet<SocketAddr>> {
    let mut preferred = BTreeSet::new();
    for (address, endpoint) in candidates.iter().filter(|(_, endpoint)| is_ready(endpoint)) {
        let places = endpoint.hints.as_deref().map(list).filter(|places| !places.is_empty())?;
        if places.iter().any(|named| *named.name == *place) {
            preferred.insert(*address);
        }
    }
    (!preferred.is_empty()).then_some(preferred)
}

#[cfg(test)]
mod tests;
