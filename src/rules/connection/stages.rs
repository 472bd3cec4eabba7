//! What happens to a traced connection between the hooks: routing, IPVS, and the turn into a reply.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::chains::{DNAT_PRIORITY, SNAT_PRIORITY};
use super::routing::{Hop, setting_blocker};
use super::walk::{Branch, Outcome, Progress, Walker};
use crate::model::key::{Backend, Family, Key};
use crate::model::traffic::{Blocker, BlockerKind, Extent, Origin};
use crate::owners::kube_proxy;
use crate::owners::processes::IPVS_LINK;
use crate::rules::dialect::Hook;
use crate::rules::ipvs::serving;
use crate::rules::ir::{STATE_DNAT, STATE_NEW, STATE_UNTRACKED};
use crate::rules::machine::{End, Host, Link, Mark, Packet, Truth};
use crate::rules::site::LOOPBACK;
use crate::wire::ipvs::Listener;

const CONNTRACK_PRIORITY: i32 = -200;
const STATE_ESTABLISHED: u16 = 2;
/// More real servers than this are not tried one by one.
const MAX_REAL_SERVERS: usize = 64;

/// `Err` ends the branch.
type Stage = Result<(), Outcome>;

fn proxy_blocker(kind: BlockerKind, text: String, key: Option<Key>) -> Outcome {
    let keys = Vec::from_iter(key);
    Outcome::Blocked(Blocker { kind, extent: Extent::General, text, keys, rule: None })
}

fn unlisted() -> Outcome {
    proxy_blocker(BlockerKind::Unlisted, "kube-proxy's rules have no entry for them".into(), None)
}

fn move_to(branch: &mut Branch, hook: Hook) -> Stage {
    (branch.state.hook, branch.state.entered, branch.state.is_bound) = (hook, 0, false);
    if hook == Hook::Postrouting && branch.packet.source.link != Link::None {
        // Only nftables, and only on newer kernels, still sees the input link here.
        branch.packet.source.link = Link::Unknown;
    }
    Ok(())
}

impl Walker<'_> {
    fn is_from_node(&self) -> bool {
        matches!(self.origin, Origin::Node | Origin::Loopback)
    }

    fn is_ipvs(&self) -> bool {
        self.listed.scope.backend == Backend::Ipvs
    }

    /// The first packet, at its first hook.
    pub fn start(&self) -> Result<Branch, Outcome> {
        let site = self.site;
        let (host, link, node_address) = match self.origin {
            Origin::Outside(name) => {
                let link = site.outside_link(name).ok_or(Outcome::Unknown)?;
                (Host::Stranger, Link::Known(link.index), site.address_on(link))
            }
            Origin::Pod => (Host::Pod, Link::Pods, site.node_address()),
            Origin::Node => (Host::Unknown, Link::None, site.node_address()),
            Origin::Loopback => (Host::Unknown, Link::None, Some(Ipv4Addr::LOCALHOST.into())),
        };
        let to = self.frontend.address.or(node_address).ok_or(Outcome::Unknown)?;
        let mut packet = Packet {
            family: site.family,
            protocol: self.frontend.protocol.number(),
            source: End { host, port: None, link },
            destination: End {
                host: Host::Known(to),
                port: Some(self.frontend.port),
                link: Link::None,
            },
            mark: Mark::ZERO,
            ct_mark: Mark::ZERO,
            state: None,
        };
        if self.is_from_node() {
            (packet.source.host, packet.destination.link) = self.first_route(&packet, to)?;
        }
        let progress = Progress {
            hook: if self.is_from_node() { Hook::Output } else { Hook::Prerouting },
            entered: 0,
            client: packet.source,
            endpoint: None,
            is_reply: false,
            is_masqueraded: false,
            is_bound: false,
            is_listed: false,
            suspect: None,
            is_sure: true,
        };
        Ok(Branch::new(packet, progress))
    }

    /// The source address and the link that the node gives its own connection, before any NAT.
    fn first_route(&self, packet: &Packet, to: IpAddr) -> Result<(Host, Link), Outcome> {
        match self.site.route(packet, to) {
            // IPVS mode's own route picks the source, and that depends on the kernel's release.
            Hop::Local if self.is_ipvs() => Ok((
                self.site.node_address().map_or(Host::Unknown, Host::Known),
                Link::Known(LOOPBACK),
            )),
            Hop::Local => Ok((Host::Known(to), Link::Known(LOOPBACK))),
            Hop::Via(route) => {
                let on_link = || self.site.address_on(self.site.link(route.link?)?);
                let source = route.preferred_source.or_else(on_link).or(self.site.node_address());
                Ok((
                    source.map_or(Host::Unknown, Host::Known),
                    route.link.map_or(Link::Unknown, Link::Known),
                ))
            }
            // A node needs no route to the Service range unless its own programs use Services.
            Hop::Blocked(blocker) => {
                Err(Outcome::Blocked(Blocker { extent: Extent::Optional, ..blocker }))
            }
            Hop::Unknown => Err(Outcome::Unknown),
        }
    }

    pub fn next_base_chain(&mut self, branch: &mut Branch) -> Option<Outcome> {
        let next = self.chains.hook(branch.state.hook).get(branch.state.entered);
        track(branch, next.map_or(i32::MAX, |it| it.priority));
        let Some(next) = next else { return self.end_hook(branch).err() };
        branch.state.entered += 1;
        let is_first_packet = branch.packet.state.is_some_and(|state| state & STATE_NEW != 0);
        let translates_destination = matches!(branch.state.hook, Hook::Prerouting | Hook::Output);
        let is_bound =
            branch.state.is_bound || translates_destination && branch.state.endpoint.is_some();
        if !next.is_nat || is_first_packet && !is_bound {
            branch.stack.push(self.chains.enter(&next.key, &branch.packet.destination));
        }
        None
    }

    /// Sends the connection to one endpoint.
    pub fn translate(&self, branch: &mut Branch, to: SocketAddr) {
        let destination = &mut branch.packet.destination;
        (destination.host, destination.port) = (Host::Known(to.ip()), Some(to.port()));
        branch.state.endpoint = Some(to);
        branch.stack.clear();
        if !self.is_ipvs() {
            branch.packet.state = branch.packet.state.map(|state| state | STATE_DNAT);
        }
    }

    /// Whether a pod's bridge may hand replies straight to the client, untranslated.
    pub fn may_lose_replies(&self) -> bool {
        *self.origin == Origin::Pod
            && self.site.pod_links.iter().any(|it| self.site.bypasses_netfilter(it))
    }

    fn end_hook(&mut self, branch: &mut Branch) -> Stage {
        if branch.state.is_reply {
            return self.route_reply(branch);
        }
        match (branch.state.hook, branch.state.endpoint) {
            (Hook::Prerouting | Hook::Output | Hook::Input, None) if self.is_ipvs() => {
                self.balance(branch)
            }
            (_, None) => Err(self.untranslated(branch)),
            (Hook::Prerouting, Some(_)) if self.is_from_node() => move_to(branch, Hook::Input),
            (Hook::Prerouting | Hook::Output, Some(to)) => self.route_request(branch, to.ip()),
            (Hook::Forward, _) => move_to(branch, Hook::Postrouting),
            (Hook::Postrouting, _) if branch.packet.destination.link == Link::Known(LOOPBACK) => {
                (branch.packet.source.link, branch.packet.destination.link) =
                    (Link::Known(LOOPBACK), Link::None);
                move_to(branch, Hook::Prerouting)
            }
            (Hook::Input, _) if self.is_from_node() || self.is_ipvs() => Err(Outcome::Answered),
            (Hook::Postrouting | Hook::Input, Some(_)) => self.turn_around(branch),
        }
    }

    fn route_request(&self, branch: &mut Branch, to: IpAddr) -> Stage {
        let is_forwarded = branch.state.hook == Hook::Prerouting;
        let route = match self.site.route(&branch.packet, to) {
            Hop::Local if is_forwarded => return move_to(branch, Hook::Input),
            Hop::Local => {
                branch.packet.destination.link = Link::Known(LOOPBACK);
                return if self.is_from_node() {
                    move_to(branch, Hook::Postrouting)
                } else {
                    Err(Outcome::Answered)
                };
            }
            Hop::Via(route) => route,
            Hop::Blocked(blocker) => return Err(Outcome::Blocked(blocker)),
            Hop::Unknown => return Err(Outcome::Unknown),
        };
        let link = route.link.map_or(Link::Unknown, Link::Known);
        branch.packet.destination.link = link;
        if is_forwarded {
            self.check_forwarding(branch.packet.source.link)?;
            return move_to(branch, Hook::Forward);
        }
        let allows_localnet = self.site.topology.settings.routes_localnet
            || self.site.link_is(link, |it| it.routes_localnet) != Truth::No;
        if *self.origin == Origin::Loopback && !allows_localnet {
            let name = "net.ipv4.conf.all.route_localnet";
            return Err(Outcome::Blocked(setting_blocker(name, format!("{name} is 0"))));
        }
        move_to(branch, Hook::Postrouting)
    }

    fn check_forwarding(&self, input: Link) -> Stage {
        self.site.refuses_to_forward(input).map_or(Ok(()), |blocker| Err(Outcome::Blocked(blocker)))
    }

    /// IPVS takes a packet for one of the node's own addresses after the input hook, and sends it
    /// on through the output hook.
    fn balance(&mut self, branch: &mut Branch) -> Stage {
        let Host::Known(address) = branch.packet.destination.host else {
            return Err(Outcome::Unknown);
        };
        if branch.packet.state == Some(STATE_UNTRACKED) {
            return Err(Outcome::Unknown);
        }
        if branch.state.hook == Hook::Prerouting {
            if !self.site.is_local(address) {
                let text = format!("their addresses are not on {IPVS_LINK}");
                return Err(proxy_blocker(BlockerKind::Unlisted, text, None));
            }
            return move_to(branch, Hook::Input);
        }
        let address = SocketAddr::new(address, self.frontend.port);
        let server =
            self.chains.object(&Listener { protocol: self.frontend.protocol, address }.key());
        let reals = server.iter().flat_map(|server| &server.items).filter_map(serving);
        let mut choices = Vec::new();
        for (to, _) in reals.take(MAX_REAL_SERVERS) {
            let mut choice = branch.clone();
            self.translate(&mut choice, to);
            (choice.packet.source.link, choice.packet.destination.link) =
                (Link::None, Link::Unknown);
            move_to(&mut choice, Hook::Output)?;
            choices.push(choice);
        }
        *branch = choices.pop().ok_or_else(unlisted)?;
        self.waiting.extend(choices);
        Ok(())
    }

    /// Why a connection has left the NAT hook as it came.
    fn untranslated(&self, branch: &Branch) -> Outcome {
        // A local program may serve it, as a node-local DNS cache does.
        if self.frontend.address.is_some_and(|address| self.site.is_local(address)) {
            return Outcome::Unknown;
        }
        match branch.state.suspect.as_deref().cloned() {
            Some(it) if it.kind == BlockerKind::ProxyFault => return Outcome::Lossy(it),
            Some(blocker) => return Outcome::Blocked(blocker),
            None if branch.state.is_listed => return unlisted(),
            None => {}
        }
        let entry = kube_proxy::entry_chain(&self.listed.scope, self.is_from_node());
        if self.chains.is_dormant(&entry) {
            let table = entry.scope.table_key();
            return proxy_blocker(
                BlockerKind::ProxyFault,
                format!("{table} is dormant"),
                Some(table),
            );
        }
        let text = format!("nothing in {entry} leads to kube-proxy's rules");
        proxy_blocker(BlockerKind::ProxyFault, text, Some(entry))
    }

    /// Makes the endpoint's answer of the request that has reached it.
    fn turn_around(&self, branch: &mut Branch) -> Stage {
        let server = branch.packet.destination;
        if let (Origin::Pod, Link::Known(index), false) =
            (self.origin, server.link, branch.state.is_masqueraded)
            && let Some(bridge) =
                self.site.link(index).filter(|it| self.site.bypasses_netfilter(it))
            && self.site.is_pod_link(index)
        {
            let six = if self.site.family == Family::Ipv6 { "6" } else { "" };
            let name = format!("net.bridge.bridge-nf-call-ip{six}tables");
            let text =
                format!("{name} is not on, so replies on {} are not translated back", bridge.name);
            return Err(Outcome::Lossy(setting_blocker(&name, text)));
        }
        let host =
            if branch.state.is_masqueraded { Host::Unknown } else { branch.state.client.host };
        branch.packet.source = server;
        branch.packet.destination = End { host, port: None, link: Link::None };
        (branch.packet.mark, branch.packet.state, branch.state.is_reply) = (Mark::ZERO, None, true);
        if branch.state.hook == Hook::Input {
            branch.packet.destination.link = branch.state.client.link;
            return move_to(branch, Hook::Output);
        }
        move_to(branch, Hook::Prerouting)
    }

    fn route_reply(&self, branch: &mut Branch) -> Stage {
        match branch.state.hook {
            Hook::Prerouting if self.is_from_node() => move_to(branch, Hook::Input),
            Hook::Prerouting => {
                self.check_forwarding(branch.packet.source.link)?;
                branch.packet.destination.link = branch.state.client.link;
                move_to(branch, Hook::Forward)
            }
            Hook::Forward | Hook::Output => move_to(branch, Hook::Postrouting),
            Hook::Input | Hook::Postrouting => Err(Outcome::Answered),
        }
    }
}

/// Does what conntrack and NAT have done to a packet by the time a chain of this priority sees it.
fn track(branch: &mut Branch, priority: i32) {
    let packet = &mut branch.packet;
    if priority > CONNTRACK_PRIORITY {
        packet.state.get_or_insert(if branch.state.is_reply {
            STATE_ESTABLISHED | STATE_DNAT
        } else {
            STATE_NEW
        });
    }
    if !branch.state.is_reply {
        return;
    }
    match branch.state.hook {
        Hook::Prerouting | Hook::Output if priority > DNAT_PRIORITY => {
            packet.destination.host = branch.state.client.host
        }
        Hook::Postrouting | Hook::Input if priority >= SNAT_PRIORITY => {
            (packet.source.host, packet.source.port) = (Host::Unknown, None);
        }
        _ => {}
    }
}
