//! The stored form of nf_tables objects: the kernel's own attributes, as a request to create the
//! object would carry them, less names, handles and whatever traffic writes.
//!
//! An anonymous set lives and dies with its rule, so it is stored inside the rule's body.

use super::uapi::*;
use super::{expr, request};
use crate::model::key::{Kind, Name};
use crate::model::object::{Item, Object};
use crate::wire::netlink::attr::{Attr, Attrs, Put};

/// In a rule's body: an anonymous set's attributes. Only a meter's include its name.
pub const INLINE_SET: u16 = 0x3f00;
/// In a rule's body: one element of the `INLINE_SET` before it.
pub const INLINE_ELEMENT: u16 = 0x3f01;
/// In the attributes of a set that is not guarded: it has too many elements to read.
pub const UNREAD_ELEMENTS: u16 = 0x3f02;
/// The kernel gives a dynamic set this size, with no event, when a rule first updates it.
pub const IMPLIED_SIZE: u32 = 0xffff;

/// The attribute in which a message about `kind` names its object.
pub fn name_attribute(kind: Kind) -> u16 {
    match kind {
        Kind::Chain => NFTA_CHAIN_NAME,
        Kind::Stateful => NFTA_OBJ_NAME,
        Kind::Flowtable => NFTA_FLOWTABLE_NAME,
        Kind::Set => NFTA_SET_NAME,
        _ => NFTA_TABLE_NAME,
    }
}

const STATEFUL_TYPES: [(u32, &str); 3] =
    [(NFT_OBJECT_COUNTER, "counter"), (NFT_OBJECT_QUOTA, "quota"), (NFT_OBJECT_LIMIT, "limit")];

fn stateful_type(attrs: &Attrs<'_>) -> String {
    let number = attrs.be32(NFTA_OBJ_TYPE).unwrap_or(0);
    let known = STATEFUL_TYPES.iter().find(|(known, _)| *known == number);
    known.map_or_else(|| format!("type-{number}"), |(_, word)| (*word).into())
}

/// The kernel's number for the type that a stateful object's key starts with.
pub fn stateful_type_number(name: &Name) -> u32 {
    let name = String::from_utf8_lossy(name.as_bytes());
    let word = name.split(' ').next().unwrap_or_default();
    match STATEFUL_TYPES.iter().find(|(_, known)| *known == word) {
        Some((number, _)) => *number,
        None => word.trim_start_matches("type-").parse().unwrap_or(0),
    }
}

/// Stateful objects of different types may share a name, so their keys start with the type.
pub fn key_name(kind: Kind, attrs: &Attrs<'_>) -> Option<Name> {
    let name = attrs.text(name_attribute(kind))?;
    Some(match kind {
        Kind::Stateful => [stateful_type(attrs).as_bytes(), name].join(&b' ').as_slice().into(),
        _ => name.into(),
    })
}

/// The reverse of [`key_name`].
pub fn kernel_name(kind: Kind, name: &Name) -> &[u8] {
    let words = if kind == Kind::Stateful { 2 } else { 1 };
    name.as_bytes().splitn(words, |&byte| byte == b' ').last().unwrap_or_default()
}

/// An object without its items.
pub fn object(kind: Kind, attrs: &Attrs<'_>) -> Object {
    let mut out = Vec::new();
    let mut keep = |kinds: &[u16]| {
        kinds.iter().filter_map(|&kind| attrs.get(kind)).for_each(|attr| out.put_attr(attr));
    };
    let handle = match kind {
        Kind::Chain => {
            keep(&[
                NFTA_CHAIN_HOOK,
                NFTA_CHAIN_POLICY,
                NFTA_CHAIN_TYPE,
                NFTA_CHAIN_FLAGS,
                NFTA_CHAIN_USERDATA,
            ]);
            NFTA_CHAIN_HANDLE
        }
        Kind::Flowtable => {
            keep(&[NFTA_FLOWTABLE_HOOK, NFTA_FLOWTABLE_FLAGS]);
            NFTA_FLOWTABLE_HANDLE
        }
        Kind::Stateful => {
            keep(&[NFTA_OBJ_TYPE, NFTA_OBJ_USERDATA]);
            let (name, data) = (stateful_type(attrs), attrs.inside(NFTA_OBJ_DATA));
            out.put_with(NFTA_OBJ_DATA, |out| expr::put_stateless_data(out, name.as_bytes(), data));
            NFTA_OBJ_HANDLE
        }
        Kind::Set => {
            put_set(&mut out, attrs);
            NFTA_SET_HANDLE
        }
        _ => {
            keep(&[NFTA_TABLE_FLAGS, NFTA_TABLE_USERDATA]);
            NFTA_TABLE_HANDLE
        }
    };
    Object {
        handle: attrs.be64(handle).unwrap_or(0),
        is_base_chain: kind == Kind::Chain && attrs.get(NFTA_CHAIN_HOOK).is_some(),
        attrs: out.into(),
        items: Vec::new(),
    }
}

fn put_set(out: &mut Vec<u8>, attrs: &Attrs<'_>) {
    let dynamic = attrs.be32(NFTA_SET_FLAGS).is_some_and(|flags| flags & NFT_SET_EVAL != 0);
    let implied = |attr: &Attr<'_>| {
        dynamic && attr.kind == NFTA_SET_DESC_SIZE && attr.be32() == Some(IMPLIED_SIZE)
    };
    for attr in attrs.clone() {
        match attr.kind {
            NFTA_SET_FLAGS | NFTA_SET_KEY_TYPE | NFTA_SET_KEY_LEN | NFTA_SET_DATA_TYPE
            | NFTA_SET_DATA_LEN | NFTA_SET_POLICY | NFTA_SET_TIMEOUT | NFTA_SET_GC_INTERVAL
            | NFTA_SET_USERDATA | NFTA_SET_OBJ_TYPE => out.put_attr(attr),
            NFTA_SET_DESC => out.put_with(NFTA_SET_DESC, |out| {
                attr.nested().filter(|part| !implied(part)).for_each(|part| out.put_attr(part));
            }),
            NFTA_SET_EXPR => expr::put_stateless(out, attr),
            NFTA_SET_EXPRESSIONS => expr::put_stateless_list(out, attr),
            _ => {}
        }
    }
}

pub fn set_flags(set: &Object) -> u32 {
    Attrs(&set.attrs).be32(NFTA_SET_FLAGS).unwrap_or(0)
}

/// Whether a set's elements come and go without commits, and so are not guarded.
pub fn is_volatile(set: &Object) -> bool {
    set_flags(set) & (NFT_SET_EVAL | NFT_SET_TIMEOUT) != 0
}

/// The attributes that tell an element from the others in its set.
pub fn element_key(attrs: &Attrs<'_>) -> Vec<u8> {
    let mut key = Vec::new();
    for kind in [NFTA_SET_ELEM_KEY, NFTA_SET_ELEM_KEY_END, NFTA_SET_ELEM_FLAGS] {
        if let Some(attr) = attrs.get(kind) {
            key.put_attr(attr);
        }
    }
    key
}

pub fn element(attrs: &Attrs<'_>) -> Item {
    let key = element_key(attrs);
    let mut body = key.clone();
    for attr in attrs.clone() {
        match attr.kind {
            NFTA_SET_ELEM_DATA | NFTA_SET_ELEM_USERDATA | NFTA_SET_ELEM_OBJREF => {
                body.put_attr(attr)
            }
            NFTA_SET_ELEM_EXPR => expr::put_stateless(&mut body, attr),
            NFTA_SET_ELEM_EXPRESSIONS => expr::put_stateless_list(&mut body, attr),
            _ => {}
        }
    }
    Item::member(&key, &body)
}

/// Whether an element is the end of a range, and not its start.
pub fn ends_interval(body: &[u8]) -> bool {
    Attrs(body)
        .be32(NFTA_SET_ELEM_FLAGS)
        .is_some_and(|flags| flags & NFT_SET_ELEM_INTERVAL_END != 0)
}

/// Whether the two ends of each of a set's ranges are separate elements.
pub fn has_paired_ends(set: &Object) -> bool {
    set_flags(set) & (NFT_SET_INTERVAL | NFT_SET_CONCAT) == NFT_SET_INTERVAL
}

/// Sorts elements as interval sets need them: by key, an end before the next start.
pub fn element_rank(body: &[u8]) -> impl Ord {
    (Attrs(body).get(NFTA_SET_ELEM_KEY).map(|key| key.data), !ends_interval(body), body)
}

pub fn sort_elements(bodies: &mut [&[u8]]) {
    bodies.sort_by_cached_key(|&body| element_rank(body));
}

/// How many anonymous sets a rule holds.
pub fn inline_sets(rule: &Item) -> usize {
    Attrs(&rule.body).filter(|attr| attr.kind == INLINE_SET).count()
}

/// A meter is an anonymous set that its writer has named. Made-up names start with `__`.
fn with_meter_name(mut set: Object, name: &[u8]) -> Object {
    if set_flags(&set) & NFT_SET_EVAL != 0 && !name.starts_with(b"__") {
        let mut attrs = set.attrs.to_vec();
        attrs.put_text(NFTA_SET_NAME, name);
        set.attrs = attrs.into();
    }
    set
}

/// A rule's body as the first release stored it.
pub fn without_meter_names(body: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(body.len());
    for attr in Attrs(body) {
        if attr.kind == INLINE_SET {
            out.put_with(INLINE_SET, |out| {
                request::put_without(out, &attr.nested(), &[NFTA_SET_NAME])
            });
        } else {
            out.put_attr(attr);
        }
    }
    out
}

/// Writes a rule's body into `out`, taking its anonymous sets from `anonymous`.
pub fn put_rule(
    out: &mut Vec<u8>,
    attrs: &Attrs<'_>,
    mut anonymous: impl FnMut(&[u8]) -> Option<Object>,
) {
    let mut inline: Vec<Object> = Vec::new();
    out.put_with(NFTA_RULE_EXPRESSIONS, |out| {
        expr::put_stored(out, attrs.inside(NFTA_RULE_EXPRESSIONS), |name| {
            inline.push(with_meter_name(anonymous(name)?, name));
            u32::try_from(inline.len() - 1).ok()
        });
    });
    if let Some(userdata) = attrs.get(NFTA_RULE_USERDATA) {
        out.put_attr(userdata);
    }
    for set in inline {
        out.put(INLINE_SET, &set.attrs);
        let mut bodies: Vec<_> = set.items.iter().map(|item| &*item.body).collect();
        sort_elements(&mut bodies);
        bodies.into_iter().for_each(|body| out.put(INLINE_ELEMENT, body));
    }
}
