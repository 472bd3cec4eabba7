//! The metrics that count what happens. Those that describe the present are in `gauges`.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Counter, CounterVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, TextEncoder,
};

use super::downtime::{Outages, outage_of};
use super::gauges;
use super::series::{InUse, Scrapers};
use super::summary::is_obstruction;
use super::writers::{OTHER, UNKNOWN, WriterLabels};
use crate::channel::{Heartbeat, RepairResult};
use crate::guard::node::resync::ResyncMethod;
use crate::model::incident::{DriftKind, Incident, Outcome};
use crate::model::key::{Backend, labelled};
use crate::model::status::Status;
use crate::model::update::Source;

const SECONDS: [f64; 18] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0,
];

labelled! {
    /// Why a request to the Kubernetes API failed.
    ApiFailure {
        Unreachable = "unreachable",
        Timeout = "timeout",
        Unauthorized = "unauthorized",
        Forbidden = "forbidden",
        Gone = "gone",
        Throttled = "throttled",
        /// Any other status, or an answer that makes no sense.
        Server = "server",
    }
}

pub struct Metrics {
    registry: Registry,
    in_use: Mutex<InUse>,
    scrapers: Mutex<Scrapers>,
    downtime: Counter,
    outages: Mutex<Outages>,
    lost_blocks: IntCounter,
    outage: HistogramVec,
    recovery: HistogramVec,
    detection: HistogramVec,
    drift: IntCounterVec,
    incidents: IntCounterVec,
    obstructions: IntCounterVec,
    writer_incidents: IntCounterVec,
    writers: Mutex<WriterLabels>,
    drill_drift: IntCounterVec,
    drill_incidents: IntCounterVec,
    drill_outage: CounterVec,
    flows_released: IntCounter,
    standby_carried: IntCounter,
    pub repairs: IntCounterVec,
    pub fights: IntCounterVec,
    pub resyncs: IntCounterVec,
    pub resync_failures: IntCounter,
    pub save_failures: IntCounterVec,
    pub config_reloads: IntCounterVec,
    pub config_valid: IntGauge,
    pub api_configured: IntGauge,
    pub api_synced: IntGauge,
    pub api_frontends: IntGauge,
    pub api_errors: IntCounterVec,
    pub api_events: IntCounter,
}

/// A label, and the values that exist from the start.
type Label = (&'static str, Vec<String>);

fn label(name: &'static str, values: &[impl Display]) -> Label {
    (name, values.iter().map(ToString::to_string).collect())
}

fn combinations(labels: &[Label]) -> Vec<Vec<&str>> {
    labels.iter().fold(vec![Vec::new()], |heads, (_, values)| {
        let extend =
            |head: Vec<_>| values.iter().map(move |value| [&head[..], &[&**value]].concat());
        heads.into_iter().flat_map(extend).collect()
    })
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Builder(Registry);

impl Builder {
    fn add<T: Collector + Clone + 'static>(&self, metric: T) -> prometheus::Result<T> {
        self.0.register(Box::new(metric.clone()))?;
        Ok(metric)
    }

    fn counter(&self, name: &str, help: &str) -> prometheus::Result<IntCounter> {
        self.add(IntCounter::new(name, help)?)
    }

    fn gauge(&self, name: &str, help: &str) -> prometheus::Result<IntGauge> {
        self.add(IntGauge::new(name, help)?)
    }

    fn counters(&self, name: &str, help: &str, by: &[Label]) -> prometheus::Result<IntCounterVec> {
        let names: Vec<_> = by.iter().map(|label| label.0).collect();
        let counters = IntCounterVec::new(Opts::new(name, help), &names)?;
        combinations(by).iter().for_each(|values| drop(counters.with_label_values(values)));
        self.add(counters)
    }

    fn seconds(&self, name: &str, help: &str, by: &[Label]) -> prometheus::Result<CounterVec> {
        let names: Vec<_> = by.iter().map(|label| label.0).collect();
        let sums = CounterVec::new(Opts::new(name, help), &names)?;
        combinations(by).iter().for_each(|values| drop(sums.with_label_values(values)));
        self.add(sums)
    }

    fn times(&self, name: &str, help: &str, by: &[Label]) -> prometheus::Result<HistogramVec> {
        let names: Vec<_> = by.iter().map(|label| label.0).collect();
        let times =
            HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), &names)?;
        combinations(by).iter().for_each(|values| drop(times.with_label_values(values)));
        self.add(times)
    }
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let new = Builder(Registry::new());
        let backend = || label("backend", Backend::ALL);
        let owner = || ("owner", Vec::new());
        Ok(Self {
            in_use: Mutex::default(),
            scrapers: Mutex::new(Scrapers::new(Instant::now())),
            downtime: new.add(Counter::new(
                "nfmend_downtime_seconds_total",
                "Time during which any Service did not work, repaired or not, drills left out.",
            )?)?,
            outages: Mutex::default(),
            lost_blocks: new.counter(
                "nfmend_lost_blocking_rules_total",
                "Other programs' DROP and REJECT rules that went with an incident and stayed lost.",
            )?,
            outage: new.times(
                "nfmend_outage_seconds",
                "Time from the damage until traffic flowed again, by the standby or the repair.",
                &[backend()],
            )?,
            recovery: new.times(
                "nfmend_recovery_seconds",
                "Time from the damage to the kernel's acceptance of the repair.",
                &[backend()],
            )?,
            detection: new.times(
                "nfmend_detection_seconds",
                "Time from the damage to nfmend seeing it.",
                &[backend(), label("source", Source::ALL)],
            )?,
            drift: new.counters(
                "nfmend_drift_total",
                "Incidents in which an owner's objects drifted in this way.",
                &[backend(), owner(), label("kind", DriftKind::ALL)],
            )?,
            incidents: new.counters(
                "nfmend_incidents_total",
                "Incidents of drift, by how they ended.",
                &[backend(), label("outcome", Outcome::ALL)],
            )?,
            obstructions: new.counters(
                "nfmend_obstructions_total",
                "Times that a rule, setting or route began to keep connections from Services.",
                &[backend()],
            )?,
            writer_incidents: new.counters(
                "nfmend_writer_incidents_total",
                "Incidents, by the program or script that caused them, drills left out.",
                &[label("writer", &[UNKNOWN, OTHER])],
            )?,
            writers: Mutex::default(),
            drill_drift: new.counters(
                "nfmend_drill_drift_total",
                "The part of nfmend_drift_total that drills caused.",
                &[backend(), owner(), label("kind", DriftKind::ALL)],
            )?,
            drill_incidents: new.counters(
                "nfmend_drill_incidents_total",
                "The part of nfmend_incidents_total that drills caused.",
                &[backend(), label("outcome", Outcome::ALL)],
            )?,
            drill_outage: new.seconds(
                "nfmend_drill_outage_seconds_total",
                "The part of nfmend_outage_seconds_sum that drills caused.",
                &[backend()],
            )?,
            flows_released: new.counter(
                "nfmend_flows_released_total",
                "Stuck conntrack entries deleted after repairs.",
            )?,
            standby_carried: new.counter(
                "nfmend_standby_carried_total",
                "Incidents during which the standby carried the traffic.",
            )?,
            repairs: new.counters(
                "nfmend_repairs_total",
                "Repair transactions sent to the kernel.",
                &[backend(), label("result", RepairResult::ALL)],
            )?,
            fights: new.counters(
                "nfmend_fights_total",
                "Times that nfmend backed off from a program that kept undoing repairs.",
                &[backend(), owner()],
            )?,
            resyncs: new.counters(
                "nfmend_resyncs_total",
                "Times that kube-proxy had to write everything again, by how it was asked.",
                &[label("method", ResyncMethod::ALL)],
            )?,
            resync_failures: new.counter(
                "nfmend_resync_failures_total",
                "Runs of the resync command that failed or timed out.",
            )?,
            save_failures: new.counters(
                "nfmend_save_failures_total",
                "Failed writes to the state directory.",
                &[label("file", &["state", "journal", "pause"])],
            )?,
            config_reloads: new.counters(
                "nfmend_config_reloads_total",
                "Attempts to reload the config file.",
                &[label("result", &["ok", "error"])],
            )?,
            config_valid: new
                .gauge("nfmend_config_valid", "Whether the last config read was good.")?,
            api_configured: new
                .gauge("nfmend_api_configured", "Whether the Kubernetes API is used.")?,
            api_synced: new
                .gauge("nfmend_api_synced", "Whether the API's view counts as evidence.")?,
            api_frontends: new.gauge(
                "nfmend_api_frontends",
                "Service addresses and node ports that the API wants on this node.",
            )?,
            api_errors: new.counters(
                "nfmend_api_errors_total",
                "Failed requests to the Kubernetes API.",
                &[label("reason", ApiFailure::ALL)],
            )?,
            api_events: new.counter("nfmend_api_events_total", "Events posted or updated.")?,
            registry: new.0,
        })
    }

    fn expect_owner(&self, backend: Backend, owner: &str) {
        self.fights.with_label_values(&[backend.label(), owner]);
        for kind in DriftKind::ALL.iter().filter(|&&kind| kind != DriftKind::Obstructed) {
            self.drift.with_label_values(&[backend.label(), owner, kind.label()]);
            self.drill_drift.with_label_values(&[backend.label(), owner, kind.label()]);
        }
    }

    pub fn count(&self, incident: &Incident) {
        let backend = incident.backend.label();
        if !incident.follow_up && !incident.drill {
            let writer = locked(&self.writers).label(incident.writer_name());
            self.writer_incidents.with_label_values(&[writer]).inc();
        }
        if is_obstruction(incident) {
            return self
                .obstructions
                .with_label_values(&[backend])
                .inc_by((!incident.follow_up).into());
        }
        if !incident.drill {
            let lost = incident.not_restored.as_ref().map_or(0, |lost| lost.blocking_count);
            self.lost_blocks.inc_by(lost as u64);
            outage_of(incident).into_iter().for_each(|outage| self.count_downtime(outage));
        }
        let outcome = [backend, incident.outcome.label()];
        self.incidents.with_label_values(&outcome).inc();
        self.drill_incidents.with_label_values(&outcome).inc_by(incident.drill.into());
        self.flows_released.inc_by(incident.flows_released as u64);
        self.standby_carried.inc_by(incident.standby.into());
        if let Some(seconds) = incident.outage_seconds {
            self.outage.with_label_values(&[backend]).observe(seconds);
            if incident.drill {
                self.drill_outage.with_label_values(&[backend]).inc_by(seconds);
            }
        }
        if let Some(seconds) = incident.recovery_seconds {
            self.recovery.with_label_values(&[backend]).observe(seconds);
        }
        if incident.follow_up {
            return;
        }
        let detection = self.detection.with_label_values(&[backend, incident.source.label()]);
        detection.observe(incident.detection_seconds);
        for drift in incident.drift.iter().filter(|drift| drift.kind != DriftKind::Obstructed) {
            let values = [drift.backend.label(), &drift.owner, drift.kind.label()];
            self.drift.with_label_values(&values).inc();
            self.drill_drift.with_label_values(&values).inc_by(incident.drill.into());
        }
    }

    /// Adds the part of `outage` that has not been counted yet.
    pub fn count_downtime(&self, outage: Range<Instant>) {
        self.downtime.inc_by(locked(&self.outages).add(outage).as_secs_f64());
    }

    /// Every series that could count something, whether or not it is in use.
    pub fn gather(
        &self,
        status: Option<&Status>,
        heartbeat: &Heartbeat,
    ) -> prometheus::Result<Vec<MetricFamily>> {
        for owner in status.iter().flat_map(|status| &status.owners) {
            self.expect_owner(owner.backend, &owner.owner);
        }
        Ok([self.registry.gather(), gauges::gather(status, heartbeat)?].concat())
    }

    /// Prometheus's text format. `scraper` is the caller's address, if it is a Prometheus server.
    pub fn render(
        &self,
        status: Option<&Status>,
        heartbeat: &Heartbeat,
        scraper: Option<IpAddr>,
    ) -> prometheus::Result<String> {
        let mut in_use = locked(&self.in_use);
        status.into_iter().for_each(|status| in_use.update(status));
        let mut families = self.gather(status, heartbeat)?;
        in_use.prune(&mut families);
        if let Some(scraper) = scraper {
            locked(&self.scrapers).begin_at_zero(scraper, &mut families, Instant::now());
        }
        TextEncoder::new().encode_to_string(&families)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::summary::sample;

    #[test]
    fn drift_starts_at_zero_and_a_follow_up_is_not_counted_again() {
        let (metrics, (_, outside)) =
            (Metrics::new().unwrap(), crate::channel::channels().unwrap());
        let status = crate::report::health::sample();
        let shows = |line: &str| {
            metrics.render(Some(&status), &outside.heartbeat, None).unwrap().contains(line)
        };
        let drift =
            r#"nfmend_drift_total{backend="iptables-nft",kind="flushed",owner="kube-proxy"}"#;
        assert!(shows(&format!("{drift} 0\n")));
        metrics.count(&Incident { recovery_seconds: None, ..sample() });
        metrics.count(&Incident { follow_up: true, outage_seconds: Some(0.25), ..sample() });
        let mut obstruction = sample();
        obstruction.drift[0].kind = DriftKind::Obstructed;
        metrics.count(&obstruction);
        assert!(shows("nfmend_obstructions_total{backend=\"iptables-nft\"} 1\n"));
        assert!(shows(&format!("{drift} 1\n")));
        assert!(shows("nfmend_recovery_seconds_count{backend=\"iptables-nft\"} 1\n"));
        assert!(shows("nfmend_outage_seconds_sum{backend=\"iptables-nft\"} 0.25\n"));
    }

    #[test]
    fn nothing_is_in_sync_until_it_has_been_read_or_while_it_cannot_be() {
        let (metrics, (_, outside)) =
            (Metrics::new().unwrap(), crate::channel::channels().unwrap());
        let in_sync = r#"nfmend_in_sync{backend="iptables-nft",owner="kube-proxy"}"#;
        assert!(
            !metrics.render(None, &outside.heartbeat, None).unwrap().contains("nfmend_in_sync")
        );
        let mut status = crate::report::health::sample();
        let page = metrics.render(Some(&status), &outside.heartbeat, None).unwrap();
        assert!(page.contains(&format!("{in_sync} 1\n")), "{page}");
        status.watchers[0].error = Some("interrupted".into());
        status.owners[0].running = Some(false);
        let page = metrics.render(Some(&status), &outside.heartbeat, None).unwrap();
        assert!(page.contains(&format!("{in_sync} 0\n")), "{page}");
        assert!(page.contains("nfmend_owner_running{owner=\"kube-proxy\"} 0\n"), "{page}");
    }
}
