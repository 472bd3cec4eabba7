//! The HTTP server, and what its metrics promise.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::cli::{flush_and_see_it_healed, guard, host};
use crate::support::daemon::HTTP_PORT;
use crate::support::*;

fn connect(host: &Netns) -> TcpStream {
    host.connect(SocketAddr::from(([127, 0, 0, 1], HTTP_PORT))).unwrap()
}

#[test]
fn series_start_at_zero_and_count_one_flush_once() {
    let host = host();
    let daemon = guard(&host).start();
    let (backend, owner) = (("backend", "iptables-nft"), ("owner", "site"));
    let counted: [(&str, &[_]); 5] = [
        ("nfmend_drift_total", &[backend, owner, ("kind", "flushed")]),
        ("nfmend_repairs_total", &[backend, ("result", "ok")]),
        ("nfmend_recovery_seconds_count", &[backend]),
        ("nfmend_recovery_seconds_bucket", &[backend, ("le", "60")]),
        ("nfmend_detection_seconds_count", &[backend, ("source", "event")]),
    ];
    let before = daemon.metrics();
    for (name, labels) in counted {
        assert_eq!(before.values(name, labels), [0.0], "{name}");
    }
    assert_eq!(
        before.values("nfmend_guarded_objects", &[backend, owner, ("kind", "chain")]),
        [1.0]
    );

    flush_and_see_it_healed(&host);
    daemon.wait_for_incident(0, |_| true);
    let after = daemon.metrics();
    for (name, labels) in counted {
        assert_eq!(after.values(name, labels), [1.0], "{name}");
    }
    // A writer's name cannot be known ahead, so its series alone may appear late.
    let (late, rest): (Vec<_>, Vec<_>) = after.0.lines().partition(|line| line.contains("vandal"));
    assert_eq!(late, [r#"nfmend_writer_incidents_total{writer="vandal"} 1"#]);
    assert_eq!(rest.len(), before.0.lines().count(), "a series appeared late");
    assert!(!after.0.contains("SITE"), "an open-ended label");
    host.feed(&["promtool", "check", "metrics"], &after.0);
}

#[test]
fn a_foreign_rule_in_the_way_is_an_obstruction_and_no_drift() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    cluster.sh_as("admin", "iptables -t nat -I PREROUTING -j RETURN");
    daemon.wait_for_incident(0, |incident| incident["drift"][0]["kind"] == "obstructed");
    let metrics = daemon.metrics();
    assert_eq!(metrics.sum("nfmend_obstructions_total", &[("backend", "iptables-nft")]), 1.0);
    assert_eq!(metrics.sum("nfmend_drift_total", &[]), 0.0);
    assert_eq!(metrics.sum("nfmend_incidents_total", &[]), 0.0);
    assert!(!metrics.0.contains("obstructed"));
}

#[test]
fn idle_slow_and_confused_clients_hold_up_nobody() {
    let host = host();
    let daemon = guard(&host).start();
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    let before = descriptors();
    let mut crowd = Vec::new();
    for round in 0..4 {
        for request in ["", "GET /metr", "GET /metrics HTTP/1.1\r\n\r\n"].repeat(25) {
            crowd.push(connect(&host));
            crowd.last().unwrap().write_all(request.as_bytes()).unwrap();
        }
        assert_eq!(host.http(HTTP_PORT, "/healthz").unwrap().0, 200, "round {round}");
        flush_and_see_it_healed(&host);
    }
    assert!(descriptors() < before + 80, "connections are not bounded");

    for (request, status) in [
        ("POST /metrics HTTP/1.1\r\n\r\n", " 405 "),
        ("GET /other HTTP/1.1\r\n\r\n", " 404 "),
        ("GET /readyz?verbose HTTP/1.0\r\n\r\n", " 200 "),
        ("\x16\x03\x01 hello\r\n\r\n", " 400 "),
    ] {
        let (mut stream, mut answer) = (connect(&host), [0; 13]);
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_exact(&mut answer).unwrap();
        assert!(answer.ends_with(status.as_bytes()), "{request:?}: {}", answer.escape_ascii());
    }
}
