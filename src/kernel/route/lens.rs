//! Routes, ip rules and addresses in the syntax of `ip`.

use super::codec::{self, word};
use super::links::IPVS_LINK;
use crate::kernel::netlink::attr::Attrs;
use crate::model::key::{Key, Kind, printable};
use crate::model::lens::Lens;
use crate::model::object::{Item, Object};
use crate::rules::ir;

pub struct IpLens;

impl Lens for IpLens {
    fn show_object(&self, key: &Key, _object: &Object) -> String {
        match key.kind {
            Kind::Address => format!("address {} dev {IPVS_LINK}", key.name),
            Kind::IpRule => format!("rule priority {}", key.name),
            _ => format!("route {}", key.name),
        }
    }

    fn show_item(&self, key: &Key, _object: &Object, item: &Item) -> String {
        let words =
            if key.kind == Kind::IpRule { rule(key, &item.body) } else { route(key, &item.body) };
        words.map_or_else(|| format!("{} [malformed]", key.name), |words| words.join(" "))
    }
}

fn address(attrs: &Attrs<'_>, label: &str, kind: u16) -> Option<String> {
    Some(format!("{label} {}", ir::address(attrs.get(kind)?.data)?))
}

fn route(key: &Key, body: &[u8]) -> Option<Vec<String>> {
    const PREFERRED_SOURCE: u16 = 7;
    let (header, attrs) = codec::split(body)?;
    let kinds = [(2, "local"), (6, "blackhole"), (7, "unreachable"), (8, "prohibit"), (9, "throw")];
    let kind = kinds.iter().find(|(number, _)| *number == header[7]);
    let mut words: Vec<_> = kind.map(|(_, name)| (*name).to_owned()).into_iter().collect();
    words.push(key.name.to_string());
    words.extend(word(&attrs, codec::NEXTHOP_ID).map(|id| format!("nhid {id}")));
    words.extend(address(&attrs, "via", codec::GATEWAY));
    let mut links = codec::link_names(body).map(|name| format!("dev {name}"));
    for (hop, more) in codec::hops(attrs.get(codec::MULTIPATH).map_or(&[], |attr| attr.data)) {
        words.push("nexthop".into());
        words.extend(address(&Attrs(more), "via", codec::GATEWAY));
        words.extend(links.next());
        words.push(format!("weight {}", u16::from(hop[3]) + 1));
    }
    words.extend(links);
    words.push(format!("proto {}", header[5]));
    words.extend(address(&attrs, "src", PREFERRED_SOURCE));
    words.extend((codec::flags(header) & u32::from(codec::ONLINK) != 0).then(|| "onlink".into()));
    Some(words)
}

fn rule(key: &Key, body: &[u8]) -> Option<Vec<String>> {
    const IN_LINK: u16 = 3;
    const GOTO: u16 = 4;
    const MARK: u16 = 10;
    const MARK_MASK: u16 = 16;
    const OUT_LINK: u16 = 17;
    let (header, attrs) = codec::split(body)?;
    let mut words = vec![format!("{}:", key.name)];
    words.extend((codec::flags(header) & codec::INVERT != 0).then(|| "not".into()));
    let prefix = |kind, length| codec::prefix(key.scope.family, Some(attrs.get(kind)?), length);
    words.push(
        prefix(codec::SOURCE, header[2]).map_or("from all".into(), |net| format!("from {net}")),
    );
    words.extend(prefix(codec::DESTINATION, header[1]).map(|net| format!("to {net}")));
    let mark = word(&attrs, MARK).unwrap_or(0);
    words.extend(word(&attrs, MARK_MASK).map(|mask| format!("fwmark {mark:#x}/{mask:#x}")));
    for (label, kind) in [("iif", IN_LINK), ("oif", OUT_LINK)] {
        words.extend(attrs.text(kind).map(|name| format!("{label} {}", printable(name))));
    }
    words.push(match header[7] {
        1 => format!("lookup {}", word(&attrs, codec::TABLE)?),
        2 => format!("goto {}", word(&attrs, GOTO)?),
        6 => "blackhole".into(),
        7 => "unreachable".into(),
        8 => "prohibit".into(),
        _ => "nop".into(),
    });
    Some(words)
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let links = [codec::Link { index: 2, name: "a0".into(), up: true }];
    let _ = (codec::route_body(data, &links), codec::route_request(data, &links));
    let _ = (codec::rule_body(data), codec::address(data));
    for key in [codec::route_key(data), codec::rule_key(data)].into_iter().flatten() {
        IpLens.show_item(&key, &Object::default(), &Item::rule(0, data));
    }
}
