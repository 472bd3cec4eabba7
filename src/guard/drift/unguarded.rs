//! Remembers the unguarded rules that were taken lately, so that an incident can say what the same
//! operation took and nfmend did not put back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::DriftReport;
use crate::guard::attribution::is_same_operation;
use crate::guard::change::Change;
use crate::guard::expected::Rulesets;
use crate::guard::jumps;
use crate::guard::owners::Owners;
use crate::model::HashSet;
use crate::model::incident::LostRules;
use crate::model::key::{Key, Kind};
use crate::model::object::{Object, items_of};
use crate::model::owner::covered;
use crate::model::update::Writer;

const MAX_LOSSES: usize = 1024;
/// How long before the damage a loss may still be part of it, by a named writer and by another.
const MAX_LEAD: Duration = Duration::from_secs(10);
const MAX_UNNAMED_LEAD: Duration = Duration::from_secs(1);
const REMEMBERED_FOR: Duration = Duration::from_secs(30);

/// A chain as it was before someone took from it.
struct Loss {
    key: Key,
    old: Arc<Object>,
    writer: Arc<Writer>,
    at: Instant,
}

#[derive(Default)]
pub struct UnguardedLosses(VecDeque<Loss>);

impl UnguardedLosses {
    pub fn note(&mut self, changes: &[Change], writer: &Writer, owners: &Owners, now: Instant) {
        let mut shared_writer = None;
        for change in changes.iter().filter(|it| it.key.kind == Kind::Chain) {
            let Some(old) = change.old.clone().filter(|_| is_unguarded(change, owners)) else {
                continue;
            };
            if change.new_items().len() < old.items.len() || !change.is_in_place() {
                let writer = shared_writer.get_or_insert_with(|| Arc::new(writer.clone())).clone();
                self.0.push_back(Loss { key: change.key.clone(), old, writer, at: now });
                if self.0.len() > MAX_LOSSES {
                    self.0.pop_front();
                }
            }
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.0.retain(|loss| now < loss.at + REMEMBERED_FOR);
    }

    /// What the operation behind an incident took that is still gone. No later incident gets it too.
    pub fn take_lost(&mut self, report: &DriftReport, rules: &Rulesets) -> Vec<LostRules> {
        let is_named = !matches!(report.writer, Writer::Unknown(_));
        let lead = if is_named { MAX_LEAD } else { MAX_UNNAMED_LEAD };
        let (mut seen, mut lost) = (HashSet::default(), Vec::new());
        self.0.retain(|Loss { key, old, writer, at }| {
            let is_part = *at + lead >= report.since && is_same_operation(writer, &report.writer);
            if is_part && seen.insert(key.clone()) {
                let (mut old, guarded) = (Object::clone(old), items_of(rules.expected().get(key)));
                old.items.retain(|rule| !jumps::contains(guarded, rule));
                let live = rules.live().get(key).map(Arc::as_ref);
                lost.extend(LostRules::between(rules.decoder(), key, &old, live));
            }
            !is_part
        });
        lost
    }
}

/// Whether a wipe would leave some of a chain's rules lost for good.
fn is_unguarded(change: &Change, owners: &Owners) -> bool {
    let Some(id) = change.owner else { return true };
    let roster = owners.roster();
    owners.is_released(id)
        || roster.is_restore_only(id) && covered(&roster[id].profile.admin_chains, &change.key)
}
