//! The printer against `nft list`, on rules that `nft` wrote to the real kernel.

use std::collections::BTreeMap;

use crate::kernel::nftables::read;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Family, Kind};
use crate::model::object::Item;
use crate::rules::NftDecoder;
use crate::rules::fixtures::*;
use crate::wire::netlink::attr::Put;
use crate::wire::nftables::uapi::*;

/// Loads the rules, and gives each one's stored form and text.
fn printed(family: &str, rules: &[impl AsRef<str>]) -> Vec<(Item, String)> {
    sh("nft flush ruleset");
    feed("nft -f -", &native_table(family, rules));
    let ruleset = read().unwrap();
    let (key, chain) = ruleset.iter().find(|(key, _)| key.name == *"c").unwrap();
    assert_eq!(chain.items.len(), rules.len());
    chain.items.iter().map(|item| (item.clone(), NftDecoder.show_item(key, chain, item))).collect()
}

#[test]
fn everyday_rules_print_as_nft_prints_them() {
    in_namespace(|| {
        let mut wrong = Vec::new();
        for family in NATIVE_FAMILIES {
            let printed = printed(family, &rules_for(EVERYDAY_RULES, family));
            let listing = sh(&format!("nft --stateless list chain {family} t c"));
            let listed: Vec<_> = listing.lines().filter_map(|it| it.strip_prefix("\t\t")).collect();
            assert_eq!(listed.len(), printed.len());
            for ((_, text), listed) in printed.iter().zip(listed) {
                if text != listed {
                    wrong.push(format!("{family}: `{text}` for `{listed}`"));
                }
            }
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    });
}

/// Rules that differ only in a match that another may imply, in its place, or in a detail.
const SIMILAR: [&str; 12] = [
    "th dport 22 accept",
    "meta l4proto tcp counter tcp dport 22 accept",
    "counter tcp dport 22 accept",
    "meta l4proto tcp ip saddr 10.0.0.1 tcp dport 22 accept",
    "ip saddr 10.0.0.1 tcp dport 22 accept",
    "meta nfproto ipv4 tcp dport 22 accept",
    "meta protocol ip ip saddr 10.0.0.1 accept",
    "@nh,96,32 0x0a000001 accept",
    "@ll,48,48 0x020000000001 accept",
    "iifname \"eth*\" accept",
    "iifname \"eth\\*\" accept",
    "iifname \"eth\" accept",
];

#[test]
fn different_rules_print_differently() {
    in_namespace(|| {
        let rules =
            [rules_for(EVERYDAY_RULES, "inet"), rules_for(RARE_RULES, "inet"), SIMILAR.into()];
        let mut seen = BTreeMap::new();
        for ((item, text), rule) in printed("inet", &rules.concat()).into_iter().zip(rules.concat())
        {
            let (hash, other) = *seen.entry(text.clone()).or_insert((item.hash, rule));
            assert_eq!(hash, item.hash, "`{rule}` and `{other}` both print as `{text}`");
        }
    });
}

/// Some kernels in the tests cannot hold this statement.
#[test]
fn a_queue_prints_with_its_flags_and_range() {
    let mut body = Vec::new();
    body.nest(NFTA_RULE_EXPRESSIONS, |out| {
        out.nest(NFTA_LIST_ELEM, |out| {
            out.put_text(NFTA_EXPR_NAME, b"queue");
            out.nest(NFTA_EXPR_DATA, |out| {
                for (kind, value) in
                    [(NFTA_QUEUE_NUM, 2), (NFTA_QUEUE_TOTAL, 4), (NFTA_QUEUE_FLAGS, 3)]
                {
                    out.put(kind, &u16::to_be_bytes(value));
                }
            });
        });
    });
    assert_eq!(
        super::rule(Family::Inet, &Item::rule(0, &body)),
        "queue flags bypass,fanout to 2-5"
    );
}

#[test]
fn in_a_table_of_iptables_each_rule_has_its_own_tools_syntax() {
    in_namespace(|| {
        sh("iptables-nft -A INPUT -p tcp --dport 22 -j ACCEPT
            nft 'add rule filter INPUT tcp dport 23 accept
            add rule filter INPUT ct state new counter accept
            add chain filter input { type filter hook input priority 0; policy drop; }
            add rule filter input tcp dport 24 counter accept'");
        let (rules, mut lines) = (read().unwrap(), Vec::new());
        for (key, chain) in BTreeMap::from_iter(rules.iter().filter(|it| it.0.kind == Kind::Chain))
        {
            lines.push(NftDecoder.show_object(key, chain));
            lines.extend(chain.items.iter().map(|item| NftDecoder.show_item(key, chain, item)));
        }
        assert_eq!(
            lines,
            [
                ":INPUT ACCEPT",
                "-A INPUT -p tcp -m tcp --dport 22 -j ACCEPT",
                "tcp dport 23 accept",
                "ct state new counter accept",
                "chain ip filter input { type filter hook input priority 0; policy drop; }",
                "tcp dport 24 counter accept"
            ]
        );
    });
}
