//! Every decision about one kernel store. No I/O and no clock: an `Input` and the time go into
//! `Guard::handle`, and `Action`s come out. Every other method only reads.
//!
//! The goals, and how each is met:
//!
//! - Never undo an owner's write. Each update is judged by its writer before anything is planned
//!   (`observe`, `evidence`), and a plan holds only for the state that it was made from (`plan`).
//! - Never bring back what an owner removed. Its writes are merged into damaged objects too
//!   (`follow`). Where some may have been missed, only what the API confirms is replayed
//!   (`unverified`, `mismatch`), and it checks each repair afterwards (`repair_check`).
//! - Touch only what is guarded. In a shared chain that is the owner's jumps alone (`jumps`), and a
//!   name alone does not make an object an owner's (`ownership`).
//! - Undo only a wipe, for an owner that is not known well enough for more (`restore_only`).
//! - Let other programs finish (`holdoff`), while the standby carries the traffic (`standby`).
//! - Know when to stop (`hold`, `teardown`, `fights`, `faults`).

#![forbid(unsafe_code)]

mod accept;
mod applied;
pub mod attribution;
mod audit;
mod change;
mod drift;
mod editors;
mod evidence;
mod faults;
mod fights;
mod follow;
mod forget;
mod graph;
mod hold;
mod holdoff;
mod inspect;
mod jumps;
mod merge;
pub mod mismatch;
pub mod node;
mod observe;
mod owner_state;
mod ownership;
mod parts;
mod plain_rules;
mod plan;
mod removals;
mod repair_check;
mod restore_only;
pub mod resync;
mod ruleset_state;
mod samples;
mod saved;
mod shared_chains;
mod standby;
mod teardown;
#[cfg(test)]
mod tests;
mod unguarded;
mod unverified;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::accept::AcceptedObject;
use self::change::Change;
pub use self::drift::DriftReport;
use self::drift::DriftTracker;
use self::editors::Editor;
use self::faults::Fault;
use self::fights::Fights;
pub use self::holdoff::AwaitedWriter;
use self::holdoff::RepairHoldoff;
pub use self::inspect::DriftSnapshot;
use self::mismatch::Reversal;
use self::owner_state::OwnerState;
pub use self::owner_state::Suspension;
use self::parts::PartSize;
use self::repair_check::{RepairCheck, UncheckedRepairs};
use self::ruleset_state::{OwnerId, RulesetState};
pub use self::saved::{Saved, SavedRules};
use self::standby::StandbyDemand;
use self::unguarded::Loss;
pub use self::unguarded::is_same_operation;
use self::unverified::UnverifiedChange;
use crate::model::HashMap;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key};
use crate::model::object::{Item, Ruleset, Version};
use crate::model::owner::{Owner, Presence};
use crate::model::reason::{Decision, Reason};
use crate::model::service::DesiredState;
use crate::model::update::{ApplyError, Plan, Update, Writer, WriterProcess};

/// Everything that can happen to a guard.
pub enum Input<'a> {
    /// What an earlier run saved, and the time up to which that was right.
    Restore(Saved, Instant),
    /// The first events of a commit show a wipe. Its update comes next.
    WipeUnderWay,
    /// The store has read a change.
    Update(Update),
    /// The store has been read in full under the present claims.
    InitialReadDone,
    /// No update waits, so this is the time to repair.
    CaughtUp {
        /// The Kubernetes API's view, if there is one.
        desired: Option<&'a DesiredState>,
        /// How long the standby would take to load, if it copies this store.
        standby_load: Option<Duration>,
    },
    /// Someone has just written to a table that the store does not follow.
    UntrackedWrite(&'a Writer),
    /// The answer to `Action::WatchWriter`, for a writer that has exited or sits idle.
    WriterIdle(&'a WriterProcess),
    /// The kernel's answer to `Action::Apply`, which was handed over at `sent`.
    Applied {
        plan: &'a Plan,
        answer: &'a Result<(), ApplyError>,
        sent: Instant,
    },
    /// Whether each owner runs, in the order of the policy's owners.
    Presence(&'a [Presence]),
    /// kube-proxy has synced to this back end; see `Action::Synced`.
    Synced(Backend),
    Suspension(Option<Suspension>),
    /// Whether `nfmend wrap` is running a command.
    Wrap(bool),
    /// The rules agreed with the API at this time.
    Verified(Instant),
    /// The API contradicts these writes of unknown origin.
    Contradicted(&'a Reversal),
    /// What the API says of the last repairs.
    RepairsChecked(&'a RepairCheck),
    /// kube-proxy is about to be restarted.
    PrepareRestart,
    /// kube-proxy is to be made to resync, by deleting its canary chains.
    DeleteCanaries,
    /// These rules of an owner's must not come back, as their pods have gone.
    Obsolete {
        owner: &'a str,
        is_obsolete: &'a dyn Fn(&Key, &Item) -> bool,
    },
    /// The live state becomes the expected one: for one owner, or for all.
    Accept(Option<&'a str>),
    /// An `accept` is about to take something, so the last one can no longer be undone.
    ForgetAccept,
    UndoAccept,
    /// These objects of kube-proxy's, in these versions, break Services.
    Faults(&'a [(Key, Version)]),
    Reconfigure(Policy),
    /// About a second has passed.
    Tick,
}

/// What the loop must do.
#[derive(Debug)]
pub enum Action {
    /// Send this to the kernel as one transaction, and answer with `Input::Applied`.
    Apply(Plan),
    /// See whether this writer is still working.
    WatchWriter(Box<AwaitedWriter>),
    Report(DriftReport),
    /// Log this, for an operator who asks why.
    Decided(Decision),
    /// The live or expected versions of these objects have changed.
    Moved(Vec<Key>),
    /// A program keeps undoing repairs, and the guard has begun to back off.
    Fight {
        backend: Backend,
        owner: String,
        writer: String,
        objects: Vec<Key>,
    },
    /// Log this for the operator.
    Warn(String),
    /// Get a view of the API that is newer than now.
    Confirm,
    /// Have kube-proxy write everything again, for this reason.
    Resync(String),
    /// Tell the other guards that kube-proxy now uses this back end.
    Synced(Backend),
}

/// The settings that a guard needs.
#[derive(Clone)]
pub struct Policy {
    pub owners: Arc<[Owner]>,
    pub stand_down_after: Duration,
    /// The Kubernetes API is configured, so evidence from it may come.
    pub has_api: bool,
}

/// One store's live and expected rules, and all that is decided about them.
pub struct Guard {
    rules: RulesetState,
    policy: Policy,
    owner_states: Vec<OwnerState>,
    suspension: Option<Suspension>,
    drift: DriftTracker,
    fights: Fights,
    holdoff: RepairHoldoff,
    part_size: PartSize,
    standby: StandbyDemand,
    unverified: HashMap<Key, UnverifiedChange>,
    unchecked: UncheckedRepairs,
    accepted: Vec<AcceptedObject>,
    faults: Vec<Fault>,
    losses: VecDeque<Loss>,
    removals: VecDeque<removals::Removal>,
    editors: Vec<Editor>,
    /// When to try to delete the canary chains, while that is wanted.
    delete_canaries_at: Option<Instant>,
    /// The claims are new, so objects that turn up were there all along.
    is_initial_read: bool,
    actions: Vec<Action>,
}

impl Guard {
    pub fn new(decoder: &'static dyn RuleDecoder, policy: Policy, now: Instant) -> Self {
        Self {
            rules: RulesetState::new(decoder, policy.owners.clone()),
            owner_states: policy.owners.iter().map(|_| OwnerState::new(now)).collect(),
            policy,
            suspension: None,
            drift: DriftTracker::default(),
            fights: Fights::default(),
            holdoff: RepairHoldoff::default(),
            part_size: PartSize::default(),
            standby: StandbyDemand::default(),
            unverified: HashMap::default(),
            unchecked: UncheckedRepairs::default(),
            accepted: Vec::new(),
            faults: Vec::new(),
            losses: VecDeque::new(),
            removals: VecDeque::new(),
            editors: Vec::new(),
            is_initial_read: true,
            delete_canaries_at: None,
            actions: Vec::new(),
        }
    }

    /// Takes one input, and returns what is to be done about it.
    #[must_use]
    pub fn handle(&mut self, input: Input<'_>, now: Instant) -> Vec<Action> {
        match input {
            Input::Restore(saved, since) => self.restore(saved, since, now),
            Input::WipeUnderWay => self.standby.is_raised |= self.can_serve(now),
            Input::Update(update) => self.observe(update, now),
            Input::InitialReadDone => self.is_initial_read = false,
            Input::CaughtUp { desired, standby_load } => {
                self.standby.load_time = standby_load;
                self.reconcile(desired, now);
            }
            Input::UntrackedWrite(writer) => self.holdoff.note_write(writer, now),
            Input::WriterIdle(process) => self.holdoff.note_idle(process),
            Input::Applied { plan, answer, sent } => self.applied(plan, answer, sent, now),
            Input::Presence(presence) => self.set_presence(presence, now),
            Input::Synced(backend) => {
                if let Some(proxy) = self.proxy() {
                    self.note_backend(proxy, backend);
                }
            }
            Input::Suspension(suspension) => self.suspension = suspension,
            Input::Wrap(is_wrapped) => self.holdoff.set_wrapped(is_wrapped),
            Input::Verified(taken) => self.mark_verified(taken),
            Input::Contradicted(reversal) => self.revert(reversal, now),
            Input::RepairsChecked(check) => self.correct_repairs(check, now),
            Input::PrepareRestart => self.prepare_restart(now),
            Input::DeleteCanaries => self.delete_canaries_at = Some(now),
            Input::Obsolete { owner, is_obsolete } => self.forget(owner, is_obsolete, now),
            Input::Accept(owner) => self.accept(owner, now),
            Input::ForgetAccept => self.accepted = Vec::new(),
            Input::UndoAccept => self.undo_accept(now),
            Input::Faults(found) => self.note_faults(found),
            Input::Reconfigure(policy) => self.reconfigure(policy, now),
            Input::Tick => self.tick(now),
        }
        // A decision is made before the drift that it causes is recorded.
        for action in &self.actions {
            if let Action::Decided(decision) = action {
                self.drift.note(decision);
            }
        }
        self.add_unguarded_losses();
        let moved = self.rules.take_moved();
        if !moved.is_empty() {
            self.actions.push(Action::Moved(moved));
        }
        std::mem::take(&mut self.actions)
    }

    /// Says which rule applied to these objects, unless there are none.
    fn decide<'a>(&mut self, reason: Reason, keys: impl IntoIterator<Item = &'a Key>) {
        let mut keys = keys.into_iter();
        if let Some(first) = keys.next() {
            self.actions.push(Action::Decided(Decision {
                reason,
                key: first.clone(),
                objects: 1 + keys.count(),
            }));
        }
    }

    fn decide_on(&mut self, reason: Reason, changes: &[&Change]) {
        self.decide(reason, changes.iter().map(|change| &change.key));
    }

    fn request_resync(&mut self, reason: &str) {
        self.actions.push(Action::Resync(reason.to_owned()));
    }

    fn tick(&mut self, now: Instant) {
        self.fights.expire(|key| self.drift.holds(key), now);
        self.expire_unverified(now);
        self.rules.expire_lost_predecessors(now);
        self.expire_removals(now);
        self.expire_plain_rules();
        self.expire_losses(now);
        self.expire_editors(now);
    }

    /// Waits for the writers, repairs what can be repaired, and reports the rest.
    fn reconcile(&mut self, desired: Option<&DesiredState>, now: Instant) {
        self.clean_up(now);
        let is_waiting = self.is_waiting(now);
        // While it waits, only the standby needs the API's word.
        if let Some(desired) = desired
            && (!is_waiting || !self.can_serve(now))
        {
            self.prune_stale_endpoints(desired, now);
        }
        self.follow_invisible_syncs(now);
        self.decide_on_standby(now);
        if is_waiting {
            let writers = self.holdoff.writers(now).into_iter();
            self.actions.extend(writers.map(|writer| Action::WatchWriter(writer.into())));
            return;
        }
        let mut plan = self.first_part(self.plan(now));
        if plan.is_empty() {
            self.part_size = PartSize::default();
            self.holdoff.clear();
            self.report_held(now);
            plan = self.plan_canary_deletion(now);
        }
        if !plan.is_empty() {
            self.actions.push(Action::Apply(plan));
        }
    }

    /// Everything in the store, as last read.
    pub fn live(&self) -> &Ruleset {
        &self.rules.live
    }

    /// The owners' objects, and the shared chains with only the guarded jumps.
    pub fn expected(&self) -> &Ruleset {
        self.rules.expected()
    }

    /// Rises whenever there is something new to save.
    pub fn revision(&self) -> u64 {
        self.rules.revision
    }

    /// Whether a repair is waiting for a writer to finish.
    pub fn is_waiting(&self, now: Instant) -> bool {
        self.has_drift() && self.holdoff.is_waiting(now)
    }

    /// Rises with each update that touches an owner's objects.
    pub fn updates_to(&self, owner: &str) -> u64 {
        self.owner_named(owner).map_or(0, |owner| self.owner_states[owner].updates)
    }

    fn owner_named(&self, name: &str) -> Option<OwnerId> {
        self.policy.owners.iter().position(|owner| owner.name == name)
    }

    /// The owner whose rules route Services.
    fn proxy(&self) -> Option<OwnerId> {
        self.policy.owners.iter().position(|owner| owner.profile.routes_services)
    }

    /// Whether an owner, by its place in the policy, has anything here.
    pub fn holds_objects_of(&self, owner: usize) -> bool {
        self.rules.has_objects(owner)
    }

    /// Whether any of kube-proxy's objects here has drifted.
    pub fn has_proxy_drift(&self) -> bool {
        self.proxy().is_some_and(|proxy| self.drift.owners().contains(&proxy))
    }
}
