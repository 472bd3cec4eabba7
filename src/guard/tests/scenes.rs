//! Single situations, with the exact outcome.

use std::time::Duration;

use super::kernel::{Kernel, texts};
use super::promises::served;
use super::proxy::{Mode, Services, chain};
use super::watcher::Watcher;
use super::world::{World, program};
use crate::config::Settings;
use crate::guard::Input;
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind};
use crate::model::object::Item;
use crate::model::owner::{Claim, Owner, Presence};

fn node(settings: &Settings) -> (World, Watcher) {
    let mut world =
        World::new(Mode::Iptables, Services::from([(0, [0, 1].into()), (1, [].into())]));
    let watcher = Watcher::start(&mut world, settings, false);
    (world, watcher)
}

fn flush(world: &mut World, table: &str) {
    world.tamper(|kernel| kernel.flush(table));
}

fn rules<'a>(world: &'a World, table: &str, name: &str) -> Vec<&'a str> {
    texts(world.kernel.rules.get(&chain(table, name)))
}

fn outcomes(watcher: &Watcher) -> Vec<Outcome> {
    watcher.reports.iter().map(|report| report.outcome).collect()
}

#[test]
fn a_sync_that_leaves_a_flushed_chain_empty_is_followed_though_it_shows_no_event() {
    let (mut world, mut watcher) = node(&Settings::default());
    flush(&mut world, "filter");
    world.services.insert(1, [0].into());
    world.sync_now();
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "filter", "KUBE-SERVICES"), [""; 0]);
    assert_eq!(rules(&world, "filter", "FORWARD"), [">KUBE-FORWARD", ">KUBE-SERVICES"]);
}

#[test]
fn damage_while_down_is_repaired_if_kube_proxy_provably_did_not_write() {
    let (mut world, mut watcher) = node(&Settings::default());
    flush(&mut world, "nat");
    world.tamper(|kernel| kernel.insert(&chain("mangle", "OTHER"), 0, "x"));
    watcher.restart(&mut world);
    watcher.settle(&mut world);
    assert_eq!(outcomes(&watcher), [Outcome::Repaired]);
}

#[test]
fn damage_after_an_unseen_sync_waits_for_the_api() {
    let (mut world, _) = node(&Settings::default());
    let mut watcher = Watcher::start(&mut world, &Settings::default(), true);
    world.services.insert(0, [1].into());
    world.sync_now();
    flush(&mut world, "nat");
    watcher.restart(&mut world);
    watcher.settle(&mut world);
    world.now += Duration::from_secs(5);
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "nat", "KUBE-SVC-0"), [""; 0]);
    assert!(watcher.guard.needs_resync(world.now) && !watcher.guard.can_serve(world.now));

    watcher.ask_api(&world);
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "nat", "KUBE-SVC-0"), [">KUBE-SEP-01"]);
    assert_eq!(outcomes(&watcher), [Outcome::Reported, Outcome::Repaired]);
}

#[test]
fn a_drill_is_no_fight_but_an_endless_flush_is_and_other_objects_stay_guarded() {
    let (mut world, mut watcher) = node(&Settings::default());
    for round in 1..=130 {
        flush(&mut world, "nat");
        watcher.settle(&mut world);
        assert_eq!(watcher.fights.is_empty(), round < 120, "round {round}");
    }
    assert_eq!(
        (watcher.fights.as_slice(), watcher.reports.len()),
        (&["admin".to_owned()][..], 120)
    );
    flush(&mut world, "filter");
    watcher.settle(&mut world);
    assert_eq!(
        (rules(&world, "filter", "FORWARD").len(), rules(&world, "nat", "PREROUTING").len()),
        (2, 0)
    );

    world.now += Duration::from_secs(1);
    watcher.settle(&mut world);
    assert!(!watcher.guard.has_drift());
}

#[test]
fn a_wipe_is_repaired_for_an_absent_owner_and_undone_when_nfmend_stands_down() {
    let (mut world, mut watcher) = node(&Settings::default());
    world.stop_proxy();
    flush(&mut world, "nat");
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "nat", "PREROUTING"), [">KUBE-SERVICES"]);
    watcher.save();
    watcher.restart(&mut world);
    world.now += Duration::from_secs(300);
    watcher.settle(&mut world);
    for name in ["PREROUTING", "KUBE-SERVICES", "KUBE-SVC-0"] {
        assert_eq!(rules(&world, "nat", name), [""; 0]);
    }
    assert_eq!(rules(&world, "filter", "FORWARD").len(), 2);

    flush(&mut world, "filter");
    watcher.settle(&mut world);
    world.start_proxy();
    watcher.settle(&mut world);
    assert_eq!(outcomes(&watcher), [Outcome::Repaired, Outcome::Reported, Outcome::Accepted]);
    assert_eq!(rules(&world, "filter", "FORWARD"), [""; 0]);
}

#[test]
fn a_removal_of_just_its_objects_is_followed_only_when_the_owner_is_gone() {
    for (is_gone, jumps) in [(true, 0), (false, 1)] {
        let (mut world, mut watcher) = node(&Settings::default());
        if is_gone {
            world.stop_proxy();
        }
        world.tamper(|kernel| {
            kernel.flush("nat");
            kernel.rules.retain(|key, it| {
                key.scope.table != *"nat" || key.kind == Kind::Table || it.is_base_chain
            });
        });
        watcher.settle(&mut world);
        assert_eq!(
            (rules(&world, "nat", "PREROUTING").len(), watcher.reports.len()),
            (jumps, jumps)
        );
    }
}

#[test]
fn a_script_finishes_while_the_standby_is_up_and_is_one_incident() {
    for names_writers in [true, false] {
        let (mut world, mut watcher) = node(&Settings::default());
        world.names_writers = names_writers;
        world.begin_script("nat");
        watcher.work(&mut world);
        world.now += Duration::from_millis(if names_writers { 900 } else { 150 });
        watcher.work(&mut world);
        assert!(watcher.guard.needs_standby() && world.end_script());
        watcher.settle(&mut world);
        assert_eq!(outcomes(&watcher), [Outcome::Repaired]);
        assert!(!watcher.guard.needs_standby());
    }
}

/// How many seconds pass until the repair, with or without a write by the script four times in each.
fn seconds_waited(writes: bool, world: &mut World, watcher: &mut Watcher) -> u64 {
    let began = world.now;
    watcher.work(world);
    while watcher.reports.is_empty() {
        world.now += Duration::from_millis(250);
        if writes {
            world.write_as("firewall", |kernel| {
                kernel.refill(&chain("filter", "MINE"), &["x".into()])
            });
        }
        watcher.work(world);
    }
    (world.now - began).as_secs()
}

#[test]
fn a_script_is_given_long_between_its_flush_and_its_deletion_and_little_at_other_times() {
    // Whether it may yet delete chains, keeps writing, and is carried; and the wait in seconds.
    for (may_delete, writes, is_carried, seconds) in [
        (true, false, true, 600),
        (true, false, false, 10),
        (true, true, false, 600),
        (false, false, true, 1),
        (false, true, true, 10),
    ] {
        let (mut world, mut watcher) = node(&Settings::default());
        watcher.standby_carries = is_carried;
        world.begin_script("nat");
        if !may_delete {
            let script = world.script.clone();
            world.end_script();
            world.script = script;
        }
        let waited = seconds_waited(writes, &mut world, &mut watcher);
        assert_eq!(waited, seconds, "{may_delete} {writes} {is_carried}");
    }
}

#[test]
fn a_long_wait_ends_when_the_standby_no_longer_carries_the_loss_and_so_does_a_wrap() {
    for is_wrapped in [false, true] {
        let (mut world, mut watcher) = node(&Settings::default());
        watcher.standby_carries = true;
        watcher.tell(Input::Wrap(is_wrapped), &world);
        world.begin_script("nat");
        watcher.work(&mut world);
        world.now += Duration::from_secs(60);
        watcher.work(&mut world);
        assert_eq!(watcher.guard.warnings(world.now).count(), 1);
        watcher.standby_carries = false;
        assert_eq!(seconds_waited(false, &mut world, &mut watcher), 1);
    }
}

#[test]
fn a_writer_that_outlasts_three_waits_is_not_waited_for_again() {
    let (mut world, mut watcher) = node(&Settings::default());
    for round in 1..=5 {
        world.begin_script("nat");
        while watcher.read_one(&mut world) {}
        watcher.knows_script = false;
        assert_eq!(watcher.plan(&world), round > 3, "round {round}");
        world.now += Duration::from_secs(if round > 3 { 1 } else { 10 });
        watcher.work(&mut world);
    }
}

#[test]
fn a_repair_that_keeps_losing_the_race_goes_in_parts_with_its_jumps_last() {
    let mut world =
        World::new(Mode::Nftables, (0..9).map(|service| (service, [0, 1].into())).collect());
    let mut watcher = Watcher::start(&mut world, &Settings::default(), false);
    world.tamper(|kernel| kernel.clear());
    for _ in 0..2 {
        while watcher.read_one(&mut world) {}
        watcher.plan(&world);
        world.write_as("neighbour", |kernel| kernel.insert(&chain("filter", "MINE"), 0, "x"));
        watcher.apply(&mut world);
    }
    let mut served_after_each = Vec::new();
    while watcher.reports.is_empty() {
        watcher.plan(&world);
        watcher.apply(&mut world);
        while watcher.read_one(&mut world) {}
        served_after_each.push(served(&world.kernel.rules).len());
    }
    assert_eq!(served_after_each.pop(), Some(18));
    assert!(served_after_each.len() > 2 && served_after_each.iter().all(|&count| count == 0));
    assert_eq!(outcomes(&watcher), [Outcome::Repaired]);
}

#[test]
fn a_foreign_rule_that_returns_after_the_repair_is_ahead_of_the_jump_again() {
    let (mut world, mut watcher) = node(&Settings::default());
    let prerouting = chain("nat", "PREROUTING");
    world.tamper(|kernel| kernel.insert(&prerouting, 0, "x exempt"));
    world.tamper(|kernel| kernel.insert(&prerouting, 9, "x behind"));
    watcher.settle(&mut world);
    watcher.reports.clear();
    flush(&mut world, "nat");
    watcher.settle(&mut world);
    for rule in ["x exempt", "x behind"] {
        world.tamper(|kernel| kernel.insert(&prerouting, 9, rule));
        watcher.settle(&mut world);
    }
    assert_eq!(rules(&world, "nat", "PREROUTING"), ["x exempt", ">KUBE-SERVICES", "x behind"]);
    assert_eq!(outcomes(&watcher), [Outcome::Repaired]);
}

#[test]
fn a_drop_policy_is_left() {
    let (mut world, mut watcher) = node(&Settings::default());
    world.tamper(|kernel| {
        kernel.edit(&chain("filter", "FORWARD"), |chain| chain.attrs = b"drop"[..].into())
    });
    let generation = world.kernel.generation;
    watcher.settle(&mut world);
    assert_eq!((watcher.reports.len(), world.kernel.generation), (0, generation));
}

#[test]
fn an_accept_is_taken_back_as_far_as_kube_proxy_has_not_written_since() {
    for has_synced in [false, true] {
        let (mut world, mut watcher) = node(&Settings::default());
        flush(&mut world, "nat");
        while watcher.read_one(&mut world) {}
        watcher.tell(Input::Accept(None), &world);
        assert!(!watcher.guard.has_drift() && watcher.guard.before_accept().count() > 0);
        if has_synced {
            world.services.insert(1, [0].into());
            world.sync_now();
        }
        watcher.settle(&mut world);
        watcher.tell(Input::UndoAccept, &world);
        watcher.settle(&mut world);
        let is_back = !rules(&world, "nat", "KUBE-SVC-0").is_empty();
        assert_eq!((is_back, watcher.guard.needs_resync(world.now)), (!has_synced, has_synced));
    }
}

fn blame(key: &Key, world: &World, watcher: &mut Watcher) {
    let fault = [(key.clone(), world.kernel.rules.get(key).cloned())];
    watcher.tell(Input::Faults(&fault), world);
}

#[test]
fn a_fault_costs_only_its_object_the_guard_and_only_until_kube_proxy_has_mended_it() {
    let (mut world, mut watcher) = node(&Settings::default());
    let faulty = chain("nat", "KUBE-SEP-00");
    world.write_as("kube-proxy", |kernel| kernel.insert(&faulty, 0, "drop"));
    watcher.settle(&mut world);
    blame(&faulty, &world, &mut watcher);
    watcher.save();
    watcher.restart(&mut world);
    assert!(watcher.guard.can_serve(world.now));
    world.begin_script("nat");
    world.end_script();
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "nat", "KUBE-SEP-00"), [""; 0]);
    assert_eq!(served(&world.kernel.rules).len(), 1);

    world.is_full_sync_due = true;
    world.sync_now();
    flush(&mut world, "nat");
    watcher.settle(&mut world);
    assert_eq!(served(&world.kernel.rules).len(), 2);
    assert_eq!(outcomes(&watcher), [Outcome::Repaired; 2]);
}

#[test]
fn an_emptied_endpoint_chain_is_left_out_of_a_repair_and_goes_before_a_restart() {
    for is_table_deleted in [true, false] {
        let mut world = World::new(Mode::Nftables, Services::from([(0, [0].into())]));
        let emptied = ["endpoint-blamed", "endpoint-behind"].map(|name| chain("kube-proxy", name));
        world.write_as("kube-proxy", |kernel| {
            for key in &emptied {
                kernel.ensure(key);
                kernel.insert(&chain("kube-proxy", "KUBE-SVC-0"), 0, &format!(">{}", key.name));
            }
        });
        let mut watcher = Watcher::start(&mut world, &Settings::default(), false);
        blame(&emptied[0], &world, &mut watcher);
        if is_table_deleted {
            world.tamper(Kernel::clear);
        } else {
            watcher.tell(Input::PrepareRestart, &world);
        }
        watcher.settle(&mut world);
        assert_eq!(rules(&world, "kube-proxy", "KUBE-SVC-0"), [">KUBE-SEP-00"]);
        assert!(emptied.iter().all(|key| !world.kernel.rules.contains_key(key)));
        assert_eq!(watcher.requests, usize::from(is_table_deleted));
    }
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
    let add = |kernel: &mut Kernel| {
        kernel.insert(&chain("nat", "POD-1"), 0, "pod 1 masquerade");
        kernel.insert(&chain("nat", "PREROUTING"), 9, "pod 1 >POD-1");
        Ok(())
    };
    world.commit(program("plugin"), add).unwrap();
    watcher.settle(&mut world);
    watcher.tell(
        Input::Obsolete { owner: "pods", is_obsolete: &|_, item| item.body.starts_with(b"pod 1") },
        &world,
    );
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "nat", "PREROUTING"), [">KUBE-SERVICES"]);
    assert!(!world.kernel.rules.contains_key(&chain("nat", "POD-1")) && watcher.reports.is_empty());
}

#[test]
fn a_full_sync_right_after_a_repair_of_its_maps_asks_for_another() {
    for (is_full, resyncs) in [(false, 0), (true, 1)] {
        let mut world = World::new(Mode::Nftables, Services::from([(0, [0].into())]));
        let mut watcher = Watcher::start(&mut world, &Settings::default(), false);
        let maps = world.kernel.rules.keys().filter(|key| key.kind == Kind::Set);
        let maps: Vec<_> = maps.cloned().collect();
        world.tamper(|kernel| maps.iter().for_each(|key| kernel.refill(key, &[])));
        watcher.settle(&mut world);
        assert_eq!(outcomes(&watcher), [Outcome::Repaired]);

        world.services.insert(0, [1].into());
        world.is_full_sync_due = is_full;
        world.sync_now();
        // Whatever comes after its first write has seen the repaired maps.
        world.synced = None;
        world.sync_now();
        watcher.settle(&mut world);
        assert_eq!(watcher.requests, resyncs);
    }
}

/// Starts a pod network that has one chain, and a jump to it.
fn start_agent(agent: &str, name: &str, world: &mut World, watcher: &mut Watcher) {
    world.write_as(agent, |kernel| {
        kernel.insert(&chain("nat", name), 0, "masquerade");
        kernel.insert(&chain("nat", "PREROUTING"), 0, &format!(">{name}"));
    });
    world.meant = world.kernel.clone();
    watcher.settle(world);
}

#[test]
fn renaming_a_restore_only_owners_chains_is_no_wipe() {
    for (writer, is_named) in [("cilium-agent", true), ("cilium-agent", false), ("next", true)] {
        let (mut world, mut watcher) = node(&Settings::default());
        start_agent("cilium-agent", "CILIUM_PRE_nat", &mut world, &mut watcher);
        world.names_writers = is_named;
        world.write_as(writer, |kernel| {
            let renamed = kernel.rules.remove(&chain("nat", "CILIUM_PRE_nat")).unwrap();
            kernel.rules.insert(chain("nat", "OLD_CILIUM_PRE_nat"), renamed);
            kernel.edit(&chain("nat", "PREROUTING"), |hook| {
                hook.items[0] = Item::rule(hook.items[0].handle, b">OLD_CILIUM_PRE_nat");
            });
        });
        watcher.settle(&mut world);
        assert_eq!(outcomes(&watcher), [], "{writer}, named: {is_named}");
    }
}

#[test]
fn calico_may_remove_the_rules_of_a_kube_proxy_that_runs() {
    for mode in [Mode::Iptables, Mode::Nftables] {
        for (writer, is_followed) in [("calico-node", true), ("kube-router", false)] {
            let mut world = World::new(mode, Services::from([(0, [0].into())]));
            let mut watcher = Watcher::start(&mut world, &Settings::default(), false);
            world.write_as(writer, |kernel| {
                kernel.edit(&chain("nat", "PREROUTING"), |hook| hook.items.clear());
                kernel.rules.retain(|key, it| match key.scope.table.as_bytes() {
                    b"nat" => key.kind == Kind::Table || it.is_base_chain,
                    table => table != b"kube-proxy",
                });
            });
            watcher.settle(&mut world);
            assert_eq!(served(&world.kernel.rules).is_empty(), is_followed, "{writer}, {mode:?}");
        }
    }
}

#[test]
fn a_plain_rule_that_its_owner_removes_after_an_accept_is_forgotten() {
    let (mut world, mut watcher) = node(&Settings::default());
    flush(&mut world, "nat");
    while watcher.read_one(&mut world) {}
    watcher.tell(Input::Accept(None), &world);
    let forward = chain("filter", "FORWARD");
    world.write_as("dockerd", |kernel| kernel.insert(&forward, 0, "x accept"));
    world.write_as("dockerd", |kernel| kernel.edit(&forward, |it| drop(it.items.remove(0))));
    watcher.settle(&mut world);
    world.tamper(|kernel| kernel.insert(&forward, 0, "x accept"));
    watcher.settle(&mut world);
    assert_eq!(texts(watcher.guard.expected().get(&forward)), [">KUBE-FORWARD", ">KUBE-SERVICES"]);
}

/// Settings in which every detected owner has moved down the list by one.
fn with_one_more_owner() -> Settings {
    let claims = vec![Claim::chains("SITE")];
    let site = Owner { name: "site".into(), claims, ..Owner::default() };
    Settings { owners: vec![site], ..Settings::default() }
}

#[test]
fn an_accept_can_be_undone_after_a_reload() {
    let (mut world, mut watcher) = node(&Settings::default());
    flush(&mut world, "nat");
    while watcher.read_one(&mut world) {}
    watcher.tell(Input::Accept(None), &world);
    watcher.reload(&with_one_more_owner(), &world);
    watcher.tell(Input::UndoAccept, &world);
    watcher.settle(&mut world);
    assert_eq!(served(&world.kernel.rules).len(), 2);
}

#[test]
fn the_first_step_of_a_wipe_is_taken_back_across_a_reload() {
    let (mut world, mut watcher) = node(&Settings::default());
    start_agent("flanneld", "FLANNEL-POSTRTG", &mut world, &mut watcher);
    world.tamper(|kernel| kernel.refill(&chain("nat", "FLANNEL-POSTRTG"), &[]));
    watcher.settle(&mut world);
    watcher.reload(&with_one_more_owner(), &world);
    flush(&mut world, "nat");
    watcher.settle(&mut world);
    assert_eq!(rules(&world, "nat", "FLANNEL-POSTRTG"), ["masquerade"]);
}

#[test]
fn chains_that_kube_proxy_made_before_it_was_seen_are_guarded_and_earlier_ones_are_not() {
    for is_made_after_its_start in [true, false] {
        let mut world = World::new(Mode::Iptables, Services::new());
        world.stop_proxy();
        (world.kernel, world.names_writers) = (Kernel::new(true), false);
        let mut watcher = Watcher::start(&mut world, &Settings::default(), false);
        let earlier = world.now;
        world.write_as("kube-proxy", |kernel| {
            kernel.insert(&chain("nat", "KUBE-PORTALS-HOST"), 0, "dnat");
            kernel.insert(&chain("nat", "PREROUTING"), 0, ">KUBE-PORTALS-HOST");
        });
        world.meant = world.kernel.clone();
        watcher.settle(&mut world);
        world.start_proxy();
        if is_made_after_its_start {
            world.proxy = Presence::Running { since: earlier };
        }
        watcher.settle(&mut world);
        flush(&mut world, "nat");
        watcher.settle(&mut world);
        assert_eq!(rules(&world, "nat", "PREROUTING").len(), usize::from(is_made_after_its_start));

        // Behind other unseen commits, a flush may be stale to undo, but it is not followed.
        flush(&mut world, "nat");
        world.tamper(|kernel| kernel.insert(&chain("mangle", "OTHER"), 0, "x"));
        watcher.reread(&mut world);
        let drifted = watcher.guard.drift_snapshot().keys();
        assert_eq!(drifted.contains(&chain("nat", "KUBE-PORTALS-HOST")), is_made_after_its_start);
    }
}
