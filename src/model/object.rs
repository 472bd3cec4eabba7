//! Kernel objects as opaque bytes with fingerprints.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::HashMap;
use super::key::{Key, Kind};
pub use super::ruleset::{Difference, Ruleset};

/// One member of an object: a rule, a set element, a real server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    /// The kernel's number for this very rule, or 0 where it has none.
    pub handle: u64,
    /// Two items with one `id` cannot share a set. For a rule it equals `hash`.
    pub id: u64,
    /// The fingerprint of `body`.
    pub hash: u64,
    /// What the back end replays, free of handles and counters.
    #[serde(with = "whole")]
    pub body: Arc<[u8]>,
}

impl Item {
    pub fn rule(handle: u64, body: &[u8]) -> Self {
        let hash = xxh3_64(body);
        Self { handle, id: hash, hash, body: body.into() }
    }

    /// A member that is identified by `key` rather than by its position.
    pub fn member(key: &[u8], body: &[u8]) -> Self {
        Self { handle: 0, id: xxh3_64(key), hash: xxh3_64(body), body: body.into() }
    }
}

/// Serialises bytes in one piece rather than one by one.
mod whole {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(bytes)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Arc<[u8]>, D::Error> {
        <&[u8]>::deserialize(from).map(Arc::from)
    }
}

/// A table, chain, set or the like. Versions are immutable and shared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// The kernel's number, which rises in order of creation, or 0 where it has none.
    pub handle: u64,
    /// Packets enter here: a built-in or base chain.
    pub is_base_chain: bool,
    /// The object's own attributes, as the back end replays them.
    pub attrs: Arc<[u8]>,
    /// A chain's rules in order; any other kind's members sorted by `id`.
    pub items: Vec<Item>,
}

impl Object {
    pub fn with_items(&self, items: Vec<Item>) -> Self {
        Self {
            handle: self.handle,
            is_base_chain: self.is_base_chain,
            attrs: self.attrs.clone(),
            items,
        }
    }

    pub fn same_items(&self, other: &Self) -> bool {
        self.items.iter().map(|item| item.hash).eq(other.items.iter().map(|item| item.hash))
    }

    /// Equal but for handles.
    pub fn same_content(&self, other: &Self) -> bool {
        self.attrs == other.attrs && self.same_items(other)
    }

    /// Equal but for handles and the order of its items.
    pub fn same_unordered(&self, other: &Self) -> bool {
        self.attrs == other.attrs && self.unordered_fingerprint() == other.unordered_fingerprint()
    }

    /// A hash of its items that their order leaves alone. kube-proxy shuffles its lists of Services
    /// in every sync.
    pub fn unordered_fingerprint(&self) -> u64 {
        self.items.iter().fold(0, |sum, item| sum.wrapping_add(item.hash))
    }

    /// A copy that uses the memory of another version for whatever is equal in both.
    pub fn sharing_with(&self, other: &Self) -> Self {
        let bodies: HashMap<_, _> = other.items.iter().map(|it| (it.hash, &it.body)).collect();
        let mut copy = self.clone();
        for item in &mut copy.items {
            if let Some(&body) = bodies.get(&item.hash).filter(|&&body| *body == item.body) {
                item.body = body.clone();
            }
        }
        if copy.attrs == other.attrs {
            copy.attrs = other.attrs.clone();
        }
        copy
    }

    /// A hash of its name and content, without handles.
    pub fn fingerprint(&self, key: &Key) -> u64 {
        let mut hasher = Xxh3Default::new();
        for part in [key.scope.family.label(), key.kind.label()] {
            hasher.update(part.as_bytes());
        }
        for part in [key.scope.table.as_bytes(), key.name.as_bytes(), &self.attrs] {
            hasher.update(&(part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        for item in &self.items {
            hasher.update(&item.hash.to_le_bytes());
        }
        hasher.digest()
    }
}

impl Kind {
    /// Whether the order of an object's items has meaning.
    pub fn is_ordered(self) -> bool {
        self == Self::Chain
    }
}

/// One version of an object; `None` where it does not exist.
pub type Version = Option<Arc<Object>>;

/// The items of an object that may not exist.
pub fn items_of(version: Option<&Arc<Object>>) -> &[Item] {
    version.map_or(&[], |object| &object.items)
}

/// Sets or removes an object, and returns its earlier version.
pub fn put(rules: &mut Ruleset, key: &Key, version: Version) -> Version {
    match version {
        Some(object) => rules.insert(key.clone(), object),
        None => rules.remove(key),
    }
}

/// What turns `old` into `new`, a change of handles included.
pub fn changes(old: &Ruleset, new: &Ruleset) -> Vec<(Key, Version)> {
    new.differences(old).map(|it| (it.key.clone(), it.new.cloned())).collect()
}
