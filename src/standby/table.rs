//! What one family's table should hold, and the plans that create or update it. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::copy::{Action, FrontendRules};
use super::layout::{self, Role, SetId};
use crate::model::key::{Family, Kind, Name, Scope};
use crate::model::object::{Item, Object, Version};
use crate::model::service::{Frontend, Protocol};
use crate::model::update::{Edit, Plan};

/// A chain or a set within the table.
type Id = (Kind, Name);
/// Elements by the name of their map.
type Elements = BTreeMap<SetId, Vec<Item>>;

/// Which elements a plan holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Enough to serve every frontend, from one endpoint each.
    First,
    /// The other endpoints.
    Rest,
    Both,
}

/// One frontend's part of the table.
#[derive(PartialEq, Eq)]
struct Entry {
    /// The chain that each verdict map leads it to.
    jumps: Box<[(Role, Name)]>,
    slots: Box<[SocketAddr]>,
    first_loaded: Box<[u32]>,
    /// The chains and sets that it needs.
    uses: Box<[Id]>,
    is_sticky: bool,
}

/// The contents of one family's standby table.
pub struct Table {
    family: Family,
    entries: BTreeMap<Frontend, Entry>,
    /// Every chain and set, less the elements of maps.
    objects: BTreeMap<Id, Arc<Object>>,
    /// How many entries need each object.
    users: BTreeMap<Id, usize>,
    /// The base chains, and the copies of other owners' chains.
    common: Vec<Id>,
    /// What has changed since `settle`, as it was then.
    old_entries: BTreeMap<Frontend, Option<Entry>>,
    old_objects: BTreeMap<Id, Version>,
}

fn id(kind: Kind, name: &str) -> Id {
    (kind, name.into())
}

fn chain(items: Vec<Item>) -> Object {
    Object { items, ..Object::default() }
}

impl Table {
    pub fn new(family: Family) -> Self {
        let hairpins = (id(Kind::Set, layout::HAIRPINS), Arc::new(layout::hairpin_set(family)));
        let (entries, users, common, old_entries, old_objects) = Default::default();
        Self {
            family,
            entries,
            objects: [hairpins].into(),
            users,
            common,
            old_entries,
            old_objects,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The frontends that have endpoints.
    pub fn translated(&self) -> impl Iterator<Item = &Frontend> {
        self.entries
            .iter()
            .filter(|(_, entry)| !entry.slots.is_empty())
            .map(|(frontend, _)| frontend)
    }

    /// Each UDP frontend with each of its endpoints.
    pub fn udp_routes(&self) -> impl Iterator<Item = (Frontend, SocketAddr)> {
        let first =
            Frontend { family: self.family, protocol: Protocol::Udp, address: None, port: 0 };
        let udp = self.entries.range(first..).take_while(|(to, _)| to.protocol == Protocol::Udp);
        udp.flat_map(|(frontend, entry)| entry.slots.iter().map(|endpoint| (*frontend, *endpoint)))
    }

    /// How many frontends have session affinity.
    pub fn sticky(&self) -> usize {
        self.entries.values().filter(|entry| entry.is_sticky).count()
    }

    pub fn element_count(&self) -> usize {
        self.entries.values().map(|entry| entry.jumps.len() + entry.slots.len()).sum()
    }

    /// The maps in use for these roles, those for addresses first.
    pub fn maps(&self, roles: &[Role]) -> Vec<SetId> {
        let mut maps = Vec::new();
        for node_port in [false, true] {
            maps.extend(roles.iter().map(|&role| SetId { role, node_port }));
        }
        maps.retain(|map| self.objects.contains_key(&id(Kind::Set, &map.name())));
        maps
    }

    /// Replaces a frontend's part. An empty copy takes it out.
    pub fn put(&mut self, frontend: Frontend, copy: &FrontendRules) {
        let new = self.entry(&frontend, copy);
        let old = self.entries.remove(&frontend);
        for id in old.iter().flat_map(|entry| &entry.uses) {
            self.release(id);
        }
        if old != new {
            self.old_entries.entry(frontend).or_insert(old);
        }
        self.entries.extend(new.map(|entry| (frontend, entry)));
    }

    /// Makes a frontend's entry, and whichever of its chains and sets do not exist yet.
    fn entry(&mut self, frontend: &Frontend, copy: &FrontendRules) -> Option<Entry> {
        let (family, mut jumps, mut uses) = (self.family, Vec::new(), Vec::new());
        let is_shared = copy.shapes[0] == copy.shapes[1];
        for (point, shape) in copy.shapes.iter().enumerate().skip(is_shared.into()) {
            let Some(shape) = shape else { continue };
            let slots = if copy.affinity.is_empty() { &[][..] } else { &copy.slots };
            let name = layout::name_for("shape", (shape, slots, &copy.affinity));
            let id = self
                .acquire(Kind::Chain, &name, || chain(layout::shape_rules(family, shape, copy)));
            let role = if is_shared && point == 1 { Role::NatShapes } else { Role::Shapes(point) };
            jumps.push((role, id.1.clone()));
            uses.push(id);
        }
        if jumps.is_empty() {
            return None;
        }
        if !copy.affinity.is_empty() {
            let name = layout::name_for("learn", &copy.affinity);
            let id =
                self.acquire(Kind::Chain, &name, || chain(layout::learning_rules(family, copy)));
            jumps.push((Role::Affinity, id.1.clone()));
            uses.push(id);
        }
        for (endpoint, affinity) in &copy.affinity {
            let name = layout::affinity_name(endpoint, affinity);
            uses.push(self.acquire(Kind::Set, &name, || layout::affinity_set(family, affinity)));
        }
        let endpoints = (!copy.slots.is_empty()).then_some(Role::Endpoints);
        for role in jumps.iter().map(|(role, _)| *role).chain(endpoints) {
            let map = SetId { role, node_port: frontend.address.is_none() };
            uses.push(self.acquire(Kind::Set, &map.name(), || map.object(family)));
        }
        let (mut first_loaded, mut is_sticky) = (Vec::new(), false);
        for action in copy.actions() {
            if let Action::Translate { first, count, sticky, .. } = *action {
                first_loaded.push(layout::first_loaded_slot(first, count));
                is_sticky |= sticky;
            }
        }
        Some(Entry {
            jumps: jumps.into(),
            slots: copy.slots[..].into(),
            first_loaded: first_loaded.into(),
            uses: uses.into(),
            is_sticky,
        })
    }

    fn acquire(&mut self, kind: Kind, name: &str, make: impl FnOnce() -> Object) -> Id {
        let id = id(kind, name);
        *self.users.entry(id.clone()).or_default() += 1;
        // The stored name is shared by all its users.
        if let Some((stored, _)) = self.objects.get_key_value(&id) {
            return stored.clone();
        }
        self.set_object(&id, Some(Arc::new(make())));
        id
    }

    fn release(&mut self, id: &Id) {
        match self.users.get_mut(id) {
            Some(users @ 2..) => *users -= 1,
            _ => {
                self.users.remove(id);
                self.set_object(id, None);
            }
        }
    }

    fn set_object(&mut self, id: &Id, new: Version) {
        let old = self.objects.remove(id);
        if old != new {
            self.old_objects.entry(id.clone()).or_insert(old);
        }
        self.objects.extend(new.map(|object| (id.clone(), object)));
    }

    /// Replaces the chains that belong to no frontend.
    pub fn set_common_chains(&mut self, chains: Vec<(String, Object)>) {
        let mut all: BTreeMap<_, _> = self.common.drain(..).map(|id| (id, None)).collect();
        for (name, chain) in chains {
            self.common.push(id(Kind::Chain, &name));
            all.insert(id(Kind::Chain, &name), Some(Arc::new(chain)));
        }
        for (id, version) in all {
            self.set_object(&id, version);
        }
    }

    /// Makes the present content what `edits` starts from. Returns whether it had changed.
    pub fn settle(&mut self) -> bool {
        let (entries, objects) =
            (std::mem::take(&mut self.old_entries), std::mem::take(&mut self.old_objects));
        !entries.is_empty() || !objects.is_empty()
    }

    /// One stage of filling a new table, which has the name that `scope` gives.
    pub fn creation(&self, scope: &Scope, stage: Stage) -> Plan {
        let mut added = Elements::new();
        for (frontend, entry) in &self.entries {
            for (map, item) in elements(frontend, entry, stage) {
                added.entry(map).or_default().push(item);
            }
        }
        if stage == Stage::Rest {
            return self.plan(scope, &BTreeMap::new(), Elements::new(), added);
        }
        let none = self.objects.keys().map(|id| (id.clone(), None)).collect();
        self.plan(scope, &none, Elements::new(), added)
    }

    /// What turns the table as it was at `settle` into the present one.
    pub fn edits(&self, scope: &Scope) -> Plan {
        let (mut removed, mut added) = (Elements::new(), Elements::new());
        for (frontend, old) in &self.old_entries {
            let [old, new] = [old.as_ref(), self.entries.get(frontend)].map(|entry| {
                entry.map(|entry| elements(frontend, entry, Stage::Both)).unwrap_or_default()
            });
            for (from, to, list) in [(&old, &new, &mut removed), (&new, &old, &mut added)] {
                let kept: BTreeSet<_> = to.iter().map(|(map, item)| (*map, item.hash)).collect();
                for (map, item) in
                    from.iter().filter(|(map, item)| !kept.contains(&(*map, item.hash)))
                {
                    list.entry(*map).or_default().push(item.clone());
                }
            }
        }
        self.plan(scope, &self.old_objects, removed, added)
    }

    fn plan(
        &self,
        scope: &Scope,
        old_objects: &BTreeMap<Id, Version>,
        removed: Elements,
        added: Elements,
    ) -> Plan {
        let [mut removed, mut added] = [removed, added].map(|elements| {
            let named =
                elements.into_iter().map(|(map, items)| (id(Kind::Set, &map.name()), items));
            named.collect::<BTreeMap<_, _>>()
        });
        let ids: BTreeSet<_> =
            old_objects.keys().chain(removed.keys()).chain(added.keys()).cloned().collect();
        let mut plan = Plan::new();
        for id in ids {
            let new = self.objects.get(&id);
            let old = old_objects.get(&id).map_or(new, Option::as_ref);
            let [removed, added] =
                [&mut removed, &mut added].map(|all| all.remove(&id).unwrap_or_default());
            if old == new && removed.is_empty() && added.is_empty() {
                continue;
            }
            // We keep no handles. A dummy item in `live` alone makes `Batch` flush the object. A
            // dummy in both `live` and `want` stops it from flushing a set that stays.
            let dummy = vec![Item::rule(0, &[])];
            let (live, want) = match (id.0, old, new) {
                (Kind::Set, Some(_), Some(_)) => {
                    ([dummy.clone(), removed].concat(), [dummy, added].concat())
                }
                (Kind::Set, ..) => (dummy, added),
                _ => (dummy, new.map(|chain| chain.items.clone()).unwrap_or_default()),
            };
            plan.push(Edit {
                key: scope.key(id.0, id.1),
                live: old.map(|old| Arc::new(old.with_items(live))),
                want: new.map(|new| Arc::new(new.with_items(want))),
            });
        }
        plan
    }
}

/// What makes an empty table.
pub fn declaration(scope: &Scope, is_owned: bool) -> Edit {
    Edit { key: scope.table_key(), live: None, want: Some(Arc::new(layout::table(is_owned))) }
}

/// What deletes a table with all that it holds.
pub fn deletion(scope: &Scope) -> Edit {
    Edit { key: scope.table_key(), live: Some(Arc::default()), want: None }
}

fn elements(frontend: &Frontend, entry: &Entry, stage: Stage) -> Vec<(SetId, Item)> {
    let (mut all, node_port) = (Vec::new(), frontend.address.is_none());
    if stage != Stage::Rest {
        for (role, chain) in &entry.jumps {
            all.push((SetId { role: *role, node_port }, layout::jump_element(frontend, chain)));
        }
    }
    let map = SetId { role: Role::Endpoints, node_port };
    for (slot, endpoint) in (0..).zip(&entry.slots) {
        if stage == Stage::Both || entry.first_loaded.contains(&slot) == (stage == Stage::First) {
            all.push((map, layout::endpoint_element(frontend, slot, endpoint)));
        }
    }
    all
}
