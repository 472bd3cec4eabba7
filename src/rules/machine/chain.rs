//! A chain, and a packet's place in it.

use std::cell::{OnceCell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use crate::model::HashMap;
use crate::model::key::Key;
use crate::model::object::{Item, Object, items_of};
use crate::owners::{self, kube_proxy};
use crate::rules::dialect_of;
use crate::rules::ir::{Rule, Side, Test};

/// A longer chain is looked up by destination, so that its length does not count for each Service.
const MAX_UNINDEXED_RULES: usize = 32;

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

/// The destination of each rule in the long chains, by its fingerprint. kube-proxy writes its lists
/// again in every sync, and this spares decoding them again.
#[derive(Default)]
pub struct Selectors(RefCell<HashMap<Key, HashMap<u64, Option<Selector>>>>);

type Places = HashMap<Option<Selector>, Vec<usize>>;

impl Selectors {
    fn places(&self, key: &Key, items: &[Item]) -> Places {
        let earlier = self.0.borrow_mut().remove(key).unwrap_or_default();
        let (mut known, mut places) = (HashMap::default(), Places::default());
        for (at, item) in items.iter().enumerate() {
            let found = earlier.get(&item.hash).copied();
            let found = found.unwrap_or_else(|| selector(&dialect_of(key).rule(key, item)));
            known.insert(item.hash, found);
            places.entry(found).or_default().push(at);
        }
        self.0.borrow_mut().insert(key.clone(), known);
        places
    }

    /// For a chain that is gone.
    pub fn forget(&self, key: &Key) {
        self.0.borrow_mut().remove(key);
    }
}

/// A chain's rules, decoded as packets come to them.
pub struct Chain {
    pub key: Key,
    pub object: Option<Arc<Object>>,
    is_kube_proxys: OnceCell<bool>,
    rules: Vec<OnceCell<Rule>>,
    /// The places of the rules for each destination; under `None`, of those for any.
    index: Option<Places>,
}

impl Chain {
    /// A stored chain. A missing one is empty.
    pub fn new(key: &Key, object: Option<&Arc<Object>>) -> Self {
        let rules = vec![OnceCell::new(); items_of(object).len()];
        let (key, object) = (key.clone(), object.cloned());
        Self { key, object, is_kube_proxys: OnceCell::new(), rules, index: None }
    }

    /// The same, with an index by destination if it is long.
    pub fn indexed(key: &Key, object: Option<&Arc<Object>>, selectors: &Selectors) -> Self {
        let items = items_of(object);
        let is_long = items.len() > MAX_UNINDEXED_RULES && !kube_proxy::picks_endpoint(&key.name);
        Self { index: is_long.then(|| selectors.places(key, items)), ..Self::new(key, object) }
    }

    /// These rules, as if they were all that the chain `key` holds.
    pub fn of_rules(key: &Key, rules: impl IntoIterator<Item = Rule>) -> Rc<Self> {
        let rules = rules.into_iter().map(OnceCell::from).collect();
        Rc::new(Self { rules, ..Self::new(key, None) })
    }

    pub fn is_kube_proxys(&self) -> bool {
        *self.is_kube_proxys.get_or_init(|| owners::is_kube_proxys(&self.key))
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub fn is_indexed(&self) -> bool {
        self.index.is_some()
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        (0..self.rules.len()).map(|at| self.rule(at))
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

/// How far a packet has come in one chain.
#[derive(Clone)]
pub struct Frame {
    pub chain: Rc<Chain>,
    /// The place of the rule that is running.
    pub at: usize,
    /// The places of the rules that may match, if not all do.
    places: Option<Rc<[usize]>>,
    /// How many of those have run.
    next: usize,
}

impl Frame {
    pub fn new(chain: Rc<Chain>) -> Self {
        Self { chain, at: 0, places: None, next: 0 }
    }

    /// Skips the rules of an indexed chain that are for other destinations.
    pub fn only_for(self, selectors: [Selector; 2]) -> Self {
        let mut places = self.chain.places(None).to_vec();
        places.extend(selectors.iter().flat_map(|&it| self.chain.places(Some(it))));
        places.sort_unstable();
        Self { places: Some(places.into()), ..self }
    }

    /// The rule that is running.
    pub fn rule(&self) -> &Rule {
        self.chain.rule(self.at)
    }

    /// The place of the next rule, if there is one.
    pub fn upcoming(&self) -> Option<usize> {
        match &self.places {
            Some(places) => places.get(self.next).copied(),
            None => (self.next < self.chain.rules.len()).then_some(self.next),
        }
    }

    pub(super) fn advance(&mut self) -> Option<usize> {
        (self.at, self.next) = (self.upcoming()?, self.next + 1);
        Some(self.at)
    }

    /// Makes the running rule the next one too.
    pub fn repeat(&mut self) {
        self.next = self.next.saturating_sub(1);
    }

    /// No more of its rules run.
    pub fn finish(&mut self) {
        self.next = usize::MAX;
    }
}
