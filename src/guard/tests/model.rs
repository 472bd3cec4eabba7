//! Seeded interleavings of kube-proxy's writes, restarts and exits, damage, scripts, neighbours,
//! lost events, crashes, pauses, reloads, the API and repairs.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;

use super::digest::Digest;
use super::kernel::{Kernel, texts};
use super::promises::served;
use super::proxy::{Mode, Services, chain};
use super::watcher::Watcher;
use super::world::World;
use crate::config::Settings;
use crate::model::incident::Outcome;
use crate::model::key::Kind;
use crate::model::owner::{Claim, Owner};

/// For the debug build. CI and `scripts/model` make many more.
const RUNS: u64 = 900;
const MAX_STORIES: usize = 5;
const MODES: [Mode; 3] = [Mode::Iptables, Mode::Legacy, Mode::Nftables];

fn churn(world: &mut World, rng: &mut Rng) {
    let (services, service, pod) = (&mut world.services, rng.u8(1..3), rng.u8(..2));
    if rng.u8(..4) == 0 {
        services.remove(&service);
    } else if !services.entry(service).or_default().remove(&pod) {
        services.entry(service).or_default().insert(pod);
    }
    world.changed_at = world.now;
}

fn damage(kernel: &mut Kernel, rng: &mut Rng) -> String {
    let keys = kernel.rules.keys().filter(|it| it.kind != Kind::Table && it.name != *"KUBE-SVC-X");
    let mut keys: Vec<_> = keys.cloned().collect();
    keys.sort();
    let Some(key) = rng.choice(&keys).cloned() else { return "nothing".into() };
    let (length, kind) = (kernel.rules[&key].items.len(), rng.u8(..9));
    let place = rng.usize(..length.max(1));
    match kind {
        0 | 1 => kernel.flush(&key.scope.table.to_string()),
        2 => kernel.clear(),
        3 => kernel.refill(&key, &[]),
        4 if length > 0 => kernel.edit(&key, |object| drop(object.items.remove(place))),
        5 => kernel.insert(&key, place, &format!("x{}", rng.u8(..10))),
        6 if length > 0 => {
            let moved = texts(kernel.rules.get(&key))[place].to_owned();
            kernel.edit(&key, |object| drop(object.items.remove(place)));
            kernel.insert(&key, length, &moved);
        }
        7 if !kernel.rules[&key].is_base_chain => drop(kernel.rules.remove(&key)),
        _ if kernel.rules[&key].is_base_chain => {
            kernel.edit(&key, |object| object.attrs = b"drop"[..].into())
        }
        _ => kernel.insert(&chain("filter", "FORWARD"), place, "x blocked"),
    }
    format!("kind {kind} at {place} of {key}")
}

/// Another program makes, edits or deletes a chain whose name is like one of kube-proxy's.
fn neighbour(kernel: &mut Kernel, rng: &mut Rng) {
    let key = chain("filter", "KUBE-SVC-X");
    match rng.u8(..3) {
        0 => drop(kernel.rules.remove(&key)),
        1 => kernel.refill(&key, &[]),
        _ => kernel.insert(&key, 0, "x neighbour"),
    }
}

/// kube-proxy's objects and jumps, without other people's rules in shared chains.
fn guarded(kernel: &Kernel) -> BTreeMap<String, Vec<&str>> {
    let mut found = BTreeMap::new();
    for (key, object) in &kernel.rules {
        let mut rules = texts(Some(object));
        let is_shared = object.is_base_chain && key.scope.table != *"kube-proxy";
        rules.retain(|rule| !is_shared || !rule.starts_with('x'));
        // kube-proxy deletes an unused, empty chain at its next sync.
        let is_idle =
            rules.is_empty() && (is_shared || key.name.to_string().contains(char::is_numeric));
        if key.kind != Kind::Table && key.name != *"KUBE-SVC-X" && !is_idle {
            found.insert(key.to_string(), rules);
        }
    }
    found
}

/// What may happen in one run.
#[derive(Debug)]
struct Setting {
    is_harmed: bool,
    has_gaps: bool,
    has_api: bool,
    has_exits: bool,
}

struct Run<'a> {
    rng: Rng,
    setting: Setting,
    world: World,
    watcher: Watcher,
    is_down: bool,
    /// kube-proxy was gone, or nfmend read nothing for seconds, so odd jumps may have been followed.
    was_unattended: bool,
    story: &'a mut Vec<String>,
}

impl Run<'_> {
    /// A step by anyone but nfmend.
    fn world_step(&mut self) -> Option<String> {
        let Self { rng, setting, world, .. } = self;
        let step = match rng.u8(..20) {
            0..=3 => {
                churn(world, rng);
                world.proxy_step();
                format!("churn to {:?}", world.services)
            }
            4..=8 => {
                world.proxy_step();
                format!("kube-proxy, leaving {:?}", world.sync.as_ref().map(|(_, writes)| writes))
            }
            9 => {
                world.is_full_sync_due = true;
                "a full sync is due".into()
            }
            10..=13 if setting.is_harmed => {
                let mut what = String::new();
                world.tamper(|kernel| what = damage(kernel, rng));
                format!("damage: {what}")
            }
            14 | 15 if world.script.is_some() => format!("-X: {}", world.end_script()),
            14 if setting.is_harmed => {
                let tables = if world.mode == Mode::Nftables {
                    ["kube-proxy"; 2]
                } else {
                    ["filter", "nat"]
                };
                let table = tables[rng.usize(..2)];
                world.begin_script(table);
                self.watcher.knows_script = false;
                format!("a script flushes {table}")
            }
            16 => {
                world.write_as("neighbour", |kernel| neighbour(kernel, rng));
                "a neighbour writes".into()
            }
            17 if setting.has_exits => {
                world.stop_proxy();
                self.was_unattended = setting.is_harmed;
                "kube-proxy exits".into()
            }
            18 if setting.has_exits => {
                world.start_proxy();
                "kube-proxy starts".into()
            }
            19 => {
                let wait = [250, 1100, 4000, 301_000][rng.usize(..4)];
                // kube-proxy does not stall for seconds within a sync, nor without damage between two.
                while wait > 2000 && world.sync.is_some() {
                    world.proxy_step();
                }
                if !setting.is_harmed {
                    world.sync_now();
                }
                self.was_unattended |= wait > 5000 && !world.commits.is_empty();
                world.now += Duration::from_millis(wait);
                format!("{wait} ms pass")
            }
            _ => return None,
        };
        Some(step)
    }

    fn daemon_step(&mut self) -> Option<String> {
        let Self { rng, setting, world, watcher, is_down, .. } = self;
        let step = match rng.u8(..16) {
            0..=4 if *is_down => {
                *is_down = false;
                watcher.restart(world);
                "restart".into()
            }
            _ if *is_down => return None,
            0 if setting.has_gaps => {
                *is_down = true;
                "kill -9".into()
            }
            1 if setting.has_gaps => {
                watcher.reread(world);
                "events lost".into()
            }
            2 | 3 => {
                while watcher.read_one(world) {}
                watcher.save();
                "read and save".into()
            }
            4 | 5 => format!("read: {}", watcher.read_one(world)),
            6 => format!("plan: {}", watcher.plan(world)),
            7 | 8 => {
                watcher.apply(world);
                "apply".into()
            }
            9 => {
                let is_paused = rng.bool();
                watcher.pause(is_paused, world);
                format!("paused: {is_paused}")
            }
            10 => {
                let site = Owner {
                    name: "site".into(),
                    claims: vec![Claim::chains("SITE")],
                    ..Owner::default()
                };
                let owners = if rng.bool() { vec![site] } else { Vec::new() };
                watcher.reload(&Settings { owners, ..Settings::default() }, world);
                "reload".into()
            }
            11 | 12 if setting.has_api => {
                watcher.ask_api(world);
                watcher.examine(world);
                "the API answers".into()
            }
            _ => {
                watcher.settle(world);
                "work".into()
            }
        };
        Some(step)
    }

    /// Lets everyone catch up, over long enough for every timer of the guard.
    fn calm_down(&mut self, honours_resyncs: bool) {
        let Self { world, watcher, .. } = self;
        for wait in [0, 4, 20, 250] {
            world.now += Duration::from_secs(wait);
            let resyncs = watcher.resyncs;
            watcher.ask_api(world);
            watcher.settle(world);
            world.is_full_sync_due |= honours_resyncs && watcher.resyncs > resyncs;
            for _ in 0..30 {
                if world.is_proxy_behind() {
                    world.proxy_step();
                    watcher.work(world);
                }
            }
            watcher.ask_api(world);
            watcher.examine(world);
            watcher.settle(world);
        }
    }

    /// Every run ends converged, or reported with a resync requested, which then converges. The
    /// one exception is stated in the manual: an unnamed write that kube-proxy could have made is
    /// followed. The API then restores the traffic or reports it, and the next full sync the rules.
    fn check_outcome(&mut self) {
        let fresh = World::new(self.world.mode, self.world.services.clone()).kernel;
        if !self.setting.is_harmed {
            let reports = &self.watcher.reports;
            assert!(reports.is_empty(), "false drift: {reports:?}");
            assert_eq!(self.watcher.requests, 0, "a needless resync");
        }
        if self.watcher.guard.has_drift() {
            let is_reported = self.watcher.reports.iter().any(|it| it.outcome != Outcome::Repaired);
            assert!(is_reported && self.watcher.resyncs > 0, "silent drift");
        }
        let may_have_followed = self.setting.is_harmed && self.watcher.was_blind;
        if self.watcher.resyncs > 0 {
            self.story.push("kube-proxy resyncs".into());
            self.world.is_full_sync_due = true;
            self.calm_down(true);
        }
        assert_eq!(self.watcher.guard.drift_snapshot().keys(), [], "lasting drift");
        // With no sign of damage on this node, a mismatch with the API is only reported.
        if self.setting.has_api && !(may_have_followed && self.watcher.mismatches.is_broken()) {
            assert_eq!(served(&self.world.kernel.rules), served(&fresh.rules), "wrong traffic");
        }
        if may_have_followed {
            self.story.push("the hourly sync".into());
            self.world.is_full_sync_due = true;
            self.calm_down(true);
        }
        let [mut found, mut wanted] = [&self.world.kernel, &fresh].map(guarded);
        // kube-proxy never looks at the order of its jumps, nor for a second copy of one.
        if may_have_followed || self.was_unattended {
            for all in [&mut found, &mut wanted] {
                for name in ["chain ip filter FORWARD", "chain ip nat PREROUTING"] {
                    let Some(jumps) = all.get_mut(name) else { continue };
                    jumps.sort();
                    jumps.dedup();
                }
            }
        }
        assert_eq!(found, wanted, "not a fresh kube-proxy's rules");
    }
}

/// Returns nfmend as the run leaves it.
fn run(seed: u64, start: &World, digest: Option<Digest>, story: &mut Vec<String>) -> Watcher {
    let (mut rng, mut world) = (Rng::with_seed(seed), start.clone());
    let setting = Setting {
        is_harmed: rng.u8(..6) > 0,
        has_gaps: rng.bool(),
        has_api: rng.bool(),
        has_exits: rng.u8(..4) == 0,
    };
    let mut watcher = Watcher::start(&mut world, &Settings::default(), setting.has_api);
    watcher.digest = digest;
    world.names_writers = rng.u8(..4) > 0;
    story.push(format!(
        "seed {seed}, {:?}, named: {}, {setting:?}",
        world.mode, world.names_writers
    ));
    let mut run =
        Run { rng, setting, world, watcher, is_down: false, was_unattended: false, story };
    for _ in 0..run.rng.usize(4..28) {
        let step = if run.rng.bool() { run.world_step() } else { run.daemon_step() };
        run.story.extend(step);
    }
    run.story.push("the end".into());
    run.world.end_script();
    run.world.start_proxy();
    if !run.setting.is_harmed {
        run.world.sync_now();
    }
    if run.is_down {
        run.watcher.restart(&mut run.world);
    }
    run.watcher.pause(false, &run.world);
    run.calm_down(false);
    run.check_outcome();
    run.story.push(format!("{} commits", run.world.kernel.generation));
    run.story.extend(run.watcher.reports.iter().map(|it| format!("{} {:?}", it.outcome, it.keys)));
    run.watcher
}

fn starts() -> [World; 3] {
    let services = Services::from([(0, [0].into()), (1, [0, 1].into()), (2, [].into())]);
    MODES.map(|mode| World::new(mode, services.clone()))
}

/// The stories of the seeds that fail, and the number of writes that the API had undone.
fn failures(seeds: impl Iterator<Item = u64>) -> (Vec<Vec<String>>, usize) {
    let (starts, mut stories, mut reverts) = (starts(), Vec::new(), 0);
    for seed in seeds {
        let (start, mut story) = (&starts[seed as usize % MODES.len()], Vec::new());
        match catch_unwind(AssertUnwindSafe(|| run(seed, start, None, &mut story))) {
            Ok(watcher) => reverts += watcher.reverts,
            Err(panic) => {
                story.extend(panic.downcast_ref::<String>().cloned());
                story.extend(panic.downcast_ref::<&str>().map(|text| text.to_string()));
                stories.push(story);
            }
        }
        if stories.len() == MAX_STORIES {
            break;
        }
    }
    (stories, reverts)
}

fn runs() -> u64 {
    std::env::var("NFMEND_MODEL_RUNS").map_or(RUNS, |runs| runs.parse().expect("a number"))
}

#[test]
fn no_interleaving_breaks_a_promise_and_every_run_converges() {
    let runs = runs();
    let odd = std::thread::spawn(move || failures((1..runs).step_by(2)));
    let (mut stories, reverts) = failures((0..runs).step_by(2));
    stories.extend(odd.join().unwrap().0);
    stories.sort_by_key(Vec::len);
    let shortest: Vec<_> = stories.iter().map(|story| story.join("; ")).collect();
    assert!(
        stories.is_empty(),
        "{} runs failed, such as:\n{}",
        stories.len(),
        shortest.join("\n\n")
    );
    assert!(reverts > 0, "the API never had a write undone");
}

fn digest_of(seed: u64, starts: &[World; 3]) -> u64 {
    let start = &starts[seed as usize % MODES.len()];
    run(seed, start, Some(Digest::default()), &mut Vec::new()).digest.unwrap().0
}

/// With `NFMEND_MODEL_DIGESTS=FILE`, it writes a line for each seed, to compare two commits by.
#[test]
fn a_seed_fixes_the_whole_run() {
    let starts = starts();
    for seed in 0..50 {
        assert_eq!(digest_of(seed, &starts), digest_of(seed, &starts), "seed {seed}");
    }
    if let Ok(file) = std::env::var("NFMEND_MODEL_DIGESTS") {
        let lines = (0..runs()).map(|seed| format!("{seed} {:016x}\n", digest_of(seed, &starts)));
        std::fs::write(file, lines.collect::<String>()).unwrap();
    }
}
