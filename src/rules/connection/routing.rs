//! Route lookups, policy routing included, and the settings that allow forwarding.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::topology::{IpRule, IpRuleAction, Route};
use crate::model::traffic::{Blocker, BlockerKind, Extent, NO_ROUTE};
use crate::rules::machine::{Link, Packet, Truth};
use crate::rules::site::{LOOPBACK, Site};
use crate::wire::route::RT_TABLE_MAIN;

/// Where the routes send a packet.
pub enum Hop<'a> {
    Local,
    Via(&'a Route),
    Blocked(Blocker),
    Unknown,
}

fn route_blocker(extent: Extent, text: String, keys: Vec<Key>) -> Blocker {
    Blocker { kind: BlockerKind::Route, extent, text, keys, rule: None }
}

pub fn setting_blocker(name: &str, text: String) -> Blocker {
    let key = Scope::new(Backend::Sysctl, Family::Inet, "").key(Kind::Setting, name);
    Blocker {
        kind: BlockerKind::Setting,
        extent: Extent::General,
        text,
        keys: vec![key],
        rule: None,
    }
}

impl<'a> Site<'a> {
    pub fn route(&self, packet: &Packet, to: IpAddr) -> Hop<'a> {
        if self.is_local(to) {
            return Hop::Local;
        }
        if self.topology.routes.is_none() {
            return Hop::Unknown;
        }
        // A rule that holds for only some packets is passed over, so a failure after it is unsure.
        let mut is_sure = true;
        let mut hop = None;
        for rule in self.topology.rules.iter().filter(|rule| rule.family == self.family) {
            match self.selects(rule, packet, to) {
                Truth::Yes => hop = self.follow(rule, to),
                Truth::No => {}
                _ => is_sure &= self.follow(rule, to).is_none(),
            }
            if hop.is_some() {
                break;
            }
        }
        // A kernel without policy routing lists no rules.
        if self.topology.rules.iter().all(|rule| rule.family != self.family) {
            hop = self.longest_match(RT_TABLE_MAIN, to).map(|route| self.hop(route, None, to));
        }
        let no_route = || route_blocker(Extent::General, NO_ROUTE.into(), Vec::new());
        match hop.unwrap_or_else(|| Hop::Blocked(no_route())) {
            Hop::Blocked(_) if !is_sure => Hop::Unknown,
            hop => hop,
        }
    }

    fn selects(&self, rule: &IpRule, packet: &Packet, to: IpAddr) -> Truth {
        let input = if packet.source.link == Link::None {
            Link::Known(LOOPBACK)
        } else {
            packet.source.link
        };
        let (value, mask) = rule.mark;
        let answers = [
            rule.from.map(|net| self.is_within(packet.source.host, &[net])),
            rule.to.map(|net| net.contains(&to).into()),
            rule.input_link.as_ref().map(|name| self.link_is(input, |link| link.name == *name)),
            (mask != 0).then(|| packet.mark.is(value & mask, mask)),
            rule.has_other_selectors.then_some(Truth::Unknown),
        ];
        let holds = answers.into_iter().flatten().min().unwrap_or(Truth::Yes);
        if rule.is_inverted { holds.negated() } else { holds }
    }

    /// `None` if the next rule is to be tried.
    fn follow(&self, rule: &IpRule, to: IpAddr) -> Option<Hop<'a>> {
        match rule.action {
            IpRuleAction::Lookup { table, min_prefix } => {
                let route = self.longest_match(table, to)?;
                let is_suppressed =
                    route.kind == libc::RTN_UNICAST && route.to.prefix_len() < min_prefix;
                (route.kind != libc::RTN_THROW && !is_suppressed)
                    .then(|| self.hop(route, Some(rule), to))
            }
            IpRuleAction::Refuse(word) => {
                let is_for_one =
                    rule.to.is_some_and(|net| net.prefix_len() == net.max_prefix_len());
                let extent = if is_for_one { Extent::Specific } else { Extent::General };
                let text = format!("the ip rule {} is of type {word}", rule.key.name);
                Some(Hop::Blocked(route_blocker(extent, text, vec![rule.key.clone()])))
            }
            IpRuleAction::Nop => None,
            IpRuleAction::Goto => Some(Hop::Unknown),
        }
    }

    fn longest_match(&self, table: u32, to: IpAddr) -> Option<&'a Route> {
        let mut prefixes = self.prefix_lengths.iter().filter_map(|&it| IpNet::new(to, it).ok());
        prefixes.find_map(|prefix| self.routes.get(&(table, prefix.trunc())).copied())
    }

    fn hop(&self, route: &'a Route, rule: Option<&IpRule>, to: IpAddr) -> Hop<'a> {
        let what = match route.kind {
            _ if route.is_selective => return Hop::Unknown,
            libc::RTN_LOCAL => return Hop::Local,
            libc::RTN_UNICAST if self.diverts_from_pod(route, to) => "leads away from the pod",
            libc::RTN_UNICAST => return Hop::Via(route),
            libc::RTN_BLACKHOLE => "is a blackhole",
            libc::RTN_UNREACHABLE => "is of type unreachable",
            libc::RTN_PROHIBIT => "is of type prohibit",
            _ => return Hop::Unknown,
        };
        let mut text = format!("the route to {} {what}", route.to);
        let mut keys = Vec::from_iter(route.key.clone());
        // Pod networks put such routes in the main table for addresses that are not in use.
        let mut extent = Extent::Specific;
        if let Some(rule) = rule.filter(|_| route.table != RT_TABLE_MAIN) {
            text +=
                &format!(" in table {}, which the ip rule {} selects", route.table, rule.key.name);
            keys.push(rule.key.clone());
            extent = Extent::General;
        }
        Hop::Blocked(route_blocker(extent, text, keys))
    }

    /// Whether a policy route sends the packets for one of this node's pods out of another link.
    fn diverts_from_pod(&self, route: &Route, to: IpAddr) -> bool {
        let pods_link = self
            .longest_match(RT_TABLE_MAIN, to)
            .filter(|it| !it.has_gateway)
            .and_then(|it| it.link);
        route.table != RT_TABLE_MAIN
            && pods_link.is_some_and(|index| self.is_pod_link(index))
            && route.link.is_some_and(|index| !self.is_pod_link(index))
    }

    /// Why packets that arrive on this link are not forwarded, if they are not.
    pub fn refuses_to_forward(&self, input: Link) -> Option<Blocker> {
        let is_v6 = self.family == Family::Ipv6;
        if is_v6 && self.topology.settings.forwards_ipv6 {
            return None;
        }
        let forwards =
            self.link_is(input, |it| if is_v6 { it.forwards_ipv6 } else { it.forwards_ipv4 });
        if forwards != Truth::No {
            return None;
        }
        let link = match input {
            Link::Known(index) => self.link(index),
            _ => self.pod_links.first().copied(),
        };
        let name = if is_v6 {
            "net.ipv6.conf.all.forwarding".to_owned()
        } else if self.topology.links.iter().all(|link| !link.forwards_ipv4) {
            "net.ipv4.ip_forward".to_owned()
        } else {
            link?.forwarding_setting()
        };
        Some(setting_blocker(&name, format!("{name} is 0")))
    }
}
