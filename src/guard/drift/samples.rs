//! Keeps some of an incident's objects as they were found, since the repair destroys the evidence.

use super::NewDrift;
use crate::guard::change::drift_kind;
use crate::guard::expected::Rulesets;
use crate::model::incident::{DriftKind, Sample};
use crate::model::key::Key;
use crate::model::object::items_of;

/// For each incident: this many edited objects, and as many that only lost something.
const MAX_SAMPLES: usize = 64;

fn is_loss(kind: DriftKind) -> bool {
    matches!(kind, DriftKind::Flushed | DriftKind::Deleted)
}

fn has_only_lost(drift: &NewDrift) -> bool {
    drift.kinds.iter().all(|&(_, kind)| is_loss(kind))
}

/// The samples worth keeping. A flush of thousands of chains must not crowd out one edit. `again`
/// had drifted before this write: a script may flush a chain and then fill it.
pub(super) fn choose(damaged: &[NewDrift], again: Vec<Key>, rules: &Rulesets) -> Vec<Sample> {
    let edits = damaged.iter().filter(|it| !has_only_lost(it)).take(MAX_SAMPLES);
    let losses = damaged.iter().filter(|it| has_only_lost(it)).take(MAX_SAMPLES);
    let filled = again.into_iter().filter(|key| !items_of(rules.live().get(key)).is_empty());
    let keys = edits.chain(losses).map(|it| it.key.clone()).chain(filled.take(MAX_SAMPLES));
    keys.map(|key| sample(key, rules)).collect()
}

fn sample(key: Key, rules: &Rulesets) -> Sample {
    let (expected, found) = (rules.expected().get(&key).cloned(), rules.guarded_live(&key));
    let is_edit = !is_loss(drift_kind(expected.as_deref(), found.as_deref()));
    Sample { is_owned: rules.owner_of(&key).is_some(), key, expected, found, is_edit }
}

pub(super) fn add(samples: &mut Vec<Sample>, new: Sample) {
    let alike = samples.iter().filter(|it| it.is_edit == new.is_edit).count();
    match samples.iter_mut().find(|it| it.key == new.key) {
        // A stranger's rule stays on record even if a later write takes it out.
        Some(old) if old.is_edit && !new.is_edit => {}
        Some(old) => *old = new,
        None if alike < MAX_SAMPLES => samples.push(new),
        None => {}
    }
}
