//! ipset's netlink commands.

use std::io;
use std::sync::Arc;

use rustix::net::netlink;

use crate::kernel::netlink::socket::Socket;
use crate::kernel::polled::sockopt::OptionSocket;
use crate::kernel::polled::with_members;
use crate::model::key::{Family, Name};
use crate::model::object::{Item, Object};
use crate::wire::ipset::{IPSET_ATTR_DATA, IPSET_ATTR_SETNAME, Listing};
use crate::wire::netlink::attr::{Attrs, Put};
use crate::wire::netlink::message::{NLM_F_DUMP, NLM_F_EXCL};

const SUBSYSTEM: u16 = 6 << 8;
const IPSET_CMD_CREATE: u16 = 2;
const IPSET_CMD_DESTROY: u16 = 3;
const IPSET_CMD_SWAP: u16 = 6;
const IPSET_CMD_LIST: u16 = 7;
const IPSET_CMD_ADD: u16 = 9;
const IPSET_CMD_DEL: u16 = 10;

const IPSET_ATTR_PROTOCOL: u16 = 1;
/// The first version that lists each set's number, from Linux 5.0.
const IPSET_PROTOCOL: u8 = 7;
const IPSET_ATTR_SETNAME2: u16 = 3;
const IPSET_ATTR_FLAGS: u16 = 6 | 0x4000;
const IPSET_FLAG_LIST_SETNAME: u32 = 2;
const IPSET_FLAG_LIST_HEADER: u32 = 4;
const IPSET_ATTR_ELEMENTS: u16 = 24;

pub(super) const SO_IP_SET: i32 = 83;
const IP_SET_OP_VERSION: u32 = 0x100;
/// Error numbers from here up are ipset's own.
const IPSET_ERR_PRIVATE: i32 = 4096;
const REFERENCED: [i32; 2] = [4100, 4108];

/// Reads and writes ipsets over netlink.
pub struct Client {
    probe: OptionSocket,
    socket: Option<Socket>,
}

impl Client {
    pub fn open() -> io::Result<Self> {
        Ok(Self { probe: OptionSocket::open(Family::Ipv4)?, socket: None })
    }

    fn request(
        &mut self,
        command: u16,
        flags: u16,
        fill: impl FnOnce(&mut Vec<u8>),
        mut each: impl FnMut(Attrs<'_>),
    ) -> io::Result<()> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => none.insert(Socket::open(Some(netlink::NETFILTER), 0)?),
        };
        let fill = |out: &mut Vec<u8>| {
            out.extend([libc::AF_INET as u8, 0, 0, 0]);
            out.put(IPSET_ATTR_PROTOCOL, &[IPSET_PROTOCOL]);
            fill(out);
        };
        let sent = socket.request(SUBSYSTEM | command, flags, fill, |reply| each(reply.attrs(4)));
        sent.map_err(|error| match error.raw_os_error() {
            Some(code) if REFERENCED.contains(&code) => io::Error::other("a rule refers to it"),
            Some(code @ IPSET_ERR_PRIVATE..) => io::Error::other(format!("ipset error {code}")),
            _ => error,
        })
    }

    fn command(
        &mut self,
        command: u16,
        flags: u16,
        name: &Name,
        fill: impl FnOnce(&mut Vec<u8>),
    ) -> io::Result<()> {
        let fill = |out: &mut Vec<u8>| {
            out.put_text(IPSET_ATTR_SETNAME, name.as_bytes());
            fill(out);
        };
        self.request(command, flags, fill, |_| ())
    }

    /// None where the module is not loaded; a netlink request would load it.
    pub fn names(&mut self) -> io::Result<Vec<Name>> {
        let mut names = Vec::new();
        let mut question = [IP_SET_OP_VERSION.to_ne_bytes(), [0; 4]];
        if self.probe.get_if_loaded(SO_IP_SET, question.as_flattened_mut())? {
            let each =
                |reply: Attrs<'_>| names.extend(reply.text(IPSET_ATTR_SETNAME).map(Name::from));
            self.request(
                IPSET_CMD_LIST,
                NLM_F_DUMP,
                |out| out.put_be32(IPSET_ATTR_FLAGS, IPSET_FLAG_LIST_SETNAME),
                each,
            )?;
        }
        Ok(names)
    }

    /// A set, with its number plus one as its handle.
    pub fn set(&mut self, name: &Name) -> io::Result<Option<Arc<Object>>> {
        let mut listing = Listing::default();
        let fill = |out: &mut Vec<u8>| out.put_text(IPSET_ATTR_SETNAME, name.as_bytes());
        match self.request(IPSET_CMD_LIST, NLM_F_DUMP, fill, |reply| listing.take(reply)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            listed => listed?,
        }
        let handle = listing.index.map_or(0, |index| u64::from(index) + 1);
        Ok((!listing.attrs.is_empty())
            .then(|| with_members(handle, &listing.attrs, listing.members)))
    }

    /// How many members a set has, without listing them.
    pub fn count(&mut self, name: &Name) -> io::Result<Option<usize>> {
        let mut count = None;
        let fill = |out: &mut Vec<u8>| {
            out.put_text(IPSET_ATTR_SETNAME, name.as_bytes());
            out.put_be32(IPSET_ATTR_FLAGS, IPSET_FLAG_LIST_HEADER);
        };
        let each = |reply: Attrs<'_>| {
            count = count.or(reply.inside(IPSET_ATTR_DATA).be32(IPSET_ATTR_ELEMENTS))
        };
        match self.request(IPSET_CMD_LIST, NLM_F_DUMP, fill, each) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(count.map(|count| count as usize)),
        }
    }

    pub fn create(&mut self, name: &Name, set: &Object) -> io::Result<()> {
        self.command(IPSET_CMD_CREATE, NLM_F_EXCL, name, |out| out.extend_from_slice(&set.attrs))
    }

    pub fn destroy(&mut self, name: &Name) -> io::Result<()> {
        self.command(IPSET_CMD_DESTROY, 0, name, |_| ())
    }

    pub fn swap(&mut self, name: &Name, with: &Name) -> io::Result<()> {
        self.command(IPSET_CMD_SWAP, 0, name, |out| {
            out.put_text(IPSET_ATTR_SETNAME2, with.as_bytes())
        })
    }

    /// Also updates what is attached to a member that is there already.
    pub fn add(&mut self, name: &Name, member: &Item) -> io::Result<()> {
        self.command(IPSET_CMD_ADD, 0, name, |out| {
            out.nest(IPSET_ATTR_DATA, |out| out.extend_from_slice(&member.body))
        })
    }

    pub fn delete(&mut self, name: &Name, member: &Item) -> io::Result<()> {
        self.command(IPSET_CMD_DEL, 0, name, |out| {
            out.nest(IPSET_ATTR_DATA, |out| out.extend_from_slice(&member.body))
        })
    }
}
