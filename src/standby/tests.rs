//! The standby against the real kernel. Its traffic is tested end to end.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::loader::{encode, new_scope};
use super::mirror::Mirror;
use super::outage::{Damage, Outage, outage};
use super::shared::lock;
use super::table::Stage;
use super::{Source, Standby, StandbyMode, TABLE_PREFIX, layout, lease};
use crate::kernel::nftables::session::Session;
use crate::kernel::nftables::{read, standby_tables};
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::decoder::RuleDecoder;
use crate::model::incident::{Drift, DriftKind};
use crate::model::key::{Backend, Family, Key};
use crate::model::object::{Ruleset, changes, items_of};
use crate::model::status::StandbyState;
use crate::model::update::Plan;
use crate::rules::NftDecoder;
use crate::rules::fixtures::*;
use crate::wire::nftables::commit::{Commit, UNSEEN_PORT};

fn moved(old: &Ruleset, new: &Ruleset) -> Vec<Key> {
    changes(old, new).into_iter().map(|(key, _)| key).collect()
}

fn listing() -> String {
    let name = format!("$(nft list tables | grep -o '{TABLE_PREFIX}.*')");
    sh(&format!("nft list table ip \"{name}\" | sed 's/ expires [0-9ms]*//'"))
}

/// The table's lines and elements.
fn content() -> BTreeSet<String> {
    let text = listing()
        .replace("\tflags owner\n", "")
        .replace("elements = {", "")
        .replace([',', '}'], "");
    text.lines().skip(1).map(|line| line.trim().to_owned()).collect()
}

fn tables() -> String {
    sh("nft list tables | grep standby || true")
}

fn settle(standby: &Standby) {
    let number = lock(&standby.shared.state).requested;
    standby.shared.await_request(number, Instant::now() + Duration::from_secs(60));
}

fn hand_over(standby: &mut Standby, expected: &Ruleset, live: &Ruleset) {
    standby.follow(Some(Source { store: "nf_tables", expected, live }));
}

fn follow(standby: &mut Standby, rules: &Ruleset) {
    hand_over(standby, rules, rules);
    settle(standby);
}

fn set_raised(standby: &mut Standby, is_raised: bool) {
    standby.set_raised(is_raised);
    settle(standby);
}

fn started(mode: StandbyMode, rules: &Ruleset) -> Standby {
    let mut standby = Standby::start(mode, || {}).unwrap();
    follow(&mut standby, rules);
    assert_eq!(standby.take_failures(), [""; 0]);
    standby
}

#[test]
fn following_changes_ends_in_the_table_that_a_fresh_start_builds() {
    in_namespace(|| {
        let mut rng = fastrand::Rng::with_seed(3);
        for layout in LAYOUTS {
            let mut rules = load(layout, &[service(&[1])]);
            let mut standby = started(StandbyMode::KeptUp, &rules);
            for _ in 0..3 {
                let name = tables();
                for _ in 0..4 {
                    let mut services = Vec::new();
                    for _ in 0..rng.usize(1..5) {
                        let pods = Vec::from_iter(rng.u16(1..3)..rng.u16(3..6));
                        services.push(Service { sticky: rng.u8(..4) == 0, ..service(&pods) });
                    }
                    rules = load(layout, &services);
                    follow(&mut standby, &rules);
                    assert_eq!(standby.status().frontends, services.len() * 2);
                }
                assert_eq!(tables(), name, "it was rebuilt");
                let followed = content();
                standby.follow(None);
                settle(&standby);
                assert_eq!(tables(), "");
                follow(&mut standby, &rules);
                assert_eq!(followed, content());
            }
        }
    });
}

#[test]
fn an_edit_is_as_large_as_the_change_and_a_rewrite_or_damage_is_none() {
    in_namespace(|| {
        for layout in LAYOUTS {
            let mut services: Vec<_> = (0..20).map(|n| service(&[n, 100])).collect();
            let first = load(layout, &services);
            let (mut mirror, scope) = (Mirror::new(Family::Ipv4), new_scope(Family::Ipv4));
            mirror.follow(&NftDecoder, &first, &first, &[], true);
            let elements = |plan: Plan| -> usize {
                let maps =
                    plan.iter().filter(|edit| edit.key.name.to_string().starts_with("address"));
                maps.map(|edit| items_of(edit.want.as_ref()).len()).sum()
            };
            assert!(mirror.table.creation(&scope, Stage::Both).len() < 15, "chains are shared");
            assert_eq!(elements(mirror.table.creation(&scope, Stage::Both)), 20 + 40);
            assert_eq!(elements(mirror.table.creation(&scope, Stage::First)), 20 + 20);
            mirror.table.settle();

            services[3].endpoints.reverse();
            let second = load(layout, &services);
            let all = Vec::from_iter(second.keys().cloned());
            mirror.follow(&NftDecoder, &second, &second, &all, true);
            mirror.follow(&NftDecoder, &second, &Ruleset::default(), &all, true);
            assert!(!mirror.table.settle());

            services[7].endpoints[1] = 101;
            let third = load(layout, &services);
            mirror.follow(&NftDecoder, &third, &third, &moved(&second, &third), true);
            assert_eq!(elements(mirror.table.edits(&scope)), 2, "the endpoint and the dummy");
        }
    });
}

#[test]
fn on_demand_it_is_in_the_kernel_only_while_raised_and_never_stale() {
    in_namespace(|| {
        // Enough for a load in two stages.
        let mut services: Vec<_> = (0..30).map(|n| service(&[n, 100, 101, 102])).collect();
        let first = load(Layout::Nftables, &services);
        let kept_up = started(StandbyMode::KeptUp, &first);
        let whole = content();
        drop(kept_up);
        assert_eq!(endpoint_count(&whole), 30 * 4 * 2);

        let mut standby = started(StandbyMode::OnDemand, &first);
        assert_eq!((tables(), standby.status().state), (String::new(), StandbyState::Off));
        assert!(standby.load_time().is_some());
        set_raised(&mut standby, true);
        assert_eq!((content(), standby.status().state), (whole, StandbyState::Active));
        let name = tables();
        set_raised(&mut standby, false);
        assert_eq!(tables(), "");

        services[0].endpoints[0] = 200;
        let second = load(Layout::Nftables, &services);
        hand_over(&mut standby, &second, &second);
        for is_raised in [true, false, true, false, true] {
            standby.set_raised(is_raised);
        }
        settle(&standby);
        assert!(listing().contains("10.244.0.200 ") && !listing().contains("10.244.0.0 "));
        assert_ne!(tables(), name, "a saved ruleset may hold the old name");
        follow(&mut standby, &first);
        assert!(!listing().contains("10.244.0.200 "), "it follows while raised");

        let name = tables();
        standby.set_mode(StandbyMode::KeptUp);
        set_raised(&mut standby, false);
        assert_eq!(tables(), name);
        standby.set_mode(StandbyMode::Never);
        settle(&standby);
        assert_eq!((tables(), standby.load_time()), (String::new(), None));
    });
}

fn endpoint_count(lines: &BTreeSet<String>) -> usize {
    lines.iter().filter(|line| line.ends_with(" . 8080")).count()
}

#[test]
fn exemptions_are_copied_outlast_a_flush_and_are_widened_if_they_must_be() {
    in_namespace(|| {
        let expected = load(Layout::Iptables, &[service(&[1])]);
        let mut standby = started(StandbyMode::KeptUp, &expected);
        let after = |standby: &mut Standby, script: &str| {
            sh(&format!("nat() {{ iptables-nft -t nat \"$@\"; }}; {script}"));
            hand_over(standby, &expected, &read().unwrap());
            settle(standby);
            listing()
        };
        let text = after(
            &mut standby,
            "nat -N KUBE-API; nat -I PREROUTING -i eth+ -j KUBE-API
             nat -A KUBE-API -p udp -m multiport --dports 1,5:7 -j ACCEPT
             nat -I POSTROUTING ! -s 10.1.0.0/20 -j RETURN; nat -A PREROUTING -s 10.9.9.9 -j ACCEPT",
        );
        for rule in [
            "iifname \"eth*\" jump shared-",
            "udp dport 5-7 accept",
            "ip saddr != 10.1.0.0/20 accept",
        ] {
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
        assert_eq!(standby.history().at(None).unwrap().families, [Family::Ipv6]);
    });
}

#[test]
fn an_operators_chain_is_nobodys_service() {
    in_namespace(|| {
        load(Layout::Iptables, &[service(&[1])]);
        sh(
            "iptables-nft -t nat -N KUBE-API; iptables-nft -t nat -A PREROUTING -j KUBE-API
            iptables-nft -t nat -A KUBE-API -d 192.0.2.9 -p tcp --dport 6443 -j DNAT --to 10.0.0.1",
        );
        let frontends: BTreeSet<_> = NftDecoder.paths(&read().unwrap()).into_keys().collect();
        assert_eq!(frontends, [cluster_ip(0), node_port(0)].into());
    });
}

#[test]
fn what_cannot_be_copied_is_left_out_and_named() {
    in_namespace(|| {
        load(Layout::Iptables, &[service(&[1, 2]), service(&[3]), service(&[4])]);
        sh("iptables-nft -t nat -I KUBE-SVC-0 -m statistic --mode random --probability 0.1 -j KUBE-SEP-0-1
            iptables-nft -t nat -I KUBE-EXT-1 -m length --length 60 -j RETURN");
        let standby = started(StandbyMode::KeptUp, &read().unwrap());
        let left_out = standby.history().at(None).unwrap().left_out;
        assert_eq!(left_out, [cluster_ip(0), node_port(0), node_port(1)].into());
        assert_eq!(standby.status().frontends, 3);
        let notes = standby.status().notes.join("\n");
        assert!(
            notes.contains("10.96.0.1:80/tcp of test/s0: its connections are not shared evenly")
        );
        assert!(notes.contains("of test/s1: it depends on `[length options]`"), "{notes}");
    });
}

#[test]
fn the_layout_of_kube_proxy_1_36_is_copied_whole() {
    in_namespace(|| {
        feed("nft -f -", NEWER_NFTABLES);
        let standby = started(StandbyMode::KeptUp, &read().unwrap());
        assert_eq!((standby.status().frontends, standby.status().notes), (3, Vec::new()));
        assert_eq!(standby.history().at(None).unwrap().families, [Family::Ipv4, Family::Ipv6]);
        let text = listing();
        assert!(text.contains("10.96.0.2 . tcp . 80 . none : 10.244.0.3 . 8080"), "{text}");
        assert!(text.contains("ip saddr 10.244.0.0/16 meta priority set numgen"), "{text}");
        assert!(!text.contains("ip daddr 10.96."), "a node port depends on no cluster IP: {text}");
    });
}

#[test]
fn the_table_says_what_to_do_with_a_saved_copy_and_nft_loads_it() {
    in_namespace(|| {
        let rules = load(Layout::Iptables, &[Service { sticky: true, ..service(&[1, 2]) }]);
        let standby = started(StandbyMode::KeptUp, &rules);
        let saved = listing();
        assert!(saved.contains("delete this table") && saved.contains("chain learn-"), "{saved}");
        drop(standby);
        feed("nft -f -", &saved);
    });
}

#[test]
fn with_nothing_to_copy_there_is_no_table() {
    in_namespace(|| {
        let (rules, none) = (load(Layout::Nftables, &[service(&[1])]), Ruleset::default());
        let mut standby = started(StandbyMode::KeptUp, &rules);
        follow(&mut standby, &none);
        assert_eq!((tables(), standby.load_time()), (String::new(), None));
        assert!(standby.status().notes.concat().contains("nothing to copy"));
        follow(&mut standby, &rules);
        assert!(listing().contains("10.244.0.1 . 8080"));
    });
}

/// Loads two Services and `setup`, keeps a standby up, runs `script` and judges what that did.
fn outage_after(setup: &str, script: &str, kind: DriftKind) -> Outage {
    let run = |script| sh(&format!("nat() {{ iptables-nft -t nat \"$@\"; }}; {script}"));
    load(Layout::Iptables, &[service(&[1, 2]), service(&[3])]);
    run("iptables-nft -N KUBE-FORWARD; iptables-nft -A FORWARD -j KUBE-FORWARD");
    run(setup);
    judge(Backend::IptablesNft, kind, || run(script))
}

fn judge(backend: Backend, kind: DriftKind, damage: impl FnOnce() -> String) -> Outage {
    let expected = read().unwrap();
    let standby = started(StandbyMode::KeptUp, &expected);
    let since = Instant::now();
    damage();
    let live = read().unwrap();
    let mut keys = moved(&expected, &live);
    keys.retain(|key| expected.contains_key(key));
    let mut routes = NftDecoder.paths(&expected);
    routes.retain(|_, route| route.via.iter().any(|key| keys.contains(key)));
    let drift = &[Drift { backend, owner: "kube-proxy".into(), kind, objects: 1 }];
    let (expected, base_chains, keys, routes) = (&expected, &live, &keys[..], &routes);
    let damage = Damage { expected, base_chains, drift, keys, routes, since, until: None };
    outage(&damage, &standby.history())
}

/// A script that turns a chain's rules round.
fn reversed(chain: &str) -> String {
    format!(
        "(echo '*nat'; echo ':{chain} -'; nat -S {chain} | grep '^-A' | tac; echo COMMIT) |
         iptables-nft-restore -n"
    )
}

#[test]
fn it_claims_only_the_traffic_that_it_carried() {
    use DriftKind::{Deleted, Flushed, Reordered, Replaced};
    use Outage::{NothingCut, UntilRepair};

    const UNEVEN: &str =
        "nat -I KUBE-SVC-0 -m statistic --mode random --probability 0.1 -j KUBE-SEP-0-1";
    const HOST_PORT: &str = "nat -N CNI-HOSTPORT-DNAT; nat -A PREROUTING -j CNI-HOSTPORT-DNAT
        nat -A CNI-HOSTPORT-DNAT -p tcp --dport 81 -j DNAT --to 10.244.0.9:80";
    let carried = Outage::Carried(Duration::ZERO);
    in_namespace(|| {
        for (setup, script, kind, wanted) in [
            ("", "nat -F", Flushed, carried),
            ("", "nat -F; iptables-nft -F", Flushed, carried),
            ("", "nat -D PREROUTING 1", Deleted, carried),
            ("", "nat -F KUBE-POSTROUTING", Flushed, carried),
            (UNEVEN, "nat -F KUBE-SVC-1", Flushed, carried),
            ("iptables-nft -P FORWARD DROP", "nat -F", Flushed, carried),
            ("", "iptables-nft -F", Flushed, NothingCut),
            ("iptables-nft -P FORWARD DROP", "iptables-nft -F", Flushed, UntilRepair),
            ("iptables-nft -P FORWARD DROP", "nat -F; iptables-nft -F", Flushed, UntilRepair),
            (
                "iptables-nft -A FORWARD -j REJECT",
                "iptables-nft -D FORWARD 1",
                Deleted,
                UntilRepair,
            ),
            (UNEVEN, "nat -F", Flushed, UntilRepair),
            (HOST_PORT, "nat -F", Flushed, carried),
            (HOST_PORT, "nat -F CNI-HOSTPORT-DNAT", Flushed, UntilRepair),
            ("nat -I KUBE-POSTROUTING -o eth9 -j RETURN", "nat -F", Flushed, UntilRepair),
            ("", "nat -F; nat -X", Deleted, carried),
            ("", "nat -F KUBE-MARK-MASQ", Flushed, UntilRepair),
            ("", "nat -F KUBE-MARK-MASQ; nat -F KUBE-SEP-0-1", Flushed, UntilRepair),
            ("", "nat -D KUBE-POSTROUTING 3", Deleted, UntilRepair),
            ("", "nat -D PREROUTING 1; nat -D KUBE-EXT-0 1", Deleted, UntilRepair),
            (
                "nat -I KUBE-SERVICES -d 10.96.0.1 -p tcp --dport 80 -j KUBE-MARK-MASQ",
                "nat -D KUBE-SERVICES 1",
                Deleted,
                UntilRepair,
            ),
            ("", "nat -D KUBE-EXT-0 1", Deleted, UntilRepair),
            ("", &reversed("KUBE-SERVICES"), Reordered, NothingCut),
            ("", &reversed("KUBE-SVC-0"), Reordered, UntilRepair),
            ("", "nat -R KUBE-SEP-1-3 2 -j DNAT --to 10.0.0.1", Replaced, UntilRepair),
        ] {
            assert_eq!(outage_after(setup, script, kind), wanted, "{setup}; {script}");
        }
    });
}

#[test]
fn it_claims_nothing_when_only_the_mark_rule_of_kube_proxy_1_36_is_lost() {
    const DELETE_MARK_RULE: &str = "nft delete rule ip kube-proxy services handle \
        $(nft -a list chain ip kube-proxy services | awk '/mark set/ { print $NF }')";
    let carried = Outage::Carried(Duration::ZERO);
    for (script, kind, wanted) in [
        (DELETE_MARK_RULE, DriftKind::Deleted, Outage::UntilRepair),
        ("nft flush chain ip kube-proxy services", DriftKind::Flushed, carried),
        ("nft delete table ip kube-proxy", DriftKind::Deleted, carried),
    ] {
        in_namespace(move || {
            feed("nft -f -", NEWER_NFTABLES);
            assert_eq!(judge(Backend::Nftables, kind, || sh(script)), wanted, "{script}");
        });
    }
}

#[test]
fn auto_keeps_it_up_only_beside_iptables_and_only_true_owns_it() {
    in_namespace(|| {
        let standby = started(StandbyMode::Auto, &load(Layout::Nftables, &[service(&[1])]));
        assert_eq!((tables(), standby.status().state), (String::new(), StandbyState::Off));
        sh("nft flush ruleset");

        let mut standby = started(StandbyMode::Auto, &load(Layout::Iptables, &[service(&[1])]));
        for (mode, is_owned) in [(StandbyMode::KeptUp, true), (StandbyMode::Auto, false)] {
            standby.set_mode(mode);
            settle(&standby);
            assert_eq!(listing().contains("flags owner"), is_owned, "{mode}");
        }
        standby.follow(None);
        assert_eq!((tables(), standby.status().state), (String::new(), StandbyState::Lifted));
    });
}

#[test]
fn a_renewal_restarts_the_lease_whether_or_not_it_has_run_out() {
    in_namespace(|| {
        let _standby = started(StandbyMode::Auto, &load(Layout::Iptables, &[service(&[1])]));
        let scope = &standby_tables().unwrap()[0];
        let set = format!("ip {} lease", scope.table);
        for rest in [String::new(), format!("nft add element {set} '{{ 0 timeout 9s }}'")] {
            sh(&format!("nft flush set {set}; {rest}"));
            let renewal = encode(&[lease::renewal(scope)]);
            assert_eq!(Session::open().unwrap().send(&renewal).unwrap(), []);
            assert!(listing().contains("timeout 3m"), "{}", listing());
        }
    });
}

#[test]
fn an_old_copy_tells_which_udp_endpoints_it_offered() {
    in_namespace(|| {
        load(Layout::Iptables, &[service(&[1])]);
        sh("iptables-nft -t nat -N KUBE-SEP-DNS
            iptables-nft -t nat -A KUBE-SEP-DNS -p udp -j DNAT --to 10.244.0.9:5353
            iptables-nft -t nat -I KUBE-SERVICES -d 10.96.0.53 -p udp --dport 53 -j KUBE-SEP-DNS");
        let _standby = started(StandbyMode::Auto, &read().unwrap());
        let routes = layout::udp_routes(&read().unwrap());
        let shown = Vec::from_iter(routes.iter().map(|(to, endpoint)| format!("{to} {endpoint}")));
        assert_eq!(shown, ["10.96.0.53:53/udp 10.244.0.9:5353"]);
    });
}

#[test]
fn a_repair_can_wait_only_if_all_that_is_lost_is_carried() {
    const POLICY: &str =
        "f -N cali-pod; f -A cali-pod -s 10.1.1.1 -j DROP; f -A FORWARD -j cali-pod";
    const FLANNEL: &str =
        "f -N FLANNEL-FWD; f -A FLANNEL-FWD -j ACCEPT; f -A FORWARD -j FLANNEL-FWD";
    const UNEVEN: &str =
        "nat -I KUBE-SVC-0 -m statistic --mode random --probability 0.1 -j KUBE-SEP-0-1";
    const MASQUERADE: &str = "nat -N POD; nat -A POD -j MASQUERADE; nat -A POSTROUTING -j POD";
    fn run(script: &str) {
        sh(&format!("f() {{ iptables-nft \"$@\"; }}; nat() {{ f -t nat \"$@\"; }}; {script}"));
    }
    for (setup, script, is_carried) in [
        ("", "nat -F; f -F", true),
        ("", "nat -F; nat -X", true),
        ("", "nat -F KUBE-SVC-0", true),
        (FLANNEL, "nat -F; f -F", true),
        ("", "f -P INPUT DROP; f -F; nat -F", true),
        ("f -P FORWARD DROP", "nat -F", true),
        ("", "f -P FORWARD DROP; f -F", false),
        ("", "f -F; f -A FORWARD -j REJECT", false),
        (POLICY, "f -F", false),
        (POLICY, "f -F FORWARD", false),
        (UNEVEN, "nat -F", false),
        (MASQUERADE, "nat -F", true),
        (MASQUERADE, "nat -F POD", false),
        ("nat -A POSTROUTING -j SNAT --to 192.0.2.1", "nat -F", false),
        ("", "nat -F KUBE-MARK-MASQ", false),
        ("", "nat -D KUBE-EXT-0 1", false),
    ] {
        in_namespace(move || {
            load(Layout::Iptables, &[service(&[1, 2])]);
            run("f -N KUBE-FORWARD; f -A KUBE-FORWARD -j ACCEPT; f -A FORWARD -j KUBE-FORWARD");
            run(setup);
            let expected = read().unwrap();
            let mut standby = started(StandbyMode::Auto, &expected);
            run(script);
            let live = read().unwrap();
            let mut lost = moved(&expected, &live);
            lost.retain(|key| !items_of(expected.get(key)).is_empty());
            assert_eq!(standby.carries(&lost, &expected, &live), is_carried, "{setup}; {script}");
            standby.follow(None);
            assert!(!standby.carries(&lost, &expected, &live));
        });
    }
}

#[test]
fn an_owners_nat_is_copied_exactly_or_named_and_never_outlives_its_pod() {
    in_namespace(|| {
        load(Layout::Iptables, &[service(&[1])]);
        let nat = |script: &str| sh(&format!("nat() {{ iptables-nft -t nat \"$@\"; }}; {script}"));
        nat("nat -N PORTS; nat -A PREROUTING -j PORTS; nat -N MASQ; nat -A POSTROUTING -j MASQ
             nat -A MASQ -d 10.0.0.0/8 -j RETURN; nat -A MASQ -s 10.1.0.1 -j MASQUERADE
             nat -A MASQ -m length --length 60 -j RETURN; nat -A MASQ -s 10.1.0.2 -j MASQUERADE");
        let without_pod = read().unwrap();
        nat("nat -A PORTS -p udp --dport 81 -j DNAT --to 10.244.0.9:80");
        let expected = read().unwrap();
        nat("nat -I PORTS -s 192.0.2.7 -j DNAT --to 10.9.9.9");
        let live = read().unwrap();
        let mut standby = Standby::start(StandbyMode::Auto, || {}).unwrap();
        hand_over(&mut standby, &expected, &live);
        settle(&standby);
        let text = listing();
        for rule in [
            "udp dport 81 dnat to 10.244.0.9:80",
            "ip saddr 192.0.2.7 accept",
            "ip daddr 10.0.0.0/8 return",
            "ip saddr 10.1.0.1 masquerade",
        ] {
            assert!(text.contains(rule), "{rule} in {text}");
        }
        assert!(!text.contains("10.9.9.9") && !text.contains("10.1.0.2"), "{text}");
        assert!(standby.status().notes.concat().contains("not carry all of chain ip nat MASQ"));
        feed("nft -c -f -", &text.replace("standby-", "standby-old"));

        nat("nat -F");
        let flushed = read().unwrap();
        hand_over(&mut standby, &expected, &flushed);
        settle(&standby);
        assert_eq!(listing(), text);
        hand_over(&mut standby, &without_pod, &flushed);
        settle(&standby);
        assert!(!listing().contains("10.244.0.9"), "{}", listing());
    });
}

#[test]
fn lost_events_have_it_made_again_once_and_a_seen_write_every_time() {
    in_namespace(|| {
        let standby = started(StandbyMode::Auto, &load(Layout::Iptables, &[service(&[1])]));
        let mut session = Session::open().unwrap();
        let other = session.port();
        for (port, is_made_again) in [(UNSEEN_PORT, true), (UNSEEN_PORT, false), (other, true)] {
            let generation = session.generation().unwrap();
            standby.note_commits(&[Commit { generation, port, thread: None, name: None }]);
            settle(&standby);
            assert_eq!(session.generation().unwrap() != generation, is_made_again);
        }
    });
}
