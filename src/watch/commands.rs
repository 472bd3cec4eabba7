//! What the rest of the daemon asks of the loop.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Instant;

use super::{Watch, aftercare, policy};
use crate::daemon::link::{Command, Report};
use crate::kernel::store::Look;
use crate::model::status::Check;

const MOST_DIFFERENCES: usize = 500;

impl Watch {
    /// An asker that has stopped waiting for its answer is no error.
    pub(super) fn obey(&mut self) -> ControlFlow<()> {
        for command in self.inside.take_commands() {
            let now = Instant::now();
            match command {
                Command::Status(answer) => drop(answer.send(self.status(now))),
                Command::Check(answer) => drop(answer.send(self.read_all().map(|()| self.check()))),
                Command::Accept(answer) => {
                    drop(answer.send(self.read_all().map(|()| self.accept())))
                }
                Command::Pause(length, answer) => {
                    self.paused_until = length.and_then(|length| now.checked_add(length));
                    self.apply_brake(now);
                    if self.posts.iter().any(|post| post.is_ready()) {
                        self.tidy(now);
                    }
                    let _ = answer.send(());
                }
                Command::Reconfigure(settings) => {
                    self.policy = policy(&settings, self.policy.has_api);
                    self.posts
                        .iter_mut()
                        .for_each(|post| post.reconfigure(&settings, &self.policy, now));
                    self.settings = settings;
                }
                Command::BeginWrap(answer) | Command::EndWrap(answer) => drop(answer.send(())),
                Command::Wants(wants) => self.inquiry.hear(wants),
                Command::Stop => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    fn read_all(&mut self) -> Result<(), String> {
        for index in 0..self.posts.len() {
            let (post, mut around) = self.post(index);
            post.read(Look::Full, &mut around);
            if let Some(error) = &post.error {
                return Err(format!("cannot read {}: {error}", post.store.name()));
            }
        }
        Ok(())
    }

    fn check(&self) -> Check {
        let mut check = Check { disagreements: self.inquiry.disagreements(), ..Check::default() };
        let mut services = BTreeSet::new();
        for post in &self.posts {
            let drifted = post.guard.drifted();
            let room = MOST_DIFFERENCES - check.differences.len();
            check
                .differences
                .extend(drifted.iter().take(room).map(|key| post.guard.difference(key)));
            check.omitted += drifted.len().saturating_sub(room);
            if !drifted.is_empty() {
                let affected =
                    aftercare::affected(post.store.lens(), post.guard.expected(), &drifted);
                services.extend(affected.into_values().filter_map(|route| route.service));
            }
        }
        Check { services: services.into_iter().take(MOST_DIFFERENCES).collect(), ..check }
    }

    fn accept(&mut self) -> usize {
        let accepted = self.posts.iter_mut().map(|post| post.guard.accept(Instant::now())).sum();
        let text = format!("the live state is now expected; {accepted} objects had drifted");
        self.inside.reporter.send(Report::Info(text));
        accepted
    }
}
