//! Compares where the rules lead with what the Kubernetes API wants.
//!
//! kube-proxy may trail the API, and nfmend's view of the API may trail kube-proxy. So a mismatch
//! counts only once it has lasted, and the view has been confirmed since.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Input;
use super::expected::undo::UnverifiedChange;
use super::repair_check::{ApiEvidence, RepairCheck, RepairResult, UncheckedRepairs};
use crate::model::HashMap;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Ruleset, Version, put};
use crate::model::service::{DesiredState, Frontend, ServicePath, ServicePaths, Wanted};

/// How long the API must have stood still on a frontend before a write to it is undone.
const MIN_STEADY: Duration = Duration::from_secs(3);

/// One store's rules, and the writes among them whose writer is unknown.
pub struct StoreSnapshot {
    pub decoder: &'static dyn RuleDecoder,
    pub rules: Ruleset,
    /// kube-proxy has IPv6 objects here, if only empty ones.
    pub has_ipv6: bool,
    pub unverified: HashMap<Key, UnverifiedChange>,
    pub repairs: UncheckedRepairs,
}

/// The unverified objects to take back, each with the version that was compared.
pub type Reversal = Vec<(Key, Version)>;

/// How the rules of one frontend differ from the API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub service: Option<String>,
    pub detail: String,
    /// When the API last changed this frontend, if it still has it.
    changed_at: Option<Instant>,
}

type Mismatches = BTreeMap<Frontend, Mismatch>;

/// One comparison of every store with the API. It traces every Service, so it runs on a worker.
pub struct Comparison {
    pub stores: Vec<StoreSnapshot>,
    pub desired: DesiredState,
    /// Tells Services' paths from others, such as hostPorts.
    pub is_service: fn(&ServicePath) -> bool,
    /// Since when each mismatch of the last comparison has been seen.
    pub first_seen: BTreeMap<Frontend, Instant>,
    pub taken: Instant,
}

/// The result of a comparison.
pub struct Findings {
    taken: Instant,
    as_of: Instant,
    pub mismatches: Mismatches,
    /// One of each for each store.
    reversals: Vec<Reversal>,
    repairs: Vec<RepairCheck>,
}

impl Findings {
    /// What the guard of the store at this position is to be told.
    pub fn inputs_for(&self, store: usize) -> impl Iterator<Item = Input<'_>> {
        let verified = self.mismatches.is_empty().then_some(Input::Verified(self.taken));
        let reversal = self.reversals.get(store).filter(|reversal| !reversal.is_empty());
        let repairs = self.repairs.get(store).map(Input::RepairsChecked);
        [verified, reversal.map(Input::Contradicted), repairs].into_iter().flatten()
    }
}

fn mismatch(path: Option<&ServicePath>, wanted: Option<&Wanted>) -> Option<Mismatch> {
    let none = BTreeSet::new();
    let routed = path.map_or(&none, |path| &path.endpoints);
    let (selected, allowed) = wanted.map_or((&none, &none), |it| (&it.selected, &it.allowed));
    // Where releases of kube-proxy differ in what they select, any choice will do, but not none.
    let may_choose = selected != allowed && !routed.is_empty();
    let detail = match (routed.difference(allowed).next(), selected.difference(routed).next()) {
        (Some(stale), _) => format!("leads to {stale}, which is not one of its endpoints"),
        (None, Some(missing)) if !may_choose => format!("does not lead to {missing}"),
        // A map element outlasts every partial sync, and may refuse a later Service's traffic.
        _ if wanted.is_none() && path?.via.iter().any(|key| key.kind == Kind::Set) => {
            "is in kube-proxy's maps".into()
        }
        _ => return None,
    };
    let service = wanted.map(|wanted| wanted.service.clone()).or_else(|| path?.service.clone());
    Some(Mismatch { service, detail, changed_at: wanted.map(|wanted| wanted.changed_at) })
}

impl Comparison {
    pub fn run(&self) -> Findings {
        let paths: Vec<_> =
            self.stores.iter().map(|store| self.paths(store, &store.rules)).collect();
        let mismatches = self.mismatches(paths.iter());
        let stores = 0..self.stores.len();
        let reversals = stores.map(|index| self.reversal(index, &paths, &mismatches)).collect();
        let repairs = self.check_repairs(&mismatches);
        Findings { taken: self.taken, as_of: self.desired.as_of, mismatches, reversals, repairs }
    }

    fn check_repairs(&self, mismatches: &Mismatches) -> Vec<RepairCheck> {
        let mismatched =
            mismatches.keys().map(|it| (*it, *self.first_seen.get(it).unwrap_or(&self.taken)));
        let api = ApiEvidence {
            desired: &self.desired,
            mismatched: mismatched.collect(),
            taken: self.taken,
        };
        self.stores.iter().map(|it| it.repairs.check(it.decoder, &it.rules, &api)).collect()
    }

    fn paths(&self, store: &StoreSnapshot, rules: &Ruleset) -> ServicePaths {
        let mut paths = store.decoder.paths(rules);
        paths.retain(|_, path| (self.is_service)(path));
        paths
    }

    fn mismatches<'a>(&self, stores: impl Iterator<Item = &'a ServicePaths>) -> Mismatches {
        let mut paths: BTreeMap<&Frontend, &ServicePath> = BTreeMap::new();
        for (frontend, path) in stores.flatten() {
            if !path.endpoints.is_empty() || !paths.contains_key(frontend) {
                paths.insert(frontend, path);
            }
        }
        let wanted = &self.desired.frontends;
        // kube-proxy leaves IPv6 out on a node that lacks it, but not if that leaves nothing.
        let skips_ipv6 = !self.stores.iter().any(|store| store.has_ipv6)
            && wanted.keys().any(|frontend| frontend.family == Family::Ipv4);
        let served =
            wanted.keys().filter(|frontend| frontend.family == Family::Ipv4 || !skips_ipv6);
        let frontends: BTreeSet<_> = served.chain(paths.keys().copied()).collect();
        let found =
            frontends.into_iter().map(|it| (*it, mismatch(paths.get(it).copied(), wanted.get(it))));
        found.filter_map(|(frontend, mismatch)| Some((frontend, mismatch?))).collect()
    }

    /// The mismatches, and one store's paths, had these unverified writes not been made.
    fn without(
        &self,
        index: usize,
        keys: &[&Key],
        paths: &[ServicePaths],
    ) -> (Mismatches, ServicePaths) {
        let store = &self.stores[index];
        let mut rules = store.rules.clone();
        for &key in keys {
            put(&mut rules, key, store.unverified[key].earlier.clone());
        }
        let earlier = self.paths(store, &rules);
        let all = paths[..index].iter().chain([&earlier]).chain(&paths[index + 1..]);
        (self.mismatches(all), earlier)
    }

    /// The API keeps no date for a deleted Service, whose rules kube-proxy may be about to remove.
    fn is_steady(&self, frontend: &Frontend, mismatch: &Mismatch) -> bool {
        let since = mismatch.changed_at.or(self.first_seen.get(frontend).copied());
        since.is_some_and(|since| self.desired.as_of >= since + MIN_STEADY)
    }

    /// The unverified writes to one store whose undoing mends Services and breaks none.
    fn reversal(&self, index: usize, paths: &[ServicePaths], mismatches: &Mismatches) -> Reversal {
        let StoreSnapshot { unverified, rules, .. } = &self.stores[index];
        if mismatches.is_empty() || unverified.is_empty() {
            return Reversal::new();
        }
        let (before, earlier) = self.without(index, &Vec::from_iter(unverified.keys()), paths);
        let mut keys = BTreeSet::new();
        for (frontend, mismatch) in mismatches {
            if self.is_steady(frontend, mismatch) && !before.contains_key(frontend) {
                let ways = earlier.get(frontend).into_iter().chain(paths[index].get(frontend));
                keys.extend(ways.flat_map(|it| &it.via).filter(|key| unverified.contains_key(key)));
            }
        }
        let keys = Vec::from_iter(keys);
        // A view from before the write may simply be behind kube-proxy's.
        if keys.is_empty() || keys.iter().any(|&key| self.desired.as_of < unverified[key].since) {
            return Reversal::new();
        }
        let (after, _) = self.without(index, &keys, paths);
        if after.len() >= mismatches.len() || after.keys().any(|it| !mismatches.contains_key(it)) {
            return Reversal::new();
        }
        keys.into_iter().map(|key| (key.clone(), rules.get(key).cloned())).collect()
    }
}

/// Follows mismatches from one comparison to the next.
#[derive(Default)]
pub struct MismatchTracker {
    first_seen: BTreeMap<Frontend, (Instant, Mismatch)>,
    /// Those that have outlasted kube-proxy's lag.
    pub established: Mismatches,
}

/// What one comparison has changed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct MismatchStatus {
    /// Since when the node has been broken, if that has only now been established.
    pub broken_since: Option<Instant>,
    /// A newer view of the API would settle something.
    pub needs_confirming: bool,
}

impl MismatchTracker {
    pub fn record(&mut self, findings: &Findings, lag: Duration) -> MismatchStatus {
        let earlier = std::mem::take(&mut self.first_seen);
        let was_broken = !std::mem::take(&mut self.established).is_empty();
        let mut repairs = findings.repairs.iter();
        let needs_confirming = repairs.any(|it| matches!(it.result, RepairResult::NeedsProof));
        let mut status = MismatchStatus { broken_since: None, needs_confirming };
        for (frontend, found) in &findings.mismatches {
            // Under churn the rules may always be behind, but each time about something else.
            let same = earlier.get(frontend).filter(|(_, before)| before == found);
            let since = same.map_or(findings.taken, |(since, _)| *since);
            self.first_seen.insert(*frontend, (since, found.clone()));
            if findings.as_of < since + lag {
                status.needs_confirming |= findings.taken >= since + lag;
                continue;
            }
            self.established.insert(*frontend, found.clone());
            if !was_broken {
                status.broken_since = Some(since);
            }
        }
        status
    }

    /// Since when each present mismatch has been seen.
    pub fn first_seen(&self) -> BTreeMap<Frontend, Instant> {
        self.first_seen.iter().map(|(frontend, (since, _))| (*frontend, *since)).collect()
    }

    /// Whether some mismatch is still too young to count.
    pub fn has_pending(&self) -> bool {
        self.first_seen.len() > self.established.len()
    }
}
