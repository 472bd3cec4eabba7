//! Tells objects that damage emptied or deleted from those that their owner no longer needs.

use super::{Evidence, lists};
use crate::guard::change::{Change, missing_from};
use crate::guard::expected::Rulesets;
use crate::model::graph::Graph;
use crate::model::key::{Key, Kind};
use crate::model::object::Object;
use crate::model::owner::Style;
use crate::model::update::Span;
use crate::model::{HashMap, HashSet};

/// Splits losses into damage, and what the owner may have dropped. `is_tampered` says that the
/// same update did other, certain damage.
pub fn split<'a>(
    rules: &Rulesets,
    evidence: &Evidence<'_>,
    lost: Vec<&'a Change>,
    is_tampered: bool,
) -> (Vec<&'a Change>, Vec<&'a Change>) {
    let routes_services = evidence.owner.profile.routes_services;
    let is_one_harmful_commit = is_tampered && evidence.span != Span::Many;
    if lost.is_empty() || is_one_harmful_commit || !routes_services && evidence.is_indiscriminate {
        return (lost, Vec::new());
    }
    if !routes_services {
        return (Vec::new(), lost);
    }
    let mut wiped = wiped_kinds(rules, evidence, &lost);
    // kube-proxy deletes a Service's chains with its last element; `nft flush map` does not.
    if !is_tampered && lost.iter().any(|change| change.key.kind == Kind::Chain) {
        wiped.remove(&Kind::Set);
    }
    let (mut damaged, mut dropped, mut unsure) = (Vec::new(), Vec::new(), Vec::new());
    for &change in &lost {
        if wiped.contains(&change.key.kind) || lists::map_strands_chains(rules, evidence, change) {
            damaged.push(change);
        } else if change.key.kind == Kind::Set && change.is_emptied()
            || !is_tampered && may_be_emptied_by_unseen_sync(evidence, change)
        {
            dropped.push(change);
        } else {
            unsure.push(change);
        }
    }
    let emptied: Vec<_> = dropped.iter().map(|change| &change.key).collect();
    let graph = Graph { decoder: rules.decoder(), rules: rules.expected() };
    let needed = graph.reachable(if is_tampered { &[] } else { &emptied });
    for change in unsure {
        // An owner that edits rule by rule may empty a chain in use, but not as part of a flush.
        let is_flush = is_tampered && evidence.is_indiscriminate;
        let is_rewritten = evidence.owner.style_of(&change.key) == Style::Rewrites;
        if needed.contains(&change.key) && (is_rewritten || is_flush) {
            damaged.push(change);
        } else {
            dropped.push(change);
        }
    }
    (damaged, dropped)
}

/// Without handles, a sync that closes the last node port shows only as an empty KUBE-NODEPORTS.
fn may_be_emptied_by_unseen_sync(evidence: &Evidence<'_>, change: &Change) -> bool {
    change.is_emptied()
        && !change.has_handles()
        && evidence.owner.profile.may_be_left_empty(&change.key)
}

/// The kinds of which the owner would have nothing left on a back end, had it made these losses
/// itself. A cluster always has the `kubernetes` Service, so it did not.
fn wiped_kinds(rules: &Rulesets, evidence: &Evidence<'_>, lost: &[&Change]) -> HashSet<Kind> {
    let by_key: HashMap<_, _> = lost.iter().map(|&change| (&change.key, change)).collect();
    let mut wiped: HashSet<_> = lost.iter().map(|it| (it.key.kind, it.key.scope.backend)).collect();
    for (key, object) in rules.expected() {
        let class = (key.kind, key.scope.backend);
        if wiped.contains(&class)
            && remains(key, object, by_key.get(key).copied())
            && rules.owner_of(key) == Some(evidence.id)
        {
            wiped.remove(&class);
        }
    }
    wiped.into_iter().map(|(kind, _)| kind).collect()
}

/// Whether anything of an expected object outlasts its loss. An empty set counts as nothing.
fn remains(key: &Key, expected: &Object, loss: Option<&Change>) -> bool {
    match loss {
        Some(change) if change.new.is_none() => false,
        _ if key.kind != Kind::Set => true,
        Some(change) => !missing_from(&expected.items, change.old_items()).is_empty(),
        None => !expected.items.is_empty(),
    }
}
