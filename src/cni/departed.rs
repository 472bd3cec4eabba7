//! The result of one review of the pods: which expected rules to give up, and why.

use crate::model::HashMap;
use crate::model::key::Key;
use crate::model::object::Item;

/// Why a rule should no longer be expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Its pod's link has gone.
    PodGone,
    /// It is lost, and no link shows that its pod still runs.
    NoLink,
    /// It is lost while its pod's link exists, as between `portmap`'s DEL and the next plugin's.
    /// Only the writer tells that from damage.
    LooksDeleted,
}

/// Expected rules that must not come back, by chain and fingerprint.
#[derive(Debug, Default)]
pub struct Departed {
    rules: HashMap<Key, HashMap<u64, Reason>>,
    /// A pod's chain is lost that held no rules, as before the last step of a DEL.
    pub(super) has_empty_chain: bool,
}

impl Departed {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && !self.has_empty_chain
    }

    /// `None` for a rule that is still wanted.
    pub fn reason(&self, key: &Key, item: &Item) -> Option<Reason> {
        self.rules.get(key)?.get(&item.hash).copied()
    }

    /// Whether the rule's pod is known to have gone.
    pub fn has_gone(&self, key: &Key, item: &Item) -> bool {
        self.reason(key, item) == Some(Reason::PodGone)
    }

    /// How many rules are given up for want of evidence.
    pub fn unproven(&self) -> usize {
        let reasons = self.rules.values().flat_map(HashMap::values);
        reasons.filter(|reason| **reason == Reason::NoLink).count()
    }

    pub(super) fn add(&mut self, rules: &[(&Key, u64)], reason: Reason) {
        for &(key, hash) in rules {
            self.rules.entry(key.clone()).or_default().insert(hash, reason);
        }
    }
}
