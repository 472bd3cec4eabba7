//! Where Service traffic goes, and where the Kubernetes API says that it should.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::key::{Family, Key, labelled};

labelled! {
    Protocol {
        Tcp = "tcp",
        Udp = "udp",
        Sctp = "sctp",
    }
}

impl Protocol {
    pub const fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|protocol| protocol.number() == number)
    }
}

/// Something that clients connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    pub family: Family,
    pub protocol: Protocol,
    /// `None` for a node port, which answers on the node's own addresses.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}/{}", SocketAddr::new(address, self.port), self.protocol),
            None => write!(f, ":{}/{} ({})", self.port, self.protocol, self.family),
        }
    }
}

/// Where the rules lead one frontend, over all kinds of client.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePath {
    /// `namespace/name`, where the rules say.
    pub service: Option<String>,
    /// Empty where the frontend is rejected, dropped or leads nowhere.
    pub endpoints: BTreeSet<SocketAddr>,
    /// Every object on the way, base chains included.
    pub via: Vec<Key>,
    /// Something on the way cannot be followed, so `endpoints` may be wrong.
    pub is_unknown: bool,
}

/// Where the rules lead each frontend.
pub type ServicePaths = BTreeMap<Frontend, ServicePath>;

/// What the API wants of one frontend on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    /// `namespace/name`.
    pub service: String,
    /// The endpoints that kube-proxy's selection rules pick.
    pub selected: BTreeSet<SocketAddr>,
    /// A superset: those that some release or setting of kube-proxy may pick.
    pub allowed: BTreeSet<SocketAddr>,
    /// When this last changed, or when it was first listed.
    pub changed_at: Instant,
}

/// A synced view of the API.
#[derive(Clone, Debug)]
pub struct DesiredState {
    /// Every change that the API accepted before this moment is included.
    pub as_of: Instant,
    pub frontends: std::sync::Arc<BTreeMap<Frontend, Wanted>>,
}
