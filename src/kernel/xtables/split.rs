//! Notices rules in iptables-nft, on a node that has legacy ones too.

use std::io;

use rustix::net::netlink;

use crate::kernel::netlink::socket::Socket;
use crate::wire::netlink::attr::Put;
use crate::wire::netlink::message::NLM_F_DUMP;
use crate::wire::nftables::uapi::{self, *};

const IP_FAMILIES: [u8; 2] = [libc::NFPROTO_IPV4 as u8, libc::NFPROTO_IPV6 as u8];
const MAX_BUILT_IN_CHAINS: u32 = 5;
const TABLES: [&[u8]; 5] = [b"filter", b"nat", b"mangle", b"raw", b"security"];

pub const WARNING: &str = "rules are split across iptables-legacy and iptables-nft, and packets \
    pass through both; compare iptables-legacy-save with iptables-nft-save, and make every program \
    on this node use the same back end";

/// Asks nf_tables whether the tables of iptables-nft hold any rule.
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
            uapi::message_type(NFT_MSG_GETTABLE),
            NLM_F_DUMP,
            |out| uapi::put_header(out, libc::NFPROTO_UNSPEC as u8),
            |reply| {
                let family = reply.payload.first().filter(|family| IP_FAMILIES.contains(family));
                let attrs = reply.attrs(uapi::HEADER);
                let name =
                    TABLES.into_iter().find(|name| attrs.text(NFTA_TABLE_NAME) == Some(name));
                tables.extend(family.copied().zip(name).zip(attrs.be32(NFTA_TABLE_USE)));
            },
        )?;
        // More chains than the built-in ones settle it, without dumping a large table.
        let mut found = tables.iter().any(|&(_, chains)| chains > MAX_BUILT_IN_CHAINS);
        for ((family, name), _) in tables {
            if !found {
                let fill = |out: &mut Vec<u8>| {
                    uapi::put_header(out, family);
                    out.put_text(NFTA_TABLE_NAME, name);
                };
                socket.request(uapi::message_type(NFT_MSG_GETRULE), NLM_F_DUMP, fill, |_| {
                    found = true
                })?;
            }
        }
        Ok(found)
    }
}
