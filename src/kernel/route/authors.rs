//! Who changed which key, from the port ids in rtnetlink's events.
//!
//! A process's first netlink socket gets its pid as its port, but the pid as its own namespace
//! sees it. So a port names a process only where something else agrees.

use std::time::Instant;

use crate::kernel::polled::attribution;
use crate::kernel::polled::attribution::Tool;
use crate::kernel::process::ProcessTracker;
use crate::model::key::Key;
use crate::model::owner::Owner;
use crate::model::update::{Process, Writer, WriterProcess};
use crate::model::{HashMap, HashSet};

/// Beyond this many keys between two reads, nobody is named.
const MAX_KEYS: usize = 1 << 16;

/// The events between two reads.
#[derive(Clone, Default)]
pub struct Heard {
    /// `None` where several sockets changed the key. Port 0 is the kernel, or an untold writer.
    ports: HashMap<Key, Option<u32>>,
    /// A link or an address changed.
    pub links: bool,
    /// The links that went down or were deleted, by index.
    pub downed: HashSet<u32>,
    /// The links that lost an address, each with the port of that request.
    pub unaddressed: HashMap<u32, u32>,
    pub lost: bool,
}

impl Heard {
    pub fn note(&mut self, key: Key, port: Option<u32>) {
        self.lost |= self.ports.len() >= MAX_KEYS;
        if !self.lost {
            let noted = self.ports.entry(key).or_insert(port);
            if *noted != port {
                *noted = None;
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.links |= other.links;
        self.lost |= other.lost;
        self.downed.extend(&other.downed);
        self.unaddressed.extend(&other.unaddressed);
        other.ports.iter().for_each(|(key, port)| self.note(key.clone(), *port));
    }

    pub fn is_empty(&self) -> bool {
        self.ports.is_empty() && !self.links && !self.lost
    }

    /// The one port that changed a key; 0 if no request is known to have.
    pub fn port(&self, key: &Key) -> Option<u32> {
        if self.lost { None } else { self.ports.get(key).copied().unwrap_or(Some(0)) }
    }
}

/// Who has sent a request from this port since then.
pub fn writer(processes: &ProcessTracker, owners: &[Owner], port: u32, since: Instant) -> Writer {
    let is_candidate = |it: &Process| it.pid == port || port.cast_signed() < 0 && flushes_rules(it);
    let mut runs = processes.writers_since(since, &is_candidate).unwrap_or_default();
    runs.retain(|WriterProcess { tool, .. }| {
        Tool::Ip.is(tool)
            || attribution::writes_for(owners, tool)
            || tool.notes.is_in_container()
            || holds(port)
    });
    if runs.is_empty() {
        runs.extend(processes.pod_process_numbered(port));
    }
    // The number that `ip` had in its pod has gone with it.
    if runs.is_empty() {
        runs = attribution::writers(processes, Tool::Ip, since).unwrap_or_default();
        runs.retain(|run| processes.has_own_pids(run.program.pid));
    }
    attribution::sole_writer(runs)
}

/// `ip rule flush` deletes through a second socket, and such a socket's port is negative.
fn flushes_rules(process: &Process) -> bool {
    is_flush(process) && has_argument(process, "rule")
}

/// Whether this is `ip` or `bridge`, told to flush something.
pub fn is_flush(tool: &Process) -> bool {
    (Tool::Ip.is(tool) || tool.name == "bridge") && has_argument(tool, "flush")
}

/// Whether a tool was given this very route, rule or neighbour, as in `ip route flush 10.5.0.0/24`.
pub fn names(tool: &Process, key: &Key) -> bool {
    let name = str::from_utf8(key.name.as_bytes()).unwrap_or_default();
    is_flush(tool) && name.split(' ').next().is_some_and(|word| has_argument(tool, word))
}

fn has_argument(process: &Process, word: &str) -> bool {
    attribution::arguments(process).is_some_and(|mut all| all.any(|it| it == word))
}

/// Whether the process with this number has the rtnetlink socket with this port open.
fn holds(port: u32) -> bool {
    let sockets = std::fs::read_to_string("/proc/thread-self/net/netlink").unwrap_or_default();
    let link =
        sockets.lines().find_map(|line| match *line.split_whitespace().collect::<Vec<_>>() {
            [_, "0", bound, .., inode] if bound.parse() == Ok(port) => {
                Some(format!("socket:[{inode}]"))
            }
            _ => None,
        });
    link.zip(std::fs::read_dir(format!("/proc/{port}/fd")).ok()).is_some_and(|(link, fds)| {
        fds.flatten()
            .any(|fd| std::fs::read_link(fd.path()).is_ok_and(|to| to.as_os_str() == &*link))
    })
}
