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
use crate::model::status::{StandbyState, StandbyStatus};
use crate::model::update::Plan;

/// The rest of the name is new for each table, so that a saved ruleset that holds an earlier one
/// can still be loaded.
pub const TABLE_PREFIX: &str = "nfmend-standby-";
const RETRY: Duration = Duration::from_secs(30);
const NO_OWNER_TABLES: &str =
    "this kernel has no owner tables (Linux 5.12 or later has); repair goes on without the standby";

pub struct Standby {
    halves: [Half; 2],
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
    pub fn new() -> Self {
        Self {
            halves: [Family::Ipv4, Family::Ipv6]
                .map(|family| Half { family, state: State::Lifted }),
        }
    }

    /// `changed` holds the keys that moved in either ruleset since the last call. Returns each
    /// reason for failure that is new, for the log.
    pub fn follow(&mut self, expected: &Ruleset, live: &Ruleset, changed: &[Key]) -> Vec<String> {
        let known = self.failures();
        self.halves.iter_mut().for_each(|half| half.follow(expected, live, changed));
        self.failures().into_iter().filter(|reason| !known.contains(reason)).collect()
    }

    fn failures(&self) -> BTreeSet<String> {
        let reason = |half: &Half| match &half.state {
            State::Failed { reason, .. } => Some(reason.clone()),
            _ => None,
        };
        self.halves.iter().filter_map(reason).collect()
    }

    pub fn lift(&mut self) {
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
