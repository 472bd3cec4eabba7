use super::*;
use crate::kernel::polled::rig::Rig;
use crate::kernel::store::ReadMode;
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::update::ApplyError;

const CLUSTER: &str = "ip link set lo up; ip link add kube-ipvs0 type dummy
    ipset create KUBE-CLUSTER-IP hash:ip,port; ipset add KUBE-CLUSTER-IP 10.96.0.1,80
    ipset create KUBE-6-CLUSTER-IP hash:ip,port family inet6; ipset add KUBE-6-CLUSTER-IP fd00::1,udp:53
    ipset create KUBE-NODE-PORT-TCP bitmap:port range 0-65535; ipset add KUBE-NODE-PORT-TCP 30000";
const SERVERS: [&str; 7] = [
    "-A -t 10.96.0.1:80 -s wrr -p 600",
    "-a -t 10.96.0.1:80 -r 10.244.0.2:8080 -m -w 3",
    "-A -t 192.0.2.1:30000 -s sh -b flag-1",
    "-a -t 192.0.2.1:30000 -r 10.244.0.2:8080 -m -w 1",
    "-A -u [fd00::1]:53 -s rr -o",
    "-a -u [fd00::1]:53 -r [fd01::2]:53 -m -w 0",
    // Someone else's, on an address of kube-proxy's.
    "-A -t 10.96.0.1:6443 -s rr",
];

fn rig() -> Rig {
    sh(CLUSTER);
    sh(&SERVERS.map(|line| format!("ipvsadm {line}")).join("\n"));
    Rig::new(open(ProcessTracker::start()).unwrap(), Vec::new())
}

#[test]
#[ignore = "needs IPVS: run scripts/guest unit ipvs"]
fn only_kube_proxys_servers_are_held_and_they_come_back_whole() {
    in_namespace(|| {
        let mut rig = rig();
        let saved = || sh("ipvsadm -Sn | grep -v :6443 | sort");
        let (before, want) = (saved(), rig.live.clone());
        assert_eq!(
            (rig.lines(), read().unwrap()),
            (SERVERS.map(String::from)[..6].to_vec(), want.clone())
        );
        rig.mutate_into(fuzz);

        let routes = IpvsDecoder.paths(&want);
        let shown = routes.iter().map(|(from, route)| format!("{from} {:?}", route.endpoints));
        assert_eq!(
            shown.collect::<Vec<_>>(),
            [
                ":30000/tcp (ip) {10.244.0.2:8080}",
                "10.96.0.1:80/tcp {10.244.0.2:8080}",
                "[fd00::1]:53/udp {}"
            ]
        );
        assert_eq!(IpvsDecoder.without(&want, &|from, _| from.port == 80).len(), 1);

        for damage in [
            "ipvsadm -E -t 10.96.0.1:80 -s rr; ipvsadm -e -t 10.96.0.1:80 -r 10.244.0.2:8080 -m -w 9",
            "ipvsadm -d -t 10.96.0.1:80 -r 10.244.0.2:8080; ipvsadm -a -t 10.96.0.1:80 -r 10.9.9.9 -g",
            "ipvsadm -C; ipset flush",
        ] {
            sh(damage);
            rig.restore(&want);
            assert_eq!(saved(), before, "after {damage}");
        }
    });
}

#[test]
#[ignore = "needs IPVS: run scripts/guest unit ipvs"]
fn nothing_is_put_back_after_a_cleanup() {
    in_namespace(|| {
        let mut rig = rig();
        let want = rig.live.clone();
        sh("ipvsadm -C; ip link del kube-ipvs0");
        assert_eq!(rig.wait(ReadMode::Poll)[0].writer, Writer::Unknown(None));
        assert!(matches!(rig.apply(&want), Err(ApplyError::Objects { .. })));
        assert_eq!(sh("ipvsadm -Sn"), "");
    });
}

#[test]
fn looking_loads_no_module() {
    in_namespace(|| {
        let loaded = || sh("ls /sys/module | grep -E '^(ip_vs|ip_set|ip6?_tables)' || true");
        let before = loaded();
        assert!(read().unwrap().is_empty());
        assert!(crate::kernel::ipset::Client::open().unwrap().names().unwrap().is_empty());
        assert_eq!(loaded(), before);
    });
}

#[test]
fn mangled_servers_read_as_nothing() {
    use crate::wire::netlink::attr::Put;
    let mut seed = Vec::new();
    for (kind, data) in
        [(1, &[2, 0][..]), (2, &[6, 0]), (3, &[1; 16]), (4, &[0, 80]), (11, &[2, 0])]
    {
        seed.put(kind, data);
    }
    assert_eq!(Listener::of(&seed).unwrap().key().name, *"1.1.1.1:80/tcp");
    let mut rng = fastrand::Rng::with_seed(1);
    crate::kernel::polled::rig::mutations(&mut rng, &seed, 2000).for_each(|bytes| fuzz(&bytes));
}
