//! The objects that have drifted, grouped into incidents: one for each operation that did damage.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::ruleset_state::OwnerId;
use crate::model::HashMap;
use crate::model::incident::{Drift, DriftKind, LostRules, Outcome, Sample, Would};
use crate::model::key::{Backend, Key};
use crate::model::owner::Owner;
use crate::model::reason::{Decision, Reason};
use crate::model::update::{Source, Update, Writer};

/// Identifies an open incident.
pub type IncidentId = u64;

/// What the guard knows of an incident. A worker adds the Services and the flows.
#[derive(Clone, Debug)]
pub struct DriftReport {
    pub outcome: Outcome,
    /// Why it was not repaired.
    pub reason: Option<String>,
    pub decisions: Vec<Reason>,
    /// It has been reported before, while it was still open.
    pub follow_up: bool,
    pub writer: Writer,
    pub source: Source,
    pub drift: Vec<Drift>,
    pub keys: Vec<Key>,
    /// The unguarded chains that the same operation took rules from, each with just those rules.
    pub unguarded: Vec<LostRules>,
    pub samples: Vec<Sample>,
    /// Set where audit mode is why it was not repaired.
    pub would: Option<Would>,
    pub since: Instant,
    pub detected: Instant,
    /// When the first repair was handed to the kernel, and when the last was accepted.
    pub repair: Option<(Instant, Instant)>,
}

/// An object that has just drifted. A shared chain may have done so for several owners.
pub struct NewDrift {
    pub key: Key,
    pub kinds: Vec<(OwnerId, DriftKind)>,
}

/// Why an object's last repair failed, and when to try again.
pub struct Refusal {
    pub reason: String,
    pub retry_at: Instant,
}

/// The state of one drifted object.
#[derive(Default)]
pub struct Drifted {
    pub incident: IncidentId,
    pub owners: Vec<OwnerId>,
    /// Since when it is known that its owner may have written unseen.
    pub maybe_stale: Option<Instant>,
    /// When it drifted.
    since: Option<Instant>,
    /// Its expected version has been checked against the API.
    is_pruned: bool,
    /// nfmend is taking out what it restored, which it may do after standing down.
    pub is_cleanup: bool,
    /// Since when another program has held the lock that its repair needs.
    pub locked_since: Option<Instant>,
    /// Plans that held it and did not mend it.
    pub attempts: u32,
    pub refusal: Option<Refusal>,
}

struct OpenIncident {
    report: DriftReport,
    /// How many of its objects are still drifted.
    open: usize,
    /// It is nfmend's own clean-up, and is never reported.
    is_quiet: bool,
    /// The kernel's refusal of its repair has been reported.
    has_failed: bool,
}

/// All open drift of one store.
#[derive(Default)]
pub struct DriftTracker {
    pub drifted: HashMap<Key, Drifted>,
    incidents: BTreeMap<IncidentId, OpenIncident>,
    /// The number of drifted objects of each owner.
    counts: BTreeMap<OwnerId, usize>,
    last_id: IncidentId,
    /// Spares the search for objects that may be stale, which the loop makes on every turn.
    has_marked_stale: bool,
}

impl OpenIncident {
    fn is_unreported(&self) -> bool {
        !self.is_quiet && !self.report.follow_up
    }
}

impl Drifted {
    /// Whether no refusal holds its repair back.
    pub fn is_due(&self, now: Instant) -> bool {
        self.refusal.as_ref().is_none_or(|refusal| now >= refusal.retry_at)
    }
}

impl DriftReport {
    pub fn new(cause: &Update, drift: Vec<Drift>, keys: Vec<Key>, now: Instant) -> Self {
        Self {
            outcome: Outcome::Reported,
            reason: None,
            decisions: Vec::new(),
            follow_up: false,
            writer: cause.writer.clone(),
            source: cause.source,
            drift,
            keys,
            unguarded: Vec::new(),
            samples: Vec::new(),
            would: None,
            since: cause.since,
            detected: now,
            repair: None,
        }
    }

    /// Whether an operator has been told of it, or nfmend has written because of it.
    pub fn has_had_effect(&self) -> bool {
        self.follow_up || self.repair.is_some()
    }

    fn count(&mut self, backend: Backend, owner: &str, kind: DriftKind) {
        let mut all = self.drift.iter_mut();
        match all.find(|it| it.backend == backend && it.kind == kind && it.owner == owner) {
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

    /// The owners that have drift.
    pub fn owners(&self) -> BTreeSet<OwnerId> {
        self.counts.iter().filter(|(_, count)| **count > 0).map(|(owner, _)| *owner).collect()
    }

    /// Who opened the incident that an object belongs to.
    pub fn writer_of(&self, key: &Key) -> Option<&Writer> {
        Some(&self.incidents.get(&self.drifted.get(key)?.incident)?.report.writer)
    }

    /// A drifted object, and the report so far on its incident.
    pub fn get_mut(&mut self, key: &Key) -> Option<(&mut Drifted, &mut DriftReport)> {
        let drifted = self.drifted.get_mut(key)?;
        let report = &mut self.incidents.get_mut(&drifted.incident)?.report;
        Some((drifted, report))
    }

    /// Adds a decision's reason to the incident that it concerns, if there is one.
    pub fn note(&mut self, decision: &Decision) {
        if let Some((_, report)) = self.get_mut(&decision.key)
            && !report.decisions.contains(&decision.reason)
        {
            report.decisions.push(decision.reason);
        }
    }

    /// Records new drift, as part of the incident `into` if that is still open and unreported.
    /// Returns the incident that holds it. Without a cause it is never reported.
    pub fn open(
        &mut self,
        found: Vec<NewDrift>,
        cause: Option<&Update>,
        into: Option<IncidentId>,
        owners: &[Owner],
        now: Instant,
    ) -> Option<IncidentId> {
        if found.is_empty() {
            return None;
        }
        let id = match (into, cause) {
            (Some(id), Some(_))
                if self.incidents.get(&id).is_some_and(OpenIncident::is_unreported) =>
            {
                id
            }
            _ => self.last_id + 1,
        };
        self.last_id = self.last_id.max(id);
        let incident = self.incidents.entry(id).or_insert_with(|| {
            let own = Update::unexplained(Writer::Nfmend, now);
            let report = DriftReport::new(cause.unwrap_or(&own), Vec::new(), Vec::new(), now);
            OpenIncident { report, open: 0, is_quiet: cause.is_none(), has_failed: false }
        });
        incident.open += found.len();
        self.drifted.reserve(found.len());
        for NewDrift { key, kinds } in found {
            for &(owner, kind) in &kinds {
                incident.report.count(key.scope.backend, &owners[owner].name, kind);
                *self.counts.entry(owner).or_default() += 1;
            }
            let owners = kinds.iter().map(|(owner, _)| *owner).collect();
            let drifted = Drifted { incident: id, owners, since: Some(now), ..Drifted::default() };
            self.drifted.insert(key.clone(), drifted);
            incident.report.keys.push(key);
        }
        incident.report.drift.sort_by_key(|drift| {
            (drift.backend, owners.iter().position(|owner| owner.name == drift.owner), drift.kind)
        });
        Some(id)
    }

    pub fn set_owners(&mut self, key: &Key, owners: Vec<OwnerId>) {
        let Some(drifted) = self.drifted.get_mut(key).filter(|_| !owners.is_empty()) else {
            return;
        };
        for &owner in &owners {
            *self.counts.entry(owner).or_default() += 1;
        }
        for owner in std::mem::replace(&mut drifted.owners, owners) {
            self.counts.entry(owner).and_modify(|count| *count -= 1);
        }
    }

    /// Notes that an object is in sync. Returns its incident's report, if it was the last of it.
    pub fn close(&mut self, key: &Key, outcome: Outcome) -> Option<DriftReport> {
        let drifted = self.drifted.remove(key)?;
        for owner in drifted.owners {
            self.counts.entry(owner).and_modify(|count| *count -= 1);
        }
        if self.drifted.is_empty() {
            self.drifted.shrink_to_fit();
            self.has_marked_stale = false;
        }
        let incident = self.incidents.get_mut(&drifted.incident)?;
        incident.open -= 1;
        if incident.open > 0 {
            return None;
        }
        let OpenIncident { report, is_quiet, .. } = self.incidents.remove(&drifted.incident)?;
        (!is_quiet).then_some(DriftReport { outcome, ..report })
    }

    /// The drifted objects whose incident has not been reported yet, or not as refused.
    pub fn unreported(&self) -> impl Iterator<Item = (&Key, &Drifted)> {
        self.drifted.iter().filter(move |(_, drifted)| {
            self.incidents.get(&drifted.incident).is_some_and(|it| {
                it.is_unreported() || drifted.refusal.is_some() && !it.is_quiet && !it.has_failed
            })
        })
    }

    /// Reports incidents that stay open, each with its reason.
    pub fn report(&mut self, reasons: BTreeMap<IncidentId, (Outcome, String)>) -> Vec<DriftReport> {
        let mut reports = Vec::new();
        for (id, (outcome, reason)) in reasons {
            if let Some(OpenIncident { report, has_failed, .. }) = self.incidents.get_mut(&id)
                && (!report.follow_up || outcome == Outcome::Failed)
            {
                *has_failed = outcome == Outcome::Failed;
                reports.push(DriftReport { outcome, reason: Some(reason), ..report.clone() });
                report.follow_up = true;
            }
        }
        reports
    }

    pub fn mark_cleanup<'a>(&mut self, keys: impl Iterator<Item = &'a Key>) {
        for key in keys {
            if let Some(drifted) = self.drifted.get_mut(key) {
                (drifted.is_cleanup, drifted.maybe_stale) = (true, None);
            }
        }
    }

    /// Whether any of an owner's restored objects still waits to be taken out.
    pub fn is_cleaning_up(&self, owner: OwnerId) -> bool {
        self.drifted
            .values()
            .any(|it| it.is_cleanup && it.refusal.is_none() && it.owners.contains(&owner))
    }

    pub fn maybe_stale(&self) -> impl Iterator<Item = &Key> {
        self.drifted.iter().filter(|(_, it)| it.maybe_stale.is_some()).map(|(key, _)| key)
    }

    pub fn has_maybe_stale(&self, owner: OwnerId) -> bool {
        self.has_marked_stale
            && self
                .drifted
                .values()
                .any(|it| it.maybe_stale.is_some() && it.owners.contains(&owner))
    }

    pub fn mark_maybe_stale(&mut self, keys: &[Key], now: Instant) {
        for key in keys {
            if let Some(drifted) = self.drifted.get_mut(key) {
                // Where no write can be named, each of kube-proxy's would begin the wait anew.
                drifted.maybe_stale.get_or_insert(now);
                self.has_marked_stale = true;
            }
        }
    }

    /// When the last of an owner's drifted objects drifted.
    pub fn newest(&self, owner: OwnerId) -> Option<Instant> {
        self.drifted
            .values()
            .filter(|it| it.owners.contains(&owner))
            .filter_map(|it| it.since)
            .max()
    }

    /// Marks as pruned what a view of the API from `as_of` can clear, and what was damaged before
    /// `old_before`. Returns `None` if there is no such object, else whether any was maybe stale.
    pub fn mark_pruned(
        &mut self,
        owner: OwnerId,
        as_of: Instant,
        old_before: Option<Instant>,
    ) -> Option<bool> {
        let (mut is_any_due, mut was_any_stale) = (false, false);
        for drifted in self.drifted.values_mut().filter(|drifted| drifted.owners.contains(&owner)) {
            let detected = self.incidents.get(&drifted.incident).map(|it| it.report.detected);
            let is_due = match drifted.maybe_stale {
                Some(since) => as_of >= since,
                None => !drifted.is_pruned && detected < old_before,
            };
            if is_due {
                (is_any_due, drifted.is_pruned) = (true, true);
                was_any_stale |= drifted.maybe_stale.take().is_some();
            }
        }
        is_any_due.then_some(was_any_stale)
    }

    pub fn retry_refused(&mut self, now: Instant) {
        for refusal in self.drifted.values_mut().filter_map(|drifted| drifted.refusal.as_mut()) {
            refusal.retry_at = now;
        }
    }

    /// Gives owners their numbers in a new list, and drops those that it lacks.
    pub fn renumber(&mut self, number: impl Fn(OwnerId) -> Option<OwnerId>) {
        self.counts.clear();
        for drifted in self.drifted.values_mut() {
            drifted.owners = drifted.owners.iter().filter_map(|&owner| number(owner)).collect();
            for &owner in &drifted.owners {
                *self.counts.entry(owner).or_default() += 1;
            }
        }
    }
}
