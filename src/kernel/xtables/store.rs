//! When each legacy table is read, and who is named for what changed.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::lock::Lock;
use super::repair::Repair;
use super::split::{self, NftProbe};
use super::table::Watched;
use super::{LegacyLens, blame, scopes};
use crate::config::Settings;
use crate::kernel::polled;
use crate::kernel::polled::suspects::{self, Tool};
use crate::kernel::process::Lineage;
use crate::kernel::store::{Look, Store};
use crate::model::key::{Backend, Scope};
use crate::model::lens::Lens;
use crate::model::object::Ruleset;
use crate::model::owner::Owner;
use crate::model::update::{Plan, Refusal, Source, Span, Update, Writer};

/// How soon after a writer to look again, when it has had time to exit.
const FOLLOW_UP: Duration = Duration::from_millis(10);
/// A repair trusts a read this recent, if nobody has had the lock since.
const RECENT: Duration = Duration::from_millis(100);
const SPLIT_CHECK: Duration = Duration::from_secs(5);

pub struct Legacy {
    lock: Lock,
    lineage: Lineage,
    owners: Vec<Owner>,
    tables: Vec<Watched>,
    queue: VecDeque<Update>,
    fast_poll: Duration,
    slow_poll: Duration,
    /// `None` before the first look.
    looked_at: Option<Instant>,
    listed_at: Instant,
    follow_up: bool,
    /// Why the last repair could not take the lock.
    blocked: Option<String>,
    unlisted: Option<String>,
    nft: NftProbe,
    split: Option<(Instant, bool)>,
}

impl Legacy {
    pub fn new(lock: PathBuf, lineage: Lineage) -> Self {
        let defaults = Settings::default();
        Self {
            lock: Lock::new(lock),
            lineage,
            owners: Vec::new(),
            tables: Vec::new(),
            queue: VecDeque::new(),
            fast_poll: defaults.fast_poll_interval,
            slow_poll: defaults.poll_interval,
            looked_at: None,
            listed_at: Instant::now(),
            follow_up: false,
            blocked: None,
            unlisted: None,
            nft: NftProbe::default(),
            split: None,
        }
    }

    fn span(&self) -> Span {
        if self.looked_at.is_some() { Span::One } else { Span::Many }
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
                let (writer, span, since) = (Writer::Unknown(None), self.span(), self.listed_at);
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

    /// kube-proxy and kubelet take the lock every few seconds just to see that a chain exists.
    fn only_readers_ran(&self) -> bool {
        let Some(since) = self.looked_at else { return false };
        let runs = self.lineage.culprits_since(since, &|process| Tool::Iptables.is(process));
        let runs = runs.unwrap_or_default();
        !runs.is_empty() && runs.iter().all(|run| !Tool::Iptables.may_write(&run.tool))
    }

    fn look(&mut self, live: &Ruleset, look: Look) -> io::Result<()> {
        let now = Instant::now();
        let released = self.lock.was_released();
        let written = released && !self.only_readers_ran();
        for table in &mut self.tables {
            table.owed |= written;
        }
        if !released && look == Look::Events && self.tables.iter().all(|table| table.seen.is_some())
        {
            return Ok(());
        }
        // Asking for the shape of a table whose module was unloaded would load it again.
        self.list(live, now)?;
        self.follow_up = false;
        for index in 0..self.tables.len() {
            let table = &mut self.tables[index];
            table.latest = None;
            let reshaped = table.has_new_shape()?;
            let due = match look {
                Look::Full => true,
                _ if table.owed && !table.is_large() => true,
                Look::Poll => table.pace.is_due(now) || table.owed && table.pace.may_hurry(now),
                Look::Events => false,
            };
            if !reshaped && !table.owed && !table.heard.1 && !table.heard.0.is_empty() {
                let running =
                    suspects::writers(&self.lineage, Tool::Iptables, now).unwrap_or_default();
                table.heard.1 = !running.iter().any(|run| table.heard.0.contains(&run.tool.pid));
            }
            if reshaped || due {
                self.read(index, live, written.then_some(now), reshaped)?;
            } else {
                table.same_shape_at = now;
            }
        }
        self.follow_up = written;
        if released && self.blocked.take().is_some() && self.queue.is_empty() {
            self.queue.push_back(polled::retry());
        }
        self.looked_at = Some(now);
        if look != Look::Events && self.queue.is_empty() {
            self.check_split(now);
        }
        Ok(())
    }

    fn read(
        &mut self,
        index: usize,
        live: &Ruleset,
        woken: Option<Instant>,
        reshaped: bool,
    ) -> io::Result<()> {
        let span = self.span();
        let table = &mut self.tables[index];
        let (last_read, same_shape_at, owed) =
            (table.pace.read_at(), table.same_shape_at, table.owed);
        let changes = table.read(live)?;
        let (heard, ended) = std::mem::take(&mut table.heard);
        if changes.is_empty() && !owed {
            return Ok(());
        }
        let mut runs =
            suspects::writers(&self.lineage, Tool::Iptables, last_read).unwrap_or_default();
        runs.retain(|run| !(ended && heard.contains(&run.tool.pid)));
        if owed {
            table.heard.0 = runs.iter().map(|run| run.tool.pid).collect();
        }
        if !changes.is_empty() {
            runs.retain(|_| span == Span::One);
            let source = if woken.is_some() || owed { Source::Event } else { Source::Poll };
            let unseen_since = if reshaped || owed { same_shape_at } else { last_read };
            let since = woken.unwrap_or(unseen_since);
            for (writer, changes) in blame::share_out(changes, live, &runs, &self.owners) {
                // An owner and a stranger both ran, so damage may hide what the owner wrote.
                let span =
                    if matches!(writer, Writer::Unknown(Some(_))) { Span::Many } else { span };
                self.queue.push_back(Update { changes, writer, span, source, since });
            }
        }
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
    fn recreate(&mut self, scope: &Scope) -> Refusal {
        let created = Watched::open(scope.clone(), self.listed_at).and_then(|table| {
            table.socket.info()?;
            self.tables.push(table);
            Ok(())
        });
        match created {
            Ok(()) => Refusal::Raced,
            Err(error) => {
                Refusal::Whole(format!("cannot create legacy {}: {error}", scope.table_key()))
            }
        }
    }
}

impl Store for Legacy {
    fn name(&self) -> &'static str {
        "iptables-legacy"
    }

    fn backends(&self) -> &'static [Backend] {
        &[Backend::IptablesLegacy]
    }

    fn lens(&self) -> &'static dyn Lens {
        &LegacyLens
    }

    fn configure(&mut self, settings: &Settings, owners: &[Owner]) {
        self.owners = suspects::claimants(owners, Backend::IptablesLegacy);
        (self.fast_poll, self.slow_poll) = (settings.fast_poll_interval, settings.poll_interval);
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        self.lock.wakeup()
    }

    fn poll_interval(&self) -> Option<Duration> {
        let usual =
            if self.is_used() { self.fast_poll.min(self.slow_poll) } else { self.slow_poll };
        Some(if self.follow_up { usual.min(FOLLOW_UP) } else { usual })
    }

    fn next(&mut self, live: &Ruleset, look: Look) -> io::Result<Option<Update>> {
        if self.queue.is_empty() {
            self.look(live, look)?;
        }
        Ok(self.queue.pop_front())
    }

    fn apply(&mut self, plan: &Plan, live: &Ruleset) -> Result<(), Refusal> {
        if !self.queue.is_empty() {
            return Err(Refusal::Raced);
        }
        let watched = |scope: &Scope| self.tables.iter().any(|table| table.scope == *scope);
        if let Some(edit) = plan.iter().find(|edit| !watched(&edit.key.scope)) {
            return Err(self.recreate(&edit.key.scope));
        }
        let taken = self.lock.take();
        self.blocked = taken.as_ref().err().cloned();
        let held = taken.map_err(Refusal::Whole)?;
        let is_undisturbed = held.follows_no_writer();

        // One table that cannot be restored does not hold back the others.
        let mut outcome = Ok(());
        for table in &mut self.tables {
            if !plan.iter().any(|edit| edit.key.scope == table.scope) {
                continue;
            }
            let since = Instant::now();
            table.latest.take_if(|_| !is_undisturbed || since > table.same_shape_at + RECENT);
            let done = Repair::prepare(table, plan, live).and_then(|repair| {
                let changes =
                    repair.edits().iter().map(|edit| (edit.key.clone(), edit.want.clone()));
                Ok((repair.commit()?, changes.collect()))
            });
            match done {
                Ok((seen, changes)) => {
                    (table.seen, table.owed) = (Some(seen), false);
                    table.pace.record(since, table.pace.cost());
                    let (writer, span, source) = (Writer::Nfmend, Span::One, Source::Event);
                    self.queue.push_back(Update { changes, writer, span, source, since });
                }
                Err(refusal) => {
                    if refusal == Refusal::Raced {
                        table.seen = None;
                    }
                    outcome = outcome.and(Err(refusal));
                }
            }
        }
        outcome
    }

    fn warnings(&self) -> Vec<String> {
        let split = self.split.filter(|&(_, split)| split).map(|_| split::WARNING.to_owned());
        [self.blocked.clone(), self.unlisted.clone(), split].into_iter().flatten().collect()
    }
}
