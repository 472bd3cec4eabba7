use super::*;
use crate::kernel::polled::rig::Rig;
use crate::kernel::store::ReadMode;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::key::{Backend, Kind};
use crate::model::owner::{Claim, Pattern};
use crate::model::update::{ApplyError, Span, Update, Writer};

const LINKS: &str = "ip link set lo up; ip link add a0 type veth peer name b0
    ip link set a0 up; ip link set b0 up
    ip addr add 192.0.2.1/24 dev a0; ip addr add 2001:db8::1/64 dev a0 nodad";
const SHOW: &str =
    "ip route show table all root 10.5.0.0/16; ip -6 route show root fd05::/16; ip rule";

fn rig() -> Rig {
    let claim = |kind, name| Claim { kind: Some(kind), name, ..Claim::named(Backend::Route, "") };
    let within =
        |net: &str| claim(Kind::Route, Pattern::Route { to: net.parse().ok(), table: None });
    let rules = claim(Kind::IpRule, Pattern::Glob("512".into()));
    Rig::new(
        open(ProcessTracker::start()).unwrap(),
        vec![within("10.5.0.0/16"), within("fd05::/16"), rules],
    )
}

fn tool(update: &Update) -> &str {
    let Writer::Known(writer_process) = &update.writer else { panic!("{:?}", update.writer) };
    &writer_process.tool.name
}

#[test]
fn routes_and_rules_of_every_shape_come_back_as_they_were() {
    in_namespace(|| {
        sh(LINKS);
        sh("ip route add 10.5.1.0/24 via 192.0.2.2 src 192.0.2.1 mtu 1400
            ip route add 10.5.2.0/24 via 198.51.100.1 dev a0 onlink metric 7 table 1000
            ip route add 10.5.3.0/24 nexthop via 192.0.2.2 weight 2 nexthop via 192.0.2.3
            ip route add blackhole 10.5.4.0/24 proto bird
            ip route add 10.5.5.5 dev a0
            ip nexthop add id 9 via 192.0.2.9 dev a0; ip route add 10.5.6.0/24 nhid 9
            ip route add fd05:1::/64 via 2001:db8::2
            ip route add fd05:2::/64 nexthop via 2001:db8::2 nexthop via 2001:db8::3
            ip route add 10.6.0.0/24 via 192.0.2.2
            ip rule add priority 512 to 10.5.1.1 lookup 100
            ip rule add priority 512 not fwmark 2/15 iif gone lookup 1000
            ip rule add priority 512 from 10.5.0.0/16 prohibit");
        let (before, mut rig) = (sh(SHOW), rig());
        let (want, lines) = (rig.live.clone(), rig.lines());
        assert_eq!(want.len(), 9, "only what is claimed is held: {lines:#?}");
        for line in [
            "10.5.2.0/24 table 1000 metric 7 via 198.51.100.1 dev a0 proto 3 onlink",
            "512: not from all fwmark 0x2/0xf iif gone lookup 1000",
        ] {
            assert!(lines.iter().any(|shown| shown == line), "{line} is not in {lines:#?}");
        }
        rig.mutate_into(fuzz);

        for damage in [
            "ip route del 10.5.6.0/24; ip route flush root 10.5.0.0/16 table all
             ip -6 route flush root fd05::/16",
            "ip route replace 10.5.1.0/24 via 192.0.2.7; ip route append 10.5.5.5 dev b0",
            "ip route del fd05:2::/64 via 2001:db8::3; ip route add 10.5.9.0/24 dev a0",
            "ip rule del priority 512; ip rule add priority 512 lookup 7",
        ] {
            sh(damage);
            rig.restore(&want);
            assert_eq!(sh(SHOW), before, "after {damage}");
        }
    });
}

#[test]
fn a_route_returns_with_its_link() {
    in_namespace(|| {
        sh(LINKS);
        sh("ip route add 10.5.1.0/24 via 192.0.2.2");
        let mut rig = rig();
        let want = rig.live.clone();
        sh("ip route del 10.5.1.0/24");
        assert_eq!(tool(&rig.wait(ReadMode::Events)[0]), "ip");
        rig.restore(&want);

        sh("ip link set a0 down");
        assert_eq!(tool(&rig.wait(ReadMode::Events)[0]), "kernel");
        let Err(ApplyError::Locked(reason)) = rig.apply(&want) else { panic!("accepted") };
        assert!(reason.starts_with("link a0 is down"), "{reason}");

        // It comes back under another index.
        sh("ip link del a0");
        sh(LINKS);
        rig.wait_for_retry();
        rig.restore(&want);
    });
}

const OVERLAY: &str = "ip link add flannel.1 up type vxlan id 1 dstport 8472 nolearning
    ip addr add 10.244.0.0/32 dev flannel.1; ip addr add fd44::1/128 dev flannel.1 nodad
    for node in 1 2; do
        ip neigh add 10.244.$node.0 lladdr 02:00:00:00:00:0$node dev flannel.1
        bridge fdb add 02:00:00:00:00:0$node dev flannel.1 dst 192.0.2.1$node self permanent
        ip route add 10.244.$node.0/24 via 10.244.$node.0 dev flannel.1 onlink
    done";
const SHOW_OVERLAY: &str = "(ip -o addr show dev flannel.1 scope global | cut -d' ' -f2-; ip route
    ip neigh show nud permanent; bridge fdb show dev flannel.1) | sort";

fn detecting(owner: &str) -> Rig {
    let settings = crate::config::Settings::default();
    let mut rig = Rig::new(open(ProcessTracker::start()).unwrap(), Vec::new());
    let owners = settings.all_owners().into_iter().filter(|it| it.name == owner);
    rig.store.configure(&settings, &Vec::from_iter(owners));
    rig.look(ReadMode::Full);
    rig
}

/// The span of each update, and the names that it changed.
fn changed(updates: &[Update]) -> Vec<(Span, String)> {
    let named = updates.iter().filter(|update| !update.changes.is_empty()).map(|update| {
        let mut names: Vec<_> =
            update.changes.iter().map(|(key, _)| key.name.to_string()).collect();
        names.sort();
        (update.span, Vec::from_iter(names.iter().flat_map(|it| it.split(' ').next())).join(" "))
    });
    named.collect()
}

fn restore_in_order(rig: &mut Rig, want: &crate::model::object::Ruleset) {
    let mut plan = rig.plan(want);
    crate::model::update::sort_for_kernel(&mut plan);
    rig.store.apply(&plan, &rig.live).unwrap();
    rig.look(ReadMode::Events);
}

#[test]
fn a_bounced_tunnel_is_one_sweep_and_a_deleted_entry_is_none() {
    in_namespace(|| {
        sh(OVERLAY);
        let (before, mut rig) = (sh(SHOW_OVERLAY), detecting("flannel"));
        let want = rig.live.clone();
        rig.mutate_into(fuzz);
        sh("ip link set flannel.1 down");
        let lost = "10.244.1.0 10.244.1.0/24 10.244.2.0 10.244.2.0/24 fd44::1/128";
        assert_eq!(changed(&rig.wait(ReadMode::Events)), [(Span::Sweep, lost.into())]);
        assert!(matches!(rig.apply(&want), Err(ApplyError::Locked(_))));
        sh("ip link set flannel.1 up");
        rig.wait_for_retry();
        restore_in_order(&mut rig, &want);
        assert_eq!(sh(SHOW_OVERLAY), before);

        sh("ip neigh del 10.244.1.0 dev flannel.1");
        assert_eq!(changed(&rig.wait(ReadMode::Events)), [(Span::One, "10.244.1.0".into())]);
        sh(
            "bridge fdb del 02:00:00:00:00:01 dev flannel.1 self; ip -4 addr del 10.244.0.0/32 dev flannel.1",
        );
        rig.wait(ReadMode::Events);
        restore_in_order(&mut rig, &want);
        assert_eq!(sh(SHOW_OVERLAY), before);
    });
}

#[test]
fn what_led_to_a_departed_node_or_through_a_replaced_link_is_given_up() {
    in_namespace(|| {
        sh(OVERLAY);
        let mut rig = detecting("flannel");
        sh("ip link set flannel.1 down");
        rig.wait(ReadMode::Events);
        sh("bridge fdb del 02:00:00:00:00:02 dev flannel.1 self");
        let given_up = changed(&rig.wait(ReadMode::Events)).pop().unwrap();
        assert_eq!(given_up, (Span::One, "10.244.2.0 10.244.2.0/24".into()));

        sh("ip link del flannel.1");
        assert_eq!(rig.wait(ReadMode::Events)[0].span, Span::Sweep);
        sh("ip link add flannel.1 up type vxlan id 2 dstport 8472");
        let (_, names) = changed(&rig.wait(ReadMode::Events)).pop().unwrap();
        assert!(names.contains("10.244.0.0/32 10.244.1.0 10.244.1.0/24"), "{names}");
    });
}

#[test]
fn an_ip_rule_brings_its_table_and_a_manager_that_insists_is_left_alone() {
    in_namespace(|| {
        sh(LINKS);
        sh("ip route add 10.7.0.1 dev a0 table 2; ip route add default via 10.7.0.1 dev a0 table 2
            ip route add default via 192.0.2.2 table 3; ip rule add priority 1536 from 10.5.0.9 lookup 2");
        let mut rig = detecting("aws-vpc-cni");
        let want = rig.live.clone();
        assert_eq!(want.len(), 3, "{:#?}", rig.lines());

        let directory = tempfile::tempdir().unwrap();
        let manager = directory.path().join("NetworkManager");
        sh(&format!("cp /bin/sh {}", manager.display()));
        let mut manager = std::process::Command::new(manager);
        let mut manager = manager.stdin(std::process::Stdio::piped()).spawn().unwrap();
        let mut refusals = Vec::new();
        for _ in 0..50 {
            let sweep = "echo 'route del default table 2' | /sbin/ip -batch -\n";
            std::io::Write::write_all(manager.stdin.as_mut().unwrap(), sweep.as_bytes()).unwrap();
            assert_eq!(rig.wait(ReadMode::Events)[0].span, Span::Sweep);
            refusals.extend(rig.apply(&want).err());
            rig.look(ReadMode::Events);
            if !refusals.is_empty() {
                break;
            }
        }
        drop(manager.stdin.take());
        manager.wait().unwrap();
        assert!(refusals[0].to_string().starts_with("NetworkManager removes it"), "{refusals:?}");
    });
}

#[test]
fn flushed_service_addresses_come_back_but_a_cleaned_up_link_does_not() {
    in_namespace(|| {
        sh("ip link add kube-ipvs0 type veth peer name other; ip addr add 192.0.2.1/24 dev other
            ip addr add 10.96.0.1/32 dev kube-ipvs0; ip addr add fd00::1/128 dev kube-ipvs0");
        let before = sh("ip -o addr");
        let mut rig = Rig::new(open_addresses(ProcessTracker::start()).unwrap(), Vec::new());
        let want = rig.live.clone();
        assert_eq!(
            rig.lines(),
            ["address 10.96.0.1/32 dev kube-ipvs0", "address fd00::1/128 dev kube-ipvs0"]
        );
        rig.mutate_into(fuzz);

        sh("ip addr flush dev kube-ipvs0");
        let updates = rig.wait(ReadMode::Events);
        assert_eq!((updates[0].changes.len(), tool(&updates[0])), (2, "ip"));
        rig.restore(&want);
        assert_eq!(sh("ip -o addr"), before);

        sh("ip link del other");
        rig.wait(ReadMode::Events);
        assert!(matches!(rig.apply(&want), Err(ApplyError::Objects { .. })));
    });
}
