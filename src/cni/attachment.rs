//! Which pod a rule of the plugins belongs to. No I/O.

use std::net::IpAddr;

use crate::kernel::xtables::LegacyDecoder;
use crate::model::key::{Backend, Key, Kind, Name};
use crate::model::object::{Item, Object};
use crate::model::owner::Claim;
use crate::rules::NftDecoder;
use crate::rules::dialect::Dialect;
use crate::rules::ir::{Action, Side, Test};

/// A pod's chain is a prefix, filled up to this length with a hash of its network and container.
const CHAIN_NAME_LENGTH: usize = 28;
const HEX: &str = "0123456789abcdef";
const MASQUERADE_PREFIX: &str = "CNI-";
const HOST_PORT_PREFIX: &str = "CNI-DN-";
const HOST_PORT_TABLE: &str = "cni_hostport";
/// The plugins' nftables tables.
pub const TABLES: [&str; 2] = [HOST_PORT_TABLE, "cni_plugins_masquerade"];

/// The pods' own chains. The AWS VPC CNI's `CNI-E4-…` and `CNI-E6-…` are as long, but not ours.
pub fn pods_chains() -> [Claim; 2] {
    [MASQUERADE_PREFIX, HOST_PORT_PREFIX]
        .map(|prefix| Claim::hashed_chains(prefix, HEX, CHAIN_NAME_LENGTH - prefix.len()))
}

/// One pod's part in one plugin's rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// Its chain's name on iptables; its rules' comment on nftables.
    pub id: Name,
    /// The pod's address, if this rule gives it.
    pub address: Option<IpAddr>,
}

/// Cheap enough to ask of every object.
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

/// Whether [`pods_chains`] has this name.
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

/// `None` for a rule that all pods share.
pub fn attachment(key: &Key, item: &Item) -> Option<Attachment> {
    let rule = match key.scope.backend {
        Backend::IptablesLegacy => LegacyDecoder.rule(key, item),
        _ => NftDecoder.rule(key, item),
    };
    let target = rule.actions().find_map(|action| match action {
        Action::Verdict(verdict) => verdict.chain(),
        _ => None,
    });
    let id = match key.scope.backend {
        Backend::Nftables => rule.comment()?.into(),
        _ => [Some(&key.name), target]
            .into_iter()
            .flatten()
            .find(|name| is_pods_chain(name))?
            .clone(),
    };
    let forwarded_to = rule.actions().find_map(|action| match action {
        Action::Dnat { address, .. } => Some(*address),
        _ => None,
    });
    // In a hostPort's chain and the jump to it, a source is a client's.
    let is_masquerade = !id.as_bytes().starts_with(HOST_PORT_PREFIX.as_bytes());
    let masqueraded = rule.conditions().find_map(|condition| match &condition.test {
        Test::Address(Side::Source, nets) if is_masquerade && !condition.negated => {
            nets.iter().find(|net| net.prefix_len() == net.max_prefix_len()).map(|net| net.addr())
        }
        _ => None,
    });
    let address = forwarded_to.or(masqueraded).filter(|address| !address.is_loopback());
    Some(Attachment { id, address })
}
