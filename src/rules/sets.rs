//! What the bytes of set elements stand for.

use std::net::IpAddr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::ir::{self, Element, Field};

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

/// The networks that the elements hold in the address field `at` of their `key`.
pub fn field_networks(key: &[Field], at: usize, elements: &[Element]) -> Vec<IpNet> {
    let bounds = elements.iter().map(|element| element.bounds(key, at));
    bounds.flat_map(|(first, last)| networks(first, last)).collect()
}

/// The address that an element of a DNAT map leads to, and the port if it has one.
pub fn endpoint(element: &Element) -> Option<(IpAddr, Option<u16>)> {
    let data = element.data.as_deref()?;
    if let Some(address) = ir::address(data) {
        return Some((address, None));
    }
    let (address, &[high, low, ..]) = data.split_last_chunk::<4>()?;
    Some((ir::address(address)?, Some(u16::from_be_bytes([high, low]))))
}
