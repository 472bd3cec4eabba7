//! Tells a pod's start or end from other changes to the topology. It happens all day, and leaves the
//! way to every other endpoint as it is.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::model::key::Family;
use crate::model::topology::{Interface, Route, Topology};
use crate::model::{HashMap, HashSet};
use crate::rules::site::{Site, is_link_local};

/// The addresses of the pods whose links or routes differ, if nothing else does, and if other pods
/// are there before and after.
pub fn changed_pods(old: &Topology, new: &Topology) -> Option<HashSet<IpAddr>> {
    if old.rules != new.rules || old.settings != new.settings || addresses(old) != addresses(new) {
        return None;
    }
    let (old_routes, new_routes) = (old.routes.as_ref()?, new.routes.as_ref()?);
    let (old_veths, new_veths) = (pod_veths(old, old_routes), pod_veths(new, new_routes));
    let (old_pods, old_others) = split(old_routes, &old_veths);
    let (new_pods, new_others) = split(new_routes, &new_veths);
    let old_links = old.links.iter().filter(|link| !old_veths.contains_key(&link.index));
    let new_links = new.links.iter().filter(|link| !new_veths.contains_key(&link.index));
    if old_others != new_others || !old_links.eq(new_links) {
        return None;
    }
    let mut changed = HashSet::default();
    for route in old_pods.iter().chain(&new_pods) {
        let is_same_link = route.link.is_some_and(|it| old_veths.get(&it) == new_veths.get(&it));
        if !is_same_link || !old_pods.contains(route) || !new_pods.contains(route) {
            changed.insert(route.to.addr());
        }
    }
    let families = [Family::Ipv4, Family::Ipv6];
    families.iter().all(|&family| keeps_pods(old, new, family, &changed)).then_some(changed)
}

fn addresses(topology: &Topology) -> BTreeSet<IpAddr> {
    topology.links.iter().flat_map(|link| &link.addresses).copied().collect()
}

/// The veths that lead to single hosts at most, by their index.
fn pod_veths<'a>(topology: &'a Topology, routes: &[Route]) -> HashMap<u32, &'a Interface> {
    let veths = topology.links.iter().filter(|link| link.kind == *"veth");
    let mut veths: HashMap<_, _> = veths.map(|link| (link.index, link)).collect();
    for route in routes.iter().filter(|route| !is_link_local(&route.to)) {
        let is_wide = route.has_gateway || route.to.prefix_len() < route.to.max_prefix_len();
        if let Some(link) = route.link.filter(|_| is_wide) {
            veths.remove(&link);
        }
    }
    veths
}

/// The routes by way of these links, and the others.
fn split<'a>(
    routes: &'a [Route],
    veths: &HashMap<u32, &Interface>,
) -> (Vec<&'a Route>, Vec<&'a Route>) {
    routes.iter().partition(|route| route.link.is_some_and(|link| veths.contains_key(&link)))
}

/// Whether an unchanged pod still stands for the family's pods, or it had and has none.
fn keeps_pods(old: &Topology, new: &Topology, family: Family, changed: &HashSet<IpAddr>) -> bool {
    let (before, after) = (Site::new(old, family), Site::new(new, family));
    let mut unchanged = after.pod_routes.iter().filter(|it| !changed.contains(&it.to.addr()));
    unchanged.any(|route| before.pod_routes.contains(route))
        || !before.has_pods() && !after.has_pods()
}
