//! Open drift. What one update damaged is one case, which becomes one incident.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::owner_state::Suspension;
use super::ruleset_state::OwnerId;
use crate::model::HashMap;
use crate::model::incident::{Drift, DriftKind, Outcome};
use crate::model::key::{Backend, Key};
use crate::model::owner::Owner;
use crate::model::update::{Source, Update, Writer};

/// Identifies an open case.
pub type IncidentId = u64;

/// What is to be said of a case.
#[derive(Clone, Debug)]
pub struct DriftReport {
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub follow_up: bool,
    pub writer: Writer,
    pub source: Source,
    pub drift: Vec<Drift>,
    pub keys: Vec<Key>,
    pub since: Instant,
    pub detected: Instant,
    /// When the first repair was handed to the kernel, and when the last was accepted.
    pub repair: Option<(Instant, Instant)>,
}

/// Why an object is not being repaired.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    Suspension(Suspension),
    StoodDown,
    /// Its owner may have written unseen, so the expected state may be stale.
    Doubt(Instant),
    Refused(String),
    Fight,
}

pub struct Drifted {
    pub case: IncidentId,
    pub owners: Vec<OwnerId>,
    pub doubt: Option<Instant>,
    is_vetted: bool,
    /// nfmend is taking out what it restored, which it may do after standing down.
    pub is_cleanup: bool,
    /// Since when another program has held the lock that its repair needs.
    pub locked_since: Option<Instant>,
    /// Plans that held it and did not mend it.
    pub attempts: u32,
    pub refusal: Option<(String, Instant)>,
}

struct OpenIncident {
    report: DriftReport,
    open: usize,
    /// nfmend's own tidying, which is no incident.
    is_quiet: bool,
}

#[derive(Default)]
pub struct DriftTracker {
    pub drifted: HashMap<Key, Drifted>,
    drift: BTreeMap<u64, OpenIncident>,
    /// The number of drifted objects of each owner.
    counts: BTreeMap<OwnerId, usize>,
    last_id: IncidentId,
    /// Spares the search for doubt, which the loop makes on every turn.
    may_have_doubt: bool,
}

impl OpenIncident {
    fn is_unreported(&self) -> bool {
        !self.is_quiet && !self.report.follow_up
    }
}

impl DriftReport {
    pub fn new(cause: &Update, drift: Vec<Drift>, keys: Vec<Key>, now: Instant) -> Self {
        Self {
            outcome: Outcome::Reported,
            reason: None,
            follow_up: false,
            writer: cause.writer.clone(),
            source: cause.source,
            drift,
            keys,
            since: cause.since,
            detected: now,
            repair: None,
        }
    }

    fn count(&mut self, backend: Backend, owner: &str, kind: DriftKind) {
        let is_same =
            |it: &&mut Drift| it.backend == backend && it.kind == kind && it.owner == owner;
        match self.drift.iter_mut().find(is_same) {
            Some(drift) => drift.objects += 1,
            None => self.drift.push(Drift { backend, owner: owner.into(), kind, objects: 1 }),
        }
    }
}

impl DriftTracker {
    pub fn holds(&self, key: &Key) -> bool {
        !self.drifted.is_empty() && self.drifted.contains_key(key)
    }

    pub fn keys(&self) -> Vec<Key> {
        self.drifted.keys().cloned().collect()
    }

    pub fn keys_of(&self, owner: OwnerId) -> Vec<Key> {
        let own = self.drifted.iter().filter(|(_, drifted)| drifted.owners.contains(&owner));
        own.map(|(key, _)| key.clone()).collect()
    }

    pub fn owners(&self) -> BTreeSet<OwnerId> {
        self.counts.iter().filter(|(_, count)| **count > 0).map(|(owner, _)| *owner).collect()
    }

    /// The verdict so far on the case that an object belongs to.
    pub fn report_on(&mut self, key: &Key) -> Option<&mut DriftReport> {
        Some(&mut self.drift.get_mut(&self.drifted.get(key)?.case)?.report)
    }

    /// Records new drift, as part of the case `into` if that is still open and unreported.
    /// Returns the case that holds it. Without a cause it is no incident.
    pub fn open(
        &mut self,
        found: Vec<(Key, Vec<(OwnerId, DriftKind)>)>,
        cause: Option<&Update>,
        into: Option<IncidentId>,
        owners: &[Owner],
        now: Instant,
    ) -> Option<IncidentId> {
        if found.is_empty() {
            return None;
        }
        let is_joinable = |id: &IncidentId| {
            cause.is_some() && self.drift.get(id).is_some_and(OpenIncident::is_unreported)
        };
        let id = into.filter(is_joinable).unwrap_or(self.last_id + 1);
        self.last_id = self.last_id.max(id);
        let case = self.drift.entry(id).or_insert_with(|| {
            let own = Update::unexplained(Writer::Nfmend, now);
            let report = DriftReport::new(cause.unwrap_or(&own), Vec::new(), Vec::new(), now);
            OpenIncident { report, open: 0, is_quiet: cause.is_none() }
        });
        case.open += found.len();
        self.drifted.reserve(found.len());
        for (key, findings) in found {
            for &(owner, kind) in &findings {
                case.report.count(key.scope.backend, &owners[owner].name, kind);
                *self.counts.entry(owner).or_default() += 1;
            }
            let drifted = Drifted {
                case: id,
                owners: findings.iter().map(|(owner, _)| *owner).collect(),
                doubt: None,
                is_vetted: false,
                is_cleanup: false,
                locked_since: None,
                attempts: 0,
                refusal: None,
            };
            self.drifted.insert(key.clone(), drifted);
            case.report.keys.push(key);
        }
        let rank = |name: &str| owners.iter().position(|owner| owner.name == name);
        case.report.drift.sort_by_key(|drift| (drift.backend, rank(&drift.owner), drift.kind));
        Some(id)
    }

    pub fn mark_cleanup<'a>(&mut self, keys: impl Iterator<Item = &'a Key>) {
        for key in keys {
            if let Some(drifted) = self.drifted.get_mut(key) {
                (drifted.is_cleanup, drifted.doubt) = (true, None);
            }
        }
    }

    /// Whether any of an owner's restored objects still waits to be taken out.
    pub fn is_cleaning_up(&self, owner: OwnerId) -> bool {
        let is_pending = |it: &Drifted| it.is_cleanup && it.refusal.is_none();
        self.drifted.values().any(|it| is_pending(it) && it.owners.contains(&owner))
    }

    pub fn has_doubt(&self, owner: OwnerId) -> bool {
        self.may_have_doubt
            && self.drifted.values().any(|it| it.doubt.is_some() && it.owners.contains(&owner))
    }

    /// Notes that an object is in sync. If it was the last of its case, that is now over.
    pub fn close(&mut self, key: &Key, outcome: Outcome) -> Option<DriftReport> {
        let drifted = self.drifted.remove(key)?;
        for owner in drifted.owners {
            self.counts.entry(owner).and_modify(|count| *count -= 1);
        }
        if self.drifted.is_empty() {
            self.drifted.shrink_to_fit();
            self.may_have_doubt = false;
        }
        let case = self.drift.get_mut(&drifted.case)?;
        case.open -= 1;
        if case.open > 0 {
            return None;
        }
        let OpenIncident { report, is_quiet, .. } = self.drift.remove(&drifted.case)?;
        (!is_quiet).then_some(DriftReport { outcome, ..report })
    }

    /// The drifted objects whose case has had no incident yet.
    pub fn unreported(&self) -> impl Iterator<Item = (&Key, &Drifted)> {
        self.drifted.iter().filter(move |(_, drifted)| {
            self.drift.get(&drifted.case).is_some_and(OpenIncident::is_unreported)
        })
    }

    /// Reports cases that stay open, each with its reason.
    pub fn report(&mut self, reasons: BTreeMap<u64, (Outcome, String)>) -> Vec<DriftReport> {
        let report = |(id, (outcome, reason))| {
            let open = &mut self.drift.get_mut(&id)?.report;
            let report = DriftReport { outcome, reason: Some(reason), ..open.clone() };
            open.follow_up = true;
            Some(report)
        };
        reasons.into_iter().filter_map(report).collect()
    }

    pub fn doubted(&self) -> impl Iterator<Item = &Key> {
        self.drifted.iter().filter(|(_, drifted)| drifted.doubt.is_some()).map(|(key, _)| key)
    }

    pub fn doubt(&mut self, keys: &[Key], now: Instant) {
        for key in keys {
            if let Some(drifted) = self.drifted.get_mut(key) {
                drifted.doubt = Some(now);
                self.may_have_doubt = true;
            }
        }
    }

    /// Marks as vetted what is in doubt from before `as_of`, or was damaged before `aged`.
    /// Returns `None` if there is no such thing, else whether any was in doubt.
    pub fn vet(&mut self, owner: OwnerId, as_of: Instant, aged: Option<Instant>) -> Option<bool> {
        let mut found = None;
        for drifted in self.drifted.values_mut().filter(|drifted| drifted.owners.contains(&owner)) {
            let is_aged = || {
                self.drift
                    .get(&drifted.case)
                    .zip(aged)
                    .is_some_and(|(case, aged)| case.report.detected < aged)
            };
            let is_due = drifted
                .doubt
                .map_or_else(|| !drifted.is_vetted && is_aged(), |since| as_of >= since);
            if is_due {
                found = Some(drifted.doubt.take().is_some() | found.unwrap_or(false));
                drifted.is_vetted = true;
            }
        }
        found
    }

    pub fn retry_refused(&mut self, now: Instant) {
        self.drifted
            .values_mut()
            .filter_map(|drifted| drifted.refusal.as_mut())
            .for_each(|(_, retry)| *retry = now);
    }

    /// Gives owners their numbers in a new list, and drops those that it lacks.
    pub fn renumber(&mut self, number: impl Fn(OwnerId) -> Option<OwnerId>) {
        self.counts.clear();
        for drifted in self.drifted.values_mut() {
            drifted.owners = drifted.owners.iter().filter_map(|&owner| number(owner)).collect();
            drifted.owners.iter().for_each(|&owner| *self.counts.entry(owner).or_default() += 1);
        }
    }
}
