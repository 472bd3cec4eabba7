//! A dual-stack node with a client and pods, and no Kubernetes.
//!
//! ```text
//! client 192.0.2.2 --- 192.0.2.1 node 10.244.0.1 -+- app    10.244.0.9   only makes requests
//!                                                 +- pod-0  10.244.0.10  answers on 8080
//!                                                 '- pod-N  10.244.0.(10+N)
//! ```
//!
//! The node's links are `v-client`, `v-app` and `v-pod-N`; the other end of each is `eth0`.
//! The client is the default gateway, and forwards nothing. [`super::Peer`] adds a second node.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Deref;

use super::netns::Netns;
use super::traffic::Responder;
use super::wait::wait_for;

pub const NODE_NAME: &str = "node-1";
/// The node port of the Service `web`.
pub const NODE_PORT: u16 = 30000;
pub const POD_PORT: u16 = 8080;
pub const PODS: usize = 3;
const APP_HOST: usize = 9;
const FIRST_POD_HOST: usize = 10;

/// What the `iptables` commands mean on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Iptables {
    Nft,
    Legacy,
}

/// The addresses of one IP family. No node has a link to another, so all use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// As Kubernetes spells it.
    pub family: &'static str,
    pub node: IpAddr,
    pub client: IpAddr,
    pub pod_cidr: &'static str,
    pub service_cidr: &'static str,
    /// For load balancers and external IPs.
    pub external_cidr: &'static str,
    /// Pods on other nodes, with nothing behind them.
    pub remote_cidr: &'static str,
}

pub const V4: Plan = Plan {
    family: "IPv4",
    node: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    client: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
    pod_cidr: "10.244.0.0/15",
    service_cidr: "10.96.0.0/16",
    external_cidr: "198.51.100.0/24",
    remote_cidr: "10.245.0.0/16",
};

pub const V6: Plan = Plan {
    family: "IPv6",
    node: IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
    client: IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2)),
    pod_cidr: "fd00:244::/56",
    service_cidr: "fd00:96::/112",
    external_cidr: "2001:db8:1::/64",
    remote_cidr: "fd00:244:0:80::/64",
};

impl Plan {
    /// The node's address as pods see it, and so the source of masqueraded traffic.
    pub fn gateway(&self) -> IpAddr {
        nth(self.pod_cidr, 1)
    }

    pub fn app(&self) -> IpAddr {
        nth(self.pod_cidr, APP_HOST)
    }

    pub fn pod(&self, index: usize) -> IpAddr {
        nth(self.pod_cidr, FIRST_POD_HOST + index)
    }

    pub fn remote_pod(&self, index: usize) -> IpAddr {
        nth(self.remote_cidr, 1 + index)
    }

    pub fn cluster_ip(&self, host: usize) -> IpAddr {
        nth(self.service_cidr, host)
    }

    pub fn external_ip(&self, host: usize) -> IpAddr {
        nth(self.external_cidr, host)
    }

    pub fn node_port(&self, port: u16) -> SocketAddr {
        (self.node, port).into()
    }

    /// The cluster IP and port of the Service `web`.
    pub fn web(&self) -> SocketAddr {
        (self.cluster_ip(80), 80).into()
    }
}

fn nth(cidr: &str, index: usize) -> IpAddr {
    match cidr.parse::<ipnet::IpNet>().expect("a CIDR").network() {
        IpAddr::V4(base) => Ipv4Addr::from(u32::from(base) + index as u32).into(),
        IpAddr::V6(base) => Ipv6Addr::from(u128::from(base) + index as u128).into(),
    }
}

/// Dereferences to the node's own namespace: `node.sh("iptables -t nat -F")`.
pub struct Node {
    _responders: Vec<Responder>,
    netns: Netns,
    pub iptables: Iptables,
    /// Outside the cluster.
    pub client: Netns,
    pub app: Netns,
    pub pods: Vec<Netns>,
}

impl Node {
    /// Each pod has a route of its own, as with Calico.
    pub fn new(iptables: Iptables) -> Self {
        Self::with_pods(Netns::new(iptables), iptables, attach_routed)
    }

    /// The pods are on the bridge `cni0`, as with flannel.
    pub fn bridged(iptables: Iptables) -> Self {
        let netns = Netns::new(iptables);
        netns.sh(&format!(
            "ip link add cni0 up address 02:00:00:00:00:01 type bridge
             ip addr add {}/24 dev cni0; ip addr add {}/64 dev cni0",
            V4.gateway(),
            V6.gateway()
        ));
        Self::with_pods(netns, iptables, attach_bridged)
    }

    /// `attach_pod` takes the node, a pod's name and the host part of its addresses.
    fn with_pods(
        netns: Netns,
        iptables: Iptables,
        attach_pod: fn(&Netns, &str, usize) -> Netns,
    ) -> Self {
        netns.set_sysctl("net.ipv4.ip_forward", "1");
        netns.set_sysctl("net.ipv6.conf.all.forwarding", "1");
        let client = attach(&netns, "client", |plan| (plan.node, plan.client));
        let app = attach_pod(&netns, "app", APP_HOST);
        let (mut pods, mut responders) = (Vec::new(), Vec::new());
        for index in 0..PODS {
            let name = format!("pod-{index}");
            let pod = attach_pod(&netns, &name, FIRST_POD_HOST + index);
            responders.push(Responder::start(&pod, &name, POD_PORT));
            pods.push(pod);
        }
        let routes = [V4, V6].map(|Plan { client, remote_cidr, .. }| {
            format!("route add default via {client}\nroute add {remote_cidr} via {client}\n")
        });
        netns.feed(&["ip", "-batch", "-"], &routes.concat());
        for plan in [V4, V6] {
            for index in 0..PODS {
                let pod = (plan.pod(index), POD_PORT);
                wait_for("a pod to answer", || client.get(pod).and(app.get(pod)));
            }
        }
        Self { _responders: responders, netns, iptables, client, app, pods }
    }
}

impl Deref for Node {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}

fn attach_routed(node: &Netns, name: &str, host: usize) -> Netns {
    attach(node, name, |plan| (plan.gateway(), nth(plan.pod_cidr, host)))
}

fn attach_bridged(node: &Netns, name: &str, host: usize) -> Netns {
    let pod = node.sibling();
    node.sh(&format!(
        "ip link add v-{name} up master cni0 type veth peer name eth0 netns {}
         bridge link set dev v-{name} hairpin on",
        pod.path()
    ));
    for (plan, length) in [(V4, 24), (V6, 64)] {
        pod.sh(&format!(
            "ip link set eth0 up; ip addr add {}/{length} dev eth0; ip route add default via {}",
            nth(plan.pod_cidr, host),
            plan.gateway()
        ));
    }
    pod
}

/// A new namespace, linked to the node. `ends` gives the node's address, then the new one's.
pub fn attach(node: &Netns, name: &str, ends: impl Fn(&Plan) -> (IpAddr, IpAddr)) -> Netns {
    let peer = node.sibling();
    // Fixed neighbours: discovery on a new IPv6 link loses the first second of traffic.
    let (near_mac, far_mac) = ("02:00:00:00:00:01", "02:00:00:00:00:02");
    let mut on_node = format!(
        "link add v-{name} address {near_mac} type veth peer name eth0 address {far_mac} \
         netns {}\nlink set v-{name} up\n",
        peer.path()
    );
    let mut on_peer = String::from("link set eth0 up\n");
    for plan in [V4, V6] {
        let (near, far) = ends(&plan);
        let side = |here, there, mac, link: &str| {
            format!(
                "addr add {here} dev {link}\nroute add {there} dev {link}\n\
                 neigh replace {there} lladdr {mac} dev {link}\n"
            )
        };
        on_node += &side(near, far, far_mac, &format!("v-{name}"));
        on_peer += &side(far, near, near_mac, "eth0");
        writeln!(on_peer, "route add default via {near}").expect("a string");
    }
    node.feed(&["ip", "-batch", "-"], &on_node);
    peer.feed(&["ip", "-batch", "-"], &on_peer);
    peer
}
