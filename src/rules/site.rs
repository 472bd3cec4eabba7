//! One IP family's view of the node: which links lead to pods, and which to the outside.

use std::net::IpAddr;

use ipnet::IpNet;

use super::machine::{Host, Link, Truth};
use crate::model::key::{Family, Name};
use crate::model::service::Frontend;
use crate::model::topology::{Interface, Route, Topology};
use crate::model::traffic::Origin;
use crate::model::{HashMap, HashSet};
use crate::owners::cni::is_pod_bridge;
use crate::owners::neighbours::is_unrelated_link;
use crate::wire::route::RT_TABLE_MAIN;

/// The kernel's index of `lo`.
pub const LOOPBACK: u32 = 1;
const MAX_OUTSIDE_LINKS: usize = 4;
const TUNNELS: [&str; 6] = ["vxlan", "geneve", "ipip", "wireguard", "tun", "dummy"];

pub struct Site<'a> {
    pub topology: &'a Topology,
    pub family: Family,
    links: HashMap<u32, &'a Interface>,
    pub outside_links: Vec<&'a Interface>,
    pub pod_links: Vec<&'a Interface>,
    /// The routes to this node's pods.
    pub pod_routes: Vec<&'a Route>,
    /// The main table's unicast routes, the best first.
    pub main_routes: Vec<&'a Route>,
    local: HashSet<IpAddr>,
}

pub fn is_of(family: Family, address: IpAddr) -> bool {
    address.is_ipv6() == (family == Family::Ipv6)
}

pub fn is_tunnel(link: &Interface) -> bool {
    TUNNELS.iter().any(|&kind| link.kind == *kind)
}

pub fn is_link_local(net: &IpNet) -> bool {
    matches!(net.addr(), IpAddr::V6(address) if address.is_unicast_link_local())
}

fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(other) || other.contains(one)
}

impl<'a> Site<'a> {
    pub fn new(topology: &'a Topology, family: Family) -> Self {
        let mut all: Vec<_> = topology.routes.iter().flatten().collect();
        all.retain(|route| is_of(family, route.to.addr()));
        all.sort_by_key(|route| route.metric);
        let mut site = Self {
            topology,
            family,
            links: topology.links.iter().map(|link| (link.index, link)).collect(),
            outside_links: Vec::new(),
            pod_links: Vec::new(),
            pod_routes: Vec::new(),
            main_routes: Vec::new(),
            local: topology.links.iter().flat_map(|link| link.addresses.clone()).collect(),
        };
        let mut to_routers: HashSet<_> =
            all.iter().filter(|it| it.has_gateway).filter_map(|it| it.link).collect();
        for source in topology.links.iter().filter_map(|link| link.overlay.as_ref()?.source) {
            let carriers = topology.links.iter().filter(|link| link.addresses.contains(&source));
            to_routers.extend(carriers.map(|link| link.index));
        }
        all.retain(|route| route.table == RT_TABLE_MAIN && route.kind == libc::RTN_UNICAST);
        site.find_outside_links(&all);
        site.find_pod_links(&all, &to_routers);
        site.main_routes = all;
        site
    }

    /// Those of the default routes, or failing that of any gateway, and the physical ones.
    fn find_outside_links(&mut self, routes: &[&Route]) {
        let has_default = routes.iter().any(|route| route.to.prefix_len() == 0);
        let leads_out = |route: &Route| {
            if has_default { route.to.prefix_len() == 0 } else { route.has_gateway }
        };
        let uplinks: HashSet<_> =
            routes.iter().filter(|route| leads_out(route)).filter_map(|route| route.link).collect();
        for link in &self.topology.links {
            let is_physical = ["", "bond", "vlan"].iter().any(|&kind| link.kind == *kind);
            if (uplinks.contains(&link.index) || is_physical && link.index != LOOPBACK)
                && link.is_up
                && self.address_on(link).is_some()
                && !is_tunnel(link)
                && !is_unrelated_link(&link.name)
            {
                self.outside_links.push(link);
            }
        }
        self.outside_links.sort_by_key(|link| !uplinks.contains(&link.index));
        self.outside_links.truncate(MAX_OUTSIDE_LINKS);
    }

    /// Routed veths that lead to no router and carry no overlay, and bridges that have a veth as a port.
    fn find_pod_links(&mut self, routes: &[&'a Route], to_routers: &HashSet<u32>) {
        let links = self.topology.links.iter();
        let veths = links.filter(|link| link.kind == *"veth" && !to_routers.contains(&link.index));
        let mut candidates: HashSet<_> = veths.map(|it| it.master.unwrap_or(it.index)).collect();
        candidates.retain(|&index| self.outside_links.iter().all(|link| link.index != index));
        let mut seen = HashSet::default();
        for route in routes.iter().filter(|it| !it.has_gateway && !is_link_local(&it.to)) {
            let Some(link) = route.link.and_then(|index| self.link(index)) else { continue };
            if candidates.contains(&link.index) && !is_unrelated_link(&link.name) {
                self.pod_routes.push(route);
                if seen.insert(link.index) {
                    self.pod_links.push(link);
                }
            }
        }
    }

    pub fn link(&self, index: u32) -> Option<&'a Interface> {
        self.links.get(&index).copied()
    }

    pub fn outside_link(&self, name: &Name) -> Option<&'a Interface> {
        self.outside_links.iter().find(|link| link.name == *name).copied()
    }

    pub fn has_pods(&self) -> bool {
        !self.pod_links.is_empty() || self.dark_bridge().is_some()
    }

    pub fn is_outside_link(&self, index: u32) -> bool {
        self.outside_links.iter().any(|link| link.index == index)
    }

    pub fn is_pod_link(&self, index: u32) -> bool {
        self.pod_links.iter().any(|link| link.index == index)
    }

    pub fn address_on(&self, link: &Interface) -> Option<IpAddr> {
        link.addresses.iter().copied().find(|&address| is_of(self.family, address))
    }

    /// The address on which the node's own clients reach a node port.
    pub fn node_address(&self) -> Option<IpAddr> {
        self.outside_links.first().and_then(|link| self.address_on(link))
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.local.contains(&address)
    }

    /// The network does not bring outsiders to a cluster IP, so they are not traced to one.
    pub fn origins(&self, frontend: &Frontend, is_cluster_ip: bool) -> Vec<Origin> {
        let mut origins = Vec::new();
        if !is_cluster_ip {
            origins.extend(self.outside_links.iter().map(|it| Origin::Outside(it.name.clone())));
        }
        if frontend.address.or(self.node_address()).is_some() {
            origins.extend(self.has_pods().then_some(Origin::Pod));
            origins.push(Origin::Node);
        }
        if frontend.address.is_none() && self.family == Family::Ipv4 {
            origins.push(Origin::Loopback);
        }
        origins
    }

    /// Whether a host is in any of these networks.
    pub fn is_within(&self, host: Host, nets: &[IpNet]) -> Truth {
        match host {
            Host::Known(address) => nets.iter().any(|net| net.contains(&address)).into(),
            _ if nets.iter().any(|net| net.prefix_len() == 0) => Truth::Yes,
            Host::Pod => {
                Truth::of_each(self.pod_routes.iter().map(|Route { to: pods, .. }| {
                    if nets.iter().any(|net| net.contains(pods)) {
                        Truth::Yes
                    } else if nets.iter().any(|net| pods.contains(net)) {
                        Truth::ForSomeClients
                    } else {
                        Truth::No
                    }
                }))
            }
            Host::Stranger if nets.iter().all(|net| self.holds_no_stranger(net)) => Truth::No,
            Host::Stranger | Host::Any => Truth::ForSomeClients,
            Host::Unknown => Truth::Unknown,
        }
    }

    /// A network around the pods' is the cluster's, unless it is as wide as a site's private range
    /// or holds the node's own address.
    fn holds_no_stranger(&self, net: &IpNet) -> bool {
        let is_clusters = net.prefix_len() > self.site_prefix()
            && self.pod_routes.iter().any(|pods| overlap(net, &pods.to))
            && self.node_address().is_none_or(|address| !net.contains(&address));
        is_clusters || net.addr().is_loopback() || net.addr().is_multicast()
    }

    fn site_prefix(&self) -> u8 {
        if self.family == Family::Ipv6 { 48 } else { 12 }
    }

    /// Whether an address is close enough to this node's pods to be that of a pod elsewhere.
    pub fn is_near_pods(&self, address: IpAddr) -> bool {
        let Ok(around) = IpNet::new(address, self.site_prefix()) else { return false };
        self.pod_routes.first().is_some_and(|pods| around.contains(&pods.to.addr()))
    }

    /// Whether a route leads to pods, here or on another node. Where pods have addresses of the
    /// nodes' own network, a gateway's route may be to anything.
    pub fn leads_to_pods(&self, route: &Route) -> bool {
        let is_native = self.node_address().is_some_and(|it| self.is_near_pods(it));
        let is_tunnel = route.link.and_then(|it| self.link(it)).is_some_and(is_tunnel);
        let is_remote = route.to.prefix_len() >= self.site_prefix()
            && self.is_near_pods(route.to.addr())
            && (is_tunnel || route.has_gateway && !is_native);
        is_remote || self.pod_routes.contains(&route)
    }

    /// The pod network's bridge, if pods are on it and the node has no route to any pod.
    pub fn dark_bridge(&self) -> Option<&'a Interface> {
        let links = self.topology.links.iter().filter(|_| self.pod_links.is_empty());
        let ports = links.filter(|link| link.kind == *"veth");
        let mut bridges = ports.filter_map(|port| self.link(port.master?));
        bridges.find(|it| is_pod_bridge(&it.name) && (!it.is_up || it.addresses.is_empty()))
    }

    /// Whether a link passes a test.
    pub fn link_is(&self, link: Link, test: impl Fn(&Interface) -> bool) -> Truth {
        match link {
            Link::None => Truth::No,
            Link::Known(index) => self.link(index).map_or(Truth::Unknown, |it| test(it).into()),
            Link::Pods => Truth::of_each(self.pod_links.iter().map(|link| test(link).into())),
            Link::Unknown => Truth::Unknown,
        }
    }

    /// Whether a bridge keeps its own traffic from the IP rules.
    pub fn bypasses_netfilter(&self, link: &Interface) -> bool {
        let settings = self.topology.settings;
        let is_on = match self.family {
            Family::Ipv6 => settings.bridges_call_ip6tables,
            _ => settings.bridges_call_iptables,
        };
        link.kind == *"bridge" && !is_on && !link.calls_netfilter
    }
}
