//! Keeps up with one legacy table, which sends no events.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blame::Backlog;
use super::command::Command;
use super::socket::{Snapshot, TableSocket};
use crate::kernel::polled::pace::Pace;
use crate::kernel::process::tool::Tool;
use crate::kernel::process::{ProcessTracker, Run};
use crate::kernel::references;
use crate::model::HashSet;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Ruleset, Version, items_of};
use crate::wire::xtables::codec;
use crate::wire::xtables::codec::{Info, Table};

/// Reading a table that looks unchanged may take one part in this many of a core.
const IDLE_SHARE: u32 = 3000;

/// One legacy table, and what its last read found.
pub struct Watched {
    pub scope: Scope,
    pub socket: TableSocket,
    /// The table's shape and the digest of its rules, as last reported.
    pub seen: Option<(Info, u64)>,
    /// The read that found a change, until a writer may have come by. It spares the repair another.
    pub latest: Option<Snapshot>,
    pub pace: Pace,
    /// A writer has come by since the last read.
    pub is_dirty: bool,
    /// The last moment at which the table had the shape in `seen`.
    pub same_shape_at: Instant,
    /// The last look that found no sign of a write since the last read.
    pub quiet_at: Instant,
    /// `Lock::finished` as of the last read.
    pub finished: u64,
    pub backlog: Backlog,
}

impl Watched {
    pub fn open(scope: Scope, absent_at: Instant) -> io::Result<Self> {
        Ok(Self {
            socket: TableSocket::open(&scope)?,
            scope,
            seen: None,
            latest: None,
            pace: Pace::new(IDLE_SHARE, absent_at),
            is_dirty: false,
            same_shape_at: absent_at,
            quiet_at: absent_at,
            finished: 0,
            backlog: Backlog::default(),
        })
    }

    /// The cheap check, which misses edits of equal size.
    pub fn has_new_shape(&self) -> io::Result<bool> {
        Ok(Some(self.socket.info()?) != self.seen.map(|(info, _)| info))
    }

    /// Whether reading it would hold up the repair of another table.
    pub fn is_large(&self) -> bool {
        self.pace.cost() > Duration::from_millis(2)
    }

    /// Reads the whole table, and returns it if it has changed.
    pub fn read(&mut self) -> io::Result<Option<Snapshot>> {
        let reading = Pace::start();
        let snapshot = self.socket.read()?;
        let seen = Some((snapshot.info, codec::digest(snapshot.blob())));
        self.pace.record(reading.at, reading.cost());
        (self.is_dirty, self.same_shape_at) = (false, reading.at);
        Ok((seen != std::mem::replace(&mut self.seen, seen)).then_some(snapshot))
    }

    /// The runs of iptables that may have written to it since the read at `read_at`.
    pub fn runs_since(&self, processes: &ProcessTracker, read_at: Instant) -> Vec<Run> {
        let runs = processes.runs_since(read_at, &|process| Tool::Iptables.may_write(process));
        let mut runs = runs.unwrap_or_default();
        runs.retain(|run| {
            // One that was only exiting during that read is no candidate for ever after.
            let left_quietly =
                run.started < read_at && run.ended.is_some_and(|ended| ended < self.quiet_at);
            !left_quietly && Command::of(&run.writer_process.tool).may_write(&self.scope)
        });
        runs
    }

    /// The table, if it is still as last reported.
    pub fn unchanged(&mut self) -> io::Result<Option<Snapshot>> {
        if let Some(latest) = self.latest.take() {
            return Ok((!self.has_new_shape()?).then_some(latest));
        }
        let snapshot = self.socket.read()?;
        let seen = Some((snapshot.info, codec::digest(snapshot.blob())));
        Ok((seen == self.seen).then_some(snapshot))
    }
}

/// What turns `live` into a snapshot that was just read through `socket`.
pub fn changes(
    scope: &Scope,
    socket: &TableSocket,
    snapshot: &Snapshot,
    live: &Ruleset,
) -> io::Result<Vec<(Key, Version)>> {
    let unreadable = || {
        let table = scope.table_key();
        io::Error::other(format!("legacy {table} has a layout that iptables would not write"))
    };
    let table =
        Table::parse(scope.family, &snapshot.info, snapshot.blob()).ok_or_else(unreadable)?;
    let mut changes = Vec::new();
    if !live.contains_key(&scope.table_key()) {
        changes.push((scope.table_key(), Some(Arc::default())));
    }
    for chain in &table.chains {
        let key = scope.key(Kind::Chain, chain.name);
        let known = live.get(&key);
        let object = table.object(chain, known).ok_or_else(unreadable)?;
        let named = references::with_names(&key, &object, items_of(known), |_| {
            socket.info().is_ok_and(|info| info == snapshot.info)
        })?;
        let object = named.map_or(object, Arc::new);
        if known != Some(&object) {
            changes.push((key, Some(object)));
        }
    }
    let names: HashSet<_> = table.chains.iter().map(|chain| chain.name).collect();
    let chains = live.keys().filter(|key| key.kind == Kind::Chain && key.scope == *scope);
    let gone = chains.filter(|key| !names.contains(key.name.as_bytes()));
    changes.extend(gone.map(|key| (key.clone(), None)));
    Ok(changes)
}
