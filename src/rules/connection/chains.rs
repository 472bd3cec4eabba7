//! The chains and sets of every store, decoded as traces come to them.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::Tracer;
use super::changes::Dependency;
use super::ipsets::{self, Ipset};
use crate::model::HashMap;
use crate::model::key::{Backend, Family, Key, Kind};
use crate::model::object::{Object, Ruleset};
use crate::model::traffic::Passage;
use crate::owners::{kube_proxy, neighbours};
use crate::rules::dialect::{Entry, Hook};
use crate::rules::dialect_of;
use crate::rules::ir::Element;
use crate::rules::machine::{Chain, End, Frame, Host, Packet, Selector, Selectors, Sets, Truth};

/// Where the kernel runs every NAT chain, whatever its own priority.
pub const DNAT_PRIORITY: i32 = -100;
pub const SNAT_PRIORITY: i32 = 100;

/// A base chain, and where in its hook it runs.
pub struct BaseChain {
    pub key: Key,
    pub priority: i32,
    pub is_nat: bool,
}

/// The elements of each set that a trace has read, if they are known.
pub type DecodedSets = RefCell<HashMap<Key, Option<Arc<[Element]>>>>;

/// What one round of traces in one IP family reads.
pub struct Chains<'a> {
    stores: &'a [Ruleset],
    selectors: &'a Selectors,
    hooks: [Vec<BaseChain>; 5],
    shared: RefCell<HashMap<Key, Rc<Chain>>>,
    /// The chains of the frontend at hand, which no other frontend needs.
    private: RefCell<HashMap<Key, Rc<Chain>>>,
    sets: &'a DecodedSets,
    ipsets: HashMap<u16, (&'a Key, &'a Object, OnceCell<Ipset>)>,
    read: RefCell<Vec<Dependency>>,
    lone_packets: RefCell<HashMap<Packet, (Passage, Vec<Dependency>)>>,
}

/// Whether it has the name of a chain for one Service or endpoint.
pub fn is_private(key: &Key) -> bool {
    key.kind == Kind::Chain && kube_proxy::picks_endpoint(&key.name)
        || kube_proxy::is_endpoint_chain(key)
}

impl<'a> Chains<'a> {
    pub fn new(tracer: &'a Tracer, family: Family) -> Self {
        let Tracer { stores, common, selectors, sets, .. } = tracer;
        let (shared, private, ipsets, read, lone_packets) = Default::default();
        let mut chains = Self {
            stores,
            selectors,
            hooks: Default::default(),
            shared,
            private,
            sets,
            ipsets,
            read,
            lone_packets,
        };
        let mut entries = Vec::new();
        for (key, object) in common.iter().flatten() {
            if key.scope.backend == Backend::Ipset {
                let index = object.handle.checked_sub(1).and_then(|it| u16::try_from(it).ok());
                chains.ipsets.extend(index.map(|index| (index, (key, &**object, OnceCell::new()))));
            } else if key.kind == Kind::Chain
                && [family, Family::Inet].contains(&key.scope.family)
                && object.is_base_chain
                && chains.is_traced(key)
            {
                entries.extend(dialect_of(key).entry(key, object).map(|entry| (entry, key)));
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

    /// A chain as a packet for `to` enters it.
    pub fn enter(&self, key: &Key, to: &End) -> Frame {
        let cache = if is_private(key) { &self.private } else { &self.shared };
        let make = |key: &Key| Rc::new(Chain::indexed(key, self.peek(key), self.selectors));
        let chain = cache.borrow_mut().entry(key.clone()).or_insert_with_key(make).clone();
        let (frame, mut read) = (Frame::new(chain), self.read.borrow_mut());
        read.push(Dependency::on_object(key));
        if !frame.chain.is_indexed() {
            return frame;
        }
        let (Host::Known(address), Some(port)) = (to.host, to.port) else {
            read.push(Dependency::on_every_part(key));
            return frame;
        };
        let selectors = [Selector::Address(address), Selector::Port(port)];
        read.extend(selectors.map(|it| Dependency::on_part(key, it)));
        frame.only_for(selectors)
    }

    /// The ipset that rules know by this number, if it is a guarded one.
    fn ipset(&self, index: u16) -> Option<&Ipset> {
        let (key, object, decoded) = self.ipsets.get(&index)?;
        self.read.borrow_mut().push(Dependency::on_object(key));
        Some(decoded.get_or_init(|| Ipset::new(object)))
    }

    /// What becomes of a packet that many connections rely on. Only the first of them calls `trace`.
    pub fn once(&self, packet: Packet, trace: impl FnOnce() -> Passage) -> Passage {
        if let Some((passage, read)) = self.lone_packets.borrow().get(&packet) {
            self.read.borrow_mut().extend(read);
            return passage.clone();
        }
        let before = self.read.borrow().len();
        let passage = trace();
        let read = self.read.borrow()[before..].to_vec();
        self.lone_packets.borrow_mut().insert(packet, (passage.clone(), read));
        passage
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

impl Sets for Chains<'_> {
    /// The trace depends on the element `wanted`, or else on all.
    fn elements(&self, key: &Key, wanted: Option<&[u8]>) -> Option<Arc<[Element]>> {
        let part = wanted.map_or(Dependency::on_every_part(key), |it| Dependency::on_part(key, it));
        self.read.borrow_mut().extend([Dependency::on_object(key), part]);
        let decode = |key: &Key| {
            let set = self.peek(key).filter(|set| dialect_of(key).is_listed(set))?;
            Some(dialect_of(key).elements(set).into())
        };
        self.sets.borrow_mut().entry(key.clone()).or_insert_with_key(decode).clone()
    }

    fn in_ipset(&self, index: u16, sides: &str, packet: &Packet) -> Truth {
        ipsets::holds(self.ipset(index), sides, packet)
    }
}

fn hook_priority(entry: Entry) -> i32 {
    match (entry.nat, entry.hook) {
        (false, _) => entry.priority,
        (true, Hook::Prerouting | Hook::Output) => DNAT_PRIORITY,
        (true, _) => SNAT_PRIORITY,
    }
}
