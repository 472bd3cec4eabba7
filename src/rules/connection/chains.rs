//! The chains and sets of every store, decoded as traces come to them.

use std::cell::{OnceCell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::changes::Dependency;
use super::ipsets::Ipset;
use super::packet::{End, Host};
use crate::model::HashMap;
use crate::model::key::{Backend, Family, Key, Kind};
use crate::model::object::{Item, Object, Ruleset, items_of};
use crate::owners::{self, kube_proxy, neighbours};
use crate::rules::dialect::{Entry, Hook};
use crate::rules::dialect_of;
use crate::rules::ir::{Element, Rule, Side, Test};

/// A longer chain is looked up by destination, so that its length does not count for each Service.
const MAX_UNINDEXED_RULES: usize = 32;
/// Where the kernel runs every NAT chain, whatever its own priority.
pub const DNAT_PRIORITY: i32 = -100;
pub const SNAT_PRIORITY: i32 = 100;

/// The one destination that a rule is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    Address(IpAddr),
    Port(u16),
}

fn selector(rule: &Rule) -> Option<Selector> {
    let mut port = None;
    for condition in rule.conditions().filter(|condition| !condition.negated) {
        match &condition.test {
            Test::Address(Side::Destination, nets) => match nets[..] {
                [net] if net.prefix_len() == net.max_prefix_len() => {
                    return Some(Selector::Address(net.addr()));
                }
                _ => {}
            },
            Test::Port(Side::Destination, ranges) => match ranges[..] {
                [(low, high)] if low == high => port = Some(Selector::Port(low)),
                _ => {}
            },
            _ => {}
        }
    }
    port
}

pub struct Chain {
    pub key: Key,
    pub object: Option<Arc<Object>>,
    pub is_kube_proxys: bool,
    rules: Vec<OnceCell<Rule>>,
    /// The places of the rules for each destination; under `None`, of those for any.
    index: Option<HashMap<Option<Selector>, Vec<usize>>>,
}

impl Chain {
    pub fn new(key: &Key, object: Option<&Arc<Object>>) -> Self {
        let items = items_of(object);
        let mut index = None;
        if items.len() > MAX_UNINDEXED_RULES && !kube_proxy::picks_endpoint(&key.name) {
            let places = index.insert(HashMap::<_, Vec<_>>::default());
            for (at, item) in items.iter().enumerate() {
                places.entry(selector(&dialect_of(key).rule(key, item))).or_default().push(at);
            }
        }
        let (rules, is_kube_proxys) =
            (vec![OnceCell::new(); items.len()], owners::is_kube_proxys(key));
        Self { key: key.clone(), object: object.cloned(), is_kube_proxys, rules, index }
    }

    pub fn items(&self) -> &[Item] {
        items_of(self.object.as_ref())
    }

    pub fn rule(&self, at: usize) -> &Rule {
        self.rules[at].get_or_init(|| dialect_of(&self.key).rule(&self.key, &self.items()[at]))
    }

    fn places(&self, selector: Option<Selector>) -> &[usize] {
        self.index.as_ref().and_then(|index| index.get(&selector)).map_or(&[], Vec::as_slice)
    }

    /// The destinations whose rules differ in another version, if nothing else does.
    pub fn differing_parts(&self, other: &Self) -> Option<Vec<Selector>> {
        // Each rule with the number of rules for any destination that come before it.
        let content = |chain: &Self, selector| -> Vec<_> {
            let rank = |at: usize| chain.places(None).partition_point(|&general| general < at);
            chain.places(selector).iter().map(|&at| (rank(at), chain.items()[at].hash)).collect()
        };
        let selectors = self.index.as_ref()?.keys().chain(other.index.as_ref()?.keys());
        selectors.filter(|&&it| content(self, it) != content(other, it)).copied().collect()
    }
}

/// A base chain, and where in its hook it runs.
pub struct BaseChain {
    pub key: Key,
    pub priority: i32,
    pub is_nat: bool,
}

/// What one round of traces in one IP family reads.
pub struct Chains<'a> {
    stores: &'a [Ruleset],
    hooks: [Vec<BaseChain>; 5],
    /// One of the chains that choose or reach an endpoint is empty, so no endpoint can stand for
    /// the others.
    pub has_empty_endpoints: bool,
    shared: RefCell<HashMap<Key, Rc<Chain>>>,
    /// The chains of the frontend at hand, which no other frontend needs.
    private: RefCell<HashMap<Key, Rc<Chain>>>,
    sets: RefCell<HashMap<Key, Option<Rc<[Element]>>>>,
    ipsets: HashMap<u16, (&'a Key, &'a Object, OnceCell<Ipset>)>,
    read: RefCell<Vec<Dependency>>,
}

fn is_private(key: &Key) -> bool {
    kube_proxy::picks_endpoint(&key.name) || kube_proxy::is_endpoint_chain(key)
}

impl<'a> Chains<'a> {
    pub fn new(stores: &'a [Ruleset], family: Family) -> Self {
        let (shared, private, sets, ipsets, read) = Default::default();
        let mut chains = Self {
            stores,
            hooks: Default::default(),
            has_empty_endpoints: false,
            shared,
            private,
            sets,
            ipsets,
            read,
        };
        let mut entries = Vec::new();
        for (key, object) in stores.iter().flatten() {
            if key.scope.backend == Backend::Ipset {
                let index = object.handle.checked_sub(1).and_then(|it| u16::try_from(it).ok());
                chains.ipsets.extend(index.map(|index| (index, (key, &**object, OnceCell::new()))));
            } else if key.kind == Kind::Chain && [family, Family::Inet].contains(&key.scope.family)
            {
                chains.has_empty_endpoints |= object.items.is_empty() && is_private(key);
                if object.is_base_chain && chains.is_traced(key) {
                    entries.extend(dialect_of(key).entry(key, object).map(|entry| (entry, key)));
                }
            }
        }
        entries.sort_by_key(|&(entry, key)| (hook_priority(entry), entry.priority, key));
        for (entry, key) in entries {
            let (key, priority) = (key.clone(), hook_priority(entry));
            chains.hooks[entry.hook as usize].push(BaseChain { key, priority, is_nat: entry.nat });
        }
        chains
    }

    fn is_traced(&self, base_chain: &Key) -> bool {
        !self.is_dormant(base_chain) && !neighbours::enforces_network_policy(base_chain)
    }

    pub fn is_dormant(&self, key: &Key) -> bool {
        let table = key.scope.table_key();
        self.peek(&table).is_some_and(|object| dialect_of(key).is_dormant(&table, object))
    }

    pub fn hook(&self, hook: Hook) -> &[BaseChain] {
        &self.hooks[hook as usize]
    }

    fn peek(&self, key: &Key) -> Option<&'a Arc<Object>> {
        self.stores.iter().find_map(|rules| rules.get(key))
    }

    /// An object, all of which the trace then depends on.
    pub fn object(&self, key: &Key) -> Option<&'a Arc<Object>> {
        self.read.borrow_mut().extend([Dependency::on_object(key), Dependency::on_every_part(key)]);
        self.peek(key)
    }

    /// A chain, and the places of the rules that may match a packet for `to`.
    pub fn enter(&self, key: &Key, to: &End) -> (Rc<Chain>, Option<Rc<[usize]>>) {
        let cache = if is_private(key) { &self.private } else { &self.shared };
        let make = |key: &Key| Rc::new(Chain::new(key, self.peek(key)));
        let chain = cache.borrow_mut().entry(key.clone()).or_insert_with_key(make).clone();
        let mut read = self.read.borrow_mut();
        read.push(Dependency::on_object(key));
        if chain.index.is_none() {
            return (chain, None);
        }
        let (Host::Known(address), Some(port)) = (to.host, to.port) else {
            read.push(Dependency::on_every_part(key));
            return (chain, None);
        };
        let mut places = chain.places(None).to_vec();
        for selector in [Selector::Address(address), Selector::Port(port)] {
            read.push(Dependency::on_part(key, selector));
            places.extend(chain.places(Some(selector)));
        }
        places.sort_unstable();
        (chain, Some(places.into()))
    }

    /// A named set's elements by key, if they are known. The trace depends on the one `wanted`,
    /// or else on all.
    pub fn elements(&self, key: &Key, wanted: Option<&[u8]>) -> Option<Rc<[Element]>> {
        let part = wanted.map_or(Dependency::on_every_part(key), |it| Dependency::on_part(key, it));
        self.read.borrow_mut().extend([Dependency::on_object(key), part]);
        let decode = |key: &Key| {
            let set = self.peek(key).filter(|set| dialect_of(key).is_listed(set))?;
            Some(dialect_of(key).elements(set).into())
        };
        self.sets.borrow_mut().entry(key.clone()).or_insert_with_key(decode).clone()
    }

    /// The ipset that rules know by this number, if it is a guarded one.
    pub fn ipset(&self, index: u16) -> Option<&Ipset> {
        let (key, object, decoded) = self.ipsets.get(&index)?;
        self.read.borrow_mut().push(Dependency::on_object(key));
        Some(decoded.get_or_init(|| Ipset::new(object)))
    }

    /// Returns what the traces since the last call have read.
    pub fn finish_frontend(&self) -> Vec<Dependency> {
        self.private.borrow_mut().clear();
        let mut read = self.read.take();
        read.sort_unstable();
        read.dedup();
        read.shrink_to_fit();
        read
    }
}

fn hook_priority(entry: Entry) -> i32 {
    match (entry.nat, entry.hook) {
        (false, _) => entry.priority,
        (true, Hook::Prerouting | Hook::Output) => DNAT_PRIORITY,
        (true, _) => SNAT_PRIORITY,
    }
}
