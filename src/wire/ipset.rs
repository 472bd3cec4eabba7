//! ipset's listings, as the attributes that would create each set and add each member. No I/O.

use std::net::IpAddr;

use super::address;
use super::netlink::attr::{Attr, Attrs, Put};
use crate::model::object::{Item, Object};

pub const IPSET_ATTR_SETNAME: u16 = 2;
pub const IPSET_ATTR_TYPENAME: u16 = 3;
const IPSET_ATTR_REVISION: u16 = 4;
pub const IPSET_ATTR_FAMILY: u16 = 5;
pub const IPSET_ATTR_DATA: u16 = 7;
const IPSET_ATTR_ADT: u16 = 8;
const IPSET_ATTR_INDEX: u16 = 11;

pub const IPSET_ATTR_IP: u16 = 1;
const IPSET_ATTR_IP_TO: u16 = 2;
pub const IPSET_ATTR_CIDR: u16 = 3;
pub const IPSET_ATTR_PORT: u16 = 4;
const IPSET_ATTR_TIMEOUT: u16 = 6;
pub const IPSET_ATTR_PROTO: u16 = 7;
const IPSET_ATTR_CADT_FLAGS: u16 = 8;
pub const IPSET_ATTR_NAME: u16 = 18;
pub const IPSET_ATTR_IP2: u16 = 20;
pub const IPSET_ATTR_CIDR2: u16 = 21;
pub const IPSET_ATTR_IFACE: u16 = 23;
pub const IPSET_ATTR_COMMENT: u16 = 26;
const NLA_F_NET_BYTEORDER: u16 = libc::NLA_F_NET_BYTEORDER as u16;

/// A set's hash seed and size, which grows by itself, and its statistics.
const VOLATILE_IN_SET: [u16; 5] = [17, 18, 24, 25, 26];
/// A member's time left, its counters, and padding.
const VOLATILE_IN_MEMBER: [u16; 4] = [IPSET_ATTR_TIMEOUT, 24, 25, 30];
/// What is attached to a member without telling it from another.
const ATTACHED: [u16; 5] = [IPSET_ATTR_CADT_FLAGS, IPSET_ATTR_COMMENT, 27, 28, 29];

/// One set, gathered from the messages of its listing.
#[derive(Default)]
pub struct Listing {
    /// The number by which iptables rules refer to the set.
    pub index: Option<u16>,
    pub attrs: Vec<u8>,
    pub members: Vec<Item>,
    /// Members that expire are traffic's doing, and are not held.
    expires: bool,
}

impl Listing {
    /// Adds one message of the listing.
    pub fn take(&mut self, message: Attrs<'_>) {
        for attr in message {
            match attr.kind {
                IPSET_ATTR_INDEX => self.index = attr.array().map(u16::from_be_bytes),
                IPSET_ATTR_TYPENAME | IPSET_ATTR_REVISION | IPSET_ATTR_FAMILY => {
                    self.attrs.put_attr(attr)
                }
                IPSET_ATTR_DATA => {
                    self.expires = expires(attr.nested());
                    let kept = attr.nested().filter(|field| !VOLATILE_IN_SET.contains(&field.kind));
                    self.attrs
                        .nest(IPSET_ATTR_DATA, |out| kept.for_each(|field| put_field(out, field)));
                }
                IPSET_ATTR_ADT if !self.expires => {
                    let members = attr.nested().filter(|attr| attr.kind == IPSET_ATTR_DATA);
                    self.members.extend(members.filter(|it| !expires(it.nested())).map(member));
                }
                _ => {}
            }
        }
    }
}

/// Of a set or a member. A timeout of 0 means never, and kube-router gives all its sets that.
fn expires(data: Attrs<'_>) -> bool {
    data.be32(IPSET_ATTR_TIMEOUT).is_some_and(|seconds| seconds != 0)
}

/// The kernel lists addresses without the byte-order flag that it demands in a request.
fn put_field(out: &mut Vec<u8>, field: Attr<'_>) {
    if matches!(field.kind, IPSET_ATTR_IP | IPSET_ATTR_IP_TO | IPSET_ATTR_IP2)
        && field.data.len() > 4
    {
        out.nest(field.kind, |out| {
            field.nested().for_each(|ip| out.put(ip.kind | NLA_F_NET_BYTEORDER, ip.data))
        });
    } else {
        out.put_attr(field);
    }
}

/// A member as it would be added, without its counters and its time left.
pub fn member(data: Attr<'_>) -> Item {
    let (mut key, mut body) = (Vec::new(), Vec::new());
    for field in data.nested().filter(|field| !VOLATILE_IN_MEMBER.contains(&field.kind)) {
        put_field(&mut body, field);
        if !ATTACHED.contains(&field.kind) {
            key.put_attr(field);
        }
    }
    Item::member(&key, &body)
}

/// Whether a set may have members that expire, which are not held.
pub fn has_timeout(set: &Object) -> bool {
    Attrs(&set.attrs).inside(IPSET_ATTR_DATA).get(IPSET_ATTR_TIMEOUT).is_some()
}

/// A member's first address.
pub fn address(member: &Item) -> Option<IpAddr> {
    address::ip(Attrs(&member.body).inside(IPSET_ATTR_IP).next()?.data)
}

/// The parts of a member that name a listener. A set of bare ports has only the last.
pub fn listener(member: &Item) -> Option<(Option<(IpAddr, u8)>, u16)> {
    let fields = Attrs(&member.body);
    let protocol = fields.get(IPSET_ATTR_PROTO).and_then(Attr::array).map(|[number]| number);
    Some((address(member).zip(protocol), fields.be16(IPSET_ATTR_PORT)?))
}
