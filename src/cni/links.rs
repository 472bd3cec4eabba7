//! The node's links to pods, and the addresses at their far ends, over rtnetlink.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;

use super::tracker::Links;
use crate::kernel::netlink::socket::Socket;
use crate::model::HashMap;
use crate::wire::address::ip;
use crate::wire::netlink::attr::{Attrs, Put};
use crate::wire::netlink::message::{Message, NLM_F_DUMP};
use crate::wire::route::{ADDRESS_HEADER, LINK_HEADER};

const IFA_TARGET_NETNSID: u16 = 10;
const MAX_DUMP_ATTEMPTS: usize = 4;

/// A link whose other end is in another namespace.
#[derive(Clone, Copy, Debug)]
pub struct FarEnd {
    link: u32,
    peer: u32,
    namespace: [u8; 4],
}

/// Asks the kernel about the node's links, on a socket opened at the first question.
#[derive(Default)]
pub struct NodeLinks(Option<Socket>);

impl NodeLinks {
    fn socket(&mut self) -> Option<&mut Socket> {
        if self.0.is_none() {
            self.0 = open().ok();
        }
        self.0.as_mut()
    }
}

/// Only a strict socket may ask for another namespace's addresses.
fn open() -> io::Result<Socket> {
    let (socket, on) = (Socket::open(None, 0)?, 1 as libc::c_int);
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of_val(&on) as libc::socklen_t);
    // SAFETY: the kernel reads `size` bytes from `on`.
    match unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_NETLINK,
            libc::NETLINK_GET_STRICT_CHK,
            (&raw const on).cast(),
            size,
        )
    } {
        0 => Ok(socket),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Links for NodeLinks {
    /// A failure to look is no sign of a pod's end.
    fn exists(&mut self, index: u32) -> bool {
        let name = self.socket().map(|socket| rustix::net::netdevice::index_to_name(socket, index));
        !matches!(name, Some(Err(Errno::NODEV)))
    }

    fn by_address(&mut self) -> HashMap<IpAddr, u32> {
        let mut links = HashMap::default();
        let Some(socket) = self.socket() else { return links };
        let mut request = vec![0; LINK_HEADER];
        request.put(libc::IFLA_EXT_MASK, &libc::RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
        for end in dump(socket, libc::RTM_GETLINK, &request, far_end) {
            let mut request = vec![0; ADDRESS_HEADER];
            request.put(IFA_TARGET_NETNSID, &end.namespace);
            let addresses = dump(socket, libc::RTM_GETADDR, &request, address).into_iter();
            links.extend(addresses.filter(|(on, _)| *on == end.peer).map(|(_, ip)| (ip, end.link)));
        }
        links
    }
}

/// As much as can be read: pods come and go meanwhile.
fn dump<T>(socket: &mut Socket, kind: u16, request: &[u8], read: fn(&[u8]) -> Option<T>) -> Vec<T> {
    let mut found = Vec::new();
    for _ in 0..MAX_DUMP_ATTEMPTS {
        found.clear();
        let each = |reply: Message<'_>| found.extend(read(reply.payload));
        let result = socket.request(kind, NLM_F_DUMP, |out| out.extend(request), each);
        if !result.is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
            break;
        }
    }
    found
}

/// Both headers have the link's index in the same place.
fn index(payload: &[u8]) -> Option<u32> {
    Some(u32::from_ne_bytes(*payload.get(4..)?.first_chunk()?))
}

pub fn far_end(payload: &[u8]) -> Option<FarEnd> {
    let (link, attrs) = (index(payload)?, Attrs(payload.get(LINK_HEADER..)?));
    // Old kernels leave the peer's index out where it equals the link's own.
    let peer =
        attrs.get(libc::IFLA_LINK).and_then(|peer| peer.array()).map_or(link, u32::from_ne_bytes);
    Some(FarEnd { link, peer, namespace: attrs.get(libc::IFLA_LINK_NETNSID)?.array()? })
}

pub fn address(payload: &[u8]) -> Option<(u32, IpAddr)> {
    let attrs = Attrs(payload.get(ADDRESS_HEADER..)?);
    let address = attrs.get(libc::IFA_LOCAL).or_else(|| attrs.get(libc::IFA_ADDRESS))?;
    Some((index(payload)?, ip(address.data)?))
}
