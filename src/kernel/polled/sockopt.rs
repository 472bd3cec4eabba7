//! Netfilter's socket options. Unlike netlink, they never load the module that serves them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::model::key::Family;

/// A socket that exists only for its socket options.
pub struct OptionSocket {
    fd: OwnedFd,
    level: i32,
}

impl OptionSocket {
    /// Any socket of the family will do. An unbound UDP one needs no CAP_NET_RAW.
    pub fn open(family: Family) -> io::Result<Self> {
        let (domain, level) = match family {
            Family::Ipv6 => (AddressFamily::INET6, libc::IPPROTO_IPV6),
            _ => (AddressFamily::INET, libc::IPPROTO_IP),
        };
        Ok(Self {
            fd: net::socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?,
            level,
        })
    }

    /// `buffer` holds the request, and then the reply.
    pub fn get(&self, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let mut length = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
        let (fd, data) = (self.fd.as_raw_fd(), buffer.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `length` bytes, which is the buffer's size.
        checked(unsafe { libc::getsockopt(fd, self.level, option, data, &mut length) })
    }

    /// Like `get`, but `false` if the option's module is not loaded.
    pub fn get_if_loaded(&self, option: i32, buffer: &mut [u8]) -> io::Result<bool> {
        match self.get(option, buffer) {
            Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// # Safety
    /// Any pointer inside `request` must be valid for what the option writes through it.
    pub unsafe fn set(&self, option: i32, request: &[u8]) -> io::Result<()> {
        let length = libc::socklen_t::try_from(request.len()).map_err(io::Error::other)?;
        let (fd, data) = (self.fd.as_raw_fd(), request.as_ptr().cast());
        // SAFETY: the kernel reads `length` bytes, and the caller answers for the rest.
        checked(unsafe { libc::setsockopt(fd, self.level, option, data, length) })
    }
}

fn checked(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
