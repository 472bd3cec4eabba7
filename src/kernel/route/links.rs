//! Network interfaces, as far as routes and addresses depend on them.

use std::io;

use libc::{IFLA_IFNAME, IFLA_INFO_KIND, IFLA_LINKINFO, RTM_GETLINK, RTM_NEWLINK};

use crate::kernel::netlink::socket::Socket;
use crate::wire::netlink::attr::Put;
use crate::wire::netlink::message::{Message, NLM_F_CREATE, NLM_F_EXCL};
use crate::wire::route::{self, LINK_HEADER, Link};

pub fn decode(message: Message<'_>) -> Option<Link> {
    route::link(message.payload).map(|(link, _)| link)
}

pub fn all(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let mut links = Vec::new();
    socket.dump(RTM_GETLINK, &[0; LINK_HEADER], |reply| links.extend(decode(reply)))?;
    Ok(links)
}

/// Asks over rtnetlink, because the ioctl would run modprobe for a name that it does not know.
pub fn link_index(socket: &mut Socket, name: &str) -> io::Result<Option<u32>> {
    let mut index = None;
    let fill = |out: &mut Vec<u8>| {
        out.extend([0; LINK_HEADER]);
        out.put_text(IFLA_IFNAME, name.as_bytes());
    };
    match socket.request(RTM_GETLINK, 0, fill, |reply| index = decode(reply).map(|link| link.index))
    {
        Err(error) if error.raw_os_error() != Some(libc::ENODEV) => Err(error),
        _ => Ok(index),
    }
}

pub fn create_dummy(socket: &mut Socket, name: &str) -> io::Result<()> {
    let fill = |out: &mut Vec<u8>| {
        out.extend([0; LINK_HEADER]);
        out.put_text(IFLA_IFNAME, name.as_bytes());
        out.nest(IFLA_LINKINFO, |info| info.put_text(IFLA_INFO_KIND, b"dummy"));
    };
    socket.request(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, fill, |_| ())
}
