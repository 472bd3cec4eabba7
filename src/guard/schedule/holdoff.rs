//! Holds a repair back until the program that did the damage has finished.
//!
//! A firewall script is many commits. A jump that is put back between its `iptables -F` and its
//! `iptables -X` makes the latter fail, which can leave a DROP policy with no rules behind it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::guard::attribution::is_same_operation;
use crate::guard::change::Change;
use crate::guard::drift::IncidentId;
use crate::model::HashSet;
use crate::model::key::Scope;
use crate::model::update::{Source, Update, Writer};

/// The longest wait for a script that has flushed chains which it may yet delete.
pub const MAX_SCRIPT_TIME: Duration = Duration::from_secs(600);
/// The longest wait after such a script's last write, unless the standby carries all that was lost.
pub const MAX_DARK_PAUSE: Duration = Duration::from_secs(10);
/// The longest wait after a write by any other program that is still working.
pub const MAX_WAIT_AFTER_WRITE: Duration = Duration::from_secs(1);
/// The longest wait for such programs in all, however long they go on.
pub const MAX_WAIT: Duration = Duration::from_secs(10);
/// The wait after a write whose writer cannot be named, and so cannot be watched.
pub const QUIET_TIME: Duration = Duration::from_millis(200);
/// How long the standby's word holds that it carries the loss.
const CARRIED_FOR: Duration = Duration::from_secs(1);
/// How often the loop looks at a working writer: just after a write, and in a long pause.
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(1);
const MAX_WATCH_INTERVAL: Duration = Duration::from_millis(25);
/// A program that outlasts this many waits in a row for the same tables is undoing repairs. One
/// that goes on to other tables is a slow firewall.
const MAX_TIMEOUTS: u32 = 3;
/// A repair that stands this long ends such a row.
const TIMEOUT_MEMORY: Duration = Duration::from_secs(5);
const MAX_OPERATIONS: usize = 16;

/// The writes of one run of a script or program, from its first damage on.
struct Operation {
    /// The writer of its latest damage.
    writer: Writer,
    /// That writer is unknown, and `writer` holds the programs that wrote rules at the time.
    is_suspected: bool,
    incident: Option<IncidentId>,
    began: Instant,
    /// The tables that it has damaged.
    tables: HashSet<Scope>,
    /// It has flushed a table, whose chains it has not deleted yet.
    may_delete: bool,
    /// Since when it has had no such chains.
    done_deleting: Instant,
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
    /// While `nfmend wrap` runs a command, the time of its start or of the last write since.
    wrapped_write: Option<Instant>,
    /// Until when the standby is known to carry all that was lost.
    carried_until: Option<Instant>,
    persistent: Option<PersistentWriter>,
}

/// A program that was still working when the last repairs went ahead.
struct PersistentWriter {
    pid: u32,
    timeouts: u32,
    /// The tables that those repairs were for.
    tables: HashSet<Scope>,
    repaired: Instant,
}

impl Operation {
    /// When a short wait ends, unless it writes again or is found idle.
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
        self.operations.iter().position(|operation| self.is_wrapped() || operation.includes(writer))
    }

    /// The open incident that further damage by this writer belongs to.
    pub fn incident_of(&self, writer: &Writer) -> Option<IncidentId> {
        self.operations[self.position(writer)?].incident
    }

    /// Begins or prolongs the wait for a writer. `incident` is what its damage has opened.
    pub fn note_damage(
        &mut self,
        update: &Update,
        damage: &[&Change],
        incident: Option<IncidentId>,
        now: Instant,
    ) {
        if !self.is_wrapped() {
            self.operations.retain(|it| it.may_delete || now < it.last_write + MAX_WAIT);
        }
        self.note_write(&update.writer, now);
        let written = time_of(update, now);
        let mut operation = Operation {
            writer: update.writer.clone(),
            is_suspected: false,
            incident,
            began: now,
            tables: damage.iter().map(|change| change.key.scope.clone()).collect(),
            may_delete: false,
            done_deleting: now,
            last_damage: written,
            last_write: written,
            is_over: false,
        };
        if let Some(index) = self.position(&update.writer) {
            let earlier = self.operations.remove(index);
            (operation.began, operation.done_deleting) = (earlier.began, earlier.done_deleting);
            operation.may_delete = earlier.may_delete;
            operation.tables.extend(earlier.tables);
            operation.incident = incident.or(earlier.incident);
            if matches!(update.writer, Writer::Unknown(_)) {
                (operation.writer, operation.is_suspected) = (earlier.writer, earlier.is_suspected);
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
        self.wrapped_write = self.wrapped_write.map(|_| now);
        if let Some(index) = self.position(writer) {
            self.operations[index].last_write = now;
        }
    }

    /// Has an unnamed writer's operation wait for the programs that may be behind it.
    pub fn note_suspects(&mut self, suspects: &Writer) {
        for operation in self.operations.iter_mut().filter(|it| it.writer.runs().is_empty()) {
            (operation.writer, operation.is_suspected) = (suspects.clone(), true);
        }
    }

    /// Ends the wait for a writer that has exited or sits idle.
    pub fn note_idle(&mut self, writer: &Writer) {
        for operation in self.operations.iter_mut().filter(|it| it.writer == *writer) {
            if operation.is_suspected {
                // The writer may be none of the suspects, so the quiet time still applies.
                (operation.writer, operation.is_suspected) = (Writer::Unknown(None), false);
            } else {
                operation.is_over = true;
            }
        }
    }

    /// Takes the incidents in which a table was flushed, and its chains are still there to delete.
    pub fn set_flushed(&mut self, incidents: &BTreeSet<IncidentId>, now: Instant) {
        for operation in &mut self.operations {
            if operation.may_delete {
                operation.done_deleting = now;
            }
            operation.may_delete = operation.incident.is_some_and(|id| incidents.contains(&id));
        }
    }

    pub fn set_wrapped(&mut self, is_wrapped: bool, now: Instant) {
        if self.is_wrapped() && !is_wrapped {
            self.operations.iter_mut().for_each(|operation| operation.is_over = true);
        }
        self.wrapped_write = is_wrapped.then_some(now);
    }

    pub fn is_wrapped(&self) -> bool {
        self.wrapped_write.is_some()
    }

    /// Whether a long wait ends now, unless the standby carries all that was lost.
    pub fn depends_on_standby(&self, now: Instant) -> bool {
        self.last_script_write(now).is_some_and(|written| now >= self.end_of_pause(written))
    }

    pub fn note_carried(&mut self, now: Instant) {
        self.carried_until = Some(now + CARRIED_FOR);
    }

    /// Whether an operation gets the long wait, since a repair would make its `-X` fail.
    fn is_script(&self, operation: &Operation, now: Instant) -> bool {
        operation.may_delete
            && !operation.is_over
            && !operation.writer.runs().is_empty()
            && !self.is_persistent(operation)
            && now < operation.began + MAX_SCRIPT_TIME
    }

    /// The last write by the wrapped command, or by any script that gets the long wait.
    fn last_script_write(&self, now: Instant) -> Option<Instant> {
        let scripts = self.operations.iter().filter(|it| self.is_script(it, now));
        scripts.map(|it| it.last_write).chain(self.wrapped_write).max()
    }

    fn end_of_pause(&self, last_write: Instant) -> Instant {
        self.carried_until.into_iter().fold(last_write + MAX_DARK_PAUSE, Instant::max)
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
                let (mut timeouts, mut tables) =
                    earlier.map_or_else(Default::default, |it| (it.timeouts, it.tables));
                if tables.is_empty() || !tables.is_disjoint(&operation.tables) {
                    timeouts = timeouts.saturating_add(1);
                }
                tables.extend(operation.tables);
                self.persistent = Some(PersistentWriter { pid, timeouts, tables, repaired: now });
            }
        }
    }

    /// Forgets the operations, once their damage is reported or has ended by itself.
    pub fn clear(&mut self) {
        self.operations.clear();
    }

    /// When the short waits end, whatever their writers do.
    fn cap(&self, now: Instant) -> Option<Instant> {
        let short = self.operations.iter().filter(|it| !self.is_script(it, now));
        short.map(|it| (it.done_deleting + MAX_WAIT).min(it.began + MAX_SCRIPT_TIME)).min()
    }

    fn awaited(&self, now: Instant) -> impl Iterator<Item = &Operation> {
        let is_capped = self.cap(now).is_some_and(|cap| now >= cap);
        self.operations.iter().filter(move |operation| {
            if self.is_script(operation, now) {
                return now < self.end_of_pause(operation.last_write);
            }
            !is_capped && !operation.is_over && now < operation.deadline()
        })
    }

    pub fn is_waiting(&self, now: Instant) -> bool {
        match self.wrapped_write {
            Some(written) => now < self.end_of_pause(written),
            None => self.awaited(now).next().is_some(),
        }
    }

    /// The script that has held a repair back for longer than any other writer can.
    pub fn slow_script(&self, now: Instant) -> Option<&Writer> {
        let mut slow = self.awaited(now).filter(|it| now >= it.began + MAX_WAIT);
        slow.next().map(|operation| &operation.writer)
    }

    /// The named writers that are being waited for. Under `nfmend wrap` it says when they are done.
    pub fn awaited_writers(&self, now: Instant) -> Vec<AwaitedWriter> {
        let mut writers = Vec::new();
        for operation in self.awaited(now) {
            if !operation.writer.runs().is_empty() && !self.is_wrapped() {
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
        if let Some(written) = self.wrapped_write {
            return Some(self.end_of_pause(written));
        }
        let last_write = self.awaited(now).map(|operation| operation.last_write).max()?;
        let pause = now.saturating_duration_since(last_write);
        let watched = now + (pause / 50).clamp(MIN_WATCH_INTERVAL, MAX_WATCH_INTERVAL);
        let due = self.quiet_until(now).unwrap_or(watched);
        Some(self.cap(now).filter(|&cap| cap > now).map_or(due, |cap| due.min(cap)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repair_waits_out_the_quiet_time_after_an_unnamed_writers_last_write() {
        let (mut holdoff, flushed) = (RepairHoldoff::default(), Instant::now());
        let at = |millis| flushed + Duration::from_millis(millis);
        holdoff.note_damage(
            &Update::unexplained(Writer::Unknown(None), flushed),
            &[],
            None,
            flushed,
        );
        assert!(holdoff.is_waiting(at(199)) && !holdoff.is_waiting(at(200)));
        holdoff.note_write(&Writer::Unknown(None), at(80));
        assert!(holdoff.is_waiting(at(279)) && !holdoff.is_waiting(at(280)));
    }

    #[test]
    fn suspects_only_prolong_the_wait_for_an_unnamed_writer() {
        let (mut holdoff, flushed) = (RepairHoldoff::default(), Instant::now());
        let at = |millis| flushed + Duration::from_millis(millis);
        let suspect = Writer::Known(Box::default());
        holdoff.note_damage(
            &Update::unexplained(Writer::Unknown(None), flushed),
            &[],
            None,
            flushed,
        );
        holdoff.note_suspects(&suspect);
        assert!(holdoff.is_waiting(at(999)) && !holdoff.is_waiting(at(1000)));
        holdoff.note_idle(&suspect);
        assert!(holdoff.is_waiting(at(199)) && !holdoff.is_waiting(at(200)));
    }
}
