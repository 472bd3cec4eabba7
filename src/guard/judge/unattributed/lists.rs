//! Entries that left a list of Services while the chains behind them stayed as they were.
//!
//! kube-proxy writes or removes a Service's chains whenever it changes that Service.

use super::Evidence;
use crate::guard::change::Change;
use crate::guard::expected::Rulesets;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::owner::covered;

/// Whether a map lost the way to a chain that no sync has touched, as the chain's handles show.
pub fn map_strands_chains(rules: &Rulesets, evidence: &Evidence<'_>, change: &Change) -> bool {
    change.key.kind == Kind::Set && !unlisted(rules, evidence, change).is_empty()
}

/// Without handles a chain may have been written again unseen, so it only counts if no other list
/// leads to it, and even that is no proof.
pub fn may_strand_chains(rules: &Rulesets, evidence: &Evidence<'_>, change: &Change) -> bool {
    let mut targets = unlisted(rules, evidence, change);
    if targets.is_empty() {
        return false;
    }
    let lists = rules.live().iter().filter(|(key, _)| is_list(evidence, key));
    for listed in lists.flat_map(|(key, list)| rules.refs(key, &list.items)) {
        targets.remove(&listed);
    }
    !targets.is_empty()
}

fn is_list(evidence: &Evidence<'_>, key: &Key) -> bool {
    covered(&evidence.owner.profile.rewritten_on_sync, key)
}

/// The Services' chains that a list no longer leads to, if nothing in its table speaks of a sync.
fn unlisted(rules: &Rulesets, evidence: &Evidence<'_>, change: &Change) -> HashSet<Key> {
    let is_flushed_set = |it: &Change| it.key.kind == Kind::Set && it.is_emptied();
    let mut in_table = evidence.changes.iter().filter(|it| it.key.scope == change.key.scope);
    let is_alone = is_list(evidence, &change.key)
        && in_table.all(|it| it.key == change.key || is_flushed_set(it) && is_flushed_set(change));
    if !is_alone {
        return HashSet::default();
    }
    let mut targets: HashSet<_> = rules.refs(&change.key, change.old_items()).collect();
    let listed: HashSet<_> = rules.refs(&change.key, change.new_items()).collect();
    // An address that two Services claim may pass from one to the other.
    if !listed.is_subset(&targets) {
        return HashSet::default();
    }
    targets.retain(|it| !listed.contains(it));
    let static_objects = &evidence.owner.profile.static_objects;
    targets.retain(|it| {
        it.kind == Kind::Chain && !covered(static_objects, it) && !is_list(evidence, it)
    });
    targets
}
