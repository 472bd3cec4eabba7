//! The node's links, routes and forwarding settings, as far as they decide where a packet goes.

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
    pub preferred_source: Option<IpAddr>,
    /// It applies only to some sources or types of service.
    pub is_selective: bool,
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
    Lookup {
        table: u32,
        min_prefix: u8,
    },
    /// With the word that `ip rule` has for it.
    Refuse(&'static str),
    Nop,
    Goto,
}
