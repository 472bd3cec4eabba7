//! Every kind of statement and set, flushed and restored, and the elements of volatile sets.

use std::net::UdpSocket;

use fastrand::Rng;

use super::{Bench, nft_listing};
use crate::kernel::store::{ReadMode, Store};
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::decoder::RuleDecoder;
use crate::model::object::Item;
use crate::rules::NftDecoder;
use crate::rules::fixtures::*;
use crate::wire::nftables::codec;

const FLUSH: &str = "nft flush ruleset";

fn guarding(table: &str) -> Bench {
    let mut bench = Bench::new();
    bench.configure(&[table]);
    bench.look(ReadMode::Full);
    bench
}

/// `nft` lists some elements in the order of a hash table, so their lines are taken apart.
fn listing() -> Vec<String> {
    let mut parts = Vec::new();
    for block in nft_listing() {
        let Some((head, elements)) = block.split_once("elements = {") else {
            parts.push(block);
            continue;
        };
        let elements = elements.split([',', '|', '}']).map(str::trim).filter(|it| !it.is_empty());
        parts.extend(elements.map(|it| format!("{head}{}", it.split(" expires ").next().unwrap())));
    }
    parts.sort();
    parts
}

/// The seconds that an element has left, if it is in the set `t s` and expires.
fn seconds_left(element: &str) -> Option<u64> {
    let listed: serde_json::Value = serde_json::from_str(&sh("nft -j list set t s")).unwrap();
    let elements = listed["nftables"][1]["set"]["elem"].as_array()?;
    elements.iter().find(|it| it["elem"]["val"] == element)?["elem"]["expires"].as_u64()
}

fn elements() -> Vec<String> {
    let all = listing().into_iter();
    all.filter_map(|line| Some(line.rsplit_once('|')?.1.split(' ').next()?.to_owned()))
        .filter(|word| word.starts_with("10."))
        .collect()
}

#[test]
fn every_kind_of_statement_and_set_comes_back() {
    in_namespace(|| {
        let mut rng = Rng::with_seed(13);
        for family in NATIVE_FAMILIES {
            let mut rules = [EVERYDAY_RULES, RARE_RULES].map(|it| rules_for(it, family)).concat();
            rng.shuffle(&mut rules);
            let table = native_table(family, &rules);
            // Once as a dump tells of it, and once as events do.
            feed("nft -f -", &table);
            let mut bench = guarding("t");
            bench.survives(FLUSH, listing);
            feed("nft -f -", &format!("flush ruleset\n{table}"));
            bench.survives(FLUSH, listing);
            bench.survives(&format!("nft flush table {family} t"), listing);
            sh(FLUSH);
        }
    });
}

#[test]
fn generated_rules_of_several_statements_come_back() {
    in_namespace(|| {
        let all = [EVERYDAY_RULES, RARE_RULES].map(|list| rules_for(list, "ip")).concat();
        // Matches that say nothing of the transport protocol go with any rule.
        let is_general = |rule: &&str| {
            ["iif", "meta mark", "ct state", "ip saddr", "fib", "limit", "quota", "osf"]
                .iter()
                .any(|word| rule.starts_with(word))
        };
        let matches = all.iter().filter_map(|rule| rule.strip_suffix(" accept")).filter(is_general);
        let matches: Vec<_> = matches.filter(|it| !it.contains("dport")).collect();
        let mut bench = guarding("t");
        for seed in 0..4 {
            let mut rng = Rng::with_seed(seed);
            let rule =
                |_| format!("{} {}", rng.choice(&matches).unwrap(), rng.choice(&all).unwrap());
            feed("nft -f -", &native_table("ip", &Vec::from_iter((0..100).map(rule))));
            bench.survives(FLUSH, listing);
            sh(FLUSH);
        }
    });
}

#[test]
fn hooks_on_devices_and_conntrack_objects_come_back() {
    in_namespace(|| {
        feed(
            "nft -f -",
            r#"table netdev t {
            set s { type ipv4_addr; flags timeout; elements = { 10.0.0.1 timeout 1h }; }
            chain in { type filter hook ingress device "lo" priority -500; ip saddr @s drop; }
            }
            table ip t {
            ct expectation data { protocol tcp; dport 20; timeout 1m; size 9; l3proto ip; }
            chain in { type filter hook input priority 0; policy drop; ct expectation set "data"; }
            }"#,
        );
        guarding("t").survives(FLUSH, listing);
    });
}

#[test]
fn a_constant_set_that_was_made_with_other_elements_comes_back() {
    in_namespace(|| {
        let table = |port| {
            format!(
                "nft 'flush ruleset; table t {{
            set s {{ type inet_service; flags constant; elements = {{ {port} }}; }}
            chain c {{ tcp dport @s accept; }}; }}'"
            )
        };
        sh(&table(22));
        guarding("t").survives(&table(23), listing);
    });
}

#[test]
fn elements_come_back_with_the_time_that_they_had_left() {
    in_namespace(|| {
        sh("nft 'table t { set s { type ipv4_addr; timeout 1h; }; }'");
        let mut bench = guarding("t");
        sh("nft add element t s { 10.0.0.1 expires 10m, 10.0.0.2 timeout 2h, 10.0.0.3 timeout 1s, 10.0.0.4 }
            nft delete element t s { 10.0.0.4 }");
        bench.follow();
        while seconds_left("10.0.0.3").is_some() {}
        bench.survives(FLUSH, listing);
        assert_eq!(elements(), ["10.0.0.1", "10.0.0.2"]);
        assert!((500..600).contains(&seconds_left("10.0.0.1").unwrap()));
        assert!((7100..7200).contains(&seconds_left("10.0.0.2").unwrap()));
    });
}

#[test]
fn a_flushed_or_replaced_set_does_not_get_its_old_elements() {
    let table = "table t { set s { type ipv4_addr; flags timeout; }; }";
    for emptying in ["flush set t s".to_owned(), format!("flush ruleset; {table}")] {
        in_namespace(|| {
            sh(&format!("nft '{table}; add element t s {{ 10.0.0.1 }}'"));
            let mut bench = guarding("t");
            sh(&format!("nft '{emptying}; add element t s {{ 10.0.0.2 }}'"));
            bench.survives(FLUSH, listing);
            assert_eq!(elements(), ["10.0.0.2"], "after `{emptying}`");
        });
    }
}

#[test]
fn the_end_of_an_expired_range_does_not_cut_a_wider_one() {
    in_namespace(|| {
        sh("nft 'table t { set s { type ipv4_addr; flags interval,timeout; }; }'");
        let mut bench = guarding("t");
        sh("nft add element t s { 10.0.1.0/24 timeout 100ms }");
        bench.follow();
        while !elements().is_empty() {}
        sh("nft add element t s { 10.0.0.0/16 timeout 1h }");
        bench.survives(FLUSH, listing);
        assert_eq!(elements(), ["10.0.0.0/16"]);
    });
}

#[test]
fn what_traffic_added_comes_back_after_a_full_read_but_not_for_kube_proxy() {
    for (table, expected) in [("t", &["10.0.0.1"][..]), ("kube-proxy", &[])] {
        in_namespace(|| {
            sh(&format!(
                "ip link set lo up; ip addr add 10.0.0.1/32 dev lo
                nft 'table {table} {{ set s {{ type ipv4_addr; size 9; flags dynamic,timeout; }}
                chain c {{ type filter hook output priority 0
                update @s {{ ip daddr timeout 1h limit rate 1/second counter }}; }}; }}'"
            ));
            let mut bench = guarding(table);
            UdpSocket::bind("10.0.0.1:0").unwrap().send_to(&[], "10.0.0.1:9").unwrap();
            assert!(bench.look(ReadMode::Full).iter().all(|update| update.changes.is_empty()));
            assert_eq!(elements(), ["10.0.0.1"]);
            bench.survives(FLUSH, Vec::new);
            assert_eq!(elements(), expected, "in {table}");
        });
    }
}

#[test]
fn a_map_comes_back_empty_if_the_kernel_refuses_its_elements() {
    in_namespace(|| {
        sh("nft 'table t { map s { type ipv4_addr : verdict; flags timeout; }; }'");
        let mut bench = guarding("t");
        let want = bench.live.clone();
        sh("nft 'add chain t other; add element t s { 10.0.0.1 : jump other }'; nft flush ruleset");
        bench.follow();
        bench.store.apply(&bench.plan(&want), &bench.live).unwrap();
        bench.follow();
        assert!(bench.plan(&want).is_empty() && elements().is_empty());
    });
}

#[test]
fn a_large_set_of_bans_comes_back() {
    in_namespace(|| {
        let bans = (0..20_000).map(|n| format!("10.1.{}.{} timeout 1h", n >> 8, n & 0xff));
        let bans = Vec::from_iter(bans).join(",");
        feed(
            "nft -f -",
            &format!(
                "table t {{ set s {{ type ipv4_addr; flags timeout; elements = {{ {bans} }}; }}; }}"
            ),
        );
        guarding("t").survives(FLUSH, Vec::new);
        assert_eq!(elements().len(), 20_000);
    });
}

#[test]
fn a_meter_saved_without_its_name_means_the_same_as_with_any() {
    in_namespace(|| {
        sh("nft 'table t { chain c { meter a { ip saddr counter }; meter b { ip saddr counter }
            meter c { ip daddr counter }; }; }'");
        let live = guarding("t").live;
        let (key, chain) = live.iter().find(|(key, _)| key.name == *"c").unwrap();
        let [a, b, c] = &chain.items[..] else { panic!("{chain:?}") };
        let saved = Item::rule(0, &codec::without_meter_names(&a.body));
        assert_ne!(saved.hash, a.hash);
        assert!(NftDecoder.same_meaning(key, &saved, a) && NftDecoder.same_meaning(key, a, &saved));
        assert!(!NftDecoder.same_meaning(key, a, b) && !NftDecoder.same_meaning(key, &saved, c));
    });
}
