//! Looks a traced packet up in an nftables set or map.

use super::{Host, Link, Matcher, Truth};
use crate::model::key::Kind;
use crate::rules::ir::{self, Element, Field, Lookup, Set};
use crate::rules::sets;
use crate::wire::address::octets;

/// A larger set of another program is searched only for a key that is known in full.
const MAX_SCANNED_ELEMENTS: usize = 256;
const NF_CT_STATE_UNTRACKED_BIT: u32 = 1 << 6;

/// A field's bytes as a set holds them, or what they depend on.
type Value = Result<Vec<u8>, Truth>;

/// What a lookup finds.
pub struct Found {
    /// Whether the packet is in the set.
    pub holds: Truth,
    /// The elements that it may match, by their random number if they have one. None, if they
    /// are not known.
    pub elements: Vec<Element>,
    /// How many random numbers the key may hold.
    pub draws: u32,
}

impl Found {
    pub fn none(holds: Truth) -> Self {
        Self { holds, elements: Vec::new(), draws: 1 }
    }
}

impl Matcher<'_> {
    pub fn look_up(&self, Lookup { key, set }: &Lookup) -> Found {
        let values: Vec<_> = key.iter().map(|field| self.value(field)).collect();
        let doubt = values.iter().filter_map(|value| value.as_ref().err()).min().copied();
        // Session affinity and hairpins: a new client that is not the endpoint is in neither.
        let is_by_client =
            doubt == Some(Truth::ForSomeClients) && self.packet.source.host != Host::Any;
        if is_by_client && key.len() > 3 && self.chain.is_kube_proxys() {
            return Found::none(Truth::No);
        }
        let (start, scope) = (known_start(&values), &self.chain.key.scope);
        let stored;
        let all = match set {
            Set::Inline(elements) => Some(&elements[..]),
            Set::Named(name) => {
                let wanted = doubt.is_none().then_some(&start[..]);
                stored = self.sets.elements(&scope.key(Kind::Set, name.clone()), wanted);
                stored.as_deref()
            }
        };
        let unlisted = Found::none(doubt.unwrap_or(Truth::Unknown));
        let candidates = match all {
            None if self.chain.is_kube_proxys() => return Found::none(Truth::No),
            None => return unlisted,
            // The catch-all element has no key, and comes first.
            Some([first, ..]) if first.key.is_empty() => return Found::none(Truth::Unknown),
            Some(all) => candidates(all, &start, key.len()),
        };
        if candidates.len() > MAX_SCANNED_ELEMENTS && !self.chain.is_kube_proxys() {
            return unlisted;
        }
        let elements = candidates.iter().filter(|it| fits(key, &values, it)).cloned().collect();
        self.found(key, doubt, elements)
    }

    /// Sums up the elements that agree with what is known of the packet.
    fn found(&self, key: &[Field], doubt: Option<Truth>, mut elements: Vec<Element>) -> Found {
        let mut draws = 1u32;
        for (at, field) in key.iter().enumerate() {
            if let Field::Random(count @ 1..) = field {
                draws = draws.saturating_mul(*count);
                elements.sort_by_key(|it| sets::number(it.bounds(key, at).0));
            }
        }
        let holds = match (key, doubt) {
            _ if elements.is_empty() => Truth::No,
            ([Field::Address { side, .. }], Some(_)) => {
                self.is_within(*side, &sets::field_networks(key, 0, &elements))
            }
            (_, Some(Truth::ByChance)) if elements.len() == draws as usize => Truth::Yes,
            _ => doubt.unwrap_or(Truth::Yes),
        };
        Found { holds, elements, draws }
    }

    /// What the packet has in one field of a key.
    pub fn value(&self, field: &Field) -> Value {
        let packet = self.packet;
        let index = |side| match packet.end(side).link {
            Link::Known(index) => Ok(index),
            Link::Pods => Err(Truth::ForSomeClients),
            Link::None | Link::Unknown => Err(Truth::Unknown),
        };
        Ok(match field {
            Field::Address { side, .. } => match packet.end(*side).host {
                Host::Known(address) => octets(address),
                Host::Pod | Host::Stranger | Host::Any => return Err(Truth::ForSomeClients),
                Host::Unknown => return Err(Truth::Unknown),
            },
            Field::Protocol => vec![packet.protocol],
            Field::Port(side) => {
                packet.end(*side).port.ok_or(Truth::ForSomeClients)?.to_be_bytes().into()
            }
            Field::Link(side) => index(*side)?.to_ne_bytes().into(),
            Field::Interface(side) => {
                let link = self.site.ok_or(Truth::Unknown)?.link(index(*side)?);
                let mut name = link.ok_or(Truth::Unknown)?.name.as_bytes().to_vec();
                name.resize(field.length(), 0);
                name
            }
            Field::Mark => packet.mark.value().ok_or(Truth::Unknown)?.to_ne_bytes().into(),
            Field::State => match packet.state.unwrap_or(ir::STATE_INVALID) {
                ir::STATE_UNTRACKED => NF_CT_STATE_UNTRACKED_BIT.to_ne_bytes().into(),
                state => u32::from(state & !ir::STATE_DNAT).to_ne_bytes().into(),
            },
            Field::Random(_) if self.chain.is_kube_proxys() => return Err(Truth::ByChance),
            Field::Random(_) | Field::Unknown(..) => return Err(Truth::Unknown),
        })
    }
}

/// The bytes of a key, up to its first field that is not known. The fields of a concatenation are
/// each padded to four bytes; a lone one is not.
fn known_start(values: &[Value]) -> Vec<u8> {
    let mut key = Vec::new();
    for value in values.iter().map_while(|value| value.as_ref().ok()) {
        key.extend_from_slice(value);
        if values.len() > 1 {
            key.resize(key.len().next_multiple_of(4), 0);
        }
    }
    key
}

/// The run of a set's sorted elements in which a key that starts so can be.
fn candidates<'a>(all: &'a [Element], start: &[u8], fields: usize) -> &'a [Element] {
    if all.first().is_none_or(|first| first.last.is_none()) {
        let rest = &all[all.partition_point(|it| *it.key < *start)..];
        &rest[..rest.partition_point(|it| it.key.starts_with(start))]
    } else if fields == 1 && !start.is_empty() {
        let after = all.partition_point(|it| *it.key <= *start);
        &all[after.saturating_sub(1)..after]
    } else {
        all
    }
}

fn fits(key: &[Field], values: &[Value], element: &Element) -> bool {
    // After a field of unknown length, the places of the others are unknown too.
    if key.iter().any(|field| matches!(field, Field::Unknown(..))) {
        return true;
    }
    key.iter().zip(values).enumerate().all(|(at, (field, value))| {
        let (low, high) = element.bounds(key, at);
        match (value, field) {
            (Ok(value), _) => low <= &value[..] && &value[..] <= high,
            (_, Field::Random(count)) => sets::number(low).is_some_and(|number| number < *count),
            _ => true,
        }
    })
}
