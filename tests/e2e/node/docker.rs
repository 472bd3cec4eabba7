//! Debian's dockerd, in a sandbox with a network namespace of its own.

use super::engine::{Engine, PUBLISHED, web_image};
use super::image::REGISTRY;
use super::sandbox::Sandbox;
use crate::scenario::assert_no_drift;
use crate::support::*;

#[test]
fn on_a_real_node_with_iptables_nft() {
    containers_keep_egress_and_published_ports(Iptables::Nft);
}

#[test]
fn on_a_real_node_with_iptables_legacy() {
    containers_keep_egress_and_published_ports(Iptables::Legacy);
}

fn start_dockerd(sandbox: &Sandbox) -> Process {
    let dockerd = sandbox.spawn("dockerd", "exec dockerd --config-file docker.json");
    sandbox.sh("until docker version >/dev/null; do sleep 0.2; done");
    dockerd
}

fn containers_keep_egress_and_published_ports(iptables: Iptables) {
    let node = Node::new(iptables);
    let sandbox = Sandbox::new(&node);
    let config = serde_json::json!({
        "storage-driver": "vfs", "userland-proxy": false, "live-restore": true,
        "deprecated-key-path": "/run/docker-key.json", "oom-score-adjust": 0,
    });
    node.write("docker.json", config.to_string());
    let daemon = Daemon::start(&node);
    let mut dockerd = start_dockerd(&sandbox);
    let archive = web_image(&node).archive("web:1", &["httpd", "-f", "-h", "/www"]);
    let run = |options: &str| sandbox.sh(&format!("docker run -d {options} {REGISTRY}/web:1"));
    sandbox.sh(&format!("docker load -i '{}'", archive.display()));
    run(&format!("--name web -p {PUBLISHED}:80"));
    sandbox.sh("docker network create second");
    run("--name other --network second -p 8089:80");
    sandbox.sh("docker rm --force other; iptables -I DOCKER-USER -s 203.0.113.5 -j DROP");

    let engine = Engine::new("docker", &node, &sandbox);
    engine.assert_works("at first");
    dockerd.stop(Signal::TERM);
    let _dockerd = start_dockerd(&sandbox);
    engine.assert_works("after a restart of dockerd");
    assert_no_drift(&daemon);

    let docker_rules = || {
        let mut rules = node.rules().without_empty_built_in_chains();
        // The admin's rule and the policies are not Docker's to get back.
        for lines in rules.0.values_mut() {
            lines.retain(|line| !line.contains("203.0.113.5") && !line.starts_with("policy"));
        }
        rules
    };
    engine.assert_survives_each_wipe(iptables, &daemon, docker_rules);
    assert!(!node.rules().mention("203.0.113.5"), "the admin flushed their own rule");
    sandbox.sh("docker rm --force web");
    daemon.wait_in_sync();
    assert!(!node.rules().mention(&PUBLISHED.to_string()));
}
