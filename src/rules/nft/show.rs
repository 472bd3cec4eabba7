//! Declarations, elements and single conditions in the syntax of `nft list`. `print` has whole rules.

use std::time::Duration;

use ipnet::IpNet;

use super::wire::{self, datatype};
use crate::model::key::{Family, Key, Kind, printable};
use crate::model::object::{Item, Object};
use crate::rules::dialect::Hook;
use crate::rules::ir::{self, Condition, Element, Field, Lookup, Set, Side};
use crate::rules::ir::{Test, Verdict};
use crate::rules::{placeholder, sets};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::codec::ends_interval;
use crate::wire::nftables::uapi::*;

/// A type's number and its length in bytes.
type Type = (u32, usize);

fn letter(side: Side) -> char {
    if side == Side::Source { 's' } else { 'd' }
}

fn field(field: &Field, header: &str) -> String {
    match field {
        Field::Address { side, v6: false } => format!("ip {}addr", letter(*side)),
        Field::Address { side, v6: true } => format!("ip6 {}addr", letter(*side)),
        Field::Protocol => "meta l4proto".into(),
        Field::Port(side) => format!("{header} {}port", letter(*side)),
        Field::Interface(Side::Source) => "iifname".into(),
        Field::Interface(Side::Destination) => "oifname".into(),
        Field::Link(Side::Source) => "iif".into(),
        Field::Link(Side::Destination) => "oif".into(),
        Field::State => "ct state".into(),
        Field::Mark => "meta mark".into(),
        Field::Random(modulus) => format!("numgen random mod {modulus}"),
        Field::Unknown(name, _) => format!("[{name}]"),
    }
}

fn key(fields: &[Field], header: &str) -> String {
    fields.iter().map(|part| field(part, header)).collect::<Vec<_>>().join(" . ")
}

fn one_or_set(values: impl Iterator<Item = String>) -> String {
    let values: Vec<_> = values.collect();
    if values.len() == 1 { values.concat() } else { format!("{{ {} }}", values.join(", ")) }
}

fn net(net: &IpNet) -> String {
    if net.prefix_len() == net.max_prefix_len() { net.addr().to_string() } else { net.to_string() }
}

/// `header` names the transport protocol, or is `th`.
pub fn show_condition(condition: &Condition, header: &str) -> String {
    let not = if condition.negated { "!= " } else { "" };
    let (subject, value) = match &condition.test {
        Test::Address(side, nets) => {
            let v6 = matches!(nets.first(), Some(IpNet::V6(_)));
            (Field::Address { side: *side, v6 }, one_or_set(nets.iter().map(net)))
        }
        Test::Protocol(number) => (Field::Protocol, ir::protocol_name(*number)),
        Test::Port(side, ranges) => {
            let range = |&(low, high): &(u16, u16)| {
                if low == high { low.to_string() } else { format!("{low}-{high}") }
            };
            (Field::Port(*side), one_or_set(ranges.iter().map(range)))
        }
        Test::Interface { side, name, prefix } => {
            (Field::Interface(*side), format!("\"{name}{}\"", if *prefix { "*" } else { "" }))
        }
        Test::Mark { value, mask: u32::MAX } => (Field::Mark, format!("{value:#010x}")),
        Test::Mark { value, mask } => {
            let operator = if condition.negated { "!=" } else { "==" };
            return format!("meta mark & {mask:#010x} {operator} {value:#010x}");
        }
        Test::AddressType(side, types) => {
            let types = ir::address_types(*types).to_lowercase();
            return format!("fib {}addr type {not}{types}", letter(*side));
        }
        Test::State(states) => {
            let mut names = ir::STATES;
            names.sort_unstable();
            let is_status = states & (ir::STATE_SNAT | ir::STATE_DNAT) != 0;
            let subject = if is_status { "status" } else { "state" };
            let not = if condition.negated { "! " } else { "" };
            return format!("ct {subject} {not}{}", ir::bit_names(*states, &names).to_lowercase());
        }
        Test::Member(lookup) => {
            return format!("{} {not}{}", key(&lookup.key, header), members(lookup));
        }
        Test::Link(side, index) => (Field::Link(*side), index.to_string()),
        Test::Family(Family::Ipv4) => return "meta nfproto ipv4".into(),
        Test::Family(_) => return "meta nfproto ipv6".into(),
        Test::Other(text) => return format!("{not}{text}"),
        _ => return crate::rules::iptables::show_condition(condition, ""),
    };
    format!("{} {not}{value}", field(&subject, header))
}

pub fn show_verdict(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Accept => "accept".into(),
        Verdict::Drop => "drop".into(),
        Verdict::Return => "return".into(),
        Verdict::Continue => "continue".into(),
        Verdict::Jump(chain) => format!("jump {chain}"),
        Verdict::Goto(chain) => format!("goto {chain}"),
    }
}

fn members(lookup: &Lookup) -> String {
    let mut elements: Vec<_> = match &lookup.set {
        Set::Named(name) => return format!("@{name}"),
        Set::Inline(elements) => elements.iter().collect(),
    };
    if let [Field::Random(_) | Field::Mark] = lookup.key[..] {
        elements.sort_by_key(|element| sets::number(&element.key));
    }
    let type_of = |field: &Field| match field {
        Field::Address { v6: false, .. } => datatype::IPV4,
        Field::Address { v6: true, .. } => datatype::IPV6,
        Field::Protocol => datatype::PROTOCOL,
        Field::Port(_) => datatype::PORT,
        Field::Interface(_) => datatype::INTERFACE,
        Field::Mark => datatype::MARK,
        Field::Random(_) => datatype::INTEGER,
        Field::Link(_) | Field::State | Field::Unknown(..) => 0,
    };
    let types: Vec<_> = lookup.key.iter().map(|field| (type_of(field), field.length())).collect();
    let show = |member: &&Element| element(member, &types, &[]);
    format!("{{ {} }}", elements.iter().map(show).collect::<Vec<_>>().join(", "))
}

fn scalar(kind: u32, bytes: &[u8]) -> String {
    match (kind, bytes, ir::address(bytes), sets::number(bytes)) {
        (datatype::IPV4 | datatype::IPV6, _, Some(address), _) => address.to_string(),
        (datatype::PROTOCOL, &[number], ..) => ir::protocol_name(number),
        (datatype::PORT, &[high, low], ..) => u16::from_be_bytes([high, low]).to_string(),
        (datatype::INTEGER, _, _, Some(number)) => number.to_string(),
        (datatype::MARK, _, _, Some(number)) => format!("{number:#010x}"),
        (datatype::INTERFACE, ..) => {
            format!("\"{}\"", printable(bytes.split(|&byte| byte == 0).next().unwrap_or_default()))
        }
        _ => format!("0x{}", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
    }
}

fn values(types: &[Type], first: &[u8], last: &[u8]) -> String {
    let fields = |key| ir::split(types.iter().map(|(_, length)| *length), key);
    let show = |(&(kind, _), (first, last)): (&Type, (&[u8], &[u8]))| {
        let is_address = matches!(kind, datatype::IPV4 | datatype::IPV6);
        match &sets::networks(first, last)[..] {
            _ if first == last => scalar(kind, first),
            [only] if is_address => net(only),
            _ => format!("{}-{}", scalar(kind, first), scalar(kind, last)),
        }
    };
    types.iter().zip(fields(first).zip(fields(last))).map(show).collect::<Vec<_>>().join(" . ")
}

fn element(element: &Element, key: &[Type], data: &[Type]) -> String {
    let mut words = vec![match &element.key[..] {
        [] => "*".into(),
        first => values(key, first, element.last.as_deref().unwrap_or(first)),
    }];
    words.extend(element.comment.iter().map(|text| format!("comment \"{text}\"")));
    words.extend(element.verdict.iter().map(|verdict| format!(": {}", show_verdict(verdict))));
    words.extend(element.data.iter().map(|bytes| format!(": {}", values(data, bytes, bytes))));
    words.join(" ")
}

fn known_type(number: u32) -> Option<(&'static str, usize)> {
    Some(match number {
        datatype::IPV4 => ("ipv4_addr", 4),
        datatype::IPV6 => ("ipv6_addr", 16),
        datatype::PROTOCOL => ("inet_proto", 1),
        datatype::PORT => ("inet_service", 2),
        datatype::MARK => ("mark", 4),
        datatype::INTEGER => ("integer", 4),
        datatype::CLASS => ("classid", 4),
        datatype::INTERFACE => ("ifname", 16),
        _ => return None,
    })
}

/// The parts of a declared type; one nameless part if any of them is unknown.
fn types(attrs: &Attrs<'_>, kind: u16, length: u16) -> Vec<Type> {
    let whole = attrs.be32(kind).unwrap_or(0);
    let parts = (0..5).rev().map(|at| whole >> (at * datatype::BITS) & 0x3f);
    let parts = parts.skip_while(|&part| part == 0).map(|part| Some((part, known_type(part)?.1)));
    let parts = parts.collect::<Option<Vec<_>>>().filter(|parts| !parts.is_empty());
    parts.unwrap_or_else(|| vec![(0, attrs.be32(length).unwrap_or(0).min(64) as usize)])
}

pub fn set_item(object: &Object, item: &Item) -> String {
    let attrs = Attrs(&object.attrs);
    let key = types(&attrs, NFTA_SET_KEY_TYPE, NFTA_SET_KEY_LEN);
    let data = types(&attrs, NFTA_SET_DATA_TYPE, NFTA_SET_DATA_LEN);
    let mut shown = wire::element(0, &item.body);
    if ends_interval(&item.body) {
        return format!("[end of a range, before {}]", element(&shown, &key, &data));
    }
    if attrs.be32(NFTA_SET_FLAGS).unwrap_or(0) & NFT_SET_INTERVAL != 0 && shown.last.is_none() {
        let all = wire::elements(&attrs, object.items.iter().map(|item| &*item.body));
        shown.last = all.into_iter().find(|other| other.key == shown.key).and_then(|e| e.last);
    }
    let (text, own) = (element(&shown, &key, &data), Attrs(&item.body));
    let unprinted = [NFTA_SET_ELEM_OBJREF, NFTA_SET_ELEM_EXPR, NFTA_SET_ELEM_EXPRESSIONS];
    if unprinted.iter().any(|&kind| own.get(kind).is_some()) {
        format!("{text} {}", placeholder::hash(item))
    } else {
        text
    }
}

pub fn object(key: &Key, object: &Object) -> String {
    let attrs = Attrs(&object.attrs);
    let mut kind = key.kind.label();
    let (mut parts, comment) = match key.kind {
        Kind::Table => {
            let flags = attrs.be32(NFTA_TABLE_FLAGS).unwrap_or(0) as u16;
            let flags = ir::bit_names(flags, &[(1, "dormant"), (2, "owner"), (4, "persist")]);
            let flags = (!flags.is_empty()).then(|| format!("flags {flags}"));
            (
                Vec::from_iter(flags),
                wire::comment(&attrs, NFTA_TABLE_USERDATA, NFTNL_UDATA_TABLE_COMMENT),
            )
        }
        Kind::Chain => (
            hook(&attrs).unwrap_or_default(),
            wire::comment(&attrs, NFTA_CHAIN_USERDATA, NFTNL_UDATA_CHAIN_COMMENT),
        ),
        Kind::Set => {
            kind = if attrs.get(NFTA_SET_DATA_TYPE).is_some() { "map" } else { "set" };
            (declaration(&attrs), wire::comment(&attrs, NFTA_SET_USERDATA, NFTNL_UDATA_SET_COMMENT))
        }
        _ => (Vec::new(), None),
    };
    parts.extend(comment.map(|text| format!("comment \"{text}\"")));
    let head = match key.kind {
        Kind::Table => key.to_string(),
        _ => format!("{kind} {} {} {}", key.scope.family, key.scope.table, key.name),
    };
    if parts.is_empty() { head } else { format!("{head} {{ {}; }}", parts.join("; ")) }
}

fn hook(attrs: &Attrs<'_>) -> Option<Vec<String>> {
    let hook = attrs.inside(NFTA_CHAIN_HOOK);
    let number = hook.be32(NFTA_HOOK_HOOKNUM)?;
    let name = Hook::ALL.get(number as usize).map_or("ingress", |hook| hook.name());
    let priority = hook.be32(NFTA_HOOK_PRIORITY)?.cast_signed();
    let kind = printable(attrs.text(NFTA_CHAIN_TYPE).unwrap_or(b"filter"));
    let drops = attrs.be32(NFTA_CHAIN_POLICY) == Some(NF_DROP.cast_unsigned());
    Some(vec![
        format!("type {kind} hook {name} priority {priority}"),
        format!("policy {}", if drops { "drop" } else { "accept" }),
    ])
}

fn declaration(attrs: &Attrs<'_>) -> Vec<String> {
    let names = |kind, length| {
        let name = |(number, _): Type| known_type(number).map_or("[type]", |(name, _)| name);
        types(attrs, kind, length).into_iter().map(name).collect::<Vec<_>>().join(" . ")
    };
    let data = match attrs.be32(NFTA_SET_DATA_TYPE) {
        None => String::new(),
        Some(NFT_DATA_VERDICT) => " : verdict".into(),
        Some(_) => format!(" : {}", names(NFTA_SET_DATA_TYPE, NFTA_SET_DATA_LEN)),
    };
    let mut parts = vec![format!("type {}{data}", names(NFTA_SET_KEY_TYPE, NFTA_SET_KEY_LEN))];
    parts.extend(
        attrs.inside(NFTA_SET_DESC).be32(NFTA_SET_DESC_SIZE).map(|size| format!("size {size}")),
    );
    let flags = [
        (NFT_SET_CONSTANT as u16, "constant"),
        (NFT_SET_EVAL as u16, "dynamic"),
        (NFT_SET_INTERVAL as u16, "interval"),
        (NFT_SET_TIMEOUT as u16, "timeout"),
    ];
    let flags = ir::bit_names(attrs.be32(NFTA_SET_FLAGS).unwrap_or(0) as u16, &flags);
    parts.extend((!flags.is_empty()).then(|| format!("flags {flags}")));
    let timeout = attrs.be64(NFTA_SET_TIMEOUT).map(Duration::from_millis);
    let timeout = timeout.map(|time| humantime::format_duration(time).to_string().replace(' ', ""));
    parts.extend(timeout.map(|time| format!("timeout {time}")));
    parts
}
