//! Links, routes and ip rules as the tracer needs them, from rtnetlink's dumps. No I/O.

use std::net::IpAddr;

use libc::{IFLA_AF_SPEC, IFLA_INFO_DATA, IFLA_INFO_KIND};
use libc::{IFLA_LINKINFO, IFLA_MASTER, RTA_OIF, RTA_PREFSRC, RTM_F_CLONED};

use super::address::{ip, octets};
use super::netlink::attr::{Attr, Attrs, Put};
use super::route::{self, FIB_RULE_INVERT, RTA_DST, RTA_GATEWAY, RTA_MULTIPATH, RTA_NH_ID};
use super::route::{RTA_PRIORITY, RTA_SRC, RTA_TABLE, word};
use crate::model::key::Name;
use crate::model::topology::{Interface, IpRule, IpRuleAction, NextHop, Overlay, Route};
use crate::model::topology::{RouteAnswer, RouteQuery};

const IFLA_INET_CONF: u16 = 1;
const IFLA_INET6_CONF: u16 = 2;
const IFLA_BR_NF_CALL_IPTABLES: u16 = 36;
const IFLA_BR_NF_CALL_IP6TABLES: u16 = 37;
/// Places in a link's arrays of settings. IPv4's are numbered from 1.
const IPV4_DEVCONF_FORWARDING: usize = 1;
const IPV4_DEVCONF_RP_FILTER: usize = 8;
const IPV4_DEVCONF_ROUTE_LOCALNET: usize = 26;
const DEVCONF_FORCE_FORWARDING: usize = 59;
const RTA_VIA: u16 = 18;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTM_F_LOOKUP_TABLE: u32 = 0x1000;
/// `struct ndmsg`.
pub const NEIGHBOUR_HEADER: usize = 12;

const IFLA_VXLAN_GROUP: u16 = 2;
const IFLA_VXLAN_LOCAL: u16 = 4;
const IFLA_VXLAN_L2MISS: u16 = 13;
const IFLA_VXLAN_L3MISS: u16 = 14;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_VXLAN_GROUP6: u16 = 16;
const IFLA_VXLAN_LOCAL6: u16 = 17;
const IFLA_VXLAN_COLLECT_METADATA: u16 = 25;

const FRA_IIFNAME: u16 = 3;
const FRA_FWMARK: u16 = 10;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_FWMASK: u16 = 16;
const FRA_PROTOCOL: u16 = 21;
const FRA_GOTO: u16 = 4;
/// The attributes of an ip rule that the tracer reads, or that select nothing.
const KNOWN_IN_RULE: [u16; 10] = [
    RTA_DST,
    RTA_SRC,
    FRA_IIFNAME,
    FRA_GOTO,
    RTA_PRIORITY,
    FRA_FWMARK,
    FRA_SUPPRESS_PREFIXLEN,
    RTA_TABLE,
    FRA_FWMASK,
    FRA_PROTOCOL,
];
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_BLACKHOLE: u8 = 6;
const FR_ACT_UNREACHABLE: u8 = 7;
const FR_ACT_PROHIBIT: u8 = 8;

/// A link, without its addresses.
pub fn link(payload: &[u8]) -> Option<Interface> {
    let (link, attrs) = route::link(payload)?;
    let flags = u32::from_ne_bytes(*payload.get(8..)?.first_chunk()?).cast_signed();
    let ipv4 = attrs.inside(IFLA_AF_SPEC).inside(libc::AF_INET as u16).get(IFLA_INET_CONF);
    let ipv6 = attrs.inside(IFLA_AF_SPEC).inside(libc::AF_INET6 as u16).get(IFLA_INET6_CONF);
    let info = attrs.inside(IFLA_LINKINFO);
    let calls = |kind| info.inside(IFLA_INFO_DATA).get(kind).is_some_and(|it| it.data == [1]);
    let kind = Name::from(info.text(IFLA_INFO_KIND).unwrap_or_default());
    Some(Interface {
        index: link.index,
        name: link.name,
        master: word(&attrs, IFLA_MASTER),
        is_up: link.up,
        has_carrier: flags & libc::IFF_LOWER_UP != 0,
        discovers_neighbours: flags & (libc::IFF_NOARP | libc::IFF_LOOPBACK) == 0,
        rp_filter: setting(ipv4, IPV4_DEVCONF_RP_FILTER - 1),
        overlay: (kind == *"vxlan").then(|| overlay(&info.inside(IFLA_INFO_DATA))).flatten(),
        forwards_ipv4: setting(ipv4, IPV4_DEVCONF_FORWARDING - 1) != 0,
        forwards_ipv6: setting(ipv6, DEVCONF_FORCE_FORWARDING) != 0,
        routes_localnet: setting(ipv4, IPV4_DEVCONF_ROUTE_LOCALNET - 1) != 0,
        calls_netfilter: kind == *"bridge"
            && (calls(IFLA_BR_NF_CALL_IPTABLES) || calls(IFLA_BR_NF_CALL_IP6TABLES)),
        kind,
        addresses: Vec::new(),
    })
}

/// One of a link's settings.
fn setting(all: Option<Attr<'_>>, place: usize) -> u8 {
    let value = all.and_then(|all| all.data.as_chunks::<4>().0.get(place).copied());
    value.map_or(0, |it| u32::from_ne_bytes(it).try_into().unwrap_or(u8::MAX))
}

/// `None` for a link whose packets eBPF or Open vSwitch address.
fn overlay(attrs: &Attrs<'_>) -> Option<Overlay> {
    let port = attrs.be16(IFLA_VXLAN_PORT)?;
    let mut given = attrs.clone().filter(|attr| attr.data.iter().any(|&byte| byte != 0));
    let finders = [IFLA_VXLAN_GROUP, IFLA_VXLAN_GROUP6, IFLA_VXLAN_L2MISS, IFLA_VXLAN_L3MISS];
    let finds_peers = given.clone().any(|attr| finders.contains(&attr.kind));
    let source = given.clone().find(|it| [IFLA_VXLAN_LOCAL, IFLA_VXLAN_LOCAL6].contains(&it.kind));
    let source = source.and_then(|attr| ip(attr.data));
    let is_steered = given.any(|attr| attr.kind == IFLA_VXLAN_COLLECT_METADATA);
    (!is_steered).then(|| Overlay { port, source, finds_peers, ..Overlay::default() })
}

/// Notes an entry of the neighbour tables or of a forwarding database on its link. `links` are
/// sorted by index.
pub fn add_neighbour(payload: &[u8], links: &mut [Interface]) -> Option<()> {
    let (&[family, _, _, _, a, b, c, d, low, high, ..], attrs) =
        payload.split_first_chunk::<NEIGHBOUR_HEADER>()?;
    let at = links.binary_search_by_key(&u32::from_ne_bytes([a, b, c, d]), |it| it.index).ok()?;
    let (link, attrs) = (&mut links[at], Attrs(attrs));
    let (address, mac) =
        (ip(attrs.get(libc::NDA_DST)?.data)?, attrs.get(libc::NDA_LLADDR)?.array()?);
    let is_fixed = u16::from_ne_bytes([low, high]) & libc::NUD_PERMANENT != 0;
    link.discovers_neighbours &= !(is_fixed && address.is_ipv6());
    let overlay = link.overlay.as_mut()?;
    if i32::from(family) == libc::AF_BRIDGE {
        // The entry for no address takes all that have none of their own.
        overlay.finds_peers |= mac == [0; 6];
        overlay.peers.insert(mac, address);
    } else {
        overlay.neighbours.insert(address, mac);
    }
    Some(())
}

/// The body of the `RTM_GETROUTE` request that asks where a packet goes.
pub fn put_query(out: &mut Vec<u8>, query: &RouteQuery) {
    let (family, bits) =
        if query.to.is_ipv6() { (libc::AF_INET6, 128) } else { (libc::AF_INET, 32) };
    out.extend([family as u8, bits, if query.from.is_some() { bits } else { 0 }, 0, 0, 0, 0, 0]);
    out.extend(if query.to.is_ipv6() { 0 } else { RTM_F_LOOKUP_TABLE }.to_ne_bytes());
    out.put(RTA_DST, &octets(query.to));
    out.put(libc::RTA_MARK, &query.mark.to_ne_bytes());
    if let Some(from) = query.from {
        out.put(RTA_SRC, &octets(from));
    }
    if let Some(link) = query.input {
        out.put(libc::RTA_IIF, &link.to_ne_bytes());
    }
    if let Some((protocol, from, to)) = query.ports {
        out.put(RTA_IP_PROTO, &[protocol]);
        out.put(RTA_SPORT, &from.to_be_bytes());
        out.put(RTA_DPORT, &to.to_be_bytes());
    }
}

/// Reads the reply to such a request.
pub fn answer(payload: &[u8]) -> Option<RouteAnswer> {
    let (&[_, _, _, _, table, _, _, kind, ..], attrs) = route::split(payload)?;
    // A gateway of the other family follows two bytes that name its own.
    let foreign = attrs.get(RTA_VIA).and_then(|attr| attr.data.get(2..));
    match kind {
        libc::RTN_LOCAL => Some(RouteAnswer::Local),
        libc::RTN_UNICAST => Some(RouteAnswer::Via(NextHop {
            link: word(&attrs, RTA_OIF)?,
            gateway: attrs.get(RTA_GATEWAY).map(|attr| attr.data).or(foreign).and_then(ip),
            source: attrs.get(RTA_PREFSRC).and_then(|attr| ip(attr.data)),
            table: word(&attrs, RTA_TABLE).unwrap_or(table.into()),
        })),
        _ => None,
    }
}

/// An address of global scope, with its link's index.
pub fn address(payload: &[u8]) -> Option<(u32, IpAddr)> {
    let &[_, _, _, scope] = payload.first_chunk()?;
    route::own_address(payload).filter(|_| scope == libc::RT_SCOPE_UNIVERSE)
}

/// `None` for a route that cannot decide where a unicast packet goes. The node's own addresses
/// are known from its links.
pub fn route(payload: &[u8]) -> Option<Route> {
    let (header, attrs) = route::split(payload)?;
    let &[number, to_length, _, _, table, protocol, _, kind, ..] = header;
    let is_own_address = protocol == libc::RTPROT_KERNEL && kind == libc::RTN_LOCAL;
    let is_group = matches!(kind, libc::RTN_BROADCAST | libc::RTN_MULTICAST | libc::RTN_ANYCAST);
    if route::flags(header) & RTM_F_CLONED != 0 || is_own_address || is_group {
        return None;
    }
    let first_hop = attrs.get(RTA_MULTIPATH).and_then(|attr| route::hops(attr.data).next());
    let first_link = first_hop.map(|(&[_, _, _, _, index @ ..], _)| u32::from_ne_bytes(index));
    let has = |kind| attrs.get(kind).is_some();
    let link = word(&attrs, RTA_OIF).or(first_link);
    Some(Route {
        key: route::route_key(payload),
        table: word(&attrs, RTA_TABLE).unwrap_or(table.into()),
        to: route::prefix(route::family(number)?, attrs.get(RTA_DST), to_length)?,
        kind,
        metric: word(&attrs, RTA_PRIORITY).unwrap_or(0),
        link,
        has_gateway: [RTA_GATEWAY, RTA_VIA, RTA_MULTIPATH].into_iter().any(has)
            || link.is_none() && has(RTA_NH_ID),
    })
}

pub fn ip_rule(payload: &[u8]) -> Option<IpRule> {
    let (header, attrs) = route::split(payload)?;
    let &[number, to_length, from_length, tos, table, _, _, action, ..] = header;
    let family = route::family(number)?;
    let prefix = |kind, length| route::prefix(family, Some(attrs.get(kind)?), length);
    // The kernel gives -1 where nothing is suppressed.
    let suppressed = word(&attrs, FRA_SUPPRESS_PREFIXLEN).and_then(|it| u8::try_from(it).ok());
    let action = match action {
        FR_ACT_TO_TBL => IpRuleAction::Lookup {
            table: word(&attrs, RTA_TABLE).unwrap_or(table.into()),
            min_prefix: suppressed.map_or(0, |length| length.saturating_add(1)),
        },
        FR_ACT_BLACKHOLE => IpRuleAction::Refuse("blackhole"),
        FR_ACT_UNREACHABLE => IpRuleAction::Refuse("unreachable"),
        FR_ACT_PROHIBIT => IpRuleAction::Refuse("prohibit"),
        _ => IpRuleAction::Other,
    };
    Some(IpRule {
        key: route::rule_key(payload)?,
        family,
        from: prefix(RTA_SRC, from_length),
        to: prefix(RTA_DST, to_length),
        mark: (word(&attrs, FRA_FWMARK).unwrap_or(0), word(&attrs, FRA_FWMASK).unwrap_or(0)),
        input_link: attrs.get(FRA_IIFNAME).map(Attr::text).map(Name::from),
        has_other_selectors: tos != 0 || attrs.clone().any(|it| !KNOWN_IN_RULE.contains(&it.kind)),
        is_inverted: route::flags(header) & FIB_RULE_INVERT != 0,
        action,
    })
}
