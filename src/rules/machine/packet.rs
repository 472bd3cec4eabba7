//! A traced packet, of which some parts are known and others stand for a kind of client.

use std::net::IpAddr;

use crate::model::key::Family;
use crate::model::service::Frontend;
use crate::rules::ir::{STATE_NEW, STATE_UNTRACKED, Side};

pub const SYN: u8 = 2;
pub const ACK: u8 = 16;

/// Whether a test holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    No,
    Unknown,
    /// For some clients of the kind, and not for others.
    ForSomeClients,
    /// For some of one client's connections, at random.
    ByChance,
    Yes,
}

impl Truth {
    pub fn negated(self) -> Self {
        match self {
            Self::Yes => Self::No,
            Self::No => Self::Yes,
            other => other,
        }
    }

    /// Sums up a test of each of the things that a client may have.
    pub fn of_each(answers: impl Iterator<Item = Self>) -> Self {
        let differing = |one, other| if one == other { one } else { Self::ForSomeClients };
        answers.reduce(differing).unwrap_or(Self::Unknown)
    }
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Known(IpAddr),
    /// Any pod on this node.
    Pod,
    /// Any host outside the cluster.
    Stranger,
    /// Any client at all.
    Any,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    /// The hook has none on this side.
    None,
    /// By its index.
    Known(u32),
    /// That of any pod on this node.
    Pods,
    Unknown,
}

/// One end of a packet, and the link on that side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct End {
    pub host: Host,
    /// `None` for a client's port, which its kernel picks.
    pub port: Option<u16>,
    pub link: Link,
}

/// A mark, of which some bits may be unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mark {
    known: u32,
    /// The bits that are known to be set.
    pub set: u32,
}

impl Mark {
    pub const ZERO: Self = Self { known: u32::MAX, set: 0 };
    pub const UNKNOWN: Self = Self { known: 0, set: 0 };

    pub fn value(self) -> Option<u32> {
        (self.known == u32::MAX).then_some(self.set)
    }

    /// `mark = (mark & keep) ^ (other & take) ^ flip`
    pub fn change(&mut self, keep: u32, (other, take): (Self, u32), flip: u32) {
        self.known = (self.known | !keep) & (other.known | !take);
        self.set = ((self.set & keep) ^ (other.set & take) ^ flip) & self.known;
    }

    /// The bits that are known to be clear.
    pub fn clear(self) -> u32 {
        self.known & !self.set
    }

    /// What is known of a mark that may be this one or the other.
    pub fn or(self, other: Self) -> Self {
        let known = self.known & other.known & !(self.set ^ other.set);
        Self { known, set: self.set & known }
    }

    /// Whether `mark & mask == value`.
    pub fn is(self, value: u32, mask: u32) -> Truth {
        if (self.set & mask) != value & (self.known | !mask) {
            Truth::No
        } else if mask & !self.known == 0 {
            Truth::Yes
        } else {
            Truth::Unknown
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packet {
    pub family: Family,
    pub protocol: u8,
    pub tcp_flags: u8,
    pub source: End,
    pub destination: End,
    pub mark: Mark,
    /// Its connection's mark.
    pub ct_mark: Mark,
    /// Bits of `ir::STATES`. `None` before conntrack has seen it.
    pub state: Option<u16>,
}

impl Packet {
    /// For a walk that tests nothing.
    pub fn any(family: Family) -> Self {
        let end = End { host: Host::Any, port: None, link: Link::Unknown };
        let (mark, state) = (Mark::UNKNOWN, Some(STATE_NEW));
        Self {
            family,
            protocol: 0,
            tcp_flags: SYN,
            source: end,
            destination: end,
            mark,
            ct_mark: mark,
            state,
        }
    }

    /// One that no rule has seen yet. Its ends are to be filled in.
    pub fn first(family: Family, protocol: u8) -> Self {
        Self { protocol, mark: Mark::ZERO, ct_mark: Mark::ZERO, state: None, ..Self::any(family) }
    }

    /// The first packet of any client's connection to a frontend.
    pub fn to(frontend: &Frontend) -> Self {
        let host = frontend.address.map_or(Host::Unknown, Host::Known);
        let destination = End { host, port: Some(frontend.port), link: Link::Unknown };
        Self { protocol: frontend.protocol.number(), destination, ..Self::any(frontend.family) }
    }

    /// Whether conntrack has an entry for it by now.
    pub fn is_tracked(&self) -> bool {
        self.state.is_some_and(|state| state != STATE_UNTRACKED)
    }

    pub fn end(&self, side: Side) -> &End {
        match side {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }
}
