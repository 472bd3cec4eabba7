//! What goes into a guard, and what comes out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::drift::DriftReport;
use super::node::comparison::Reversal;
use super::repair_check::RepairCheck;
use super::saved::Saved;
use super::schedule::Suspension;
use super::schedule::holdoff::AwaitedWriter;
use crate::model::key::{Backend, Key};
use crate::model::object::{Item, Ruleset, Version};
use crate::model::owner::{Owner, Presence};
use crate::model::reason::{Decision, Reason};
use crate::model::service::DesiredState;
use crate::model::update::{ApplyError, Plan, Update, Writer};

/// Whether the standby does the work of these drifted objects, given the expected and the live state.
pub type IsCarried<'a> = &'a dyn Fn(&[Key], &Ruleset, &Ruleset) -> bool;

/// Everything that can happen to a guard.
pub enum Input<'a> {
    /// What an earlier run saved, and the time up to which that was right.
    Restore(Saved, Instant),
    /// The first events of a commit show a wipe. Its update comes next.
    WipeUnderWay,
    /// The store has read a change.
    Update(Update),
    /// What the kernel refused may work now.
    Retry,
    /// The store has been read in full under the present claims.
    InitialReadDone,
    /// No update waits, so this is the time to repair.
    CaughtUp {
        /// The Kubernetes API's view, if there is one.
        desired: Option<&'a DesiredState>,
        /// How long the standby would take to load, if it copies this store.
        standby_load: Option<Duration>,
        is_carried: IsCarried<'a>,
    },
    /// Someone has just written to a table that the store does not follow.
    UntrackedWrite(&'a Writer),
    /// The programs that wrote rules at the time of the last update, whose writer is unknown.
    Suspects(&'a Writer),
    /// The answer to `Action::WatchWriter`, for a writer that has exited or sits idle.
    WriterIdle(&'a Writer),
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
    /// Whether `nfmend repair` is being carried out, which repairs in spite of a suspension.
    RepairOrdered(bool),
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
    /// A program keeps undoing repairs, and the guard has begun to back off.
    Fight {
        backend: Backend,
        owner: String,
        writer: String,
        objects: Vec<Key>,
    },
    /// Log this for the operator.
    Warn(String),
    /// Look for owners that have just started, since one may have made the last write.
    FindOwners,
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

impl Action {
    /// Says which rule applied to these objects, unless there are none.
    pub(super) fn decided<'a>(
        reason: Reason,
        keys: impl IntoIterator<Item = &'a Key>,
    ) -> Option<Self> {
        let mut keys = keys.into_iter();
        let key = keys.next()?.clone();
        Some(Self::Decided(Decision { reason, key, objects: 1 + keys.count() }))
    }
}
