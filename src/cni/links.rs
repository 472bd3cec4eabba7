//! The node's links to pods, and the addresses at their far ends, over rtnetlink.

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;

use super::tracker::Links;
use crate::kernel::netlink::socket::Socket;
use crate::model::HashMap;
use crate::wire::netlink::attr::{Attrs, Put};
use crate::wire::path::link_index;
use crate::wire::route::{ADDRESS_HEADER, LINK_HEADER, own_address, word};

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
            self.0 = Socket::open(None, 0).ok().filter(|socket| socket.check_strictly().is_ok());
        }
        self.0.as_mut()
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
            let addresses = dump(socket, libc::RTM_GETADDR, &request, own_address).into_iter();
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
        let result = socket.dump(kind, request, |reply| found.extend(read(reply.payload)));
        if !result.is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
            break;
        }
    }
    found
}

/// `None` for a link that stays in this namespace.
pub fn far_end(payload: &[u8]) -> Option<FarEnd> {
    let (link, attrs) = (link_index(payload)?, Attrs(payload.get(LINK_HEADER..)?));
    // Old kernels leave the peer's index out where it equals the link's own.
    let peer = word(&attrs, libc::IFLA_LINK).unwrap_or(link);
    Some(FarEnd { link, peer, namespace: attrs.get(libc::IFLA_LINK_NETNSID)?.array()? })
}
