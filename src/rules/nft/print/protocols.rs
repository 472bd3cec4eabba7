//! Which headers a packet is known to have at each point of a rule.
//!
//! `nft` puts a match such as `meta l4proto tcp` right before the first use of a header, and leaves
//! that dependency out when it lists the rule. Only the matches that it would put there are left
//! out here, so the text still tells any two rules apart.

use super::headers::{self, Header, HeaderField};
use super::values::{Field, Type};
use crate::model::key::Family;
use crate::rules::nft::expr::Payload;
use crate::wire::nftables::uapi::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    Link,
    Vlan,
    Network,
    Transport,
}

/// What a rule's matches so far say of the packet's headers.
pub struct Protocols {
    family: Family,
    is_ethernet: bool,
    has_vlan: bool,
    /// An Ethernet type.
    pub network: Option<i32>,
    /// An IP protocol.
    pub transport: Option<i32>,
    /// The layers for which the last statements are dependencies.
    dependencies: Vec<Layer>,
    /// The layers that the statement at hand has used.
    used: Vec<Layer>,
}

impl Protocols {
    pub fn of(family: Family) -> Self {
        let network = match family {
            Family::Ipv4 => Some(libc::ETH_P_IP),
            Family::Ipv6 => Some(libc::ETH_P_IPV6),
            Family::Arp => Some(libc::ETH_P_ARP),
            Family::Inet | Family::Bridge | Family::Netdev => None,
        };
        Self {
            family,
            is_ethernet: family == Family::Bridge,
            has_vlan: false,
            network,
            transport: None,
            dependencies: Vec::new(),
            used: Vec::new(),
        }
    }

    /// Learns from a match of `field` with `value`, and says for which layer it is a dependency.
    pub fn learn(&mut self, field: &str, value: i32) -> Option<Layer> {
        let is_link_family = matches!(self.family, Family::Bridge | Family::Netdev);
        match field {
            "meta iiftype" if !self.is_ethernet && value == i32::from(libc::ARPHRD_ETHER) => {
                self.is_ethernet = true;
                Some(Layer::Link)
            }
            "ether type" if !self.has_vlan && value == libc::ETH_P_8021Q => {
                self.has_vlan = true;
                Some(Layer::Vlan)
            }
            "meta nfproto" if self.network.is_none() => {
                self.network = Some(match value {
                    libc::NFPROTO_IPV4 => libc::ETH_P_IP,
                    libc::NFPROTO_IPV6 => libc::ETH_P_IPV6,
                    _ => return None,
                });
                (self.family == Family::Inet).then_some(Layer::Network)
            }
            "meta protocol" | "ether type" | "vlan type" if self.network.is_none() => {
                self.network = Some(value);
                let usual = if self.has_vlan {
                    "vlan type"
                } else if self.family == Family::Bridge && value == libc::ETH_P_ARP {
                    "ether type"
                } else {
                    "meta protocol"
                };
                (is_link_family && field == usual).then_some(Layer::Network)
            }
            "meta l4proto" | "ip protocol" | "ip6 nexthdr" if self.transport.is_none() => {
                self.transport = Some(value);
                (field == "meta l4proto").then_some(Layer::Transport)
            }
            _ => None,
        }
    }

    /// Notes that the last statement is a dependency.
    pub fn add_dependency(&mut self, layer: Layer) {
        self.dependencies.push(layer);
    }

    /// Notes that the statement at hand says what a layer's protocol is.
    pub fn imply(&mut self, layer: Layer) {
        self.used.push(layer);
    }

    /// How many of the last statements the one at hand implies.
    pub fn take_implied(&mut self) -> usize {
        let used = std::mem::take(&mut self.used);
        let count = self.dependencies.iter().rev().take_while(|it| used.contains(it)).count();
        self.dependencies.truncate(self.dependencies.len() - count);
        count
    }

    /// No later statement implies the matches so far.
    pub fn keep_dependencies(&mut self) {
        self.dependencies.clear();
        self.used.clear();
    }

    fn header(&self, payload: &Payload) -> Option<(&'static Header, Layer)> {
        const ETH_HLEN: usize = libc::ETH_HLEN as usize;
        Some(match payload.base {
            NFT_PAYLOAD_LL_HEADER if self.has_vlan && payload.offset >= ETH_HLEN => {
                (&headers::VLAN, Layer::Vlan)
            }
            NFT_PAYLOAD_LL_HEADER if self.is_ethernet => (&headers::ETHER, Layer::Link),
            NFT_PAYLOAD_NETWORK_HEADER => (headers::network(self.network?)?, Layer::Network),
            NFT_PAYLOAD_TRANSPORT_HEADER => (
                self.transport.and_then(headers::transport).unwrap_or(&headers::TH),
                Layer::Transport,
            ),
            _ => return None,
        })
    }

    /// The field of the loaded header that `is_wanted` picks.
    fn find(
        &mut self,
        payload: &Payload,
        is_wanted: impl Fn(&HeaderField) -> bool,
    ) -> Option<Field> {
        let (header, layer) = self.header(payload)?;
        let &(name, offset, bits, kind) = header.fields.iter().find(|field| is_wanted(field))?;
        let network = match header.name {
            "icmp" => Some(libc::ETH_P_IP),
            "icmpv6" => Some(libc::ETH_P_IPV6),
            _ => None,
        };
        // ICMP's fields imply an IP version as well, so without that they imply nothing.
        if network.is_some() && network == self.network {
            self.used.extend([layer, Layer::Network]);
        } else if network.is_none() && header.name != headers::TH.name {
            self.used.push(layer);
        }
        let end = offset + bits;
        let field = Field::network_order(
            format!("{} {name}", header.name),
            kind,
            end.div_ceil(8) - offset / 8,
        );
        Some(Field { shift: (end.next_multiple_of(8) - end) as u32, ..field })
    }

    /// The field of whole bytes that starts where `payload` does, and is no longer.
    pub fn first_field(&mut self, payload: &Payload) -> Option<Field> {
        self.find(payload, |&(_, offset, bits, _)| {
            offset == payload.offset * 8 && bits % 8 == 0 && bits <= payload.length * 8
        })
    }

    /// The address of which `payload` is the first bytes, or all.
    pub fn address(&mut self, payload: &Payload) -> Option<Field> {
        self.find(payload, |&(_, offset, bits, kind)| {
            kind == Type::Address && offset == payload.offset * 8 && bits >= payload.length * 8
        })
    }

    /// The field that is exactly the bits that `mask` has of `payload`.
    pub fn bit_field(&mut self, payload: &Payload, mask: &[u8]) -> Option<Field> {
        let mask = Field::network_order("", Type::Integer, payload.length).number(mask)?;
        let end = (payload.offset + payload.length) * 8;
        let mut field = self.find(payload, |&(_, offset, bits, _)| {
            let is_inside = offset >= payload.offset * 8 && offset + bits <= end;
            is_inside
                && bits < payload.length * 8
                && mask == ((1 << bits) - 1) << (end - offset - bits)
        })?;
        (field.length, field.shift) = (payload.length, mask.trailing_zeros());
        Some(field)
    }

    /// The field that is all of `payload`, or else its place in the packet.
    pub fn field(&mut self, payload: &Payload) -> Option<Field> {
        let place = (payload.offset * 8, payload.length * 8);
        if let Some(field) = self.find(payload, |&(_, offset, bits, _)| (offset, bits) == place) {
            return Some(field);
        }
        let base = ["ll", "nh", "th", "ih"].get(payload.base as usize)?;
        Some(Field::network_order(
            format!("@{base},{},{}", place.0, place.1),
            Type::Hex,
            payload.length,
        ))
    }
}
