//! `snat`, `dnat`, `masquerade` and `redirect`.

use super::registers::Value;
use super::values::{Field, Type};
use super::{Printer, text};
use crate::model::key::Family;
use crate::rules::ir;
use crate::rules::nft::wire::word;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

/// The attributes with the registers of the first and the last port, and with the flags.
type PortAttributes = [u16; 3];

pub const MASQ: PortAttributes =
    [NFTA_MASQ_REG_PROTO_MIN, NFTA_MASQ_REG_PROTO_MAX, NFTA_MASQ_FLAGS];
pub const REDIR: PortAttributes =
    [NFTA_REDIR_REG_PROTO_MIN, NFTA_REDIR_REG_PROTO_MAX, NFTA_REDIR_FLAGS];

fn port() -> Field {
    Field::network_order("", Type::Integer, 2)
}

/// With a space before them. Those that only say which registers are given are left out.
fn flags(bits: Option<u32>) -> Option<String> {
    let names = [
        (ir::NAT_RANDOM, "random"),
        (ir::NAT_RANDOM_FULLY, "fully-random"),
        (ir::NAT_PERSISTENT, "persistent"),
    ];
    let implied = NF_NAT_RANGE_MAP_IPS | NF_NAT_RANGE_PROTO_SPECIFIED;
    let names = text::flags(bits.unwrap_or(0) & !implied, &names)?.join(",");
    Some(if names.is_empty() { names } else { format!(" {names}") })
}

/// The registers of a first and, if it is another, a last value.
fn bounds(attrs: &Attrs<'_>, first: u16, last: u16) -> Option<(u32, Option<u32>)> {
    let first = attrs.be32(first)?;
    Some((first, attrs.be32(last).filter(|&last| last != first)))
}

impl<'a> Printer<'a> {
    /// One value for `target`, or the two ends of a range.
    fn targets(
        &mut self,
        (first, last): (u32, Option<u32>),
        target: &Field,
    ) -> Option<Vec<String>> {
        [first].into_iter().chain(last).map(|register| self.source(register, target)).collect()
    }

    pub(super) fn port_nat(
        &mut self,
        verb: &str,
        attrs: &Attrs<'a>,
        [first, last, flag_bits]: PortAttributes,
    ) -> Option<String> {
        let to = match bounds(attrs, first, last) {
            Some(ports) => format!(" to :{}", self.targets(ports, &port())?.join("-")),
            None => String::new(),
        };
        Some(format!("{verb}{to}{}", flags(attrs.be32(flag_bits))?))
    }

    pub(super) fn nat(&mut self, attrs: &Attrs<'a>) -> Option<String> {
        let verb = ["snat", "dnat"].get(attrs.be32(NFTA_NAT_TYPE)? as usize)?;
        let flags = flags(attrs.be32(NFTA_NAT_FLAGS))?;
        let (version, length) = match attrs.be32(NFTA_NAT_FAMILY)?.cast_signed() {
            libc::NFPROTO_IPV4 => (" ip", 4),
            libc::NFPROTO_IPV6 => (" ip6", 16),
            libc::NFPROTO_INET => ("", 0),
            _ => return None,
        };
        let address = Field::network_order("", Type::Address, length);
        let addresses = bounds(attrs, NFTA_NAT_REG_ADDR_MIN, NFTA_NAT_REG_ADDR_MAX);
        let ports = bounds(attrs, NFTA_NAT_REG_PROTO_MIN, NFTA_NAT_REG_PROTO_MAX);

        // One map may give both the address and, in the next register, the port.
        if let (Some((first, None)), Some((next, None))) = (addresses, ports)
            && word(next)? == word(first)? + length / 4
            && !self.registers.holds(next)
        {
            let Value::Mapped(key, lookup) = self.registers.take(first)? else { return None };
            let map = self.map(&key, &lookup, &[address, port()])?;
            return Some(format!("{verb}{version} to {map}{flags}"));
        }
        let mut to = match addresses {
            Some(addresses) => self.targets(addresses, &address)?,
            None => Vec::new(),
        };
        let mut port_text = String::new();
        if let Some(ports) = ports {
            port_text = format!(":{}", self.targets(ports, &port())?.join("-"));
            if length == 16 {
                to.iter_mut().for_each(|address| *address = format!("[{address}]"));
            }
        }
        let version = if self.family == Family::Inet { version } else { "" };
        Some(format!("{verb}{version} to {}{port_text}{flags}", to.join("-")))
    }
}
