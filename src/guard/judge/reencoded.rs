//! Rules that mean what was expected, in other bytes. kube-router saves and restores whole tables,
//! perhaps with another version of iptables than kube-proxy's.

use std::sync::Arc;

use crate::guard::change::Change;
use crate::guard::ruling::{Amendment, Ruling};
use crate::guard::view::View;
use crate::model::key::Kind;
use crate::model::object::Item;
use crate::model::reason::Reason;

/// Expects the new encoding.
pub fn judge(view: &View<'_>, changes: &[Change]) -> Ruling<'static> {
    let (mut keys, mut amendments) = (Vec::new(), Vec::new());
    let chains =
        changes.iter().filter(|it| it.key.kind == Kind::Chain && !it.new_items().is_empty());
    for change in chains {
        let key = &change.key;
        let Some(expected) = view.rules.expected().get(key) else { continue };
        let Some(items) = twins(view, change, &expected.items) else { continue };
        let reencoded = expected.with_items(items);
        if reencoded.same_items(expected) {
            continue;
        }
        for (old, new) in expected.items.iter().zip(&reencoded.items) {
            let owner = view.rules.plain_rule_owner(key, old);
            amendments.extend(owner.map(|id| Amendment::AssignRule(key.clone(), new.hash, id)));
        }
        amendments.push(Amendment::Expect(key.clone(), Some(Arc::new(reencoded))));
        keys.push(key.clone());
    }
    Ruling::amend(Reason::Reencoded, amendments).naming(keys)
}

/// The live rule for each expected one. An owned chain has them for all its rules or for none.
fn twins(view: &View<'_>, change: &Change, expected: &[Item]) -> Option<Vec<Item>> {
    let (key, live, decoder) = (&change.key, change.new_items(), view.rules.decoder());
    if change.owner.is_some() {
        let mut pairs = live.iter().zip(expected);
        let is_same = live.len() == expected.len()
            && pairs.all(|(one, other)| {
                one.hash == other.hash || decoder.same_meaning(key, one, other)
            });
        return is_same.then(|| live.to_vec());
    }
    let twins = expected.iter().map(|jump| {
        let exact = live.iter().find(|rule| rule.hash == jump.hash);
        let twin = exact.or_else(|| live.iter().find(|rule| decoder.same_meaning(key, rule, jump)));
        twin.unwrap_or(jump).clone()
    });
    Some(twins.collect())
}
