//! The pod networks and runtimes whose rules come back after a wipe, with no configuration.
//! Each entry names the source file that it was checked against.

use super::chains;
use super::kube_proxy::EMBEDDERS;
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::owner::{Claim, Mode, Owner, Pattern, Style, WriteProfile};

/// Lists are words with spaces between.
struct Entry {
    name: &'static str,
    writers: &'static str,
    /// Plugins that are started for each pod.
    co_writers: &'static str,
    /// Its rules are of use only while one of its writers runs.
    is_resident: bool,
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
    /// Its tunnels and bridges, and its pods' links. All that is on them is its own.
    links: &'static str,
    /// Globs over `PREFIX [table N] proto N dev LINK`.
    routes: &'static [&'static str],
    ip_rules: &'static [u32],
}

const NOTHING: Entry = Entry {
    name: "",
    writers: "",
    co_writers: "",
    is_resident: true,
    is_embedded: false,
    rewrites_chains: false,
    chains: "",
    admin_chains: "",
    plain_rules: &[],
    bridges: "",
    tables: "",
    ipsets: "",
    links: "",
    routes: &[],
    ip_rules: &[],
};

const ENTRIES: [Entry; 14] = [
    // flannel-io/flannel: pkg/trafficmngr, pkg/backend
    Entry {
        name: "flannel",
        writers: "flanneld",
        is_embedded: true,
        chains: "FLANNEL-POSTRTG FLANNEL-FWD",
        tables: "flannel-ipv4 flannel-ipv6",
        links: "flannel.* flannel-* cni0",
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
        links: "vxlan.calico vxlan-v6.calico tunl0 wireguard.cali wg-v6.cali cali???????????",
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
        links: "cilium_host",
        ip_rules: &[9, 10, 20, 100, 109, 110, 111],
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
        links: "eni???????????",
        ip_rules: &[1, 10, 20, 512, 1024, 1535, 1536, 32765],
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
            "-t filter -A * --comment \"*rule to explicitly ACCEPT traffic that comply to network *",
            "-t nat -A POSTROUTING -m set --match-set * src -m set ! * dst -m set ! * dst -j MASQUERADE*",
        ],
        links: "kube-bridge tun-*",
        routes: &["* proto 17 dev *"],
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
        links: "antrea-gw0",
        ..NOTHING
    },
    // kubernetes-sigs/ip-masq-agent: cmd/ip-masq-agent/ip-masq-agent.go.
    Entry {
        name: "ip-masq-agent",
        writers: "ip-masq-agent ip-masq-agent-v2",
        rewrites_chains: true,
        chains: "IP-MASQ-AGENT",
        ..NOTHING
    },
    // kubernetes/kubernetes: cluster/gce/gci/configure-helper.sh. GKE's agent takes the chain over.
    Entry {
        name: "gke-ip-masq",
        writers: "ip-masq-agent ip-masq-agent-v2",
        co_writers: "configure-helper.sh",
        is_resident: false,
        rewrites_chains: true,
        chains: "IP-MASQ",
        ..NOTHING
    },
    // Azure/azure-container-networking: npm/util/const.go
    Entry {
        name: "azure-npm",
        writers: "azure-npm",
        rewrites_chains: true,
        chains: "AZURE-NPM AZURE-NPM-*",
        ipsets: "azure-npm-*",
        ..NOTHING
    },
    // kubernetes-sigs/kind: images/kindnetd/cmd/kindnetd
    Entry {
        name: "kindnet",
        writers: "kindnetd",
        chains: "KIND-MASQ-AGENT",
        tables: "kindnet-network-policies",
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
        claims.extend(words(self.links).map(Claim::links));
        claims.push(Claim::paths_of(self.name));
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
            main_process: None,
            profile: WriteProfile {
                style: if self.rewrites_chains { Style::Unknown } else { Style::Edits },
                resident: self.is_resident,
                direct: self.is_resident,
                admin_chains: chains(self.admin_chains),
                ..WriteProfile::default()
            },
        }
    }
}

pub fn all() -> impl Iterator<Item = Owner> {
    ENTRIES.iter().map(Entry::owner)
}

/// The chains whose rules name the cluster's pod addresses and no others, each with its owner.
pub fn pod_range_chains() -> Vec<(&'static str, Key)> {
    let mut chains = Vec::new();
    for (family, table) in [(Family::Ipv4, "flannel-ipv4"), (Family::Ipv6, "flannel-ipv6")] {
        for (owner, backend, table, name) in [
            ("flannel", Backend::Nftables, table, "forward"),
            ("flannel", Backend::IptablesNft, "filter", "FLANNEL-FWD"),
            ("flannel", Backend::IptablesLegacy, "filter", "FLANNEL-FWD"),
            ("kindnet", Backend::IptablesNft, "nat", "KIND-MASQ-AGENT"),
            ("kindnet", Backend::IptablesLegacy, "nat", "KIND-MASQ-AGENT"),
        ] {
            chains.push((owner, Scope::new(backend, family, table).key(Kind::Chain, name)));
        }
    }
    chains
}
