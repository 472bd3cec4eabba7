//! Debian's dockerd, in a sandbox with a network namespace of its own.

use super::image::{Image, REGISTRY};
use super::sandbox::Sandbox;
use crate::scenario::assert_no_drift;
use crate::support::traffic::Responder;
use crate::support::*;

const PUBLISHED: u16 = 8088;
const OUTSIDE_PORT: u16 = 9000;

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
    let _outside = Responder::start(&node.client, "outside", OUTSIDE_PORT);
    let sandbox = Sandbox::new(&node);
    let config = serde_json::json!({
        "storage-driver": "vfs", "userland-proxy": false, "live-restore": true,
        "deprecated-key-path": "/run/docker-key.json", "oom-score-adjust": 0,
    });
    node.write("docker.json", config.to_string());
    let daemon = Daemon::start(&node);
    let mut dockerd = start_dockerd(&sandbox);
    let image = Image::new(&node);
    image.copy(&node.write("index.html", "web"), "/www/index.html");
    let archive = image.archive("web:1", &["httpd", "-f", "-h", "/www"]);
    let run = |options: &str| sandbox.sh(&format!("docker run -d {options} {REGISTRY}/web:1"));
    sandbox.sh(&format!("docker load -i '{}'", archive.display()));
    run(&format!("--name web -p {PUBLISHED}:80"));
    sandbox.sh("docker network create second");
    run("--name other --network second -p 8089:80");
    sandbox.sh("docker rm --force other; iptables -I DOCKER-USER -s 203.0.113.5 -j DROP");

    let address = V4.node;
    let published = format!("curl -sf -m 1 --noproxy '*' http://{address}:{PUBLISHED}/");
    let outside = V4.client;
    let egress =
        format!("docker exec web busybox sh -c 'echo | busybox nc -w 1 {outside} {OUTSIDE_PORT}'");
    let assert_works = |what: &str| {
        wait_until(&format!("the published port {what}"), || {
            node.client.try_sh(&published).stdout == "web"
        });
        wait_until(&format!("masqueraded egress {what}"), || {
            let mut client = sandbox.spawn("egress", &egress);
            client.wait();
            client.log().contains(&address.to_string())
        });
    };
    assert_works("at first");
    dockerd.stop(Signal::TERM);
    let _dockerd = start_dockerd(&sandbox);
    assert_works("after a restart of dockerd");
    assert_no_drift(&daemon);

    let docker_rules = || {
        let mut rules = node.rules().without_empty_built_in_chains();
        // The admin's rule and the policies are not Docker's to get back.
        for lines in rules.0.values_mut() {
            lines.retain(|line| !line.contains("203.0.113.5") && !line.starts_with("policy"));
        }
        rules
    };
    let before = docker_rules();
    let mut wipes = vec![
        "iptables -F",
        "iptables -t nat -F",
        "iptables -t nat -F POSTROUTING",
        "for table in nat filter; do iptables -t $table -F; iptables -t $table -X; done",
        "printf '*nat\\nCOMMIT\\n*filter\\nCOMMIT\\n' | iptables-restore",
    ];
    wipes.extend(matches!(iptables, Iptables::Nft).then_some("nft flush ruleset"));
    for wipe in wipes {
        node.sh_as("firewall", wipe);
        eventually(&format!("the repair of `{wipe}`"), || before.same_as(&docker_rules()));
        assert_works(&format!("after `{wipe}`"));
        daemon.wait_in_sync();
    }
    assert!(!node.rules().mention("203.0.113.5"), "the admin flushed their own rule");
    sandbox.sh("docker rm --force web");
    daemon.wait_in_sync();
    assert!(!node.rules().mention(&PUBLISHED.to_string()));
}
