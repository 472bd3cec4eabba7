//! What a link needs besides a route: an overlay's entries and outer packets, and IPv6 neighbour
//! discovery.

use std::net::IpAddr;

use super::routing::{Hop, Via, route_blocker};
use super::walk::{Branch, Leg, Progress, Walker};
use crate::model::key::Family;
use crate::model::topology::{Interface, Overlay};
use crate::model::traffic::{Blocker, Extent};
use crate::rules::dialect::Hook;
use crate::rules::ir::STATE_UNTRACKED;
use crate::rules::machine::{End, Host, Link, Packet};
use crate::rules::site::is_of;

impl Walker<'_> {
    /// What keeps packets from passing between the node and a neighbour, either way.
    pub fn link_blocker(&self, via: &Via) -> Option<Blocker> {
        let link = self.site.link(via.link)?;
        let overlay = link.overlay.as_ref();
        overlay
            .and_then(|it| self.overlay_blocker(link, it, via.neighbour))
            .or_else(|| self.discovery_blocker(link))
    }

    fn overlay_blocker(
        &self,
        link: &Interface,
        overlay: &Overlay,
        next: IpAddr,
    ) -> Option<Blocker> {
        let mac = overlay.neighbours.get(&next);
        let Some(&peer) = mac.and_then(|mac| overlay.peers.get(mac)) else {
            let entry = if mac.is_some() { "forwarding" } else { "neighbour" };
            let text = format!("{} has no {entry} entry for {next}", link.name);
            return (!overlay.finds_peers)
                .then(|| route_blocker(Extent::Specific, text, Vec::new()));
        };
        let is_in_use = |source| {
            self.site.topology.links.iter().any(|it| it.is_up && it.addresses.contains(&source))
        };
        if let Some(source) = overlay.source.filter(|&it| !is_in_use(it)) {
            let text = format!("{} sends from {source}, which no link that is up has", link.name);
            return Some(route_blocker(Extent::Specific, text, Vec::new()));
        }
        // The other family's traces find what stops its packets.
        if !is_of(self.site.family, peer) {
            return None;
        }
        let blocker = match self.routing.own_route(peer) {
            Hop::Via(via) => {
                let (own, port) =
                    (via.source.map_or(Host::Unknown, Host::Known), Some(overlay.port));
                let outer = Packet::first(self.site.family, libc::IPPROTO_UDP as u8);
                self.exchange(outer, port, own, (Host::Known(peer), via.link))?
            }
            Hop::Blocked(blocker) => blocker,
            Hop::Local | Hop::Unknown => return None,
        };
        let text =
            format!("{} (UDP port {}, which carries {})", blocker.text, overlay.port, link.name);
        Some(Blocker { text, ..blocker })
    }

    fn discovery_blocker(&self, link: &Interface) -> Option<Blocker> {
        if self.site.family != Family::Ipv6 || !link.discovers_neighbours {
            return None;
        }
        let packet = Packet::first(Family::Ipv6, libc::IPPROTO_ICMPV6 as u8);
        let packet = Packet { state: Some(STATE_UNTRACKED), ..packet };
        let blocker = self.exchange(packet, None, Host::Unknown, (Host::Unknown, link.index))?;
        Some(Blocker { text: format!("{} (IPv6 neighbour discovery)", blocker.text), ..blocker })
    }

    /// What stops such packets for `port` on their way from the node to a host on a link, or back.
    fn exchange(
        &self,
        packet: Packet,
        port: Option<u16>,
        own: Host,
        (host, link): (Host, u32),
    ) -> Option<Blocker> {
        let own = End { host: own, port: None, link: Link::None };
        let other = End { host, port: None, link: Link::Known(link) };
        let ways = [(Hook::Output, own, other), (Hook::Prerouting, other, own)];
        ways.into_iter().find_map(|(hook, source, to)| {
            let packet = Packet { source, destination: End { port, ..to }, ..packet };
            self.chains.once(packet, || self.stopper(packet, hook))
        })
    }

    fn stopper(&self, packet: Packet, hook: Hook) -> Option<Blocker> {
        let progress = Progress { leg: Leg::Alone, ..Progress::new(hook, packet.source) };
        let walker = Walker::new(self.routing, self.chains, self.target, self.origin);
        let passage = walker.run_from(Branch::new(packet, progress)).passage();
        Some(Blocker::clone(&passage.cuts().first()?.blocker))
    }
}
