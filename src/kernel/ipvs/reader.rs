//! Reads kube-proxy's virtual servers, and nobody else's.
//!
//! IPVS keeps no names or owners, and keepalived or kube-vip may share the table. But kube-proxy
//! lists what it serves in its ipsets, so a server is its own from the moment it is listed there.

use std::io;
use std::net::SocketAddr;

use super::client::Client;
use crate::kernel::ipset;
use crate::kernel::polled::with_members;
use crate::model::HashSet;
use crate::model::key::Family;
use crate::model::object::{Ruleset, items_of};
use crate::model::service::Protocol;
use crate::wire::ipvs;
use crate::wire::ipvs::Listener;

/// Reads kube-proxy's virtual servers.
pub struct Reader {
    pub ipvs: Client,
    ipset: ipset::Client,
}

#[derive(Default)]
struct Listed {
    addresses: HashSet<Listener>,
    node_ports: HashSet<(Family, Protocol, u16)>,
}

impl Listed {
    fn read(ipset: &mut ipset::Client) -> io::Result<Self> {
        let mut listed = Self::default();
        for name in ipset.names()? {
            let Some(rest) = name.as_bytes().strip_prefix(b"KUBE-") else { continue };
            let (family, rest) =
                rest.strip_prefix(b"6-").map_or((Family::Ipv4, rest), |rest| (Family::Ipv6, rest));
            let node_port = match rest {
                b"CLUSTER-IP" | b"EXTERNAL-IP" | b"EXTERNAL-IP-LOCAL" | b"LOAD-BALANCER" => None,
                b"NODE-PORT-TCP" => Some(Protocol::Tcp),
                b"NODE-PORT-UDP" => Some(Protocol::Udp),
                _ if rest.starts_with(b"NODE-PORT-SCTP") => Some(Protocol::Sctp),
                _ => continue,
            };
            for (host, port) in
                items_of(ipset.set(&name)?.as_ref()).iter().filter_map(ipset::listener)
            {
                if let Some(protocol) = node_port {
                    listed.node_ports.insert((family, protocol, port));
                } else if let Some((ip, number)) = host {
                    let listener =
                        |protocol| Listener { protocol, address: SocketAddr::new(ip, port) };
                    listed.addresses.extend(Protocol::from_number(number).map(listener));
                }
            }
        }
        Ok(listed)
    }

    /// For a server of kube-proxy's, whether it stands for a node port.
    fn role(&self, listener: &Listener) -> Option<bool> {
        let port = (listener.family(), listener.protocol, listener.address.port());
        if self.addresses.contains(listener) {
            Some(false)
        } else {
            self.node_ports.contains(&port).then_some(true)
        }
    }
}

impl Reader {
    pub fn open() -> io::Result<Self> {
        Ok(Self { ipvs: Client::open()?, ipset: ipset::Client::open()? })
    }

    /// What `known` holds stays kube-proxy's, even while its ipsets are flushed.
    pub fn read(&mut self, known: &Ruleset) -> io::Result<Ruleset> {
        let (mut servers, mut listed) = (Ruleset::default(), None);
        for dumped in self.ipvs.services()? {
            let Some(listener) = Listener::of(&dumped) else { continue };
            let key = listener.key();
            let role = match (known.get(&key), &mut listed) {
                (Some(server), _) => Some(ipvs::is_node_port(&server.attrs)),
                (None, Some(listed)) => Listed::role(listed, &listener),
                (None, none) => none.insert(Listed::read(&mut self.ipset)?).role(&listener),
            };
            if let Some(node_port) = role {
                let attrs = ipvs::service(&listener, &dumped, node_port);
                servers.insert(key, with_members(0, &attrs, self.ipvs.real_servers(&attrs)?));
            }
        }
        Ok(servers)
    }
}
