//! Reads of `/proc`.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::image::{Details, Image, Who};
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
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn since_boot(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

/// The processes among `pids`, each with its start.
pub fn list(pids: &[u32]) -> Vec<(Image, Instant)> {
    let statuses: HashMap<_, _> =
        pids.iter().filter_map(|&pid| Some((pid, status(pid)?))).collect();
    let whos: HashMap<_, _> =
        statuses.iter().map(|(&pid, status)| (pid, Who::new(pid, &status.name))).collect();
    let status_of = |pid| statuses.get(&pid).cloned().or_else(|| status(pid));
    let who = |status: &Status| {
        whos.get(&status.pid).cloned().unwrap_or_else(|| Who::new(status.pid, &status.name))
    };
    let (now, uptime) = (Instant::now(), since_boot(ClockId::Boottime));
    let tick =
        Duration::from_secs(1).div_f64(rustix::param::clock_ticks_per_second().max(1) as f64);
    let found = |&pid: &u32| {
        let start = tick.mul_f64(status::start_ticks(&read(pid, "stat")?)?.min(1 << 48) as f64);
        let started = now.checked_sub(uptime.saturating_sub(start)).unwrap_or(now);
        Some((status::trace(pid, &status_of, &who)?, started))
    };
    pids.iter().filter_map(found).collect()
}
