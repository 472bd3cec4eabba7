//! Every ruleset here is written by the stock tools and read back from the kernel.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::dialect::Hook;
use super::fixtures::*;
use super::legacy::LegacyDecoder;
use super::trace::{End, trace};
use super::view::View;
use super::{NftDecoder, dispatch, is_host_port};
use crate::kernel::nftables::read;
use crate::kernel::testbed::{in_namespace, sh};
use crate::kernel::xtables;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, Kind};
use crate::model::object::{Ruleset, put};
use crate::model::service::{Frontend, Protocol};

fn shown(rules: &Ruleset) -> BTreeSet<String> {
    shown_by(&NftDecoder, rules)
}

fn shown_by(decoder: &dyn RuleDecoder, rules: &Ruleset) -> BTreeSet<String> {
    let items = rules.iter().flat_map(|(key, it)| it.items.iter().map(move |item| (key, it, item)));
    items.map(|(key, object, item)| decoder.show_item(key, object, item)).collect()
}

fn mixed() -> Vec<Service> {
    vec![service(&[1, 2, 3]), Service { sticky: true, ..service(&[2, 4, 5]) }, service(&[6])]
}

fn endpoints(pods: &[u16]) -> BTreeSet<SocketAddr> {
    pods.iter().map(|&number| format!("{}:8080", pod(number)).parse().unwrap()).collect()
}

#[test]
fn iptables_rules_print_as_iptables_save_prints_them() {
    in_namespace(|| {
        load(Layout::Iptables, &mixed());
        feed("iptables-nft-restore -n", &OTHER_IPTABLES.replace("POD", "10.0.0.1"));
        feed("ip6tables-nft-restore -n", &OTHER_IPTABLES.replace("POD", "[fd00::1]"));
        sh("ip6tables-nft -A X -s fd00::/56 ! -d fd00::/61 -m recent --name r --set");
        let saved = sh("iptables-nft-save; ip6tables-nft-save");
        let saved = saved.lines().filter(|line| line.starts_with("-A")).map(String::from);
        assert_eq!(shown(&read().unwrap()), saved.collect());
    });
}

#[test]
fn native_rules_and_elements_print_as_nft_prints_them() {
    in_namespace(|| {
        load(Layout::Nftables, &mixed());
        feed("nft -f -", OTHER_NFTABLES);
        let (listed, rules) = (sh("nft list ruleset"), read().unwrap());
        for line in shown(&rules) {
            let whole = [format!("\t{line}\n"), format!(" {line},"), format!(" {line} }}")];
            assert!(whole.iter().any(|it| listed.contains(it)), "{line}\nis not in\n{listed}");
        }
        let declared: BTreeSet<_> =
            rules.iter().map(|(key, it)| NftDecoder.show_object(key, it)).collect();
        for line in [
            "table ip kube-proxy",
            "chain ip kube-proxy nat-output { type nat hook output priority -100; policy accept; }",
            "map ip kube-proxy service-nodeports { type inet_proto . inet_service : verdict; }",
            "set ip kube-proxy a1-2 { type ipv4_addr; flags dynamic,timeout; timeout 1m; }",
        ] {
            assert!(declared.contains(line), "{line} is not in {declared:#?}");
        }
    });
}

#[test]
fn what_is_unknown_prints_by_name_and_with_a_hash() {
    in_namespace(|| {
        let lock = tempfile::NamedTempFile::new().unwrap();
        for tool in ["iptables-nft", "iptables-legacy"] {
            sh(&format!(
                "export XTABLES_LOCKFILE={}
                for n in 7 8; do
                    {tool} -A OUTPUT -m owner --uid-owner $n -j ACCEPT
                    {tool} -A OUTPUT -j LOG --log-prefix $n
                done",
                lock.path().display()
            ));
        }
        sh("nft 'table ip t { chain c { rt classid 7 accept; rt classid 8 accept; }; }'");
        let without_hashes = |lines: BTreeSet<String>| {
            Vec::from_iter(lines.iter().map(|line| line.split_once(" [#").unwrap().0.to_owned()))
        };
        let (log, owner) =
            ("-A OUTPUT -j LOG [options]", "-A OUTPUT -m owner [owner options] -j ACCEPT");
        let native = "[rt cmp] accept";
        assert_eq!(
            without_hashes(shown(&read().unwrap())),
            [log, log, owner, owner, native, native]
        );
        let legacy = shown_by(&LegacyDecoder, &xtables::read().unwrap());
        assert_eq!(without_hashes(legacy), [log, log, owner, owner]);
    });
}

/// Everything that the base chains refer to, however indirectly.
fn reachable(rules: &Ruleset) -> Ruleset {
    let mut waiting: Vec<Key> =
        rules.iter().filter(|(_, it)| it.is_base_chain).map(|(key, _)| key.clone()).collect();
    let mut found = Ruleset::default();
    while let Some(key) = waiting.pop() {
        if found.insert(key.clone(), rules[&key].clone()).is_none() {
            waiting.extend(rules[&key].items.iter().flat_map(|item| NftDecoder.refs(&key, item)));
        }
    }
    found
}

#[test]
fn routes_and_references_lead_to_everything_in_every_layout() {
    in_namespace(|| {
        for layout in LAYOUTS {
            let rules = load(layout, &mixed());
            let objects = rules.keys().filter(|key| key.kind != Kind::Table).count();
            assert_eq!(reachable(&rules).len(), objects);
            let routes = NftDecoder.paths(&rules);
            assert_eq!(routes.len(), 6);
            for (n, service) in mixed().iter().enumerate() {
                for route in [&routes[&cluster_ip(n)], &routes[&node_port(n)]] {
                    assert_eq!(route.endpoints, endpoints(&service.endpoints), "{layout:?}");
                    assert_eq!(route.service, Some(format!("test/s{n}")));
                    assert_eq!(route.via.iter().filter(|key| rules[key].is_base_chain).count(), 2);
                }
            }
        }
    });
}

#[test]
fn a_broken_path_has_no_endpoints() {
    let cases = [
        (Layout::Iptables, "iptables-nft -t nat -F PREROUTING; iptables-nft -t nat -F OUTPUT"),
        (Layout::Iptables, "iptables-nft -t nat -I KUBE-SVC-0 -j RETURN"),
        (Layout::Iptables, "iptables-nft -t nat -F KUBE-SVC-0"),
        (Layout::Iptables, "iptables-nft -t nat -I KUBE-SERVICES -j RETURN"),
        (Layout::Nftables, "nft insert rule kube-proxy services accept"),
        (Layout::Nftables, "nft 'add table kube-proxy { flags dormant; }'"),
    ];
    in_namespace(|| {
        for (layout, damage) in cases {
            load(layout, &mixed());
            sh(damage);
            let routes = NftDecoder.paths(&read().unwrap());
            for route in [cluster_ip(0), node_port(0)].iter().filter_map(|it| routes.get(it)) {
                assert_eq!(route.endpoints, endpoints(&[]), "{damage}");
            }
        }
    });
}

#[test]
fn host_ports_are_marked_and_other_translations_are_ignored() {
    in_namespace(|| {
        feed("iptables-nft-restore", &OTHER_IPTABLES.replace("POD", "10.0.0.1"));
        sh("iptables-nft -t nat -A PREROUTING -p tcp --dport 81 -j DNAT --to 10.0.0.2");
        let rules = read().unwrap();
        let routes = Vec::from_iter(NftDecoder.paths(&rules));
        let [(frontend, route)] = &routes[..] else { panic!("{routes:?}") };
        assert_eq!(*frontend, Frontend { port: 8080, ..node_port(0) });
        assert!(is_host_port(route));
        assert_eq!(route.endpoints, ["10.0.0.1:80".parse().unwrap()].into());
        assert!(NftDecoder.without(&rules, &|_, _| true).is_empty());
    });
}

#[test]
fn a_shared_map_gives_each_service_its_own_endpoints() {
    let rules = in_namespace(|| {
        feed("nft -f -", SHARED_MAPS);
        read().unwrap()
    });
    let (routes, view) = (NftDecoder.paths(&rules), View::new(&NftDecoder, &rules));
    let udp = Frontend { protocol: Protocol::Udp, ..cluster_ip(1) };
    for (frontend, pods) in [(cluster_ip(0), [1, 2]), (cluster_ip(1), [3, 4]), (udp, [5, 6])] {
        assert_eq!(routes[&frontend].endpoints, endpoints(&pods));
        assert!(!routes[&frontend].is_unknown);
        let dispatch = dispatch::find(&view);
        let paths = trace(&view, &frontend, &dispatch.at(&frontend, Hook::Output, true)).paths;
        let halves = endpoints(&pods).into_iter().map(|it| (End::Endpoint(it), 0.5));
        assert!(paths.into_iter().map(|it| (it.end, it.share)).eq(halves));
    }
    assert!(!NftDecoder.hides_frontends(&rules));
    assert!(NftDecoder.without(&rules, &|_, it| endpoints(&[1]).contains(it)).is_empty());
    let changes = NftDecoder.without(&rules, &|frontend, _| *frontend == udp);
    let [(key, Some(map))] = &changes[..] else { panic!("{changes:?}") };
    assert_eq!((key.name.to_string(), map.items.len()), ("service-ips".into(), 2));
}

#[test]
fn a_layout_that_cannot_be_read_is_unknown_and_is_not_pruned() {
    in_namespace(|| {
        feed("nft -f -", &SHARED_MAPS.replace("to ip daddr", "to ct original ip daddr"));
        let rules = read().unwrap();
        let routes = NftDecoder.paths(&rules);
        assert_eq!(routes.len(), 3);
        assert!(routes.values().all(|route| route.is_unknown && route.endpoints.is_empty()));
        assert!(NftDecoder.without(&rules, &|_, _| true).is_empty());

        sh("nft flush ruleset");
        feed(
            "nft -f -",
            &SHARED_MAPS.replace("{ ip daddr . meta", "{ ct original ip daddr . meta"),
        );
        let rules = read().unwrap();
        assert!(NftDecoder.paths(&rules).is_empty() && NftDecoder.hides_frontends(&rules));
    });
}

#[test]
fn a_loop_ends_the_walk() {
    let mut rules = in_namespace(|| load(Layout::Iptables, &mixed()));
    let key = |name: &str| rules.keys().find(|key| key.name == *name).unwrap().clone();
    let (list, endpoint) = (key("KUBE-SERVICES"), key("KUBE-SEP-0-1"));
    let back = rules[&key("OUTPUT")].items.clone();
    for chain in [list, endpoint] {
        let looped = rules[&chain].with_items([&back[..], &rules[&chain].items].concat());
        rules.insert(chain, looped.into());
    }
    assert_eq!(NftDecoder.paths(&rules)[&cluster_ip(2)].endpoints, endpoints(&[6]));
}

#[test]
fn taking_endpoints_out_gives_the_bytes_of_rules_written_without_them() {
    let many = || service(&Vec::from_iter(10..310));
    in_namespace(|| {
        for layout in LAYOUTS {
            for gone in [&[1, 10][..], &[3, 5, 309], &[2, 3, 4], &[6, 200]] {
                let mut services = mixed();
                services.insert(0, many());
                let mut rules = load(layout, &services);
                for (key, version) in
                    NftDecoder.without(&rules, &|_, it| endpoints(gone).contains(it))
                {
                    put(&mut rules, &key, version);
                }
                services.iter_mut().for_each(|it| it.endpoints.retain(|pod| !gone.contains(pod)));
                services.retain(|service| !service.endpoints.is_empty());
                let (got, want) = (reachable(&rules), reachable(&load(layout, &services)));
                assert_eq!(shown(&got), shown(&want), "{layout:?} {gone:?}");
                for (key, object) in &want {
                    assert_eq!(got[key].items.len(), object.items.len());
                    for (got, want) in got[key].items.iter().zip(&object.items) {
                        assert_eq!(got.body, want.body, "{layout:?} {gone:?} {key}");
                    }
                }
            }
        }
    });
}

#[test]
fn a_stale_frontend_leaves_the_chains_that_another_still_uses() {
    in_namespace(|| {
        for layout in LAYOUTS {
            let mut rules = load(layout, &mixed());
            for (key, version) in
                NftDecoder.without(&rules, &|frontend, _| *frontend == node_port(0))
            {
                put(&mut rules, &key, version);
            }
            let routes = NftDecoder.paths(&rules);
            assert!(!routes.contains_key(&node_port(0)));
            assert_eq!(routes[&cluster_ip(0)].endpoints, endpoints(&[1, 2, 3]));
        }
    });
}

#[test]
fn a_harmless_copy_neither_drops_nor_sleeps() {
    let rules = in_namespace(|| {
        sh("iptables-nft -P FORWARD DROP; nft 'add table filter { flags dormant; }'");
        read().unwrap()
    });
    assert_eq!(rules.len(), 2);
    for (key, object) in &rules {
        assert!(NftDecoder.blocks_traffic(key, object));
        assert!(!NftDecoder.blocks_traffic(key, &NftDecoder.empty_accepting(key, object)));
    }
}
