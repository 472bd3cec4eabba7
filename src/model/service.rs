//! Where Service traffic goes, and where the Kubernetes API says that it should.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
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
    /// The endpoints that every release of kube-proxy picks.
    pub selected: BTreeSet<SocketAddr>,
    /// A superset: those that some release or setting of kube-proxy may pick.
    pub allowed: BTreeSet<SocketAddr>,
    /// kube-proxy may turn some clients away, for lack of endpoints for them.
    pub may_refuse: bool,
    /// On a cluster IP, the Service's `healthCheckNodePort`.
    pub health_check_port: Option<u16>,
    /// When this last changed, or when it was first listed.
    pub changed_at: Instant,
}

/// A copy of the map shares the entries, since nearly all of them outlast each change.
pub type WantedFrontends = BTreeMap<Frontend, Arc<Wanted>>;

/// A synced view of the API.
#[derive(Clone, Debug)]
pub struct DesiredState {
    /// Every change that the API accepted before this moment is included.
    pub as_of: Instant,
    pub frontends: Arc<WantedFrontends>,
}

impl DesiredState {
    /// Whether some release of kube-proxy may lead a frontend to this endpoint.
    pub fn allows(&self, frontend: &Frontend, endpoint: &SocketAddr) -> bool {
        self.frontends.get(frontend).is_some_and(|wanted| wanted.allowed.contains(endpoint))
    }

    /// Whether no kube-proxy that had this view would keep such an element.
    pub fn contradicts(&self, listed: Listed) -> bool {
        match listed {
            Listed::ClusterIp(address) => !self.has_address(address),
            Listed::Served(it) => self.frontends.get(&it).is_none_or(|it| it.allowed.is_empty()),
            Listed::Refused(it) => self.frontends.get(&it).is_none_or(|it| !it.may_refuse),
            Listed::Filtered(it) => !self.frontends.contains_key(&it),
        }
    }

    fn has_address(&self, address: IpAddr) -> bool {
        let family = Family::of(address);
        Protocol::ALL.iter().any(|&protocol| {
            let first = Frontend { family, protocol, address: Some(address), port: 0 };
            self.frontends.range(first..=Frontend { port: u16::MAX, ..first }).next().is_some()
        })
    }
}

/// What one element of kube-proxy's sets and maps stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listed {
    /// An address that some Service has.
    ClusterIp(IpAddr),
    /// A frontend that has endpoints.
    Served(Frontend),
    /// A frontend that has none for some clients.
    Refused(Frontend),
    /// A frontend with source ranges.
    Filtered(Frontend),
}

impl Listed {
    pub fn frontend(self) -> Option<Frontend> {
        match self {
            Self::ClusterIp(_) => None,
            Self::Served(it) | Self::Refused(it) | Self::Filtered(it) => Some(it),
        }
    }

    pub fn covers(self, frontend: &Frontend) -> bool {
        match self {
            Self::ClusterIp(address) => frontend.address == Some(address),
            _ => self.frontend() == Some(*frontend),
        }
    }
}
