//! Has the rules compared with the Kubernetes API now and then, off the repair path.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Watch;
use super::aftercare::{incident, name_services};
use super::worker::Worker;
use crate::config::builtin::KUBE_PROXY;
use crate::daemon::link::{Inside, Report, Reporter};
use crate::guard::witness::{Exhibit, Findings, Witness, examine};
use crate::guard::{Input, Verdict};
use crate::model::incident::{Drift, DriftKind, MOST_NAMED};
use crate::model::key::Backend;
use crate::model::service::{Frontend, Wants};
use crate::model::status::{OwnerStatus, State};
use crate::model::update::{Update, Writer};
use crate::rules::is_host_port;

/// The least time between two comparisons while something is open, and between two requests
/// for a fresh view.
const HURRIED: Duration = Duration::from_millis(900);
/// Comparisons take at most one part in this many of a core.
const REST_PER_WORK: u32 = 50;

type Job = (Vec<Exhibit>, Wants, BTreeMap<Frontend, Instant>, Instant);

pub struct Inquiry {
    worker: Worker<Job, (Findings, Duration)>,
    reporter: Reporter,
    wants: Option<Wants>,
    witness: Witness,
    /// The stores' revisions and the API's view that were last compared.
    compared: Option<(u64, Wants)>,
    is_busy: bool,
    finished: Instant,
    cost: Duration,
    confirmed: Option<Instant>,
}

impl Inquiry {
    pub fn start(inside: &Inside, now: Instant) -> io::Result<Self> {
        let work = |(exhibits, wants, first_seen, taken): Job| {
            let began = Instant::now();
            (
                examine(&exhibits, &wants, |route| !is_host_port(route), &first_seen, taken),
                began.elapsed(),
            )
        };
        Ok(Self {
            worker: Worker::start("inquiry", 1, work, inside.ringer())?,
            reporter: inside.reporter.clone(),
            wants: None,
            witness: Witness::default(),
            compared: None,
            is_busy: false,
            finished: now,
            cost: Duration::ZERO,
            confirmed: None,
        })
    }

    pub fn wants(&self) -> Option<&Wants> {
        self.wants.as_ref()
    }

    pub fn hear(&mut self, wants: Option<Wants>) {
        self.wants = wants;
    }

    pub fn confirm(&mut self, now: Instant) {
        if self.confirmed.is_none_or(|asked| now >= asked + HURRIED) {
            self.confirmed = Some(now);
            self.reporter.send(Report::Confirm);
        }
    }

    pub fn is_broken(&self) -> bool {
        !self.witness.established.is_empty()
    }

    pub fn disagreements(&self) -> Vec<String> {
        let describe = |(frontend, found): (_, &crate::guard::witness::Disagreement)| {
            format!(
                "{frontend} of {} {}",
                found.service.as_deref().unwrap_or("no Service"),
                found.detail
            )
        };
        self.witness.established.iter().take(MOST_NAMED).map(describe).collect()
    }

    pub fn warning(&self) -> Option<String> {
        let count = self.witness.established.len();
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

    fn is_due(&self, revision: u64, has_suspects: bool, lag: Duration, now: Instant) -> bool {
        let (Some(wants), Some((compared_revision, compared))) = (&self.wants, &self.compared)
        else {
            return !self.is_busy && self.wants.is_some();
        };
        let is_open = has_suspects || self.witness.has_doubts();
        let has_moved =
            revision != *compared_revision || !Arc::ptr_eq(&wants.frontends, &compared.frontends);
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
    pub(super) fn inquire(&mut self, now: Instant) {
        let has_case = self.inquiry.wants.is_some()
            && self.census.has_proxy(&self.policy)
            && self.posts.iter().all(|post| post.is_ready());
        let finished = self.inquiry.worker.collect().last();
        if let Some((findings, cost)) = finished {
            (self.inquiry.is_busy, self.inquiry.finished, self.inquiry.cost) = (false, now, cost);
            if has_case {
                self.act_on(&findings, now);
            }
        }
        let inquiry = &mut self.inquiry;
        if !has_case {
            (inquiry.witness, inquiry.compared) = Default::default();
            return;
        }
        let revision = self.posts.iter().map(|post| post.guard.revision()).sum();
        let has_suspects = self.posts.iter().any(|post| post.guard.has_suspects());
        if let Some(wants) = inquiry
            .wants
            .clone()
            .filter(|_| inquiry.is_due(revision, has_suspects, self.settings.proxy_lag, now))
        {
            let exhibits = self.posts.iter().map(|post| post.guard.exhibit()).collect();
            inquiry.is_busy = inquiry
                .worker
                .offer((exhibits, wants.clone(), inquiry.witness.first_seen(), now))
                .is_ok();
            inquiry.compared = Some((revision, wants));
        }
    }

    fn act_on(&mut self, findings: &Findings, now: Instant) {
        for (index, post) in self.posts.iter_mut().enumerate() {
            if let Some(input) = findings.input_for(index) {
                post.is_behind |= matches!(input, Input::Contradicted(_));
                post.tell(input, now);
            }
        }
        let testimony = self.inquiry.witness.hear(findings, self.settings.proxy_lag);
        if testimony.needs_confirming
            || self.posts.iter().any(|post| post.guard.has_suspects())
                && !findings.disagreements.is_empty()
        {
            self.inquiry.confirm(now);
        }
        if let Some(since) = testimony.broken_since {
            self.report_broken(since, now);
        }
    }

    fn report_broken(&mut self, since: Instant, now: Instant) {
        let (owners, established) = (self.status(now).owners, &self.inquiry.witness.established);
        let backend =
            routing_status(&owners).map_or(Backend::IptablesNft, |index| owners[index].backend);
        let drift = Drift {
            backend,
            owner: KUBE_PROXY.into(),
            kind: DriftKind::Stale,
            objects: established.len(),
        };
        let verdict = Verdict::new(
            &Update::unexplained(Writer::Unknown(None), since),
            vec![drift],
            Vec::new(),
            now,
        );
        let mut incident = incident(&Verdict { reason: self.inquiry.warning(), ..verdict });
        name_services(
            &mut incident,
            established.values().filter_map(|found| found.service.clone()).collect(),
        );
        self.inside.reporter.send(Report::Incident(Box::new(incident)));
    }
}
