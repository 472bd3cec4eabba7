//! A ruleset seen through its dialect.

use std::cell::RefCell;
use std::rc::Rc;

use super::dialect::{Dialect, Entry};
use super::ir::{Element, Set};
use crate::model::HashMap;
use crate::model::key::{Family, Key, Kind, Scope};
use crate::model::object::Ruleset;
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
    sets: RefCell<HashMap<Key, Rc<[Element]>>>,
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
        let chains = self.rules.iter().filter(|(_, chain)| chain.is_base_chain);
        let mut entries: Vec<_> =
            chains.filter_map(|(key, _)| Some((self.entry(key)?, key))).collect();
        entries.sort_unstable();
        entries
    }

    /// The tables that have base chains, asleep or not.
    pub fn entry_tables(&self) -> Vec<Key> {
        let chains =
            self.rules.iter().filter(|(key, chain)| chain.is_base_chain && self.covers(key));
        chains.map(|(key, _)| key.scope.table_key()).collect()
    }

    pub fn entry(&self, key: &Key) -> Option<Entry> {
        let chain =
            self.rules.get(key).filter(|chain| chain.is_base_chain && key.kind == Kind::Chain)?;
        let table = key.scope.table_key();
        let sleeps = self.rules.get(&table).is_some_and(|it| self.dialect.is_dormant(&table, it));
        if self.covers(key) && !sleeps { self.dialect.entry(key, chain) } else { None }
    }

    /// Sorted by key. A set that is missing has none.
    pub fn elements(&self, scope: &Scope, set: &Set) -> Rc<[Element]> {
        let key = match set {
            Set::Inline(elements) => return elements[..].into(),
            Set::Named(name) => scope.key(Kind::Set, name.clone()),
        };
        let decode = |key: &Key| {
            self.rules.get(key).map(|set| self.dialect.elements(set)).unwrap_or_default().into()
        };
        self.sets.borrow_mut().entry(key).or_insert_with_key(decode).clone()
    }
}
