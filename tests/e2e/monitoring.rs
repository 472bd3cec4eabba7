//! The dashboard and the rules, against a real Prometheus.

use serde_json::Value;

use crate::support::wait::within;
use crate::support::*;

const DASHBOARDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/dashboards");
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

#[test]
fn every_panel_has_data_after_a_drill_and_an_outage() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let _daemon = Daemon::on(&cluster).api(&cluster).start();
    let config = include_str!("../../dashboards/prometheus.yaml").replace("15s", "1s");
    cluster.write("prometheus.yml", config);
    cluster.write("rules.yaml", RULES);
    let flags = "--config.file=prometheus.yml --storage.tsdb.path=tsdb \
                 --web.listen-address=127.0.0.1:9090";
    let _prometheus =
        cluster.spawn("prometheus", &["sh", "-c", &format!("exec prometheus {flags}")]);
    wait_for_data(&cluster, "nfmend_ready == 1");
    cluster.nfmend(&["drill", "flush-nat", "--yes"]).expect("the drill");
    wait_for_data(&cluster, "instance:nfmend_drift:increase1h >= 5");
    wait_for_data(&cluster, "instance:nfmend_drift_without_drills:increase1h < 0.5");
    wait_for_data(&cluster, "job:nfmend_nodes_broken:count == 0");

    // The table of nodes with broken Services is empty on a healthy fleet.
    cluster.sh("iptables -t raw -A PREROUTING ! -i lo -j DROP");
    wait_for_data(&cluster, r#"ALERTS{alertname="NfmendServicesBroken"}"#);
    wait_for_data(&cluster, "job:nfmend_outage_seconds:1h > 1");

    let dashboard: Value =
        serde_json::from_str(include_str!("../../dashboards/nfmend.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for panel in panels.iter().filter(|panel| panel["type"] != "row") {
        for target in panel["targets"].as_array().expect("a panel without a query") {
            let mut expression = target["expr"].as_str().unwrap().to_owned();
            for variable in ["$__rate_interval", "$__interval", "$__range"] {
                expression = expression.replace(variable, "10m");
            }
            let expression = expression.replace("$job", "nfmend");
            wait_for_data(&cluster, &expression.replace("$instance", "127.0.0.1:10293"));
        }
    }
    // Their unit tests make up their input, so only this shows that the rules use real names.
    let words = RULES.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':');
    words.filter(|word| word.contains("nfmend_")).for_each(|name| wait_for_data(&cluster, name));
    assert_eq!(query(&cluster, "job:nfmend_nodes_out_of_sync:count"), Ok(vec![0.0]));
}
