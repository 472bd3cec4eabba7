//! What is traced: Service addresses, and the other ways in and out of the node's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::frontends::Listed;
use super::routing::{Hop, Routing};
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Ruleset, items_of};
use crate::model::service::{Frontend, Protocol};
use crate::model::traffic::{Origin, PathKind};
use crate::owners::cni::is_portmaps;
use crate::owners::kube_proxy::{self, service_named};
use crate::rules::ir::{Action, Rule};
use crate::rules::site::{Site, is_tunnel};
use crate::rules::{dialect_of, dispatch};
use crate::wire::ipset;

/// Most of what pods send out of the cluster goes to this port.
const HTTPS_PORT: u16 = 443;
const MAX_NODE_LINKS: usize = 4;

/// Where the endpoints of some Services are.
#[derive(Default)]
pub struct Served {
    /// Those in this node's pods.
    own: Vec<(SocketAddr, Protocol)>,
    /// For each link that leads to other nodes' pods, one of those.
    remote: Vec<(u32, IpAddr)>,
}

impl Served {
    pub fn new(routing: &Routing<'_>, endpoints: &[SocketAddr], protocol: Protocol) -> Self {
        let mut served = Self::default();
        for &endpoint in endpoints {
            if routing.is_own_pod(endpoint.ip()) {
                served.own.push((endpoint, protocol));
            } else if routing.site.is_near_pods(endpoint.ip())
                && let Hop::Via(via) = routing.own_route(endpoint.ip())
            {
                served.add_remote(via.link, endpoint.ip());
            }
        }
        served.remote.shrink_to_fit();
        served
    }

    fn add_remote(&mut self, link: u32, pod: IpAddr) {
        if self.remote.len() < MAX_NODE_LINKS && self.remote.iter().all(|it| it.0 != link) {
            self.remote.push((link, pod));
        }
    }

    pub fn extend(&mut self, other: &Self) {
        self.own.extend(&other.own);
        other.remote.iter().for_each(|&(link, pod)| self.add_remote(link, pod));
    }
}

/// Health check ports, each with its Service if that is known.
pub type HealthChecks = BTreeMap<Frontend, Option<String>>;

/// Something that clients connect to, and those clients.
pub struct Target {
    pub frontend: Frontend,
    /// `None` for a Service's address or node port.
    pub path: Option<PathKind>,
    pub listed: Listed,
    pub origins: Vec<Origin>,
    /// For a hostPort, the pod that it leads to.
    pub pod: Option<IpAddr>,
    /// For each `Origin::Nodes`, a pod that is behind its link.
    pub remote_pods: BTreeMap<u32, IpAddr>,
}

impl Target {
    pub fn service(site: &Site<'_>, frontend: Frontend, listed: &Listed) -> Self {
        let origins = site.origins(&frontend, listed.is_cluster_ip);
        let (listed, remote_pods) = (listed.clone(), BTreeMap::new());
        Self { frontend, path: None, listed, origins, pod: None, remote_pods }
    }

    fn path(path: PathKind, frontend: Frontend, origins: Vec<Origin>) -> Self {
        let scope = Scope::new(Backend::Route, frontend.family, "");
        let listed = Listed { scope, service: None, is_cluster_ip: false };
        Self {
            frontend,
            path: Some(path),
            listed,
            origins,
            pod: None,
            remote_pods: BTreeMap::new(),
        }
    }

    /// Whether some rule has to send it on to an endpoint.
    pub fn needs_translation(&self) -> bool {
        matches!(self.path, None | Some(PathKind::HostPort))
    }
}

/// The targets that are no Service addresses. `listed` is what the API has.
pub fn other_paths(
    stores: &[Ruleset],
    routing: &Routing<'_>,
    served: &Served,
    listed: &HealthChecks,
) -> Vec<Target> {
    let mut targets = Vec::from_iter(egress(routing));
    targets.extend(host_ports(stores, routing.site));
    targets.extend(from_nodes(routing, served));
    let mut ports = HealthChecks::from_iter(health_check_ports(stores, routing.site.family));
    ports.extend(listed.clone().into_iter().filter(|(it, _)| it.family == routing.site.family));
    for (frontend, service) in ports {
        let mut target =
            Target::path(PathKind::HealthCheck, frontend, outsiders(routing.site, None));
        target.listed.service = service.map(Arc::from);
        targets.push(target);
    }
    targets
}

/// A node that has no default route is meant to be closed off.
fn egress(routing: &Routing<'_>) -> Option<Target> {
    let (family, address) = (routing.site.family, Some(routing.far_host()?.1));
    let frontend = Frontend { family, protocol: Protocol::Tcp, address, port: HTTPS_PORT };
    routing.site.has_pods().then(|| Target::path(PathKind::Egress, frontend, vec![Origin::Pod]))
}

/// The outside links, or those of them that have this address.
fn outsiders(site: &Site<'_>, address: Option<IpAddr>) -> Vec<Origin> {
    let links = site.outside_links.iter();
    let links = links.filter(|link| address.is_none_or(|it| link.addresses.contains(&it)));
    links.map(|link| Origin::Outside(link.name.clone())).collect()
}

fn rules_of<'a>(stores: &'a [Ruleset], key: &'a Key) -> impl Iterator<Item = Rule> {
    let items = items_of(stores.iter().find_map(|rules| rules.get(key)));
    items.iter().map(|item| dialect_of(key).rule(key, item))
}

fn host_ports(stores: &[Ruleset], site: &Site<'_>) -> Vec<Target> {
    let keys = stores.iter().flat_map(Ruleset::keys);
    let chains = keys
        .filter(|it| it.kind == Kind::Chain && it.scope.family == site.family && is_portmaps(it));
    let mut targets = Vec::new();
    for key in chains {
        for rule in rules_of(stores, key) {
            let pod = rule.actions().find_map(|action| match action {
                Action::Dnat { address, .. } => Some(*address),
                _ => None,
            });
            if let Some(frontend) = pod.and(dispatch::matched(site.family, &rule)) {
                let mut target =
                    Target::path(PathKind::HostPort, frontend, outsiders(site, frontend.address));
                (target.listed.scope, target.pod) = (key.scope.clone(), pod);
                targets.push(target);
            }
        }
    }
    targets
}

/// Another node translates its clients' connections, and sends them straight to this node's pods.
/// They come by the links that lead to its own.
fn from_nodes(routing: &Routing<'_>, served: &Served) -> Vec<Target> {
    let site = routing.site;
    let remote_pods = BTreeMap::from_iter(served.remote.iter().copied());
    // Beside a tunnel, an endpoint that is reached some other way may well be a node.
    let mut tunnelled = remote_pods.clone();
    tunnelled.retain(|&link, _| site.link(link).is_some_and(is_tunnel));
    let remote_pods = if tunnelled.is_empty() { remote_pods } else { tunnelled };
    let links = remote_pods.keys().filter_map(|&index| site.link(index));
    let origins: Vec<_> = links.map(|link| Origin::Nodes(link.name.clone())).collect();
    let mut targets = Vec::new();
    for &(to, protocol) in BTreeSet::from_iter(&served.own) {
        let frontend =
            Frontend { family: site.family, protocol, address: Some(to.ip()), port: to.port() };
        let target = Target::path(PathKind::FromNodes, frontend, origins.clone());
        targets.push(Target { remote_pods: remote_pods.clone(), ..target });
    }
    targets
}

/// The ports that kube-proxy lets in for load balancers' checks, with their Services where it says.
/// In nftables mode it writes no rule for them.
fn health_check_ports(stores: &[Ruleset], family: Family) -> Vec<(Frontend, Option<String>)> {
    let mut ports = Vec::new();
    for backend in [Backend::IptablesNft, Backend::IptablesLegacy] {
        let chain = Scope::new(backend, family, "filter").key(Kind::Chain, kube_proxy::NODE_PORTS);
        for rule in rules_of(stores, &chain) {
            let service = service_named(rule.comment(), None);
            ports.extend(dispatch::matched(family, &rule).map(|frontend| (frontend, service)));
        }
    }
    let set = Scope::new(Backend::Ipset, Family::Inet, "")
        .key(Kind::Set, kube_proxy::health_check_set(family));
    let members = items_of(stores.iter().find_map(|rules| rules.get(&set)));
    for (_, port) in members.iter().filter_map(ipset::listener) {
        ports.push((Frontend { family, protocol: Protocol::Tcp, address: None, port }, None));
    }
    ports
}
