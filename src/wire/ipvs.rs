//! Virtual and real servers, as the attributes that would add them. No I/O.

use std::net::{IpAddr, SocketAddr};

use super::address::ip;
use super::netlink::attr::{Attr, Attrs, Put};
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::Item;
use crate::model::service::Protocol;

const FAMILY: u16 = 1;
const PROTOCOL: u16 = 2;
const ADDRESS: u16 = 3;
const PORT: u16 = 4;
pub const SCHEDULER: u16 = 6;
const FLAGS: u16 = 7;
pub const TIMEOUT: u16 = 8;
const NETMASK: u16 = 9;
const PERSISTENCE_ENGINE: u16 = 11;
/// nfmend's own mark on a virtual server that stands for a node port.
const NODE_PORT: u16 = 0x3f00;
pub const PERSISTENT: u32 = 1;
/// The kernel's note that the server is in its table.
const HASHED: u32 = 2;

const REAL_ADDRESS: u16 = 1;
const REAL_PORT: u16 = 2;
pub const METHOD: u16 = 3;
const WEIGHT: u16 = 4;
const REAL_FAMILY: u16 = 11;
/// Besides its address: port, method, weight, thresholds, family and tunnel.
const REAL_SETTINGS: [u16; 9] = [REAL_PORT, METHOD, WEIGHT, 5, 6, REAL_FAMILY, 13, 14, 15];

/// What a virtual server answers on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

pub fn word(attrs: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_ne_bytes(*Attrs(attrs).get(kind)?.data.first_chunk()?))
}

fn half(attrs: &Attrs<'_>, kind: u16) -> Option<u16> {
    attrs.get(kind)?.array().map(u16::from_ne_bytes)
}

fn socket_address(attrs: &Attrs<'_>, [family, address, port]: [u16; 3]) -> Option<SocketAddr> {
    let length = if i32::from(half(attrs, family)?) == libc::AF_INET6 { 16 } else { 4 };
    let address = ip(attrs.get(address)?.data.get(..length)?)?;
    Some(SocketAddr::new(address, u16::from_be(half(attrs, port)?)))
}

/// An address fills 16 bytes, of which IPv4 defines only four.
fn put_address(out: &mut Vec<u8>, kind: u16, address: IpAddr) {
    let mut bytes = [0; 16];
    match address {
        IpAddr::V4(address) => bytes[..4].copy_from_slice(&address.octets()),
        IpAddr::V6(address) => bytes = address.octets(),
    }
    out.put(kind, &bytes);
}

impl Listener {
    /// `None` for a server that goes by a firewall mark, which kube-proxy never makes.
    pub fn of(service: &[u8]) -> Option<Self> {
        let attrs = Attrs(service);
        let protocol = Protocol::from_number(half(&attrs, PROTOCOL)?.try_into().ok()?)?;
        Some(Self { protocol, address: socket_address(&attrs, [FAMILY, ADDRESS, PORT])? })
    }

    pub fn family(&self) -> Family {
        if self.address.is_ipv6() { Family::Ipv6 } else { Family::Ipv4 }
    }

    pub fn key(&self) -> Key {
        let name = format!("{}/{}", self.address, self.protocol);
        Scope::new(Backend::Ipvs, self.family(), "").key(Kind::VirtualServer, name.as_str())
    }
}

/// A dumped virtual server's settings, without its statistics.
pub fn service(listener: &Listener, dumped: &[u8], node_port: bool) -> Vec<u8> {
    let mut out = Vec::new();
    put_address(&mut out, ADDRESS, listener.address.ip());
    let kept = [FAMILY, PROTOCOL, PORT, SCHEDULER, TIMEOUT, NETMASK, PERSISTENCE_ENGINE];
    Attrs(dumped).filter(|attr| kept.contains(&attr.kind)).for_each(|attr| out.put_attr(attr));
    out.put(FLAGS, [flags(dumped) & !HASHED, u32::MAX].map(u32::to_ne_bytes).as_flattened());
    if node_port {
        out.put(NODE_PORT, &[]);
    }
    out
}

pub fn flags(service: &[u8]) -> u32 {
    word(service, FLAGS).unwrap_or(0)
}

pub fn is_node_port(service: &[u8]) -> bool {
    Attrs(service).get(NODE_PORT).is_some()
}

/// The attributes of a virtual server that the kernel knows.
pub fn for_kernel(service: &[u8]) -> impl Iterator<Item = Attr<'_>> {
    Attrs(service).filter(|attr| attr.kind != NODE_PORT)
}

/// A dumped real server's settings, without its statistics.
pub fn real_server(dumped: &[u8]) -> Option<Item> {
    let mut body = Vec::new();
    put_address(&mut body, REAL_ADDRESS, endpoint(dumped)?.ip());
    let mut key = body.clone();
    for attr in Attrs(dumped).filter(|attr| REAL_SETTINGS.contains(&attr.kind)) {
        body.put_attr(attr);
        if matches!(attr.kind, REAL_PORT | REAL_FAMILY) {
            key.put_attr(attr);
        }
    }
    Some(Item::member(&key, &body))
}

pub fn endpoint(real_server: &[u8]) -> Option<SocketAddr> {
    socket_address(&Attrs(real_server), [REAL_FAMILY, REAL_ADDRESS, REAL_PORT])
}

/// Zero while kube-proxy drains the server.
pub fn weight(real_server: &[u8]) -> u32 {
    word(real_server, WEIGHT).unwrap_or(0)
}
