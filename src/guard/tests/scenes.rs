//! Single situations, with the exact outcome.

use std::time::Duration;

use super::kernel::texts;
use super::proxy::{Mode, Services, chain};
use super::world::{Watcher, World, program};
use crate::config::Settings;
use crate::model::incident::{DriftKind, Outcome};
use crate::model::key::Kind;
use crate::model::owner::{Claim, Owner, Presence};

fn node(settings: &Settings) -> (World, Watcher) {
    let mut world =
        World::new(Mode::Iptables, Services::from([(0, [0, 1].into()), (1, [].into())]));
    let watcher = Watcher::start(&mut world, settings);
    (world, watcher)
}

fn flush(world: &mut World, table: &str) {
    let keys: Vec<_> = world
        .kernel
        .rules
        .keys()
        .filter(|key| key.scope.table == *table && key.kind == Kind::Chain)
        .cloned()
        .collect();
    world.tamper(|kernel| keys.iter().for_each(|key| kernel.refill(key, &[])));
}

fn rules<'a>(world: &'a World, table: &str, name: &str) -> Vec<&'a str> {
    texts(world.kernel.rules.get(&chain(table, name)))
}

fn outcomes(watcher: &Watcher) -> Vec<Outcome> {
    watcher.verdicts.iter().map(|verdict| verdict.outcome).collect()
}

#[test]
fn a_sync_that_leaves_a_flushed_chain_empty_is_followed_though_it_shows_no_event() {
    let (mut world, mut watcher) = node(&Settings::default());
    flush(&mut world, "filter");
    world.services.insert(1, [0].into());
    world.sync_now();
    watcher.work(&mut world);
    assert_eq!(rules(&world, "filter", "KUBE-SERVICES"), [""; 0]);
    assert_eq!(rules(&world, "filter", "FORWARD"), [">KUBE-FORWARD", ">KUBE-SERVICES"]);
}

#[test]
fn damage_while_down_is_repaired_if_kube_proxy_provably_did_not_write() {
    let (mut world, mut watcher) = node(&Settings::default());
    flush(&mut world, "nat");
    world.tamper(|kernel| kernel.insert(&chain("mangle", "OTHER"), 0, "x"));
    watcher.restart(&mut world);
    watcher.work(&mut world);
    assert_eq!(outcomes(&watcher), [Outcome::Repaired]);
}

#[test]
fn damage_after_an_unseen_sync_waits_for_the_api() {
    let (mut world, mut watcher) = node(&Settings::default());
    world.services.insert(0, [1].into());
    world.sync_now();
    flush(&mut world, "nat");
    watcher.restart(&mut world);
    watcher.work(&mut world);
    assert_eq!(rules(&world, "nat", "KUBE-SVC-0"), [""; 0]);
    assert!(watcher.guard.needs_resync(world.now));

    watcher.vet(&world);
    watcher.work(&mut world);
    assert_eq!(rules(&world, "nat", "KUBE-SVC-0"), [">KUBE-SEP-01"]);
    assert_eq!(outcomes(&watcher), [Outcome::Reported, Outcome::Repaired]);
}

#[test]
fn a_drill_is_no_fight_but_an_endless_flush_is_and_other_objects_stay_guarded() {
    let (mut world, mut watcher) = node(&Settings::default());
    for round in 1..=130 {
        flush(&mut world, "nat");
        watcher.work(&mut world);
        assert_eq!(watcher.fights.is_empty(), round < 120, "round {round}");
    }
    assert_eq!(
        (watcher.fights.as_slice(), watcher.verdicts.len()),
        (&["script".to_owned()][..], 120)
    );
    flush(&mut world, "filter");
    watcher.work(&mut world);
    assert_eq!(
        (rules(&world, "filter", "FORWARD").len(), rules(&world, "nat", "PREROUTING").len()),
        (2, 0)
    );

    world.now += Duration::from_secs(1);
    watcher.work(&mut world);
    assert_eq!(watcher.guard.drifted(), []);
}

#[test]
fn a_long_absence_stands_it_down_and_nothing_old_is_replayed_on_the_return() {
    let (mut world, mut watcher) = node(&Settings::default());
    watcher.guard.set_presence(&[Presence::Gone; 2], world.now);
    flush(&mut world, "nat");
    watcher.work(&mut world);
    world.now += Duration::from_secs(300);
    flush(&mut world, "nat");
    watcher.work(&mut world);
    watcher.guard.set_presence(&[Presence::Running { since: world.now }; 2], world.now);
    watcher.work(&mut world);
    assert_eq!(outcomes(&watcher), [Outcome::Repaired, Outcome::Reported, Outcome::Accepted]);
    assert_eq!(rules(&world, "nat", "KUBE-SERVICES"), [""; 0]);
}

#[test]
fn a_drop_policy_is_reported_and_left() {
    let (mut world, mut watcher) = node(&Settings::default());
    world.tamper(|kernel| {
        kernel.edit(&chain("filter", "FORWARD"), |chain| chain.attrs = b"drop"[..].into())
    });
    let generation = world.kernel.generation;
    watcher.work(&mut world);
    assert_eq!(
        (watcher.verdicts[0].drift[0].kind, world.kernel.generation),
        (DriftKind::Obstructed, generation)
    );
}

#[test]
fn forgotten_rules_are_not_restored_and_leave_the_kernel() {
    let owner = Owner {
        name: "pods".into(),
        writers: vec!["plugin".into()],
        claims: vec![Claim::chains("POD-*")],
        ..Owner::default()
    };
    let (mut world, mut watcher) = node(&Settings { owners: vec![owner], ..Settings::default() });
    let add = |kernel: &mut super::kernel::Kernel| {
        kernel.insert(&chain("nat", "POD-1"), 0, "masquerade");
        kernel.insert(&chain("nat", "PREROUTING"), 9, "pod 1 >POD-1");
        Ok(())
    };
    world.commit(program("plugin"), add).unwrap();
    watcher.work(&mut world);
    watcher.guard.forget("pods", &|_, item| item.body.starts_with(b"pod 1"), world.now);
    watcher.work(&mut world);
    assert_eq!(rules(&world, "nat", "PREROUTING"), [">KUBE-SERVICES"]);
    assert!(
        !world.kernel.rules.contains_key(&chain("nat", "POD-1")) && watcher.verdicts.is_empty()
    );
}

#[test]
fn a_full_sync_right_after_a_repair_of_its_maps_asks_for_another() {
    for (is_full, resyncs) in [(false, 0), (true, 1)] {
        let mut world = World::new(Mode::Nftables, Services::from([(0, [0].into())]));
        let mut watcher = Watcher::start(&mut world, &Settings::default());
        let maps = world.kernel.rules.keys().filter(|key| key.kind == Kind::Set);
        let maps: Vec<_> = maps.cloned().collect();
        world.tamper(|kernel| maps.iter().for_each(|key| kernel.refill(key, &[])));
        watcher.work(&mut world);
        assert_eq!(outcomes(&watcher), [Outcome::Repaired]);

        world.services.insert(0, [1].into());
        world.synced.take_if(|_| is_full);
        world.sync_now();
        // Whatever comes after its first write has seen the repaired maps.
        world.synced = None;
        world.sync_now();
        watcher.work(&mut world);
        assert_eq!(watcher.resyncs, resyncs);
    }
}
