//! Notices a long-running program whose edits to a strict owner's objects are undone again and
//! again. It is probably that owner, or its helper, under a name that the config lacks.

use std::time::{Duration, Instant};

use crate::model::update::Process;

const MIN_EDITS: u32 = 3;
const MAX_EDITORS: usize = 16;
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

struct Editor {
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

/// The latest first.
#[derive(Default)]
pub struct Editors(Vec<Editor>);

impl Editors {
    /// Counts one edit. Returns a warning when the program has made enough of them.
    pub fn count(&mut self, owner: &str, program: &Process, now: Instant) -> Option<String> {
        let known = self.0.iter().position(|it| it.pid == program.pid && it.owner == owner);
        let edits = known.map_or(0, |at| self.0.remove(at).edits).saturating_add(1);
        let (owner, pid, program) = (owner.to_owned(), program.pid, program.name.clone());
        self.0.insert(0, Editor { owner, program, pid, edits, last: now });
        self.0.truncate(MAX_EDITORS);
        (edits == MIN_EDITS).then(|| self.0[0].warning())
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.0.retain(|editor| now < editor.last + REMEMBERED_FOR);
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter(|editor| editor.edits >= MIN_EDITS).map(Editor::warning)
    }
}
