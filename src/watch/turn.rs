//! One turn of the loop: wait, read, repair, and only then everything else.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::post::{Post, Surroundings};
use super::{NF_TABLES, Watch, attribution_warning};
use crate::daemon::link::Report;
use crate::guard::{Action, Brake, Input};
use crate::model::incident::MOST_NAMED;
use crate::model::status::Status;

const CHORES: Duration = Duration::from_secs(1);
const MAX_CHORE_DELAY: Duration = Duration::from_millis(200);
/// A wait shorter than this found its event already there.
const NO_SLEEP: Duration = Duration::from_micros(50);

impl Watch {
    pub(super) fn run(mut self) -> anyhow::Result<()> {
        // Commands come first, so that a pause that was carried over is in force from the start.
        let (mut readable, mut is_rung) = (vec![false; self.posts.len()], true);
        loop {
            let mut has_news = is_rung;
            if is_rung && self.obey() == ControlFlow::Break(()) {
                self.stop();
                return Ok(());
            }
            self.apply_brake(Instant::now());
            for (index, is_readable) in readable.into_iter().enumerate() {
                has_news |= self.serve(index, is_readable);
            }
            let now = Instant::now();
            self.answer_checks();
            self.has_untold_news |= has_news;
            if self.is_tidying_due(now) {
                self.tidy(now);
            }
            (readable, is_rung) = self.wait().context("cannot wait for events")?;
        }
    }

    /// A large ruleset takes milliseconds to summarise and save, so that waits while a repair is
    /// about to start.
    fn is_tidying_due(&self, now: Instant) -> bool {
        if self.is_waiting_for_a_writer(now) {
            return now >= self.next_chores + MAX_CHORE_DELAY;
        }
        self.has_untold_news
            || now + CHORES / 10 >= self.next_chores
            || self.saver.next_due().is_some_and(|due| due <= now)
    }

    fn is_waiting_for_a_writer(&self, now: Instant) -> bool {
        self.wraps == 0 && self.posts.iter().any(|post| post.guard.is_waiting(now))
    }

    pub(super) fn post(&mut self, index: usize) -> (&mut Post, Surroundings<'_>) {
        let Self { settings, policy, census, inside, inquiry, posts, standby, .. } = self;
        let (reporter, wants) = (&inside.reporter, inquiry.wants());
        let feeds_standby = index == self.standby_source;
        let around =
            Surroundings { settings, policy, census, reporter, wants, standby, feeds_standby };
        (&mut posts[index], around)
    }

    pub(super) fn serve(&mut self, index: usize, is_readable: bool) -> bool {
        let (post, mut around) = self.post(index);
        let has_read = post
            .due_look(is_readable, Instant::now())
            .is_some_and(|look| post.read(look, &mut around));
        let has_tried = post.repair(&mut around);
        self.perform(index) | has_read | has_tried
    }

    /// Gives every guard the same input.
    pub(super) fn tell_all<'a>(&mut self, input: impl Fn() -> Input<'a>, now: Instant) {
        self.posts.iter_mut().for_each(|post| post.tell(input(), now));
    }

    pub(super) fn refresh_presence(&mut self, now: Instant) {
        let presence = self.census.take(&self.policy).to_vec();
        self.tell_all(|| Input::Presence(&presence), now);
    }

    /// Does what a guard has asked for. Returns whether there was anything.
    fn perform(&mut self, index: usize) -> bool {
        let actions = std::mem::take(&mut self.posts[index].requests);
        let is_news = actions.iter().any(|action| !matches!(action, Action::Confirm));
        for action in actions {
            match action {
                Action::Report(verdict) => {
                    let post = &self.posts[index];
                    let (lens, guard) = (post.store.lens(), &post.guard);
                    self.aftercare.take(
                        verdict,
                        lens,
                        guard.expected(),
                        guard.live(),
                        &self.standby,
                    );
                }
                Action::Fight { backend, owner, writer, objects } => {
                    let objects =
                        objects.iter().take(MOST_NAMED).map(ToString::to_string).collect();
                    self.inside.reporter.send(Report::Fight { backend, owner, writer, objects });
                }
                Action::Confirm => self.inquiry.confirm(Instant::now()),
                Action::Resync(reason) => self.resync.request(reason),
                Action::Synced(backend) => {
                    self.tell_all(|| Input::Synced(backend), Instant::now());
                    self.posts.iter_mut().for_each(|post| post.is_behind = true);
                }
                // The post answers these itself.
                Action::Apply(_) | Action::WatchWriter(..) => {}
            }
        }
        is_news
    }

    pub(super) fn apply_brake(&mut self, now: Instant) {
        if self.paused_until.take_if(|until| now >= *until).is_some() {
            self.inside.reporter.send(Report::Info("the pause is over; repairs resume".into()));
        }
        let brake = if self.settings.audit {
            Some(Brake::Audit)
        } else {
            self.paused_until.map(|_| Brake::Paused)
        };
        self.tell_all(|| Input::Brake(brake), now);
    }

    /// Whatever is not urgent.
    pub(super) fn tidy(&mut self, now: Instant) {
        if now + CHORES / 10 >= self.next_chores {
            self.next_chores = now + CHORES;
            self.refresh_presence(now);
            self.tell_all(|| Input::Tick, now);
        }
        self.has_untold_news = false;
        self.tend_standby();
        self.inquire(now);
        self.resync_if_due(now);
        self.saver.tend(&self.posts, now);

        // Published before the incidents, so that whoever sees one finds the gauges up to date.
        let status = self.status(now);
        self.inside.status.send_if_modified(|published| {
            published.replace(status.clone()).as_ref() != Some(&status)
        });
        self.inside.pulse.beat(self.posts.iter().all(Post::is_ready));
        self.aftercare.deliver(&self.standby);
    }

    /// Has the standby copy the store that holds most of kube-proxy's chains.
    fn tend_standby(&mut self) {
        let objects = |index: usize| self.posts[index].guard.service_objects();
        let fullest = (0..self.posts.len()).max_by_key(|&index| objects(index));
        if let Some(index) = fullest.filter(|&index| objects(index) > objects(self.standby_source))
        {
            self.standby_source = index;
        }
        let (post, mut around) = self.post(self.standby_source);
        post.update_standby(&mut around);
        for failure in self.standby.take_failures() {
            self.inside.reporter.send(Report::Warning(failure));
        }
    }

    pub(super) fn status(&self, now: Instant) -> Status {
        let attribution = self.census.lineage.attribution();
        let posts = || self.posts.iter();
        let warnings = posts().flat_map(|post| post.store.warnings());
        let mut owners: Vec<_> = posts().flat_map(|post| post.owner_statuses(now)).collect();
        owners.sort_by_key(|status| {
            (self.policy.owners.iter().position(|owner| owner.name == status.owner), status.backend)
        });
        self.inquiry.mark_broken(&mut owners);
        Status {
            audit: self.settings.audit,
            paused_seconds_left: self
                .paused_until
                .map(|until| until.saturating_duration_since(now).as_secs_f64()),
            attribution,
            owners,
            watchers: posts().map(Post::status).collect(),
            standby: self.standby.status(),
            warnings: warnings
                .chain(attribution_warning(attribution).map(String::from))
                .chain(self.inquiry.warning())
                .collect(),
        }
    }

    /// Sleeps until something is due. Returns which stores have events, and whether the bell rang.
    fn wait(&mut self) -> rustix::io::Result<(Vec<bool>, bool)> {
        let began = Instant::now();
        let deadlines = self.posts.iter().map(|post| post.next_due(began));
        let chores = if self.is_waiting_for_a_writer(began) {
            self.next_chores + MAX_CHORE_DELAY
        } else {
            self.saver.next_due().map_or(self.next_chores, |due| due.min(self.next_chores))
        };
        let deadline = deadlines.chain(self.paused_until).fold(chores, Instant::min);
        let timeout = Timespec::try_from(deadline.saturating_duration_since(began))
            .map_err(|_| Errno::INVAL)?;

        // A store that fails to read may stay readable, so it waits for its next poll.
        let wakeups: Vec<_> = self
            .posts
            .iter()
            .map(|post| post.store.wakeup().filter(|_| post.error.is_none()))
            .collect();
        let descriptors = wakeups.iter().flatten().copied().chain([self.inside.bell()]);
        let mut polled: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout)))?;
        let woke = Instant::now();

        let mut ready = polled.iter().map(|fd| !fd.revents().is_empty());
        let readable: Vec<_> =
            wakeups.iter().map(|fd| fd.is_some() && ready.next() == Some(true)).collect();
        let is_rung = ready.next() == Some(true);
        for (post, &is_readable) in self.posts.iter_mut().zip(&readable) {
            if !is_readable || woke - began > NO_SLEEP {
                post.quiet_at = woke;
            }
        }
        Ok((readable, is_rung))
    }

    fn stop(&mut self) {
        self.aftercare.finish(&self.standby);
        self.standby.stop();
        // Takes in the standby's last commit, so that the saved generation is the kernel's.
        let (post, mut around) = self.post(NF_TABLES);
        post.read(crate::kernel::store::Look::Events, &mut around);
        self.saver.finish(&self.posts);
    }
}
