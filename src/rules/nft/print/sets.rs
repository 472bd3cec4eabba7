//! Lookups in sets and maps, their anonymous elements, and the statements that update a set.

use super::values::Field;
use super::{Printer, statements, text};
use crate::rules::ir::{self, Element};
use crate::rules::nft::expr::{Lookup, Set, Value, only};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::codec::IMPLIED_SIZE;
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

/// The name or the elements of a set.
fn members(set: &Set<'_>, key: &[Field], data: &[Field]) -> Option<String> {
    let bodies = match set {
        Set::Named(name) => return Some(format!("@{}", text::name(name)?)),
        Set::Inline(_, bodies) => bodies,
    };
    let mut elements = set.elements();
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

impl Printer {
    pub(super) fn key(&mut self, values: &[Value<'_>]) -> Option<Vec<Field>> {
        values.iter().map(|value| self.field(value)).collect()
    }

    /// `data` has the fields that a map gives values for.
    pub(super) fn lookup(
        &mut self,
        lookup: &Lookup<'_>,
        operator: &str,
        data: &[Field],
    ) -> Option<String> {
        let key = self.key(&lookup.key)?;
        Some(format!("{} {operator}{}", names(&key), members(&lookup.set, &key, data)?))
    }

    pub(super) fn set_update(
        &mut self,
        lookup: &Lookup<'_>,
        data: &[Value<'_>],
        attrs: &Attrs<'_>,
    ) -> Option<String> {
        if attrs.be32(NFTA_DYNSET_FLAGS).unwrap_or(0) & !NFT_DYNSET_F_EXPR != 0 {
            return None;
        }
        let data = self.key(data)?;
        let mut words = vec![names(&self.key(&lookup.key)?)];
        let timeout = attrs.be64(NFTA_DYNSET_TIMEOUT);
        words.extend(timeout.map(|millis| format!("timeout {}", text::duration(millis))));
        let single = attrs.get(NFTA_DYNSET_EXPR).into_iter();
        for (name, attrs) in single.chain(attrs.inside(NFTA_DYNSET_EXPRESSIONS)).map(expr::open) {
            words.push(statements::stateful(name, &attrs)?);
        }
        words.extend((!data.is_empty()).then(|| format!(": {}", names(&data))));
        let operation = attrs.be32(NFTA_DYNSET_OP)?;
        let head = match &lookup.set {
            // A meter's text has no operation, so only the one that `nft` picks can go unsaid.
            Set::Inline(declared, _) if operation == u32::from(timeout.is_some()) => {
                meter(declared)?
            }
            Set::Inline(..) => return None,
            Set::Named(name) => {
                let verb = ["add", "update", "delete"].get(operation as usize)?;
                format!("{verb} @{}", text::name(name)?)
            }
        };
        Some(format!("{head} {{ {} }}", words.join(" ")))
    }
}

fn meter(declared: &Attrs<'_>) -> Option<String> {
    let size = declared.inside(NFTA_SET_DESC).be32(NFTA_SET_DESC_SIZE).unwrap_or(IMPLIED_SIZE);
    Some(format!("meter {} size {size}", text::name(declared.text(NFTA_SET_NAME)?)?))
}
