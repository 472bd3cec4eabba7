//! Has the rules compared with the Kubernetes API now and then, off the repair path.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Watch;
use super::post_repair::{incident, name_services};
use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Report, Reporter};
use crate::guard::mismatch::{Findings, MismatchTracker, StoreSnapshot, examine};
use crate::guard::{DriftReport, Input};
use crate::model::incident::{Drift, DriftKind, MAX_NAMED};
use crate::model::key::Backend;
use crate::model::service::{DesiredState, Frontend};
use crate::model::status::{OwnerStatus, State};
use crate::model::update::{Update, Writer};
use crate::owners::KUBE_PROXY;
use crate::rules::is_host_port;

/// The least time between two comparisons while something is open, and between two requests
/// for a fresh view.
const HURRIED: Duration = Duration::from_millis(900);
/// Comparisons take at most one part in this many of a core.
const REST_PER_WORK: u32 = 50;

type Job = (Vec<StoreSnapshot>, DesiredState, BTreeMap<Frontend, Instant>, Instant);

pub struct ApiConsistencyCheck {
    worker: Worker<Job, (Findings, Duration)>,
    reporter: Reporter,
    desired: Option<DesiredState>,
    mismatches: MismatchTracker,
    /// The stores' revisions and the API's view that were last compared.
    compared: Option<(u64, DesiredState)>,
    is_busy: bool,
    finished: Instant,
    cost: Duration,
    confirmed: Option<Instant>,
}

impl ApiConsistencyCheck {
    pub fn start(channels: &LoopEnd, now: Instant) -> io::Result<Self> {
        let work = |(snapshots, desired, first_seen, taken): Job| {
            let began = Instant::now();
            (
                examine(&snapshots, &desired, |route| !is_host_port(route), &first_seen, taken),
                began.elapsed(),
            )
        };
        Ok(Self {
            worker: Worker::start("inquiry", 1, work, channels.waker())?,
            reporter: channels.reporter.clone(),
            desired: None,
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

    pub fn hear(&mut self, desired: Option<DesiredState>) {
        self.desired = desired;
    }

    pub fn confirm(&mut self, now: Instant) {
        if self.confirmed.is_none_or(|asked| now >= asked + HURRIED) {
            self.confirmed = Some(now);
            self.reporter.send(Report::Confirm);
        }
    }

    pub fn is_broken(&self) -> bool {
        !self.mismatches.established.is_empty()
    }

    pub fn disagreements(&self) -> Vec<String> {
        let describe = |(frontend, found): (_, &crate::guard::mismatch::Disagreement)| {
            format!(
                "{frontend} of {} {}",
                found.service.as_deref().unwrap_or("no Service"),
                found.detail
            )
        };
        self.mismatches.established.iter().take(MAX_NAMED).map(describe).collect()
    }

    pub fn warning(&self) -> Option<String> {
        let count = self.mismatches.established.len();
        self.disagreements()
            .first()
            .map(|first| format!("{count} frontends disagree with the Kubernetes API: {first}"))
    }

    /// Rules that match what was expected are still out of sync if the API contradicts them.
    pub fn mark_broken(&self, owners: &mut [OwnerStatus]) {
        if let Some(routing) = routing_status(owners).filter(|_| self.is_broken()) {
            owners[routing].in_sync = false;
        }
    }

    fn is_due(&self, revision: u64, has_unverified: bool, lag: Duration, now: Instant) -> bool {
        let (Some(desired), Some((compared_revision, compared))) = (&self.desired, &self.compared)
        else {
            return !self.is_busy && self.desired.is_some();
        };
        let is_open = has_unverified || self.mismatches.has_doubts();
        let has_moved =
            revision != *compared_revision || !Arc::ptr_eq(&desired.frontends, &compared.frontends);
        let rest = if is_open || self.is_broken() { HURRIED } else { lag / 3 };
        !self.is_busy
            && (is_open || has_moved)
            && now >= self.finished + rest.max(self.cost * REST_PER_WORK)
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
        let has_case = self.api_check.desired.is_some()
            && self.liveness.has_proxy(&self.policy)
            && self.reconcilers.iter().all(|reconciler| reconciler.is_ready());
        let finished = self.api_check.worker.collect().last();
        if let Some((findings, cost)) = finished {
            (self.api_check.is_busy, self.api_check.finished, self.api_check.cost) =
                (false, now, cost);
            if has_case {
                self.act_on(&findings, now);
            }
        }
        let api_check = &mut self.api_check;
        if !has_case {
            (api_check.mismatches, api_check.compared) = Default::default();
            return;
        }
        let revision = self.reconcilers.iter().map(|reconciler| reconciler.guard.revision()).sum();
        let has_unverified =
            self.reconcilers.iter().any(|reconciler| reconciler.guard.has_unverified());
        if let Some(desired) = api_check
            .desired
            .clone()
            .filter(|_| api_check.is_due(revision, has_unverified, self.settings.proxy_lag, now))
        {
            let snapshots =
                self.reconcilers.iter().map(|reconciler| reconciler.guard.snapshot()).collect();
            api_check.is_busy = api_check
                .worker
                .offer((snapshots, desired.clone(), api_check.mismatches.first_seen(), now))
                .is_ok();
            api_check.compared = Some((revision, desired));
        }
    }

    fn act_on(&mut self, findings: &Findings, now: Instant) {
        for (index, reconciler) in self.reconcilers.iter_mut().enumerate() {
            if let Some(input) = findings.input_for(index) {
                reconciler.is_behind |= matches!(input, Input::Contradicted(_));
                reconciler.tell(input, now);
            }
        }
        let status = self.api_check.mismatches.hear(findings, self.settings.proxy_lag);
        if status.needs_confirming
            || self.reconcilers.iter().any(|reconciler| reconciler.guard.has_unverified())
                && !findings.disagreements.is_empty()
        {
            self.api_check.confirm(now);
        }
        if let Some(since) = status.broken_since {
            self.report_broken(since, now);
        }
    }

    fn report_broken(&mut self, since: Instant, now: Instant) {
        let (owners, established) =
            (self.status(now).owners, &self.api_check.mismatches.established);
        let backend =
            routing_status(&owners).map_or(Backend::IptablesNft, |index| owners[index].backend);
        let drift = Drift {
            backend,
            owner: KUBE_PROXY.into(),
            kind: DriftKind::Stale,
            objects: established.len(),
        };
        let report = DriftReport::new(
            &Update::unexplained(Writer::Unknown(None), since),
            vec![drift],
            Vec::new(),
            now,
        );
        let mut incident = incident(&DriftReport { reason: self.api_check.warning(), ..report });
        name_services(
            &mut incident,
            established.values().filter_map(|found| found.service.clone()).collect(),
        );
        self.channels.reporter.send(Report::Incident(Box::new(incident)));
    }
}
