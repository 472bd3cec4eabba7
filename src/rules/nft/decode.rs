//! Reduces a rule's statements to what matters to a packet's way.

use super::expr::{self, Bitwise, Expr, Nat, Payload, Raw, Value};
use super::wire;
use crate::model::key::{Backend, Family, Scope, printable};
use crate::rules::ir::{self, Action, Field, Lookup, Rule, Set, Side, Step, Test};
use crate::rules::{sets::number, xt};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

const TCP_FLAGS: Payload = Payload { base: NFT_PAYLOAD_TRANSPORT_HEADER, offset: 13, length: 1 };

struct Decoder {
    /// In a table for both, that which the rule has tested for.
    family: Family,
    steps: Vec<Step>,
}

/// Decodes a stored rule. What is not understood becomes an `Unknown` step.
pub fn rule(scope: &Scope, body: &[u8]) -> Rule {
    let mut decoder = Decoder { family: scope.family, steps: Vec::with_capacity(8) };
    let raw: Vec<_> = wire::expressions(body).collect();
    for (expr, run) in expr::statements(body, &raw) {
        if decoder.add(&expr).is_none() {
            decoder.steps.extend(decoder.unknown(&expr, run));
        }
    }
    let mut steps = decoder.steps;
    if let Some(text) = wire::comment(&Attrs(body), NFTA_RULE_USERDATA, NFTNL_UDATA_RULE_COMMENT) {
        let target = steps.iter().position(|step| matches!(step, Step::Do(_)));
        let at = match target {
            Some(at) if scope.backend == Backend::IptablesNft => at,
            _ => steps.len(),
        };
        steps.insert(at, Step::Comment(text));
    }
    Rule { steps }
}

fn port(bytes: &[u8]) -> Option<u16> {
    bytes.try_into().ok().map(u16::from_be_bytes)
}

impl Decoder {
    /// `None` if the statement is not understood.
    fn add(&mut self, expr: &Expr<'_>) -> Option<()> {
        let step = match expr {
            Expr::Compare(value, operator @ (NFT_CMP_EQ | NFT_CMP_NEQ), bytes) => {
                self.equality(value, bytes, *operator == NFT_CMP_NEQ)?
            }
            Expr::Compare(value, NFT_CMP_GTE, first) => {
                self.ports(value, first, &[0xff; 2], false)?
            }
            Expr::Compare(value, NFT_CMP_LTE, last) => self.ports(value, &[0; 2], last, false)?,
            Expr::Range { value, first, last, negated } => {
                self.ports(value, first, last, *negated)?
            }
            Expr::Member { lookup, negated } => {
                Step::test(Test::Member(self.lookup(lookup)), *negated)
            }
            Expr::VerdictMap(lookup) => Step::Do(Action::VerdictMap(self.lookup(lookup))),
            Expr::Verdict(verdict) => Step::Do(Action::Verdict(verdict.clone())),
            Expr::Assign { target, value, .. } => Step::Do(set_mark(target, value)?),
            Expr::Nat(nat) => Step::Do(self.nat(nat)?),
            Expr::Update { .. } => Step::Do(Action::Remember),
            Expr::Plain(name, attrs) => return self.plain(name, attrs),
            Expr::Compare(..) | Expr::Unread => return None,
        };
        self.steps.push(step);
        Some(())
    }

    /// Names a statement by its last expression, and a test also by what it looks at.
    fn unknown(&self, expr: &Expr<'_>, run: &[Raw<'_>]) -> Option<Step> {
        let (first, last) = (run.first()?.0, run.last()?.0);
        let mut text = printable(last);
        if let Expr::Compare(value, ..) | Expr::Range { value, .. } = expr
            && self.field(value.split().0).is_none()
        {
            text = format!("{} {text}", printable(first));
        }
        Some(match last {
            b"cmp" | b"range" | b"lookup" | b"limit" | b"quota" | b"connlimit" => {
                Step::test(Test::Unknown(text), false)
            }
            b"nat" | b"redir" | b"masq" => Step::Do(Action::OtherNat(format!("[{text}]"))),
            _ => Step::Do(Action::Unknown(text)),
        })
    }

    fn plain(&mut self, name: &[u8], attrs: &Attrs<'_>) -> Option<()> {
        let step = match name {
            b"reject" => Step::Do(Action::Reject(self.reject_with(attrs)?)),
            b"notrack" => Step::Do(Action::Notrack),
            b"counter" => Step::Remark("counter".into()),
            b"objref" if attrs.be32(NFTA_OBJREF_IMM_TYPE) == Some(NFT_OBJECT_COUNTER) => {
                Step::Remark("counter".into())
            }
            b"log" => Step::Remark("[log]".into()),
            b"match" | b"target" => {
                let (module, data) =
                    (attrs.text(NFTA_MATCH_NAME)?, attrs.get(NFTA_MATCH_INFO)?.data);
                let revision = u8::try_from(attrs.be32(NFTA_MATCH_REV)?).ok()?;
                if name == b"match" {
                    xt::read_match(self.family, module, revision, data, &mut self.steps);
                    return Some(());
                }
                xt::read_target(self.family, module, revision, data)
            }
            _ => return None,
        };
        self.steps.push(step);
        Some(())
    }

    fn field(&self, value: &Value<'_>) -> Option<Field> {
        Some(match value {
            Value::Payload(payload) => self.header_field(payload)?,
            Value::Meta(NFT_META_MARK) => Field::Mark,
            Value::Meta(NFT_META_IIFNAME) => Field::Interface(Side::Source),
            Value::Meta(NFT_META_OIFNAME) => Field::Interface(Side::Destination),
            Value::Meta(NFT_META_IIF) => Field::Link(Side::Source),
            Value::Meta(NFT_META_OIF) => Field::Link(Side::Destination),
            Value::Meta(NFT_META_L4PROTO) => Field::Protocol,
            Value::Ct { key: NFT_CT_STATE, .. } => Field::State,
            Value::Numgen { mode: NFT_NG_RANDOM, modulus, offset: 0 } => Field::Random(*modulus),
            _ => return None,
        })
    }

    fn header_field(&self, &Payload { base, offset, length }: &Payload) -> Option<Field> {
        use {NFT_PAYLOAD_NETWORK_HEADER as NETWORK, NFT_PAYLOAD_TRANSPORT_HEADER as TRANSPORT};
        let (side, v6) = match (base, self.family, offset as u32, length) {
            (NETWORK, Family::Ipv4, IPV4_SADDR, ..=4) => (Side::Source, false),
            (NETWORK, Family::Ipv4, IPV4_DADDR, ..=4) => (Side::Destination, false),
            (NETWORK, Family::Ipv6, IPV6_SADDR, ..=16) => (Side::Source, true),
            (NETWORK, Family::Ipv6, IPV6_DADDR, ..=16) => (Side::Destination, true),
            (NETWORK, Family::Ipv4, IPV4_PROTOCOL, 1) => return Some(Field::Protocol),
            (NETWORK, Family::Ipv6, IPV6_NEXTHDR, 1) => return Some(Field::Protocol),
            (TRANSPORT, _, TH_SPORT, 2 | 4) => return Some(Field::Port(Side::Source)),
            (TRANSPORT, _, TH_DPORT, 2) => return Some(Field::Port(Side::Destination)),
            _ => return None,
        };
        Some(Field::Address { side, v6 })
    }

    fn equality(&mut self, value: &Value<'_>, bytes: &[u8], mut negated: bool) -> Option<Step> {
        let (value, bitwise) = value.split();
        if bitwise.is_some_and(|it| !it.is_mask()) {
            return None;
        }
        let mask = bitwise.map(|it| it.mask);
        let test = match (value, self.field(value), mask) {
            (_, Some(field @ Field::Address { side, .. }), _) => {
                // A prefix of whole bytes is loaded and compared without a mask.
                let (mut base, mut bits) = ([0; 16], [0; 16]);
                base.get_mut(..bytes.len())?.copy_from_slice(bytes);
                for (at, bit) in bits.iter_mut().enumerate().take(bytes.len()) {
                    *bit = mask.map_or(Some(&0xff), |mask| mask.get(at)).copied()?;
                }
                ir::masked_address(side, &base[..field.length()], &bits[..field.length()])
            }
            (_, Some(Field::Protocol), None) => Test::Protocol(*bytes.first()?),
            (_, Some(Field::Port(_)), None) if bytes.len() == 4 && !negated => {
                let (from, to) = (port(&bytes[..2])?, port(&bytes[2..])?);
                self.steps.push(Step::test(Test::Port(Side::Source, vec![(from, from)]), false));
                Test::Port(Side::Destination, vec![(to, to)])
            }
            (_, Some(Field::Port(_)), None) => return self.ports(value, bytes, bytes, negated),
            (_, Some(Field::Interface(side)), None) => {
                let name = printable(bytes.split(|&byte| byte == 0).next()?);
                Test::Interface { side, name, prefix: !bytes.contains(&0) }
            }
            (_, Some(Field::Link(side)), None) => Test::Link(side, number(bytes)?),
            (_, Some(Field::Mark), _) => {
                Test::Mark { value: number(bytes)?, mask: mask.map_or(Some(u32::MAX), number)? }
            }
            (Value::Ct { key: NFT_CT_MARK, .. }, ..) => {
                Test::CtMark { value: number(bytes)?, mask: mask.map_or(Some(u32::MAX), number)? }
            }
            (Value::Fib { flags, result: NFT_FIB_RESULT_ADDRTYPE }, _, None) => {
                let side = match *flags {
                    NFTA_FIB_F_SADDR => Side::Source,
                    NFTA_FIB_F_DADDR => Side::Destination,
                    _ => return None,
                };
                Test::AddressType(side, 1u16.checked_shl(number(bytes)?)?)
            }
            (Value::Ct { key, .. }, _, Some(mask)) if number(bytes)? == 0 => {
                negated = !negated;
                Test::State(states(*key, number(mask)?)?)
            }
            (_, Some(Field::State), None) if number(bytes)?.is_power_of_two() => {
                Test::State(states(NFT_CT_STATE, number(bytes)?)?)
            }
            (&Value::Payload(TCP_FLAGS), ..) => {
                Test::TcpFlags { value: *bytes.first()?, mask: *mask.unwrap_or(&[0xff]).first()? }
            }
            (Value::Meta(NFT_META_NFPROTO), _, None) if !negated => {
                let v4 = bytes == [libc::NFPROTO_IPV4 as u8];
                self.family = if v4 { Family::Ipv4 } else { Family::Ipv6 };
                Test::Family(self.family)
            }
            _ => return None,
        };
        Some(Step::test(test, negated))
    }

    fn ports(&self, value: &Value<'_>, first: &[u8], last: &[u8], negated: bool) -> Option<Step> {
        let Field::Port(side) = self.field(value)? else { return None };
        Some(Step::test(Test::Port(side, vec![(port(first)?, port(last)?)]), negated))
    }

    fn lookup(&self, lookup: &expr::Lookup<'_>) -> Lookup {
        let set = match &lookup.set {
            expr::Set::Named(name) => Set::Named((*name).into()),
            inline => Set::Inline(inline.elements()),
        };
        let key = lookup.key.iter().map(|it| self.field(it).unwrap_or_else(|| unknown_field(it)));
        Lookup { key: key.collect(), set }
    }

    fn nat(&self, nat: &Nat<'_>) -> Option<Action> {
        let flags = nat.flags;
        Some(match (nat.verb, &nat.addresses[..], &nat.ports[..]) {
            ("masquerade", [], []) => Action::Masquerade { flags },
            ("dnat", [Value::Mapped(lookup)], []) => Action::DnatMap(self.lookup(lookup)),
            ("dnat", [Value::Constant(to)], []) => {
                Action::Dnat { address: ir::address(to)?, port: None, flags }
            }
            ("dnat", [Value::Constant(to)], [Value::Constant(bytes)]) => Action::Dnat {
                address: ir::address(to)?,
                port: Some(port(bytes.get(..2)?)?),
                flags,
            },
            _ => return None,
        })
    }

    fn reject_with(&self, attrs: &Attrs<'_>) -> Option<String> {
        let code = attrs.get(NFTA_REJECT_ICMP_CODE).and_then(|attr| attr.data.first().copied());
        Some(match (attrs.be32(NFTA_REJECT_TYPE)?, self.family, code) {
            (NFT_REJECT_TCP_RST, ..) => "tcp reset".into(),
            (NFT_REJECT_ICMP_UNREACH, Family::Ipv4, Some(ICMP_PORT_UNREACH))
            | (NFT_REJECT_ICMP_UNREACH, Family::Ipv6, Some(ICMPV6_PORT_UNREACH))
            | (NFT_REJECT_ICMPX_UNREACH, _, Some(NFT_REJECT_ICMPX_PORT_UNREACH)) => String::new(),
            (NFT_REJECT_ICMP_UNREACH, Family::Ipv6, _) => format!("icmpv6 {}", code?),
            (NFT_REJECT_ICMP_UNREACH, ..) => format!("icmp {}", code?),
            _ => format!("icmpx {}", code?),
        })
    }
}

fn unknown_field(value: &Value<'_>) -> Field {
    match value {
        Value::Payload(payload) => Field::Unknown("payload".into(), payload.length.min(64)),
        Value::Meta(_) => Field::Unknown("meta".into(), 4),
        Value::Ct { .. } => Field::Unknown("ct".into(), 4),
        _ => Field::Unknown("expression".into(), 4),
    }
}

/// Whether a value is the packet's mark, or else the connection's. `None` if it is neither.
fn is_packet_mark(value: &Value<'_>) -> Option<bool> {
    match value {
        Value::Meta(NFT_META_MARK) => Some(true),
        Value::Ct { key: NFT_CT_MARK, .. } => Some(false),
        _ => None,
    }
}

fn set_mark(target: &Value<'_>, value: &Value<'_>) -> Option<Action> {
    let restores = is_packet_mark(target)?;
    let Some([keep, take, flip]) = mark_operands(restores, value) else {
        return Some(Action::Unknown(if restores { "meta mark" } else { "ct mark" }.into()));
    };
    Some(match (restores, take) {
        (true, 0) => Action::Mark { keep, flip },
        _ => Action::CtMark { restores, keep, take, flip },
    })
}

/// What is kept of the mark that is set, taken of the other one, and flipped.
fn mark_operands(sets_packet_mark: bool, value: &Value<'_>) -> Option<[u32; 3]> {
    let (source, [mask, flip]) = match value.split() {
        (Value::Constant(bytes), None) => return Some([0, 0, number(bytes)?]),
        (source, None) => (source, [u32::MAX, 0]),
        (source, Some(Bitwise { mask, xor })) => (source, [number(mask)?, number(xor)?]),
    };
    Some(if is_packet_mark(source)? == sets_packet_mark {
        [mask, 0, flip]
    } else {
        [0, mask, flip]
    })
}

/// From the bits of `ct state` or `ct status` to those of `ir::STATES`.
fn states(key: u32, bits: u32) -> Option<u16> {
    let bits = u16::try_from(bits).ok()?;
    match key {
        NFT_CT_STATE if bits & !0x4f == 0 => Some(bits & 0xf | (bits & 0x40) << 2),
        NFT_CT_STATUS if bits & !0x30 == 0 => Some(bits << 2),
        _ => None,
    }
}
