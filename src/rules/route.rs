//! Routes, ip rules, neighbours and addresses in the syntax of `ip`.

use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Family, Key, Kind, printable};
use crate::model::object::{Item, Object};
use crate::model::owner::OWNER_SUFFIX;
use crate::owners::processes::IPVS_LINK;
use crate::wire::address::ip;
use crate::wire::netlink::attr::Attrs;
use crate::wire::route::word;
use crate::wire::{path, route};

/// Decodes routes, ip rules and addresses.
pub struct RouteDecoder;

impl RuleDecoder for RouteDecoder {
    fn show_object(&self, key: &Key, _object: &Object) -> String {
        match key.kind {
            _ if key.scope.backend == Backend::Address => format!("{key} dev {IPVS_LINK}"),
            Kind::IpRule => format!("rule priority {}", key.name),
            _ => key.to_string(),
        }
    }

    fn show_item(&self, key: &Key, _object: &Object, item: &Item) -> String {
        let words = match key.kind {
            Kind::IpRule => rule(key, &item.body),
            Kind::Neighbour => neighbour(key, &item.body),
            Kind::Address => Some(vec![name(key)]),
            _ => route(key, &item.body),
        };
        words.map_or_else(|| format!("{} [malformed]", key.name), |words| words.join(" "))
    }
}

/// An entry's name without its owner's.
fn name(key: &Key) -> String {
    key.name.to_string().split(OWNER_SUFFIX).next().unwrap_or_default().to_owned()
}

fn neighbour(key: &Key, body: &[u8]) -> Option<Vec<String>> {
    let (_, attrs) = route::split(body)?;
    let target = match key.scope.family {
        Family::Bridge => address(&attrs, "dst", libc::NDA_DST)?,
        _ => format!("lladdr {}", path::hardware_address(attrs.get(libc::NDA_LLADDR)?.data)),
    };
    Some(vec![name(key), target, "permanent".into()])
}

fn address(attrs: &Attrs<'_>, label: &str, kind: u16) -> Option<String> {
    Some(format!("{label} {}", ip(attrs.get(kind)?.data)?))
}

fn route(key: &Key, body: &[u8]) -> Option<Vec<String>> {
    let (header, attrs) = route::split(body)?;
    let kinds = [
        (libc::RTN_LOCAL, "local"),
        (libc::RTN_BLACKHOLE, "blackhole"),
        (libc::RTN_UNREACHABLE, "unreachable"),
        (libc::RTN_PROHIBIT, "prohibit"),
        (libc::RTN_THROW, "throw"),
    ];
    let kind = kinds.iter().find(|(number, _)| *number == header[7]);
    let mut words: Vec<_> = kind.map(|(_, name)| (*name).to_owned()).into_iter().collect();
    words.extend(name(key).split(" proto ").next().map(String::from));
    words.extend(word(&attrs, route::RTA_NH_ID).map(|id| format!("nhid {id}")));
    words.extend(address(&attrs, "via", route::RTA_GATEWAY));
    let mut links = route::link_names(body).map(|name| format!("dev {name}"));
    for (hop, more) in route::hops(attrs.get(route::RTA_MULTIPATH).map_or(&[], |attr| attr.data)) {
        words.push("nexthop".into());
        words.extend(address(&Attrs(more), "via", route::RTA_GATEWAY));
        words.extend(links.next());
        words.push(format!("weight {}", u16::from(hop[3]) + 1));
    }
    words.extend(links);
    words.push(format!("proto {}", header[5]));
    words.extend(address(&attrs, "src", libc::RTA_PREFSRC));
    words.extend(
        (route::flags(header) & u32::from(route::RTNH_F_ONLINK) != 0).then(|| "onlink".into()),
    );
    Some(words)
}

fn rule(key: &Key, body: &[u8]) -> Option<Vec<String>> {
    const FRA_IIFNAME: u16 = 3;
    const FRA_GOTO: u16 = 4;
    const FRA_FWMARK: u16 = 10;
    const FRA_FWMASK: u16 = 16;
    const FRA_OIFNAME: u16 = 17;
    let (header, attrs) = route::split(body)?;
    let mut words = vec![format!("{}:", name(key))];
    words.extend((route::flags(header) & route::FIB_RULE_INVERT != 0).then(|| "not".into()));
    let prefix = |kind, length| route::prefix(key.scope.family, Some(attrs.get(kind)?), length);
    words.push(
        prefix(route::RTA_SRC, header[2]).map_or("from all".into(), |net| format!("from {net}")),
    );
    words.extend(prefix(route::RTA_DST, header[1]).map(|net| format!("to {net}")));
    let mark = word(&attrs, FRA_FWMARK).unwrap_or(0);
    words.extend(word(&attrs, FRA_FWMASK).map(|mask| format!("fwmark {mark:#x}/{mask:#x}")));
    for (label, kind) in [("iif", FRA_IIFNAME), ("oif", FRA_OIFNAME)] {
        words.extend(attrs.text(kind).map(|name| format!("{label} {}", printable(name))));
    }
    words.push(match header[7] {
        1 => format!("lookup {}", word(&attrs, route::RTA_TABLE)?),
        2 => format!("goto {}", word(&attrs, FRA_GOTO)?),
        6 => "blackhole".into(),
        7 => "unreachable".into(),
        8 => "prohibit".into(),
        _ => "nop".into(),
    });
    Some(words)
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let links = [route::Link { index: 2, name: "a0".into(), up: true, is_veth: false }];
    let _ = (route::route_body(data, &links), route::route_request(data, &links));
    let _ = (route::rule_body(data), route::address(data));
    for (kind, message) in
        [(Kind::Address, libc::RTM_NEWADDR), (Kind::Neighbour, libc::RTM_NEWNEIGH)]
    {
        let message = crate::wire::netlink::message::Message {
            kind: message,
            flags: 0,
            sequence: 0,
            port: 0,
            payload: data,
        };
        let _ = (path::body(kind, data, &links), path::request(kind, data, &links));
        if let Some(entry) = path::entry(message, &links) {
            RouteDecoder.show_item(&entry.key, &Object::default(), &Item::rule(0, data));
        }
    }
    use crate::wire::topology;
    let _ = (topology::link(data), topology::address(data));
    let _ = (topology::route(data), topology::ip_rule(data), topology::answer(data));
    topology::add_neighbour(data, &mut Vec::from_iter(topology::link(data)));
    for key in [route::route_key(data), route::rule_key(data)].into_iter().flatten() {
        RouteDecoder.show_item(&key, &Object::default(), &Item::rule(0, data));
    }
}
