//! Every decision about one kernel store. No I/O and no clock: updates and the time come in,
//! plans and actions go out.
//!
//! The goals, and how each is met:
//!
//! - Never undo an owner's write. Each update is judged by its writer before anything is planned,
//!   and a plan holds only for the state that it was made from (`follow`, `plan`).
//! - Never bring back what an owner removed. Its writes are merged into damaged objects too
//!   (`follow`), and where some may have been missed, nothing is replayed unless a witness vouches
//!   for it (`evidence`, `witness`).
//! - Touch only what is guarded. In a shared chain that is the owner's jumps alone (`jumps`).
//! - Know when to stop: brakes and absent owners (`standing`), opponents (`fights`).

mod book;
mod cases;
mod change;
mod evidence;
mod fights;
mod follow;
mod forget;
mod graph;
mod hollows;
mod inspect;
mod jumps;
mod plan;
mod saved;
mod standing;
mod suspects;
#[cfg(test)]
mod tests;
pub mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use book::{Book, OwnerId};
use cases::Cases;
pub use cases::Verdict;
use change::Change;
use fights::Fights;
pub use saved::Saved;
pub use standing::Brake;
use standing::Standing;

use crate::model::HashMap;
use crate::model::incident::Outcome;
use crate::model::key::{Backend, Key};
use crate::model::lens::Lens;
use crate::model::object::{Ruleset, Version};
use crate::model::owner::Owner;
use crate::model::update::{Update, Writer};

/// What the loop must do, besides applying plans.
#[derive(Debug)]
pub enum Action {
    Report(Verdict),
    Fight {
        backend: Backend,
        owner: String,
        writer: String,
        objects: Vec<Key>,
    },
    /// Get a view of the API that is newer than now.
    Confirm,
    /// Have kube-proxy write everything again, for this reason.
    Resync(String),
}

#[derive(Clone)]
pub struct Policy {
    pub owners: Arc<[Owner]>,
    pub stand_down_after: Duration,
    /// The Kubernetes API is configured, so evidence from it may come.
    pub has_api: bool,
}

pub struct Guard {
    book: Book,
    policy: Policy,
    standings: Vec<Standing>,
    brake: Option<Brake>,
    cases: Cases,
    fights: Fights,
    /// What was expected before a write that was followed without knowing its writer.
    suspects: HashMap<Key, (Version, Instant)>,
    /// The claims are new, so objects that turn up were there all along.
    surveying: bool,
    /// The owners whose objects have changed since someone last asked.
    stirred: BTreeSet<OwnerId>,
    actions: Vec<Action>,
}

enum Role {
    Owner,
    Stranger,
    Unknown,
}

impl Guard {
    pub fn new(lens: &'static dyn Lens, policy: Policy, now: Instant) -> Self {
        Self {
            book: Book::new(lens, policy.owners.clone()),
            standings: policy.owners.iter().map(|_| Standing::new(now)).collect(),
            policy,
            brake: None,
            cases: Cases::default(),
            fights: Fights::default(),
            suspects: HashMap::default(),
            surveying: true,
            stirred: BTreeSet::new(),
            actions: Vec::new(),
        }
    }

    pub fn live(&self) -> &Ruleset {
        &self.book.live
    }

    /// The owners' objects, and the shared chains with only the guarded jumps.
    pub fn expected(&self) -> &Ruleset {
        self.book.expected()
    }

    /// Rises whenever there is something new to save.
    pub fn revision(&self) -> u64 {
        self.book.revision
    }

    /// The keys whose live or expected version moved since the last call.
    pub fn take_moved(&mut self) -> Vec<Key> {
        self.book.take_moved()
    }

    /// Whether any of an owner's objects has changed since the last call for that owner.
    pub fn take_stirred(&mut self, owner: &str) -> bool {
        self.owner_named(owner).is_some_and(|owner| self.stirred.remove(&owner))
    }

    fn owner_named(&self, name: &str) -> Option<OwnerId> {
        self.policy.owners.iter().position(|owner| owner.name == name)
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Says that the store has been read in full under the present claims.
    pub fn surveyed(&mut self) {
        self.surveying = false;
    }

    pub fn observe(&mut self, mut update: Update, now: Instant) {
        if update.changes.is_empty() {
            self.cases.retry_refused(now);
        }
        let changes = self.book.record(std::mem::take(&mut update.changes));
        let mut by_owner = self.group(&changes);
        // A gap in the record matters to what was already damaged, though nothing shows.
        if matches!(update.writer, Writer::Unknown(_)) {
            for owner in self.cases.owners() {
                by_owner.entry(owner).or_default();
            }
        }
        self.stirred.extend(by_owner.keys());
        let mut doubted = Vec::new();
        let mut by_an_owner = false;
        for (&owner, own) in &by_owner {
            match self.role(owner, &update.writer, now) {
                Role::Owner => {
                    by_an_owner = true;
                    self.follow(owner, own, now);
                }
                Role::Unknown => doubted.extend(self.weigh(owner, own, &changes, &update, now)),
                Role::Stranger => {}
            }
        }
        let (outcome, is_own) = match update.writer {
            Writer::Nfmend => (Outcome::Repaired, true),
            _ => (Outcome::Resolved, false),
        };
        self.settle(Some(&update).filter(|_| !is_own), outcome, now);
        self.cases.doubt(&doubted, now);
        if !is_own && !by_an_owner && !self.surveying {
            self.note_obstructions(&changes, &update, now);
        }
    }

    /// Sorts changes by the owners whom they concern. A shared chain may concern several.
    fn group<'a>(&self, changes: &'a [Change]) -> BTreeMap<OwnerId, Vec<&'a Change>> {
        let mut by_owner: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for change in changes {
            match change.owner {
                Some(owner) => by_owner.entry(owner).or_default().push(change),
                None => {
                    for owner in self.book.owners_jumping(change) {
                        by_owner.entry(owner).or_default().push(change);
                    }
                }
            }
        }
        by_owner
    }

    fn role(&mut self, id: OwnerId, writer: &Writer, now: Instant) -> Role {
        let (owner, standing) = (&self.policy.owners[id], &mut self.standings[id]);
        match writer {
            Writer::Nfmend => Role::Stranger,
            Writer::Unknown(_) if self.surveying => Role::Unknown,
            _ if owner.is_pinned() => match standing.is_learning(self.book.has_objects(id), now) {
                true => Role::Owner,
                false => Role::Stranger,
            },
            Writer::Known(culprit) if owner.wrote(culprit) => Role::Owner,
            // It may be the owner under a name that nfmend does not know.
            Writer::Known(_) if owner.habits.resident && !standing.seen => Role::Unknown,
            Writer::Known(_) => Role::Stranger,
            Writer::Unknown(_) => Role::Unknown,
        }
    }

    /// Brings the record of drift up to date with every key that was touched. New drift is
    /// blamed on `cause`; without one it is nfmend's own tidying, and no incident.
    fn settle(&mut self, cause: Option<&Update>, outcome: Outcome, now: Instant) {
        let mut opened = Vec::new();
        for key in self.book.take_touched() {
            if self.book.reconcile(&key) {
                self.actions.extend(self.cases.close(&key, outcome).map(Action::Report));
            } else if !self.cases.holds(&key) {
                let findings = self.book.findings(&key);
                opened.push((key, findings));
            }
        }
        let is_owners_doing = |owner: OwnerId| match cause.map(|update| &update.writer) {
            Some(Writer::Known(culprit)) => self.policy.owners[owner].wrote(culprit),
            _ => false,
        };
        let mut owners = opened.iter().flat_map(|(_, findings)| findings).map(|(owner, _)| *owner);
        let cause = cause.filter(|_| !owners.all(is_owners_doing));
        self.cases.open(opened, cause, &self.policy.owners, now);
    }

    /// Takes the live state as expected. Returns the number of objects that had drifted.
    pub fn accept(&mut self, now: Instant) -> usize {
        let drifted = self.cases.keys();
        for key in &drifted {
            self.book.adopt(key, None);
        }
        self.settle(None, Outcome::Accepted, now);
        self.suspects.clear();
        self.fights = Fights::default();
        drifted.len()
    }
}
