//! Links, routes and ip rules as the tracer needs them, from rtnetlink's dumps. No I/O.

use std::net::IpAddr;

use libc::{IFA_ADDRESS, IFA_LOCAL, IFLA_AF_SPEC, IFLA_INFO_DATA, IFLA_INFO_KIND};
use libc::{IFLA_LINKINFO, IFLA_MASTER, RTA_OIF, RTA_PREFSRC, RTM_F_CLONED};

use super::address::ip;
use super::netlink::attr::{Attr, Attrs};
use super::route::{self, FIB_RULE_INVERT, RTA_DST, RTA_GATEWAY, RTA_MULTIPATH, RTA_NH_ID};
use super::route::{RTA_PRIORITY, RTA_SRC, RTA_TABLE, word};
use crate::model::key::Name;
use crate::model::topology::{Interface, IpRule, IpRuleAction, Route};

const IFLA_INET_CONF: u16 = 1;
const IFLA_INET6_CONF: u16 = 2;
const IFLA_BR_NF_CALL_IPTABLES: u16 = 36;
const IFLA_BR_NF_CALL_IP6TABLES: u16 = 37;
/// Places in a link's arrays of settings. IPv4's are numbered from 1.
const IPV4_DEVCONF_FORWARDING: usize = 1;
const IPV4_DEVCONF_ROUTE_LOCALNET: usize = 26;
const DEVCONF_FORCE_FORWARDING: usize = 59;
const RTA_VIA: u16 = 18;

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
const FR_ACT_GOTO: u8 = 2;
const FR_ACT_BLACKHOLE: u8 = 6;
const FR_ACT_UNREACHABLE: u8 = 7;
const FR_ACT_PROHIBIT: u8 = 8;

/// A link, without its addresses.
pub fn link(payload: &[u8]) -> Option<Interface> {
    let (link, attrs) = route::link(payload)?;
    let is_on = |family: i32, kind, place: usize| {
        let all = attrs.inside(IFLA_AF_SPEC).inside(family as u16).get(kind);
        all.and_then(|all| all.data.as_chunks::<4>().0.get(place)).is_some_and(|it| *it != [0; 4])
    };
    let info = attrs.inside(IFLA_LINKINFO);
    let calls = |kind| info.inside(IFLA_INFO_DATA).get(kind).is_some_and(|it| it.data == [1]);
    let kind = Name::from(info.text(IFLA_INFO_KIND).unwrap_or_default());
    Some(Interface {
        index: link.index,
        name: link.name,
        master: word(&attrs, IFLA_MASTER),
        is_up: link.up,
        forwards_ipv4: is_on(libc::AF_INET, IFLA_INET_CONF, IPV4_DEVCONF_FORWARDING - 1),
        forwards_ipv6: is_on(libc::AF_INET6, IFLA_INET6_CONF, DEVCONF_FORCE_FORWARDING),
        routes_localnet: is_on(libc::AF_INET, IFLA_INET_CONF, IPV4_DEVCONF_ROUTE_LOCALNET - 1),
        calls_netfilter: kind == *"bridge"
            && (calls(IFLA_BR_NF_CALL_IPTABLES) || calls(IFLA_BR_NF_CALL_IP6TABLES)),
        kind,
        addresses: Vec::new(),
    })
}

/// An address of global scope, with its link's index.
pub fn address(payload: &[u8]) -> Option<(u32, IpAddr)> {
    let (&[_, _, _, scope, index @ ..], attrs) =
        payload.split_first_chunk::<{ route::ADDRESS_HEADER }>()?;
    let attrs = Attrs(attrs);
    let address = ip(attrs.get(IFA_LOCAL).or(attrs.get(IFA_ADDRESS))?.data)?;
    (scope == libc::RT_SCOPE_UNIVERSE).then_some((u32::from_ne_bytes(index), address))
}

/// `None` for a route that cannot decide where a unicast packet goes. The node's own addresses
/// are known from its links.
pub fn route(payload: &[u8]) -> Option<Route> {
    let (header, attrs) = route::split(payload)?;
    let &[number, to_length, from_length, tos, table, protocol, _, kind, ..] = header;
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
        preferred_source: attrs.get(RTA_PREFSRC).and_then(|attr| ip(attr.data)),
        is_selective: from_length != 0 || tos != 0,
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
        FR_ACT_GOTO => IpRuleAction::Goto,
        FR_ACT_BLACKHOLE => IpRuleAction::Refuse("blackhole"),
        FR_ACT_UNREACHABLE => IpRuleAction::Refuse("unreachable"),
        FR_ACT_PROHIBIT => IpRuleAction::Refuse("prohibit"),
        _ => IpRuleAction::Nop,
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
