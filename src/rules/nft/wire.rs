//! The pieces of nf_tables attributes that rules, sets and chains share.

use crate::model::key::printable;
use crate::rules::ir::{Element, Verdict};
use crate::wire::netlink::attr::Attrs;
pub use crate::wire::nftables::codec::{INLINE_ELEMENT, INLINE_SET, ends_interval};

pub const RULE_EXPRESSIONS: u16 = 4;
pub const RULE_USERDATA: u16 = 7;
pub const LIST_ELEMENT: u16 = 1;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;

pub mod table {
    pub const FLAGS: u16 = 2;
    pub const USERDATA: u16 = 6;
    pub const DORMANT: u32 = 1;
    pub const OWNER: u32 = 2;
}

pub mod chain {
    pub const HOOK: u16 = 4;
    pub const POLICY: u16 = 5;
    pub const TYPE: u16 = 7;
    pub const USERDATA: u16 = 12;
    pub const HOOK_NUMBER: u16 = 1;
    pub const HOOK_PRIORITY: u16 = 2;
    pub const DROP: u32 = 0;
    pub const ACCEPT: u32 = 1;
}

pub mod set {
    pub const FLAGS: u16 = 3;
    pub const KEY_TYPE: u16 = 4;
    pub const KEY_LENGTH: u16 = 5;
    pub const DATA_TYPE: u16 = 6;
    pub const DATA_LENGTH: u16 = 7;
    pub const DESCRIPTION: u16 = 9;
    pub const TIMEOUT: u16 = 11;
    pub const USERDATA: u16 = 13;
    pub const SIZE: u16 = 1;
    pub const CONSTANT: u32 = 2;
    pub const INTERVAL: u32 = 4;
    pub const MAP: u32 = 8;
    pub const TIMES_OUT: u32 = 16;
    pub const DYNAMIC: u32 = 32;
    pub const CONCATENATED: u32 = 128;
    pub const VERDICTS: u32 = 0xffff_ff00;
}

pub mod element {
    pub const KEY: u16 = 1;
    pub const DATA: u16 = 2;
    pub const USERDATA: u16 = 6;
    pub const KEY_END: u16 = 10;
}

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

pub mod meta {
    pub const PRIORITY: u32 = 2;
    pub const MARK: u32 = 3;
    pub const IN_NAME: u32 = 6;
    pub const OUT_NAME: u32 = 7;
    pub const FAMILY: u32 = 15;
    pub const PROTOCOL: u32 = 16;
}

pub mod code {
    pub const DROP: i32 = 0;
    pub const ACCEPT: i32 = 1;
    pub const CONTINUE: i32 = -1;
    pub const JUMP: i32 = -3;
    pub const GOTO: i32 = -4;
    pub const RETURN: i32 = -5;
}

/// The name and the attributes of each of a rule's expressions.
pub fn expressions(body: &[u8]) -> impl Iterator<Item = (&[u8], Attrs<'_>)> {
    Attrs(body).inside(RULE_EXPRESSIONS).map(|expression| {
        let parts = expression.nested();
        (parts.text(EXPRESSION_NAME).unwrap_or_default(), parts.inside(EXPRESSION_DATA))
    })
}

pub fn value<'a>(attrs: &Attrs<'a>, kind: u16) -> Option<&'a [u8]> {
    Some(attrs.inside(kind).get(DATA_VALUE)?.data)
}

/// The chain that the verdict in attribute `kind` leads to.
pub fn target<'a>(attrs: &Attrs<'a>, kind: u16) -> Option<&'a [u8]> {
    attrs.inside(kind).inside(DATA_VERDICT).text(2)
}

pub fn verdict(attrs: &Attrs<'_>, kind: u16) -> Option<Verdict> {
    Some(match attrs.inside(kind).inside(DATA_VERDICT).be32(1)?.cast_signed() {
        code::DROP => Verdict::Drop,
        code::ACCEPT => Verdict::Accept,
        code::CONTINUE => Verdict::Continue,
        code::JUMP => Verdict::Jump(target(attrs, kind)?.into()),
        code::GOTO => Verdict::Goto(target(attrs, kind)?.into()),
        code::RETURN => Verdict::Return,
        _ => return None,
    })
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

pub fn element(index: usize, body: &[u8]) -> Element {
    let attrs = Attrs(body);
    Element {
        key: value(&attrs, element::KEY).unwrap_or_default().into(),
        last: value(&attrs, element::KEY_END).map(Vec::from),
        verdict: verdict(&attrs, element::DATA),
        data: value(&attrs, element::DATA).map(Vec::from),
        comment: comment(&attrs, element::USERDATA, 0),
        index,
    }
}

/// A set's elements by key. The kernel holds a plain range as two elements, which become one.
pub fn elements<'a>(declared: &Attrs<'_>, bodies: impl Iterator<Item = &'a [u8]>) -> Vec<Element> {
    let mut all: Vec<_> =
        bodies.enumerate().map(|(at, body)| (element(at, body), !ends_interval(body))).collect();
    all.sort_by(|a, b| (&a.0.key, a.1).cmp(&(&b.0.key, b.1)));
    let flags = declared.be32(set::FLAGS).unwrap_or(0);
    let paired = flags & (set::INTERVAL | set::CONCATENATED) == set::INTERVAL;
    let mut whole = Vec::with_capacity(all.len());
    let mut all = all.into_iter().peekable();
    while let Some((mut element, starts)) = all.next() {
        if paired && element.last.is_none() {
            let open_end = || vec![0xff; element.key.len()];
            element.last = Some(all.peek().map_or_else(open_end, |next| before(&next.0.key)));
        }
        whole.extend(starts.then_some(element));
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

/// The elements of a rule's `nth` anonymous set.
pub fn inline_elements(body: &[u8], nth: usize) -> Option<Vec<Element>> {
    let mut rest = Attrs(body);
    let declared = rest.by_ref().filter(|attr| attr.kind == INLINE_SET).nth(nth)?;
    let bodies = rest.take_while(|attr| attr.kind == INLINE_ELEMENT).map(|attr| attr.data);
    Some(elements(&declared.nested(), bodies))
}

pub fn is_anonymous(set: &[u8]) -> bool {
    set.starts_with(b"__") && set.ends_with(b"%d")
}
