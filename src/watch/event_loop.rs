//! One turn of the loop: wait, read, repair, and only then everything else.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::reconciler::{LoopContext, StoreReconciler};
use super::{Watch, attribution_warning};
use crate::channel::Report;
use crate::guard::{Action, Guard, Input, Suspension};
use crate::kernel::store::ReadMode;
use crate::kernel::sysctl::service_families;
use crate::model::incident::MAX_NAMED;
use crate::model::key::Backend;
use crate::model::status::Status;

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
const MAX_HOUSEKEEPING_DELAY: Duration = Duration::from_millis(200);
/// A wait shorter than this found its event already there.
const NO_SLEEP: Duration = Duration::from_micros(50);

impl Watch {
    pub(super) fn run(mut self) -> anyhow::Result<()> {
        self.refresh_presence(Instant::now());
        // Commands come first, so that a pause that was carried over is in force from the start.
        let (mut readable, mut is_woken) = (vec![false; self.reconcilers.len()], true);
        loop {
            let mut has_news = is_woken;
            if is_woken && self.handle_commands() == ControlFlow::Break(()) {
                self.stop();
                return Ok(());
            }
            self.apply_suspension(Instant::now());
            for (index, is_readable) in readable.into_iter().enumerate() {
                has_news |= self.serve(index, is_readable);
            }
            let now = Instant::now();
            self.answer_checks();
            self.has_untold_news |= has_news;
            if self.is_housekeeping_due(now) {
                self.housekeeping(now);
            }
            (readable, is_woken) = self.wait().context("cannot wait for events")?;
        }
    }

    /// A large ruleset takes milliseconds to summarise and save, so that waits while a repair is
    /// about to start.
    fn is_housekeeping_due(&self, now: Instant) -> bool {
        if self.is_waiting_for_a_writer(now) {
            return now >= self.next_housekeeping + MAX_HOUSEKEEPING_DELAY;
        }
        self.has_untold_news
            || now + HOUSEKEEPING_INTERVAL / 10 >= self.next_housekeeping
            || self.saver.next_due().is_some_and(|due| due <= now)
    }

    pub(super) fn is_waiting_for_a_writer(&self, now: Instant) -> bool {
        self.wraps == 0
            && self.guards().any(|guard| guard.is_waiting(now) && guard.slow_script(now).is_none())
    }

    pub(super) fn reconciler(&mut self, index: usize) -> (&mut StoreReconciler, LoopContext<'_>) {
        let Self { settings, policy, liveness, channels, api_check, reconcilers, standby, .. } =
            self;
        let (reporter, desired) = (&channels.reporter, api_check.desired());
        let feeds_standby = index == self.standby_source;
        let context =
            LoopContext { settings, policy, liveness, reporter, desired, standby, feeds_standby };
        (&mut reconcilers[index], context)
    }

    pub(super) fn serve(&mut self, index: usize, is_readable: bool) -> bool {
        let (reconciler, mut context) = self.reconciler(index);
        let has_read = reconciler
            .due_read(is_readable, Instant::now())
            .is_some_and(|mode| reconciler.read(mode, &mut context));
        let has_tried = reconciler.repair(&mut context);
        self.perform(index) | has_read | has_tried
    }

    /// Repairs in every store, without reading them first.
    pub(super) fn serve_all(&mut self) {
        for index in 0..self.reconcilers.len() {
            self.has_untold_news |= self.serve(index, false);
        }
    }

    pub(super) fn guards(&self) -> impl Iterator<Item = &Guard> {
        self.reconcilers.iter().map(|reconciler| &reconciler.guard)
    }

    /// Gives every guard the same input.
    pub(super) fn tell_all<'a>(&mut self, input: impl Fn() -> Input<'a>, now: Instant) {
        self.reconcilers.iter_mut().for_each(|reconciler| reconciler.tell(input(), now));
    }

    pub(super) fn refresh_presence(&mut self, now: Instant) {
        let mut in_use = Vec::new();
        for (id, owner) in self.policy.owners.iter().enumerate() {
            in_use.push(
                self.observer.knows(owner) || self.guards().any(|it| it.holds_objects_of(id)),
            );
        }
        if in_use != self.liveness.in_use {
            self.liveness.in_use = in_use;
            self.configure_for_detected(now);
        }
        let presence = self.liveness.refresh(&self.policy, None).to_vec();
        self.tell_all(|| Input::Presence(&presence), now);
    }

    /// Routes and ipsets cost time to watch, so they are read only for a detected owner that has
    /// rules here.
    pub(super) fn configure_for_detected(&mut self, now: Instant) {
        let owners = self.policy.owners.iter().zip(&self.liveness.in_use);
        let owners = owners.filter(|(owner, in_use)| **in_use || !owner.is_detected);
        let owners: Vec<_> = owners.map(|(owner, _)| owner.clone()).collect();
        for reconciler in &mut self.reconcilers {
            if matches!(reconciler.store.backends(), [Backend::Route | Backend::Ipset]) {
                reconciler.configure_store(&self.settings, &owners, now);
            }
        }
    }

    /// Does what a guard has asked for. Returns whether there was anything.
    fn perform(&mut self, index: usize) -> bool {
        let actions = std::mem::take(&mut self.reconcilers[index].requests);
        let is_news = actions.iter().any(|action| !matches!(action, Action::Confirm));
        for action in actions {
            match action {
                Action::Report(report) => {
                    if report.repair.is_some() {
                        self.tracer.prober.probes.hasten(Instant::now());
                    }
                    self.note_damage(&report, Instant::now());
                    let untracked = self.untracked_tables_written_by(&report.writer);
                    let reconciler = &self.reconcilers[index];
                    let (decoder, guard) = (reconciler.store.decoder(), &reconciler.guard);
                    self.post_repair.take(
                        report,
                        decoder,
                        guard.expected(),
                        guard.live(),
                        untracked,
                        &self.standby,
                    );
                }
                Action::Fight { backend, owner, writer, objects } => {
                    let objects = objects.iter().take(MAX_NAMED).map(ToString::to_string);
                    tracing::warn!(
                        writer,
                        owner,
                        %backend,
                        objects = Vec::from_iter(objects).join(", "),
                        "fight: a program keeps undoing repairs, so nfmend is backing off; \
                         stop it, or add it to the owner's `writers`"
                    );
                    self.channels.reporter.send(Report::Fight { backend, owner });
                }
                Action::Warn(text) => tracing::warn!("{text}"),
                Action::FindOwners => self.liveness.processes.list_soon(),
                Action::Confirm => self.api_check.confirm(Instant::now()),
                Action::Resync(reason) => self.resync.note_doubt(reason, Instant::now()),
                Action::Synced(backend) => {
                    self.tell_all(|| Input::Synced(backend), Instant::now());
                    self.reconcilers.iter_mut().for_each(|reconciler| reconciler.is_behind = true);
                }
                // The reconciler handles these itself.
                Action::Apply(_) | Action::WatchWriter(..) | Action::Decided(_) => {}
            }
        }
        is_news
    }

    pub(super) fn apply_suspension(&mut self, now: Instant) {
        if self.paused_until.take_if(|until| now >= *until).is_some() {
            tracing::info!("the pause is over; repairs resume");
        }
        let suspension = if self.settings.audit {
            Some(Suspension::Audit)
        } else {
            self.paused_until.map(|_| Suspension::Paused)
        };
        self.tell_all(|| Input::Suspension(suspension), now);
    }

    /// Whatever is not urgent.
    pub(super) fn housekeeping(&mut self, now: Instant) {
        let is_tick = now + HOUSEKEEPING_INTERVAL / 10 >= self.next_housekeeping;
        if is_tick {
            self.next_housekeeping = now + HOUSEKEEPING_INTERVAL;
            self.refresh_presence(now);
            self.tell_all(|| Input::Tick, now);
            let families: Vec<_> =
                self.guards().flat_map(|guard| service_families(guard.expected())).collect();
            for reconciler in &mut self.reconcilers {
                reconciler.store.set_service_families(&families);
                reconciler.align_poll(&self.settings, now, self.next_housekeeping);
            }
        }
        self.has_untold_news = false;
        self.tend_observer(is_tick, now);
        self.tend_standby();
        self.compare_with_api(now);
        self.tend_tracer(is_tick, now);
        self.resync_if_due(now);
        self.saver.tend(&self.reconcilers, self.tracer.health.outages(), now);

        // Published before the incidents, so that whoever sees one finds the gauges up to date.
        let status = self.status(now);
        self.channels.status.send_if_modified(|published| {
            published.replace(status.clone()).as_ref() != Some(&status)
        });
        let is_ready = self.reconcilers.iter().all(StoreReconciler::is_ready);
        self.channels.heartbeat.beat(is_ready && self.tracer.health.status().is_some());
        self.post_repair.deliver();
    }

    /// Has the standby copy the store that holds most of kube-proxy's chains.
    fn tend_standby(&mut self) {
        let objects = |index: usize| self.reconcilers[index].guard.service_objects();
        let fullest = (0..self.reconcilers.len()).max_by_key(|&index| objects(index));
        if let Some(index) = fullest.filter(|&index| objects(index) > objects(self.standby_source))
        {
            self.standby_source = index;
        }
        let (reconciler, mut context) = self.reconciler(self.standby_source);
        reconciler.update_standby(&mut context);
        for failure in self.standby.take_failures() {
            tracing::warn!(failure, "cannot load the standby");
        }
    }

    pub(super) fn status(&self, now: Instant) -> Status {
        let attribution = self.liveness.processes.attribution();
        let reconcilers = || self.reconcilers.iter();
        let warnings = reconcilers().flat_map(|reconciler| reconciler.store.warnings());
        let mut owners: Vec<_> =
            reconcilers().flat_map(|reconciler| reconciler.owner_statuses(now)).collect();
        owners.sort_by_key(|status| {
            (self.policy.owners.iter().position(|owner| owner.name == status.owner), status.backend)
        });
        self.api_check.mark_broken(&mut owners);
        Status {
            audit: self.settings.audit,
            paused_seconds_left: self
                .paused_until
                .map(|until| until.saturating_duration_since(now).as_secs_f64()),
            attribution,
            owners,
            watchers: reconcilers().map(StoreReconciler::status).collect(),
            standby: self.standby.status(),
            services: self.tracer.health.status().cloned(),
            probes: self.tracer.prober.probes.status(),
            resync_in_vain: self.resync.in_vain(now).map(String::from),
            warnings: warnings
                .chain(attribution_warning(attribution).map(String::from))
                .chain(self.api_check.warning())
                .chain(self.resync.in_vain(now).map(|it| format!("a resync has not helped: {it}")))
                .chain(self.guards().flat_map(|guard| guard.warnings(now)))
                .collect(),
        }
    }

    /// Sleeps until something is due. Returns which stores have events, and whether another thread woke it.
    fn wait(&mut self) -> rustix::io::Result<(Vec<bool>, bool)> {
        let began = Instant::now();
        let deadlines = self.reconcilers.iter().map(|reconciler| reconciler.next_due(began));
        let chores = if self.has_untold_news && !self.is_waiting_for_a_writer(began) {
            began
        } else if self.is_waiting_for_a_writer(began) {
            self.next_housekeeping + MAX_HOUSEKEEPING_DELAY
        } else {
            self.saver
                .next_due()
                .map_or(self.next_housekeeping, |due| due.min(self.next_housekeeping))
        };
        let deadline = deadlines.chain(self.paused_until).fold(chores, Instant::min);
        let timeout = Timespec::try_from(deadline.saturating_duration_since(began))
            .map_err(|_| Errno::INVAL)?;

        // A store that fails to read may stay readable, so it waits for its next poll.
        let wakeups: Vec<_> = self
            .reconcilers
            .iter()
            .map(
                |reconciler| {
                    if reconciler.error.is_none() { reconciler.store.wakeup() } else { None }
                },
            )
            .collect();
        let descriptors = wakeups.iter().flatten().copied().chain([self.channels.wakeup_fd()]);
        let mut polled: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout)))?;
        let woke = Instant::now();

        let mut ready = polled.iter().map(|fd| !fd.revents().is_empty());
        let readable: Vec<_> =
            wakeups.iter().map(|fd| fd.is_some() && ready.next() == Some(true)).collect();
        let is_woken = ready.next() == Some(true);
        for (reconciler, &is_readable) in self.reconcilers.iter_mut().zip(&readable) {
            if !is_readable || woke - began > NO_SLEEP {
                reconciler.quiet_at = woke;
            }
        }
        Ok((readable, is_woken))
    }

    fn stop(&mut self) {
        self.post_repair.finish();
        self.standby.stop();
        // Takes in the standby's last commit, so that the saved generation is the kernel's.
        self.read_all(ReadMode::Events);
        self.tracer.baseline.finish();
        self.saver.finish(&self.reconcilers, self.tracer.health.outages());
    }
}
