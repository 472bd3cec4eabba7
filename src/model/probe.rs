//! Real connections to the Services that must work, for what no trace can see.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::key::labelled;
use super::service::{Frontend, Protocol};

const DNS_PORT: u16 = 53;

/// One cluster IP and port of a Service in `must_work`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProbeTarget {
    /// `namespace/name`.
    pub service: String,
    pub address: SocketAddr,
    /// TCP gets a SYN, and UDP a DNS query.
    pub protocol: Protocol,
}

impl ProbeTarget {
    /// `None` for a frontend of which nfmend cannot expect an answer, such as another UDP port.
    pub fn new(service: &str, frontend: &Frontend) -> Option<Self> {
        let address = SocketAddr::new(frontend.address?, frontend.port);
        let protocol = frontend.protocol;
        (protocol == Protocol::Tcp || protocol == Protocol::Udp && frontend.port == DNS_PORT)
            .then(|| Self { service: service.into(), address, protocol })
    }

    /// For example `10.96.0.10:53/udp`.
    pub fn frontend(&self) -> String {
        format!("{}/{}", self.address, self.protocol)
    }
}

labelled! {
    /// How the last probe of a target ended.
    ProbeState {
        Works = "works",
        Fails = "fails",
        /// It fails, but has never worked on this node, so that does not count.
        NeverWorked = "never-worked",
    }
}

/// One target's part of `status`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeStatus {
    pub service: String,
    pub frontend: String,
    pub state: ProbeState,
    /// Why it fails.
    pub error: Option<String>,
}

impl ProbeStatus {
    /// Whether it fails, having worked on this node before.
    pub fn counts_as_failed(&self) -> bool {
        self.state == ProbeState::Fails
    }
}
