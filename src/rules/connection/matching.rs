//! Whether a rule's tests hold for a traced packet.

use super::chains::{Chain, Chains};
use super::ipsets;
use super::packet::{Host, Packet, Truth};
use super::site::Site;
use crate::owners::kube_proxy;
use crate::rules::ir::{self, Action, CERTAIN, Rule, Side, Step, Test};

/// The ports that Linux gives to clients.
const EPHEMERAL_PORTS: (u16, u16) = (32768, 60999);
const UNICAST: u16 = 1 << libc::RTN_UNICAST;

/// A packet in one chain.
pub struct Matcher<'a> {
    pub site: &'a Site<'a>,
    pub chains: &'a Chains<'a>,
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
                Step::If(it) if it.negated => self.test(&it.test).negated(),
                Step::If(it) => self.test(&it.test),
                // A meter ends its rule for the clients that are within its limit.
                Step::Do(Action::Remember { .. }) if !self.chain.is_kube_proxys => Truth::Unknown,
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

    fn test(&self, test: &Test) -> Truth {
        let (site, packet) = (self.site, self.packet);
        match test {
            // Only the endpoint itself passes this one, and it stands for no other client.
            Test::Address(Side::Source, _) if kube_proxy::is_endpoint_chain(&self.chain.key) => {
                Truth::No
            }
            Test::Address(side, nets) => match site.is_within(packet.end(*side).host, nets) {
                // kube-proxy asks whether a client is in the cluster's range, which pods are.
                Truth::ForSomeClients
                    if self.chain.is_kube_proxys && packet.end(*side).host == Host::Pod =>
                {
                    Truth::Yes
                }
                holds => holds,
            },
            Test::Protocol(number) => (*number == packet.protocol).into(),
            Test::Family(family) => (*family == site.family).into(),
            Test::Port(side, ranges) => is_port_in(packet.end(*side).port, ranges),
            Test::Interface { side, name, prefix } => {
                site.link_is(packet.end(*side).link, |link| {
                    link.name == **name
                        || *prefix && link.name.as_bytes().starts_with(name.as_bytes())
                })
            }
            Test::Link(side, index) => {
                site.link_is(packet.end(*side).link, |it| it.index == *index)
            }
            Test::Mark { value, mask } => {
                packet.mark.map_or(Truth::Unknown, |it| (it & mask == *value).into())
            }
            Test::AddressType(side, types) => match packet.end(*side).host {
                Host::Known(address) if site.is_local(address) => (types & ir::LOCAL != 0).into(),
                Host::Unknown => Truth::Unknown,
                _ => (types & UNICAST != 0).into(),
            },
            // Whether it is masqueraded is settled only as it leaves.
            Test::State(states) => match packet.state {
                Some(state) if state & states != 0 => Truth::Yes,
                Some(_) if states & ir::STATE_SNAT == 0 => Truth::No,
                _ => Truth::Unknown,
            },
            Test::Chance(CERTAIN..) => Truth::Yes,
            Test::Chance(_) if self.chain.is_kube_proxys => Truth::ByChance,
            // Session affinity: a new client is on no list.
            Test::Recent { .. } if self.chain.is_kube_proxys => Truth::No,
            Test::Recent { .. } => Truth::ForSomeClients,
            Test::Member(lookup) => self.look_up(lookup).0,
            Test::Ipset { index, sides } => ipsets::holds(self.chains.ipset(*index), sides, packet),
            Test::Chance(_) | Test::Other(_) | Test::Unknown(_) => Truth::Unknown,
        }
    }
}

fn is_port_in(port: Option<u16>, ranges: &[(u16, u16)]) -> Truth {
    let (first, last) = port.map_or(EPHEMERAL_PORTS, |port| (port, port));
    if ranges.iter().any(|&(low, high)| low <= first && last <= high) {
        Truth::Yes
    } else if ranges.iter().any(|&(low, high)| low <= last && first <= high) {
        Truth::ForSomeClients
    } else {
        Truth::No
    }
}

/// Whether a rule picks out certain Services or pods: by a host's address, or by a port.
pub fn is_specific(rule: &Rule) -> bool {
    rule.conditions().filter(|it| !it.negated).any(|condition| match &condition.test {
        Test::Address(_, nets) => nets.iter().all(|net| net.prefix_len() == net.max_prefix_len()),
        Test::Port(..) | Test::Ipset { .. } => true,
        Test::Member(lookup) => !lookup.key.contains(&ir::Field::State),
        _ => false,
    })
}
