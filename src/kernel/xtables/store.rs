//! When each legacy table is read, and who is named for what changed.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::blame::Circumstances;
use super::command::Command;
use super::lock::Lock;
use super::repair::Repair;
use super::split::{self, NftProbe};
use super::table::{self, Watched};
use super::{LegacyDecoder, scopes};
use crate::config::Settings;
use crate::kernel::polled::attribution;
use crate::kernel::polled::attribution::Tool;
use crate::kernel::process::{ProcessTracker, Run};
use crate::kernel::references::Resolver;
use crate::kernel::store::{ReadMode, Store};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Scope};
use crate::model::object::Ruleset;
use crate::model::owner::Owner;
use crate::model::update::{ApplyError, Plan, Source, Span, Update, Writer};

/// How soon after a writer to look again, when it has had time to exit.
const FOLLOW_UP: Duration = Duration::from_millis(10);
/// How soon to look again while changes are held back, or the lock is held.
const LOOK_AGAIN: Duration = Duration::from_millis(2);
/// The kernel may record a tool's exit this long before it closes the lock file.
const MAX_EXIT_TIME: Duration = Duration::from_millis(50);
/// How long a lock that has come free is kept for a busy repair thread, beyond its reads.
const MAX_UNCLAIMED: Duration = Duration::from_millis(20);
/// A repair trusts a read this recent, if nobody has had the lock since.
const RECENT: Duration = Duration::from_millis(100);
const SPLIT_CHECK: Duration = Duration::from_secs(5);

/// The `Store` for legacy iptables.
pub struct Legacy {
    lock: Lock,
    processes: ProcessTracker,
    owners: Vec<Owner>,
    tables: Vec<Watched>,
    queue: VecDeque<Update>,
    fast_poll: Duration,
    slow_poll: Duration,
    /// `None` before the first look.
    looked_at: Option<Instant>,
    listed_at: Instant,
    follow_up: bool,
    /// A repair was put off until the writers of some changes are known.
    is_put_off: bool,
    may_retry: bool,
    unlisted: Option<String>,
    resolver: Resolver,
    nft: NftProbe,
    split: Option<(Instant, bool)>,
}

impl Legacy {
    pub fn new(lock: PathBuf, processes: ProcessTracker) -> io::Result<Self> {
        let defaults = Settings::default();
        Ok(Self {
            lock: Lock::new(lock)?,
            processes,
            owners: Vec::new(),
            tables: Vec::new(),
            queue: VecDeque::new(),
            fast_poll: defaults.fast_poll_interval,
            slow_poll: defaults.poll_interval,
            looked_at: None,
            listed_at: Instant::now(),
            follow_up: false,
            is_put_off: false,
            may_retry: false,
            unlisted: None,
            resolver: Resolver::default(),
            nft: NftProbe::default(),
            split: None,
        })
    }

    /// Follows tables as they come and go with their modules.
    fn list(&mut self, live: &Ruleset, now: Instant) -> io::Result<()> {
        let scopes = match scopes() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && live.is_empty() => {
                self.unlisted =
                    Some(format!("iptables-legacy is not guarded: {error}; run as root"));
                return Ok(());
            }
            scopes => scopes?,
        };
        let count = self.tables.len();
        self.tables.retain(|table| scopes.contains(&table.scope));
        if self.looked_at.is_none() || self.tables.len() < count {
            let gone = live.keys().filter(|key| !scopes.contains(&key.scope));
            let changes: Vec<_> = gone.map(|key| (key.clone(), None)).collect();
            if !changes.is_empty() {
                let span = if self.looked_at.is_some() { Span::One } else { Span::Many };
                let (writer, since) = (Writer::Unknown(None), self.listed_at);
                self.queue.push_back(Update { changes, writer, span, source: Source::Poll, since });
            }
        }
        for scope in scopes {
            self.watch(scope)?;
        }
        (self.listed_at, self.unlisted) = (now, None);
        Ok(())
    }

    fn watch(&mut self, scope: Scope) -> io::Result<()> {
        if !self.tables.iter().any(|table| table.scope == scope) {
            self.tables.push(Watched::open(scope, self.listed_at)?);
        }
        Ok(())
    }

    fn look(&mut self, live: &Ruleset, look: ReadMode) -> io::Result<()> {
        let now = Instant::now();
        let granted = self.lock.was_granted();
        let released = self.lock.was_released(now);
        if released
            || look != ReadMode::Events
            || self.tables.iter().any(|table| table.seen.is_none())
        {
            let outcome = self.read_tables(live, look, released, now);
            if outcome.is_err() {
                self.tables.iter_mut().for_each(|table| table.is_dirty |= released);
                self.lock.release();
            }
            outcome?;
        }
        let has_backlog = self.has_backlog();
        let is_retry = granted || !has_backlog && std::mem::take(&mut self.is_put_off);
        self.may_retry |= is_retry;
        // A repair follows its updates at once, so a poll that finds none comes too late for one.
        // And the candidates of a backlog may be waiting for the lock.
        if has_backlog || look != ReadMode::Events && self.queue.is_empty() && !is_retry {
            self.lock.release();
        }
        if look != ReadMode::Events && self.queue.is_empty() {
            self.check_split(now);
        }
        Ok(())
    }

    fn has_backlog(&self) -> bool {
        self.tables.iter().any(|table| !table.backlog.is_empty())
    }

    fn read_tables(
        &mut self,
        live: &Ruleset,
        look: ReadMode,
        released: bool,
        now: Instant,
    ) -> io::Result<()> {
        // Asking for the shape of a table whose module was unloaded would load it again.
        self.list(live, now)?;
        // The next writer may be a millisecond away, so what has surely changed is read first.
        let mut same_shape = Vec::new();
        for index in 0..self.tables.len() {
            self.tables[index].latest = None;
            if self.tables[index].has_new_shape()? {
                self.read(index, live, released.then_some(now), true)?;
            } else {
                same_shape.push(index);
            }
        }
        let writers = if released { self.recent_writers() } else { Some(Vec::new()) };
        self.follow_up = released && writers.as_ref().is_none_or(|writers| !writers.is_empty());
        for index in same_shape {
            let table = &mut self.tables[index];
            table.is_dirty |= writers.as_ref().is_none_or(|writers| {
                writers.iter().any(|run| !table.is_large() || may_have_unread_commit(run, table))
            });
            if self.is_due(index, look, now) {
                self.read(index, live, released.then_some(now), false)?;
                continue;
            }
            let table = &mut self.tables[index];
            table.same_shape_at = now;
            if !table.is_dirty {
                (table.quiet_at, table.finished) = (now, self.lock.finished());
            }
        }
        self.looked_at = Some(now);
        for table in self.tables.iter_mut().filter(|table| !table.backlog.is_empty()) {
            let may_yet_write = |pid| table.is_dirty || !self.processes.had_exited(pid, now);
            let cost = table.pace.cost();
            self.queue.extend(table.backlog.take_settled(&self.owners, &may_yet_write, cost, now));
        }
        Ok(())
    }

    /// The runs that may have written under the lock, if they are known. kube-proxy and kubelet
    /// take it every few seconds just to see that a chain exists.
    fn recent_writers(&self) -> Option<Vec<Run>> {
        let since = self.looked_at?.checked_sub(MAX_EXIT_TIME)?;
        let mut runs = self.processes.runs_since(since, &|process| Tool::Iptables.is(process))?;
        let is_known = !runs.is_empty();
        runs.retain(|run| Tool::Iptables.may_write(&run.writer_process.tool));
        is_known.then_some(runs)
    }

    /// Whether to read a table whose shape is as it was.
    fn is_due(&mut self, index: usize, look: ReadMode, now: Instant) -> bool {
        let table = &self.tables[index];
        if look == ReadMode::Full
            || table.is_dirty && (!table.is_large() || !table.backlog.is_empty())
        {
            return true;
        }
        if look == ReadMode::Events || !table.is_dirty {
            return look == ReadMode::Poll && table.pace.is_due(now);
        }
        // The next flush would hide an owner's write for good. Reading it costs less than making it.
        let is_owners =
            |run: &Run| self.owners.iter().any(|owner| owner.wrote(&run.writer_process));
        let mut runs = table.runs_since(&self.processes, table.pace.read_at());
        runs.retain(|run| is_owners(run) && !table.backlog.is_spent(run));
        self.follow_up |= !runs.is_empty();
        if runs.is_empty() {
            return table.pace.may_hurry(now);
        }
        // Until the owner's run has ended, a read would find the table as it was.
        table.pace.is_due(now) || runs.iter().any(|run| run.ended.is_some())
    }

    fn read(
        &mut self,
        index: usize,
        live: &Ruleset,
        woken: Option<Instant>,
        reshaped: bool,
    ) -> io::Result<()> {
        let table = &mut self.tables[index];
        let (last_read, same_shape_at, is_dirty) =
            (table.pace.read_at(), table.same_shape_at, table.is_dirty);
        let (last_seen, snapshot, read_at) = (table.seen, table.read()?, Instant::now());
        let finished = std::mem::replace(&mut table.finished, self.lock.finished());
        let Some(snapshot) = snapshot else { return Ok(()) };
        let is_lone = self.looked_at.is_some() && self.lock.had_one_user_since(finished);

        let ahead = table.backlog.ahead_of(live, &table.scope);
        let before = ahead.as_ref().unwrap_or(live);
        let changes = table::changes(&table.scope, &table.socket, &snapshot, before)
            .inspect_err(|_| table.seen = last_seen)?;
        if changes.is_empty() {
            return Ok(());
        }
        table.latest = Some(snapshot);
        let mut runs = table.runs_since(&self.processes, last_read);
        runs.retain(|run| self.looked_at.is_some() && run.started < read_at);
        let circumstances = Circumstances {
            source: if woken.is_some() || is_dirty { Source::Event } else { Source::Poll },
            since: woken.unwrap_or(if reshaped || is_dirty { same_shape_at } else { last_read }),
            span: if is_lone { Span::One } else { Span::Many },
            read_at,
        };
        table.backlog.push(changes, before, runs, &self.owners, circumstances);
        Ok(())
    }

    fn check_split(&mut self, now: Instant) {
        if !self.is_used() {
            self.split = None;
        } else if self.split.is_none_or(|(checked, _)| now >= checked + SPLIT_CHECK) {
            self.split = Some((now, self.nft.has_rules().unwrap_or(false)));
        }
    }

    fn is_used(&self) -> bool {
        self.tables.iter().any(|table| table.seen.is_some_and(|(info, _)| info.is_used()))
    }

    /// Brings back a table whose module was unloaded, empty. The repair is then planned anew.
    fn recreate(&mut self, scope: &Scope) -> ApplyError {
        let created = Watched::open(scope.clone(), self.listed_at).and_then(|table| {
            table.socket.info()?;
            self.tables.push(table);
            Ok(())
        });
        match created {
            Ok(()) => ApplyError::Conflict,
            Err(error) => {
                ApplyError::Whole(format!("cannot create legacy {}: {error}", scope.table_key()))
            }
        }
    }
}

/// A run commits to a table once, so one whose commit has been read needs no second read.
fn may_have_unread_commit(run: &Run, table: &Watched) -> bool {
    !table.backlog.is_spent(run) && Command::of(&run.writer_process.tool).may_write(&table.scope)
}

impl Store for Legacy {
    fn name(&self) -> &'static str {
        "iptables-legacy"
    }

    fn backends(&self) -> &'static [Backend] {
        &[Backend::IptablesLegacy]
    }

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &LegacyDecoder
    }

    fn configure(&mut self, settings: &Settings, owners: &[Owner]) {
        self.owners = attribution::claimants(owners, Backend::IptablesLegacy);
        (self.fast_poll, self.slow_poll) = (settings.fast_poll_interval, settings.poll_interval);
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.lock.wakeup())
    }

    fn poll_interval(&self) -> Option<Duration> {
        let usual =
            if self.is_used() { self.fast_poll.min(self.slow_poll) } else { self.slow_poll };
        if self.lock.is_held() || self.has_backlog() {
            return Some(LOOK_AGAIN);
        }
        Some(if self.follow_up { usual.min(FOLLOW_UP) } else { usual })
    }

    fn take_retry(&mut self) -> bool {
        std::mem::take(&mut self.may_retry)
    }

    fn next(&mut self, live: &Ruleset, look: ReadMode) -> io::Result<Option<Update>> {
        if self.queue.is_empty() {
            self.look(live, look)?;
        }
        Ok(self.queue.pop_front())
    }

    fn is_verifying(&self) -> bool {
        self.has_backlog()
    }

    fn apply(&mut self, plan: &Plan, live: &Ruleset) -> Result<(), ApplyError> {
        if !self.queue.is_empty() {
            return Err(ApplyError::Conflict);
        }
        let watched = |scope: &Scope| self.tables.iter().any(|table| table.scope == *scope);
        if let Some(edit) = plan.iter().find(|edit| !watched(&edit.key.scope)) {
            return Err(self.recreate(&edit.key.scope));
        }
        if self.has_backlog() {
            self.is_put_off = true;
            return Err(ApplyError::Locked("other programs are writing to legacy iptables".into()));
        }
        let plan = &self.resolver.resolve(plan)?;
        let reads: Duration = self.tables.iter().map(|table| table.pace.cost()).sum();
        self.lock.take(MAX_UNCLAIMED + 4 * reads)?;
        let is_undisturbed = self.lock.is_undisturbed();

        // One table that cannot be restored does not hold back the others.
        let mut outcome = Ok(());
        for table in &mut self.tables {
            if !plan.iter().any(|edit| edit.key.scope == table.scope) {
                continue;
            }
            let since = Instant::now();
            table.latest.take_if(|_| !is_undisturbed || since > table.same_shape_at + RECENT);
            let done = Repair::prepare(table, plan, live).and_then(|repair| {
                let (seen, edits) = (repair.commit()?, repair.edits().iter());
                Ok((seen, edits.map(|it| (it.key.clone(), self.resolver.confirm(it))).collect()))
            });
            match done {
                Ok((seen, changes)) => {
                    (table.seen, table.is_dirty) = (Some(seen), false);
                    table.finished = self.lock.finished();
                    table.pace.record(since, table.pace.cost());
                    let (writer, span, source) = (Writer::Nfmend, Span::One, Source::Event);
                    self.queue.push_back(Update { changes, writer, span, source, since });
                }
                Err(refusal) => {
                    if refusal == ApplyError::Conflict {
                        table.seen = None;
                    }
                    outcome = outcome.and(Err(refusal));
                }
            }
        }
        // A busy writer would win every race, unless the next plan is made under the lock.
        if outcome != Err(ApplyError::Conflict) {
            self.lock.release();
        }
        outcome
    }

    fn warnings(&self) -> Vec<String> {
        let split = self.split.filter(|&(_, split)| split).map(|_| split::WARNING.to_owned());
        [self.lock.obstacle(), self.unlisted.clone(), split].into_iter().flatten().collect()
    }
}
