//! Notices a long-running program whose edits to a strict owner's objects are undone again and
//! again. It is probably that owner, or its helper, under a name that the config lacks.

use std::time::{Duration, Instant};

use super::change::Change;
use super::ruleset_state::OwnerId;
use super::teardown::is_wipe;
use super::{Action, Guard};
use crate::model::owner::{Mode, is_shell};
use crate::model::update::Writer;

const MIN_EDITS: u32 = 3;
const MAX_EDITORS: usize = 16;
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

pub struct Editor {
    owner: String,
    program: String,
    pid: u32,
    edits: u32,
    last: Instant,
}

impl Editor {
    fn warning(&self) -> String {
        let Self { owner, program, pid, .. } = self;
        format!(
            "{program} (pid {pid}) keeps editing the objects of {owner}, and nfmend keeps undoing that; \
             if it is meant to, add it to that owner's `writers`, or set `mode = \"restore-only\"`"
        )
    }
}

impl Guard {
    /// Counts a foreign write that begins a new incident and is no wipe.
    pub(super) fn count_edit(
        &mut self,
        owner: OwnerId,
        own: &[&Change],
        all: &[Change],
        writer: &Writer,
        now: Instant,
    ) {
        let (Writer::Known(process), holder) = (writer, &self.policy.owners[owner]) else { return };
        let program = &process.program;
        // A prompt, init and a drill run commands for others.
        let is_go_between = is_shell(&program.name) || program.pid <= 1 || program.name == "nfmend";
        if own.is_empty()
            || is_go_between
            || holder.mode() != Mode::Strict
            || self.suspension.is_some()
            || self.holdoff.incident_of(writer).is_some()
            || own.iter().all(|change| change.is_loss()) && own.len() > 1
            || is_wipe(all, &self.rules.live)
        {
            return;
        }
        let known =
            self.editors.iter().position(|it| it.pid == program.pid && it.owner == holder.name);
        let edits = known.map_or(0, |at| self.editors.remove(at).edits).saturating_add(1);
        let editor = Editor {
            owner: holder.name.clone(),
            program: program.name.clone(),
            pid: program.pid,
            edits,
            last: now,
        };
        if edits == MIN_EDITS {
            self.actions.push(Action::Warn(editor.warning()));
        }
        self.editors.insert(0, editor);
        self.editors.truncate(MAX_EDITORS);
    }

    pub(super) fn expire_editors(&mut self, now: Instant) {
        self.editors.retain(|editor| now < editor.last + REMEMBERED_FOR);
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.editors.iter().filter(|editor| editor.edits >= MIN_EDITS).map(Editor::warning)
    }
}
