//! Moves updates from one store to its guard, and plans back.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use super::OwnerLiveness;
use super::authors::Write;
use super::observer::Sighting;
use super::pods::PodWatch;
use super::state_file::SavedStore;
use crate::channel::{RepairResult, Report, Reporter};
use crate::config::Settings;
use crate::guard::attribution::suspects;
use crate::guard::{Action, AwaitedWriter, Guard, Input, Policy};
use crate::kernel::process::ProcessTracker;
use crate::kernel::store::{ReadMode, Store};
use crate::model::key::{Backend, Key};
use crate::model::owner::Owner;
use crate::model::reason::Decision;
use crate::model::service::DesiredState;
use crate::model::status::{OwnerStatus, WatcherStatus};
use crate::model::update::{ApplyError, Plan, Source, Span, Update, Writer};
use crate::owners::cni;
use crate::standby;
use crate::standby::Standby;

/// After this much work for one store, the others and the operator get a turn.
const MAX_UPDATES: usize = 1000;
const MAX_PLANS: usize = 16;
/// How long before a write is noticed its tool may have ended, on a busy machine.
const MAX_NOTICE_TIME: Duration = Duration::from_millis(500);
const MAX_NOTED_WRITES: usize = 256;
const MAX_SIGHTINGS: usize = 1024;
const MAX_POLL_SLACK: Duration = Duration::from_millis(20);

/// One store and its guard.
pub struct StoreReconciler {
    pub store: Box<dyn Store>,
    pub guard: Guard,
    /// Why the last read failed. Until one succeeds, nothing is repaired.
    pub error: Option<String>,
    /// It has more to do at once.
    pub is_behind: bool,
    /// No event was waiting at this time, so later ones happened after it.
    pub quiet_at: Instant,
    next_poll: Instant,
    next_reread: Instant,
    /// The time up to which the saved state was right, until the first read.
    resumed: Option<Instant>,
    has_read: bool,
    /// What the guard has asked of the rest of the loop.
    pub requests: Vec<Action>,
    /// Where the store can hold the CNI plugins' rules.
    pods: Option<PodWatch>,
    /// The latest writes by others than nfmend and kube-proxy, until the tracer takes them.
    pub writes: VecDeque<Write>,
    /// Those that may show what a pod or a pod network owns, until the observer takes them.
    pub sightings: Vec<Sighting>,
}

/// What a reconciler needs of the loop.
pub struct LoopContext<'a> {
    pub settings: &'a Settings,
    pub policy: &'a Policy,
    pub liveness: &'a mut OwnerLiveness,
    pub reporter: &'a Reporter,
    pub desired: Option<&'a DesiredState>,
    pub standby: &'a mut Standby,
    /// The standby copies this reconciler's store.
    pub feeds_standby: bool,
}

impl StoreReconciler {
    pub fn new(store: Box<dyn Store>, guard: Guard, state_dir: &Path, now: Instant) -> Self {
        let has_pods = store.backends().iter().any(|&backend| cni::owner().claims_on(backend));
        let pods =
            has_pods.then(|| PodWatch::new(state_dir.join(format!("pods-{}", store.name()))));
        Self {
            pods,
            store,
            guard,
            error: None,
            is_behind: false,
            quiet_at: now,
            next_poll: now,
            next_reread: now,
            resumed: None,
            has_read: false,
            requests: Vec::new(),
            writes: VecDeque::new(),
            sightings: Vec::new(),
        }
    }

    /// Gives the guard an input, and keeps the actions that are for the rest of the loop.
    pub fn tell(&mut self, input: Input<'_>, now: Instant) {
        let writer = match &input {
            Input::Update(update) => Some(update.writer.name().to_owned()),
            _ => None,
        };
        for action in self.guard.handle(input, now) {
            self.take(action, writer.as_deref());
        }
    }

    fn take(&mut self, action: Action, writer: Option<&str>) {
        match action {
            Action::Decided(Decision { reason, key, objects }) => {
                let (label, text) = (reason.label(), reason.explanation());
                tracing::debug!(reason = label, object = %key, objects, writer, "{text}");
            }
            request => self.requests.push(request),
        }
    }

    fn forget_departed_pods(&mut self, is_poll: bool) {
        let Some(pods) = &mut self.pods else { return };
        for action in pods.forget_departed(&mut self.guard, is_poll) {
            self.take(action, None);
        }
    }

    pub fn resume(&mut self, saved: SavedStore, since: Instant, now: Instant) {
        if let Some(generation) = saved.generation {
            self.store.resume_from(generation);
        }
        self.store.resume_volatile_sets(saved.volatile_sets);
        self.tell(Input::Restore(saved.guard, since), now);
        self.resumed = Some(since);
    }

    pub fn save(&self) -> SavedStore {
        SavedStore {
            name: self.store.name().into(),
            generation: self.store.generation(),
            guard: self.guard.save(),
            volatile_sets: self.store.volatile_sets(),
        }
    }

    pub fn reconfigure(&mut self, settings: &Settings, policy: &Policy, now: Instant) {
        self.tell(Input::Reconfigure(policy.clone()), now);
        self.configure_store(settings, &policy.owners, now);
    }

    pub fn configure_store(&mut self, settings: &Settings, owners: &[Owner], now: Instant) {
        self.store.configure(settings, owners);
        (self.next_poll, self.next_reread) = (now, now);
    }

    pub fn is_ready(&self) -> bool {
        self.has_read && self.error.is_none()
    }

    pub fn status(&self) -> WatcherStatus {
        WatcherStatus {
            name: self.store.name().into(),
            error: self.error.clone(),
            rereads: self.store.rereads(),
        }
    }

    /// What cannot be read is not known to be in sync.
    pub fn owner_statuses(&self, now: Instant) -> Vec<OwnerStatus> {
        let mut statuses = self.guard.status(self.store.backends(), now);
        statuses.iter_mut().for_each(|status| status.in_sync &= self.is_ready());
        statuses
    }

    pub fn next_due(&self, now: Instant) -> Instant {
        if self.is_behind {
            now
        } else {
            self.guard.next_due(now).map_or(self.next_poll, |due| due.min(self.next_poll))
        }
    }

    /// How early a poll may come, so that stores share a wake-up.
    fn poll_slack(&self) -> Duration {
        MAX_POLL_SLACK.min(self.store.poll_interval().unwrap_or(MAX_POLL_SLACK) / 4)
    }

    /// Brings a slow poll forward to this tick if it would fall before the next. Much of an idle
    /// daemon's CPU time goes into waking up.
    pub fn align_poll(&mut self, settings: &Settings, now: Instant, next_tick: Instant) {
        let is_slow = now + self.poll_interval(settings) >= next_tick;
        if is_slow && self.next_poll + self.poll_slack() < next_tick {
            self.next_poll = self.next_poll.min(now);
        }
    }

    fn poll_interval(&self, settings: &Settings) -> Duration {
        self.store.poll_interval().unwrap_or(settings.poll_interval)
    }

    /// The read that is due.
    pub fn due_read(&self, is_readable: bool, now: Instant) -> Option<ReadMode> {
        if is_readable || self.is_behind {
            Some(ReadMode::Events)
        } else if now + self.poll_slack() < self.next_poll {
            None
        } else {
            Some(if now >= self.next_reread { ReadMode::Full } else { ReadMode::Poll })
        }
    }

    /// Brings the guard up to date. Returns whether anything happened.
    pub fn read(&mut self, first: ReadMode, context: &mut LoopContext<'_>) -> bool {
        let (began, mut mode, mut updates) = (Instant::now(), first, 0);
        let outcome = loop {
            let asked = Instant::now();
            if context.feeds_standby && self.store.wipe_under_way(self.guard.live()) {
                self.tell(Input::WipeUnderWay, asked);
                self.update_standby(context);
            }
            let mut update = match self.store.next(self.guard.live(), mode) {
                Ok(Some(update)) => update,
                Ok(None) => break Ok(asked),
                Err(error) => break Err(error),
            };
            if let Some(since) = self.resumed.take() {
                update.since = since;
                update.span =
                    if self.store.generation().is_some() { update.span } else { Span::Many };
            } else if update.source == Source::Event {
                update.since = update.since.min(self.quiet_at);
            }
            // An owner that exited a moment ago makes this write a tear-down.
            if update.writer != Writer::Nfmend {
                self.tell(
                    Input::Presence(context.liveness.refresh(context.policy, Some(&self.guard))),
                    Instant::now(),
                );
                self.note_write(&update, context.policy);
            }
            let unnamed_since = matches!(update.writer, Writer::Unknown(_)).then_some(update.since);
            self.tell(Input::Update(update), Instant::now());
            if let Some(since) = unnamed_since {
                self.name_suspects(since, context);
            }
            (mode, updates) = (ReadMode::Events, updates + 1);
            if updates == MAX_UPDATES {
                break Ok(self.quiet_at);
            }
        };
        if self.store.take_retry() {
            self.tell(Input::Retry, Instant::now());
        }
        self.is_behind = updates == MAX_UPDATES;
        let interval = self.poll_interval(context.settings);
        self.next_poll = if first == ReadMode::Events {
            self.next_poll.min(began + interval)
        } else {
            began + interval
        };

        let error = outcome.as_ref().err().map(ToString::to_string);
        if let (Some(error), None) = (&error, &self.error) {
            tracing::warn!(
                store = self.store.name(),
                error,
                "cannot read the kernel; trying again"
            );
        }
        let has_news = updates > 0 || error != self.error || !self.has_read;
        self.error = error;
        if let Ok(quiet_at) = outcome {
            self.quiet_at = quiet_at;
            self.forget_departed_pods(first != ReadMode::Events);
            if first == ReadMode::Full {
                self.tell(Input::InitialReadDone, Instant::now());
                (self.has_read, self.resumed) = (true, None);
                self.next_reread = began + context.settings.reread_interval;
            }
        }
        has_news
    }

    /// A script's write is unnamed when it coincides with an owner's, or its tool reuses an id.
    fn name_suspects(&mut self, since: Instant, context: &LoopContext<'_>) {
        if !self.has_read || !self.guard.is_waiting(Instant::now()) {
            return;
        }
        let since = since.checked_sub(MAX_NOTICE_TIME).unwrap_or(since);
        let runs = context.liveness.processes.rule_writers_since(since);
        if let Some(writer) = suspects(runs, &context.policy.owners) {
            self.tell(Input::Suspects(&writer), Instant::now());
        }
    }

    fn note_write(&mut self, update: &Update, policy: &Policy) {
        let mut proxy = policy.owners.iter().filter(|owner| owner.profile.routes_services);
        let is_sync =
            matches!(&update.writer, Writer::Known(it) if proxy.any(|owner| owner.wrote(it)));
        if self.has_read && !is_sync && !update.changes.is_empty() {
            if self.writes.len() == MAX_NOTED_WRITES {
                self.writes.pop_front();
            }
            self.writes.push_back(Write::of(update, self.guard.live()));
            if self.sightings.len() < MAX_SIGHTINGS {
                self.sightings.extend(Sighting::of(update, self.guard.live(), &policy.owners));
            }
        }
    }

    /// Repairs until nothing more can be. Returns whether it tried anything.
    pub fn repair(&mut self, context: &mut LoopContext<'_>) -> bool {
        let mut has_tried = false;
        for _ in 0..MAX_PLANS {
            let plan =
                if self.is_ready() && !self.is_behind { self.next_plan(context) } else { None };
            self.update_standby(context);
            let Some(plan) = plan else { return has_tried };
            self.apply(plan, context);
            has_tried = true;
        }
        self.is_behind = true;
        true
    }

    /// Asks the guard for a plan, and again if a writer that it waits for turns out to be idle.
    fn next_plan(&mut self, context: &mut LoopContext<'_>) -> Option<Plan> {
        if self.guard.is_waiting(Instant::now()) {
            for writer in self.store.take_untracked_writers() {
                self.tell(Input::UntrackedWrite(&writer), Instant::now());
            }
        }
        loop {
            self.forget_departed_pods(false);
            let standby_load =
                if context.feeds_standby { context.standby.load_time() } else { None };
            let is_carried = &|lost: &[Key], expected: &_, live: &_| {
                context.feeds_standby && context.standby.carries(lost, expected, live)
            };
            let input = Input::CaughtUp { desired: context.desired, standby_load, is_carried };
            let (mut plan, mut is_released) = (None, false);
            for action in self.guard.handle(input, Instant::now()) {
                match action {
                    Action::Apply(edits) => plan = Some(edits),
                    Action::WatchWriter(writer) => {
                        self.update_standby(context);
                        if !is_working(&context.liveness.processes, &writer) {
                            self.tell(Input::WriterIdle(&writer.writer), Instant::now());
                            is_released = true;
                        }
                    }
                    other => self.take(other, None),
                }
            }
            if !is_released {
                return plan;
            }
        }
    }

    fn apply(&mut self, plan: Plan, context: &mut LoopContext<'_>) {
        // nf_tables takes one transaction at a time, and the standby's must go first.
        if self.store.generation().is_some() {
            context.standby.await_load();
        }
        let (began, is_repair) = (Instant::now(), !self.guard.is_canary_deletion(&plan));
        let answer = self.store.apply(&plan, self.guard.live());
        let (sent, now) = (self.store.handed_over().unwrap_or(began).max(began), Instant::now());
        self.tell(Input::Applied { plan: &plan, answer: &answer, sent }, now);
        // Deleting a canary chain is no repair.
        if is_repair {
            count(&plan, &answer, context.reporter);
        }
        drop(plan);
        if answer.is_ok() {
            self.quiet_at = now;
        }
        self.read(
            if answer == Err(ApplyError::Conflict) { ReadMode::Poll } else { ReadMode::Events },
            context,
        );
    }

    /// Passes the rules' changes to the standby, and raises or lowers it as the guard wants.
    pub fn update_standby(&mut self, context: &mut LoopContext<'_>) {
        context.standby.note_commits(&self.store.take_standby_commits());
        if !context.feeds_standby {
            return;
        }
        let (expected, live) = (self.guard.expected(), self.guard.live());
        let source = standby::Source { store: self.store.name(), expected, live };
        let is_current = self.is_ready() && self.guard.can_serve(Instant::now());
        context.standby.follow(is_current.then_some(source));
        context.standby.set_raised(self.guard.needs_standby());
    }
}

fn is_working(processes: &ProcessTracker, awaited: &AwaitedWriter) -> bool {
    awaited.writer.runs().iter().any(|run| {
        if awaited.is_tool_only {
            processes.is_tool_running(run)
        } else {
            processes.is_working(run, awaited.since)
        }
    })
}

fn count(plan: &Plan, answer: &Result<(), ApplyError>, reporter: &Reporter) {
    let result = match answer {
        Ok(()) => RepairResult::Ok,
        Err(ApplyError::Conflict) => RepairResult::Raced,
        Err(ApplyError::Locked(_)) => return,
        Err(_) => RepairResult::Refused,
    };
    for &backend in Backend::ALL {
        if plan.iter().any(|edit| edit.key.scope.backend == backend) {
            reporter.send(Report::Repair(backend, result));
        }
    }
}
