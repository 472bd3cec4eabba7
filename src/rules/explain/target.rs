//! What the user asks about.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::model::key::Family;
use crate::model::service::{Frontend, Protocol};
use crate::model::traffic::PathKind;

/// What `nfmend explain` was asked about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `namespace/name`
    Service(String),
    /// With no port, all the ports of an address.
    Address {
        address: IpAddr,
        port: Option<u16>,
        protocol: Option<Protocol>,
    },
    NodePort {
        port: u16,
        protocol: Option<Protocol>,
        on: Option<IpAddr>,
    },
    /// All the traffic of a kind that is for no Service's address.
    Path(PathKind),
}

/// Text that names no [`Target`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "give a Service as default/web, an address as 10.96.0.10:53 or [fd00::a]:53, or a node port as \
     :30000; the last two may end in /tcp, /udp or /sctp. Other traffic is egress, from-nodes, \
     host-port or health-check"
)]
pub struct BadTarget;

impl FromStr for Target {
    type Err = BadTarget;

    fn from_str(text: &str) -> Result<Self, BadTarget> {
        let text = text.trim().to_lowercase();
        if let Some(path) = PathKind::from_label(&text).filter(|&it| it != PathKind::Probe) {
            return Ok(Self::Path(path));
        }
        let (place, rest) = text.split_once('/').unwrap_or((&text, ""));
        let protocol = Protocol::from_label(rest);
        let is_label =
            |it: &str| !it.is_empty() && it.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        let target = if protocol.is_none() && !rest.is_empty() {
            None
        } else if let Ok(it) = place.parse::<SocketAddr>() {
            Some(Self::Address { address: it.ip().to_canonical(), port: Some(it.port()), protocol })
        } else if let Ok(address) = place.trim_matches(['[', ']']).parse::<IpAddr>() {
            Some(Self::Address { address: address.to_canonical(), port: None, protocol })
        } else {
            let port = place.strip_prefix(':').unwrap_or(place).parse().ok();
            port.map(|port| Self::NodePort { port, protocol, on: None })
        };
        let service = || (is_label(place) && is_label(rest)).then(|| Self::Service(text.clone()));
        target.or_else(service).ok_or(BadTarget)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match *self {
            Self::Service(ref name) => return f.write_str(name),
            Self::Path(path) => return f.write_str(path.label()),
            Self::Address { address, port: Some(port), protocol } => {
                write!(f, "{}", SocketAddr::new(address, port)).map(|()| protocol)
            }
            Self::Address { address, protocol, .. } => write!(f, "{address}").map(|()| protocol),
            Self::NodePort { port, protocol, .. } => write!(f, ":{port}").map(|()| protocol),
        };
        protocol?.map_or(Ok(()), |protocol| write!(f, "/{protocol}"))
    }
}

impl Target {
    pub fn service(&self) -> Option<&str> {
        match self {
            Self::Service(name) => Some(name),
            _ => None,
        }
    }

    pub fn matches(&self, frontend: &Frontend, service: Option<&str>) -> bool {
        let (address, port, protocol) = match *self {
            Self::Path(_) => return false,
            Self::Service(_) => return service == self.service(),
            Self::Address { address, port, protocol } => (Some(address), port, protocol),
            Self::NodePort { port, protocol, .. } => (None, Some(port), protocol),
        };
        frontend.address == address
            && self.covers(frontend.family)
            && port.is_none_or(|port| port == frontend.port)
            && protocol.is_none_or(|protocol| protocol == frontend.protocol)
    }

    pub(super) fn covers(&self, family: Family) -> bool {
        match self {
            Self::Address { address, .. } | Self::NodePort { on: Some(address), .. } => {
                address.is_ipv6() == (family == Family::Ipv6)
            }
            _ => true,
        }
    }

    pub(super) fn as_node_port(&self, is_local: &dyn Fn(IpAddr) -> bool) -> Option<Self> {
        let Self::Address { address, port: Some(port), protocol } = *self else { return None };
        is_local(address).then_some(Self::NodePort { port, protocol, on: Some(address) })
    }
}
