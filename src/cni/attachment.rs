//! Which pod a rule of the plugins belongs to. No I/O.

use std::net::IpAddr;

use crate::kernel::xtables::LegacyLens;
use crate::model::key::{Backend, Key, Kind, Name};
use crate::model::object::{Item, Object};
use crate::rules::NftLens;
use crate::rules::dialect::Dialect;
use crate::rules::ir::{Action, Side, Test};

/// Each pod's chain ends in a hash of its network and container.
pub const MASQUERADE_CHAIN: &str = "CNI-????????????????????????";
const CHAIN_NAME_LENGTH: usize = MASQUERADE_CHAIN.len();
const HOST_PORT_PREFIX: &[u8] = b"CNI-DN-";
pub const TABLES: [&str; 2] = ["cni_hostport", "cni_plugins_masquerade"];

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
                key.name.as_bytes().starts_with(b"CNI-")
                    || object.entry && key.name == *"POSTROUTING"
            }
        }
}

pub fn is_pods_chain(name: &Name) -> bool {
    let name = name.as_bytes();
    let hash = name.strip_prefix(HOST_PORT_PREFIX).or_else(|| name.strip_prefix(b"CNI-"));
    name.len() == CHAIN_NAME_LENGTH
        && hash.is_some_and(|hash| hash.iter().all(u8::is_ascii_hexdigit))
}

/// `None` for a rule that all pods share.
pub fn attachment(key: &Key, item: &Item) -> Option<Attachment> {
    let rule = match key.scope.backend {
        Backend::IptablesLegacy => LegacyLens.rule(key, item),
        _ => NftLens.rule(key, item),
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
    let is_masquerade = !id.as_bytes().starts_with(HOST_PORT_PREFIX);
    let masqueraded = rule.conditions().find_map(|condition| match &condition.test {
        Test::Address(Side::Source, nets) if is_masquerade && !condition.negated => {
            nets.iter().find(|net| net.prefix_len() == net.max_prefix_len()).map(|net| net.addr())
        }
        _ => None,
    });
    let address = forwarded_to.or(masqueraded).filter(|address| !address.is_loopback());
    Some(Attachment { id, address })
}
