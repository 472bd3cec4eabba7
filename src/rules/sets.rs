//! What the bytes of set elements stand for.

use std::net::{IpAddr, SocketAddr};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::ir::{self, Element};

/// A mark or a random number, which the kernel holds in its own byte order.
pub fn number(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}

/// The fewest networks that cover a range of addresses.
pub fn networks(first: &[u8], last: &[u8]) -> Vec<IpNet> {
    let subnets: IpSubnets = match (ir::address(first), ir::address(last)) {
        (Some(first), Some(last)) if first == last => return vec![first.into()],
        (Some(IpAddr::V4(first)), Some(IpAddr::V4(last))) => {
            Ipv4Subnets::new(first, last, 0).into()
        }
        (Some(IpAddr::V6(first)), Some(IpAddr::V6(last))) => {
            Ipv6Subnets::new(first, last, 0).into()
        }
        _ => return Vec::new(),
    };
    subnets.collect()
}

/// Where an element of a DNAT map leads. One with no port keeps `port`.
pub fn endpoint(element: &Element, port: u16) -> Option<SocketAddr> {
    let data = element.data.as_deref()?;
    if let Some(address) = ir::address(data) {
        return Some(SocketAddr::new(address, port));
    }
    let (address, &[high, low, ..]) = data.split_last_chunk::<4>()?;
    Some(SocketAddr::new(ir::address(address)?, u16::from_be_bytes([high, low])))
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
