//! The node's links, routes and forwarding settings, as far as they decide where a packet goes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::key::{Family, Key, Name};

/// Everything on a packet's way that is not a firewall rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    pub links: Vec<Interface>,
    /// `None` if there are too many to hold.
    pub routes: Option<Vec<Route>>,
    /// In the order in which the kernel tries them.
    pub rules: Vec<IpRule>,
    pub settings: Settings,
}

/// The sysctls that apply to every link. The kernel announces a change of only the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub forwards_ipv6: bool,
    pub routes_localnet: bool,
    pub rp_filter: u8,
    pub bridges_call_iptables: bool,
    pub bridges_call_ip6tables: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: Name,
    /// Such as `veth` or `bridge`; empty for a physical device.
    pub kind: Name,
    /// The bridge that it is a port of.
    pub master: Option<u32>,
    pub is_up: bool,
    pub has_carrier: bool,
    /// It finds its IPv6 neighbours by asking them: it has addresses of its own, and no fixed ones.
    pub discovers_neighbours: bool,
    pub rp_filter: u8,
    pub overlay: Option<Overlay>,
    pub forwards_ipv4: bool,
    /// `force_forwarding`, from Linux 6.17.
    pub forwards_ipv6: bool,
    pub routes_localnet: bool,
    /// A bridge's own `nf_call_iptables` or `nf_call_ip6tables`.
    pub calls_netfilter: bool,
    /// Those of global scope.
    pub addresses: Vec<IpAddr>,
}

impl Interface {
    /// The name of the sysctl behind `forwards_ipv4`.
    pub fn forwarding_setting(&self) -> String {
        format!("net.ipv4.conf.{}.forwarding", self.name.to_string().replace('.', "/"))
    }
}

/// A VXLAN link that the kernel's own tables steer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overlay {
    /// The UDP port of its packets.
    pub port: u16,
    /// The address that they come from, if it is fixed.
    pub source: Option<IpAddr>,
    /// It has a way to reach next hops that are not listed.
    pub finds_peers: bool,
    pub neighbours: BTreeMap<IpAddr, [u8; 6]>,
    /// The forwarding database: the node behind each Ethernet address.
    pub peers: BTreeMap<[u8; 6], IpAddr>,
}

/// A packet, as far as routing looks at it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    pub to: IpAddr,
    pub from: Option<IpAddr>,
    /// The link that it came in by. `None` if the node sends it.
    pub input: Option<u32>,
    pub mark: u32,
    /// The protocol, then the source and the destination port.
    pub ports: Option<(u8, u16, u16)>,
}

/// What the kernel would do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteAnswer {
    Local,
    Via(NextHop),
    Unreachable,
    /// A blackhole takes it, or its source fails a check.
    Invalid,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// The address that the node would send from.
    pub source: Option<IpAddr>,
    pub table: u32,
}

/// Looks routes up. Only the kernel knows all that decides them.
pub type Router<'a> = &'a dyn Fn(&RouteQuery) -> RouteAnswer;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// `None` for one that the kernel made.
    pub key: Option<Key>,
    pub table: u32,
    pub to: IpNet,
    /// One of `RTN_*`.
    pub kind: u8,
    pub metric: u32,
    /// The link's index; the first one's, if there are several next hops.
    pub link: Option<u32>,
    pub has_gateway: bool,
}

/// One rule of policy routing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpRule {
    pub key: Key,
    pub family: Family,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    /// The value and the mask.
    pub mark: (u32, u32),
    pub input_link: Option<Name>,
    /// It also selects by something else, such as a user or a port.
    pub has_other_selectors: bool,
    pub is_inverted: bool,
    pub action: IpRuleAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpRuleAction {
    /// Routes whose prefix is shorter than `min_prefix` do not count.
    Lookup { table: u32, min_prefix: u8 },
    /// With the word that `ip rule` has for it.
    Refuse(&'static str),
    /// It decides nothing by itself.
    Other,
}
