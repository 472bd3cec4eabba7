//! Sums up how the branches of one connection ended, endpoint by endpoint.
//!
//! An endpoint is cut off only if every branch that leads to it is stopped, whichever way the
//! matches go that cannot be followed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::walk::Outcome;
use crate::model::traffic::{Blocker, BlockerKind, Cut, Passage};
use crate::owners::kube_proxy;

/// Beyond this many endpoints, a Service that works is only checked for translating the others.
const MAX_ENDPOINTS: usize = 256;

/// What is known of one endpoint. Of two fates, the later one here counts.
enum Fate {
    Stopped(Arc<Blocker>),
    Unknown,
    Open,
    /// Some clients that it would answer get no reply.
    Lossy(Arc<Blocker>),
}

impl Fate {
    fn rank(&self) -> u8 {
        match self {
            Self::Stopped(_) => 0,
            Self::Unknown => 1,
            Self::Open => 2,
            Self::Lossy(_) => 3,
        }
    }

    fn blocker(&self) -> Option<&Arc<Blocker>> {
        match self {
            Self::Stopped(blocker) | Self::Lossy(blocker) => Some(blocker),
            Self::Unknown | Self::Open => None,
        }
    }
}

/// The fates so far.
#[derive(Default)]
pub struct Endpoints {
    fates: BTreeMap<SocketAddr, Fate>,
    /// Faults in kube-proxy's chains that lose one endpoint's share before it is translated.
    faults: Vec<Arc<Blocker>>,
    /// What stopped the first branch that ended with no endpoint.
    early_blocker: Option<Blocker>,
    has_answer: bool,
    has_doubt: bool,
    has_cut: bool,
}

impl Endpoints {
    /// Takes one branch's end. `is_sure` says that it passed no test that cannot be followed.
    pub fn note(&mut self, endpoint: Option<SocketAddr>, outcome: Outcome, is_sure: bool) {
        let fate = match outcome {
            Outcome::Refused => return,
            Outcome::Answered if is_sure => Fate::Open,
            Outcome::Answered | Outcome::Unknown => Fate::Unknown,
            Outcome::Lossy(blocker) if is_sure => Fate::Lossy(blocker.into()),
            Outcome::Blocked(blocker) if is_sure && is_in_endpoint_chain(&blocker) => {
                Fate::Lossy(blocker.into())
            }
            Outcome::Blocked(blocker) | Outcome::Lossy(blocker) if endpoint.is_none() => {
                self.early_blocker.get_or_insert(blocker);
                return;
            }
            Outcome::Blocked(blocker) | Outcome::Lossy(blocker) => Fate::Stopped(blocker.into()),
        };
        self.has_answer |= matches!(fate, Fate::Open);
        self.has_cut |= fate.blocker().is_some();
        match (endpoint, fate) {
            (Some(endpoint), fate) => {
                if self.fates.get(&endpoint).is_none_or(|known| known.rank() < fate.rank()) {
                    self.fates.insert(endpoint, fate);
                }
            }
            (None, Fate::Lossy(blocker)) => self.faults.push(blocker),
            (None, _) => self.has_doubt = true,
        }
    }

    /// Whether a branch that has come this far can still change the answer.
    pub fn needs(&self, endpoint: Option<SocketAddr>, is_sure: bool) -> bool {
        let Some(endpoint) = endpoint else {
            return is_sure || self.has_cut || !self.has_answer;
        };
        match self.fates.get(&endpoint) {
            Some(fate) => fate.rank() < Fate::Open.rank(),
            None => self.fates.len() < MAX_ENDPOINTS || !self.has_answer,
        }
    }

    /// Those that some branch has led to.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.fates.keys().copied()
    }

    /// The answer, once every branch has ended.
    pub fn passage(self) -> Passage {
        let mut cuts: Vec<Cut> = Vec::new();
        let faults = self.faults.iter().map(|blocker| (None, blocker));
        let lost = self.fates.iter().filter_map(|(to, fate)| Some((Some(*to), fate.blocker()?)));
        for (endpoint, blocker) in faults.chain(lost) {
            match cuts.iter_mut().find(|cut| cut.blocker == *blocker) {
                Some(cut) => cut.endpoints.extend(endpoint),
                None => {
                    cuts.push(Cut { blocker: blocker.clone(), endpoints: Vec::from_iter(endpoint) })
                }
            }
        }
        let is_open = self.fates.values().any(|fate| matches!(fate, Fate::Open));
        let may_be_open =
            self.has_doubt || self.fates.values().any(|fate| fate.blocker().is_none());
        // What cannot be followed may take every connection elsewhere.
        let is_cut_certain = is_open || !self.has_doubt || !self.faults.is_empty();
        if cuts.is_empty() || !is_cut_certain {
            return match self.early_blocker {
                _ if is_open => Passage::Open,
                _ if may_be_open => Passage::Unknown,
                Some(blocker) => Passage::blocked_by(blocker),
                None => Passage::Refused,
            };
        }
        if may_be_open { Passage::Degraded(cuts) } else { Passage::Blocked(cuts) }
    }
}

fn is_in_endpoint_chain(blocker: &Blocker) -> bool {
    blocker.kind == BlockerKind::ProxyFault
        && blocker.keys.first().is_some_and(kube_proxy::is_endpoint_chain)
}
