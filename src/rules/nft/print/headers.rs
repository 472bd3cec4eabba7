//! The fields of packet headers, under the names that `nft` gives them.

use super::symbols::*;
use super::values::Type::{self, Address, EtherAddress, Flags, Integer, Named};

/// A field's name, its offset and length in bits, and its type.
pub type HeaderField = (&'static str, usize, usize, Type);

pub struct Header {
    pub name: &'static str,
    pub fields: &'static [HeaderField],
}

const SPORT: HeaderField = ("sport", 0, 16, Integer);
const DPORT: HeaderField = ("dport", 16, 16, Integer);

pub const ETHER: Header = Header {
    name: "ether",
    fields: &[
        ("daddr", 0, 48, EtherAddress),
        ("saddr", 48, 48, EtherAddress),
        ("type", 96, 16, Named(ETHER_TYPES)),
    ],
};

/// Counted from the start of the Ethernet header.
pub const VLAN: Header = Header {
    name: "vlan",
    fields: &[
        ("pcp", 112, 3, Integer),
        ("dei", 115, 1, Integer),
        ("id", 116, 12, Integer),
        ("type", 128, 16, Named(ETHER_TYPES)),
    ],
};

pub const ARP: Header = Header {
    name: "arp",
    fields: &[
        ("htype", 0, 16, Integer),
        ("ptype", 16, 16, Named(ETHER_TYPES)),
        ("hlen", 32, 8, Integer),
        ("plen", 40, 8, Integer),
        ("operation", 48, 16, Named(ARP_OPERATIONS)),
        ("saddr ether", 64, 48, EtherAddress),
        ("saddr ip", 112, 32, Address),
        ("daddr ether", 144, 48, EtherAddress),
        ("daddr ip", 192, 32, Address),
    ],
};

pub const IP: Header = Header {
    name: "ip",
    fields: &[
        ("version", 0, 4, Integer),
        ("hdrlength", 4, 4, Integer),
        ("dscp", 8, 6, Named(DSCP)),
        ("ecn", 14, 2, Named(ECN)),
        ("length", 16, 16, Integer),
        ("id", 32, 16, Integer),
        ("frag-off", 48, 16, Integer),
        ("ttl", 64, 8, Integer),
        ("protocol", 72, 8, Named(PROTOCOLS)),
        ("checksum", 80, 16, Integer),
        ("saddr", 96, 32, Address),
        ("daddr", 128, 32, Address),
    ],
};

pub const IP6: Header = Header {
    name: "ip6",
    fields: &[
        ("version", 0, 4, Integer),
        ("dscp", 4, 6, Named(DSCP)),
        ("ecn", 10, 2, Named(ECN)),
        ("flowlabel", 12, 20, Integer),
        ("length", 32, 16, Integer),
        ("nexthdr", 48, 8, Named(PROTOCOLS)),
        ("hoplimit", 56, 8, Integer),
        ("saddr", 64, 128, Address),
        ("daddr", 192, 128, Address),
    ],
};

/// Any transport header.
pub const TH: Header = Header { name: "th", fields: &[SPORT, DPORT] };

const TCP: Header = Header {
    name: "tcp",
    fields: &[
        SPORT,
        DPORT,
        ("sequence", 32, 32, Integer),
        ("ackseq", 64, 32, Integer),
        ("doff", 96, 4, Integer),
        ("flags", 104, 8, Flags(TCP_FLAGS)),
        ("window", 112, 16, Integer),
        ("checksum", 128, 16, Integer),
        ("urgptr", 144, 16, Integer),
    ],
};

const UDP: Header = Header {
    name: "udp",
    fields: &[SPORT, DPORT, ("length", 32, 16, Integer), ("checksum", 48, 16, Integer)],
};

const ICMP: Header = Header {
    name: "icmp",
    fields: &[("type", 0, 8, Named(ICMP_TYPES)), ("code", 8, 8, Named(ICMP_CODES))],
};

const ICMPV6: Header = Header {
    name: "icmpv6",
    fields: &[("type", 0, 8, Named(ICMPV6_TYPES)), ("code", 8, 8, Named(ICMPV6_CODES))],
};

/// The header of an IP protocol.
pub fn transport(protocol: i32) -> Option<&'static Header> {
    Some(match protocol {
        libc::IPPROTO_TCP => &TCP,
        libc::IPPROTO_UDP => &UDP,
        libc::IPPROTO_ICMP => &ICMP,
        libc::IPPROTO_ICMPV6 => &ICMPV6,
        libc::IPPROTO_IGMP => {
            &Header { name: "igmp", fields: &[("type", 0, 8, Named(IGMP_TYPES))] }
        }
        libc::IPPROTO_SCTP => &Header { name: "sctp", fields: &[SPORT, DPORT] },
        libc::IPPROTO_DCCP => &Header { name: "dccp", fields: &[SPORT, DPORT] },
        libc::IPPROTO_UDPLITE => &Header { name: "udplite", fields: &[SPORT, DPORT] },
        _ => return None,
    })
}

/// The header that follows an Ethernet type.
pub fn network(ether_type: i32) -> Option<&'static Header> {
    match ether_type {
        libc::ETH_P_IP => Some(&IP),
        libc::ETH_P_IPV6 => Some(&IP6),
        libc::ETH_P_ARP => Some(&ARP),
        _ => None,
    }
}
