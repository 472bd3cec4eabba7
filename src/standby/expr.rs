//! Writes native nf_tables expressions, in forms that `nft` can print and load again.

use ipnet::IpNet;

use crate::model::key::Family;
use crate::model::object::Item;
use crate::rules::ir::{self, Condition, Side, Test};
use crate::rules::nft::wire::{self, datatype, meta};
use crate::rules::sets::octets;
use crate::wire::netlink::attr::Put;

const FIRST_REGISTER: u32 = 8;
const VERDICT_REGISTER: u32 = 0;
const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const NFTA_CT_DIRECTION: u16 = 3;
const NFT_CT_STATUS: u32 = 2;
const NFT_CT_PROTO_DST: u32 = 12;
const NFT_CT_DST_IP: u32 = 20;
const NFT_CT_DST_IP6: u32 = 22;
const IP_CT_DIR_ORIGINAL: u8 = 0;
const IPS_DST_NAT: u32 = 1 << 5;
const NFTA_IMMEDIATE_DREG: u16 = 1;
const NFTA_IMMEDIATE_DATA: u16 = 2;
const NFTA_LOOKUP_SET: u16 = 1;
const NFTA_LOOKUP_SREG: u16 = 2;
const NFTA_LOOKUP_DREG: u16 = 3;
const NFTA_DYNSET_SET_NAME: u16 = 1;
const NFTA_DYNSET_OP: u16 = 3;
const NFTA_DYNSET_SREG_KEY: u16 = 4;
const NFT_DYNSET_OP_UPDATE: u32 = 1;
const NFT_DYNSET_OP_DELETE: u32 = 2;

/// A part of a key or of a map's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Address(Side),
    Protocol,
    Port(Side),
    /// The address that the client asked for, before any translation.
    OriginalAddress,
    OriginalPort,
    /// The endpoint drawn for this connection. It passes from rule to rule in the first packet's
    /// priority: a bare number in a key needs notes that crash some releases of `nft`.
    Slot,
}

impl Part {
    /// Its type's number and its length.
    pub fn datatype(self, family: Family) -> (u32, u32) {
        match self {
            Self::Address(_) | Self::OriginalAddress if family == Family::Ipv6 => {
                (datatype::IPV6, 16)
            }
            Self::Address(_) | Self::OriginalAddress => (datatype::IPV4, 4),
            Self::Protocol => (datatype::PROTOCOL, 1),
            Self::Port(_) | Self::OriginalPort => (datatype::PORT, 2),
            Self::Slot => (datatype::CLASS, 4),
        }
    }
}

pub fn can_test(condition: &Condition) -> bool {
    match &condition.test {
        Test::Address(..) | Test::Protocol(_) | Test::Port(..) | Test::Mark { .. } => true,
        // A backslash may be an escape, which stands for some other byte.
        Test::Interface { name, .. } => {
            (1..16).contains(&name.len()) && name.is_ascii() && !name.contains('\\')
        }
        Test::AddressType(_, types) => types.is_power_of_two(),
        Test::State(states) => states & (ir::STATE_SNAT | ir::STATE_DNAT) == 0,
        _ => false,
    }
}

/// Spreads conditions over rules that each test one network or port range, which needs no
/// anonymous set. `None` if that takes more than `most`.
pub fn alternatives(conditions: &[Condition], most: usize) -> Option<Vec<Vec<Condition>>> {
    let mut rules = vec![Vec::new()];
    for Condition { test, negated } in conditions {
        let singles: Vec<_> = match test {
            Test::Address(side, nets) => {
                nets.iter().map(|net| Test::Address(*side, vec![*net])).collect()
            }
            Test::Port(side, all) => {
                all.iter().map(|range| Test::Port(*side, vec![*range])).collect()
            }
            _ => vec![test.clone()],
        };
        let singles: Vec<_> =
            singles.into_iter().map(|test| Condition { test, negated: *negated }).collect();
        if *negated {
            rules.iter_mut().for_each(|rule: &mut Vec<_>| rule.extend_from_slice(&singles));
        } else if rules.len() * singles.len() > most {
            return None;
        } else {
            let with = |rule: &Vec<_>, single: &Condition| {
                [&rule[..], std::slice::from_ref(single)].concat()
            };
            rules = rules
                .iter()
                .flat_map(|rule| singles.iter().map(move |it| with(rule, it)))
                .collect();
        }
    }
    (rules.len() <= most).then_some(rules)
}

pub fn put_value(out: &mut Vec<u8>, kind: u16, bytes: &[u8]) {
    out.nest(kind, |out| out.put(wire::DATA_VALUE, bytes));
}

pub fn put_verdict(out: &mut Vec<u8>, kind: u16, code: i32, chain: Option<&[u8]>) {
    out.nest(kind, |out| {
        out.nest(wire::DATA_VERDICT, |out| {
            out.put_be32(1, code.cast_unsigned());
            chain.into_iter().for_each(|chain| out.put_text(2, chain));
        });
    });
}

/// A rule under construction. Attribute numbers are those of `linux/netfilter/nf_tables.h`.
#[derive(Clone)]
pub struct Builder {
    family: Family,
    out: Vec<u8>,
}

impl Builder {
    /// Starts with conditions that `can_test` allows and `alternatives` has spread.
    pub fn when(family: Family, conditions: &[Condition]) -> Self {
        conditions.iter().fold(Self { family, out: Vec::new() }, Self::test)
    }

    pub fn item(self) -> Item {
        let mut body = Vec::new();
        body.nest(wire::RULE_EXPRESSIONS, |body| body.extend_from_slice(&self.out));
        Item::rule(0, &body)
    }

    fn add(mut self, name: &str, numbers: &[(u16, u32)], rest: impl FnOnce(&mut Vec<u8>)) -> Self {
        self.out.nest(wire::LIST_ELEMENT, |out| {
            out.put_text(wire::EXPRESSION_NAME, name.as_bytes());
            out.nest(wire::EXPRESSION_DATA, |out| {
                numbers.iter().for_each(|&(kind, number)| out.put_be32(kind, number));
                rest(out);
            });
        });
        self
    }

    fn plain(self, name: &str, numbers: &[(u16, u32)]) -> Self {
        self.add(name, numbers, |_| {})
    }

    fn meta(self, key: u32, register: u32) -> Self {
        self.plain("meta", &[(1, register), (2, key)])
    }

    fn set_meta(self, key: u32) -> Self {
        self.plain("meta", &[(2, key), (3, FIRST_REGISTER)])
    }

    fn original(self, key: u32, register: u32) -> Self {
        self.add("ct", &[(NFTA_CT_DREG, register), (NFTA_CT_KEY, key)], |out| {
            out.put(NFTA_CT_DIRECTION, &[IP_CT_DIR_ORIGINAL]);
        })
    }

    fn load(self, part: Part, register: u32) -> Self {
        let (_, length) = part.datatype(self.family);
        let (header, offset) = match part {
            Part::Protocol => return self.meta(meta::PROTOCOL, register),
            Part::Slot => return self.meta(meta::PRIORITY, register),
            Part::OriginalAddress if length == 4 => return self.original(NFT_CT_DST_IP, register),
            Part::OriginalAddress => return self.original(NFT_CT_DST_IP6, register),
            Part::OriginalPort => return self.original(NFT_CT_PROTO_DST, register),
            Part::Address(side) => (1, if length == 4 { 12 } else { 8 } + side as u32 * length),
            Part::Port(side) => (2, side as u32 * length),
        };
        self.plain("payload", &[(1, register), (2, header), (3, offset), (4, length)])
    }

    fn bitwise(self, mask: &[u8], xor: &[u8]) -> Self {
        let numbers = [(1, FIRST_REGISTER), (2, FIRST_REGISTER), (3, mask.len() as u32)];
        self.add("bitwise", &numbers, |out| {
            put_value(out, 4, mask);
            put_value(out, 5, xor);
        })
    }

    fn mask(self, mask: &[u8]) -> Self {
        if mask.iter().all(|&byte| byte == 0xff) {
            self
        } else {
            self.bitwise(mask, &vec![0; mask.len()])
        }
    }

    fn compare(self, bytes: &[u8], negated: bool) -> Self {
        self.add("cmp", &[(1, FIRST_REGISTER), (2, negated.into())], |out| put_value(out, 3, bytes))
    }

    fn test(self, condition: &Condition) -> Self {
        let negated = condition.negated;
        match &condition.test {
            Test::Address(side, nets) => nets.iter().fold(self, |rule, net: &IpNet| {
                let loaded = rule.load(Part::Address(*side), FIRST_REGISTER);
                loaded.mask(&octets(net.netmask())).compare(&octets(net.network()), negated)
            }),
            Test::Port(side, ranges) => ranges.iter().fold(self, |rule, (low, high)| {
                let loaded = rule.load(Part::Port(*side), FIRST_REGISTER);
                if low == high {
                    return loaded.compare(&low.to_be_bytes(), negated);
                }
                loaded.add("range", &[(1, FIRST_REGISTER), (2, negated.into())], |out| {
                    put_value(out, 3, &low.to_be_bytes());
                    put_value(out, 4, &high.to_be_bytes());
                })
            }),
            Test::Protocol(number) => {
                self.load(Part::Protocol, FIRST_REGISTER).compare(&[*number], negated)
            }
            Test::Interface { side, name, prefix } => {
                let mut name = name.as_bytes().to_vec();
                name.resize(if *prefix { name.len() } else { 16 }, 0);
                self.meta(meta::IN_NAME + *side as u32, FIRST_REGISTER).compare(&name, negated)
            }
            Test::Mark { value, mask } => {
                let loaded = self.meta(meta::MARK, FIRST_REGISTER);
                loaded.mask(&mask.to_ne_bytes()).compare(&value.to_ne_bytes(), negated)
            }
            Test::AddressType(side, types) => {
                let loaded =
                    self.plain("fib", &[(1, FIRST_REGISTER), (2, 3), (3, 1 << *side as u32)]);
                loaded.compare(&types.trailing_zeros().to_ne_bytes(), negated)
            }
            Test::State(states) => {
                let bits = u32::from(states & 0xf | (states & ir::STATE_UNTRACKED) >> 2);
                let loaded = self.plain("ct", &[(1, FIRST_REGISTER), (2, 0)]);
                loaded.mask(&bits.to_ne_bytes()).compare(&[0; 4], !negated)
            }
            // The kernel refuses a nameless expression, so a slip here cannot widen a rule.
            _ => self.plain("", &[]),
        }
    }

    pub fn verdict(self, code: i32) -> Self {
        self.add("immediate", &[(1, VERDICT_REGISTER)], |out| put_verdict(out, 2, code, None))
    }

    /// With port unreachable, as kube-proxy does.
    pub fn reject(self) -> Self {
        let code = if self.family == Family::Ipv6 { 4 } else { 3 };
        self.add("reject", &[(1, 0)], |out| out.put(2, &[code]))
    }

    /// `mark = (mark & keep) ^ flip`
    pub fn mark(self, keep: u32, flip: u32) -> Self {
        let loaded = self.meta(meta::MARK, FIRST_REGISTER);
        loaded.bitwise(&keep.to_ne_bytes(), &flip.to_ne_bytes()).set_meta(meta::MARK)
    }

    pub fn masquerade(self, flags: u32) -> Self {
        self.add("masq", &[], |out| {
            if flags != 0 {
                out.put_be32(1, flags);
            }
        })
    }

    /// Picks a slot at random, or by the client's address.
    pub fn draw(self, first: u32, count: u32, sticky: bool) -> Self {
        const SEED: u32 = 0x6e66;
        let (_, length) = Part::Address(Side::Source).datatype(self.family);
        let drawn = if sticky {
            let registers = [(1, FIRST_REGISTER), (2, FIRST_REGISTER)];
            let numbers =
                [&registers[..], &[(3, length), (4, count), (5, SEED), (6, first)]].concat();
            self.load(Part::Address(Side::Source), FIRST_REGISTER).plain("hash", &numbers)
        } else {
            self.plain("numgen", &[(1, FIRST_REGISTER), (2, count), (3, 1), (4, first)])
        };
        drawn.set_meta(meta::PRIORITY)
    }

    pub fn slot(self, slot: u32) -> Self {
        let loaded = self.add("immediate", &[(NFTA_IMMEDIATE_DREG, FIRST_REGISTER)], |out| {
            put_value(out, NFTA_IMMEDIATE_DATA, &slot.to_ne_bytes());
        });
        loaded.set_meta(meta::PRIORITY)
    }

    /// `ct status dnat`
    pub fn if_translated(self) -> Self {
        let loaded =
            self.plain("ct", &[(NFTA_CT_DREG, FIRST_REGISTER), (NFTA_CT_KEY, NFT_CT_STATUS)]);
        loaded.mask(&IPS_DST_NAT.to_ne_bytes()).compare(&[0; 4], true)
    }

    fn load_key(mut self, key: &[Part]) -> Self {
        let mut register = FIRST_REGISTER;
        for part in key {
            let (_, length) = part.datatype(self.family);
            self = self.load(*part, register);
            register += length.div_ceil(4);
        }
        self
    }

    fn look_up(self, map: &str, key: &[Part], into: u32) -> Self {
        let registers = [(NFTA_LOOKUP_SREG, FIRST_REGISTER), (NFTA_LOOKUP_DREG, into)];
        self.load_key(key)
            .add("lookup", &registers, |out| out.put_text(NFTA_LOOKUP_SET, map.as_bytes()))
    }

    pub fn if_in(self, set: &str, key: &[Part]) -> Self {
        self.load_key(key).add("lookup", &[(NFTA_LOOKUP_SREG, FIRST_REGISTER)], |out| {
            out.put_text(NFTA_LOOKUP_SET, set.as_bytes());
        })
    }

    fn dynset(self, operation: u32, set: &str, key: &[Part]) -> Self {
        let numbers = [(NFTA_DYNSET_OP, operation), (NFTA_DYNSET_SREG_KEY, FIRST_REGISTER)];
        self.load_key(key)
            .add("dynset", &numbers, |out| out.put_text(NFTA_DYNSET_SET_NAME, set.as_bytes()))
    }

    /// Adds to a dynamic set, or renews the element's timeout.
    pub fn update(self, set: &str, key: &[Part]) -> Self {
        self.dynset(NFT_DYNSET_OP_UPDATE, set, key)
    }

    pub fn delete(self, set: &str, key: &[Part]) -> Self {
        self.dynset(NFT_DYNSET_OP_DELETE, set, key)
    }

    pub fn verdict_from(self, map: &str, key: &[Part]) -> Self {
        self.look_up(map, key, VERDICT_REGISTER)
    }

    pub fn dnat_from(self, map: &str, key: &[Part]) -> Self {
        let (family, words) = match self.family {
            Family::Ipv6 => (libc::NFPROTO_IPV6, 4),
            _ => (libc::NFPROTO_IPV4, 1),
        };
        let numbers =
            [(1, 1), (2, family as u32), (3, FIRST_REGISTER), (5, FIRST_REGISTER + words)];
        self.look_up(map, key, FIRST_REGISTER).plain("nat", &numbers)
    }
}
