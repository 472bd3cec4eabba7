//! Verdicts, assignments and the statements that take options.

use super::protocols::Layer;
use super::symbols::{self, *};
use super::values::{Field, Type};
use super::{Printer, text};
use crate::model::key::Family;
use crate::rules::nft::expr::{Value, only};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

const DEFAULT_PACKET_BURST: u32 = 5;

impl Printer {
    pub(super) fn action(&mut self, name: &[u8], attrs: &Attrs<'_>) -> Option<String> {
        match name {
            b"objref" => self.object_reference(attrs),
            b"reject" => self.reject(attrs),
            b"log" => log(attrs),
            b"queue" => queue(attrs),
            b"notrack" => Some("notrack".into()),
            b"flow_offload" => {
                Some(format!("flow add @{}", text::name(attrs.text(NFTA_FLOW_TABLE_NAME)?)?))
            }
            _ => stateful(name, attrs),
        }
    }

    /// What `target` is given: a constant, another field or a lookup in a map.
    pub(super) fn source(&mut self, value: &Value<'_>, target: &Field) -> Option<String> {
        match value {
            Value::Constant(bytes) => target.value(bytes),
            Value::Mapped(lookup) => self.lookup(lookup, "map ", std::slice::from_ref(target)),
            value => {
                let field = self.field(value)?;
                (field.is_host_order == target.is_host_order && field.shift == 0)
                    .then_some(field.name)
            }
        }
    }

    pub(super) fn assignment(
        &mut self,
        target: &Value<'_>,
        value: &Value<'_>,
        attrs: &Attrs<'_>,
    ) -> Option<String> {
        let (field, value) = match (target, value.split()) {
            // Less than two bytes are set by writing back the others, for the checksum's sake.
            (Value::Payload(target), (Value::Payload(old), Some(bitwise))) if old == target => {
                let cleared: Vec<_> = bitwise.mask.iter().map(|byte| !byte).collect();
                if bitwise.mask.iter().zip(bitwise.xor).any(|(kept, set)| kept & set != 0) {
                    return None;
                }
                let field = self.protocols.bit_field(target, &cleared)?;
                let value = field.value(bitwise.xor)?;
                (field, value)
            }
            _ => {
                let field = self.field(target)?;
                let value = self.source(value, &field)?;
                (field, value)
            }
        };
        let is_usual = !matches!(target, Value::Payload(_)) || has_usual_checksums(&field, attrs);
        is_usual.then(|| format!("{} set {value}", field.name))
    }

    fn object_reference(&mut self, attrs: &Attrs<'_>) -> Option<String> {
        let verb = match attrs.be32(NFTA_OBJREF_IMM_TYPE)? {
            NFT_OBJECT_COUNTER => "counter name",
            NFT_OBJECT_QUOTA => "quota name",
            NFT_OBJECT_CT_HELPER => "ct helper set",
            NFT_OBJECT_LIMIT => "limit name",
            NFT_OBJECT_CT_TIMEOUT => "ct timeout set",
            NFT_OBJECT_SYNPROXY => "synproxy name",
            _ => return None,
        };
        Some(format!("{verb} {}", text::quoted(attrs.text(NFTA_OBJREF_IMM_NAME)?)?))
    }

    fn reject(&mut self, attrs: &Attrs<'_>) -> Option<String> {
        let kind = attrs.be32(NFTA_REJECT_TYPE)?;
        let has_one_ip_version = matches!(self.family, Family::Ipv4 | Family::Ipv6);
        if kind == NFT_REJECT_TCP_RST && self.protocols.transport == Some(libc::IPPROTO_TCP) {
            if has_one_ip_version {
                self.protocols.imply(Layer::Transport);
            }
            return Some("reject with tcp reset".into());
        }
        let (protocol, codes, usual) = match (kind, self.protocols.network) {
            (NFT_REJECT_ICMPX_UNREACH, _) => ("icmpx", ICMPX_CODES, NFT_REJECT_ICMPX_PORT_UNREACH),
            (NFT_REJECT_ICMP_UNREACH, Some(libc::ETH_P_IP)) => {
                ("icmp", ICMP_CODES, ICMP_PORT_UNREACH)
            }
            (NFT_REJECT_ICMP_UNREACH, Some(libc::ETH_P_IPV6)) => {
                ("icmpv6", ICMPV6_CODES, ICMPV6_PORT_UNREACH)
            }
            _ => return None,
        };
        let code = *attrs.get(NFTA_REJECT_ICMP_CODE)?.data.first()?;
        let is_icmpx = kind == NFT_REJECT_ICMPX_UNREACH;
        if code == usual && is_icmpx != has_one_ip_version {
            return Some("reject".into());
        }
        if !is_icmpx {
            self.protocols.imply(Layer::Network);
        }
        let code = symbols::find(codes, code).map_or_else(|| code.to_string(), String::from);
        Some(format!("reject with {protocol} {code}"))
    }
}

/// Whether setting a field updates the checksums that its name implies, and no others.
fn has_usual_checksums(field: &Field, attrs: &Attrs<'_>) -> bool {
    let (kind, offset) = match field.name.split(' ').next() {
        Some("ip") => (NFT_PAYLOAD_CSUM_INET, 10),
        Some("tcp") => (NFT_PAYLOAD_CSUM_INET, 16),
        Some("udp") => (NFT_PAYLOAD_CSUM_INET, 6),
        _ => (NFT_PAYLOAD_CSUM_NONE, 0),
    };
    let flags = if field.kind == Type::Address { NFT_PAYLOAD_L4CSUM_PSEUDOHDR } else { 0 };
    let given = [NFTA_PAYLOAD_CSUM_TYPE, NFTA_PAYLOAD_CSUM_OFFSET, NFTA_PAYLOAD_CSUM_FLAGS];
    given.map(|attribute| attrs.be32(attribute).unwrap_or(0)) == [kind, offset, flags]
}

/// A statement that may also hang on the elements of a set.
pub fn stateful(name: &[u8], attrs: &Attrs<'_>) -> Option<String> {
    // All of them have one flag, which inverts them.
    let over = |flags| ["", "over "].get(attrs.be32(flags).unwrap_or(0) as usize);
    match name {
        b"counter" => Some("counter".into()),
        b"last" => Some("last".into()),
        b"limit" => Some(format!("limit rate {}{}", over(NFTA_LIMIT_FLAGS)?, rate(attrs)?)),
        b"quota" => Some(format!(
            "quota {}{}",
            over(NFTA_QUOTA_FLAGS)?,
            text::bytes(attrs.be64(NFTA_QUOTA_BYTES)?)
        )),
        b"connlimit" => Some(format!(
            "ct count {}{}",
            over(NFTA_CONNLIMIT_FLAGS)?,
            attrs.be32(NFTA_CONNLIMIT_COUNT)?
        )),
        _ => None,
    }
}

fn rate(attrs: &Attrs<'_>) -> Option<String> {
    let unit = symbols::find(RATE_UNITS, attrs.be64(NFTA_LIMIT_UNIT)?)?;
    let rate = attrs.be64(NFTA_LIMIT_RATE)?;
    Some(match (attrs.be32(NFTA_LIMIT_TYPE)?, attrs.be32(NFTA_LIMIT_BURST)?) {
        (NFT_LIMIT_PKTS, DEFAULT_PACKET_BURST) => format!("{rate}/{unit}"),
        (NFT_LIMIT_PKTS, burst) => format!("{rate}/{unit} burst {burst} packets"),
        (NFT_LIMIT_PKT_BYTES, 0) => format!("{}/{unit}", text::bytes(rate)),
        (NFT_LIMIT_PKT_BYTES, burst) => {
            format!("{}/{unit} burst {}", text::bytes(rate), text::bytes(burst.into()))
        }
        _ => return None,
    })
}

fn log(attrs: &Attrs<'_>) -> Option<String> {
    only(
        attrs,
        &[
            NFTA_LOG_GROUP,
            NFTA_LOG_PREFIX,
            NFTA_LOG_SNAPLEN,
            NFTA_LOG_QTHRESHOLD,
            NFTA_LOG_LEVEL,
            NFTA_LOG_FLAGS,
        ],
    )?;
    let mut words = vec!["log".to_owned()];
    if let Some(prefix) = attrs.text(NFTA_LOG_PREFIX) {
        words.push(format!("prefix {}", text::quoted(prefix)?));
    }
    words.extend(attrs.be16(NFTA_LOG_GROUP).map(|group| format!("group {group}")));
    words.extend(attrs.be32(NFTA_LOG_SNAPLEN).map(|length| format!("snaplen {length}")));
    words.extend(attrs.be16(NFTA_LOG_QTHRESHOLD).map(|count| format!("queue-threshold {count}")));
    if let Some(level) = attrs.be32(NFTA_LOG_LEVEL).filter(|&level| level != NFT_LOGLEVEL_WARNING) {
        words.push(format!("level {}", symbols::find(LOG_LEVELS, level)?));
    }
    words.extend(
        log_flags(attrs.be32(NFTA_LOG_FLAGS).unwrap_or(0))?
            .iter()
            .map(|flag| format!("flags {flag}")),
    );
    Some(words.join(" "))
}

fn log_flags(bits: u32) -> Option<Vec<&'static str>> {
    const TCP: u32 = NF_LOG_TCPSEQ | NF_LOG_TCPOPT;
    const OTHERS: Symbols =
        &[(NF_LOG_IPOPT, "ip options"), (NF_LOG_UID, "skuid"), (NF_LOG_MACDECODE, "ether")];
    if bits == NF_LOG_MASK {
        return Some(vec!["all"]);
    }
    let mut flags = match bits & TCP {
        0 => Vec::new(),
        NF_LOG_TCPSEQ => vec!["tcp sequence"],
        NF_LOG_TCPOPT => vec!["tcp options"],
        _ => vec!["tcp sequence,options"],
    };
    flags.extend(text::flags(bits & !TCP, OTHERS)?);
    Some(flags)
}

fn queue(attrs: &Attrs<'_>) -> Option<String> {
    const FLAGS: Symbols =
        &[(NFT_QUEUE_FLAG_BYPASS, "bypass"), (NFT_QUEUE_FLAG_CPU_FANOUT, "fanout")];
    let flags = text::flags(attrs.be16(NFTA_QUEUE_FLAGS).unwrap_or(0).into(), FLAGS)?.join(",");
    let flags = if flags.is_empty() { flags } else { format!(" flags {flags}") };
    let first = u32::from(attrs.be16(NFTA_QUEUE_NUM)?);
    Some(match attrs.be16(NFTA_QUEUE_TOTAL).unwrap_or(1) {
        0 | 1 => format!("queue{flags} to {first}"),
        total => format!("queue{flags} to {first}-{}", first + u32::from(total) - 1),
    })
}
