//! The pod networks and runtimes whose rules come back after a wipe, with no configuration.
//! Each entry names the source file that it was checked against.

use super::chains;
use super::kube_proxy::EMBEDDERS;
use crate::model::owner::{Claim, Mode, Owner, Pattern, Style, WriteProfile};

/// Lists are words with spaces between.
struct Entry {
    name: &'static str,
    writers: &'static str,
    /// Plugins that are started for each pod.
    co_writers: &'static str,
    /// k3s has it built in.
    is_embedded: bool,
    /// It writes whole chains at once, and not rule by rule.
    rewrites_chains: bool,
    chains: &'static str,
    admin_chains: &'static str,
    /// `BRIDGE` stands for each of `bridges`.
    plain_rules: &'static [&'static str],
    bridges: &'static str,
    tables: &'static str,
    ipsets: &'static str,
    /// Globs over `PREFIX [table N] proto N dev LINK`.
    routes: &'static [&'static str],
    ip_rules: &'static [u32],
}

const NOTHING: Entry = Entry {
    name: "",
    writers: "",
    co_writers: "",
    is_embedded: false,
    rewrites_chains: false,
    chains: "",
    admin_chains: "",
    plain_rules: &[],
    bridges: "",
    tables: "",
    ipsets: "",
    routes: &[],
    ip_rules: &[],
};

const ENTRIES: [Entry; 11] = [
    // flannel-io/flannel: pkg/trafficmngr, pkg/backend
    Entry {
        name: "flannel",
        writers: "flanneld",
        is_embedded: true,
        chains: "FLANNEL-POSTRTG FLANNEL-FWD",
        tables: "flannel-ipv4 flannel-ipv6",
        routes: &["* dev flannel.*", "* dev flannel-*"],
        ..NOTHING
    },
    // projectcalico/calico: felix/rules/rule_defs.go, felix/ipsets/ipset_defs.go
    Entry {
        name: "calico",
        writers: "calico-node calico-felix calico",
        rewrites_chains: true,
        chains: "cali-*",
        plain_rules: &["* --comment \"cali:????????????????\" *"],
        tables: "calico calico-arp",
        ipsets: "cali40* cali60*",
        routes: &["* proto 80 dev *"],
        ..NOTHING
    },
    // cilium/cilium: pkg/datapath/iptables/custom_chain.go, pkg/proxy/routes.go. It renames its
    // chains to OLD_CILIUM_* just before it deletes them.
    Entry {
        name: "cilium",
        writers: "cilium-agent",
        chains: "CILIUM_*",
        ipsets: "cilium_node_set_v?",
        ip_rules: &[9],
        ..NOTHING
    },
    // aws/amazon-vpc-cni-k8s: pkg/networkutils/network.go, cmd/egress-cni-plugin
    Entry {
        name: "aws-vpc-cni",
        writers: "aws-k8s-agent",
        co_writers: "aws-cni egress-cni",
        chains: "AWS-SNAT-CHAIN-* AWS-CONNMARK-CHAIN-* CNI-E4-* CNI-E6-*",
        plain_rules: &["* --comment \"AWS, *"],
        tables: "aws-cni",
        ip_rules: &[512, 1024, 1535, 1536],
        ..NOTHING
    },
    // cloudnativelabs/kube-router: pkg/controllers/netpol, pkg/controllers/routing
    Entry {
        name: "kube-router",
        writers: "kube-router",
        is_embedded: true,
        rewrites_chains: true,
        chains: "KUBE-ROUTER-* KUBE-POD-FW-* KUBE-NWPLCY-*",
        plain_rules: &[
            "-t filter -A FORWARD * --comment \"allow outbound traffic from pods\" -j ACCEPT",
            "-t filter -A FORWARD * --comment \"allow inbound traffic to pods\" -j ACCEPT",
            "-t filter -A FORWARD * --comment \"allow outbound node port traffic on node *",
            "-t nat -A POSTROUTING -m set --match-set * src -m set ! * dst -m set ! * dst -j MASQUERADE*",
        ],
        tables: "kube-router-filter-ipv4 kube-router-filter-ipv6",
        ipsets: "kube-router-* KUBE-SRC-* KUBE-DST-* inet6:kube-router-* inet6:KUBE-SRC-* inet6:KUBE-DST-*",
        ..NOTHING
    },
    // antrea-io/antrea: pkg/agent/route/route_linux.go
    Entry {
        name: "antrea",
        writers: "antrea-agent",
        rewrites_chains: true,
        chains: "ANTREA-*",
        tables: "antrea",
        ipsets: "ANTREA-* LOCAL-FLEXIBLE-IPAM-POD-IP* CLUSTER-NODE-IP*",
        routes: &["* dev antrea-gw0"],
        ..NOTHING
    },
    // kubernetes-sigs/ip-masq-agent: cmd/ip-masq-agent/ip-masq-agent.go. GKE names the chain IP-MASQ.
    Entry {
        name: "ip-masq-agent",
        writers: "ip-masq-agent",
        rewrites_chains: true,
        chains: "IP-MASQ-AGENT IP-MASQ",
        ..NOTHING
    },
    // kubernetes/dns: cmd/node-cache/app/cache_app.go
    Entry {
        name: "node-local-dns",
        writers: "node-cache",
        plain_rules: &["* --comment \"NodeLocal DNS Cache: *"],
        ..NOTHING
    },
    // cri-o/cri-o: internal/hostport
    Entry {
        name: "cri-o",
        writers: "crio",
        chains: "KUBE-HOSTPORTS KUBE-HP-* CRIO-HOSTPORTS-MASQ CRIO-MASQ-*",
        tables: "crio-hostports",
        ..NOTHING
    },
    // moby/moby: daemon/libnetwork/drivers/bridge
    Entry {
        name: "docker",
        writers: "dockerd",
        chains: "DOCKER DOCKER-USER DOCKER-ISOLATION-STAGE-? DOCKER-FORWARD DOCKER-BRIDGE DOCKER-CT \
            DOCKER-INTERNAL DOCKER-INGRESS DOCKER-OVERLAY",
        admin_chains: "DOCKER-USER",
        plain_rules: &[
            "-t nat -A POSTROUTING -s * ! -o BRIDGE -j *",
            "-t nat -A POSTROUTING -o BRIDGE -m addrtype --src-type LOCAL -j MASQUERADE",
            "-t nat -A POSTROUTING -s */32 -d */32 -p * --dport * -j MASQUERADE",
            "-t filter -A FORWARD -o BRIDGE -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
            "-t filter -A FORWARD -i BRIDGE ! -o BRIDGE -j ACCEPT",
            "-t filter -A FORWARD -i BRIDGE -o BRIDGE -j *",
            "-t filter -A DOCKER-USER -j RETURN",
            "-t raw -A PREROUTING -d * ! -i BRIDGE -j DROP",
            "-t raw -A PREROUTING -d 127.0.0.1/32 ! -i lo -p * --dport * -j DROP",
        ],
        bridges: "docker0 docker_gwbridge br-????????????",
        tables: "docker-bridges docker-overlay",
        ipsets: "docker-ext-bridges-v?",
        ..NOTHING
    },
    // containers/netavark: src/firewall. Podman has no daemon, but each container has a conmon.
    Entry {
        name: "podman",
        writers: "conmon podman",
        co_writers: "netavark",
        chains: "NETAVARK-* NETAVARK_*",
        tables: "netavark",
        ..NOTHING
    },
];

fn words(list: &'static str) -> impl Iterator<Item = &'static str> {
    list.split_whitespace()
}

impl Entry {
    fn owner(&self) -> Owner {
        let mut claims = chains(self.chains);
        claims.extend(words(self.tables).map(|name| Claim::table(None, name)));
        claims.extend(words(self.ipsets).map(Claim::ipsets));
        claims.extend(self.routes.iter().map(|&glob| Claim::routes(Pattern::Glob(glob.into()))));
        claims.extend(self.ip_rules.iter().copied().map(Claim::ip_rule));
        let mut plain_rules = Vec::new();
        for &rule in self.plain_rules {
            if rule.contains("BRIDGE") {
                plain_rules.extend(words(self.bridges).map(|name| rule.replace("BRIDGE", name)));
            } else {
                plain_rules.push(rule.to_owned());
            }
        }
        let embedders =
            EMBEDDERS.into_iter().filter(|it| self.is_embedded && it.starts_with("k3s"));
        Owner {
            name: self.name.into(),
            writers: words(self.writers).chain(embedders).map(String::from).collect(),
            co_writers: words(self.co_writers).map(String::from).collect(),
            claims,
            plain_rules,
            mode: Some(Mode::RestoreOnly),
            is_detected: true,
            profile: WriteProfile {
                style: if self.rewrites_chains { Style::Unknown } else { Style::Edits },
                resident: true,
                direct: true,
                admin_chains: chains(self.admin_chains),
                ..WriteProfile::default()
            },
        }
    }
}

pub fn all() -> impl Iterator<Item = Owner> {
    ENTRIES.iter().map(Entry::owner)
}
