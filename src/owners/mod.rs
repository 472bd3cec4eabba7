//! The owners that need no configuration.

pub mod cni;
pub mod layout;
pub mod processes;

use std::sync::LazyLock;

use crate::model::key::{Backend, Key, Kind};
use crate::model::owner::{Claim, Owner, Style, WriteProfile, covered};

pub const KUBE_PROXY: &str = "kube-proxy";
/// The chain whose absence from `mangle` makes kube-proxy write everything again.
pub const CANARY: &str = "KUBE-PROXY-CANARY";

/// The chains of one Service or endpoint, which end in a hash of its name.
const PREFIXES: [&str; 6] =
    ["KUBE-SEP-", "KUBE-SVC-", "KUBE-EXT-", "KUBE-SVL-", "KUBE-FW-", "KUBE-XLB-"];
const BASE32: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";

/// Programs that hold both kube-proxy and kubelet.
const EMBEDDERS: [&str; 5] = ["k3s", "k3s-server", "k3s-agent", "kubelite", "hyperkube"];

/// Every owner, in order of precedence. A declared owner with a built-in one's name adds its
/// writers and claims to it.
pub fn all(sysctls: &[String], declared: &[Owner]) -> Vec<Owner> {
    let mut owners = vec![kube_proxy(sysctls), kubelet(), cni::owner()];
    for declared in declared {
        match owners.iter_mut().find(|owner| owner.name == declared.name) {
            Some(owner) => {
                owner.writers.extend_from_slice(&declared.writers);
                owner.claims.extend_from_slice(&declared.claims);
                if !owner.profile.exact_names.is_empty() {
                    owner.profile.exact_names.extend_from_slice(&declared.claims);
                }
            }
            None => owners.push(declared.clone()),
        }
    }
    // kube-proxy writes KUBE-FIREWALL too, under whatever name it runs.
    let proxies = owners[0].writers.clone();
    owners[1].writers.extend(proxies);
    owners
}

/// Whether an object has a name that kube-proxy gives.
pub fn is_kube_proxys(key: &Key) -> bool {
    static CLAIMS: LazyLock<Vec<Claim>> = LazyLock::new(|| kube_proxy(&[]).claims);
    covered(&CLAIMS, key)
}

fn chains(names: &str) -> Vec<Claim> {
    names.split_whitespace().map(Claim::chains).collect()
}

fn chains_in(table: &str, names: &str) -> Vec<Claim> {
    chains(names).into_iter().map(|claim| claim.in_table(table)).collect()
}

fn native(kind: Kind, names: &str) -> Vec<Claim> {
    let claim = |name| Claim { kind: Some(kind), ..Claim::named(Backend::Nftables, name) };
    names.split_whitespace().map(|name| claim(name).in_table(KUBE_PROXY)).collect()
}

fn kube_proxy(sysctls: &[String]) -> Owner {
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
        co_writers: vec!["kubelet".into()],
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
            canaries: chains_in("mangle", CANARY),
            exact_names: [&hashed[..], &plain].concat(),
        },
    }
}

fn kubelet() -> Owner {
    let claims = chains("KUBE-FIREWALL KUBE-MARK-DROP KUBE-IPTABLES-HINT");
    Owner {
        name: "kubelet".into(),
        writers: vec!["kubelet".into()],
        co_writers: Vec::new(),
        profile: WriteProfile {
            style: Style::Edits,
            resident: true,
            direct: true,
            jumps_first: true,
            static_objects: claims.clone(),
            ..WriteProfile::default()
        },
        claims,
    }
}
