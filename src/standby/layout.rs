//! The objects of a standby table.
//!
//! A base chain looks the frontend up in a verdict map and jumps to the chain of its shape. That
//! chain draws a slot, and finds the endpoint by frontend and slot in a map that all shapes share.

use std::net::SocketAddr;

use super::copy::{Fate, LANES, Lane, Shape};
use super::expr::{Builder, Part, put_value, put_verdict};
use crate::kernel::netlink::attr::Put;
use crate::model::key::{Family, Name};
use crate::model::object::{Item, Object};
use crate::model::service::Frontend;
use crate::rules::dialect::Hook;
use crate::rules::ir::{Condition, STATE_NEW, Side, Test};
use crate::rules::masquerade::Masquerade;
use crate::rules::nft::wire::{chain, code, element, set, table};
use crate::rules::sets::octets;

pub const POSTROUTING: Lane = Lane { hook: Hook::Postrouting, nat: true };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// From a frontend to its shape, in one of `LANES`.
    Shapes(usize),
    /// From a frontend and a slot to an endpoint.
    Endpoints,
    /// Holds a client, a frontend and a slot if that slot is the client itself. It maps them to that
    /// slot only to be a map: kube-proxy has `nft` print every set of the family at each sync.
    Hairpins,
}

/// Node ports have sets of their own, since their keys hold no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId {
    pub role: Role,
    pub node_port: bool,
}

impl SetId {
    pub fn all() -> impl Iterator<Item = Self> {
        let roles = (0..LANES.len()).map(Role::Shapes).chain([Role::Endpoints, Role::Hairpins]);
        roles.flat_map(|role| [false, true].map(|node_port| Self { role, node_port }))
    }

    pub fn name(self) -> String {
        let of = if self.node_port { "node-port" } else { "address" };
        match self.role {
            Role::Shapes(lane) => format!("{of}-{}", chain_name(LANES[lane])),
            Role::Endpoints => format!("{of}-endpoints"),
            Role::Hairpins => format!("{of}-hairpins"),
        }
    }

    fn key(self) -> Vec<Part> {
        let mut key = Vec::new();
        key.extend((self.role == Role::Hairpins).then_some(Part::Address(Side::Source)));
        key.extend((!self.node_port).then_some(Part::Address(Side::Destination)));
        key.extend([Part::Protocol, Part::Port(Side::Destination)]);
        key.extend((!matches!(self.role, Role::Shapes(_))).then_some(Part::Slot));
        key
    }

    pub fn object(self, family: Family) -> Object {
        let concatenation = |parts: &[Part]| {
            parts.iter().map(|part| part.datatype(family)).fold(
                (0, 0),
                |(all, total), (one, length)| {
                    (
                        all << crate::rules::nft::wire::datatype::BITS | one,
                        total + length.next_multiple_of(4),
                    )
                },
            )
        };
        let mut attrs = Vec::new();
        let (key_type, key_length) = concatenation(&self.key());
        attrs.put_be32(set::KEY_TYPE, key_type);
        attrs.put_be32(set::KEY_LENGTH, key_length);
        let (data_type, data_length) = match self.role {
            Role::Hairpins => Part::Slot.datatype(family),
            Role::Shapes(_) => (set::VERDICTS, 0),
            Role::Endpoints => {
                concatenation(&[Part::Address(Side::Destination), Part::Port(Side::Destination)])
            }
        };
        attrs.put_be32(set::FLAGS, set::MAP);
        attrs.put_be32(set::DATA_TYPE, data_type);
        attrs.put_be32(set::DATA_LENGTH, data_length);
        object(attrs)
    }
}

fn object(attrs: Vec<u8>) -> Object {
    Object { attrs: attrs.into(), ..Object::default() }
}

pub fn owned_table() -> Object {
    let mut attrs = Vec::new();
    attrs.put_be32(table::FLAGS, table::OWNER);
    object(attrs)
}

pub fn chain_name(lane: Lane) -> String {
    format!("{}-{}", if lane.nat { "nat" } else { "filter" }, lane.hook.name())
}

/// One step after kube-proxy's chain, so that it sees only what that one let through.
pub fn base_chain(lane: Lane, items: Vec<Item>) -> Object {
    let priority: i32 = match lane {
        POSTROUTING => 101,
        Lane { nat: true, .. } => -99,
        Lane { nat: false, .. } => 1,
    };
    let mut attrs = Vec::new();
    attrs.nest(chain::HOOK, |out| {
        out.put_be32(chain::HOOK_NUMBER, lane.hook as u32);
        out.put_be32(chain::HOOK_PRIORITY, priority.cast_unsigned());
    });
    attrs.put_text(chain::TYPE, if lane.nat { b"nat" } else { b"filter" });
    Object { entry: true, items, ..object(attrs) }
}

fn exempting(family: Family, exempt: &[Vec<Condition>]) -> impl Iterator<Item = Item> {
    exempt.iter().map(move |when| Builder::when(family, when).verdict(code::ACCEPT).item())
}

pub fn lane_rules(family: Family, lane: usize, exempt: &[Vec<Condition>]) -> Vec<Item> {
    // A filter chain sees every packet, not only the first.
    let old = [vec![Condition { test: Test::State(STATE_NEW), negated: true }]];
    let mut rules: Vec<_> = exempting(family, if LANES[lane].nat { &[] } else { &old }).collect();
    rules.extend(exempting(family, exempt));
    rules.extend([false, true].map(|node_port| {
        let map = SetId { role: Role::Shapes(lane), node_port };
        Builder::when(family, &[]).verdict_from(&map.name(), &map.key()).item()
    }));
    rules
}

pub fn masquerade_rules(family: Family, it: &Masquerade, exempt: &[Vec<Condition>]) -> Vec<Item> {
    let marked = Condition { test: Test::Mark { value: it.mark, mask: it.mark }, negated: false };
    let rule = Builder::when(family, &[marked]).mark(u32::MAX, it.mark).masquerade(it.flags);
    exempting(family, exempt).chain([rule.item()]).collect()
}

pub fn shape_rules(family: Family, shape: &Shape) -> Vec<Item> {
    let set = |role| SetId { role, node_port: shape.node_port };
    let (endpoints, hairpins) = (set(Role::Endpoints), set(Role::Hairpins));
    let mut rules = Vec::new();
    for (conditions, fate) in &shape.cases {
        let when = || Builder::when(family, conditions);
        match *fate {
            Fate::Drop => rules.push(when().verdict(code::DROP)),
            Fate::Reject => rules.push(when().reject()),
            Fate::Pass => rules.push(when().verdict(code::RETURN)),
            Fate::Translate { first, count, mark, hairpin, sticky } => {
                let drawn = when().draw(first, count, sticky);
                rules.push(if mark == 0 { drawn } else { drawn.mark(!mark, mark) });
                if hairpin != 0 {
                    let found = when().slot_from(&hairpins.name(), &hairpins.key());
                    rules.push(found.mark(!hairpin, hairpin));
                }
                rules.push(when().dnat_from(&endpoints.name(), &endpoints.key()));
            }
        }
    }
    rules.into_iter().map(Builder::item).collect()
}

fn padded_port(port: u16) -> [u8; 4] {
    let [high, low] = port.to_be_bytes();
    [high, low, 0, 0]
}

fn frontend_key(frontend: &Frontend) -> Vec<u8> {
    let mut key = frontend.address.map(octets).unwrap_or_default();
    key.extend([frontend.protocol.number(), 0, 0, 0]);
    key.extend(padded_port(frontend.port));
    key
}

fn member(key: &[u8], data: impl FnOnce(&mut Vec<u8>)) -> Item {
    let mut body = Vec::with_capacity(96);
    put_value(&mut body, element::KEY, key);
    data(&mut body);
    Item::member(key, &body)
}

pub fn shape_element(frontend: &Frontend, chain: &Name) -> Item {
    let jump =
        |out: &mut Vec<u8>| put_verdict(out, element::DATA, code::JUMP, Some(chain.as_bytes()));
    member(&frontend_key(frontend), jump)
}

pub fn endpoint_element(frontend: &Frontend, slot: u32, endpoint: &SocketAddr) -> Item {
    let key = [&frontend_key(frontend)[..], &slot.to_ne_bytes()].concat();
    let data = [&octets(endpoint.ip())[..], &padded_port(endpoint.port())].concat();
    member(&key, |out| put_value(out, element::DATA, &data))
}

pub fn hairpin_element(frontend: &Frontend, slot: u32, endpoint: &SocketAddr) -> Item {
    let key = [&octets(endpoint.ip())[..], &frontend_key(frontend), &slot.to_ne_bytes()].concat();
    member(&key, |out| put_value(out, element::DATA, &slot.to_ne_bytes()))
}
