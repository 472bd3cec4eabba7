use super::*;
use crate::kernel::polled::rig::Rig;
use crate::kernel::store::ReadMode;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::owner::Claim;

const SETS: &str = "ipset create foreign hash:ip; ipset add foreign 192.0.2.1
    ipset create KUBE-A hash:ip,port counters comment; ipset add KUBE-A 10.96.0.1,udp:53 comment dns
    ipset create KUBE-B bitmap:port range 0-65535; ipset add KUBE-B 30000
    ipset create KUBE-C hash:ip,port,net family inet6; ipset add KUBE-C fd00::1,80,fd01::/64
    ipset create KUBE-D hash:ip,port,ip; ipset add KUBE-D 10.244.0.0/21,80,10.244.0.2";

fn rig() -> Rig {
    Rig::new(open(ProcessTracker::start()).unwrap(), vec![Claim::named(Backend::Ipset, "KUBE-*")])
}

fn members() -> String {
    sh("ipset save | grep '^add KUBE-' | sort")
}

#[test]
fn sets_come_back_with_their_members() {
    in_namespace(|| {
        sh(SETS);
        let (before, mut rig) = (members(), rig());
        let (want, lines) = (rig.live.clone(), rig.lines());
        assert_eq!(
            lines[..2],
            [
                "create KUBE-A hash:ip,port family inet",
                "add KUBE-A 10.96.0.1,udp:53 comment \"dns\""
            ]
        );
        assert_eq!((want.len(), lines.len()), (4, 4 + 3 + 2048));

        for damage in [
            "ipset flush",
            "ipset del KUBE-B 30000; ipset add KUBE-B 1; ipset -exist add KUBE-A 10.96.0.1,udp:53 comment x",
            "ipset create KUBE-E hash:ip; ipset destroy KUBE-B; ipset create KUBE-B hash:ip",
            "ipset destroy",
        ] {
            sh(damage);
            rig.look(ReadMode::Full);
            rig.apply(&want).unwrap();
            rig.look(ReadMode::Events);
            rig.look(ReadMode::Full);
            assert_eq!((members(), rig.lines()), (before.clone(), lines.clone()), "after {damage}");
        }
        assert_eq!(sh("ipset list -name"), "KUBE-A\nKUBE-B\nKUBE-C\nKUBE-D\n");
        rig.live.remove(&key(b"KUBE-D"));
        rig.mutate_into(fuzz);
    });
}

#[test]
fn a_set_in_use_is_redefined_by_a_swap() {
    in_namespace(|| {
        sh(SETS);
        sh("iptables-nft -A INPUT -m set --match-set KUBE-A dst,dst");
        let mut rig = rig();
        let want = rig.live.clone();
        sh(
            "ipset create small hash:ip,port maxelem 1; ipset swap small KUBE-A; ipset destroy small",
        );
        assert_eq!(rig.wait(ReadMode::Poll)[0].changes.len(), 1);
        rig.restore(&want);
    });
}
