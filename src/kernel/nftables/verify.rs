//! Checks on another thread that events have added up to what the kernel holds.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};

use rustix::event::{EventfdFlags, eventfd};

use super::dump;
use super::interest::Interest;
use super::volatile::Selection;
use crate::model::HashSet;
use crate::model::key::Key;
use crate::model::object::{self, Ruleset, Version};
use crate::model::volatile::VolatileSets;

/// How the kernel at `generation` differed from the ruleset that the check began with.
struct Differences {
    generation: u32,
    changes: Vec<(Key, Version)>,
    volatile: VolatileSets,
}

enum State {
    Idle,
    Requested,
    Running(Receiver<io::Result<Differences>>),
    /// It waits for updates to reach the generation that was read.
    Finished(Differences),
}

/// Runs one check at a time.
pub struct Verifier {
    /// An eventfd that is readable once a check has ended.
    wakeup: Arc<OwnedFd>,
    state: State,
    /// The objects that updates have changed since the check began.
    updated: HashSet<Key>,
}

impl Verifier {
    pub fn new() -> io::Result<Self> {
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self { wakeup, state: State::Idle, updated: HashSet::default() })
    }

    pub fn is_busy(&self) -> bool {
        !matches!(self.state, State::Idle)
    }

    /// Asks for a check, unless one is under way.
    pub fn request(&mut self) {
        if !self.is_busy() {
            self.state = State::Requested;
        }
    }

    /// Replaces a check that is under way, because it reads the wrong tables.
    pub fn start_over(&mut self) {
        if self.is_busy() {
            self.cancel();
            self.request();
        }
    }

    /// Drops the check, when another full read has done its job.
    pub fn cancel(&mut self) {
        (self.state, self.updated) = (State::Idle, HashSet::default());
    }

    pub fn start_if_requested(
        &mut self,
        live: &Ruleset,
        interest: &Interest,
        selection: &Selection,
    ) -> io::Result<()> {
        if !matches!(self.state, State::Requested) {
            return Ok(());
        }
        let (live, interest, wakeup) = (live.clone(), interest.clone(), self.wakeup.clone());
        let selection = selection.clone();
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().name("verify".into()).spawn(move || {
            if sender.send(compare(&live, &interest, &selection)).is_ok() {
                // It fails only when the counter is full, and so readable.
                let _ = rustix::io::write(&wakeup, &1u64.to_ne_bytes());
            }
        })?;
        self.state = State::Running(receiver);
        Ok(())
    }

    pub fn note_update(&mut self, changes: &[(Key, Version)]) {
        if matches!(self.state, State::Running(_) | State::Finished(_)) {
            self.updated.extend(changes.iter().map(|(key, _)| key.clone()));
        }
    }

    /// The generation that a finished check read. One that failed is asked for again.
    pub fn poll(&mut self) -> io::Result<Option<u32>> {
        // It fails when the counter is zero already.
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        if let State::Running(receiver) = &self.state {
            let result = match receiver.try_recv() {
                Ok(result) => result,
                Err(TryRecvError::Empty) => return Ok(None),
                Err(TryRecvError::Disconnected) => Err(io::Error::other("the full read crashed")),
            };
            self.state = State::Finished(result.inspect_err(|_| self.start_over())?);
        }
        Ok(match &self.state {
            State::Finished(differences) => Some(differences.generation),
            _ => None,
        })
    }

    /// The differences that no commit explains, and what the volatile sets that no commit touched
    /// held. Updates must have reached their generation.
    pub fn conclude(&mut self) -> (Vec<(Key, Version)>, VolatileSets) {
        let updated = std::mem::take(&mut self.updated);
        let State::Finished(mut found) = std::mem::replace(&mut self.state, State::Idle) else {
            return Default::default();
        };
        found.changes.retain(|(key, _)| !updated.contains(key));
        found.volatile.retain(|key, _| !updated.contains(key));
        (found.changes, found.volatile)
    }
}

impl AsFd for Verifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

fn compare(live: &Ruleset, interest: &Interest, selection: &Selection) -> io::Result<Differences> {
    let first = dump::snapshot(live, interest)?;
    let mut changes = object::changes(live, &first.rules);
    // Events are seldom wrong, and a read beside a failing transaction can be.
    if !changes.is_empty() {
        let second = dump::snapshot(&first.rules, interest)?;
        changes.retain(|(key, version)| second.rules.get(key) == version.as_ref());
    }
    Ok(Differences {
        generation: first.generation,
        changes,
        volatile: selection.read(&first.rules)?,
    })
}
