//! Keeps some of an incident's objects as they were found, since the repair destroys the evidence.

use std::sync::Arc;

use super::Guard;
use super::change::drift_kind;
use super::drift::NewDrift;
use crate::model::incident::{DriftKind, Sample};
use crate::model::key::Key;

/// For each incident: this many edited objects, and as many that only lost something.
const MAX_SAMPLES: usize = 64;

fn is_loss(kind: DriftKind) -> bool {
    matches!(kind, DriftKind::Flushed | DriftKind::Deleted)
}

/// The objects worth a sample. A flush of thousands of chains must not crowd out one edit.
pub(super) fn choose(damaged: &[NewDrift]) -> Vec<Key> {
    let has_only_lost = |it: &&NewDrift| it.kinds.iter().all(|&(_, kind)| is_loss(kind));
    let edits = damaged.iter().filter(|it| !has_only_lost(it)).take(MAX_SAMPLES);
    let losses = damaged.iter().filter(has_only_lost).take(MAX_SAMPLES);
    edits.chain(losses).map(|it| it.key.clone()).collect()
}

impl Guard {
    /// `again` had drifted before this write: a script may flush a chain and then fill it.
    pub(super) fn keep_samples(&mut self, chosen: Vec<Key>, mut again: Vec<Key>) {
        again.retain(|key| self.rules.live.get(key).is_some_and(|it| !it.items.is_empty()));
        again.truncate(MAX_SAMPLES);
        for key in chosen.into_iter().chain(again) {
            let (expected, found) =
                (self.rules.expected().get(&key).cloned(), self.rules.guarded_live(&key));
            let is_edit = !is_loss(drift_kind(
                expected.as_ref().map(Arc::as_ref),
                found.as_ref().map(Arc::as_ref),
            ));
            let is_owned = self.rules.owner_of(&key).is_some();
            if let Some((_, report)) = self.drift.get_mut(&key) {
                add(&mut report.samples, Sample { key, expected, found, is_owned, is_edit });
            }
        }
    }
}

fn add(samples: &mut Vec<Sample>, new: Sample) {
    let alike = samples.iter().filter(|it| it.is_edit == new.is_edit).count();
    match samples.iter_mut().find(|it| it.key == new.key) {
        // A stranger's rule stays on record even if a later write takes it out.
        Some(old) if old.is_edit && !new.is_edit => {}
        Some(old) => *old = new,
        None if alike < MAX_SAMPLES => samples.push(new),
        None => {}
    }
}
