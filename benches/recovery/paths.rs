//! How long the way to 5,000 nodes takes to return after flannel's link has gone down and up.

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crate::costs::wait_until_quiet;
use crate::results::Paths;
use crate::support::*;

const NODES: u32 = 5000;
const ROUNDS: usize = 7;
const DOWN_TIME: Duration = Duration::from_millis(600);

/// Both times run from the start of the command that sets the link up.
pub fn measure() -> Paths {
    eprintln!("the routes to {NODES} nodes");
    let netns = Netns::new(Iptables::Nft);
    let mut flannel = netns.resident("flanneld");
    let (routes, peers) = batches();
    let (routes, peers) = (netns.write("routes", routes), netns.write("peers", peers));
    flannel.sh(&format!(
        "iptables -N FLANNEL-FWD; ip link add flannel.1 type vxlan id 1 dstport 8472 nolearning
         bridge -batch {peers:?}; ip -batch {routes:?}"
    ));
    let mut batch_ms = Vec::new();
    for _ in 0..ROUNDS {
        take_down(&netns);
        let began = Instant::now();
        netns.sh(&format!("ip -batch {routes:?}"));
        batch_ms.push(began.elapsed().as_secs_f64() * 1e3);
    }
    let daemon = Daemon::start(&netns);
    wait_until("the routes", || daemon.owner("flannel", "route")["state"] == "guarding");
    let repair_ms = (0..ROUNDS).map(|_| bounce(&netns, &daemon)).collect();
    Paths { nodes: NODES, batch_ms: median(batch_ms), repair_ms: median(repair_ms) }
}

fn take_down(netns: &Netns) {
    netns.sh("ip link set flannel.1 down");
    thread::sleep(DOWN_TIME);
}

fn bounce(netns: &Netns, daemon: &Daemon) -> f64 {
    wait_until_quiet(daemon);
    let seen = daemon.incidents().len();
    take_down(netns);
    let began = SystemTime::now();
    netns.sh("ip link set flannel.1 up");
    thread::sleep(DOWN_TIME);
    let incident = daemon.wait_for_incident(seen, |it| it["outcome"] == "repaired");
    assert_eq!(netns.sh("ip route show dev flannel.1").lines().count(), NODES as usize);
    let damaged = humantime::parse_rfc3339(incident["time"].as_str().expect("a time"));
    let recovery = Duration::from_secs_f64(incident["recovery_seconds"].as_f64().expect("a time"));
    let took = (damaged.expect("a time") + recovery).duration_since(began);
    took.expect("a repair after the link came up").as_secs_f64() * 1e3
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// What flannel writes for each node: a neighbour and a route for `ip`, an FDB entry for `bridge`.
fn batches() -> (String, String) {
    let (mut routes, mut peers) = (String::from("link set flannel.1 up\n"), String::new());
    for node in 1..=NODES {
        let (pods, uplink) =
            (Ipv4Addr::from(0x0a80_0000 + (node << 8)), Ipv4Addr::from(0xac10_0000 + node));
        let mac = format!("02:00:00:00:{:02x}:{:02x}", node >> 8, node & 0xff);
        writeln!(routes, "neigh replace {pods} lladdr {mac} dev flannel.1").expect("a string");
        writeln!(routes, "route add {pods}/24 via {pods} dev flannel.1 onlink").expect("a string");
        writeln!(peers, "fdb add {mac} dev flannel.1 dst {uplink} self permanent")
            .expect("a string");
    }
    (routes, peers)
}
