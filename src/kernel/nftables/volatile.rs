//! Remembers what guarded sets flagged `timeout` or `dynamic` hold, such as fail2ban's bans, so
//! that a repair which creates such a set can fill it.
//!
//! Events tell what programs add and delete. What rules add shows only in a read. A read need not
//! be of one generation, since taking an event that it already reflects changes nothing.

use std::io;
use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};

use super::reader::Reader;
use crate::model::HashMap;
use crate::model::key::{Key, Kind};
use crate::model::object::{Object, Ruleset};
use crate::model::owner::{Claim, covered};
use crate::model::volatile::{VolatileSet, VolatileSets};
use crate::owners::kube_proxy::KUBE_PROXY;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::codec;
use crate::wire::nftables::volatile::{self, Elements};

/// In all sets together. Each takes about 150 bytes.
const MAX_ELEMENTS: usize = 200_000;
const MAX_SETS: usize = 1024;

fn monotonic_millis() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// Says which sets' elements are remembered.
#[derive(Clone, Default)]
pub struct Selection(Arc<[Claim]>);

impl Selection {
    pub fn new(claims: &[Claim]) -> Self {
        Self(claims.into())
    }

    /// kube-proxy has an affinity set for each endpoint, and only traffic fills them.
    fn has(&self, set: &Key) -> bool {
        set.scope.table != *KUBE_PROXY && covered(&self.0, set)
    }

    /// Reads the selected sets among `rules`, less any that has gone since.
    pub fn read(&self, rules: &Ruleset) -> io::Result<VolatileSets> {
        let is_selected = |(key, set): &(&Key, &Arc<Object>)| {
            key.kind == Kind::Set && codec::is_volatile(set) && self.has(key)
        };
        let (mut sets, mut room) = (VolatileSets::new(), MAX_ELEMENTS);
        for (key, set) in rules.iter().filter(is_selected).take(MAX_SETS) {
            let read = read_set(key, set, room)?;
            if Reader::open()?.declaration(key)?.is_some_and(|now| now.handle == set.handle) {
                room -= read.elements.len();
                sets.insert(key.clone(), Arc::new(read));
            }
        }
        Ok(sets)
    }
}

fn read_set(key: &Key, set: &Object, room: usize) -> io::Result<VolatileSet> {
    let (mut elements, mut is_partial) = (Elements::new(), false);
    super::reader::each_element_while(key, |attrs| {
        is_partial = elements.len() == room;
        if !is_partial {
            elements.extend([volatile::element(attrs, monotonic_millis())]);
        }
        !is_partial
    })?;
    volatile::join_ranges(&mut elements);
    // A range whose end was not read would reach to the last address.
    if is_partial && codec::has_paired_ends(set) {
        elements.retain(|_, element| element.end.is_some());
    }
    Ok(VolatileSet { attrs: set.attrs.clone(), elements, is_partial })
}

/// What one commit did to the elements of volatile sets.
#[derive(Default)]
pub struct VolatileChanges(HashMap<Key, SetChanges>);

#[derive(Default)]
struct SetChanges {
    attrs: Arc<[u8]>,
    is_created: bool,
    deleted: Vec<u64>,
    added: Elements,
}

impl VolatileChanges {
    pub fn note_declaration(&mut self, key: &Key, set: &Object, is_created: bool) {
        let changes = self.0.entry(key.clone()).or_default();
        if is_created {
            *changes = SetChanges { is_created, ..SetChanges::default() };
        }
        changes.attrs = set.attrs.clone();
    }

    pub fn note_elements(&mut self, key: Key, attrs: Arc<[u8]>, list: Attrs<'_>, are_added: bool) {
        let (changes, now) = (self.0.entry(key).or_default(), monotonic_millis());
        changes.attrs = attrs;
        for (id, element) in list.map(|entry| volatile::element(&entry.nested(), now)) {
            if are_added {
                changes.added.insert(id, element);
            } else {
                changes.added.remove(&id);
                changes.deleted.push(id);
            }
        }
    }
}

/// The elements of the selected sets. They outlast their set, until it is created again.
#[derive(Default)]
pub struct VolatileElements {
    pub selection: Selection,
    pub sets: VolatileSets,
}

impl VolatileElements {
    /// Takes a commit that followed `live`. A repair's own events fill a set that it created.
    pub fn follow(&mut self, changes: VolatileChanges, live: &Ruleset) {
        for (key, mut changes) in changes.0 {
            if !self.selection.has(&key) {
                continue;
            }
            if changes.is_created {
                self.sets.remove(&key);
            }
            volatile::join_ranges(&mut changes.added);
            if self.room() < changes.added.len() || self.sets.len() >= MAX_SETS {
                self.make_room(live);
            }
            if self.sets.len() < MAX_SETS || self.sets.contains_key(&key) {
                let room = self.room();
                apply(Arc::make_mut(self.sets.entry(key).or_default()), changes, room);
            }
        }
    }

    /// Takes the sets that a read found. Those that it did not find may be waiting for a repair.
    pub fn refresh(&mut self, read: VolatileSets, live: &Ruleset) {
        self.sets.retain(|key, _| self.selection.has(key));
        self.sets.extend(read);
        if self.room() == 0 || self.sets.len() > MAX_SETS {
            self.make_room(live);
        }
    }

    fn room(&self) -> usize {
        MAX_ELEMENTS.saturating_sub(self.sets.values().map(|set| set.elements.len()).sum())
    }

    /// Drops expired elements and, if that is not enough, sets that the kernel no longer has.
    fn make_room(&mut self, live: &Ruleset) {
        let now = monotonic_millis();
        for set in self.sets.values_mut() {
            Arc::make_mut(set).elements.retain(|_, element| !volatile::has_expired(element, now));
        }
        if self.room() == 0 || self.sets.len() >= MAX_SETS {
            self.sets.retain(|key, _| live.contains_key(key));
        }
    }

    /// What to add to a set that is created as `want`.
    pub fn requests(&self, key: &Key, want: &Object) -> Vec<Vec<u8>> {
        match self.sets.get(key) {
            Some(set) if set.attrs == want.attrs => volatile::requests(set, monotonic_millis()),
            _ => Vec::new(),
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let warning = |(key, _)| {
            format!(
                "{key} would come back without some of its elements: nfmend remembers at most \
                 {MAX_ELEMENTS} for all sets flagged timeout or dynamic"
            )
        };
        self.sets.iter().filter(|(_, set)| set.is_partial).map(warning).collect()
    }
}

fn apply(set: &mut VolatileSet, changes: SetChanges, room: usize) {
    let limit = set.elements.len() + room;
    set.attrs = changes.attrs;
    for id in changes.deleted {
        set.elements.remove(&id);
    }
    for (id, mut element) in changes.added {
        // A new timeout for a range is told of its start alone.
        if let Some(earlier) = set.elements.remove(&id) {
            element.end = element.end.or(earlier.end);
        }
        if set.elements.len() < limit {
            set.elements.insert(id, element);
        } else {
            set.is_partial = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testbed::{in_namespace, sh};

    #[test]
    fn a_set_with_too_many_ranges_keeps_only_whole_ones_and_is_marked() {
        in_namespace(|| {
            sh("nft 'table t { set s { type ipv4_addr; flags interval,timeout
                elements = { 10.1.0.0/16, 10.3.0.0/16, 10.5.0.0/16 }; }; }'");
            let rules = crate::kernel::nftables::read().unwrap();
            let (key, set) = rules.iter().find(|(key, _)| key.kind == Kind::Set).unwrap();
            let (whole, cut) = (read_set(key, set, 9).unwrap(), read_set(key, set, 3).unwrap());
            assert_eq!((whole.elements.len(), whole.is_partial), (3, false));
            assert_eq!((cut.elements.len(), cut.is_partial), (1, true));
            assert!(cut.elements.iter().all(|(id, range)| whole.elements[id] == *range));

            let mut followed = VolatileSet::default();
            apply(&mut followed, SetChanges { added: whole.elements, ..SetChanges::default() }, 2);
            assert_eq!((followed.elements.len(), followed.is_partial), (2, true));
        });
    }
}
