//! The socket options that read and replace legacy tables.

use std::io;

use crate::kernel::polled::sockopt::OptionSocket;
use crate::model::key::{Family, Name, Scope};
use crate::wire::xtables::codec;
use crate::wire::xtables::codec::{Encoded, Info};

const IPT_SO_GET_INFO: i32 = 64;
const IPT_SO_GET_ENTRIES: i32 = 65;
const IPT_SO_SET_REPLACE: i32 = 64;
const IPT_SO_SET_ADD_COUNTERS: i32 = 65;

const NAME: usize = 32;
/// The headers of `struct ipt_get_entries` and `xt_counters_info`, and of `ipt_replace`.
const SHORT_HEADER: usize = 40;
pub const REPLACE_HEADER: usize = 96;

/// One entry's counts of packets and bytes.
pub type Counter = [u8; 16];

/// A scrubbed table.
pub struct Snapshot {
    pub info: Info,
    buffer: Vec<u8>,
}

impl Snapshot {
    pub fn blob(&self) -> &[u8] {
        &self.buffer[SHORT_HEADER..]
    }
}

/// The tables that exist. Asking about any other would create it.
pub fn table_names(family: Family) -> io::Result<Vec<Name>> {
    let path = match family {
        Family::Ipv6 => "/proc/thread-self/net/ip6_tables_names",
        _ => "/proc/thread-self/net/ip_tables_names",
    };
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(text.lines().map(Name::from).collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(io::Error::new(error.kind(), format!("cannot read {path}: {error}"))),
    }
}

/// The handle of one table.
pub struct TableSocket {
    socket: OptionSocket,
    scope: Scope,
}

impl TableSocket {
    pub fn open(scope: &Scope) -> io::Result<Self> {
        Ok(Self { socket: OptionSocket::open(scope.family)?, scope: scope.clone() })
    }

    fn name_into(&self, request: &mut [u8]) {
        let name = self.scope.table.as_bytes();
        let name = &name[..name.len().min(NAME - 1)];
        request[..name.len()].copy_from_slice(name);
    }

    /// A zeroed request that starts with the table's name and a count.
    fn request(&self, count: u32, length: usize) -> Vec<u8> {
        let mut request = vec![0; length];
        self.name_into(&mut request);
        request[NAME..NAME + 4].copy_from_slice(&count.to_ne_bytes());
        request
    }

    pub fn info(&self) -> io::Result<Info> {
        let mut reply = self.request(0, NAME + 13 * 4);
        self.socket.get(IPT_SO_GET_INFO, &mut reply)?;
        let word = |nth: usize| u32::from_ne_bytes(reply[NAME..].as_chunks().0[nth]);
        let hooks = word(0);
        let by_hook = |first| {
            std::array::from_fn(|hook| if hooks >> hook & 1 != 0 { word(first + hook) } else { 0 })
        };
        Ok(Info {
            hooks,
            starts: by_hook(1),
            policies: by_hook(6),
            entries: word(11),
            size: word(12),
        })
    }

    pub fn read(&self) -> io::Result<Snapshot> {
        for _ in 0..8 {
            let info = self.info()?;
            // The kernel leaves padding as it finds it, so the buffer must start out zeroed.
            let mut buffer = self.request(info.size, SHORT_HEADER + info.size as usize);
            match self.socket.get(IPT_SO_GET_ENTRIES, &mut buffer) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Ok(()) if self.info()? == info => {
                    codec::scrub(self.scope.family, &mut buffer[SHORT_HEADER..]);
                    return Ok(Snapshot { info, buffer });
                }
                _ => {}
            }
        }
        Err(io::Error::new(io::ErrorKind::Interrupted, "the table changed during every read"))
    }

    /// Swaps in a table for one of `old_entries` entries, and returns the old counters. If the
    /// kernel likes the table but holds another number of entries, the error is `WouldBlock`.
    pub fn replace(&self, table: &mut Encoded, old_entries: u32) -> io::Result<Vec<Counter>> {
        let mut counters = vec![Counter::default(); old_entries as usize];
        let Info { hooks, starts, policies, entries, size } = table.info;
        let words = [&[hooks, entries, size][..], &starts, &policies, &[old_entries]].concat();
        let mut fields: Vec<u8> = words.into_iter().flat_map(u32::to_ne_bytes).collect();
        fields.extend(counters.as_mut_ptr().expose_provenance().to_ne_bytes());
        self.name_into(&mut table.bytes);
        table.bytes[NAME..][..fields.len()].copy_from_slice(&fields);
        // SAFETY: the request's one pointer is to `counters`, which has the length stated beside it.
        unsafe { self.socket.set(IPT_SO_SET_REPLACE, &table.bytes) }?;
        Ok(counters)
    }

    pub fn add_counters(&self, counters: &[Counter]) -> io::Result<()> {
        let mut request = self.request(counters.len() as u32, SHORT_HEADER);
        request.extend_from_slice(counters.as_flattened());
        // SAFETY: this request holds no pointer.
        unsafe { self.socket.set(IPT_SO_SET_ADD_COUNTERS, &request) }
    }
}
