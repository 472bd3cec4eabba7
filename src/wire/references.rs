//! The numbers by which rules and set elements refer to ipsets and links. No I/O.
//!
//! Such a number may pass to another ipset or link once the rule is gone. So an item's body also
//! holds the names that its numbers had, as attributes that the kernel never interprets.

use xxhash_rust::xxh3::xxh3_64;

use super::netlink::attr::{Attr, Attrs, Put};
use super::nftables::codec::{INLINE_ELEMENT, INLINE_SET};
use super::nftables::expr;
use super::nftables::uapi::*;
use super::xtables::entry::Entry;
use crate::model::key::{Backend, Key, Kind, Name};
use crate::model::object::{Item, Object};

/// In an item's body: the name behind each number in turn, empty if it had none.
const NAME: u16 = 0x3f03;
/// The `SET` target has this number for each ipset that it was not given.
pub const NO_IPSET: u16 = u16::MAX;
/// nft's number for the data type `iface_index`, and the bits that each type takes in a
/// concatenation.
const TYPE_IFINDEX: u32 = 20;
const TYPE_BITS: u32 = 6;

/// Where a rule's body holds the numbers of ipsets.
pub fn ipset_fields(key: &Key, body: &[u8]) -> Vec<usize> {
    let mut fields = Vec::new();
    match (key.kind, key.scope.backend) {
        (Kind::Chain, Backend::IptablesLegacy) => {
            let Some((entry, _)) = Entry::split(key.scope.family, body) else { return fields };
            for part in entry.matches().chain([entry.target]) {
                fields.extend(fields_in(body, part.name, part.revision.into(), part.data));
            }
        }
        (Kind::Chain, Backend::IptablesNft) => {
            // A target's attributes have the same numbers as a match's.
            for (kind, attrs) in expressions(body) {
                if matches!(kind, b"match" | b"target")
                    && let Some(name @ (b"set" | b"SET")) = attrs.text(NFTA_MATCH_NAME)
                    && let Some(info) = attrs.get(NFTA_MATCH_INFO)
                {
                    let revision = attrs.be32(NFTA_MATCH_REV).unwrap_or(0);
                    fields.extend(fields_in(body, name, revision, info.data));
                }
            }
        }
        _ => {}
    }
    fields.retain(|&at| ipset_at(body, at) != NO_IPSET);
    fields
}

/// The places in `body` of the ipsets that one match or target names. `data` is a part of `body`.
fn fields_in(body: &[u8], name: &[u8], revision: u32, data: &[u8]) -> impl Iterator<Item = usize> {
    let offsets: &[usize] = match (name, revision) {
        (b"set", _) => &[0],
        (b"SET", 0) => &[0, 32],
        (b"SET", 1 | 2) => &[0, 4],
        (b"SET", _) => &[0, 4, 8],
        _ => &[],
    };
    let start = data.as_ptr().addr() - body.as_ptr().addr();
    offsets.iter().filter(|&offset| offset + 2 <= data.len()).map(move |offset| start + offset)
}

/// The number in one of a body's `ipset_fields`.
pub fn ipset_at(body: &[u8], field: usize) -> u16 {
    u16::from_ne_bytes([body[field], body[field + 1]])
}

/// Writes `numbers` into a body's `ipset_fields`.
pub fn set_ipsets(body: &mut [u8], fields: &[usize], numbers: impl IntoIterator<Item = u16>) {
    for (&at, number) in fields.iter().zip(numbers) {
        body[at..at + 2].copy_from_slice(&number.to_ne_bytes());
    }
}

fn expressions(body: &[u8]) -> impl Iterator<Item = (&[u8], Attrs<'_>)> {
    Attrs(body).inside(NFTA_RULE_EXPRESSIONS).map(expr::open)
}

/// The indexes of the links that an nftables rule or set element refers to.
pub fn links(key: &Key, object: &Object, body: &[u8]) -> Vec<u32> {
    match key.kind {
        _ if key.scope.backend == Backend::IptablesLegacy => Vec::new(),
        Kind::Chain => links_in_rule(body),
        _ => links_in_element(&Attrs(&object.attrs), &Attrs(body)),
    }
}

fn links_in_rule(body: &[u8]) -> Vec<u32> {
    const NFT_META_SDIF: u32 = 33;
    // nft loads a link's index right before it compares it or sends the packet there.
    let (mut links, mut is_loaded, mut immediate) = (Vec::new(), false, None);
    for (name, attrs) in expressions(body) {
        match name {
            b"cmp" if is_loaded => links.extend(index_in(attrs.inside(NFTA_CMP_DATA), 0)),
            b"dup" | b"fwd" => links.extend(immediate.take()),
            b"immediate" => immediate = index_in(attrs.inside(NFTA_IMMEDIATE_DATA), 0),
            _ => {}
        }
        is_loaded = match name {
            b"meta" => {
                matches!(
                    attrs.be32(NFTA_META_KEY),
                    Some(NFT_META_IIF | NFT_META_OIF | NFT_META_SDIF)
                )
            }
            b"fib" => {
                attrs.be32(NFTA_FIB_RESULT) == Some(NFT_FIB_RESULT_OIF)
                    && attrs.be32(NFTA_FIB_FLAGS).unwrap_or(0) & NFTA_FIB_F_PRESENT == 0
            }
            _ => false,
        };
    }
    let mut set = Attrs::default();
    for attr in Attrs(body) {
        match attr.kind {
            INLINE_SET => set = attr.nested(),
            INLINE_ELEMENT => links.extend(links_in_element(&set, &attr.nested())),
            _ => {}
        }
    }
    links
}

fn links_in_element(set: &Attrs<'_>, element: &Attrs<'_>) -> Vec<u32> {
    let mut links = Vec::new();
    for (declared, part) in
        [(NFTA_SET_KEY_TYPE, NFTA_SET_ELEM_KEY), (NFTA_SET_DATA_TYPE, NFTA_SET_ELEM_DATA)]
    {
        let types = set.be32(declared).unwrap_or(0);
        let mut offset = 0;
        for nth in (0..u32::BITS / TYPE_BITS).rev() {
            let kind = types >> (nth * TYPE_BITS) & ((1 << TYPE_BITS) - 1);
            if kind == TYPE_IFINDEX {
                links.extend(index_in(element.inside(part), offset));
            }
            offset += width(kind);
        }
    }
    links
}

/// The bytes that one of nft's data types takes in a concatenation.
fn width(kind: u32) -> usize {
    const ETHER_ADDRESS: u32 = 9;
    const IPV6_ADDRESS: u32 = 8;
    const IFNAME: u32 = 41;
    match kind {
        0 => 0,
        ETHER_ADDRESS => 8,
        IPV6_ADDRESS | IFNAME => 16,
        _ => 4,
    }
}

fn index_in(data: Attrs<'_>, offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*data.get(NFTA_DATA_VALUE)?.data.get(offset..)?.first_chunk()?))
}

/// The names that an item's numbers had when it was read. None, if they are not known.
pub fn names<'a>(key: &Key, body: &'a [u8]) -> Vec<&'a [u8]> {
    let notes = match key.scope.backend {
        Backend::IptablesLegacy => {
            Entry::split(key.scope.family, body).map_or(&[][..], |(entry, _)| entry.notes())
        }
        _ => body,
    };
    Attrs(notes).filter(|attr| attr.kind == NAME).map(Attr::text).collect()
}

/// An item's body with these names in place of those that it has.
pub fn body_with_names(key: &Key, body: &[u8], names: &[Name]) -> Vec<u8> {
    let (mut out, mut notes) = (Vec::new(), Vec::new());
    names.iter().for_each(|name| notes.put_text(NAME, name.as_bytes()));
    if key.scope.backend != Backend::IptablesLegacy {
        Attrs(body).filter(|attr| attr.kind != NAME).for_each(|attr| out.put_attr(attr));
        out.extend(notes);
    } else if let Some((entry, chain)) = Entry::split(key.scope.family, body) {
        entry.put_with_notes(&notes, &mut out);
        out.extend_from_slice(chain);
    }
    out
}

/// A rule with the names of its ipsets. Its fingerprint goes by those names and not by the numbers,
/// so it is the same rule after the sets have been made again in another order.
pub fn rule_with_ipsets(key: &Key, rule: &Item, names: &[Name]) -> Item {
    let body = body_with_names(key, &rule.body, names);
    let mut unnumbered = body.clone();
    set_ipsets(&mut unnumbered, &ipset_fields(key, &body), std::iter::repeat(0));
    let hash = xxh3_64(&unnumbered);
    Item { handle: rule.handle, id: hash, hash, body: body.into() }
}
