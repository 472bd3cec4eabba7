//! A copy of kube-proxy's forwarding in native tables, which no `iptables` command touches. It is
//! hooked just after the real rules, so it only ever sees what they failed to handle.
//!
//! This file is the guard loop's handle, and `worker` the thread behind it. `mirror` decides what
//! changed, `copy` what a frontend does, `hook_rules` and `chain_copy` what the rules around kube-proxy's
//! do, `table`, `layout` and `expr` how
//! that is written, and `loader` sends it, with a `lease`. `carried` says whether a repair can wait,
//! `outage` what the tables did for an incident, and `pinned` cleans up after them.

mod carried;
mod chain_copy;
mod copy;
mod expr;
mod hook_rules;
mod layout;
mod lease;
mod loader;
mod mirror;
pub mod outage;
mod pinned;
mod shared;
mod table;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::mem::take;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use self::carried::Loss;
use self::shared::{Coverage, ForeignWrite, Request, Shared, Snapshot, State, lock};
use crate::kernel::conntrack::Released;
pub use crate::kernel::nftables::STANDBY_TABLE_PREFIX as TABLE_PREFIX;
use crate::kernel::nftables::session::Session;
use crate::kernel::xtables::LegacyDecoder;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::Ruleset;
use crate::model::status::{StandbyMode, StandbyState, StandbyStatus};
use crate::rules::NftDecoder;
use crate::rules::dialect::Dialect;
use crate::wire::nftables::commit::{Commit, UNSEEN_PORT};

/// How long the loop waits for the kernel, beyond the time that a load should take.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// How long the loop leaves its core to the standby's thread at a raise.
const HEAD_START: Duration = Duration::from_millis(1);

/// The guard loop's side of the standby.
pub struct Standby {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    mode: StandbyMode,
    is_raised: bool,
    /// What the thread was last given.
    rules: Option<Snapshot>,
    /// The port of the thread's socket, by which its own commits are known.
    port: u32,
    next_lease_check: Instant,
    /// The NAT tables that no store follows.
    untracked: Ruleset,
}

/// The rules of the store in which kube-proxy routes Services.
pub struct Source<'a> {
    /// The store's name. The copy starts afresh when it changes.
    pub store: &'static str,
    pub expected: &'a Ruleset,
    pub live: &'a Ruleset,
}

/// What the standby has done lately, for a thread that writes incidents up.
pub struct History(Arc<Shared>);

fn dialect(is_legacy: bool) -> &'static dyn Dialect {
    if is_legacy { &LegacyDecoder } else { &NftDecoder }
}

impl Standby {
    /// `wake` is called when the standby has news for `status` or `take_failures`.
    pub fn start(mode: StandbyMode, wake: impl Fn() + Send + 'static) -> io::Result<Self> {
        let state =
            if mode == StandbyMode::KeptUp { StandbyState::Lifted } else { StandbyState::Off };
        let (failures, history) = Default::default();
        let state = Mutex::new(State {
            request: Request {
                mode,
                is_raised: false,
                is_stopping: false,
                starts_afresh: false,
                rules: None,
                foreign_write: None,
            },
            requested: 0,
            done: 0,
            raise: None,
            status: StandbyStatus { state, frontends: 0, notes: Vec::new() },
            load_time: None,
            failures,
            history,
        });
        let shared =
            Arc::new(Shared { state, progress: Condvar::new(), released: Mutex::default() });
        let (theirs, session) = (shared.clone(), Session::open()?);
        let port = session.port();
        let thread = thread::Builder::new()
            .name("standby".into())
            .spawn(move || worker::run(&theirs, session, wake))?;
        Ok(Self {
            shared,
            thread: Some(thread),
            mode,
            is_raised: false,
            rules: None,
            port,
            next_lease_check: Instant::now(),
            untracked: Ruleset::default(),
        })
    }

    pub fn set_mode(&mut self, mode: StandbyMode) {
        if std::mem::replace(&mut self.mode, mode) != mode {
            self.shared.ask(|request| request.mode = mode);
        }
        if mode == StandbyMode::Never {
            self.follow(None);
        }
    }

    /// Brings the copy up to date. With no source there is nothing safe to serve, so no table is
    /// up once this returns, and the next source is read whole.
    pub fn follow(&mut self, source: Option<Source<'_>>) {
        let source = if self.mode == StandbyMode::Never { None } else { source };
        let Some(Source { store, expected, live }) = source else {
            if self.rules.take().is_some() {
                let number = self.hand_over(true);
                if self.is_raised || self.status().state == StandbyState::Active {
                    self.shared.await_request(number, Instant::now() + MAX_WAIT);
                }
            }
            return;
        };
        let (expected, live, untracked) = (expected.clone(), live.clone(), self.untracked.clone());
        let rules = Snapshot { store, expected, live, untracked };
        let earlier = self.rules.replace(rules.clone()).filter(|it| it.store == store);
        let Some(earlier) = earlier else {
            let number = self.hand_over(true);
            if self.is_raised || self.mode == StandbyMode::KeptUp {
                self.expect_raise(number);
            }
            return;
        };
        if !rules.is_clone_of(&earlier) || Instant::now() >= self.next_lease_check {
            self.next_lease_check = Instant::now() + lease::CHECK_INTERVAL;
            self.hand_over(false);
        }
    }

    /// Takes the tables that no store follows, whose redirects the standby must not bypass.
    pub fn follow_untracked(&mut self, tables: &Ruleset) {
        let mut nat_tables = HashSet::default();
        for (key, chain) in tables.base_chains() {
            nat_tables.extend(NftDecoder.entry(key, chain).filter(|it| it.nat).map(|_| &key.scope));
        }
        self.untracked = tables.clone();
        self.untracked.retain(|key, _| key.kind == Kind::Chain && nat_tables.contains(&key.scope));
        if let Some(rules) = &mut self.rules {
            rules.untracked = self.untracked.clone();
            self.hand_over(false);
        }
    }

    /// Takes commits to standby tables, oldest first. After another program's, the tables are made
    /// again, and old copies are deleted.
    pub fn note_commits(&self, commits: &[Commit]) {
        let mut foreign = commits.iter().filter(|commit| commit.port != self.port).peekable();
        if foreign.peek().is_none() {
            return;
        }
        let number = self.shared.ask(|request| {
            let first = ForeignWrite { since: Instant::now(), seen: None, unseen: None };
            let write = request.foreign_write.get_or_insert(first);
            for commit in foreign {
                let last =
                    if commit.port == UNSEEN_PORT { &mut write.unseen } else { &mut write.seen };
                *last = Some(commit.generation);
            }
        });
        if self.mode != StandbyMode::KeptUp && self.status().state == StandbyState::Active {
            self.expect_raise(number);
        }
    }

    /// Whether the tables that are up do the work of all that one store has lost, so that its
    /// repair can wait. `lost` are all its drifted objects. If unsure, they do not.
    pub fn carries<'a>(
        &self,
        lost: impl IntoIterator<Item = &'a Key>,
        expected: &Ruleset,
        live: &Ruleset,
    ) -> bool {
        let stay = lock(&self.shared.state).history.back().cloned();
        let coverage = stay.filter(|stay| stay.until.is_none() && self.rules.is_some());
        coverage
            .is_some_and(|coverage| Loss { expected, live, coverage: &coverage }.is_carried(lost))
    }

    /// Returns the request's number.
    fn hand_over(&self, starts_afresh: bool) -> u64 {
        self.shared.ask(|request| {
            request.starts_afresh |= starts_afresh;
            request.rules.clone_from(&self.rules);
        })
    }

    fn expect_raise(&self, number: u64) {
        let mut state = lock(&self.shared.state);
        let patience = MAX_WAIT + 2 * state.load_time.unwrap_or_default();
        state.raise = Some((number, Instant::now() + patience));
    }

    /// Raises or lowers an on-demand standby. It does not wait for the kernel.
    pub fn set_raised(&mut self, is_raised: bool) {
        if std::mem::replace(&mut self.is_raised, is_raised) == is_raised {
            return;
        }
        let number = self.shared.ask(|request| request.is_raised = is_raised);
        if is_raised && self.mode != StandbyMode::KeptUp && self.rules.is_some() {
            self.expect_raise(number);
            // The batch must be waiting for the kernel's lock before the tool that did the damage
            // exits, and that tool and this thread may hold the only two cores.
            self.shared.await_request(number, Instant::now() + HEAD_START);
        }
    }

    /// Waits until a raise is in the kernel, so that a repair does not get ahead of it. A repair
    /// of legacy iptables takes another lock, so the two can run side by side.
    pub fn await_load(&self) {
        if !self.rules.as_ref().is_some_and(Snapshot::is_legacy) {
            self.shared.await_raise();
        }
    }

    /// About how long a raise would take. `None` if there is nothing to raise.
    pub fn load_time(&self) -> Option<Duration> {
        self.rules.as_ref().and(lock(&self.shared.state).load_time)
    }

    /// Each new reason why the kernel refused a table, for the log.
    pub fn take_failures(&mut self) -> Vec<String> {
        take(&mut lock(&self.shared.state).failures).into_iter().collect()
    }

    pub fn status(&self) -> StandbyStatus {
        lock(&self.shared.state).status.clone()
    }

    pub fn history(&self) -> History {
        History(self.shared.clone())
    }

    /// Takes the tables out of the kernel, and returns when they are gone.
    pub fn stop(&mut self) {
        self.shared.ask(|request| request.is_stopping = true);
        // The panic hook has already logged whatever ended the thread early.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.stop();
    }
}

impl History {
    /// The tables that were up at `end`, or that are up now, once any raise in flight is over.
    fn at(&self, end: Option<Instant>) -> Option<Coverage> {
        self.0.await_raise();
        let end = end.unwrap_or_else(Instant::now);
        let state = lock(&self.0.state);
        let mut stays = state.history.iter();
        stays.find(|stay| stay.since < end && stay.until.is_none_or(|until| end <= until)).cloned()
    }

    /// Each frontend's stuck flows that the last raise released. Only the first caller is told.
    pub fn take_released(&self) -> Released {
        take(&mut lock(&self.0.released))
    }
}

/// Plans the table for these rules, and sends nothing.
#[cfg(any(test, fuzzing))]
pub fn fuzz(rules: &Ruleset) {
    let family = crate::model::key::Family::Ipv4;
    let (mut mirror, scope) = (mirror::Mirror::new(family), loader::new_scope(family));
    mirror.follow(&NftDecoder, rules, rules, &[], true);
    loader::encode(&mirror.table.creation(&scope, table::Stage::Both));
    mirror.table.settle();
    mirror.follow(&NftDecoder, rules, rules, &Vec::from_iter(rules.keys().cloned()), true);
    assert!(!mirror.table.settle(), "a rewrite is no change");
}
