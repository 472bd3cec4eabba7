//! How a back end's opaque bytes are understood.

use std::net::SocketAddr;

use super::key::Key;
use super::object::{Item, Object, Ruleset, Version};
use super::service::{Frontend, Listed, ServicePaths};

/// Decodes one store's objects, with no I/O. Bytes that make no sense read as nothing.
pub trait RuleDecoder: Sync {
    /// The chains and named sets that an item refers to. It runs on the repair path.
    fn refs(&self, _key: &Key, _item: &Item) -> Vec<Key> {
        Vec::new()
    }

    /// An item-less shared table or base chain to put guarded objects in, modelled on a lost
    /// one: it accepts by default and is not dormant.
    fn empty_accepting(&self, _key: &Key, lost: &Object) -> Object {
        lost.with_items(Vec::new())
    }

    /// Whether a shared object blocks traffic by itself: a DROP policy, a dormant table.
    fn blocks_traffic(&self, _key: &Key, _object: &Object) -> bool {
        false
    }

    /// Whether two rules do the same, though another version of a tool encoded one of them.
    /// Rules that cannot be read in full are the same only if their bytes are.
    fn same_meaning(&self, _key: &Key, one: &Item, other: &Item) -> bool {
        one.hash == other.hash
    }

    /// Where packets really go, traced from the base chains.
    fn paths(&self, _rules: &Ruleset) -> ServicePaths {
        ServicePaths::new()
    }

    /// Whether the rules pick Services out in a way that nfmend cannot read, so that a frontend
    /// which is missing from `paths` may be served all the same.
    fn hides_frontends(&self, _rules: &Ruleset) -> bool {
        false
    }

    /// The changes that take `stale` endpoints out of `rules` and share their traffic evenly
    /// among the rest. A frontend with none left leads nowhere.
    fn without(
        &self,
        _rules: &Ruleset,
        _stale: &dyn Fn(&Frontend, &SocketAddr) -> bool,
    ) -> Vec<(Key, Version)> {
        Vec::new()
    }

    /// An item that leads to none of the `is_gone` objects. A rule that picks among several
    /// endpoints shares its traffic among the rest; any other that leads there is left out.
    fn without_targets(
        &self,
        key: &Key,
        item: &Item,
        is_gone: &dyn Fn(&Key) -> bool,
    ) -> Option<Item> {
        (!self.refs(key, item).iter().any(is_gone)).then(|| item.clone())
    }

    /// What the elements of one of kube-proxy's sets stand for, each with its place in the set.
    fn listed(&self, _key: &Key, _set: &Object) -> Vec<(usize, Listed)> {
        Vec::new()
    }

    /// The object's declaration in its stock tool's syntax, on one printable line.
    fn show_object(&self, key: &Key, object: &Object) -> String;

    /// An item in its stock tool's syntax, on one printable line.
    fn show_item(&self, key: &Key, object: &Object, item: &Item) -> String;
}
