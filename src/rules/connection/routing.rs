//! Where a packet leaves the node. The kernel decides; its routes and ip rules are read only to
//! choose whom to ask about, and to name the cause when it refuses.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::pod_routes::PodRoutes;
use crate::model::key::{Family, Key};
use crate::model::topology::{IpRule, IpRuleAction, NextHop, Route};
use crate::model::topology::{RouteAnswer, RouteQuery, Router};
use crate::model::traffic::{Blocker, BlockerKind, Extent, NO_ROUTE};
use crate::model::{HashMap, HashSet};
use crate::rules::machine::{End, Host, Link, Packet, Truth};
use crate::rules::site::{LOOPBACK, Site, is_link_local, is_of};
use crate::wire::route::RT_TABLE_MAIN;

/// They stand for hosts beyond the node's gateway, and get no packet. They are in no reserved
/// range, since firewalls block those.
const FAR_IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 32, 1);
const FAR_IPV6: Ipv6Addr = Ipv6Addr::new(0x2620, 0, 0x2d0, 0, 0, 0, 0, 1);
const CLIENT_PORT: u16 = 49152;
/// Pods are cut off only if this many of them are.
const MAX_SAMPLED_PODS: usize = 8;

/// Where the routes send a packet.
pub enum Hop {
    Local,
    Via(Via),
    Blocked(Blocker),
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Via {
    pub link: u32,
    /// The gateway, or else the destination.
    pub neighbour: IpAddr,
    /// The address that the node would send from.
    pub source: Option<IpAddr>,
    /// If not, it may not arrive, as when the network has to send it back to this node.
    pub is_sure: bool,
}

/// One IP family's routing, for one round of traces.
pub struct Routing<'a> {
    pub site: &'a Site<'a>,
    router: Router<'a>,
    pod_routes: &'a PodRoutes,
    rules: Vec<&'a IpRule>,
    /// The best route for each table and prefix.
    routes: HashMap<(u32, IpNet), &'a Route>,
    /// The prefixes that routes and ip rules name, and their lengths, the longest first.
    prefixes: HashSet<IpNet>,
    lengths: Vec<u8>,
    /// Some of this node's pods, each with its link.
    pods: Vec<(IpAddr, u32)>,
    answers: RefCell<HashMap<Class, RouteAnswer>>,
}

/// Queries that the kernel answers alike: the longest prefixes that hold their destination and their
/// source, then the rest of them.
type Class = (IpNet, Option<IpNet>, Option<u32>, u32, Option<(u8, u16, u16)>);

pub fn route_blocker(extent: Extent, text: String, keys: Vec<Key>) -> Blocker {
    Blocker { kind: BlockerKind::Route, extent, text, keys, rule: None }
}

impl<'a> Routing<'a> {
    pub fn new(site: &'a Site<'a>, router: Router<'a>, pod_routes: &'a PodRoutes) -> Self {
        let topology = site.topology;
        let rules: Vec<_> = topology.rules.iter().filter(|it| it.family == site.family).collect();
        let mut all: Vec<_> = topology.routes.iter().flatten().collect();
        all.retain(|route| is_of(site.family, route.to.addr()));
        all.sort_by_key(|route| std::cmp::Reverse(route.metric));
        let in_rules = rules.iter().flat_map(|rule| rule.from.into_iter().chain(rule.to));
        let prefixes: HashSet<_> =
            all.iter().map(|it| it.to).chain(in_rules).map(|it| it.trunc()).collect();
        let mut lengths: Vec<_> = prefixes.iter().map(IpNet::prefix_len).collect();
        lengths.extend(pod_routes.prefixes().map(IpNet::prefix_len));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup();
        let routes = all.into_iter().map(|route| ((route.table, route.to), route)).collect();
        let pods = site.pod_routes.iter().filter_map(|it| host_in(site, it.to).zip(it.link));
        let (pods, answers) = (pods.take(MAX_SAMPLED_PODS).collect(), RefCell::default());
        Self { site, router, pod_routes, rules, routes, prefixes, lengths, pods, answers }
    }

    /// The link of the default route, and a host that is reached by it.
    pub fn far_host(&self) -> Option<(u32, IpAddr)> {
        let far = if self.site.family == Family::Ipv6 { FAR_IPV6.into() } else { FAR_IPV4.into() };
        let default = self.site.main_routes.iter().find(|route| route.to.prefix_len() == 0)?;
        Some((default.link?, far))
    }

    /// Addresses that stand for one end of a packet, each with the link that it comes in by.
    fn samples(&self, end: &End) -> Vec<(Option<IpAddr>, Option<u32>)> {
        match (end.host, end.link) {
            (Host::Pod, _) => {
                self.pods.iter().map(|&(pod, link)| (Some(pod), Some(link))).collect()
            }
            (Host::Known(address), Link::Known(link)) => vec![(Some(address), Some(link))],
            (Host::Stranger, Link::Known(link)) => {
                Vec::from_iter(self.stranger_on(link).map(|it| (Some(it), Some(link))))
            }
            (Host::Known(address), Link::None) => vec![(Some(address), None)],
            (_, Link::None) => vec![(None, None)],
            _ => Vec::new(),
        }
    }

    /// Clients beyond the local network come by the link of the default route, and no other.
    fn stranger_on(&self, link: u32) -> Option<IpAddr> {
        if let Some((_, far)) = self.far_host().filter(|(uplink, _)| *uplink == link) {
            return Some(far);
        }
        let local =
            self.site.main_routes.iter().filter(|it| !it.has_gateway && !is_link_local(&it.to));
        let mut hosts =
            local.filter(|it| it.link == Some(link)).filter_map(|it| host_in(self.site, it.to));
        // Of two links on one network, only one leads to its hosts.
        hosts.find(|&host| {
            self.longest_match(RT_TABLE_MAIN, host).is_some_and(|it| it.link == Some(link))
        })
    }

    /// Where a packet goes. For a kind of host, it is blocked only if it is for every sample.
    pub fn route(&self, packet: &Packet) -> Hop {
        if self.rules.iter().any(|rule| packet.mark.is(0, rule.mark.1) == Truth::Unknown) {
            return Hop::Unknown;
        }
        let (mut result, destinations) = (Hop::Unknown, self.samples(&packet.destination));
        for (from, input) in self.samples(&packet.source) {
            for to in destinations.iter().filter_map(|(to, _)| *to) {
                match self.follow(&self.query(packet, from, input, to)) {
                    Hop::Blocked(_) if matches!(result, Hop::Blocked(_)) => {}
                    Hop::Blocked(blocker) => result = Hop::Blocked(blocker),
                    hop => return hop,
                }
            }
        }
        result
    }

    fn query(
        &self,
        packet: &Packet,
        from: Option<IpAddr>,
        input: Option<u32>,
        to: IpAddr,
    ) -> RouteQuery {
        let [source, destination] =
            [packet.source, packet.destination].map(|it| it.port.unwrap_or(CLIENT_PORT));
        let selects_ports = self.rules.iter().any(|rule| rule.has_other_selectors)
            && matches!(i32::from(packet.protocol), libc::IPPROTO_TCP | libc::IPPROTO_UDP);
        RouteQuery {
            to,
            // IPVS sends other hosts' packets on, and the node its own from 127.0.0.1.
            from: from.filter(|&it| input.is_some() || self.site.is_local(it) && !it.is_loopback()),
            input,
            mark: packet.mark.set,
            ports: selects_ports.then_some((packet.protocol, source, destination)),
        }
    }

    /// The kernel's answer alone, for a socket of the node's own that connects to `to`.
    pub fn own_route(&self, to: IpAddr) -> Hop {
        let query = RouteQuery { to, from: None, input: None, mark: 0, ports: None };
        self.hop(&query, self.ask(&query))
    }

    fn ask(&self, query: &RouteQuery) -> RouteAnswer {
        let RouteQuery { to, from, input, mark, ports } = *query;
        let class = (self.class_of(to), from.map(|it| self.class_of(it)), input, mark, ports);
        *self.answers.borrow_mut().entry(class).or_insert_with(|| (self.router)(query))
    }

    fn class_of(&self, address: IpAddr) -> IpNet {
        let is_alone = self.site.is_local(address) || self.site.topology.routes.is_none();
        let longest = self.prefixes_of(address).find(|it| !is_alone && self.prefixes.contains(it));
        longest.unwrap_or(address.into())
    }

    fn prefixes_of(&self, address: IpAddr) -> impl Iterator<Item = IpNet> {
        self.lengths
            .iter()
            .filter_map(move |&length| Some(IpNet::new(address, length).ok()?.trunc()))
    }

    fn longest_match(&self, table: u32, to: IpAddr) -> Option<&'a Route> {
        self.prefixes_of(to).find_map(|prefix| self.routes.get(&(table, prefix)).copied())
    }

    fn hop(&self, query: &RouteQuery, answer: RouteAnswer) -> Hop {
        let blocker = match answer {
            RouteAnswer::Local => return Hop::Local,
            RouteAnswer::Via(NextHop { link, gateway, source, .. }) => {
                let neighbour = gateway.unwrap_or(query.to);
                return Hop::Via(Via { link, neighbour, source, is_sure: true });
            }
            RouteAnswer::Unreachable => self.refusal(query),
            RouteAnswer::Invalid => {
                self.refusal(query).or_else(|| self.site.source_filter(query.input?))
            }
            RouteAnswer::Unknown => None,
        };
        blocker.map_or(Hop::Unknown, Hop::Blocked)
    }

    /// The kernel's answer, unless the route that it has found cannot lead to the destination.
    fn follow(&self, query: &RouteQuery) -> Hop {
        let answer = self.ask(query);
        let (next, via) = match (answer, self.hop(query, answer)) {
            (RouteAnswer::Via(next), Hop::Via(via)) => (next, via),
            (_, hop) => return hop,
        };
        if let Some(link) = self.site.link(via.link).filter(|link| !link.has_carrier) {
            let text = format!("the link {} has no carrier", link.name);
            return Hop::Blocked(route_blocker(Extent::Specific, text, Vec::new()));
        }
        let Some(route) = self.longest_match(next.table, query.to) else { return Hop::Via(via) };
        if self.is_own_pod(query.to) && !self.site.is_pod_link(via.link) {
            if self.comes_back(via.link, query.to) {
                return Hop::Via(Via { is_sure: false, ..via });
            }
            return Hop::Blocked(self.blame(route, query, "leads away from the pod"));
        }
        let mut narrower =
            self.prefixes_of(query.to).filter(|it| it.prefix_len() > route.to.prefix_len());
        match narrower.find(|it| self.pod_routes.contains(it)) {
            Some(lost) if !self.site.leads_to_pods(route) => {
                let text = format!("the route to the pods in {lost} is gone");
                let keys = Vec::from_iter(self.pod_routes.key(&lost).cloned());
                Hop::Blocked(route_blocker(Extent::Specific, text, keys))
            }
            _ => Hop::Via(via),
        }
    }

    /// Whether the main table has an address on the link of one of this node's pods.
    pub fn is_own_pod(&self, address: IpAddr) -> bool {
        let route = self.longest_match(RT_TABLE_MAIN, address).filter(|it| !it.has_gateway);
        route.and_then(|it| it.link).is_some_and(|link| self.site.is_pod_link(link))
            && !self.site.is_local(address)
    }

    /// GKE's netd sends what is for the node's own pods out of the uplink, and takes it in again.
    fn comes_back(&self, link: u32, to: IpAddr) -> bool {
        let (from, input) = (self.stranger_on(link), Some(link));
        let answer = self.ask(&RouteQuery { to, from, input, mark: 0, ports: None });
        self.site.is_outside_link(link)
            && matches!(answer, RouteAnswer::Via(next) if self.site.is_pod_link(next.link))
    }

    /// Blames the route that has sent a reply out of the wrong link.
    pub fn astray(&self, packet: &Packet, via: &Via) -> Option<Blocker> {
        let ((from, input), (to, _)) =
            (*self.samples(&packet.source).first()?, *self.samples(&packet.destination).first()?);
        let query = self.query(packet, from, input, to?);
        let RouteAnswer::Via(next) = self.ask(&query) else { return None };
        let what = format!("sends their replies out of {}", self.site.link(via.link)?.name);
        let blocker = self.blame(self.longest_match(next.table, query.to)?, &query, &what);
        // Clients on the local network may well be answered.
        Some(Blocker { extent: Extent::Specific, ..blocker })
    }

    /// The ip rules that may apply to a packet, in order.
    fn rules_for(&self, query: &RouteQuery) -> impl Iterator<Item = &'a IpRule> {
        let input = self.site.link(query.input.unwrap_or(LOOPBACK)).map(|link| &link.name);
        self.rules.iter().copied().filter(move |rule| {
            let selects =
                rule.from.is_none_or(|net| query.from.is_some_and(|it| net.contains(&it)))
                    && rule.to.is_none_or(|net| net.contains(&query.to))
                    && rule.input_link.as_ref().is_none_or(|name| input == Some(name))
                    && (query.mark ^ rule.mark.0) & rule.mark.1 == 0;
            selects != rule.is_inverted
        })
    }

    /// The route or ip rule that refuses a packet. `None` if its destination has a route.
    fn refusal(&self, query: &RouteQuery) -> Option<Blocker> {
        self.site.topology.routes.as_ref()?;
        for rule in self.rules_for(query) {
            let (table, min_prefix) = match rule.action {
                IpRuleAction::Lookup { table, min_prefix } => (table, min_prefix),
                IpRuleAction::Refuse(word) => return Some(refusing_rule(rule, word)),
                IpRuleAction::Other => continue,
            };
            let Some(route) = self.longest_match(table, query.to) else { continue };
            let what = match route.kind {
                libc::RTN_BLACKHOLE => "is a blackhole",
                libc::RTN_UNREACHABLE => "is of type unreachable",
                libc::RTN_PROHIBIT => "is of type prohibit",
                libc::RTN_THROW => continue,
                _ if rule.has_other_selectors || route.to.prefix_len() < min_prefix => continue,
                _ => return None,
            };
            return Some(self.blame(route, query, what));
        }
        // A kernel without policy routing lists no rules.
        let has_route = self.site.is_local(query.to)
            || self.rules.is_empty() && self.longest_match(RT_TABLE_MAIN, query.to).is_some();
        (!has_route).then(|| route_blocker(Extent::General, NO_ROUTE.into(), Vec::new()))
    }

    fn blame(&self, route: &Route, query: &RouteQuery, what: &str) -> Blocker {
        let (text, keys) = (format!("the route to {} {what}", route.to), route.key.clone());
        let rule = self.rules_for(query).find(
            |rule| matches!(rule.action, IpRuleAction::Lookup { table, .. } if table == route.table),
        );
        // Pod networks put blackholes in the main table, for addresses that are not in use.
        let Some(IpRule { key, .. }) = rule.filter(|_| route.table != RT_TABLE_MAIN) else {
            return route_blocker(Extent::Specific, text, Vec::from_iter(keys));
        };
        let text =
            format!("{text} in table {}, which the ip rule {} selects", route.table, key.name);
        route_blocker(Extent::General, text, keys.into_iter().chain([key.clone()]).collect())
    }
}

/// An address in a network that is not the node's own.
fn host_in(site: &Site<'_>, net: IpNet) -> Option<IpAddr> {
    let skipped = usize::from(net.max_prefix_len() - net.prefix_len() > 1);
    net.hosts().skip(skipped).take(4).find(|&address| !site.is_local(address))
}

fn refusing_rule(rule: &IpRule, word: &str) -> Blocker {
    let is_for_one = rule.to.is_some_and(|net| net.prefix_len() == net.max_prefix_len());
    let extent = if is_for_one { Extent::Specific } else { Extent::General };
    let text = format!("the ip rule {} is of type {word}", rule.key.name);
    route_blocker(extent, text, vec![rule.key.clone()])
}
