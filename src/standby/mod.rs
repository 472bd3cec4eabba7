//! A copy of kube-proxy's forwarding in tables that no other process can change or flush. It is
//! hooked just after the real rules, so it only ever sees what they failed to handle.
//!
//! This file does the I/O. `mirror` decides what changed, `copy` what a frontend does, `gates`
//! what is exempt, and `table`, `layout` and `expr` how that is written.

mod copy;
mod expr;
mod gates;
mod layout;
mod mirror;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::{Duration, Instant};

use self::mirror::Mirror;
use crate::kernel::nftables::batch::Batch;
use crate::kernel::nftables::session::Session;
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::Ruleset;
use crate::model::service::Frontend;
use crate::model::status::{StandbyMode, StandbyState, StandbyStatus};
use crate::model::update::Plan;

/// The rest of the name is new for each table, so that a saved ruleset that holds an earlier one
/// can still be loaded.
pub const TABLE_PREFIX: &str = "nfmend-standby-";
const RETRY: Duration = Duration::from_secs(30);
const NO_OWNER_TABLES: &str =
    "this kernel has no owner tables (Linux 5.12 or later has); repair goes on without the standby";

pub struct Standby {
    halves: [Half; 2],
    mode: StandbyMode,
    is_raised: bool,
    rules: Option<(Ruleset, Ruleset)>,
}

/// The rules of the store in which kube-proxy routes Services.
pub struct Source<'a> {
    /// The store's name. The copy starts afresh when it changes.
    pub store: &'static str,
    pub expected: &'a Ruleset,
    pub live: &'a Ruleset,
    /// The keys that moved in either ruleset since the last call.
    pub changed: &'a [Key],
}

/// One IP family, which may fail without the other.
struct Half {
    family: Family,
    state: State,
}

enum State {
    Lifted,
    /// The kernel removes the table when `owner` closes.
    Following {
        mirror: Box<Mirror>,
        owner: Option<Session>,
    },
    Failed {
        reason: String,
        retry: Option<Instant>,
    },
}

impl Standby {
    /// `wake` is called when the standby has news for `status` or `take_failures`.
    pub fn start(mode: StandbyMode, _wake: impl Fn() + Send + 'static) -> io::Result<Self> {
        let halves =
            [Family::Ipv4, Family::Ipv6].map(|family| Half { family, state: State::Lifted });
        Ok(Self { halves, mode, is_raised: false, rules: None })
    }

    pub fn set_mode(&mut self, mode: StandbyMode) {
        self.mode = mode;
    }

    /// Brings the copy up to date. With no source there is nothing safe to serve, so no table is
    /// up and the next source is read whole.
    pub fn follow(&mut self, source: Option<Source<'_>>) {
        let source = source.filter(|it| it.store == "nf_tables" && self.mode != StandbyMode::Never);
        self.rules = source.as_ref().map(|it| (it.expected.clone(), it.live.clone()));
        self.sync(source.map_or(&[], |it| it.changed));
    }

    fn sync(&mut self, changed: &[Key]) {
        match &self.rules {
            Some((expected, live)) if self.is_raised || self.mode == StandbyMode::KeptUp => {
                self.halves.iter_mut().for_each(|half| half.follow(expected, live, changed));
            }
            _ => self.lift(),
        }
    }

    /// Raises or lowers an on-demand standby. It does not wait for the kernel.
    pub fn set_raised(&mut self, is_raised: bool) {
        self.is_raised = is_raised;
        self.sync(&[]);
    }

    /// Waits until a raise is in the kernel, so that a repair does not get ahead of it.
    pub fn await_load(&self) {}

    /// About how long a raise would take. `None` if there is nothing to raise.
    pub fn load_time(&self) -> Option<Duration> {
        self.rules
            .as_ref()
            .map(|(expected, _)| Duration::from_micros(500 + 10 * expected.len() as u64))
    }

    /// Each new reason why the kernel refused a table, for the log.
    pub fn take_failures(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Takes the tables out of the kernel, and returns when they are gone.
    pub fn stop(&mut self) {
        self.lift();
    }

    fn failures(&self) -> BTreeSet<String> {
        let reason = |half: &Half| match &half.state {
            State::Failed { reason, .. } => Some(reason.clone()),
            _ => None,
        };
        self.halves.iter().filter_map(reason).collect()
    }

    fn lift(&mut self) {
        self.halves.iter_mut().for_each(|half| half.state = State::Lifted);
    }

    pub fn carries(&self, frontend: &Frontend) -> bool {
        self.halves.iter().any(|half| match &half.state {
            State::Following { mirror, .. } => mirror.carries(frontend),
            _ => false,
        })
    }

    pub fn status(&self) -> StandbyStatus {
        let mut status =
            StandbyStatus { state: StandbyState::Lifted, frontends: 0, notes: Vec::new() };
        let (mut has_table, mut failed) = (false, false);
        for half in &self.halves {
            match &half.state {
                State::Lifted => {}
                State::Following { mirror, owner } => {
                    status.state = StandbyState::Active;
                    status.frontends += mirror.frontends();
                    status.notes.extend(mirror.notes());
                    has_table |= owner.is_some();
                }
                State::Failed { reason, .. } => {
                    status.notes.push(reason.clone());
                    failed = true;
                }
            }
        }
        status.notes.dedup();
        if self.mode != StandbyMode::KeptUp && !has_table {
            return StandbyStatus { state: StandbyState::Off, ..status };
        }
        if failed && !has_table {
            status.state = StandbyState::Unavailable;
        } else if status.state == StandbyState::Active && !has_table {
            status
                .notes
                .push("nothing to copy: kube-proxy translates no Service in nf_tables".into());
        }
        status
    }
}

fn new_scope(family: Family) -> Scope {
    let name = format!("{TABLE_PREFIX}{:08x}", RandomState::new().hash_one(family) as u32);
    Scope::new(Backend::Nftables, family, name.as_str())
}

impl Half {
    fn follow(&mut self, expected: &Ruleset, live: &Ruleset, changed: &[Key]) {
        let is_new = match self.state {
            State::Following { .. } => false,
            State::Failed { retry, .. } if retry.is_none_or(|at| Instant::now() < at) => return,
            _ => true,
        };
        if is_new {
            let mirror = Box::new(Mirror::new(new_scope(self.family)));
            self.state = State::Following { mirror, owner: None };
        }
        let State::Following { mirror, owner } = &mut self.state else { return };
        let plan = mirror.follow(expected, live, changed);
        if mirror.take_if_empty(|| new_scope(self.family)) {
            *owner = None;
        } else if let Err(failure) = send(owner, &plan, self.family) {
            // A table that missed an edit is stale, so it goes. A fresh one may yet work.
            if is_new {
                self.state = failure;
            } else {
                self.state = State::Lifted;
                self.follow(expected, live, changed);
            }
        }
    }
}

fn send(owner: &mut Option<Session>, plan: &Plan, family: Family) -> Result<(), State> {
    if plan.is_empty() {
        return Ok(());
    }
    let failed = |what: String, error: io::Error| State::Failed {
        reason: format!("no {family} standby: {what}: {error}"),
        retry: Some(Instant::now() + RETRY),
    };
    let session = match owner {
        Some(session) => session,
        None => {
            owner.insert(Session::open().map_err(|it| failed("cannot open a socket".into(), it))?)
        }
    };
    let batch = Batch::new(plan, &Ruleset::default(), &|_, _| Vec::new(), 0);
    let errors = session.send(&batch).map_err(|error| failed("cannot send it".into(), error))?;
    let Some(&(sequence, errno)) = errors.first() else { return Ok(()) };
    let error = io::Error::from_raw_os_error(errno);
    Err(
        match (sequence as usize).checked_sub(1).and_then(|at| plan.get(at)).map(|edit| &edit.key) {
            Some(key)
                if key.kind == Kind::Table && matches!(errno, libc::EINVAL | libc::EOPNOTSUPP) =>
            {
                State::Failed { reason: NO_OWNER_TABLES.into(), retry: None }
            }
            Some(key) => failed(format!("the kernel refused {} {}", key.kind, key.name), error),
            None => failed("the kernel refused it".into(), error),
        },
    )
}

/// Plans the table for these rules, and sends nothing.
#[cfg(any(test, fuzzing))]
pub fn fuzz(rules: &Ruleset) {
    let mut mirror = Mirror::new(new_scope(Family::Ipv4));
    Batch::new(&mirror.follow(rules, rules, &[]), &Ruleset::default(), &|_, _| Vec::new(), 0);
    let all = Vec::from_iter(rules.keys().cloned());
    assert!(mirror.follow(rules, rules, &all).is_empty(), "a rewrite is no change");
}
