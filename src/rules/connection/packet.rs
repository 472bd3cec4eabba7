//! A traced packet, of which some parts are known and others stand for a kind of client.

use std::net::IpAddr;

use crate::rules::ir::Side;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Known(IpAddr),
    /// Any pod on this node.
    Pod,
    /// Any host outside the cluster.
    Stranger,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub host: Host,
    /// `None` for a client's port, which its kernel picks.
    pub port: Option<u16>,
    pub link: Link,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub protocol: u8,
    pub source: End,
    pub destination: End,
    pub mark: Option<u32>,
    /// Bits of `ir::STATES`. `None` before conntrack has seen it.
    pub state: Option<u16>,
}

impl Packet {
    pub fn end(&self, side: Side) -> &End {
        match side {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }
}
