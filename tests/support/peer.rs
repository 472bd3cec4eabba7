//! A second node, with one pod and no kube-proxy.
//!
//! ```text
//! node eth1 172.31.0.1 --- 172.31.0.2 eth0 node-2 --- far   Plan::remote_pod(0), answers on 8080
//! ```

use std::ops::Deref;

use super::netns::Netns;
use super::node::{Node, POD_PORT, attach};
use super::traffic::Responder;

/// How pods reach those of the other node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodNetwork {
    /// The link `overlay`, with a route, a neighbour and an FDB entry for each node.
    Vxlan,
    /// A route through the other node's address.
    Direct,
    /// That route in table 100, and an ip rule that leads there.
    Policy,
}

impl PodNetwork {
    pub const ALL: [Self; 3] = [Self::Vxlan, Self::Direct, Self::Policy];
}

/// One node's addresses, IPv4 first.
struct Site {
    uplink: &'static str,
    underlay: [&'static str; 2],
    pods: [&'static str; 2],
    overlay: [&'static str; 2],
    overlay_mac: &'static str,
}

const HERE: Site = Site {
    uplink: "eth1",
    underlay: ["172.31.0.1", "fd00:31::1"],
    pods: ["10.244.0.0/24", "fd00:244::/112"],
    overlay: ["10.244.0.254", "fd00:244::fe"],
    overlay_mac: "02:00:00:00:01:01",
};

const THERE: Site = Site {
    uplink: "eth0",
    underlay: ["172.31.0.2", "fd00:31::2"],
    pods: ["10.245.0.0/24", "fd00:244:0:80::/112"],
    overlay: ["10.245.0.254", "fd00:244:0:80::fe"],
    overlay_mac: "02:00:00:00:01:02",
};

/// Dereferences to the second node's own namespace.
pub struct Peer {
    _responder: Responder,
    netns: Netns,
    network: PodNetwork,
    /// Called `far`. `Service::remote([0])` has it as its endpoint.
    pub pod: Netns,
}

impl Peer {
    /// Sets up the link and the second node's side. [`Self::way_there`] is the rest.
    pub fn attach(node: &Node, network: PodNetwork) -> Self {
        let netns = node.sibling();
        netns.set_sysctl("net.ipv4.ip_forward", "1");
        netns.set_sysctl("net.ipv6.conf.all.forwarding", "1");
        node.sh(&format!("ip link add eth1 type veth peer name eth0 netns {}", netns.path()));
        for (host, Site { uplink, underlay: [v4, v6], .. }) in [(&**node, HERE), (&netns, THERE)] {
            host.sh(&format!(
                "ip link set {uplink} up
                 ip addr add {v4}/24 dev {uplink}; ip addr add {v6}/64 dev {uplink}"
            ));
        }
        for gateway in HERE.underlay {
            netns.sh(&format!("ip route add default via {gateway}"));
        }
        netns.sh(&commands(network, &THERE, &HERE));
        let pod = attach(&netns, "far", |plan| (plan.remote_pod(252), plan.remote_pod(0)));
        Self { _responder: Responder::start(&pod, "far", POD_PORT), netns, network, pod }
    }

    /// The commands that the first node's pod network runs to reach this node's pods.
    pub fn way_there(&self) -> String {
        commands(self.network, &HERE, &THERE)
    }
}

fn commands(network: PodNetwork, from: &Site, to: &Site) -> String {
    let mut script = String::new();
    if network == PodNetwork::Vxlan {
        script += &format!(
            "ip link add overlay up address {} type vxlan id 1 local {} dstport 8472 nolearning
             bridge fdb add {} dev overlay dst {} self permanent\n",
            from.overlay_mac, from.underlay[0], to.overlay_mac, to.underlay[0]
        );
    }
    for (family, ip) in ["ip -4", "ip -6"].into_iter().enumerate() {
        let (pods, node, gateway) = (to.pods[family], to.underlay[family], to.overlay[family]);
        script += &match network {
            PodNetwork::Vxlan => format!(
                "{ip} addr add {} dev overlay
                 {ip} neigh add {gateway} lladdr {} dev overlay nud permanent
                 {ip} route add {pods} via {gateway} dev overlay onlink\n",
                from.overlay[family], to.overlay_mac
            ),
            PodNetwork::Direct => format!("{ip} route add {pods} via {node}\n"),
            PodNetwork::Policy => format!(
                "{ip} route add {pods} via {node} table 100
                 {ip} rule add priority 100 to {pods} lookup 100\n"
            ),
        };
    }
    script
}

impl Deref for Peer {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
