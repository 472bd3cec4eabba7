//! IPVS's generic netlink commands.

use std::io;

use rustix::net::netlink;

use crate::kernel::netlink::socket::Socket;
use crate::kernel::polled::sockopt::OptionSocket;
use crate::model::key::Family;
use crate::model::object::Item;
use crate::wire::ipvs;
use crate::wire::netlink::attr::{Attrs, Put};
use crate::wire::netlink::message::NLM_F_DUMP;

/// The kernel's `IPVS_CMD_*` numbers.
#[derive(Clone, Copy)]
pub enum Command {
    AddService = 1,
    EditService = 2,
    DeleteService = 3,
    GetService = 4,
    AddReal = 5,
    EditReal = 6,
    DeleteReal = 7,
    GetReal = 8,
}

const IPVS_CMD_ATTR_SERVICE: u16 = 1;
const IPVS_CMD_ATTR_DEST: u16 = 2;
const IP_VS_SO_GET_INFO: i32 = 64 + 1024 + 64 + 1;

const GENL_ID_CTRL: u16 = 0x10;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;

/// Reads and writes IPVS over generic netlink.
pub struct Client {
    probe: OptionSocket,
    /// With the number that the IPVS family has for as long as its module is loaded.
    connection: Option<(Socket, u16)>,
}

fn connect() -> io::Result<(Socket, u16)> {
    let (mut socket, mut id) = (Socket::open(Some(netlink::GENERIC), 0)?, None);
    let fill = |out: &mut Vec<u8>| {
        out.extend([CTRL_CMD_GETFAMILY, 1, 0, 0]);
        out.put_text(CTRL_ATTR_FAMILY_NAME, b"IPVS");
    };
    socket.request(GENL_ID_CTRL, 0, fill, |reply| {
        id = reply.attrs(4).get(CTRL_ATTR_FAMILY_ID).and_then(|id| id.array())
    })?;
    Ok((socket, u16::from_ne_bytes(id.ok_or(io::ErrorKind::InvalidData)?)))
}

impl Client {
    pub fn open() -> io::Result<Self> {
        Ok(Self { probe: OptionSocket::open(Family::Ipv4)?, connection: None })
    }

    /// How many virtual servers there are. It costs next to nothing and never loads the module.
    pub fn count(&mut self) -> io::Result<u32> {
        let mut info = [[0; 4]; 3];
        self.probe.get_if_loaded(IP_VS_SO_GET_INFO, info.as_flattened_mut())?;
        Ok(u32::from_ne_bytes(info[2]))
    }

    fn request(
        &mut self,
        command: Command,
        flags: u16,
        (service, real): (Option<&[u8]>, Option<&Item>),
        mut each: impl FnMut(Attrs<'_>),
    ) -> io::Result<()> {
        let (mut socket, family) = self.connection.take().map_or_else(connect, Ok)?;
        let fill = |out: &mut Vec<u8>| {
            out.extend([command as u8, 1, 0, 0]);
            if let Some(service) = service {
                out.nest(IPVS_CMD_ATTR_SERVICE, |out| {
                    ipvs::for_kernel(service).for_each(|attr| out.put_attr(attr))
                });
            }
            if let Some(real) = real {
                out.nest(IPVS_CMD_ATTR_DEST, |out| out.extend_from_slice(&real.body));
            }
        };
        // After any failure the family is looked up again.
        socket.request(family, flags, fill, |reply| each(reply.attrs(4)))?;
        self.connection = Some((socket, family));
        Ok(())
    }

    /// Every virtual server's attributes, as dumped.
    pub fn services(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let mut services = Vec::new();
        if self.count()? > 0 {
            let each =
                |reply: Attrs<'_>| services.push(reply.inside(IPVS_CMD_ATTR_SERVICE).0.to_vec());
            self.request(Command::GetService, NLM_F_DUMP, (None, None), each)?;
        }
        Ok(services)
    }

    pub fn real_servers(&mut self, service: &[u8]) -> io::Result<Vec<Item>> {
        let mut reals = Vec::new();
        let each =
            |reply: Attrs<'_>| reals.extend(ipvs::real_server(reply.inside(IPVS_CMD_ATTR_DEST).0));
        self.request(Command::GetReal, NLM_F_DUMP, (Some(service), None), each)?;
        Ok(reals)
    }

    pub fn send(
        &mut self,
        command: Command,
        service: &[u8],
        real: Option<&Item>,
    ) -> io::Result<()> {
        self.request(command, 0, (Some(service), real), |_| ())
    }
}
