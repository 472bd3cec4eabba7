//! Whether anything on the node needs one of the sysctls that are guarded by default. No I/O.

use ipnet::IpNet;

use crate::model::key::{Family, Kind};
use crate::model::object::Ruleset;
use crate::model::topology::{Interface, Route, Topology};
use crate::owners::kube_proxy::frontend_lists;
use crate::owners::neighbours::is_unrelated_link;

/// The IP families in which these rules route a Service to an endpoint.
pub fn service_families(rules: &Ruleset) -> impl Iterator<Item = Family> {
    [Family::Ipv4, Family::Ipv6].into_iter().filter(|&family| {
        frontend_lists(family).iter().any(|key| {
            // KUBE-SERVICES always ends in the jump to the node ports.
            let always = usize::from(key.kind == Kind::Chain);
            rules.get(key).is_some_and(|list| list.items.len() > always)
        })
    })
}

/// Any other sysctl is needed, since the operator has listed it.
pub fn is_needed(name: &str, services: &[Family], node: &Topology) -> bool {
    match name {
        "net.ipv4.ip_forward" => needs_forwarding(Family::Ipv4, services, node),
        "net.ipv6.conf.all.forwarding" => needs_forwarding(Family::Ipv6, services, node),
        "net.bridge.bridge-nf-call-iptables" => has_bridged_pods(Family::Ipv4, node),
        "net.bridge.bridge-nf-call-ip6tables" => has_bridged_pods(Family::Ipv6, node),
        _ => true,
    }
}

/// Pods may have addresses in a family that has no Service. Without any Service, nothing tells
/// which family the cluster uses.
fn needs_forwarding(family: Family, services: &[Family], node: &Topology) -> bool {
    services.is_empty()
        || services.contains(&family)
        || node.links.iter().any(|link| {
            let is_virtual = link.kind == *"veth" || link.kind == *"bridge";
            is_virtual && !is_uplink(link, node) && is_routed_to(link, family, node)
        })
}

/// Replies between the pods on a bridge miss their NAT unless the bridge calls netfilter.
fn has_bridged_pods(family: Family, node: &Topology) -> bool {
    let ports = node.links.iter().filter(|link| link.kind == *"veth");
    let masters: Vec<_> = ports.filter_map(|port| port.master).collect();
    node.links.iter().any(|link| {
        link.kind == *"bridge"
            && masters.contains(&link.index)
            && !is_unrelated_link(&link.name)
            && is_routed_to(link, family, node)
    })
}

fn is_uplink(link: &Interface, node: &Topology) -> bool {
    let mut routes = node.routes.iter().flatten();
    routes.any(|route| route.link == Some(link.index) && route.to.prefix_len() == 0)
}

/// True too where there are too many routes to tell.
fn is_routed_to(link: &Interface, family: Family, node: &Topology) -> bool {
    node.routes.as_ref().is_none_or(|routes| {
        routes.iter().any(|route| route.link == Some(link.index) && is_global(route, family))
    })
}

fn is_global(route: &Route, family: Family) -> bool {
    match route.to {
        IpNet::V4(_) => family == Family::Ipv4,
        IpNet::V6(to) => {
            family == Family::Ipv6
                && !to.addr().is_unicast_link_local()
                && !to.addr().is_multicast()
        }
    }
}
