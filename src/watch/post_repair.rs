//! Completes each of the guard's reports on a worker: finds the Services that it touched, releases
//! their stuck flows, and works out the outage.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Instant, SystemTime};

use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Report, Reporter};
use crate::guard::DriftReport;
use crate::kernel::{conntrack, nftables};
use crate::model::HashSet;
use crate::model::decoder::RuleDecoder;
use crate::model::flows::HitFrontend;
use crate::model::incident::{Incident, LostRules, MAX_NAMED, Outcome};
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::Ruleset;
use crate::model::service::{Frontend, ServicePaths};
use crate::model::update::{Process, Writer, WriterProcess};
use crate::model::who::Who;
use crate::rules::NftDecoder;
use crate::rules::diff::diff;
use crate::rules::unguarded::not_restored;
use crate::standby::outage::{Damage, Outage, outage, risks_open_connections};
use crate::standby::{History, Standby};

/// Each job keeps a version of the ruleset in memory, so few may wait.
const BACKLOG: usize = 16;

struct Job {
    report: DriftReport,
    decoder: &'static dyn RuleDecoder,
    /// Tables that no store follows and that the same operation wrote, as they were before.
    untracked: Ruleset,
    expected: Ruleset,
    base_chains: Ruleset,
    standby: History,
    /// When the drift ended, if it has.
    ended: Option<Instant>,
}

/// Turns reports into incidents, off the repair thread.
pub struct PostRepairWorker {
    worker: Worker<Job, Incident>,
    reporter: Reporter,
    /// A repair found the queue full, so the next job releases every frontend's flows.
    missed_release: Arc<AtomicBool>,
}

/// The Service paths that pass through any of `keys`.
pub fn affected(decoder: &dyn RuleDecoder, expected: &Ruleset, keys: &[Key]) -> ServicePaths {
    narrow(decoder.paths(expected), keys)
}

fn narrow(mut routes: ServicePaths, keys: &[Key]) -> ServicePaths {
    let keys: HashSet<_> = keys.iter().collect();
    routes.retain(|_, route| {
        route.via.iter().any(|key| keys.contains(key) || keys.contains(&key.scope.table_key()))
    });
    routes
}

fn translated(routes: &ServicePaths) -> BTreeSet<Frontend> {
    routes
        .iter()
        .filter(|(_, route)| !route.endpoints.is_empty())
        .map(|(frontend, _)| *frontend)
        .collect()
}

fn repaired_at(report: &DriftReport) -> Option<Instant> {
    let (_, accepted) = report.repair?;
    (report.outcome == Outcome::Repaired).then_some(accepted)
}

/// Writes up a report. Only the worker can add the diff, the Services, the flows and the standby's part.
pub fn incident(report: &DriftReport) -> Incident {
    let seconds = |from: Instant, to: Instant| to.saturating_duration_since(from).as_secs_f64();
    let time =
        SystemTime::now().checked_sub(report.since.elapsed()).unwrap_or(SystemTime::UNIX_EPOCH);
    let (program, parent, tool) = match &report.writer {
        Writer::Known(process) => {
            let parent = process.parent.as_ref().map(Process::redacted);
            (Some(process.program.redacted()), parent, Some(process.tool.redacted()))
        }
        Writer::OneOf(candidates) => {
            let tool = candidates.runs.first().map(|run| run.tool.name.clone());
            let [program, tool] = [Some(candidates.name.clone()), tool]
                .map(|name| name.map(|name| Process { name, ..Process::default() }));
            (program, None, tool)
        }
        Writer::Unknown(name) => {
            (None, None, name.clone().map(|name| Process { name, ..Process::default() }))
        }
        Writer::Nfmend => (None, None, None),
    };
    let known = match &report.writer {
        Writer::Known(process) => Some(&**process),
        _ => None,
    };
    let mut named: Vec<_> = report.keys.iter().collect();
    named.sort_unstable();
    let worst = report.drift.iter().max_by_key(|drift| drift.objects);
    let recovery_seconds = repaired_at(report).map(|accepted| seconds(report.since, accepted));
    Incident {
        time: humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string(),
        outcome: report.outcome,
        reason: report.reason.clone(),
        backend: worst.map_or(Backend::Nftables, |drift| drift.backend),
        source: report.source,
        drift: report.drift.clone(),
        decisions: report.decisions.clone(),
        follow_up: report.follow_up,
        writer: report.writer.name().to_owned(),
        program,
        parent,
        tool,
        object_count: named.len(),
        objects: named.iter().take(MAX_NAMED).map(ToString::to_string).collect(),
        service_count: 0,
        services: Vec::new(),
        not_restored: None,
        detection_seconds: seconds(report.since, report.detected),
        planning_seconds: report.repair.map(|(sent, _)| seconds(report.detected, sent)),
        recovery_seconds,
        outage_seconds: recovery_seconds,
        flows_released: 0,
        standby: false,
        open_connections_at_risk: false,
        who: known.map(Who::of),
        diff: None,
        traffic: Vec::new(),
        busy_service_count: 0,
        flows_hit: 0,
        frontends: Vec::new(),
        drill: known.is_some_and(WriterProcess::is_drill),
        would: report.would.map(|would| would.to_string()),
    }
}

pub fn name_services(incident: &mut Incident, services: BTreeSet<String>) {
    incident.service_count = services.len();
    incident.services = services.into_iter().take(MAX_NAMED).collect();
}

fn work(job: &Job, missed_release: bool) -> Incident {
    let all = job.decoder.paths(&job.expected);
    let missed = missed_release.then(|| translated(&all));
    let routes = narrow(all, &job.report.keys);
    let frontends = translated(&routes);
    let stuck = missed.as_ref().or(job.report.repair.map(|_| &frontends));
    let mut released = BTreeMap::new();
    match stuck.filter(|stuck| !stuck.is_empty()).map(conntrack::release_each) {
        Some(Ok(counts)) => released = counts,
        Some(Err(error)) => tracing::warn!(%error, "cannot release stuck flows"),
        None => {}
    }
    if job.ended.is_some() && !frontends.is_empty() {
        for (frontend, count) in job.standby.take_released() {
            *released.entry(frontend).or_default() += count;
        }
    }
    let mut incident = incident(&job.report);
    incident.flows_released = released.values().sum();
    incident.diff = diff(job.decoder, &job.report.samples, incident.object_count);
    incident.frontends = Vec::from_iter(frontends.iter().map(|&frontend| HitFrontend {
        frontend,
        service: routes.get(&frontend).and_then(|route| route.service.clone()),
        released: released.get(&frontend).copied().unwrap_or(0),
    }));
    let damage = Damage {
        expected: &job.expected,
        base_chains: &job.base_chains,
        drift: &job.report.drift,
        keys: &job.report.keys,
        routes: &routes,
        since: job.report.since,
        until: job.ended,
    };
    incident.open_connections_at_risk = risks_open_connections(&damage, &job.standby);
    match outage(&damage, &job.standby) {
        Outage::Carried(after) => {
            (incident.standby, incident.outage_seconds) = (true, Some(after.as_secs_f64()));
        }
        Outage::NothingCut if incident.outage_seconds.is_some() => {
            incident.outage_seconds = Some(0.0)
        }
        Outage::NothingCut | Outage::UntilRepair => {}
    }
    incident.not_restored =
        not_restored(&[&job.report.unguarded[..], &lost_from(&job.untracked)].concat());
    name_services(&mut incident, routes.into_values().filter_map(|route| route.service).collect());
    incident
}

/// What these tables have lost since.
fn lost_from(earlier: &Ruleset) -> Vec<LostRules> {
    let tables: HashSet<_> = earlier.keys().map(|key| key.scope.clone()).collect();
    let Some(Ok(now)) = (!tables.is_empty()).then(|| nftables::read_tables(tables, earlier)) else {
        return Vec::new();
    };
    let chains = earlier.iter().filter(|(key, _)| key.kind == Kind::Chain);
    chains
        .filter_map(|(key, old)| {
            LostRules::between(&NftDecoder, key, old, now.get(key).map(Arc::as_ref))
        })
        .collect()
}

/// Drift that the standby carries may be reported before it is repaired. That is one outage, so
/// `counted` keeps the times of the latest such damage.
fn count_outage_once(incident: &mut Incident, job: &Job, counted: &mut VecDeque<Instant>) {
    if incident.standby && job.ended.is_none() {
        counted.push_front(job.report.since);
        counted.truncate(BACKLOG);
    } else if incident.standby && incident.follow_up && counted.contains(&job.report.since) {
        incident.outage_seconds = None;
    }
}

impl PostRepairWorker {
    pub fn start(channels: &LoopEnd) -> io::Result<Self> {
        let missed_release = Arc::new(AtomicBool::new(false));
        let missed = missed_release.clone();
        let mut counted = VecDeque::new();
        let work = move |job: Job| {
            let mut incident = work(&job, missed.swap(false, Ordering::Relaxed));
            count_outage_once(&mut incident, &job, &mut counted);
            incident
        };
        let worker = Worker::start("post-repair", BACKLOG, work, channels.waker())?;
        Ok(Self { worker, reporter: channels.reporter.clone(), missed_release })
    }

    pub fn take(
        &self,
        report: DriftReport,
        decoder: &'static dyn RuleDecoder,
        expected: &Ruleset,
        live: &Ruleset,
        untracked: Ruleset,
        standby: &Standby,
    ) {
        let base_chains =
            live.base_chains().map(|(key, chain)| (key.clone(), chain.clone())).collect();
        let is_open = matches!(report.outcome, Outcome::Reported | Outcome::Failed);
        let ended = (!is_open).then(|| repaired_at(&report).unwrap_or_else(Instant::now));
        let (expected, standby) = (expected.clone(), standby.history());
        let job = Job { report, decoder, untracked, expected, base_chains, standby, ended };
        if let Err(Job { report, .. }) = self.worker.offer(job) {
            self.missed_release.fetch_or(report.repair.is_some(), Ordering::Relaxed);
            self.reporter.send(Report::Incident(Box::new(incident(&report))));
        }
    }

    /// Reports the incidents that are ready.
    pub fn deliver(&self) {
        for incident in self.worker.collect() {
            self.reporter.send(Report::Incident(Box::new(incident)));
        }
    }

    pub fn finish(&mut self) {
        self.worker.finish();
        self.deliver();
    }
}
