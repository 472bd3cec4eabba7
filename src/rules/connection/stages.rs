//! What happens to a traced connection between the hooks: routing, IPVS, and the turns into a reply
//! and into the next request.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::chains::{DNAT_PRIORITY, SNAT_PRIORITY};
use super::routing::{Hop, Via, route_blocker};
use super::settings::setting_blocker;
use super::walk::{Branch, Leg, Outcome, Progress, Walker};
use crate::model::key::{Backend, Family, Key};
use crate::model::traffic::{Blocker, BlockerKind, Extent, Origin, PathKind};
use crate::owners::kube_proxy;
use crate::owners::processes::IPVS_LINK;
use crate::rules::dialect::Hook;
use crate::rules::ipvs::serving;
use crate::rules::ir::{STATE_DNAT, STATE_NEW, STATE_UNTRACKED};
use crate::rules::machine::{ACK, End, Host, Link, Mark, Packet, SYN};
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
        self.target.listed.scope.backend == Backend::Ipvs
    }

    /// The first packet, at its first hook.
    pub fn start(&self) -> Result<Branch, Outcome> {
        let frontend = &self.target.frontend;
        let (source, node_address) = self.client()?;
        let to = frontend.address.or(node_address).ok_or(Outcome::Unknown)?;
        let destination =
            End { host: Host::Known(to), port: Some(frontend.port), link: Link::None };
        let mut packet = Packet {
            source,
            destination,
            ..Packet::first(frontend.family, frontend.protocol.number())
        };
        if self.is_from_node() {
            (packet.source.host, packet.destination.link) = self.first_route(to)?;
        }
        let hook = if self.is_from_node() { Hook::Output } else { Hook::Prerouting };
        let endpoint =
            (!self.target.needs_translation()).then(|| SocketAddr::new(to, frontend.port));
        Ok(Branch::new(packet, Progress { endpoint, ..Progress::new(hook, packet.source) }))
    }

    /// The client, and the address by which it knows the node.
    fn client(&self) -> Result<(End, Option<IpAddr>), Outcome> {
        let site = self.site;
        let (host, link, node_address) = match self.origin {
            Origin::Outside(name) => {
                let link = site.outside_link(name).ok_or(Outcome::Unknown)?;
                (Host::Stranger, Link::Known(link.index), site.address_on(link))
            }
            Origin::Nodes(name) => {
                let mut pods = self.target.remote_pods.iter();
                let pod =
                    pods.find(|(link, _)| site.link(**link).is_some_and(|it| it.name == *name));
                let (&link, &pod) = pod.ok_or(Outcome::Unknown)?;
                (Host::Known(pod), Link::Known(link), None)
            }
            Origin::Pod => {
                if let Some(bridge) = site.dark_bridge() {
                    let fault = if bridge.is_up { "has no address" } else { "is down" };
                    let text = format!("the pods' bridge {} {fault}", bridge.name);
                    return Err(Outcome::Blocked(route_blocker(Extent::General, text, Vec::new())));
                }
                (Host::Pod, Link::Pods, site.node_address())
            }
            Origin::Node => (Host::Unknown, Link::None, site.node_address()),
            Origin::Loopback => (Host::Unknown, Link::None, Some(Ipv4Addr::LOCALHOST.into())),
        };
        Ok((End { host, port: None, link }, node_address))
    }

    /// The source address and the link that the node gives its own connection, before any NAT.
    fn first_route(&self, to: IpAddr) -> Result<(Host, Link), Outcome> {
        let (source, link) = match self.routing.own_route(to) {
            // IPVS mode's own route picks the source, and that depends on the kernel's release.
            Hop::Local if self.is_ipvs() => (self.site.node_address(), LOOPBACK),
            Hop::Local => (Some(to), LOOPBACK),
            Hop::Via(via) => (via.source, via.link),
            // A node needs no route to the Service range unless its own programs use Services.
            Hop::Blocked(blocker) => {
                return Err(Outcome::Blocked(Blocker { extent: Extent::Optional, ..blocker }));
            }
            Hop::Unknown => return Err(Outcome::Unknown),
        };
        Ok((source.map_or(Host::Unknown, Host::Known), Link::Known(link)))
    }

    pub fn next_base_chain(&mut self, branch: &mut Branch) -> Option<Outcome> {
        let Progress { hook, entered, leg, is_translated, masqueraded_as, .. } = branch.state;
        // NAT skips the packets that conntrack does.
        let is_untracked = branch.packet.state == Some(STATE_UNTRACKED);
        if is_untracked
            && leg != Leg::First
            && (is_translated || masqueraded_as.is_some())
            && !self.is_ipvs()
        {
            return Some(
                branch.state.suspect.as_deref().cloned().map_or(Outcome::Unknown, Outcome::Blocked),
            );
        }
        let next = self.chains.hook(hook).get(entered);
        self.track(branch, next.map_or(i32::MAX, |it| it.priority));
        let Some(next) = next else { return self.end_hook(branch).err() };
        branch.state.entered += 1;
        let is_first_packet = branch.packet.state.is_some_and(|state| state & STATE_NEW != 0);
        let is_bound = branch.state.is_bound
            || is_translated && matches!(hook, Hook::Prerouting | Hook::Output);
        if !next.is_nat || is_first_packet && !is_bound {
            branch.stack.push(self.chains.enter(&next.key, &branch.packet.destination));
        }
        None
    }

    /// Sends the connection to one endpoint.
    pub fn translate(&self, branch: &mut Branch, to: SocketAddr) {
        let destination = &mut branch.packet.destination;
        (destination.host, destination.port) = (Host::Known(to.ip()), Some(to.port()));
        (branch.state.endpoint, branch.state.is_translated) = (Some(to), true);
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
        match (branch.state.leg, branch.state.hook) {
            (Leg::Reply, _) => self.end_reply_hook(branch),
            (Leg::Alone, Hook::Prerouting) => move_to(branch, Hook::Input),
            (Leg::Alone, Hook::Output) => move_to(branch, Hook::Postrouting),
            (Leg::Alone, _) | (Leg::Later, Hook::Input | Hook::Postrouting) => {
                Err(Outcome::Answered)
            }
            _ => self.end_request_hook(branch),
        }
    }

    fn end_request_hook(&mut self, branch: &mut Branch) -> Stage {
        match (branch.state.hook, branch.state.endpoint) {
            (Hook::Prerouting | Hook::Output | Hook::Input, None) if self.is_ipvs() => {
                self.balance(branch)
            }
            (_, None) => Err(self.untranslated(branch)),
            (Hook::Prerouting, _) if self.is_from_node() => move_to(branch, Hook::Input),
            (Hook::Prerouting | Hook::Output, _) => self.route_request(branch),
            (Hook::Forward, _) => move_to(branch, Hook::Postrouting),
            (Hook::Postrouting, _) if branch.packet.destination.link == Link::Known(LOOPBACK) => {
                (branch.packet.source.link, branch.packet.destination.link) =
                    (Link::Known(LOOPBACK), Link::None);
                move_to(branch, Hook::Prerouting)
            }
            (Hook::Input, _) if self.is_from_node() || self.is_ipvs() => Err(Outcome::Answered),
            (Hook::Postrouting | Hook::Input, _) => self.turn_around(branch),
        }
    }

    /// The link that a packet leaves by, or `None` if it is for the node.
    fn route(&self, packet: &Packet) -> Result<Option<Via>, Outcome> {
        let hop = self.routing.route(packet);
        let is_forwarded = packet.source.link != Link::None
            && !matches!(packet.destination.host, Host::Known(to) if self.site.is_local(to));
        let blocker = match hop {
            Hop::Local => return Ok(None),
            _ if is_forwarded => self.site.refuses_to_forward(packet.source.link),
            _ => None,
        };
        match (blocker, hop) {
            (Some(blocker), _) | (_, Hop::Blocked(blocker)) => Err(Outcome::Blocked(blocker)),
            (_, Hop::Via(via)) => {
                let is_sure = self.check_link(&via).map_err(Outcome::Blocked)? && via.is_sure;
                Ok(Some(Via { is_sure, ..via }))
            }
            _ => Err(Outcome::Unknown),
        }
    }

    fn route_request(&self, branch: &mut Branch) -> Stage {
        let is_forwarded = branch.state.hook == Hook::Prerouting;
        branch.packet.destination.link = Link::None;
        let Some(via) = self.route(&branch.packet)? else {
            if is_forwarded {
                return move_to(branch, Hook::Input);
            }
            branch.packet.destination.link = Link::Known(LOOPBACK);
            return if self.is_from_node() {
                move_to(branch, Hook::Postrouting)
            } else {
                Err(Outcome::Answered)
            };
        };
        branch.packet.destination.link = Link::Known(via.link);
        branch.state.is_sure &= via.is_sure;
        if is_forwarded {
            return move_to(branch, Hook::Forward);
        }
        let allows_localnet = self.site.topology.settings.routes_localnet
            || self.site.link(via.link).is_none_or(|it| it.routes_localnet);
        if *self.origin == Origin::Loopback && !allows_localnet {
            let name = "net.ipv4.conf.all.route_localnet";
            return Err(Outcome::Blocked(setting_blocker(name, format!("{name} is 0"))));
        }
        move_to(branch, Hook::Postrouting)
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
        let address = SocketAddr::new(address, self.target.frontend.port);
        let server = self
            .chains
            .object(&Listener { protocol: self.target.frontend.protocol, address }.key());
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
        if self.target.path.is_none()
            && self.target.frontend.address.is_some_and(|it| self.site.is_local(it))
        {
            return Outcome::Unknown;
        }
        if self.target.path.is_some() {
            let (table, kind) = (self.target.listed.scope.table_key(), BlockerKind::Rule);
            return proxy_blocker(kind, format!("no rule in {table} leads them to the pod"), None);
        }
        match branch.state.suspect.as_deref().cloned() {
            Some(it) if it.kind == BlockerKind::ProxyFault => return Outcome::Lossy(it),
            Some(blocker) => return Outcome::Blocked(blocker),
            None if branch.state.is_listed => return unlisted(),
            None => {}
        }
        let entry = kube_proxy::entry_chain(&self.target.listed.scope, self.is_from_node());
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
            (self.origin, server.link, branch.state.masqueraded_as.is_some())
            && let Some(bridge) =
                self.site.link(index).filter(|it| self.site.bypasses_netfilter(it))
            && self.site.is_pod_link(index)
            && branch.state.is_translated
        {
            let six = if self.site.family == Family::Ipv6 { "6" } else { "" };
            let name = format!("net.bridge.bridge-nf-call-ip{six}tables");
            let text =
                format!("{name} is not on, so replies on {} are not translated back", bridge.name);
            return Err(Outcome::Lossy(setting_blocker(&name, text)));
        }
        // Conntrack takes the reply for a new connection, or for an invalid packet.
        if !branch.packet.is_tracked() {
            return Err(Outcome::Unknown);
        }
        // Only the network knows whether it has a way back to a pod's own address.
        branch.state.is_sure &=
            branch.state.masqueraded_as.is_some() || self.target.path != Some(PathKind::Egress);
        let host = branch.state.masqueraded_as.unwrap_or(branch.state.client.host);
        (branch.packet.source, branch.packet.tcp_flags) = (server, SYN | ACK);
        branch.packet.destination = End { host, port: None, link: Link::None };
        (branch.packet.mark, branch.packet.state, branch.state.leg) =
            (Mark::ZERO, None, Leg::Reply);
        if branch.state.hook == Hook::Input {
            // The kernel routes it again after the hook, which may have marked it.
            branch.packet.destination.link = branch.state.client.link;
            return move_to(branch, Hook::Output);
        }
        move_to(branch, Hook::Prerouting)
    }

    fn end_reply_hook(&self, branch: &mut Branch) -> Stage {
        match branch.state.hook {
            Hook::Prerouting if self.is_from_node() => move_to(branch, Hook::Input),
            Hook::Prerouting => self.route_reply(branch, Hook::Forward),
            Hook::Output => self.route_reply(branch, Hook::Postrouting),
            Hook::Forward => move_to(branch, Hook::Postrouting),
            _ if self.is_ipvs() => Err(Outcome::Answered),
            Hook::Input | Hook::Postrouting => {
                let next = self.start()?;
                branch.packet =
                    Packet { ct_mark: branch.packet.ct_mark, tcp_flags: ACK, ..next.packet };
                branch.state.leg = Leg::Later;
                move_to(branch, next.state.hook)
            }
        }
    }

    /// A reply must leave by the link that its client is behind.
    fn route_reply(&self, branch: &mut Branch, next: Hook) -> Stage {
        let (client, server) = (branch.state.client, branch.packet.source);
        let packet = Packet { destination: client, ..branch.packet };
        let is_from_afar = matches!(server.link, Link::Known(it) if !self.site.is_pod_link(it));
        let via = match self.route(&packet) {
            // It may come in by another link than the request left by.
            Err(Outcome::Blocked(it)) if is_from_afar && is_source_filter(&it) => None,
            result => result?,
        };
        let via = via.ok_or(Outcome::Unknown)?;
        branch.state.is_sure &= via.is_sure;
        branch.packet.destination.link = match client.link {
            Link::Pods if self.site.is_pod_link(via.link) => Link::Pods,
            link if link == Link::Known(via.link) => link,
            _ if self.origin.is_outside() && !self.site.is_outside_link(via.link) => {
                return Err(self
                    .routing
                    .astray(&packet, &via)
                    .map_or(Outcome::Unknown, Outcome::Blocked));
            }
            // Many networks carry a reply that takes another way.
            _ => {
                branch.state.is_sure = false;
                Link::Known(via.link)
            }
        };
        move_to(branch, next)
    }

    /// Does what conntrack and NAT have done to a packet by the time a chain of this priority sees it.
    fn track(&self, branch: &mut Branch, priority: i32) {
        let (packet, progress) = (&mut branch.packet, &branch.state);
        if priority >= CONNTRACK_PRIORITY {
            packet.state.get_or_insert(match progress.leg {
                Leg::First | Leg::Alone => STATE_NEW,
                _ if progress.is_translated => STATE_ESTABLISHED | STATE_DNAT,
                _ => STATE_ESTABLISHED,
            });
        }
        let is_past_dnat =
            matches!(progress.hook, Hook::Prerouting | Hook::Output) && priority > DNAT_PRIORITY;
        let is_past_snat =
            matches!(progress.hook, Hook::Postrouting | Hook::Input) && priority >= SNAT_PRIORITY;
        match (progress.leg, progress.endpoint) {
            (Leg::Reply, _) if is_past_dnat => packet.destination.host = progress.client.host,
            (Leg::Reply, _) if is_past_snat && progress.is_translated => {
                packet.source.host =
                    self.target.frontend.address.map_or(Host::Unknown, Host::Known);
                packet.source.port = Some(self.target.frontend.port);
            }
            (Leg::Later, Some(to)) if is_past_dnat => {
                (packet.destination.host, packet.destination.port) =
                    (Host::Known(to.ip()), Some(to.port()));
            }
            (Leg::Later, _) if is_past_snat => {
                packet.source.host = progress.masqueraded_as.unwrap_or(packet.source.host)
            }
            _ => {}
        }
    }
}

fn is_source_filter(blocker: &Blocker) -> bool {
    blocker.keys.first().is_some_and(|key| key.name.as_bytes().ends_with(b".rp_filter"))
}
