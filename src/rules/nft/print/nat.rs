//! `snat`, `dnat`, `masquerade` and `redirect`.

use super::values::{Field, Type};
use super::{Printer, text};
use crate::model::key::Family;
use crate::rules::ir;
use crate::rules::nft::expr::{Nat, Value};

/// With a space before them.
fn flags(bits: u32) -> Option<String> {
    let names = [
        (ir::NAT_RANDOM, "random"),
        (ir::NAT_RANDOM_FULLY, "fully-random"),
        (ir::NAT_PERSISTENT, "persistent"),
    ];
    let names = text::flags(bits, &names)?.join(",");
    Some(if names.is_empty() { names } else { format!(" {names}") })
}

impl Printer {
    fn targets(&mut self, values: &[Value<'_>], target: &Field) -> Option<Vec<String>> {
        values.iter().map(|value| self.source(value, target)).collect()
    }

    pub(super) fn nat(&mut self, nat: &Nat<'_>) -> Option<String> {
        let (verb, flags) = (nat.verb, flags(nat.flags)?);
        let (version, length) = match nat.family.map(u32::cast_signed) {
            Some(libc::NFPROTO_IPV4) => (" ip", 4),
            Some(libc::NFPROTO_IPV6) => (" ip6", 16),
            Some(libc::NFPROTO_INET) => ("", 0),
            None if nat.ports.is_empty() => return Some(format!("{verb}{flags}")),
            None => ("", 0),
            _ => return None,
        };
        let address = Field::network_order("", Type::Address, length);
        let port = Field::network_order("", Type::Integer, 2);
        if let ([Value::Mapped(lookup)], true) = (&nat.addresses[..], nat.maps_port) {
            let map = self.lookup(lookup, "map ", &[address, port])?;
            return Some(format!("{verb}{version} to {map}{flags}"));
        }
        let (mut to, mut ports) = (self.targets(&nat.addresses, &address)?, String::new());
        if !nat.ports.is_empty() {
            ports = format!(":{}", self.targets(&nat.ports, &port)?.join("-"));
            if length == 16 {
                to.iter_mut().for_each(|address| *address = format!("[{address}]"));
            }
        }
        let version = if self.family == Family::Inet { version } else { "" };
        Some(format!("{verb}{version} to {}{ports}{flags}", to.join("-")))
    }
}
