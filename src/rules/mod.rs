//! What rules mean: reading them, printing them and following them to the pods. No I/O.

mod client;
pub mod dialect;
pub mod doors;
pub mod exempt;
pub mod explain;
#[cfg(test)]
pub mod fixtures;
pub mod iptables;
pub mod ir;
pub mod masquerade;
mod meaning;
pub mod nft;
mod routes;
pub mod sets;
#[cfg(test)]
mod tests;
pub mod trace;
pub mod view;
mod without;
pub mod xt;

pub use nft::NftLens;
pub use routes::{is_host_port, routes};
pub use without::without;

/// Reads `data` as every kind of rule, element and declaration, and follows the result.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::key::{Backend, Family, Kind, Scope};
    use crate::model::lens::Lens;
    use crate::model::object::{Item, Object, Ruleset};

    for (backend, family) in
        [(Backend::IptablesNft, Family::Ipv4), (Backend::Nftables, Family::Ipv6)]
    {
        let item = Item::rule(0, data);
        let object = Object { attrs: data.into(), items: vec![item.clone()], ..Object::default() };
        let mut rules = Ruleset::default();
        for kind in [Kind::Table, Kind::Chain, Kind::Set] {
            let key = Scope::new(backend, family, "nat").key(kind, "KUBE-SERVICES");
            let shown =
                [NftLens.show_item(&key, &object, &item), NftLens.show_object(&key, &object)];
            assert!(!shown.concat().contains(char::is_control));
            NftLens.refs(&key, &item);
            assert!(!NftLens.shuts_out(&key, &NftLens.harmless(&key, &object)));
            dialect::Dialect::with_choices(&NftLens, &item, &[0]);
            dialect::Dialect::with_chance(&NftLens, &key, &item, Some(1));
            rules.insert(key, object.clone().into());
        }
        let view = view::View::new(&NftLens, &rules);
        for (frontend, doors) in doors::doors(&view).of {
            trace::trace(&view, &frontend, &Vec::from_iter(&doors));
        }
        routes(&NftLens, &rules);
    }
}

/// Follows a whole ruleset in every way that the daemon and `explain` do.
#[cfg(any(test, fuzzing))]
pub fn fuzz_paths(rules: &crate::model::object::Ruleset) {
    use crate::model::lens::Lens;

    let (ipvs, ipsets) = Default::default();
    let views = vec![view::View::new(&NftLens, rules)];
    let node = explain::Node { views, ipvs: &ipvs, ipsets: &ipsets, is_local: &|_| true };
    for target in ["test/s0", "10.96.0.2:80", ":30000"].into_iter().flat_map(str::parse) {
        let text = explain::explain(&node, &target, &[]).to_string();
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
    }
    NftLens.routes(rules);
}
