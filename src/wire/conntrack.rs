//! Conntrack entries as netlink tells them, and which of them are stuck.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::address;
use super::netlink::attr::{Attrs, Put};
use super::nftables::uapi::*;
use crate::model::key::Family;
use crate::model::service::{Frontend, Protocol};

/// What nfmend needs of one conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    protocol: Protocol,
    pub source: SocketAddr,
    destination: SocketAddr,
    /// Where replies are expected from.
    pub replier: SocketAddr,
    status: u32,
    tcp_state: Option<u8>,
}

impl Flow {
    pub fn parse(attrs: &Attrs<'_>) -> Option<Self> {
        let (original, reply) = (attrs.inside(CTA_TUPLE_ORIG), attrs.inside(CTA_TUPLE_REPLY));
        let [number] = original.inside(CTA_TUPLE_PROTO).get(CTA_PROTO_NUM)?.array()?;
        let state =
            attrs.inside(CTA_PROTOINFO).inside(CTA_PROTOINFO_TCP).get(CTA_PROTOINFO_TCP_STATE);
        Some(Self {
            protocol: Protocol::from_number(number)?,
            source: end(&original, CTA_IP_V4_SRC, CTA_IP_V6_SRC, CTA_PROTO_SRC_PORT)?,
            destination: end(&original, CTA_IP_V4_DST, CTA_IP_V6_DST, CTA_PROTO_DST_PORT)?,
            replier: end(&reply, CTA_IP_V4_SRC, CTA_IP_V6_SRC, CTA_PROTO_SRC_PORT)?,
            status: attrs.be32(CTA_STATUS)?,
            tcp_state: state.and_then(|state| state.data.first().copied()),
        })
    }

    /// Untranslated, and never answered or else refused.
    pub fn is_stuck(&self) -> bool {
        let translated = self.status & IPS_DST_NAT != 0 || self.replier != self.destination;
        // The node itself refuses an attempt on a node port, which the client may try again.
        let refused = matches!(self.tcp_state, Some(TCP_CONNTRACK_SYN_SENT | TCP_CONNTRACK_CLOSE));
        let unanswered = self.status & IPS_SEEN_REPLY == 0;
        self.protocol != Protocol::Sctp
            && !translated
            && self.status & IPS_ASSURED == 0
            && (unanswered || refused)
    }

    /// Which of `frontends` it goes to. A node port is on every local address.
    pub fn frontend(
        &self,
        frontends: &BTreeSet<Frontend>,
        is_local: impl Fn(IpAddr) -> bool,
    ) -> Option<Frontend> {
        let (address, port) = (self.destination.ip(), self.destination.port());
        let family = Family::of(address);
        let find = |address| {
            frontends.get(&Frontend { family, protocol: self.protocol, address, port }).copied()
        };
        find(Some(address)).or_else(|| find(None).filter(|_| is_local(address)))
    }
}

/// One end of a tuple, from the attributes that hold its IPv4 or IPv6 address and its port.
fn end(tuple: &Attrs<'_>, v4: u16, v6: u16, port: u16) -> Option<SocketAddr> {
    let ips = tuple.inside(CTA_TUPLE_IP);
    let address = address::ip(ips.get(v4).or_else(|| ips.get(v6))?.data)?;
    Some(SocketAddr::new(address, tuple.inside(CTA_TUPLE_PROTO).be16(port)?))
}

/// Asks for what may be stuck. Kernels before 5.19 ignore the filter.
pub fn put_dump(out: &mut Vec<u8>, family: u8) {
    put_header(out, family);
    out.put_be32(CTA_STATUS, 0);
    out.put_be32(CTA_STATUS_MASK, IPS_DST_NAT | IPS_ASSURED);
}

/// Asks for the flows whose destination was translated. Kernels before 5.19 ignore the filter.
pub fn put_translated_dump(out: &mut Vec<u8>, family: u8) {
    put_header(out, family);
    out.put_be32(CTA_STATUS, IPS_DST_NAT);
    out.put_be32(CTA_STATUS_MASK, IPS_DST_NAT);
}

/// Names this very entry, and not a later one with the same tuple. Without a tuple, the same
/// request would empty the whole table.
pub fn deletion(family: u8, attrs: &Attrs<'_>) -> Option<Vec<u8>> {
    let mut out = vec![family, 0, 0, 0];
    out.put_attr(attrs.get(CTA_TUPLE_ORIG)?);
    out.put_attr(attrs.get(CTA_ID)?);
    if let Some(zone) = attrs.get(CTA_ZONE) {
        out.put_attr(zone);
    }
    Some(out)
}
