//! The ipsets of IPVS mode, in the syntax of `ipset save`.

use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, printable};
use crate::model::object::{Item, Object};
use crate::rules::ir;
use crate::wire::address;
use crate::wire::ipset::{
    IPSET_ATTR_CIDR, IPSET_ATTR_CIDR2, IPSET_ATTR_COMMENT, IPSET_ATTR_FAMILY, IPSET_ATTR_IFACE,
    IPSET_ATTR_IP, IPSET_ATTR_IP2, IPSET_ATTR_NAME, IPSET_ATTR_PORT, IPSET_ATTR_PROTO,
    IPSET_ATTR_TYPENAME,
};
use crate::wire::netlink::attr::{Attr, Attrs};

/// Prints sets and their members.
pub struct IpsetDecoder;

impl RuleDecoder for IpsetDecoder {
    fn show_object(&self, key: &Key, set: &Object) -> String {
        let attrs = Attrs(&set.attrs);
        let family = match attrs.get(IPSET_ATTR_FAMILY).and_then(Attr::array) {
            Some([2]) => " family inet",
            Some([10]) => " family inet6",
            _ => "",
        };
        format!(
            "create {} {}{family}",
            key.name,
            printable(attrs.text(IPSET_ATTR_TYPENAME).unwrap_or_default())
        )
    }

    fn show_item(&self, key: &Key, _set: &Object, item: &Item) -> String {
        let fields = Attrs(&item.body);
        let byte = |kind| fields.get(kind).and_then(Attr::array).map(|[byte]| byte);
        let network = |ip, cidr| {
            let address = address::ip(fields.inside(ip).next()?.data)?;
            Some(byte(cidr).map_or(address.to_string(), |length| format!("{address}/{length}")))
        };
        let port =
            fields.get(IPSET_ATTR_PORT).and_then(Attr::array).map(u16::from_be_bytes).map(|port| {
                byte(IPSET_ATTR_PROTO).map_or(port.to_string(), |number| {
                    format!("{}:{port}", ir::protocol_name(number))
                })
            });
        let text = |kind| fields.text(kind).map(printable);
        let parts = [
            network(IPSET_ATTR_IP, IPSET_ATTR_CIDR),
            port,
            network(IPSET_ATTR_IP2, IPSET_ATTR_CIDR2),
            text(IPSET_ATTR_IFACE),
            text(IPSET_ATTR_NAME),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        let comment =
            text(IPSET_ATTR_COMMENT).map(|text| format!(" comment {text:?}")).unwrap_or_default();
        format!("add {} {}{comment}", key.name, parts.join(","))
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::key::{Backend, Family, Kind, Scope};
    use crate::wire::ipset::{IPSET_ATTR_DATA, Listing, member};

    Listing::default().take(Attrs(data));
    let (key, set) = (
        Scope::new(Backend::Ipset, Family::Inet, "").key(Kind::Set, "set"),
        Object { attrs: data.into(), ..Object::default() },
    );
    IpsetDecoder.show_object(&key, &set);
    IpsetDecoder.show_item(&key, &set, &member(Attr { kind: IPSET_ATTR_DATA, flags: 0, data }));
}
