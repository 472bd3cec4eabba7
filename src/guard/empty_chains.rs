//! Prepares a restart of kube-proxy. In nftables mode it takes an `endpoint-` chain that exists for
//! one that is whole, even at its start, so an emptied one must go first.

use std::time::Instant;

use super::Guard;
use crate::model::HashSet;
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind};
use crate::model::owner::covered;

impl Guard {
    /// Gives up the empty chains that their owner would not fill again, with the rules that lead
    /// nowhere else. One that shares a rule with a working chain stays, as that rule carries traffic.
    pub(super) fn prune_empty_endpoint_chains(&mut self, now: Instant) {
        let Some(proxy) = self.proxy() else { return };
        let written_once = &self.policy.owners[proxy].profile.written_once;
        let chains = self.rules.objects_of(proxy);
        let empty =
            chains.filter(|(key, chain)| chain.items.is_empty() && covered(written_once, key));
        let empty: HashSet<_> = empty.map(|(key, _)| key.clone()).collect();
        if empty.is_empty() {
            return;
        }
        for key in Vec::from_iter(self.rules.expected().keys().cloned()) {
            self.rules.drop_items(&key, |targets| leads_only_to(targets, &empty));
        }
        for key in self.rules.orphans(empty.iter().cloned().collect(), |key| empty.contains(key)) {
            self.rules.expect(&key, None);
        }
        self.update_drift(None, Outcome::Resolved, now);
    }
}

fn leads_only_to(targets: &[Key], chains: &HashSet<Key>) -> bool {
    let mut jumps = targets.iter().filter(|target| target.kind == Kind::Chain).peekable();
    jumps.peek().is_some() && jumps.all(|target| chains.contains(target))
}
