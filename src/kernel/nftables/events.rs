//! The stream of nf_tables events, which can be looked into before it is taken.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::netlink::NETFILTER;

use crate::kernel::netlink::socket::Socket;
use crate::wire::netlink::attr::align;
use crate::wire::netlink::message::{Message, Messages};
use crate::wire::nftables::commit::Commit;
use crate::wire::nftables::uapi;

/// A flush of 50,000 endpoints queues about 150 MB. The kernel spends only what is queued.
const MAX_QUEUED_BYTES: usize = 256 << 20;

/// A subscription to every commit in this network namespace.
pub struct Events {
    socket: Socket,
    /// Messages that were received but, from `taken` on, not yet taken.
    ahead: Vec<u8>,
    taken: usize,
    /// The failure that ended a look ahead. It is due after the messages in `ahead`.
    error: Option<io::Error>,
}

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let socket = Socket::open(Some(NETFILTER), uapi::EVENT_GROUP)?;
        socket.enlarge_queue(MAX_QUEUED_BYTES)?;
        Ok(Self { socket, ahead: Vec::new(), taken: 0, error: None })
    }

    #[cfg(test)]
    pub fn shrink_queue(&self) -> io::Result<()> {
        self.socket.enlarge_queue(4096)
    }

    /// The messages from `offset` bytes past the last one taken, which stay to be taken. It moves
    /// `offset` past them, and gives `None` when no more are waiting or some were lost.
    pub fn peek(&mut self, offset: &mut usize) -> Option<Messages<'_>> {
        if self.taken > self.ahead.len() / 2 {
            self.ahead.drain(..std::mem::take(&mut self.taken));
        }
        let start = self.taken + *offset;
        if start >= self.ahead.len() && self.error.is_none() {
            match self.socket.receive() {
                Ok(datagram) => self.ahead.extend_from_slice(datagram?.0),
                Err(error) => self.error = Some(error),
            }
            self.ahead.resize(align(self.ahead.len()), 0);
        }
        let bytes = self.ahead.get(start..).filter(|bytes| !bytes.is_empty())?;
        *offset += bytes.len();
        Some(Messages(bytes))
    }

    /// Whether `peek` stopped at lost events or another failure.
    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// Waits for the kernel to send more, and says whether it did.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut polled = [PollFd::new(&self.socket, PollFlags::IN)];
        let timeout = Timespec::try_from(timeout).unwrap_or_default();
        self.error.is_none() && poll(&mut polled, Some(&timeout)) == Ok(1)
    }

    /// Passes waiting messages to `each`, up to the end of a commit. Lost ones give `ENOBUFS`.
    pub fn take_commit(
        &mut self,
        mut each: impl FnMut(&Message<'_>),
    ) -> io::Result<Option<Commit>> {
        let mut messages = Messages(&self.ahead[self.taken..]);
        if let Some(commit) = until_commit(&mut messages, &mut each) {
            self.taken = self.ahead.len() - messages.0.len();
            return Ok(Some(commit));
        }
        (self.ahead, self.taken) = (Vec::new(), 0);
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        while let Some(mut messages) = self.socket.receive()? {
            if let Some(commit) = until_commit(&mut messages, &mut each) {
                self.ahead = messages.0.to_vec();
                return Ok(Some(commit));
            }
        }
        Ok(None)
    }

    /// Drops everything that is waiting.
    pub fn discard(&mut self) -> io::Result<()> {
        loop {
            match self.take_commit(|_| ()) {
                Ok(None) => return Ok(()),
                Err(error) if !is_overflow(&error) => return Err(error),
                _ => {}
            }
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Whether the kernel dropped events because the queue was full.
pub fn is_overflow(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOBUFS)
}

fn until_commit(
    messages: &mut Messages<'_>,
    each: &mut impl FnMut(&Message<'_>),
) -> Option<Commit> {
    for message in messages {
        match Commit::parse(&message) {
            Some(commit) => return Some(commit),
            None => each(&message),
        }
    }
    None
}
