//! The best source of process records that the kernel grants.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll;
use rustix::net::netlink;

use super::perf::Ring;
use super::procfs;
use super::record::{Event, Record, decode_connector, is_consent};
use crate::kernel::netlink::socket::Socket;
use crate::model::status::Attribution;
use crate::wire::netlink::message::{NLMSG_DONE, put_message};

/// Bounds one drain, however fast the records come.
const MAX_PASSES: usize = 16;
const MAX_MESSAGES: usize = 1 << 14;

/// Where records of forks, execs and exits come from.
pub enum Feed {
    Perf { cpus: Vec<u32>, rings: Vec<Ring> },
    Connector(Socket),
    None,
}

impl Feed {
    /// Opens the best source that is no better than `best`, and has it wake `epoll`.
    pub fn open(best: Attribution, epoll: &OwnedFd) -> Self {
        let perf = (best <= Attribution::Perf).then(|| Self::perf(epoll).ok()).flatten();
        let connector = || (best <= Attribution::Connector).then(|| Self::connector(epoll).ok())?;
        perf.or_else(connector).unwrap_or(Self::None)
    }

    fn perf(epoll: &OwnedFd) -> io::Result<Self> {
        let cpus = online_cpus().ok_or(io::ErrorKind::NotFound)?;
        let rings =
            cpus.iter().map(|&cpu| Ring::open(cpu, cpus.len())).collect::<io::Result<Vec<_>>>()?;
        rings.iter().try_for_each(|ring| wake(epoll, ring))?;
        Ok(Self::Perf { cpus, rings })
    }

    fn connector(epoll: &OwnedFd) -> io::Result<Self> {
        const CN_IDX_PROC: u32 = 1;
        const PROC_CN_MCAST_LISTEN: u32 = 1;
        let mut socket = Socket::open(Some(netlink::CONNECTOR), CN_IDX_PROC)?;
        socket.enlarge_queue(2 << 20)?;
        let mut request = Vec::new();
        put_message(&mut request, NLMSG_DONE, 0, 0, |out| {
            out.extend([CN_IDX_PROC, CN_IDX_PROC, 0, 0].iter().flat_map(|word| word.to_ne_bytes()));
            out.extend([4u16, 0].iter().flat_map(|half| half.to_ne_bytes()));
            out.extend(PROC_CN_MCAST_LISTEN.to_ne_bytes());
        });
        socket.send(&request)?;
        // From another user namespace the request is ignored without an error.
        while let Some(mut messages) = socket.receive()? {
            if messages.any(|message| is_consent(message.payload)) {
                wake(epoll, &socket)?;
                return Ok(Self::Connector(socket));
            }
        }
        Err(io::ErrorKind::PermissionDenied.into())
    }

    pub fn attribution(&self) -> Attribution {
        match self {
            Self::Perf { .. } => Attribution::Perf,
            Self::Connector(_) => Attribution::Connector,
            Self::None => Attribution::Proc,
        }
    }

    /// Whether every move to another namespace is recorded.
    pub fn has_namespaces(&self) -> bool {
        matches!(self, Self::Perf { rings, .. } if rings.iter().all(|ring| ring.has_namespaces))
    }

    /// Whether CPUs have come or gone, so that some records have no ring.
    pub fn is_outdated(&self) -> bool {
        matches!(self, Self::Perf { cpus, .. } if online_cpus().is_some_and(|now| now != *cpus))
    }

    /// Everything so far, in order of cause and effect.
    pub fn drain(&mut self) -> Vec<Record> {
        let mut records = Vec::new();
        match self {
            Self::Perf { rings, .. } => {
                // An exec may be in one ring and its fork in another that was read just before.
                let settled = (0..MAX_PASSES).any(|_| {
                    let before = records.len();
                    rings.iter_mut().for_each(|ring| ring.drain(&mut records));
                    records.len() == before
                });
                if !settled {
                    records.push(Record { time: 0, event: Event::Lost });
                }
                records.sort_by_key(|record| record.time);
            }
            Self::Connector(socket) => drain_connector(socket, &mut records),
            Self::None => {}
        }
        // Nothing says where among them the gap lies.
        if let Some(lost) = records.iter().find(|record| record.event == Event::Lost) {
            return vec![lost.clone()];
        }
        records
    }
}

fn drain_connector(socket: &mut Socket, records: &mut Vec<Record>) {
    for _ in 0..MAX_MESSAGES {
        let messages = match socket.receive() {
            Ok(Some(messages)) => messages,
            Ok(None) => return,
            Err(_) => break,
        };
        for mut record in messages.filter_map(|message| decode_connector(message.payload)) {
            if let Event::Exec { pid, name } = &mut record.event {
                *name = procfs::status(*pid).map(|status| status.name).unwrap_or_default();
            }
            records.push(record);
        }
    }
    // What is still queued is older than the gap.
    for _ in 0..MAX_MESSAGES {
        if matches!(socket.receive(), Ok(None)) {
            break;
        }
    }
    records.push(Record { time: 0, event: Event::Lost });
}

fn wake(epoll: &OwnedFd, source: impl AsFd) -> io::Result<()> {
    Ok(epoll::add(epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

fn online_cpus() -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in std::fs::read_to_string("/sys/devices/system/cpu/online").ok()?.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}
