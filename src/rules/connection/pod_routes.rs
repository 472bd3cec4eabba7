//! The routes that have led to pods, whether or not they still exist. Once one has gone, a wider
//! route takes its traffic, and only this record shows that it leads to no pod.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::HashSet;
use crate::model::key::{Family, Key};
use crate::model::topology::Topology;
use crate::rules::site::{Site, is_of};

/// Beyond this many, those that have gone are forgotten.
const MAX_ROUTES: usize = 1 << 15;

/// By prefix. The baseline stores it, so the names of the fields are the format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodRoutes(BTreeMap<IpNet, PodRoute>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PodRoute {
    link: String,
    /// For naming whoever deletes it.
    #[serde(skip)]
    key: Option<Key>,
}

impl PodRoutes {
    /// Adds the routes to pods that the node has now.
    pub fn learn(&mut self, topology: &Topology) {
        // A pod that has gone has taken its link along, and its address may turn up anywhere.
        let links: HashSet<_> = topology.links.iter().map(|link| link.name.to_string()).collect();
        self.0.retain(|to, it| to.prefix_len() < to.max_prefix_len() || links.contains(&it.link));
        if self.0.len() >= MAX_ROUTES {
            self.0.clear();
        }
        for family in [Family::Ipv4, Family::Ipv6] {
            let site = Site::new(topology, family);
            let routes = topology.routes.iter().flatten().filter(|it| is_of(family, it.to.addr()));
            for route in routes.filter(|it| site.leads_to_pods(it)).take(MAX_ROUTES) {
                let link = route.link.and_then(|index| site.link(index));
                let link = link.map(|it| it.name.to_string()).unwrap_or_default();
                self.0.insert(route.to.trunc(), PodRoute { link, key: route.key.clone() });
            }
        }
    }

    pub(super) fn prefixes(&self) -> impl Iterator<Item = &IpNet> {
        self.0.keys()
    }

    pub(super) fn contains(&self, prefix: &IpNet) -> bool {
        self.0.contains_key(prefix)
    }

    pub(super) fn key(&self, prefix: &IpNet) -> Option<&Key> {
        self.0.get(prefix)?.key.as_ref()
    }
}
