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

impl LivenessCache {
    /// `is_here` says whether a process lives in this network namespace, and `counts` whether one
    /// that runs as one of the owner's writers does that owner's work.
    pub fn call(
        &mut self,
        owner: &Owner,
        table: &Table,
        now: Instant,
        is_here: impl Fn(u32) -> bool,
        mut counts: impl FnMut(u32, &str) -> bool,
    ) -> Presence {
        let last = self.0.get(&owner.name).copied();
        let is_resident = |entry: &Entry| match entry.image.who.details.get() {
            Some(details) => !details.is_oneshot,
            None => entry.started + READING_TIME < now,
        };
        let youngest = table
            .living()
            .filter(|entry| owner.writers.iter().any(|writer| runs(entry, writer)))
            .filter(|entry| is_resident(entry) && is_here(entry.image.who.pid))
            .filter(|entry| {
                let pid = entry.image.who.pid;
                owner.writers.iter().any(|writer| runs(entry, writer) && counts(pid, writer))
            })
            .map(|entry| (entry.image.who.pid, entry.started))
            // A fork has its parent's start, and must not take its place.
            .max_by_key(|&(pid, started)| (started, last.is_some_and(|last| last.0 == pid)));
        let found = match (youngest, last) {
            // A new listing gives the same process a slightly different start.
            (Some((pid, started)), Some(last))
                if pid == last.0 && started < last.1 + READING_TIME =>
            {
                Some(last)
            }
            (None, Some((pid, _))) if is_unsettled(table, pid) && is_here(pid) => last,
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

fn is_unsettled(table: &Table, pid: u32) -> bool {
    let unread = |entry: &Entry| entry.ended.is_none() && entry.image.who.details.get().is_none();
    !table.is_complete() || table.get(pid).is_some_and(unread)
}

/// Rules most processes out before making a copy to ask.
fn runs(entry: &Entry, writer: &str) -> bool {
    let who = &entry.image.who;
    let exe = who.details.get().and_then(|details| details.exe.as_deref());
    let named = writer.rsplit('/').next().is_some_and(|base| base.starts_with(&*who.name));
    (named || exe.is_some_and(|exe| exe.ends_with(writer))) && who.process().is(writer)
}
