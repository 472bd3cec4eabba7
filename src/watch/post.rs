//! One store and its guard.

use std::path::Path;
use std::time::{Duration, Instant};

use super::Census;
use super::courtesy::Courtesy;
use super::pods;
use super::state_file::SavedStore;
use crate::cni::{self, Pods};
use crate::config::Settings;
use crate::daemon::link::{RepairResult, Report, Reporter};
use crate::guard::{Guard, Policy};
use crate::kernel::store::{Look, Store};
use crate::model::key::Backend;
use crate::model::owner::Claim;
use crate::model::service::Wants;
use crate::model::status::WatcherStatus;
use crate::model::update::{Plan, Refusal, Source, Span, Writer};

/// After this much work for one store, the others and the operator get a turn.
const MOST_UPDATES: usize = 1000;
const MOST_PLANS: usize = 16;

pub struct Post {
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
    courtesy: Option<Courtesy>,
    /// Where the store can hold the CNI plugins' rules.
    pods: Option<Pods>,
}

/// What a post needs of the loop.
pub struct Surroundings<'a> {
    pub settings: &'a Settings,
    pub policy: &'a Policy,
    pub census: &'a mut Census,
    pub reporter: &'a Reporter,
    pub wants: Option<&'a Wants>,
}

impl Post {
    pub fn new(store: Box<dyn Store>, guard: Guard, state_dir: &Path, now: Instant) -> Self {
        let is_claimed =
            |claim: &Claim| store.backends().iter().any(|b| claim.backends.contains(b));
        let pods = (cni::owner().claims.iter().any(is_claimed))
            .then(|| Pods::new(Some(state_dir.join(format!("pods-{}", store.name())))));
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
            courtesy: None,
        }
    }

    pub fn resume(&mut self, saved: SavedStore, since: Instant, now: Instant) {
        saved.generation.into_iter().for_each(|generation| self.store.resume_from(generation));
        self.guard.restore(saved.guard, since, now);
        self.resumed = Some(since);
    }

    pub fn save(&self) -> SavedStore {
        SavedStore {
            name: self.store.name().into(),
            generation: self.store.generation(),
            guard: self.guard.save(),
        }
    }

    pub fn reconfigure(&mut self, settings: &Settings, policy: &Policy, now: Instant) {
        self.guard.reconfigure(policy.clone(), now);
        self.store.configure(settings, &policy.owners);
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

    pub fn next_due(&self, now: Instant) -> Instant {
        if self.is_behind {
            now
        } else {
            let waits = [
                self.guard.next_due(now),
                self.courtesy.as_ref().map(|courtesy| courtesy.next_due(now)),
            ];
            waits.into_iter().flatten().fold(self.next_poll, Instant::min)
        }
    }

    /// The look that is due. Polls may come a little early, so that stores share a wake-up.
    pub fn due_look(&self, is_readable: bool, now: Instant) -> Option<Look> {
        const EARLY: Duration = Duration::from_millis(20);
        if is_readable || self.is_behind {
            Some(Look::Events)
        } else if now + EARLY.min(self.store.poll_interval().unwrap_or(EARLY) / 4) < self.next_poll
        {
            None
        } else {
            Some(if now >= self.next_reread { Look::Full } else { Look::Poll })
        }
    }

    /// Brings the guard up to date. Returns whether anything happened.
    pub fn read(&mut self, first: Look, around: &mut Surroundings<'_>) -> bool {
        let (began, mut look, mut updates) = (Instant::now(), first, 0);
        let outcome = loop {
            let asked = Instant::now();
            let mut update = match self.store.next(self.guard.live(), look) {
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
            let needs_census = match update.writer {
                Writer::Nfmend => false,
                Writer::Known(_) => !around.census.has_proxy(around.policy),
                Writer::Unknown(_) => true,
            };
            if needs_census {
                self.guard.set_presence(around.census.take(around.policy), Instant::now());
            }
            if !update.changes.is_empty() {
                self.courtesy = Courtesy::owed(&update, self.guard.live(), Instant::now());
            }
            self.guard.observe(update, Instant::now());
            (look, updates) = (Look::Events, updates + 1);
            if updates == MOST_UPDATES {
                break Ok(self.quiet_at);
            }
        };
        self.is_behind = updates == MOST_UPDATES;
        let interval = self.store.poll_interval().unwrap_or(around.settings.poll_interval);
        self.next_poll = if first == Look::Events {
            self.next_poll.min(began + interval)
        } else {
            began + interval
        };

        let error = outcome.as_ref().err().map(ToString::to_string);
        if let Some(error) = error.as_ref().filter(|_| self.error.is_none()) {
            around.reporter.send(Report::Warning(format!(
                "cannot read {}: {error}; trying again",
                self.store.name()
            )));
        }
        let has_news = updates > 0 || error != self.error || !self.has_read;
        self.error = error;
        if let Ok(quiet_at) = outcome {
            self.quiet_at = quiet_at;
            if let Some(pods) = &mut self.pods {
                let (is_first, is_poll) = (!self.has_read, first != Look::Events);
                pods::forget_departed(pods, &mut self.guard, is_first, is_poll, around.reporter);
            }
            if first == Look::Full {
                self.guard.surveyed();
                (self.has_read, self.resumed) = (true, None);
                self.next_reread = began + around.settings.reread_interval;
            }
        }
        has_news
    }

    /// Repairs until nothing more can be. Returns whether it tried anything.
    pub fn repair(&mut self, around: &mut Surroundings<'_>) -> bool {
        if let Some(wants) = around.wants {
            self.guard.vet(wants, Instant::now());
        }
        for round in 0..MOST_PLANS {
            self.courtesy
                .take_if(|courtesy| !self.guard.has_drift() || courtesy.is_over(Instant::now()));
            if !self.is_ready() || self.is_behind || self.courtesy.is_some() {
                return round > 0;
            }
            let plan = self.guard.plan(Instant::now());
            if plan.is_empty() {
                self.guard.review(Instant::now());
                return round > 0;
            }
            let sent = Instant::now();
            let answer = self.store.apply(&plan, self.guard.live());
            let now = Instant::now();
            self.guard.applied(
                &plan,
                &answer,
                self.store.handed_over().unwrap_or(sent).max(sent),
                now,
            );
            count(&plan, &answer, around.reporter);
            drop(plan);
            if answer.is_ok() {
                self.quiet_at = now;
            }
            self.read(
                if answer == Err(Refusal::Raced) { Look::Poll } else { Look::Events },
                around,
            );
        }
        self.is_behind = true;
        true
    }
}

fn count(plan: &Plan, answer: &Result<(), Refusal>, reporter: &Reporter) {
    let result = match answer {
        Ok(()) => RepairResult::Ok,
        Err(Refusal::Raced) => RepairResult::Raced,
        Err(_) => RepairResult::Refused,
    };
    let backends = Backend::ALL
        .iter()
        .filter(|&&backend| plan.iter().any(|edit| edit.key.scope.backend == backend));
    backends.for_each(|&backend| reporter.send(Report::Repair(backend, result)));
}
