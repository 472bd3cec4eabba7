//! The latest commits to tables that are not followed. A firewall script that writes there is
//! still at work, and the tracer must read those tables again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::model::HashMap;
use crate::model::key::Scope;
use crate::wire::nftables::commit::{Commit, UNSEEN_PORT};

const MAX_WRITERS: usize = 8;
const MAX_TABLES: usize = 64;
const MAX_AGE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Untracked {
    /// One commit for each of the last few writing threads.
    commits: VecDeque<(Instant, Commit)>,
    /// The last commit to each table.
    tables: HashMap<Scope, Commit>,
    /// The last commit to a standby table from each of the last few sockets.
    standby: Vec<Commit>,
}

impl Untracked {
    pub fn note(&mut self, commit: Commit) {
        self.commits.retain(|(_, earlier)| earlier.thread != commit.thread);
        if self.commits.len() == MAX_WRITERS {
            self.commits.pop_front();
        }
        self.commits.push_back((Instant::now(), commit));
    }

    /// The recent commits since the last call, oldest first.
    pub fn take(&mut self) -> Vec<Commit> {
        self.commits.drain(..).filter(|(at, _)| at.elapsed() < MAX_AGE).map(|(_, it)| it).collect()
    }

    pub fn note_tables(&mut self, tables: &[Scope], commit: &Commit) {
        for scope in tables {
            if self.tables.len() < MAX_TABLES || self.tables.contains_key(scope) {
                self.tables.insert(scope.clone(), commit.clone());
            }
        }
    }

    pub fn note_standby(&mut self, commit: &Commit) {
        self.standby.retain(|earlier| earlier.port != commit.port);
        if self.standby.len() == MAX_WRITERS {
            self.standby.remove(0);
        }
        self.standby.push(commit.clone());
    }

    /// Commits up to `generation` went unseen, and any of them may have written to the standby.
    pub fn note_gap(&mut self, generation: u32) {
        self.note_standby(&Commit { generation, port: UNSEEN_PORT, thread: None, name: None });
    }

    /// The commits to standby tables since the last call, oldest first.
    pub fn take_standby(&mut self) -> Vec<Commit> {
        std::mem::take(&mut self.standby)
    }

    /// The tables that were written since the last call.
    pub fn take_tables(&mut self) -> HashMap<Scope, Commit> {
        std::mem::take(&mut self.tables)
    }
}
