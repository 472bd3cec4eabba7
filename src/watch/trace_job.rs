//! One round of the tracer, on its own thread: read what the stores do not hold, trace, and judge.

use std::collections::BTreeMap;
use std::io;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::authors::{Authors, Write};
use crate::guard::node::impact::{Impact, Judgement};
use crate::guard::node::proxy_view::ProxyDamage;
use crate::guard::node::verdict::Round;
use crate::kernel::nftables;
use crate::kernel::polled::pace::Pace;
use crate::kernel::route::topology::{self, TopologyEvents};
use crate::model::key::Key;
use crate::model::object::{Difference, Ruleset, Version};
use crate::model::owner::Owner;
use crate::model::service::{Frontend, WantedFrontends};
use crate::model::status::Unguarded;
use crate::model::traffic::{Blocker, BlockerKind, ClientKind};
use crate::rules::connection::{Listed, PodRoutes, Tracer, list_frontends};
use crate::rules::inventory::Inventory;
use crate::rules::unguarded::discover;

/// What the guards know that bears on the judgement.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Circumstances {
    pub damage: ProxyDamage,
    /// kube-proxy runs, and has had time to write.
    pub expects_rules: bool,
    pub clients: Vec<ClientKind>,
    pub must_work: Vec<String>,
    /// The API can name the Services that the rules do not.
    pub has_api_view: bool,
    pub owners: Arc<[Owner]>,
}

pub struct Job {
    /// Each store's live objects, where they have changed since the last job.
    pub stores: Vec<Option<Ruleset>>,
    /// kube-proxy's lists of frontends, as they should be.
    pub lists: Ruleset,
    pub wanted: Option<Arc<WantedFrontends>>,
    pub writes: Vec<Write>,
    pub has_untracked_writes: bool,
    pub accepts_blocks: bool,
    /// No event about the topology was waiting at this time.
    pub quiet_at: Instant,
    pub circumstances: Circumstances,
    /// What is guarded, and those who ask what is not.
    pub discovery: Option<(Ruleset, Vec<oneshot::Sender<Vec<Unguarded>>>)>,
}

pub struct Done {
    pub judgement: io::Result<Judgement>,
    /// The judgement's faults, in the versions that were traced.
    pub faults: Vec<(Key, Version)>,
    pub cost: Duration,
    /// The tables that no store follows, if they were read again.
    pub untracked: Option<Ruleset>,
    /// The routes that have led to pods, if the topology was read again.
    pub pod_routes: Option<PodRoutes>,
}

/// The tracer's thread's state.
pub struct TraceState {
    events: TopologyEvents,
    tracer: Tracer,
    inventory: Inventory,
    impact: Impact,
    authors: Authors,
    lists: Ruleset,
    frontends: BTreeMap<Frontend, Listed>,
    has_new_pod_routes: bool,
    is_topology_current: bool,
    is_untracked_current: bool,
}

impl TraceState {
    pub fn new(events: TopologyEvents, impact: Impact, pod_routes: PodRoutes) -> Self {
        let (authors, lists, frontends) = Default::default();
        Self {
            events,
            tracer: Tracer::new(pod_routes),
            has_new_pod_routes: false,
            inventory: Inventory::default(),
            impact,
            authors,
            lists,
            frontends,
            is_topology_current: false,
            is_untracked_current: false,
        }
    }

    pub fn run(&mut self, mut job: Job) -> Done {
        let reading = Pace::start();
        let (discovery, index) = (job.discovery.take(), job.stores.len());
        self.is_untracked_current &= !job.has_untracked_writes;
        let reads_untracked = !self.is_untracked_current;
        if job.accepts_blocks {
            self.impact.accept_blocks();
            self.tracer.accept_lost_routes();
            self.has_new_pod_routes = true;
        }
        let judgement = self.trace(job);
        let untracked = self.tracer.stores().get(index).filter(|_| reads_untracked).cloned();
        if let Some((protected, answers)) = discovery {
            let author = |key: &Key, rule: Option<u64>| {
                let writer = rule
                    .map_or_else(|| self.authors.of_object(key), |hash| self.authors.of_rule(hash));
                writer.map(|writer| writer.name().to_owned())
            };
            let found = discover(self.tracer.stores(), &protected, &author);
            answers.into_iter().for_each(|answer| drop(answer.send(found.clone())));
        }
        let faults = judgement.iter().flat_map(|it| &it.faults);
        let faults = faults.map(|key| (key.clone(), self.tracer.version(key))).collect();
        let pod_routes =
            take(&mut self.has_new_pod_routes).then(|| self.tracer.pod_routes().clone());
        Done { judgement, faults, cost: reading.cost(), untracked, pod_routes }
    }

    fn trace(&mut self, job: Job) -> io::Result<Judgement> {
        let Job { stores, lists, wanted, writes, circumstances, .. } = job;
        let untracked = stores.len();
        for (index, rules) in stores.into_iter().enumerate() {
            rules.into_iter().for_each(|rules| self.tracer.set_store(index, rules));
        }
        self.authors.learn(&writes);
        self.is_topology_current &= !self.events.drain(job.quiet_at)?;
        if !self.is_untracked_current {
            let earlier = self.tracer.stores().get(untracked).cloned().unwrap_or_default();
            self.tracer
                .set_store(untracked, nftables::read_untracked(&circumstances.owners, &earlier)?);
            self.is_untracked_current = true;
        }
        if !self.is_topology_current || topology::settings() != self.tracer.topology().settings {
            self.tracer.set_topology(self.events.read()?);
            self.inventory.set_topology(self.tracer.topology());
            (self.is_topology_current, self.has_new_pod_routes) = (true, true);
        }
        if lists.differences(&self.lists).any(|it| !is_only_reordered(&it)) {
            self.frontends = list_frontends(&lists);
        }
        self.lists = lists;
        if let Some(wanted) = &wanted {
            self.tracer.set_wanted(wanted);
        }
        self.tracer.set_clients(&circumstances.clients);
        let traced = self.tracer.trace(&self.frontends, &topology::router()?);
        tracing::debug!(
            traced,
            frontends = self.frontends.len(),
            "traced the frontends whose way has changed"
        );

        let mut lost = self.tracer.untraceable(&self.frontends, circumstances.expects_rules);
        lost.retain(|_| !circumstances.clients.is_empty());
        let blame = |blocker: &Blocker| match blocker.kind {
            BlockerKind::Route => self.events.route_writer(&blocker.keys),
            BlockerKind::Setting => self.events.setting_writer(),
            _ => self.authors.blame(blocker, &writes),
        };
        let round = Round {
            traces: self.tracer.traces().collect(),
            untraceable: &lost,
            obstacles: &self.inventory.obstacles(self.tracer.common()),
            damage: circumstances.damage,
            expects_rules: circumstances.expects_rules,
            must_work: &circumstances.must_work,
            wanted: wanted.as_deref(),
        };
        Ok(self.impact.judge(&round, blame, Instant::now()))
    }
}

fn is_only_reordered(list: &Difference<'_>) -> bool {
    list.old.zip(list.new).is_some_and(|(old, new)| old.same_unordered(new))
}
