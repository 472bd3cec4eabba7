use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::kernel::polled::rig::{Rig, mutations};
use crate::kernel::store::ReadMode;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, Kind};
use crate::model::update::{ApplyError, Source, Span};

const NAT: &str = r#"*nat
-N KUBE-SERVICES
-N KUBE-SVC-A
-N KUBE-SEP-1
-N KUBE-SEP-2
-N EMPTY
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -d SERVICE -p tcp -m comment --comment "default/web cluster IP" -m tcp --dport 80 -j KUBE-SVC-A
-A KUBE-SERVICES ! -i cali+ -o eth0 -g EMPTY
-A KUBE-SERVICES -m comment --comment "no target"
-A KUBE-SVC-A -m statistic --mode random --probability 0.50000000000 -j KUBE-SEP-1
-A KUBE-SVC-A -j KUBE-SEP-2
-A KUBE-SEP-1 -p tcp -m tcp -j DNAT --to-destination POD:1
-A KUBE-SEP-2 -p tcp -m tcp -j DNAT --to-destination POD:2
COMMIT"#;
const SAVE: &str = "(iptables-legacy-save; ip6tables-legacy-save) | grep -v '^#'";

struct Node<'a> {
    rig: Rig,
    lock: &'a Path,
}

impl Node<'_> {
    fn sh(&self, script: &str) -> String {
        sh(&format!("export XTABLES_LOCKFILE={}\n{script}", self.lock.display()))
    }

    fn load(&mut self) -> Ruleset {
        for (tool, service, pod) in
            [("iptables", "10.96.0.1/32", "10.244.0.2"), ("ip6tables", "fd00::1/128", "[fd01::2]")]
        {
            let rules = NAT.replace("SERVICE ", &format!("{service} ")).replace("POD", pod);
            self.sh(&format!("{tool}-legacy-restore <<'END'\n{rules}\nEND"));
        }
        self.rig.look(ReadMode::Full);
        self.rig.live.clone()
    }
}

fn on_node(test: impl FnOnce(&mut Node<'_>) + Send) {
    in_namespace(|| {
        let directory = tempfile::tempdir().unwrap();
        let lock = &directory.path().join("lock");
        let store = store::Legacy::new(lock.clone(), ProcessTracker::start()).unwrap();
        test(&mut Node { rig: Rig::new(Box::new(store), Vec::new()), lock });
    });
}

fn chain(name: &str) -> Key {
    Scope::new(Backend::IptablesLegacy, Family::Ipv4, "nat").key(Kind::Chain, name)
}

#[test]
fn looking_creates_no_table() {
    on_node(|node| {
        let before = scopes().unwrap();
        node.rig.look(ReadMode::Full);
        assert!(read().unwrap().values().all(|object| object.items.is_empty()));
        assert_eq!(scopes().unwrap(), before);
    });
}

#[test]
fn every_kind_of_damage_is_undone_byte_for_byte() {
    on_node(|node| {
        node.load();
        node.sh("iptables-legacy -A INPUT -m limit --limit 3/s -m recent --set -m quota --quota 99 -j LOG");
        let (want, before) = (node.load(), node.sh(SAVE));
        for damage in [
            "iptables-legacy -t nat -F; iptables-legacy -F",
            "ip6tables-legacy -t nat -F; ip6tables-legacy -t nat -X",
            "iptables-legacy -t nat -N A; iptables-legacy -t nat -I KUBE-SVC-A -j A",
            "iptables-legacy -t nat -E KUBE-SEP-1 OTHER",
        ] {
            node.sh(damage);
            node.rig.restore(&want);
            assert_eq!(node.sh(SAVE), before, "after {damage}");
            assert_eq!(read().unwrap(), want);
        }
    });
}

#[test]
fn the_decoder_reads_what_iptables_prints() {
    on_node(|node| {
        let rules = node.load();
        let lines = node.rig.lines();
        for line in node.sh("iptables-legacy -t nat -S; ip6tables-legacy -t nat -S").lines() {
            assert!(lines.iter().any(|shown| shown == line), "{line} is not in {lines:#?}");
        }
        let routes = LegacyDecoder.paths(&rules);
        assert_eq!(routes.values().map(|route| route.endpoints.len()).collect::<Vec<_>>(), [2, 2]);

        let mut pruned = rules.clone();
        for (key, version) in LegacyDecoder.without(&rules, &|_, endpoint| endpoint.port() == 2) {
            put(&mut pruned, &key, version);
        }
        node.rig.restore(&pruned);
        let left = node.sh("ip6tables-legacy -t nat -S KUBE-SVC-A");
        assert_eq!(left, "-N KUBE-SVC-A\n-A KUBE-SVC-A -j KUBE-SEP-1\n");

        node.rig.mutate_into(fuzz);
        let table = socket::TableSocket::open(&chain("").scope).unwrap().read().unwrap();
        mutations(&mut fastrand::Rng::with_seed(1), table.blob(), 500).for_each(|blob| fuzz(&blob));
    });
}

#[test]
fn other_peoples_counters_survive_a_repair() {
    on_node(|node| {
        let mut want = node.load();
        node.sh(
            "iptables-legacy -t nat -F KUBE-SERVICES; iptables-legacy -t nat -A OUTPUT -c 7 700
                 iptables-legacy -t nat -P INPUT ACCEPT -c 3 300",
        );
        node.rig.look(ReadMode::Full);
        want.insert(chain("OUTPUT"), node.rig.live[&chain("OUTPUT")].clone());
        node.rig.restore(&want);
        let saved = node.sh("iptables-legacy-save -c -t nat");
        assert!(
            saved.contains("[7:700] -A OUTPUT") && saved.contains(":INPUT ACCEPT [3:300]"),
            "{saved}"
        );
    });
}

#[test]
fn an_edit_of_equal_size_is_seen_with_or_without_the_lock() {
    on_node(|node| {
        node.load();
        let edit = "iptables-legacy -t nat -R KUBE-SVC-A 2 -j";
        node.sh(&format!("{edit} EMPTY"));
        let update = node.rig.wait(ReadMode::Poll).remove(0);
        assert_eq!((&update.changes[0].0, update.source), (&chain("KUBE-SVC-A"), Source::Event));
        node.sh(&format!("XTABLES_LOCKFILE=$XTABLES_LOCKFILE.other {edit} KUBE-SEP-1"));
        let update = node.rig.wait(ReadMode::Poll).remove(0);
        assert_eq!((&update.changes[0].0, update.source), (&chain("KUBE-SVC-A"), Source::Poll));
    });
}

#[test]
fn a_plan_is_refused_if_the_table_moved_or_the_lock_is_held() {
    on_node(|node| {
        let want = node.load();
        node.sh("iptables-legacy -t nat -F KUBE-SEP-1");
        node.rig.wait(ReadMode::Events);
        node.sh("XTABLES_LOCKFILE=$XTABLES_LOCKFILE.other iptables-legacy -t nat -R KUBE-SVC-A 2 -j EMPTY");
        assert_eq!(node.rig.apply(&want), Err(ApplyError::Conflict));
        assert_eq!(node.rig.look(ReadMode::Events)[0].changes[0].0, chain("KUBE-SVC-A"));

        // The lock is kept for the next plan, until a poll shows that none is coming.
        let holder = std::fs::File::open(node.lock).unwrap();
        assert!(holder.try_lock().is_err());
        node.rig.look(ReadMode::Poll);
        holder.try_lock().unwrap();
        let pid = format!("(pid {})", std::process::id());
        let reason = (0..3000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            let Err(ApplyError::Locked(reason)) = node.rig.apply(&want) else {
                panic!("not refused")
            };
            reason.contains(&pid).then_some(reason)
        });
        assert_eq!(node.rig.store.warnings(), [reason.expect("the holder's name")]);
        drop(holder);
        node.rig.wait_for_retry();
        node.rig.restore(&want);
        assert!(node.rig.store.warnings().is_empty());
    });
}

#[test]
fn a_lock_that_comes_too_late_for_a_repair_is_let_go() {
    on_node(|node| {
        let want = node.load();
        node.sh("iptables-legacy -t nat -F KUBE-SEP-1");
        node.rig.wait(ReadMode::Events);
        for is_claimed in [false, true] {
            let holder = std::fs::File::open(node.lock).unwrap();
            holder.lock().unwrap();
            node.rig.look(ReadMode::Poll);
            assert!(matches!(node.rig.apply(&want), Err(ApplyError::Locked(_))));
            drop(holder);
            if is_claimed {
                node.rig.wait_for_retry();
                node.rig.look(ReadMode::Poll);
            } else {
                std::thread::sleep(Duration::from_millis(100));
            }
            node.sh("iptables-legacy -w 20 -S");
        }
    });
}

#[test]
fn an_unnamed_write_spans_one_only_if_one_program_used_the_lock() {
    in_namespace(|| {
        let directory = tempfile::tempdir().unwrap();
        let lock = &directory.path().join("lock");
        let store = store::Legacy::new(lock.clone(), ProcessTracker::isolated()).unwrap();
        let mut node = Node { rig: Rig::new(Box::new(store), Vec::new()), lock };
        node.load();
        for (writes, span) in [(1, Span::One), (2, Span::Many), (1, Span::One)] {
            node.sh(&"iptables-legacy -t nat -A EMPTY\n".repeat(writes));
            assert_eq!(node.rig.wait(ReadMode::Events)[0].span, span, "{writes}");
        }
    });
}

#[test]
fn the_chain_that_the_kernel_refuses_is_named() {
    on_node(|node| {
        node.load();
        node.sh("ipset create gone hash:ip; iptables-legacy -t nat -A EMPTY -m set --match-set gone src");
        node.rig.look(ReadMode::Full);
        let mut want = node.rig.live.clone();
        node.sh("iptables-legacy -t nat -F; iptables-legacy -t nat -X; ipset destroy gone");
        node.rig.look(ReadMode::Full);
        let Err(ApplyError::Objects { keys, .. }) = node.rig.apply(&want) else {
            panic!("not refused")
        };
        assert_eq!(keys, [chain("EMPTY")]);
        want.insert(chain("EMPTY"), Arc::default());
        node.rig.restore(&want);
    });
}

#[test]
fn rules_in_both_back_ends_are_warned_of() {
    on_node(|node| {
        let mut nft = split::NftProbe::default();
        node.sh("iptables-nft -A INPUT; iptables-nft -F");
        assert!(!nft.has_rules().unwrap());
        node.sh("iptables-nft -A INPUT");
        node.load();
        node.rig.look(ReadMode::Poll);
        assert_eq!(node.rig.store.warnings(), [split::WARNING]);
    });
}
