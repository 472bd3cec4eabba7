//! ipset's listings, as the attributes that would create each set and add each member. No I/O.

use std::net::IpAddr;

use super::address;
use super::netlink::attr::{Attr, Attrs, Put};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, printable};
use crate::model::object::{Item, Object};
use crate::rules::ir;

pub const SET_NAME: u16 = 2;
const TYPE_NAME: u16 = 3;
const REVISION: u16 = 4;
const FAMILY: u16 = 5;
pub const DATA: u16 = 7;
const MEMBERS: u16 = 8;
const INDEX: u16 = 11;

const IP: u16 = 1;
const IP_TO: u16 = 2;
const CIDR: u16 = 3;
const PORT: u16 = 4;
const TIMEOUT: u16 = 6;
const PROTOCOL: u16 = 7;
const MEMBER_FLAGS: u16 = 8;
const MEMBER_NAME: u16 = 18;
const IP2: u16 = 20;
const CIDR2: u16 = 21;
const INTERFACE: u16 = 23;
const COMMENT: u16 = 26;
const NETWORK_ORDER: u16 = 0x4000;

/// A set's hash seed and size, which grows by itself, and its statistics.
const VOLATILE_IN_SET: [u16; 5] = [17, 18, 24, 25, 26];
/// A member's time left, its counters, and padding.
const VOLATILE_IN_MEMBER: [u16; 4] = [TIMEOUT, 24, 25, 30];
/// What is attached to a member without telling it from another.
const ATTACHED: [u16; 5] = [MEMBER_FLAGS, COMMENT, 27, 28, 29];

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
    pub fn take(&mut self, message: Attrs<'_>) {
        for attr in message {
            match attr.kind {
                INDEX => self.index = attr.array().map(u16::from_be_bytes),
                TYPE_NAME | REVISION | FAMILY => self.attrs.put_attr(attr),
                DATA => {
                    self.expires = attr.nested().get(TIMEOUT).is_some();
                    let kept = attr.nested().filter(|field| !VOLATILE_IN_SET.contains(&field.kind));
                    self.attrs.nest(DATA, |out| kept.for_each(|field| put_field(out, field)));
                }
                MEMBERS if !self.expires => {
                    self.members.extend(attr.nested().filter(|attr| attr.kind == DATA).map(member));
                }
                _ => {}
            }
        }
    }
}

/// The kernel lists addresses without the byte-order flag that it demands in a request.
fn put_field(out: &mut Vec<u8>, field: Attr<'_>) {
    if matches!(field.kind, IP | IP_TO | IP2) && field.data.len() > 4 {
        out.nest(field.kind, |out| {
            field.nested().for_each(|ip| out.put(ip.kind | NETWORK_ORDER, ip.data))
        });
    } else {
        out.put_attr(field);
    }
}

fn member(data: Attr<'_>) -> Item {
    let (mut key, mut body) = (Vec::new(), Vec::new());
    for field in data.nested().filter(|field| !VOLATILE_IN_MEMBER.contains(&field.kind)) {
        put_field(&mut body, field);
        if !ATTACHED.contains(&field.kind) {
            key.put_attr(field);
        }
    }
    Item::member(&key, &body)
}

/// The parts of a member that name a listener. A set of bare ports has only the last.
pub fn listener(member: &Item) -> Option<(Option<(IpAddr, u8)>, u16)> {
    let fields = Attrs(&member.body);
    let address = fields.inside(IP).next().and_then(|ip| address::ip(ip.data));
    let protocol = fields.get(PROTOCOL).and_then(Attr::array).map(|[number]| number);
    Some((address.zip(protocol), u16::from_be_bytes(fields.get(PORT)?.array()?)))
}

pub struct IpsetDecoder;

impl RuleDecoder for IpsetDecoder {
    fn show_object(&self, key: &Key, set: &Object) -> String {
        let attrs = Attrs(&set.attrs);
        let family = match attrs.get(FAMILY).and_then(Attr::array) {
            Some([2]) => " family inet",
            Some([10]) => " family inet6",
            _ => "",
        };
        format!(
            "create {} {}{family}",
            key.name,
            printable(attrs.text(TYPE_NAME).unwrap_or_default())
        )
    }

    fn show_item(&self, key: &Key, _set: &Object, item: &Item) -> String {
        let fields = Attrs(&item.body);
        let byte = |kind| fields.get(kind).and_then(Attr::array).map(|[byte]| byte);
        let network = |ip, cidr| {
            let address = address::ip(fields.inside(ip).next()?.data)?;
            Some(byte(cidr).map_or(address.to_string(), |length| format!("{address}/{length}")))
        };
        let port = fields.get(PORT).and_then(Attr::array).map(u16::from_be_bytes).map(|port| {
            byte(PROTOCOL)
                .map_or(port.to_string(), |number| format!("{}:{port}", ir::protocol_name(number)))
        });
        let text = |kind| fields.text(kind).map(printable);
        let parts =
            [network(IP, CIDR), port, network(IP2, CIDR2), text(INTERFACE), text(MEMBER_NAME)];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        let comment = text(COMMENT).map(|text| format!(" comment {text:?}")).unwrap_or_default();
        format!("add {} {}{comment}", key.name, parts.join(","))
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::key::{Backend, Family, Kind, Scope};

    Listing::default().take(Attrs(data));
    let (key, set) = (
        Scope::new(Backend::Ipset, Family::Inet, "").key(Kind::Set, "set"),
        Object { attrs: data.into(), ..Object::default() },
    );
    IpsetDecoder.show_object(&key, &set);
    IpsetDecoder.show_item(&key, &set, &member(Attr { kind: DATA, flags: 0, data }));
}
