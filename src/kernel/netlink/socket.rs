//! A netlink socket that talks to the kernel alone.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{
    self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt,
};

use crate::wire::netlink::message;
use crate::wire::netlink::message::{Message, Messages, put_message};

/// Dumps come in datagrams of up to 32 KiB; an error may quote a 64 KiB request.
const MAX_DATAGRAM_BYTES: usize = 128 << 10;

/// A netlink socket with its receive buffer.
pub struct Socket {
    fd: OwnedFd,
    port: u32,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Socket {
    /// `protocol` is `None` for rtnetlink. `groups` is a bit mask: group N is bit N - 1.
    pub fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let fd = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        net::bind(&fd, &SocketAddrNetlink::new(0, groups))?;
        let port = SocketAddrNetlink::try_from(net::getsockname(&fd)?)?.pid();
        Ok(Self { fd, port, sequence: 0, buffer: vec![0; MAX_DATAGRAM_BYTES] })
    }

    pub fn port(&self) -> u32 {
        self.port
    }

    /// Lets up to `bytes` queue. In a user namespace the system's limit applies instead.
    pub fn enlarge_queue(&self, bytes: usize) -> io::Result<()> {
        sockopt::set_socket_recv_buffer_size_force(&self.fd, bytes)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&self.fd, bytes))?;
        Ok(())
    }

    /// Has the kernel drop the messages that a classic BPF program refuses. Each instruction is its
    /// code, its operand, and its jumps if true and if false.
    pub fn attach_filter(&self, program: &[(u32, u32, u8, u8)]) -> io::Result<()> {
        let code = program.iter().map(|&(code, k, jt, jf)| libc::sock_filter {
            code: code as u16,
            jt,
            jf,
            k,
        });
        let mut code: Vec<_> = code.collect();
        let filter = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
        // SAFETY: `filter` points to `len` instructions, which the kernel copies.
        unsafe { self.set_option(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &filter) }
    }

    /// Only a socket whose requests are checked strictly may ask about another namespace.
    pub fn check_strictly(&self) -> io::Result<()> {
        // SAFETY: the value is a plain number.
        unsafe { self.set_option(libc::SOL_NETLINK, libc::NETLINK_GET_STRICT_CHK, &1i32) }
    }

    /// # Safety
    /// Any pointer inside `value` must be valid for what the option reads through it.
    unsafe fn set_option<T>(&self, level: i32, option: i32, value: &T) -> io::Result<()> {
        let (data, size) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel reads `size` bytes, and the caller answers for the rest.
        let result = unsafe { libc::setsockopt(self.fd.as_raw_fd(), level, option, data, size) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Sends one datagram of any size. The kernel has handled it by the time this returns.
    pub fn send(&self, datagram: &[u8]) -> io::Result<()> {
        let send =
            || rustix::io::retry_on_intr(|| net::send(&self.fd, datagram, SendFlags::empty()));
        if let Err(error) = send() {
            if error != Errno::MSGSIZE {
                return Err(error.into());
            }
            sockopt::set_socket_send_buffer_size_force(&self.fd, datagram.len())
                .or_else(|_| sockopt::set_socket_send_buffer_size(&self.fd, datagram.len()))?;
            send()?;
        }
        Ok(())
    }

    /// The next datagram, or `None` if none is waiting. Lost ones give `ENOBUFS`.
    pub fn receive(&mut self) -> io::Result<Option<Messages<'_>>> {
        loop {
            let flags = RecvFlags::DONTWAIT | RecvFlags::TRUNC;
            let (length, sender) = match net::recvfrom(&self.fd, &mut self.buffer[..], flags) {
                Ok((_, length, sender)) => (length, sender),
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::INTR) => continue,
                Err(error) => return Err(error.into()),
            };
            let sender = sender.and_then(|address| SocketAddrNetlink::try_from(address).ok());
            if sender.is_some_and(|address| address.pid() == 0) {
                let datagram = self.buffer.get(..length).ok_or(Errno::NOBUFS)?;
                return Ok(Some(Messages(datagram)));
            }
        }
    }

    /// Sends one request and passes each reply to `each`. A dump that a change interrupted is read
    /// to its end and then gives `ErrorKind::Interrupted`.
    pub fn request(
        &mut self,
        kind: u16,
        flags: u16,
        fill: impl FnOnce(&mut Vec<u8>),
        mut each: impl FnMut(Message<'_>),
    ) -> io::Result<()> {
        self.request_while(kind, flags, fill, |reply| {
            each(reply);
            true
        })
    }

    /// Asks for a dump with a request that is ready, such as a bare header.
    pub fn dump(
        &mut self,
        kind: u16,
        request: &[u8],
        each: impl FnMut(Message<'_>),
    ) -> io::Result<()> {
        self.request(kind, message::NLM_F_DUMP, |out| out.extend(request), each)
    }

    /// Like `request`, until `each` says no. The socket is of no use after that, since the rest of
    /// the dump still waits in it.
    pub fn request_while(
        &mut self,
        kind: u16,
        flags: u16,
        fill: impl FnOnce(&mut Vec<u8>),
        mut each: impl FnMut(Message<'_>) -> bool,
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence;
        let is_dump = flags & message::NLM_F_DUMP == message::NLM_F_DUMP;
        let mut request = Vec::new();
        let flags = if is_dump { flags } else { flags | message::NLM_F_ACK };
        put_message(&mut request, kind, flags, sequence, fill);
        self.send(&request)?;

        // The kernel queues each part of its answer during our own calls, so there is no waiting.
        let mut interrupted = false;
        while let Some(replies) = self.receive()? {
            for reply in replies.filter(|reply| reply.sequence == sequence) {
                interrupted |= reply.flags & message::NLM_F_DUMP_INTR != 0;
                match reply.errno() {
                    None if each(reply) => {}
                    None => return Ok(()),
                    Some(0) if interrupted => return Err(io::ErrorKind::Interrupted.into()),
                    Some(0) => return Ok(()),
                    Some(errno) => return Err(io::Error::from_raw_os_error(errno)),
                }
            }
        }
        Err(io::Error::other("the kernel's answer ended early"))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
