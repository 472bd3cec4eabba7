//! What rules mean: reading them, printing them and following them to the pods. No I/O.

mod client;
pub mod connection;
pub mod dialect;
pub mod diff;
pub mod dispatch;
pub mod exempt;
pub mod explain;
#[cfg(test)]
pub mod fixtures;
pub mod inventory;
pub mod iptables;
pub mod ipvs;
pub mod ir;
pub mod legacy;
mod machine;
pub mod masquerade;
mod meaning;
pub mod nft;
mod paths;
mod placeholder;
pub mod route;
pub mod sets;
mod site;
#[cfg(test)]
mod tests;
pub mod trace;
pub mod unguarded;
pub mod view;
mod without;
pub mod xt;

pub use self::paths::{hides_frontends, is_host_port, routes};
pub use nft::NftDecoder;
pub use without::without;

use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key};

/// How to read the rules of a chain, on whichever back end it is.
pub fn dialect_of(key: &Key) -> &'static dyn dialect::Dialect {
    if key.scope.backend == Backend::IptablesLegacy { &legacy::LegacyDecoder } else { &NftDecoder }
}

pub fn decoder_of(key: &Key) -> &'static dyn RuleDecoder {
    if key.scope.backend == Backend::IptablesLegacy { &legacy::LegacyDecoder } else { &NftDecoder }
}

/// Reads `data` as every kind of rule, element and declaration, and follows the result.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::key::{Family, Kind, Scope};
    use crate::model::object::{Item, Object, Ruleset};

    let native = [Family::Ipv6, Family::Inet, Family::Bridge].map(|it| (Backend::Nftables, it));
    for (backend, family) in [(Backend::IptablesNft, Family::Ipv4)].into_iter().chain(native) {
        let item = Item::rule(0, data);
        let object = Object { attrs: data.into(), items: vec![item.clone()], ..Object::default() };
        let mut rules = Ruleset::default();
        for kind in [Kind::Table, Kind::Chain, Kind::Set] {
            let key =
                Scope::new(backend, family, "nat").key(kind, crate::owners::kube_proxy::SERVICES);
            let shown =
                [NftDecoder.show_item(&key, &object, &item), NftDecoder.show_object(&key, &object)];
            assert!(!shown.concat().contains(char::is_control));
            NftDecoder.refs(&key, &item);
            assert!(!NftDecoder.blocks_traffic(&key, &NftDecoder.empty_accepting(&key, &object)));
            dialect::Dialect::with_choices(&NftDecoder, &item, &[0]);
            dialect::Dialect::with_chance(&NftDecoder, &key, &item, Some(1));
            rules.insert(key, object.clone().into());
        }
        let view = view::View::new(&NftDecoder, &rules);
        for (frontend, dispatch_rules) in dispatch::find(&view).of {
            trace::trace(&view, &frontend, &Vec::from_iter(&dispatch_rules));
        }
        routes(&NftDecoder, &rules);
    }
}

/// Follows a whole ruleset in every way that the daemon and `explain` do.
#[cfg(any(test, fuzzing))]
pub fn fuzz_paths(rules: &crate::model::object::Ruleset) {
    let (ipvs, ipsets) = Default::default();
    let views = vec![view::View::new(&NftDecoder, rules)];
    let node = explain::Node { views, ipvs: &ipvs, ipsets: &ipsets, is_local: &|_| true };
    for target in ["test/s0", "10.96.0.2:80", ":30000"].into_iter().flat_map(str::parse) {
        let text = explain::explain(&node, &target, &[]).to_string();
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
    }
    NftDecoder.paths(rules);
}
