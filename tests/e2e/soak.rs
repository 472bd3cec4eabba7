//! Churn, random damage and `kill -9`, for as long as `NFMEND_SOAK` says.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::scenario::*;
use crate::support::*;

/// Every run has churn, crashes, and a busy neighbour in every other round.
#[derive(Clone, Copy, Debug)]
struct Run {
    mode: Mode,
    in_pid_namespace: bool,
    has_damage: bool,
}

const USUAL: Run = Run { mode: Mode::IptablesNft, in_pid_namespace: false, has_damage: true };

#[test]
fn iptables() {
    soak(USUAL);
}

#[test]
fn nftables() {
    soak(Run { mode: Mode::Nftables, ..USUAL });
}

#[test]
fn legacy() {
    soak(Run { mode: Mode::IptablesLegacy, ..USUAL });
}

#[test]
fn unknown_writers() {
    soak(Run { in_pid_namespace: true, ..USUAL });
}

/// Where nfmend knows least: no events, and no writer's name.
#[test]
fn no_damage_is_no_incident() {
    soak(Run { mode: Mode::IptablesLegacy, in_pid_namespace: true, has_damage: false });
}

/// A bounded population of Services, so that memory has no reason to grow.
struct Churn {
    services: Vec<(Service, bool)>,
    rng: Rng,
    changes: usize,
}

impl Churn {
    fn run(&mut self, cluster: &Cluster) {
        for _ in 0..self.rng.usize(3..12) {
            let index = self.rng.usize(..self.services.len());
            let (service, exists) = &mut self.services[index];
            if !*exists {
                cluster.api.create(service);
                *exists = true;
            } else if self.rng.u8(..4) == 0 {
                cluster.api.remove(service);
                *exists = false;
            } else if self.rng.bool() {
                cluster.api.scale(&service.clone().pods(&[0, 1, 2][self.rng.usize(..4)..]));
            } else {
                let first = self.rng.usize(..1000);
                cluster.api.scale(&service.clone().remote(first..first + self.rng.usize(1..5)));
            }
            self.changes += 1;
            thread::sleep(Duration::from_millis(self.rng.u64(..80)));
        }
    }
}

fn soak(run: Run) {
    let mode = run.mode;
    let variable = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let length = humantime::parse_duration(&variable("NFMEND_SOAK", "8s"));
    let length = length.expect("the soak's length must be a duration, such as 10m");
    let seed = variable("NFMEND_SOAK_SEED", "1").parse().expect("the seed must be a number");
    println!("{run:?}: soaking for {length:?} with seed {seed}");

    let mut rng = Rng::with_seed(seed);
    let services = Service::shapes().into_iter().chain((0..8).map(|i| Service::filler(i, 2)));
    let services = services.map(|service| (service, false)).collect();
    let mut churn = Churn { services, rng: rng.fork(), changes: 0 };
    let mut scripts: Vec<_> = damage::single(mode).into_iter().map(|one| one.script).collect();
    scripts.extend([mode.flush(), damage::wipe(mode)].map(String::from));
    if mode != Mode::IptablesLegacy {
        scripts.push("nft flush ruleset".into());
    }

    let mut cluster = brisk_cluster(mode);
    let mut launch = able_to_resync(&cluster).api(&cluster);
    if run.in_pid_namespace {
        launch = launch.in_pid_namespace();
    }
    let mut daemon = launch.start();
    let (began, mut memory) = (Instant::now(), Vec::new());
    let (mut rounds, mut damages, mut crashes, mut restarts) = (0, 0, 0, 0);
    while began.elapsed() < length || memory.len() < 2 {
        rounds += 1;
        let mut chosen = Vec::new();
        // Crashes stop halfway, so that one process lives long enough to show a leak.
        let early = began.elapsed() < length / 2;
        let crash = early && (crashes == 0 || rng.u8(..3) == 0);
        let neighbour = (rounds % 2 == 0).then(|| busy_neighbour(&cluster, mode));
        daemon = thread::scope(|scope| {
            scope.spawn(|| churn.run(&cluster));
            let mut survivor = Some(daemon);
            if crash {
                thread::sleep(Duration::from_millis(rng.u64(..200)));
                survivor.take().into_iter().for_each(Daemon::crash);
                crashes += 1;
            }
            for _ in 0..if run.has_damage { rng.usize(1..4) } else { 0 } {
                thread::sleep(Duration::from_millis(rng.u64(..200)));
                let script = &scripts[rng.usize(..scripts.len())];
                // It fails if earlier damage took its target.
                damages += usize::from(cluster.try_sh(script).success());
                chosen.push(script);
            }
            survivor.unwrap_or_else(|| launch.start())
        });
        let round = format!("round {rounds}, crash {crash}, {chosen:?}");
        let asked = converge(&mut cluster, &round);
        if asked > 0 {
            let log = daemon.log();
            println!(
                "{round}: {}",
                log.lines().rfind(|it| it.contains("must resync")).unwrap_or("")
            );
        }
        restarts += asked;
        cluster.settle();
        daemon.wait_in_sync();

        let drift = daemon.metric("nfmend_drift_total", &[]);
        churn.run(&cluster);
        cluster.settle();
        drop(neighbour);
        daemon.wait_in_sync();
        holds_for(0.5, &format!("no false drift in round {rounds}"), || {
            daemon.metric("nfmend_drift_total", &[]) == drift
        });
        if !early {
            memory.push(daemon.rss_bytes() as f64 / 1e6);
        }
    }
    cluster.wait_for_fresh_rules("the end of the soak");
    if run.has_damage {
        assert!(damages > 0, "no damage took effect");
    } else {
        assert_no_drift(&daemon);
    }
    let incidents = daemon.incidents();
    assert!(!incidents.iter().any(|incident| incident["writer"] == "kube-proxy"));

    let (settled, last) = (memory[memory.len() / 4], memory[memory.len() - 1]);
    println!(
        "{run:?}: {rounds} rounds, {} Service changes, {damages} damages, {crashes} crashes, {} \
         incidents, {restarts} resync commands, no false drift, RSS {settled:.1} to {last:.1} MB",
        churn.changes,
        incidents.len()
    );
    assert!(last <= settled * 1.1 + 1.0, "memory grew: {memory:.1?}");
}
