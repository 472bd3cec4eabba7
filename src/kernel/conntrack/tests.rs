//! Entries made and listed by the stock tool.

use super::*;
use crate::kernel::testbed::{in_namespace, sh};

fn frontend(protocol: Protocol, family: Family, address: &str, port: u16) -> Frontend {
    Frontend { family, protocol, address: address.parse().ok(), port }
}

fn release(frontends: &BTreeSet<Frontend>) -> usize {
    release_each(frontends).unwrap().values().sum()
}

#[test]
fn only_stuck_flows_to_the_frontends_are_deleted() {
    const STUCK: &[&str] = &[
        "-p tcp -d 10.96.0.1 --dport 80 --state SYN_SENT",
        "-p tcp -d 10.96.0.1 --dport 80 --state SYN_SENT --zone 7",
        "-p tcp -d 10.96.0.1 --dport 80 --state SYN_SENT --orig-zone 8",
        "-p tcp -d 10.96.0.1 --dport 80 --state SYN_SENT --src-nat 192.0.2.1",
        "-p tcp -d 192.0.2.1 --dport 30000 --state CLOSE -u SEEN_REPLY",
        "-p udp -d 10.96.0.10 --dport 53",
        "-p udp -d fd00::10 --dport 53",
    ];
    const SOUND: &[&str] = &[
        "-p tcp -d 10.96.0.1 --dport 80 --state SYN_SENT --dst-nat 10.244.0.2",
        "-p tcp -d 10.96.0.1 --dport 80 --state ESTABLISHED -u SEEN_REPLY,ASSURED",
        "-p tcp -d 10.96.0.1 --dport 80 --state SYN_RECV -u SEEN_REPLY",
        "-p tcp -d 10.96.0.1 --dport 81 --state SYN_SENT",
        "-p tcp -d 10.96.0.10 --dport 53 --state SYN_SENT",
        "-p tcp -d 192.0.2.2 --dport 30000 --state SYN_SENT",
        "-p udp -d 10.96.0.10 --dport 53 -u SEEN_REPLY",
        "-p udp -d fd00::11 --dport 53",
    ];
    in_namespace(|| {
        sh("ip addr add 192.0.2.1 peer 192.0.2.2 dev lo");
        for (index, entry) in STUCK.iter().chain(SOUND).enumerate() {
            let source = if entry.contains("::") { "fd00::1" } else { "10.0.0.1" };
            sh(&format!("conntrack -I -t 300 -s {source} {entry} --sport {}", 1000 + index));
        }
        let frontends = BTreeSet::from([
            frontend(Protocol::Tcp, Family::Ipv4, "10.96.0.1", 80),
            frontend(Protocol::Tcp, Family::Ipv4, "node", 30000),
            frontend(Protocol::Udp, Family::Ipv4, "10.96.0.10", 53),
            frontend(Protocol::Udp, Family::Ipv6, "fd00::10", 53),
        ]);
        assert_eq!(release(&BTreeSet::new()), 0);
        let released = release(&frontends);
        let left = sh("conntrack -L -f ipv4; conntrack -L -f ipv6");
        for (index, entry) in STUCK.iter().chain(SOUND).enumerate() {
            let kept = left.contains(&format!("sport={} ", 1000 + index));
            assert_eq!(kept, index >= STUCK.len(), "{entry}\n{left}");
        }
        assert_eq!(released, STUCK.len());
    });
}

#[test]
fn deleting_during_a_long_dump_misses_nothing() {
    in_namespace(|| {
        sh("ip link set lo up; iptables -A OUTPUT -m conntrack --ctstate NEW");
        let frontends = BTreeSet::from([frontend(Protocol::Udp, Family::Ipv4, "node", 30000)]);
        for host in 0..3000u32 {
            let source = std::net::Ipv4Addr::from(0x7f01_0001 + host);
            let socket = std::net::UdpSocket::bind((source, 1000)).unwrap();
            socket.send_to(b"?", "127.0.0.1:30000").unwrap();
        }
        assert_eq!(release(&frontends), 3000);
        assert!(!sh("conntrack -L").contains("dport=30000"));
    });
}

#[test]
fn random_bytes_do_not_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut byte = || [0, 0, 0, 1, 2, 3, 8, 12, 24, rng.u8(..)][rng.usize(..10)];
        fuzz(&std::iter::repeat_with(&mut byte).take(96).collect::<Vec<_>>());
    }
}
