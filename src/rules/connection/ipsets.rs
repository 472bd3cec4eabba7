//! Membership in the simple ipsets that kube-proxy's IPVS mode tests.

use std::net::IpAddr;

use crate::model::HashSet;
use crate::model::object::Object;
use crate::rules::ir::Side;
use crate::rules::machine::{Host, Packet, Truth};
use crate::wire::ipset::{self, IPSET_ATTR_TYPENAME};
use crate::wire::netlink::attr::Attrs;

/// A larger set is not kube-proxy's, and is not worth a copy.
const MAX_MEMBERS: usize = 65_536;

pub enum Ipset {
    Addresses(HashSet<IpAddr>),
    Ports(HashSet<u16>),
    /// Each with its protocol's number.
    Listeners(HashSet<(IpAddr, u8, u16)>),
    Other,
}

impl Ipset {
    pub fn new(set: &Object) -> Self {
        let listeners = set.items.iter().filter_map(ipset::listener);
        match Attrs(&set.attrs).text(IPSET_ATTR_TYPENAME).unwrap_or_default() {
            _ if set.items.len() > MAX_MEMBERS || ipset::has_timeout(set) => Self::Other,
            b"hash:ip" => Self::Addresses(set.items.iter().filter_map(ipset::address).collect()),
            b"bitmap:port" => Self::Ports(listeners.map(|(_, port)| port).collect()),
            b"hash:ip,port" => Self::Listeners(
                listeners.filter_map(|(host, port)| Some((host?.0, host?.1, port))).collect(),
            ),
            _ if set.items.is_empty() => Self::Addresses(HashSet::default()),
            _ => Self::Other,
        }
    }
}

/// Whether a packet is in a set. `sides` is as in `dst,dst,src`.
pub fn holds(set: Option<&Ipset>, sides: &str, packet: &Packet) -> Truth {
    let side = |word| if word == "src" { Side::Source } else { Side::Destination };
    let ends: Vec<_> = sides.split(',').map(|word| packet.end(side(word))).collect();
    let (host, port) = (ends.first().map(|end| end.host), ends.last().and_then(|end| end.port));
    match (set, host, port) {
        (Some(Ipset::Addresses(all)), ..) if all.is_empty() => Truth::No,
        (Some(Ipset::Addresses(all)), Some(Host::Known(address)), _) => {
            all.contains(&address).into()
        }
        (Some(Ipset::Ports(all)), _, Some(port)) => all.contains(&port).into(),
        (Some(Ipset::Listeners(all)), Some(Host::Known(address)), Some(port)) => {
            all.contains(&(address, packet.protocol, port)).into()
        }
        _ if ends.iter().any(|end| matches!(end.host, Host::Pod | Host::Stranger)) => {
            Truth::ForSomeClients
        }
        _ => Truth::Unknown,
    }
}
