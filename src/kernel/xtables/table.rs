//! Keeps up with one legacy table, which sends no events.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::codec::{self, Info, Table};
use super::socket::{Snapshot, TableSocket};
use crate::kernel::polled::pace::Pace;
use crate::model::HashSet;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Ruleset, Version};

/// Reading a table that looks unchanged may take one part in this many of a core.
const IDLE_SHARE: u32 = 3000;

pub struct Watched {
    pub scope: Scope,
    pub socket: TableSocket,
    /// The table's shape and the digest of its rules, as last reported.
    pub seen: Option<(Info, u64)>,
    /// The read that found a change, until a writer may have come by. It spares the repair another.
    pub latest: Option<Snapshot>,
    pub pace: Pace,
    /// A writer has come by since the last read.
    pub owed: bool,
    /// The last moment at which the table had the shape in `seen`.
    pub same_shape_at: Instant,
    /// Tools that ran up to the last read, and whether they have all ended without another write.
    /// One that is still exiting during a read would otherwise be a suspect for the next change.
    pub heard: (Vec<u32>, bool),
}

impl Watched {
    pub fn open(scope: Scope, absent_at: Instant) -> io::Result<Self> {
        Ok(Self {
            socket: TableSocket::open(&scope)?,
            scope,
            seen: None,
            latest: None,
            pace: Pace::new(IDLE_SHARE, absent_at),
            owed: false,
            same_shape_at: absent_at,
            heard: Default::default(),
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

    /// Reads the whole table, and returns how it differs from `live`.
    pub fn read(&mut self, live: &Ruleset) -> io::Result<Vec<(Key, Version)>> {
        let reading = Pace::start();
        let snapshot = self.socket.read()?;
        let seen = Some((snapshot.info, codec::digest(snapshot.blob())));
        let cost = reading.cost();
        let changes =
            if seen == self.seen { Vec::new() } else { changes(&self.scope, &snapshot, live)? };
        self.pace.record(reading.at, cost);
        (self.seen, self.owed, self.same_shape_at) = (seen, false, reading.at);
        self.latest = (!changes.is_empty()).then_some(snapshot);
        Ok(changes)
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

pub fn changes(
    scope: &Scope,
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
        if !known.is_some_and(|known| Arc::ptr_eq(known, &object)) {
            changes.push((key, Some(object)));
        }
    }
    let names: HashSet<_> = table.chains.iter().map(|chain| chain.name).collect();
    let chains = live.keys().filter(|key| key.kind == Kind::Chain && key.scope == *scope);
    let gone = chains.filter(|key| !names.contains(key.name.as_bytes()));
    changes.extend(gone.map(|key| (key.clone(), None)));
    Ok(changes)
}
