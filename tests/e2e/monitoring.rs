//! The dashboard and the rules, against a real Prometheus.

use serde_json::Value;

use crate::support::wait::within;
use crate::support::*;

const DASHBOARDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/dashboards");
const DASHBOARD: &str = include_str!("../../dashboards/nfmend.json");
const RULES: &str = include_str!("../../dashboards/rules.yaml");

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

/// The numbers that a query gives now.
fn query(node: &Netns, expression: &str) -> Result<Vec<f64>, String> {
    let escaped: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let answer = node.http(9090, &format!("/api/v1/query?query={escaped}"));
    let (_, body) = answer.map_err(|error| error.to_string())?;
    let body: Value = serde_json::from_str(&body).map_err(|_| body)?;
    let series = body["data"]["result"].as_array().ok_or_else(|| body.to_string())?;
    let numbers = series.iter().filter_map(|one| one["value"][1].as_str()?.parse().ok());
    Ok(numbers.filter(|number: &f64| number.is_finite()).collect())
}

#[track_caller]
fn wait_for_data(node: &Netns, expression: &str) {
    within(60.0, expression, || match query(node, expression)? {
        numbers if numbers.is_empty() => Err("no data".into()),
        _ => Ok(()),
    });
}

fn panels() -> Vec<Value> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    panels.filter(|panel| panel["type"] != "row").cloned().collect()
}

/// A panel's query, as Grafana would send it.
fn expression(target: &Value) -> String {
    let mut expression = target["expr"].as_str().unwrap().to_owned();
    for variable in ["$__rate_interval", "$__interval", "$__range"] {
        expression = expression.replace(variable, "10m");
    }
    expression.replace("$job", "nfmend").replace("$instance", "127.0.0.1:10293")
}

fn panel(title: &str) -> String {
    expression(&panels().iter().find(|panel| panel["title"] == title).expect(title)["targets"][0])
}

/// Waits until the query's results add up to `expected`, give or take `margin`.
#[track_caller]
fn wait_for_sum(node: &Netns, expression: &str, expected: f64, margin: f64) {
    within(60.0, &format!("{expression} to be {expected}"), || {
        let sum: f64 = query(node, expression)?.iter().sum();
        if (sum - expected).abs() <= margin { Ok(()) } else { Err(sum.to_string()) }
    });
}

#[test]
fn every_panel_has_data_and_the_numbers_are_the_journals() {
    let cluster = Cluster::start(Mode::IptablesNft);
    cluster.set_sysctl("net.ipv4.ip_forward", "1");
    let daemon = Daemon::on(&cluster).api(&cluster).start();
    let config = include_str!("../../dashboards/prometheus.yaml").replace("15s", "500ms");
    cluster.write("prometheus.yml", config);
    cluster.write("rules.yaml", RULES);
    let flags = "--config.file=prometheus.yml --storage.tsdb.path=tsdb \
                 --web.listen-address=127.0.0.1:9090";
    let _prometheus =
        cluster.spawn("prometheus", &["sh", "-c", &format!("exec prometheus {flags}")]);
    wait_for_data(&cluster, "count_over_time(nfmend_ready[1m]) > 1");
    cluster.nfmend(&["drill", "flush-nat", "--yes", "--rounds=2"]).expect("the drill");
    wait_for_data(&cluster, "instance:nfmend_drift:increase1h >= 2");
    wait_for_data(&cluster, "instance:nfmend_drift_without_drills:increase1h < 0.5");
    wait_for_sum(&cluster, "job:nfmend_outage_seconds:1h + 1", 1.0, 0.0);

    // A reload that loses the firewall, and damage to a back end that has had no series so far.
    cluster.sh("iptables -t raw -A PREROUTING -s 198.51.100.7 -j DROP");
    daemon.wait_in_sync();
    cluster.sh_as("reload", "nft flush ruleset");
    daemon.wait_for_incident(0, |incident| incident["writer"] == "reload");
    let series = daemon.metrics().0.lines().filter(|line| !line.starts_with('#')).count();
    assert!(series <= 250, "{series} series");
    cluster.set_sysctl("net.ipv4.ip_forward", "0");
    daemon.wait_for_incident(0, |incident| incident["backend"] == "sysctl");
    wait_for_data(&cluster, r#"ALERTS{alertname="NfmendFirewallLost"}"#);

    // The table of nodes with broken Services is empty on a healthy fleet.
    cluster.sh_as("admin", &format!("iptables -t raw -A PREROUTING -d {} -j DROP", V4.web().ip()));
    wait_for_data(&cluster, r#"ALERTS{alertname="NfmendServicesBroken"}"#);
    wait_for_data(&cluster, "job:nfmend_outage_seconds:1h > 2");
    for panel in panels() {
        for target in panel["targets"].as_array().expect("a panel without a query") {
            wait_for_data(&cluster, &expression(target));
        }
    }
    cluster.sh_as("admin", "iptables -t raw -F");
    daemon.wait_for_incident(0, |it| it["writer"] == "admin" && it["follow_up"] == true);
    wait_for_data(&cluster, "job:nfmend_nodes_broken:count == 0");

    let journal = daemon.incidents();
    let (drills, real): (Vec<_>, Vec<_>) = journal.iter().partition(|it| it["drill"] == true);
    let firsts = Vec::from_iter(real.iter().filter(|it| it["follow_up"] == false));
    let writers = Vec::from_iter(firsts.iter().map(|it| it["writer"].as_str().unwrap()));
    assert_eq!((drills.len(), &writers[..]), (2, &["reload", "unknown", "admin"][..]));
    for writer in writers {
        let one = format!(
            "{} and on (writer) nfmend_writer_incidents_total{{writer='{writer}'}}",
            panel("Top writers")
        );
        wait_for_sum(&cluster, &one, 1.0, 0.0);
    }
    for (title, expected) in [
        ("Top writers", 3.0),
        ("Nodes with the most incidents", 3.0),
        ("Repairs", 4.0),
        ("Incidents by back end", 4.0),
    ] {
        wait_for_sum(&cluster, &panel(title), expected, 0.4);
    }
    let seconds = |incidents: &[&Value], field: &str| -> f64 {
        incidents.iter().filter_map(|incident| incident[field].as_f64()).sum()
    };
    let recovery = seconds(&real, "recovery_seconds") + seconds(&drills, "recovery_seconds");
    wait_for_sum(&cluster, "nfmend_recovery_seconds_sum", recovery, 1e-6);
    // The tracer notices a block, and its end, a moment after the journal's times.
    wait_for_sum(&cluster, &panel("Outage time, 30 days"), seconds(&real, "outage_seconds"), 2.0);

    // Their unit tests make up their input, so only this shows that the rules use real names.
    let words = RULES.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':');
    words.filter(|word| word.contains("nfmend_")).for_each(|name| wait_for_data(&cluster, name));
    assert_eq!(query(&cluster, "job:nfmend_nodes_out_of_sync:count"), Ok(vec![0.0]));
}
