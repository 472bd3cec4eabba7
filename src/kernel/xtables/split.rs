//! Notices rules in iptables-nft, on a node that has legacy ones too.

use std::io;

use rustix::net::netlink;

use crate::kernel::netlink::socket::Socket;
use crate::wire::netlink::attr::Put;
use crate::wire::netlink::message::DUMP;

const GET_TABLE: u16 = 10 << 8 | 1;
const GET_RULE: u16 = 10 << 8 | 7;
const TABLE_NAME: u16 = 1;
const TABLE_USE: u16 = 3;
const IP_FAMILIES: [u8; 2] = [2, 10];
const TABLES: [&[u8]; 5] = [b"filter", b"nat", b"mangle", b"raw", b"security"];

pub const WARNING: &str = "rules are split across iptables-legacy and iptables-nft, and packets \
    pass through both; compare iptables-legacy-save with iptables-nft-save, and make every program \
    on this node use the same back end";

#[derive(Default)]
pub struct NftProbe(Option<Socket>);

impl NftProbe {
    pub fn has_rules(&mut self) -> io::Result<bool> {
        let socket = match &mut self.0 {
            Some(socket) => socket,
            none => none.insert(Socket::open(Some(netlink::NETFILTER), 0)?),
        };
        let mut tables = Vec::new();
        socket.request(
            GET_TABLE,
            DUMP,
            |out| out.extend([0; 4]),
            |reply| {
                let family = reply.payload.first().filter(|family| IP_FAMILIES.contains(family));
                let attrs = reply.attrs(4);
                let name = TABLES.into_iter().find(|name| attrs.text(TABLE_NAME) == Some(name));
                tables.extend(family.copied().zip(name).zip(attrs.be32(TABLE_USE)));
            },
        )?;
        // More chains than the built-in ones settle it, without dumping a large table.
        let mut found = tables.iter().any(|&(_, chains)| chains > 5);
        for ((family, name), _) in tables {
            if !found {
                let fill = |out: &mut Vec<u8>| {
                    out.extend([family, 0, 0, 0]);
                    out.put_text(TABLE_NAME, name);
                };
                socket.request(GET_RULE, DUMP, fill, |_| found = true)?;
            }
        }
        Ok(found)
    }
}
