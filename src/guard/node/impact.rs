//! Tells an outage from intent, given what the tracer found, and keeps each outage's incident.
//!
//! A firewall may well keep outsiders off node ports, or block one Service. So a block counts only
//! if it cuts off what worked, or is of a kind that nobody means.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::proxy_view::ProxyDamage;
use crate::model::incident::MAX_NAMED;
use crate::model::key::{Family, Key};
use crate::model::service::Frontend;
use crate::model::traffic::{Blocker, BlockerKind, Cause, Extent, Origin, Passage};
use crate::model::traffic::{ServicesStatus, Traced, Untraceable};
use crate::model::update::Writer;
use crate::model::{HashMap, HashSet};

/// A firewall that is loading, or a pod that has just gone, blocks for less than this.
const MIN_OUTAGE: Duration = Duration::from_millis(900);
const MAX_OPEN_INCIDENTS: usize = 32;

/// What became of a connection at the last trace.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Past {
    Passed,
    Broken,
    Intended,
}

/// An outage as the state file keeps it. Without it, a new daemon would take the block for intent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedOutage {
    blocker: String,
    origins: BTreeSet<Origin>,
}

/// What one blocker breaks.
#[derive(Clone)]
pub struct Outage {
    pub blocker: Arc<Blocker>,
    pub writer: Writer,
    pub since: Instant,
    /// When traffic was back.
    pub ended: Option<Instant>,
    /// It ended because an operator said that the block is meant.
    pub is_accepted: bool,
    pub services: BTreeSet<String>,
    frontends: BTreeSet<Frontend>,
    untraceable: usize,
    origins: BTreeSet<Origin>,
    is_reported: bool,
}

/// What a round of traces amounts to.
#[derive(Default)]
pub struct Judgement {
    pub status: ServicesStatus,
    /// Outages that have begun or ended.
    pub reports: Vec<Outage>,
    /// kube-proxy's objects that are as expected, and yet break Services.
    pub faults: Vec<Key>,
    /// Why only kube-proxy can mend an outage.
    pub resync_reason: Option<String>,
    /// An outage is too young to report, so another round is due.
    pub is_pending: bool,
    pub saved: Vec<SavedOutage>,
}

#[derive(Default)]
pub struct Impact {
    past: HashMap<(Frontend, Origin), Past>,
    /// By their blocker's text.
    outages: BTreeMap<String, Outage>,
    /// The last daemon's outages, until there is something to trace.
    resumed: Vec<SavedOutage>,
    /// The next round judges other programs' blocks as if they had been there from the start.
    accepts_blocks: bool,
}

impl Outage {
    fn new(blocker: &Arc<Blocker>, now: Instant) -> Self {
        let (services, frontends, origins) = Default::default();
        let (blocker, writer) = (blocker.clone(), Writer::Unknown(None));
        Self {
            blocker,
            writer,
            since: now,
            ended: None,
            is_accepted: false,
            services,
            frontends,
            untraceable: 0,
            origins,
            is_reported: false,
        }
    }

    pub fn frontends(&self) -> usize {
        self.frontends.len() + self.untraceable
    }

    fn is_proxys(&self) -> bool {
        is_proxys(&self.blocker)
    }

    fn cause(&self) -> Cause {
        Cause {
            what: self.blocker.text.clone(),
            writer: self.writer.name().to_owned(),
            from: self.origins.iter().map(ToString::to_string).collect(),
            frontends: self.frontends(),
            service_count: self.services.len(),
            services: self.services.iter().take(MAX_NAMED).cloned().collect(),
        }
    }
}

fn is_proxys(blocker: &Blocker) -> bool {
    matches!(blocker.kind, BlockerKind::ProxyFault | BlockerKind::Unlisted)
}

/// Whether a block that was there from the start is an outage. `working` holds each kind of client
/// that reaches some cluster IP.
fn is_never_meant(
    traced: &Traced,
    origin: &Origin,
    blocker: &Blocker,
    working: &HashSet<(Family, Origin)>,
) -> bool {
    let is_outside = |origin: &Origin| matches!(origin, Origin::Outside(_));
    match blocker.extent {
        Extent::Optional => false,
        Extent::General if traced.is_cluster_ip => true,
        Extent::Specific => {
            traced.is_cluster_ip && !working.contains(&(traced.frontend.family, origin.clone()))
        }
        Extent::General => {
            let mut from_outside = traced.passages.iter().filter(|(origin, _)| is_outside(origin));
            is_outside(origin)
                && blocker.kind != BlockerKind::Rule
                && from_outside.all(|(_, passage)| matches!(passage, Passage::Blocked(_)))
        }
    }
}

impl Impact {
    pub fn resume(resumed: Vec<SavedOutage>) -> Self {
        Self { resumed, ..Self::default() }
    }

    pub fn accept_blocks(&mut self) {
        self.accepts_blocks = true;
    }

    /// Takes one round of traces. `blame` names whoever is behind a new blocker.
    pub fn judge<'a>(
        &mut self,
        traces: impl Iterator<Item = &'a Traced> + Clone,
        untraceable: &[Untraceable],
        damage: ProxyDamage,
        blame: impl Fn(&Blocker) -> Writer,
        now: Instant,
    ) -> Judgement {
        let mut judgement = Judgement::default();
        let mut outages = self.classify(traces, damage, &mut judgement.status, now);
        for Untraceable { blocker, frontends, services } in untraceable {
            let outage =
                outages.entry(blocker.text.clone()).or_insert_with(|| Outage::new(blocker, now));
            outage.untraceable = *frontends;
            outage.services.extend(services.iter().cloned());
            judgement.status.broken += frontends;
        }
        for (index, (text, outage)) in outages.iter_mut().enumerate() {
            match self.outages.remove(text) {
                Some(it) => {
                    (outage.writer, outage.since, outage.is_reported) =
                        (it.writer, it.since, it.is_reported)
                }
                None if index < MAX_OPEN_INCIDENTS => outage.writer = blame(&outage.blocker),
                None => {}
            }
        }
        let mut widest: Vec<_> = outages.values().collect();
        widest.sort_by_key(|outage| std::cmp::Reverse(outage.frontends()));
        judgement.status.causes = widest.into_iter().take(MAX_NAMED).map(Outage::cause).collect();
        self.report(outages, damage, &mut judgement, now);
        self.accepts_blocks = false;
        if judgement.status.traced > 0 {
            self.resumed.clear();
        }
        judgement.saved = self.save();
        judgement
    }

    fn save(&self) -> Vec<SavedOutage> {
        let foreign = self.outages.values().filter(|it| !it.is_proxys());
        let saved = foreign.map(|it| SavedOutage {
            blocker: it.blocker.text.clone(),
            origins: it.origins.clone(),
        });
        saved.chain(self.resumed.iter().cloned()).take(MAX_OPEN_INCIDENTS).collect()
    }

    /// Counts the frontends, and groups the broken ones by their blockers.
    fn classify<'a>(
        &mut self,
        traces: impl Iterator<Item = &'a Traced> + Clone,
        damage: ProxyDamage,
        status: &mut ServicesStatus,
        now: Instant,
    ) -> BTreeMap<String, Outage> {
        let mut working = HashSet::default();
        for traced in traces.clone().filter(|traced| traced.is_cluster_ip) {
            let passing = traced
                .passages
                .iter()
                .filter(|(_, it)| matches!(it, Passage::Open | Passage::Unknown));
            working.extend(passing.map(|(origin, _)| (traced.frontend.family, origin.clone())));
        }
        let earlier = std::mem::take(&mut self.past);
        let mut outages = BTreeMap::new();
        for traced in traces {
            let (mut is_broken, mut is_intended) = (false, false);
            for (origin, passage) in &traced.passages {
                let id = (traced.frontend, origin.clone());
                let past = earlier.get(&id).copied();
                let present = match passage {
                    Passage::Open | Passage::Unknown => Past::Passed,
                    Passage::Refused => continue,
                    Passage::Blocked(it) if is_proxys(it) && damage.is_carried => Past::Passed,
                    Passage::Blocked(blocker) => {
                        let has_worked = matches!(past, Some(Past::Passed | Past::Broken));
                        let is_outage = match blocker.kind {
                            BlockerKind::ProxyFault => true,
                            BlockerKind::Unlisted if damage.has_drift || damage.is_accepted => {
                                has_worked
                            }
                            BlockerKind::Unlisted => continue,
                            _ if self.accepts_blocks => {
                                is_never_meant(traced, origin, blocker, &working)
                            }
                            // A Service that is made during an outage shares it.
                            _ if past.is_none() && self.is_outage_for(blocker, origin) => true,
                            _ => has_worked || is_never_meant(traced, origin, blocker, &working),
                        };
                        if is_outage {
                            add(&mut outages, blocker, traced, origin, now);
                        }
                        is_intended |= !is_outage && blocker.extent != Extent::Optional;
                        if is_outage { Past::Broken } else { Past::Intended }
                    }
                };
                is_broken |= present == Past::Broken;
                self.past.insert(id, present);
            }
            let is_unknown = traced.passages.iter().any(|(_, it)| *it == Passage::Unknown);
            status.traced += 1;
            status.broken += usize::from(is_broken);
            status.intended += usize::from(!is_broken && is_intended);
            status.unknown += usize::from(!is_broken && !is_intended && is_unknown);
        }
        outages
    }

    fn is_outage_for(&self, blocker: &Blocker, origin: &Origin) -> bool {
        self.outages.get(&blocker.text).is_some_and(|outage| outage.origins.contains(origin))
            || self
                .resumed
                .iter()
                .any(|it| it.blocker == blocker.text && it.origins.contains(origin))
    }

    /// Whether an emptied list of Services has gone altogether. That is no sign that they work.
    fn has_lost_its_family(&self, outage: &Outage) -> bool {
        let Some(list) = outage.blocker.keys.first().filter(|_| outage.untraceable > 0) else {
            return false;
        };
        self.past.keys().all(|(frontend, _)| frontend.family != list.scope.family)
    }

    /// Opens and closes incidents. `self.outages` holds those whose blocker has gone.
    fn report(
        &mut self,
        mut present: BTreeMap<String, Outage>,
        damage: ProxyDamage,
        judgement: &mut Judgement,
        now: Instant,
    ) {
        let mut lingering = Vec::new();
        for (text, outage) in
            std::mem::take(&mut self.outages).into_iter().filter(|(_, it)| it.is_reported)
        {
            let is_still_dark = |other: &Outage| {
                !other.frontends.is_disjoint(&outage.frontends)
                    || other.untraceable + outage.untraceable > 0
            };
            let is_unlisted = judgement.status.traced == 0 || self.has_lost_its_family(&outage);
            // A trace stops at kube-proxy's missing rules, and so misses any block behind them.
            let is_hidden = damage.is_carried && !outage.is_proxys();
            if is_unlisted || is_hidden || present.values().any(is_still_dark) {
                lingering.push((text, outage));
            } else {
                let is_accepted = self.accepts_blocks && !outage.is_proxys();
                judgement.reports.push(Outage { ended: Some(now), is_accepted, ..outage });
            }
        }
        let mut open = lingering.len() + present.values().filter(|it| it.is_reported).count();
        for outage in present.values_mut().filter(|it| !(it.is_proxys() && damage.has_drift)) {
            let has_lasted = now >= outage.since + MIN_OUTAGE;
            judgement.is_pending |= !has_lasted;
            if outage.blocker.kind == BlockerKind::ProxyFault {
                judgement.faults.extend(outage.blocker.keys.first().cloned());
            }
            if has_lasted && outage.is_proxys() {
                judgement.resync_reason =
                    Some(format!("Services are broken: {}", outage.blocker.text));
            }
            if has_lasted && !outage.is_reported && open < MAX_OPEN_INCIDENTS {
                (outage.is_reported, open) = (true, open + 1);
                judgement.reports.push(outage.clone());
            }
        }
        present.extend(lingering);
        self.outages = present;
    }
}

fn add(
    outages: &mut BTreeMap<String, Outage>,
    blocker: &Arc<Blocker>,
    traced: &Traced,
    origin: &Origin,
    now: Instant,
) {
    let outage = outages.entry(blocker.text.clone()).or_insert_with(|| Outage::new(blocker, now));
    outage.frontends.insert(traced.frontend);
    outage.origins.insert(origin.clone());
    outage.services.insert(
        traced.service.as_deref().map_or_else(|| traced.frontend.to_string(), String::from),
    );
}
