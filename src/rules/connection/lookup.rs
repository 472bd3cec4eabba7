//! Looks a traced packet up in an nftables set or map.

use std::rc::Rc;

use super::matching::Matcher;
use super::packet::{Host, Link, Truth};
use crate::model::key::Kind;
use crate::rules::ir::{self, Element, Field, Lookup, Set};
use crate::rules::sets;

/// A larger set is searched only for a key that is known in full.
const MAX_SCANNED_ELEMENTS: usize = 256;
const NF_CT_STATE_UNTRACKED_BIT: u32 = 1 << 6;

impl Matcher<'_> {
    /// Whether the packet is in a set, and the elements that it may match.
    pub fn look_up(&self, lookup: &Lookup) -> (Truth, Vec<Element>) {
        let values: Vec<_> = lookup.key.iter().map(|field| self.value(field)).collect();
        let doubt = values.iter().filter_map(|value| value.as_ref().err()).min().copied();
        // Session affinity and hairpins: a new client that is not the endpoint is in neither.
        let is_by_client = doubt == Some(Truth::ForSomeClients);
        if self.chain.is_kube_proxys && is_by_client && lookup.key.len() > 3 {
            return (Truth::No, Vec::new());
        }
        let key = doubt.is_none().then(|| padded(values.iter().flatten()));
        let elements = match &lookup.set {
            Set::Inline(elements) => Some(Rc::from(&elements[..])),
            Set::Named(name) => self
                .chains
                .elements(&self.chain.key.scope.key(Kind::Set, name.clone()), key.as_deref()),
        };
        let Some(elements) = elements else {
            let holds =
                if self.chain.is_kube_proxys { Truth::No } else { doubt.unwrap_or(Truth::Unknown) };
            return (holds, Vec::new());
        };
        // The catch-all element has no key, and comes first.
        if elements.first().is_some_and(|first| first.key.is_empty()) {
            return (Truth::Unknown, Vec::new());
        }
        let has_ranges = elements.first().is_some_and(|first| first.last.is_some());
        if let (Some(key), false) = (&key, has_ranges && lookup.key.len() > 1) {
            let nearest = elements[..elements.partition_point(|it| it.key <= *key)].last();
            let found = nearest.filter(|it| key <= it.last.as_ref().unwrap_or(&it.key));
            return (found.is_some().into(), found.into_iter().cloned().collect());
        }
        if elements.len() > MAX_SCANNED_ELEMENTS && doubt != Some(Truth::ByChance) {
            return (doubt.unwrap_or(Truth::Unknown), Vec::new());
        }
        let mut fitting = elements.to_vec();
        fitting.retain(|element| fits(&lookup.key, &values, element));
        (self.holds(&lookup.key, doubt, &fitting), fitting)
    }

    /// Whether the packet matches one of the elements that agree with what is known of it.
    fn holds(&self, key: &[Field], doubt: Option<Truth>, fitting: &[Element]) -> Truth {
        match key {
            _ if fitting.is_empty() => Truth::No,
            [Field::Address { side, .. }] => {
                let range =
                    |it: &Element| sets::networks(&it.key, it.last.as_ref().unwrap_or(&it.key));
                let nets: Vec<_> = fitting.iter().flat_map(range).collect();
                self.site.is_within(self.packet.end(*side).host, &nets)
            }
            [Field::Random(choices)] if fitting.len() == *choices as usize => Truth::Yes,
            _ => doubt.unwrap_or(Truth::Yes),
        }
    }

    /// A field's bytes as a set holds them, or what they depend on.
    fn value(&self, field: &Field) -> Result<Vec<u8>, Truth> {
        let packet = self.packet;
        let index = |side| match packet.end(side).link {
            Link::Known(index) => Ok(index),
            Link::Pods => Err(Truth::ForSomeClients),
            Link::None | Link::Unknown => Err(Truth::Unknown),
        };
        Ok(match field {
            Field::Address { side, .. } => match packet.end(*side).host {
                Host::Known(address) => sets::octets(address),
                Host::Pod | Host::Stranger => return Err(Truth::ForSomeClients),
                Host::Unknown => return Err(Truth::Unknown),
            },
            Field::Protocol => vec![packet.protocol],
            Field::Port(side) => {
                packet.end(*side).port.ok_or(Truth::ForSomeClients)?.to_be_bytes().into()
            }
            Field::Link(side) => index(*side)?.to_ne_bytes().into(),
            Field::Interface(side) => {
                let mut name =
                    self.site.link(index(*side)?).ok_or(Truth::Unknown)?.name.as_bytes().to_vec();
                name.resize(field.length(), 0);
                name
            }
            Field::Mark => packet.mark.ok_or(Truth::Unknown)?.to_ne_bytes().into(),
            Field::State => match packet.state.ok_or(Truth::Unknown)? {
                ir::STATE_UNTRACKED => NF_CT_STATE_UNTRACKED_BIT.to_ne_bytes().into(),
                state => u32::from(state & !ir::STATE_DNAT).to_ne_bytes().into(),
            },
            Field::Random(_) if self.chain.is_kube_proxys => return Err(Truth::ByChance),
            Field::Random(_) | Field::Unknown(..) => return Err(Truth::Unknown),
        })
    }
}

/// The fields of a concatenation are each padded to four bytes; a lone one is not.
fn padded<'a>(values: impl Iterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let values: Vec<_> = values.collect();
    let mut key = Vec::new();
    for value in &values {
        key.extend_from_slice(value);
        if values.len() > 1 {
            key.resize(key.len().next_multiple_of(4), 0);
        }
    }
    key
}

fn fits(key: &[Field], values: &[Result<Vec<u8>, Truth>], element: &Element) -> bool {
    // After a field of unknown length, the places of the others are unknown too.
    if key.iter().any(|field| matches!(field, Field::Unknown(..))) {
        return true;
    }
    let fields = |bytes| ir::split(key.iter().map(Field::length), bytes);
    let ranges = fields(&element.key).zip(fields(element.last.as_ref().unwrap_or(&element.key)));
    values.iter().zip(ranges).all(|(value, (low, high))| match value {
        Ok(value) => low <= &value[..] && &value[..] <= high,
        Err(_) => true,
    })
}
