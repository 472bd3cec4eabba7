//! The metrics that describe the present, made afresh for each scrape so that none goes stale.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::Ordering;

use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result};
use rustix::time::{ClockId, clock_gettime};

use super::{health, http, log};
use crate::channel::Heartbeat;
use crate::model::key::Backend;
use crate::model::probe::{ProbeState, ProbeStatus};
use crate::model::status::{Attribution, OwnerStatus, StandbyState, State, Status};
use crate::model::traffic::{PathKind, ServicesStatus};

struct Scrape(Registry);

impl Scrape {
    /// A name that ends in `_total` is a counter.
    fn table<'a, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) -> Result<()> {
        let rows = rows.into_iter();
        if name.ends_with("_total") {
            let counters = CounterVec::new(Opts::new(name, help), &labels)?;
            rows.for_each(|(values, number)| counters.with_label_values(&values).inc_by(number));
            self.0.register(Box::new(counters))
        } else {
            let gauges = GaugeVec::new(Opts::new(name, help), &labels)?;
            rows.for_each(|(values, number)| gauges.with_label_values(&values).set(number));
            self.0.register(Box::new(gauges))
        }
    }

    fn single(&self, name: &str, help: &str, number: impl Into<f64>) -> Result<()> {
        self.table(name, help, [], [([], number.into())])
    }
}

pub fn gather(status: Option<&Status>, heartbeat: &Heartbeat) -> Result<Vec<MetricFamily>> {
    let scrape = Scrape(Registry::new());
    process(&scrape, heartbeat)?;
    if let Some(status) = status {
        guard(&scrape, status)?;
        status.services.iter().try_for_each(|it| services(&scrape, it, &status.probes))?;
        owners(&scrape, status, http::is_alive(heartbeat))?;
    }
    Ok(scrape.0.gather())
}

fn process(scrape: &Scrape, heartbeat: &Heartbeat) -> Result<()> {
    let version = [([env!("CARGO_PKG_VERSION")], 1.0)];
    scrape.table("nfmend_build_info", "The running version.", ["version"], version)?;
    scrape.single("nfmend_ready", "Whether /readyz succeeds.", http::is_ready(heartbeat))?;
    scrape.single(
        "nfmend_loop_silence_seconds",
        "Time since the guard loop last showed life.",
        heartbeat.silence().as_secs_f64(),
    )?;
    let dropped = [("reports", heartbeat.dropped.load(Ordering::Relaxed)), ("log", log::dropped())];
    scrape.table(
        "nfmend_dropped_total",
        "Reports and log lines dropped because their queue was full.",
        ["queue"],
        dropped.map(|(queue, count)| ([queue], count as f64)),
    )?;
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let cpu = cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9;
    scrape.single("process_cpu_seconds_total", "User and system CPU time.", cpu)?;
    let statm = fs::read_to_string("/proc/self/statm").unwrap_or_default();
    if let Some(Ok(pages)) = statm.split(' ').nth(1).map(str::parse::<f64>) {
        let bytes = pages * rustix::param::page_size() as f64;
        scrape.single("process_resident_memory_bytes", "Resident memory.", bytes)?;
    }
    Ok(())
}

fn guard(scrape: &Scrape, status: &Status) -> Result<()> {
    let Status { standby, watchers, .. } = status;
    scrape.single("nfmend_audit", "Whether repairs are off for good.", status.audit)?;
    let paused = status.paused_seconds_left.is_some();
    scrape.single("nfmend_paused", "Whether repairs are paused.", paused)?;
    let help = "Whether a fault has outlasted the resync that nfmend asked for.";
    scrape.single("nfmend_resync_in_vain", help, status.resync_in_vain.is_some())?;
    let warnings = status.warnings.len() as f64;
    scrape.single("nfmend_warnings", "Lasting conditions that `nfmend status` lists.", warnings)?;
    scrape.table(
        "nfmend_attribution",
        "1 for the way in which writers are identified.",
        ["method"],
        Attribution::ALL.iter().map(|&way| ([way.label()], (way == status.attribution).into())),
    )?;
    scrape.table(
        "nfmend_standby_state",
        "1 for the standby's state.",
        ["state"],
        StandbyState::ALL.iter().map(|&state| ([state.label()], (state == standby.state).into())),
    )?;
    scrape.single(
        "nfmend_standby_frontends",
        "Service addresses and node ports that the standby would carry.",
        standby.frontends as f64,
    )?;
    scrape.table(
        "nfmend_watcher_up",
        "Whether the watcher's last read of the kernel worked.",
        ["watcher"],
        watchers.iter().map(|watcher| ([&*watcher.name], watcher.error.is_none().into())),
    )?;
    scrape.table(
        "nfmend_watcher_rereads_total",
        "Times that the watcher lost events and read everything again.",
        ["watcher"],
        watchers.iter().map(|watcher| ([&*watcher.name], watcher.rereads as f64)),
    )
}

fn services(scrape: &Scrape, services: &ServicesStatus, probes: &[ProbeStatus]) -> Result<()> {
    for (name, help, count) in [
        (
            "nfmend_services_broken",
            "Service addresses and node ports that a new connection cannot get through.",
            services.broken,
        ),
        (
            "nfmend_services_degraded",
            "Service addresses and node ports of which some endpoints, but not all, are cut off.",
            services.degraded,
        ),
        (
            "nfmend_services_traced",
            "Service addresses and node ports that have endpoints.",
            services.traced,
        ),
        ("nfmend_services_unknown", "Those whose way the tracer cannot follow.", services.unknown),
    ] {
        scrape.single(name, help, count as f64)?;
    }
    let mut broken = services.paths_broken.clone();
    broken.insert(PathKind::Probe, probes.iter().filter(|it| it.counts_as_failed()).count());
    let paths = PathKind::ALL
        .iter()
        .map(|path| ([path.label()], broken.get(path).copied().unwrap_or_default() as f64));
    let help = "Paths that are cut off, other than those to a Service's address.";
    scrape.table("nfmend_paths_broken", help, ["path"], paths)?;
    let mut is_up = BTreeMap::new();
    for probe in probes.iter().filter(|it| it.state != ProbeState::NeverWorked) {
        *is_up.entry(&*probe.service).or_insert(true) &= !probe.counts_as_failed();
    }
    scrape.table(
        "nfmend_probe_up",
        "Whether a Service in must_work answers every probe that has ever worked on this node.",
        ["name"],
        is_up.into_iter().map(|(name, is_up)| ([name], is_up.into())),
    )?;
    scrape.single(
        "nfmend_services_broken_seconds_total",
        "Time during which any Service was broken.",
        services.broken_seconds,
    )?;
    scrape.single(
        "nfmend_tracer_up",
        "Whether the last trace of the Services worked.",
        services.error.is_none(),
    )
}

fn owners(scrape: &Scrape, status: &Status, is_alive: bool) -> Result<()> {
    let owners = &status.owners;
    // The last word of a stuck loop or a failing watcher says nothing about the kernel now.
    let in_sync = owners.iter().map(|of| {
        let is_known = is_alive && health::read_error(status, of.backend).is_none();
        ([of.backend.label(), &of.owner], (of.in_sync && is_known).into())
    });
    let help = "Whether the kernel is known to hold what is expected.";
    scrape.table("nfmend_in_sync", help, ["backend", "owner"], in_sync)?;
    let residents = owners.iter().filter(|of| health::has_rules(status, &of.owner));
    scrape.table(
        "nfmend_owner_running",
        "Whether an owner that has rules here, and should always run, does.",
        ["owner"],
        residents.filter_map(|of| Some(([&*of.owner], of.running?.into()))),
    )?;
    let each = |name, help, number: fn(&OwnerStatus) -> f64| {
        let rows = owners.iter().map(|of| ([of.backend.label(), &of.owner], number(of)));
        scrape.table(name, help, ["backend", "owner"], rows)
    };
    each("nfmend_drifted_objects", "Objects that differ from expected.", |of| of.drifted as f64)?;
    each("nfmend_fighting", "Whether nfmend is backing off from another program.", |of| {
        (of.state == State::Fighting || of.fighting_with.is_some()).into()
    })?;
    each(
        "nfmend_stood_down",
        "Whether the owner is gone, so that drift is only reported.",
        // Sysctls are on even where kube-proxy has never run, and they do not go stale.
        |of| (of.state == State::StoodDown && of.backend != Backend::Sysctl).into(),
    )?;
    let counts = owners.iter().flat_map(|of| {
        let objects = of.objects.iter();
        objects.map(|(kind, &count)| ([of.backend.label(), &of.owner, kind], count as f64))
    });
    let labels = ["backend", "owner", "kind"];
    scrape.table("nfmend_guarded_objects", "Objects in the expected state.", labels, counts)
}
