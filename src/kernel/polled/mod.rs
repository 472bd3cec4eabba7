//! One store for every back end that is read whole and written an object at a time.

pub mod attribution;
pub mod pace;
#[cfg(test)]
pub mod rig;
pub mod sockopt;

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::pace::Pace;
use super::netlink::socket::Socket;
use super::store::{ReadMode, Store};
use crate::config::Settings;
use crate::model::HashSet;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Family, Key};
use crate::model::object::{self, Item, Object, Ruleset, Version, items_of};
use crate::model::owner::Owner;
use crate::model::update::{ApplyError, Edit, Plan, Source, Span, Update, Writer, WriterProcess};
use crate::wire::netlink::message::Message;

const RELAXED_SHARE_FACTOR: u32 = 20;
const MIN_POLL: Duration = Duration::from_millis(2);
const MAX_WAIT_FOR_WRITER: Duration = Duration::from_secs(1);

/// New versions of objects; `None` for one that is gone.
pub type Changes = Vec<(Key, Version)>;

/// What differs from one such back end to the next.
pub trait Subsystem: Send {
    const BACKEND: &'static [Backend; 1];
    /// Routine reads may take one part in this many of a core.
    const IDLE_SHARE: u32;

    fn decoder(&self) -> &'static dyn RuleDecoder;

    fn configure(&mut self, settings: &Settings, owners: &[Owner]);

    /// See `Store::set_service_families`.
    fn set_service_families(&mut self, _families: &[Family]) {}

    /// With a wake-up, polling is only a backstop and is done at the slow interval.
    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// If not, nothing in it is guarded strictly, and it is polled slowly and read seldom.
    fn is_urgent(&self) -> bool {
        true
    }

    /// Drains the wake-up or makes a cheap check. True if a read is called for.
    fn has_changes(&mut self) -> io::Result<bool> {
        Ok(false)
    }

    /// Whether a read now would catch a program halfway. It must be cheap.
    fn is_being_written(&self) -> bool {
        false
    }

    /// Everything that it guards, as it is now.
    fn read(&mut self, live: &Ruleset) -> io::Result<Ruleset>;

    /// How long to hold these changes back, where what comes next tells who made them.
    fn patience(&mut self, _changes: &Changes, _live: &Ruleset, _since: Instant) -> Duration {
        Duration::ZERO
    }

    /// The writer of each change to `live`, all of them made after `since`.
    fn blame(&mut self, changes: &Changes, _live: &Ruleset, _since: Instant) -> Vec<Writer> {
        vec![Writer::Unknown(None); changes.len()]
    }

    /// See `Store::take_unclaimed`.
    fn take_unclaimed(&mut self) -> Vec<(Key, WriterProcess)> {
        Vec::new()
    }

    /// Whether a change that was just blamed was part of a `Span::Sweep`.
    fn is_swept(&self, _key: &Key) -> bool {
        false
    }

    /// The missing objects that the last read showed to be of no more use.
    fn take_obsolete(&mut self) -> Vec<Key> {
        Vec::new()
    }

    /// The error is a reason that an operator can act on. `WouldBlock` says that an event will
    /// tell when the edit can be made.
    fn write(&mut self, edit: &Edit) -> io::Result<()>;

    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Passes every waiting event to `each`. True if some were lost.
pub fn drain(events: &mut Socket, mut each: impl FnMut(Message<'_>)) -> io::Result<bool> {
    let mut lost = false;
    loop {
        match events.receive() {
            Ok(Some(messages)) => messages.for_each(&mut each),
            Ok(None) => return Ok(lost),
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => lost = true,
            Err(error) => return Err(error),
        }
    }
}

/// An object whose items are members: sorted by `id`, and distinct.
pub fn with_members(handle: u64, attrs: &[u8], mut items: Vec<Item>) -> Arc<Object> {
    items.sort_by_key(|item| item.id);
    items.dedup_by_key(|item| item.id);
    Arc::new(Object { handle, is_base_chain: false, attrs: attrs.into(), items })
}

/// The member of `version` that has the identity of `item`.
pub fn counterpart<'a>(version: &'a Version, item: &Item) -> Option<&'a Item> {
    let items = items_of(version.as_ref());
    items.get(items.binary_search_by_key(&item.id, |other| other.id).ok()?)
}

/// The members of `version` that `other` lacks, or holds in another form.
pub fn only_in<'a>(version: &'a Version, other: &'a Version) -> impl Iterator<Item = &'a Item> {
    let differs = |item: &&Item| counterpart(other, item).is_none_or(|twin| twin.hash != item.hash);
    items_of(version.as_ref()).iter().filter(differs)
}

/// The `Store` for any `Subsystem`.
pub struct Polled<S> {
    system: S,
    queue: VecDeque<Update>,
    pace: Pace,
    fast_poll: Duration,
    slow_poll: Duration,
    in_use: bool,
    /// The last read worked, so the next one covers a single interval.
    continuous: bool,
    looked_at: Instant,
    /// A read is called for, by a change that had not happened at this moment.
    dirty_since: Option<Instant>,
    /// Changes have been seen at this time, and are held back until the other.
    held: Option<(Instant, Instant)>,
    refused: bool,
    may_retry: bool,
}

impl<S: Subsystem + 'static> Polled<S> {
    pub fn boxed(system: S) -> Box<dyn Store> {
        let (defaults, now) = (Settings::default(), Instant::now());
        Box::new(Self {
            system,
            queue: VecDeque::new(),
            pace: Pace::new(S::IDLE_SHARE, now),
            fast_poll: defaults.fast_poll_interval,
            slow_poll: defaults.poll_interval,
            in_use: false,
            continuous: false,
            looked_at: now,
            dirty_since: None,
            held: None,
            refused: false,
            may_retry: false,
        })
    }

    fn read(&mut self, live: &Ruleset) -> io::Result<Ruleset> {
        for _ in 0..4 {
            match self.system.read(live) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
        self.system.read(live)
    }

    /// A dump can overlap a flush and show half of it, which would pass for the owner's own
    /// removals. So a read that shows losses is repeated until they stop growing.
    fn read_settled(&mut self, live: &Ruleset) -> io::Result<Changes> {
        let mut lost_before = 0;
        for tries_left in (0..4).rev() {
            let reading = Pace::start();
            let changes = object::changes(live, &self.read(live)?);
            self.pace.record(reading.at, reading.cost());
            let lost = losses(&changes, live);
            if lost <= lost_before || tries_left == 0 {
                return Ok(changes);
            }
            lost_before = lost;
        }
        Ok(Vec::new())
    }

    fn waits_for_writer(&self, now: Instant) -> bool {
        self.dirty_since.is_some_and(|since| now < since + MAX_WAIT_FOR_WRITER)
            && self.system.is_being_written()
    }

    fn catch_up(&mut self, live: &Ruleset) -> io::Result<()> {
        let last_read = self.pace.read_at();
        let continuous = std::mem::take(&mut self.continuous);
        let changes = self.read_settled(live)?;
        let now = Instant::now();
        let seen_at = self.held.take().map_or(now, |(seen_at, _)| seen_at);
        let until = seen_at + self.system.patience(&changes, live, last_read);
        if now < until {
            (self.held, self.continuous) = (Some((seen_at, until)), continuous);
            self.dirty_since.get_or_insert(last_read);
            self.pace.record(last_read, self.pace.cost());
            return Ok(());
        }
        self.continuous = true;
        let dirty_since = self.dirty_since.take();
        let woken = dirty_since.is_some() && self.system.wakeup().is_some();
        let source = if woken { Source::Event } else { Source::Poll };
        let since = dirty_since.unwrap_or(last_read);

        let writers = self.system.blame(&changes, live, last_read);
        for (change, writer) in changes.into_iter().zip(writers) {
            let (writer, span) = match continuous {
                true if self.system.is_swept(&change.0) => (writer, Span::Sweep),
                true => (writer, Span::One),
                false => (Writer::Unknown(None), Span::Many),
            };
            match self
                .queue
                .iter_mut()
                .find(|update| update.span == span && update.writer == writer)
            {
                Some(update) => update.changes.push(change),
                None => self.queue.push_back(Update {
                    changes: vec![change],
                    writer,
                    span,
                    source,
                    since,
                }),
            }
        }
        let obsolete = self.system.take_obsolete();
        if !obsolete.is_empty() {
            let changes = obsolete.into_iter().map(|key| (key, None)).collect();
            let (writer, span) = (Writer::Unknown(None), Span::One);
            self.queue.push_back(Update { changes, writer, span, source, since });
        }
        self.may_retry |= woken && std::mem::take(&mut self.refused);
        Ok(())
    }

    /// Reports what a repair left, which for a failed edit has to be read.
    fn report_own(&mut self, plan: &Plan, failed: &[Key], live: &Ruleset) {
        let after = if failed.is_empty() { None } else { self.read(live).ok() };
        let failed: HashSet<_> = failed.iter().collect();
        let result = |edit: &Edit| {
            if !failed.contains(&edit.key) {
                return Some((edit.key.clone(), edit.want.clone()));
            }
            let version = after.as_ref()?.get(&edit.key).cloned();
            (version != edit.live).then(|| (edit.key.clone(), version))
        };
        let changes: Changes = plan.iter().filter_map(result).collect();
        if !changes.is_empty() {
            let (writer, span, source) = (Writer::Nfmend, Span::One, Source::Event);
            self.queue.push_back(Update { changes, writer, span, source, since: Instant::now() });
        }
    }
}

fn is_wait(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// How many objects and items fewer there are in the objects that shrank.
fn losses(changes: &Changes, live: &Ruleset) -> usize {
    let size = |version: Option<_>| usize::from(version.is_some()) + items_of(version).len();
    changes.iter().map(|(key, new)| size(live.get(key)).saturating_sub(size(new.as_ref()))).sum()
}

impl<S: Subsystem + 'static> Store for Polled<S> {
    fn name(&self) -> &'static str {
        S::BACKEND[0].label()
    }

    fn backends(&self) -> &'static [Backend] {
        S::BACKEND
    }

    fn decoder(&self) -> &'static dyn RuleDecoder {
        self.system.decoder()
    }

    fn configure(&mut self, settings: &Settings, owners: &[Owner]) {
        (self.fast_poll, self.slow_poll) = (settings.fast_poll_interval, settings.poll_interval);
        self.system.configure(settings, owners);
    }

    fn set_service_families(&mut self, families: &[Family]) {
        self.system.set_service_families(families);
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        self.system.wakeup()
    }

    fn poll_interval(&self) -> Option<Duration> {
        if let Some((_, until)) = self.held {
            return Some(until.saturating_duration_since(Instant::now()).max(MIN_POLL));
        }
        if self.continuous && self.dirty_since.is_some() && self.system.wakeup().is_some() {
            return Some(self.pace.until_it_may_hurry(Instant::now()).max(MIN_POLL));
        }
        let fast = self.dirty_since.is_some()
            || self.in_use && self.system.wakeup().is_none() && self.system.is_urgent();
        Some(if fast { self.fast_poll } else { self.slow_poll })
    }

    fn take_retry(&mut self) -> bool {
        std::mem::take(&mut self.may_retry)
    }

    fn next(&mut self, live: &Ruleset, look: ReadMode) -> io::Result<Option<Update>> {
        self.in_use = !live.is_empty();
        self.pace.share =
            S::IDLE_SHARE * if self.system.is_urgent() { 1 } else { RELAXED_SHARE_FACTOR };
        let has_events = self.system.wakeup().is_some();
        if self.queue.is_empty()
            && (has_events || look != ReadMode::Events || self.dirty_since.is_some())
        {
            let now = Instant::now();
            if self.system.has_changes()? {
                self.dirty_since.get_or_insert(if has_events { now } else { self.looked_at });
            }
            self.looked_at = now;
            let is_held = self.held.is_some_and(|(_, until)| now < until);
            if look != ReadMode::Full && (is_held || self.waits_for_writer(now)) {
                return Ok(None);
            }
            let called_for =
                self.held.is_some() || self.dirty_since.is_some() && self.pace.may_hurry(now);
            if called_for
                || look == ReadMode::Full
                || look == ReadMode::Poll && self.pace.is_due(now)
            {
                self.catch_up(live)?;
            }
        }
        Ok(self.queue.pop_front())
    }

    fn take_unclaimed(&mut self) -> Vec<(Key, WriterProcess)> {
        self.system.take_unclaimed()
    }

    fn is_verifying(&self) -> bool {
        self.held.is_some()
    }

    fn apply(&mut self, plan: &Plan, live: &Ruleset) -> Result<(), ApplyError> {
        if self.held.is_some() {
            return Err(ApplyError::Locked("another program is still writing".into()));
        }
        let unreadable =
            |error| ApplyError::Whole(format!("cannot read {}: {error}", S::BACKEND[0]));
        let current = self.read(live).map_err(unreadable)?;
        let moved = |edit: &Edit| current.get(&edit.key) != edit.live.as_ref();
        if !self.queue.is_empty() || plan.iter().any(moved) {
            self.dirty_since.get_or_insert(self.looked_at);
            return Err(ApplyError::Conflict);
        }
        let (mut keys, mut failure) = (Vec::new(), None);
        for edit in plan {
            if let Err(error) = self.system.write(edit) {
                keys.push(edit.key.clone());
                // A refusal says more than a wait.
                if failure.as_ref().is_none_or(|first| is_wait(first) && !is_wait(&error)) {
                    failure = Some(error);
                }
            }
        }
        self.report_own(plan, &keys, live);
        // The cheap check compares with the last read, which saw the damage.
        if self.system.wakeup().is_none() {
            self.dirty_since.get_or_insert(Instant::now());
        }
        self.refused |= failure.is_some();
        match failure {
            None => Ok(()),
            Some(error) if is_wait(&error) && keys.len() == plan.len() => {
                Err(ApplyError::Locked(error.to_string()))
            }
            // The rest is planned again at once, and then waits.
            Some(error) if is_wait(&error) => Ok(()),
            Some(error) => Err(ApplyError::Objects { keys, reason: error.to_string() }),
        }
    }

    fn warnings(&self) -> Vec<String> {
        self.system.warnings()
    }
}

#[cfg(test)]
mod tests {
    use super::rig::Rig;
    use super::*;
    use crate::model::key::{Kind, Scope};
    use crate::rules::route::RouteDecoder;

    /// Gains one object after its first read, and wants that held back.
    struct Hesitant(Duration, usize);

    impl Subsystem for Hesitant {
        const BACKEND: &'static [Backend; 1] = &[Backend::Route];
        const IDLE_SHARE: u32 = 1;

        fn decoder(&self) -> &'static dyn RuleDecoder {
            &RouteDecoder
        }

        fn configure(&mut self, _: &Settings, _: &[Owner]) {}

        fn read(&mut self, _: &Ruleset) -> io::Result<Ruleset> {
            self.1 += 1;
            let key = Scope::new(Backend::Route, Family::Ipv4, "").key(Kind::Route, "new");
            Ok((self.1 > 1).then(|| (key, Arc::default())).into_iter().collect())
        }

        fn patience(&mut self, changes: &Changes, _: &Ruleset, _: Instant) -> Duration {
            self.0 * changes.len() as u32
        }

        fn write(&mut self, _: &Edit) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn held_changes_come_at_a_later_look_and_no_look_waits_for_them() {
        let mut rig = Rig::new(Polled::boxed(Hesitant(Duration::from_secs(3600), 0)), Vec::new());
        assert!(rig.look(ReadMode::Full).is_empty() && rig.store.is_verifying());

        let mut rig = Rig::new(Polled::boxed(Hesitant(Duration::from_millis(20), 0)), Vec::new());
        assert_eq!(rig.wait(ReadMode::Poll)[0].span, Span::One);
        assert!(!rig.store.is_verifying());
    }
}
