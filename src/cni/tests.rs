//! Rules in the plugins' shapes, and real links.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::*;
use crate::kernel::nftables;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::key::Backend;

const ON_IPTABLES: &str = "iptables-nft-restore -n <<E
*nat
:CNI-DN-0123456789abcdef01234 -
:CNI-0123456789abcdef01234567 -
:CNI-HOSTPORT-DNAT -
-A PREROUTING -j CNI-HOSTPORT-DNAT
-A CNI-HOSTPORT-DNAT -s 192.0.2.9 -p tcp --dport 80 -j CNI-DN-0123456789abcdef01234
-A CNI-DN-0123456789abcdef01234 -p tcp -j DNAT --to 10.88.0.2:80
-A POSTROUTING -s 10.88.0.2 -j CNI-0123456789abcdef01234567
-A CNI-0123456789abcdef01234567 -j MASQUERADE
COMMIT
E";
const ON_NFTABLES: &str = "nft -f - <<E
table ip cni_hostport {
  chain hostports { tcp dport 80 dnat to 10.88.0.2:80 comment abc; }
  chain prerouting { type nat hook prerouting priority -100; jump hostports; }
  chain masquerading {
    ip saddr 127.0.0.1 ip daddr 10.88.0.2 masquerade comment abc
    ip saddr 10.88.0.2 ip daddr 10.88.0.2 masquerade comment abc
  }
}
table inet cni_plugins_masquerade {
  chain masq_checks { ip saddr 10.88.0.2 ip daddr != 10.88.0.0/16 masquerade comment def; }
}
E";
/// Of either set of rules.
const PODS_RULES: usize = 4;

fn add_pod() -> File {
    let pod = in_namespace(|| File::open("/proc/thread-self/ns/net").unwrap());
    let path = format!("/proc/{}/fd/{}", std::process::id(), pod.as_raw_fd());
    sh(&format!(
        "ip link add pod type veth peer name eth0 netns {path}
         nsenter --net={path} ip addr add 10.88.0.2/16 dev eth0"
    ));
    pod
}

fn count(departed: &Departed, rules: &Ruleset) -> usize {
    let items =
        rules.iter().flat_map(|(key, object)| object.items.iter().map(move |item| (key, item)));
    items.filter(|(key, item)| departed.reason(key, item).is_some()).count()
}

fn masquerade_rules(rules: &Ruleset) -> usize {
    if rules.keys().any(|key| key.scope.backend == Backend::Nftables) { 1 } else { 2 }
}

fn with_a_pod(test: impl Fn(&Ruleset, Instant) + Sync) {
    for rules in [ON_IPTABLES, ON_NFTABLES] {
        in_namespace(|| {
            let _pod = add_pod();
            sh(rules);
            test(&nftables::read().unwrap(), Instant::now());
        });
    }
}

#[test]
fn a_pod_that_goes_in_the_gap_has_departed_even_if_another_takes_its_address() {
    with_a_pod(|rules, now| {
        let (mut pods, none) = (Pods::new(None), Ruleset::default());
        assert!(pods.departed(rules, rules, now).is_empty() && !pods.is_watching());
        assert!(pods.departed(rules, &none, now).is_empty());
        sh("ip link del pod");
        let _successor = add_pod();
        let departed = pods.departed(rules, &none, now);
        assert_eq!((count(&departed, rules), departed.unproven()), (PODS_RULES, 0));
    });
}

#[test]
fn restored_rules_are_watched_for_a_while() {
    with_a_pod(|rules, now| {
        let (mut soon, mut late, none) = (Pods::new(None), Pods::new(None), Ruleset::default());
        for pods in [&mut soon, &mut late] {
            for live in [rules, &none, rules] {
                assert!(pods.departed(rules, live, now).is_empty());
            }
        }
        sh("ip link del pod");
        assert!(soon.is_watching());
        // A hostPort goes at once. Masquerading is left to the DEL for as long as one can run.
        let at_once = count(&soon.departed(rules, rules, now), rules);
        assert_eq!(at_once, PODS_RULES - masquerade_rules(rules));
        let minutes = |count: u64| now + Duration::from_secs(60 * count);
        assert_eq!(count(&soon.departed(rules, rules, minutes(1)), rules), at_once);
        assert_eq!(count(&soon.departed(rules, rules, minutes(10)), rules), PODS_RULES);
        assert!(late.departed(rules, rules, now + Duration::from_secs(3600)).is_empty());
        assert!(!late.is_watching());
    });
}

#[test]
fn after_a_restart_only_a_saved_link_brings_lost_rules_back() {
    with_a_pod(|rules, now| {
        let (dir, none) = (tempfile::tempdir().unwrap(), Ruleset::default());
        let file = dir.path().join("pods");
        Pods::new(Some(file.clone())).departed(rules, rules, now);
        while !file.exists() {
            assert!(now.elapsed() < Duration::from_secs(30));
            std::thread::sleep(Duration::from_millis(5));
        }
        assert!(Pods::new(Some(file.clone())).departed(rules, &none, now).is_empty());

        let unproven = Pods::new(None).departed(rules, &none, now);
        assert!(count(&unproven, rules) == PODS_RULES && unproven.unproven() > 0);

        sh("ip link del pod");
        let _successor = add_pod();
        assert_eq!(count(&Pods::new(Some(file)).departed(rules, &none, now), rules), PODS_RULES);
    });
}

#[test]
fn restored_rules_are_still_watched_after_a_restart() {
    with_a_pod(|rules, now| {
        let mut before = Pods::new(None);
        for live in [rules, &Ruleset::default(), rules] {
            before.departed(rules, live, now);
        }
        sh("ip link del pod");
        let tracker = PodTracker::new(before.tracker.pod_links());
        let mut after = Pods { tracker, ..Pods::new(None) };
        after.departed(rules, rules, now);
        let later = now + Duration::from_secs(600);
        assert_eq!(count(&after.departed(rules, rules, later), rules), PODS_RULES);
    });
}

#[test]
fn a_lost_host_port_looks_deleted_only_if_there_was_no_wipe() {
    in_namespace(|| {
        let _pod = add_pod();
        sh(ON_IPTABLES);
        let (rules, now) = (nftables::read().unwrap(), Instant::now());
        sh("iptables-nft -t nat -F CNI-HOSTPORT-DNAT");
        let (unhooked, mut pods) = (nftables::read().unwrap(), Pods::new(None));
        pods.departed(&rules, &rules, now);
        assert_eq!(count(&pods.departed(&rules, &unhooked, now), &rules), 1);
        // Another pod's ADD brings the shared rules back.
        pods.departed(&rules, &Ruleset::default(), now);
        assert!(pods.departed(&rules, &unhooked, now).is_empty());
    });
}

#[test]
fn a_jump_that_a_del_missed_goes_once_the_del_has_emptied_its_chain() {
    in_namespace(|| {
        let _pod = add_pod();
        sh(ON_IPTABLES);
        let (rules, now, mut pods) = (nftables::read().unwrap(), Instant::now(), Pods::new(None));
        for live in [&rules, &Ruleset::default(), &rules] {
            pods.departed(&rules, live, now);
        }
        sh("ip link del pod; iptables-nft -t nat -F CNI-0123456789abcdef01234567");
        let rules = nftables::read().unwrap();
        assert_eq!(count(&pods.departed(&rules, &rules, now), &rules), PODS_RULES - 1);
    });
}

/// The file is as release 0.1.0 wrote it for one pod, and must open in every later release.
#[test]
fn pod_links_of_format_1_open() {
    let saved = saved::decode(include_bytes!("fixtures/pods-v1.json")).unwrap();
    let links: Vec<_> = saved.links.iter().map(|(id, index)| (id.as_str(), *index)).collect();
    assert_eq!(links, [("CNI-DN-fca13b58e9c02aebe3069", 3), ("CNI-fca13b58e9c02aebe3069737", 3)]);
    assert!(saved.restored.is_empty());
}

#[test]
fn random_bytes_do_not_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut byte = || [0, 0, 0, 1, 2, 5, 8, 37, rng.u8(..)][rng.usize(..9)];
        fuzz(&std::iter::repeat_with(&mut byte).take(48).collect::<Vec<_>>());
    }
}
