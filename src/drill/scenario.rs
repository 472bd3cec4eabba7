//! The named kinds of damage.

use serde::{Deserialize, Serialize};

use crate::model::key::labelled;

labelled! {
    Scenario {
        FlushFilter = "flush-filter",
        FlushNat = "flush-nat",
        WipeAll = "wipe-all",
        FlushRuleset = "flush-ruleset",
        DeleteJump = "delete-jump",
        ChangeDnat = "change-dnat",
        ClearIpvs = "clear-ipvs",
        ClearForwarding = "clear-forwarding",
        FirewallScript = "firewall-script",
    }
}

/// Why a scenario is not run.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Unfit {
    /// It cannot be done in this proxy mode or this container. Always skipped.
    #[error("{0}")]
    Unavailable(String),
    /// It is not safe, or the node is not as it should be. An error if the user named it.
    #[error("{0}")]
    Refused(String),
}

impl Scenario {
    pub fn summary(self) -> &'static str {
        match self {
            Self::FlushFilter => "Empty every chain of iptables' filter table",
            Self::FlushNat => "Empty every chain of the nat table, or of kube-proxy's own table",
            Self::WipeAll => "Delete every iptables rule and chain, or kube-proxy's own table",
            Self::FlushRuleset => "Delete everything in nf_tables",
            Self::DeleteJump => "Delete the jump that leads the node's own traffic to Services",
            Self::ChangeDnat => "Send one endpoint of the probed Service to a closed port",
            Self::ClearIpvs => "Delete every IPVS virtual server",
            Self::ClearForwarding => "Turn IPv4 forwarding off",
            Self::FirewallScript => "Run a firewall script that flushes, deletes and loads rules",
        }
    }
}
