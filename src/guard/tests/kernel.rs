//! A kernel whose rules are words. Like the real one it numbers them and checks references.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::model::decoder::RuleDecoder;
use crate::model::diff::{Step, steps};
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Item, Object, Ruleset, Version, changes, items_of};
use crate::model::service::{Frontend, Listed, Protocol, ServicePaths};
use crate::model::update::Plan;

pub fn text(item: &Item) -> &str {
    str::from_utf8(&item.body).unwrap()
}

pub fn texts(version: Option<&Arc<Object>>) -> Vec<&str> {
    items_of(version).iter().map(text).collect()
}

pub fn frontend(service: u8) -> Frontend {
    let address = Some([10, 96, 0, 1].into());
    Frontend { family: Family::Ipv4, protocol: Protocol::Tcp, address, port: service.into() }
}

pub fn endpoint(pod: u8) -> SocketAddr {
    ([10, 0, 0, pod], 80).into()
}

/// `…>NAME` jumps to a chain and `…@NAME` looks up a set. Names end in their Service and pod.
pub struct Words;

impl RuleDecoder for Words {
    fn refs(&self, key: &Key, item: &Item) -> Vec<Key> {
        let target = |sign, kind| Some(key.scope.key(kind, text(item).split_once(sign)?.1));
        target('>', Kind::Chain).or_else(|| target('@', Kind::Set)).into_iter().collect()
    }

    fn empty_accepting(&self, _key: &Key, lost: &Object) -> Object {
        Object { is_base_chain: lost.is_base_chain, ..Object::default() }
    }

    fn blocks_traffic(&self, _key: &Key, object: &Object) -> bool {
        *object.attrs == *b"drop"
    }

    /// Another version of the tool writes in capitals.
    fn same_meaning(&self, _key: &Key, one: &Item, other: &Item) -> bool {
        one.body.eq_ignore_ascii_case(&other.body)
    }

    fn paths(&self, rules: &Ruleset) -> ServicePaths {
        let mut routes = ServicePaths::new();
        for (key, _) in rules.iter().filter(|(_, chain)| chain.is_base_chain) {
            trace(rules, vec![key.clone()], None, &mut routes);
        }
        routes
    }

    fn without(
        &self,
        rules: &Ruleset,
        stale: &dyn Fn(&Frontend, &SocketAddr) -> bool,
    ) -> Vec<(Key, Version)> {
        let stays = |item: &&Item| match text(item)
            .split_once(">KUBE-SEP-")
            .map(|(_, name)| name.as_bytes())
        {
            Some(&[service, pod]) => !stale(&frontend(service - b'0'), &endpoint(pod - b'0')),
            _ => true,
        };
        let thin = |(key, object): (&Key, &Arc<Object>)| {
            let items: Vec<_> = object.items.iter().filter(stays).cloned().collect();
            (items.len() < object.items.len())
                .then(|| (key.clone(), Some(Arc::new(object.with_items(items)))))
        };
        rules.iter().filter_map(thin).collect()
    }

    fn listed(&self, _key: &Key, set: &Object) -> Vec<(usize, Listed)> {
        let listed = set.items.iter().enumerate().filter_map(|(index, item)| match item.body[..] {
            [b's', number, b' ', b'>', ..] => {
                Some((index, Listed::Served(frontend(number - b'0'))))
            }
            [b's', number, b' ', ..] => Some((index, Listed::Refused(frontend(number - b'0')))),
            _ => None,
        });
        listed.collect()
    }

    fn show_object(&self, key: &Key, _object: &Object) -> String {
        key.to_string()
    }

    fn show_item(&self, _key: &Key, _object: &Object, item: &Item) -> String {
        text(item).into()
    }
}

/// Follows the rules of the last object in `via`, for one Service once a rule has named it.
fn trace(rules: &Ruleset, via: Vec<Key>, service: Option<u8>, routes: &mut ServicePaths) {
    let Some(key) = via.last() else { return };
    for item in items_of(rules.get(key)) {
        let service = match text(item).as_bytes() {
            [b's', number, b' ', ..] => Some(number - b'0'),
            _ => service,
        };
        let next = Words.refs(key, item);
        if let Some(service) = service {
            let route = routes.entry(frontend(service)).or_default();
            route.via.extend(via.iter().chain(&next).cloned());
            if text(item).starts_with("dnat") {
                route.endpoints.insert(endpoint(item.body[item.body.len() - 1] - b'0'));
            }
        }
        for next in next {
            trace(rules, [&via[..], &[next]].concat(), service, routes);
        }
    }
}

#[derive(Clone, Default)]
pub struct Kernel {
    pub rules: Ruleset,
    pub generation: u32,
    last_handle: u64,
    has_handles: bool,
}

impl Kernel {
    pub fn new(has_handles: bool) -> Self {
        Self { has_handles, ..Self::default() }
    }

    /// `iptables -F`, or `nft flush table`.
    pub fn flush(&mut self, table: &str) {
        self.empty(|key| key.scope.table == *table && key.kind == Kind::Chain);
    }

    fn empty(&mut self, is_hit: impl Fn(&Key) -> bool) {
        for key in self.rules.clone().keys().filter(|key| is_hit(key)) {
            self.edit(key, |object| object.items.clear());
        }
    }

    /// `nft flush ruleset`. Legacy iptables keeps its tables and their built-in chains.
    pub fn clear(&mut self) {
        self.rules
            .retain(|key, it| !self.has_handles && (it.is_base_chain || key.kind == Kind::Table));
        self.empty(|_| true);
    }

    /// Runs a transaction. Returns its events, or the object to blame.
    pub fn commit(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<(), Key>,
    ) -> Result<Vec<(Key, Version)>, Key> {
        let mut next = self.clone();
        write(&mut next)?;
        let events = changes(&self.rules, &next.rules);
        let deletes = events.iter().any(|(_, version)| version.is_none());
        for (key, object) in next
            .rules
            .iter()
            .filter(|(key, _)| deletes || events.iter().any(|(changed, _)| changed == *key))
        {
            let mut needs = object.items.iter().flat_map(|item| Words.refs(key, item));
            if let Some(missing) = needs.find(|needed| !next.rules.contains_key(needed)) {
                return Err(if self.rules.contains_key(&missing) { missing } else { key.clone() });
            }
        }
        next.generation += u32::from(!events.is_empty());
        *self = next;
        Ok(events)
    }

    fn handle(&mut self) -> u64 {
        self.last_handle += u64::from(self.has_handles);
        self.last_handle
    }

    pub fn item(&mut self, key: &Key, text: &str) -> Item {
        match key.kind {
            Kind::Set => Item::member(&text.as_bytes()[..2], text.as_bytes()),
            _ => Item::rule(self.handle(), text.as_bytes()),
        }
    }

    pub fn ensure(&mut self, key: &Key) {
        for key in [&key.scope.table_key(), key] {
            if !self.rules.contains_key(key) {
                let entry = ["FORWARD", "PREROUTING", "nat-prerouting"]
                    .iter()
                    .any(|name| key.name == **name);
                let object =
                    Object { handle: self.handle(), is_base_chain: entry, ..Object::default() };
                self.rules.insert(key.clone(), Arc::new(object));
            }
        }
    }

    pub fn edit(&mut self, key: &Key, edit: impl FnOnce(&mut Object)) {
        let Some(mut object) = self.rules.get(key).map(|it| Object::clone(it)) else { return };
        edit(&mut object);
        if key.kind == Kind::Set {
            object.items.sort_by_key(|item| item.id);
        }
        self.rules.insert(key.clone(), Arc::new(object));
    }

    pub fn refill(&mut self, key: &Key, texts: &[String]) {
        self.ensure(key);
        let items = texts.iter().map(|text| self.item(key, text)).collect();
        self.edit(key, |object| object.items = items);
    }

    pub fn insert(&mut self, key: &Key, place: usize, text: &str) {
        self.ensure(key);
        let item = self.item(key, text);
        self.edit(key, |object| {
            object.items.retain(|other| key.kind != Kind::Set || other.id != item.id);
            object.items.insert(place.min(object.items.len()), item);
        });
    }

    pub fn apply(&mut self, plan: &Plan) -> Result<(), Key> {
        for edit in plan {
            assert_eq!(
                edit.live.as_ref(),
                self.rules.get(&edit.key),
                "the plan is not from this state"
            );
            let Some(want) = &edit.want else {
                self.rules.remove(&edit.key);
                continue;
            };
            if edit.key.kind != Kind::Table && !self.rules.contains_key(&edit.key.scope.table_key())
            {
                return Err(edit.key.clone());
            }
            let write = |step| match step {
                Step::Keep(item) => Some(item.clone()),
                Step::Add(item) => Some(self.item(&edit.key, text(item))),
                Step::Remove(_) => None,
            };
            let items = steps(items_of(edit.live.as_ref()), &want.items)
                .into_iter()
                .filter_map(write)
                .collect();
            let handle = edit.live.as_ref().map_or_else(|| self.handle(), |live| live.handle);
            self.rules
                .insert(edit.key.clone(), Arc::new(Object { handle, ..want.with_items(items) }));
        }
        Ok(())
    }
}
