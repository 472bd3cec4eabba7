//! The objects that have drifted, grouped into incidents: one for each operation that did damage.

mod editors;
mod report;
mod samples;
mod unguarded;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use self::editors::Editors;
pub use self::report::DriftReport;
use self::unguarded::UnguardedLosses;
use super::expected::Rulesets;
use super::roster::{OwnerId, Roster};
use super::saved::{Saved, SavedDrift};
use crate::model::HashMap;
use crate::model::incident::{DriftKind, Outcome};
use crate::model::key::Key;
use crate::model::reason::Reason;
use crate::model::update::{Plan, Update, Writer};

/// Damage older than this may have made kube-proxy's syncs fail, leaving the expected state behind.
const MAX_FRESH_DAMAGE: Duration = Duration::from_millis(500);

/// Identifies an open incident.
pub type IncidentId = u64;

/// An object that has just drifted. A shared chain may have done so for several owners.
struct NewDrift {
    key: Key,
    kinds: Vec<(OwnerId, DriftKind)>,
}

/// The state of one drifted object.
pub struct Drifted {
    pub incident: IncidentId,
    pub owners: Vec<OwnerId>,
    /// Since when it is known that its owner may have written unseen.
    pub maybe_stale: Option<Instant>,
    /// nfmend is taking out what it restored, which it may do after standing down.
    pub is_cleanup: bool,
    /// When it drifted.
    since: Instant,
    /// Its expected version has been checked against the API.
    is_pruned: bool,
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

/// What new drift is put down to.
#[derive(Clone, Copy)]
pub struct Cause<'a> {
    pub update: &'a Update,
    /// The incident that the same writer has open.
    pub incident: Option<IncidentId>,
}

/// What one round of changes did to the drift.
#[derive(Default)]
pub struct Settled {
    /// The incident that holds the new drift.
    pub incident: Option<IncidentId>,
    /// The shared chains whose jumps only have to go behind a returned foreign rule.
    pub overtaken: Vec<Key>,
    pub mended: Vec<Key>,
    /// The incidents that have ended.
    pub reports: Vec<DriftReport>,
}

/// All open drift of one store.
#[derive(Default)]
pub struct DriftTracker {
    drifted: HashMap<Key, Drifted>,
    incidents: BTreeMap<IncidentId, OpenIncident>,
    /// The number of drifted objects of each owner.
    counts: BTreeMap<OwnerId, usize>,
    last_id: IncidentId,
    /// The objects that a ruling has found maybe stale, until their drift is on record.
    doubted: Vec<Key>,
    /// Spares the search for objects that may be stale, which the loop makes on every turn.
    has_marked_stale: bool,
    pub unguarded: UnguardedLosses,
    pub editors: Editors,
}

impl OpenIncident {
    fn is_unreported(&self) -> bool {
        !self.is_quiet && !self.report.follow_up
    }
}

impl DriftTracker {
    pub fn is_empty(&self) -> bool {
        self.drifted.is_empty()
    }

    pub fn holds(&self, key: &Key) -> bool {
        !self.drifted.is_empty() && self.drifted.contains_key(key)
    }

    pub fn get(&self, key: &Key) -> Option<&Drifted> {
        self.drifted.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Drifted)> {
        self.drifted.iter()
    }

    /// One owner's drifted objects.
    pub fn of(&self, owner: OwnerId) -> impl Iterator<Item = (&Key, &Drifted)> {
        self.iter().filter(move |(_, drifted)| drifted.owners.contains(&owner))
    }

    pub fn keys(&self) -> Vec<Key> {
        self.drifted.keys().cloned().collect()
    }

    pub fn keys_of(&self, owner: OwnerId) -> Vec<Key> {
        self.of(owner).map(|(key, _)| key.clone()).collect()
    }

    pub fn affects(&self, owner: OwnerId) -> bool {
        self.counts.get(&owner).is_some_and(|&count| count > 0)
    }

    /// The owners that have drift.
    pub fn owners(&self) -> BTreeSet<OwnerId> {
        self.counts.iter().filter(|(_, count)| **count > 0).map(|(owner, _)| *owner).collect()
    }

    /// The owners for whom a repair of this object restores something.
    pub fn restored_for(&self, key: &Key) -> &[OwnerId] {
        self.get(key).filter(|drifted| !drifted.is_cleanup).map_or(&[], |drifted| &drifted.owners)
    }

    /// When the last of an owner's drifted objects drifted.
    pub fn newest(&self, owner: OwnerId) -> Option<Instant> {
        self.of(owner).map(|(_, drifted)| drifted.since).max()
    }

    /// The report so far on the incident that an object belongs to.
    pub fn report_on(&self, key: &Key) -> Option<&DriftReport> {
        Some(&self.incidents.get(&self.drifted.get(key)?.incident)?.report)
    }

    fn report_mut(&mut self, key: &Key) -> Option<&mut DriftReport> {
        Some(&mut self.incidents.get_mut(&self.drifted.get(key)?.incident)?.report)
    }

    /// Whether an object's incident has yet to be reported, or to be reported as refused.
    pub fn is_unreported(&self, drifted: &Drifted, is_refused: bool) -> bool {
        let incident = self.incidents.get(&drifted.incident);
        incident
            .is_some_and(|it| it.is_unreported() || is_refused && !it.is_quiet && !it.has_failed)
    }

    pub fn maybe_stale(&self) -> impl Iterator<Item = &Key> {
        self.drifted.iter().filter(|(_, it)| it.maybe_stale.is_some()).map(|(key, _)| key)
    }

    pub fn has_maybe_stale(&self, owner: OwnerId) -> bool {
        self.has_marked_stale && self.of(owner).any(|(_, drifted)| drifted.maybe_stale.is_some())
    }

    /// Takes the objects that have changed, each with whether it is in sync. New drift without a
    /// `cause` is nfmend's own clean-up, and no incident. Drift that has ended gets `outcome`.
    pub fn update(
        &mut self,
        rules: &Rulesets,
        changed: Vec<(Key, bool)>,
        cause: Option<Cause<'_>>,
        outcome: Outcome,
        now: Instant,
    ) -> Settled {
        let (mut settled, roster) = (Settled::default(), rules.roster());
        let (mut damaged, mut overtaken, mut again) = (Vec::new(), Vec::new(), Vec::new());
        for (key, is_in_sync) in changed {
            match (self.holds(&key), is_in_sync) {
                (false, true) => {}
                (true, true) => settled.mended.push(key),
                (false, false) if rules.is_only_overtaken(&key) => {
                    settled.overtaken.push(key.clone());
                    overtaken.push(NewDrift { kinds: rules.drift_kinds(&key), key });
                }
                (false, false) => damaged.push(NewDrift { kinds: rules.drift_kinds(&key), key }),
                (true, false) => {
                    // A shared chain may be mended for one owner and not for another.
                    if rules.has_layout(&key) {
                        self.set_owners(
                            &key,
                            rules.drift_kinds(&key).iter().map(|it| it.0).collect(),
                        );
                    }
                    again.extend(cause.is_some().then_some(key));
                }
            }
        }
        self.open(overtaken, None, roster, now);
        let cause = cause.filter(|it| !is_owners_doing(&it.update.writer, &damaged, roster));
        let sampled = samples::choose(&damaged, again, rules);
        settled.incident = self.open(damaged, cause, roster, now);
        for sample in sampled {
            if let Some(report) = self.report_mut(&sample.key) {
                samples::add(&mut report.samples, sample);
            }
        }
        let ended = settled.mended.iter().filter_map(|key| self.close(key, outcome));
        settled.reports = ended.filter(|report| !report.is_own_write_in_steps(roster)).collect();
        let doubted = std::mem::take(&mut self.doubted);
        self.mark_maybe_stale(&doubted, now);
        settled
    }

    /// Records new drift, and returns the incident that holds it.
    fn open(
        &mut self,
        found: Vec<NewDrift>,
        cause: Option<Cause<'_>>,
        roster: &Roster,
        now: Instant,
    ) -> Option<IncidentId> {
        if found.is_empty() {
            return None;
        }
        let earlier = cause.and_then(|cause| cause.incident);
        let joined =
            earlier.filter(|id| self.incidents.get(id).is_some_and(OpenIncident::is_unreported));
        let id = joined.unwrap_or(self.last_id + 1);
        self.last_id = self.last_id.max(id);
        let incident = self.incidents.entry(id).or_insert_with(|| {
            let own = Update::unexplained(Writer::Nfmend, now);
            let update = cause.map_or(&own, |cause| cause.update);
            let report = DriftReport::new(update, Vec::new(), Vec::new(), now);
            OpenIncident { report, open: 0, is_quiet: cause.is_none(), has_failed: false }
        });
        incident.open += found.len();
        self.drifted.reserve(found.len());
        for NewDrift { key, kinds } in found {
            for &(owner, kind) in &kinds {
                incident.report.count(key.scope.backend, &roster[owner].name, kind);
                *self.counts.entry(owner).or_default() += 1;
            }
            let drifted = Drifted {
                incident: id,
                owners: kinds.iter().map(|(owner, _)| *owner).collect(),
                maybe_stale: None,
                is_cleanup: false,
                since: now,
                is_pruned: false,
            };
            self.drifted.insert(key.clone(), drifted);
            incident.report.keys.push(key);
        }
        incident.report.drift.sort_by_key(|drift| {
            (drift.backend, roster.iter().position(|(_, it)| it.name == drift.owner), drift.kind)
        });
        Some(id)
    }

    fn set_owners(&mut self, key: &Key, owners: Vec<OwnerId>) {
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
    fn close(&mut self, key: &Key, outcome: Outcome) -> Option<DriftReport> {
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

    /// Adds a reason to the incident that an object belongs to, if there is one.
    pub fn note(&mut self, reason: Reason, key: &Key) {
        if let Some(report) = self.report_mut(key).filter(|it| !it.decisions.contains(&reason)) {
            report.decisions.push(reason);
        }
    }

    /// Notes that the kernel has taken a plan which was handed over at `sent`.
    pub fn note_repair(&mut self, plan: &Plan, sent: Instant, now: Instant) {
        for edit in plan {
            if let Some(report) = self.report_mut(&edit.key) {
                report.repair = Some((report.repair.map_or(sent, |(first, _)| first), now));
            }
        }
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

    /// Marks objects that nfmend is taking out again, having restored them.
    pub fn mark_cleanup<'a>(&mut self, keys: impl Iterator<Item = &'a Key>) {
        for key in keys {
            if let Some(drifted) = self.drifted.get_mut(key) {
                (drifted.is_cleanup, drifted.maybe_stale) = (true, None);
            }
        }
    }

    /// Has the next `update` mark these objects as maybe stale, if they have drifted.
    pub fn doubt(&mut self, keys: Vec<Key>) {
        self.doubted.extend(keys);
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

    /// Marks as pruned what a view of the API from `as_of` can clear, and what was damaged a while
    /// ago. Returns `None` if there is no such object, else whether any was maybe stale.
    pub fn mark_pruned(&mut self, owner: OwnerId, as_of: Instant, now: Instant) -> Option<bool> {
        let old_before = now.checked_sub(MAX_FRESH_DAMAGE);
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

    pub fn tick(&mut self, now: Instant) {
        // A slow script's incident is reported long after the first of its losses.
        if !self.incidents.values().any(OpenIncident::is_unreported) {
            self.unguarded.expire(now);
        }
        self.editors.expire(now);
    }

    /// Drops the owners that the new roster lacks.
    pub fn reconfigure(&mut self, roster: &Roster) {
        self.counts.retain(|id, _| roster.ids().contains(id));
        for drifted in self.drifted.values_mut() {
            drifted.owners.retain(|id| roster.ids().contains(id));
        }
        self.editors = Editors::default();
    }

    pub fn save(&self, rules: &Rulesets, saved: &mut Saved) {
        for (key, drifted) in &self.drifted {
            saved.rules.drifted.push(SavedDrift {
                key: key.clone(),
                expected: rules.expected().get(key).cloned(),
                maybe_stale: drifted.maybe_stale.is_some(),
            });
        }
    }

    pub fn restore(&mut self, saved: &Saved) {
        let stale = saved.rules.drifted.iter().filter(|drift| drift.maybe_stale);
        self.doubted.extend(stale.map(|drift| drift.key.clone()));
    }
}

/// Drift that an owner's own write leaves, such as a second copy of its jump, is no incident.
fn is_owners_doing(writer: &Writer, drift: &[NewDrift], roster: &Roster) -> bool {
    let Writer::Known(process) = writer else { return false };
    drift.iter().flat_map(|drift| &drift.kinds).all(|&(owner, _)| roster[owner].wrote(process))
}
