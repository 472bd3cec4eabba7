//! One daemon per network namespace.

use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, bail};
use rustix::io::Errno;
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// Netfilter multicast groups that the kernel does not use. A socket that has joined exactly
/// these is a daemon's mark: it belongs to one network namespace, ends with its process, and takes
/// CAP_NET_ADMIN to make. Any user could take a socket name or a port first.
const MARK: u32 = 0xb500_0000;
const ATTEMPTS: u32 = 6;

pub struct NamespaceLock {
    _mark: OwnedFd,
}

/// Makes this the one daemon of its network namespace, until the lock is dropped.
pub fn namespace() -> anyhow::Result<NamespaceLock> {
    for _ in 0..ATTEMPTS {
        let mark = match mark() {
            Err(Errno::PERM | Errno::ACCESS) => bail!(
                "nfmend needs the capability CAP_NET_ADMIN in this network namespace; \
                 run it as root, or grant it that capability"
            ),
            mark => mark.context(
                "cannot open a netfilter netlink socket; the kernel needs nfnetlink \
                 (`modprobe nfnetlink`), and a sandbox must allow AF_NETLINK",
            )?,
        };
        let own = rustix::fs::fstat(&mark)?.st_ino;
        let marks = marks().context("cannot list netlink sockets; mount /proc")?;
        if marks.iter().all(|&inode| inode == own) {
            return Ok(NamespaceLock { _mark: mark });
        }
        // Two that start together see each other, so each waits for a different time.
        drop(mark);
        std::thread::sleep(Duration::from_millis(10 + own.wrapping_mul(37) % 80));
    }
    bail!("another nfmend is already running in this network namespace; stop that one first")
}

fn mark() -> Result<OwnedFd, Errno> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::RAW, flags, Some(NETFILTER))?;
    net::bind(&socket, &SocketAddrNetlink::new(0, MARK))?;
    Ok(socket)
}

/// The inode of each daemon's mark in this network namespace.
pub fn marks() -> io::Result<Vec<u64>> {
    let (protocol, mask) = (libc::NETLINK_NETFILTER.to_string(), format!("{MARK:08x}"));
    let inode = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, kind, _, groups, .., inode] if kind == protocol && groups == mask => inode.parse().ok(),
        _ => None,
    };
    Ok(fs::read_to_string("/proc/thread-self/net/netlink")?.lines().filter_map(inode).collect())
}
