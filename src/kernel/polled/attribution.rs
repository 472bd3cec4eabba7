//! Names a writer where the kernel does not, from the tools that ran at the time.

use std::time::Instant;

pub use crate::guard::attribution::{claimants, holder, sole_writer, writer_for, writes_for};
use crate::kernel::process::ProcessTracker;
pub use crate::kernel::process::tool::{Tool, arguments};
use crate::model::owner::Owner;
use crate::model::update::{Writer, WriterProcess};

/// The runs of a tool that may have written since then. `None` if that cannot be known.
pub fn writers(
    processes: &ProcessTracker,
    tool: Tool,
    since: Instant,
) -> Option<Vec<WriterProcess>> {
    processes.writers_since(since, &|process| tool.may_write(process))
}

/// The owner, for a loss that bears the marks of its own cleanup, if it was running at the time.
pub fn cleanup(processes: &ProcessTracker, owners: &[Owner], since: Instant) -> Writer {
    let runs = processes.writers_since(since, &|process| writes_for(owners, process));
    match runs.and_then(|mut runs| runs.pop()) {
        Some(run) => Writer::Known(run.into()),
        None => Writer::Unknown(None),
    }
}
