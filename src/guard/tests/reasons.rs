//! One row for each reason that the guard can give, as in the manual's tables.

use std::collections::BTreeSet;
use std::time::Duration;

use super::kernel::Kernel;
use super::proxy::{Mode, Services, chain, key};
use super::watcher::Watcher;
use super::world::World;
use crate::config::Settings;
use crate::guard::Input;
use crate::model::key::{Backend, Kind};
use crate::model::reason::Reason;

/// Whether writers are named, and whether the API is there.
#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Named,
    Unnamed,
    UnnamedWithApi,
}

type Steps = fn(&mut World, &mut Watcher);

fn scale_down(world: &mut World, _: &mut Watcher) {
    world.services.insert(0, [1].into());
    world.sync_now();
}

fn flush_nat(world: &mut World, _: &mut Watcher) {
    world.tamper(|kernel| kernel.flush("nat"));
}

fn flush_then_sync(world: &mut World, watcher: &mut Watcher) {
    flush_nat(world, watcher);
    scale_down(world, watcher);
}

fn unseen_sync_then_flush(world: &mut World, watcher: &mut Watcher) {
    scale_down(world, watcher);
    flush_nat(world, watcher);
    watcher.reread(world);
}

fn flush_and_delete(world: &mut World, _: &mut Watcher) {
    world.begin_script("nat");
    world.end_script();
}

fn flush_and_accept(world: &mut World, watcher: &mut Watcher) {
    flush_nat(world, watcher);
    watcher.read_one(world);
    watcher.tell(Input::Accept(None), world);
}

fn remove_nat_chains(kernel: &mut Kernel) {
    kernel.flush("nat");
    kernel
        .rules
        .retain(|key, it| key.scope.table != *"nat" || key.kind == Kind::Table || it.is_base_chain);
}

fn start_flannel(world: &mut World, watcher: &mut Watcher) {
    let write = |kernel: &mut Kernel| {
        kernel.insert(&chain("nat", "FLANNEL-POSTRTG"), 0, "masquerade");
        kernel.insert(&chain("nat", "PREROUTING"), 0, ">FLANNEL-POSTRTG");
    };
    write(&mut world.meant);
    world.write_as("flanneld", write);
    watcher.settle(world);
}

#[rustfmt::skip]
const ROWS: &[(Reason, Mode, Setup, Steps)] = {
    use Mode::{Iptables, Legacy, Nftables};
    use Setup::{Named, Unnamed, UnnamedWithApi};
    &[
        (Reason::OwnerWrote, Iptables, Named, scale_down),
        (Reason::ForeignWrite, Iptables, Named, flush_nat),
        (Reason::NotTheOwners, Iptables, Named, |world, _| {
            world.tamper(|kernel| kernel.insert(&chain("nat", "KUBE-SVC-X"), 0, "x"));
        }),
        (Reason::Reencoded, Iptables, Named, |world, _| {
            let rules = ["ACCEPT".into(), "ESTABLISHED".into()];
            world.tamper(|kernel| kernel.refill(&chain("filter", "KUBE-FORWARD"), &rules));
        }),
        (Reason::Teardown, Iptables, Named, |world, _| {
            world.stop_proxy();
            world.tamper(remove_nat_chains);
        }),
        (Reason::RestoreWithdrawn, Iptables, Named, |world, watcher| {
            world.stop_proxy();
            flush_nat(world, watcher);
            watcher.settle(world);
            world.now += Duration::from_secs(300);
        }),
        (Reason::BackendLeft, Iptables, Named, |world, watcher| {
            watcher.tell(Input::Synced(Backend::IptablesLegacy), world);
        }),
        (Reason::BrokenState, Iptables, Named, |world, watcher| {
            let key = chain("nat", "KUBE-SVC-0");
            let fault = [(key.clone(), world.kernel.rules.get(&key).cloned())];
            watcher.tell(Input::Faults(&fault), world);
            flush_nat(world, watcher);
        }),
        (Reason::Wiped, Iptables, Named, |world, watcher| {
            start_flannel(world, watcher);
            flush_nat(world, watcher);
        }),
        (Reason::TargetedEdit, Iptables, Named, |world, watcher| {
            start_flannel(world, watcher);
            world.tamper(|kernel| kernel.insert(&chain("nat", "FLANNEL-POSTRTG"), 0, "x"));
        }),
        (Reason::OwnerGone, Iptables, Named, |world, watcher| {
            start_flannel(world, watcher);
            flush_nat(world, watcher);
            watcher.read_one(world);
            world.stop_proxy();
        }),
        (Reason::PodGone, Iptables, Named, |world, watcher| {
            start_flannel(world, watcher);
            watcher.tell(Input::Obsolete { owner: "flannel", is_obsolete: &|_, _| true }, world);
            world.meant.flush("nat");
        }),
        (Reason::Accepted, Iptables, Named, flush_and_accept),
        (Reason::AcceptUndone, Iptables, Named, |world, watcher| {
            flush_and_accept(world, watcher);
            watcher.tell(Input::UndoAccept, world);
        }),
        (Reason::WaitedForWriter, Iptables, Named, flush_and_delete),
        (Reason::SameOperation, Iptables, Named, |world, watcher| {
            flush_nat(world, watcher);
            world.tamper(|kernel| kernel.flush("filter"));
        }),
        (Reason::Conflict, Iptables, Named, |world, watcher| {
            flush_nat(world, watcher);
            watcher.read_one(world);
            watcher.plan(world);
            scale_down(world, watcher);
            watcher.apply(world);
        }),
        (Reason::MergedIntoDamage, Iptables, Named, flush_then_sync),
        (Reason::DroppedByOwner, Iptables, Named, flush_then_sync),
        (Reason::DuplicateJump, Iptables, Named, |world, watcher| {
            flush_nat(world, watcher);
            watcher.settle(world);
            let jump = |it: &mut Kernel| it.insert(&chain("nat", "PREROUTING"), 0, ">KUBE-SERVICES");
            world.write_as("kube-proxy", jump);
        }),
        (Reason::ForeignRuleReturned, Iptables, Named, |world, watcher| {
            world.tamper(|kernel| kernel.insert(&chain("nat", "PREROUTING"), 0, "x first"));
            flush_nat(world, watcher);
            watcher.settle(world);
            world.tamper(|kernel| kernel.insert(&chain("nat", "PREROUTING"), 9, "x first"));
        }),
        (Reason::Refused, Nftables, Named, |world, _| {
            let added = chain("kube-proxy", "added");
            world.tamper(|kernel| kernel.ensure(&added));
            let user = chain("kube-proxy", "KUBE-SEP-00");
            world.write_as("kube-proxy", |kernel| kernel.insert(&user, 0, "x"));
            world.kernel.refill(&chain("kube-proxy", "unseen"), &[">added".into()]);
        }),
        (Reason::StaleEndpoints, Iptables, UnnamedWithApi, |world, watcher| {
            unseen_sync_then_flush(world, watcher);
            watcher.ask_api(world);
        }),
        (Reason::SyncListedTheGap, Nftables, Named, |world, watcher| {
            world.tamper(|kernel| kernel.refill(&key("kube-proxy", Kind::Set, "service-ips"), &[]));
            watcher.settle(world);
            world.is_full_sync_due = true;
            world.sync_now();
        }),
        (Reason::EditedInPlace, Iptables, Unnamed, |world, _| {
            world.tamper(|kernel| kernel.insert(&chain("nat", "KUBE-SVC-0"), 0, "x"));
        }),
        (Reason::ChangedWithoutSync, Iptables, Unnamed, |world, _| {
            world.tamper(|kernel| kernel.refill(&chain("nat", "KUBE-SVC-0"), &["x".into()]));
        }),
        (Reason::StaticObjectChanged, Iptables, Unnamed, |world, _| {
            world.tamper(|kernel| kernel.refill(&chain("filter", "KUBE-FORWARD"), &[]));
        }),
        (Reason::JumpChanged, Iptables, Unnamed, flush_nat),
        (Reason::StrayObject, Nftables, Unnamed, |world, _| {
            world.tamper(|kernel| kernel.ensure(&key("kube-proxy", Kind::Set, "unused")));
        }),
        (Reason::LostWhileNeeded, Nftables, Unnamed, |world, _| {
            world.tamper(|kernel| kernel.refill(&chain("kube-proxy", "KUBE-SVC-0"), &[]));
        }),
        (Reason::CouldBeOwner, Iptables, Unnamed, scale_down),
        (Reason::ContradictedByApi, Nftables, UnnamedWithApi, |world, watcher| {
            let rules = [">KUBE-SEP-00".into()];
            world.tamper(|kernel| kernel.refill(&chain("kube-proxy", "KUBE-SVC-0"), &rules));
            watcher.settle(world);
            world.now += Duration::from_secs(3);
            watcher.ask_api(world);
            watcher.examine(world);
        }),
        (Reason::MayHideEdits, Iptables, Unnamed, unseen_sync_then_flush),
        (Reason::NoUnseenSync, Iptables, Unnamed, flush_nat),
        (Reason::MaybeStale, Iptables, Unnamed, unseen_sync_then_flush),
        (Reason::MaybeEmptiedBySync, Legacy, Unnamed, |world, watcher| {
            world.tamper(|kernel| kernel.flush("filter"));
            watcher.reread(world);
        }),
    ]
};

#[test]
fn each_situation_gives_its_reason() {
    for &(reason, mode, setup, steps) in ROWS {
        let mut world = World::new(mode, Services::from([(0, [0, 1].into()), (1, [].into())]));
        let has_api = setup == Setup::UnnamedWithApi;
        let mut watcher = Watcher::start(&mut world, &Settings::default(), has_api);
        world.names_writers = setup == Setup::Named;
        watcher.decisions.clear();
        steps(&mut world, &mut watcher);
        watcher.settle(&mut world);
        assert!(watcher.decisions.contains(&reason), "{reason}: only {:?}", watcher.decisions);
    }
}

#[test]
fn every_reason_has_a_row_here_and_in_the_manual() {
    let tested: BTreeSet<_> = ROWS.iter().map(|row| row.0).collect();
    assert_eq!(tested, Reason::ALL.iter().copied().collect());
    let manual = include_str!("../../../docs/safety.md");
    for reason in Reason::ALL {
        assert!(manual.contains(&format!("`{reason}`")), "docs/safety.md lacks `{reason}`");
    }
}

#[test]
fn an_incident_carries_the_reasons_for_it() {
    let mut world = World::new(Mode::Iptables, Services::from([(0, [0].into())]));
    let mut watcher = Watcher::start(&mut world, &Settings::default(), false);
    world.names_writers = false;
    world.tamper(|kernel| kernel.insert(&chain("nat", "KUBE-SVC-0"), 0, "x"));
    watcher.settle(&mut world);
    assert_eq!(watcher.reports[0].decisions, [Reason::EditedInPlace, Reason::WaitedForWriter]);
}
