//! All objects of one store, in a map whose copies share whatever they have in common.
//!
//! Several threads keep a copy of the rules. With the map cut into shards that are copied on write,
//! taking a copy and finding what has changed since cost as much as the change, not the cluster.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::HashMap;
use super::key::{Key, Kind};
use super::object::Object;

/// With more objects than this in the average shard, each is split in two.
const MAX_SHARD_SIZE: usize = 48;

type Shard = HashMap<Key, Arc<Object>>;

/// Everything in one kernel store. A clone is cheap.
#[derive(Clone, Default)]
pub struct Ruleset(Arc<Content>);

#[derive(Clone, Default)]
struct Content {
    /// None, or a power of two.
    shards: Vec<Arc<Shard>>,
    len: usize,
    /// Those of the objects that are tables or base chains.
    roots: Arc<Shard>,
}

/// An object that is not the same version in two rulesets.
pub struct Difference<'a> {
    pub key: &'a Key,
    pub old: Option<&'a Arc<Object>>,
    pub new: Option<&'a Arc<Object>>,
}

impl Content {
    fn place(&self, key: &Key) -> usize {
        key.name.fingerprint() as usize & self.shards.len().saturating_sub(1)
    }

    fn grow(&mut self) {
        let count = (2 * self.shards.len()).max(1);
        let earlier = std::mem::replace(&mut self.shards, vec![Arc::default(); count]);
        for (key, object) in earlier.into_iter().flat_map(Arc::unwrap_or_clone) {
            let place = self.place(&key);
            Arc::make_mut(&mut self.shards[place]).insert(key, object);
        }
    }
}

impl Ruleset {
    pub fn len(&self) -> usize {
        self.0.len
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get_key_value(&self, key: &Key) -> Option<(&Key, &Arc<Object>)> {
        self.0.shards.get(self.0.place(key))?.get_key_value(key)
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Object>> {
        self.get_key_value(key).map(|(_, object)| object)
    }

    pub fn contains_key(&self, key: &Key) -> bool {
        self.get(key).is_some()
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Arc<Object>)> + Clone {
        self.into_iter()
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> + Clone {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &Arc<Object>> + Clone {
        self.iter().map(|(_, object)| object)
    }

    /// The chains by which packets enter.
    pub fn base_chains(&self) -> impl Iterator<Item = (&Key, &Arc<Object>)> + Clone {
        self.0.roots.iter().filter(|(_, object)| object.is_base_chain)
    }

    pub fn tables(&self) -> impl Iterator<Item = (&Key, &Arc<Object>)> + Clone {
        self.0.roots.iter().filter(|(key, _)| key.kind == Kind::Table)
    }

    /// Returns the earlier version.
    pub fn insert(&mut self, key: Key, object: Arc<Object>) -> Option<Arc<Object>> {
        if self.get(&key).is_some_and(|known| Arc::ptr_eq(known, &object)) {
            return Some(object);
        }
        let content = Arc::make_mut(&mut self.0);
        if content.len >= content.shards.len() * MAX_SHARD_SIZE {
            content.grow();
        }
        if object.is_base_chain || key.kind == Kind::Table {
            Arc::make_mut(&mut content.roots).insert(key.clone(), object.clone());
        } else if content.roots.contains_key(&key) {
            Arc::make_mut(&mut content.roots).remove(&key);
        }
        let place = content.place(&key);
        let earlier = Arc::make_mut(&mut content.shards[place]).insert(key, object);
        content.len += usize::from(earlier.is_none());
        earlier
    }

    pub fn remove(&mut self, key: &Key) -> Option<Arc<Object>> {
        self.get(key)?;
        let content = Arc::make_mut(&mut self.0);
        if content.roots.contains_key(key) {
            Arc::make_mut(&mut content.roots).remove(key);
        }
        content.len -= 1;
        let place = content.place(key);
        Arc::make_mut(&mut content.shards[place]).remove(key)
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(&Key, &Arc<Object>) -> bool) {
        let unwanted = self.iter().filter(|(key, object)| !is_kept(key, object));
        for key in Vec::from_iter(unwanted.map(|(key, _)| key.clone())) {
            self.remove(&key);
        }
    }

    /// Whether one is a clone of the other, and neither has changed since.
    pub fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The objects that differ from those in `earlier`, if only in a handle.
    pub fn differences<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Difference<'a>> {
        let gone = earlier.unshared(self).filter(|(key, _)| !self.contains_key(key));
        let gone = gone.map(|(key, old)| Difference { key, old: Some(old), new: None });
        let written = self.unshared(earlier).map(|(key, new)| {
            let old = earlier.get(key);
            Difference { key, old, new: Some(new) }
        });
        gone.chain(written.filter(|it| it.old != it.new))
    }

    /// The objects in the shards that `other` does not have too.
    fn unshared<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a Key, &'a Arc<Object>)> {
        let (ours, theirs) = (&self.0.shards, &other.0.shards);
        let places = 0..if self.is_clone_of(other) { 0 } else { ours.len() };
        let unshared =
            places.filter(|&at| ours.len() != theirs.len() || !Arc::ptr_eq(&ours[at], &theirs[at]));
        unshared.flat_map(|at| ours[at].iter())
    }
}

impl PartialEq for Ruleset {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.differences(other).next().is_none()
    }
}

impl Eq for Ruleset {}

impl fmt::Debug for Ruleset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).finish()
    }
}

/// For keys that the caller has just found in it.
impl Index<&Key> for Ruleset {
    type Output = Arc<Object>;

    fn index(&self, key: &Key) -> &Arc<Object> {
        &self.0.shards[self.0.place(key)][key]
    }
}

impl Extend<(Key, Arc<Object>)> for Ruleset {
    fn extend<I: IntoIterator<Item = (Key, Arc<Object>)>>(&mut self, objects: I) {
        for (key, object) in objects {
            self.insert(key, object);
        }
    }
}

impl FromIterator<(Key, Arc<Object>)> for Ruleset {
    fn from_iter<I: IntoIterator<Item = (Key, Arc<Object>)>>(objects: I) -> Self {
        let mut rules = Self::default();
        rules.extend(objects);
        rules
    }
}

type Shards<'a> = std::slice::Iter<'a, Arc<Shard>>;

impl<'a> IntoIterator for &'a Ruleset {
    type Item = (&'a Key, &'a Arc<Object>);
    type IntoIter = std::iter::FlatMap<Shards<'a>, &'a Shard, fn(&'a Arc<Shard>) -> &'a Shard>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.shards.iter().flat_map(Arc::as_ref)
    }
}

impl IntoIterator for Ruleset {
    type Item = (Key, Arc<Object>);
    type IntoIter =
        std::iter::FlatMap<std::vec::IntoIter<Arc<Shard>>, Shard, fn(Arc<Shard>) -> Shard>;

    fn into_iter(self) -> Self::IntoIter {
        Arc::unwrap_or_clone(self.0).shards.into_iter().flat_map(Arc::unwrap_or_clone)
    }
}

/// The state file holds it as a list of pairs.
impl Serialize for Ruleset {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Ruleset {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::deserialize(from).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::model::key::{Backend, Family, Scope};
    use crate::model::object::put;

    fn key(number: u32) -> Key {
        Scope::new(Backend::Nftables, Family::Ipv4, "t").key(Kind::Chain, &*number.to_string())
    }

    fn object(handle: u64) -> Arc<Object> {
        Arc::new(Object { handle, is_base_chain: handle == 0, ..Object::default() })
    }

    #[test]
    fn a_clone_stays_as_it_was_and_tells_what_has_changed_since() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut rules, mut plain) = (Ruleset::default(), BTreeMap::new());
        for _ in 0..60 {
            let (earlier, earlier_plain) = (rules.clone(), plain.clone());
            for _ in 0..random.usize(..40) {
                let key = key(random.u32(..600));
                let version = (random.u8(..4) > 0).then(|| object(random.u64(..3)));
                let was = match version.clone() {
                    Some(object) => plain.insert(key.clone(), object),
                    None => plain.remove(&key),
                };
                assert_eq!(put(&mut rules, &key, version), was);
            }
            assert_eq!(BTreeMap::from_iter(earlier.clone()), earlier_plain);
            assert_eq!(
                (BTreeMap::from_iter(rules.clone()), rules.len()),
                (plain.clone(), plain.len())
            );
            let base_chains = plain.iter().filter(|(_, it)| it.is_base_chain);
            assert_eq!(BTreeMap::from_iter(rules.base_chains()), BTreeMap::from_iter(base_chains));

            let found = rules.differences(&earlier).map(|it| (it.key, (it.old, it.new)));
            let all = plain.keys().chain(earlier_plain.keys());
            let versions = all.map(|key| (key, (earlier_plain.get(key), plain.get(key))));
            let differing = versions.filter(|(_, (old, new))| old != new);
            assert_eq!(BTreeMap::from_iter(found), BTreeMap::from_iter(differing));
        }
    }

    #[test]
    fn one_change_copies_little_of_a_large_ruleset() {
        let earlier = Ruleset::from_iter((0..10_000).map(|number| (key(number), object(1))));
        let mut rules = earlier.clone();
        rules.insert(key(7), object(2));
        assert!((1..100).contains(&rules.unshared(&earlier).count()));
    }
}
