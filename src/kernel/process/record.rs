//! The kernel's records of forks, execs and exits, from perf rings and the proc connector.

use perf_event_open_sys::bindings::{
    PERF_RECORD_COMM, PERF_RECORD_EXIT, PERF_RECORD_FORK, PERF_RECORD_LOST,
    PERF_RECORD_MISC_COMM_EXEC, PERF_RECORD_NAMESPACES,
};

use crate::model::key::printable;

/// An event and its time on the monotonic clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Nanoseconds on the monotonic clock.
    pub time: u64,
    pub event: Event,
}

/// What the kernel says of a process or thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Fork {
        pid: u32,
        parent: u32,
        /// The thread of `parent` that forked.
        thread: u32,
    },
    Thread {
        tid: u32,
        pid: u32,
    },
    /// The name is empty where the kernel gave none.
    Exec {
        pid: u32,
        name: String,
    },
    Rename {
        pid: u32,
        name: String,
    },
    /// It was born in, or has moved to, the network namespace with this inode.
    Network {
        pid: u32,
        inode: u64,
    },
    Exit {
        tid: u32,
    },
    Lost,
}

const PERF_COMM_EXEC: u16 = PERF_RECORD_MISC_COMM_EXEC as u16;
const PERF_HEADER: usize = 8;

const CONNECTOR_HEADER: usize = 20;
const PROC_EVENT_FORK: u32 = 1;
const PROC_EVENT_EXEC: u32 = 2;
const PROC_EVENT_COMM: u32 = 0x200;
const PROC_EVENT_EXIT: u32 = 0x8000_0000;

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}

fn name(bytes: &[u8], at: usize) -> Option<String> {
    bytes.get(at..)?.split(|&byte| byte == 0).next().map(printable)
}

fn birth(pid: u32, tid: u32, parent: u32, thread: u32) -> Event {
    if pid == tid { Event::Fork { pid, parent, thread } } else { Event::Thread { tid, pid } }
}

/// Decodes a stretch of a perf ring whose records each end with their time.
pub fn decode_perf(mut bytes: &[u8], records: &mut Vec<Record>) {
    while let Some(size) = field(bytes, 6).map(u16::from_ne_bytes) {
        let whole = bytes.split_at_checked(size.into()).filter(|(one, _)| one.len() >= PERF_HEADER);
        let Some((one, rest)) = whole else {
            return records.push(Record { time: 0, event: Event::Lost });
        };
        records.extend(perf_record(one));
        bytes = rest;
    }
}

fn perf_record(bytes: &[u8]) -> Option<Record> {
    let (bytes, time) = bytes.split_last_chunk()?;
    let pid = word(bytes, 8)?;
    let event = match word(bytes, 0)? {
        PERF_RECORD_LOST => Event::Lost,
        PERF_RECORD_FORK => birth(pid, word(bytes, 16)?, word(bytes, 12)?, word(bytes, 20)?),
        PERF_RECORD_EXIT => Event::Exit { tid: word(bytes, 16)? },
        PERF_RECORD_COMM if u16::from_ne_bytes(field(bytes, 4)?) & PERF_COMM_EXEC != 0 => {
            Event::Exec { pid, name: name(bytes, 16)? }
        }
        PERF_RECORD_COMM if word(bytes, 12)? == pid => {
            Event::Rename { pid, name: name(bytes, 16)? }
        }
        PERF_RECORD_NAMESPACES if word(bytes, 12)? == pid => {
            Event::Network { pid, inode: u64::from_ne_bytes(field(bytes, 32)?) }
        }
        _ => return None,
    };
    Some(Record { time: u64::from_ne_bytes(*time), event })
}

/// Decodes the payload of one message from the proc connector.
pub fn decode_connector(payload: &[u8]) -> Option<Record> {
    let bytes = payload.get(CONNECTOR_HEADER..)?;
    let (tid, pid) = (word(bytes, 16)?, word(bytes, 20)?);
    let event = match word(bytes, 0)? {
        PROC_EVENT_FORK => birth(word(bytes, 28)?, word(bytes, 24)?, pid, tid),
        PROC_EVENT_EXEC => Event::Exec { pid, name: String::new() },
        PROC_EVENT_COMM if tid == pid => Event::Rename { pid, name: name(bytes, 24)? },
        PROC_EVENT_EXIT => Event::Exit { tid },
        _ => return None,
    };
    Some(Record { time: u64::from_ne_bytes(field(bytes, 8)?), event })
}

/// Whether this is the connector's consent to a subscription.
pub fn is_consent(payload: &[u8]) -> bool {
    word(payload, CONNECTOR_HEADER) == Some(0) && word(payload, CONNECTOR_HEADER + 16) == Some(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connector_messages() {
        let decode = |what: u32, data: [u32; 4]| {
            let words = [[0; 5].as_slice(), &[what, 0, 0, 0], &data].concat();
            let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
            decode_connector(&bytes).map(|record| record.event)
        };
        assert_eq!(
            decode(1, [11, 10, 20, 20]),
            Some(Event::Fork { pid: 20, parent: 10, thread: 11 })
        );
        assert_eq!(decode(1, [1, 1, 21, 20]), Some(Event::Thread { tid: 21, pid: 20 }));
        assert_eq!(decode(PROC_EVENT_EXIT, [21, 20, 0, 0]), Some(Event::Exit { tid: 21 }));
        assert_eq!(decode(PROC_EVENT_COMM, [21, 20, 0, 0]), None);
    }

    #[test]
    fn a_torn_perf_record_counts_as_a_loss() {
        let mut records = Vec::new();
        decode_perf(&[7, 0, 0, 0, 0, 0, 0, 0], &mut records);
        assert_eq!(records, [Record { time: 0, event: Event::Lost }]);
    }
}
