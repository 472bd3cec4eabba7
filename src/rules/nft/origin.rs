//! Tells what `nft` wrote from what iptables-nft wrote, in a table such as `ip filter` that both use.

use super::wire;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Item, Object};

const BUILT_IN_CHAINS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// Whether iptables cannot have made this object.
pub fn is_native_object(key: &Key, object: &Object) -> bool {
    key.scope.backend != Backend::IptablesNft
        || !matches!(key.kind, Kind::Table | Kind::Chain)
        || object.is_base_chain && !BUILT_IN_CHAINS.iter().any(|&name| key.name == *name)
}

/// iptables-nft gives every rule a counter, and uses few kinds of expression.
pub fn is_native_rule(key: &Key, chain: &Object, rule: &Item) -> bool {
    let (mut has_counter, mut has_native) = (false, false);
    for (name, _) in wire::expressions(&rule.body) {
        match name {
            b"match" | b"target" if key.scope.backend == Backend::IptablesNft => return false,
            b"counter" => has_counter = true,
            b"meta" | b"payload" | b"bitwise" | b"cmp" | b"range" | b"immediate" | b"limit"
            | b"log" => {}
            _ => has_native = true,
        }
    }
    has_native || !has_counter || is_native_object(key, chain)
}
