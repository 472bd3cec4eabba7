//! Each procedure of docs/operations.md, with the commands taken from its code blocks.
//!
//! The kernel, kube-proxy, Helm and the traffic are real. `systemctl`, `dpkg`, `kubectl` and
//! `kubeadm` are stand-ins that do the same to the test's daemons; see [`site`]. The plugin for
//! node-problem-detector is run as its config says, without node-problem-detector.

pub mod site;

use std::fs;

use serde_json::Value;

use self::site::{POD_ELSEWHERE, PROXY_CONFIG, Site};
use crate::scenario::*;
use crate::support::traffic::ask;
use crate::support::*;

const GUIDE: &str = include_str!("../../docs/operations.md");
const ROLL_OUT: &str = "Roll out from audit to enforce";

in_both_modes!(
    reload_a_firewall,
    block_a_client,
    debug_with_log_and_trace_rules,
    drain_and_reset_a_node,
    replace_kube_proxy,
);

#[track_caller]
fn blocks<const N: usize>(heading: &str) -> [&'static str; N] {
    site::blocks(GUIDE, heading)
}

/// Of two variants, the one for that mode's tool.
fn for_mode<T>(mode: Mode, iptables: T, nftables: T) -> T {
    if mode == Mode::Nftables { nftables } else { iptables }
}

fn guarding(mode: Mode) -> String {
    format!("kube-proxy on {}: guarding, in sync", mode.backend())
}

#[track_caller]
fn assert_repairs(site: &Site) {
    heals(site, site.daemon(), site.mode().flush());
    site.wait_for_traffic();
}

/// The packet count of the one rule that mentions `text`, as `iptables -v` or `nft` lists it.
#[track_caller]
fn packets(listing: &str, text: &str) -> u64 {
    let rule = listing.lines().find(|line| line.contains(text));
    let rule = rule.unwrap_or_else(|| panic!("no rule has {text:?}:\n{listing}"));
    let from_count = rule.split_once("packets ").map_or(rule, |(_, rest)| rest);
    from_count.split_whitespace().next().and_then(|count| count.parse().ok()).expect(rule)
}

/// Damage stays in audit mode, and is undone by `enforce`.
fn audit_then_enforce(site: &mut Site, enforce: &str, restarts: bool) {
    let [_, _, incidents, check, _, _, status] = blocks(ROLL_OUT);
    site.wait_for_output(status, 0, "in audit mode");
    site.sh_as("careless", site.mode().flush());
    site.wait_for_output(incidents, 0, "by careless");
    site.wait_for_output(check, 1, "default/web");
    site.daemon().never_breaks("audit mode repairs nothing", || !site.answers());

    let pid = site.daemon().pid();
    site.type_in(enforce);
    site.wait_for_traffic();
    site.wait_for_output(status, 0, &guarding(site.mode()));
    assert_eq!(site.daemon().pid() != pid, restarts, "whether the daemon restarted");
    assert_repairs(site);
}

/// The daemon is replaced with no connection lost, and keeps its config and its saved state.
fn upgrade(site: &mut Site, command: &str) {
    let [_, _, status] = blocks("Upgrade");
    let (pid, incidents) = (site.daemon().pid(), site.daemon().incidents().len());
    let probe = Probe::start(&site.client, V4.node_port(NODE_PORT), 50, 2);
    site.type_in(command);
    probe.wait_healthy();
    let traffic = probe.stop();
    assert_eq!((traffic.failed(), traffic.broken), (0, 0));
    assert_ne!(site.daemon().pid(), pid, "the daemon did not restart");

    let shown = site.wait_for_output(status, 0, &guarding(site.mode()));
    assert!(
        shown.contains(concat!("nfmend ", env!("CARGO_PKG_VERSION"), " is running")),
        "{shown}"
    );
    assert!(shown.contains("(kept up)"), "the config was lost: {shown}");
    assert!(!site.state_dir().join("state.unusable").exists());
    assert_eq!(site.daemon().incidents().len(), incidents);
    assert_repairs(site);
}

/// The standby and the state go, and the rules and the traffic stay.
fn uninstall(site: &mut Site, commands: &[&str]) {
    let [status, _, _, _, tables] = blocks("Uninstall");
    site.wait_for_output(status, 0, "in sync");
    site.wait_for_output(tables, 0, "nfmend");
    let rules = site.kube_rules();
    let probe = Probe::start(&site.client, V4.node_port(NODE_PORT), 50, 2);
    for command in commands {
        site.type_in(command);
    }
    probe.wait_healthy();
    let traffic = probe.stop();
    assert_eq!((traffic.failed(), traffic.broken), (0, 0));
    assert!(!site.type_in(tables).contains("nfmend") && !site.state_dir().exists());
    rules.assert_same(&site.kube_rules(), "after the uninstall");
    assert_eq!(site.try_type(status).code, 2);
}

#[test]
fn roll_out_upgrade_and_uninstall_the_package() {
    let [install, _, _, _, enforce, _, _] = blocks(ROLL_OUT);
    let [newer, _, _] = blocks("Upgrade");
    let [_, purge, _, _, _] = blocks("Uninstall");
    let mut site = Site::new(Cluster::start(Mode::IptablesNft));
    site.type_in(install);
    audit_then_enforce(&mut site, enforce, false);
    site.configure("standby = true");
    upgrade(&mut site, newer);
    uninstall(&mut site, &[purge]);
}

#[test]
fn roll_out_upgrade_and_uninstall_the_chart_on_nftables() {
    let [_, install, _, _, _, enforce, _] = blocks(ROLL_OUT);
    let [_, newer, _] = blocks("Upgrade");
    let [_, _, remove, delete_state, _] = blocks("Uninstall");
    let mut site = Site::new(Cluster::start(Mode::Nftables));
    // A published chart names its image.
    site.sh("cp -rL deploy/helm/nfmend chart
        sed -i 's|^  repository:.*|  repository: example/nfmend|' chart/values.yaml");
    site.type_in(install);
    audit_then_enforce(&mut site, enforce, true);
    site.type_in("helm upgrade nfmend ./chart -n kube-system --reuse-values --set standby=true");
    site.sh("sed -i 's/^appVersion:.*/appVersion: next/' chart/Chart.yaml");
    upgrade(&mut site, newer);
    uninstall(&mut site, &[remove, delete_state]);
}

fn reload_a_firewall(mode: Mode) {
    let [reload, check] = blocks("Reload a firewall");
    let mut site = Site::start(mode, "");
    let install = |site: &Site, rules: &str| {
        let (flush, delete) = for_mode(
            mode,
            ("iptables -F; iptables -t nat -F", "iptables -X; iptables -t nat -X"),
            ("nft flush ruleset", ""),
        );
        let stop = "echo flushed; until [ -e go ]; do sleep 0.05; done";
        site.write("load.sh", format!("#!/bin/sh -e\n{flush}\n{stop}\n{delete}\n{rules}\n"));
        site.sh("install -D load.sh etc/firewall/load.sh");
    };
    let closes_a_pod =
        format!("iptables -A FORWARD -d {} -p tcp --dport {POD_PORT} -j REJECT", V4.app());
    let _server = traffic::Responder::start(&site.app, "app", POD_PORT);
    wait_for("the open port", || site.client.get((V4.app(), POD_PORT)));

    install(&site, &closes_a_pod);
    let mut script = site.begin(reload);
    wait_until("the flush", || script.log().contains("flushed"));
    if mode == Mode::Nftables {
        // `nft flush ruleset` deletes the default standby too.
        wait_until("the standby to be raised again", || site.answers());
    }
    holds_for(1.5, "the standby carries the traffic, with no repair", || {
        site.answers() && site.daemon().incidents().is_empty()
    });
    site.write("go", "");
    assert_eq!(script.wait(), 0, "{}", script.log());
    site.wait_for_traffic();
    assert_eq!(site.client.get((V4.app(), POD_PORT)), None, "the new rule is not in force");
    site.wait_for_output(check, 0, "repaired");
    assert_eq!(site.daemon().incidents().len(), 1);

    install(&site, "iptables -t mangle -A FORWARD -j DROP");
    site.type_in(reload);
    let shown = site.wait_for_output(check, 1, "-A FORWARD -j DROP");
    assert!(shown.contains("Services are BROKEN") && !site.answers(), "{shown}");
    install(&site, "iptables -t mangle -F");
    site.type_in(reload);
    site.wait_for_traffic();
    site.wait_for_output(check, 0, &guarding(mode));
}

fn block_a_client(mode: Mode) {
    let [block, nft_block, list, nft_list, lift, nft_lift] = blocks("Block a client");
    let mut site = Site::start(mode, "");
    for (block, list, lift) in [(block, list, lift), (nft_block, nft_list, nft_lift)] {
        let incidents = site.daemon().incidents().len();
        let open = site.client.connect(V4.node_port(NODE_PORT)).expect("a connection");
        ask(&open).expect("an answer");
        site.type_in(block);
        assert!(ask(&open).is_err(), "an open connection got through");
        site.daemon().never_breaks("the block is no outage", || site.nfmend(&["status"]).success());
        assert!(!site.answers() && site.app.get(V4.web()).is_some());
        assert!(packets(&site.type_in(list), &V4.client.to_string()) > 0);
        assert_eq!(site.daemon().incidents().len(), incidents);

        let damage = for_mode(mode, mode.flush(), "nft delete table ip kube-proxy");
        let held = site.begin(&format!("nfmend wrap -- sh -ec '{damage}; echo down; sleep 600'"));
        wait_until("the damage", || held.log().contains("down"));
        wait_for("the standby", || site.app.get(V4.web()));
        assert!(!site.answers(), "the standby lets the client in");
        drop(held);
        site.daemon().wait_for_incident(incidents, |one| one["outcome"] == "repaired");

        site.type_in(lift);
        site.wait_for_traffic();
    }
}

fn debug_with_log_and_trace_rules(mode: Mode) {
    let [add, watch, remove, add_inside, finish] =
        blocks(for_mode(mode, "With iptables", "With nftables"));
    let (list, list_inside, web_chain) = for_mode(
        mode,
        ("iptables -t raw -nvxL", "iptables -t nat -nvxL KUBE-SERVICES", damage::WEB_CHAIN),
        ("nft list table inet debug", "nft list table ip kube-proxy", damage::WEB_NFT_CHAIN),
    );
    let mut site = Site::start(mode, "");
    let rules = site.kube_rules();

    site.type_in(add);
    let monitor = site.begin(watch);
    wait_until("a trace through web's chain", || {
        site.answers() && monitor.log().contains(web_chain)
    });
    assert_no_drift(site.daemon());
    assert!(packets(&site.sh(list), "debug: ") > 0);
    site.type_in(remove);
    assert!(!site.rules().mention("debug") && !site.rules().mention("TRACE"));

    site.type_in(add_inside);
    site.daemon().never_breaks("the rule stays", || site.rules().mention("debug: "));
    site.wait_for_traffic();
    assert!(packets(&site.sh(list_inside), "debug: ") > 0);
    site.type_in(finish);
    site.wait_for_kube_rules(&rules, "the removal of the rule");
    wait_until_fine(&site);
    site.wait_for_traffic();
}

fn drain_and_reset_a_node(mode: Mode) {
    let [drain, reset, start_afresh, status] = blocks("Drain and reset a node");
    let [_, remove_tables] = blocks("Remove kube-proxy's rules");
    let mut site = Site::start(mode, "");
    site.type_in(drain);
    assert_no_drift(site.daemon());
    assert_only_pod_answers(&site, POD_ELSEWHERE);

    site.type_in(reset);
    let flush = "for tool in iptables ip6tables; do for table in filter nat mangle; do
        $tool -t $table -F; $tool -t $table -X; done; done";
    site.type_in(for_mode(mode, flush, remove_tables));
    site.type_in(start_afresh);
    site.wait_for_output(status, 0, "Nothing to guard yet");
    site.daemon().never_breaks("the rules stay gone", || site.kube_rules().is_empty());
    assert!(!site.answers());

    site.cluster.start_proxy();
    site.wait_for_output(status, 0, &guarding(mode));
    assert_repairs(&site);
}

#[track_caller]
fn assert_only_pod_answers(site: &Site, pod: usize) {
    for _ in 0..20 {
        let reply = wait_for("an answer", || site.client.get(V4.node_port(NODE_PORT)));
        assert_eq!(reply.pod, format!("pod-{pod}"));
    }
}

#[test]
fn change_the_proxy_mode_to_nftables() {
    let [change, status] = blocks("Change the proxy mode");
    let mut site = Site::start(Mode::IptablesNft, "");
    site.sh(&format!("echo 'mode: iptables' | install -D /dev/stdin {PROXY_CONFIG}"));
    site.type_in(change);
    site.wait_for_output(status, 0, &guarding(Mode::Nftables));
    site.wait_for_traffic();
    assert_no_drift(site.daemon());
    assert_repairs(&site);
    assert!(!site.rules().mention("KUBE-SVC-"), "the old mode's rules came back");
}

fn replace_kube_proxy(mode: Mode) {
    let [stop, status] = blocks("Replace kube-proxy");
    let [remove_chains, remove_tables] = blocks("Remove kube-proxy's rules");
    let mut site = Site::start(mode, "");
    site.scale_web(&[0]);
    // The new proxy comes after kube-proxy's rules, so it gets traffic only while they are gone.
    site.sh(&format!(
        "nft 'add table ip successor
          add chain ip successor services {{ type nat hook prerouting priority 0; }}
          add rule ip successor services tcp dport {NODE_PORT} dnat to {}:{POD_PORT}'",
        V4.pod(1)
    ));
    site.type_in(stop);
    site.wait_for_output(status, 0, "kube-proxy is NOT RUNNING");
    assert_only_pod_answers(&site, 0);

    site.type_in(for_mode(mode, remove_chains, remove_tables));
    wait_until("the rules to go", || site.kube_rules().is_empty());
    site.daemon().never_breaks("the rules stay gone", || site.kube_rules().is_empty());
    assert_only_pod_answers(&site, 1);
    let shown = site.wait_for_output(status, 0, "is running");
    assert!(!shown.contains("NOT RUNNING"), "{shown}");
}

#[test]
fn report_status_as_a_node_condition() {
    let [install, by_hand] = blocks("With node-problem-detector");
    let mut site = Site::start(Mode::IptablesNft, "");
    site.type_in(install);
    site.wait_for_output(by_hand, 0, "no broken Service");

    let path = site.relocate("/etc/node-problem-detector/nfmend-monitor.json");
    let monitor: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let (settings, rule) = (&monitor["pluginConfig"], &monitor["rules"][0]);
    assert!(monitor["plugin"] == "custom" && rule["type"] == "permanent");
    assert_eq!(rule["condition"], monitor["conditions"][0]["type"]);
    assert!(GUIDE.contains(&format!("`{}`", rule["condition"].as_str().unwrap())));
    let max_length = settings["max_output_length"].as_u64().unwrap() as usize;
    let (timeout, plugin) = (settings["timeout"].as_str().unwrap(), rule["path"].as_str().unwrap());
    let invoke = format!("timeout {timeout} {plugin}");
    let reports = |site: &mut Site, code, text| {
        let message = site.wait_for_output(&invoke, code, text).trim().to_owned();
        assert!(message.len() <= max_length && !message.contains('\n'), "{message}");
        message
    };
    reports(&mut site, 0, monitor["conditions"][0]["message"].as_str().unwrap());

    site.sh_as("hardening", "iptables -I FORWARD -j REJECT");
    let message = reports(&mut site, 1, "-A FORWARD -j REJECT");
    assert!(message.starts_with("Services are BROKEN") && !site.answers(), "{message}");
    site.sh("iptables -D FORWARD 1");
    reports(&mut site, 0, "no broken Service");
    site.wait_for_traffic();

    pause(&site);
    site.sh("iptables -t nat -I KUBE-SERVICES -s 203.0.113.9 -j RETURN");
    assert!(!site.nfmend(&["status"]).success());
    reports(&mut site, 0, "no broken Service");
    site.sh("iptables -t nat -F; ip6tables -t nat -F");
    wait_until("a message that had to be cut", || {
        reports(&mut site, 1, "BROKEN").len() >= max_length - 1
    });
    resume(&site);
    reports(&mut site, 0, "no broken Service");
    site.wait_for_traffic();

    site.daemon().signal(Signal::STOP);
    reports(&mut site, 2, "did not answer");
    site.daemon.take().unwrap().crash();
    reports(&mut site, 2, "no daemon is running");
}
