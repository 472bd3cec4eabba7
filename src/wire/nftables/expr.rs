//! The few things that replay must know about expressions. All others pass through untouched.

use super::request;
use super::uapi::*;
use crate::wire::netlink::attr::{Attr, Attrs, Put};

/// An expression's name and attributes.
pub fn open(expression: Attr<'_>) -> (&[u8], Attrs<'_>) {
    let attrs = expression.nested();
    (attrs.text(NFTA_EXPR_NAME).unwrap_or_default(), attrs.inside(NFTA_EXPR_DATA))
}

/// The attributes in which an expression names a set, and gives its id.
fn set_attributes(name: &[u8]) -> Option<(u16, u16)> {
    match name {
        b"lookup" => Some((NFTA_LOOKUP_SET, NFTA_LOOKUP_SET_ID)),
        b"dynset" => Some((NFTA_DYNSET_SET_NAME, NFTA_DYNSET_SET_ID)),
        b"objref" => Some((NFTA_OBJREF_SET_NAME, NFTA_OBJREF_SET_ID)),
        _ => None,
    }
}

fn put_expression(out: &mut Vec<u8>, kind: u16, name: &[u8], fill: impl FnOnce(&mut Vec<u8>)) {
    out.put_with(kind, |out| {
        out.put_text(NFTA_EXPR_NAME, name);
        out.put_with(NFTA_EXPR_DATA, fill);
    });
}

/// Copies an expression's or a stateful object's attributes without what traffic writes.
pub fn put_stateless_data(out: &mut Vec<u8>, name: &[u8], data: Attrs<'_>) {
    for attr in data {
        match (name, attr.kind) {
            (b"counter" | b"last", _) | (b"quota", NFTA_QUOTA_CONSUMED) => {}
            (b"quota", NFTA_QUOTA_FLAGS) => {
                out.put_be32(NFTA_QUOTA_FLAGS, attr.be32().unwrap_or(0) & !NFT_QUOTA_F_DEPLETED);
            }
            // Dumps give a zero timeout that the kernel refuses for a set without timeouts.
            (b"dynset", NFTA_DYNSET_TIMEOUT) if attr.be64() == Some(0) => {}
            (b"dynset", NFTA_DYNSET_EXPR) => put_stateless(out, attr),
            (b"dynset", NFTA_DYNSET_EXPRESSIONS) => put_stateless_list(out, attr),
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
            put_expression(out, NFTA_LIST_ELEM, name, |out| {
                let mut rest = Vec::new();
                put_stateless_data(&mut rest, name, data);
                out.put_text(set, b"__set%d");
                out.put_be32(id, index);
                Attrs(&rest).filter(|attr| attr.kind != set).for_each(|attr| out.put_attr(attr));
            });
        } else if matches!(name, b"counter" | b"last" | b"quota" | b"dynset") {
            put_expression(out, NFTA_LIST_ELEM, name, |out| put_stateless_data(out, name, data));
        } else {
            out.put_attr(expression);
        }
    }
}

/// What a request for a rule may need beyond its stored bytes.
#[derive(Default)]
pub struct Needs {
    /// `put_request` may change an expression.
    pub correction: bool,
    /// It has an xtables extension: see `xtables_protocol`.
    pub protocol: bool,
}

/// It runs for every rule of a repair, so it reads only the names, which the kernel puts first.
pub fn needs(list: Attrs<'_>) -> Needs {
    let mut needs = Needs::default();
    for expression in list {
        let Some(Attr { data: [name @ .., 0], .. }) = expression.nested().next() else { continue };
        needs.correction |= request::may_differ(name);
        needs.protocol |= matches!(name, b"match" | b"target");
    }
    needs
}

/// Copies stored expressions as a request must have them, with the names that their anonymous sets
/// have in this batch.
pub fn put_request(out: &mut Vec<u8>, list: Attrs<'_>, sets: &[Vec<u8>]) {
    for expression in list {
        let (name, data) = open(expression);
        let bound = set_attributes(name)
            .and_then(|(set, id)| Some((set, id, sets.get(data.be32(id)? as usize)?)));
        if let Some((set, id, set_name)) = bound {
            let mut named = Vec::new();
            named.put_text(set, set_name);
            request::put_without(&mut named, &data, &[set, id]);
            put_expression(out, NFTA_LIST_ELEM, name, |out| {
                request::put_data(out, name, &Attrs(&named))
            });
        } else if request::may_differ(name) {
            put_expression(out, NFTA_LIST_ELEM, name, |out| request::put_data(out, name, &data));
        } else {
            out.put_attr(expression);
        }
    }
}

/// Whether a rule ends in `jump { … }`, going by the names that the kernel gives such chains.
pub fn jumps_to_anonymous_chain(list: Attrs<'_>) -> bool {
    let Some((b"immediate", data)) = list.last().map(open) else { return false };
    let verdict = data.inside(NFTA_IMMEDIATE_DATA).inside(NFTA_DATA_VERDICT);
    verdict.text(NFTA_VERDICT_CHAIN).is_some_and(|chain| chain.starts_with(b"__chain"))
}

/// The `-p` of a rule with xtables extensions, and whether it is negated. The kernel needs it
/// to accept `-m tcp` and the like, but leaves it out of dumps.
pub fn xtables_protocol(list: Attrs<'_>, ipv6: bool) -> Option<(u8, bool)> {
    let offset = if ipv6 { IPV6_NEXTHDR } else { IPV4_PROTOCOL };
    let protocol_field = [NFT_PAYLOAD_NETWORK_HEADER, offset, 1].map(Some);
    let (mut loaded, mut protocol) = (false, None);
    for (name, data) in list.map(open) {
        match name {
            b"match" | b"target" if protocol.is_some() => return protocol,
            b"cmp" if loaded && protocol.is_none() => {
                let value = data
                    .inside(NFTA_CMP_DATA)
                    .get(NFTA_DATA_VALUE)
                    .and_then(|value| value.data.first());
                protocol = value.map(|&v| (v, data.be32(NFTA_CMP_OP) == Some(NFT_CMP_NEQ)));
            }
            _ => {}
        }
        loaded = match name {
            b"meta" => data.be32(NFTA_META_KEY) == Some(NFT_META_L4PROTO),
            b"payload" => {
                let fields = [NFTA_PAYLOAD_BASE, NFTA_PAYLOAD_OFFSET, NFTA_PAYLOAD_LEN];
                fields.map(|kind| data.be32(kind)) == protocol_field
            }
            _ => false,
        };
    }
    None
}
