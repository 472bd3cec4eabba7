//! From nf_tables expressions to a `Rule`, by keeping track of what each register holds.

use super::wire::{self, meta};
use crate::model::key::{Backend, Family, Scope, printable};
use crate::rules::ir::{self, Action, Condition, Field, Lookup, Rule, Set, Side, Step, Test};
use crate::rules::xt;
use crate::wire::netlink::attr::Attrs;

const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;
const AT_MOST: u32 = 3;
const AT_LEAST: u32 = 5;
const NFT_OBJECT_COUNTER: u32 = 1;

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
    if let Some(text) = wire::comment(&Attrs(body), wire::RULE_USERDATA, 0) {
        let target = steps.iter().position(|step| matches!(step, Step::Do(_)));
        let at = target.filter(|_| scope.backend == Backend::IptablesNft).unwrap_or(steps.len());
        steps.insert(at, Step::Comment(text));
    }
    Rule { steps }
}

/// The four old 128-bit registers overlay the sixteen 32-bit ones.
fn word(register: u32) -> Option<usize> {
    match register {
        1..=4 => Some((register as usize - 1) * 4),
        8..=23 => Some(register as usize - 8),
        _ => None,
    }
}

fn host32(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}

fn port(bytes: &[u8]) -> Option<u16> {
    bytes.first_chunk().copied().map(u16::from_be_bytes)
}

impl<'a> Decoder<'a> {
    /// Attribute numbers are those of `linux/netfilter/nf_tables.h` for each expression.
    fn expression(&mut self, name: &[u8], attrs: &Attrs<'a>) -> Option<()> {
        let step = match name {
            b"payload" => return self.payload(attrs),
            b"meta" if attrs.get(3).is_some() => self.set_meta(attrs)?,
            b"meta" | b"ct" | b"fib" | b"numgen" | b"rt" | b"socket" | b"exthdr" | b"osf" => {
                let unknown = || Value::Field(Field::Unknown(printable(name), 4));
                return self.load(attrs.be32(1)?, loaded(name, attrs).unwrap_or_else(unknown));
            }
            b"hash" | b"byteorder" => {
                return self.load(attrs.be32(2)?, Value::Field(Field::Unknown(printable(name), 4)));
            }
            b"bitwise" => return self.bitwise(attrs),
            b"immediate" => match wire::value(attrs, 2) {
                Some(bytes) => return self.load(attrs.be32(1)?, Value::Constant(bytes)),
                None => Step::Do(Action::Verdict(wire::verdict(attrs, 2)?)),
            },
            b"cmp" => self.compare(attrs)?,
            b"range" => {
                let Value::Field(Field::Port(side)) = self.plain(attrs.be32(1)?)? else {
                    return None;
                };
                let range = (port(wire::value(attrs, 3)?)?, port(wire::value(attrs, 4)?)?);
                Step::test(Test::Port(*side, vec![range]), attrs.be32(2)? == UNEQUAL)
            }
            b"lookup" => {
                let lookup = self.lookup(attrs)?;
                match attrs.be32(3) {
                    None => Step::test(Test::Member(lookup), attrs.be32(5).unwrap_or(0) & 1 != 0),
                    Some(0) => Step::Do(Action::VerdictMap(lookup)),
                    Some(register) => return self.load(register, Value::Mapped(lookup)),
                }
            }
            b"dynset" => Step::Do(Action::Remember {
                verb: ["add", "update", "delete"].get(attrs.be32(3)? as usize)?,
                key: self.key(attrs.be32(4)?)?,
                set: attrs.text(1)?.into(),
            }),
            b"nat" => Step::Do(self.dnat(attrs)?),
            b"masq" if attrs.get(2).is_none() => {
                Step::Do(Action::Masquerade { flags: attrs.be32(1).unwrap_or(0) })
            }
            b"reject" => Step::Do(Action::Reject(self.answer(attrs)?)),
            b"counter" => Step::Remark("counter".into()),
            b"objref" if attrs.be32(1) == Some(NFT_OBJECT_COUNTER) => {
                Step::Remark(format!("counter name \"{}\"", printable(attrs.text(2)?)))
            }
            b"log" => Step::Remark("[log]".into()),
            b"match" | b"target" => {
                let (module, data) = (attrs.text(1)?, attrs.get(3)?.data);
                let revision = u8::try_from(attrs.be32(2)?).ok()?;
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
        const NETWORK: u32 = 1;
        const TRANSPORT: u32 = 2;
        let address = |side, v6| Field::Address { side, v6 };
        let length = attrs.be32(4)?;
        let field = match (attrs.be32(2)?, self.family, attrs.be32(3)?, length) {
            (NETWORK, Family::Ipv4, 12, ..=4) => address(Side::Source, false),
            (NETWORK, Family::Ipv4, 16, ..=4) => address(Side::Destination, false),
            (NETWORK, Family::Ipv6, 8, ..=16) => address(Side::Source, true),
            (NETWORK, Family::Ipv6, 24, ..=16) => address(Side::Destination, true),
            (NETWORK, Family::Ipv4, 9, 1) | (NETWORK, Family::Ipv6, 6, 1) => Field::Protocol,
            (TRANSPORT, _, 0, 2 | 4) => Field::Port(Side::Source),
            (TRANSPORT, _, 2, 2) => Field::Port(Side::Destination),
            _ => Field::Unknown("payload".into(), length.min(64) as usize),
        };
        self.load(attrs.be32(1)?, Value::Field(field))
    }

    fn bitwise(&mut self, attrs: &Attrs<'a>) -> Option<()> {
        let value = self.plain(attrs.be32(1)?).cloned();
        let bitwise = wire::value(attrs, 4).zip(wire::value(attrs, 5));
        let unknown = || Value::Field(Field::Unknown("bitwise".into(), 4));
        let value = value.filter(|_| bitwise.is_some()).unwrap_or_else(unknown);
        self.registers.push(Register { at: word(attrs.be32(2)?)?, value, bitwise });
        Some(())
    }

    fn set_meta(&self, attrs: &Attrs<'a>) -> Option<Step> {
        let held = self.register(attrs.be32(3)?).filter(|_| attrs.be32(2) == Some(meta::MARK))?;
        let (keep, flip) = match (&held.value, held.bitwise) {
            (Value::Constant(bytes), None) => (0, host32(bytes)?),
            (Value::Field(Field::Mark), Some((mask, xor))) => (host32(mask)?, host32(xor)?),
            _ => return None,
        };
        Some(Step::Do(Action::Mark { keep, flip }))
    }

    fn compare(&mut self, attrs: &Attrs<'a>) -> Option<Step> {
        let Register { value, bitwise, .. } = self.register(attrs.be32(1)?)?.clone();
        let (operator, bytes) = (attrs.be32(2)?, wire::value(attrs, 3)?);
        if bitwise.is_some_and(|(_, xor)| xor.iter().any(|&byte| byte != 0)) {
            return None;
        }
        let mask = bitwise.map(|(mask, _)| mask);
        if operator > UNEQUAL {
            let (Value::Field(Field::Port(side)), None, 2) = (value, mask, bytes.len()) else {
                return None;
            };
            return self.port_bound(side, operator, port(bytes)?);
        }
        let mut negated = operator != EQUAL;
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
                Test::Other(format!("meta nfproto ipv{}", if v4 { 4 } else { 6 }))
            }
            _ => return None,
        };
        Some(Step::test(test, negated))
    }

    /// `nft` writes a range as two comparisons.
    fn port_bound(&mut self, side: Side, operator: u32, bound: u16) -> Option<Step> {
        let mut range = match operator {
            AT_LEAST => (bound, u16::MAX),
            AT_MOST => (0, bound),
            _ => return None,
        };
        if let Some(Step::If(Condition { test: Test::Port(earlier, ranges), negated: false })) =
            self.steps.last()
            && let [(low, u16::MAX)] = ranges[..]
            && (*earlier, operator) == (side, AT_MOST)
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
                _ => Field::Unknown("expression".into(), 4),
            };
            at += field.length().div_ceil(4).max(1);
            key.push(field);
        }
        (!key.is_empty()).then_some(key)
    }

    fn lookup(&self, attrs: &Attrs<'a>) -> Option<Lookup> {
        let name = attrs.text(1)?;
        let set = if wire::is_anonymous(name) {
            Set::Inline(wire::inline_elements(self.body, attrs.be32(4)? as usize)?)
        } else {
            Set::Named(name.into())
        };
        Some(Lookup { key: self.key(attrs.be32(2)?)?, set })
    }

    fn dnat(&self, attrs: &Attrs<'a>) -> Option<Action> {
        let is_single =
            |low, high| attrs.get(high).is_none() || attrs.be32(high) == attrs.be32(low);
        if attrs.be32(1)? != 1 || !is_single(3, 4) || !is_single(5, 6) {
            return None;
        }
        let address = match self.plain(attrs.be32(3)?)? {
            Value::Mapped(lookup) => return Some(Action::DnatMap(lookup.clone())),
            Value::Constant(bytes) => ir::address(bytes)?,
            _ => return None,
        };
        let port = match attrs.be32(5).map(|register| self.plain(register)) {
            None => None,
            Some(Some(Value::Constant(bytes))) => Some(port(bytes)?),
            Some(_) => return None,
        };
        Some(Action::Dnat { address, port, flags: attrs.be32(7).unwrap_or(0) & !3 })
    }

    fn answer(&self, attrs: &Attrs<'a>) -> Option<String> {
        let code = attrs.get(2).and_then(|attr| attr.data.first().copied());
        Some(match (attrs.be32(1)?, self.family, code) {
            (1, ..) => "tcp reset".into(),
            (0, Family::Ipv4, Some(3)) | (0, Family::Ipv6, Some(4)) | (2, _, Some(1)) => {
                String::new()
            }
            (0, Family::Ipv6, _) => format!("icmpv6 {}", code?),
            (0, ..) => format!("icmp {}", code?),
            _ => format!("icmpx {}", code?),
        })
    }
}

fn loaded<'a>(name: &[u8], attrs: &Attrs<'a>) -> Option<Value<'a>> {
    Some(match (name, attrs.be32(2)?, attrs.be32(3)) {
        (b"meta", meta::MARK, _) => Value::Field(Field::Mark),
        (b"meta", meta::IN_NAME, _) => Value::Field(Field::Interface(Side::Source)),
        (b"meta", meta::OUT_NAME, _) => Value::Field(Field::Interface(Side::Destination)),
        (b"meta", meta::PROTOCOL, _) => Value::Field(Field::Protocol),
        (b"meta", meta::FAMILY, _) => Value::Family,
        (b"ct", 0, _) => Value::State,
        (b"ct", 2, _) => Value::Status,
        (b"fib", 3, Some(1)) => Value::AddressType(Side::Source),
        (b"fib", 3, Some(2)) => Value::AddressType(Side::Destination),
        (b"numgen", modulus, Some(1)) if attrs.be32(4).unwrap_or(0) == 0 => {
            Value::Field(Field::Random(modulus))
        }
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
