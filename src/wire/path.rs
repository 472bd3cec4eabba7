//! The parts of a path to another node: routes, ip rules, permanent neighbours, tunnels' FDB
//! entries and addresses. No I/O.
//!
//! Every body starts with a header of `route::HEADER` bytes, and holds its links by name.

use ipnet::IpNet;
use libc::{NDA_DST, NDA_LLADDR, NUD_PERMANENT, RTA_OIF};
use libc::{RTM_DELADDR, RTM_DELNEIGH, RTM_DELROUTE, RTM_DELRULE};
use libc::{RTM_NEWADDR, RTM_NEWNEIGH, RTM_NEWROUTE, RTM_NEWRULE};

use super::address::ip;
use super::netlink::attr::Put;
use super::netlink::message::Message;
use super::route::{self, ADDRESS_HEADER, HEADER, LINK_NAME, Link, NotReady};
use super::route::{RTA_DST, RTA_GATEWAY, RTA_TABLE};
use crate::model::key::{Backend, Family, Key, Kind, Name, Scope};

/// The attributes of a neighbour that a request repeats: its addresses, VLAN, port, VNIs, protocol.
const IN_NEIGHBOUR: [u16; 7] = [NDA_DST, NDA_LLADDR, 5, 6, 7, 11, 12];
/// An FDB entry with this names a second link, by its index.
const NDA_IFINDEX: u16 = 8;

/// One part of a path, as a dump or an event tells of it.
pub struct Entry {
    /// What the kernel tells it from others by.
    pub key: Key,
    /// The same with a route's protocol and link, by which a pod network's routes are known.
    pub full_key: Key,
    /// The table that a route is in.
    pub table: Option<u32>,
    /// The link that an address is on.
    pub link: Option<Name>,
    pub protocol: u8,
    /// Someone has configured it: the kernel did not learn it, and it does not expire.
    pub is_static: bool,
}

/// `None` for a message about anything else.
pub fn entry(message: Message<'_>, links: &[Link]) -> Option<Entry> {
    let payload = message.payload;
    let (key, is_static) = match message.kind {
        RTM_NEWROUTE | RTM_DELROUTE => return route_entry(payload, links),
        RTM_NEWRULE | RTM_DELRULE => (route::rule_key(payload)?, true),
        RTM_NEWADDR | RTM_DELADDR => {
            let (index, key, _) = route::address(payload)?;
            let is_permanent = u32::from(*payload.get(2)?) & libc::IFA_F_PERMANENT != 0;
            let is_link_local = key.name.as_bytes().starts_with(b"fe80:");
            let link = name_of(index, links)?;
            (
                on_link(key.scope.family, Kind::Address, key.name, link),
                is_permanent && !is_link_local,
            )
        }
        RTM_NEWNEIGH | RTM_DELNEIGH => neighbour_key(payload, links)?,
        _ => return None,
    };
    let link = link_index(payload).filter(|_| key.kind == Kind::Address);
    let link = link.and_then(|index| name_of(index, links)).cloned();
    Some(Entry { full_key: key.clone(), key, table: None, link, protocol: 0, is_static })
}

fn route_entry(payload: &[u8], links: &[Link]) -> Option<Entry> {
    let (key, (header, attrs)) = (route::route_key(payload)?, route::split(payload)?);
    let link = route::word(&attrs, RTA_OIF).and_then(|index| name_of(index, links));
    let link = link.map_or_else(|| "none".into(), Name::to_string);
    let name = format!("{} proto {} dev {link}", key.name, header[5]);
    let full_key = key.scope.key(Kind::Route, name.as_str());
    Some(Entry {
        key,
        full_key,
        table: table(payload),
        link: None,
        protocol: header[5],
        is_static: true,
    })
}

fn neighbour_key(payload: &[u8], links: &[Link]) -> Option<(Key, bool)> {
    let (header, attrs) = route::split(payload)?;
    let (link, address) = (name_of(link_index(payload)?, links)?, ip(attrs.get(NDA_DST)?.data)?);
    let is_static = u16::from_ne_bytes([header[8], header[9]]) & NUD_PERMANENT != 0
        && attrs.get(NDA_IFINDEX).is_none();
    let key = match i32::from(header[0]) {
        libc::AF_BRIDGE => fdb_key(attrs.get(NDA_LLADDR)?.data, link),
        _ => on_link(route::family(header[0])?, Kind::Neighbour, address, link),
    };
    Some((key, is_static))
}

fn on_link(family: Family, kind: Kind, what: impl std::fmt::Display, link: &Name) -> Key {
    Scope::new(Backend::Route, family, "").key(kind, format!("{what} dev {link}").as_str())
}

fn fdb_key(address: &[u8], link: &Name) -> Key {
    on_link(Family::Bridge, Kind::Neighbour, hardware_address(address), link)
}

/// As `ip` prints it.
pub fn hardware_address(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(":")
}

fn name_of(index: u32, links: &[Link]) -> Option<&Name> {
    links.iter().find(|link| link.index == index).map(|link| &link.name)
}

/// The link that a message about a link, an address or a neighbour is about.
pub fn link_index(payload: &[u8]) -> Option<u32> {
    Some(u32::from_ne_bytes(*payload.get(4..)?.first_chunk()?))
}

/// The table that a route is in, or that an ip rule looks up.
pub fn table(body: &[u8]) -> Option<u32> {
    let (header, attrs) = route::split(body)?;
    Some(route::word(&attrs, RTA_TABLE).unwrap_or(header[4].into()))
}

/// The addresses that a route leads to, or that an ip rule selects by. `None` for all of them.
pub fn destination(family: Family, body: &[u8]) -> Option<IpNet> {
    let (header, attrs) = route::split(body)?;
    route::prefix(family, Some(attrs.get(RTA_DST)?), header[1])
}

/// The neighbour to which a route's body sends packets.
pub fn gateway(family: Family, body: &[u8]) -> Option<Key> {
    let address = ip(route::split(body)?.1.get(RTA_GATEWAY)?.data)?;
    Some(on_link(family, Kind::Neighbour, address, &route::link_names(body).next()?))
}

/// The FDB entry that tells a tunnel where the neighbour with this body is.
pub fn tunnel_peer(body: &[u8]) -> Option<Key> {
    Some(fdb_key(route::split(body)?.1.get(NDA_LLADDR)?.data, &route::link_names(body).next()?))
}

/// What is stored of an entry. `None` if it has a link that `links` lacks.
pub fn body(kind: Kind, payload: &[u8], links: &[Link]) -> Option<Vec<u8>> {
    let mut body = match kind {
        Kind::Route => return route::route_body(payload, links),
        Kind::IpRule => return route::rule_body(payload),
        Kind::Address => {
            let mut body = route::address(payload)?.2;
            body.splice(ADDRESS_HEADER..ADDRESS_HEADER, [0; HEADER - ADDRESS_HEADER]);
            body
        }
        _ => {
            let (&[family, .., low, high, flags, _], attrs) = route::split(payload)?;
            let flags = flags & (libc::NTF_SELF | libc::NTF_ROUTER);
            let mut body = vec![family, 0, 0, 0, 0, 0, 0, 0, low, high, flags, 0];
            attrs.filter(|it| IN_NEIGHBOUR.contains(&it.kind)).for_each(|it| body.put_attr(it));
            body
        }
    };
    body.put_text(LINK_NAME, name_of(link_index(payload)?, links)?.as_bytes());
    Some(body)
}

/// The request that adds or deletes what has this body.
pub fn request(kind: Kind, body: &[u8], links: &[Link]) -> Result<Vec<u8>, NotReady> {
    let header_length = match kind {
        Kind::Route => return route::route_request(body, links),
        Kind::IpRule => return Ok(body.to_vec()),
        Kind::Address => ADDRESS_HEADER,
        _ => HEADER,
    };
    let (header, attrs) = route::split(body).ok_or(NotReady::Malformed)?;
    let link = route::link_names(body).next().ok_or(NotReady::Malformed)?;
    let mut request = header[..header_length].to_vec();
    request[4..8].copy_from_slice(&route::index_if_up(link, links)?.to_ne_bytes());
    attrs.filter(|attr| attr.kind != LINK_NAME).for_each(|attr| request.put_attr(attr));
    Ok(request)
}

/// Sorts what others depend on first: a route needs its address, and a gateway the route to it.
pub fn rank(kind: Kind, body: &[u8]) -> u64 {
    match kind {
        Kind::Address => 1,
        Kind::Neighbour => 2,
        Kind::Route if route::split(body).is_some_and(|it| it.0[6] != libc::RT_SCOPE_UNIVERSE) => 3,
        Kind::Route if route::split(body).is_some_and(|it| it.1.get(RTA_GATEWAY).is_none()) => 4,
        Kind::Route => 5,
        _ => 6,
    }
}
