use super::*;
use crate::kernel::polled::rig::Rig;
use crate::kernel::store::ReadMode;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::key::{Backend, Kind};
use crate::model::owner::{Claim, Pattern};
use crate::model::update::{ApplyError, Update, Writer};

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
        let Err(ApplyError::Objects { reason, .. }) = rig.apply(&want) else { panic!("accepted") };
        assert!(reason.starts_with("link a0 is down"), "{reason}");

        // It comes back under another index.
        sh("ip link del a0");
        sh(LINKS);
        rig.wait_for_retry();
        rig.restore(&want);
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
