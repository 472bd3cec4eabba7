//! What must hold of each repair and of the standby. Rules that start with `x` are other people's.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::kernel::{Words, endpoint, texts};
use super::proxy::Services;
use super::watcher::Watcher;
use super::world::World;
use crate::guard::schedule::holdoff::MAX_WAIT_AFTER_WRITE;
use crate::model::decoder::RuleDecoder;
use crate::model::object::Ruleset;
use crate::model::update::{Edit, Plan};

/// Each Service's number with each pod that it reaches.
pub fn served(rules: &Ruleset) -> BTreeSet<(u16, SocketAddr)> {
    let routes = Words.paths(rules).into_iter();
    routes
        .flat_map(|(to, route)| route.endpoints.into_iter().map(move |pod| (to.port, pod)))
        .collect()
}

/// The Service and pod that a rule leads to.
fn target(rule: &str) -> Option<(u16, SocketAddr)> {
    match rule.split_once("KUBE-SEP-")?.1.as_bytes() {
        &[service, pod] => Some(((service - b'0').into(), endpoint(pod - b'0'))),
        _ => None,
    }
}

pub fn check_repair(plan: &Plan, watcher: &Watcher, world: &World) {
    if let Some(flushed) = world.script.as_ref().and_then(|script| script.flushed) {
        let is_early = watcher.knows_script && world.now < flushed + MAX_WAIT_AFTER_WRITE;
        assert!(!is_early, "repaired in the middle of a script");
    }
    for edit in plan {
        check_additions(edit, watcher, world);
        check_removals(edit, watcher, world);
        if watcher.guard.rules.roster().claimant(&edit.key).is_none() {
            check_shared_chain(edit);
        }
        assert!(edit.key.name != *"KUBE-SVC-X", "touched another program's chain");
    }
}

fn check_additions(edit: &Edit, watcher: &Watcher, world: &World) {
    let key = &edit.key;
    let [before, after, meant] =
        [edit.live.as_ref(), edit.want.as_ref(), world.meant.rules.get(key)].map(texts);
    for added in after.iter().filter(|rule| !before.contains(rule) && !rule.starts_with('x')) {
        // The API confirms endpoints alone; a resync is asked for to set the rest right.
        let is_confirmed = !added.starts_with(">KUBE-SEP-")
            || target(added).is_some_and(|target| watcher.confirmed.contains(&target));
        let is_excused = watcher.was_blind && watcher.has_api() && is_confirmed;
        assert!(meant.contains(added) || is_excused, "stale restore of `{added}` in {key}");
    }
}

fn check_removals(edit: &Edit, watcher: &Watcher, world: &World) {
    let key = &edit.key;
    let [before, after, meant] =
        [edit.live.as_ref(), edit.want.as_ref(), world.meant.rules.get(key)].map(texts);
    let is_cleanup = watcher.guard.drift.get(key).is_some_and(|it| it.is_cleanup);
    for removed in before.iter().filter(|rule| !after.contains(rule) && meant.contains(rule)) {
        // The API may want it again by now, and kube-proxy then writes it again.
        let mut views = watcher.views.iter().chain([&world.services]);
        let is_excused = is_cleanup || watcher.has_api() && views.any(|it| !is_wanted(removed, it));
        assert!(is_excused, "lost the owner's `{removed}` in {key}");
    }
}

fn is_wanted(rule: &str, services: &Services) -> bool {
    if let Some((service, pod)) = target(rule) {
        let pods = services.get(&(service as u8));
        return pods.is_some_and(|pods| pods.iter().any(|&it| endpoint(it) == pod));
    }
    match rule.as_bytes() {
        [b's', service, b' ', ..] => {
            let pods = services.get(&(service - b'0'));
            pods.is_some_and(|pods| pods.is_empty() == rule.ends_with("reject"))
        }
        _ => rule != "mark",
    }
}

fn check_shared_chain(edit: &Edit) {
    let [before, after] = [&edit.live, &edit.want].map(|version| {
        let rules = texts(version.as_ref()).into_iter().filter(|rule| rule.starts_with('x'));
        let policy = version.as_ref().map(|chain| chain.attrs.clone()).unwrap_or_default();
        (rules.collect::<Vec<_>>(), policy)
    });
    assert_eq!(before, after, "touched a foreign rule or the policy of {}", edit.key);
}

/// A standby, kept up or raised, reaches no pod that kube-proxy has removed.
pub fn check_standby(watcher: &Watcher, world: &World) {
    let guard = &watcher.guard;
    if !guard.has_drift() {
        let is_wrapped = guard.schedule.writers.is_wrapped();
        assert!(is_wrapped || !guard.needs_standby(), "the standby is up on a healthy node");
        return;
    }
    if !guard.can_serve(world.now) {
        return;
    }
    let (standby, live) = (served(guard.expected()), served(&world.kernel.rules));
    let meant = served(&world.meant.rules);
    for target in standby.difference(&live) {
        let is_known = meant.contains(target) || watcher.confirmed.contains(target);
        assert!(is_known, "the standby serves the removed {target:?}");
    }
    if watcher.knows_script && live.is_empty() && !standby.is_empty() {
        assert!(guard.needs_standby(), "Services are dark and the standby is down");
    }
}
