//! Traffic recovers, not just rules.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::thread;

use crate::support::traffic::{Responder, ask};
use crate::support::{
    Cluster, Daemon, Mode, NODE_PORT, Netns, POD_PORT, Probe, Service, V4, V6, eventually,
    patience, wait_until,
};

fn is_tracked(node: &Netns, client: SocketAddr) -> bool {
    let entries = node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6");
    let is_its = |line: &str| {
        let first = |label| line.split(' ').find_map(|word| word.strip_prefix(label));
        first("src=") == Some(&client.ip().to_string())
            && first("sport=") == Some(&client.port().to_string())
    };
    entries.lines().any(is_its)
}

/// A pause holds the gap open for as long as the test needs.
fn stuck_flows_recover(mode: Mode, flush: &str) {
    let cluster = Cluster::start(mode);
    let dns = Service::new("dns", 53).protocol("UDP");
    cluster.api.create(&dns);
    cluster.settle();
    let daemon = Daemon::start(&cluster);
    let _on_node = Responder::start(&cluster, "node", 7000);
    let established = cluster.client.connect(V4.node_port(NODE_PORT)).unwrap();
    // Keeps conntrack and NAT switched on through the flush, as any other rule would.
    cluster.sh("nft 'table inet other { chain post { type nat hook postrouting priority 0;
           ip daddr 203.0.113.1 masquerade; ip6 daddr 2001:db8:f::1 masquerade; }; }'");

    cluster.nfmend(&["pause", "--for", "10m"]).expect("pause");
    cluster.sh(flush);
    let udp = |to: SocketAddr| {
        let socket: UdpSocket = cluster.app.connect_udp(to).unwrap();
        socket.send(b"?").unwrap();
        socket
    };
    let stuck = [V4, V6].map(|plan| udp((plan.cluster_ip(53), 80).into()));
    // Unanswered too, but none of them is for a Service.
    let bystanders = [
        udp((V4.cluster_ip(53), 81).into()),
        udp((V4.cluster_ip(99), 80).into()),
        udp((V4.pod(0), POD_PORT + 1).into()),
        udp((V4.node, 7000).into()),
    ];
    let app = cluster.app.clone();
    let hung = thread::spawn(move || {
        app.enter(|| TcpStream::connect_timeout(&V4.web(), patience(60.0)).and_then(ask))
    });
    wait_until("the connect to hang", || {
        cluster.sh("conntrack -L -p tcp --dport 80 --state SYN_SENT").contains("UNREPLIED")
    });
    assert!(stuck.iter().all(|flow| is_tracked(&cluster, flow.local_addr().unwrap())));

    // In nftables mode, kube-proxy's rules reject a SYN that comes between the repair and the
    // release of its flow. So the retransmissions wait for the release.
    cluster.app.sh("nft 'table ip held { chain out { type filter hook output priority 0;
           tcp dport 80 drop; }; }'");
    cluster.nfmend(&["resume"]).expect("resume");
    // Each family's flush may be an incident of its own.
    eventually("three flows to be released", || {
        let incidents = daemon.incidents();
        let released: u64 = incidents.iter().filter_map(|one| one["flows_released"].as_u64()).sum();
        if released == 3 { Ok(()) } else { Err(format!("{incidents:?}")) }
    });
    cluster.app.sh("nft delete table ip held");
    hung.join().unwrap().expect("the hung connect goes through on a retransmission");
    for flow in &stuck {
        wait_until("the UDP flow to be answered", || ask(flow).is_ok());
    }
    let kept = bystanders.iter().map(|flow| flow.local_addr()).chain([established.local_addr()]);
    for client in kept.map(Result::unwrap) {
        assert!(is_tracked(&cluster, client), "the entry of {client} was deleted");
    }
    ask(&established).expect("the established connection lives");
}

#[test]
fn stuck_flows_recover_in_iptables_mode() {
    stuck_flows_recover(Mode::IptablesNft, "iptables -t nat -F; ip6tables -t nat -F");
}

#[test]
fn stuck_flows_recover_on_legacy_iptables() {
    stuck_flows_recover(Mode::IptablesLegacy, "iptables -t nat -F; ip6tables -t nat -F");
}

#[test]
fn stuck_flows_recover_in_nftables_mode() {
    stuck_flows_recover(
        Mode::Nftables,
        "nft 'flush table ip kube-proxy; flush table ip6 kube-proxy'",
    );
}

#[test]
fn the_reported_outage_is_the_clients() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::on(&cluster).args(&["--standby=on-demand"]).start();
    let mut rounds = Vec::new();
    // On a loaded machine, either side may be kept from running in any one round.
    let agrees = (0..20).any(|round| {
        let probe = Probe::start(&cluster.client, V4.node_port(NODE_PORT), 1000, 0);
        cluster.sh("iptables -t nat -F");
        let incident =
            daemon.wait_for_incident(round, |incident| incident["outcome"] == "repaired");
        probe.wait_healthy();
        let (reported, outage) =
            (incident["outage_seconds"].as_f64().unwrap(), probe.stop().outage().as_secs_f64());
        rounds.push((reported, outage));
        outage > 0.0 && (reported - outage).abs() <= 0.002 + 0.25 * outage
    });
    assert!(agrees, "(reported, outage) in seconds: {rounds:?}");
}
