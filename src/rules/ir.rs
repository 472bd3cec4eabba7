//! One reading of a rule, whichever back end holds it. All text in here is printable.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::key::{Family, Key, Kind, Name, Scope};
pub use crate::wire::address::ip as address;

/// A rule's steps in order. The first test that fails ends the rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub steps: Vec<Step>,
}

/// One match or action of a rule, in the order in which the kernel evaluates them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    If(Condition),
    Do(Action),
    Comment(String),
    /// `-m NAME`: the tests that follow are this xtables match's.
    Module(String),
    /// Changes no packet's verdict, such as a counter. It is kept as its tool prints it.
    Remark(String),
}

impl Step {
    pub fn test(test: Test, negated: bool) -> Self {
        Self::If(Condition { test, negated })
    }
}

/// A test, or its negation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    pub test: Test,
    pub negated: bool,
}

/// For an interface, `Source` is the one that the packet came in by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Source,
    Destination,
}

/// `RTN_LOCAL`, as a bit of `Test::AddressType`.
pub const LOCAL: u16 = 1 << 2;
/// What `Test::Chance` is a fraction of.
pub const CERTAIN: u32 = 1 << 31;

/// Connection states by their xtables bits, in the order that iptables prints them.
pub const STATES: [(u16, &str); 7] = [
    (STATE_INVALID, "INVALID"),
    (STATE_NEW, "NEW"),
    (4, "RELATED"),
    (2, "ESTABLISHED"),
    (STATE_UNTRACKED, "UNTRACKED"),
    (STATE_SNAT, "SNAT"),
    (STATE_DNAT, "DNAT"),
];
/// Also that of a packet that conntrack has yet to see.
pub const STATE_INVALID: u16 = 1;
pub const STATE_NEW: u16 = 8;
pub const STATE_SNAT: u16 = 1 << 6;
pub const STATE_DNAT: u16 = 1 << 7;
pub const STATE_UNTRACKED: u16 = 1 << 8;

/// What a match asks of a packet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    /// In any of these networks.
    Address(Side, Vec<IpNet>),
    Protocol(u8),
    /// In any of these inclusive ranges.
    Port(Side, Vec<(u16, u16)>),
    /// With `prefix`, any name that starts so.
    Interface {
        side: Side,
        name: String,
        prefix: bool,
    },
    /// By the link's index, as in `iif`.
    Link(Side, u32),
    /// `meta nfproto`, in a table for both IP families.
    Family(Family),
    Mark {
        value: u32,
        mask: u32,
    },
    /// The connection's mark.
    CtMark {
        value: u32,
        mask: u32,
    },
    TcpFlags {
        value: u8,
        mask: u8,
    },
    /// All the tests of an xtables match that is printed by name alone.
    All(String, Vec<Condition>),
    /// Bit N stands for route type N.
    AddressType(Side, u16),
    /// In any of these `STATES`.
    State(u16),
    /// True at random, this many times in `CERTAIN`.
    Chance(u32),
    /// The client is on an xtables `recent` list; `options` as iptables prints them.
    Recent {
        seconds: u32,
        options: String,
    },
    Member(Lookup),
    /// A rule holds only the set's number. `sides` is as in `dst,dst,src`.
    Ipset {
        index: u16,
        sides: String,
    },
    /// Understood well enough to print, as here, but not to follow.
    Other(String),
    /// Only its name is known.
    Unknown(String),
}

/// What a rule does to a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Verdict(Verdict),
    VerdictMap(Lookup),
    /// `mark = (mark & keep) ^ flip`
    Mark {
        keep: u32,
        flip: u32,
    },
    /// `to = (to & keep) ^ (from & take) ^ flip`, where `to` is the connection's mark and `from`
    /// the packet's, or with `restores` the other way round.
    CtMark {
        restores: bool,
        keep: u32,
        take: u32,
        flip: u32,
    },
    Dnat {
        address: IpAddr,
        port: Option<u16>,
        flags: u32,
    },
    /// To the address and port that a map gives.
    DnatMap(Lookup),
    Masquerade {
        flags: u32,
    },
    /// With the answer's name in the rule's own syntax; empty for nft's default.
    Reject(String),
    /// Keeps the packet from conntrack, and so from NAT.
    Notrack,
    /// Puts the client in a dynamic set.
    Remember,
    /// Some other address translation, as its tool prints it.
    OtherNat(String),
    /// Only its name is known.
    Unknown(String),
}

/// `NF_NAT_RANGE_*` flags that the tools print.
pub const NAT_RANDOM: u32 = 4;
pub const NAT_PERSISTENT: u32 = 8;
pub const NAT_RANDOM_FULLY: u32 = 16;

/// Where a packet goes next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Continue,
    Jump(Name),
    Goto(Name),
}

impl Verdict {
    pub fn chain(&self) -> Option<&Name> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

/// One part of a set's key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Field {
    Address {
        side: Side,
        v6: bool,
    },
    Protocol,
    Port(Side),
    Interface(Side),
    /// The link's index.
    Link(Side),
    /// `ct state`.
    State,
    Mark,
    /// A number below this one, drawn at random.
    Random(u32),
    /// With its name and its length in bytes.
    Unknown(String, usize),
}

impl Field {
    pub fn length(&self) -> usize {
        match self {
            Self::Address { v6: true, .. } | Self::Interface(_) => 16,
            Self::Address { .. } | Self::Mark | Self::Random(_) | Self::Link(_) | Self::State => 4,
            Self::Protocol => 1,
            Self::Port(_) => 2,
            Self::Unknown(_, length) => *length,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub key: Vec<Field>,
    pub set: Set,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Set {
    Named(Name),
    Inline(Vec<Element>),
}

impl Set {
    /// The object that holds its elements, unless its rule does.
    pub fn key(&self, scope: &Scope) -> Option<Key> {
        match self {
            Self::Named(name) => Some(scope.key(Kind::Set, name.clone())),
            Self::Inline(_) => None,
        }
    }
}

/// One member of a set or map.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Element {
    /// The fields one after another, each padded to four bytes.
    pub key: Vec<u8>,
    /// The last key of a range.
    pub last: Option<Vec<u8>>,
    pub verdict: Option<Verdict>,
    pub data: Option<Vec<u8>>,
    pub comment: Option<String>,
    /// Its place among the items of its set, or the inline elements of its rule.
    pub index: usize,
}

impl Element {
    /// The first and the last value that it has in the field `at` of its `key`.
    pub fn bounds(&self, key: &[Field], at: usize) -> (&[u8], &[u8]) {
        let [first, last] = [&self.key, self.last.as_ref().unwrap_or(&self.key)]
            .map(|bytes| split(key.iter().map(Field::length), bytes).nth(at).unwrap_or_default());
        (first, last)
    }
}

impl Rule {
    /// Whether it does the same, known thing to every packet.
    pub fn is_certain(&self) -> bool {
        self.steps.iter().all(|step| match step {
            Step::If(_) => false,
            Step::Do(action) => action.map().is_none() && !matches!(action, Action::Unknown(_)),
            _ => true,
        })
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.steps.iter().filter_map(|step| match step {
            Step::If(condition) => Some(condition),
            _ => None,
        })
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.iter().filter_map(|step| match step {
            Step::Do(action) => Some(action),
            _ => None,
        })
    }

    pub fn comment(&self) -> Option<&str> {
        self.steps.iter().find_map(|step| match step {
            Step::Comment(text) => Some(text.as_str()),
            _ => None,
        })
    }
}

impl Action {
    /// The chain that it jumps or goes to.
    pub fn chain(&self) -> Option<&Name> {
        match self {
            Self::Verdict(verdict) => verdict.chain(),
            _ => None,
        }
    }

    /// Whether it drops or rejects the packet.
    pub fn stops(&self) -> bool {
        matches!(self, Self::Verdict(Verdict::Drop) | Self::Reject(_))
    }

    /// The map that it takes a verdict or an endpoint from.
    pub fn map(&self) -> Option<&Lookup> {
        match self {
            Self::VerdictMap(map) | Self::DnatMap(map) => Some(map),
            _ => None,
        }
    }

    /// Whether it is known only by name, but as a statement or target after which the next rule runs.
    pub fn is_mere_edit(&self) -> bool {
        const NAMES: &str = "CONNMARK,SET,DSCP,TOS,CLASSIFY,AUDIT,CT,TTL,meta,meta mark,ct,ct mark,\
                             exthdr,objref,dup,flow_offload,last";
        matches!(self, Self::Unknown(name) if NAMES.split(',').any(|known| known == name))
    }

    /// Whether no later rule of the chain sees the packet.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Verdict(verdict) => !matches!(verdict, Verdict::Jump(_) | Verdict::Continue),
            Self::Dnat { .. } | Self::DnatMap(_) | Self::OtherNat(_) => true,
            Self::Masquerade { .. } | Self::Reject(_) => true,
            _ => false,
        }
    }
}

/// The test of an address under a mask, which iptables allows to have holes.
pub fn masked_address(side: Side, bytes: &[u8], mask: &[u8]) -> Test {
    let Some((base, mask)) = address(bytes).zip(address(mask)) else {
        return Test::Unknown("address".into());
    };
    match IpNet::with_netmask(base, mask) {
        Ok(net) => Test::Address(side, vec![net]),
        Err(_) => Test::Unknown(format!("{side:?} {base}/{mask}").to_lowercase()),
    }
}

/// Cuts a key into its fields.
pub fn split(
    lengths: impl IntoIterator<Item = usize>,
    mut key: &[u8],
) -> impl Iterator<Item = &[u8]> {
    lengths.into_iter().map(move |length| {
        let field = key.get(..length).unwrap_or(key);
        key = key.get(length.next_multiple_of(4)..).unwrap_or_default();
        field
    })
}

/// The names of the set bits, with commas between.
pub fn bit_names(bits: u16, names: &[(u16, &str)]) -> String {
    let set = names.iter().filter(|(bit, _)| bits & bit != 0);
    set.map(|(_, name)| *name).collect::<Vec<_>>().join(",")
}

pub fn address_types(bits: u16) -> String {
    let names = "UNSPEC UNICAST LOCAL BROADCAST ANYCAST MULTICAST BLACKHOLE UNREACHABLE PROHIBIT \
                 THROW NAT XRESOLVE";
    let names: Vec<_> = names.split(' ').enumerate().map(|(at, name)| (1 << at, name)).collect();
    bit_names(bits, &names)
}

pub fn protocol_name(number: u8) -> String {
    match number {
        1 => "icmp".into(),
        6 => "tcp".into(),
        17 => "udp".into(),
        58 => "ipv6-icmp".into(),
        132 => "sctp".into(),
        _ => number.to_string(),
    }
}
