//! From nf_tables expressions to a `Rule`, by keeping track of what each register holds.

use super::wire::{self, word};
use crate::model::key::{Backend, Family, Scope, printable};
use crate::rules::ir::{self, Action, Condition, Field, Lookup, Rule, Set, Side, Step, Test};
use crate::rules::xt;
use crate::wire::address;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

#[derive(Clone)]
enum Value<'a> {
    Field(Field),
    Constant(&'a [u8]),
    AddressType(Side),
    State,
    Status,
    Family,
    Mapped(Lookup),
}

#[derive(Clone)]
struct Register<'a> {
    /// Counted in 32-bit words.
    at: usize,
    value: Value<'a>,
    /// `(value & mask) ^ xor`
    bitwise: Option<(&'a [u8], &'a [u8])>,
}

struct Decoder<'a> {
    body: &'a [u8],
    family: Family,
    registers: Vec<Register<'a>>,
    /// Registers before this one were used by an earlier step, so they are no part of a key.
    fresh: usize,
    steps: Vec<Step>,
}

/// Decodes a stored rule. What is not understood becomes an `Unknown` step.
pub fn rule(scope: &Scope, body: &[u8]) -> Rule {
    let (registers, steps) = (Vec::with_capacity(4), Vec::with_capacity(8));
    let mut decoder = Decoder { body, family: scope.family, registers, fresh: 0, steps };
    for (name, attrs) in wire::expressions(body) {
        let before = decoder.steps.len();
        if decoder.expression(name, &attrs).is_none() {
            let text = printable(name);
            decoder.steps.push(match name {
                b"cmp" | b"range" | b"lookup" | b"limit" | b"quota" | b"connlimit" => {
                    Step::test(Test::Unknown(decoder.describe(text)), false)
                }
                b"nat" | b"redir" | b"masq" => Step::Do(Action::OtherNat(format!("[{text}]"))),
                _ => Step::Do(Action::Unknown(text)),
            });
        }
        if decoder.steps.len() > before {
            decoder.fresh = decoder.registers.len();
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

fn host32(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}

fn port(bytes: &[u8]) -> Option<u16> {
    bytes.first_chunk().copied().map(u16::from_be_bytes)
}

impl<'a> Decoder<'a> {
    /// Adds a step or loads a register. `None` if the expression is not understood.
    fn expression(&mut self, name: &[u8], attrs: &Attrs<'a>) -> Option<()> {
        let step = match name {
            b"payload" => return self.payload(attrs),
            b"meta" if attrs.get(NFTA_META_SREG).is_some() => self.set_meta(attrs)?,
            b"meta" | b"ct" | b"fib" | b"numgen" | b"rt" | b"socket" | b"exthdr" | b"osf" => {
                let unknown = || Value::Field(Field::Unknown(printable(name), 4));
                // All of these number their destination register as `meta` does.
                return self.load(
                    attrs.be32(NFTA_META_DREG)?,
                    loaded(name, attrs).unwrap_or_else(unknown),
                );
            }
            b"hash" | b"byteorder" => {
                return self.load(
                    attrs.be32(NFTA_HASH_DREG)?,
                    Value::Field(Field::Unknown(printable(name), 4)),
                );
            }
            b"bitwise" => return self.bitwise(attrs),
            b"immediate" => match wire::value(attrs, NFTA_IMMEDIATE_DATA) {
                Some(bytes) => {
                    return self.load(attrs.be32(NFTA_IMMEDIATE_DREG)?, Value::Constant(bytes));
                }
                None => Step::Do(Action::Verdict(wire::verdict(attrs, NFTA_IMMEDIATE_DATA)?)),
            },
            b"cmp" => self.compare(attrs)?,
            b"range" => {
                let Value::Field(Field::Port(side)) = self.plain(attrs.be32(NFTA_RANGE_SREG)?)?
                else {
                    return None;
                };
                let range = (
                    port(wire::value(attrs, NFTA_RANGE_FROM_DATA)?)?,
                    port(wire::value(attrs, NFTA_RANGE_TO_DATA)?)?,
                );
                let negated = attrs.be32(NFTA_RANGE_OP)? == NFT_RANGE_NEQ;
                Step::test(Test::Port(*side, vec![range]), negated)
            }
            b"lookup" => {
                let lookup = self.lookup(attrs)?;
                let flags = attrs.be32(NFTA_LOOKUP_FLAGS).unwrap_or(0);
                match attrs.be32(NFTA_LOOKUP_DREG) {
                    None => Step::test(Test::Member(lookup), flags & NFT_LOOKUP_F_INV != 0),
                    Some(NFT_REG_VERDICT) => Step::Do(Action::VerdictMap(lookup)),
                    Some(register) => return self.load(register, Value::Mapped(lookup)),
                }
            }
            b"dynset" => Step::Do(Action::Remember {
                verb: ["add", "update", "delete"].get(attrs.be32(NFTA_DYNSET_OP)? as usize)?,
                key: self.key(attrs.be32(NFTA_DYNSET_SREG_KEY)?)?,
                set: attrs.text(NFTA_DYNSET_SET_NAME)?.into(),
            }),
            b"nat" => Step::Do(self.dnat(attrs)?),
            b"masq" if attrs.get(NFTA_MASQ_REG_PROTO_MIN).is_none() => {
                Step::Do(Action::Masquerade { flags: attrs.be32(NFTA_MASQ_FLAGS).unwrap_or(0) })
            }
            b"reject" => Step::Do(Action::Reject(self.reject_with(attrs)?)),
            b"notrack" => Step::Do(Action::Notrack),
            b"counter" => Step::Remark("counter".into()),
            b"objref" if attrs.be32(NFTA_OBJREF_IMM_TYPE) == Some(NFT_OBJECT_COUNTER) => {
                Step::Remark(format!(
                    "counter name \"{}\"",
                    printable(attrs.text(NFTA_OBJREF_IMM_NAME)?)
                ))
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

    fn load(&mut self, register: u32, value: Value<'a>) -> Option<()> {
        self.registers.push(Register { at: word(register)?, value, bitwise: None });
        Some(())
    }

    fn register(&self, register: u32) -> Option<&Register<'a>> {
        let at = word(register)?;
        self.registers.iter().rfind(|held| held.at == at)
    }

    fn plain(&self, register: u32) -> Option<&Value<'a>> {
        self.register(register).filter(|held| held.bitwise.is_none()).map(|held| &held.value)
    }

    /// Names a test that could not be read by what it looks at.
    fn describe(&self, expression: String) -> String {
        match self.registers[self.fresh..].last().map(|held| &held.value) {
            Some(Value::Field(Field::Unknown(name, _))) => format!("{name} {expression}"),
            _ => expression,
        }
    }

    fn payload(&mut self, attrs: &Attrs<'a>) -> Option<()> {
        use {NFT_PAYLOAD_NETWORK_HEADER as NETWORK, NFT_PAYLOAD_TRANSPORT_HEADER as TRANSPORT};
        let address = |side, v6| Field::Address { side, v6 };
        let length = attrs.be32(NFTA_PAYLOAD_LEN)?;
        let (base, offset) = (attrs.be32(NFTA_PAYLOAD_BASE)?, attrs.be32(NFTA_PAYLOAD_OFFSET)?);
        let field = match (base, self.family, offset, length) {
            (NETWORK, Family::Ipv4, IPV4_SADDR, ..=4) => address(Side::Source, false),
            (NETWORK, Family::Ipv4, IPV4_DADDR, ..=4) => address(Side::Destination, false),
            (NETWORK, Family::Ipv6, IPV6_SADDR, ..=16) => address(Side::Source, true),
            (NETWORK, Family::Ipv6, IPV6_DADDR, ..=16) => address(Side::Destination, true),
            (NETWORK, Family::Ipv4, IPV4_PROTOCOL, 1) => Field::Protocol,
            (NETWORK, Family::Ipv6, IPV6_NEXTHDR, 1) => Field::Protocol,
            (TRANSPORT, _, TH_SPORT, 2 | 4) => Field::Port(Side::Source),
            (TRANSPORT, _, TH_DPORT, 2) => Field::Port(Side::Destination),
            _ => Field::Unknown("payload".into(), length.min(64) as usize),
        };
        self.load(attrs.be32(NFTA_PAYLOAD_DREG)?, Value::Field(field))
    }

    fn bitwise(&mut self, attrs: &Attrs<'a>) -> Option<()> {
        let value = self.plain(attrs.be32(NFTA_BITWISE_SREG)?).cloned();
        let bitwise =
            wire::value(attrs, NFTA_BITWISE_MASK).zip(wire::value(attrs, NFTA_BITWISE_XOR));
        let unknown = || Value::Field(Field::Unknown("bitwise".into(), 4));
        let value = bitwise.and(value).unwrap_or_else(unknown);
        self.registers.push(Register { at: word(attrs.be32(NFTA_BITWISE_DREG)?)?, value, bitwise });
        Some(())
    }

    fn set_meta(&self, attrs: &Attrs<'a>) -> Option<Step> {
        let held = self.register(attrs.be32(NFTA_META_SREG)?)?;
        let (keep, flip) = match (&held.value, held.bitwise) {
            _ if attrs.be32(NFTA_META_KEY) != Some(NFT_META_MARK) => return None,
            (Value::Constant(bytes), None) => (0, host32(bytes)?),
            (Value::Field(Field::Mark), Some((mask, xor))) => (host32(mask)?, host32(xor)?),
            _ => return None,
        };
        Some(Step::Do(Action::Mark { keep, flip }))
    }

    fn compare(&mut self, attrs: &Attrs<'a>) -> Option<Step> {
        let Register { value, bitwise, .. } = self.register(attrs.be32(NFTA_CMP_SREG)?)?.clone();
        let (operator, bytes) = (attrs.be32(NFTA_CMP_OP)?, wire::value(attrs, NFTA_CMP_DATA)?);
        if bitwise.is_some_and(|(_, xor)| xor.iter().any(|&byte| byte != 0)) {
            return None;
        }
        let mask = bitwise.map(|(mask, _)| mask);
        if operator > NFT_CMP_NEQ {
            let (Value::Field(Field::Port(side)), None, 2) = (value, mask, bytes.len()) else {
                return None;
            };
            return self.port_bound(side, operator, port(bytes)?);
        }
        let mut negated = operator != NFT_CMP_EQ;
        let test = match (value, mask) {
            (Value::Field(field @ Field::Address { side, .. }), _) => {
                // A prefix of whole bytes is loaded and compared without a mask.
                let (mut base, mut bits) = ([0; 16], [0; 16]);
                base.get_mut(..bytes.len())?.copy_from_slice(bytes);
                for (at, bit) in bits.iter_mut().enumerate().take(bytes.len()) {
                    *bit = mask.map_or(Some(&0xff), |mask| mask.get(at)).copied()?;
                }
                ir::masked_address(side, &base[..field.length()], &bits[..field.length()])
            }
            (Value::Field(Field::Protocol), None) => Test::Protocol(*bytes.first()?),
            (Value::Field(Field::Port(_)), None) if bytes.len() == 4 && !negated => {
                let only = |side, port| Test::Port(side, vec![(port, port)]);
                self.steps.push(Step::test(only(Side::Source, port(bytes)?), false));
                only(Side::Destination, port(&bytes[2..])?)
            }
            (Value::Field(Field::Port(side)), None) if bytes.len() == 2 => {
                Test::Port(side, vec![(port(bytes)?, port(bytes)?)])
            }
            (Value::Field(Field::Interface(side)), None) => {
                let name = printable(bytes.split(|&byte| byte == 0).next()?);
                Test::Interface { side, name, prefix: !bytes.contains(&0) }
            }
            (Value::Field(Field::Link(side)), None) => Test::Link(side, host32(bytes)?),
            (Value::Field(Field::Mark), _) => {
                Test::Mark { value: host32(bytes)?, mask: mask.map_or(Some(u32::MAX), host32)? }
            }
            (Value::AddressType(side), None) => {
                Test::AddressType(side, 1u16.checked_shl(host32(bytes)?)?)
            }
            (value @ (Value::State | Value::Status), Some(mask)) if host32(bytes)? == 0 => {
                negated = !negated;
                Test::State(states(&value, host32(mask)?)?)
            }
            (Value::Family, None) if !negated => {
                let v4 = bytes == [libc::NFPROTO_IPV4 as u8];
                self.family = if v4 { Family::Ipv4 } else { Family::Ipv6 };
                Test::Family(self.family)
            }
            _ => return None,
        };
        Some(Step::test(test, negated))
    }

    /// `nft` writes a range as two comparisons.
    fn port_bound(&mut self, side: Side, operator: u32, bound: u16) -> Option<Step> {
        let mut range = match operator {
            NFT_CMP_GTE => (bound, u16::MAX),
            NFT_CMP_LTE => (0, bound),
            _ => return None,
        };
        if let Some(Step::If(Condition { test: Test::Port(earlier, ranges), negated: false })) =
            self.steps.last()
            && let [(low, u16::MAX)] = ranges[..]
            && (*earlier, operator) == (side, NFT_CMP_LTE)
        {
            range.0 = low;
            self.steps.pop();
            self.fresh = self.registers.len();
        }
        Some(Step::test(Test::Port(side, vec![range]), false))
    }

    /// The fields that lie end to end from `register` on.
    fn key(&self, register: u32) -> Option<Vec<Field>> {
        let (mut at, mut key) = (word(register)?, Vec::new());
        while let Some(held) = self.registers[self.fresh..].iter().rfind(|held| held.at == at) {
            let field = match (&held.value, held.bitwise) {
                (Value::Field(field), None) => field.clone(),
                (Value::State, None) => Field::State,
                _ => Field::Unknown("expression".into(), 4),
            };
            at += field.length().div_ceil(4).max(1);
            key.push(field);
        }
        (!key.is_empty()).then_some(key)
    }

    fn lookup(&self, attrs: &Attrs<'a>) -> Option<Lookup> {
        let name = attrs.text(NFTA_LOOKUP_SET)?;
        let set = if wire::is_anonymous(name) {
            Set::Inline(wire::inline_elements(self.body, attrs.be32(NFTA_LOOKUP_SET_ID)? as usize)?)
        } else {
            Set::Named(name.into())
        };
        Some(Lookup { key: self.key(attrs.be32(NFTA_LOOKUP_SREG)?)?, set })
    }

    fn dnat(&self, attrs: &Attrs<'a>) -> Option<Action> {
        let is_single =
            |low, high| attrs.get(high).is_none() || attrs.be32(high) == attrs.be32(low);
        if attrs.be32(NFTA_NAT_TYPE)? != NFT_NAT_DNAT
            || !is_single(NFTA_NAT_REG_ADDR_MIN, NFTA_NAT_REG_ADDR_MAX)
            || !is_single(NFTA_NAT_REG_PROTO_MIN, NFTA_NAT_REG_PROTO_MAX)
        {
            return None;
        }
        let address = match self.plain(attrs.be32(NFTA_NAT_REG_ADDR_MIN)?)? {
            Value::Mapped(lookup) => return Some(Action::DnatMap(lookup.clone())),
            Value::Constant(bytes) => address::ip(bytes)?,
            _ => return None,
        };
        let port = match attrs.be32(NFTA_NAT_REG_PROTO_MIN).map(|register| self.plain(register)) {
            None => None,
            Some(Some(Value::Constant(bytes))) => Some(port(bytes)?),
            Some(_) => return None,
        };
        let implied = NF_NAT_RANGE_MAP_IPS | NF_NAT_RANGE_PROTO_SPECIFIED;
        let flags = attrs.be32(NFTA_NAT_FLAGS).unwrap_or(0) & !implied;
        Some(Action::Dnat { address, port, flags })
    }

    fn reject_with(&self, attrs: &Attrs<'a>) -> Option<String> {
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

/// What an expression that reads the packet or its connection puts in its register.
fn loaded<'a>(name: &[u8], attrs: &Attrs<'a>) -> Option<Value<'a>> {
    Some(match name {
        b"meta" => match attrs.be32(NFTA_META_KEY)? {
            NFT_META_MARK => Value::Field(Field::Mark),
            NFT_META_IIFNAME => Value::Field(Field::Interface(Side::Source)),
            NFT_META_OIFNAME => Value::Field(Field::Interface(Side::Destination)),
            NFT_META_IIF => Value::Field(Field::Link(Side::Source)),
            NFT_META_OIF => Value::Field(Field::Link(Side::Destination)),
            NFT_META_L4PROTO => Value::Field(Field::Protocol),
            NFT_META_NFPROTO => Value::Family,
            _ => return None,
        },
        b"ct" if attrs.be32(NFTA_CT_KEY)? == NFT_CT_STATE => Value::State,
        b"ct" if attrs.be32(NFTA_CT_KEY)? == NFT_CT_STATUS => Value::Status,
        b"fib" => match (attrs.be32(NFTA_FIB_RESULT)?, attrs.be32(NFTA_FIB_FLAGS)?) {
            (NFT_FIB_RESULT_ADDRTYPE, NFTA_FIB_F_SADDR) => Value::AddressType(Side::Source),
            (NFT_FIB_RESULT_ADDRTYPE, NFTA_FIB_F_DADDR) => Value::AddressType(Side::Destination),
            _ => return None,
        },
        b"numgen" => match (attrs.be32(NFTA_NG_TYPE)?, attrs.be32(NFTA_NG_OFFSET).unwrap_or(0)) {
            (NFT_NG_RANDOM, 0) => Value::Field(Field::Random(attrs.be32(NFTA_NG_MODULUS)?)),
            _ => return None,
        },
        _ => return None,
    })
}

/// From the bits of `ct state` or `ct status` to those of `ir::STATES`.
fn states(of: &Value<'_>, bits: u32) -> Option<u16> {
    let bits = u16::try_from(bits).ok()?;
    match of {
        Value::State if bits & !0x4f == 0 => Some(bits & 0xf | (bits & 0x40) << 2),
        Value::Status if bits & !0x30 == 0 => Some(bits << 2),
        _ => None,
    }
}
