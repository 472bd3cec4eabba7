//! Whether a rule's tests hold for a traced packet.

use std::sync::Arc;

use ipnet::IpNet;

use super::{Chain, End, Host, Packet, Truth};
use crate::model::key::Key;
use crate::model::topology::Interface;
use crate::owners::kube_proxy;
use crate::rules::ir::{self, Action, CERTAIN, Condition, Element, Rule, Side, Step, Test};
use crate::rules::site::Site;

/// The ports that Linux gives to clients.
const EPHEMERAL_PORTS: (u16, u16) = (32768, 60999);
const UNICAST: u16 = 1 << libc::RTN_UNICAST;

/// Where rules look packets up.
pub trait Sets {
    /// A named set's elements by key, if they are known. `wanted` is the one key that matters.
    fn elements(&self, set: &Key, wanted: Option<&[u8]>) -> Option<Arc<[Element]>>;

    /// `sides` is as in `dst,dst,src`.
    fn in_ipset(&self, _index: u16, _sides: &str, _packet: &Packet) -> Truth {
        Truth::Unknown
    }
}

/// A packet in one chain.
pub struct Matcher<'a> {
    /// `None` where the answer must hold on any node.
    pub site: Option<&'a Site<'a>>,
    pub sets: &'a dyn Sets,
    pub chain: &'a Chain,
    pub packet: &'a Packet,
}

impl Matcher<'_> {
    pub fn matches(&self, rule: &Rule) -> Truth {
        let (mut all, mut has_acted) = (Truth::Yes, false);
        for step in &rule.steps {
            let holds = match step {
                // The action before it may have changed what it tests.
                Step::If(_) if has_acted => Truth::Unknown,
                Step::If(condition) => self.holds(condition),
                // A meter ends its rule for the clients that are within its limit.
                Step::Do(Action::Remember) if !self.chain.is_kube_proxys() => Truth::Unknown,
                Step::Do(_) => {
                    has_acted = true;
                    continue;
                }
                _ => continue,
            };
            all = all.min(holds);
            if all == Truth::No {
                break;
            }
        }
        all
    }

    fn holds(&self, condition: &Condition) -> Truth {
        let holds = self.test(&condition.test);
        if condition.negated { holds.negated() } else { holds }
    }

    /// Whether a test holds, whether or not its rule negates it.
    pub fn test(&self, test: &Test) -> Truth {
        let packet = self.packet;
        match test {
            // Only the endpoint itself passes this one, and it stands for no kind of client.
            Test::Address(Side::Source, _)
                if packet.source.host != Host::Any
                    && kube_proxy::is_endpoint_chain(&self.chain.key) =>
            {
                Truth::No
            }
            Test::Address(side, nets) => match self.is_within(*side, nets) {
                // kube-proxy asks whether a client is in the cluster's range, which pods are.
                Truth::ForSomeClients
                    if packet.end(*side).host == Host::Pod && self.chain.is_kube_proxys() =>
                {
                    Truth::Yes
                }
                holds => holds,
            },
            Test::Protocol(number) => (*number == packet.protocol).into(),
            Test::Family(family) => (*family == packet.family).into(),
            Test::Port(side, ranges) => is_port_in(packet.end(*side), ranges),
            Test::Interface { side, name, prefix } => self.link_is(*side, |link| {
                link.name == **name || *prefix && link.name.as_bytes().starts_with(name.as_bytes())
            }),
            Test::Link(side, index) => self.link_is(*side, |it| it.index == *index),
            Test::Mark { value, mask } => packet.mark.is(*value, *mask),
            Test::CtMark { .. } if !packet.is_tracked() => Truth::Unknown,
            Test::CtMark { value, mask } => packet.ct_mark.is(*value, *mask),
            Test::TcpFlags { .. } if i32::from(packet.protocol) != libc::IPPROTO_TCP => {
                Truth::Unknown
            }
            Test::TcpFlags { value, mask } => (packet.tcp_flags & mask == *value).into(),
            Test::All(_, all) => all.iter().map(|it| self.holds(it)).min().unwrap_or(Truth::Yes),
            Test::AddressType(side, types) => match (self.site, packet.end(*side).host) {
                (None, _) | (_, Host::Unknown) => Truth::Unknown,
                (Some(site), Host::Known(address)) if site.is_local(address) => {
                    (types & ir::LOCAL != 0).into()
                }
                _ => (types & UNICAST != 0).into(),
            },
            // Whether it is masqueraded is settled only as it leaves.
            Test::State(states) => match packet.state.unwrap_or(ir::STATE_INVALID) & states {
                0 if states & ir::STATE_SNAT != 0 => Truth::Unknown,
                shared => (shared != 0).into(),
            },
            Test::Chance(CERTAIN..) => Truth::Yes,
            Test::Chance(_) if self.chain.is_kube_proxys() => Truth::ByChance,
            // Session affinity: a new client is on no list.
            Test::Recent { .. } if self.chain.is_kube_proxys() => Truth::No,
            Test::Recent { .. } => Truth::ForSomeClients,
            Test::Member(lookup) => self.look_up(lookup).holds,
            Test::Ipset { index, sides } => self.sets.in_ipset(*index, sides, packet),
            Test::Chance(_) | Test::Other(_) | Test::Unknown(_) => Truth::Unknown,
        }
    }

    pub(super) fn is_within(&self, side: Side, nets: &[IpNet]) -> Truth {
        match (self.packet.end(side).host, self.site) {
            (host, Some(site)) => site.is_within(host, nets),
            (Host::Known(address), None) => nets.iter().any(|net| net.contains(&address)).into(),
            (Host::Any, None) => Truth::ForSomeClients,
            _ => Truth::Unknown,
        }
    }

    fn link_is(&self, side: Side, test: impl Fn(&Interface) -> bool) -> Truth {
        self.site.map_or(Truth::Unknown, |site| site.link_is(self.packet.end(side).link, test))
    }
}

fn is_port_in(end: &End, ranges: &[(u16, u16)]) -> Truth {
    let (first, last) = match (end.port, end.host) {
        (Some(port), _) => (port, port),
        (None, Host::Any) => (0, u16::MAX),
        (None, _) => EPHEMERAL_PORTS,
    };
    if ranges.iter().any(|&(low, high)| low <= first && last <= high) {
        Truth::Yes
    } else if ranges.iter().any(|&(low, high)| low <= last && first <= high) {
        Truth::ForSomeClients
    } else {
        Truth::No
    }
}
