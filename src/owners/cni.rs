//! The reference CNI plugins: `bridge` and `ptp` masquerading, and `portmap`'s hostPorts.

use crate::model::key::{Backend, Key, Kind, Name};
use crate::model::object::Object;
use crate::model::owner::{Claim, Owner, Style, WriteProfile};

/// The owner's name.
pub const NAME: &str = "cni";

/// A pod's chain is a prefix, filled up to this length with a hash of its network and container.
const CHAIN_NAME_LENGTH: usize = 28;
const HEX: &str = "0123456789abcdef";
const MASQUERADE_PREFIX: &str = "CNI-";
/// Starts the chain of one pod's hostPorts.
pub const HOST_PORT_PREFIX: &str = "CNI-DN-";
const HOST_PORT_TABLE: &str = "cni_hostport";
/// The plugins' nftables tables.
const TABLES: [&str; 2] = [HOST_PORT_TABLE, "cni_plugins_masquerade"];

/// The pods' own chains. The AWS VPC CNI's `CNI-E4-…` and `CNI-E6-…` are as long, but not ours.
fn pods_chains() -> [Claim; 2] {
    [MASQUERADE_PREFIX, HOST_PORT_PREFIX]
        .map(|prefix| Claim::hashed_chains(prefix, HEX, CHAIN_NAME_LENGTH - prefix.len()))
}

/// The plugins as an owner. Every claim is an exact form, since other plugins use `CNI-` too.
pub fn owner() -> Owner {
    let marks = ["CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"].map(Claim::chains);
    let shared = marks.clone().into_iter().chain([Claim::chains("CNI-HOSTPORT-DNAT")]);
    let chains = shared.chain(pods_chains()).map(|claim| claim.in_table("nat"));
    let tables = TABLES.map(|name| Claim::table(None, name));
    let [host_ports, masquerade] = TABLES;
    let hooks = [(host_ports, "prerouting"), (host_ports, "output"), (masquerade, "postrouting")]
        .map(|(table, chain)| Claim::named(Backend::Nftables, chain).in_table(table));
    Owner {
        name: NAME.into(),
        writers: ["bridge", "ptp", "portmap"].map(String::from).into(),
        claims: chains.chain(tables).collect(),
        profile: WriteProfile {
            style: Style::Edits,
            direct: true,
            static_objects: marks.into_iter().chain(hooks).collect(),
            ..WriteProfile::default()
        },
        ..Owner::default()
    }
}

/// Whether a pod's rules may be in this object. Cheap enough to ask of every one.
pub fn may_hold_pods(key: &Key, object: &Object) -> bool {
    key.kind == Kind::Chain
        && match key.scope.backend {
            Backend::Nftables => TABLES.iter().any(|&table| key.scope.table == *table),
            _ => {
                key.scope.table == *"nat"
                    && (object.is_base_chain || key.name.as_bytes().starts_with(b"CNI-"))
            }
        }
}

/// Whether this is the name of one pod's chain.
pub fn is_pods_chain(name: &Name) -> bool {
    let name = name.as_bytes();
    let hash = [HOST_PORT_PREFIX, MASQUERADE_PREFIX]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix.as_bytes()));
    name.len() == CHAIN_NAME_LENGTH
        && hash.is_some_and(|hash| hash.iter().all(|digit| HEX.as_bytes().contains(digit)))
}

/// Whether the attachment `id`, which has a rule in this chain, is `portmap`'s.
pub fn is_host_port(key: &Key, id: &Name) -> bool {
    key.scope.table == *HOST_PORT_TABLE || id.as_bytes().starts_with(HOST_PORT_PREFIX.as_bytes())
}

/// Whether a bridge has the name that flannel, kubenet or kube-router gives to the pods' gateway.
pub fn is_pod_bridge(name: &Name) -> bool {
    ["cni0", "cbr0", "kube-bridge"].iter().any(|&known| name == known)
}

/// Whether `portmap` gives this name.
pub fn is_portmaps(key: &Key) -> bool {
    let name = key.name.as_bytes();
    key.scope.table == *HOST_PORT_TABLE
        || name.starts_with(b"CNI-HOSTPORT-")
        || name.starts_with(HOST_PORT_PREFIX.as_bytes())
}
