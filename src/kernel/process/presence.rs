//! Which of the living processes are an owner's writers.

use std::time::{Duration, Instant};

use super::table::{Entry, Table};
use crate::model::HashMap;
use crate::model::owner::{Owner, Presence};

/// How long a new process may go uncounted while its command line is being read.
const READING_TIME: Duration = Duration::from_secs(1);
const MAX_OWNERS: usize = 256;

/// The last answers, which stand while the table is being rebuilt.
#[derive(Default)]
pub struct LivenessCache(HashMap<String, (u32, Instant)>);

/// What the table says of one owner's writers, before `/proc` is asked about them.
pub struct Candidates<'a> {
    /// Each process with its start, once for each writer that it runs as.
    running: Vec<(u32, Instant, &'a str)>,
    /// The table cannot tell yet whether the process of the last answer still runs.
    is_last_unsettled: bool,
}

impl LivenessCache {
    /// Does no I/O, since the table is locked meanwhile.
    pub fn candidates<'a>(&self, owner: &'a Owner, table: &Table, now: Instant) -> Candidates<'a> {
        let mut running = Vec::new();
        for writer in &owner.writers {
            let name = writer.rsplit('/').next().unwrap_or_default();
            let entries =
                table.living().filter(|it| runs(it, writer, name) && is_resident(it, now));
            running.extend(entries.map(|entry| (entry.image.who.pid, entry.started, &**writer)));
        }
        let last = self.0.get(&owner.name);
        Candidates { running, is_last_unsettled: last.is_some_and(|it| is_unsettled(table, it.0)) }
    }

    /// `is_here` says whether a process lives in this network namespace, and `counts` whether one
    /// that runs as one of the owner's writers does that owner's work.
    pub fn call(
        &mut self,
        owner: &Owner,
        candidates: Candidates<'_>,
        is_here: impl Fn(u32) -> bool,
        mut counts: impl FnMut(u32, &str) -> bool,
    ) -> Presence {
        let last = self.0.get(&owner.name).copied();
        let youngest = (candidates.running.into_iter())
            .filter(|&(pid, _, writer)| is_here(pid) && counts(pid, writer))
            .map(|(pid, started, _)| (pid, started))
            // A fork has its parent's start, and must not take its place.
            .max_by_key(|&(pid, started)| (started, last.is_some_and(|last| last.0 == pid)));
        let found = match (youngest, last) {
            // A new listing gives the same process a slightly different start.
            (Some((pid, started)), Some(last))
                if pid == last.0 && started < last.1 + READING_TIME =>
            {
                Some(last)
            }
            (None, Some((pid, _))) if candidates.is_last_unsettled && is_here(pid) => last,
            _ => youngest,
        };
        if found != last {
            self.0.remove(&owner.name);
            if self.0.len() >= MAX_OWNERS {
                self.0.clear();
            }
            self.0.extend(found.map(|found| (owner.name.clone(), found)));
        }
        found.map_or(Presence::Gone, |(_, since)| Presence::Running { since })
    }
}

fn is_resident(entry: &Entry, now: Instant) -> bool {
    match entry.image.who.details.get() {
        Some(details) => !details.is_oneshot,
        None => entry.started + READING_TIME < now,
    }
}

fn is_unsettled(table: &Table, pid: u32) -> bool {
    let unread = |entry: &Entry| entry.ended.is_none() && entry.image.who.details.get().is_none();
    !table.is_complete() || table.get(pid).is_some_and(unread)
}

/// Rules most processes out before making a copy to ask.
fn runs(entry: &Entry, writer: &str, file_name: &str) -> bool {
    let who = &entry.image.who;
    let exe = who.details.get().and_then(|details| details.exe.as_deref());
    let named = file_name.starts_with(&*who.name);
    (named || exe.is_some_and(|exe| exe.ends_with(writer))) && who.process().is(writer)
}
