//! The names and types of what rules read.

use super::symbols::{self, *};
use super::values::Field;
use super::values::Type::{self, *};
use super::{Printer, sets, text};
use crate::rules::nft::expr::{Bitwise, Value};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

/// The length of an interface's name, a conntrack helper's and an operating system's.
const NAME_LENGTH: usize = 16;

impl Printer {
    /// The field in a value, and what else has been done to it.
    pub(super) fn operand<'a>(
        &mut self,
        value: &Value<'a>,
    ) -> Option<(Field, Option<Bitwise<'a>>)> {
        let (value, bitwise) = value.split();
        let field = match value {
            Value::Payload(payload) => {
                if let Some(bitwise) = bitwise.filter(Bitwise::is_mask)
                    && let Some(field) = self.protocols.bit_field(payload, bitwise.mask)
                {
                    return Some((field, None));
                }
                self.protocols.field(payload)?
            }
            Value::Meta(key) => meta(*key)?,
            Value::Ct { key, direction } => ct(*key, *direction)?,
            Value::Fib { flags, result } => fib(*flags, *result)?,
            Value::Numgen { mode, modulus, offset: start } => {
                let mode = ["inc", "random"].get(*mode as usize)?;
                Field::host_order(
                    format!("numgen {mode} mod {modulus}{}", offset(*start)),
                    Integer,
                    4,
                )
            }
            Value::Other(b"byteorder", attrs, inputs) => self.byte_order(attrs, inputs)?,
            Value::Other(b"hash", attrs, inputs) => self.hash(attrs, inputs)?,
            Value::Other(b"exthdr", attrs, _) => tcp_option(attrs)?,
            Value::Other(b"osf", attrs, _) => osf(attrs)?,
            Value::Other(b"rt", attrs, _) if attrs.be32(NFTA_RT_KEY)? == NFT_RT_TCPMSS => {
                Field::host_order("rt mtu", Integer, 2)
            }
            _ => return None,
        };
        Some((field, bitwise))
    }

    /// The field in a value, with any operation on it as part of its name.
    pub(super) fn field(&mut self, value: &Value<'_>) -> Option<Field> {
        match self.operand(value)? {
            (field, Some(bitwise)) => with_operation(field, bitwise),
            (field, None) => Some(field),
        }
    }

    fn byte_order(&mut self, attrs: &Attrs<'_>, inputs: &[Value<'_>]) -> Option<Field> {
        let [field] = <[_; 1]>::try_from(self.key(inputs)?).ok()?;
        let sizes = [NFTA_BYTEORDER_LEN, NFTA_BYTEORDER_SIZE].map(|kind| attrs.be32(kind));
        let is_whole = sizes == [Some(field.length as u32); 2] && field.shift == 0;
        is_whole.then_some(Field { is_host_order: !field.is_host_order, ..field })
    }

    fn hash(&mut self, attrs: &Attrs<'_>, inputs: &[Value<'_>]) -> Option<Field> {
        let key = self.key(inputs)?;
        if attrs.be32(NFTA_HASH_LEN)? as usize != sets::length(&key) {
            return None;
        }
        let mut name =
            format!("jhash {} mod {}", sets::names(&key), attrs.be32(NFTA_HASH_MODULUS)?);
        if let Some(seed) = attrs.be32(NFTA_HASH_SEED) {
            name += &format!(" seed {seed:#x}");
        }
        name += &offset(attrs.be32(NFTA_HASH_OFFSET).unwrap_or(0));
        Some(Field::host_order(name, Integer, 4))
    }
}

/// The field with a bitwise operation in its name, such as `meta mark & 0x4000`.
pub fn with_operation(field: Field, Bitwise { mask, xor }: Bitwise<'_>) -> Option<Field> {
    let operand = |bytes| {
        let value = field.member(bytes)?;
        Some(if value.contains(' ') { format!("({value})") } else { value })
    };
    if field.kind == Text || mask.len() != xor.len() {
        return None;
    }
    let operation = if xor.iter().all(|&byte| byte == 0) {
        format!("& {}", operand(mask)?)
    } else if mask.iter().all(|&byte| byte == 0xff) {
        format!("^ {}", operand(xor)?)
    } else if mask.iter().zip(xor).all(|(mask, xor)| *mask == !xor) {
        format!("| {}", operand(xor)?)
    } else {
        format!("& {} ^ {}", operand(mask)?, operand(xor)?)
    };
    Some(Field { name: format!("{} {operation}", field.name), ..field })
}

fn offset(offset: u32) -> String {
    if offset == 0 { String::new() } else { format!(" offset {offset}") }
}

fn meta(key: u32) -> Option<Field> {
    let (name, kind, length): (_, Type, _) = match key {
        NFT_META_PROTOCOL => {
            return Some(Field::network_order("meta protocol", Named(ETHER_TYPES), 2));
        }
        NFT_META_LEN => ("meta length", Integer, 4),
        NFT_META_PRIORITY => ("meta priority", Class, 4),
        NFT_META_MARK => ("meta mark", Mark, 4),
        NFT_META_IIF => ("iif", InterfaceIndex, 4),
        NFT_META_OIF => ("oif", InterfaceIndex, 4),
        NFT_META_IIFNAME => ("iifname", Text, NAME_LENGTH),
        NFT_META_OIFNAME => ("oifname", Text, NAME_LENGTH),
        NFT_META_IIFTYPE => ("meta iiftype", Named(INTERFACE_TYPES), 2),
        NFT_META_OIFTYPE => ("meta oiftype", Named(INTERFACE_TYPES), 2),
        NFT_META_SKUID => ("meta skuid", Integer, 4),
        NFT_META_SKGID => ("meta skgid", Integer, 4),
        NFT_META_NFTRACE => ("meta nftrace", Integer, 1),
        NFT_META_NFPROTO => ("meta nfproto", Named(NF_PROTOCOLS), 1),
        NFT_META_L4PROTO => ("meta l4proto", Named(PROTOCOLS), 1),
        NFT_META_BRI_IIFNAME => ("meta ibrname", Text, NAME_LENGTH),
        NFT_META_BRI_OIFNAME => ("meta obrname", Text, NAME_LENGTH),
        NFT_META_PKTTYPE => ("meta pkttype", Named(PACKET_TYPES), 1),
        NFT_META_CPU => ("meta cpu", Integer, 4),
        NFT_META_IIFGROUP => ("iifgroup", Integer, 4),
        NFT_META_OIFGROUP => ("oifgroup", Integer, 4),
        NFT_META_CGROUP => ("meta cgroup", Integer, 4),
        NFT_META_SECPATH => ("meta ipsec", Named(PRESENCE), 1),
        _ => return None,
    };
    Some(Field::host_order(name, kind, length))
}

fn ct(key: u32, direction: Option<u8>) -> Option<Field> {
    let field = match key {
        NFT_CT_STATE => Field::host_order("state", Flags(CT_STATES), 4),
        NFT_CT_DIRECTION => Field::host_order("direction", Named(CT_DIRECTIONS), 1),
        NFT_CT_STATUS => Field::host_order("status", Flags(CT_STATUSES), 4),
        NFT_CT_MARK => Field::host_order("mark", Mark, 4),
        NFT_CT_HELPER => Field::host_order("helper", Text, NAME_LENGTH),
        NFT_CT_L3PROTOCOL => Field::host_order("l3proto", Named(NF_PROTOCOLS), 1),
        NFT_CT_PROTOCOL => Field::host_order("protocol", Named(PROTOCOLS), 1),
        NFT_CT_PKTS => Field::host_order("packets", Integer, 8),
        NFT_CT_BYTES => Field::host_order("bytes", Integer, 8),
        NFT_CT_ZONE => Field::host_order("zone", Integer, 2),
        NFT_CT_PROTO_SRC => Field::network_order("proto-src", Integer, 2),
        NFT_CT_PROTO_DST => Field::network_order("proto-dst", Integer, 2),
        NFT_CT_SRC_IP => Field::network_order("ip saddr", Address, 4),
        NFT_CT_DST_IP => Field::network_order("ip daddr", Address, 4),
        NFT_CT_SRC_IP6 => Field::network_order("ip6 saddr", Address, 16),
        NFT_CT_DST_IP6 => Field::network_order("ip6 daddr", Address, 16),
        _ => return None,
    };
    let name = match direction {
        Some(direction) => {
            format!("ct {} {}", symbols::find(CT_DIRECTIONS, direction)?, field.name)
        }
        None => format!("ct {}", field.name),
    };
    Some(Field { name, ..field })
}

fn fib(flags: u32, result: u32) -> Option<Field> {
    const KEYS: Symbols = &[
        (NFTA_FIB_F_SADDR, "saddr"),
        (NFTA_FIB_F_DADDR, "daddr"),
        (NFTA_FIB_F_MARK, "mark"),
        (NFTA_FIB_F_IIF, "iif"),
        (NFTA_FIB_F_OIF, "oif"),
    ];
    let key = text::flags(flags & !NFTA_FIB_F_PRESENT, KEYS)?.join(" . ");
    let (result, kind, length) = match (result, flags & NFTA_FIB_F_PRESENT != 0) {
        (NFT_FIB_RESULT_OIF, true) => ("oif", Named(PRESENCE), 1),
        (NFT_FIB_RESULT_OIF, false) => ("oif", InterfaceIndex, 4),
        (NFT_FIB_RESULT_OIFNAME, false) => ("oifname", Text, NAME_LENGTH),
        (NFT_FIB_RESULT_ADDRTYPE, false) => ("type", Named(ADDRESS_TYPES), 4),
        _ => return None,
    };
    Some(Field::host_order(format!("fib {key} {result}"), kind, length))
}

fn tcp_option(attrs: &Attrs<'_>) -> Option<Field> {
    if attrs.be32(NFTA_EXTHDR_OP)? != NFT_EXTHDR_OP_TCPOPT {
        return None;
    }
    let option = symbols::find(TCP_OPTIONS, *attrs.get(NFTA_EXTHDR_TYPE)?.data.first()?)?;
    let place = (attrs.be32(NFTA_EXTHDR_OFFSET)?, attrs.be32(NFTA_EXTHDR_LEN)?);
    let (part, kind) = match (option, place, attrs.be32(NFTA_EXTHDR_FLAGS).unwrap_or(0)) {
        (_, (0, 1), NFT_EXTHDR_F_PRESENT) => ("", Named(PRESENCE)),
        ("maxseg", (2, 2), 0) => (" size", Integer),
        ("window", (2, 1), 0) => (" count", Integer),
        _ => return None,
    };
    Some(Field::network_order(format!("tcp option {option}{part}"), kind, place.1 as usize))
}

fn osf(attrs: &Attrs<'_>) -> Option<Field> {
    let ttl = ["", " ttl loose", " ttl skip"]
        .get(usize::from(*attrs.get(NFTA_OSF_TTL)?.data.first()?))?;
    let part = if attrs.be32(NFTA_OSF_FLAGS).unwrap_or(0) == 0 { "name" } else { "version" };
    Some(Field::host_order(format!("osf{ttl} {part}"), Text, NAME_LENGTH))
}
