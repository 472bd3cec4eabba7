//! Why a fault must not be injected on this node. No I/O.

use super::fault::{Effect, Fault};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Item, Object, Ruleset};
use crate::owners::KUBE_PROXY;
use crate::rules::dialect::Dialect;
use crate::rules::ir::{Action, Side, Test};
use crate::rules::{NftDecoder, dialect_of};

const SSH: u16 = 22;

/// `decoder` reads the store that the fault damages.
pub fn objection(fault: &Fault, rules: &Ruleset, decoder: &dyn RuleDecoder) -> Option<String> {
    if matches!(fault.effect, Effect::Rule(..)) {
        return None;
    }
    let hit = rules.iter().filter(|(key, _)| fault.effect.hits(key));
    hit.filter_map(|(key, object)| harm(fault, key, object, decoder)).min()
}

fn harm(fault: &Fault, key: &Key, object: &Object, decoder: &dyn RuleDecoder) -> Option<String> {
    // nft takes a chain's policy away with it; iptables may leave the policy and take the rules.
    let keeps_policy = fault.backend != Backend::Nftables;
    let is_set = key.kind == Kind::Set && key.scope.table != *KUBE_PROXY;
    if keeps_policy
        && object.is_base_chain
        && key.name != *"FORWARD"
        && decoder.blocks_traffic(key, object)
    {
        Some(format!("it could cut SSH: {key} drops whatever its rules do not accept"))
    } else if key.kind == Kind::Chain && object.items.iter().any(|item| redirects_ssh(key, item)) {
        Some(format!("it could cut SSH: {key} translates port {SSH}"))
    } else if is_set && NftDecoder.remembers_seconds(object).is_some() {
        Some(format!("{key} is filled by traffic, and its elements could not be put back"))
    } else {
        None
    }
}

fn redirects_ssh(key: &Key, item: &Item) -> bool {
    let is_kubernetes = key.scope.table == *KUBE_PROXY
        || [&b"KUBE-"[..], b"CNI-"].iter().any(|prefix| key.name.as_bytes().starts_with(prefix));
    if is_kubernetes {
        return false;
    }
    let rule = dialect_of(key).rule(key, item);
    let from_ssh = rule.conditions().any(|condition| {
        let is_ssh = matches!(&condition.test, Test::Port(Side::Destination, ports) if ports.contains(&(SSH, SSH)));
        is_ssh && !condition.negated
    });
    let names_ssh = |text: &str| text.split([' ', ':']).any(|word| word.parse() == Ok(SSH));
    rule.actions().any(|action| match action {
        Action::Dnat { port, .. } => from_ssh || *port == Some(SSH),
        Action::OtherNat(text) => from_ssh || names_ssh(text),
        _ => false,
    })
}
