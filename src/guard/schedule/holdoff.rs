//! Holds a repair back until the program that did the damage has finished.
//!
//! A firewall script is many commits. A jump that is put back between its `iptables -F` and its
//! `iptables -X` makes the latter fail, which can leave a DROP policy with no rules behind it.

use std::time::{Duration, Instant};

use crate::guard::attribution::is_same_operation;
use crate::guard::drift::IncidentId;
use crate::model::update::{Source, Update, Writer};

/// The longest wait after a write by a program that is still working.
pub const MAX_WAIT_AFTER_WRITE: Duration = Duration::from_secs(1);
/// The longest wait in all, however long the writers go on.
pub const MAX_WAIT: Duration = Duration::from_secs(10);
/// The wait after a write whose writer cannot be named, and so cannot be watched.
pub const QUIET_TIME: Duration = Duration::from_millis(200);
/// How often the loop looks at a working writer.
const WATCH_INTERVAL: Duration = Duration::from_millis(1);
/// A program that outlasts this many waits in a row is undoing repairs, not loading a firewall.
const MAX_TIMEOUTS: u32 = 3;
/// A repair that stands this long ends such a row.
const TIMEOUT_MEMORY: Duration = Duration::from_secs(5);
const MAX_OPERATIONS: usize = 16;

/// The writes of one run of a script or program, from its first damage on.
struct Operation {
    /// The writer of its latest damage.
    writer: Writer,
    incident: Option<IncidentId>,
    began: Instant,
    last_damage: Instant,
    last_write: Instant,
    is_over: bool,
}

/// A named writer that a repair is waiting for.
#[derive(Debug)]
pub struct AwaitedWriter {
    pub writer: Writer,
    /// The time of its first damage.
    pub since: Instant,
    /// Only its running tool is waited for, because the program itself never stops.
    pub is_tool_only: bool,
}

/// The operations that a repair is waiting for.
#[derive(Default)]
pub struct RepairHoldoff {
    operations: Vec<Operation>,
    /// `nfmend wrap` is running a command.
    is_wrapped: bool,
    persistent: Option<PersistentWriter>,
}

/// A program that was still working when the last repairs went ahead.
struct PersistentWriter {
    pid: u32,
    timeouts: u32,
    repaired: Instant,
}

impl Operation {
    /// When the wait ends, unless it writes again or is found idle.
    fn deadline(&self) -> Instant {
        if !self.writer.runs().is_empty() {
            return self.last_write + MAX_WAIT_AFTER_WRITE;
        }
        // An unnamed write that damages nothing may be a busy neighbour's, which never stops.
        (self.last_write + QUIET_TIME).min(self.last_damage + MAX_WAIT_AFTER_WRITE)
    }

    fn pid(&self) -> Option<u32> {
        Some(self.writer.runs().first()?.program.pid)
    }

    fn includes(&self, writer: &Writer) -> bool {
        // On legacy iptables a script's write is unnamed when it coincides with kube-proxy's.
        self.writer.runs().is_empty()
            || writer.runs().is_empty()
            || is_same_operation(&self.writer, writer)
    }
}

/// A poll's `since` is the last clean read, which may be long before the write.
fn time_of(update: &Update, now: Instant) -> Instant {
    let is_dated = update.source == Source::Event && !update.writer.runs().is_empty();
    if is_dated { update.since } else { now }
}

impl RepairHoldoff {
    fn position(&self, writer: &Writer) -> Option<usize> {
        self.operations.iter().position(|operation| self.is_wrapped || operation.includes(writer))
    }

    /// The open incident that further damage by this writer belongs to.
    pub fn incident_of(&self, writer: &Writer) -> Option<IncidentId> {
        self.operations[self.position(writer)?].incident
    }

    /// Begins or prolongs the wait for a writer. `incident` is what its damage has opened.
    pub fn note_damage(&mut self, update: &Update, incident: Option<IncidentId>, now: Instant) {
        self.operations
            .retain(|operation| self.is_wrapped || now < operation.last_write + MAX_WAIT);
        let written = time_of(update, now);
        let mut operation = Operation {
            writer: update.writer.clone(),
            incident,
            began: now,
            last_damage: written,
            last_write: written,
            is_over: false,
        };
        if let Some(index) = self.position(&update.writer) {
            let earlier = self.operations.remove(index);
            operation.began = earlier.began;
            operation.incident = incident.or(earlier.incident);
            if matches!(update.writer, Writer::Unknown(_)) {
                operation.writer = earlier.writer;
            }
        }
        self.persistent
            .take_if(|it| Some(it.pid) == operation.pid() && now > it.repaired + TIMEOUT_MEMORY);

        if self.operations.len() < MAX_OPERATIONS {
            self.operations.push(operation);
        }
    }

    /// Counts a write that damaged nothing, such as a script's own rules, as a sign of life.
    pub fn note_write(&mut self, writer: &Writer, now: Instant) {
        if let Some(index) = self.position(writer) {
            self.operations[index].last_write = now;
        }
    }

    /// Ends the wait for a writer that has exited or sits idle.
    pub fn note_idle(&mut self, writer: &Writer) {
        for operation in &mut self.operations {
            if operation.writer == *writer {
                operation.is_over = true;
            }
        }
    }

    pub fn set_wrapped(&mut self, is_wrapped: bool) {
        if self.is_wrapped && !is_wrapped {
            self.operations.iter_mut().for_each(|operation| operation.is_over = true);
        }
        self.is_wrapped = is_wrapped;
    }

    pub fn is_wrapped(&self) -> bool {
        self.is_wrapped
    }

    fn is_persistent(&self, operation: &Operation) -> bool {
        let writer = self.persistent.as_ref().filter(|it| Some(it.pid) == operation.pid());
        writer.is_some_and(|it| it.timeouts >= MAX_TIMEOUTS)
    }

    /// Ends the operations, and remembers a writer that the repair did not outwait.
    pub fn note_repair(&mut self, now: Instant) {
        for operation in std::mem::take(&mut self.operations) {
            let Some(pid) = operation.pid() else { continue };
            if !operation.is_over || self.is_persistent(&operation) {
                let earlier = self.persistent.take().filter(|it| it.pid == pid);
                let timeouts = earlier.map_or(1, |it| it.timeouts.saturating_add(1));
                self.persistent = Some(PersistentWriter { pid, timeouts, repaired: now });
            }
        }
    }

    /// Forgets the operations, once their damage is reported or has ended by itself.
    pub fn clear(&mut self) {
        self.operations.clear();
    }

    fn cap(&self) -> Option<Instant> {
        self.operations.iter().map(|operation| operation.began + MAX_WAIT).min()
    }

    fn awaited(&self, now: Instant) -> impl Iterator<Item = &Operation> {
        let is_capped = self.cap().is_some_and(|cap| now >= cap);
        self.operations
            .iter()
            .filter(move |operation| !is_capped && !operation.is_over && now < operation.deadline())
    }

    pub fn is_waiting(&self, now: Instant) -> bool {
        self.is_wrapped || self.awaited(now).next().is_some()
    }

    /// The named writers that are being waited for. Under `nfmend wrap` it says when they are done.
    pub fn awaited_writers(&self, now: Instant) -> Vec<AwaitedWriter> {
        let mut writers = Vec::new();
        for operation in self.awaited(now) {
            if !operation.writer.runs().is_empty() && !self.is_wrapped {
                writers.push(AwaitedWriter {
                    writer: operation.writer.clone(),
                    since: operation.began,
                    is_tool_only: self.is_persistent(operation),
                });
            }
        }
        writers
    }

    /// The time before which no repair is possible, because an unnamed writer's quiet time runs.
    pub fn quiet_until(&self, now: Instant) -> Option<Instant> {
        let unnamed = self.awaited(now).filter(|it| it.writer.runs().is_empty());
        unnamed.map(Operation::deadline).max()
    }

    /// When to look again whether the wait is over.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        if self.is_wrapped {
            return None;
        }
        self.awaited(now).next()?;
        let due = self.quiet_until(now).unwrap_or(now + WATCH_INTERVAL);
        Some(due.min(self.cap()?))
    }
}
