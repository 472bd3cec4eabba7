//! Traces a new connection to each Service, and along the node's other paths, through all that is
//! live: every program's rules on both back ends, IPVS, the routes and the settings.

mod chains;
mod changes;
mod endpoints;
mod frontends;
mod ipsets;
mod pod_changes;
mod pod_routes;
mod routing;
mod settings;
mod stages;
mod targets;
mod walk;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use self::chains::{Chains, DecodedSets, is_private};
use self::changes::Dependency;
pub use self::frontends::{Listed, list_frontends};
pub use self::pod_routes::PodRoutes;
use self::routing::Routing;
use self::targets::{HealthChecks, Served, Target, other_paths};
use self::walk::Walker;
use crate::model::key::{Family, Key, Scope};
use crate::model::object::{Difference, Ruleset, Version, put};
use crate::model::service::{Frontend, Protocol, WantedFrontends};
use crate::model::topology::{Router, Topology};
use crate::model::traffic::{ClientKind, Passage, PathKind, Traced, Untraceable};
use crate::model::{HashMap, HashSet};
use crate::owners::is_kube_proxys;
use crate::rules::machine::Selectors;
use crate::rules::site::Site;

/// The node as it was last shown, and what was found there. It traces again only the frontends
/// whose way has changed.
#[derive(Default)]
pub struct Tracer {
    stores: Vec<Ruleset>,
    /// The same, less kube-proxy's chains for single Services and endpoints.
    common: Vec<Ruleset>,
    /// How many of those chains each table has.
    private_chains: HashMap<Scope, usize>,
    selectors: Selectors,
    sets: DecodedSets,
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
    served: Served,
    read: Vec<Dependency>,
}

impl Tracer {
    /// Starts from the routes to pods that an earlier run has seen.
    pub fn new(pod_routes: PodRoutes) -> Self {
        Self { pod_routes, ..Self::default() }
    }

    /// Takes the live objects of one store. Each store keeps its `index`.
    pub fn set_store(&mut self, index: usize, rules: Ruleset) {
        if self.stores.len() <= index {
            self.stores.resize_with(index + 1, Ruleset::default);
            self.common.resize_with(index + 1, Ruleset::default);
        }
        for difference in rules.differences(&self.stores[index]) {
            let Difference { key, old, new } = difference;
            if !self.traces.is_empty()
                && !changes::note(&difference, &self.selectors, &mut self.changed)
            {
                self.traces.clear();
            }
            if is_private(key) && is_kube_proxys(key) {
                let count = self.private_chains.entry(key.scope.clone()).or_default();
                *count = *count + usize::from(new.is_some()) - usize::from(old.is_some());
            } else {
                put(&mut self.common[index], key, new.cloned());
            }
            self.sets.get_mut().remove(key);
            if new.is_none() {
                self.selectors.forget(key);
            }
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
            self.pod_routes.learn(&topology);
            self.topology = topology;
        }
    }

    /// Takes it as meant that the routes to pods which are gone now are gone.
    pub fn accept_lost_routes(&mut self) {
        self.pod_routes = PodRoutes::default();
        self.pod_routes.learn(&self.topology);
        self.traces.clear();
    }

    pub fn pod_routes(&self) -> &PodRoutes {
        &self.pod_routes
    }

    pub fn set_clients(&mut self, clients: &[ClientKind]) {
        if clients != self.clients {
            self.traces.clear();
            self.clients = clients.to_vec();
        }
    }

    /// Takes the API's frontends for their health check ports, of which nftables mode has no rule.
    pub fn set_wanted(&mut self, wanted: &WantedFrontends) {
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

    /// The stores, less kube-proxy's chains for single Services and endpoints.
    pub fn common(&self) -> &[Ruleset] {
        &self.common
    }

    /// The Services that the live rules show to have lost their place in the lists.
    /// `expects_rules` says that kube-proxy runs, and has had time to write.
    pub fn untraceable(
        &self,
        frontends: &BTreeMap<Frontend, Listed>,
        expects_rules: bool,
    ) -> Vec<Untraceable> {
        let mut found = Vec::new();
        for family in [Family::Ipv4, Family::Ipv6] {
            let has_chains =
                self.private_chains.iter().any(|(it, &n)| it.family == family && n > 0);
            if has_chains
                && !frontends.iter().any(|(it, to)| it.family == family && to.is_cluster_ip)
            {
                found.extend(frontends::unlisted_chains(&self.stores, family));
            }
        }
        if found.is_empty() && expects_rules {
            found.extend(frontends::missing_rules(&self.common, &self.topology, frontends));
        }
        found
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
        let mut traces = BTreeMap::new();
        for family in [Family::Ipv4, Family::Ipv6] {
            if !frontends.keys().any(|frontend| frontend.family == family) {
                continue;
            }
            let (site, chains) = (Site::new(&self.topology, family), Chains::new(self, family));
            let routing = Routing::new(&site, router, &self.pod_routes);
            let mut served = Served::default();
            for (&frontend, listed) in frontends.iter().filter(|(it, _)| it.family == family) {
                let trace = earlier.remove(&(None, frontend)).unwrap_or_else(|| {
                    let mut target = Target::service(&site, frontend, listed);
                    target.origins.retain(|origin| self.clients.contains(&origin.kind()));
                    Trace::new(&routing, &chains, &target)
                });
                served.extend(&trace.served);
                traces.insert((None, frontend), trace);
            }
            for mut target in other_paths(&self.common, &routing, &served, &self.health_checks) {
                target.origins.retain(|origin| self.clients.contains(&origin.kind()));
                let id = (target.path, target.frontend);
                if !target.origins.is_empty() && !traces.contains_key(&id) {
                    let known = earlier.remove(&id).filter(|it| it.is_of(&target));
                    let trace = known.unwrap_or_else(|| Trace::new(&routing, &chains, &target));
                    traces.insert(id, trace);
                }
            }
        }
        self.traces = traces;
        self.traces.len().saturating_sub(reusable - earlier.len())
    }

    pub fn traces(&self) -> impl Iterator<Item = &Traced> + Clone {
        self.traces.values().map(|trace| &trace.traced)
    }
}

impl Trace {
    fn new(routing: &Routing<'_>, chains: &Chains<'_>, target: &Target) -> Self {
        let (mut passages, mut endpoints) = (Vec::new(), BTreeSet::new());
        for origin in &target.origins {
            let fates = Walker::new(routing, chains, target, origin).run();
            endpoints.extend(fates.addresses());
            passages.push((origin.clone(), fates.passage()));
        }
        let Target { frontend, path, pod, .. } = *target;
        let Listed { service, is_cluster_ip, .. } = target.listed.clone();
        let traced = Traced { frontend, service, is_cluster_ip, path, pod, passages };
        let endpoints = Vec::from_iter(endpoints);
        let served = Served::new(routing, &endpoints, frontend.protocol);
        Self { traced, endpoints, served, read: chains.finish_frontend() }
    }

    /// Whether it is a Service's that works, and leads to none of these pods.
    fn is_open_without(&self, pods: &HashSet<IpAddr>) -> bool {
        let Traced { path, passages, .. } = &self.traced;
        path.is_none()
            && passages.iter().all(|(_, passage)| *passage == Passage::Open)
            && !self.endpoints.iter().any(|endpoint| pods.contains(&endpoint.ip()))
    }

    fn is_of(&self, target: &Target) -> bool {
        let origins = self.traced.passages.iter().map(|(origin, _)| origin);
        self.traced.pod == target.pod && origins.eq(&target.origins)
    }
}
