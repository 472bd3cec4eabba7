//! Rules in kube-proxy's layouts, loaded into a test's namespace with the stock tools.

use std::fmt::Write;

use crate::kernel::nftables::read;
use crate::kernel::testbed::sh;
use crate::model::key::Family;
use crate::model::object::Ruleset;
use crate::model::service::{Frontend, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Iptables,
    Nftables,
    /// With the DNATs in a map rather than in a chain each.
    Inline,
}

pub const LAYOUTS: [Layout; 3] = [Layout::Iptables, Layout::Nftables, Layout::Inline];

/// Other people's rules, of many kinds. `POD` stands for an address.
pub const OTHER_IPTABLES: &str = r#"*nat
:CNI-HOSTPORT-DNAT -
:CNI-DN-1 -
-A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A CNI-HOSTPORT-DNAT -p tcp -m comment --comment "dnat name: \"net\" id: \"it's\"" -m multiport --dports 8080,8443,1:9 -j CNI-DN-1
-A CNI-DN-1 -p tcp --dport 8080 -j DNAT --to-destination POD:80
-A CNI-DN-1 -p udp --sport 5:9 ! --dport 7 -j REDIRECT --to-ports 53
-A POSTROUTING ! -o eth+ -m comment --comment plain -m mark --mark 0x2000/0x2000 -j MASQUERADE
-A POSTROUTING -p sctp -m sctp --dport 9 -j SNAT --to-source POD:9
COMMIT
*filter
:X -
-A INPUT -i lo -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A INPUT -m state --state NEW,INVALID -m addrtype ! --src-type LOCAL -g X
-A INPUT -p udp --sport 1 --dport 2 -j REJECT
-A INPUT -p tcp -m mark --mark 7 -j REJECT --reject-with tcp-reset
-A X -m comment --comment "no target"
COMMIT
"#;

pub const OTHER_NFTABLES: &str = r#"table ip6 other {
map refused { type ipv6_addr . inet_proto . inet_service : verdict; elements = { fd00::1 . udp . 53 comment "a/b:c" : drop }; }
set ranges { type ipv6_addr . ipv6_addr; flags interval; elements = { fd00::1 . fd01::/64 }; }
chain c {
  ct state new ip6 saddr != { fd00::/64, fd01::1, fd02::1-fd02::6 } drop
  ct state established,related iifname "eth*" oifname != "lo" accept
  fib saddr type local ip6 daddr fd00:96::/108 reject comment "a comment"
  ip6 daddr fd00::1 tcp dport 80 dnat to [fd00::2]:8080
  udp dport 10-20 meta mark set 0x00000001
  ct status dnat ip6 saddr . ip6 daddr @ranges masquerade
  tcp dport { 1, 3-5 } return
}
}"#;

/// `test/sN`, on `cluster_ip(N)` and `node_port(N)`. Its endpoints are 10.244.x.y:8080.
#[derive(Clone)]
pub struct Service {
    pub endpoints: Vec<u16>,
    pub sticky: bool,
}

pub fn service(endpoints: &[u16]) -> Service {
    Service { endpoints: endpoints.into(), sticky: false }
}

pub fn pod(number: u16) -> String {
    format!("10.244.{}.{}", number >> 8, number & 0xff)
}

fn address(index: usize) -> String {
    format!("10.96.{}.{}", (index + 1) >> 8, (index + 1) & 0xff)
}

pub fn node_port(index: usize) -> Frontend {
    let port = 30000 + index as u16;
    Frontend { family: Family::Ipv4, protocol: Protocol::Tcp, address: None, port }
}

pub fn cluster_ip(index: usize) -> Frontend {
    Frontend { address: address(index).parse().ok(), port: 80, ..node_port(0) }
}

/// Gives `text` to a program's standard input.
pub fn feed(program: &str, text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    sh(&format!("{program} < {}", file.path().display()));
}

/// Replaces the whole ruleset.
pub fn load(layout: Layout, services: &[Service]) -> Ruleset {
    sh("nft flush ruleset");
    match layout {
        Layout::Iptables => feed("iptables-nft-restore", &iptables(services)),
        _ => feed("nft -f -", &nftables(services, layout == Layout::Inline)),
    }
    read().unwrap()
}

/// As kube-proxy 1.36 and later write it: no chain for an endpoint, masquerading decided ahead of
/// the maps, and hairpins in a set. `test/s0` has two endpoints and a node port, `test/s1` one.
pub const NEWER_NFTABLES: &str = r#"table ip kube-proxy {
counter refused {}
set cluster-ips { type ipv4_addr; elements = { 10.96.0.1, 10.96.0.2 }; }
set hairpin-connections { type ipv4_addr . ipv4_addr . inet_proto . inet_service
  elements = { 10.244.0.1 . 10.244.0.1 . tcp . 8080 }; }
chain service-AAAAAAAA-test/s0/tcp/p {
  meta l4proto tcp dnat ip addr . port to numgen random mod 2 map { 0 : 10.244.0.1 . 8080, 1 : 10.244.0.2 . 8080 }
}
chain service-BBBBBBBB-test/s1/tcp/p { meta l4proto tcp dnat ip addr . port to 10.244.0.3 . 8080; }
chain external-AAAAAAAA-test/s0/tcp/p { mark set mark or 0x4000; goto service-AAAAAAAA-test/s0/tcp/p; }
chain localhost-nodeport-reject-tcp { counter name "refused" reject; }
map service-ips { type ipv4_addr . inet_proto . inet_service : verdict
  elements = { 10.96.0.1 . tcp . 80 : goto service-AAAAAAAA-test/s0/tcp/p,
               10.96.0.2 . tcp . 80 : goto service-BBBBBBBB-test/s1/tcp/p }; }
map service-nodeports { type inet_proto . inet_service : verdict
  elements = { tcp . 30000 : goto external-AAAAAAAA-test/s0/tcp/p }; }
map localhost-nodeport-reject-ports { type inet_proto . inet_service : verdict
  elements = { tcp . 30000 : goto localhost-nodeport-reject-tcp }; }
chain services {
  ip daddr @cluster-ips ip saddr != 10.244.0.0/16 mark set mark or 0x4000
  ip daddr . meta l4proto . th dport vmap @service-ips
  fib daddr type local ip daddr != 127.0.0.0/8 meta l4proto . th dport vmap @service-nodeports
}
chain masquerading {
  mark and 0x4000 != 0 mark set mark xor 0x4000 masquerade fully-random
  ct status dnat ip saddr . ip daddr . meta l4proto . th dport @hairpin-connections masquerade fully-random
}
chain nodeport-endpoints-check { ip daddr 127.0.0.0/8 meta l4proto . th dport vmap @localhost-nodeport-reject-ports; }
chain filter-input { type filter hook input priority 0; ct state new jump nodeport-endpoints-check; }
chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
chain nat-output { type nat hook output priority -100; jump services; }
chain nat-postrouting { type nat hook postrouting priority 100; jump masquerading; }
}"#;

/// A layout that has been proposed for kube-proxy: Services share chains, and a map for each
/// protocol holds the endpoints of all. Both Services use port 80, and the second also over UDP.
pub const SHARED_MAPS: &str = r#"table ip kube-proxy {
map endpoints-tcp { typeof ip daddr . tcp dport . numgen random mod 2 : ip daddr . tcp dport
  elements = { 10.96.0.1 . 80 . 0 : 10.244.0.1 . 8080, 10.96.0.1 . 80 . 1 : 10.244.0.2 . 8080,
               10.96.0.2 . 80 . 0 : 10.244.0.3 . 8080, 10.96.0.2 . 80 . 1 : 10.244.0.4 . 8080 }; }
map endpoints-udp { typeof ip daddr . udp dport . numgen random mod 2 : ip daddr . udp dport
  elements = { 10.96.0.2 . 80 . 0 : 10.244.0.5 . 8080, 10.96.0.2 . 80 . 1 : 10.244.0.6 . 8080 }; }
chain two {
  meta l4proto tcp dnat ip addr . port to ip daddr . tcp dport . numgen random mod 2 map @endpoints-tcp
  meta l4proto udp dnat ip addr . port to ip daddr . udp dport . numgen random mod 2 map @endpoints-udp
}
map service-ips { type ipv4_addr . inet_proto . inet_service : verdict
  elements = { 10.96.0.1 . tcp . 80 : goto two, 10.96.0.2 . tcp . 80 : goto two,
               10.96.0.2 . udp . 80 : goto two }; }
chain services { ip daddr . meta l4proto . th dport vmap @service-ips; }
chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
chain nat-output { type nat hook output priority -100; jump services; }
}"#;

pub fn iptables(services: &[Service]) -> String {
    let mut chains =
        ["SERVICES", "NODEPORTS", "MARK-MASQ", "POSTROUTING"].map(String::from).to_vec();
    let mut rules = String::from(
        "-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
",
    );
    let mut add = |rule: String| writeln!(rules, "-A KUBE-{rule}").unwrap();
    for (n, service) in services.iter().enumerate() {
        let (ip, name) = (address(n), format!("-m comment --comment test/s{n}:p"));
        chains.extend([format!("SVC-{n}"), format!("EXT-{n}")]);
        add(format!("SERVICES -d {ip} -p tcp {name} --dport 80 -j KUBE-SVC-{n}"));
        add(format!("NODEPORTS -p tcp {name} --dport {} -j KUBE-EXT-{n}", node_port(n).port));
        add(format!("EXT-{n} -j KUBE-MARK-MASQ"));
        add(format!("EXT-{n} -j KUBE-SVC-{n}"));
        add(format!("SVC-{n} ! -s 10.244.0.0/16 -d {ip} -p tcp --dport 80 -j KUBE-MARK-MASQ"));
        for e in service.endpoints.iter().filter(|_| service.sticky) {
            add(format!(
                "SVC-{n} -m recent --name {n}-{e} --rcheck --seconds 60 --reap -j KUBE-SEP-{n}-{e}"
            ));
        }
        for (nth, e) in service.endpoints.iter().enumerate() {
            let left = (service.endpoints.len() - nth) as f64;
            let chance = format!("-m statistic --mode random --probability {:.10}", 1.0 / left);
            let remember = if service.sticky {
                format!("-m recent --name {n}-{e} --set")
            } else {
                String::new()
            };
            chains.push(format!("SEP-{n}-{e}"));
            add(format!(
                "SVC-{n} {name} {} -j KUBE-SEP-{n}-{e}",
                if left > 1.0 { &chance } else { "" }
            ));
            add(format!("SEP-{n}-{e} -s {} -j KUBE-MARK-MASQ", pod(*e)));
            add(format!("SEP-{n}-{e} -p tcp {remember} -m tcp -j DNAT --to {}:8080", pod(*e)));
        }
    }
    add("SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS".into());
    let chains: String = chains.iter().map(|name| format!(":KUBE-{name} -\n")).collect();
    format!("*nat\n{chains}{rules}COMMIT\n")
}

fn nftables(services: &[Service], inline: bool) -> String {
    let mut text = String::from(
        "table ip kube-proxy {
set nodeport-ips { type ipv4_addr; elements = { 127.0.0.1, 192.0.2.1 }; }
map service-ips { type ipv4_addr . inet_proto . inet_service : verdict; }
map service-nodeports { type inet_proto . inet_service : verdict; }
chain services {
  ip daddr . meta l4proto . th dport vmap @service-ips
  ip daddr @nodeport-ips meta l4proto . th dport vmap @service-nodeports
}
chain mark-for-masquerade { meta mark set meta mark | 0x4000; }
chain masquerading {
  meta mark & 0x4000 == 0 return
  meta mark set meta mark ^ 0x4000
  masquerade fully-random
}
chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
chain nat-output { type nat hook output priority -100; jump services; }
chain nat-postrouting { type nat hook postrouting priority 100; jump masquerading; }
",
    );
    let mut elements = String::new();
    for (n, service) in services.iter().enumerate() {
        let (ip, name) = (address(n), format!("ABCDEFGH-test/s{n}/tcp/p"));
        let (mut returning, mut choices) = (String::new(), Vec::new());
        for (nth, &e) in service.endpoints.iter().enumerate() {
            let pod = pod(e);
            if inline && !service.sticky {
                choices.push(format!("{nth} : {pod} . 8080"));
                continue;
            }
            let mut remember = String::new();
            if service.sticky {
                text += &format!(
                    "set a{n}-{e} {{ type ipv4_addr; flags dynamic,timeout; timeout 1m; }}\n"
                );
                remember = format!("update @a{n}-{e} {{ ip saddr }};");
                returning += &format!("ip saddr @a{n}-{e} goto endpoint-{n}-{e};");
            }
            choices.push(format!("{nth} : goto endpoint-{n}-{e}"));
            text += &format!(
                "chain endpoint-{n}-{e} {{ ip saddr {pod} jump mark-for-masquerade; {remember}
                 meta l4proto tcp dnat to {pod}:8080; }}\n"
            );
        }
        let draw = format!("numgen random mod {}", choices.len());
        let pick = match inline && !service.sticky {
            true => format!("meta l4proto tcp dnat ip addr . port to {draw} map"),
            false => format!("{draw} vmap"),
        };
        text += &format!(
            "chain service-{name} {{ ip daddr {ip} ip saddr != 10.244.0.0/16 jump mark-for-masquerade
             {returning} {pick} {{ {} }}; }}
             chain external-{name} {{ jump mark-for-masquerade; goto service-{name}; }}\n",
            choices.join(", ")
        );
        elements += &format!(
            "add element ip kube-proxy service-ips {{ {ip} . tcp . 80 : goto service-{name} }}
             add element ip kube-proxy service-nodeports {{ tcp . {} : goto external-{name} }}\n",
            node_port(n).port
        );
    }
    format!("{text}}}\n{elements}")
}

/// Native rules that print as `nft` prints them.
pub const EVERYDAY_RULES: &str = include_str!("../../tests/fixtures/nft/everyday.rules");
/// Native rules of the other kinds.
pub const RARE_RULES: &str = include_str!("../../tests/fixtures/nft/rare.rules");
/// Those that every kernel in the tests has.
pub const NATIVE_FAMILIES: [&str; 4] = ["ip", "ip6", "inet", "netdev"];

/// The rules in such a list that stand under a heading with `family`.
pub fn rules_for<'a>(list: &'a str, family: &str) -> Vec<&'a str> {
    let (mut rules, mut applies) = (Vec::new(), false);
    for line in list.lines().filter(|line| !line.starts_with('#')) {
        if line.starts_with('[') {
            applies = line.split(['[', ' ', ']']).any(|word| word == family);
        } else if applies {
            rules.push(line);
        }
    }
    rules
}

/// The table `t`, with sets and objects of every kind, and with these rules in its chain `c`.
pub fn native_table(family: &str, rules: &[impl AsRef<str>]) -> String {
    let declarations = include_str!("../../tests/fixtures/nft/declarations.nft");
    let mut text = format!("table {family} t {{\n{declarations}");
    if family == "netdev" {
        text = text.replace("ct helper ftp", "#").replace("synproxy handshake", "#");
    }
    text += "chain c {\n";
    for (number, rule) in rules.iter().enumerate() {
        writeln!(text, "{}", rule.as_ref().replace("METER", &format!("meter{number}"))).unwrap();
    }
    text + "}\n}\n"
}
