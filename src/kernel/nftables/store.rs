//! Follows nf_tables commit by commit, and reads it again whenever events cannot be trusted.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use super::batch::Batch;
use super::commit::{Commit, distance};
use super::draft::Draft;
use super::events::{Events, is_overflow};
use super::renames::Renames;
use super::session::Session;
use super::{dump, wipe};
use crate::config::Settings;
use crate::kernel::store::{Look, Store};
use crate::model::key::{Backend, Kind, Scope};
use crate::model::lens::Lens;
use crate::model::object::{self, Ruleset};
use crate::model::owner::{Owner, covered};
use crate::model::update::{Edit, Plan, Refusal, Source, Span, Update, Writer};

/// Which tables to keep track of.
type Interest = Box<dyn Fn(&Scope) -> bool + Send>;
/// Names the writer behind a thread id and name.
type Identify = Box<dyn Fn(u32, Option<&[u8]>) -> Writer + Send>;

pub struct NftStore {
    events: Events,
    session: Session,
    lens: &'static dyn Lens,
    interest: Interest,
    identify: Identify,
    /// The generation of `live`.
    generation: Option<u32>,
    /// Events no longer add up to the kernel's state.
    lost: bool,
    rereads: u64,
    /// When `live` was last known to be the kernel's state.
    current_at: Instant,
    handed_over: Option<Instant>,
    draft: Draft,
    draft_began: Option<Instant>,
    renames: Renames,
    owners: Vec<Owner>,
}

impl NftStore {
    pub fn open(lens: &'static dyn Lens, identify: Identify) -> io::Result<Self> {
        let mut session = Session::open()?;
        session.generation()?;
        let events = Events::subscribe()?;
        Ok(Self {
            events,
            session,
            lens,
            interest: Box::new(|_| true),
            identify,
            generation: None,
            lost: true,
            rereads: 0,
            current_at: Instant::now(),
            handed_over: None,
            draft: Draft::default(),
            draft_began: None,
            renames: Renames::default(),
            owners: Vec::new(),
        })
    }

    #[cfg(test)]
    pub fn shrink_queue(&self) -> io::Result<()> {
        self.events.shrink_queue()
    }

    /// Feeds waiting events to the draft, up to the end of a commit.
    fn receive_commit(&mut self, live: &Ruleset) -> io::Result<Option<Commit>> {
        self.events.take_commit(|message| {
            self.draft_began.get_or_insert_with(Instant::now);
            self.draft.take(message, live, &self.interest);
        })
    }

    fn next_commit(&mut self, live: &Ruleset) -> io::Result<Option<Update>> {
        while let (false, Some(generation)) = (self.lost, self.generation) {
            let commit = match self.receive_commit(live) {
                Ok(Some(commit)) => commit,
                Ok(None) => break,
                Err(error) => {
                    self.lose_track();
                    if is_overflow(&error) {
                        break;
                    } else {
                        return Err(error);
                    }
                }
            };
            let draft = std::mem::take(&mut self.draft);
            let since = self.draft_began.take().unwrap_or_else(Instant::now);
            match distance(generation, commit.generation) {
                // The last dump already had it.
                ..=0 => {}
                1 => {
                    // Whatever fails from here on, this commit's events are spent.
                    self.lost = true;
                    let update = self.conclude(draft, &commit, since, live)?;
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
        mut draft: Draft,
        commit: &Commit,
        since: Instant,
        live: &Ruleset,
    ) -> io::Result<Update> {
        // A rename changes every jump to the chain, with no event.
        if self.note_renames(&draft, commit, live) || draft.incomplete {
            return self.catch_up(commit, since, live);
        }
        dump::settle_order(&mut draft)?;
        let mut changes = draft.finish(live);
        changes.retain(|(key, version)| version.is_some() || live.contains_key(key));
        let writer = if changes.is_empty() { Writer::Unknown(None) } else { self.writer(commit) };
        (self.generation, self.lost, self.current_at) = (Some(commit.generation), false, since);
        Ok(Update { changes, writer, span: Span::One, source: Source::Event, since })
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
        let (generation, fresh) = dump::persistently(&mut self.session, live, &self.interest)?;
        while reached != generation {
            let Ok(Some(next)) = self.receive_commit(live) else { break };
            let draft = std::mem::take(&mut self.draft);
            if distance(reached, next.generation) != 1 {
                break;
            }
            self.note_renames(&draft, &next, live);
            reached = next.generation;
            writers.push(self.writer(&next));
        }
        (self.draft, self.draft_began) = Default::default();
        let update = self.replace(live, generation, &fresh);
        self.lost = reached != generation;
        Ok(match spokesman(writers, &self.owners).filter(|_| !self.lost) {
            Some(writer) => {
                Update { writer, since, source: Source::Event, span: Span::One, ..update }
            }
            None => update,
        })
    }

    fn note_renames(&mut self, draft: &Draft, commit: &Commit, live: &Ruleset) -> bool {
        self.renames.note(draft, live, commit.port != self.session.port())
    }

    fn lose_track(&mut self) {
        self.rereads += 1;
        self.lost = true;
    }

    /// Starts afresh from a dump.
    fn reread(&mut self, live: &Ruleset) -> io::Result<Update> {
        self.events.discard()?;
        (self.draft, self.draft_began) = Default::default();
        let (generation, fresh) = dump::persistently(&mut self.session, live, &self.interest)?;
        Ok(self.replace(live, generation, &fresh))
    }

    fn replace(&mut self, live: &Ruleset, generation: u32, fresh: &Ruleset) -> Update {
        let missed = self.generation.replace(generation).map(|known| distance(known, generation));
        self.lost = false;
        self.renames.survey(fresh);
        Update {
            changes: object::changes(live, fresh),
            writer: Writer::Unknown(None),
            span: if matches!(missed, Some(0 | 1)) { Span::One } else { Span::Many },
            source: Source::Poll,
            since: std::mem::replace(&mut self.current_at, Instant::now()),
        }
    }

    /// Checks that events have told everything, and with `thorough` that they told it right.
    fn poll(&mut self, live: &Ruleset, thorough: bool) -> io::Result<Option<Update>> {
        let (began, generation) = (Instant::now(), self.session.generation()?);
        if self.generation != Some(generation) {
            self.session.settle()?;
            if let Some(update) = self.next_commit(live)? {
                return Ok(Some(update));
            }
            if !self.lost && self.generation.is_none_or(|known| distance(known, generation) > 0) {
                self.lose_track();
            }
        } else if thorough {
            let mut read = dump::once(&mut self.session, live, &self.interest);
            // Events are seldom wrong, and a dump beside a failing transaction can be.
            if read.as_ref().is_ok_and(|(at, fresh)| *at == generation && fresh != live) {
                read = dump::once(&mut self.session, live, &self.interest);
            }
            return match read {
                Ok((read_at, fresh)) if read_at == generation => {
                    Ok(Some(self.replace(live, generation, &fresh)))
                }
                Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
                // A commit came, and its events matter more than this check.
                _ => self.next_commit(live),
            };
        } else {
            self.current_at = began;
        }
        Ok(None)
    }

    /// What must be committed by itself, before the rest can be planned.
    fn preliminary(&self, plan: &Plan, live: &Ruleset, generation: u32) -> Option<Batch> {
        let renamed = self.renames.to_undo(plan, live);
        if !renamed.is_empty() {
            return Some(Batch::renaming(&renamed, generation));
        }
        // The kernel does not wake a dormant table and change its hooks in one transaction.
        let is_table = |edit: &&Edit| edit.key.kind == Kind::Table;
        let updates = |edit: &Edit| edit.live.is_some() && edit.want.is_some();
        let tables: Vec<_> = plan.iter().take_while(is_table).cloned().collect();
        (tables.len() < plan.len() && tables.iter().any(updates)).then(|| {
            let keep = |edit: Edit| Edit {
                want: edit.want.or_else(|| edit.live.as_ref().map(Arc::clone)),
                ..edit
            };
            let tables: Vec<_> = tables.into_iter().map(keep).collect();
            Batch::new(&tables, live, &|key, item| self.lens.refs(key, item), generation)
        })
    }
}

/// The writer who can stand for several commits: the first, if every owner would take them all
/// the same way.
fn spokesman(mut writers: Vec<Writer>, owners: &[Owner]) -> Option<Writer> {
    let roles = |writer: &Writer| match writer {
        Writer::Known(culprit) => Some(owners.iter().map(|owner| owner.wrote(culprit)).collect()),
        Writer::Nfmend => Some(vec![false; owners.len()]),
        Writer::Unknown(_) => None,
    };
    let first = roles(writers.first()?);
    let are_alike = writers[1..].iter().all(|other| first.is_some() && roles(other) == first);
    let named = writers.iter().position(|writer| *writer != Writer::Nfmend);
    are_alike.then(|| writers.swap_remove(named.unwrap_or(0)))
}

/// Finds whom to blame for a refused batch.
fn refusal(plan: &Plan, errors: &[(u32, i32)], errno: i32) -> Refusal {
    let reason = format!("the kernel refused it: {}", io::Error::from_raw_os_error(errno));
    let blamed =
        errors.iter().filter_map(|(sequence, _)| plan.get((*sequence as usize).checked_sub(1)?));
    let mut keys: Vec<_> = blamed.map(|edit| edit.key.clone()).collect();
    keys.dedup();
    match errno {
        libc::ERESTART => Refusal::Raced,
        _ if !keys.is_empty() => Refusal::Objects { keys, reason },
        // The final check for loops names no message, so the plan is halved until it passes.
        libc::ELOOP | libc::EMLINK | libc::EOPNOTSUPP | libc::EINVAL => {
            let keys = plan[plan.len() / 2..].iter().map(|edit| edit.key.clone()).collect();
            Refusal::Objects { keys, reason }
        }
        _ => Refusal::Whole(reason),
    }
}

impl Store for NftStore {
    fn name(&self) -> &'static str {
        "nf_tables"
    }

    fn backends(&self) -> &'static [Backend] {
        &[Backend::IptablesNft, Backend::Nftables]
    }

    fn lens(&self) -> &'static dyn Lens {
        self.lens
    }

    /// Other people's native tables can be large, and have no bearing on what is guarded.
    fn configure(&mut self, _settings: &Settings, owners: &[Owner]) {
        let claims: Vec<_> = owners.iter().flat_map(|owner| owner.claims.clone()).collect();
        self.interest = Box::new(move |scope| {
            scope.backend == Backend::IptablesNft || covered(&claims, &scope.table_key())
        });
        self.owners = owners.to_vec();
        self.lost = true;
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn next(&mut self, live: &Ruleset, look: Look) -> io::Result<Option<Update>> {
        let mut update = self.next_commit(live)?;
        if update.is_none() && !self.lost && look != Look::Events {
            update = self.poll(live, look == Look::Full)?;
        }
        if update.is_none() && self.lost {
            update = Some(self.reread(live)?);
        }
        Ok(update)
    }

    fn wipe_under_way(&mut self, live: &Ruleset) -> bool {
        wipe::is_under_way(&mut self.events, live, &self.owners, self.session.port())
    }

    fn apply(&mut self, plan: &Plan, live: &Ruleset) -> Result<(), Refusal> {
        let Some(generation) = self.generation.filter(|_| !self.lost) else {
            return Err(Refusal::Raced);
        };
        let batch = self.preliminary(plan, live, generation).unwrap_or_else(|| {
            Batch::new(plan, live, &|key, item| self.lens.refs(key, item), generation)
        });
        let failed = |error| Refusal::Whole(format!("the repair could not be sent: {error}"));
        self.handed_over = Some(Instant::now());
        let errors = self.session.send(&batch).map_err(failed)?;
        match errors.first() {
            None => Ok(()),
            Some(&(_, errno)) => {
                // The commit that came first may not have sent its events yet.
                self.session.settle().map_err(failed)?;
                Err(refusal(plan, &errors, errno))
            }
        }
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

    fn rereads(&self) -> u64 {
        self.rereads
    }
}
