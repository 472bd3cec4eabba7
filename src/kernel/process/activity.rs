//! Whether the operation behind a write is still going on.
//!
//! Control passes between a program and its children while `/proc` is being read, so one pass can
//! find each of them asleep or gone. The operation is idle only if two passes find it so, and no
//! thread woke up between them.

use std::time::{Duration, Instant};

use super::feed::Feed;
use super::image::ProcessInfo;
use super::names::{is_go_between, is_shell};
use super::table::Entry;
use super::{Shared, procfs, tool};
use crate::model::update::{Process, WriterProcess};

/// A child this much older than the first write still belongs to it, as in a pipeline.
const MAX_HEAD_START: Duration = Duration::from_millis(100);
/// How long an exited child waits for a parent that polls for it, as Python does under a timeout.
const MAX_UNREAPED: Duration = Duration::from_millis(250);
const MAX_ANCESTORS: usize = 32;
const MAX_THREADS: usize = 64;
const INIT: u32 = 1;

/// What ends a pass: a sign of work.
struct Working;

/// The tool or one of its ancestors.
struct Member {
    pid: u32,
    /// Its thread that forked the previous member.
    thread: u32,
}

struct Pass<'a> {
    shared: &'a Shared,
    young_since: Instant,
    /// Each sleeping thread, and how often it has gone to sleep.
    sleepers: Vec<(u32, u64)>,
}

/// Whether the operation that first wrote at `since` may write again.
pub fn is_working(shared: &Shared, writer_process: &WriterProcess, since: Instant) -> bool {
    let young_since = since.checked_sub(MAX_HEAD_START).unwrap_or(since);
    let line = line(shared, writer_process);
    let Ok(first) = Pass { shared, young_since, sleepers: Vec::new() }.run(writer_process, &line)
    else {
        return true;
    };
    let second = Pass { shared, young_since, sleepers: Vec::new() }.run(writer_process, &line);
    !second.is_ok_and(|second| second == first)
}

/// The tool and its ancestors as they were at its birth, nearest first.
fn line(shared: &Shared, writer_process: &WriterProcess) -> Vec<Member> {
    let state = shared.current();
    let mut line = vec![Member { pid: writer_process.tool.pid, thread: writer_process.tool.pid }];
    while line.len() < MAX_ANCESTORS
        && let Some(birth) = line.last().and_then(|last| state.table.get(last.pid)?.birth)
    {
        line.push(Member { pid: birth.parent, thread: birth.thread });
    }
    // The records may not reach back that far.
    for pid in [Some(&writer_process.program), writer_process.parent.as_ref()]
        .iter()
        .flatten()
        .map(|p| p.pid)
    {
        if line.iter().all(|member| member.pid != pid) {
            line.push(Member { pid, thread: pid });
        }
    }
    line
}

impl Pass<'_> {
    /// Looks at the line up to its program, or else up to the nearest ancestor that lives.
    fn run(
        mut self,
        writer_process: &WriterProcess,
        line: &[Member],
    ) -> Result<Vec<(u32, u64)>, Working> {
        let program =
            line.iter().position(|member| member.pid == writer_process.program.pid).unwrap_or(0);
        for (index, member) in line.iter().enumerate() {
            let entry = self.shared.current().table.get(member.pid).cloned();
            let Some(name) = living(member.pid, entry.as_ref())? else { continue };
            // A resident program that talks to the kernel itself outlives its operation.
            if index == 0 && (program > 0 || is_go_between(&name)) {
                return Err(Working);
            }
            if index <= program && member.pid != INIT {
                self.check_program(member)?;
            } else {
                let is_script = entry.is_some_and(|entry| runs_a_shell(&entry.image.who.process()));
                let channel = self.check_ancestor(member, is_shell(&name) || is_script)?;
                // The program's parent may be a script that pauses between two `system` calls. A
                // supervisor that enters the namespace for one command is no such script.
                if index == program + 1
                    && member.pid != INIT
                    && is_timed_sleep(member.thread, &channel)
                    && procfs::network(member.thread) == self.shared.network
                {
                    return Err(Working);
                }
            }
            if index >= program {
                break;
            }
        }
        Ok(self.sleepers)
    }

    fn check_program(&mut self, member: &Member) -> Result<(), Working> {
        for (pid, entry) in self.young_children(member.pid) {
            if living(pid, entry.as_ref())?.is_some() {
                return Err(Working);
            }
        }
        for tid in procfs::threads(member.pid).into_iter().take(MAX_THREADS) {
            let channel = self.check_asleep(tid)?;
            // Another thread's timer says nothing of this operation.
            if tid == member.thread && is_timed_sleep(tid, &channel) {
                return Err(Working);
            }
        }
        Ok(())
    }

    /// An ancestor that is no shell may be a supervisor, with other children and other threads.
    /// Returns what `check_asleep` does for its forking thread.
    fn check_ancestor(&mut self, member: &Member, is_shell: bool) -> Result<Vec<u8>, Working> {
        for (pid, entry) in self.young_children(member.pid) {
            if let Some(name) = living(pid, entry.as_ref())?
                && (is_shell || self.may_write(pid, &name, entry))
            {
                return Err(Working);
            }
        }
        self.check_asleep(member.thread)
    }

    /// Returns the kernel function in which the thread sleeps, where that is shown.
    fn check_asleep(&mut self, tid: u32) -> Result<Vec<u8>, Working> {
        let Some(status) = procfs::status(tid) else { return Ok(Vec::new()) };
        if is_runnable(status.state) {
            return Err(Working);
        }
        self.sleepers.push((tid, status.sleeps));
        let channel = procfs::wait_channel(tid).unwrap_or_default();
        // A parent shows as asleep while it reaps its child, even if it is preempted there.
        if status.state == b'S' && channel == b"0" { Err(Working) } else { Ok(channel) }
    }

    fn young_children(&self, parent: u32) -> Vec<(u32, Option<Entry>)> {
        let state = self.shared.current();
        if state.table.is_complete() && !matches!(state.feed, Feed::None) {
            let children = state.table.children_since(parent, self.young_since);
            let children = children.filter(|entry| !is_long_dead(entry));
            return children.map(|entry| (entry.image.who.pid, Some(entry.clone()))).collect();
        }
        drop(state);
        let is_young = |pid: &u32| procfs::started(*pid).is_some_and(|at| at >= self.young_since);
        procfs::children(parent).into_iter().filter(is_young).map(|pid| (pid, None)).collect()
    }

    /// Whether a supervisor's child may be the next step of a firewall.
    fn may_write(&self, pid: u32, name: &str, entry: Option<Entry>) -> bool {
        let is_copy = entry.as_ref().is_some_and(|entry| entry.image.copy);
        let process =
            entry.map_or_else(|| ProcessInfo::new(pid, name), |entry| entry.image.who).process();
        // A child that is starting or exiting has no command line or no namespace to go by.
        let network = procfs::network(pid);
        if (is_copy || process.cmdline.is_none() || network.is_none())
            && procfs::status(pid).is_none_or(|status| !matches!(status.state, b'S' | b'T'))
        {
            return true;
        }
        let is_tool = is_go_between(name) && !tool::only_reads(&process);
        network == self.shared.network
            && (is_shell(name) || is_tool || !is_copy && is_script(&process))
    }
}

/// The name of a process that lives. One that has just exited is about to wake its parent.
fn living(pid: u32, entry: Option<&Entry>) -> Result<Option<String>, Working> {
    match procfs::status(pid) {
        None => Ok(None),
        Some(status) if !matches!(status.state, b'Z' | b'X') => Ok(Some(status.name)),
        Some(_) if entry.is_some_and(is_long_dead) => Ok(None),
        Some(_) => Err(Working),
    }
}

/// Perl, and Python before 3.11, sleep for a fraction of a second in a `select` on no descriptors.
fn is_timed_sleep(tid: u32, channel: &[u8]) -> bool {
    let channel = String::from_utf8_lossy(channel);
    let is_select = channel.contains("select") || channel.contains("poll_schedule");
    channel.contains("nanosleep") || is_select && procfs::has_no_first_argument(tid)
}

fn is_long_dead(entry: &Entry) -> bool {
    entry.ended.is_some_and(|ended| ended.elapsed() > MAX_UNREAPED)
}

fn is_runnable(state: u8) -> bool {
    matches!(state, b'R' | b'D')
}

/// The kernel names a script's process after the script, not after its interpreter.
fn runs_a_shell(process: &Process) -> bool {
    process.exe.as_deref().is_some_and(|exe| is_shell(file_name(exe)))
}

/// Whether it has its name from one of its arguments, as a script that was started by `#!` has.
fn is_script(process: &Process) -> bool {
    let mut words = process.cmdline.as_deref().unwrap_or_default().split(' ');
    words.position(|word| file_name(word).starts_with(&process.name)).is_some_and(|at| at > 0)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests;
