use super::*;
use crate::kernel::nftables::read;
use crate::kernel::testbed::{in_namespace, sh};
use crate::rules::NftDecoder;
use crate::rules::fixtures::{LAYOUTS, Layout, load, service};

fn explained(target: &str) -> Report {
    let (rules, ipvs, ipsets) = (read().unwrap(), Ruleset::default(), Ipsets::new());
    let views = vec![View::new(&NftDecoder, &rules)];
    let node = Node { views, ipvs: &ipvs, ipsets: &ipsets, is_local: &|it| it.is_loopback() };
    explain(&node, &target.parse().unwrap(), &[])
}

#[test]
fn targets_are_read_as_people_type_them() {
    for (typed, meant) in [
        (" Default/Web ", "default/web"),
        ("dns/udp", "dns/udp"),
        ("10.96.0.10:53/UDP", "10.96.0.10:53/udp"),
        ("[fd00::a]:53", "[fd00::a]:53"),
        ("[fd00::a]", "fd00::a"),
        ("30000", ":30000"),
        (":30000/sctp", ":30000/sctp"),
    ] {
        assert_eq!(typed.parse::<Target>().unwrap().to_string(), meant);
    }
    for bad in ["", "web", ":70000", "10.96.0.1:http", "10.0.0.0/8", "a/b/c", "a/b\nc", "a/../b"] {
        assert!(bad.parse::<Target>().is_err(), "{bad}");
    }
}

#[test]
fn the_text_gives_chains_shares_and_masquerading() {
    let text = in_namespace(|| {
        load(Layout::Iptables, &[service(&[1, 2, 3])]);
        explained("127.0.0.1:30000").to_string()
    });
    let expected = "\
test/s0 :30000/tcp (ip) on iptables-nft
  PREROUTING -> KUBE-SERVICES -> KUBE-NODEPORTS
  OUTPUT -> KUBE-SERVICES -> KUBE-NODEPORTS
  from anywhere, masqueraded: KUBE-EXT-0 -> KUBE-SVC-0
     33.3%  10.244.0.1:8080  KUBE-SEP-0-1
     33.3%  10.244.0.2:8080  KUBE-SEP-0-2
     33.3%  10.244.0.3:8080  KUBE-SEP-0-3
";
    assert_eq!(text, expected);
}

#[test]
fn every_layout_shares_evenly() {
    in_namespace(|| {
        for layout in LAYOUTS {
            load(layout, &[service(&[1, 2, 3, 4, 5, 6, 7]), service(&[8])]);
            let report = explained("test/s0");
            assert!(!report.is_broken() && report.frontends.len() == 2, "{report}");
            for clients in report.frontends.iter().flat_map(|it| &it.clients) {
                assert_eq!(clients.masqueraded, clients.from != "10.244.0.0/16", "{report}");
                assert_eq!(clients.paths.len(), 7, "{report}");
                assert!(clients.paths.iter().all(|way| (way.share * 7.0 - 1.0).abs() < 1e-6));
            }
        }
    });
}

#[test]
fn a_cleared_mark_is_followed_and_ends_masquerading() {
    let report = in_namespace(|| {
        load(Layout::Iptables, &[service(&[1])]);
        sh("iptables-nft -t nat -I KUBE-SVC-0 -j MARK --set-xmark 0/0x4000");
        explained(":30000")
    });
    let [clients] = &report.frontends[0].clients[..] else { panic!("{report}") };
    assert!(!clients.masqueraded && clients.paths[0].outcome == Outcome::Endpoint, "{report}");
}

#[test]
fn each_kind_of_damage_is_placed() {
    let iptables = [
        ("-F", "test/s0", "chain ip nat KUBE-SERVICES is empty"),
        ("-F PREROUTING", ":30000", "nothing at prerouting leads here"),
        ("-I KUBE-SERVICES -j RETURN", "test/s0", "BROKEN"),
        ("-I OUTPUT -d 10.96.0.0/16 -j ACCEPT", "10.96.0.1", "OUTPUT ahead of the jump exempts it"),
        ("-D KUBE-SERVICES 1", "10.96.0.1:80", "no rule leads from the cluster IP 10.96.0.1"),
        ("-D KUBE-SERVICES 2", ":30000", "nothing leads to chain ip nat KUBE-NODEPORTS"),
        ("-F KUBE-SVC-0", "test/s0", "KUBE-SVC-0 is empty"),
        ("-D KUBE-SVC-0 4", "test/s0", "connections leave chain ip nat KUBE-SVC-0 untranslated"),
        ("-D KUBE-SEP-0-1 2", "test/s0", "KUBE-SEP-0-1 lets connections through"),
        ("-D KUBE-SEP-0-1 2", "test/s0", " 50.0%  10.244.0.3"),
        ("-F KUBE-MARK-MASQ", ":30000", "KUBE-MARK-MASQ is empty"),
        ("-F KUBE-POSTROUTING", ":30000", "no rule at postrouting"),
    ];
    let nftables = [
        ("flush chain kube-proxy endpoint-0-2", ":30000", "33.3%  untranslated"),
        ("flush chain kube-proxy nat-output", ":30000", "nothing at output leads here"),
        (
            "flush map kube-proxy service-nodeports",
            "test/s0",
            "nothing leads to chain ip kube-proxy external-",
        ),
        ("flush table kube-proxy", "10.96.0.1:80", "services is empty"),
    ];
    in_namespace(|| {
        let all = [
            (Layout::Iptables, "iptables-nft -t nat", &iptables[..]),
            (Layout::Nftables, "nft", &nftables),
        ];
        for (layout, tool, cases) in all {
            for (damage, target, said) in cases {
                load(layout, &[service(&[1, 2, 3])]);
                sh(&format!("{tool} {damage}"));
                let report = explained(target);
                assert!(
                    report.is_broken() && report.to_string().contains(said),
                    "{damage}\n{report}"
                );
            }
        }
    });
}
