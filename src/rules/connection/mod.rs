//! Traces a new connection to each Service through all that is live: every program's rules on both
//! back ends, IPVS, the routes and the forwarding settings.

mod chains;
mod changes;
mod endpoints;
mod frontends;
mod ipsets;
mod routing;
mod stages;
mod walk;

use std::collections::BTreeMap;

use self::chains::Chains;
use self::changes::Dependency;
pub use self::frontends::{Listed, list_frontends, untraceable};
use self::walk::Walker;
use crate::model::HashSet;
use crate::model::key::{Family, Key};
use crate::model::object::{Ruleset, Version};
use crate::model::service::Frontend;
use crate::model::topology::Topology;
use crate::model::traffic::{ClientKind, Traced};
use crate::rules::site::Site;

/// The node as it was last shown, and what was found there. It traces again only the frontends
/// whose way has changed.
#[derive(Default)]
pub struct Tracer {
    stores: Vec<Ruleset>,
    topology: Topology,
    clients: Vec<ClientKind>,
    changed: HashSet<Dependency>,
    traces: BTreeMap<Frontend, (Traced, Vec<Dependency>)>,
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
            self.traces.clear();
            self.topology = topology;
        }
    }

    pub fn set_clients(&mut self, clients: &[ClientKind]) {
        if clients != self.clients {
            self.traces.clear();
            self.clients = clients.to_vec();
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

    /// Brings the traces of these frontends up to date. Returns how many it had to trace.
    pub fn trace(&mut self, frontends: &BTreeMap<Frontend, Listed>) -> usize {
        let changed = std::mem::take(&mut self.changed);
        self.traces.retain(|frontend, (_, read)| {
            frontends.contains_key(frontend) && !read.iter().any(|it| changed.contains(it))
        });
        let mut count = 0;
        for family in [Family::Ipv4, Family::Ipv6] {
            let due = frontends.iter().filter(|(frontend, _)| frontend.family == family);
            let due: Vec<_> = due.filter(|(it, _)| !self.traces.contains_key(it)).collect();
            if due.is_empty() {
                continue;
            }
            let (site, chains) =
                (Site::new(&self.topology, family), Chains::new(&self.stores, family));
            count += due.len();
            for (frontend, listed) in due {
                let mut origins = site.origins(frontend, listed.is_cluster_ip);
                origins.retain(|origin| self.clients.contains(&origin.kind()));
                let mut passages = Vec::with_capacity(origins.len());
                for origin in origins {
                    let passage = Walker::new(&site, &chains, frontend, listed, &origin).run();
                    passages.push((origin, passage));
                }
                let (service, is_cluster_ip) = (listed.service.clone(), listed.is_cluster_ip);
                let traced =
                    Traced { frontend: *frontend, service, is_cluster_ip, path: None, passages };
                self.traces.insert(*frontend, (traced, chains.finish_frontend()));
            }
        }
        count
    }

    pub fn traces(&self) -> impl Iterator<Item = &Traced> + Clone {
        self.traces.values().map(|(traced, _)| traced)
    }
}
