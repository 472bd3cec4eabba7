//! The one reader of nf_tables expressions. It takes the registers out, and loses nothing else.
//!
//! A statement is a run of expressions that load registers, and one that uses them all. `print`
//! writes statements as `nft` does, `meaning` compares them, and `decode` reduces them to what
//! matters to a packet's way. Replay uses the stored bytes, and never comes here.

use super::wire::{self, word};
use crate::rules::ir::{Element, Verdict};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::codec::{INLINE_ELEMENT, INLINE_SET};
use crate::wire::nftables::uapi::*;

/// One statement of a rule.
pub enum Expr<'a> {
    /// With one of `NFT_CMP_*`.
    Compare(Value<'a>, u32, &'a [u8]),
    Range {
        value: Value<'a>,
        first: &'a [u8],
        last: &'a [u8],
        negated: bool,
    },
    Member {
        lookup: Lookup<'a>,
        negated: bool,
    },
    VerdictMap(Lookup<'a>),
    Verdict(Verdict),
    /// `target set value`. The attributes say which checksums follow.
    Assign {
        target: Value<'a>,
        value: Value<'a>,
        attrs: Attrs<'a>,
    },
    Nat(Nat<'a>),
    /// Changes the element with the lookup's key.
    Update {
        lookup: Lookup<'a>,
        data: Vec<Value<'a>>,
        attrs: Attrs<'a>,
    },
    /// An expression that uses no register, by its name.
    Plain(&'a [u8], Attrs<'a>),
    /// Its registers do not add up.
    Unread,
}

/// What a register holds.
pub enum Value<'a> {
    Constant(&'a [u8]),
    Payload(Payload),
    /// By its key.
    Meta(u32),
    Ct {
        key: u32,
        direction: Option<u8>,
    },
    Fib {
        flags: u32,
        result: u32,
    },
    Numgen {
        mode: u32,
        modulus: u32,
        offset: u32,
    },
    Bitwise(Box<Self>, Bitwise<'a>),
    Mapped(Lookup<'a>),
    /// Any other expression by its name, with the values that it has read.
    Other(&'a [u8], Attrs<'a>, Vec<Self>),
}

/// Bytes of a header. Their use tells whether they are a field, a part of one or several.
#[derive(Clone, Copy, PartialEq)]
pub struct Payload {
    pub base: u32,
    pub offset: usize,
    pub length: usize,
}

/// `(value & mask) ^ xor`
#[derive(Clone, Copy)]
pub struct Bitwise<'a> {
    pub mask: &'a [u8],
    pub xor: &'a [u8],
}

pub struct Lookup<'a> {
    pub key: Vec<Value<'a>>,
    pub set: Set<'a>,
}

pub enum Set<'a> {
    Named(&'a [u8]),
    /// The declaration and the elements of a set that the rule holds.
    Inline(Attrs<'a>, Vec<&'a [u8]>),
}

/// `snat`, `dnat`, `masquerade` or `redirect`.
pub struct Nat<'a> {
    pub verb: &'static str,
    /// One of `NFPROTO_*`, for the first two.
    pub family: Option<u32>,
    /// Each is nothing, one value, or the two ends of a range.
    pub addresses: Vec<Value<'a>>,
    pub ports: Vec<Value<'a>>,
    /// The map that gives the address gives the port too.
    pub maps_port: bool,
    /// Without those that only say which registers are given.
    pub flags: u32,
}

/// An expression's name and attributes.
pub type Raw<'a> = (&'a [u8], Attrs<'a>);

/// Each statement of a rule, with the expressions that it was read from. `raw` holds all of those
/// in `body`.
pub fn statements<'a, 'r>(
    body: &'a [u8],
    raw: &'r [Raw<'a>],
) -> impl Iterator<Item = (Expr<'a>, &'r [Raw<'a>])> {
    let mut reader = Reader { body, registers: Vec::new() };
    raw.chunk_by(continues).map(move |run| (reader.statement(run).unwrap_or(Expr::Unread), run))
}

/// Whether two expressions in a row belong to one statement.
fn continues(first: &Raw<'_>, next: &Raw<'_>) -> bool {
    // `nft` writes a range as two comparisons.
    destination(first).is_some() || first.0 == b"cmp" && next.0 == b"cmp"
}

/// The data register that an expression loads.
fn destination((name, attrs): &Raw<'_>) -> Option<u32> {
    let attribute = match *name {
        b"lookup" => NFTA_LOOKUP_DREG,
        b"bitwise" | b"byteorder" | b"hash" => NFTA_BITWISE_DREG,
        b"socket" => NFTA_SOCKET_DREG,
        // These number their destination register as `meta` does.
        b"meta" | b"payload" | b"immediate" | b"ct" | b"fib" | b"exthdr" | b"numgen" | b"osf"
        | b"rt" | b"xfrm" => NFTA_META_DREG,
        _ => return None,
    };
    attrs.be32(attribute).filter(|&register| register != NFT_REG_VERDICT)
}

/// `None` if there is an attribute other than these, and than empty ones, which are padding.
pub fn only(attrs: &Attrs<'_>, kinds: &[u16]) -> Option<()> {
    attrs.clone().all(|attr| kinds.contains(&attr.kind) || attr.data.is_empty()).then_some(())
}

impl Bitwise<'_> {
    pub fn is_mask(&self) -> bool {
        self.xor.iter().all(|&byte| byte == 0)
    }
}

impl Set<'_> {
    /// Those that the rule holds, by key.
    pub fn elements(&self) -> Vec<Element> {
        match self {
            Self::Named(_) => Vec::new(),
            Self::Inline(declared, bodies) => wire::elements(declared, bodies.iter().copied()),
        }
    }
}

impl<'a> Value<'a> {
    /// What was loaded, and the operation on it if there is one.
    pub fn split(&self) -> (&Self, Option<Bitwise<'a>>) {
        match self {
            Self::Bitwise(value, bitwise) => (value, Some(*bitwise)),
            _ => (self, None),
        }
    }

    /// How many 32-bit registers it fills.
    fn words(&self) -> usize {
        match self {
            Self::Constant(bytes) => bytes.len().div_ceil(4).max(1),
            Self::Payload(payload) => payload.length.div_ceil(4).max(1),
            Self::Bitwise(value, _) => value.words(),
            Self::Other(b"byteorder", _, inputs) => inputs.first().map_or(1, Self::words),
            Self::Ct { key: NFT_CT_PKTS | NFT_CT_BYTES, .. } => 2,
            Self::Meta(NFT_META_IIFNAME | NFT_META_OIFNAME)
            | Self::Meta(NFT_META_BRI_IIFNAME | NFT_META_BRI_OIFNAME)
            | Self::Ct { key: NFT_CT_HELPER | NFT_CT_SRC_IP6 | NFT_CT_DST_IP6, .. }
            | Self::Fib { result: NFT_FIB_RESULT_OIFNAME, .. }
            | Self::Other(b"osf", ..) => 4,
            _ => 1,
        }
    }
}

/// Something of the packet or its connection that an expression reads or sets.
fn place<'a>((name, attrs): &Raw<'a>) -> Option<Value<'a>> {
    Some(match *name {
        b"payload" => Value::Payload(Payload {
            base: attrs.be32(NFTA_PAYLOAD_BASE)?,
            offset: u16::try_from(attrs.be32(NFTA_PAYLOAD_OFFSET)?).ok()?.into(),
            length: u16::try_from(attrs.be32(NFTA_PAYLOAD_LEN)?).ok()?.into(),
        }),
        b"meta" => {
            only(attrs, &[NFTA_META_DREG, NFTA_META_KEY, NFTA_META_SREG])?;
            Value::Meta(attrs.be32(NFTA_META_KEY)?)
        }
        b"ct" => {
            only(attrs, &[NFTA_CT_DREG, NFTA_CT_KEY, NFTA_CT_DIRECTION, NFTA_CT_SREG])?;
            let direction = attrs.get(NFTA_CT_DIRECTION).and_then(|it| it.data.first().copied());
            Value::Ct { key: attrs.be32(NFTA_CT_KEY)?, direction }
        }
        b"fib" => {
            Value::Fib { flags: attrs.be32(NFTA_FIB_FLAGS)?, result: attrs.be32(NFTA_FIB_RESULT)? }
        }
        b"numgen" => Value::Numgen {
            mode: attrs.be32(NFTA_NG_TYPE)?,
            modulus: attrs.be32(NFTA_NG_MODULUS)?,
            offset: attrs.be32(NFTA_NG_OFFSET).unwrap_or(0),
        },
        _ => Value::Other(name, attrs.clone(), Vec::new()),
    })
}

/// A comparison's register, operator and value.
fn comparison<'a>(attrs: &Attrs<'a>) -> Option<(u32, u32, &'a [u8])> {
    Some((attrs.be32(NFTA_CMP_SREG)?, attrs.be32(NFTA_CMP_OP)?, wire::value(attrs, NFTA_CMP_DATA)?))
}

struct Reader<'a> {
    body: &'a [u8],
    /// The values that are yet to be used, by their place in 32-bit words.
    registers: Vec<(usize, Value<'a>)>,
}

impl<'a> Reader<'a> {
    fn statement(&mut self, mut run: &[Raw<'a>]) -> Option<Expr<'a>> {
        self.registers.clear();
        while let [first, rest @ ..] = run
            && let Some(register) = destination(first)
        {
            let value = self.load(first)?;
            self.put(register, value)?;
            run = rest;
        }
        let expr = match run {
            [(b"cmp", low), (b"cmp", high)] => match (comparison(low)?, comparison(high)?) {
                ((register, NFT_CMP_GTE, first), (same, NFT_CMP_LTE, last)) if same == register => {
                    Expr::Range { value: self.take(register)?, first, last, negated: false }
                }
                _ => return None,
            },
            [last] => self.consume(last)?,
            _ => return None,
        };
        self.registers.is_empty().then_some(expr)
    }

    fn load(&mut self, raw @ (name, attrs): &Raw<'a>) -> Option<Value<'a>> {
        Some(match *name {
            b"immediate" => Value::Constant(wire::value(attrs, NFTA_IMMEDIATE_DATA)?),
            b"lookup" => Value::Mapped(self.lookup(attrs)?),
            b"bitwise" => {
                let mask = wire::value(attrs, NFTA_BITWISE_MASK)?;
                let bitwise = Bitwise { mask, xor: wire::value(attrs, NFTA_BITWISE_XOR)? };
                Value::Bitwise(self.take(attrs.be32(NFTA_BITWISE_SREG)?)?.into(), bitwise)
            }
            b"byteorder" | b"hash" => {
                let source = if *name == b"hash" { NFTA_HASH_SREG } else { NFTA_BYTEORDER_SREG };
                Value::Other(name, attrs.clone(), self.key(attrs.be32(source)?)?)
            }
            _ => place(raw)?,
        })
    }

    /// Reads the expression that ends a statement.
    fn consume(&mut self, raw @ (name, attrs): &Raw<'a>) -> Option<Expr<'a>> {
        Some(match *name {
            b"cmp" => {
                let (register, operator, bytes) = comparison(attrs)?;
                Expr::Compare(self.take(register)?, operator, bytes)
            }
            b"range" => Expr::Range {
                value: self.take(attrs.be32(NFTA_RANGE_SREG)?)?,
                first: wire::value(attrs, NFTA_RANGE_FROM_DATA)?,
                last: wire::value(attrs, NFTA_RANGE_TO_DATA)?,
                negated: attrs.be32(NFTA_RANGE_OP)? == NFT_RANGE_NEQ,
            },
            b"lookup" => {
                let lookup = self.lookup(attrs)?;
                match (attrs.get(NFTA_LOOKUP_DREG), attrs.be32(NFTA_LOOKUP_FLAGS).unwrap_or(0)) {
                    (Some(_), 0) => Expr::VerdictMap(lookup),
                    (None, flags @ (0 | NFT_LOOKUP_F_INV)) => {
                        Expr::Member { lookup, negated: flags != 0 }
                    }
                    _ => return None,
                }
            }
            b"immediate" => Expr::Verdict(wire::verdict(attrs, NFTA_IMMEDIATE_DATA)?),
            b"meta" => self.assignment(raw, NFTA_META_SREG)?,
            b"ct" => self.assignment(raw, NFTA_CT_SREG)?,
            b"exthdr" => self.assignment(raw, NFTA_EXTHDR_SREG)?,
            b"payload" => self.assignment(raw, NFTA_PAYLOAD_SREG)?,
            b"nat" | b"masq" | b"redir" => Expr::Nat(self.nat(raw)?),
            b"dynset" => {
                let data = match attrs.be32(NFTA_DYNSET_SREG_DATA) {
                    Some(register) => self.key(register)?,
                    None => Vec::new(),
                };
                let key = self.key(attrs.be32(NFTA_DYNSET_SREG_KEY)?)?;
                let set = self.set(attrs, NFTA_DYNSET_SET_NAME, NFTA_DYNSET_SET_ID)?;
                Expr::Update { lookup: Lookup { key, set }, data, attrs: attrs.clone() }
            }
            _ => Expr::Plain(name, attrs.clone()),
        })
    }

    fn assignment(&mut self, raw @ (_, attrs): &Raw<'a>, source: u16) -> Option<Expr<'a>> {
        let value = self.take(attrs.be32(source)?)?;
        Some(Expr::Assign { target: place(raw)?, value, attrs: attrs.clone() })
    }

    fn lookup(&mut self, attrs: &Attrs<'a>) -> Option<Lookup<'a>> {
        let set = self.set(attrs, NFTA_LOOKUP_SET, NFTA_LOOKUP_SET_ID)?;
        Some(Lookup { key: self.key(attrs.be32(NFTA_LOOKUP_SREG)?)?, set })
    }

    /// The codec numbers a rule's anonymous sets, and stores them after its expressions.
    fn set(&self, attrs: &Attrs<'a>, name: u16, number: u16) -> Option<Set<'a>> {
        let Some(nth) = attrs.be32(number) else { return attrs.text(name).map(Set::Named) };
        let mut rest = Attrs(self.body);
        let declared = rest.by_ref().filter(|attr| attr.kind == INLINE_SET).nth(nth as usize)?;
        let bodies = rest.take_while(|attr| attr.kind == INLINE_ELEMENT).map(|attr| attr.data);
        Some(Set::Inline(declared.nested(), bodies.collect()))
    }

    fn nat(&mut self, (name, attrs): &Raw<'a>) -> Option<Nat<'a>> {
        let (verb, [first_port, last_port, flags]) = match *name {
            b"masq" => {
                ("masquerade", [NFTA_MASQ_REG_PROTO_MIN, NFTA_MASQ_REG_PROTO_MAX, NFTA_MASQ_FLAGS])
            }
            b"redir" => {
                ("redirect", [NFTA_REDIR_REG_PROTO_MIN, NFTA_REDIR_REG_PROTO_MAX, NFTA_REDIR_FLAGS])
            }
            _ => (
                if attrs.be32(NFTA_NAT_TYPE)? == NFT_NAT_DNAT { "dnat" } else { "snat" },
                [NFTA_NAT_REG_PROTO_MIN, NFTA_NAT_REG_PROTO_MAX, NFTA_NAT_FLAGS],
            ),
        };
        let implied = NF_NAT_RANGE_MAP_IPS | NF_NAT_RANGE_PROTO_SPECIFIED;
        let flags = attrs.be32(flags).unwrap_or(0) & !implied;
        let (mut family, mut addresses) = (None, Vec::new());
        if *name == b"nat" {
            family = Some(attrs.be32(NFTA_NAT_FAMILY)?);
            addresses = self.bounds(attrs, NFTA_NAT_REG_ADDR_MIN, NFTA_NAT_REG_ADDR_MAX)?;
        }
        let ports = self.bounds(attrs, first_port, last_port);
        let maps_port = ports.is_none();
        if maps_port {
            // The port is in the register after the address, which the map has filled too.
            let [Value::Mapped(_)] = addresses[..] else { return None };
            let words = if family == Some(libc::NFPROTO_IPV6.cast_unsigned()) { 4 } else { 1 };
            let (port, last) = (attrs.be32(first_port)?, attrs.be32(last_port));
            let is_next = word(port)? == word(attrs.be32(NFTA_NAT_REG_ADDR_MIN)?)? + words;
            (is_next && last.is_none_or(|last| last == port)).then_some(())?;
        }
        Some(Nat { verb, family, addresses, ports: ports.unwrap_or_default(), maps_port, flags })
    }

    /// The values in the registers that two attributes name, if they do.
    fn bounds(&mut self, attrs: &Attrs<'a>, first: u16, last: u16) -> Option<Vec<Value<'a>>> {
        let first = attrs.be32(first);
        let last = attrs.be32(last).filter(|&last| Some(last) != first);
        first.into_iter().chain(last).map(|register| self.take(register)).collect()
    }

    /// `None` if it overwrites a value that has not been used.
    fn put(&mut self, register: u32, value: Value<'a>) -> Option<()> {
        let (at, words) = (word(register)?, value.words());
        let mut held = self.registers.iter();
        if held.any(|(place, other)| at < place + other.words() && *place < at + words) {
            return None;
        }
        self.registers.push((at, value));
        Some(())
    }

    fn take(&mut self, register: u32) -> Option<Value<'a>> {
        self.take_at(word(register)?)
    }

    fn take_at(&mut self, at: usize) -> Option<Value<'a>> {
        let index = self.registers.iter().position(|(place, _)| *place == at)?;
        Some(self.registers.remove(index).1)
    }

    /// The values that lie end to end from `register` on.
    fn key(&mut self, register: u32) -> Option<Vec<Value<'a>>> {
        let (mut at, mut values) = (word(register)?, Vec::new());
        while let Some(value) = self.take_at(at) {
            at += value.words();
            values.push(value);
        }
        (!values.is_empty()).then_some(values)
    }
}
