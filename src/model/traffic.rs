//! What becomes of a new connection to a Service, and what that amounts to for the node.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::key::{Key, Name, labelled};
use super::service::Frontend;

/// The text of the blocker for a packet that no route matches.
pub const NO_ROUTE: &str = "there is no route";

labelled! {
    /// The traffic that is no connection to a Service's address.
    PathKind {
        Egress = "egress",
        HostPort = "host-port",
        FromNodes = "from-nodes",
        HealthCheck = "health-check",
        /// nfmend's own connections to the Services in `must_work`.
        Probe = "probe",
    }
}

labelled! {
    /// The kinds of client.
    ClientKind {
        Outside = "outside",
        Pod = "pod",
        Node = "node",
    }
}

/// Where a traced connection starts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Origin {
    /// Another host, by way of this link.
    Outside(Name),
    Pod,
    Node,
    /// The node, to a node port on 127.0.0.1.
    Loopback,
    /// The pods of other nodes, by way of this link.
    Nodes(Name),
}

impl Origin {
    /// Whether the client is outside the cluster.
    pub fn is_outside(&self) -> bool {
        matches!(self, Self::Outside(_))
    }

    pub fn kind(&self) -> ClientKind {
        match self {
            Self::Outside(_) => ClientKind::Outside,
            Self::Pod | Self::Nodes(_) => ClientKind::Pod,
            Self::Node | Self::Loopback => ClientKind::Node,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outside(link) => write!(f, "outside on {link}"),
            Self::Nodes(link) => write!(f, "other nodes on {link}"),
            Self::Pod => f.write_str("pods"),
            Self::Node => f.write_str("the node"),
            Self::Loopback => f.write_str("the node on 127.0.0.1"),
        }
    }
}

/// How a traced connection ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Passage {
    /// No endpoint is known to be cut off, and some client gets an answer.
    Open,
    /// That depends on something that the tracer cannot follow.
    Unknown,
    /// kube-proxy turns it away on purpose, as it does outside a source range.
    Refused,
    /// Some endpoints are cut off, so a share of the connections fails.
    Degraded(Vec<Cut>),
    /// It reaches no endpoint.
    Blocked(Vec<Cut>),
}

impl Passage {
    /// A connection that is stopped before it has an endpoint.
    pub fn blocked_by(blocker: Blocker) -> Self {
        Self::Blocked(vec![Cut { blocker: blocker.into(), endpoints: Vec::new() }])
    }

    /// Whether it reaches no endpoint.
    pub fn is_blocked(&self) -> bool {
        matches!(self, Self::Blocked(_))
    }

    /// All that stops some or all of its connections.
    pub fn cuts(&self) -> &[Cut] {
        match self {
            Self::Degraded(cuts) | Self::Blocked(cuts) => cuts,
            _ => &[],
        }
    }
}

/// One blocker, and the endpoints that it cuts off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub blocker: Arc<Blocker>,
    /// Empty if it stops connections before they have one.
    pub endpoints: Vec<SocketAddr>,
}

/// What stops a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocker {
    pub kind: BlockerKind,
    pub extent: Extent,
    /// For an operator, on one printable line.
    pub text: String,
    /// The objects that are at fault, the nearest first.
    pub keys: Vec<Key>,
    /// The fingerprint of the rule, if it is one.
    pub rule: Option<u64>,
}

impl Blocker {
    /// Whether it lies in kube-proxy's rules, so that only a repair or a resync mends it.
    pub fn is_proxys(&self) -> bool {
        matches!(self.kind, BlockerKind::ProxyFault | BlockerKind::Unlisted)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockerKind {
    /// kube-proxy's own rules are in a state that it never leaves them in.
    ProxyFault,
    /// kube-proxy's rules do not translate it, which may be what it meant.
    Unlisted,
    /// Another program's rule or policy.
    Rule,
    Route,
    Setting,
}

/// How much a blocker stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Connections to any Service.
    General,
    /// It picks out some addresses or ports.
    Specific,
    /// Something that many healthy nodes never offer.
    Optional,
}

/// One frontend, traced from each origin.
#[derive(Clone, Debug)]
pub struct Traced {
    pub frontend: Frontend,
    /// `namespace/name`, where the rules say.
    pub service: Option<Arc<str>>,
    pub is_cluster_ip: bool,
    /// `None` for a Service's address or node port.
    pub path: Option<PathKind>,
    /// For a hostPort, the pod that it leads to.
    pub pod: Option<IpAddr>,
    pub passages: Vec<(Origin, Passage)>,
}

/// Services whose addresses went with kube-proxy's rules, so that there is nothing to trace.
#[derive(Clone, Debug)]
pub struct Untraceable {
    pub blocker: Arc<Blocker>,
    /// How many there are at least.
    pub frontends: usize,
    pub services: Vec<String>,
}

/// Whether Services work on this node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServicesStatus {
    /// Counts of frontends: all that have endpoints; those that some kind of client cannot reach;
    /// those that have lost only some endpoints; those that are blocked as the operator means; and
    /// those that the tracer cannot follow.
    pub traced: usize,
    pub broken: usize,
    pub degraded: usize,
    pub intended: usize,
    pub unknown: usize,
    /// How many paths of each kind are broken. A kind with none is left out.
    pub paths_broken: BTreeMap<PathKind, usize>,
    /// For how long any has been broken since nfmend started.
    pub broken_seconds: f64,
    /// The causes of all that is cut off, the widest first. Bounded.
    pub causes: Vec<Cause>,
    /// Why the last trace failed, if it did.
    pub error: Option<String>,
}

impl ServicesStatus {
    /// Whether any traffic fails that is meant to work.
    pub fn is_cut_off(&self) -> bool {
        self.broken + self.degraded > 0 || !self.paths_broken.is_empty()
    }
}

/// One thing that cuts traffic off.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The rule, setting or route.
    pub what: String,
    /// The program that put it there, or `unknown`.
    pub writer: String,
    /// The clients that it stops.
    pub from: Vec<String>,
    pub frontends: usize,
    pub service_count: usize,
    /// Their names, or their addresses where the rules hold no names. Bounded.
    pub services: Vec<String>,
    /// What it cuts off besides Services.
    pub paths: Vec<PathKind>,
    /// The hostPorts among that. Bounded.
    pub host_ports: Vec<HostPort>,
}

/// A hostPort, and the pod that it leads to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostPort {
    pub frontend: String,
    pub pod_address: IpAddr,
}
