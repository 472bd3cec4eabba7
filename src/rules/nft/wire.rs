//! The pieces of nf_tables attributes that rules, sets and chains share.

use crate::model::key::printable;
use crate::rules::ir::{Element, Verdict};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::codec::ends_interval;
use crate::wire::nftables::expr;
use crate::wire::nftables::uapi::*;

/// The numbers by which `nft` knows a set's types. A concatenation has `BITS` for each.
pub mod datatype {
    pub const BITS: u32 = 6;
    pub const INTEGER: u32 = 4;
    pub const IPV4: u32 = 7;
    pub const IPV6: u32 = 8;
    pub const PROTOCOL: u32 = 12;
    pub const PORT: u32 = 13;
    pub const MARK: u32 = 19;
    pub const CLASS: u32 = 23;
    pub const INTERFACE: u32 = 41;
}

/// The name and the attributes of each of a rule's expressions.
pub fn expressions(body: &[u8]) -> impl Iterator<Item = (&[u8], Attrs<'_>)> {
    Attrs(body).inside(NFTA_RULE_EXPRESSIONS).map(expr::open)
}

/// The four old 128-bit registers overlay the sixteen 32-bit ones.
pub fn word(register: u32) -> Option<usize> {
    match register {
        NFT_REG_1..=NFT_REG_4 => Some((register - NFT_REG_1) as usize * 4),
        NFT_REG32_00..=NFT_REG32_15 => Some((register - NFT_REG32_00) as usize),
        _ => None,
    }
}

/// The bytes that attribute `kind` holds, unless it holds a verdict.
pub fn value<'a>(attrs: &Attrs<'a>, kind: u16) -> Option<&'a [u8]> {
    Some(attrs.inside(kind).get(NFTA_DATA_VALUE)?.data)
}

/// The chain that the verdict in attribute `kind` leads to.
pub fn target<'a>(attrs: &Attrs<'a>, kind: u16) -> Option<&'a [u8]> {
    attrs.inside(kind).inside(NFTA_DATA_VERDICT).text(NFTA_VERDICT_CHAIN)
}

/// The verdict that attribute `kind` holds.
pub fn verdict(attrs: &Attrs<'_>, kind: u16) -> Option<Verdict> {
    Some(
        match attrs.inside(kind).inside(NFTA_DATA_VERDICT).be32(NFTA_VERDICT_CODE)?.cast_signed() {
            NF_DROP => Verdict::Drop,
            NF_ACCEPT => Verdict::Accept,
            NFT_CONTINUE => Verdict::Continue,
            NFT_JUMP => Verdict::Jump(target(attrs, kind)?.into()),
            NFT_GOTO => Verdict::Goto(target(attrs, kind)?.into()),
            NFT_RETURN => Verdict::Return,
            _ => return None,
        },
    )
}

/// The comment among the type-length-value notes that `nft` keeps in attribute `kind`.
pub fn comment(attrs: &Attrs<'_>, kind: u16, note: u8) -> Option<String> {
    let mut notes = attrs.get(kind)?.data;
    loop {
        let (&[found, length], rest) = notes.split_first_chunk()?;
        let (text, rest) = rest.split_at_checked(length.into())?;
        if found == note {
            return text.split(|&byte| byte == 0).next().map(printable);
        }
        notes = rest;
    }
}

/// Decodes the item at `index` of a set.
pub fn element(index: usize, body: &[u8]) -> Element {
    let attrs = Attrs(body);
    Element {
        key: value(&attrs, NFTA_SET_ELEM_KEY).unwrap_or_default().into(),
        last: value(&attrs, NFTA_SET_ELEM_KEY_END).map(Vec::from),
        verdict: verdict(&attrs, NFTA_SET_ELEM_DATA),
        data: value(&attrs, NFTA_SET_ELEM_DATA).map(Vec::from),
        comment: comment(&attrs, NFTA_SET_ELEM_USERDATA, NFTNL_UDATA_SET_ELEM_COMMENT),
        index,
    }
}

/// A set's elements by key. The kernel holds a plain range as two elements, which become one.
pub fn elements<'a>(declared: &Attrs<'_>, bodies: impl Iterator<Item = &'a [u8]>) -> Vec<Element> {
    let mut all: Vec<_> =
        bodies.enumerate().map(|(at, body)| (element(at, body), !ends_interval(body))).collect();
    all.sort_by(|a, b| (&a.0.key, a.1).cmp(&(&b.0.key, b.1)));
    let flags = declared.be32(NFTA_SET_FLAGS).unwrap_or(0);
    let paired = flags & (NFT_SET_INTERVAL | NFT_SET_CONCAT) == NFT_SET_INTERVAL;
    let mut whole = Vec::with_capacity(all.len());
    let mut all = all.into_iter().peekable();
    while let Some((mut element, starts)) = all.next() {
        if paired && element.last.is_none() {
            let open_end = || vec![0xff; element.key.len()];
            element.last = Some(all.peek().map_or_else(open_end, |next| before(&next.0.key)));
        }
        if starts {
            whole.push(element);
        }
    }
    whole
}

fn before(key: &[u8]) -> Vec<u8> {
    let mut key = key.to_vec();
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    key
}

/// Whether this is the name that the codec gives to a set inside a rule.
pub fn is_anonymous(set: &[u8]) -> bool {
    set.starts_with(b"__") && set.ends_with(b"%d")
}
