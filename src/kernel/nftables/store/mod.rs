//! Follows nf_tables commit by commit, and reads it again whenever events cannot be trusted.

mod apply;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll;

use super::changeset::ChangesetBuilder;
use super::dump::{self, Snapshot};
use super::events::{Events, is_overflow};
use super::interest::{self, Filter, Interest};
use super::reader::Reader;
use super::renames::Renames;
use super::session::Session;
use super::untracked::Untracked;
use super::verify::Verifier;
use super::volatile::{Selection, VolatileElements};
use super::{sweep, wipe};
use crate::config::Settings;
use crate::guard::attribution::common_writer;
use crate::kernel::references::{self, Resolver};
use crate::kernel::store::{ReadMode, Store};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key, Kind, Scope};
use crate::model::object::{self, Ruleset, Version};
use crate::model::owner::Owner;
use crate::model::update::{ApplyError, Plan, Source, Span, Update, Writer, WriterProcess};
use crate::model::volatile::VolatileSets;
use crate::wire::nftables::commit::{Commit, distance};

const MAX_UNCLAIMED: usize = 64;

/// Names the writer behind a thread id and name.
type Identify = Box<dyn Fn(u32, Option<&[u8]>) -> Writer + Send>;

/// The `Store` for iptables-nft and nftables.
pub struct NftStore {
    /// An epoll descriptor over `events` and `verifier`.
    wakeup: OwnedFd,
    verifier: Verifier,
    events: Events,
    session: Session,
    decoder: &'static dyn RuleDecoder,
    filter: Filter,
    /// The tables to follow after a reload, until `live` has them.
    next_interest: Option<Interest>,
    /// Those among them that are new. They join `live` when it reaches their generation.
    new_tables: Option<Snapshot>,
    identify: Identify,
    /// The generation of `live`.
    generation: Option<u32>,
    /// Events no longer add up to the kernel's state.
    lost: bool,
    rereads: u64,
    /// When `live` was last known to be the kernel's state.
    current_at: Instant,
    handed_over: Option<Instant>,
    changeset: ChangesetBuilder,
    changeset_began: Option<Instant>,
    renames: Renames,
    resolver: Resolver,
    untracked: Untracked,
    unclaimed: Vec<(Key, WriterProcess)>,
    volatile: VolatileElements,
    owners: Vec<Owner>,
}

impl NftStore {
    pub fn open(decoder: &'static dyn RuleDecoder, identify: Identify) -> io::Result<Self> {
        let mut session = Session::open()?;
        session.generation()?;
        let events = Events::subscribe()?;
        let (verifier, wakeup) = (Verifier::new()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        for source in [events.as_fd(), verifier.as_fd()] {
            epoll::add(&wakeup, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self {
            wakeup,
            verifier,
            events,
            session,
            decoder,
            filter: Filter::new(interest::everything()),
            next_interest: None,
            new_tables: None,
            identify,
            generation: None,
            lost: true,
            rereads: 0,
            current_at: Instant::now(),
            handed_over: None,
            changeset: ChangesetBuilder::default(),
            changeset_began: None,
            renames: Renames::default(),
            resolver: Resolver::default(),
            untracked: Untracked::default(),
            unclaimed: Vec::new(),
            volatile: VolatileElements::default(),
            owners: Vec::new(),
        })
    }

    #[cfg(test)]
    pub fn shrink_queue(&self) -> io::Result<()> {
        self.events.shrink_queue()
    }

    /// Feeds waiting events to the changeset, up to the end of a commit.
    fn receive_commit(&mut self, live: &Ruleset) -> io::Result<Option<Commit>> {
        let commit = self.events.take_commit(|message| {
            self.changeset_began.get_or_insert_with(Instant::now);
            self.changeset.take(message, live, &mut self.filter);
        })?;
        if let Some(commit) = commit.as_ref().filter(|_| self.changeset.touches_standby) {
            self.untracked.note_standby(commit);
        }
        Ok(commit)
    }

    fn next_commit(&mut self, live: &Ruleset) -> io::Result<Option<Update>> {
        while let (false, Some(generation)) = (self.lost, self.generation) {
            if self.new_tables.as_ref().is_some_and(|new| new.generation == generation) {
                break;
            }
            let commit = match self.receive_commit(live) {
                Ok(Some(commit)) => commit,
                Ok(None) => break,
                Err(error) => {
                    self.lose_track();
                    if is_overflow(&error) {
                        break;
                    }
                    return Err(error);
                }
            };
            let changeset = std::mem::take(&mut self.changeset);
            let since = self.changeset_began.take().unwrap_or_else(Instant::now);
            match distance(generation, commit.generation) {
                // The last dump already had it.
                ..=0 => {}
                1 => {
                    // Whatever fails from here on, this commit's events are spent.
                    self.lost = true;
                    let is_untracked = !changeset.untracked.is_empty() && !changeset.is_related;
                    self.untracked.note_tables(&changeset.untracked, &commit);
                    self.note_creations(&changeset, &commit);
                    let update = self.conclude(changeset, &commit, since, live)?;
                    if is_untracked {
                        self.untracked.note(commit);
                    }
                    if !update.changes.is_empty() {
                        return Ok(Some(update));
                    }
                }
                _ => self.lose_track(),
            }
        }
        Ok(None)
    }

    fn conclude(
        &mut self,
        mut changeset: ChangesetBuilder,
        commit: &Commit,
        since: Instant,
        live: &Ruleset,
    ) -> io::Result<Update> {
        self.volatile.follow(std::mem::take(&mut changeset.volatile), live);
        // A rename changes every jump to the chain, with no event.
        if self.note_renames(&changeset, commit, live) || changeset.incomplete {
            return self.catch_up(commit, since, live);
        }
        changeset.settle_order()?;
        let created = std::mem::take(&mut changeset.created_tables);
        let mut changes = changeset.finish(live);
        changes.retain(|(key, version)| version.is_some() || live.contains_key(key));
        for (key, version) in &mut changes {
            self.name_references(key, version, commit, live)?;
        }
        let writer = if changes.is_empty() { Writer::Unknown(None) } else { self.writer(commit) };
        (self.generation, self.lost, self.current_at) = (Some(commit.generation), false, since);
        let is_sweep = sweep::has_taken_every_table(&changes, &created, &writer);
        let span = if is_sweep { Span::Sweep } else { Span::One };
        Ok(Update { changes, writer, span, source: Source::Event, since })
    }

    /// Notes who has made the tables that are not followed.
    fn note_creations(&mut self, changeset: &ChangesetBuilder, commit: &Commit) {
        for scope in changeset.created_tables.iter().filter(|it| changeset.untracked.contains(it)) {
            if self.unclaimed.len() < MAX_UNCLAIMED
                && let Writer::Known(writer) = self.writer(commit)
            {
                self.unclaimed.push((scope.table_key(), *writer));
            }
        }
    }

    /// Notes which ipsets and links the items that `commit` left refer to.
    fn name_references(
        &mut self,
        key: &Key,
        version: &mut Version,
        commit: &Commit,
        live: &Ruleset,
    ) -> io::Result<()> {
        let Some(object) = version else { return Ok(()) };
        let mut present = None;
        let named = references::with_names(key, object, object::items_of(live.get(key)), |rule| {
            self.session.generation().is_ok_and(|now| now == commit.generation)
                || present
                    .get_or_insert_with(|| Reader::open()?.ranks(key))
                    .as_ref()
                    .is_ok_and(|ranks| ranks.contains_key(&rule.handle))
        })?;
        if let Some(named) = named {
            *object = Arc::new(named);
        }
        Ok(())
    }

    fn writer(&self, commit: &Commit) -> Writer {
        match commit.thread {
            _ if commit.port == self.session.port() => Writer::Nfmend,
            Some(thread) => (self.identify)(thread, commit.name.as_deref()),
            None => Writer::Unknown(None),
        }
    }

    /// Reads everything because the events of `commit` do not tell enough. The commits that
    /// came before that read still name their writers.
    fn catch_up(&mut self, commit: &Commit, since: Instant, live: &Ruleset) -> io::Result<Update> {
        let (mut reached, mut writers) = (commit.generation, vec![self.writer(commit)]);
        let snapshot = dump::snapshot(live, self.filter.interest())?;
        while reached != snapshot.generation {
            let Ok(Some(next)) = self.receive_commit(live) else { break };
            let mut changeset = std::mem::take(&mut self.changeset);
            if distance(reached, next.generation) != 1 {
                break;
            }
            self.volatile.follow(std::mem::take(&mut changeset.volatile), live);
            self.note_renames(&changeset, &next, live);
            self.untracked.note_tables(&changeset.untracked, &next);
            reached = next.generation;
            if changeset.is_related {
                writers.push(self.writer(&next));
            }
        }
        (self.changeset, self.changeset_began) = Default::default();
        let update = self.replace(live, &snapshot)?;
        self.lost = reached != snapshot.generation;
        Ok(match common_writer(writers, &self.owners) {
            Some(writer) if !self.lost => {
                Update { writer, since, source: Source::Event, span: Span::One, ..update }
            }
            _ => update,
        })
    }

    fn note_renames(
        &mut self,
        changeset: &ChangesetBuilder,
        commit: &Commit,
        live: &Ruleset,
    ) -> bool {
        self.renames.note(changeset, live, commit.port != self.session.port())
    }

    fn lose_track(&mut self) {
        self.rereads += 1;
        self.lost = true;
    }

    /// Starts afresh from a dump.
    fn reread(&mut self, live: &Ruleset) -> io::Result<Update> {
        self.events.discard()?;
        (self.changeset, self.changeset_began) = Default::default();
        if let Some(interest) = self.next_interest.take() {
            self.filter = Filter::new(interest);
        }
        let snapshot = dump::snapshot(live, self.filter.interest())?;
        self.untracked.note_gap(snapshot.generation);
        self.replace(live, &snapshot)
    }

    fn replace(&mut self, live: &Ruleset, snapshot: &Snapshot) -> io::Result<Update> {
        self.volatile.refresh(self.volatile.selection.read(&snapshot.rules)?, &snapshot.rules);
        let known = self.generation.replace(snapshot.generation);
        let missed =
            known.map(|known| distance(known, snapshot.generation) - snapshot.unrelated_commits);
        (self.lost, self.new_tables) = (false, None);
        self.verifier.cancel();
        self.renames.survey(&snapshot.rules);
        Ok(Update {
            span: if matches!(missed, Some(0 | 1)) { Span::One } else { Span::Many },
            since: std::mem::replace(&mut self.current_at, Instant::now()),
            ..self.found(object::changes(live, &snapshot.rules))
        })
    }

    /// The update for changes that a read found, with no commit to explain them.
    fn found(&self, changes: Vec<(Key, Version)>) -> Update {
        let (writer, since) = (Writer::Unknown(None), self.current_at);
        Update { changes, writer, span: Span::One, source: Source::Poll, since }
    }

    /// Takes commits up to `generation`, whose events have all been sent. It gives the next
    /// update, or loses track if they do not get there.
    fn reach(&mut self, generation: u32, live: &Ruleset) -> io::Result<Option<Update>> {
        let update = self.next_commit(live)?;
        let is_behind = self.generation.is_none_or(|known| distance(known, generation) > 0);
        if update.is_none() && !self.lost && is_behind {
            self.lose_track();
        }
        Ok(update)
    }

    /// Checks that events have told of every commit.
    fn poll(&mut self, live: &Ruleset) -> io::Result<Option<Update>> {
        let (began, generation) = (Instant::now(), self.session.generation()?);
        if self.generation == Some(generation) {
            self.current_at = began;
            return Ok(None);
        }
        self.session.settle()?;
        self.reach(generation, live)
    }

    /// After a reload, reads the tables that are newly of interest and drops those that no longer
    /// are. The others are followed by their events throughout.
    fn change_interest(&mut self, live: &Ruleset) -> io::Result<Option<Update>> {
        let Some(interest) = self.next_interest.clone() else { return Ok(None) };
        let generation = match &self.new_tables {
            Some(new) => new.generation,
            None => {
                let (now, before) = (interest.clone(), self.filter.interest().clone());
                let is_new: Interest = Arc::new(move |scope| now(scope) && !before(scope));
                self.new_tables.insert(dump::snapshot(live, &is_new)?).generation
            }
        };
        let update = self.reach(generation, live)?;
        if update.is_some() || self.lost {
            return Ok(update);
        }
        let new = self.new_tables.take().map(|new| new.rules).unwrap_or_default();
        self.volatile.sets.extend(self.volatile.selection.read(&new)?);
        self.renames.add_tables(&new);
        let tables = live.keys().filter(|key| key.kind == Kind::Table);
        let dropped: Vec<_> = tables.map(|key| &key.scope).filter(|it| !interest(it)).collect();
        let gone = live.keys().filter(|key| dropped.contains(&&key.scope));
        let mut changes: Vec<_> = gone.map(|key| (key.clone(), None)).collect();
        changes.extend(new.into_iter().map(|(key, object)| (key, Some(object))));
        (self.filter, self.next_interest) = (Filter::new(interest), None);
        Ok(Some(self.found(changes)))
    }

    /// Starts a full read that is due, and delivers what a finished one found.
    fn verify(&mut self, live: &Ruleset) -> io::Result<Option<Update>> {
        let Some(generation) = self.verifier.poll()? else {
            self.verifier.start_if_requested(
                live,
                self.filter.interest(),
                &self.volatile.selection,
            )?;
            return Ok(None);
        };
        let update = self.reach(generation, live)?;
        if update.is_some() || self.lost {
            return Ok(update);
        }
        let (changes, volatile) = self.verifier.conclude();
        self.volatile.refresh(volatile, live);
        Ok(Some(self.found(changes)))
    }

    fn next_update(&mut self, live: &Ruleset, mode: ReadMode) -> io::Result<Option<Update>> {
        let mut update = self.next_commit(live)?;
        if update.is_none() && !self.lost {
            update = self.change_interest(live)?;
        }
        if update.is_none() && !self.lost && mode != ReadMode::Events {
            update = self.poll(live)?;
        }
        if update.is_none() && !self.lost {
            update = self.verify(live)?;
        }
        if update.is_none() && self.lost {
            update = Some(self.reread(live)?);
        }
        Ok(update)
    }
}

impl Store for NftStore {
    fn name(&self) -> &'static str {
        "nf_tables"
    }

    fn backends(&self) -> &'static [Backend] {
        &[Backend::IptablesNft, Backend::Nftables]
    }

    fn decoder(&self) -> &'static dyn RuleDecoder {
        self.decoder
    }

    fn configure(&mut self, _settings: &Settings, owners: &[Owner]) {
        let claims: Vec<_> = owners.iter().flat_map(|owner| owner.claims.clone()).collect();
        self.volatile.selection = Selection::new(&claims);
        (self.next_interest, self.new_tables) = (Some(interest::of_claims(claims)), None);
        self.owners = owners.to_vec();
        self.verifier.start_over();
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wakeup.as_fd())
    }

    fn next(&mut self, live: &Ruleset, mode: ReadMode) -> io::Result<Option<Update>> {
        if mode == ReadMode::Full {
            self.verifier.request();
        }
        let update = self.next_update(live, mode)?;
        if let Some(update) = &update {
            self.verifier.note_update(&update.changes);
        }
        Ok(update)
    }

    fn take_untracked_writers(&mut self) -> Vec<Writer> {
        self.untracked.take().iter().map(|commit| self.writer(commit)).collect()
    }

    fn take_untracked_tables(&mut self) -> Vec<(Scope, Writer)> {
        let tables = self.untracked.take_tables().into_iter();
        tables.map(|(scope, commit)| (scope, self.writer(&commit))).collect()
    }

    fn take_standby_commits(&mut self) -> Vec<Commit> {
        self.untracked.take_standby()
    }

    fn take_unclaimed(&mut self) -> Vec<(Key, WriterProcess)> {
        std::mem::take(&mut self.unclaimed)
    }

    fn is_verifying(&self) -> bool {
        self.verifier.is_busy()
    }

    fn wipe_under_way(&mut self, live: &Ruleset) -> bool {
        wipe::is_under_way(&mut self.events, live, &self.owners, self.session.port())
    }

    fn apply(&mut self, plan: &Plan, live: &Ruleset) -> Result<(), ApplyError> {
        let plan = self.resolver.resolve(plan)?;
        self.commit_plan(&plan, live)?;
        // The commit's events report the result.
        plan.iter().for_each(|edit| drop(self.resolver.confirm(edit)));
        Ok(())
    }

    fn handed_over(&self) -> Option<Instant> {
        self.handed_over
    }

    fn generation(&self) -> Option<u32> {
        self.generation
    }

    fn resume_from(&mut self, generation: u32) {
        self.generation = Some(generation);
    }

    fn volatile_sets(&self) -> VolatileSets {
        self.volatile.sets.clone()
    }

    fn resume_volatile_sets(&mut self, sets: VolatileSets) {
        self.volatile.sets = sets;
    }

    fn rereads(&self) -> u64 {
        self.rereads
    }

    fn warnings(&self) -> Vec<String> {
        self.volatile.warnings()
    }
}
