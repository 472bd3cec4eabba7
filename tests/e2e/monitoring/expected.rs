//! What each panel, record and alert must show, worked out from the journal and `status`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::{BLOCKS_A_POD, INSTANCE};
use crate::scenario::has_kind;
use crate::support::{Daemon, Metrics};

/// `increase()` extrapolates a little.
const COUNT_MARGIN: f64 = 0.4;
/// The tracer notices a block, and its end, a moment after the journal's times.
const SECONDS_MARGIN: f64 = 2.0;
/// The SLO's observed time, in a node's first hour.
const HOUR: f64 = 3600.0;
const ANY_AMOUNT: Bounds = f64::MIN_POSITIVE..=f64::MAX;

pub type Bounds = RangeInclusive<f64>;
/// Each line of a panel, by its legend. One that is left out is zero.
pub type Lines = BTreeMap<String, Bounds>;

/// The daemon's own account at one moment.
pub struct Expected {
    journal: Vec<Value>,
    status: Value,
    metrics: Metrics,
}

fn about(count: f64) -> Bounds {
    count - COUNT_MARGIN..=count + COUNT_MARGIN
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

fn text(value: &Value) -> String {
    value.as_str().expect("a string").to_owned()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().expect("a list")
}

fn line(legend: &str, bounds: Bounds) -> Lines {
    [(legend.to_owned(), bounds)].into()
}

/// Adds up the counts that have the same legend.
fn totals<T: ToString>(counts: impl IntoIterator<Item = (T, f64)>) -> Lines {
    let mut sums = BTreeMap::<String, f64>::new();
    for (legend, count) in counts {
        *sums.entry(legend.to_string()).or_default() += count;
    }
    sums.into_iter().map(|(legend, sum)| (legend, about(sum))).collect()
}

fn tally(legends: impl Iterator<Item = String>) -> Lines {
    totals(legends.map(|legend| (legend, 1.0)))
}

fn epoch_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

fn start_of(incident: &Value) -> f64 {
    epoch_seconds(humantime::parse_rfc3339(&text(&incident["time"])).unwrap())
}

impl Expected {
    pub fn of(daemon: &Daemon) -> Self {
        Self { journal: daemon.incidents(), status: daemon.status(), metrics: daemon.metrics() }
    }

    /// Panics for a panel that it does not know.
    pub fn panel(&self, title: &str) -> Lines {
        let Self { status, .. } = self;
        let repairs = self.drift_lines().filter(|it| it["outcome"] == "repaired");
        let count = match title {
            "Repairs" => repairs.count() as f64,
            "Flows released" => self.values("flows_released").iter().sum(),
            "Nodes with broken Services" => self.services("broken").min(1.0),
            "Nodes with unknown Services" => self.services("unknown").min(1.0),
            "Nodes guarded" => 1.0 - self.paused(),
            "Paused" => self.paused(),
            "Out of sync" => self.out_of_sync().min(1.0),
            "Drifted objects" => self.owners().map(|it| number(&it["drifted"])).sum(),
            "Warnings" => list(&status["warnings"]).len() as f64,
            "Tracer down" | "Nodes in audit mode" | "Down or not ready" | "Fighting" => 0.0,
            "Stood down" | "Failing watchers" => 0.0,
            _ => return self.lines_of(title),
        };
        line(title, about(count))
    }

    fn lines_of(&self, title: &str) -> Lines {
        match title {
            "Top writers" => tally(self.real().map(|it| text(&it["writer"]))),
            "Nodes with the most incidents" => tally(self.real().map(|_| INSTANCE.into())),
            "Incidents by back end" => tally(self.first_lines().map(|it| text(&it["backend"]))),
            "Drift by kind" => tally(self.drift().map(|it| text(&it["kind"]))),
            "Drift" => tally(self.drift().map(|it| {
                format!("{} {} on {}", text(&it["owner"]), text(&it["kind"]), text(&it["backend"]))
            })),
            "Availability, 30 days" => line(title, self.availability()),
            "Outage time, 30 days" | "Outage time in the last hour" => line(title, self.downtime()),
            "Nodes with the most outage time" => line(INSTANCE, self.downtime()),
            "Recovery p99" => line(title, self.quantile("recovery_seconds", 0.99)),
            "Outage" => self.quantiles("outage_seconds"),
            "Time to recovery" => self.quantiles("recovery_seconds"),
            "Recovery heat map" => self.heat_map(),
            "Broken Services by node" => totals([(INSTANCE, self.services("broken"))]),
            "Nodes that need attention" => totals([(INSTANCE, self.out_of_sync() + self.paused())]),
            "Services" => totals(["broken", "unknown", "traced"].map(|it| (it, self.services(it)))),
            "Standby" | "Standby state" => totals([(text(&self.status["standby"]["state"]), 1.0)]),
            "Attribution" => totals([(text(&self.status["attribution"]), 1.0)]),
            "Version" => totals([(env!("CARGO_PKG_VERSION"), 1.0)]),
            "Health" => self.health(),
            "Guarded objects" => self.guarded_objects(),
            // The journal does not count transactions.
            "Repairs and failures" => totals(["ok", "raced"].map(|result| {
                let counts = self.metrics.values("nfmend_repairs_total", &[("result", result)]);
                (format!("repair {result}"), counts.iter().sum())
            })),
            "CPU" => line(title, ANY_AMOUNT),
            "Memory" => line("resident", ANY_AMOUNT),
            _ => panic!("say here what the panel {title:?} must show"),
        }
    }

    /// Panics for a record that it does not know. On one node, `job:` equals `instance:`.
    pub fn record(&self, name: &str) -> Bounds {
        let real_drift = self.real().filter(|it| !has_kind(it, "obstructed"));
        match name.split_once(":nfmend_").expect(name).1 {
            "drift:increase1h" => about(self.drift().count() as f64),
            "drift_without_drills:increase1h" => {
                about(real_drift.flat_map(|it| list(&it["drift"])).count() as f64)
            }
            "incidents:increase1h" => about(self.real().count() as f64),
            "recovery_seconds:p99_1h" => self.quantile("recovery_seconds", 0.99),
            "nodes_out_of_sync:count" => about(self.out_of_sync().min(1.0)),
            "nodes_broken:count" => about(self.services("broken").min(1.0)),
            "incident_outage_seconds:increase1h" => {
                let sum: f64 = self.values("outage_seconds").iter().sum();
                sum * 0.9..=sum * 1.1
            }
            "services_broken_seconds:increase1h" => {
                self.time_covered(self.journal.iter().filter(|it| has_kind(it, "obstructed")))
            }
            "outage_seconds:1h" | "outage_seconds:30d" => self.downtime(),
            // The hour may turn at any moment of the test.
            "outage_seconds:since_full_hour" => 0.0..=*self.downtime().end(),
            "observed_seconds:30d" => about(HOUR),
            "availability:ratio30d" => self.availability(),
            _ => panic!("say here what the record {name} must be"),
        }
    }

    /// The value of each alert that is pending or fires. No other may.
    pub fn alerts(&self) -> Lines {
        let lost = self.real().map(|it| number(&it["not_restored"]["blocking_count"])).sum();
        let paths = self.status["services"]["paths_broken"].as_object().expect("the paths");
        let counts = [
            ("NfmendServicesBroken", self.services("broken")),
            ("NfmendServicesDegraded", self.services("degraded")),
            ("NfmendPathBroken", paths.values().map(number).sum()),
            ("NfmendFirewallLost", lost),
            ("NfmendPausedLong", self.paused()),
        ];
        let mut alerts = totals(counts.into_iter().filter(|&(_, count)| count > 0.0));
        if self.values("recovery_seconds").iter().any(|&seconds| seconds > 10.0) {
            alerts.insert("NfmendSlowRecovery".into(), self.quantile("recovery_seconds", 0.99));
        }
        alerts
    }

    /// Each incident once, drills left out.
    fn real(&self) -> impl Iterator<Item = &Value> {
        self.journal.iter().filter(|it| it["drill"] == false && it["follow_up"] == false)
    }

    /// The journal's lines about drift, with drills and follow-ups.
    fn drift_lines(&self) -> impl Iterator<Item = &Value> {
        self.journal.iter().filter(|it| !has_kind(it, "obstructed"))
    }

    fn first_lines(&self) -> impl Iterator<Item = &Value> {
        self.drift_lines().filter(|it| it["follow_up"] == false)
    }

    fn drift(&self) -> impl Iterator<Item = &Value> {
        self.first_lines().flat_map(|it| list(&it["drift"]))
    }

    /// One field of the incidents of drift, in ascending order.
    fn values(&self, field: &str) -> Vec<f64> {
        let mut values = Vec::from_iter(self.drift_lines().filter_map(|it| it[field].as_f64()));
        values.sort_by(f64::total_cmp);
        values
    }

    fn downtime(&self) -> Bounds {
        self.time_covered(self.journal.iter().filter(|it| it["drill"] == false))
    }

    /// The time in which any of these incidents had a Service broken. A block may still last.
    fn time_covered<'a>(&self, incidents: impl Iterator<Item = &'a Value>) -> Bounds {
        let (mut outages, now) = (Vec::new(), epoch_seconds(SystemTime::now()));
        for incident in incidents.filter(|it| it["writer"] != BLOCKS_A_POD) {
            let lasts = has_kind(incident, "obstructed") && self.services("broken") > 0.0;
            let start = start_of(incident);
            let end = if lasts { now } else { start + number(&incident["outage_seconds"]) };
            outages.push((start, end));
        }
        outages.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (mut seconds, mut reached) = (0.0, 0.0);
        for (start, end) in outages {
            seconds += (end - start.max(reached)).max(0.0);
            reached = end.max(reached);
        }
        // A block that lasts keeps growing between the daemon's count and Prometheus's.
        let is_growing = self.services("broken") > 0.0;
        let least = if is_growing { seconds / 2.0 } else { seconds - SECONDS_MARGIN };
        least..=seconds + SECONDS_MARGIN
    }

    fn availability(&self) -> Bounds {
        let downtime = self.downtime();
        1.0 - downtime.end() / HOUR..=1.0 - downtime.start() / HOUR
    }

    /// The histograms' upper bounds, as their labels have them.
    fn buckets(&self) -> impl Iterator<Item = (&str, f64)> {
        let prefix = r#"nfmend_recovery_seconds_bucket{backend="iptables-nft",le=""#;
        let labels = self.metrics.0.lines().filter_map(move |line| line.strip_prefix(prefix));
        labels.filter_map(|it| it.split('"').next()).map(|it| (it, it.parse().expect(it)))
    }

    /// A histogram knows only the bucket of the value at that rank.
    fn quantile(&self, field: &str, share: f64) -> Bounds {
        let values = self.values(field);
        let ranks = about(share * values.len() as f64);
        let [low, high] = [ranks.start(), ranks.end()]
            .map(|rank| values[(rank.ceil() as usize).clamp(1, values.len()) - 1]);
        let below = self.buckets().map(|(_, bound)| bound).filter(|&bound| bound < low).last();
        let above = self.buckets().map(|(_, bound)| bound).find(|&bound| bound >= high);
        below.unwrap_or(0.0)..=above.expect("a bucket")
    }

    fn quantiles(&self, field: &str) -> Lines {
        let mut lines = line("kube-proxy's own check", about(30.0));
        for percent in [50, 90, 99] {
            lines.insert(format!("p{percent}"), self.quantile(field, f64::from(percent) / 100.0));
        }
        lines
    }

    fn heat_map(&self) -> Lines {
        let times = self.values("recovery_seconds");
        totals(self.buckets().map(|(label, bound)| {
            (label, times.iter().filter(|&&seconds| seconds <= bound).count() as f64)
        }))
    }

    fn services(&self, state: &str) -> f64 {
        number(&self.status["services"][state])
    }

    fn paused(&self) -> f64 {
        self.status["paused_seconds_left"].is_number().into()
    }

    fn owners(&self) -> impl Iterator<Item = &Value> {
        list(&self.status["owners"]).iter()
    }

    fn out_of_sync(&self) -> f64 {
        self.owners().filter(|it| it["in_sync"] == false).count() as f64
    }

    fn guarded_objects(&self) -> Lines {
        let mut counts = Vec::new();
        for entry in self.owners() {
            for (kind, count) in entry["objects"].as_object().expect("counts") {
                counts.push((format!("{} {kind}", text(&entry["owner"])), number(count)));
            }
        }
        totals(counts)
    }

    fn health(&self) -> Lines {
        let mut lines = totals([
            ("not paused", 1.0 - self.paused()),
            ("not fighting", 1.0),
            ("kubelet in sync", 1.0),
            ("kube-proxy in sync", 1.0 - self.out_of_sync().min(1.0)),
        ]);
        let watchers = list(&self.status["watchers"]).iter();
        lines.extend(tally(watchers.map(|it| format!("{} watcher", text(&it["name"])))));
        lines
    }
}
