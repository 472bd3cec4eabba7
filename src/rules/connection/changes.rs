//! What a trace has read, and which of that a change touches.
//!
//! kube-proxy rewrites its lists of all Services on each sync. So a trace depends only on the part
//! of a long chain or of a set that is for its own destination.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::fast::FixedState;

use crate::model::HashSet;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Difference, Object};
use crate::rules::machine::{Chain, Selectors};
use crate::rules::nft::wire;
use crate::wire::nftables::codec::set_flags;
use crate::wire::nftables::uapi::NFT_SET_INTERVAL;

/// A hash of an object's name, or of its name and a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dependency(u64);

impl Dependency {
    /// Changes when the object does in a way that may matter to anyone.
    pub fn on_object(key: &Key) -> Self {
        Self(FixedState::default().hash_one(key))
    }

    pub fn on_part(key: &Key, part: impl Hash) -> Self {
        Self(FixedState::default().hash_one((key, part)))
    }

    pub fn on_every_part(key: &Key) -> Self {
        Self::on_part(key, "all")
    }
}

/// Adds what differs to `changed`. False if packets may now meet other base chains.
pub fn note(
    &Difference { key, old, new }: &Difference<'_>,
    selectors: &Selectors,
    changed: &mut HashSet<Dependency>,
) -> bool {
    match old.zip(new) {
        Some((old, new)) if old.same_content(new) => {}
        Some((old, new)) if old.attrs == new.attrs => note_items(key, old, new, selectors, changed),
        _ if key.kind == Kind::Table || new.or(old).is_some_and(|it| it.is_base_chain) => {
            return false;
        }
        _ => drop(changed.insert(Dependency::on_object(key))),
    }
    true
}

fn note_items(
    key: &Key,
    old: &Arc<Object>,
    new: &Arc<Object>,
    selectors: &Selectors,
    changed: &mut HashSet<Dependency>,
) {
    changed.insert(Dependency::on_every_part(key));
    let is_exact_set = key.kind == Kind::Set
        && key.scope.backend != Backend::Ipset
        && set_flags(new) & NFT_SET_INTERVAL == 0;
    if is_exact_set {
        for (these, those) in [(old, new), (new, old)] {
            let hashes: HashSet<_> = those.items.iter().map(|item| item.hash).collect();
            let differing = these.items.iter().filter(|item| !hashes.contains(&item.hash));
            changed.extend(
                differing.map(|it| Dependency::on_part(key, wire::element(0, &it.body).key)),
            );
        }
        return;
    }
    let parts = (key.kind == Kind::Chain).then(|| {
        Chain::indexed(key, Some(old), selectors).differing_parts(&Chain::indexed(
            key,
            Some(new),
            selectors,
        ))
    });
    match parts.flatten() {
        Some(parts) => changed.extend(parts.iter().map(|part| Dependency::on_part(key, part))),
        None => drop(changed.insert(Dependency::on_object(key))),
    }
}
