//! Has the Services traced after each change, off the repair path, and acts on the result.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::oneshot;

use super::Watch;
use super::authors::Write;
use super::post_repair::{incident, name_services};
use super::reconciler::StoreReconciler;
use super::trace_job::{Circumstances, Done, Job, TraceState};
use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Report};
use crate::guard::impact::{Outage, ProxyDamage, SavedOutage};
use crate::guard::{DriftReport, Guard, Input, is_same_operation};
use crate::kernel::process::ProcessTracker;
use crate::kernel::route::topology::{self, TopologyEvents};
use crate::model::HashMap;
use crate::model::incident::{Drift, DriftKind, Incident, Outcome, Would};
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Ruleset, put};
use crate::model::status::{StandbyState, Status, Unguarded};
use crate::model::topology::Settings;
use crate::model::traffic::{BlockerKind, ServicesStatus};
use crate::model::update::{Update, Writer};
use crate::owners::{KUBE_PROXY, kube_proxy};

/// Tracing takes at most one part in this many of a core, unless that would mean `MAX_REST`.
const REST_PER_WORK: u32 = 30;
const MAX_REST: Duration = Duration::from_secs(5);
/// How long a kube-proxy may have no rules: one that was there first, and one that is starting.
const MAX_TIME_WITHOUT_RULES: Duration = Duration::from_secs(3);
const MAX_FIRST_SYNC: Duration = Duration::from_secs(60);

pub struct ServiceTracer {
    worker: Worker<Job, Done>,
    topology_events: OwnedFd,
    quiet_at: Instant,
    /// What the last job was given.
    revisions: Vec<Option<u64>>,
    rereads: u64,
    settings: Settings,
    circumstances: Circumstances,
    is_busy: bool,
    /// Another round is due though nothing has changed.
    is_pending: bool,
    rest_until: Instant,
    pub status: Option<ServicesStatus>,
    counted_at: Instant,
    pub resync_reason: Option<String>,
    pub outages: Vec<SavedOutage>,
    /// An operator has said that the present blocks are meant.
    pub accepts_blocks: bool,
    /// Callers of `status`, who wait for the next round, and those who wait for the present one.
    pub waiting: Vec<oneshot::Sender<Status>>,
    served: Vec<oneshot::Sender<Status>>,
    pub discoverers: Vec<oneshot::Sender<Vec<Unguarded>>>,
    /// The tables that no store follows, as last read, and who has written which of them since.
    untracked: Ruleset,
    untracked_writers: HashMap<Scope, Writer>,
}

impl ServiceTracer {
    pub fn start(
        channels: &LoopEnd,
        processes: ProcessTracker,
        outages: Vec<SavedOutage>,
        now: Instant,
    ) -> io::Result<Self> {
        let events = TopologyEvents::subscribe(processes)?;
        let topology_events = events.descriptor()?;
        let mut state = TraceState::new(events, outages.clone());
        let (revisions, settings, circumstances, waiting, served) = Default::default();
        Ok(Self {
            worker: Worker::start("tracer", 1, move |job| state.run(job), channels.waker())?,
            topology_events,
            quiet_at: now,
            revisions,
            rereads: 0,
            settings,
            circumstances,
            is_busy: false,
            is_pending: true,
            rest_until: now,
            status: None,
            counted_at: now,
            resync_reason: None,
            outages,
            accepts_blocks: false,
            waiting,
            served,
            discoverers: Vec::new(),
            untracked: Ruleset::default(),
            untracked_writers: HashMap::default(),
        })
    }

    fn has_topology_events(&mut self, now: Instant) -> bool {
        let mut descriptor = [PollFd::new(&self.topology_events, PollFlags::IN)];
        let is_quiet = poll(&mut descriptor, Some(&Timespec::default())) == Ok(0);
        if is_quiet {
            self.quiet_at = now;
        }
        !is_quiet
    }

    fn count_broken_time(&mut self, now: Instant) {
        if let Some(status) = self.status.as_mut().filter(|status| status.broken > 0) {
            status.broken_seconds += (now - self.counted_at).as_secs_f64();
        }
        self.counted_at = now;
    }
}

fn holds_rules(reconciler: &StoreReconciler) -> bool {
    !matches!(reconciler.store.backends(), [Backend::Route | Backend::Address | Backend::Sysctl])
}

impl Watch {
    /// Takes a finished round, and starts another if one is due. Only a tick or a caller of
    /// `status` starts one, so that a burst of changes is traced once.
    pub(super) fn tend_tracer(&mut self, is_tick: bool, now: Instant) {
        self.tracer.count_broken_time(now);
        if let Some(done) = self.tracer.worker.collect().last() {
            self.take_trace(done, now);
        }
        let is_asked = !self.tracer.waiting.is_empty() || !self.tracer.discoverers.is_empty();
        if self.tracer.is_busy || !is_asked && (!is_tick || now < self.tracer.rest_until) {
            return;
        }
        // Until the repair, the rules are in no state worth tracing.
        let job = if self.is_waiting_for_a_writer(now) { None } else { self.trace_job(now) };
        self.tracer.is_busy = job.is_some_and(|job| self.tracer.worker.offer(job).is_ok());
        self.tracer.served.append(&mut self.tracer.waiting);
        if !self.tracer.is_busy {
            self.answer_status(now);
        }
    }

    fn answer_status(&mut self, now: Instant) {
        for answer in std::mem::take(&mut self.tracer.served) {
            // A caller that has stopped waiting is no error.
            let _ = answer.send(self.status(now));
        }
    }

    /// `None` if nothing has changed.
    fn trace_job(&mut self, now: Instant) -> Option<Job> {
        let (circumstances, settings) = (self.circumstances(now), topology::settings());
        let mut writes = Vec::new();
        // Lost events may have been about any table.
        let rereads = self.reconcilers.iter().map(|reconciler| reconciler.store.rereads()).sum();
        let mut has_untracked_writes = std::mem::replace(&mut self.tracer.rereads, rereads)
            != rereads
            || circumstances.owners != self.tracer.circumstances.owners;
        self.tracer.revisions.resize(self.reconcilers.len(), None);
        let mut stores = Vec::new();
        for (reconciler, traced) in self.reconcilers.iter_mut().zip(&mut self.tracer.revisions) {
            writes.extend(reconciler.writes.drain(..));
            let revision = Some(reconciler.guard.revision());
            let has_changed =
                std::mem::replace(traced, revision) != revision && holds_rules(reconciler);
            stores.push(has_changed.then(|| reconciler.guard.live().clone()));
        }
        self.note_untracked_writers();
        let tracer = &mut self.tracer;
        has_untracked_writes |= !tracer.untracked_writers.is_empty();
        writes.extend(
            tracer.untracked_writers.drain().map(|(scope, writer)| Write::to_table(scope, writer)),
        );
        let is_due = tracer.has_topology_events(now)
            || !tracer.discoverers.is_empty()
            || tracer.is_pending
            || tracer.accepts_blocks
            || has_untracked_writes
            || stores.iter().any(Option::is_some)
            || (settings, &circumstances) != (tracer.settings, &tracer.circumstances);
        if !is_due {
            return None;
        }
        (tracer.settings, tracer.circumstances) = (settings, circumstances.clone());
        let (quiet_at, lists) = (tracer.quiet_at, self.frontend_lists(now));
        let answers = std::mem::take(&mut self.tracer.discoverers);
        let discovery = (!answers.is_empty())
            .then(|| (self.guards().flat_map(Guard::protected).collect(), answers));
        Some(Job {
            stores,
            lists,
            writes,
            has_untracked_writes,
            accepts_blocks: std::mem::take(&mut self.tracer.accepts_blocks),
            quiet_at,
            circumstances,
            discovery,
        })
    }

    fn note_untracked_writers(&mut self) {
        for reconciler in &mut self.reconcilers {
            self.tracer.untracked_writers.extend(reconciler.store.take_untracked_tables());
        }
    }

    /// The tables that no store follows and that this writer has just written, as they were before.
    pub(super) fn untracked_tables_written_by(&mut self, writer: &Writer) -> Ruleset {
        self.note_untracked_writers();
        let ServiceTracer { untracked, untracked_writers, .. } = &self.tracer;
        let is_written = |key: &Key| {
            untracked_writers.get(&key.scope).is_some_and(|it| is_same_operation(it, writer))
        };
        untracked
            .iter()
            .filter(|(key, _)| is_written(key))
            .map(|(key, it)| (key.clone(), it.clone()))
            .collect()
    }

    fn circumstances(&self, now: Instant) -> Circumstances {
        let guards = || {
            let all = self.reconcilers.iter();
            all.filter(|it| it.store.backends() != [Backend::Sysctl]).map(|it| &it.guard)
        };
        let has_drift = guards().any(Guard::has_proxy_drift);
        let damage = ProxyDamage {
            has_drift,
            is_accepted: guards().any(|guard| guard.before_accept().next().is_some()),
            is_carried: has_drift && self.standby.status().state == StandbyState::Active,
        };
        let patience = if guards().all(Guard::is_proxy_starting) {
            MAX_FIRST_SYNC
        } else {
            MAX_TIME_WITHOUT_RULES
        };
        let expects_rules =
            self.liveness.proxy_since(&self.policy).is_some_and(|since| now >= since + patience)
                && self.reconcilers.iter().all(StoreReconciler::is_ready);
        Circumstances {
            damage,
            expects_rules,
            clients: self.settings.trace_from.clone(),
            owners: self.policy.owners.clone(),
        }
    }

    /// The lists as kube-proxy wrote them: damage must not take a Service out of sight, even once
    /// it is accepted.
    fn frontend_lists(&self, now: Instant) -> Ruleset {
        let families = [Family::Ipv4, Family::Ipv6];
        let keys = families.map(kube_proxy::frontend_lists).concat();
        let mut lists = Ruleset::default();
        for StoreReconciler { guard, store, .. } in &self.reconcilers {
            let has_stood_down = guard.has_proxy_stood_down(now);
            let rules = if has_stood_down { guard.live() } else { guard.expected() };
            let is_list = |key: &Key| {
                key.kind == Kind::VirtualServer
                    || keys.contains(key)
                    || families.iter().any(|&it| key.name == *kube_proxy::cluster_ip_set(it))
            };
            if matches!(store.backends(), [Backend::Ipvs | Backend::Ipset]) {
                lists.extend(
                    rules
                        .iter()
                        .filter(|(key, _)| is_list(key))
                        .map(|(key, it)| (key.clone(), it.clone())),
                );
            } else {
                lists.extend(
                    keys.iter().filter_map(|key| Some((key.clone(), rules.get(key)?.clone()))),
                );
            }
            for (key, earlier) in
                guard.before_accept().filter(|(key, _)| !has_stood_down && is_list(key))
            {
                put(&mut lists, key, earlier.clone());
            }
        }
        lists
    }

    fn take_trace(&mut self, Done { judgement, faults, cost, untracked }: Done, now: Instant) {
        let tracer = &mut self.tracer;
        if let Some(untracked) = untracked {
            tracer.untracked = untracked;
        }
        (tracer.is_busy, tracer.rest_until) = (false, now + MAX_REST.min(cost * REST_PER_WORK));
        let earlier = tracer.status.take().unwrap_or_default();
        match judgement {
            Ok(judgement) => {
                tracer.status = Some(ServicesStatus {
                    broken_seconds: earlier.broken_seconds,
                    ..judgement.status
                });
                (tracer.is_pending, tracer.resync_reason) =
                    (judgement.is_pending, judgement.resync_reason);
                tracer.outages = judgement.saved;
                self.tell_all(|| Input::Faults(&faults), now);
                for outage in &judgement.reports {
                    let is_proxys = matches!(
                        outage.blocker.kind,
                        BlockerKind::ProxyFault | BlockerKind::Unlisted
                    );
                    let would_help = is_proxys && self.tracer.resync_reason.is_some();
                    let incident = outage_incident(outage, self.would_resync(would_help, now));
                    self.channels.reporter.send(Report::Incident(Box::new(incident)));
                }
            }
            Err(error) => {
                if earlier.error.is_none() {
                    tracing::warn!(%error, "cannot trace the Services; trying again");
                }
                tracer.status = Some(ServicesStatus { error: Some(error.to_string()), ..earlier });
                tracer.is_pending = true;
            }
        }
        self.answer_status(now);
    }
}

fn outage_incident(outage: &Outage, would: Option<Would>) -> Incident {
    let blocker = &outage.blocker;
    let nameless =
        if blocker.kind == BlockerKind::Route { Backend::Route } else { Backend::Nftables };
    let backend = blocker.keys.first().map_or(nameless, |key| key.scope.backend);
    let drift = Drift {
        backend,
        owner: KUBE_PROXY.into(),
        kind: DriftKind::Obstructed,
        objects: outage.frontends(),
    };
    let outcome = match outage.ended {
        None => Outcome::Reported,
        Some(_) if outage.is_accepted => Outcome::Accepted,
        Some(_) => Outcome::Resolved,
    };
    let cause = Update::unexplained(outage.writer.clone(), outage.since);
    let mut incident = incident(&DriftReport {
        outcome,
        reason: Some(blocker.text.clone()),
        follow_up: outage.ended.is_some(),
        would: would.filter(|_| outage.ended.is_none()),
        ..DriftReport::new(&cause, vec![drift], blocker.keys.clone(), outage.since)
    });
    incident.outage_seconds = outage.ended.map(|ended| (ended - outage.since).as_secs_f64());
    name_services(&mut incident, outage.services.clone());
    incident
}
