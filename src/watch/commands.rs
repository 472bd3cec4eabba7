//! What the rest of the daemon asks of the loop.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use super::{Watch, policy};
use crate::config::Settings;
use crate::daemon::link::{Command, Report};
use crate::guard::Input;
use crate::kernel::store::Look;

impl Watch {
    /// An asker that has stopped waiting for its answer is no error.
    pub(super) fn obey(&mut self) -> ControlFlow<()> {
        for command in self.inside.take_commands() {
            let now = Instant::now();
            match command {
                Command::Status(answer) => {
                    self.refresh_presence(now);
                    let _ = answer.send(self.status(now));
                }
                Command::Check(answer) => {
                    self.read_all(Look::Full);
                    self.checks.waiting.push(answer);
                    self.answer_checks();
                }
                Command::Accept(answer) => drop(answer.send(self.accept())),
                Command::Pause(length, answer) => {
                    self.paused_until = length.and_then(|length| now.checked_add(length));
                    self.apply_brake(now);
                    if self.posts.iter().any(|post| post.is_ready()) {
                        self.tidy(now);
                    }
                    let _ = answer.send(());
                }
                Command::BeginWrap(answer) => {
                    self.begin_wrap(now);
                    let _ = answer.send(());
                }
                Command::EndWrap(answer) => {
                    self.end_wrap();
                    let _ = answer.send(());
                }
                Command::Reconfigure(settings) => self.reconfigure(settings, now),
                Command::Wants(wants) => self.inquiry.hear(wants),
                Command::Stop => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    fn read_all(&mut self, look: Look) {
        for index in 0..self.posts.len() {
            let (post, mut around) = self.post(index);
            post.read(look, &mut around);
        }
    }

    fn read_error(&self) -> Option<String> {
        let post = self.posts.iter().find(|post| post.error.is_some())?;
        Some(format!("cannot read {}: {}", post.store.name(), post.error.as_ref()?))
    }

    /// Hands the waiting callers of `check` to its worker, once every full read has ended.
    pub(super) fn answer_checks(&mut self) {
        if self.checks.waiting.is_empty() || self.posts.iter().any(|it| it.store.is_verifying()) {
            return;
        }
        if let Some(error) = self.read_error() {
            return self.checks.fail(error);
        }
        let stores = self.posts.iter().map(|post| post.guard.drift_snapshot()).collect();
        self.checks.answer(stores, self.inquiry.disagreements());
    }

    fn accept(&mut self) -> Result<usize, String> {
        self.read_all(Look::Full);
        if let Some(error) = self.read_error() {
            return Err(error);
        }
        let accepted = self.posts.iter().map(|post| post.guard.drifted_objects()).sum();
        self.tell_all(|| Input::Accept, Instant::now());
        let text = format!("the live state is now expected; {accepted} objects had drifted");
        self.inside.reporter.send(Report::Info(text));
        Ok(accepted)
    }

    fn begin_wrap(&mut self, now: Instant) {
        self.wraps += 1;
        self.tell_all(|| Input::Wrap(true), now);
        let (post, mut around) = self.post(self.standby_source);
        post.update_standby(&mut around);
        self.standby.await_load();
    }

    fn end_wrap(&mut self) {
        self.wraps = self.wraps.saturating_sub(1);
        if self.wraps > 0 {
            return;
        }
        // The command's last writes belong to its incident.
        self.read_all(Look::Poll);
        self.tell_all(|| Input::Wrap(false), Instant::now());
        for index in 0..self.posts.len() {
            self.serve(index, false);
        }
    }

    fn reconfigure(&mut self, settings: Arc<Settings>, now: Instant) {
        self.policy = policy(&settings, self.policy.has_api);
        for post in &mut self.posts {
            post.reconfigure(&settings, &self.policy, now);
        }
        self.standby.set_mode(settings.standby);
        self.settings = settings;
    }
}
