//! Reads of `/proc`.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::image::{Details, Image, ProcessInfo};
use super::status::{self, Status};
use crate::model::HashMap;

/// The kernel's fixed inode number for the initial PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

pub fn in_initial_pid_namespace() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|file| file.ino() == INITIAL_PID_NAMESPACE)
}

/// The first page of one of a process's files.
fn read(pid: u32, file: &str) -> Option<Vec<u8>> {
    let mut page = vec![0; 4096];
    let length = File::open(format!("/proc/{pid}/{file}")).ok()?.read(&mut page).ok()?;
    page.truncate(length);
    Some(page)
}

/// Takes none of the process's locks, so it cannot block.
pub fn status(tid: u32) -> Option<Status> {
    Status::parse(&read(tid, "status")?)
}

/// Identifies a process's network namespace without the right to trace it. A zombie has none.
pub fn network(process: impl std::fmt::Display) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/net/dev")).ok().map(|file| file.ino())
}

/// The inode of the calling thread's network namespace.
pub fn network_inode() -> Option<u64> {
    fs::metadata("/proc/thread-self/ns/net").ok().map(|file| file.ino())
}

/// Blocks for as long as the process's memory is locked. The command line is read last: it is
/// empty from the start of an exec until after the kernel's record of it.
pub fn details(pid: u32) -> Option<Details> {
    let network = network(pid)?;
    let exe = fs::read_link(format!("/proc/{pid}/exe")).ok();
    let exe = exe.as_ref().map(|path| path.as_os_str().as_bytes());
    Some(status::details(exe, &read(pid, "cmdline")?, Some(network)))
}

pub fn pids() -> Vec<u32> {
    ids_in("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    ids_in(&format!("/proc/{pid}/task"))
}

fn ids_in(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn since_boot(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

/// The processes among `pids`, each with its start. One that is exiting is left out: the record of
/// its exit may be past, and it would then count as a running writer for ever.
pub fn list(pids: &[u32]) -> Vec<(Image, Instant)> {
    let statuses: HashMap<_, _> =
        pids.iter().filter_map(|&pid| Some((pid, status(pid)?))).collect();
    let whos: HashMap<_, _> =
        statuses.iter().map(|(&pid, status)| (pid, ProcessInfo::new(pid, &status.name))).collect();
    let status_of = |pid| statuses.get(&pid).cloned().or_else(|| status(pid));
    let who = |status: &Status| {
        whos.get(&status.pid).cloned().unwrap_or_else(|| ProcessInfo::new(status.pid, &status.name))
    };
    let found = |&pid: &u32| Some((status::trace(pid, &status_of, &who)?, started(pid)?));
    let is_alive = |pid: &&u32| read(**pid, "stat").is_some_and(|stat| !status::is_exiting(&stat));
    pids.iter().filter(is_alive).filter_map(found).collect()
}

pub fn has_terminal(pid: u32) -> bool {
    read(pid, "stat").is_some_and(|stat| status::has_terminal(&stat))
}

/// When a process was forked, in clock ticks since boot.
pub fn start_ticks(pid: u32) -> Option<u64> {
    status::start_ticks(&read(pid, "stat")?)
}

/// When a process was forked, rounded down to a clock tick.
pub fn started(pid: u32) -> Option<Instant> {
    let ticks = start_ticks(pid)?.min(1 << 48);
    let start = ticks as f64 / rustix::param::clock_ticks_per_second().max(1) as f64;
    let (now, uptime) = (Instant::now(), since_boot(ClockId::Boottime));
    Some(now.checked_sub(uptime.saturating_sub(Duration::from_secs_f64(start))).unwrap_or(now))
}

/// The CPU time that a process has used, in clock ticks.
pub fn cpu_ticks(pid: u32) -> u64 {
    let stat = read(pid, "stat").unwrap_or_default();
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let fields = str::from_utf8(after_name).unwrap_or_default().split_whitespace();
    fields.skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum()
}

/// The kernel function in which a thread sleeps: `0` while it is on a run queue, and `None` where
/// the kernel or a lack of CAP_SYS_PTRACE hides it.
pub fn wait_channel(tid: u32) -> Option<Vec<u8>> {
    const KTHREADD: u32 = 2;
    let channel = read(tid, "wchan")?;
    // A hidden channel reads `0` too, and kthreadd is nearly always asleep.
    (channel != b"0" || read(KTHREADD, "wchan")? != b"0").then_some(channel)
}

/// Whether a sleeping thread's system call has 0 as its first argument, or it has just woken up.
pub fn has_no_first_argument(tid: u32) -> bool {
    let call = read(tid, "syscall").unwrap_or_default();
    call.starts_with(b"running") || call.split(|&byte| byte == b' ').nth(1) == Some(b"0x0")
}

/// The living and unreaped children of all of a process's threads.
pub fn children(pid: u32) -> Vec<u32> {
    let mut children = Vec::new();
    for tid in threads(pid) {
        let text = fs::read_to_string(format!("/proc/{pid}/task/{tid}/children"));
        children
            .extend(text.unwrap_or_default().split(' ').filter_map(|id| id.parse::<u32>().ok()));
    }
    children
}

/// The inodes of a process's sockets, where they may be seen.
pub fn sockets(pid: u32) -> Option<Vec<u32>> {
    let mut inodes = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten() {
        match fs::read_link(entry.path()) {
            Ok(target) => inodes.extend(socket_inode(&target.to_string_lossy())),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return None,
            Err(_) => {}
        }
    }
    Some(inodes)
}

fn socket_inode(target: &str) -> Option<u32> {
    target.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}
