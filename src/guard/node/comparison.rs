//! Compares where the rules lead with what the Kubernetes API wants.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::path_cache::PathCache;
use crate::guard::Input;
use crate::guard::expected::undo::UnverifiedChange;
use crate::guard::repair_check::{ApiEvidence, RepairCheck, RepairResult, UncheckedRepairs};
use crate::model::HashMap;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Ruleset, Version, items_of, put};
use crate::model::owner::{Claim, covered};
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
    /// The chains and maps that list every Service.
    pub lists: Vec<Claim>,
    pub repairs: UncheckedRepairs,
}

impl StoreSnapshot {
    /// The rules, had these unverified writes not been made.
    fn rules_without(&self, keys: &[&Key]) -> Ruleset {
        let mut rules = self.rules.clone();
        for &key in keys {
            put(&mut rules, key, self.unverified[key].earlier.clone());
        }
        rules
    }

    /// Whether all that the earlier versions refer to would exist. A sync may have deleted some.
    fn can_undo(&self, keys: &[&Key]) -> bool {
        let rules = self.rules_without(keys);
        keys.iter().all(|&key| {
            let mut targets =
                items_of(rules.get(key)).iter().flat_map(|it| self.decoder.refs(key, it));
            targets.all(|it| rules.contains_key(&it) || !self.unverified.contains_key(&it))
        })
    }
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

/// One comparison of every store with the API. It can walk every Service, so it runs on a worker.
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
    pub taken: Instant,
    pub as_of: Instant,
    pub mismatches: Mismatches,
    /// When a write by an unknown writer broke a Service, if undoing it would break another.
    pub broken_by_write_at: Option<Instant>,
    /// One of each for each store.
    reversals: Vec<Reversal>,
    repairs: Vec<RepairCheck>,
}

impl Findings {
    /// Whether the check of a repair waits for a newer view of the API.
    pub fn needs_proof(&self) -> bool {
        self.repairs.iter().any(|check| matches!(check.result, RepairResult::NeedsProof))
    }

    /// What the guard of the store at this position is to be told.
    pub fn inputs_for(&self, store: usize) -> impl Iterator<Item = Input<'_>> {
        let verified = self.mismatches.is_empty().then_some(Input::Verified(self.taken));
        let reversal = self.reversals.get(store).filter(|reversal| !reversal.is_empty());
        let repairs = self.repairs.get(store).map(Input::RepairsChecked);
        [verified, reversal.map(Input::Contradicted), repairs].into_iter().flatten()
    }
}

fn mismatch(path: Option<&ServicePath>, wanted: Option<&Wanted>) -> Option<Mismatch> {
    if path.is_some_and(|path| path.is_unknown) {
        return None;
    }
    let none = BTreeSet::new();
    let routed = path.map_or(&none, |path| &path.endpoints);
    let (selected, allowed) = wanted.map_or((&none, &none), |it| (&it.selected, &it.allowed));
    // Where releases of kube-proxy differ in what they select, any choice will do, but not none.
    let may_choose = selected != allowed && !routed.is_empty();
    let detail = match (routed.difference(allowed).next(), selected.difference(routed).next()) {
        (Some(stale), _) => format!("leads to {stale}, which is not one of its endpoints"),
        (None, Some(missing)) if !may_choose => format!("does not lead to {missing}"),
        // A map element outlasts every partial sync, and may refuse a later Service's traffic.
        _ if wanted.is_none() && is_in_maps(path?) => "is in kube-proxy's maps".into(),
        _ => return None,
    };
    let service = wanted.map(|wanted| wanted.service.clone()).or_else(|| path?.service.clone());
    Some(Mismatch { service, detail, changed_at: wanted.map(|wanted| wanted.changed_at) })
}

fn is_in_maps(path: &ServicePath) -> bool {
    path.via.iter().any(|key| key.kind == Kind::Set)
}

impl Comparison {
    /// `caches` come from the last comparison, one for each store.
    pub fn run(&self, caches: &mut Vec<PathCache>) -> Findings {
        caches.resize_with(self.stores.len(), PathCache::default);
        for (cache, store) in caches.iter_mut().zip(&self.stores) {
            cache.update(store.decoder, &store.rules, |key| store.unverified.contains_key(key));
        }
        let paths: Vec<_> = caches.iter().map(PathCache::paths).collect();
        let mut mismatches = self.mismatches(&paths);
        // That costs another walk, so it is asked only when a frontend seems to have no rules.
        let is_absent = mismatches.keys().any(|it| paths.iter().all(|all| !all.contains_key(it)));
        let hides_frontends = is_absent
            && self.stores.iter().any(|store| store.decoder.hides_frontends(&store.rules));
        if hides_frontends {
            mismatches.clear();
        }
        let (mut reversals, mut broken_by_write_at) = (Vec::new(), None);
        for (index, store) in self.stores.iter().enumerate() {
            let mut keys = self.contradicted(index, &paths, &mismatches);
            if !keys.is_empty() && !self.is_better_without(index, &keys, &paths, &mismatches) {
                broken_by_write_at = keys.drain(..).map(|key| store.unverified[key].since).min();
            }
            let compared = keys.into_iter().map(|key| (key.clone(), store.rules.get(key).cloned()));
            reversals.push(compared.collect());
        }
        let is_known =
            !hides_frontends && !paths.iter().flat_map(|it| it.values()).any(|it| it.is_unknown);
        let repairs = if is_known {
            self.check_repairs(&mismatches)
        } else {
            self.stores.iter().map(|store| store.repairs.unchecked()).collect()
        };
        let (taken, as_of) = (self.taken, self.desired.as_of);
        Findings { taken, as_of, mismatches, broken_by_write_at, reversals, repairs }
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

    fn mismatches(&self, stores: &[&ServicePaths]) -> Mismatches {
        let mut paths: BTreeMap<&Frontend, &ServicePath> = BTreeMap::new();
        for (frontend, path) in
            stores.iter().copied().flatten().filter(|(_, it)| (self.is_service)(it))
        {
            if !path.endpoints.is_empty() || !paths.contains_key(frontend) {
                paths.insert(frontend, path);
            }
        }
        let wanted = &self.desired.frontends;
        // kube-proxy leaves IPv6 out on a node that lacks it, but not if that leaves nothing.
        let skips_ipv6 = !self.stores.iter().any(|store| store.has_ipv6)
            && wanted.keys().any(|frontend| frontend.family == Family::Ipv4);
        // Where `nodePortAddresses` matches no address it writes no node ports, unless in maps.
        let mut with_node_ports = BTreeSet::new();
        for (frontend, path) in &paths {
            let is_routed_node_port = frontend.address.is_none() && !path.endpoints.is_empty();
            if is_routed_node_port || is_in_maps(path) {
                with_node_ports.insert(frontend.family);
            }
        }
        let mut frontends: BTreeSet<_> = wanted.keys().chain(paths.keys().copied()).collect();
        frontends.retain(|it| {
            (it.family == Family::Ipv4 || !skips_ipv6)
                && (it.address.is_some() || with_node_ports.contains(&it.family))
        });
        let found = frontends
            .into_iter()
            .map(|it| (*it, mismatch(paths.get(it).copied(), wanted.get(it).map(Arc::as_ref))));
        found.filter_map(|(frontend, mismatch)| Some((frontend, mismatch?))).collect()
    }

    /// The mismatches, and one store's paths, had these unverified writes not been made.
    fn without(
        &self,
        index: usize,
        keys: &[&Key],
        paths: &[&ServicePaths],
    ) -> (Mismatches, ServicePaths) {
        let store = &self.stores[index];
        let earlier = store.decoder.paths(&store.rules_without(keys));
        let mut all = paths.to_vec();
        all[index] = &earlier;
        (self.mismatches(&all), earlier)
    }

    /// The API keeps no date for a deleted Service, whose rules kube-proxy may be about to remove.
    fn is_steady(&self, frontend: &Frontend, mismatch: &Mismatch) -> bool {
        let since = mismatch.changed_at.or(self.first_seen.get(frontend).copied());
        since.is_some_and(|since| self.desired.as_of >= since + MIN_STEADY)
    }

    /// The unverified writes to one store that have broken Services.
    fn contradicted(
        &self,
        index: usize,
        paths: &[&ServicePaths],
        mismatches: &Mismatches,
    ) -> Vec<&Key> {
        let unverified = &self.stores[index].unverified;
        if mismatches.is_empty() || unverified.is_empty() {
            return Vec::new();
        }
        let mut suspects = Vec::from_iter(unverified.keys());
        let mut keys = self.to_blame(index, &suspects, paths, mismatches);
        // An unseen sync may rightly have changed a Service's chains, and someone else its entry.
        suspects.retain(|key| covered(&self.stores[index].lists, key));
        if keys.is_empty() && !suspects.is_empty() {
            keys = self.to_blame(index, &suspects, paths, mismatches);
        }
        // A view from before the write may simply be behind kube-proxy's.
        if keys.iter().any(|&key| self.desired.as_of < unverified[key].since) {
            return Vec::new();
        }
        keys
    }

    /// Those of the `suspects` on the way of a frontend that would be right without them all.
    fn to_blame<'a>(
        &self,
        index: usize,
        suspects: &[&'a Key],
        paths: &[&ServicePaths],
        mismatches: &Mismatches,
    ) -> Vec<&'a Key> {
        let (before, earlier) = self.without(index, suspects, paths);
        let mut on_the_way = BTreeSet::new();
        for (frontend, mismatch) in mismatches {
            if self.is_steady(frontend, mismatch) && !before.contains_key(frontend) {
                let ways = earlier.get(frontend).into_iter().chain(paths[index].get(frontend));
                on_the_way.extend(ways.flat_map(|path| &path.via));
            }
        }
        let mut keys = suspects.to_vec();
        keys.retain(|key| on_the_way.contains(*key));
        keys.sort();
        keys
    }

    /// Whether undoing these writes mends Services and breaks none.
    fn is_better_without(
        &self,
        index: usize,
        keys: &[&Key],
        paths: &[&ServicePaths],
        mismatches: &Mismatches,
    ) -> bool {
        let (after, _) = self.without(index, keys, paths);
        after.len() < mismatches.len()
            && after.keys().all(|it| mismatches.contains_key(it))
            && self.stores[index].can_undo(keys)
    }
}
