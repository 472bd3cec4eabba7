//! kube-proxy: the names that it gives in each mode, and how it writes.

use std::sync::LazyLock;

use super::{chains, kubelet};
use crate::model::key::{Backend, Family, Key, Kind, Name, Scope};
use crate::model::owner::{Claim, Owner, Style, WriteProfile, covered};

/// The name of the owner, of its program and of its nftables table.
pub const KUBE_PROXY: &str = "kube-proxy";
/// The chain whose absence from `mangle` makes kube-proxy write everything again.
pub const CANARY: &str = "KUBE-PROXY-CANARY";
/// Where all Service traffic enters, in the iptables and IPVS modes.
pub const SERVICES: &str = "KUBE-SERVICES";
/// In `nat` it lists the node ports, and in `filter` the health check ports.
pub const NODE_PORTS: &str = "KUBE-NODEPORTS";
pub const SERVICES_JUMP_COMMENT: &str = "kubernetes service portals";
/// The same in nftables mode, and the base chain that leads the node's own traffic there.
pub const NFT_SERVICES: &str = "services";
pub const NFT_OUTPUT: &str = "nat-output";
/// Chains of the filter table that always hold rules.
pub const FILTER_CHAINS: [&str; 2] = ["KUBE-FORWARD", "KUBE-FIREWALL"];
/// The sign of the userspace mode, which nfmend cannot guard.
pub const USERSPACE_CHAIN: &str = "KUBE-PORTALS-HOST";
/// The Services that every pod needs.
pub const ESSENTIAL_SERVICES: [&str; 2] = ["default/kubernetes", "kube-system/kube-dns"];
const PREFIX: &[u8] = b"KUBE-";

/// Whether a chain or an ipset has a name of the kind that Kubernetes gives.
pub fn has_kube_prefix(name: &Name) -> bool {
    name.as_bytes().starts_with(PREFIX)
}

/// The chains of one Service or endpoint, which end in a hash of its name.
const PREFIXES: [&str; 6] =
    ["KUBE-SEP-", "KUBE-SVC-", "KUBE-EXT-", "KUBE-SVL-", "KUBE-FW-", "KUBE-XLB-"];
const BASE32: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";

/// Programs that hold both kube-proxy and kubelet.
pub const EMBEDDERS: [&str; 5] = ["k3s", "k3s-server", "k3s-agent", "kubelite", "hyperkube"];

fn chains_in(table: &str, names: &str) -> Vec<Claim> {
    chains(names).into_iter().map(|claim| claim.in_table(table)).collect()
}

/// Claims in the table of nftables mode.
fn native(kind: Kind, names: &str) -> Vec<Claim> {
    let claim = |name| Claim { kind: Some(kind), ..Claim::named(Backend::Nftables, name) };
    names.split_whitespace().map(|name| claim(name).in_table(KUBE_PROXY)).collect()
}

/// kube-proxy as an owner, with the `sysctls` that it sets.
pub fn owner(sysctls: &[String]) -> Owner {
    // Listed one by one, because kube-router's chains start with KUBE- as well.
    let dispatch = chains(
        "KUBE-SERVICES KUBE-EXTERNAL-SERVICES KUBE-NODEPORTS KUBE-POSTROUTING KUBE-MARK-MASQ \
         KUBE-FORWARD KUBE-PROXY-FIREWALL KUBE-NODE-PORT KUBE-LOAD-BALANCER \
         KUBE-SOURCE-RANGES-FIREWALL KUBE-IPVS-FILTER KUBE-IPVS-OUT-FILTER",
    );
    let per_service = PREFIXES.map(|prefix| Claim::chains(&format!("{prefix}*")));
    let hashed = PREFIXES.map(|prefix| Claim::hashed_chains(prefix, BASE32, 16));
    let userspace = chains("KUBE-PORTALS-* KUBE-NODEPORT-*");
    let ipsets = "KUBE-LOOP-BACK KUBE-CLUSTER-IP KUBE-EXTERNAL-IP* KUBE-LOAD-BALANCER* KUBE-NODE-PORT-* \
         KUBE-HEALTH-CHECK-NODE-PORT KUBE-IPVS-IPS KUBE-6-*";
    let ipsets = ipsets.split_whitespace().map(|name| Claim::named(Backend::Ipset, name)).collect();
    // These two stores hold nothing but kube-proxy's.
    let ipvs = vec![Claim::named(Backend::Ipvs, "*"), Claim::named(Backend::Address, "*")];
    let sysctls: Vec<_> = sysctls.iter().map(|name| Claim::named(Backend::Sysctl, name)).collect();
    let table = vec![Claim::table(None, KUBE_PROXY)];
    let plain = [dispatch, table, ipsets, ipvs, sysctls.clone()].concat();
    Owner {
        name: KUBE_PROXY.into(),
        writers: [KUBE_PROXY].iter().chain(&EMBEDDERS).map(|&name| name.into()).collect(),
        // Before 1.25 it writes KUBE-MARK-MASQ and KUBE-POSTROUTING too.
        co_writers: vec![kubelet::NAME.into()],
        claims: [&per_service[..], &plain, &userspace].concat(),
        profile: WriteProfile {
            style: Style::Rewrites,
            edited: userspace,
            resident: true,
            direct: true,
            jumps_first: true,
            routes_services: true,
            every_sync: [chains_in("filter", "KUBE-FORWARD"), chains_in("nat", "KUBE-SERVICES")]
                .concat(),
            full_sync: native(Kind::Chain, "services"),
            rewritten_on_sync: [
                chains("KUBE-SERVICES KUBE-EXTERNAL-SERVICES KUBE-NODEPORTS KUBE-PROXY-FIREWALL"),
                chains("KUBE-NODE-PORT KUBE-LOAD-BALANCER KUBE-SOURCE-RANGES-FIREWALL KUBE-IPVS-*"),
                native(Kind::Set, "cluster-ips nodeport-ips no-endpoint-* firewall* service-*"),
            ]
            .concat(),
            static_objects: [
                chains("KUBE-FORWARD KUBE-POSTROUTING KUBE-MARK-MASQ"),
                native(Kind::Table, KUBE_PROXY),
                native(Kind::Chain, "filter-* nat-* *-check services masquerading"),
                native(Kind::Chain, "mark-for-masquerade reject-chain"),
                native(Kind::Set, "nodeport-ips"),
                sysctls,
            ]
            .concat(),
            written_once: native(Kind::Chain, "endpoint-*"),
            // Felix, in Calico's eBPF mode.
            successors: ["calico-node", "calico-felix", "calico"].map(String::from).into(),
            canaries: chains_in("mangle", CANARY),
            exact_names: [&hashed[..], &plain].concat(),
            admin_chains: Vec::new(),
        },
        ..Owner::default()
    }
}

/// Whether an object has a name that kube-proxy gives.
pub fn is_kube_proxys(key: &Key) -> bool {
    static CLAIMS: LazyLock<Vec<Claim>> = LazyLock::new(|| owner(&[]).claims);
    covered(&CLAIMS, key)
}

/// Whether it is one of kube-proxy's chains in a table that translates.
pub fn is_nat_chain(key: &Key) -> bool {
    let table = &key.scope.table;
    key.kind == Kind::Chain
        && (*table == *"nat" || *table == *"kube-proxy")
        && super::is_kube_proxys(key)
}

/// Whether it is the chain that looks every Service up.
pub fn lists_services(key: &Key) -> bool {
    key.name == *"KUBE-SERVICES" || key.name == *"services"
}

/// The chains and maps that list the frontends which have endpoints, in one IP family.
pub fn frontend_lists(family: Family) -> Vec<Key> {
    let mut lists = Vec::new();
    for backend in [Backend::IptablesNft, Backend::IptablesLegacy] {
        let nat = Scope::new(backend, family, "nat");
        lists.extend([SERVICES, NODE_PORTS].map(|name| nat.key(Kind::Chain, name)));
    }
    let table = Scope::new(Backend::Nftables, family, KUBE_PROXY);
    lists.extend(["service-ips", "service-nodeports"].map(|name| table.key(Kind::Set, name)));
    lists
}

/// The base chain that must lead to the Services in `scope`: for the node's own connections, or
/// for everyone else's.
pub fn entry_chain(scope: &Scope, is_output: bool) -> Key {
    let name = match (scope.backend, is_output) {
        (Backend::Nftables, true) => NFT_OUTPUT,
        (Backend::Nftables, false) => "nat-prerouting",
        (_, true) => "OUTPUT",
        (_, false) => "PREROUTING",
    };
    scope.key(Kind::Chain, name)
}

/// Whether a chain with this name picks one of a Service's endpoints. A cluster IP leads straight
/// to one, and every other frontend goes through another chain first.
pub fn picks_endpoint(name: &Name) -> bool {
    let prefixes = ["KUBE-SVC-", "KUBE-SVL-", "service-", "local-"];
    prefixes.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        && name != "service-endpoints-check"
}

/// Whether this is where kube-proxy turns connections away on purpose: for lack of endpoints, or
/// by a source range.
pub fn refuses_on_purpose(key: &Key) -> bool {
    let names: &[&str] = match key.scope.table.as_bytes() {
        b"filter" => &[SERVICES, "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL", "KUBE-FIREWALL"],
        b"kube-proxy" => &[
            "firewall-check",
            "endpoints-check",
            "service-endpoints-check",
            "nodeport-endpoints-check",
        ],
        _ => &[],
    };
    names.iter().any(|&name| key.name == *name)
}

/// The ipset in which IPVS mode lists the cluster IPs of one family.
pub fn cluster_ip_set(family: Family) -> &'static str {
    if family == Family::Ipv6 { "KUBE-6-CLUSTER-IP" } else { "KUBE-CLUSTER-IP" }
}

/// The ipset in which IPVS mode lists the health check ports of one family.
pub fn health_check_set(family: Family) -> &'static str {
    if family == Family::Ipv6 {
        "KUBE-6-HEALTH-CHECK-NODE-PORT"
    } else {
        "KUBE-HEALTH-CHECK-NODE-PORT"
    }
}

pub fn is_endpoint_chain(key: &Key) -> bool {
    let name = key.name.as_bytes();
    name.starts_with(b"KUBE-SEP-") || name.starts_with(b"endpoint-")
}

/// The `namespace/name` in a comment such as `default/web:http cluster IP`, or in a chain name
/// such as `service-X546UWPH-default/web/tcp/http`.
pub fn service_named(comment: Option<&str>, chain: Option<&[u8]>) -> Option<String> {
    let is_label = |text: &str| {
        let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        !text.is_empty() && text.bytes().all(is_allowed)
    };
    let named = |text: &str| {
        let (namespace, rest) = text.split_once('/')?;
        let name = rest.split([':', '/']).next()?;
        (is_label(namespace) && is_label(name)).then(|| format!("{namespace}/{name}"))
    };
    let in_chain = || {
        let text = str::from_utf8(chain?).ok()?.splitn(3, '-').nth(2)?;
        // kube-proxy cuts long names short, and a cut one may be another Service's.
        if text.matches('/').count() > 1 { named(text) } else { None }
    };
    comment.and_then(|text| text.split(' ').find_map(named)).or_else(in_chain)
}
