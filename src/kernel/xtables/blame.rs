//! Names the writers of what the reads of one table found. No I/O.
//!
//! Every tool that ran between two reads is a candidate. But a run commits to a table only once, so
//! one that alone can have made a change is cleared of what every other read found. A candidate that
//! still runs may be waiting for the lock, so an open question waits a little for its write.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::LegacyDecoder;
use super::command::Command;
use crate::kernel::polled::{Changes, attribution};
use crate::kernel::process::Run;
use crate::model::decoder::RuleDecoder;
use crate::model::diff::{Step, steps};
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Ruleset, Version, items_of, put};
use crate::model::owner::Owner;
use crate::model::update::{Source, Span, Update, Writer, WriterProcess};
use crate::owners::KUBE_PROXY;

/// The longest that changes are held back, beyond what a writer needs to read the table. On a busy
/// node a tool that has queued for the lock may take this long to write. To give up on it leaves a
/// flush unrepaired until a resync.
const MAX_DELAY: Duration = Duration::from_secs(1);
const MAX_FINDINGS: usize = 16;

/// How the changes of one read came to light.
#[derive(Clone, Copy)]
pub struct Circumstances {
    pub source: Source,
    pub since: Instant,
    /// For changes with no candidate: whether more than one writer can be behind them.
    pub span: Span,
    pub read_at: Instant,
}

struct Change {
    key: Key,
    old: Version,
    new: Version,
}

#[derive(Clone)]
struct Candidate {
    writer_process: WriterProcess,
    command: Command,
    /// Only someone else's `iptables-restore` might name a table twice.
    commits_once: bool,
}

/// What one read found.
struct Finding {
    changes: Vec<Change>,
    candidates: Vec<Candidate>,
    circumstances: Circumstances,
}

/// The findings that the guard has not been told of yet, oldest first.
#[derive(Default)]
pub struct Backlog {
    findings: VecDeque<Finding>,
    /// Runs whose commit has been reported.
    spent: Vec<u32>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.findings.is_empty()
    }

    pub fn is_spent(&self, run: &Run) -> bool {
        self.spent.contains(&run.writer_process.tool.pid)
    }

    /// The table as of the last read, where that is ahead of `live`.
    pub fn ahead_of(&self, live: &Ruleset, scope: &Scope) -> Option<Ruleset> {
        if self.is_empty() {
            return None;
        }
        let table = live.iter().filter(|(key, _)| key.scope == *scope);
        let mut rules = table.map(|(key, object)| (key.clone(), object.clone())).collect();
        for change in self.findings.iter().flat_map(|finding| &finding.changes) {
            put(&mut rules, &change.key, change.new.clone());
        }
        Some(rules)
    }

    /// Takes in one read's `changes` to `before`, with the `runs` that may have made them.
    pub fn push(
        &mut self,
        changes: Changes,
        before: &Ruleset,
        runs: Vec<Run>,
        owners: &[Owner],
        circumstances: Circumstances,
    ) {
        self.spent.retain(|&pid| runs.iter().any(|run| run.writer_process.tool.pid == pid));
        let unspent = runs.into_iter().filter(|run| !self.is_spent(run));
        let candidates = unspent.map(|run| Candidate::new(run.writer_process, owners)).collect();
        let changes = (changes.into_iter())
            .map(|(key, new)| Change { old: before.get(&key).cloned(), key, new })
            .collect();
        let finding = Finding { changes, candidates, circumstances };
        match finding.split_at_flush(before) {
            Some(both) => self.findings.extend(both),
            None => self.findings.push_back(finding),
        }
        while self.clear_one_candidate() {}
    }

    /// Clears a run of other findings than the one that shows its commit.
    fn clear_one_candidate(&mut self) -> bool {
        for index in 0..self.findings.len() {
            for pid in self.findings[index].sure_writers() {
                if !self.spent.contains(&pid) {
                    self.spent.push(pid);
                    for (_, other) in self.findings.iter_mut().enumerate().filter(|f| f.0 != index)
                    {
                        other
                            .candidates
                            .retain(|candidate| candidate.writer_process.tool.pid != pid);
                    }
                    return true;
                }
            }
        }
        false
    }

    /// The updates that waiting cannot make more exact. `may_yet_write` is asked about a tool's pid.
    pub fn take_settled(
        &mut self,
        owners: &[Owner],
        may_yet_write: &dyn Fn(u32) -> bool,
        read_cost: Duration,
        now: Instant,
    ) -> Vec<Update> {
        let is_overdue = self.findings.len() > MAX_FINDINGS
            || self.findings.front().is_some_and(|oldest| {
                now > oldest.circumstances.read_at + MAX_DELAY + 4 * read_cost
            });
        let mut updates = Vec::new();
        while let Some(finding) = self.findings.front() {
            let shares = finding.updates(owners);
            let is_open =
                shares.iter().any(|share| matches!(share.writer, Writer::Unknown(Some(_))));
            let mut pids =
                finding.candidates.iter().map(|candidate| candidate.writer_process.tool.pid);
            if is_open && !is_overdue && pids.any(|p| !self.spent.contains(&p) && may_yet_write(p))
            {
                break;
            }
            updates.extend(shares);
            self.findings.pop_front();
        }
        updates
    }
}

impl Change {
    fn is_base_chain(&self) -> bool {
        self.old.iter().chain(&self.new).any(|chain| chain.is_base_chain)
    }

    fn is_emptied(&self) -> bool {
        self.new.as_ref().is_some_and(|new| new.items.is_empty())
            && !items_of(self.old.as_ref()).is_empty()
    }

    /// Any command, even one that only reads, brings a table and its base chains into being.
    fn comes_with_the_table(&self) -> bool {
        self.old.is_none() && (self.key.kind != Kind::Chain || self.is_base_chain())
    }
}

impl Candidate {
    fn new(writer_process: WriterProcess, owners: &[Owner]) -> Self {
        let command = Command::of(&writer_process.tool);
        let commits_once =
            command.is_single || owners.iter().any(|owner| owner.wrote(&writer_process));
        Self { writer_process, command, commits_once }
    }

    /// Whether it may have written to the chain, even if a later write has hidden that.
    fn may_have_touched(&self, change: &Change) -> bool {
        let name = change.key.name.as_bytes();
        let is_beyond_kube_proxy = !name.starts_with(b"KUBE-") && !change.is_base_chain();
        self.command.chain.as_ref().is_none_or(|chain| chain.as_bytes() == name)
            && !(is_beyond_kube_proxy && self.writer_process.program.name == KUBE_PROXY)
    }

    fn can_have_made(&self, change: &Change) -> bool {
        self.may_have_touched(change) && (!self.command.is_flush || change.is_emptied())
    }
}

impl Finding {
    fn sole_maker(&self, change: &Change) -> Option<&Candidate> {
        let mut makers = self.candidates.iter().filter(|candidate| candidate.can_have_made(change));
        let first = makers.next()?;
        (makers.next().is_none() && !change.comes_with_the_table()).then_some(first)
    }

    /// The runs whose one commit is certainly among these changes.
    fn sure_writers(&self) -> Vec<u32> {
        let makers = self.changes.iter().filter_map(|change| self.sole_maker(change));
        let mut pids: Vec<_> = makers
            .filter(|maker| maker.commits_once)
            .map(|maker| maker.writer_process.tool.pid)
            .collect();
        pids.dedup();
        pids
    }

    /// The candidates, where a single command that is seen to have edited one chain is held to it.
    fn narrowed_candidates(&self) -> Vec<Candidate> {
        let mut candidates = self.candidates.clone();
        let emptied = self.changes.iter().filter(|change| change.is_emptied()).count();
        for change in &self.changes {
            if let (Some(old), Some(new)) = (&change.old, &change.new)
                && old.items.len() != new.items.len()
                && (!new.items.is_empty() || emptied == 1)
                && let Some(maker) = self.sole_maker(change)
                && maker.command.is_single
                && !maker.command.is_flush
                && let Some(candidate) =
                    candidates.iter_mut().find(|s| s.writer_process == maker.writer_process)
            {
                candidate.command.chain = Some(change.key.name.to_string());
            }
        }
        candidates
    }

    /// Whether one command has flushed the whole table, and is not just waiting for the lock.
    /// kube-proxy's `sync` empties no base chain, and no other command empties two chains.
    fn shows_flush_by(&self, candidate: &Candidate, sync: &Candidate) -> bool {
        let Command { is_single, is_flush, chain, .. } = &candidate.command;
        let is_beyond_sync = |it: &&Change| it.is_base_chain() || !sync.may_have_touched(it);
        let emptied = self.changes.iter().filter(|it| it.is_emptied()).filter(is_beyond_sync);
        *is_single && chain.is_none() && emptied.count() >= if *is_flush { 1 } else { 2 }
    }

    /// A flush of the whole table leaves a known state. If rules are there all the same, the one
    /// other run came after it, and both writes can be told exactly.
    fn split_at_flush(&self, before: &Ruleset) -> Option<[Self; 2]> {
        let [one, other] = &self.candidates[..] else { return None };
        let (flush, next) = if one.command.is_single { (one, other) } else { (other, one) };
        if !self.shows_flush_by(flush, next)
            || next.writer_process.program.name != KUBE_PROXY
            || !next.writer_process.tool.name.contains("-resto")
        {
            return None;
        }
        let scope = &self.changes.first()?.key.scope;
        let table = before.iter().filter(|(key, _)| key.scope == *scope);
        let mut flushed: Ruleset = table.map(|(key, old)| (key.clone(), old.clone())).collect();
        let mut after = flushed.clone();
        for change in &self.changes {
            put(&mut after, &change.key, change.new.clone());
        }
        if after.values().all(|chain| chain.items.is_empty()) {
            return None;
        }
        let mut first = Vec::new();
        for (key, old) in flushed.clone().into_iter().filter(|(_, chain)| !chain.items.is_empty()) {
            let empty = Arc::new(old.with_items(Vec::new()));
            flushed.insert(key.clone(), empty.clone());
            first.push(Change { key, old: Some(old), new: Some(empty) });
        }
        let second = (crate::model::object::changes(&flushed, &after).into_iter())
            .map(|(key, new)| Change { old: flushed.get(&key).cloned(), key, new })
            .collect();
        let circumstances = self.circumstances;
        Some([(first, flush), (second, next)].map(|(changes, candidate)| Self {
            changes,
            candidates: vec![candidate.clone()],
            circumstances,
        }))
    }

    /// One update for each writer. A pod's start makes the CNI plugins and kube-proxy write at
    /// nearly the same moment.
    fn updates(&self, owners: &[Owner]) -> Vec<Update> {
        let all =
            self.candidates.iter().map(|candidate| candidate.writer_process.clone()).collect();
        let whole = attribution::sole_writer(all);
        if !matches!(whole, Writer::Unknown(Some(_))) {
            return vec![self.update(whole, &self.changes)];
        }
        let candidates = self.narrowed_candidates();
        let mut shares: Vec<(Writer, Vec<&Change>)> = Vec::new();
        for change in &self.changes {
            let touches = |candidate: &&Candidate| {
                change.comes_with_the_table() || candidate.may_have_touched(change)
            };
            let runs: Vec<_> =
                candidates.iter().filter(touches).map(|s| s.writer_process.clone()).collect();
            let writer = attribution::writer_for(&runs, &holders(change, owners), owners);
            // The guard weighs the evidence on all that changed together.
            if matches!(writer, Writer::Unknown(_)) {
                return vec![self.update(whole, &self.changes)];
            }
            match shares.iter_mut().find(|(known, _)| *known == writer) {
                Some((_, share)) => share.push(change),
                None => shares.push((writer, vec![change])),
            }
        }
        shares.into_iter().map(|(writer, changes)| self.update(writer, changes)).collect()
    }

    fn update<'a>(&self, writer: Writer, changes: impl IntoIterator<Item = &'a Change>) -> Update {
        let Circumstances { source, since, span, .. } = self.circumstances;
        let span = match writer {
            // An owner and a foreign writer both ran, so damage may hide what the owner wrote.
            Writer::Unknown(Some(_)) => Span::Many,
            Writer::Unknown(None) => span,
            _ => Span::One,
        };
        let changes = changes.into_iter().map(|c| (c.key.clone(), c.new.clone())).collect();
        Update { changes, writer, span, source, since }
    }
}

/// A chain's owner, or for a shared chain the owners whose jumps came or went.
fn holders<'a>(change: &Change, owners: &'a [Owner]) -> Vec<&'a Owner> {
    let Change { key, old, new } = change;
    if let Some(owner) = attribution::holder(owners, key) {
        return vec![owner];
    }
    let mut holders = Vec::new();
    for step in steps(items_of(old.as_ref()), items_of(new.as_ref())) {
        if let Step::Add(item) | Step::Remove(item) = step {
            let targets = LegacyDecoder.refs(key, item);
            holders.extend(targets.iter().filter_map(|target| attribution::holder(owners, target)));
        }
    }
    holders.sort_by_key(|owner| &owner.name);
    holders.dedup_by_key(|owner| &owner.name);
    holders
}

#[cfg(test)]
mod tests;
