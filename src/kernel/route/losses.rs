//! What a sweep has taken from restore-only owners, and whether it should still return. No I/O.
//!
//! An owner cannot delete what is already missing. So the end of a pod or a node shows only in
//! what stood beside its route: its link, its neighbour or FDB entry, or its ip rule.

use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::claims::{Claims, full_key};
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Object, Version, items_of};
use crate::model::update::Process;
use crate::model::{HashMap, HashSet};
use crate::wire::path;
use crate::wire::route::{self, Link};

const MAX_LOSSES: usize = 1 << 16;
/// A program that sweeps this soon after each repair, this often, means it.
const REACTION_TIME: Duration = Duration::from_millis(500);
const MAX_REACTIONS: u32 = 3;
const YIELD_TIME: Duration = Duration::from_secs(60);

/// What one lost object depended on.
pub struct Loss {
    links: Vec<Link>,
    peers: Vec<Peer>,
}

/// An entry that is there for one node or pod.
#[derive(PartialEq, Eq, Hash)]
pub enum Peer {
    /// Or an FDB entry, by its full key.
    Neighbour(Key),
    IpRule {
        to: IpNet,
        table: u32,
    },
}

impl Peer {
    /// Those that a change has deleted.
    pub fn deleted(key: &Key, old: &Version, new: &Version) -> Vec<Self> {
        let kept = Self::all_in(key, new);
        Vec::from_iter(Self::all_in(key, old).into_iter().filter(|peer| !kept.contains(peer)))
    }

    fn all_in(key: &Key, version: &Version) -> HashSet<Self> {
        let peers = items_of(version.as_ref()).iter().filter_map(|item| match key.kind {
            Kind::IpRule => Self::ip_rule(key.scope.family, &item.body),
            Kind::Neighbour => Some(Self::Neighbour(full_key(key))),
            _ => None,
        });
        peers.collect()
    }

    /// From the rule's body, or from that of the route which it leads to.
    fn ip_rule(family: Family, body: &[u8]) -> Option<Self> {
        Some(Self::IpRule { to: path::destination(family, body)?, table: path::table(body)? })
    }
}

impl Loss {
    pub fn of(key: &Key, object: &Object, links: &[Link]) -> Self {
        let family = key.scope.family;
        let peers = match (key.kind, &object.items[..]) {
            (Kind::Neighbour, [it]) => [path::tunnel_peer(&it.body).map(Peer::Neighbour), None],
            (Kind::Route, [it]) => {
                let gateway = path::gateway(family, &it.body).map(Peer::Neighbour);
                [gateway, Peer::ip_rule(family, &it.body)]
            }
            _ => [None, None],
        };
        let names = object.items.iter().flat_map(|item| route::link_names(&item.body));
        let links = names.filter_map(|name| links.iter().find(|link| link.name == name));
        Self { links: links.cloned().collect(), peers: peers.into_iter().flatten().collect() }
    }

    /// Whoever makes a link anew writes its routes anew. Only an owner's tunnel or bridge is waited
    /// for while it does not exist; a pod's link, or a detached interface, is gone for good.
    pub fn has_lost_its_link(&self, links: &[Link], claims: &Claims) -> bool {
        self.links.iter().any(|old| match links.iter().find(|link| link.name == old.name) {
            Some(link) => link.index != old.index,
            None => old.is_veth || !claims.is_owners_link(&old.name),
        })
    }
}

/// The swept objects that are not back yet.
#[derive(Default)]
pub struct Losses {
    lost: HashMap<Key, Loss>,
    restored_at: Option<Instant>,
    /// The program that swept last, and how often in a row it has answered a repair that way.
    rival: Option<(Process, u32)>,
}

impl Losses {
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.lost.keys()
    }

    /// An object that is already lost keeps what it depended on then.
    pub fn insert(&mut self, key: &Key, loss: Loss) {
        if self.lost.len() < MAX_LOSSES {
            self.lost.entry(key.clone()).or_insert(loss);
        }
    }

    pub fn remove(&mut self, key: &Key) {
        self.lost.remove(key);
    }

    /// Takes out what must not return, given the peers that someone has just `deleted`.
    pub fn take_obsolete(
        &mut self,
        mut deleted: HashSet<Peer>,
        links: &[Link],
        claims: &Claims,
    ) -> Vec<Key> {
        let mut obsolete = Vec::new();
        // A route depends on a neighbour, and that on an FDB entry.
        for _ in 0..2 {
            let taken = self.lost.extract_if(|_, loss| {
                loss.has_lost_its_link(links, claims)
                    || loss.peers.iter().any(|peer| deleted.contains(peer))
            });
            obsolete.extend(taken.map(|(key, _)| key));
            deleted = obsolete.iter().map(|key| Peer::Neighbour(full_key(key))).collect();
        }
        obsolete
    }

    pub fn note_restored(&mut self, key: &Key, now: Instant) {
        self.remove(key);
        self.restored_at = Some(now);
    }

    /// Notes that a program began to sweep at `since`.
    pub fn note_sweep(&mut self, program: &Process, since: Instant) {
        let is_reaction = self.restored_at.is_some_and(|at| since < at + REACTION_TIME);
        let earlier =
            self.rival.take().filter(|(rival, _)| is_reaction && rival.pid == program.pid);
        self.rival = Some((program.clone(), earlier.map_or(0, |(_, count)| count + 1)));
    }

    /// The program to which a lost object is left for now, since it removes each copy at once.
    pub fn rival_for(&self, key: &Key, now: Instant) -> Option<&Process> {
        let (rival, reactions) = self.rival.as_ref()?;
        let is_recent = self.restored_at.is_some_and(|at| now < at + YIELD_TIME);
        (*reactions >= MAX_REACTIONS && is_recent && self.lost.contains_key(key)).then_some(rival)
    }
}
