//! What guarding a large Calico-like pod network costs, at three sizes, on a node without Services.

use std::fmt::Write;
use std::time::{Duration, Instant};

use crate::costs::{cpu_percent, megabytes, wait_until_quiet};
use crate::options::Options;
use crate::results::PodNetwork;
use crate::support::*;

/// Rules, and members of one ipset.
const SIZES: [(usize, usize); 3] = [(10, 10), (5_000, 50_000), (50_000, 500_000)];
const RULES_PER_CHAIN: usize = 10;

pub fn measure(options: &Options) -> Vec<PodNetwork> {
    SIZES.map(|(rules, members)| measure_size(rules, members, options)).into()
}

fn measure_size(rules: usize, members: usize, options: &Options) -> PodNetwork {
    eprintln!("a pod network of {rules} rules and {members} ipset members");
    let netns = Netns::new(Iptables::Nft);
    let mut agent = netns.resident("calico-node");
    agent.sh(&format!("ipset restore -file {:?}", netns.write("ipset", ipset(members))));
    let (file, began) = (netns.write("rules", policies(rules)), Instant::now());
    agent.sh(&format!("iptables-restore {file:?}"));
    let load_ms = began.elapsed().as_secs_f64() * 1e3;

    let daemon = Daemon::on(&netns).at_usual_priority().start();
    wait_until_quiet(&daemon);
    // Long enough to hold one count of the ipset's members.
    let idle_cpu_percent = cpu_percent(&daemon, options.idle.max(Duration::from_secs(12)));
    let rss_mb = megabytes(&daemon);
    netns.sh("iptables -F");
    let incident = daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    let repair_ms = incident["recovery_seconds"].as_f64().expect("a recovery time") * 1e3;
    PodNetwork { rules, members, rss_mb, idle_cpu_percent, load_ms, repair_ms }
}

fn ipset(members: usize) -> String {
    let mut text = String::from("create cali40s:peers hash:ip maxelem 1048576\n");
    for index in 0..members as u32 {
        let address = std::net::Ipv4Addr::from(0x0a00_0000 + index);
        writeln!(text, "add cali40s:peers {address}").expect("a string");
    }
    text
}

/// A chain for each pod, as Felix writes them: each rule has a comment with its hash.
fn policies(rules: usize) -> String {
    let mut chains = String::from("*filter\n:cali-FORWARD - [0:0]\n");
    let mut lines = String::from("-A FORWARD -j cali-FORWARD\n");
    for index in 0..rules {
        let (pod, port) = (index / RULES_PER_CHAIN, 1000 + index % RULES_PER_CHAIN);
        let comment = format!("-m comment --comment cali:{index:016}");
        if index % RULES_PER_CHAIN == 0 {
            chains += &format!(":cali-tw-{pod} - [0:0]\n");
            lines += &format!("-A cali-FORWARD -o cali{pod} {comment} -g cali-tw-{pod}\n");
        } else {
            lines += &format!(
                "-A cali-tw-{pod} -p tcp --dport {port} {comment} \
                 -m set --match-set cali40s:peers src -j MARK --or-mark 0x10000\n"
            );
        }
    }
    chains + &lines + "COMMIT\n"
}
