//! What the rest of the daemon asks of the loop.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use super::Watch;
use crate::channel::{Command, Refusal};
use crate::config::Settings;
use crate::guard::{Guard, Input};
use crate::kernel::store::ReadMode;
use crate::model::record::RepairSummary;

impl Watch {
    /// An asker that has stopped waiting for its answer is no error.
    pub(super) fn handle_commands(&mut self) -> ControlFlow<()> {
        for command in self.channels.take_commands() {
            let now = Instant::now();
            match command {
                Command::Status(answer) => {
                    self.refresh_presence(now);
                    self.read_all(ReadMode::Events);
                    self.tracer.waiting.push(answer);
                    self.tend_tracer(false, now);
                }
                Command::Check(answer) => {
                    self.read_all(ReadMode::Full);
                    self.checks.waiting.push(answer);
                    self.answer_checks();
                }
                Command::Accept(owner, answer) => drop(answer.send(self.accept(owner.as_deref()))),
                Command::Discover(answer) => {
                    self.refresh_presence(now);
                    self.tracer.discoverers.push(answer);
                    self.tend_tracer(false, now);
                }
                Command::Repair(answer) => drop(answer.send(self.repair_once())),
                Command::PreviewRepair(answer) => drop(answer.send(self.preview_repair())),
                Command::UndoAccept(answer) => drop(answer.send(self.undo_accept())),
                Command::AcceptBlocks(answer) => {
                    self.tracer.accepts_blocks = true;
                    let _ = answer.send(());
                }
                Command::Pause(length, answer) => {
                    self.paused_until = length.and_then(|length| now.checked_add(length));
                    self.apply_suspension(now);
                    if self.reconcilers.iter().any(|reconciler| reconciler.is_ready()) {
                        self.housekeeping(now);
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
                Command::DesiredState(desired) => self.api_check.set_desired(desired),
                Command::RestartRefused => self.resync.note_refusal(),
                Command::Stop => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    pub(super) fn read_all(&mut self, mode: ReadMode) {
        for index in 0..self.reconcilers.len() {
            let (reconciler, mut context) = self.reconciler(index);
            reconciler.read(mode, &mut context);
        }
    }

    fn read_error(&self) -> Option<Refusal> {
        let reconciler = self.reconcilers.iter().find(|reconciler| reconciler.error.is_some())?;
        let (store, error) = (reconciler.store.name().into(), reconciler.error.clone()?);
        Some(Refusal::Unreadable { store, error })
    }

    /// Hands the waiting callers of `check` to its worker, once every full read has ended.
    pub(super) fn answer_checks(&mut self) {
        if self.checks.waiting.is_empty()
            || self.reconcilers.iter().any(|it| it.store.is_verifying())
        {
            return;
        }
        if let Some(error) = self.read_error() {
            return self.checks.fail(error);
        }
        let stores =
            self.reconcilers.iter().map(|reconciler| reconciler.guard.drift_snapshot()).collect();
        self.checks.answer(stores, self.api_check.disagreements());
    }

    fn accept(&mut self, owner: Option<&str>) -> Result<usize, Refusal> {
        self.read_all(ReadMode::Full);
        if let Some(error) = self.read_error() {
            return Err(error);
        }
        let accepted = self.guards().map(|guard| guard.acceptable(owner).len()).sum();
        if accepted > 0 {
            self.tell_all(|| Input::ForgetAccept, Instant::now());
        }
        self.tell_all(|| Input::Accept(owner), Instant::now());
        Ok(accepted)
    }

    fn preview_repair(&mut self) -> Result<RepairSummary, Refusal> {
        self.read_all(ReadMode::Poll);
        if let Some(error) = self.read_error() {
            return Err(error);
        }
        let mut summary = RepairSummary::default();
        for obstacle in self.guards().flat_map(|guard| guard.repair_obstacles(Instant::now())) {
            match obstacle {
                Some(reason) => *summary.left.entry(reason).or_default() += 1,
                None => summary.repaired += 1,
            }
        }
        Ok(summary)
    }

    /// The order lasts for one pass over the stores, so later damage is held back as before.
    fn repair_once(&mut self) -> Result<RepairSummary, Refusal> {
        let before = self.preview_repair()?;
        self.tell_all(|| Input::RepairOrdered(true), Instant::now());
        self.serve_all();
        self.tell_all(|| Input::RepairOrdered(false), Instant::now());
        let RepairSummary { repaired: unfinished, mut left } = self.preview_repair()?;
        if unfinished > 0 {
            left.insert(
                "other writes got in between; run `nfmend repair` again".into(),
                unfinished,
            );
        }
        let drifted = before.repaired + before.left.values().sum::<usize>();
        Ok(RepairSummary { repaired: drifted.saturating_sub(left.values().sum()), left })
    }

    fn undo_accept(&mut self) -> usize {
        self.read_all(ReadMode::Poll);
        let undone = self.guards().map(Guard::undoable).sum();
        // An undo makes the guards forget which expected rules are broken and not to be replayed.
        if undone > 0 {
            self.tell_all(|| Input::UndoAccept, Instant::now());
            self.serve_all();
        }
        undone
    }

    fn begin_wrap(&mut self, now: Instant) {
        self.wraps += 1;
        self.tell_all(|| Input::Wrap(true), now);
        let (reconciler, mut context) = self.reconciler(self.standby_source);
        reconciler.update_standby(&mut context);
        self.standby.await_load();
    }

    fn end_wrap(&mut self) {
        self.wraps = self.wraps.saturating_sub(1);
        if self.wraps > 0 {
            return;
        }
        // The command's last writes belong to its incident.
        self.read_all(ReadMode::Poll);
        self.tell_all(|| Input::Wrap(false), Instant::now());
        self.serve_all();
    }

    fn reconfigure(&mut self, settings: Arc<Settings>, now: Instant) {
        self.standby.set_mode(settings.standby);
        self.settings = settings;
        self.renew_policy(now);
    }
}
