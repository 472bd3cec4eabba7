//! Churn, random damage and `kill -9`, for as long as `NFMEND_SOAK` says.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::scenario::*;
use crate::support::*;

in_both_modes!(churn_damage_and_crashes);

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

fn churn_damage_and_crashes(mode: Mode) {
    let variable = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let length = humantime::parse_duration(&variable("NFMEND_SOAK", "20s"));
    let length = length.expect("the soak's length must be a duration, such as 10m");
    let seed = variable("NFMEND_SOAK_SEED", "1").parse().expect("the seed must be a number");
    println!("{}: soaking for {length:?} with seed {seed}", mode.backend());

    let mut rng = Rng::with_seed(seed);
    let services = Service::shapes().into_iter().chain((0..8).map(|i| Service::filler(i, 2)));
    let services = services.map(|service| (service, false)).collect();
    let mut churn = Churn { services, rng: rng.fork(), changes: 0 };
    let mut scripts: Vec<_> = damage::single(mode).into_iter().map(|one| one.script).collect();
    scripts.extend([mode.flush(), damage::wipe(mode), "nft flush ruleset"].map(String::from));

    let mut cluster = brisk_cluster(mode);
    let launch = able_to_resync(&cluster).api(&cluster);
    let mut daemon = launch.start();
    let (began, mut memory) = (Instant::now(), Vec::new());
    let (mut rounds, mut damages, mut crashes, mut restarts) = (0, 0, 0, 0);
    while began.elapsed() < length || memory.len() < 2 {
        rounds += 1;
        let mut chosen = Vec::new();
        // Crashes stop halfway, so that one process lives long enough to show a leak.
        let early = began.elapsed() < length / 2;
        let crash = early && (crashes == 0 || rng.u8(..3) == 0);
        thread::scope(|scope| {
            scope.spawn(|| churn.run(&cluster));
            if crash {
                thread::sleep(Duration::from_millis(rng.u64(..200)));
                daemon.stop(Signal::KILL);
            }
            for _ in 0..rng.usize(1..4) {
                thread::sleep(Duration::from_millis(rng.u64(..200)));
                let script = &scripts[rng.usize(..scripts.len())];
                // It fails if earlier damage took its target.
                damages += usize::from(cluster.try_sh(script).success());
                chosen.push(script);
            }
            if crash {
                daemon = launch.start();
                crashes += 1;
            }
        });
        restarts += converge(&mut cluster, &format!("round {rounds}, crash {crash}, {chosen:?}"));
        cluster.settle();
        daemon.wait_in_sync();

        let drift = daemon.metric("nfmend_drift_total", &[]);
        churn.run(&cluster);
        cluster.settle();
        daemon.wait_in_sync();
        assert_eq!(daemon.metric("nfmend_drift_total", &[]), drift, "false drift, round {rounds}");
        if !early {
            memory.push(daemon.rss_bytes() as f64 / 1e6);
        }
    }
    cluster.wait_for_fresh_rules("the end of the soak");
    let incidents = daemon.incidents();
    assert!(!incidents.iter().any(|incident| incident["writer"] == "kube-proxy"));

    let (settled, last) = (memory[memory.len() / 4], memory[memory.len() - 1]);
    println!(
        "{}: {rounds} rounds, {} Service changes, {damages} damages, {crashes} crashes, {} \
         incidents, {restarts} resync commands, no false drift, RSS {settled:.1} to {last:.1} MB",
        mode.backend(),
        churn.changes,
        incidents.len()
    );
    assert!(last <= settled * 1.1 + 1.0, "memory grew: {memory:.1?}");
}
