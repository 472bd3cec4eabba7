//! Folds the messages of one commit into new versions of objects.

use std::io;
use std::sync::Arc;

use super::STANDBY_TABLE_PREFIX;
use super::interest::Filter;
use super::reader::Reader;
use super::volatile::VolatileChanges;
use crate::model::key::{Backend, Family, Key, Kind, Name, Scope};
use crate::model::object::{Item, Object, Ruleset, Version};
use crate::model::{HashMap, HashSet};
use crate::wire::netlink::attr::Attrs;
use crate::wire::netlink::message;
use crate::wire::netlink::message::Message;
use crate::wire::nftables::uapi::{self, *};
use crate::wire::nftables::{codec, expr};

const MAX_UNTRACKED_TABLES: usize = 16;

/// Turns the events of a commit, or the messages of a dump, into new versions of objects.
#[derive(Default)]
pub struct ChangesetBuilder {
    objects: HashMap<Key, Pending>,
    anonymous: HashMap<Key, Object>,
    /// The last chain or set named: messages come in runs.
    last_name: Name,
    scratch: Vec<u8>,
    /// The commit touched a table of interest.
    pub is_related: bool,
    /// The first few tables that it touched which are neither of interest nor the standby's.
    pub untracked: Vec<Scope>,
    pub touches_standby: bool,
    /// The first few tables that it made, of interest or not.
    pub created_tables: Vec<Scope>,
    /// Something happened that the messages do not tell in full.
    pub incomplete: bool,
    /// Chains that came under a name that `live` lacks, with their handles.
    pub named: Vec<(Key, u64)>,
    /// Tables that were deleted, and may have been made anew.
    pub dropped_tables: Vec<Scope>,
    pub volatile: VolatileChanges,
}

#[derive(Default)]
struct Pending {
    object: Option<Object>,
    /// Deletions wait here, so that flushing a long chain is not quadratic.
    dropped_rules: HashSet<u64>,
    elements: HashMap<u64, Option<Item>>,
    /// The highest handle among the rules that were there before.
    newest_old_rule: u64,
    newest_added_rule: u64,
    /// The handle of a replaced rule whose deletion is yet to be told.
    superseded: Option<u64>,
    unsure_of_order: bool,
}

impl Pending {
    fn settle(&mut self) {
        let Some(object) = &mut self.object else { return };
        if !self.dropped_rules.is_empty() {
            object.items.retain(|item| !self.dropped_rules.contains(&item.handle));
            self.dropped_rules.clear();
        }
        if !self.elements.is_empty() {
            object.items.retain(|item| !self.elements.contains_key(&item.id));
            object.items.extend(self.elements.drain().filter_map(|(_, item)| item));
            object.items.sort_by_key(|item| item.id);
        }
    }

    /// Events tell a new rule's place only in part, and before Linux 5.16 not at all.
    fn add_rule(&mut self, item: Item, after: Option<u64>, appended: bool) {
        self.settle();
        let Some(Object { items, .. }) = &mut self.object else { return };
        let replaces = item.handle <= self.newest_old_rule.max(self.newest_added_rule);
        self.newest_added_rule = self.newest_added_rule.max(item.handle);
        // Linux 5.10 tells of a replacement first, and then deletes the old rule by the same handle.
        if replaces && let Some(old) = items.iter_mut().find(|old| old.handle == item.handle) {
            self.superseded = Some(item.handle);
            return *old = item;
        }
        let Some(last) = items.last() else { return items.push(item) };
        if appended && !replaces && after.is_none_or(|after| after == last.handle) {
            return items.push(item);
        }
        self.unsure_of_order = true;
        let place_of = |handle| items.iter().position(|item| item.handle == handle);
        let guess = match after.and_then(place_of) {
            Some(previous) => previous + 1,
            None if items[0].handle > self.newest_old_rule => items.len(),
            None => 0,
        };
        items.insert(guess, item);
    }

    /// Corrects a guess with the ranks that the rules have now. Rules never move, so a later
    /// read is as good; one that is gone by then keeps its guessed place.
    fn reorder(&mut self, ranks: &HashMap<u64, usize>) {
        self.settle();
        let Some(Object { items, .. }) = &mut self.object else { return };
        let mut ranked: Vec<_> =
            items.iter().filter(|item| ranks.contains_key(&item.handle)).cloned().collect();
        ranked.sort_by_key(|item| ranks.get(&item.handle));
        let slots = items.iter_mut().filter(|item| ranks.contains_key(&item.handle));
        slots.zip(ranked).for_each(|(slot, item)| *slot = item);
    }

    fn drop_rule(&mut self, handle: u64) {
        if self.superseded.take_if(|superseded| *superseded == handle).is_none() {
            self.dropped_rules.insert(handle);
        }
    }
}

impl ChangesetBuilder {
    /// Takes one event of the commit that follows `live`.
    pub fn take(&mut self, message: &Message<'_>, live: &Ruleset, filter: &mut Filter) {
        if uapi::operation(message) == Some(NFT_MSG_NEWTABLE)
            && self.created_tables.len() < MAX_UNTRACKED_TABLES
        {
            let subject = uapi::subject(message);
            self.created_tables
                .extend(subject.map(|(family, table, _)| uapi::scope(family, table)));
        }
        let (Some(operation), Some((scope, attrs))) =
            (uapi::operation(message), filter.table(message))
        else {
            return self.note_untracked(message);
        };
        self.is_related = true;
        let understood = match operation {
            NFT_MSG_NEWTABLE => self.declare(scope, Kind::Table, &attrs, live),
            NFT_MSG_NEWCHAIN => self.declare(scope, Kind::Chain, &attrs, live),
            NFT_MSG_NEWSET => self.declare(scope, Kind::Set, &attrs, live),
            NFT_MSG_NEWOBJ => self.declare(scope, Kind::Stateful, &attrs, live),
            NFT_MSG_NEWFLOWTABLE => self.declare(scope, Kind::Flowtable, &attrs, live),
            NFT_MSG_DELTABLE => self.delete(scope, Kind::Table, &attrs, live),
            NFT_MSG_DELCHAIN => self.delete(scope, Kind::Chain, &attrs, live),
            NFT_MSG_DELSET => self.delete(scope, Kind::Set, &attrs, live),
            NFT_MSG_DELOBJ => self.delete(scope, Kind::Stateful, &attrs, live),
            NFT_MSG_DELFLOWTABLE => self.delete(scope, Kind::Flowtable, &attrs, live),
            NFT_MSG_NEWRULE => self.add_rule(scope, &attrs, message.flags, live),
            NFT_MSG_DELRULE => self.drop_rule(scope, &attrs, live),
            NFT_MSG_NEWSETELEM => self.elements(scope, &attrs, true, live),
            NFT_MSG_DELSETELEM => self.elements(scope, &attrs, false, live),
            _ => None,
        };
        self.incomplete |= understood.is_none();
    }

    fn note_untracked(&mut self, message: &Message<'_>) {
        let Some((family, table, _)) = uapi::subject(message) else { return };
        if table.starts_with(STANDBY_TABLE_PREFIX.as_bytes()) {
            self.touches_standby = true;
        } else if self.untracked.len() < MAX_UNTRACKED_TABLES
            && !self.untracked.iter().any(|scope| uapi::is_scope(scope, family, table))
        {
            self.untracked.push(uapi::scope(family, table));
        }
    }

    fn key(&mut self, scope: Scope, kind: Kind, name: &[u8]) -> Key {
        if self.last_name.as_bytes() != name {
            self.last_name = name.into();
        }
        Key { scope, kind, name: self.last_name.clone() }
    }

    fn pending(&mut self, key: Key, live: &Ruleset) -> &mut Pending {
        self.objects.entry(key).or_insert_with_key(|key| {
            let object = live.get(key).map(|object| Object::clone(object));
            let handles = object.iter().flat_map(|object| &object.items).map(|item| item.handle);
            Pending { newest_old_rule: handles.max().unwrap_or(0), object, ..Pending::default() }
        })
    }

    /// Events about hooks on devices carry only the devices that changed.
    fn is_partial(scope: &Scope, kind: Kind) -> bool {
        kind == Kind::Flowtable || scope.family == Family::Netdev
    }

    fn declare(
        &mut self,
        scope: Scope,
        kind: Kind,
        attrs: &Attrs<'_>,
        live: &Ruleset,
    ) -> Option<()> {
        self.incomplete |= Self::is_partial(&scope, kind);
        let key = Key { scope, kind, name: codec::key_name(kind, attrs)? };
        let mut declared = codec::object(kind, attrs);
        if kind == Kind::Set && codec::set_flags(&declared) & NFT_SET_ANONYMOUS != 0 {
            self.anonymous.insert(key, declared);
            return Some(());
        }
        let handle = declared.handle;
        if kind == Kind::Set && codec::is_volatile(&declared) {
            let is_created = self.pending(key.clone(), live).object.is_none();
            self.volatile.note_declaration(&key, &declared, is_created);
        }
        let pending = self.pending(key.clone(), live);
        let earlier = pending.object.take();
        let is_new = earlier.is_none();
        declared.items = earlier.map(|object| object.items).unwrap_or_default();
        pending.object = Some(declared);
        if is_new && kind == Kind::Chain {
            self.named.push((key, handle));
        }
        Some(())
    }

    fn delete(
        &mut self,
        scope: Scope,
        kind: Kind,
        attrs: &Attrs<'_>,
        live: &Ruleset,
    ) -> Option<()> {
        self.incomplete |= Self::is_partial(&scope, kind);
        let key = Key { scope, kind, name: codec::key_name(kind, attrs)? };
        if kind == Kind::Table {
            // Whatever was in it goes too, with or without an event of its own.
            let inside = |other: &&Key| other.scope == key.scope;
            let contents: Vec<_> =
                live.keys().chain(self.objects.keys()).filter(inside).cloned().collect();
            self.dropped_tables.push(key.scope.clone());
            self.objects.extend(contents.into_iter().map(|key| (key, Pending::default())));
        } else if live.contains_key(&key) || self.objects.contains_key(&key) {
            self.objects.insert(key, Pending::default());
        }
        Some(())
    }

    fn add_rule(
        &mut self,
        scope: Scope,
        attrs: &Attrs<'_>,
        flags: u16,
        live: &Ruleset,
    ) -> Option<()> {
        let key = self.key(scope, Kind::Chain, attrs.text(NFTA_RULE_CHAIN)?);
        self.scratch.clear();
        codec::put_rule(&mut self.scratch, attrs, |name| {
            self.anonymous.remove(&key.scope.key(Kind::Set, name))
        });
        let item = Item::rule(attrs.be64(NFTA_RULE_HANDLE)?, &self.scratch);
        let pending = self.pending(key, live);
        pending.object.as_ref()?;
        pending.add_rule(item, attrs.be64(NFTA_RULE_POSITION), flags & message::NLM_F_APPEND != 0);
        Some(())
    }

    fn drop_rule(&mut self, scope: Scope, attrs: &Attrs<'_>, live: &Ruleset) -> Option<()> {
        // An anonymous chain goes with the rule that jumps to it, with no event of its own.
        self.incomplete |= scope.backend == Backend::Nftables
            && expr::jumps_to_anonymous_chain(attrs.inside(NFTA_RULE_EXPRESSIONS));
        let key = self.key(scope, Kind::Chain, attrs.text(NFTA_RULE_CHAIN)?);
        let pending = self.pending(key, live);
        pending.object.as_ref()?;
        pending.drop_rule(attrs.be64(NFTA_RULE_HANDLE)?);
        Some(())
    }

    fn elements(
        &mut self,
        scope: Scope,
        attrs: &Attrs<'_>,
        added: bool,
        live: &Ruleset,
    ) -> Option<()> {
        let key = self.key(scope, Kind::Set, attrs.text(NFTA_SET_ELEM_LIST_SET)?);
        let list = attrs.inside(NFTA_SET_ELEM_LIST_ELEMENTS);
        let items = list.clone().map(|entry| codec::element(&entry.nested()));
        if let Some(set) = self.anonymous.get_mut(&key) {
            if added {
                set.items.extend(items);
            }
            return Some(());
        }
        let pending = self.pending(key.clone(), live);
        let set = pending.object.as_ref()?;
        if codec::is_volatile(set) {
            let attrs = set.attrs.clone();
            self.volatile.note_elements(key, attrs, list, added);
        } else {
            pending.elements.extend(items.map(|item| (item.id, added.then_some(item))));
        }
        Some(())
    }

    /// Asks the kernel for the order of the chains in which the events left it open.
    pub fn settle_order(&mut self) -> io::Result<()> {
        if !self.objects.values().any(|pending| pending.unsure_of_order) {
            return Ok(());
        }
        let mut reader = Reader::open()?;
        for (key, pending) in self.objects.iter_mut().filter(|(_, it)| it.unsure_of_order) {
            // A read beside a commit may skip rules, but lists none out of order.
            pending.reorder(&reader.ranks(key)?);
        }
        Ok(())
    }

    pub fn finish(self, live: &Ruleset) -> Vec<(Key, Version)> {
        let finish = |(key, mut pending): (Key, Pending)| {
            // Shared names take no memory, and compare by their address.
            let key = live.get_key_value(&key).map_or(key, |(known, _)| known.clone());
            pending.settle();
            let version = pending.object.map(|mut object| {
                object.items.shrink_to_fit();
                Arc::new(object)
            });
            (key, version)
        };
        self.objects.into_iter().map(finish).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_is_followed_whichever_of_its_events_comes_first() {
        for deletion_first in [true, false] {
            let mut pending = Pending { object: Some(Object::default()), ..Pending::default() };
            pending.add_rule(Item::rule(1, b"kept"), None, true);
            pending.add_rule(Item::rule(2, b"old"), Some(1), true);
            if deletion_first {
                pending.drop_rule(2);
            }
            pending.add_rule(Item::rule(2, b"new"), Some(1), false);
            if !deletion_first {
                pending.drop_rule(2);
            }
            pending.settle();
            let items = pending.object.unwrap().items;
            assert_eq!(items, [Item::rule(1, b"kept"), Item::rule(2, b"new")]);
        }
    }
}
