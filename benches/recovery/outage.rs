//! Rounds of damage under live traffic.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::costs;
use crate::floor::Rival;
use crate::options::{Contender, Damage, Options};
use crate::results::Outage;
use crate::support::probe::Traffic;
use crate::support::*;

const RATE: u32 = 1000;
const LONG_LIVED: usize = 10;
const MIN_ROUNDS: usize = 3;
const MIN_REST: Duration = Duration::from_millis(100);
/// After so many rounds in a row, a long rest keeps nfmend from taking them for a fight.
const STREAK: usize = 25;
const TRUCE: Duration = Duration::from_millis(5500);
const MAX_REPAIR: Duration = Duration::from_secs(300);

pub fn measure(
    cluster: &Cluster,
    contender: Contender,
    damage: Damage,
    mut rival: Option<Rival>,
    daemon: Option<&Daemon>,
    options: &Options,
) -> Outage {
    let script = damage.script(cluster.mode());
    // nfmend waits for a writer that keeps working. A shell at its prompt does not.
    let mut prompt = cluster.resident("sh");
    let probe = Probe::start(&cluster.client, V4.node_port(NODE_PORT), RATE, LONG_LIVED);
    let ipv6 = contender
        .keeps_standby_up(cluster.mode())
        .then(|| Probe::start(&cluster.client, V6.node_port(NODE_PORT), RATE / 5, 2));
    let earlier = daemon.map_or(0, |daemon| daemon.incidents().len());
    let used = daemon.map(|daemon| daemon.cpu_time());
    let (began, mut starts, mut capped) = (Instant::now(), Vec::new(), false);
    let rounds = if contender == Contender::Alone { 1 } else { options.rounds.into() };

    while starts.len() < rounds && (starts.len() < MIN_ROUNDS || began.elapsed() < options.budget) {
        let repairs = daemon.map(repairs);
        rival.iter().for_each(Rival::forget_events);
        let start = Instant::now();
        starts.push(start);
        thread::scope(|scope| {
            if let Some(rival) = rival.as_mut().filter(|_| contender != Contender::Alone) {
                scope.spawn(|| rival.repair_on_event());
                // Lets that thread get as far as waiting.
                sleep(Duration::from_millis(2));
            }
            prompt.sh(script);
        });
        if contender == Contender::Alone {
            capped = !flows_again(&probe, options.cap);
        } else {
            assert!(flows_again(&probe, MAX_REPAIR), "traffic did not come back");
        }
        if let (Some(daemon), Some(before)) = (daemon, repairs) {
            // Behind the standby, traffic says nothing of the repair.
            wait::within(MAX_REPAIR.as_secs_f64(), "the repair", || {
                let in_sync = daemon.metrics().values("nfmend_in_sync", &[]);
                let done = self::repairs(daemon) > before && !in_sync.contains(&0.0);
                done.then_some(()).ok_or_else(String::new)
            });
            if !contender.keeps_standby_up(cluster.mode()) {
                // A standby that is still up would hide the next round's outage.
                wait::within(MAX_REPAIR.as_secs_f64(), "the standby to be lowered", || {
                    let standby = &daemon.status()["standby"];
                    (standby["state"] != "active").then_some(()).ok_or_else(|| standby.to_string())
                });
            }
        }
        if daemon.is_some() && starts.len() % STREAK == 0 {
            sleep(TRUCE);
        } else if !capped {
            sleep(MIN_REST.max(start.elapsed() / 4));
        }
    }

    let (traffic, ipv6) = (probe.stop(), ipv6.map(Probe::stop));
    if let Some(rival) = rival.as_mut().filter(|_| capped) {
        rival.repair();
    }
    let cpu_ms = daemon.zip(used).map(|(daemon, used)| {
        costs::wait_until_quiet(daemon);
        rounded((daemon.cpu_time() - used).as_secs_f64() / starts.len() as f64)
    });
    let incidents = daemon.map_or(Vec::new(), |daemon| daemon.incidents().split_off(earlier));
    let millis = |field: &str| -> Vec<f64> {
        incidents.iter().filter_map(|incident| Some(rounded(incident[field].as_f64()?))).collect()
    };
    let both = || [Some(&traffic), ipv6.as_ref()].into_iter().flatten();
    Outage {
        contender,
        damage,
        capped,
        outage_ms: per_round(&traffic, &starts),
        connections: both().map(|traffic| traffic.attempts.len()).sum(),
        failed: both().map(Traffic::failed).sum(),
        broken: both().map(|traffic| traffic.broken).sum(),
        reported_ms: millis("recovery_seconds"),
        reported_outage_ms: millis("outage_seconds"),
        carried: incidents.iter().filter(|incident| incident["standby"] == true).count(),
        planning_ms: millis("planning_seconds"),
        cpu_ms,
    }
}

fn repairs(daemon: &Daemon) -> f64 {
    daemon.metric("nfmend_recovery_seconds_count", &[])
}

/// Watches only the probe, and gently, to leave the processors to the repair.
fn flows_again(probe: &Probe, limit: Duration) -> bool {
    let start = Instant::now();
    while start.elapsed() < limit {
        let recent = Instant::now();
        sleep(Duration::from_millis(80));
        if probe.since(recent).recovered() {
            return true;
        }
    }
    false
}

fn per_round(traffic: &Traffic, starts: &[Instant]) -> Vec<f64> {
    let index = |start: &Instant| traffic.attempts.partition_point(|attempt| attempt.at < *start);
    let bounds: Vec<_> = starts.iter().map(index).chain([traffic.attempts.len()]).collect();
    let outage = |round: &[usize]| {
        let attempts = traffic.attempts[round[0]..round[1]].to_vec();
        rounded(Traffic { attempts, ..*traffic }.outage().as_secs_f64())
    };
    bounds.windows(2).map(outage).collect()
}

/// Seconds as milliseconds, to the microsecond.
fn rounded(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e3
}
