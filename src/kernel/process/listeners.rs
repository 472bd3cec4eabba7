//! kube-proxy's listening sockets: its sign of life where its process cannot be seen, or is
//! part of k3s.

use std::io;
use std::time::{Duration, Instant};

use rustix::net::netlink;

use super::procfs;
use crate::kernel::netlink::socket::Socket;
use crate::model::HashMap;
use crate::model::owner::Presence;
use crate::owners::processes::KUBE_PROXY_PORTS;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCPF_LISTEN: u32 = 1 << 10;
const MAX_HOLDERS: usize = 256;
const LONG_AGO: Duration = Duration::from_secs(24 * 3600);

/// Finds kube-proxy's health and metrics sockets.
pub struct Listeners {
    socket: Socket,
    inodes: Vec<u32>,
    since: Instant,
    /// Whether each process that was asked about holds one of `inodes`.
    holders: HashMap<u32, bool>,
}

impl Listeners {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::open(Some(netlink::SOCK_DIAG), 0)?;
        let (inodes, now) = (inodes(&mut socket)?, Instant::now());
        Ok(Self {
            socket,
            inodes,
            since: now.checked_sub(LONG_AGO).unwrap_or(now),
            holders: HashMap::default(),
        })
    }

    /// Whether a process listens on one of the ports. An eBPF proxy may serve the health port too.
    pub fn are_held_by(&mut self, pid: u32) -> bool {
        self.presence() != Presence::Gone
            && *self.holders.entry(pid).or_insert_with(|| {
                procfs::sockets(pid).is_none_or(|own| own.iter().any(|i| self.inodes.contains(i)))
            })
    }

    pub fn presence(&mut self) -> Presence {
        // A failed read says nothing new.
        if let Ok(inodes) = inodes(&mut self.socket) {
            if !inodes.iter().any(|inode| self.inodes.contains(inode)) {
                self.since = Instant::now();
            }
            if inodes != self.inodes || self.holders.len() > MAX_HOLDERS {
                self.holders.clear();
            }
            self.inodes = inodes;
        }
        if self.inodes.is_empty() {
            Presence::Gone
        } else {
            Presence::Running { since: self.since }
        }
    }
}

fn inodes(socket: &mut Socket) -> io::Result<Vec<u32>> {
    let mut inodes = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let header = [family as u8, libc::IPPROTO_TCP as u8, 0, 0];
        let request = [&header[..], &TCPF_LISTEN.to_ne_bytes(), &[0; 48]].concat();
        socket.dump(SOCK_DIAG_BY_FAMILY, &request, |reply| inodes.extend(inode(reply.payload)))?;
    }
    Ok(inodes)
}

/// The inode in an `inet_diag_msg`, if the socket is on one of kube-proxy's ports.
pub fn inode(message: &[u8]) -> Option<u32> {
    let port = u16::from_be_bytes(*message.get(4..)?.first_chunk()?);
    let inode = u32::from_ne_bytes(*message.get(68..)?.first_chunk()?);
    KUBE_PROXY_PORTS.contains(&port).then_some(inode)
}
