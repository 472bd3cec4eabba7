//! What guarding costs a healthy node.

use std::fs;
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::param::clock_ticks_per_second;

use crate::options::{Contender, Options, Size};
use crate::results::{Cost, median};
use crate::support::*;

const SYNC_SECONDS: &str = "kubeproxy_sync_proxy_rules_duration_seconds_sum";
const CONNECT_PAIRS: usize = 7;

/// Memory and processor figures are the daemon's, or kube-proxy's where it runs alone.
pub fn measure(
    cluster: &Cluster,
    contender: Contender,
    daemon: Option<&Daemon>,
    size: Size,
    options: &Options,
) -> Cost {
    let process = daemon.map_or(cluster.proxy(), |daemon| daemon);
    wait_until_quiet(process);
    // The first half may still hold the save and the comparison that follow a start.
    let idle_cpu_percent =
        cpu_percent(process, options.idle / 2).min(cpu_percent(process, options.idle / 2));

    let (used, mut syncs, mut follows) = (cpu_time_with_tools(process), Vec::new(), Vec::new());
    for change in 0..usize::from(options.changes) {
        let before = cluster.proxy_metrics().sum(SYNC_SECONDS, &[]);
        let followed = guard_thread_ms(process);
        // One endpoint of one Service moves to an address that it has not had before.
        let moved = 60_001 + (contender as usize * 1000 + change) % 5000;
        cluster.api.scale(&Service::filler(0, 0).remote((1..size.endpoints).chain([moved])));
        cluster.settle();
        follows.extend(guard_thread_ms(process).zip(followed).map(|(now, then)| now - then));
        syncs.push((cluster.proxy_metrics().sum(SYNC_SECONDS, &[]) - before) * 1e3);
    }
    wait_until_quiet(process);
    let churn = (cpu_time_with_tools(process) - used).as_secs_f64() * 1e3;

    Cost {
        contender,
        rss_mb: megabytes(process),
        rss_after_mb: None,
        idle_cpu_percent,
        cpu_ms_per_change: churn / f64::from(options.changes),
        guard_ms_per_change: (!follows.is_empty()).then(|| median(&follows)),
        proxy_sync_ms: median(&syncs),
        connect_us: connect_time(cluster),
        standby_connect_ratio: contender
            .keeps_standby_up(cluster.mode())
            .then(|| standby_connect_ratio(cluster, process)),
    }
}

/// kube-proxy leaves its writes to `iptables-restore` or `nft`.
fn cpu_time_with_tools(process: &Process) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid())).expect("the process");
    let fields = stat.rsplit_once(')').expect("its name").1.split_whitespace();
    let ticks: u32 = fields.skip(13).take(2).map(|it| it.parse::<u32>().expect("a time")).sum();
    process.cpu_time() + Duration::from_secs(1) * ticks / clock_ticks_per_second() as u32
}

pub fn cpu_percent(process: &Process, window: Duration) -> f64 {
    let (start, used) = (Instant::now(), process.cpu_time());
    sleep(window);
    100.0 * (process.cpu_time() - used).div_duration_f64(start.elapsed())
}

/// Takes turns with and without the standby, because a machine's pace drifts by more than its cost.
fn standby_connect_ratio(cluster: &Cluster, daemon: &Process) -> f64 {
    let time_after = |command: &[&str]| {
        cluster.nfmend(command).expect("the brake");
        wait_until_quiet(daemon);
        connect_time(cluster)
    };
    let pair = |_| {
        let without = time_after(&["pause", "--for", "1h"]);
        time_after(&["resume"]) / without
    };
    median(&(0..CONNECT_PAIRS).map(pair).collect::<Vec<_>>())
}

/// The processor time of the thread that follows commits and repairs, if there is one.
fn guard_thread_ms(process: &Process) -> Option<f64> {
    let mut threads = fs::read_dir(format!("/proc/{}/task", process.pid())).ok()?.flatten();
    let read = |thread: &fs::DirEntry, file| fs::read_to_string(thread.path().join(file)).ok();
    let guard = threads.find(|thread| read(thread, "comm").as_deref() == Some("guard\n"))?;
    Some(read(&guard, "schedstat")?.split(' ').next()?.parse::<f64>().ok()? / 1e6)
}

pub fn megabytes(process: &Process) -> f64 {
    process.rss_bytes() as f64 / 1e6
}

/// The daemon hands free memory back within this long of its last work.
pub fn settled_megabytes(daemon: &Process) -> f64 {
    wait_until_quiet(daemon);
    sleep(Duration::from_secs(11));
    megabytes(daemon)
}

/// Lets work that is under way end. A process that never calms down is measured as it is.
pub fn wait_until_quiet(process: &Process) {
    for _ in 0..50 {
        let used = process.cpu_time();
        sleep(Duration::from_millis(300));
        if process.cpu_time() - used < Duration::from_millis(10) {
            return;
        }
    }
}

/// The median handshake, through the node, of a connection that is for no Service.
fn connect_time(node: &Node) -> f64 {
    let connect = |_| {
        let start = Instant::now();
        let stream = TcpStream::connect((V4.pod(0), POD_PORT)).expect("a pod");
        let took = start.elapsed();
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).expect("SO_LINGER");
        took.as_secs_f64() * 1e6
    };
    median(&node.app.enter(|| (0..2000).map(connect).collect::<Vec<_>>()))
}
