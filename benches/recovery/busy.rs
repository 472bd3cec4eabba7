//! Repair and start-up while another program keeps committing to a table of its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::netlink::Batch;
use crate::options::{Contender, Damage, Options};
use crate::results::{Busy, median};
use crate::support::daemon::HTTP_PORT;
use crate::support::*;
use crate::{outage, start_daemon};

const COMMIT_INTERVAL: Duration = Duration::from_millis(20);
const STARTS: usize = 3;

/// The repair is replay alone, so that the probe sees it.
pub fn measure(cluster: &Cluster, options: &Options) -> Busy {
    let quiet_ready_ms = ready_time(cluster);
    let stop = AtomicBool::new(false);
    let busy = thread::scope(|scope| {
        scope.spawn(|| commit_steadily(cluster, &stop));
        let work = scope.spawn(|| {
            let ready_ms = ready_time(cluster);
            let daemon = start_daemon(cluster, Contender::Replay);
            let (contender, damage) = (Contender::Replay, Damage::Flush);
            let outage =
                outage::measure(cluster, contender, damage, None, daemon.as_ref(), options);
            Busy { outage, ready_ms, quiet_ready_ms }
        });
        let busy = work.join();
        stop.store(true, Ordering::Relaxed);
        busy.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    cluster.sh("nft 'add table ip bans; delete table ip bans'");
    busy
}

fn commit_steadily(netns: &Netns, stop: &AtomicBool) {
    let (batch, mut due) = (Batch::of_new_rule(netns, "bans"), Instant::now());
    while !stop.load(Ordering::Relaxed) {
        batch.send();
        due = (due + COMMIT_INTERVAL).max(Instant::now());
        sleep(due.saturating_duration_since(Instant::now()));
    }
}

/// The median time from a start with no saved state until `/readyz` says yes, in milliseconds.
fn ready_time(netns: &Netns) -> f64 {
    let mut times = Vec::new();
    for _ in 0..STARTS {
        let _ = std::fs::remove_dir_all(netns.state_dir());
        let (began, _daemon) = (Instant::now(), Daemon::on(netns).at_usual_priority().spawn());
        while !matches!(netns.http(HTTP_PORT, "/readyz"), Ok((200, _))) {
            assert!(began.elapsed() < Duration::from_secs(120), "nfmend did not get ready");
            sleep((began.elapsed() / 20).max(Duration::from_millis(2)));
        }
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    median(&times)
}
