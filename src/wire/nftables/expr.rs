//! The few things that replay must know about expressions. All others pass through untouched.

use super::uapi::LIST_ENTRY;
use crate::wire::netlink::attr::{Attr, Attrs, Put};

const NAME: u16 = 1;
const DATA: u16 = 2;

/// An expression's name and attributes.
fn open(expression: Attr<'_>) -> (&[u8], Attrs<'_>) {
    let attrs = expression.nested();
    (attrs.text(NAME).unwrap_or_default(), attrs.inside(DATA))
}

/// The attributes in which an expression names a set, and gives its id.
fn set_attributes(name: &[u8]) -> Option<(u16, u16)> {
    match name {
        b"lookup" => Some((1, 4)),
        b"dynset" => Some((1, 2)),
        b"objref" => Some((4, 5)),
        _ => None,
    }
}

fn put_expression(out: &mut Vec<u8>, kind: u16, name: &[u8], fill: impl FnOnce(&mut Vec<u8>)) {
    out.put_with(kind, |out| {
        out.put_text(NAME, name);
        out.put_with(DATA, fill);
    });
}

/// Copies an expression's or a stateful object's attributes without what traffic writes.
pub fn put_stateless_data(out: &mut Vec<u8>, name: &[u8], data: Attrs<'_>) {
    const QUOTA_FLAGS: u16 = 2;
    const QUOTA_CONSUMED: u16 = 4;
    const QUOTA_DEPLETED: u32 = 2;
    const DYNSET_TIMEOUT: u16 = 6;
    const DYNSET_EXPRESSION: u16 = 7;
    const DYNSET_EXPRESSIONS: u16 = 10;

    for attr in data {
        match (name, attr.kind) {
            (b"counter" | b"last", _) | (b"quota", QUOTA_CONSUMED) => {}
            (b"quota", QUOTA_FLAGS) => {
                out.put_be32(QUOTA_FLAGS, attr.be32().unwrap_or(0) & !QUOTA_DEPLETED);
            }
            // Dumps give a zero timeout that the kernel refuses for a set without timeouts.
            (b"dynset", DYNSET_TIMEOUT) if attr.be64() == Some(0) => {}
            (b"dynset", DYNSET_EXPRESSION) => put_stateless(out, attr),
            (b"dynset", DYNSET_EXPRESSIONS) => put_stateless_list(out, attr),
            _ => out.put_attr(attr),
        }
    }
}

/// Copies an expression that hangs on a set or an element.
pub fn put_stateless(out: &mut Vec<u8>, expression: Attr<'_>) {
    match open(expression) {
        // The kernel never nests these; copying them whole bounds the recursion.
        (b"dynset", _) => out.put_attr(expression),
        (name, data) => {
            put_expression(out, expression.kind, name, |out| put_stateless_data(out, name, data));
        }
    }
}

pub fn put_stateless_list(out: &mut Vec<u8>, list: Attr<'_>) {
    out.put_with(list.kind, |out| list.nested().for_each(|entry| put_stateless(out, entry)));
}

/// Copies a rule's expressions in their stored form. `inline` gives the index of a set that is
/// anonymous, whose name differs from one write to the next.
pub fn put_stored(
    out: &mut Vec<u8>,
    list: Attrs<'_>,
    mut inline: impl FnMut(&[u8]) -> Option<u32>,
) {
    for expression in list {
        let (name, data) = open(expression);
        let anonymous =
            set_attributes(name).and_then(|(set, id)| Some((set, id, inline(data.text(set)?)?)));
        if let Some((set, id, index)) = anonymous {
            put_expression(out, LIST_ENTRY, name, |out| {
                let mut rest = Vec::new();
                put_stateless_data(&mut rest, name, data);
                out.put_text(set, b"__set%d");
                out.put_be32(id, index);
                Attrs(&rest).filter(|attr| attr.kind != set).for_each(|attr| out.put_attr(attr));
            });
        } else if matches!(name, b"counter" | b"last" | b"quota" | b"dynset") {
            put_expression(out, LIST_ENTRY, name, |out| put_stateless_data(out, name, data));
        } else {
            out.put_attr(expression);
        }
    }
}

/// Copies stored expressions with the names that their anonymous sets have in this batch.
pub fn put_bound(out: &mut Vec<u8>, list: Attrs<'_>, sets: &[String]) {
    for expression in list {
        let (name, data) = open(expression);
        let bound = set_attributes(name)
            .and_then(|(set, id)| Some((set, id, sets.get(data.be32(id)? as usize)?)));
        let Some((set, id, set_name)) = bound else {
            out.put_attr(expression);
            continue;
        };
        put_expression(out, LIST_ENTRY, name, |out| {
            out.put_text(set, set_name.as_bytes());
            data.filter(|attr| attr.kind != set && attr.kind != id).for_each(|a| out.put_attr(a));
        });
    }
}

/// The `-p` of a rule with xtables extensions, and whether it is negated. The kernel needs it
/// to accept `-m tcp` and the like, but leaves it out of dumps.
pub fn xtables_protocol(list: Attrs<'_>, ipv6: bool) -> Option<(u8, bool)> {
    const META_KEY: u16 = 2;
    const META_L4PROTO: u32 = 16;
    const NETWORK_HEADER: u32 = 1;
    const CMP_OPERATOR: u16 = 2;
    const CMP_DATA: u16 = 3;
    const CMP_NOT_EQUAL: u32 = 1;

    let protocol_field = [NETWORK_HEADER, if ipv6 { 6 } else { 9 }, 1].map(Some);
    let (mut loaded, mut protocol) = (false, None);
    for (name, data) in list.map(open) {
        match name {
            b"match" | b"target" if protocol.is_some() => return protocol,
            b"cmp" if loaded && protocol.is_none() => {
                let value = data.inside(CMP_DATA).get(1).and_then(|value| value.data.first());
                protocol = value.map(|&v| (v, data.be32(CMP_OPERATOR) == Some(CMP_NOT_EQUAL)));
            }
            _ => {}
        }
        loaded = match name {
            b"meta" => data.be32(META_KEY) == Some(META_L4PROTO),
            b"payload" => {
                [2, 3, 4].map(|base_offset_length| data.be32(base_offset_length)) == protocol_field
            }
            _ => false,
        };
    }
    None
}
