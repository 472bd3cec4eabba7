//! A hash of all that a guard does in a run, to show that a change to the code changed no decision.

use std::fmt::Write;
use std::time::Instant;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::kernel::texts;
use crate::guard::{Action, Guard};
use crate::model::key::Key;

/// Covers each action, and after each input the expected state and what the loop would be told.
#[derive(Clone, Copy, Default)]
pub struct Digest(pub u64);

impl Digest {
    pub fn add(&mut self, actions: &[Action], guard: &Guard, now: Instant) {
        let mut lines: Vec<_> = actions.iter().map(describe).collect();
        lines.sort();
        let fingerprints = guard.expected().iter().map(|(key, object)| object.fingerprint(key));
        let expected = fingerprints.fold(0, u64::wrapping_add);
        let due = guard.next_due(now).map(|due| due.saturating_duration_since(now));
        let answers = [
            guard.has_drift(),
            guard.is_waiting(now),
            guard.can_serve(now),
            guard.needs_standby(),
            guard.has_unverified(),
        ];
        let text = format!("{lines:?} {expected} {due:?} {answers:?}");
        self.0 = xxh3_64_with_seed(text.as_bytes(), self.0);
    }
}

/// An action in the words of the manual, free of the order of hash maps.
fn describe(action: &Action) -> String {
    match action {
        Action::Apply(plan) => {
            let mut edits: Vec<_> = plan.iter().collect();
            edits.sort_by_key(|edit| &edit.key);
            let mut text = String::from("apply");
            for edit in edits {
                let want = edit.want.as_ref().map(|want| texts(Some(want)));
                write!(text, " {} {want:?}", edit.key).unwrap();
            }
            text
        }
        Action::Report(report) => format!(
            "report {} {} {} {:?} {:?} {} {} {}",
            report.outcome,
            report.writer.name(),
            report.follow_up,
            Vec::from_iter(report.decisions.iter().map(|reason| reason.label())),
            sorted(&report.keys),
            report.drift.len(),
            report.samples.len(),
            report.unguarded.len(),
        ),
        Action::Decided(decision) => format!("decided {} {}", decision.reason, decision.objects),
        Action::WatchWriter(writer) => format!("watch {}", writer.is_tool_only),
        Action::Fight { writer, objects, .. } => format!("fight {writer} {:?}", sorted(objects)),
        Action::Synced(backend) => format!("synced {backend}"),
        Action::Warn(_) => "warn".into(),
        Action::FindOwners => "find owners".into(),
        Action::Confirm => "confirm".into(),
        Action::Resync(_) => "resync".into(),
    }
}

fn sorted(keys: &[Key]) -> Vec<String> {
    let mut names: Vec<_> = keys.iter().map(Key::to_string).collect();
    names.sort();
    names.dedup();
    names
}
