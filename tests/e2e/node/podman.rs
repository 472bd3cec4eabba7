//! Debian's Podman and netavark, in a sandbox with a network namespace of its own.

use super::engine::{Engine, PUBLISHED, web_image};
use super::sandbox::Sandbox;
use crate::scenario::assert_no_drift;
use crate::support::process::locate;
use crate::support::*;

/// Its own config, and file locks, keep it from the machine's `/etc` and `/dev/shm`.
const PODMAN: &str = "CONTAINERS_CONF=$PWD/containers.conf podman --storage-driver vfs";

#[test]
fn on_a_real_node_with_iptables_nft() {
    containers_keep_egress_and_published_ports(Iptables::Nft);
}

#[test]
fn on_a_real_node_with_iptables_legacy() {
    containers_keep_egress_and_published_ports(Iptables::Legacy);
}

fn config() -> String {
    let (conmon, runc) = (locate("conmon"), locate("runc"));
    let helpers = locate("podman").with_file_name("../lib/podman");
    format!(
        "[containers]
         default_ulimits = []
         [network]
         network_backend = 'netavark'
         network_config_dir = '/run/networks'
         [engine]
         cgroup_manager = 'cgroupfs'
         events_logger = 'none'
         lock_type = 'file'
         conmon_path = [{conmon:?}]
         helper_binaries_dir = [{helpers:?}]
         runtime = 'runc'
         runtimes = {{ runc = [{runc:?}] }}"
    )
}

fn containers_keep_egress_and_published_ports(iptables: Iptables) {
    let node = Node::new(iptables);
    let sandbox = Sandbox::new(&node);
    node.write("containers.conf", config());
    let daemon = Daemon::start(&node);
    let root = web_image(&node).root();
    let podman = |arguments: &str| sandbox.sh(&format!("{PODMAN} {arguments}"));
    let run = |options: &str| {
        podman(&format!("run -d {options} --rootfs {root:?} /bin/httpd -f -h /www"));
    };
    run(&format!("--name web -p {PUBLISHED}:80"));
    podman("network create --disable-dns second");
    run("--name other --network second -p 8089:80");
    podman("rm --force --time 0 other");

    let engine = Engine::new(PODMAN, &node, &sandbox);
    engine.assert_works("at first");
    assert_no_drift(&daemon);
    engine.assert_survives_each_wipe(iptables, &daemon, || {
        node.rules().without_empty_built_in_chains()
    });
    podman("rm --force --time 0 web");
    daemon.wait_in_sync();
    assert!(!node.rules().mention(&PUBLISHED.to_string()));
}
