//! The objects of a standby table.
//!
//! A base chain looks the frontend up in a verdict map and jumps to the chain of its shape. That
//! chain draws a slot, and finds the endpoint by frontend and slot in a map that all shapes share.
//! The kernel's time goes into elements, so there is one for each frontend and endpoint, and no more.

use std::hash::{BuildHasher, Hash};
use std::net::SocketAddr;
use std::sync::LazyLock;

use foldhash::quality::{FixedState, RandomState};

use super::copy::{Action, Affinity, FrontendRules, HOOK_POINTS, HookPoint, Shape};
use super::expr::{Builder, Part, put_value, put_verdict};
use super::lease;
use crate::kernel::conntrack::Routes;
use crate::model::key::{Family, Name};
use crate::model::object::{Item, Object, Ruleset};
use crate::model::service::{Frontend, Protocol};
use crate::rules::NftDecoder;
use crate::rules::dialect::{Dialect, Hook};
use crate::rules::ir::{self, Condition, LOCAL, STATE_NEW, Side, Test};
use crate::rules::masquerade::Masquerade;
use crate::rules::nft::wire::datatype;
use crate::rules::sets;
use crate::wire::address::octets;
use crate::wire::netlink::attr::Put;
use crate::wire::nftables::uapi::*;

pub const POSTROUTING: HookPoint = HookPoint { hook: Hook::Postrouting, nat: true };
/// The set by which a pod that reaches itself is recognised.
pub const HAIRPINS: &str = "hairpins";
/// `nft` loads a comment of at most 128 bytes.
const COMMENT: &str = "Temporary copy kept by nfmend, in force only while its lease lasts. If you \
                       saved this ruleset, delete this table from the file.";
/// The longest session affinity that Kubernetes allows.
const MAX_AFFINITY_SECONDS: u32 = 86_400;
const CLIENT: Part = Part::Address(Side::Source);
const DESTINATION: Part = Part::Address(Side::Destination);

/// What a map leads to, from a frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// Its shape in one of `HOOK_POINTS`.
    Shapes(usize),
    /// Its shape in both NAT hook points. They are usually alike, and one element loads faster than two.
    NatShapes,
    /// With a slot, an endpoint.
    Endpoints,
    /// The chain that notes which endpoint a client was given.
    Affinity,
}

/// Node ports have maps of their own, since their keys hold no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId {
    pub role: Role,
    pub node_port: bool,
}

impl SetId {
    pub fn name(self) -> String {
        let of = if self.node_port { "node-port" } else { "address" };
        match self.role {
            Role::Shapes(point) => format!("{of}-{}", chain_name(HOOK_POINTS[point])),
            Role::NatShapes => format!("{of}-nat"),
            Role::Endpoints => format!("{of}-endpoints"),
            Role::Affinity => format!("{of}-affinity"),
        }
    }

    fn key(self) -> Vec<Part> {
        let port = Part::Port(Side::Destination);
        let mut key = match self.role {
            Role::Affinity => vec![Part::OriginalAddress, Part::Protocol, Part::OriginalPort],
            Role::Endpoints => vec![DESTINATION, Part::Protocol, port, Part::Slot],
            Role::Shapes(_) | Role::NatShapes => vec![DESTINATION, Part::Protocol, port],
        };
        if self.node_port {
            key.remove(0);
        }
        key
    }

    pub fn object(self, family: Family) -> Object {
        let (data_type, data_length) = match self.role {
            Role::Endpoints => concatenation(family, &[DESTINATION, Part::Port(Side::Destination)]),
            _ => (NFT_DATA_VERDICT, 0),
        };
        let mut attrs = set_attrs(family, &self.key(), NFT_SET_MAP);
        attrs.put_be32(NFTA_SET_DATA_TYPE, data_type);
        attrs.put_be32(NFTA_SET_DATA_LEN, data_length);
        object(attrs)
    }
}

/// The type's number and its length.
fn concatenation(family: Family, parts: &[Part]) -> (u32, u32) {
    parts.iter().map(|part| part.datatype(family)).fold((0, 0), |(all, total), (one, length)| {
        (all << datatype::BITS | one, total + length.next_multiple_of(4))
    })
}

fn set_attrs(family: Family, key: &[Part], flags: u32) -> Vec<u8> {
    let (key_type, key_length) = concatenation(family, key);
    let mut attrs = Vec::new();
    attrs.put_be32(NFTA_SET_KEY_TYPE, key_type);
    attrs.put_be32(NFTA_SET_KEY_LEN, key_length);
    attrs.put_be32(NFTA_SET_FLAGS, flags);
    attrs
}

/// A set that traffic fills.
fn dynamic_set(family: Family, key: &[Part], seconds: u32) -> Object {
    let mut attrs = set_attrs(family, key, NFT_SET_EVAL | NFT_SET_TIMEOUT);
    attrs.put_be64(NFTA_SET_TIMEOUT, u64::from(seconds) * 1000);
    object(attrs)
}

pub fn hairpin_set(family: Family) -> Object {
    dynamic_set(family, &[CLIENT, DESTINATION], 1)
}

pub fn affinity_set(family: Family, affinity: &Affinity) -> Object {
    let seconds = if affinity.seconds == 0 { MAX_AFFINITY_SECONDS } else { affinity.seconds };
    dynamic_set(family, &[CLIENT], seconds)
}

/// Names an object after what it is made from, so that frontends that need the same one share it.
pub fn name_for(prefix: &str, content: impl Hash) -> String {
    format!("{prefix}-{:016x}", FixedState::default().hash_one(content))
}

pub fn affinity_name(endpoint: &SocketAddr, affinity: &Affinity) -> String {
    name_for("clients", (endpoint, affinity))
}

fn object(attrs: Vec<u8>) -> Object {
    Object { attrs: attrs.into(), ..Object::default() }
}

/// Only the socket that made an owned table can change it.
pub fn table(is_owned: bool) -> Object {
    let mut attrs = Vec::new();
    attrs.put_be32(NFTA_TABLE_FLAGS, if is_owned { NFT_TABLE_F_OWNER } else { 0 });
    let header = [NFTNL_UDATA_TABLE_COMMENT, COMMENT.len() as u8 + 1];
    attrs.put(NFTA_TABLE_USERDATA, &[&header, COMMENT.as_bytes(), &[0]].concat());
    object(attrs)
}

fn chain_name(point: HookPoint) -> String {
    format!("{}-{}", if point.nat { "nat" } else { "filter" }, point.hook.name())
}

fn hooked(point: HookPoint, priority: i32, items: Vec<Item>) -> Object {
    let mut attrs = Vec::new();
    attrs.nest(NFTA_CHAIN_HOOK, |out| {
        out.put_be32(NFTA_HOOK_HOOKNUM, point.hook as u32);
        out.put_be32(NFTA_HOOK_PRIORITY, priority.cast_unsigned());
    });
    attrs.put_text(NFTA_CHAIN_TYPE, if point.nat { b"nat" } else { b"filter" });
    Object { is_base_chain: true, items, ..object(attrs) }
}

/// One step after kube-proxy's chain, so that it sees only what that one let through. The kernel
/// keeps the NAT chains of legacy iptables and of nf_tables in one list, so that holds for both.
pub fn base_chain(family: Family, point: HookPoint, rules: Vec<Item>) -> (String, Object) {
    let priority = match point {
        POSTROUTING => 101,
        HookPoint { nat: true, .. } => -99,
        HookPoint { nat: false, .. } => 1,
    };
    let mut items = if point.nat { Vec::new() } else { vec![skip_old_connections(family)] };
    items.push(lease::check(family));
    items.extend(rules);
    (chain_name(point), hooked(point, priority, items))
}

fn is(test: Test) -> Condition {
    Condition { test, negated: false }
}

fn is_not(test: Test) -> Condition {
    Condition { test, negated: true }
}

/// A filter chain sees every packet, not only the first.
fn skip_old_connections(family: Family) -> Item {
    Builder::when(family, &[is_not(Test::State(STATE_NEW))]).verdict(NF_ACCEPT).item()
}

pub fn lookup_rules(family: Family, maps: &[SetId]) -> Vec<Item> {
    let rules =
        maps.iter().map(|map| Builder::when(family, &[]).verdict_from(&map.name(), &map.key()));
    rules.map(Builder::item).collect()
}

pub fn masquerade_rules(family: Family, it: &Masquerade) -> Vec<Item> {
    let marked = Builder::when(family, &[is(Test::Mark { value: it.mark, mask: it.mark })]);
    // nf_tables cannot compare two fields, and an element for each endpoint would double the
    // table. So the packet itself lists its destination twice, and is a hairpin if it is then
    // found. The node needs no masquerading to reach itself.
    let translated = Builder::when(family, &[]).if_translated();
    let forwarded = translated.test(&is_not(Test::AddressType(Side::Source, LOCAL)));
    let listed = forwarded.update(HAIRPINS, &[DESTINATION, DESTINATION]);
    let rules = [marked.mark(u32::MAX, it.mark), listed.if_in(HAIRPINS, &[CLIENT, DESTINATION])];
    rules.map(|rule| rule.masquerade(it.flags).item()).into()
}

/// The base chains that see where a new connection went, whoever translated it. They come just
/// before source NAT, which hides the client and ends the walk over the NAT chains.
pub fn affinity_base_chains(family: Family, maps: &[SetId]) -> [(String, Object); 2] {
    let mut rules = vec![skip_old_connections(family), lease::check(family)];
    for map in maps {
        // `nft` loads `ct original proto-dst` again only after a test of the protocol.
        for protocol in Protocol::ALL {
            let rule = Builder::when(family, &[is(Test::Protocol(protocol.number()))]);
            rules.push(rule.if_translated().verdict_from(&map.name(), &map.key()).item());
        }
    }
    [Hook::Input, Hook::Postrouting].map(|hook| {
        (
            format!("affinity-{}", hook.name()),
            hooked(HookPoint { hook, nat: false }, 99, rules.clone()),
        )
    })
}

/// Lists the client under the endpoint that it was given, and under no other.
pub fn learning_rules(family: Family, copy: &FrontendRules) -> Vec<Item> {
    let mut rules = Vec::new();
    for (endpoint, affinity) in &copy.affinity {
        let set = affinity_name(endpoint, affinity);
        let there = Test::Address(Side::Destination, vec![endpoint.ip().into()]);
        rules.push(Builder::when(family, &[is(there.clone())]).update(&set, &[CLIENT]));
        rules.push(Builder::when(family, &[is_not(there)]).delete(&set, &[CLIENT]));
    }
    rules.push(Builder::when(family, &[]).verdict(NF_ACCEPT));
    rules.into_iter().map(Builder::item).collect()
}

/// The slot that is loaded first, and serves alone until the others are. It differs from node to
/// node, so that a flush across the cluster does not send everyone to one pod.
pub fn first_loaded_slot(first: u32, count: u32) -> u32 {
    static OFFSET: LazyLock<u32> = LazyLock::new(|| RandomState::default().hash_one(0) as u32);
    first + *OFFSET % count
}

pub fn shape_rules(family: Family, shape: &Shape, copy: &FrontendRules) -> Vec<Item> {
    let map = SetId { role: Role::Endpoints, node_port: shape.node_port };
    let (name, key) = (map.name(), map.key());
    let mut rules = Vec::new();
    for (conditions, action) in &shape.cases {
        let when = Builder::when(family, conditions);
        match *action {
            Action::Drop => rules.push(when.verdict(NF_DROP)),
            Action::Reject => rules.push(when.reject()),
            Action::Pass => rules.push(when.verdict(NFT_RETURN)),
            Action::Translate { first, count, mark, sticky } => {
                let drawn = when.clone().draw(first, count, sticky);
                rules.push(if mark == 0 { drawn } else { drawn.mark(!mark, mark) });
                for (slot, endpoint) in (first..first + count).zip(&copy.slots[first as usize..]) {
                    if let Some(affinity) = copy.affinity.get(endpoint) {
                        let set = affinity_name(endpoint, affinity);
                        rules.push(when.clone().if_in(&set, &[CLIENT]).slot(slot));
                    }
                }
                rules.push(when.clone().dnat_from(&name, &key));
                if count > 1 {
                    rules.push(when.slot(first_loaded_slot(first, count)).dnat_from(&name, &key));
                }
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
    put_value(&mut body, NFTA_SET_ELEM_KEY, key);
    data(&mut body);
    Item::member(key, &body)
}

pub fn jump_element(frontend: &Frontend, chain: &Name) -> Item {
    let jump =
        |out: &mut Vec<u8>| put_verdict(out, NFTA_SET_ELEM_DATA, NFT_JUMP, Some(chain.as_bytes()));
    member(&frontend_key(frontend), jump)
}

pub fn endpoint_element(frontend: &Frontend, slot: u32, endpoint: &SocketAddr) -> Item {
    let key = [&frontend_key(frontend)[..], &slot.to_ne_bytes()].concat();
    let data = [&octets(endpoint.ip())[..], &padded_port(endpoint.port())].concat();
    member(&key, |out| put_value(out, NFTA_SET_ELEM_DATA, &data))
}

/// The UDP routes in standby tables that were read from the kernel.
pub fn udp_routes(tables: &Ruleset) -> Routes {
    let maps = [false, true].map(|node_port| SetId { role: Role::Endpoints, node_port }.name());
    let mut routes = Routes::new();
    for (key, map) in tables.iter().filter(|(key, _)| maps.iter().any(|it| key.name == **it)) {
        let elements = NftDecoder.elements(map);
        routes.extend(elements.iter().filter_map(|it| udp_route(key.scope.family, it)));
    }
    routes
}

/// Reads what `endpoint_element` writes.
fn udp_route(family: Family, element: &ir::Element) -> Option<(Frontend, SocketAddr)> {
    let (address, &[protocol, _, _, _, high, low, ..]) = element.key.split_last_chunk::<12>()?;
    let protocol = Protocol::from_number(protocol).filter(|it| *it == Protocol::Udp)?;
    let (address, port) = (ir::address(address), u16::from_be_bytes([high, low]));
    let (pod, pod_port) = sets::endpoint(element)?;
    Some((Frontend { family, protocol, address, port }, SocketAddr::new(pod, pod_port?)))
}
