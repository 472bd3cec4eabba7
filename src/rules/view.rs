//! A ruleset seen through its dialect.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::dialect::{Dialect, Entry};
use super::ir::Element;
use super::machine::{Chain, Matcher, Packet, Sets};
use crate::model::HashMap;
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Ruleset, items_of};
pub use crate::owners::cni::is_portmaps;
pub use crate::owners::kube_proxy::service_named;

/// Chains nest no deeper in the kernel.
pub const MAX_DEPTH: usize = 16;

/// A ruleset and the dialect that decodes it.
pub struct View<'a> {
    pub dialect: &'a dyn Dialect,
    pub rules: &'a Ruleset,
    /// The one IP family to look at, if not both.
    pub family: Option<Family>,
    /// Named sets are decoded once, since every frontend may look at the same one.
    sets: RefCell<HashMap<Key, Arc<[Element]>>>,
}

impl<'a> View<'a> {
    pub fn new(dialect: &'a dyn Dialect, rules: &'a Ruleset) -> Self {
        Self { dialect, rules, family: None, sets: RefCell::default() }
    }

    pub fn only(self, family: Family) -> Self {
        Self { family: Some(family), ..self }
    }

    pub fn covers(&self, key: &Key) -> bool {
        let family = key.scope.family;
        matches!(family, Family::Ipv4 | Family::Ipv6) && self.family.is_none_or(|it| it == family)
    }

    /// The base chains that IP packets pass, in the order in which they do.
    pub fn entries(&self) -> Vec<(Entry, &'a Key)> {
        let chains = self.rules.base_chains();
        let mut entries: Vec<_> =
            chains.filter_map(|(key, _)| Some((self.entry(key)?, key))).collect();
        entries.sort_unstable();
        entries
    }

    /// The tables that have base chains, asleep or not.
    pub fn entry_tables(&self) -> Vec<Key> {
        let chains = self.rules.base_chains().filter(|(key, _)| self.covers(key));
        chains.map(|(key, _)| key.scope.table_key()).collect()
    }

    pub fn entry(&self, key: &Key) -> Option<Entry> {
        let chain =
            self.rules.get(key).filter(|chain| chain.is_base_chain && key.kind == Kind::Chain)?;
        let table = key.scope.table_key();
        let sleeps = self.rules.get(&table).is_some_and(|it| self.dialect.is_dormant(&table, it));
        if self.covers(key) && !sleeps { self.dialect.entry(key, chain) } else { None }
    }

    /// A chain that is missing has no rules.
    pub(super) fn chain(&self, key: &Key) -> Rc<Chain> {
        let items = items_of(self.rules.get(key));
        Chain::of_rules(key, items.iter().map(|item| self.dialect.rule(key, item)))
    }

    pub(super) fn matcher<'m>(&'m self, chain: &'m Chain, packet: &'m Packet) -> Matcher<'m> {
        Matcher { site: None, sets: self, chain, packet }
    }
}

impl Sets for View<'_> {
    /// A set that is missing has none.
    fn elements(&self, key: &Key, _wanted: Option<&[u8]>) -> Option<Arc<[Element]>> {
        let Some(set) = self.rules.get(key) else { return Some(Arc::default()) };
        let mut sets = self.sets.borrow_mut();
        let decoded = sets.entry(key.clone()).or_insert_with(|| self.dialect.elements(set).into());
        self.dialect.is_listed(set).then(|| decoded.clone())
    }
}
