//! Seeded interleavings of kube-proxy's writes, damage, lost events, crashes and repairs.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;

use super::kernel::{Kernel, texts};
use super::proxy::{Mode, Services, chain};
use super::world::{Watcher, World};
use crate::config::Settings;
use crate::model::key::{Key, Kind};

const RUNS: u64 = 100_000;

fn churn(services: &mut Services, rng: &mut Rng) {
    let (service, pod) = (rng.u8(1..3), rng.u8(..2));
    if rng.u8(..4) == 0 {
        services.remove(&service);
    } else if !services.entry(service).or_default().remove(&pod) {
        services.entry(service).or_default().insert(pod);
    }
}

fn damage(kernel: &mut Kernel, rng: &mut Rng) -> String {
    let mut keys: Vec<_> =
        kernel.rules.keys().filter(|key| key.kind != Kind::Table).cloned().collect();
    keys.sort();
    let Some(key) = rng.choice(&keys).cloned() else { return "nothing".into() };
    let (length, kind) = (kernel.rules[&key].items.len(), rng.u8(..10));
    let place = rng.usize(..length.max(1));
    let in_table = |other: &&Key| other.scope == key.scope && other.kind == Kind::Chain;
    match kind {
        0 | 1 => keys.iter().filter(in_table).for_each(|key| kernel.refill(key, &[])),
        2 => kernel.rules.clear(),
        3 => kernel.refill(&key, &[]),
        4 => kernel.edit(&key, |object| {
            object.items = [&object.items[..place], &object.items[length.min(place + 1)..]].concat()
        }),
        5 => kernel.insert(&key, place, &format!("x{}", rng.u8(..10))),
        6 if length > 0 => {
            let moved = texts(kernel.rules.get(&key))[place].to_owned();
            kernel.edit(&key, |object| drop(object.items.remove(place)));
            kernel.insert(&key, length, &moved);
        }
        7 => drop(kernel.rules.remove(&key)),
        8 => kernel.insert(&key.scope.key(Kind::Chain, "KUBE-SVC-9"), 0, "x9"),
        _ if kernel.rules[&key].entry => {
            kernel.edit(&key, |object| object.attrs = b"drop"[..].into())
        }
        _ => kernel.insert(&chain("filter", "FORWARD"), place, "x blocked"),
    }
    format!("kind {kind} at {place} of {key}")
}

/// kube-proxy's objects and jumps, without other people's rules in shared chains.
fn guarded(kernel: &Kernel) -> BTreeMap<String, Vec<&str>> {
    let rules =
        kernel.rules.iter().filter(|(key, _)| key.kind != Kind::Table).map(|(key, object)| {
            let is_shared = object.entry && key.scope.table != *"kube-proxy";
            (
                key,
                texts(Some(object))
                    .into_iter()
                    .filter(|rule| !(is_shared && rule.starts_with('x')))
                    .collect::<Vec<_>>(),
            )
        });
    let rules = rules.filter(|(key, rules)| !rules.is_empty() || key.name != *"FORWARD");
    rules.map(|(key, rules)| (key.to_string(), rules)).collect()
}

fn run(seed: u64, start: &World, story: &mut Vec<String>) {
    let (rng, world) = (&mut Rng::with_seed(seed), &mut start.clone());
    let mut watcher = Watcher::start(world, &Settings::default());
    let (is_harmed, has_gaps, has_api) = (rng.u8(..10) > 0, rng.bool(), rng.u8(..3) == 0);
    world.names_writers = !has_gaps || rng.u8(..3) > 0;
    let mut is_down = false;
    story.push(format!("seed {seed}, {:?}, writers named: {}", world.mode, world.names_writers));
    for _ in 0..rng.usize(4..24) {
        let step = match rng.u8(..24) {
            0..=2 => {
                churn(&mut world.services, rng);
                world.proxy_step();
                format!("churn to {:?}", world.services)
            }
            3..=6 => {
                world.proxy_step();
                format!("kube-proxy, leaving {:?}", world.sync.as_ref().map(|(_, writes)| writes))
            }
            7 if world.sync.is_none() => {
                world.synced = None;
                "a full sync is due".into()
            }
            8..=11 if is_harmed => {
                let mut what = String::new();
                world.tamper(|kernel| what = damage(kernel, rng));
                format!("damage: {what}")
            }
            12 if has_gaps => {
                is_down = true;
                "kill -9".into()
            }
            13..=15 if is_down => {
                is_down = false;
                watcher.restart(world);
                "restart".into()
            }
            _ if is_down => continue,
            13 if has_gaps => {
                watcher.reread(world);
                "events lost".into()
            }
            14 | 15 => {
                watcher.save();
                "save".into()
            }
            16 | 17 => format!("read: {}", watcher.read_one(world)),
            18 => format!("plan: {}", watcher.plan(world)),
            19 | 20 => {
                watcher.apply(world);
                "apply".into()
            }
            21 => {
                let is_paused = rng.bool();
                watcher.pause(is_paused);
                format!("paused: {is_paused}")
            }
            22 if has_api && has_gaps => {
                watcher.pause(false);
                watcher.vet(world);
                watcher.work(world);
                "the API answers".into()
            }
            _ => {
                watcher.work(world);
                "work".into()
            }
        };
        story.push(step);
    }

    if is_down {
        watcher.restart(world);
    }
    watcher.pause(false);
    for wait in [0, 20, 20] {
        world.now += Duration::from_secs(wait);
        watcher.work(world);
        world.sync_now();
        watcher.work(world);
    }
    if !is_harmed {
        assert!(watcher.verdicts.is_empty(), "false drift: {:?}", watcher.verdicts);
    }
    if !has_gaps || !is_harmed {
        let fresh = World::new(world.mode, world.services.clone());
        let (found, wanted) = (guarded(&world.kernel), guarded(&fresh.kernel));
        for name in found.keys().chain(wanted.keys()) {
            assert_eq!(found.get(name), wanted.get(name), "{name} is not a fresh kube-proxy's");
        }
        assert_eq!(watcher.guard.drifted(), []);
    }
}

/// What went wrong and how, for each seed that fails.
fn failures(mode: Mode, seeds: impl Iterator<Item = u64>) -> Vec<Vec<String>> {
    let services = Services::from([(0, [0].into()), (1, [0, 1].into()), (2, [].into())]);
    let start = World::new(mode, services);
    let failure = |seed| {
        let mut story = Vec::new();
        let panic = catch_unwind(AssertUnwindSafe(|| run(seed, &start, &mut story))).err()?;
        story.extend(panic.downcast_ref::<String>().cloned());
        Some(story)
    };
    seeds.filter_map(failure).take(200).collect()
}

#[test]
fn no_interleaving_restores_what_is_stale_loses_a_write_or_touches_a_foreign_rule() {
    let runs =
        std::env::var("NFMEND_MODEL_RUNS").map_or(RUNS, |runs| runs.parse().expect("a number"));
    let odd = std::thread::spawn(move || failures(Mode::Nftables, (1..runs).step_by(2)));
    let mut stories = failures(Mode::Iptables, (0..runs).step_by(2));
    stories.extend(odd.join().unwrap());
    stories.sort_by_key(Vec::len);
    let shortest: Vec<_> = stories.iter().take(12).map(|story| story.join("; ")).collect();
    assert!(
        stories.is_empty(),
        "{} runs failed, such as:\n{}",
        stories.len(),
        shortest.join("\n\n")
    );
}
