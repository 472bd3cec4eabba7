//! Virtual and real servers, as the attributes that would add them. No I/O.

use std::net::{IpAddr, SocketAddr};

use super::address::{ip, octets};
use super::netlink::attr::{Attr, Attrs, Put};
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::Item;
use crate::model::service::Protocol;

const IPVS_SVC_ATTR_AF: u16 = 1;
const IPVS_SVC_ATTR_PROTOCOL: u16 = 2;
const IPVS_SVC_ATTR_ADDR: u16 = 3;
const IPVS_SVC_ATTR_PORT: u16 = 4;
pub const IPVS_SVC_ATTR_SCHED_NAME: u16 = 6;
const IPVS_SVC_ATTR_FLAGS: u16 = 7;
pub const IPVS_SVC_ATTR_TIMEOUT: u16 = 8;
const IPVS_SVC_ATTR_NETMASK: u16 = 9;
const IPVS_SVC_ATTR_PE_NAME: u16 = 11;
/// nfmend's own mark on a virtual server that stands for a node port.
const NODE_PORT: u16 = 0x3f00;
pub const IP_VS_SVC_F_PERSISTENT: u32 = 1;
/// The kernel's note that the server is in its table.
const IP_VS_SVC_F_HASHED: u32 = 2;

const IPVS_DEST_ATTR_ADDR: u16 = 1;
const IPVS_DEST_ATTR_PORT: u16 = 2;
pub const IPVS_DEST_ATTR_FWD_METHOD: u16 = 3;
const IPVS_DEST_ATTR_WEIGHT: u16 = 4;
const IPVS_DEST_ATTR_ADDR_FAMILY: u16 = 11;
/// Besides its address: port, method, weight, thresholds, family and tunnel.
const REAL_SETTINGS: [u16; 9] = [
    IPVS_DEST_ATTR_PORT,
    IPVS_DEST_ATTR_FWD_METHOD,
    IPVS_DEST_ATTR_WEIGHT,
    5,
    6,
    IPVS_DEST_ATTR_ADDR_FAMILY,
    13,
    14,
    15,
];

/// What a virtual server answers on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

/// An attribute's first 32 bits, in the host's byte order.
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
    let mut bytes = octets(address);
    bytes.resize(16, 0);
    out.put(kind, &bytes);
}

impl Listener {
    /// `None` for a server that goes by a firewall mark, which kube-proxy never makes.
    pub fn of(service: &[u8]) -> Option<Self> {
        let attrs = Attrs(service);
        let protocol =
            Protocol::from_number(half(&attrs, IPVS_SVC_ATTR_PROTOCOL)?.try_into().ok()?)?;
        Some(Self {
            protocol,
            address: socket_address(
                &attrs,
                [IPVS_SVC_ATTR_AF, IPVS_SVC_ATTR_ADDR, IPVS_SVC_ATTR_PORT],
            )?,
        })
    }

    pub fn family(&self) -> Family {
        Family::of(self.address.ip())
    }

    pub fn key(&self) -> Key {
        let name = format!("{}/{}", self.address, self.protocol);
        Scope::new(Backend::Ipvs, self.family(), "").key(Kind::VirtualServer, name.as_str())
    }
}

/// A dumped virtual server's settings, without its statistics.
pub fn service(listener: &Listener, dumped: &[u8], node_port: bool) -> Vec<u8> {
    let mut out = Vec::new();
    put_address(&mut out, IPVS_SVC_ATTR_ADDR, listener.address.ip());
    let kept = [
        IPVS_SVC_ATTR_AF,
        IPVS_SVC_ATTR_PROTOCOL,
        IPVS_SVC_ATTR_PORT,
        IPVS_SVC_ATTR_SCHED_NAME,
        IPVS_SVC_ATTR_TIMEOUT,
        IPVS_SVC_ATTR_NETMASK,
        IPVS_SVC_ATTR_PE_NAME,
    ];
    Attrs(dumped).filter(|attr| kept.contains(&attr.kind)).for_each(|attr| out.put_attr(attr));
    out.put(
        IPVS_SVC_ATTR_FLAGS,
        [flags(dumped) & !IP_VS_SVC_F_HASHED, u32::MAX].map(u32::to_ne_bytes).as_flattened(),
    );
    if node_port {
        out.put(NODE_PORT, &[]);
    }
    out
}

pub fn flags(service: &[u8]) -> u32 {
    word(service, IPVS_SVC_ATTR_FLAGS).unwrap_or(0)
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
    put_address(&mut body, IPVS_DEST_ATTR_ADDR, endpoint(dumped)?.ip());
    let mut key = body.clone();
    for attr in Attrs(dumped).filter(|attr| REAL_SETTINGS.contains(&attr.kind)) {
        body.put_attr(attr);
        if matches!(attr.kind, IPVS_DEST_ATTR_PORT | IPVS_DEST_ATTR_ADDR_FAMILY) {
            key.put_attr(attr);
        }
    }
    Some(Item::member(&key, &body))
}

/// A real server's address and port.
pub fn endpoint(real_server: &[u8]) -> Option<SocketAddr> {
    socket_address(
        &Attrs(real_server),
        [IPVS_DEST_ATTR_ADDR_FAMILY, IPVS_DEST_ATTR_ADDR, IPVS_DEST_ATTR_PORT],
    )
}

/// Zero while kube-proxy drains the server.
pub fn weight(real_server: &[u8]) -> u32 {
    word(real_server, IPVS_DEST_ATTR_WEIGHT).unwrap_or(0)
}
