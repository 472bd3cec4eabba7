//! Conntrack entries as netlink tells them, and which of them are stuck.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::netlink::attr::{Attrs, Put};
use crate::model::key::Family;
use crate::model::service::{Frontend, Protocol};

const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const ID: u16 = 12;
const ZONE: u16 = 18;
const STATUS_MASK: u16 = 26;

const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const INFO_TCP: u16 = 1;
const TCP_STATE: u16 = 1;

const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const DESTINATION_NAT: u32 = 1 << 5;
const TCP_SYN_SENT: u8 = 1;
const TCP_CLOSE: u8 = 8;

/// The length of the header that precedes the attributes.
pub const HEADER: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    protocol: Protocol,
    destination: SocketAddr,
    /// Where replies are expected from.
    replier: SocketAddr,
    status: u32,
    tcp_state: Option<u8>,
}

impl Flow {
    pub fn parse(attrs: &Attrs<'_>) -> Option<Self> {
        let (original, reply) = (attrs.inside(TUPLE_ORIGINAL), attrs.inside(TUPLE_REPLY));
        let [number] = original.inside(TUPLE_PROTOCOL).get(PROTOCOL_NUMBER)?.array()?;
        let state = attrs.inside(PROTOCOL_INFO).inside(INFO_TCP).get(TCP_STATE);
        Some(Self {
            protocol: Protocol::from_number(number)?,
            destination: end(&original, 1)?,
            replier: end(&reply, 0)?,
            status: attrs.be32(STATUS)?,
            tcp_state: state.and_then(|state| state.data.first().copied()),
        })
    }

    /// Untranslated, and never answered or else refused.
    pub fn is_stuck(&self) -> bool {
        let translated = self.status & DESTINATION_NAT != 0 || self.replier != self.destination;
        // The node itself refuses an attempt on a node port, which the client may try again.
        let refused = matches!(self.tcp_state, Some(TCP_SYN_SENT | TCP_CLOSE));
        let unanswered = self.status & SEEN_REPLY == 0;
        self.protocol != Protocol::Sctp
            && !translated
            && self.status & ASSURED == 0
            && (unanswered || refused)
    }

    pub fn is_for(
        &self,
        frontends: &BTreeSet<Frontend>,
        is_local: impl Fn(IpAddr) -> bool,
    ) -> bool {
        let (address, port) = (self.destination.ip(), self.destination.port());
        let family = if address.is_ipv4() { Family::Ipv4 } else { Family::Ipv6 };
        let has = |address| {
            frontends.contains(&Frontend { family, protocol: self.protocol, address, port })
        };
        has(Some(address)) || has(None) && is_local(address)
    }
}

/// A tuple's source (0) or destination (1).
fn end(tuple: &Attrs<'_>, which: u16) -> Option<SocketAddr> {
    let ips = tuple.inside(TUPLE_IP);
    let address = match ips.get(1 + which) {
        Some(v4) => IpAddr::from(v4.array::<4>()?),
        None => IpAddr::from(ips.get(3 + which)?.array::<16>()?),
    };
    let port = tuple.inside(TUPLE_PROTOCOL).get(2 + which)?.array()?;
    Some(SocketAddr::new(address, u16::from_be_bytes(port)))
}

/// Asks for what may be stuck. Kernels before 5.19 ignore the filter.
pub fn put_dump(out: &mut Vec<u8>, family: u8) {
    out.extend([family, 0, 0, 0]);
    out.put_be32(STATUS, 0);
    out.put_be32(STATUS_MASK, DESTINATION_NAT | ASSURED);
}

/// Names this very entry, and not a later one with the same tuple. Without a tuple, the same
/// request would empty the whole table.
pub fn deletion(family: u8, attrs: &Attrs<'_>) -> Option<Vec<u8>> {
    let mut out = vec![family, 0, 0, 0];
    out.put_attr(attrs.get(TUPLE_ORIGINAL)?);
    out.put_attr(attrs.get(ID)?);
    if let Some(zone) = attrs.get(ZONE) {
        out.put_attr(zone);
    }
    Some(out)
}
