//! What the Kubernetes API does for a repair, before it and after it.

use std::time::Duration;

use super::kernel::texts;
use super::proxy::{Mode, Services, chain, key};
use super::watcher::Watcher;
use super::world::World;
use crate::config::Settings;
use crate::model::key::Kind;

fn node(mode: Mode) -> (World, Watcher) {
    let services = Services::from([(0, [0, 1].into()), (1, [0].into()), (2, [].into())]);
    let mut world = World::new(mode, services);
    let watcher = Watcher::start(&mut world, &Settings::default(), true);
    (world, watcher)
}

fn rules<'a>(world: &'a World, table: &str, name: &str) -> Vec<&'a str> {
    texts(world.kernel.rules.get(&chain(table, name)))
}

fn elements<'a>(world: &'a World, set: &str) -> Vec<&'a str> {
    let mut elements = texts(world.kernel.rules.get(&key("kube-proxy", Kind::Set, set)));
    elements.sort_unstable();
    elements
}

/// One comparison a second, each with a fresh view.
fn compare_for(seconds: u32, world: &mut World, watcher: &mut Watcher) {
    for _ in 0..seconds {
        world.now += Duration::from_secs(1);
        watcher.ask_api(world);
        watcher.examine(world);
        watcher.settle(world);
    }
}

#[test]
fn syncs_that_are_newer_than_the_view_neither_hold_a_repair_back_nor_are_undone() {
    let (mut world, mut watcher) = node(Mode::Nftables);
    world.services.insert(0, [1].into());
    world.sync_now();
    world.tamper(|kernel| kernel.flush("kube-proxy"));
    watcher.restart(&mut world);
    world.tamper(|kernel| kernel.refill(&key("kube-proxy", Kind::Set, "service-ips"), &[]));
    while watcher.read_one(&mut world) {}
    watcher.ask_api(&world);

    world.services.insert(3, [1].into());
    world.sync_now();
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "kube-proxy", "KUBE-SVC-0"), [">KUBE-SEP-01"]);
    assert_eq!(rules(&world, "kube-proxy", "KUBE-SVC-3"), [">KUBE-SEP-31"]);
    assert_eq!(elements(&world, "service-ips").len(), 3);
}

#[test]
fn an_endpoint_whose_removal_the_damage_failed_is_taken_out_unless_kube_proxy_has_synced() {
    for (has_synced, expected) in [(false, 1), (true, 2)] {
        let (mut world, mut watcher) = node(Mode::Iptables);
        world.tamper(|kernel| kernel.clear());
        watcher.settle(&mut world);
        if has_synced {
            world.services.insert(1, [1].into());
            world.sync_now();
            watcher.settle(&mut world);
        }
        world.services.insert(0, [1].into());
        world.changed_at = world.now;
        compare_for(1, &mut world, &mut watcher);
        assert_eq!(rules(&world, "nat", "KUBE-SVC-0").len(), 2, "kube-proxy gets its time");
        compare_for(3, &mut world, &mut watcher);
        assert_eq!(rules(&world, "nat", "KUBE-SVC-0").len(), expected);
        assert_eq!((watcher.reports.len(), watcher.guard.has_unchecked_repairs()), (1, false));
    }
}

#[test]
fn the_api_changes_no_rule_that_nfmend_has_not_just_restored() {
    let (mut world, mut watcher) = node(Mode::Iptables);
    world.tamper(|kernel| kernel.clear());
    watcher.settle(&mut world);
    compare_for(2, &mut world, &mut watcher);
    world.tamper(|kernel| kernel.refill(&chain("nat", "KUBE-SVC-1"), &[]));
    watcher.settle(&mut world);
    world.services.insert(0, [1].into());
    compare_for(5, &mut world, &mut watcher);
    assert_eq!(rules(&world, "nat", "KUBE-SVC-0").len(), 2);
}

#[test]
fn a_lasting_mismatch_leads_to_one_resync_and_only_if_it_began_with_damage() {
    for (is_damaged_at, resyncs) in [(None, 0), (Some(0), 1), (Some(30), 0)] {
        let (mut world, mut watcher) = node(Mode::Iptables);
        world.services.insert(3, [0].into());
        for second in 0..600 {
            if is_damaged_at == Some(second) {
                world.tamper(|kernel| kernel.flush("nat"));
                watcher.settle(&mut world);
            }
            compare_for(1, &mut world, &mut watcher);
        }
        assert!(watcher.mismatches.is_broken());
        assert_eq!(watcher.resyncs, resyncs, "damaged at {is_damaged_at:?}");
    }
}

#[test]
fn after_an_outage_of_the_api_kube_proxy_gets_the_time_of_its_back_off() {
    let (mut world, mut watcher) = node(Mode::Iptables);
    world.services.insert(3, [0].into());
    watcher.mismatches.note_api_returned(world.now);
    compare_for(60, &mut world, &mut watcher);
    assert!(!watcher.mismatches.is_broken());
    compare_for(6, &mut world, &mut watcher);
    assert!(watcher.mismatches.is_broken());
}

/// kube-proxy has listed the maps while they were empty, so its sync only adds.
fn sync_across_a_repair(world: &mut World, watcher: &mut Watcher) {
    world.tamper(|kernel| kernel.clear());
    watcher.settle(world);
    world.services.insert(2, [0].into());
    world.changed_at = world.now;
    world.write_as("kube-proxy", |kernel| {
        let dispatch = ["@service-ips".into(), "@no-endpoint-services".into()];
        kernel.refill(&chain("kube-proxy", "services"), &dispatch);
    });
    watcher.settle(world);
}

#[test]
fn what_a_full_sync_overlooked_in_the_restored_maps_is_taken_out_with_no_resync() {
    let (mut world, mut watcher) = node(Mode::Nftables);
    sync_across_a_repair(&mut world, &mut watcher);
    assert_eq!(elements(&world, "no-endpoint-services"), ["s2 reject"]);
    compare_for(4, &mut world, &mut watcher);
    assert_eq!(elements(&world, "no-endpoint-services"), [""; 0]);
    assert_eq!(elements(&world, "service-ips").len(), 2);
    compare_for(70, &mut world, &mut watcher);
    assert_eq!(watcher.requests, 0);
}

#[test]
fn a_restored_chain_that_such_a_sync_stopped_using_is_taken_out() {
    let (mut world, mut watcher) = node(Mode::Nftables);
    let [kept, unused] = ["KUBE-SEP-00", "KUBE-SEP-01"].map(|name| chain("kube-proxy", name));
    sync_across_a_repair(&mut world, &mut watcher);
    world.services.insert(0, [0].into());
    world.write_as("kube-proxy", |kernel| {
        kernel.refill(&chain("kube-proxy", "KUBE-SVC-0"), &[">KUBE-SEP-00".into()]);
    });
    watcher.settle(&mut world);
    assert!(world.kernel.rules.contains_key(&unused));
    compare_for(8, &mut world, &mut watcher);
    assert!(world.kernel.rules.contains_key(&kept) && !world.kernel.rules.contains_key(&unused));
    assert_eq!(watcher.requests, 0);
}

#[test]
fn what_is_stale_in_a_repair_is_left_to_a_kube_proxy_that_is_starting() {
    let (mut world, mut watcher) = node(Mode::Nftables);
    sync_across_a_repair(&mut world, &mut watcher);
    world.stop_proxy();
    compare_for(4, &mut world, &mut watcher);
    assert_eq!(elements(&world, "no-endpoint-services"), ["s2 reject"]);
}

#[test]
fn a_full_sync_after_the_api_has_checked_the_maps_is_no_doubt() {
    let (mut world, mut watcher) = node(Mode::Nftables);
    world.tamper(|kernel| kernel.clear());
    watcher.settle(&mut world);
    compare_for(30, &mut world, &mut watcher);
    world.is_full_sync_due = true;
    world.sync_now();
    compare_for(70, &mut world, &mut watcher);
    assert_eq!(watcher.requests, 0);
}

#[test]
fn if_the_api_stays_silent_such_a_sync_leads_to_a_resync() {
    let (mut world, mut watcher) = node(Mode::Nftables);
    sync_across_a_repair(&mut world, &mut watcher);
    world.now += Duration::from_secs(60);
    watcher.settle(&mut world);
    assert_eq!(watcher.requests, 1);
}
