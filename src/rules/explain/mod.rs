//! What `nfmend explain` says: the path of each frontend of a target, and where it breaks.

mod chains;
mod ipvs;
mod strays;
mod target;
#[cfg(test)]
mod tests;
mod text;

use std::net::{IpAddr, SocketAddr};

use serde::{Serialize, Serializer};

pub use self::ipvs::Ipsets;
pub use self::target::Target;
use super::dispatch;
use super::view::View;
use crate::model::key::{Backend, labelled};
use crate::model::object::Ruleset;
use crate::model::service::Frontend;

/// The node as it is now.
pub struct Node<'a> {
    /// One for each store of rules.
    pub views: Vec<View<'a>>,
    pub ipvs: &'a Ruleset,
    pub ipsets: &'a Ipsets,
    pub is_local: &'a dyn Fn(IpAddr) -> bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub frontends: Vec<Explained>,
    /// Damage that belongs to none of those.
    pub breaks: Vec<String>,
    pub notes: Vec<String>,
}

/// One frontend's way through the rules.
#[derive(Debug, Serialize)]
pub struct Explained {
    pub service: Option<String>,
    #[serde(serialize_with = "as_text")]
    pub frontend: Frontend,
    pub backend: Backend,
    #[serde(skip)]
    pub is_host_port: bool,
    /// The chains and maps that pick the frontend out, from each base chain on.
    pub entries: Vec<Vec<String>>,
    /// A client belongs to the first of these that fits it.
    pub clients: Vec<Clients>,
    pub affinity_seconds: Option<u32>,
    pub breaks: Vec<String>,
    pub notes: Vec<String>,
}

/// One kind of client, and where its connections go.
#[derive(Debug, PartialEq, Serialize)]
pub struct Clients {
    pub from: String,
    pub masqueraded: bool,
    pub paths: Vec<Way>,
}

/// A share of the connections, the chains that they pass, and how they end.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Way {
    pub share: f64,
    pub outcome: Outcome,
    pub endpoint: Option<SocketAddr>,
    pub chains: Vec<String>,
}

labelled! {
    Outcome {
        Endpoint = "endpoint",
        Dropped = "dropped",
        Rejected = "rejected",
        Untranslated = "untranslated",
        Unknown = "unknown",
    }
}

fn as_text<S: Serializer>(frontend: &Frontend, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(frontend)
}

impl Explained {
    fn new(frontend: &Frontend, backend: Backend, service: Option<String>) -> Self {
        let (entries, clients, breaks, notes, is_host_port) = Default::default();
        let frontend = *frontend;
        Self {
            service,
            frontend,
            backend,
            is_host_port,
            entries,
            clients,
            affinity_seconds: None,
            breaks,
            notes,
        }
    }
}

impl Report {
    pub fn is_broken(&self) -> bool {
        !self.breaks.is_empty() || self.frontends.iter().any(|it| !it.breaks.is_empty())
    }
}

/// `listed` holds the target's frontends by the Kubernetes API, if that was asked.
pub fn explain(node: &Node<'_>, target: &Target, listed: &[Frontend]) -> Report {
    let exact = explain_only(node, target, listed);
    // One of the node's own addresses with a port stands for a node port.
    match target.as_node_port(node.is_local) {
        Some(node_port) if exact.frontends.is_empty() => explain_only(node, &node_port, listed),
        _ => exact,
    }
}

fn explain_only(node: &Node<'_>, target: &Target, listed: &[Frontend]) -> Report {
    let mut report = Report::default();
    let is_wanted = |frontend: &Frontend, service: Option<&str>| {
        listed.contains(frontend) || target.matches(frontend, service)
    };
    for view in &node.views {
        let dispatch_rules = dispatch::find(view);
        let before = report.frontends.len();
        for (frontend, own) in &dispatch_rules.of {
            let service = own.iter().find_map(|dispatch_rule| dispatch_rule.service.as_deref());
            if is_wanted(frontend, service) {
                report.frontends.push(chains::explain(view, &dispatch_rules, frontend, service));
            }
        }
        let is_concerned = report.frontends.len() > before;
        report.breaks.extend(strays::breaks(view, &dispatch_rules, target, is_concerned));
    }
    report.frontends.extend(ipvs::explain(node, target, &|frontend| is_wanted(frontend, None)));
    for frontend in listed {
        if !report.frontends.iter().any(|it| it.frontend == *frontend) {
            report.breaks.push(format!("the Kubernetes API lists {frontend}, but no rule does"));
        }
    }
    report
}
