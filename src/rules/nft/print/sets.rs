//! Lookups in sets and maps, their anonymous elements, and the statements that update a set.

use super::values::Field;
use super::{Printer, only, statements, text};
use crate::rules::ir::{self, Element};
use crate::rules::nft::wire;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::codec::{IMPLIED_SIZE, INLINE_ELEMENT, INLINE_SET};
use crate::wire::nftables::expr;
use crate::wire::nftables::uapi::*;

pub fn names(key: &[Field]) -> String {
    Vec::from_iter(key.iter().map(|field| field.name.as_str())).join(" . ")
}

/// The parts of a concatenation are padded to whole registers.
pub fn length(fields: &[Field]) -> usize {
    match fields {
        [field] => field.length,
        _ => fields.iter().map(|field| field.length.next_multiple_of(4)).sum(),
    }
}

fn parts<'b>(fields: &[Field], bytes: &'b [u8]) -> impl Iterator<Item = &'b [u8]> {
    ir::split(fields.iter().map(|field| field.length), bytes)
}

fn values(fields: &[Field], first: &[u8], last: &[u8]) -> Option<String> {
    if first.len() != length(fields) {
        return None;
    }
    let bounds = parts(fields, first).zip(parts(fields, last));
    let values =
        fields.iter().zip(bounds).map(|(field, (first, last))| field.interval(first, last));
    Some(values.collect::<Option<Vec<_>>>()?.join(" . "))
}

/// `data` is empty unless the map holds values.
fn element(element: &Element, body: &[u8], key: &[Field], data: &[Field]) -> Option<String> {
    let attrs = Attrs(body);
    only(
        &attrs,
        &[
            NFTA_SET_ELEM_KEY,
            NFTA_SET_ELEM_KEY_END,
            NFTA_SET_ELEM_FLAGS,
            NFTA_SET_ELEM_DATA,
            NFTA_SET_ELEM_USERDATA,
        ],
    )?;
    let mut words = vec![match &element.key[..] {
        [] => "*".into(),
        first => values(key, first, element.last.as_deref().unwrap_or(first))?,
    }];
    match attrs.get(NFTA_SET_ELEM_USERDATA).map(|userdata| userdata.data) {
        // With its flags, `nft` marks a range that reaches to the last value.
        None | Some([NFTNL_UDATA_SET_ELEM_FLAGS, 4, _, _, _, _]) => {}
        Some(userdata) => words.push(text::comment(userdata)?),
    }
    match (&element.verdict, &element.data) {
        (Some(verdict), _) => words.push(format!(": {}", text::verdict(verdict)?)),
        (None, Some(bytes)) => words.push(format!(": {}", values(data, bytes, bytes)?)),
        (None, None) => {}
    }
    Some(words.join(" "))
}

impl<'a> Printer<'a> {
    /// The fields that lie end to end from `register` on.
    pub(super) fn key(&mut self, register: u32) -> Option<Vec<Field>> {
        let values = self.registers.take_concatenation(register)?;
        values.into_iter().map(|value| self.field(value)).collect()
    }

    /// The declaration and the elements of the rule's `nth` anonymous set.
    fn inline_set(&self, nth: u32) -> Option<(Attrs<'a>, Vec<&'a [u8]>)> {
        let mut rest = Attrs(self.body);
        let declared = rest.by_ref().filter(|attr| attr.kind == INLINE_SET).nth(nth as usize)?;
        let bodies = rest.take_while(|attr| attr.kind == INLINE_ELEMENT).map(|attr| attr.data);
        Some((declared.nested(), bodies.collect()))
    }

    /// The name or the elements of the set of a `lookup` expression.
    fn members(&self, lookup: &Attrs<'_>, key: &[Field], data: &[Field]) -> Option<String> {
        let Some(nth) = lookup.be32(NFTA_LOOKUP_SET_ID) else {
            return Some(format!("@{}", text::name(lookup.text(NFTA_LOOKUP_SET)?)?));
        };
        let (declared, bodies) = self.inline_set(nth)?;
        let mut elements = wire::elements(&declared, bodies.iter().copied());
        let has_ranges = elements.iter().any(|element| element.last.is_some());
        // Ranges of names are ordered as text, and single names as numbers in the host's order.
        if !has_ranges || key.len() > 1 {
            elements.sort_by_cached_key(|element| {
                let numbers = key.iter().zip(parts(key, &element.key));
                Vec::from_iter(numbers.map(|(field, bytes)| field.number(bytes)))
            });
        }
        elements.sort_by_key(|element| element.key.is_empty());
        let shown = elements.iter().map(|it| element(it, bodies.get(it.index)?, key, data));
        Some(format!("{{ {} }}", shown.collect::<Option<Vec<_>>>()?.join(", ")))
    }

    pub(super) fn lookup(&mut self, attrs: &Attrs<'a>) -> Option<String> {
        let key = self.key(attrs.be32(NFTA_LOOKUP_SREG)?)?;
        let flags = attrs.be32(NFTA_LOOKUP_FLAGS).unwrap_or(0);
        let operator = match (attrs.be32(NFTA_LOOKUP_DREG), flags) {
            (Some(NFT_REG_VERDICT), 0) => "vmap ",
            (None, NFT_LOOKUP_F_INV) => "!= ",
            (None, 0) => "",
            _ => return None,
        };
        Some(format!("{} {operator}{}", names(&key), self.members(attrs, &key, &[])?))
    }

    /// A lookup that gives values for the fields of `data`.
    pub(super) fn map(&self, key: &[Field], lookup: &Attrs<'_>, data: &[Field]) -> Option<String> {
        Some(format!("{} map {}", names(key), self.members(lookup, key, data)?))
    }

    pub(super) fn set_update(&mut self, attrs: &Attrs<'a>) -> Option<String> {
        if attrs.be32(NFTA_DYNSET_FLAGS).unwrap_or(0) & !NFT_DYNSET_F_EXPR != 0 {
            return None;
        }
        let data = match attrs.be32(NFTA_DYNSET_SREG_DATA) {
            Some(register) => Some(self.key(register)?),
            None => None,
        };
        let mut words = vec![names(&self.key(attrs.be32(NFTA_DYNSET_SREG_KEY)?)?)];
        let timeout = attrs.be64(NFTA_DYNSET_TIMEOUT);
        words.extend(timeout.map(|millis| format!("timeout {}", text::duration(millis))));
        let single = attrs.get(NFTA_DYNSET_EXPR).into_iter();
        for (name, attrs) in single.chain(attrs.inside(NFTA_DYNSET_EXPRESSIONS)).map(expr::open) {
            words.push(statements::stateful(name, &attrs)?);
        }
        words.extend(data.map(|data| format!(": {}", names(&data))));
        let operation = attrs.be32(NFTA_DYNSET_OP)?;
        let head = match attrs.be32(NFTA_DYNSET_SET_ID) {
            Some(nth) => self.meter(nth, operation, timeout.is_some())?,
            None => {
                let verb = ["add", "update", "delete"].get(operation as usize)?;
                format!("{verb} @{}", text::name(attrs.text(NFTA_DYNSET_SET_NAME)?)?)
            }
        };
        Some(format!("{head} {{ {} }}", words.join(" ")))
    }

    fn meter(&self, nth: u32, operation: u32, has_timeout: bool) -> Option<String> {
        let (declared, _) = self.inline_set(nth)?;
        // A meter's text has no operation, so only the one that `nft` picks can go unsaid.
        if operation != u32::from(has_timeout) {
            return None;
        }
        let size = declared.inside(NFTA_SET_DESC).be32(NFTA_SET_DESC_SIZE).unwrap_or(IMPLIED_SIZE);
        Some(format!("meter {} size {size}", text::name(declared.text(NFTA_SET_NAME)?)?))
    }
}
