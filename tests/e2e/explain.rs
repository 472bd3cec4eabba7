//! `nfmend explain` on a real kube-proxy's rules.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::scenario::pause;
use crate::support::node::Plan;
use crate::support::*;

#[track_caller]
fn explain(netns: &Netns, args: &[&str], code: i32) -> Value {
    let output = netns.nfmend(&[&["explain", "--json"], args].concat());
    assert_eq!(output.code, code, "{args:?}: {}{}", output.stdout, output.stderr);
    serde_json::from_str(&output.stdout).expect("JSON")
}

/// For each kind of client of the first frontend: `from [masqueraded] PERCENT:END ...`.
#[track_caller]
fn summary(netns: &Netns, target: &str) -> Vec<String> {
    let line = |clients: &Value| {
        let way = |way: &Value| {
            let end = way["endpoint"].as_str().or(way["outcome"].as_str()).unwrap();
            format!(" {:.0}:{end}", way["share"].as_f64().unwrap() * 100.0)
        };
        let mut ways: Vec<_> = clients["paths"].as_array().unwrap().iter().map(way).collect();
        ways.sort();
        let masqueraded = if clients["masqueraded"] == true { " masqueraded" } else { "" };
        format!("{}{masqueraded}{}", clients["from"].as_str().unwrap(), ways.concat())
    };
    let report = explain(netns, &[target], 0);
    report["frontends"][0]["clients"].as_array().unwrap().iter().map(line).collect()
}

fn evenly(plan: Plan, pods: usize) -> String {
    let pod = |index| std::net::SocketAddr::new(plan.pod(index), POD_PORT);
    (0..pods).map(|index| format!(" {}:{}", 100 / pods, pod(index))).collect()
}

fn what_all_modes_share(cluster: &Cluster) {
    for (plan, loopback) in [(V4, "127.0.0.0/8"), (V6, "::1/128")] {
        let web = evenly(plan, 3);
        let mut cluster_ip =
            vec![format!("{}{web}", plan.pod_cidr), format!("anywhere else masqueraded{web}")];
        let mut node_port = vec![format!("anywhere masqueraded{web}")];
        // There KUBE-SERVICES starts by letting loopback clients pass unmarked.
        if cluster.mode() == Mode::Ipvs {
            cluster_ip.insert(0, format!("{loopback}{web}"));
            node_port = vec![format!("{loopback}{web}"), format!("anywhere else masqueraded{web}")];
        }
        assert_eq!(summary(cluster, &plan.web().to_string()), cluster_ip);
        assert_eq!(summary(cluster, &plan.node_port(NODE_PORT).to_string()), node_port);
    }
    let local = summary(cluster, ":30015");
    assert!(local.last().unwrap().ends_with(&evenly(V4, 2)), "{local:?}");
    assert!(!local.last().unwrap().contains("masqueraded"), "{local:?}");
    assert!(summary(cluster, "10.96.0.14:80").iter().all(|it| it.ends_with(" 100:rejected")));
    assert_eq!(explain(cluster, &["10.96.0.13"], 0)["frontends"][0]["affinity_seconds"], 10800);
    assert_eq!(explain(cluster, &[":30011"], 0)["frontends"][0]["frontend"], ":30011/udp (ip)");

    let report = explain(cluster, &["default/web", "--kubeconfig", &cluster.kubeconfig()], 0);
    let frontends = report["frontends"].as_array().unwrap();
    assert_eq!(frontends.len(), 4, "{report}");
    assert!(frontends.iter().all(|it| it["backend"] == cluster.mode().backend()), "{report}");

    let unknown = cluster.nfmend(&["explain", ":31999"]);
    assert!(unknown.code == 2 && unknown.stderr.contains("no rule on this node is for :31999"));
}

fn every_shape_and_a_broken_path(mode: Mode) {
    let cluster = Cluster::with_shapes(mode);
    what_all_modes_share(&cluster);
    for service in Service::shapes() {
        let name = format!("default/{}", service.name);
        let alone = explain(&cluster, &[&name], 0);
        assert_eq!(alone, explain(&cluster, &[&name, "--kubeconfig", &cluster.kubeconfig()], 0));
        println!("{}", cluster.nfmend(&["explain", &name]).expect("explain"));
    }
    let ranged = summary(&cluster, "198.51.100.17:80");
    assert!(ranged[0].starts_with("203.0.113.0/24"), "{ranged:?}");
    assert_eq!(ranged.last().unwrap(), "anywhere else 100:dropped");
    assert_eq!(summary(&cluster, ":30018").last().unwrap(), "anywhere else 100:dropped");

    // A third each is what traffic really gets, within six standard deviations.
    let mut counts = BTreeMap::new();
    for _ in 0..600 {
        *counts.entry(wait_for("an answer", || cluster.app.get(V4.web())).pod).or_insert(0) += 1;
    }
    assert!(counts.len() == 3 && counts.values().all(|n| (130..270).contains(n)), "{counts:?}");

    let report = explain(&cluster, &[":30000"], 0);
    let chains = report["frontends"][0]["clients"][0]["paths"][0]["chains"].as_array().unwrap();
    let chain = chains.last().unwrap().as_str().unwrap();
    cluster.sh(&match mode {
        Mode::Nftables => format!("nft flush chain kube-proxy {chain}"),
        _ => format!("iptables -t nat -F {chain}"),
    });
    let output = cluster.nfmend(&["explain", "default/web"]);
    let is_marked = |line: &str| line.contains("BROKEN") && line.contains(chain);
    assert!(output.code == 1 && output.stdout.lines().any(is_marked), "{}", output.stdout);
    explain(&cluster, &["default/udp"], 0);
}

#[test]
fn iptables() {
    every_shape_and_a_broken_path(Mode::IptablesNft);
}

#[test]
fn legacy() {
    every_shape_and_a_broken_path(Mode::IptablesLegacy);
}

#[test]
fn nftables() {
    every_shape_and_a_broken_path(Mode::Nftables);
}

#[test]
fn a_daemon_knows_a_service_of_which_no_rule_is_left_on_nftables() {
    let cluster = Cluster::start(Mode::Nftables);
    let _daemon = Daemon::start(&cluster);
    explain(&cluster, &["default/web"], 0);
    pause(&cluster);
    cluster.sh("nft flush ruleset");
    let report = explain(&cluster, &["default/web"], 1);
    assert!(report["breaks"][0].as_str().unwrap().contains("differ from expected"), "{report}");
}

#[test]
#[ignore = "needs a kernel with IPVS: scripts/guest"]
fn ipvs() {
    let cluster = Cluster::with_shapes(Mode::Ipvs);
    for name in ["web", "lb-refused", "local", "sticky"] {
        let args = ["explain", &format!("default/{name}"), "--kubeconfig", &cluster.kubeconfig()];
        println!("{}", cluster.nfmend(&args).expect("explain"));
    }
    what_all_modes_share(&cluster);
    let nameless = cluster.nfmend(&["explain", "default/web"]);
    assert!(nameless.code == 2 && nameless.stderr.contains("--kubeconfig"), "{}", nameless.stderr);

    cluster.proxy().signal(Signal::STOP);
    cluster.sh("ip addr del 10.96.0.80/32 dev kube-ipvs0");
    let report = explain(&cluster, &["10.96.0.80:80"], 1);
    assert!(report["frontends"][0]["breaks"][0].as_str().unwrap().contains("kube-ipvs0"));
}
