//! The standby against the real kernel. Its traffic is tested end to end.

use std::collections::BTreeSet;

use super::mirror::Mirror;
use super::{Source, StandbyMode};
use super::{Standby, TABLE_PREFIX, new_scope};
use crate::kernel::nftables::read;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::key::{Family, Key};
use crate::model::object::{Ruleset, changes, items_of};
use crate::model::status::StandbyState;
use crate::rules::fixtures::*;

fn moved(old: &Ruleset, new: &Ruleset) -> Vec<Key> {
    changes(old, new).into_iter().map(|(key, _)| key).collect()
}

fn listing() -> String {
    sh(&format!("nft list table ip \"$(nft list tables | grep -o '{TABLE_PREFIX}.*')\""))
}

/// The table's lines and elements, less the numbers in names.
fn content() -> BTreeSet<String> {
    let text = listing().replace("elements = {", "").replace([',', '}'], "");
    let unnamed = |line: &str| line.split("shape-").next().unwrap_or_default().trim().to_owned();
    text.lines().skip(1).map(unnamed).collect()
}

/// A child that another test has forked holds the socket until it runs its program.
fn wait_for_removal() {
    sh("timeout 30 sh -c 'while nft list tables | grep -q standby; do sleep 0.01; done'");
}

fn started(expected: &Ruleset, live: &Ruleset) -> Standby {
    let mut standby = Standby::start(StandbyMode::KeptUp, || {}).unwrap();
    standby.follow(Some(Source { store: "nf_tables", expected, live, changed: &[] }));
    assert_eq!(standby.status().state, StandbyState::Active, "{:?}", standby.status());
    standby
}

#[test]
fn following_changes_ends_in_the_table_that_a_fresh_start_builds() {
    in_namespace(|| {
        let mut rng = fastrand::Rng::with_seed(3);
        for layout in LAYOUTS {
            let mut rules = load(layout, &[service(&[1])]);
            let mut standby = started(&rules, &rules);
            for _ in 0..3 {
                let name = listing().lines().next().map(String::from);
                for _ in 0..4 {
                    let mut services = Vec::new();
                    for _ in 0..rng.usize(1..5) {
                        let pods = Vec::from_iter(rng.u16(1..3)..rng.u16(3..6));
                        services.push(Service { sticky: rng.u8(..4) == 0, ..service(&pods) });
                    }
                    let old = std::mem::replace(&mut rules, load(layout, &services));
                    standby.follow(Some(Source {
                        store: "nf_tables",
                        expected: &rules,
                        live: &rules,
                        changed: &moved(&old, &rules),
                    }));
                    assert_eq!(standby.status().frontends, services.len() * 2);
                }
                assert_eq!(listing().lines().next().map(String::from), name, "it was rebuilt");
                let followed = content();
                standby.follow(None);
                wait_for_removal();
                standby.follow(Some(Source {
                    store: "nf_tables",
                    expected: &rules,
                    live: &rules,
                    changed: &[],
                }));
                assert_eq!(followed, content());
            }
            drop(standby);
            wait_for_removal();
        }
    });
}

#[test]
fn an_edit_is_as_large_as_the_change_and_a_rewrite_or_damage_is_none() {
    in_namespace(|| {
        for layout in LAYOUTS {
            let mut services: Vec<_> = (0..20).map(|n| service(&[n, 100])).collect();
            let first = load(layout, &services);
            let mut mirror = Mirror::new(new_scope(Family::Ipv4));
            assert!(mirror.follow(&first, &first, &[]).len() < 25, "chains are shared");

            services[3].endpoints.reverse();
            let second = load(layout, &services);
            let all = Vec::from_iter(second.keys().cloned());
            assert!(mirror.follow(&second, &second, &all).is_empty());
            assert!(mirror.follow(&second, &Ruleset::default(), &all).is_empty());

            services[7].endpoints[1] = 101;
            let third = load(layout, &services);
            let plan = mirror.follow(&third, &third, &moved(&second, &third));
            let added: usize = plan.iter().map(|edit| items_of(edit.want.as_ref()).len() - 1).sum();
            assert!((2..=3).contains(&added), "{layout:?}: {added}");
        }
    });
}

#[test]
fn exemptions_are_copied_outlast_a_flush_and_are_widened_if_they_must_be() {
    in_namespace(|| {
        let expected = load(Layout::Iptables, &[service(&[1])]);
        let mut standby = started(&expected, &expected);
        let mut live = expected.clone();
        let mut after = |standby: &mut Standby, script: &str| {
            sh(&format!("nat() {{ iptables-nft -t nat \"$@\"; }}; {script}"));
            let old = std::mem::replace(&mut live, read().unwrap());
            standby.follow(Some(Source {
                store: "nf_tables",
                expected: &expected,
                live: &live,
                changed: &moved(&old, &live),
            }));
            listing()
        };
        let text = after(
            &mut standby,
            "nat -N X; nat -I PREROUTING -i eth+ -j X; nat -A X -p udp -m multiport --dports 1,5:7 -j ACCEPT
             nat -I POSTROUTING ! -s 10.1.0.0/20 -j RETURN; nat -A PREROUTING -s 10.9.9.9 -j ACCEPT",
        );
        for rule in ["iifname \"eth*\" udp dport 5-7 accept", "ip saddr != 10.1.0.0/20 accept"] {
            assert!(text.contains(rule), "{text}");
        }
        assert!(!text.contains("10.9.9.9"), "a rule behind the jump exempts nothing");
        assert_eq!(standby.status().notes, [""; 0]);

        let text =
            after(&mut standby, "nat -I OUTPUT -d 10.96.0.1 -m owner --uid-owner 7 -j RETURN");
        assert!(text.contains("ip daddr 10.96.0.1 accept"), "{text}");
        assert!(standby.status().notes.concat().contains("translates less at output"));
        assert_eq!(after(&mut standby, "nat -F"), text);

        after(&mut standby, "nat -A PREROUTING -j ACCEPT; nat -A PREROUTING -j KUBE-SERVICES");
        assert!(standby.status().notes.concat().contains("translates nothing at prerouting"));
        assert!(!standby.carries(&cluster_ip(0)));
    });
}

#[test]
fn what_cannot_be_copied_is_left_out_and_named() {
    in_namespace(|| {
        load(Layout::Iptables, &[service(&[1, 2]), service(&[3]), service(&[4])]);
        sh("iptables-nft -t nat -I KUBE-SVC-0 -m statistic --mode random --probability 0.1 -j KUBE-SEP-0-1
            iptables-nft -t nat -I KUBE-EXT-1 -m length --length 60 -j RETURN");
        let rules = read().unwrap();
        let standby = started(&rules, &rules);
        let carried = [cluster_ip(0), node_port(0), cluster_ip(1), node_port(1), node_port(2)];
        assert_eq!(carried.map(|it| standby.carries(&it)), [false, false, true, false, true]);
        let notes = standby.status().notes.join("\n");
        assert!(
            notes.contains("10.96.0.1:80/tcp of test/s0: its connections are not shared evenly")
        );
        assert!(notes.contains("of test/s1: it depends on `[length options]`"), "{notes}");
    });
}

#[test]
fn with_nothing_to_copy_there_is_no_table() {
    in_namespace(|| {
        let (rules, none) = (load(Layout::Nftables, &[service(&[1])]), Ruleset::default());
        let mut standby = started(&rules, &rules);
        standby.follow(Some(Source {
            store: "nf_tables",
            expected: &none,
            live: &none,
            changed: &moved(&rules, &none),
        }));
        wait_for_removal();
        assert!(standby.status().notes.concat().contains("nothing to copy"));
        standby.follow(Some(Source {
            store: "nf_tables",
            expected: &rules,
            live: &rules,
            changed: &moved(&none, &rules),
        }));
        assert!(listing().contains("10.244.0.1 . 8080"));
    });
}
