//! Has the Services traced after each change, off the repair path, and acts on the result.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::oneshot;

use super::Watch;
use super::authors::Write;
use super::baseline_file::{self, BaselineSaver};
use super::post_repair::{incident, name_services};
use super::prober::Prober;
use super::reconciler::StoreReconciler;
use super::trace_job::{Circumstances, Done, Job, TraceState};
use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Report};
use crate::guard::node::impact::Impact;
use crate::guard::node::outages::{Outage, SavedOutage};
use crate::guard::node::proxy_view::{self, ProxyDamage};
use crate::guard::node::service_health::ServiceHealth;
use crate::guard::node::trace_pace::TracePace;
use crate::guard::{DriftReport, Guard, Input, is_same_operation};
use crate::kernel::process::ProcessTracker;
use crate::kernel::route::topology::{self, TopologyEvents};
use crate::model::HashMap;
use crate::model::incident::{Drift, DriftKind, Incident, Outcome, Would};
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::Ruleset;
use crate::model::status::{StandbyState, Status, Unguarded};
use crate::model::topology::Settings;
use crate::model::traffic::BlockerKind;
use crate::model::update::{Update, Writer};
use crate::owners::{KUBE_PROXY, kube_proxy};

const FAMILIES: [Family; 2] = [Family::Ipv4, Family::Ipv6];

/// The tracer's thread, and what it was last given.
pub struct ServiceTracer {
    worker: Worker<Job, Done>,
    topology_events: OwnedFd,
    quiet_at: Instant,
    /// What the last job was given.
    revisions: Vec<Option<u64>>,
    rereads: u64,
    settings: Settings,
    circumstances: Circumstances,
    pace: TracePace,
    pub health: ServiceHealth,
    pub baseline: BaselineSaver,
    pub prober: Prober,
    pub resync_reason: Option<String>,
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
        state_dir: &Path,
        outages: Vec<SavedOutage>,
        now: Instant,
    ) -> io::Result<Self> {
        let events = TopologyEvents::subscribe(processes)?;
        let topology_events = events.descriptor()?;
        let stored = baseline_file::load(state_dir);
        let impact = Impact::new(stored.as_ref().map(|it| it.baseline.clone()), outages.clone());
        let stored = stored.unwrap_or_default();
        let mut state = TraceState::new(events, impact, stored.pod_routes.clone());
        let (revisions, settings, circumstances, waiting, served) = Default::default();
        Ok(Self {
            worker: Worker::start("tracer", 1, move |job| state.run(job), channels.waker())?,
            topology_events,
            quiet_at: now,
            revisions,
            rereads: 0,
            settings,
            circumstances,
            pace: TracePace::new(now),
            health: ServiceHealth::new(outages, now),
            prober: Prober::start(channels, stored.proven_probes.clone(), now)?,
            baseline: BaselineSaver::start(state_dir, stored, channels, now)?,
            resync_reason: None,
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
}

fn holds_rules(reconciler: &StoreReconciler) -> bool {
    !matches!(reconciler.store.backends(), [Backend::Route | Backend::Address | Backend::Sysctl])
}

/// Whether an object lists frontends. `chains` are those of the iptables and nftables modes.
fn is_list(key: &Key, chains: &[Key]) -> bool {
    key.kind == Kind::VirtualServer
        || chains.contains(key)
        || FAMILIES.iter().any(|&it| key.name == *kube_proxy::cluster_ip_set(it))
}

impl Watch {
    /// Takes a finished round, and starts another if one is due.
    pub(super) fn tend_tracer(&mut self, is_tick: bool, now: Instant) {
        self.tracer.health.tick(now);
        if let Some(done) = self.tracer.worker.collect().last() {
            self.take_trace(done, now);
        }
        self.tend_prober(now);
        self.tracer.baseline.tend(now);
        let is_asked = !self.tracer.waiting.is_empty() || !self.tracer.discoverers.is_empty();
        if !self.tracer.pace.may_start(is_tick, is_asked, now) {
            return;
        }
        // Until the repair, the rules are in no state worth tracing.
        let job = if self.is_waiting_for_a_writer(now) { None } else { self.trace_job(now) };
        self.tracer.served.append(&mut self.tracer.waiting);
        if job.is_some_and(|job| self.tracer.worker.offer(job).is_ok()) {
            self.tracer.pace.start();
        } else {
            self.answer_status(now);
        }
    }

    fn tend_prober(&mut self, now: Instant) {
        if let Some(proven) = self.tracer.prober.collect() {
            self.tracer.baseline.update_probes(proven);
        }
        // A probe into damaged rules would only leave a stuck flow, and the trace reports those.
        let is_traced_as_harmless = self.tracer.circumstances.damage.has_drift
            && self.tracer.health.status().is_some_and(|status| status.broken == 0);
        if is_traced_as_harmless || !self.guards().any(Guard::has_proxy_drift) {
            self.tracer.prober.send_if_due(now);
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
            || tracer.pace.is_due(now)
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
            wanted: self.api_check.desired().map(|desired| desired.frontends.clone()),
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
        let stores = self.reconcilers.iter().filter(|it| it.store.backends() != [Backend::Sysctl]);
        let guards: Vec<_> = stores.map(|it| &it.guard).collect();
        let damage = ProxyDamage::of(&guards, self.standby.status().state == StandbyState::Active);
        let since = self.liveness.proxy_since(&self.policy);
        let expects_rules = self.reconcilers.iter().all(StoreReconciler::is_ready)
            && since.is_some_and(|since| proxy_view::has_had_time_to_write(&guards, since, now));
        Circumstances {
            damage,
            expects_rules,
            clients: self.settings.trace_from.clone(),
            must_work: self.settings.must_work.clone(),
            has_api_view: self.api_check.desired().is_some(),
            owners: self.policy.owners.clone(),
        }
    }

    fn frontend_lists(&self, now: Instant) -> Ruleset {
        let chains = FAMILIES.map(kube_proxy::frontend_lists).concat();
        let mut lists = Ruleset::default();
        for StoreReconciler { guard, store, .. } in &self.reconcilers {
            let rules = proxy_view::intended_rules(guard, now);
            if matches!(store.backends(), [Backend::Ipvs | Backend::Ipset]) {
                let found = rules.iter().filter(|(key, _)| is_list(key, &chains));
                lists.extend(found.map(|(key, it)| (key.clone(), it.clone())));
            } else {
                let found = chains.iter().filter_map(|key| rules.get_key_value(key));
                lists.extend(found.map(|(key, it)| (key.clone(), it.clone())));
            }
            proxy_view::undo_accept(guard, &mut lists, |key| is_list(key, &chains), now);
        }
        lists
    }

    fn take_trace(&mut self, done: Done, now: Instant) {
        let Done { judgement, faults, cost, untracked, pod_routes } = done;
        let tracer = &mut self.tracer;
        if let Some(routes) = pod_routes {
            tracer.baseline.update_pod_routes(routes);
        }
        if let Some(untracked) = untracked {
            self.standby.follow_untracked(&untracked);
            tracer.untracked = untracked;
        }
        tracer.pace.finish(cost, judgement.as_ref().map_or(Some(now), |it| it.again_at), now);
        match judgement {
            Ok(judgement) => {
                tracer.health.take(&judgement);
                tracer.prober.probes.set_targets(&judgement.probe_targets, now);
                tracer.resync_reason = judgement.resync_reason;
                if let Some((baseline, news)) = judgement.baseline {
                    tracer.baseline.update(baseline, news);
                }
                self.tell_all(|| Input::Faults(&faults), now);
                for outage in &judgement.reports {
                    let would_help =
                        outage.blocker.is_proxys() && self.tracer.resync_reason.is_some();
                    let would = self.would_resync(would_help, now);
                    let incident = outage_incident(outage, self.routing_backend(now), would);
                    let report = if outage.is_drift { Report::Event } else { Report::Incident };
                    self.channels.reporter.send(report(Box::new(incident)));
                }
            }
            Err(error) => {
                if tracer.health.fail(error.to_string()) {
                    tracing::warn!(%error, "cannot trace the Services; trying again");
                }
            }
        }
        self.answer_status(now);
    }
}

fn outage_incident(outage: &Outage, routing: Backend, would: Option<Would>) -> Incident {
    let blocker = &outage.blocker;
    let nameless = if blocker.kind == BlockerKind::Route { Backend::Route } else { routing };
    let backend = blocker.keys.first().map_or(nameless, |key| key.scope.backend);
    let drift = Drift {
        backend,
        owner: KUBE_PROXY.into(),
        kind: DriftKind::Obstructed,
        objects: outage.frontends() + outage.paths().len(),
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
