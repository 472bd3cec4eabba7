//! What the walkers need of a back end that holds rules.

use super::ir::{Element, Rule};
use crate::model::key::Key;
use crate::model::object::{Item, Object};

/// In the kernel's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    pub const ALL: [Self; 5] =
        [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];

    pub fn name(self) -> &'static str {
        ["prerouting", "input", "forward", "output", "postrouting"][self as usize]
    }
}

/// Where packets enter a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Entry {
    pub hook: Hook,
    pub priority: i32,
    pub nat: bool,
}

impl Entry {
    /// For a built-in chain of iptables.
    pub fn builtin(key: &Key) -> Option<Self> {
        let named = |hook: &Hook| key.name.as_bytes().eq_ignore_ascii_case(hook.name().as_bytes());
        let hook = Hook::ALL.into_iter().find(named)?;
        let priority = match (key.scope.table.as_bytes(), hook) {
            (b"raw", _) => -300,
            (b"mangle", _) => -150,
            (b"nat", Hook::Prerouting | Hook::Output) => -100,
            (b"nat", _) => 100,
            (b"security", _) => 50,
            _ => 0,
        };
        Some(Self { hook, priority, nat: key.scope.table == *"nat" })
    }
}

/// The defaults suit iptables, which has no sets.
pub trait Dialect {
    /// Reads one item of a chain.
    fn rule(&self, key: &Key, item: &Item) -> Rule;

    /// A rule with its `statistic` match set to `chance`, or taken out.
    fn with_chance(&self, key: &Key, item: &Item, chance: Option<u32>) -> Option<Item>;

    /// Asked only of chains whose `Object::entry` is set.
    fn entry(&self, key: &Key, _chain: &Object) -> Option<Entry> {
        Entry::builtin(key)
    }

    fn is_dormant(&self, _key: &Key, _table: &Object) -> bool {
        false
    }

    fn elements(&self, _set: &Object) -> Vec<Element> {
        Vec::new()
    }

    /// Whether `elements` gives all that the kernel has in a set.
    fn is_listed(&self, _set: &Object) -> bool {
        true
    }

    /// For a set that traffic fills, how long it remembers: 0 is for ever.
    fn remembers_seconds(&self, _set: &Object) -> Option<u32> {
        None
    }

    /// A rule that picks from an inline map at random, left with these elements in this order.
    fn with_choices(&self, _item: &Item, _kept: &[usize]) -> Option<Item> {
        None
    }
}
