//! An incident tells who did what and how bad it was, and no record holds a secret.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::daemon::binary;
use crate::support::{Cluster, Daemon, Mode, Netns, Service, V4, eventually, wait_until};

const SECRET: &str = "not-a-real-one";
const STRANGER: &str = "203.0.113.66";

fn script(node: &Netns, name: &str, body: &str) -> String {
    let path = node.write(name, format!("#!/bin/sh\n{body}\n"));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path.display().to_string()
}

fn text(node: &Netns, flags: &[&str]) -> String {
    node.nfmend(&[&["incidents"], flags].concat()).expect("incidents")
}

fn is_repaired(incident: &Value) -> bool {
    incident["outcome"] == "repaired"
}

fn endpoint_chain(node: &Netns) -> String {
    let rule = node.sh("iptables -t nat -S | grep 'default/web.*-j DNAT' | head -1");
    rule.split(' ').nth(1).unwrap().into()
}

#[test]
fn a_redirect_leaves_its_address_its_script_and_its_user_but_no_password() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    let chain = endpoint_chain(&cluster);
    let edit = format!("iptables -t nat -R {chain} 2 -p tcp -j DNAT --to {STRANGER}:80");
    let name = "nightly-compliance-hardening";
    let job = script(&cluster, name, &format!("sleep .2; {edit}; sleep .2"));
    let has_logins = fs::exists("/proc/self/loginuid").unwrap();
    let login = if has_logins { "echo 0 >/proc/self/loginuid;" } else { "" };

    for (seen, start) in [job.clone(), format!("sh {job}")].iter().enumerate() {
        cluster.sh(&format!("{login} {start} --password={SECRET} 'a --{SECRET}'; true"));
        let incident = daemon.wait_for_incident(seen, is_repaired);
        assert_eq!(incident["writer"], ["nightly-complia", "sh"][seen]);
        let who = &incident["who"];
        assert_eq!((&who["name"], &who["script"]), (&json!(name), &json!(job)), "{incident}");
        assert_eq!(who["ancestors"][1]["pid"], std::process::id(), "{incident}");
        assert_eq!(who["user"] == "root", has_logins, "{incident}");
        let lines = incident["diff"]["objects"][0]["lines"].as_array().unwrap();
        let [expected, found] = [0, 1].map(|at| lines[at].as_str().unwrap());
        assert!(expected.starts_with("- ") && expected.contains("DNAT"), "{incident}");
        assert!(found.starts_with("+ ") && found.contains(STRANGER), "{incident}");
        assert_eq!(incident["drill"], false);
    }

    let (plain, with_diff) = (text(&cluster, &[]), text(&cluster, &["--diff"]));
    assert!(plain.contains(name) && !plain.contains(STRANGER), "{plain}");
    assert!(with_diff.contains(STRANGER), "{with_diff}");
    assert_eq!(daemon.metric("nfmend_writer_incidents_total", &[("writer", name)]), 2.0);
    daemon.wait_for_log("--password=***");

    cluster.sh(&format!("perl -e '$0 = q({SECRET}); sleep 1; system q({edit}); sleep 1'"));
    assert_eq!(daemon.wait_for_incident(2, is_repaired)["writer"], "perl");
    let journal = fs::read_to_string(cluster.state_dir().join("incidents.jsonl")).unwrap();
    for record in [journal, daemon.log(), daemon.status().to_string(), daemon.metrics().0] {
        assert!(!record.contains(SECRET), "{record}");
    }
}

#[test]
fn a_rule_that_follows_a_flush_is_kept_and_busy_services_come_first() {
    let cluster = Cluster::start(Mode::IptablesNft);
    for (host, name) in (60..).zip(["a", "b", "c", "d"]) {
        cluster.api.create(&Service::new(name, host));
    }
    cluster.settle();
    let daemon = Daemon::start(&cluster);
    let chain = endpoint_chain(&cluster);
    // Keeps conntrack switched on through the flush.
    cluster.sh("iptables -t raw -A PREROUTING -m conntrack --ctstate NEW");
    let _open = cluster.app.connect(V4.web()).unwrap();

    cluster.nfmend(&["pause", "--for", "10m"]).expect("pause");
    cluster.sh("iptables -t nat -F");
    cluster.sh(&format!("iptables -t nat -A {chain} -p tcp -j DNAT --to {STRANGER}:80"));
    let web = V4.web();
    cluster.sh(&format!(
        "conntrack -I -t 300 -p tcp -s 10.0.0.1 --sport 999 -d {} --dport {} --state SYN_SENT",
        web.ip(),
        web.port()
    ));
    cluster.nfmend(&["resume"]).expect("resume");

    let incident = daemon.wait_for_incident(0, is_repaired);
    let diff = &incident["diff"];
    assert!(diff["objects"][0].to_string().contains(STRANGER), "{diff}");
    assert!(diff["omitted_lines"].as_u64() > Some(0), "{diff}");
    assert_eq!(incident["services"][0], "default/web", "{incident}");
    let traffic = &incident["traffic"][0];
    assert!(traffic["flows"].as_u64() >= Some(2) && traffic["flows_hit"] == 1, "{incident}");
    assert_eq!((&incident["flows_hit"], &incident["busy_service_count"]), (&json!(1), &json!(1)));
    assert!(text(&cluster, &[]).contains("; 1 flow hit"));
}

#[test]
fn audit_mode_says_what_enforcing_would_do() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::on(&cluster).args(&["--audit"]).start();
    cluster.sh("iptables -t nat -F");
    let incident = daemon.wait_for_incident(0, |it| it["reason"] == "nfmend only audits");
    let would = format!("restore {} objects", incident["object_count"]);
    assert_eq!(incident["would"], would, "{incident}");
    assert!(text(&cluster, &[]).contains(&format!("enforcing would {would}")));
}

#[test]
fn commands_are_journalled_with_who_asked_and_old_records_can_be_left_out() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let old = include_str!("../fixtures/journal-v1.jsonl");
    let daemon = Daemon::start(&cluster);
    let old = old.replace("\"time\":\"2026", "\"time\":\"2020");
    fs::write(cluster.state_dir().join("incidents.jsonl"), old).unwrap();
    let steps = "$1 pause --for 1m; iptables -t nat -I KUBE-SERVICES -d 203.0.113.1 -j RETURN
                 $1 accept; $1 resume; true";
    cluster.run(&[script(&cluster, "planned-maintenance-window", steps), binary()]);

    let commands = eventually("three commands", || {
        let all = text(&cluster, &["--json", "--commands"]);
        let records = all.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let commands: Vec<_> = records.filter(|it| it["command"].is_string()).collect();
        if commands.len() == 3 { Ok(commands) } else { Err(all) }
    });
    for (record, command) in commands.iter().zip(["pause", "accept", "resume"]) {
        assert_eq!((&record["command"], &record["uid"]), (&json!(command), &json!(0)));
        assert_eq!(record["who"]["ancestors"][0]["name"], "planned-maintenance-window");
    }
    assert!(daemon.incidents().iter().all(|it| it["outcome"].is_string()));
    assert!(!text(&cluster, &["--json"]).contains("sleep 1"));
    let (all, recent) = (text(&cluster, &[]), text(&cluster, &["--since", "1h"]));
    assert!(all.contains("of site") && !recent.contains("of site"), "{recent}");
    assert!(recent.contains("paused for") && recent.contains("planned-maintenance"), "{recent}");
}

#[test]
fn drills_are_marked_and_other_damage_is_not() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    for scenario in ["flush-nat", "firewall-script", "clear-forwarding"] {
        let seen = daemon.incidents().len();
        cluster.nfmend(&["drill", "--yes", "--rounds", "1", scenario]).expect(scenario);
        daemon.wait_for_incident(seen, is_repaired);
    }
    let drills = daemon.incidents();
    assert!(drills.iter().all(|it| it["drill"] == true), "{drills:?}");
    assert!(text(&cluster, &[]).contains("in a drill"));
    let share = |name: &str| daemon.metric(&format!("nfmend_drill_{name}_total"), &[]);
    assert_eq!(share("drift"), daemon.metric("nfmend_drift_total", &[]));
    assert!(share("outage_seconds") > 0.0);

    let before = share("incidents");
    cluster.set_sysctl("net.ipv4.ip_forward", "0");
    assert_eq!(daemon.wait_for_incident(drills.len(), is_repaired)["drill"], false);
    assert_eq!(share("incidents"), before);
}

#[test]
fn a_bundle_holds_no_secret_and_needs_no_daemon() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let config = format!("resync_command = ['/bin/restart', '--token', '{SECRET}']");
    let daemon = Daemon::on(&cluster).config(&config).api(&cluster).start();
    cluster.sh(&format!("iptables -t nat -F; sleep .1 # {SECRET}"));
    daemon.wait_for_incident(0, is_repaired);
    wait_until("doctor to take the daemon's word on the API", || {
        cluster.nfmend(&["doctor"]).stdout.contains("the daemon lists and watches it")
    });
    let part =
        |file: &str, name: &str| cluster.sh(&format!("tar -xzOf {file} --wildcards '*/{name}'"));

    cluster.nfmend(&["bundle", "-o", "up.tgz"]).expect("bundle");
    assert_eq!(cluster.sh("stat -c %a up.tgz"), "600\n");
    for (name, expected) in [
        ("version.txt", "Linux"),
        ("config.toml", r#"["/bin/restart", "--token", "***"]"#),
        ("status.json", "kube-proxy"),
        ("check.json", "differences"),
        ("doctor.json", "privileges"),
        ("metrics.txt", "nfmend_writer_incidents_total{writer=\"unknown\"} 0"),
        ("journal.jsonl", "repaired"),
        ("nf_tables.txt", "-A KUBE-SERVICES"),
    ] {
        let text = part("up.tgz", name);
        assert!(text.contains(expected), "{name}: {text}");
    }
    assert!(!part("up.tgz", "*").contains(SECRET));
    let first = cluster.sh("cksum up.tgz");
    assert_eq!(cluster.nfmend(&["bundle", "-o", "up.tgz"]).code, 2);
    assert_eq!(cluster.sh("cksum up.tgz"), first);

    daemon.crash();
    cluster.sh(&format!("{} bundle -o - >down.tgz", binary()));
    assert!(part("down.tgz", "errors.txt").contains("status.json: no daemon is running"));
    assert!(part("down.tgz", "journal.jsonl").contains("repaired"));
}
