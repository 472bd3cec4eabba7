//! `nfmend drill` beside a real kube-proxy.

use serde_json::Value;

use crate::scenario::{in_both_modes, in_modes};
use crate::support::daemon::binary;
use crate::support::{
    Cluster, Daemon, Mode, Netns, Output, Process, Rules, Service, Signal, V4, eventually,
    wait_for, wait_until,
};

/// Other people's rules, in every table that a drill damages.
const OTHERS: &str = "
iptables -P FORWARD DROP; iptables -A FORWARD -m comment --comment 'theirs, last' -j ACCEPT
iptables -I INPUT -s 203.0.113.7 -j DROP
iptables -t nat -N DOCKER; iptables -t nat -A DOCKER -p tcp --dport 81 -j DNAT --to 172.17.0.2:80
iptables -t nat -I PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
iptables -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE
iptables -t raw -A PREROUTING -p udp --dport 123 -j CT --notrack
nft 'table inet theirs {
  set banned { type ipv4_addr; flags interval; elements = { 203.0.113.0/28, 203.0.113.99 }; }
  chain input { type filter hook input priority 5; ip saddr @banned drop; tcp dport { 23, 25 } reject; }
}'
echo 0 >/proc/sys/net/ipv4/conf/lo/forwarding";

fn node_with_others(mode: Mode) -> Cluster {
    let cluster = Cluster::start(mode);
    cluster.sh(OTHERS);
    cluster
}

fn drill(node: &Netns, args: &str) -> Output {
    node.nfmend(&format!("drill {args}").split(' ').collect::<Vec<_>>())
}

fn report(output: &Output) -> Value {
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|one| one["scenario"].as_str().unwrap()).collect()
}

fn state(node: &Netns) -> Rules {
    let mut rules = node.rules();
    let settings = node
        .sh("cd /proc/sys/net/ipv4; grep . ip_forward conf/*/forwarding conf/all/accept_redirects");
    rules.0.insert("settings".into(), settings.lines().map(String::from).collect());
    let servers = node.try_sh("ipvsadm -Sn | sort").stdout;
    rules.0.insert("ipvs".into(), servers.lines().map(String::from).collect());
    rules
}

/// Returns the scenarios that were skipped.
fn every_scenario_is_healed(mode: Mode) -> Vec<String> {
    let cluster = node_with_others(mode);
    let (daemon, before) = (Daemon::start(&cluster), state(&cluster));
    let output = drill(&cluster, "all --yes --json --rounds 1 --rate 200 --timeout 60s");
    let report = report(&output);
    assert_eq!((output.code, &report["passed"]), (0, &true.into()), "{}", output.stderr);
    assert_eq!(report["probe"], V4.web().to_string());
    for scenario in report["scenarios"].as_array().unwrap() {
        let recovery = &scenario["rounds"][0]["recovery_seconds"];
        let mut incidents = daemon.incidents().into_iter();
        assert!(
            recovery.is_f64() && incidents.any(|it| it["recovery_seconds"] == *recovery),
            "{scenario}"
        );
        assert!(scenario["outage_p99_seconds"].is_f64(), "{scenario}");
        if scenario["scenario"] == "flush-nat" {
            assert!(scenario["rounds"][0]["reported_outage_seconds"].is_f64(), "{scenario}");
        }
        assert!(scenario["p99_seconds"].is_f64() && scenario["connections"] != 0, "{scenario}");
    }
    before.assert_same(&state(&cluster), "the node after the drill");
    names(&report["skipped"]).into_iter().map(String::from).collect()
}

#[test]
fn healed_on_iptables_nft() {
    assert_eq!(every_scenario_is_healed(Mode::IptablesNft), ["clear-ipvs"]);
}

#[test]
fn healed_on_iptables_legacy() {
    assert_eq!(every_scenario_is_healed(Mode::IptablesLegacy), ["flush-ruleset", "clear-ipvs"]);
}

#[test]
fn healed_on_nftables() {
    assert_eq!(every_scenario_is_healed(Mode::Nftables), ["flush-filter", "clear-ipvs"]);
}

#[test]
#[ignore = "needs a kernel with IPVS: scripts/guest"]
fn ipvs_is_healed_with_the_daemon_and_put_back_without() {
    let cluster = Cluster::start(Mode::Ipvs);
    let before = state(&cluster);
    let args = format!("clear-ipvs --yes --rounds 1 --rate 20 --probe {}", V4.web());
    let alone = drill(&cluster, &format!("{args} --timeout 1s"));
    assert!(alone.code == 1 && alone.stdout.contains("the drill undid it"), "{alone:?}");
    before.assert_same(&state(&cluster), "the node after a drill without nfmend");
    let _daemon = Daemon::start(&cluster);
    drill(&cluster, &format!("{args} --timeout 60s")).expect("a drill with nfmend");
    before.assert_same(&state(&cluster), "the node after a drill with nfmend");
}

in_both_modes!(without_the_daemon_it_fails_and_puts_everything_back);

#[test]
fn without_the_daemon_it_puts_legacy_tables_back() {
    without_the_daemon_it_fails_and_puts_everything_back(Mode::IptablesLegacy);
}

fn without_the_daemon_it_fails_and_puts_everything_back(mode: Mode) {
    let cluster = node_with_others(mode);
    let before = state(&cluster);
    let output = drill(&cluster, "all --yes --json --rate 200 --timeout 100ms");
    assert!(output.code == 1 && output.stderr.contains("No nfmend daemon"), "{output:?}");
    for scenario in report(&output)["scenarios"].as_array().unwrap() {
        let rounds = scenario["rounds"].as_array().unwrap();
        assert!(rounds.len() == 1 && rounds[0]["traffic_recovered"] == true, "{scenario}");
        assert!(rounds[0]["healed"] == false && rounds[0]["objects_put_back"] != 0, "{scenario}");
    }
    before.assert_same(&state(&cluster), "the node after the drill");
}

/// Returns once the damage is done, with nothing to repair it.
fn stuck_drill(cluster: &Cluster, scenario: &str) -> Process {
    let probe = V4.web().to_string();
    let argv = [&binary(), "drill", scenario, "--yes", "--timeout", "5m", "--probe", &probe];
    let drill = cluster.spawn("drill", &argv);
    wait_until("the damage", || cluster.app.get(V4.web()).is_none());
    drill
}

in_both_modes!(a_killed_drill_puts_back_all_but_what_was_written_meanwhile);

fn a_killed_drill_puts_back_all_but_what_was_written_meanwhile(mode: Mode) {
    let cluster = node_with_others(mode);
    let (empty, other) = (Service::new("empty", 14).pods(&[]), Service::new("other", 15));
    cluster.api.create(&empty);
    cluster.api.create(&other);
    cluster.settle();
    let before = state(&cluster);
    let running = stuck_drill(&cluster, "flush-ruleset");
    let second = drill(&cluster, "--yes");
    assert!(second.code == 2 && second.stderr.contains("another drill"), "{second:?}");
    // SIGKILL, to its whole process group.
    drop(running);
    eventually("the node as it was", || before.same_as(&state(&cluster)));
    wait_until("the rollback helper to end", || {
        !drill(&cluster, "").stderr.contains("another drill")
    });

    let mut running = stuck_drill(&cluster, "flush-nat");
    cluster.api.scale(&empty.pods(&[1]));
    cluster.api.scale(&other.pods(&[]));
    cluster.scale_web(&[2]);
    cluster.sh("iptables -t nat -A DOCKER -p tcp --dport 82 -j DNAT --to 172.17.0.3:80");
    running.stop(Signal::KILL);
    cluster.wait_for_fresh_rules("after a sync during the drill");
    let docker = cluster.rules().lines("ip nat DOCKER").to_vec();
    assert!(
        docker.len() == 2 && docker[0].contains("81") && docker[1].contains("82"),
        "{docker:?}"
    );
    assert_eq!(wait_for("web", || cluster.app.get(V4.web())).pod, "pod-2");
}

#[test]
fn it_asks_first_refuses_what_could_cut_ssh_and_gates_on_time() {
    let cluster = node_with_others(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    assert!(drill(&cluster, "--list").expect("--list").contains("flush-nat "));
    let refused = |args: &str, why: &str| {
        let output = drill(&cluster, args);
        assert!(output.code == 2 && output.stderr.contains(why), "{args}: {output:?}");
    };
    refused("flush-nat", "iptables-nft -w 5 -t nat -F");
    refused("flush-nat", "pass --yes");
    refused("flush-nut --yes", "flush-nat");
    refused(&format!("--yes --probe {}:81", V4.pod(0)), "before any damage");
    cluster.sh("iptables -A INPUT -j ACCEPT; iptables -P INPUT DROP");
    refused("flush-filter --yes", "could cut SSH");
    refused("wipe-all --yes", "could cut SSH");
    refused("firewall-script --yes", "could cut SSH");
    cluster.sh("iptables -t nat -A DOCKER -p tcp --dport 2222 -j REDIRECT --to-ports 22");
    refused("flush-nat --yes", "could cut SSH");
    cluster.sh("iptables -t nat -F DOCKER");
    cluster.sh("nft 'add set inet theirs seen { type ipv4_addr; flags dynamic, timeout; }'");
    refused("flush-ruleset --yes", "could not be put back");

    let on_terminal = |answer: &str| {
        let command = format!("{} drill delete-jump --rounds 2 --max-recovery 1us", binary());
        cluster.output(cluster.command(&["script", "-qec", &command, "/dev/null"]), answer)
    };
    let declined = on_terminal("\n");
    assert!(declined.code == 2 && declined.stdout.contains("nothing was changed"), "{declined:?}");
    assert_eq!(daemon.metric("nfmend_repairs_total", &[]), 0.0);
    let slow = on_terminal("y\n");
    assert!(slow.code == 1 && slow.stdout.contains("over the limit"), "{slow:?}");
    assert!(slow.stdout.contains("p50") && slow.stdout.contains("ms a mark"), "{slow:?}");
}

#[test]
fn it_refuses_in_audit_mode_and_in_a_pause() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let refused = |daemon: &Daemon, cause: &str, fix: &str| {
        let output = drill(&cluster, "all --yes");
        let says_why = output.stderr.contains(cause) && output.stderr.contains(fix);
        assert!(output.code == 2 && says_why, "{output:?}");
        assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0);
    };
    let mut daemon = Daemon::on(&cluster).args(&["--audit"]).start();
    refused(&daemon, "audit mode", "audit = false");
    daemon.stop(Signal::TERM);

    let daemon = Daemon::start(&cluster);
    cluster.nfmend(&["pause", "--for=10m"]).expect("a pause");
    refused(&daemon, "is paused", "nfmend resume");
    cluster.nfmend(&["resume"]).expect("the pause's end");

    // The pause begins after the plan is shown, while the drill waits for an answer.
    let nfmend = binary();
    let answer =
        format!("until grep -qs 'Go ahead' out; do sleep 0.05; done; {nfmend} pause --for 10m >&2");
    let ask = format!("script -qefc '{nfmend} drill' out");
    let late = cluster.try_sh(&format!("({answer}; echo y) | {ask}"));
    assert!(late.code == 2 && late.stdout.contains("is paused"), "{late:?}");
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0);
}

#[test]
fn it_skips_what_cannot_be_done_where_it_runs() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let _daemon = Daemon::start(&cluster);
    // Returns how many scenarios ran.
    let skips = |mounts: &str, scenarios: &str, why: &str| {
        let script = format!("{mounts}; exec {} drill {scenarios} -y --json --rounds 1", binary());
        let output = cluster.try_run(&["unshare", "--mount", "sh", "-ec", &script]);
        let report = report(&output);
        assert!(output.code == 0 && output.stderr.contains(why), "{output:?}");
        assert!(report["skipped"][0]["reason"].as_str().unwrap().contains(why), "{report}");
        names(&report["scenarios"]).len()
    };
    let read_only = "mount --bind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys";
    assert_eq!(skips(read_only, "delete-jump clear-forwarding", "/proc/sys is read-only"), 1);
    let no_sysctl = "mount --bind /dev/null $(command -v sysctl)";
    assert_eq!(skips(no_sysctl, "clear-forwarding", "install the procps package"), 0);
    assert_eq!(skips("true", "clear-ipvs", "no IPVS"), 0);
}

in_modes!([iptables legacy nftables]: a_firewall_script_runs_to_its_end_in_every_round);

fn a_firewall_script_runs_to_its_end_in_every_round(mode: Mode) {
    let cluster = node_with_others(mode);
    let (daemon, before) = (Daemon::start(&cluster), state(&cluster));
    let output =
        drill(&cluster, "firewall-script --yes --json --rounds 5 --rate 100 --timeout 60s");
    assert_eq!(output.code, 0, "{output:?}");
    assert_eq!(report(&output)["scenarios"][0]["rounds"].as_array().unwrap().len(), 5);
    before.assert_same(&state(&cluster), "the node after the drill");
    daemon.wait_in_sync();
}

#[test]
fn a_firewall_script_that_stops_halfway_fails_the_drill_and_is_undone() {
    let cluster = node_with_others(Mode::IptablesNft);
    let (_daemon, before) = (Daemon::start(&cluster), state(&cluster));
    let real = cluster.sh("command -v iptables-nft");
    let refuse = r#"case "$*" in *"-A INPUT"*) echo no jump >&2; exit 4;; esac"#;
    cluster.write("failing", format!("#!/bin/sh\n{refuse}\nexec {} \"$@\"\n", real.trim()));
    cluster.sh("mkdir tools; install failing tools/iptables-nft");
    let args = "firewall-script --yes --json --rounds 1 --timeout 60s";
    let output = cluster.try_sh(&format!("PATH=$PWD/tools:$PATH {} drill {args}", binary()));
    let scenario = &report(&output)["scenarios"][0];
    assert_eq!((output.code, &scenario["rounds"][0]["healed"]), (1, &true.into()), "{output:?}");
    assert!(scenario["failure"].as_str().unwrap().contains("no jump"), "{scenario}");
    before.assert_same(&state(&cluster), "the node after the drill");
}

#[test]
fn it_leaves_the_standby_to_its_daemon_on_nftables() {
    let cluster = node_with_others(Mode::Nftables);
    let before = state(&cluster);
    let mut daemon = Daemon::on(&cluster).args(&["--standby"]).start();
    wait_until("the standby", || daemon.status()["standby"]["frontends"] != 0);
    let output = drill(&cluster, "flush-nat flush-ruleset --yes --json --rounds 1 --timeout 60s");
    assert_eq!(output.code, 0, "{output:?}");
    for scenario in report(&output)["scenarios"].as_array().unwrap() {
        assert_eq!(scenario["failed_connections"], 0, "{scenario}");
    }

    daemon.signal(Signal::STOP);
    let argv = [&binary(), "drill", "flush-ruleset", "-y", "--timeout=5m", "--state-dir=elsewhere"];
    let running = cluster.spawn("drill", &argv);
    wait_until("the damage", || !cluster.sh("nft list tables").contains("theirs"));
    daemon.stop(Signal::KILL);
    drop(running);
    eventually("the node with no standby", || before.same_as(&state(&cluster)));
    assert!(!cluster.sh("nft list tables").contains("standby"));
}
