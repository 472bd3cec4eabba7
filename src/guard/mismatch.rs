//! Comparing where the rules lead with what the Kubernetes API wants.
//!
//! kube-proxy may trail the API, and nfmend's view of the API may trail kube-proxy. So a
//! disagreement counts only once it has lasted, and the view has been confirmed since.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Input;
use crate::model::HashMap;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Ruleset, Version, put};
use crate::model::service::{DesiredState, Frontend, ServicePath, ServicePaths, Wanted};

/// How long the API must have stood still on a frontend before a suspect is convicted.
const STEADY: Duration = Duration::from_secs(3);

/// One store, with what it expected before each write of unknown origin.
pub struct StoreSnapshot {
    pub decoder: &'static dyn RuleDecoder,
    pub rules: Ruleset,
    /// kube-proxy has IPv6 objects here, if only empty ones.
    pub has_ipv6: bool,
    pub unverified: HashMap<Key, (Version, Instant)>,
}

/// Objects with their examined versions, and the earlier ones that the API agrees with.
pub type Reversal = Vec<(Key, Version, Version)>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disagreement {
    pub service: Option<String>,
    pub detail: String,
    /// When the API last changed its mind on this frontend, if it knows it.
    changed_at: Option<Instant>,
}

pub struct Findings {
    pub taken: Instant,
    pub as_of: Instant,
    pub disagreements: BTreeMap<Frontend, Disagreement>,
    /// One for each exhibit.
    pub reversals: Vec<Reversal>,
}

impl Findings {
    /// What the guard of the store at this position is to be told.
    pub fn input_for(&self, store: usize) -> Option<Input<'_>> {
        if self.disagreements.is_empty() {
            return Some(Input::Verified(self.taken));
        }
        self.reversals.get(store).filter(|reversal| !reversal.is_empty()).map(Input::Contradicted)
    }
}

fn disagreement(route: Option<&ServicePath>, wanted: Option<&Wanted>) -> Option<Disagreement> {
    let none = BTreeSet::new();
    let routed = route.map_or(&none, |route| &route.endpoints);
    let (selected, allowed) =
        wanted.map_or((&none, &none), |wanted| (&wanted.selected, &wanted.allowed));
    // Where releases differ in what they select, any choice will do, but not none.
    let may_choose = selected != allowed && !routed.is_empty();
    let detail = match (routed.difference(allowed).next(), selected.difference(routed).next()) {
        (Some(stale), _) => format!("leads to {stale}, which is not one of its endpoints"),
        (None, Some(missing)) if !may_choose => format!("does not lead to {missing}"),
        // An element outlasts every partial sync, and may refuse a later Service's traffic.
        _ if wanted.is_none() && route?.via.iter().any(|key| key.kind == Kind::Set) => {
            "is in kube-proxy's maps".into()
        }
        _ => return None,
    };
    let service = wanted.map(|wanted| wanted.service.clone()).or_else(|| route?.service.clone());
    Some(Disagreement { service, detail, changed_at: wanted.map(|wanted| wanted.changed_at) })
}

fn compare(
    routes: &[&ServicePaths],
    desired: &DesiredState,
    has_ipv6: bool,
) -> BTreeMap<Frontend, Disagreement> {
    let mut merged: BTreeMap<&Frontend, &ServicePath> = BTreeMap::new();
    for (frontend, route) in routes.iter().copied().flatten() {
        if !route.endpoints.is_empty() || !merged.contains_key(frontend) {
            merged.insert(frontend, route);
        }
    }
    // kube-proxy leaves IPv6 out on a node that lacks it, but not if that leaves nothing.
    let skips_ipv6 =
        !has_ipv6 && desired.frontends.keys().any(|frontend| frontend.family == Family::Ipv4);
    let is_served = |frontend: &&Frontend| frontend.family == Family::Ipv4 || !skips_ipv6;
    let frontends: BTreeSet<_> =
        desired.frontends.keys().filter(is_served).chain(merged.keys().copied()).collect();
    let judge = |frontend: &Frontend| {
        Some((
            *frontend,
            disagreement(merged.get(frontend).copied(), desired.frontends.get(frontend))?,
        ))
    };
    frontends.into_iter().filter_map(judge).collect()
}

/// Follows every route, so it belongs off the repair path. `is_service` tells Services' routes
/// from others, such as host ports.
pub fn examine(
    snapshots: &[StoreSnapshot],
    desired: &DesiredState,
    is_service: fn(&ServicePath) -> bool,
    first_seen: &BTreeMap<Frontend, Instant>,
    taken: Instant,
) -> Findings {
    let routes_of = |snapshot: &StoreSnapshot, rules: &Ruleset| {
        let mut routes = snapshot.decoder.paths(rules);
        routes.retain(|_, route| is_service(route));
        routes
    };
    let routes: Vec<_> =
        snapshots.iter().map(|snapshot| routes_of(snapshot, &snapshot.rules)).collect();
    let has_ipv6 = snapshots.iter().any(|snapshot| snapshot.has_ipv6);
    let disagreements = compare(&routes.iter().collect::<Vec<_>>(), desired, has_ipv6);

    let reversal = |(index, snapshot): (usize, &StoreSnapshot)| -> Option<Reversal> {
        if disagreements.is_empty() || snapshot.unverified.is_empty() {
            return None;
        }
        let try_without = |keys: &BTreeSet<&Key>| {
            let mut rules = snapshot.rules.clone();
            keys.iter()
                .for_each(|&key| drop(put(&mut rules, key, snapshot.unverified[key].0.clone())));
            let earlier = routes_of(snapshot, &rules);
            let mut all: Vec<_> = routes.iter().collect();
            all[index] = &earlier;
            (compare(&all, desired, has_ipv6), earlier)
        };
        let (before, earlier) = try_without(&snapshot.unverified.keys().collect());
        // The API keeps no date for a deleted Service, whose rules kube-proxy may be about to remove.
        let is_steady = |frontend: &Frontend, found: &Disagreement| {
            let since = found.changed_at.or(first_seen.get(frontend).copied());
            since.is_some_and(|at| desired.as_of >= at + STEADY)
        };
        let broken = disagreements.iter().filter(|(frontend, found)| {
            is_steady(frontend, found) && !before.contains_key(frontend)
        });
        let ways = broken.flat_map(|(frontend, _)| {
            [&earlier, &routes[index]].map(|routes| routes.get(frontend))
        });
        let keys: BTreeSet<_> = ways
            .flatten()
            .flat_map(|route| &route.via)
            .filter_map(|key| Some(snapshot.unverified.get_key_value(key)?.0))
            .collect();
        // A view from before the write may simply be behind kube-proxy's.
        if keys.is_empty() || keys.iter().any(|&key| desired.as_of < snapshot.unverified[key].1) {
            return None;
        }
        let (after, _) = try_without(&keys);
        let improves = after.len() < disagreements.len()
            && after.keys().all(|frontend| disagreements.contains_key(frontend));
        improves.then(|| {
            keys.into_iter()
                .map(|key| {
                    (
                        key.clone(),
                        snapshot.rules.get(key).cloned(),
                        snapshot.unverified[key].0.clone(),
                    )
                })
                .collect()
        })
    };
    let reversals =
        snapshots.iter().enumerate().map(|each| reversal(each).unwrap_or_default()).collect();
    Findings { taken, as_of: desired.as_of, disagreements, reversals }
}

/// Disagreements over time.
#[derive(Default)]
pub struct MismatchTracker {
    first_seen: BTreeMap<Frontend, (Instant, Disagreement)>,
    /// Those that have outlasted kube-proxy's lag.
    pub established: BTreeMap<Frontend, Disagreement>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct MismatchStatus {
    /// Since when the node has been broken, if that has only now been established.
    pub broken_since: Option<Instant>,
    /// A newer view of the API would settle something.
    pub needs_confirming: bool,
}

impl MismatchTracker {
    pub fn hear(&mut self, findings: &Findings, lag: Duration) -> MismatchStatus {
        let earlier = std::mem::take(&mut self.first_seen);
        let was_broken = !std::mem::take(&mut self.established).is_empty();
        let mut status = MismatchStatus::default();
        for (frontend, found) in &findings.disagreements {
            // Under churn the rules may always be behind, but each time about something else.
            let same = earlier.get(frontend).filter(|(_, before)| before == found);
            let since = same.map_or(findings.taken, |(since, _)| *since);
            self.first_seen.insert(*frontend, (since, found.clone()));
            if findings.as_of >= since + lag {
                self.established.insert(*frontend, found.clone());
                status.broken_since = Some(since).filter(|_| !was_broken);
            } else {
                status.needs_confirming |= findings.taken >= since + lag;
            }
        }
        status
    }

    /// Since when each present disagreement has been seen.
    pub fn first_seen(&self) -> BTreeMap<Frontend, Instant> {
        self.first_seen.iter().map(|(frontend, (since, _))| (*frontend, *since)).collect()
    }

    pub fn has_doubts(&self) -> bool {
        self.first_seen.len() > self.established.len()
    }
}
