//! Real connections to the Services in `must_work`, which stay within the test's namespaces.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::scenario::*;
use crate::support::*;

const PORT: u16 = 8053;

/// A Service on pod-0 alone, and on a port of its own there.
fn service(name: &str, host: usize, protocol: &str, port: u16) -> Service {
    let ports = json!([{"name": "p", "port": port, "targetPort": PORT, "protocol": protocol}]);
    Service::new(name, host).ipv4_only().pods(&[0]).with("ports", ports)
}

/// Answers each query with itself, marked as a response, until none has come for a while.
fn answer_dns(socket: UdpSocket) {
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut query = [0; 512];
    while let Ok((length, client)) = socket.recv_from(&mut query) {
        query[2] |= 0x80;
        let _ = socket.send_to(&query[..length], client);
    }
}

#[track_caller]
fn wait_for_probes(daemon: &Daemon, states: [&str; 3]) {
    eventually(&format!("the probes to be {states:?}"), || {
        let probes = daemon.status()["probes"].clone();
        let is_so = states.iter().enumerate().all(|(at, state)| probes[at]["state"] == *state);
        if is_so { Ok(()) } else { Err(probes.to_string()) }
    });
}

#[test]
fn a_loss_that_no_trace_can_see_is_reported_and_nothing_more() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let (pod, any) = (&cluster.pods[0], (Ipv4Addr::UNSPECIFIED, PORT));
    let (tcp, udp) = pod.enter(|| (TcpListener::bind(any).unwrap(), UdpSocket::bind(any).unwrap()));
    thread::spawn(|| answer_dns(udp));
    for service in [service("api", 90, "TCP", 443), service("dns", 91, "UDP", 53)] {
        cluster.api.create(&service);
        let slice = format!("{}/{}-ipv4", api::SLICES, service.name);
        let protocol = &service.spec["ports"][0]["protocol"];
        cluster
            .api
            .patch(&slice, &json!({"ports": [{"name": "p", "port": PORT, "protocol": protocol}]}));
    }
    cluster.api.create(&Service::new("never", 92).ipv4_only().remote([7]));
    cluster.settle();
    let launch = Daemon::on(&cluster)
        .config(r#"must_work = ["default/api", "default/dns", "default/never"]"#);
    let daemon = launch.start();
    wait_for_probes(&daemon, ["works", "works", "never-worked"]);
    wait_until_fine(&cluster);
    tcp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock, "the server saw a probe");

    stop_cleanly(daemon);
    pod.sh("iptables -A INPUT -j DROP");
    let daemon = launch.start();
    wait_for_probes(&daemon, ["fails", "fails", "never-worked"]);
    let status = cluster.nfmend(&["status"]);
    assert!(status.code == 1 && status.stdout.starts_with("Probes FAIL"), "{status:?}");
    assert!(status.stdout.contains("default/dns at 10.96.0.91:53/udp: no answer"), "{status:?}");
    for command in [&["doctor"][..], &["explain", "default/dns"]] {
        let said = cluster.nfmend(command);
        assert!(said.code == 1 && said.stdout.contains("10.96.0.91:53/udp: no answer"), "{said:?}");
    }
    wait_until("the gauge", || daemon.metric("nfmend_paths_broken", &[("path", "probe")]) == 2.0);
    assert!(daemon.metrics().0.contains("nfmend_probe_up{name=\"default/api\"} 0"));
    for unmoved in ["nfmend_services_broken", "nfmend_repairs_total", "nfmend_resyncs_total"] {
        assert_eq!(daemon.metric(unmoved, &[]), 0.0);
    }
    assert!(daemon.incidents().is_empty());

    pod.sh("iptables -F INPUT");
    heals(&cluster, &daemon, cluster.mode().flush());
    wait_until_fine(&cluster);

    cluster.write("config.toml", "must_work = []");
    wait_until("no probes", || daemon.status()["probes"] == json!([]));
}
