//! Which pod a rule of the plugins belongs to. No I/O.

use std::net::IpAddr;

use crate::model::key::{Backend, Key, Name};
use crate::model::object::Item;
use crate::owners::cni::{HOST_PORT_PREFIX, is_pods_chain};
use crate::rules::dialect_of;
use crate::rules::ir::{Action, Side, Test};

/// One pod's part in one plugin's rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// Its chain's name on iptables; its rules' comment on nftables.
    pub id: Name,
    /// The pod's address, if this rule gives it.
    pub address: Option<IpAddr>,
}

/// `None` for a rule that all pods share.
pub fn attachment(key: &Key, item: &Item) -> Option<Attachment> {
    let rule = dialect_of(key).rule(key, item);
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
