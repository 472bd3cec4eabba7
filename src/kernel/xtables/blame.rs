//! Shares the changes of one read among the programs that wrote since the last. No I/O.

use super::LegacyLens;
use crate::kernel::polled::{Changes, suspects};
use crate::model::diff::{Step, steps};
use crate::model::key::Key;
use crate::model::lens::Lens;
use crate::model::object::{Ruleset, Version, items_of};
use crate::model::owner::Owner;
use crate::model::update::{Culprit, Writer};

/// A pod's start makes the CNI plugins and kube-proxy write at nearly the same moment.
pub fn share_out(
    changes: Changes,
    live: &Ruleset,
    runs: &[Culprit],
    owners: &[Owner],
) -> Vec<(Writer, Changes)> {
    let whole = suspects::verdict(runs.to_vec());
    if !matches!(whole, Writer::Unknown(Some(_))) {
        return vec![(whole, changes)];
    }
    let mut verdicts: Vec<(Vec<&Owner>, Writer)> = Vec::new();
    let mut shares: Vec<(Writer, Changes)> = Vec::new();
    for (key, new) in &changes {
        let holders = holders(key, new, live, owners);
        let is_same = |known: &[&Owner]| {
            known.iter().map(|owner| &owner.name).eq(holders.iter().map(|owner| &owner.name))
        };
        let index = verdicts.iter().position(|(known, _)| is_same(known)).unwrap_or_else(|| {
            verdicts.push((holders.clone(), suspects::verdict_for(runs, &holders, owners)));
            verdicts.len() - 1
        });
        let (writer, change) = (&verdicts[index].1, (key.clone(), new.clone()));
        match shares.iter_mut().find(|(known, _)| known == writer) {
            Some((_, share)) => share.push(change),
            None => shares.push((writer.clone(), vec![change])),
        }
    }
    // The evidence is weighed on all that changed together.
    if shares.iter().any(|(writer, _)| *writer == whole) { vec![(whole, changes)] } else { shares }
}

/// A chain's owner, or for a shared chain the owners whose jumps came or went.
fn holders<'a>(key: &Key, new: &Version, live: &Ruleset, owners: &'a [Owner]) -> Vec<&'a Owner> {
    if let Some(owner) = suspects::holder(owners, key) {
        return vec![owner];
    }
    let mut holders = Vec::new();
    for step in steps(items_of(live.get(key)), items_of(new.as_ref())) {
        if let Step::Add(item) | Step::Remove(item) = step {
            let targets = LegacyLens.refs(key, item);
            holders.extend(targets.iter().filter_map(|target| suspects::holder(owners, target)));
        }
    }
    holders.sort_by_key(|owner| &owner.name);
    holders.dedup_by_key(|owner| &owner.name);
    holders
}
