//! The dashboard and the rules, against a real Prometheus.

mod expected;

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::Value;

use self::expected::{Expected, Lines};
use crate::scenario::{pause, resume};
use crate::support::wait::within;
use crate::support::*;

const DASHBOARDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/dashboards");
const DASHBOARD: &str = include_str!("../../dashboards/nfmend.json");
const RULES: &str = include_str!("../../dashboards/rules.yaml");
const INSTANCE: &str = "127.0.0.1:10293";
/// Its block only degrades a Service, which the SLO does not count.
const BLOCKS_A_POD: &str = "policy";

#[test]
fn every_alert_passes_its_unit_test_and_has_a_runbook() {
    let host = Netns::new(Iptables::Nft);
    host.run(&["promtool", "test", "rules", &format!("{DASHBOARDS}/rules.test.yaml")]);
    host.run(&["promtool", "check", "config", &format!("{DASHBOARDS}/prometheus.yaml")]);
    let alerts: Vec<_> = RULES.lines().filter_map(|line| line.split("- alert: ").nth(1)).collect();
    assert!(alerts.len() > 10);
    let critical = RULES.split("- alert: ").filter(|rule| rule.contains("severity: critical"));
    let critical: Vec<_> = critical.filter_map(|rule| rule.lines().next()).collect();
    assert_eq!(critical, ["NfmendServicesBroken"]);
    for alert in alerts {
        let url = format!("runbook_url: dashboards/runbooks.md#{}\n", alert.to_lowercase());
        assert!(RULES.contains(&url), "no {url}");
        assert!(include_str!("../../dashboards/runbooks.md").contains(&format!("\n## {alert}\n")));
        assert!(include_str!("../../dashboards/rules.test.yaml").contains(&format!(": {alert}\n")));
    }
}

/// Numbers by their legend.
type Shown = BTreeMap<String, f64>;

/// A Prometheus with the sample config and the rules, which scrapes twice a second.
struct Prometheus<'a> {
    node: &'a Netns,
    _process: Process,
    /// A moment after its first scrapes and before the first incident.
    ready_at: Instant,
}

impl<'a> Prometheus<'a> {
    fn start(node: &'a Netns) -> Self {
        let config = include_str!("../../dashboards/prometheus.yaml").replace("15s", "500ms");
        node.write("prometheus.yml", config);
        node.write("rules.yaml", RULES);
        let flags = "--config.file=prometheus.yml --storage.tsdb.path=tsdb \
                     --web.listen-address=127.0.0.1:9090";
        let _process = node.spawn("prometheus", &["sh", "-c", &format!("exec prometheus {flags}")]);
        let starting = Self { node, _process, ready_at: Instant::now() };
        starting.wait_for_data("count_over_time(nfmend_ready[1m]) > 1");
        let ready = Self { ready_at: Instant::now(), ..starting };
        ready.wait_for_data("count_over_time(nfmend_ready[1m]) > 3");
        ready
    }

    fn get(&self, path: &str) -> Result<Value, String> {
        let (status, body) = self.node.http(9090, path).map_err(|error| error.to_string())?;
        if status == 200 { serde_json::from_str(&body).map_err(|_| body) } else { Err(body) }
    }

    /// Fills the variables and the legend in as Grafana does. One interval holds every incident.
    fn query(&self, expression: &str, legend: &str) -> Result<Shown, String> {
        let expression = expression
            .replace("$__rate_interval", "10m")
            .replace("$__range", "10m")
            .replace("$__interval", &format!("{}ms", self.ready_at.elapsed().as_millis()))
            .replace("$job", "nfmend")
            .replace("$instance", INSTANCE);
        let escaped: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer = self.get(&format!("/api/v1/query?query={escaped}"))?;
        let mut shown = Shown::new();
        for series in answer["data"]["result"].as_array().expect("a vector") {
            let mut legend = legend.to_owned();
            for (label, value) in series["metric"].as_object().expect("labels") {
                legend = legend.replace(&format!("{{{{{label}}}}}"), value.as_str().unwrap());
            }
            *shown.entry(legend).or_default() += parse(&series["value"][1]);
        }
        Ok(shown)
    }

    #[track_caller]
    fn wait_for_data(&self, expression: &str) {
        within(60.0, expression, || match self.query(expression, "")? {
            shown if shown.is_empty() => Err("no data".into()),
            _ => Ok(()),
        });
    }

    fn panel(&self, panel: &Value) -> Result<Shown, String> {
        let mut shown = Shown::new();
        for target in targets(panel) {
            let legend = target["legendFormat"].as_str().unwrap_or("{{instance}}");
            shown.extend(self.query(target["expr"].as_str().unwrap(), legend)?);
        }
        Ok(shown)
    }

    fn alerts(&self) -> Result<Shown, String> {
        let mut shown = Shown::new();
        for alert in self.get("/api/v1/alerts")?["data"]["alerts"].as_array().expect("a list") {
            let name = alert["labels"]["alertname"].as_str().unwrap();
            *shown.entry(name.into()).or_default() += parse(&alert["value"]);
        }
        Ok(shown)
    }

    /// Waits until every panel, record and alert agrees with the daemon's journal and status.
    #[track_caller]
    fn wait_for_agreement(&self, daemon: &Daemon) {
        within(60.0, "Prometheus to agree with the journal", || {
            let (expected, mut wrong) = (Expected::of(daemon), String::new());
            for panel in panels() {
                let title = panel["title"].as_str().unwrap();
                wrong += &differences(title, &self.panel(&panel)?, &expected.panel(title));
            }
            for name in RULES.lines().filter_map(|line| line.split("- record: ").nth(1)) {
                let lines = Lines::from([(String::new(), expected.record(name))]);
                wrong += &differences(name, &self.query(name, "")?, &lines);
            }
            let (alerts, due) = (self.alerts()?, expected.alerts());
            wrong += &differences("alert", &alerts, &due);
            if wrong.is_empty() && alerts.keys().eq(due.keys()) {
                return Ok(());
            }
            Err(format!("{wrong}alerts: {alerts:?}"))
        });
    }
}

fn parse(number: &Value) -> f64 {
    number.as_str().and_then(|it| it.parse().ok()).expect("a number in a string")
}

fn panels() -> Vec<Value> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let mut panels = dashboard["panels"].as_array().unwrap().clone();
    // A collapsed row holds its panels.
    let nested = panels.iter().filter_map(|row| row["panels"].as_array()).flatten();
    panels.extend(Vec::from_iter(nested.cloned()));
    panels.retain(|panel| panel["type"] != "row");
    panels
}

fn targets(panel: &Value) -> &[Value] {
    panel["targets"].as_array().expect("a panel without a query")
}

/// One line of text for each number that is wrong.
fn differences(title: &str, shown: &Shown, expected: &Lines) -> String {
    let mut text = String::new();
    for legend in shown.keys().chain(expected.keys().filter(|it| !shown.contains_key(*it))) {
        let number = shown.get(legend).copied().unwrap_or_default();
        let bounds = expected.get(legend).cloned().unwrap_or(0.0..=0.0);
        if !bounds.contains(&number) {
            text += &format!("{title}: {legend} is {number}, not {bounds:?}\n");
        }
    }
    text
}

#[test]
fn every_panel_record_and_alert_shows_the_journals_numbers() {
    let mut cluster = Cluster::without_proxy(Mode::IptablesNft);
    // Otherwise kube-proxy might undo the edit below by itself.
    cluster.setup.flags.push("--iptables-sync-period=1h".into());
    cluster.start_proxy();
    cluster.set_sysctl("net.ipv4.ip_forward", "1");
    let daemon = Daemon::on(&cluster).api(&cluster).start();
    let prometheus = Prometheus::start(&cluster);
    cluster.nfmend(&["drill", "flush-nat", "--yes", "--rounds=2"]).expect("the drill");
    prometheus.wait_for_data("instance:nfmend_drift:increase1h >= 2");
    prometheus.wait_for_data("job:nfmend_outage_seconds:1h == 0");

    // A reload that loses the firewall, and damage to a back end that has had no series so far.
    cluster.sh("iptables -t raw -A PREROUTING -s 198.51.100.7 -j DROP");
    daemon.wait_in_sync();
    cluster.sh_as("reload", "nft flush ruleset");
    daemon.wait_for_incident(0, |it| it["not_restored"]["blocking_count"] == 1);
    cluster.set_sysctl("net.ipv4.ip_forward", "0");
    daemon.wait_for_incident(0, |incident| incident["backend"] == "sysctl");

    // These last, so that the panels about the present have something to show.
    pause(&cluster);
    for (writer, damage) in [
        ("editor", "iptables -t nat -I KUBE-POSTROUTING -s 203.0.113.9 -j RETURN".into()),
        (BLOCKS_A_POD, format!("ip6tables -t mangle -A FORWARD -d {} -j DROP", V6.pod(0))),
        ("admin", format!("iptables -t raw -A PREROUTING -d {} -j DROP", V4.web().ip())),
    ] {
        cluster.sh_as(writer, &damage);
        daemon.wait_for_incident(0, |incident| incident["writer"] == writer);
    }
    prometheus.wait_for_data("job:nfmend_outage_seconds:1h > 4");
    prometheus.wait_for_data(r#"ALERTS{alertname="NfmendServicesDegraded"}"#);
    prometheus.wait_for_agreement(&daemon);
    for target in panels().iter().flat_map(targets) {
        prometheus.wait_for_data(target["expr"].as_str().unwrap());
    }

    cluster.sh("iptables -t raw -F; ip6tables -t mangle -F FORWARD");
    resume(&cluster);
    for writer in ["editor", BLOCKS_A_POD, "admin"] {
        daemon.wait_for_incident(0, |it| it["writer"] == writer && it["follow_up"] == true);
    }
    prometheus.wait_for_agreement(&daemon);
    let journal = daemon.incidents();
    let firsts = journal.iter().filter(|it| it["follow_up"] == false);
    let writers =
        firsts.map(|it| if it["drill"] == true { "drill" } else { it["writer"].as_str().unwrap() });
    let known = ["drill", "drill", "reload", "unknown", "editor", BLOCKS_A_POD, "admin"];
    assert_eq!(Vec::from_iter(writers), known);
    assert_eq!(journal.iter().filter(|it| it["not_restored"].is_object()).count(), 1);
    let recovery: f64 = journal.iter().filter_map(|it| it["recovery_seconds"].as_f64()).sum();
    prometheus.wait_for_data(&format!("abs(sum(nfmend_recovery_seconds_sum) - {recovery}) < 1e-6"));

    // Their unit tests make up their input, so only this shows that the rules use real names.
    let words = RULES.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':');
    words.filter(|word| word.contains("nfmend_")).for_each(|name| prometheus.wait_for_data(name));
    let page = daemon.metrics().0;
    let series = Vec::from_iter(page.lines().filter(|line| !line.starts_with('#')));
    assert!(series.len() <= 250, "{} series: {series:#?}", series.len());
}
