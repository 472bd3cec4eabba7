//! Routes, ip rules and addresses, as the requests that would add them. No I/O.
//!
//! A link that is made again gets a new index, so a route's body holds links by name.

use std::fmt::Write;
use std::net::IpAddr;

use ipnet::IpNet;
use libc::{IFA_ADDRESS, IFA_BROADCAST, IFA_LOCAL, IFLA_IFNAME, RTA_OIF, RTM_F_CLONED};

use super::address::ip;
use super::netlink::attr::{Attr, Attrs, Put, align};
use crate::model::key::{Backend, Family, Key, Kind, Name, Scope};

/// `struct rtmsg` and `struct fib_rule_hdr`; `struct ifaddrmsg`; `struct ifinfomsg`; `struct rtnexthop`.
pub const HEADER: usize = 12;
pub const ADDRESS_HEADER: usize = 8;
pub const LINK_HEADER: usize = 16;
const HOP_HEADER: usize = 8;

pub const RTA_DST: u16 = 1;
pub const RTA_SRC: u16 = 2;
pub const RTA_GATEWAY: u16 = 5;
pub const RTA_PRIORITY: u16 = 6;
pub const RTA_MULTIPATH: u16 = 9;
pub const RTA_TABLE: u16 = 15;
pub const RTA_NH_ID: u16 = 30;
/// nfmend's own: the name of the route's link, or of each next hop's in turn.
pub const LINK_NAME: u16 = 0x3f00;
/// The cache's statistics, the time left, and padding.
const VOLATILE: [u16; 3] = [12, 23, 24];
/// What a next-hop object supplies, and a request may not repeat.
const FROM_NEXTHOP: [u16; 7] = [RTA_OIF, RTA_GATEWAY, RTA_MULTIPATH, 11, 18, 21, 22];

pub const RT_TABLE_MAIN: u32 = 254;
pub const RTNH_F_ONLINK: u8 = 4;
pub const FIB_RULE_INVERT: u32 = 2;
const RTPROT_RA: u8 = 9;
/// Routes that the kernel derives from redirects, addresses and router advertisements.
const KERNEL_PROTOCOLS: [u8; 3] = [libc::RTPROT_REDIRECT, libc::RTPROT_KERNEL, RTPROT_RA];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: Name,
    pub up: bool,
    pub is_veth: bool,
}

/// Why a request cannot be made yet.
#[derive(Debug, thiserror::Error)]
pub enum NotReady {
    #[error("link {0} is down; what depends on it returns when the link does")]
    Down(Name),
    #[error("link {0} does not exist; restart the program that makes it")]
    Missing(Name),
    #[error("what was saved of it is malformed")]
    Malformed,
}

/// A link, and its message's attributes.
pub fn link(payload: &[u8]) -> Option<(Link, Attrs<'_>)> {
    let &[_, index, flags, ..] = payload.as_chunks().0 else { return None };
    let attrs = Attrs(payload.get(LINK_HEADER..)?);
    let link = Link {
        index: u32::from_ne_bytes(index),
        name: attrs.text(IFLA_IFNAME)?.into(),
        up: u32::from_ne_bytes(flags) & libc::IFF_UP as u32 != 0,
        is_veth: attrs.inside(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND) == Some(b"veth"),
    };
    Some((link, attrs))
}

/// A 32-bit attribute in the host's byte order.
pub fn word(attrs: &Attrs<'_>, kind: u16) -> Option<u32> {
    attrs.get(kind)?.array().map(u32::from_ne_bytes)
}

pub fn flags(header: &[u8; HEADER]) -> u32 {
    u32::from_ne_bytes([header[8], header[9], header[10], header[11]])
}

/// The header and the attributes of a route, an ip rule or a neighbour.
pub fn split(payload: &[u8]) -> Option<(&[u8; HEADER], Attrs<'_>)> {
    payload.split_first_chunk().map(|(header, attrs)| (header, Attrs(attrs)))
}

pub fn family(number: u8) -> Option<Family> {
    match i32::from(number) {
        libc::AF_INET => Some(Family::Ipv4),
        libc::AF_INET6 => Some(Family::Ipv6),
        _ => None,
    }
}

/// The network in an address attribute, which a default route lacks.
pub fn prefix(family: Family, attr: Option<Attr<'_>>, length: u8) -> Option<IpNet> {
    let any: &[u8] = if family == Family::Ipv6 { &[0; 16] } else { &[0; 4] };
    IpNet::new(ip(attr.map_or(any, |attr| attr.data))?, length).ok()
}

/// `None` for a route that is the kernel's own business.
pub fn route_key(payload: &[u8]) -> Option<Key> {
    let (header, attrs) = split(payload)?;
    let &[number, to_length, from_length, tos, table, protocol, ..] = header;
    let family = family(number)?;
    // Cilium calls its routes the kernel's, which never makes a default route or one with a gateway.
    let is_disguised =
        protocol == libc::RTPROT_KERNEL && (to_length == 0 || attrs.get(RTA_GATEWAY).is_some());
    if flags(header) & RTM_F_CLONED != 0 || KERNEL_PROTOCOLS.contains(&protocol) && !is_disguised {
        return None;
    }
    let mut name = prefix(family, attrs.get(RTA_DST), to_length)?.to_string();
    if from_length != 0 {
        write!(name, " from {}", prefix(family, attrs.get(RTA_SRC), from_length)?).ok()?;
    }
    let table = word(&attrs, RTA_TABLE).unwrap_or(table.into());
    let metric = word(&attrs, RTA_PRIORITY).unwrap_or(0);
    for (label, value, usual) in
        [("tos", tos.into(), 0), ("table", table, RT_TABLE_MAIN), ("metric", metric, 0)]
    {
        if value != usual {
            write!(name, " {label} {value}").ok()?;
        }
    }
    Some(Scope::new(Backend::Route, family, "").key(Kind::Route, name.as_str()))
}

/// The next hops in a multipath attribute, each with its header.
pub fn hops(mut data: &[u8]) -> impl Iterator<Item = (&[u8; HOP_HEADER], &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(*data.first_chunk()?));
        let hop = data.get(..length)?.split_first_chunk()?;
        data = data.get(align(length)..).unwrap_or_default();
        Some(hop)
    })
}

/// Copies next hops with their state flags cleared and their links' indexes passed through `swap`.
fn put_hops(out: &mut Vec<u8>, attr: Attr<'_>, mut swap: impl FnMut(u32) -> u32) {
    out.put_with(attr.kind, |out| {
        for (&[l0, l1, flags, weight, index @ ..], attrs) in hops(attr.data) {
            out.extend([l0, l1, flags & RTNH_F_ONLINK, weight]);
            out.extend(swap(u32::from_ne_bytes(index)).to_ne_bytes());
            out.extend(attrs);
            out.resize(align(out.len()), 0);
        }
    });
}

/// `None` if the route has a link that `links` lacks.
pub fn route_body(payload: &[u8], links: &[Link]) -> Option<Vec<u8>> {
    let (header, attrs) = split(payload)?;
    let by_object = attrs.get(RTA_NH_ID).is_some();
    let kept = if by_object { 0 } else { flags(header) & u32::from(RTNH_F_ONLINK) };
    let mut body = [&header[..8], &kept.to_ne_bytes()].concat();
    let mut indexes = Vec::new();
    for attr in attrs {
        match attr.kind {
            kind if VOLATILE.contains(&kind) || by_object && FROM_NEXTHOP.contains(&kind) => {}
            RTA_OIF => indexes.push(u32::from_ne_bytes(attr.array()?)),
            RTA_MULTIPATH => put_hops(&mut body, attr, |index| {
                indexes.push(index);
                0
            }),
            _ => body.put_attr(attr),
        }
    }
    for index in indexes {
        body.put_text(LINK_NAME, links.iter().find(|link| link.index == index)?.name.as_bytes());
    }
    Some(body)
}

/// Whether a route's body leads straight to one address.
pub fn is_on_link_host(family: Family, body: &[u8]) -> bool {
    let host_length = if family == Family::Ipv6 { 128 } else { 32 };
    split(body)
        .is_some_and(|(header, attrs)| header[1] == host_length && attrs.get(RTA_GATEWAY).is_none())
}

pub fn link_names(body: &[u8]) -> impl Iterator<Item = Name> {
    let attrs = split(body).map(|(_, attrs)| attrs).unwrap_or_default();
    attrs.filter(|attr| attr.kind == LINK_NAME).map(|attr| attr.text().into())
}

pub fn index_if_up(name: Name, links: &[Link]) -> Result<u32, NotReady> {
    match links.iter().find(|link| link.name == name) {
        Some(link) if link.up => Ok(link.index),
        Some(_) => Err(NotReady::Down(name)),
        None => Err(NotReady::Missing(name)),
    }
}

/// The request for a route's body, or why its links do not allow one.
pub fn route_request(body: &[u8], links: &[Link]) -> Result<Vec<u8>, NotReady> {
    let (header, attrs) = split(body).ok_or(NotReady::Malformed)?;
    let indexes = link_names(body).map(|name| index_if_up(name, links));
    let mut indexes = indexes.collect::<Result<Vec<_>, _>>()?.into_iter();
    let mut request = header.to_vec();
    for attr in attrs {
        match attr.kind {
            LINK_NAME => {}
            RTA_MULTIPATH => put_hops(&mut request, attr, |_| indexes.next().unwrap_or(0)),
            _ => request.put_attr(attr),
        }
    }
    if let Some(index) = indexes.next() {
        request.put(RTA_OIF, &index.to_ne_bytes());
    }
    Ok(request)
}

pub fn rule_key(payload: &[u8]) -> Option<Key> {
    let (header, attrs) = split(payload)?;
    let priority = word(&attrs, RTA_PRIORITY).unwrap_or(0).to_string();
    Some(Scope::new(Backend::Route, family(header[0])?, "").key(Kind::IpRule, priority.as_str()))
}

/// Leaves out the flags that only say whether the rule's links and its target exist just now.
pub fn rule_body(payload: &[u8]) -> Option<Vec<u8>> {
    let (header, attrs) = split(payload)?;
    Some([&header[..8], &(flags(header) & FIB_RULE_INVERT).to_ne_bytes(), attrs.0].concat())
}

/// An address's link, and the address itself.
pub fn own_address(payload: &[u8]) -> Option<(u32, IpAddr)> {
    let (&[_, _, _, _, index @ ..], attrs) = payload.split_first_chunk::<ADDRESS_HEADER>()?;
    // Where there are both, IFA_ADDRESS is the far end of a point-to-point link.
    let address = Attrs(attrs).get(IFA_LOCAL).or(Attrs(attrs).get(IFA_ADDRESS))?;
    Some((u32::from_ne_bytes(index), ip(address.data)?))
}

/// An address's link, its key, and its request with a link index of zero.
pub fn address(payload: &[u8]) -> Option<(u32, Key, Vec<u8>)> {
    const IFA_FLAGS: u16 = 8;
    /// `nodad` and `noprefixroute`. The other flags are state.
    const CHOSEN: u32 = 0x2 | 0x200;
    let (&[number, length, _, scope, index @ ..], attrs) =
        payload.split_first_chunk::<ADDRESS_HEADER>()?;
    let (family, attrs) = (family(number)?, Attrs(attrs));
    let name =
        prefix(family, Some(attrs.get(IFA_LOCAL).or(attrs.get(IFA_ADDRESS))?), length)?.to_string();
    let mut body = vec![number, length, 0, scope, 0, 0, 0, 0];
    for attr in
        attrs.clone().filter(|attr| [IFA_ADDRESS, IFA_LOCAL, IFA_BROADCAST].contains(&attr.kind))
    {
        body.put_attr(attr);
    }
    body.put(IFA_FLAGS, &(word(&attrs, IFA_FLAGS).unwrap_or(0) & CHOSEN).to_ne_bytes());
    let key = Scope::new(Backend::Address, family, "").key(Kind::Address, name.as_str());
    Some((u32::from_ne_bytes(index), key, body))
}
