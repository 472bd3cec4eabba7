//! Tells an outage from intent. The verdict is a function of the traces, the baseline and
//! `must_work`, and of nothing that happened before.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::baseline::{Connection, Effect};
use super::proxy_view::ProxyDamage;
use crate::model::HashMap;
use crate::model::key::Family;
use crate::model::obstacle::{Obstacle, Obstacles};
use crate::model::service::{Frontend, WantedFrontends};
use crate::model::traffic::{Blocker, BlockerKind, Cut, Extent, Origin, Passage};
use crate::model::traffic::{ServicesStatus, Traced, Untraceable};

/// The live state, as one round of traces found it.
pub struct Round<'a> {
    pub traces: Vec<&'a Traced>,
    pub untraceable: &'a [Untraceable],
    pub obstacles: &'a Obstacles,
    pub damage: ProxyDamage,
    /// kube-proxy runs and has had time to write, so rules that it lacks are in `untraceable`.
    pub expects_rules: bool,
    /// `namespace/name` of the Services whose blocks are never meant.
    pub must_work: &'a [String],
    /// The API's frontends, for the names that the rules lack, as IPVS does.
    pub wanted: Option<&'a WantedFrontends>,
}

/// One blocker, on the way of one kind of client to one frontend.
pub struct Block<'a> {
    pub traced: &'a Traced,
    pub origin: &'a Origin,
    pub blocker: &'a Arc<Blocker>,
    pub endpoints: &'a [SocketAddr],
}

/// What a round amounts to.
#[derive(Default)]
pub struct Verdict<'a> {
    /// Only its counts are filled in.
    pub status: ServicesStatus,
    /// The blocks that nobody means.
    pub outages: Vec<Block<'a>>,
    /// Those that the operator means.
    pub intended: Vec<Block<'a>>,
    /// What each of the node's obstacles does, by its text.
    pub effects: BTreeMap<Arc<str>, Effect>,
}

/// How one kind of client fares with the cluster IPs, or with the other frontends, of one family.
#[derive(Clone, Copy, Default)]
struct Reach {
    all: usize,
    reached: usize,
    /// Those that it loses to something that picks out no address or port.
    lost_in_general: usize,
}

type Reaches<'a> = HashMap<(Family, &'a Origin, bool), Reach>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Works,
    Unknown,
    Intended,
    Degraded,
    Broken,
}

impl<'a> Round<'a> {
    /// The `namespace/name` of a frontend's Service, where that is known.
    pub fn service_of(&self, traced: &'a Traced) -> Option<&'a str> {
        traced.service.as_deref().or_else(|| Some(&self.wanted?.get(&traced.frontend)?.service))
    }

    /// Whether a frontend is of a Service in `must_work`.
    pub fn must_work(&self, traced: &'a Traced) -> bool {
        self.service_of(traced).is_some_and(|name| self.must_work.iter().any(|it| it == name))
    }

    /// `is_meant` answers for the baseline.
    pub fn judge(&self, is_meant: impl Fn(&Obstacle, &Block<'_>) -> bool) -> Verdict<'a> {
        let mut verdict = Verdict::default();
        for obstacle in self.obstacles.iter() {
            verdict.effect_of(obstacle);
        }
        let reaches = self.reaches();
        for &traced in &self.traces {
            let mut worst = if traced.passages.is_empty() { Grade::Unknown } else { Grade::Works };
            for (origin, passage) in &traced.passages {
                if *passage == Passage::Unknown {
                    worst = worst.max(Grade::Unknown);
                }
                for Cut { blocker, endpoints } in passage.cuts() {
                    let block = Block { traced, origin, blocker, endpoints };
                    let grade = if blocker.is_proxys() {
                        self.grade_proxys(&block)
                    } else {
                        self.grade_foreign(&block, &reaches, &is_meant, &mut verdict)
                    };
                    match grade {
                        Grade::Broken => verdict.outages.push(block),
                        Grade::Intended => verdict.intended.push(block),
                        _ => {}
                    }
                    let is_partial = grade == Grade::Broken && !passage.is_blocked();
                    worst = worst.max(if is_partial { Grade::Degraded } else { grade });
                }
            }
            verdict.count(traced, worst);
        }
        verdict.status.broken += self.untraceable.iter().map(|it| it.frontends).sum::<usize>();
        verdict
    }

    fn reaches(&self) -> Reaches<'a> {
        let mut reaches = Reaches::default();
        for &traced in self.traces.iter().filter(|traced| traced.path.is_none()) {
            for (origin, passage) in &traced.passages {
                let class = (traced.frontend.family, origin, traced.is_cluster_ip);
                let reach = reaches.entry(class).or_default();
                reach.all += 1;
                // Damage to kube-proxy's rules must not change the verdict on a firewall.
                let mut foreign =
                    passage.cuts().iter().filter(|it| !it.blocker.is_proxys()).peekable();
                reach.reached += usize::from(!passage.is_blocked() || foreign.peek().is_none());
                reach.lost_in_general +=
                    usize::from(foreign.any(|it| it.blocker.extent == Extent::General));
            }
        }
        reaches
    }

    /// kube-proxy leaves some clients untranslated on purpose, as with `nodePortAddresses`. It
    /// never does that to all of them, or on a cluster IP, so then its rules are damaged.
    fn grade_proxys(&self, block: &Block<'_>) -> Grade {
        let ProxyDamage { has_drift, is_accepted, is_carried } = self.damage;
        let is_open_to_some = block.traced.passages.iter().any(|(_, it)| *it == Passage::Open);
        let is_lost =
            (has_drift || is_accepted) && (block.traced.is_cluster_ip || !is_open_to_some);
        let is_fault = block.blocker.kind == BlockerKind::ProxyFault || is_lost;
        if is_fault && !is_carried { Grade::Broken } else { Grade::Works }
    }

    fn grade_foreign(
        &self,
        block: &Block<'a>,
        reaches: &Reaches<'a>,
        is_meant: &impl Fn(&Obstacle, &Block<'_>) -> bool,
        verdict: &mut Verdict<'a>,
    ) -> Grade {
        let obstacle = self.obstacles.of(block.blocker, block.traced.frontend.family);
        let effect = verdict.effect_of(&obstacle);
        if self.is_never_meant(block, reaches) || !is_meant(&obstacle, block) {
            effect.is_outage = true;
            return Grade::Broken;
        }
        effect.meant.push(block.connection());
        if block.blocker.extent == Extent::Optional { Grade::Works } else { Grade::Intended }
    }

    /// Whether a block is an outage whatever the baseline says.
    fn is_never_meant(&self, block: &Block<'a>, reaches: &Reaches<'a>) -> bool {
        let Block { traced, origin, blocker, .. } = *block;
        let class = (traced.frontend.family, origin, traced.is_cluster_ip);
        let reach = reaches.get(&class).copied().unwrap_or_default();
        // A tenant can lead a Service of its own into any rule or route, but not half of them all.
        let is_wide =
            blocker.kind == BlockerKind::Setting || 2 * reach.lost_in_general >= reach.all;
        match blocker.extent {
            Extent::Optional => false,
            _ if traced.path.is_some() => false,
            _ if self.must_work(traced) => true,
            Extent::Specific => traced.is_cluster_ip && reach.reached == 0,
            Extent::General if traced.is_cluster_ip => is_wide || reach.reached == 0,
            // Only a firewall rule keeps all outsiders off a node port on purpose.
            Extent::General => {
                let mut outsiders = traced.passages.iter().filter(|(it, _)| it.is_outside());
                is_wide
                    && blocker.kind != BlockerKind::Rule
                    && origin.is_outside()
                    && outsiders.all(|(_, passage)| passage.is_blocked())
            }
        }
    }
}

impl Verdict<'_> {
    fn effect_of(&mut self, obstacle: &Obstacle) -> &mut Effect {
        self.effects.entry(obstacle.text.clone()).or_insert_with(|| Effect {
            obstacle: obstacle.clone(),
            meant: Vec::new(),
            is_outage: false,
        })
    }

    fn count(&mut self, traced: &Traced, grade: Grade) {
        if let Some(path) = traced.path {
            if grade >= Grade::Degraded {
                *self.status.paths_broken.entry(path).or_default() += 1;
            }
            return;
        }
        self.status.traced += 1;
        match grade {
            Grade::Works => {}
            Grade::Unknown => self.status.unknown += 1,
            Grade::Intended => self.status.intended += 1,
            Grade::Degraded => self.status.degraded += 1,
            Grade::Broken => self.status.broken += 1,
        }
    }
}

impl Block<'_> {
    /// Its name in the baseline. A route blocks an endpoint and not a Service, so for a route the
    /// endpoints are part of it.
    pub fn connection(&self) -> Connection {
        let Frontend { family, protocol, address, port } = self.traced.frontend;
        let [high, low] = port.to_be_bytes();
        let mut hash = xxh3_64_with_seed(family.label().as_bytes(), 0);
        hash = xxh3_64_with_seed(&[protocol.number(), high, low], hash);
        hash = address.map_or(hash, |address| hash_address(address, hash));
        let client: &[u8] = match self.origin {
            Origin::Outside(link) | Origin::Nodes(link) => link.as_bytes(),
            // No link has a space in its name.
            Origin::Pod => b" pod",
            Origin::Node => b" node",
            Origin::Loopback => b" loopback",
        };
        hash = xxh3_64_with_seed(client, hash);
        hash = self.traced.path.map_or(hash, |it| xxh3_64_with_seed(it.label().as_bytes(), hash));
        if self.blocker.kind != BlockerKind::Route {
            return hash;
        }
        self.endpoints.iter().fold(hash, |sum, it| sum.wrapping_add(hash_address(it.ip(), hash)))
    }
}

fn hash_address(address: IpAddr, seed: u64) -> u64 {
    match address {
        IpAddr::V4(address) => xxh3_64_with_seed(&address.octets(), seed),
        IpAddr::V6(address) => xxh3_64_with_seed(&address.octets(), seed),
    }
}
