//! Open drift. What one update damaged is one case, which becomes one incident.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::book::OwnerId;
use super::standing::Brake;
use crate::model::HashMap;
use crate::model::incident::{Drift, DriftKind, Outcome};
use crate::model::key::Key;
use crate::model::owner::Owner;
use crate::model::update::{Source, Update, Writer};

/// What is to be said of a case.
#[derive(Clone, Debug)]
pub struct Verdict {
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
    Brake(Brake),
    StoodDown,
    /// Its owner may have written unseen, so the expected state may be stale.
    Doubt(Instant),
    Refused(String),
    Fight,
}

pub struct Drifted {
    pub case: u64,
    pub owners: Vec<OwnerId>,
    pub doubt: Option<Instant>,
    is_vetted: bool,
    /// Plans that held it and did not mend it.
    pub attempts: u32,
    pub refusal: Option<(String, Instant)>,
}

struct Case {
    verdict: Verdict,
    open: usize,
    /// nfmend's own tidying, which is no incident.
    is_quiet: bool,
}

#[derive(Default)]
pub struct Cases {
    pub drifted: HashMap<Key, Drifted>,
    cases: BTreeMap<u64, Case>,
    /// The number of drifted objects of each owner.
    counts: BTreeMap<OwnerId, usize>,
    last_id: u64,
}

impl Verdict {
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
}

impl Cases {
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
    pub fn verdict_on(&mut self, key: &Key) -> Option<&mut Verdict> {
        Some(&mut self.cases.get_mut(&self.drifted.get(key)?.case)?.verdict)
    }

    pub fn open(
        &mut self,
        found: Vec<(Key, Vec<(OwnerId, DriftKind)>)>,
        cause: Option<&Update>,
        owners: &[Owner],
        now: Instant,
    ) {
        if found.is_empty() {
            return;
        }
        self.last_id += 1;
        self.drifted.reserve(found.len());
        let mut totals: BTreeMap<_, usize> = BTreeMap::new();
        let mut keys = Vec::with_capacity(found.len());
        for (key, findings) in found {
            for &(owner, kind) in &findings {
                *totals.entry((key.scope.backend, owner, kind)).or_default() += 1;
                *self.counts.entry(owner).or_default() += 1;
            }
            let owners = findings.iter().map(|(owner, _)| *owner).collect();
            let drifted = Drifted {
                case: self.last_id,
                owners,
                doubt: None,
                is_vetted: false,
                attempts: 0,
                refusal: None,
            };
            self.drifted.insert(key.clone(), drifted);
            keys.push(key);
        }
        let drift = totals.into_iter().map(|((backend, owner, kind), objects)| Drift {
            backend,
            owner: owners[owner].name.clone(),
            kind,
            objects,
        });
        let own = Update::unexplained(Writer::Nfmend, now);
        let (open, verdict) =
            (keys.len(), Verdict::new(cause.unwrap_or(&own), drift.collect(), keys, now));
        self.cases.insert(self.last_id, Case { verdict, open, is_quiet: cause.is_none() });
    }

    /// Notes that an object is in sync. If it was the last of its case, that is now over.
    pub fn close(&mut self, key: &Key, outcome: Outcome) -> Option<Verdict> {
        let drifted = self.drifted.remove(key)?;
        for owner in drifted.owners {
            self.counts.entry(owner).and_modify(|count| *count -= 1);
        }
        if self.drifted.is_empty() {
            self.drifted.shrink_to_fit();
        }
        let case = self.cases.get_mut(&drifted.case)?;
        case.open -= 1;
        if case.open > 0 {
            return None;
        }
        let Case { verdict, is_quiet, .. } = self.cases.remove(&drifted.case)?;
        (!is_quiet).then_some(Verdict { outcome, ..verdict })
    }

    /// The drifted objects whose case has had no incident yet.
    pub fn unreported(&self) -> impl Iterator<Item = (&Key, &Drifted)> {
        let is_unreported = |case: &Case| !case.is_quiet && !case.verdict.follow_up;
        self.drifted
            .iter()
            .filter(move |(_, drifted)| self.cases.get(&drifted.case).is_some_and(is_unreported))
    }

    /// Reports cases that stay open, each with its reason.
    pub fn report(&mut self, reasons: BTreeMap<u64, (Outcome, String)>) -> Vec<Verdict> {
        let report = |(id, (outcome, reason))| {
            let verdict = &mut self.cases.get_mut(&id)?.verdict;
            let report = Verdict { outcome, reason: Some(reason), ..verdict.clone() };
            verdict.follow_up = true;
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
            }
        }
    }

    /// Marks as vetted what is in doubt from before `as_of`, or was damaged before `aged`.
    /// Returns `None` if there is no such thing, else whether any was in doubt.
    pub fn vet(&mut self, owner: OwnerId, as_of: Instant, aged: Option<Instant>) -> Option<bool> {
        let mut found = None;
        for drifted in self.drifted.values_mut().filter(|drifted| drifted.owners.contains(&owner)) {
            let is_aged = || {
                self.cases
                    .get(&drifted.case)
                    .zip(aged)
                    .is_some_and(|(case, aged)| case.verdict.detected < aged)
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
