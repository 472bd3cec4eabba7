//! What nfmend and kube-proxy ask of the API server, for the same cluster and the same churn.
//! See docs/performance.md.

#[path = "../tests/support/mod.rs"]
mod support;

use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Parser;
use serde_json::Value;

use support::api::API_PORT;
use support::*;

const ENDPOINTS: usize = 10;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1000)]
    services: usize,
    /// How many endpoints move, one after another.
    #[arg(long, default_value_t = 1000)]
    changes: usize,
    /// How long the churn lasts. kube-proxy renews its watches every 5 to 10 minutes.
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    length: Duration,
    /// `cargo test --all-targets` runs this too, without the flag.
    #[arg(long, hide = true)]
    bench: bool,
}

/// One program's totals. The bytes are those of its packets, in both directions.
#[derive(Clone, Copy)]
struct Load {
    bytes: f64,
    requests: f64,
}

fn main() {
    let options = Options::parse();
    if !options.bench {
        return;
    }
    let mut cluster = Cluster::without_proxy(Mode::IptablesLegacy);
    for index in 0..options.services {
        cluster.api.create(&Service::filler(index, ENDPOINTS));
    }
    // Each program reaches the same server at an address of its own.
    cluster.sh(
        "nft 'add table ip load; add chain ip load out { type filter hook output priority 0; }'",
    );
    for (name, address) in [("nfmend", V4.node.to_string()), ("proxy", "127.0.0.1".into())] {
        cluster.sh(&format!(
            "nft 'add counter ip load {name}
             add rule ip load out ip daddr {address} tcp dport {API_PORT} counter name {name}
             add rule ip load out ip saddr {address} tcp sport {API_PORT} counter name {name}'"
        ));
    }
    cluster.start_proxy();
    let server = format!("https://{}:{API_PORT}", V4.node);
    let flags = ["--api-server", &server, "--log-level", "debug"];
    let daemon = Daemon::on(&cluster).api(&cluster).args(&flags).start();
    wait_until("the API cache", || daemon.metric("nfmend_api_synced", &[]) == 1.0);
    let at_start = measure(&cluster, &daemon);

    let began = Instant::now();
    for change in 1..=options.changes {
        let pods = (1..ENDPOINTS).chain([60_001 + change % 5000]);
        cluster.api.scale(&Service::filler(change % options.services, 0).remote(pods));
        let due = options.length.mul_f64(change as f64 / options.changes as f64);
        sleep(due.saturating_sub(began.elapsed()));
    }
    cluster.settle();
    println!("| | nfmend | kube-proxy | ratio |\n| --- | --- | --- | --- |");
    for (part, [ours, theirs]) in
        [("at the start", at_start), ("in all", measure(&cluster, &daemon))]
    {
        print_row(&format!("kB {part}"), ours.bytes / 1e3, theirs.bytes / 1e3);
        print_row(&format!("requests {part}"), ours.requests, theirs.requests);
    }
}

fn print_row(name: &str, ours: f64, theirs: f64) {
    println!("| {name} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
}

/// nfmend's load, and kube-proxy's.
fn measure(cluster: &Cluster, daemon: &Daemon) -> [Load; 2] {
    let ours = daemon.log().matches("API request").count() as f64;
    let theirs = cluster.proxy_metrics().sum("rest_client_requests_total", &[]);
    [("nfmend", ours), ("proxy", theirs)].map(|(name, requests)| {
        let listing = cluster.sh(&format!("nft -j list counter ip load {name}"));
        let listing: Value = serde_json::from_str(&listing).expect("nft's JSON");
        let bytes = listing["nftables"][1]["counter"]["bytes"].as_f64().expect("a counter");
        Load { bytes, requests }
    })
}
