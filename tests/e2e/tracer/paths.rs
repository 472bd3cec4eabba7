//! Routes, replies and the traffic that is for no Service's address, judged by real connections.

use crate::scenario::*;
use crate::support::*;

const FAR_CLIENT: &str = "203.0.113.9";

/// Checks that `damage` stops `works`, that `status` then names `cause`, and that `mend` ends both.
#[track_caller]
fn is_reported(cluster: &Cluster, [damage, mend, cause]: [&str; 3], works: &dyn Fn() -> bool) {
    assert!(works(), "before {damage}");
    cluster.sh(damage);
    assert!(!works(), "after {damage}");
    wait_until(cause, || {
        let status = cluster.nfmend(&["status"]);
        status.code == 1 && status.stdout.contains(cause)
    });
    cluster.sh(mend);
    wait_until(mend, works);
    wait_until_fine(cluster);
}

/// The commands that add a base chain with these rules, and that remove it.
fn firewall(family: &str, hook: &str, rules: &str) -> [String; 2] {
    let chain = format!("chain c {{ type filter hook {hook} priority 10; {rules}; }}");
    [format!("nft 'table {family} fw {{ {chain}; }}'"), format!("nft delete table {family} fw")]
}

#[test]
fn on_nftables_an_overlay_is_traced_to_the_wire_and_back() {
    let mut cluster = Cluster::on(Node::bridged(Iptables::Nft), Mode::Nftables);
    let peer = Peer::attach(&cluster, PodNetwork::Vxlan);
    cluster.sh(&format!("ip route del {}; {}", V4.remote_cidr, peer.way_there()));
    cluster.api.create(&Service::new("far", 81).ipv4_only().remote([0]));
    let balancer = Service::new("lb", 82).ipv4_only().pods(&[0]).load_balancer(30082);
    let balancer = balancer.with("externalTrafficPolicy", "Local");
    cluster.api.create(&balancer.with("healthCheckNodePort", 32000));
    cluster.start_proxy();
    let daemon = Daemon::on(&cluster).api(&cluster).args(&["--audit"]).start();
    wait_until_fine(&cluster);

    // In this mode only the API knows the port.
    let [add, remove] = firewall("ip", "input", "tcp dport 32000 drop");
    let to_check = || cluster.client.connect((V4.node, 32000)).is_ok();
    is_reported(&cluster, [&add, &remove, "health check ports"], &to_check);

    let to_far = || cluster.app.get((V4.cluster_ip(81), 80)).is_some();
    let neighbour = "10.245.0.254 lladdr 02:00:00:00:01:02 dev overlay";
    let peer_entry = "02:00:00:00:01:02 dev overlay dst 172.31.0.2 self";
    let route = "10.245.0.0/24 via 10.245.0.254 dev overlay onlink";
    for (tool, entry, cause) in [
        ("ip neigh", neighbour, "overlay has no neighbour entry for 10.245.0.254"),
        ("bridge fdb", peer_entry, "overlay has no forwarding entry for 10.245.0.254"),
        ("ip route", route, "the route to the pods in 10.245.0.0/24 is gone"),
    ] {
        let [delete, add] = ["del", "replace"].map(|verb| format!("{tool} {verb} {entry}"));
        is_reported(&cluster, [&delete, &add, cause], &to_far);
    }
    let [add, remove] = firewall("ip", "input", "udp dport 8472 drop");
    is_reported(&cluster, [&add, &remove, "UDP port 8472, which carries overlay"], &to_far);

    let [add, remove] = firewall("ip", "forward", "iifname overlay ct state new drop");
    let from_peer = || peer.pod.get((V4.pod(0), POD_PORT)).is_some();
    is_reported(&cluster, [&add, &remove, "traffic from other nodes"], &from_peer);
    cluster.sh(&add);
    wait_until("the gauge", || {
        daemon.metric("nfmend_paths_broken", &[("path", "from-nodes")]) == 3.0
    });
    let explained = cluster.nfmend(&["explain", "from-nodes"]);
    let said = "BROKEN: endpoint 10.244.0.10:8080/tcp: connections from other nodes on overlay are";
    assert!(explained.code == 1 && explained.stdout.contains(said), "{}", explained.stdout);
    let checked = cluster.nfmend(&["check"]).stdout;
    assert!(checked.contains("it hits traffic from other nodes"), "{checked}");
    cluster.sh(&remove);

    let [add, remove] = firewall("ip6", "input", "iifname cni0 ct state != established drop");
    let forget = format!("{add}; ip -6 neigh flush dev cni0");
    let over_ipv6 = || cluster.client.get(V6.node_port(NODE_PORT)).is_some();
    is_reported(&cluster, [&forget, &remove, "IPv6 neighbour discovery"], &over_ipv6);

    let to_web = || cluster.client.get(V4.node_port(NODE_PORT)).is_some();
    let address = ["ip -4 addr flush dev cni0", "ip addr add 10.244.0.1/24 dev cni0"];
    is_reported(&cluster, [address[0], address[1], "pods in 10.244.0.0/24 is gone"], &to_web);
    drop(daemon);
    cluster.sh("ip link set cni0 down");
    let explained = cluster.nfmend(&["explain", "default/web"]).stdout;
    assert!(explained.contains("the pods' bridge cni0 is down"), "{explained}");
}

#[test]
fn on_nftables_a_lost_route_to_pods_is_an_outage_after_a_restart_too() {
    let mut cluster = Cluster::without_proxy(Mode::Nftables);
    let peer = Peer::attach(&cluster, PodNetwork::Vxlan);
    cluster.sh(&format!("ip route del {}; {}", V4.remote_cidr, peer.way_there()));
    // A site's own wide route leads to pods no more than the default one does.
    cluster.sh(&format!("ip route add 10.0.0.0/8 via {}", V4.client));
    cluster.api.create(&Service::new("far", 81).ipv4_only().remote([0]));
    cluster.start_proxy();
    let launch = Daemon::on(&cluster).args(&["--audit"]);
    let daemon = launch.start();
    wait_until_fine(&cluster);
    stop_cleanly(daemon);

    cluster.sh("ip route del 10.245.0.0/24");
    assert!(cluster.app.get((V4.cluster_ip(81), 80)).is_none());
    let cause = "the route to the pods in 10.245.0.0/24 is gone";
    let explained = cluster.nfmend(&["explain", "default/far"]);
    assert!(explained.code == 1 && explained.stdout.contains(cause), "{explained:?}");
    let _daemon = launch.start();
    let status = cluster.nfmend(&["status"]);
    assert!(status.code == 1 && status.stdout.contains(cause), "{status:?}");

    // As after a move to a network that routes the pods' addresses itself.
    cluster.nfmend(&["accept", "--blocks", "--yes"]).expect("accept");
    wait_until_fine(&cluster);
}

#[test]
fn replies_marks_and_the_nodes_own_ports_are_traced() {
    let mut cluster = Cluster::without_proxy(Mode::IptablesNft);
    let balancer = Service::new("lb", 82).ipv4_only().pods(&[0]).load_balancer(30082);
    let balancer = balancer.with("externalTrafficPolicy", "Local");
    cluster.api.create(&balancer.with("healthCheckNodePort", 32000));
    cluster.start_proxy();
    let _outside = traffic::Responder::start(&cluster.client, "outside", 443);
    cluster.client.sh(&format!(
        "ip addr add {FAR_CLIENT} dev lo; ip route replace {} dev eth0 src {FAR_CLIENT}",
        V4.node
    ));
    // As on EKS: pod-0 belongs to a second link, and a mark brings node ports' replies back.
    cluster.sh("ip link add eni1 up type veth peer name vpc; ip link set vpc up
        ip route add default via 198.18.0.1 dev eni1 onlink table 2
        ip rule add pref 512 to 10.244.0.0/24 lookup main
        ip rule add pref 1024 fwmark 0x80/0x80 lookup main; ip rule add pref 1536 from 10.244.0.10 lookup 2
        sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.v-client.rp_filter=2
        iptables -t mangle -A PREROUTING -i v-client -j CONNMARK --set-xmark 0x80/0x80
        iptables -t mangle -A PREROUTING -i v-pod+ -j CONNMARK --restore-mark --mask 0x80
        iptables -t nat -A POSTROUTING -s 10.244.0.0/24 -o v-client -j MASQUERADE
        iptables -t nat -N CNI-HOSTPORT-DNAT; iptables -t nat -N CNI-DN-1
        iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
        iptables -t nat -A CNI-HOSTPORT-DNAT -p tcp -m multiport --dports 81 -j CNI-DN-1
        iptables -t nat -A CNI-DN-1 -p tcp --dport 81 -j DNAT --to 10.244.0.11:8080");
    let daemon = Daemon::on(&cluster).args(&["--audit"]).start();
    wait_until_fine(&cluster);
    assert_eq!(daemon.status()["services"]["unknown"], 0);
    let egress = cluster.nfmend(&["explain", "egress"]).stdout;
    assert!(egress.contains("egress (ip): connections from pods get through"), "{egress}");

    let to_lb = || cluster.client.get(V4.node_port(30082)).is_some();
    let filter = ["1", "2"].map(|it| format!("sysctl -qw net.ipv4.conf.v-client.rp_filter={it}"));
    is_reported(&cluster, [&filter[0], &filter[1], "v-client.rp_filter is 1"], &to_lb);
    let rule =
        ["del", "add"].map(|it| format!("ip rule {it} pref 1024 fwmark 0x80/0x80 lookup main"));
    is_reported(&cluster, [&rule[0], &rule[1], "sends their replies out of eni1"], &to_lb);

    let connects = |to: (std::net::IpAddr, u16), from: &Netns| from.connect(to).is_ok();
    let [add, remove] = firewall("ip", "input", "tcp dport 32000 drop");
    let to_check = || connects((V4.node, 32000), &cluster.client);
    is_reported(&cluster, [&add, &remove, "health check ports"], &to_check);
    let [add, remove] = firewall("ip", "forward", "ip daddr 10.244.0.11 iifname v-client drop");
    is_reported(&cluster, [&add, &remove, "hostPorts"], &|| {
        connects((V4.node, 81), &cluster.client)
    });
    cluster.sh(&add);
    wait_until("the hostPort's pod", || {
        let said = "hostPort affected: :81/tcp (ip) of the pod at 10.244.0.11";
        cluster.nfmend(&["check"]).stdout.contains(said)
    });
    cluster.sh(&remove);
    let [add, remove] = firewall("ip", "forward", "oifname v-client ct state new drop");
    is_reported(&cluster, [&add, &remove, "pods' egress"], &|| {
        connects((V4.client, 443), &cluster.app)
    });

    // GKE's netd sends what is for the node's own pods out of the uplink, and takes it in again.
    cluster.sh(
        "ip route add default via 192.0.2.2 table 1; ip rule add pref 100 iif v-client lookup main
        ip rule add pref 101 to 10.244.0.0/24 lookup 1",
    );
    let explained = cluster.nfmend(&["explain", "10.96.0.82:80"]).stdout;
    assert!(!explained.contains("blocked") && explained.contains("cannot tell"), "{explained}");
}
