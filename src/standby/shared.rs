//! What passes between the guard loop and the standby's thread.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::kernel::conntrack::Released;
use crate::model::key::{Backend, Family};
use crate::model::object::Ruleset;
use crate::model::service::Frontend;
use crate::model::status::{StandbyMode, StandbyStatus};

/// The rules of one store, whole.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub store: &'static str,
    pub expected: Ruleset,
    pub live: Ruleset,
    /// The NAT tables that no store follows.
    pub untracked: Ruleset,
}

impl Snapshot {
    pub fn is_legacy(&self) -> bool {
        self.store == Backend::IptablesLegacy.label()
    }

    pub fn is_clone_of(&self, other: &Self) -> bool {
        self.expected.is_clone_of(&other.expected) && self.live.is_clone_of(&other.live)
    }
}

/// What the loop wants. A later wish overwrites an earlier one.
pub struct Request {
    pub mode: StandbyMode,
    pub is_raised: bool,
    pub is_stopping: bool,
    /// What was copied from earlier rules is to be forgotten.
    pub starts_afresh: bool,
    /// `None` while there is nothing safe to serve.
    pub rules: Option<Snapshot>,
    pub foreign_write: Option<ForeignWrite>,
}

/// Another program's commits to standby tables.
#[derive(Clone, Copy)]
pub struct ForeignWrite {
    /// When the first was seen.
    pub since: Instant,
    /// The generation that the last one made, unless none was seen.
    pub seen: Option<u32>,
    /// Events were lost up to this generation, which may have hidden some.
    pub unseen: Option<u32>,
}

/// One stay of the tables in the kernel, and what they carried.
#[derive(Clone, Debug)]
pub struct Coverage {
    pub since: Instant,
    pub until: Option<Instant>,
    /// They were a copy of legacy iptables, not of nf_tables.
    pub is_legacy: bool,
    /// The families whose table served every client as kube-proxy does, or that have no Service.
    pub families: Vec<Family>,
    pub left_out: BTreeSet<Frontend>,
    /// The families in which they also held all other owners' rules of iptables' `nat` table.
    pub with_other_owners: Vec<Family>,
}

/// What the loop asks of the standby's thread, and what that answers.
pub struct State {
    pub request: Request,
    /// The number of the last request, and of the last that the thread has carried out.
    pub requested: u64,
    pub done: u64,
    /// The raise that may be in flight, and how long it is worth waiting for.
    pub raise: Option<(u64, Instant)>,
    pub status: StandbyStatus,
    pub load_time: Option<Duration>,
    pub failures: BTreeSet<String>,
    /// The latest stays, oldest first.
    pub history: VecDeque<Coverage>,
}

pub struct Shared {
    pub state: Mutex<State>,
    /// Signalled when `requested` or `done` rises.
    pub progress: Condvar,
    /// The flows released at the last raise that no incident has counted. Locked meanwhile.
    pub released: Mutex<Released>,
}

/// A panic on the other thread is already logged, and leaves these values whole.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    /// Changes the request and wakes the thread. Returns the request's number.
    pub fn ask(&self, change: impl FnOnce(&mut Request)) -> u64 {
        let mut state = lock(&self.state);
        change(&mut state.request);
        state.requested += 1;
        let number = state.requested;
        drop(state);
        self.progress.notify_all();
        number
    }

    /// Locks the state once `is_ready` holds, or at `deadline`.
    pub fn wait(
        &self,
        deadline: Option<Instant>,
        is_ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let timeout =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let waited =
            self.progress.wait_timeout_while(lock(&self.state), timeout, |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Waits until a request has been carried out, or for `deadline`.
    pub fn await_request(&self, number: u64, deadline: Instant) {
        drop(self.wait(Some(deadline), |state| state.done >= number));
    }

    pub fn await_raise(&self) {
        let raise = lock(&self.state).raise;
        if let Some((number, deadline)) = raise {
            self.await_request(number, deadline);
        }
    }
}
