//! The abstract socket that a drill holds while it runs. It belongs to one network namespace.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const NAME: &[u8] = b"nfmend-drill";

/// It listens only so that the kernel tells a caller whose it is.
pub fn take() -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME)?)
}

/// Any user can take the name, and must not be able to pass damage off as a drill. Never blocks.
pub fn is_held_by_root() -> bool {
    let holder = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(NAME)?)?;
        peer_uid(&socket.into())
    };
    holder().is_ok_and(|uid| uid == 0)
}

/// rustix's own call cannot hold the process id 0, which a peer in another PID namespace has.
fn peer_uid(socket: &std::os::unix::net::UnixStream) -> io::Result<u32> {
    use std::os::fd::AsRawFd;
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut length = size_of::<libc::ucred>() as libc::socklen_t;
    let (fd, into) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `length` bytes to `peer`, which outlives the call.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut length) } {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::testbed::in_namespace;

    #[test]
    fn only_roots_lock_counts() {
        in_namespace(|| {
            assert!(!is_held_by_root());
            let lock = take().unwrap();
            assert!(is_held_by_root() && take().is_err());
            drop(lock);
        });
        in_namespace(|| {
            let as_nobody = || {
                rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
                take().unwrap()
            };
            let _lock = std::thread::spawn(as_nobody).join().unwrap();
            assert!(!is_held_by_root());
        });
    }
}
