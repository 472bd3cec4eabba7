//! When the Services in `must_work` are probed, and which failures count.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::model::probe::{ProbeState, ProbeStatus, ProbeTarget};

/// Rounds start this far apart, plus a random share of `JITTER`, so that a fleet does not probe in
/// step.
const MIN_INTERVAL: Duration = Duration::from_secs(8);
const JITTER: Duration = Duration::from_secs(3);
/// A repair or a new target brings a round forward, but a storm of them sends no more than this.
const MIN_GAP: Duration = Duration::from_secs(1);
pub const MAX_TARGETS: usize = 64;

/// For each Service, the frontends whose probe has ever worked on this node.
pub type Proven = BTreeMap<String, BTreeSet<String>>;

/// The targets, and how each last fared.
pub struct Probes {
    targets: Vec<ProbeTarget>,
    /// With the error, for those that failed.
    results: BTreeMap<ProbeTarget, Option<String>>,
    proven: Proven,
    is_busy: bool,
    due: Instant,
    not_before: Instant,
}

impl Probes {
    /// `proven` is what earlier daemons found.
    pub fn new(proven: Proven, now: Instant) -> Self {
        Self {
            targets: Vec::new(),
            results: BTreeMap::new(),
            proven,
            is_busy: false,
            due: now,
            not_before: now,
        }
    }

    /// Takes the frontends that have endpoints now.
    pub fn set_targets(&mut self, targets: &[ProbeTarget], now: Instant) {
        if targets.iter().any(|target| !self.targets.contains(target)) {
            self.hasten(now);
        }
        self.targets = targets.to_vec();
        self.results.retain(|target, _| targets.contains(target));
    }

    /// Asks for a round as soon as one may start.
    pub fn hasten(&mut self, now: Instant) {
        self.due = self.due.min(now);
    }

    /// The targets of a round, if one is due. `random` is between 0 and 1.
    pub fn start(&mut self, random: f64, now: Instant) -> Option<Vec<ProbeTarget>> {
        if self.is_busy || self.targets.is_empty() || now < self.due.max(self.not_before) {
            return None;
        }
        self.is_busy = true;
        self.due = now + MIN_INTERVAL + JITTER.mul_f64(random);
        self.not_before = now + MIN_GAP;
        Some(self.targets.clone())
    }

    /// Takes a round's results. Returns what is proven, if that has grown.
    pub fn finish(&mut self, results: Vec<(ProbeTarget, Option<String>)>) -> Option<&Proven> {
        self.is_busy = false;
        let mut has_grown = false;
        for (target, error) in results.into_iter().filter(|(it, _)| self.targets.contains(it)) {
            if error.is_none() {
                let frontends = self.proven.entry(target.service.clone()).or_default();
                has_grown |= frontends.insert(target.frontend());
            }
            self.results.insert(target, error);
        }
        if self.proven.values().map(BTreeSet::len).sum::<usize>() > 4 * MAX_TARGETS {
            self.forget_other_frontends();
        }
        has_grown.then_some(&self.proven)
    }

    fn forget_other_frontends(&mut self) {
        let present: BTreeSet<_> = self.targets.iter().map(ProbeTarget::frontend).collect();
        for frontends in self.proven.values_mut() {
            frontends.retain(|frontend| present.contains(frontend));
        }
        self.proven.retain(|_, frontends| !frontends.is_empty());
    }

    /// The targets that have been probed.
    pub fn status(&self) -> Vec<ProbeStatus> {
        self.results.iter().map(|(target, error)| self.status_of(target, error)).collect()
    }

    fn status_of(&self, target: &ProbeTarget, error: &Option<String>) -> ProbeStatus {
        let frontend = target.frontend();
        let is_proven = self.proven.get(&target.service).is_some_and(|it| it.contains(&frontend));
        let state = match error {
            None => ProbeState::Works,
            Some(_) if is_proven => ProbeState::Fails,
            Some(_) => ProbeState::NeverWorked,
        };
        ProbeStatus { service: target.service.clone(), frontend, state, error: error.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::service::Protocol;

    fn dns() -> ProbeTarget {
        let address = "10.96.0.10:53".parse().unwrap();
        ProbeTarget { service: "kube-system/kube-dns".into(), address, protocol: Protocol::Udp }
    }

    fn state_after(probes: &mut Probes, error: Option<&str>) -> ProbeState {
        probes.finish(vec![(dns(), error.map(String::from))]);
        probes.status()[0].state
    }

    #[test]
    fn a_failure_counts_only_once_the_probe_has_worked_and_then_also_after_a_restart() {
        let now = Instant::now();
        let mut probes = Probes::new(Proven::new(), now);
        probes.set_targets(&[dns()], now);
        assert_eq!(state_after(&mut probes, Some("no answer")), ProbeState::NeverWorked);
        assert_eq!(state_after(&mut probes, None), ProbeState::Works);
        probes.set_targets(&[], now);
        assert_eq!(probes.status(), []);

        let mut probes = Probes::new(probes.proven, now);
        probes.set_targets(&[dns()], now);
        assert_eq!(state_after(&mut probes, Some("no answer")), ProbeState::Fails);
    }

    #[test]
    fn rounds_come_every_ten_seconds_or_so_and_at_most_once_a_second() {
        let start = Instant::now();
        let mut probes = Probes::new(Proven::new(), start);
        let starts = |probes: &mut Probes, millis| {
            let has_started = probes.start(0.5, start + Duration::from_millis(millis)).is_some();
            probes.finish(Vec::new());
            has_started
        };
        assert!(!starts(&mut probes, 0), "there is nothing to probe");
        probes.set_targets(&[dns()], start);
        assert_eq!([0, 9400, 9500].map(|at| starts(&mut probes, at)), [true, false, true]);
        probes.hasten(start);
        assert_eq!(
            [10_400, 10_500, 12_000].map(|at| starts(&mut probes, at)),
            [false, true, false]
        );
    }
}
