//! Traces a new connection to each Service, and along the node's other paths, through all that is
//! live: every program's rules on both back ends, IPVS, the routes and the settings.

mod chains;
mod changes;
mod endpoints;
mod frontends;
mod ipsets;
mod pod_changes;
mod routing;
mod settings;
mod stages;
mod targets;
mod walk;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use self::chains::Chains;
use self::changes::Dependency;
pub use self::frontends::{Listed, list_frontends, untraceable};
use self::routing::{PodRoutes, Routing};
use self::targets::{HealthChecks, Served, Target, other_paths};
use self::walk::Walker;
use crate::model::HashSet;
use crate::model::key::{Family, Key};
use crate::model::object::{Ruleset, Version};
use crate::model::service::{Frontend, Protocol, Wanted};
use crate::model::topology::{Router, Topology};
use crate::model::traffic::{ClientKind, Passage, PathKind, Traced};
use crate::rules::site::{Site, is_of};

/// The node as it was last shown, and what was found there. It traces again only the frontends
/// whose way has changed.
#[derive(Default)]
pub struct Tracer {
    stores: Vec<Ruleset>,
    topology: Topology,
    clients: Vec<ClientKind>,
    changed: HashSet<Dependency>,
    traces: BTreeMap<(Option<PathKind>, Frontend), Trace>,
    health_checks: HealthChecks,
    pod_routes: PodRoutes,
    has_new_topology: bool,
}

/// What was found for one target.
struct Trace {
    traced: Traced,
    endpoints: Vec<SocketAddr>,
    read: Vec<Dependency>,
}

impl Tracer {
    /// Takes the live objects of one store. Each store keeps its `index`.
    pub fn set_store(&mut self, index: usize, rules: Ruleset) {
        if self.stores.len() <= index {
            self.stores.resize_with(index + 1, Ruleset::default);
        }
        if !self.traces.is_empty() && !changes::note(&self.stores[index], &rules, &mut self.changed)
        {
            self.traces.clear();
        }
        self.stores[index] = rules;
    }

    pub fn set_topology(&mut self, topology: Topology) {
        if topology != self.topology {
            match pod_changes::changed_pods(&self.topology, &topology) {
                Some(pods) => self.traces.retain(|_, trace| trace.is_open_without(&pods)),
                None => self.traces.clear(),
            }
            self.has_new_topology = true;
            // A pod that has gone has taken its link along, and its address may turn up anywhere.
            let links: HashSet<_> = topology.links.iter().map(|link| Some(link.index)).collect();
            self.pod_routes
                .retain(|to, it| to.prefix_len() < to.max_prefix_len() || links.contains(&it.link));
            self.topology = topology;
        }
    }

    pub fn set_clients(&mut self, clients: &[ClientKind]) {
        if clients != self.clients {
            self.traces.clear();
            self.clients = clients.to_vec();
        }
    }

    /// Takes the API's frontends for their health check ports, of which nftables mode has no rule.
    pub fn set_wanted(&mut self, wanted: &BTreeMap<Frontend, Wanted>) {
        let mut ports = HealthChecks::new();
        for (&Frontend { family, .. }, it) in wanted {
            if let Some(port) = it.health_check_port {
                let frontend = Frontend { family, protocol: Protocol::Tcp, address: None, port };
                ports.insert(frontend, Some(it.service.clone()));
            }
        }
        if ports != self.health_checks {
            self.traces.clear();
            self.health_checks = ports;
        }
    }

    pub fn stores(&self) -> &[Ruleset] {
        &self.stores
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// An object as it was last shown.
    pub fn version(&self, key: &Key) -> Version {
        self.stores.iter().find_map(|rules| rules.get(key)).cloned()
    }

    /// Brings the traces of these frontends and of the other paths up to date. Returns how many it
    /// had to trace.
    pub fn trace(&mut self, frontends: &BTreeMap<Frontend, Listed>, router: Router<'_>) -> usize {
        let changed = std::mem::take(&mut self.changed);
        let services = self.traces.keys().filter(|(path, _)| path.is_none());
        let has_new_topology = std::mem::take(&mut self.has_new_topology);
        if changed.is_empty()
            && !has_new_topology
            && services.map(|(_, it)| it).eq(frontends.keys())
        {
            return 0;
        }
        let mut earlier = std::mem::take(&mut self.traces);
        earlier.retain(|_, trace| !trace.read.iter().any(|it| changed.contains(it)));
        let reusable = earlier.len();
        let mut pod_routes = self.pod_routes.clone();
        for family in [Family::Ipv4, Family::Ipv6] {
            if !frontends.keys().any(|frontend| frontend.family == family) {
                continue;
            }
            let (site, chains) =
                (Site::new(&self.topology, family), Chains::new(&self.stores, family));
            let routing = Routing::new(&site, router, &self.pod_routes);
            let mut served = Served::new();
            for (&frontend, listed) in frontends.iter().filter(|(it, _)| it.family == family) {
                let trace = earlier.remove(&(None, frontend)).unwrap_or_else(|| {
                    let mut target = Target::service(&site, frontend, listed);
                    target.origins.retain(|origin| self.clients.contains(&origin.kind()));
                    Trace::new(&routing, &chains, &target)
                });
                served.extend(trace.endpoints.iter().map(|&it| (it, frontend.protocol)));
                self.traces.insert((None, frontend), trace);
            }
            for mut target in other_paths(&self.stores, &routing, &served, &self.health_checks) {
                target.origins.retain(|origin| self.clients.contains(&origin.kind()));
                let id = (target.path, target.frontend);
                if !target.origins.is_empty() && !self.traces.contains_key(&id) {
                    let known = earlier.remove(&id).filter(|it| it.has_origins_of(&target));
                    self.traces.insert(
                        id,
                        known.unwrap_or_else(|| Trace::new(&routing, &chains, &target)),
                    );
                }
            }
            remember_routes(&routing, &served, &mut pod_routes);
        }
        self.pod_routes = pod_routes;
        self.traces.len().saturating_sub(reusable - earlier.len())
    }

    pub fn traces(&self) -> impl Iterator<Item = &Traced> + Clone {
        self.traces.values().map(|trace| &trace.traced)
    }
}

/// Keeps the routes to pods for as long as endpoints are in them. Damage to kube-proxy's rules can
/// hide every endpoint for a while.
fn remember_routes(routing: &Routing<'_>, served: &Served, routes: &mut PodRoutes) {
    if served.is_empty() {
        return;
    }
    routes.extend(routing.routes_to_pods().map(|route| (route.to, route.clone())));
    routes.retain(|to, _| {
        let next = served.range((SocketAddr::new(to.network(), 0), Protocol::Tcp)..).next();
        !is_of(routing.site.family, to.addr()) || next.is_some_and(|(it, _)| to.contains(&it.ip()))
    });
}

impl Trace {
    fn new(routing: &Routing<'_>, chains: &Chains<'_>, target: &Target) -> Self {
        let (mut passages, mut endpoints) = (Vec::new(), BTreeSet::new());
        for origin in &target.origins {
            let fates = Walker::new(routing, chains, target, origin).run();
            endpoints.extend(fates.addresses());
            passages.push((origin.clone(), fates.passage()));
        }
        let (Target { frontend, path, .. }, Listed { service, is_cluster_ip, .. }) =
            (target, target.listed.clone());
        let traced = Traced { frontend: *frontend, service, is_cluster_ip, path: *path, passages };
        Self { traced, endpoints: Vec::from_iter(endpoints), read: chains.finish_frontend() }
    }

    /// Whether it is a Service's that works, and leads to none of these pods.
    fn is_open_without(&self, pods: &HashSet<IpAddr>) -> bool {
        let Traced { path, passages, .. } = &self.traced;
        path.is_none()
            && passages.iter().all(|(_, passage)| *passage == Passage::Open)
            && !self.endpoints.iter().any(|endpoint| pods.contains(&endpoint.ip()))
    }

    fn has_origins_of(&self, target: &Target) -> bool {
        self.traced.passages.iter().map(|(origin, _)| origin).eq(&target.origins)
    }
}
