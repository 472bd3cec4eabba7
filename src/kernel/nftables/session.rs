//! Requests and batches on one netfilter socket.

use std::io;

use rustix::net::netlink::NETFILTER;

use crate::kernel::netlink::socket::Socket;
use crate::wire::nftables::batch::Batch;
use crate::wire::nftables::commit::Commit;
use crate::wire::nftables::uapi::{self, *};

/// A refused batch brings one error per message; the first few hundred say enough.
const ERROR_QUEUE: usize = 1 << 20;

/// A socket for requests and batches.
pub struct Session(Socket);

impl Session {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::open(Some(NETFILTER), 0)?;
        socket.enlarge_queue(ERROR_QUEUE)?;
        Ok(Self(socket))
    }

    pub fn port(&self) -> u32 {
        self.0.port()
    }

    pub fn generation(&mut self) -> io::Result<u32> {
        let mut generation = None;
        self.0.request(
            uapi::message_type(NFT_MSG_GETGEN),
            0,
            |out| uapi::put_header(out, 0),
            |reply| generation = Commit::parse(&reply).map(|commit| commit.generation),
        )?;
        generation.ok_or_else(|| io::Error::other("the kernel did not give its generation"))
    }

    /// Waits for a commit in progress to finish, its events included, by way of an empty batch.
    pub fn settle(&mut self) -> io::Result<()> {
        self.send(&Batch::empty()).map(drop)
    }

    /// Sends a batch. Returns each refused message's sequence number and errno; with none, the
    /// batch is committed.
    pub fn send(&mut self, batch: &Batch) -> io::Result<Vec<(u32, i32)>> {
        self.0.send(batch.bytes())?;
        let (mut errors, mut overflowed) = (Vec::new(), false);
        loop {
            match self.0.receive() {
                Ok(Some(replies)) => errors.extend(replies.filter_map(|reply| {
                    Some((reply.sequence, reply.errno().filter(|&errno| errno != 0)?))
                })),
                Ok(None) if overflowed && errors.is_empty() => return Ok(vec![(0, libc::ENOBUFS)]),
                Ok(None) => return Ok(errors),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => overflowed = true,
                Err(error) => return Err(error),
            }
        }
    }
}
