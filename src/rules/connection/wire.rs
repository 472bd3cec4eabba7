//! What a link needs besides a route: an overlay's entries and outer packets, and IPv6 neighbour
//! discovery.

use std::net::{IpAddr, Ipv4Addr};

use super::routing::{Hop, Via, route_blocker};
use super::walk::{Branch, Leg, Progress, Walker};
use crate::model::key::Family;
use crate::model::topology::{Interface, Overlay};
use crate::model::traffic::{Blocker, Extent, Passage};
use crate::rules::dialect::Hook;
use crate::rules::ir::STATE_UNTRACKED;
use crate::rules::machine::{End, Host, Link, Packet};
use crate::rules::site::is_of;

impl Walker<'_> {
    /// Checks that packets pass between the node and a neighbour, either way. The result says
    /// whether that is sure.
    pub fn check_link(&self, via: &Via) -> Result<bool, Blocker> {
        let Some(link) = self.site.link(via.link) else { return Ok(true) };
        let overlay = link.overlay.as_ref();
        let is_sure = overlay.map_or(Ok(true), |it| self.check_overlay(link, it, via.neighbour))?;
        self.discovery_blocker(link).map_or(Ok(is_sure), Err)
    }

    fn check_overlay(
        &self,
        link: &Interface,
        overlay: &Overlay,
        next: IpAddr,
    ) -> Result<bool, Blocker> {
        let mac = overlay.neighbours.get(&next);
        let Some(&peer) = mac.and_then(|mac| overlay.peers.get(mac)) else {
            let entry = if mac.is_some() { "forwarding" } else { "neighbour" };
            let text = format!("{} has no {entry} entry for {next}", link.name);
            let blocker = route_blocker(Extent::Specific, text, Vec::new());
            return if overlay.finds_peers { Ok(true) } else { Err(blocker) };
        };
        let is_in_use = |source| {
            self.site.topology.links.iter().any(|it| it.is_up && it.addresses.contains(&source))
        };
        if let Some(source) = overlay.source.filter(|&it| !is_in_use(it)) {
            let text = format!("{} sends from {source}, which no link that is up has", link.name);
            return Err(route_blocker(Extent::Specific, text, Vec::new()));
        }
        // The other family's traces find what stops its packets.
        if !is_of(self.site.family, peer) {
            return Ok(true);
        }
        let passes = match self.routing.own_route(peer) {
            Hop::Via(via) => {
                let (own, port) =
                    (via.source.map_or(Host::Unknown, Host::Known), Some(overlay.port));
                let outer = Packet::first(self.site.family, libc::IPPROTO_UDP as u8);
                self.exchange(outer, port, own, (Host::Known(peer), via.link))
            }
            Hop::Blocked(blocker) => Err(blocker),
            Hop::Local | Hop::Unknown => Ok(false),
        };
        passes.map_err(|blocker| {
            let text = format!(
                "{} (UDP port {}, which carries {})",
                blocker.text, overlay.port, link.name
            );
            Blocker { text, ..blocker }
        })
    }

    /// A firewall accepts these packets by their ICMPv6 type, which is not followed. So only a sure
    /// block counts.
    fn discovery_blocker(&self, link: &Interface) -> Option<Blocker> {
        if self.site.family != Family::Ipv6 || !link.discovers_neighbours {
            return None;
        }
        let packet = Packet::first(Family::Ipv6, libc::IPPROTO_ICMPV6 as u8);
        let packet = Packet { state: Some(STATE_UNTRACKED), ..packet };
        let blocker =
            self.exchange(packet, None, Host::Unknown, (Host::Unknown, link.index)).err()?;
        Some(Blocker { text: format!("{} (IPv6 neighbour discovery)", blocker.text), ..blocker })
    }

    /// Whether such packets for `port` surely get from the node to a host on a link, and back.
    fn exchange(
        &self,
        packet: Packet,
        port: Option<u16>,
        own: Host,
        (host, link): (Host, u32),
    ) -> Result<bool, Blocker> {
        let own = End { host: own, port: None, link: Link::None };
        let other = End { host, port: None, link: Link::Known(link) };
        let mut is_sure = true;
        for (hook, source, to) in [(Hook::Output, own, other), (Hook::Prerouting, other, own)] {
            let packet = Packet { source, destination: End { port, ..to }, ..packet };
            let passage = self.chains.once(packet, || self.trace_alone(packet, hook));
            if let Some(cut) = passage.cuts().first() {
                return Err(Blocker::clone(&cut.blocker));
            }
            is_sure &= passage == Passage::Open;
        }
        Ok(is_sure)
    }

    fn trace_alone(&self, packet: Packet, hook: Hook) -> Passage {
        // Branches are summed up by their endpoint, so any will do.
        let endpoint = Some((Ipv4Addr::UNSPECIFIED, 0).into());
        let progress = Progress { leg: Leg::Alone, endpoint, ..Progress::new(hook, packet.source) };
        let walker = Walker::new(self.routing, self.chains, self.target, self.origin);
        walker.run_from(Branch::new(packet, progress)).passage()
    }
}
