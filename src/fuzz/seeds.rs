//! Valid input for each decoder, from the real kernel wherever every kernel can give it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::UdpSocket;

use rustix::net::Protocol;
use rustix::net::netlink::NETFILTER;

use crate::kernel::netlink::socket::Socket;
use crate::kernel::testbed::{in_namespace, sh};
use crate::kernel::{ipset, nftables, xtables};
use crate::model::object::{Object, Ruleset};
use crate::report::summary::sample;
use crate::rules::fixtures::*;
use crate::wire::netlink::attr::Put;
use crate::wire::nftables::uapi::EVENT_GROUP;

const GET_FLOWS: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const LIST_IPSETS: u16 = (libc::NFNL_SUBSYS_IPSET as u16) << 8 | 7;

const OWNER: &str = r#"standby = true
listen = "[::1]:80"
poll_interval = "1 min"
resync_command = ["true"]
[[owner]]
name = "flannel"
writers = ["flanneld"]
chains = ["FLANNEL-*"]
tables = ["ip flannel-ipv4"]
routes = [{ to = "10.5.0.0/16" }]
ip_rules = [{ priority = 512 }]
"#;

const VOLATILE_SETS: &str = "table ip bans {
set nets { type ipv4_addr; flags interval,timeout; elements = { 10.2.0.0/16 timeout 1h, 10.4.0.1 }; }
chain c { meter m { ip saddr limit rate 1/second } tcp option maxseg size set 1360; }
}";

/// It reads as a Service and as an EndpointSlice.
const WATCH_LINE: &str = r#"{"type":"ADDED","object":{"metadata":{"name":"a","namespace":"b",
"labels":{"kubernetes.io/service-name":"a"}},"spec":{"type":"LoadBalancer","clusterIPs":["10.0.0.1",
"fd00::1"],"externalIPs":["10.2.0.1"],"externalTrafficPolicy":"Local","ports":[{"port":80,
"nodePort":30000,"protocol":"UDP"}]},"status":{"loadBalancer":{"ingress":[{"ip":"10.3.0.1"}]}},
"addressType":"IPv4","ports":[{"port":8080,"protocol":"UDP"}],"endpoints":[{"addresses":["10.1.0.1"],
"nodeName":"here","conditions":{"ready":true,"serving":true,"terminating":false},
"hints":{"forZones":[{"name":"a"}]}}]}}"#;

#[derive(Default)]
struct Seeds(BTreeMap<&'static str, BTreeSet<Vec<u8>>>);

pub fn all() -> BTreeMap<&'static str, BTreeSet<Vec<u8>>> {
    let mut seeds = Seeds::default();
    in_namespace(|| seeds.nf_tables());
    in_namespace(|| seeds.legacy());
    in_namespace(|| seeds.network());
    seeds.processes();
    seeds.add("config", [OWNER, include_str!("../../deploy/config.toml")]);
    seeds.add("kubernetes", [WATCH_LINE]);
    seeds.add("journal", serde_json::to_vec(&sample()));
    seeds.add("cni", [r#"{"version":1,"links":{"a":2}}"#]);
    let server: [(_, &[u8]); 6] =
        [(1, &[2, 0]), (2, &[6, 0]), (3, &[1; 16]), (4, &[0, 80]), (6, b"rr\0"), (7, &[1; 8])];
    let real: [(_, &[u8]); 5] =
        [(1, &[1; 16]), (2, &[0, 80]), (3, &[0; 4]), (4, &[1, 0, 0, 0]), (11, &[2, 0])];
    seeds.add("ipvs", [attributes(&server), attributes(&real)]);
    seeds.0
}

fn attributes(all: &[(u16, &[u8])]) -> Vec<u8> {
    let mut out = Vec::new();
    all.iter().for_each(|(kind, data)| out.put(*kind, data));
    out
}

fn dump(protocol: Option<Protocol>, kind: u16, request: &[u8]) -> Vec<Vec<u8>> {
    let (mut socket, mut payloads) = (Socket::open(protocol, 0).unwrap(), Vec::new());
    socket.dump(kind, request, |reply| payloads.push(reply.payload.to_vec())).unwrap();
    assert!(!payloads.is_empty(), "nothing of type {kind}");
    payloads
}

fn parts(object: &Object) -> impl Iterator<Item = Vec<u8>> {
    object.items.iter().map(|item| item.body.to_vec()).chain([object.attrs.to_vec()])
}

fn services() -> [Service; 2] {
    [service(&[1, 2]), Service { sticky: true, ..service(&[3]) }]
}

impl Seeds {
    fn add(&mut self, target: &'static str, all: impl IntoIterator<Item: Into<Vec<u8>>>) {
        let all = all.into_iter().map(Into::into).filter(|seed: &Vec<u8>| !seed.is_empty());
        self.0.entry(target).or_default().extend(all);
    }

    fn nf_tables(&mut self) {
        let mut socket = Socket::open(Some(NETFILTER), EVENT_GROUP).unwrap();
        let mut note = |rules: Ruleset| {
            let events = std::iter::from_fn(|| Some(socket.receive().unwrap()?.0.to_vec()));
            self.add("nftables", [Vec::from_iter(events.flatten())]);
            self.add("rule", rules.values().flat_map(|object| parts(object)));
            let mut objects = Vec::from_iter(&rules);
            objects.sort_by_key(|(key, _)| *key);
            self.add("ruleset", postcard::to_stdvec(&objects));
            // An identity, then one store whose guard holds these objects, and nothing else.
            let state = (("", 0u64, 0u64), vec![("nf_tables", Some(1u32), objects, [0u8; 16])]);
            self.add("state", postcard::to_stdvec(&state));
        };
        LAYOUTS.into_iter().for_each(|layout| note(load(layout, &services())));
        sh("nft flush ruleset");
        feed("iptables-nft-restore", &OTHER_IPTABLES.replace("POD", "10.0.0.1"));
        feed("nft -f -", OTHER_NFTABLES);
        note(nftables::read().unwrap());
        sh("nft flush ruleset");
        let rules = [EVERYDAY_RULES, RARE_RULES].map(|list| rules_for(list, "inet")).concat();
        feed("nft -f -", &native_table("inet", &rules));
        let native = nftables::read().unwrap();
        self.add("rule", native.values().flat_map(|object| parts(object)));
        let mut socket = Socket::open(Some(NETFILTER), EVENT_GROUP).unwrap();
        feed("nft -f -", VOLATILE_SETS);
        let events = std::iter::from_fn(|| Some(socket.receive().unwrap()?.0.to_vec()));
        self.add("nftables", [Vec::from_iter(events.flatten())]);
    }

    fn legacy(&mut self) {
        let lock = tempfile::NamedTempFile::new().unwrap();
        let restore = |tool: &str, rules: &str| {
            let lock = lock.path().display();
            feed(&format!("XTABLES_LOCKFILE={lock} {tool}-legacy-restore -n"), rules);
        };
        restore("iptables", &iptables(&services()));
        restore("iptables", &OTHER_IPTABLES.replace("POD", "10.0.0.1"));
        restore("ip6tables", &OTHER_IPTABLES.replace("POD", "[fd00::1]"));
        for chain in xtables::read().unwrap().values() {
            self.add("xtables", parts(chain));
            // Entries back to back, as in a table.
            self.add("xtables", [Vec::from_iter(parts(chain).flatten())]);
        }
    }

    fn network(&mut self) {
        sh("ip link set lo up; ip link add a0 type veth peer name a1
            ip link set a0 up; ip link set a1 up; ip addr add 10.0.0.1/24 dev a0
            ip route add 10.5.0.0/16 via 10.0.0.2 mtu 1400 table 7
            ip route add 10.6.0.0/16 nexthop via 10.0.0.2 nexthop via 10.0.0.3
            ip route add fd00::/64 dev a0; ip rule add fwmark 1/3 iif a0 from 10.1.0.0/16 table 7
            iptables-nft -t nat -A OUTPUT -p udp --dport 2 -j DNAT --to 127.0.0.1:3
            ipset create a hash:ip,port,net comment; ipset add a 10.0.0.1,udp:53,10.1.0.0/16 comment x
            ipset create b bitmap:port range 0-99; ipset add b 80");
        for kind in [libc::RTM_GETROUTE, libc::RTM_GETRULE, libc::RTM_GETADDR] {
            self.add("route", dump(None, kind, &[0; 12]));
        }
        self.add("cni", dump(None, libc::RTM_GETLINK, &[0; 16]));
        self.add("cni", dump(None, libc::RTM_GETADDR, &[0; 8]));

        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        for port in [1, 2] {
            socket.send_to(&[], ("127.0.0.1", port)).unwrap();
        }
        self.add("conntrack", dump(Some(NETFILTER), GET_FLOWS, &[0; 4]));

        let request = [vec![0; 4], attributes(&[(1, &[7])])].concat();
        let listings = dump(Some(NETFILTER), LIST_IPSETS, &request);
        self.add("ipset", listings.iter().map(|payload| &payload[4..]));
        let set = ipset::Client::open().unwrap().set(&"a".into()).unwrap().unwrap();
        self.add("ipset", parts(&set));
    }

    fn processes(&mut self) {
        let words = |all: &[u32]| Vec::from_iter(all.iter().flat_map(|word| word.to_ne_bytes()));
        let perf = |kind: u32, flags: u16, body: [u32; 4]| {
            let header = [flags, 32].map(u16::to_ne_bytes).concat();
            [words(&[kind]), header, words(&body), words(&[1, 0])].concat()
        };
        let (fork, exit) = (perf(7, 0, [9, 8, 9, 8]), perf(4, 0, [9, 8, 9, 8]));
        let exec = perf(3, 1 << 13, [9, 9, u32::from_ne_bytes(*b"nft\0"), 0]);
        let connector_fork = words(&[1, 1, 0, 0, 40, 1, 0, 1, 0, 8, 8, 9, 9, 0, 0]);
        self.add("process", [[fork, exec, exit].concat(), connector_fork]);
        self.add(
            "process",
            ["/proc/self/status", "/proc/self/stat"].iter().flat_map(std::fs::read),
        );
    }
}
