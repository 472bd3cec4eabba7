//! What one standby table holds, and the edits that keep it so. No I/O.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::copy::{Copy, Fate, LANES, Lane, Shape};
use super::layout::{self, Role, SetId};
use crate::model::HashMap;
use crate::model::key::{Key, Kind, Name, Scope};
use crate::model::object::{Item, Object};
use crate::model::service::Frontend;
use crate::model::update::{Edit, Plan};

/// A copy as it is kept: its shapes by the names of their chains.
#[derive(PartialEq, Eq)]
struct Held {
    chains: [Option<Name>; LANES.len()],
    slots: Box<[SocketAddr]>,
    hairpins: bool,
    sticky: bool,
}

pub struct Table {
    scope: Scope,
    exists: bool,
    held: BTreeMap<Frontend, Held>,
    shapes: HashMap<Shape, Name>,
    /// How many elements lead to each shape's chain.
    users: HashMap<Name, usize>,
    shapes_made: u64,
    base_rules: HashMap<Name, Vec<Item>>,
    /// Frontends in each lane, those with endpoints, and those with affinity.
    pub in_lane: [usize; LANES.len()],
    pub translated: usize,
    pub sticky: usize,
    new_chains: Plan,
    removed: BTreeMap<SetId, Vec<Item>>,
    added: BTreeMap<SetId, Vec<Item>>,
}

impl Table {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            exists: false,
            held: BTreeMap::new(),
            shapes: HashMap::default(),
            users: HashMap::default(),
            shapes_made: 0,
            base_rules: HashMap::default(),
            in_lane: [0; LANES.len()],
            translated: 0,
            sticky: 0,
            new_chains: Plan::new(),
            removed: BTreeMap::new(),
            added: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn translates(&self, frontend: &Frontend) -> bool {
        self.held.get(frontend).is_some_and(|held| !held.slots.is_empty())
    }

    /// At most once for a frontend between two plans. An empty copy takes it out.
    pub fn put(&mut self, frontend: Frontend, copy: Copy) {
        let hairpins =
            copy.fates().any(|fate| matches!(fate, Fate::Translate { hairpin: 1.., .. }));
        let sticky = copy.fates().any(|fate| matches!(fate, Fate::Translate { sticky: true, .. }));
        let chains = copy.shapes.map(|shape| shape.map(|shape| self.chain_of(shape)));
        let new = Held { chains, slots: copy.slots.into(), hairpins, sticky };
        let new = Some(new).filter(|held| held.chains.iter().any(Option::is_some));
        if self.held.get(&frontend) == new.as_ref() {
            return;
        }
        let old = self.held.remove(&frontend);
        for (held, step) in [(&old, -1), (&new, 1)] {
            held.iter().for_each(|held| self.count(held, step));
        }
        let [before, after] = [&old, &new].map(|held| elements(&frontend, held.as_ref()));
        for (from, to, list) in
            [(&before, &after, &mut self.removed), (&after, &before, &mut self.added)]
        {
            for (id, item) in from.iter().filter(|(id, _)| !to.contains_key(id)) {
                list.entry(id.0).or_default().push(item.clone());
            }
        }
        self.held.extend(new.map(|held| (frontend, held)));
    }

    fn count(&mut self, held: &Held, step: isize) {
        let add = |counter: &mut usize| *counter = counter.saturating_add_signed(step);
        for (lane, chain) in held.chains.iter().enumerate() {
            if let Some(chain) = chain {
                add(self.users.entry(chain.clone()).or_default());
                add(&mut self.in_lane[lane]);
            }
        }
        (!held.slots.is_empty()).then(|| add(&mut self.translated));
        held.sticky.then(|| add(&mut self.sticky));
    }

    fn chain_of(&mut self, shape: Shape) -> Name {
        let make = |shape: &Shape| {
            self.shapes_made += 1;
            let name = Name::from(format!("shape-{}", self.shapes_made).as_str());
            let items = layout::shape_rules(self.scope.family, shape);
            let key = self.scope.key(Kind::Chain, name.clone());
            self.new_chains.push(creation(key, Object { items, ..Object::default() }));
            name
        };
        self.shapes.entry(shape).or_insert_with_key(make).clone()
    }

    /// The edits since the last plan, given the rules that each base chain should now have.
    pub fn plan(&mut self, base: Vec<(Lane, Vec<Item>)>) -> Plan {
        let (scope, family) = (&self.scope, self.scope.family);
        let is_new = !std::mem::replace(&mut self.exists, true);
        let mut plan = Plan::new();
        plan.extend(is_new.then(|| creation(scope.table_key(), layout::owned_table())));
        // No rule's handle is known, so a chain that changes is said to hold one unlike any other,
        // and is flushed. In a set, that one is said to stay, so that the set is not.
        let stranger = || vec![Item::rule(0, &[])];
        for (lane, rules) in base {
            let name = Name::from(layout::chain_name(lane).as_str());
            if self.base_rules.insert(name.clone(), rules.clone()).as_ref() != Some(&rules) {
                let want = Arc::new(layout::base_chain(lane, rules));
                let live = (!is_new).then(|| Arc::new(want.with_items(stranger())));
                plan.push(Edit { key: scope.key(Kind::Chain, name), live, want: Some(want) });
            }
        }
        plan.append(&mut self.new_chains);
        self.users.retain(|_, users| *users > 0);
        for (_, name) in self.shapes.extract_if(|_, name| !self.users.contains_key(name)) {
            let live = Some(Arc::new(Object { items: stranger(), ..Object::default() }));
            plan.push(Edit { key: scope.key(Kind::Chain, name), live, want: None });
        }
        for id in SetId::all() {
            let [removed, added] = [&mut self.removed, &mut self.added].map(|all| all.remove(&id));
            let (key, set) = (scope.key(Kind::Set, id.name().as_str()), id.object(family));
            if is_new {
                plan.push(creation(key, set.with_items(added.unwrap_or_default())));
            } else if removed.is_some() || added.is_some() {
                let [live, want] = [removed, added].map(|items| {
                    Some(Arc::new(set.with_items([stranger(), items.unwrap_or_default()].concat())))
                });
                plan.push(Edit { key, live, want });
            }
        }
        plan
    }
}

fn creation(key: Key, object: Object) -> Edit {
    Edit { key, live: None, want: Some(Arc::new(object)) }
}

/// A frontend's elements by set and fingerprint.
fn elements(frontend: &Frontend, held: Option<&Held>) -> HashMap<(SetId, u64), Item> {
    let mut all = HashMap::default();
    let Some(held) = held else { return all };
    let mut add = |role, item: Item| {
        all.insert((SetId { role, node_port: frontend.address.is_none() }, item.hash), item);
    };
    for (lane, chain) in held.chains.iter().enumerate() {
        chain.iter().for_each(|it| add(Role::Shapes(lane), layout::shape_element(frontend, it)));
    }
    for (slot, endpoint) in (0..).zip(&held.slots) {
        add(Role::Endpoints, layout::endpoint_element(frontend, slot, endpoint));
        if held.hairpins {
            add(Role::Hairpins, layout::hairpin_element(frontend, slot, endpoint));
        }
    }
    all
}
