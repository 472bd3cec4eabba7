//! Lists the rules, routes and settings of other programs that can stop a connection.

use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::ir::{Action, Rule, Side, Test, Verdict};
use super::{decoder_of, dialect_of};
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Object, Ruleset};
use crate::model::obstacle::{Obstacle, Obstacles};
use crate::model::topology::{Interface, IpRuleAction, Route, Topology};
use crate::model::traffic::NO_ROUTE;
use crate::model::{HashMap, HashSet};
use crate::owners::{self, kube_proxy, neighbours};
use crate::wire::route::RT_TABLE_MAIN;

/// For rules, and again for routes. The rest are known only while they block.
const MAX_OBSTACLES: usize = 3000;

/// One chain or set, as far as it bears on blocks.
struct Summary {
    object: Arc<Object>,
    /// A hash of all in it that steers packets and stops none.
    steering: u64,
    /// Each with its rule's hash. The context covers only the rules ahead of it.
    obstacles: Vec<(Option<u64>, Obstacle)>,
}

/// The node's obstacles. It reads again only the chains that have changed.
#[derive(Default)]
pub struct Inventory {
    summaries: HashMap<Key, Summary>,
    routing: Obstacles,
}

impl Inventory {
    /// Takes the routes, ip rules and settings.
    pub fn set_topology(&mut self, topology: &Topology) {
        self.routing = Obstacles::default();
        for family in [Family::Ipv4, Family::Ipv6] {
            list_routes(topology, family, &mut self.routing);
        }
        let links = topology.links.iter().filter(|it| !it.forwards_ipv4 && it.kind != *"veth");
        let mut off: Vec<_> = links.map(Interface::forwarding_setting).collect();
        if !topology.settings.routes_localnet {
            off.push("net.ipv4.conf.all.route_localnet".into());
        }
        for name in off {
            let key = Scope::new(Backend::Sysctl, Family::Inet, "").key(Kind::Setting, &*name);
            self.routing.objects.insert((key, None), Obstacle::new(&format!("{name} is 0"), 0));
        }
    }

    /// The obstacles in these stores, and in the topology.
    pub fn obstacles(&mut self, stores: &[Ruleset]) -> Obstacles {
        let mut earlier = std::mem::take(&mut self.summaries);
        let mut tables: HashMap<&Scope, u64> = HashMap::default();
        for (key, object) in stores.iter().flatten().filter(|(key, _)| is_firewalls(key)) {
            let known = earlier.remove(key);
            let summary = known
                .filter(|it| Arc::ptr_eq(&it.object, object) || it.object.same_content(object))
                .unwrap_or_else(|| summarise(key, object));
            *tables.entry(&key.scope).or_default() ^= summary.steering;
            self.summaries.insert(key.clone(), summary);
        }
        let mut chains: Vec<_> = self.summaries.iter().collect();
        chains.retain(|(_, summary)| !summary.obstacles.is_empty());
        chains.sort_unstable_by_key(|&(key, summary)| (!summary.object.is_base_chain, key));
        let rules =
            chains.iter().flat_map(|(key, it)| it.obstacles.iter().map(move |it| (key, it)));
        let mut all = self.routing.clone();
        for (&key, (rule, obstacle)) in rules.take(MAX_OBSTACLES) {
            let table = tables.get(&key.scope).copied().unwrap_or_default();
            let obstacle = Obstacle { context: fold(table, obstacle.context), ..obstacle.clone() };
            all.objects.insert((key.clone(), *rule), obstacle);
        }
        all
    }
}

fn fold(hash: u64, value: u64) -> u64 {
    xxh3_64_with_seed(&value.to_le_bytes(), hash)
}

/// kube-proxy's rules and NetworkPolicies change with the cluster, and are no part of a firewall.
fn is_firewalls(key: &Key) -> bool {
    matches!(key.kind, Kind::Chain | Kind::Set)
        && key.is_in_table()
        && !kube_proxy::is_endpoint_chain(key)
        && !neighbours::enforces_network_policy(key)
        && !owners::is_kube_proxys(key)
}

fn summarise(key: &Key, object: &Arc<Object>) -> Summary {
    let name = xxh3_64(key.to_string().as_bytes());
    if key.kind == Kind::Set {
        let steering = object.items.iter().fold(name, |hash, item| fold(hash, item.hash));
        return Summary { object: object.clone(), steering, obstacles: Vec::new() };
    }
    let mut steering = 0;
    let mut obstacles = Vec::new();
    let mut seen = HashMap::default();
    for item in &object.items {
        let rule = dialect_of(key).rule(key, item);
        if can_block(key, &rule) && !bans_one_host(&rule) {
            let shown = decoder_of(key).show_item(key, object, item);
            // Rules that print alike share one entry in the baseline.
            let obstacle = seen.entry(shown).or_insert_with_key(|shown| Obstacle {
                fingerprint: fold(name, item.hash),
                ..Obstacle::new(&format!("the rule `{shown}` in {key}"), steering)
            });
            obstacles.push((Some(item.hash), obstacle.clone()));
        }
        if rule.actions().any(|action| steers(key, action)) {
            steering = fold(steering ^ name, item.hash);
        }
    }
    if decoder_of(key).blocks_traffic(key, object) {
        obstacles.insert(0, (None, Obstacle::new(&format!("the policy of {key}"), steering)));
    }
    Summary { object: object.clone(), steering, obstacles }
}

fn can_block(key: &Key, rule: &Rule) -> bool {
    rule.actions().any(|action| match action {
        Action::VerdictMap(_) | Action::Notrack => true,
        // They let a packet past kube-proxy's NAT.
        Action::Verdict(Verdict::Accept | Verdict::Return) => key.scope.table == *"nat",
        _ => action.stops(),
    })
}

/// Such rules come and go by the thousand, as fail2ban's do, and stop only some clients.
fn bans_one_host(rule: &Rule) -> bool {
    rule.conditions().filter(|it| !it.negated).any(|condition| match &condition.test {
        Test::Address(Side::Source, nets) => {
            nets.iter().all(|net| net.prefix_len() == net.max_prefix_len())
        }
        _ => false,
    })
}

fn steers(key: &Key, action: &Action) -> bool {
    let target = action.chain().map(|name| key.scope.key(Kind::Chain, name.clone()));
    !action.stops() && target.is_none_or(|chain| is_firewalls(&chain))
}

fn list_routes(topology: &Topology, family: Family, all: &mut Obstacles) {
    let routes = topology.routes.iter().flatten();
    let routes = routes.filter(|route| route.to.addr().is_ipv6() == (family == Family::Ipv6));
    let (refusing, leading): (Vec<_>, Vec<_>) = routes.partition(|route| refuses(route));
    let links: HashMap<_, _> = topology.links.iter().map(|link| (link.index, link)).collect();
    let (to_pods, others): (Vec<_>, Vec<_>) =
        leading.into_iter().partition(|route| leads_to_a_pod(route, &links));
    let context = routing_context(topology, family, &to_pods, &others, &links);
    all.no_route.insert(family, Obstacle::new(&format!("{NO_ROUTE} ({family})"), context));
    for route in refusing.into_iter().take(MAX_OBSTACLES / 2) {
        let Some(key) = &route.key else { continue };
        let is_pod_block =
            route.table == RT_TABLE_MAIN && to_pods.iter().any(|it| route.to.contains(&it.to));
        let obstacle = Obstacle::new(&format!("the route to {}", key.name), context);
        all.objects.insert((key.clone(), None), Obstacle { is_pod_block, ..obstacle });
    }
    for rule in topology.rules.iter().filter(|rule| rule.family == family) {
        if matches!(rule.action, IpRuleAction::Refuse(_)) {
            let text = format!("the ip rule {} ({family})", rule.key.name);
            all.objects.insert((rule.key.clone(), None), Obstacle::new(&text, context));
        }
    }
}

fn refuses(route: &Route) -> bool {
    matches!(route.kind, libc::RTN_BLACKHOLE | libc::RTN_UNREACHABLE | libc::RTN_PROHIBIT)
}

/// Whether it is one of the routes that come and go with a veth.
fn leads_to_a_pod(route: &Route, links: &HashMap<u32, &Interface>) -> bool {
    let link = route.link.and_then(|index| links.get(&index));
    (route.to.prefix_len() == route.to.max_prefix_len() || is_link_local(route))
        && !route.has_gateway
        && link.is_some_and(|link| link.kind == *"veth")
}

fn is_link_local(route: &Route) -> bool {
    matches!(route.to.addr(), std::net::IpAddr::V6(address) if address.is_unicast_link_local())
}

/// A hash of the routing, which a pod that comes or goes leaves as it is. A pod that stays and
/// loses its route does change it.
fn routing_context(
    topology: &Topology,
    family: Family,
    to_pods: &[&Route],
    others: &[&Route],
    links: &HashMap<u32, &Interface>,
) -> u64 {
    let mut lines = Vec::new();
    let mut routed = HashSet::default();
    for route in to_pods.iter().chain(others).filter(|route| !is_link_local(route)) {
        routed.extend(route.link);
    }
    for route in others.iter().filter(|route| !is_link_local(route)) {
        let link = route.link.and_then(|index| links.get(&index));
        let name = link.map(|link| link.name.clone()).unwrap_or_default();
        lines.push(format!("{} {} {name}", route.table, route.to));
    }
    for link in topology.links.iter().filter(|it| it.kind == *"veth" && it.master.is_none()) {
        if !routed.is_empty() && !routed.contains(&link.index) {
            lines.push(link.name.to_string());
        }
    }
    for rule in topology.rules.iter().filter(|rule| rule.family == family) {
        let nets = || rule.from.iter().chain(&rule.to);
        let is_for_a_pod = nets().any(|net| net.prefix_len() == net.max_prefix_len());
        if !is_for_a_pod || matches!(rule.action, IpRuleAction::Refuse(_)) {
            let nets: String = nets().map(|net| format!(" {net}")).collect();
            lines.push(format!("{}{nets}", rule.key.name));
        }
    }
    lines.iter().fold(0, |sum, line| sum.wrapping_add(xxh3_64(line.as_bytes())))
}
