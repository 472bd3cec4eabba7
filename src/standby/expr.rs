//! Writes native nf_tables expressions, in forms that `nft` can print and load again.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::key::Family;
use crate::model::object::Item;
use crate::rules::ir::{self, Condition, Side, Test};
use crate::rules::nft::wire::datatype;
use crate::wire::address::octets;
use crate::wire::netlink::attr::Put;
use crate::wire::nftables::uapi::*;

/// Where each value is loaded. A key of several parts goes on into the next registers.
const REGISTER: u32 = NFT_REG32_00;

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

/// Whether `Builder` can write this condition.
pub fn can_test(condition: &Condition) -> bool {
    match &condition.test {
        Test::Address(..) | Test::Protocol(_) | Test::Port(..) | Test::Mark { .. } => true,
        // A backslash may be an escape, which stands for some other byte.
        Test::Interface { name, .. } => {
            (1..libc::IFNAMSIZ).contains(&name.len()) && name.is_ascii() && !name.contains('\\')
        }
        Test::AddressType(_, types) => types.is_power_of_two(),
        Test::State(states) => states & (ir::STATE_SNAT | ir::STATE_DNAT) == 0,
        _ => false,
    }
}

/// Spreads conditions over rules that each test one network or port range, which needs no
/// anonymous set. `None` if that takes more than `max`.
pub fn alternatives(conditions: &[Condition], max: usize) -> Option<Vec<Vec<Condition>>> {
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
        } else if rules.len() * singles.len() > max {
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
    (rules.len() <= max).then_some(rules)
}

fn address_offset(family: Family, side: Side) -> u32 {
    match (family, side) {
        (Family::Ipv6, Side::Source) => IPV6_SADDR,
        (Family::Ipv6, Side::Destination) => IPV6_DADDR,
        (_, Side::Source) => IPV4_SADDR,
        (_, Side::Destination) => IPV4_DADDR,
    }
}

/// Writes an attribute that holds plain bytes.
pub fn put_value(out: &mut Vec<u8>, kind: u16, bytes: &[u8]) {
    out.nest(kind, |out| out.put(NFTA_DATA_VALUE, bytes));
}

/// Writes an attribute that holds a verdict, with its chain if it is a jump.
pub fn put_verdict(out: &mut Vec<u8>, kind: u16, code: i32, chain: Option<&[u8]>) {
    out.nest(kind, |out| {
        out.nest(NFTA_DATA_VERDICT, |out| {
            out.put_be32(NFTA_VERDICT_CODE, code.cast_unsigned());
            if let Some(chain) = chain {
                out.put_text(NFTA_VERDICT_CHAIN, chain);
            }
        });
    });
}

/// A rule under construction.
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
        body.nest(NFTA_RULE_EXPRESSIONS, |body| body.extend_from_slice(&self.out));
        Item::rule(0, &body)
    }

    fn add(mut self, name: &str, fields: &[(u16, u32)], rest: impl FnOnce(&mut Vec<u8>)) -> Self {
        self.out.nest(NFTA_LIST_ELEM, |out| {
            out.put_text(NFTA_EXPR_NAME, name.as_bytes());
            out.nest(NFTA_EXPR_DATA, |out| {
                fields.iter().for_each(|&(kind, number)| out.put_be32(kind, number));
                rest(out);
            });
        });
        self
    }

    fn plain(self, name: &str, fields: &[(u16, u32)]) -> Self {
        self.add(name, fields, |_| {})
    }

    fn meta(self, key: u32, register: u32) -> Self {
        self.plain("meta", &[(NFTA_META_DREG, register), (NFTA_META_KEY, key)])
    }

    fn set_meta(self, key: u32) -> Self {
        self.plain("meta", &[(NFTA_META_KEY, key), (NFTA_META_SREG, REGISTER)])
    }

    fn ct(self, key: u32) -> Self {
        self.plain("ct", &[(NFTA_CT_DREG, REGISTER), (NFTA_CT_KEY, key)])
    }

    fn original(self, key: u32, register: u32) -> Self {
        self.add("ct", &[(NFTA_CT_DREG, register), (NFTA_CT_KEY, key)], |out| {
            out.put(NFTA_CT_DIRECTION, &[IP_CT_DIR_ORIGINAL]);
        })
    }

    fn load(self, part: Part, register: u32) -> Self {
        let (_, length) = part.datatype(self.family);
        let (header, offset) = match part {
            Part::Protocol => return self.meta(NFT_META_L4PROTO, register),
            Part::Slot => return self.meta(NFT_META_PRIORITY, register),
            Part::OriginalAddress if length == 4 => return self.original(NFT_CT_DST_IP, register),
            Part::OriginalAddress => return self.original(NFT_CT_DST_IP6, register),
            Part::OriginalPort => return self.original(NFT_CT_PROTO_DST, register),
            Part::Address(side) => (NFT_PAYLOAD_NETWORK_HEADER, address_offset(self.family, side)),
            Part::Port(Side::Source) => (NFT_PAYLOAD_TRANSPORT_HEADER, TH_SPORT),
            Part::Port(Side::Destination) => (NFT_PAYLOAD_TRANSPORT_HEADER, TH_DPORT),
        };
        let fields = [
            (NFTA_PAYLOAD_DREG, register),
            (NFTA_PAYLOAD_BASE, header),
            (NFTA_PAYLOAD_OFFSET, offset),
            (NFTA_PAYLOAD_LEN, length),
        ];
        self.plain("payload", &fields)
    }

    fn bitwise(self, mask: &[u8], xor: &[u8]) -> Self {
        let fields = [
            (NFTA_BITWISE_SREG, REGISTER),
            (NFTA_BITWISE_DREG, REGISTER),
            (NFTA_BITWISE_LEN, mask.len() as u32),
        ];
        self.add("bitwise", &fields, |out| {
            put_value(out, NFTA_BITWISE_MASK, mask);
            put_value(out, NFTA_BITWISE_XOR, xor);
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
        let operator = if negated { NFT_CMP_NEQ } else { NFT_CMP_EQ };
        let fields = [(NFTA_CMP_SREG, REGISTER), (NFTA_CMP_OP, operator)];
        self.add("cmp", &fields, |out| put_value(out, NFTA_CMP_DATA, bytes))
    }

    pub fn test(self, condition: &Condition) -> Self {
        let negated = condition.negated;
        match &condition.test {
            Test::Address(side, nets) => nets.iter().fold(self, |rule, net: &IpNet| {
                let loaded = rule.load(Part::Address(*side), REGISTER);
                loaded.mask(&octets(net.netmask())).compare(&octets(net.network()), negated)
            }),
            Test::Port(side, ranges) => ranges.iter().fold(self, |rule, (low, high)| {
                let loaded = rule.load(Part::Port(*side), REGISTER);
                if low == high {
                    return loaded.compare(&low.to_be_bytes(), negated);
                }
                let op = if negated { NFT_RANGE_NEQ } else { NFT_RANGE_EQ };
                loaded.add("range", &[(NFTA_RANGE_SREG, REGISTER), (NFTA_RANGE_OP, op)], |out| {
                    put_value(out, NFTA_RANGE_FROM_DATA, &low.to_be_bytes());
                    put_value(out, NFTA_RANGE_TO_DATA, &high.to_be_bytes());
                })
            }),
            Test::Protocol(number) => {
                self.load(Part::Protocol, REGISTER).compare(&[*number], negated)
            }
            Test::Interface { side, name, prefix } => {
                let mut name = name.as_bytes().to_vec();
                name.resize(if *prefix { name.len() } else { libc::IFNAMSIZ }, 0);
                let key = if *side == Side::Source { NFT_META_IIFNAME } else { NFT_META_OIFNAME };
                self.meta(key, REGISTER).compare(&name, negated)
            }
            Test::Mark { value, mask } => {
                let loaded = self.meta(NFT_META_MARK, REGISTER);
                loaded.mask(&mask.to_ne_bytes()).compare(&value.to_ne_bytes(), negated)
            }
            Test::AddressType(side, types) => {
                let flags = if *side == Side::Source { NFTA_FIB_F_SADDR } else { NFTA_FIB_F_DADDR };
                let fields = [
                    (NFTA_FIB_DREG, REGISTER),
                    (NFTA_FIB_RESULT, NFT_FIB_RESULT_ADDRTYPE),
                    (NFTA_FIB_FLAGS, flags),
                ];
                self.plain("fib", &fields).compare(&types.trailing_zeros().to_ne_bytes(), negated)
            }
            Test::State(states) => {
                let bits = u32::from(states & 0xf | (states & ir::STATE_UNTRACKED) >> 2);
                let loaded = self.ct(NFT_CT_STATE);
                loaded.mask(&bits.to_ne_bytes()).compare(&[0; 4], !negated)
            }
            // The kernel refuses a nameless expression, so a slip here cannot widen a rule.
            _ => self.plain("", &[]),
        }
    }

    pub fn verdict(self, code: i32) -> Self {
        let fields = [(NFTA_IMMEDIATE_DREG, NFT_REG_VERDICT)];
        self.add("immediate", &fields, |out| put_verdict(out, NFTA_IMMEDIATE_DATA, code, None))
    }

    pub fn jump(self, chain: &str) -> Self {
        self.add("immediate", &[(NFTA_IMMEDIATE_DREG, NFT_REG_VERDICT)], |out| {
            put_verdict(out, NFTA_IMMEDIATE_DATA, NFT_JUMP, Some(chain.as_bytes()));
        })
    }

    /// With port unreachable, as kube-proxy does.
    pub fn reject(self) -> Self {
        let code =
            if self.family == Family::Ipv6 { ICMPV6_PORT_UNREACH } else { ICMP_PORT_UNREACH };
        let fields = [(NFTA_REJECT_TYPE, NFT_REJECT_ICMP_UNREACH)];
        self.add("reject", &fields, |out| out.put(NFTA_REJECT_ICMP_CODE, &[code]))
    }

    /// `mark = (mark & keep) ^ flip`
    pub fn mark(self, keep: u32, flip: u32) -> Self {
        let loaded = self.meta(NFT_META_MARK, REGISTER);
        loaded.bitwise(&keep.to_ne_bytes(), &flip.to_ne_bytes()).set_meta(NFT_META_MARK)
    }

    pub fn masquerade(self, flags: u32) -> Self {
        self.add("masq", &[], |out| {
            if flags != 0 {
                out.put_be32(NFTA_MASQ_FLAGS, flags);
            }
        })
    }

    /// Picks a slot at random, or by the client's address.
    pub fn draw(self, first: u32, count: u32, sticky: bool) -> Self {
        const SEED: u32 = 0x6e66;
        let (_, length) = Part::Address(Side::Source).datatype(self.family);
        let drawn = if sticky {
            let fields = [
                (NFTA_HASH_SREG, REGISTER),
                (NFTA_HASH_DREG, REGISTER),
                (NFTA_HASH_LEN, length),
                (NFTA_HASH_MODULUS, count),
                (NFTA_HASH_SEED, SEED),
                (NFTA_HASH_OFFSET, first),
            ];
            self.load(Part::Address(Side::Source), REGISTER).plain("hash", &fields)
        } else {
            let fields = [
                (NFTA_NG_DREG, REGISTER),
                (NFTA_NG_MODULUS, count),
                (NFTA_NG_TYPE, NFT_NG_RANDOM),
                (NFTA_NG_OFFSET, first),
            ];
            self.plain("numgen", &fields)
        };
        drawn.set_meta(NFT_META_PRIORITY)
    }

    pub fn slot(self, slot: u32) -> Self {
        self.constant(REGISTER, &slot.to_ne_bytes()).set_meta(NFT_META_PRIORITY)
    }

    fn constant(self, register: u32, bytes: &[u8]) -> Self {
        self.add("immediate", &[(NFTA_IMMEDIATE_DREG, register)], |out| {
            put_value(out, NFTA_IMMEDIATE_DATA, bytes);
        })
    }

    /// `ct status dnat`
    pub fn if_translated(self) -> Self {
        self.ct(NFT_CT_STATUS).mask(&IPS_DST_NAT.to_ne_bytes()).compare(&[0; 4], true)
    }

    fn load_key(mut self, key: &[Part]) -> Self {
        let mut register = REGISTER;
        for part in key {
            let (_, length) = part.datatype(self.family);
            self = self.load(*part, register);
            register += length.div_ceil(4);
        }
        self
    }

    fn look_up(self, map: &str, key: &[Part], into: u32) -> Self {
        let registers = [(NFTA_LOOKUP_SREG, REGISTER), (NFTA_LOOKUP_DREG, into)];
        self.load_key(key)
            .add("lookup", &registers, |out| out.put_text(NFTA_LOOKUP_SET, map.as_bytes()))
    }

    pub fn if_in(self, set: &str, key: &[Part]) -> Self {
        self.load_key(key).add("lookup", &[(NFTA_LOOKUP_SREG, REGISTER)], |out| {
            out.put_text(NFTA_LOOKUP_SET, set.as_bytes());
        })
    }

    /// `meta mark & 0 != @set`, the same test for every packet.
    pub fn unless_zero_in(self, set: &str) -> Self {
        let fields = [(NFTA_LOOKUP_SREG, REGISTER), (NFTA_LOOKUP_FLAGS, NFT_LOOKUP_F_INV)];
        let zero = self.meta(NFT_META_MARK, REGISTER).mask(&[0; 4]);
        zero.add("lookup", &fields, |out| out.put_text(NFTA_LOOKUP_SET, set.as_bytes()))
    }

    fn dynset(self, operation: u32, set: &str, key: &[Part]) -> Self {
        let fields = [(NFTA_DYNSET_OP, operation), (NFTA_DYNSET_SREG_KEY, REGISTER)];
        self.load_key(key)
            .add("dynset", &fields, |out| out.put_text(NFTA_DYNSET_SET_NAME, set.as_bytes()))
    }

    /// Adds to a dynamic set, or renews the element's timeout.
    pub fn update(self, set: &str, key: &[Part]) -> Self {
        self.dynset(NFT_DYNSET_OP_UPDATE, set, key)
    }

    pub fn delete(self, set: &str, key: &[Part]) -> Self {
        self.dynset(NFT_DYNSET_OP_DELETE, set, key)
    }

    pub fn verdict_from(self, map: &str, key: &[Part]) -> Self {
        self.look_up(map, key, NFT_REG_VERDICT)
    }

    pub fn dnat_from(self, map: &str, key: &[Part]) -> Self {
        self.look_up(map, key, REGISTER).translate(true, 0)
    }

    pub fn dnat(self, address: IpAddr, port: Option<u16>, flags: u32) -> Self {
        let port_register = self.port_register();
        let loaded = self.constant(REGISTER, &octets(address));
        match port {
            Some(port) => {
                loaded.constant(port_register, &port.to_be_bytes()).translate(true, flags)
            }
            None => loaded.translate(false, flags),
        }
    }

    /// The register after an address.
    fn port_register(&self) -> u32 {
        REGISTER + if self.family == Family::Ipv6 { 4 } else { 1 }
    }

    /// To the address, and perhaps the port, that the registers hold.
    fn translate(self, has_port: bool, flags: u32) -> Self {
        let family =
            if self.family == Family::Ipv6 { libc::NFPROTO_IPV6 } else { libc::NFPROTO_IPV4 };
        let mut fields = vec![
            (NFTA_NAT_TYPE, NFT_NAT_DNAT),
            (NFTA_NAT_FAMILY, family as u32),
            (NFTA_NAT_REG_ADDR_MIN, REGISTER),
        ];
        fields.extend(has_port.then_some((NFTA_NAT_REG_PROTO_MIN, self.port_register())));
        fields.extend((flags != 0).then_some((NFTA_NAT_FLAGS, flags)));
        self.plain("nat", &fields)
    }
}
