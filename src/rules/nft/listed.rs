//! What the elements of kube-proxy's sets and maps say about Services, in nftables mode.

use crate::model::key::Key;
use crate::model::service::{Frontend, Listed, Protocol};
use crate::rules::ir::Element;
use crate::wire::address;

/// `None` for a set that lists no Services, such as `nodeport-ips`.
pub fn listed(set: &Key, element: &Element) -> Option<Listed> {
    match set.name.as_bytes() {
        b"cluster-ips" => address::ip(&element.key).map(Listed::ClusterIp),
        b"service-ips" | b"service-nodeports" => frontend(set, element).map(Listed::Served),
        b"no-endpoint-services" | b"no-endpoint-nodeports" => {
            frontend(set, element).map(Listed::Refused)
        }
        b"firewall-ips" => frontend(set, element).map(Listed::Filtered),
        _ => None,
    }
}

/// The key is an address, unless it is a node port's, then a protocol and a port in 4 bytes each.
fn frontend(set: &Key, element: &Element) -> Option<Frontend> {
    let (address, &[protocol, _, _, _, high, low, _, _]) = element.key.split_last_chunk()?;
    Some(Frontend {
        family: set.scope.family,
        protocol: Protocol::from_number(protocol)?,
        address: if address.is_empty() { None } else { Some(address::ip(address)?) },
        port: u16::from_be_bytes([high, low]),
    })
}
