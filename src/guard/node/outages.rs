//! Groups the blocks that nobody means by their causes, and keeps each cause's incident.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::verdict::{Block, Round};
use crate::model::incident::MAX_NAMED;
use crate::model::key::Key;
use crate::model::service::Frontend;
use crate::model::traffic::{Blocker, BlockerKind, Cause, HostPort, Origin, PathKind, Untraceable};
use crate::model::update::Writer;
use crate::model::who::Who;

/// A firewall that is loading, or a pod that has just gone, blocks for less than this.
const MIN_OUTAGE: Duration = Duration::from_millis(900);
const MAX_OPEN_INCIDENTS: usize = 32;

/// An outage as the state file keeps it, so that a daemon with no baseline does not take it for
/// intent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedOutage {
    blocker: String,
    origins: BTreeSet<Origin>,
}

impl SavedOutage {
    /// Whether this text names its cause. An obstacle's text is the start of its blocker's.
    pub fn is_caused_by(&self, text: &str) -> bool {
        self.blocker.strip_prefix(text).is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
    }
}

/// What one blocker breaks.
#[derive(Clone)]
pub struct Outage {
    pub blocker: Arc<Blocker>,
    pub writer: Writer,
    pub since: Instant,
    /// When traffic was back.
    pub ended: Option<Instant>,
    /// It ended because the block is now meant, and traffic is not back.
    pub is_accepted: bool,
    /// It is the effect of drift, which has an incident of its own. So it gets only an Event.
    pub is_drift: bool,
    pub services: BTreeSet<String>,
    targets: BTreeSet<(Option<PathKind>, Frontend)>,
    host_ports: BTreeSet<HostPort>,
    untraceable: usize,
    origins: BTreeSet<Origin>,
    is_reported: bool,
}

/// The outages, by their blocker's text.
#[derive(Default)]
pub struct Outages {
    present: BTreeMap<String, Outage>,
    /// Reported ones whose blocker has gone, and whose incident is still open.
    past: BTreeMap<String, Outage>,
}

impl Outage {
    fn new(blocker: &Arc<Blocker>, now: Instant) -> Self {
        Self {
            blocker: blocker.clone(),
            writer: Writer::Unknown(None),
            since: now,
            ended: None,
            is_accepted: false,
            is_drift: false,
            services: BTreeSet::new(),
            targets: BTreeSet::new(),
            host_ports: BTreeSet::new(),
            untraceable: 0,
            origins: BTreeSet::new(),
            is_reported: false,
        }
    }

    /// How many Service addresses and node ports it hits.
    pub fn frontends(&self) -> usize {
        self.targets.iter().filter(|(path, _)| path.is_none()).count() + self.untraceable
    }

    /// What it cuts off besides Services.
    pub fn paths(&self) -> BTreeSet<PathKind> {
        self.targets.iter().filter_map(|(path, _)| *path).collect()
    }

    /// Whether the round could not have seen it, which is no sign that traffic is back. A trace
    /// ends where kube-proxy's rules are missing, and a cluster always has a Service.
    fn is_out_of_sight(&self, round: &Round<'_>) -> bool {
        if round.damage.is_carried && !self.blocker.is_proxys() {
            return true;
        }
        let list = self.blocker.keys.first().filter(|_| self.untraceable > 0);
        if self.untraceable > 0 && list.is_none() && round.expects_rules {
            return false;
        }
        let mut services = round.traces.iter().filter(|traced| traced.path.is_none());
        self.frontends() > 0
            && !services.any(|it| list.is_none_or(|list| list.scope.family == it.frontend.family))
    }

    fn has_lasted(&self, now: Instant) -> bool {
        now >= self.since + MIN_OUTAGE
    }

    fn includes(&self, block: &Block<'_>) -> bool {
        self.targets.contains(&(block.traced.path, block.traced.frontend))
            && self.origins.contains(block.origin)
    }

    fn overlaps(&self, other: &Self) -> bool {
        !self.targets.is_disjoint(&other.targets) || self.untraceable + other.untraceable > 0
    }

    /// In full: the kernel's name for a process has at most 15 bytes.
    fn writer_name(&self) -> String {
        match &self.writer {
            Writer::Known(process) => Who::of(process).name,
            other => other.name().to_owned(),
        }
    }

    fn cause(&self) -> Cause {
        Cause {
            what: self.blocker.text.clone(),
            writer: self.writer_name(),
            from: self.origins.iter().map(ToString::to_string).collect(),
            frontends: self.frontends(),
            service_count: self.services.len(),
            services: self.services.iter().take(MAX_NAMED).cloned().collect(),
            paths: self.paths().into_iter().collect(),
            host_ports: self.host_ports.iter().take(MAX_NAMED).cloned().collect(),
        }
    }
}

impl Outages {
    /// Takes a round's blocks. `blame` names whoever is behind a new blocker.
    pub fn update<'a>(
        &mut self,
        round: &Round<'a>,
        blocks: &[Block<'a>],
        blame: impl Fn(&Blocker) -> Writer,
        now: Instant,
    ) {
        self.past.append(&mut self.present);
        for &Block { traced, origin, blocker, .. } in blocks {
            let outage = self.outage_of(blocker, now);
            outage.targets.insert((traced.path, traced.frontend));
            outage.origins.insert(origin.clone());
            if let Some(pod_address) = traced.pod {
                outage
                    .host_ports
                    .insert(HostPort { frontend: traced.frontend.to_string(), pod_address });
            }
            let address = || traced.path.is_none().then(|| traced.frontend.to_string());
            outage.services.extend(round.service_of(traced).map(String::from).or_else(address));
        }
        for Untraceable { blocker, frontends, services } in round.untraceable {
            let outage = self.outage_of(blocker, now);
            outage.untraceable = *frontends;
            outage.services.extend(services.iter().cloned());
        }
        for (index, (text, outage)) in self.present.iter_mut().enumerate() {
            match self.past.remove(text) {
                Some(earlier) => {
                    outage.writer = earlier.writer;
                    outage.since = earlier.since;
                    // Once the drift's incident has ended, what is left needs one of its own.
                    outage.is_drift = earlier.is_drift && round.damage.has_drift;
                    outage.is_reported = earlier.is_reported && outage.is_drift == earlier.is_drift;
                }
                None if index < MAX_OPEN_INCIDENTS => outage.writer = blame(&outage.blocker),
                None => {}
            }
        }
        self.past.retain(|_, outage| outage.is_reported);
    }

    fn outage_of(&mut self, blocker: &Arc<Blocker>, now: Instant) -> &mut Outage {
        self.present.entry(blocker.text.clone()).or_insert_with(|| Outage::new(blocker, now))
    }

    /// Ends the incidents whose traffic is back, or whose blocks are now among the `intended`.
    pub fn close(
        &mut self,
        round: &Round<'_>,
        intended: &[Block<'_>],
        now: Instant,
    ) -> Vec<Outage> {
        let mut closed = Vec::new();
        for (text, outage) in std::mem::take(&mut self.past) {
            if outage.is_out_of_sight(round)
                || self.present.values().any(|other| other.overlaps(&outage))
            {
                self.past.insert(text, outage);
            } else {
                let is_accepted = intended.iter().any(|block| outage.includes(block));
                closed.push(Outage { ended: Some(now), is_accepted, ..outage });
            }
        }
        closed
    }

    /// Starts an incident for each outage that has lasted.
    pub fn open(&mut self, has_drift: bool, now: Instant) -> Vec<Outage> {
        let open = self.past.len() + self.present.values().filter(|it| it.is_reported).count();
        let due = self.present.values_mut().filter(|it| !it.is_reported && it.has_lasted(now));
        let mut opened = Vec::new();
        for outage in due.take(MAX_OPEN_INCIDENTS.saturating_sub(open)) {
            outage.is_reported = true;
            outage.is_drift = has_drift && outage.blocker.is_proxys();
            opened.push(outage.clone());
        }
        opened
    }

    /// Whether nothing is cut off.
    pub fn is_empty(&self) -> bool {
        self.present.is_empty()
    }

    /// Whether this blocker's outage is no passing one.
    pub fn has_lasted(&self, blocker: &Blocker, now: Instant) -> bool {
        self.present.get(&blocker.text).is_some_and(|outage| outage.has_lasted(now))
    }

    /// Whether an outage is too young to report, so that another round is due.
    pub fn is_pending(&self, now: Instant) -> bool {
        self.present.values().any(|outage| !outage.has_lasted(now))
    }

    /// The objects of kube-proxy's that break Services.
    pub fn faults(&self) -> Vec<Key> {
        let blockers = self.present.values().map(|outage| &outage.blocker);
        let faults = blockers.filter(|blocker| blocker.kind == BlockerKind::ProxyFault);
        faults.filter_map(|blocker| blocker.keys.first().cloned()).collect()
    }

    /// Why only kube-proxy can mend an outage, if that is so.
    pub fn resync_reason(&self, now: Instant) -> Option<String> {
        let outage = self.present.values().rfind(|it| it.blocker.is_proxys() && it.has_lasted(now));
        outage.map(|outage| format!("Services are broken: {}", outage.blocker.text))
    }

    /// For `status`, the widest first.
    pub fn causes(&self) -> Vec<Cause> {
        let mut widest: Vec<_> = self.present.values().collect();
        widest.sort_by_key(|outage| std::cmp::Reverse(outage.frontends()));
        widest.into_iter().take(MAX_NAMED).map(Outage::cause).collect()
    }

    /// For the state file.
    pub fn save(&self) -> Vec<SavedOutage> {
        let open = self.present.values().chain(self.past.values());
        let foreign = open.filter(|outage| !outage.blocker.is_proxys()).take(MAX_OPEN_INCIDENTS);
        foreign
            .map(|it| SavedOutage { blocker: it.blocker.text.clone(), origins: it.origins.clone() })
            .collect()
    }
}
