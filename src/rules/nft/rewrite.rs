//! Edits to the bytes of an nf_tables object that leave the rest of them alone.

use crate::model::object::Item;
use crate::rules::xt;
use crate::wire::netlink::attr::{Attr, Attrs, Put};
use crate::wire::nftables::codec::{INLINE_ELEMENT, INLINE_SET};
use crate::wire::nftables::uapi::*;

/// A copy of `attrs` in which `change` has given the new payload of those of one kind.
pub fn replace(attrs: &[u8], kind: u16, change: impl Fn(Attr<'_>) -> Vec<u8>) -> Vec<u8> {
    let mut out = Vec::with_capacity(attrs.len());
    for attr in Attrs(attrs) {
        if attr.kind == kind {
            out.put_attr(Attr { data: &change(attr), ..attr });
        } else {
            out.put_attr(attr);
        }
    }
    out
}

/// `change` gets each expression's name and attributes, and gives new ones, or `None` to drop it.
fn edit_expressions(body: &[u8], change: impl Fn(&[u8], &[u8]) -> Option<Vec<u8>>) -> Vec<u8> {
    replace(body, NFTA_RULE_EXPRESSIONS, |list| {
        let mut out = Vec::new();
        for expression in list.nested() {
            let parts = expression.nested();
            let name = parts.text(NFTA_EXPR_NAME).unwrap_or_default();
            if let Some(data) = change(name, parts.inside(NFTA_EXPR_DATA).0) {
                let data = &replace(expression.data, NFTA_EXPR_DATA, |_| data.clone());
                out.put_attr(Attr { data, ..expression });
            }
        }
        out
    })
}

/// The rule with another probability in its `statistic` match, or without that match.
pub fn with_chance(item: &Item, chance: Option<u32>) -> Item {
    let body = edit_expressions(&item.body, |name, data| {
        if name != b"match" || Attrs(data).text(NFTA_MATCH_NAME) != Some(b"statistic") {
            return Some(data.into());
        }
        let chance = chance?;
        Some(replace(data, NFTA_MATCH_INFO, |info| {
            let mut info = info.data.to_vec();
            xt::set_chance(&mut info, chance);
            info
        }))
    });
    Item::rule(0, &body)
}

/// The rule that draws only among the `kept` elements. `None` unless it has just one inline set.
pub fn with_choices(item: &Item, kept: &[usize]) -> Option<Item> {
    let count = u32::try_from(kept.len()).ok()?.to_be_bytes();
    let body = edit_expressions(&item.body, |name, data| match name {
        b"numgen" => Some(replace(data, NFTA_NG_MODULUS, |_| count.into())),
        _ => Some(data.into()),
    });
    let body = replace(&body, INLINE_SET, |declared| {
        replace(declared.data, NFTA_SET_DESC, |it| {
            replace(it.data, NFTA_SET_DESC_SIZE, |_| count.into())
        })
    });
    if Attrs(&body).filter(|attr| attr.kind == INLINE_SET).count() != 1 {
        return None;
    }
    let (old, rest): (Vec<_>, Vec<_>) = Attrs(&body).partition(|attr| attr.kind == INLINE_ELEMENT);
    let mut renumbered = Vec::new();
    for (number, &index) in (0u32..).zip(kept) {
        let attr = old.get(index)?;
        let key =
            |key: Attr<'_>| replace(key.data, NFTA_DATA_VALUE, |_| number.to_ne_bytes().into());
        renumbered.push((replace(attr.data, NFTA_SET_ELEM_KEY, key), attr));
    }
    // The codec's order.
    renumbered.sort_by(|a, b| a.0.cmp(&b.0));
    let mut out = Vec::with_capacity(body.len());
    rest.into_iter().for_each(|attr| out.put_attr(attr));
    renumbered.iter().for_each(|(data, attr)| out.put_attr(Attr { data, ..**attr }));
    Some(Item::rule(0, &out))
}
