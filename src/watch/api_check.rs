//! Has the rules compared with the Kubernetes API now and then, off the repair path.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Watch;
use super::post_repair::{incident, name_services};
use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Report, Reporter};
use crate::guard::node::comparison::{Comparison, Findings};
use crate::guard::node::mismatches::MismatchTracker;
use crate::guard::{DriftReport, Guard};
use crate::model::incident::{Drift, DriftKind, MAX_NAMED};
use crate::model::key::Backend;
use crate::model::service::DesiredState;
use crate::model::status::{OwnerStatus, State};
use crate::model::update::{Update, Writer};
use crate::owners::KUBE_PROXY;
use crate::rules::is_host_port;

/// The least time between two comparisons while something is open, and between two requests
/// for a fresh view.
const MIN_INTERVAL: Duration = Duration::from_millis(900);
const USUAL_INTERVAL: Duration = Duration::from_secs(5);
/// Comparisons take at most one part in this many of a core: as a rule, and after a repair.
const REST_PER_WORK: u32 = 50;
const URGENT_REST_PER_WORK: u32 = 5;

/// The API's latest view, and how the rules differ from it.
pub struct ApiConsistencyCheck {
    worker: Worker<Comparison, (Findings, Duration)>,
    reporter: Reporter,
    desired: Option<DesiredState>,
    has_lost_api: bool,
    pub mismatches: MismatchTracker,
    /// The stores' revisions and the API's view that were last compared.
    compared: Option<(u64, DesiredState)>,
    is_busy: bool,
    finished: Instant,
    cost: Duration,
    confirmed: Option<Instant>,
    /// The last comparison needs a newer view.
    awaits_proof: bool,
}

impl ApiConsistencyCheck {
    pub fn start(channels: &LoopEnd, now: Instant) -> io::Result<Self> {
        let mut caches = Vec::new();
        let work = move |comparison: Comparison| {
            let began = Instant::now();
            (comparison.run(&mut caches), began.elapsed())
        };
        Ok(Self {
            worker: Worker::start("api-check", 1, work, channels.waker())?,
            reporter: channels.reporter.clone(),
            desired: None,
            has_lost_api: false,
            awaits_proof: false,
            mismatches: MismatchTracker::default(),
            compared: None,
            is_busy: false,
            finished: now,
            cost: Duration::ZERO,
            confirmed: None,
        })
    }

    pub fn desired(&self) -> Option<&DesiredState> {
        self.desired.as_ref()
    }

    pub fn set_desired(&mut self, desired: Option<DesiredState>) {
        if self.has_lost_api && desired.is_some() {
            self.mismatches.note_api_returned(Instant::now());
        }
        (self.has_lost_api, self.desired) = (desired.is_none(), desired);
    }

    pub fn confirm(&mut self, now: Instant) {
        if self.confirmed.is_none_or(|asked| now >= asked + MIN_INTERVAL) {
            self.confirmed = Some(now);
            self.reporter.send(Report::Confirm);
        }
    }

    pub fn disagreements(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (frontend, found) in self.mismatches.established().take(MAX_NAMED) {
            let service = found.service.as_deref().unwrap_or("no Service");
            lines.push(format!("{frontend} of {service} {}", found.detail));
        }
        lines
    }

    pub fn warning(&self) -> Option<String> {
        let first = self.disagreements().into_iter().next()?;
        Some(match self.mismatches.established().count() {
            1 => format!("1 frontend disagrees with the Kubernetes API: {first}"),
            count => format!("{count} frontends disagree with the Kubernetes API: {first}"),
        })
    }

    /// Rules that match what was expected are still out of sync if the API contradicts them.
    pub fn mark_broken(&self, owners: &mut [OwnerStatus]) {
        if self.mismatches.is_broken()
            && let Some(routing) = routing_status(owners)
        {
            owners[routing].in_sync = false;
        }
    }

    fn is_due(
        &self,
        revision: u64,
        has_unverified: bool,
        has_repairs: bool,
        lag: Duration,
        now: Instant,
    ) -> bool {
        let (Some(desired), Some((compared_revision, compared))) = (&self.desired, &self.compared)
        else {
            return !self.is_busy && self.desired.is_some();
        };
        let is_urgent = has_unverified || has_repairs || self.awaits_proof;
        let has_moved =
            revision != *compared_revision || !Arc::ptr_eq(&desired.frontends, &compared.frontends);
        let is_hurried = is_urgent || self.mismatches.is_broken();
        let rest = if is_hurried { MIN_INTERVAL } else { USUAL_INTERVAL.min(lag / 3) };
        let rest_per_work = if has_repairs { URGENT_REST_PER_WORK } else { REST_PER_WORK };
        !self.is_busy
            && (is_urgent || has_moved || self.mismatches.has_pending())
            && now >= self.finished + rest.max(self.cost * rest_per_work)
    }
}

/// Where kube-proxy does its routing: in IPVS mode it has iptables rules too.
fn routing_status(owners: &[OwnerStatus]) -> Option<usize> {
    let backends =
        [Backend::Ipvs, Backend::Nftables, Backend::IptablesLegacy, Backend::IptablesNft];
    let position = |backend| {
        owners.iter().position(|status| status.owner == KUBE_PROXY && status.backend == backend)
    };
    let mut positions = backends.into_iter().filter_map(position);
    positions
        .clone()
        .find(|&index| owners[index].state != State::Waiting)
        .or_else(|| positions.next_back())
}

impl Watch {
    pub(super) fn compare_with_api(&mut self, now: Instant) {
        let can_compare = self.api_check.desired.is_some()
            && self.liveness.proxy_since(&self.policy).is_some()
            && self.reconcilers.iter().all(|reconciler| reconciler.is_ready());
        let finished = self.api_check.worker.collect().last();
        if let Some((findings, cost)) = finished {
            (self.api_check.is_busy, self.api_check.finished, self.api_check.cost) =
                (false, now, cost);
            if can_compare {
                // kube-proxy may have restarted since the last tick.
                self.refresh_presence(now);
                self.act_on(&findings, now);
            }
        }
        if !can_compare {
            self.api_check.mismatches.forget();
            self.api_check.compared = None;
            return;
        }
        let revision = self.guards().map(Guard::revision).sum();
        let has_unverified = self.guards().any(Guard::has_unverified);
        let has_repairs = self.guards().any(Guard::has_unchecked_repairs);
        let lag = self.settings.proxy_lag;
        if !self.api_check.is_due(revision, has_unverified, has_repairs, lag, now) {
            return;
        }
        let Some(desired) = self.api_check.desired.clone() else { return };
        let comparison = Comparison {
            stores: self.guards().map(Guard::snapshot).collect(),
            desired: desired.clone(),
            is_service: |path| !is_host_port(path),
            first_seen: self.api_check.mismatches.first_seen(),
            taken: now,
        };
        self.api_check.is_busy = self.api_check.worker.offer(comparison).is_ok();
        self.api_check.compared = Some((revision, desired));
    }

    fn act_on(&mut self, findings: &Findings, now: Instant) {
        for (index, reconciler) in self.reconcilers.iter_mut().enumerate() {
            let revision = reconciler.guard.revision();
            findings.inputs_for(index).for_each(|input| reconciler.tell(input, now));
            reconciler.is_behind |= reconciler.guard.revision() != revision;
        }
        let status = self.api_check.mismatches.record(findings, self.settings.proxy_lag);
        self.api_check.awaits_proof = status.needs_confirming;
        if status.needs_confirming
            || self.reconcilers.iter().any(|reconciler| reconciler.guard.has_unverified())
                && !findings.mismatches.is_empty()
        {
            self.api_check.confirm(now);
        }
        if let Some(since) = status.broken_since {
            self.report_broken(since, now);
        }
    }

    /// Where kube-proxy routes Services.
    pub(super) fn routing_backend(&self, now: Instant) -> Backend {
        let owners = self.status(now).owners;
        routing_status(&owners).map_or(Backend::IptablesNft, |index| owners[index].backend)
    }

    fn report_broken(&mut self, since: Instant, now: Instant) {
        let (backend, mismatches) = (self.routing_backend(now), &self.api_check.mismatches);
        let drift = Drift {
            backend,
            owner: KUBE_PROXY.into(),
            kind: DriftKind::Stale,
            objects: mismatches.established().count(),
        };
        let report = DriftReport::new(
            &Update::unexplained(Writer::Unknown(None), since),
            vec![drift],
            Vec::new(),
            now,
        );
        let would = self.would_resync(mismatches.resync_cause().is_some(), now);
        let reason = self.api_check.warning();
        let mut incident = incident(&DriftReport { reason, would, ..report });
        name_services(
            &mut incident,
            mismatches.established().filter_map(|(_, found)| found.service.clone()).collect(),
        );
        self.channels.reporter.send(Report::Incident(Box::new(incident)));
    }
}
