//! The daemon's loop on a fake store. It only moves inputs and actions; the guard decides.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::digest::Digest;
use super::kernel::Words;
use super::promises;
use super::proxy::{Mode, Services};
use super::world::{Commit, World, program};
use crate::config::Settings;
use crate::guard::node::comparison::Comparison;
use crate::guard::node::mismatches::MismatchTracker;
use crate::guard::node::path_cache::PathCache;
use crate::guard::node::resync::{ProxyFacts, ResyncCause, ResyncMethod, ResyncPolicy};
use crate::guard::{Action, DriftReport, Guard, Input, Policy, Saved, Suspension};
use crate::model::decoder::RuleDecoder;
use crate::model::object::changes;
use crate::model::owner::{Owner, Presence};
use crate::model::reason::Reason;
use crate::model::service::{DesiredState, Frontend, ServicePaths};
use crate::model::update::{ApplyError, Plan, Source, Span, Update, Writer};

const RESYNC_INTERVAL: Duration = Duration::from_secs(120);

pub struct Watcher {
    pub guard: Guard,
    policy: Policy,
    generation: u32,
    updates: VecDeque<Update>,
    planned: Option<(Plan, u32)>,
    saved: (Saved, u32),
    desired: Option<DesiredState>,
    pub mismatches: MismatchTracker,
    paths: Vec<PathCache>,
    resync: ResyncPolicy,
    pub reports: Vec<DriftReport>,
    pub decisions: Vec<Reason>,
    pub fights: Vec<String>,
    /// Requests for a resync by the guard, and those that have come through the policy.
    pub requests: usize,
    pub resyncs: usize,
    pub reverts: usize,
    /// Someone else's write was read without its writer, or kube-proxy's was.
    pub was_blind: bool,
    /// The pods that the API has confirmed at some time, by Service.
    pub confirmed: BTreeSet<(u16, SocketAddr)>,
    /// What the API has wanted, each time that it was asked.
    pub views: Vec<Services>,
    /// It has seen the running script's flush and its writer.
    pub knows_script: bool,
    /// What the standby says when it is asked whether it carries the loss.
    pub standby_carries: bool,
    /// Kept only where it is asked for, as it takes time.
    pub digest: Option<Digest>,
}

fn policy(settings: &Settings, has_api: bool) -> Policy {
    static BUILT_IN: LazyLock<Arc<[Owner]>> =
        LazyLock::new(|| Settings::default().all_owners().into());
    let owners =
        if settings.owners.is_empty() { BUILT_IN.clone() } else { settings.all_owners().into() };
    Policy { owners, stand_down_after: settings.stand_down_after, has_api }
}

fn endpoints(paths: &ServicePaths) -> Vec<(&Frontend, &BTreeSet<SocketAddr>)> {
    paths.iter().map(|(frontend, path)| (frontend, &path.endpoints)).collect()
}

impl Watcher {
    pub fn start(world: &mut World, settings: &Settings, has_api: bool) -> Self {
        let policy = policy(settings, has_api);
        let mut watcher = Self {
            guard: Guard::new(&Words, policy.clone(), world.now),
            policy,
            generation: 0,
            updates: VecDeque::new(),
            planned: None,
            saved: Default::default(),
            desired: None,
            mismatches: MismatchTracker::default(),
            resync: ResyncPolicy::new(RESYNC_INTERVAL, 0.0),
            paths: Vec::new(),
            reports: Vec::new(),
            decisions: Vec::new(),
            fights: Vec::new(),
            requests: 0,
            resyncs: 0,
            reverts: 0,
            was_blind: false,
            confirmed: BTreeSet::new(),
            views: Vec::new(),
            knows_script: false,
            standby_carries: false,
            digest: None,
        };
        watcher.reread(world);
        watcher.save();
        watcher.was_blind = false;
        watcher
    }

    pub fn has_api(&self) -> bool {
        self.policy.has_api
    }

    /// Returns whether a writer that the guard waited for turned out to be idle.
    pub fn tell(&mut self, input: Input<'_>, world: &World) -> bool {
        let mut is_released = false;
        let actions = self.guard.handle(input, world.now);
        if let Some(digest) = &mut self.digest {
            digest.add(&actions, &self.guard, world.now);
        }
        for action in actions {
            match action {
                Action::Apply(plan) => self.planned = Some((plan, self.generation)),
                Action::WatchWriter(writer) => {
                    let is_script = world.script.is_some() && writer.writer.name() == "firewall";
                    if !is_script || writer.is_tool_only {
                        self.tell(Input::WriterIdle(&writer.writer), world);
                        is_released = true;
                    }
                }
                Action::Report(report) => {
                    self.mismatches.note_damage(report.since, world.now);
                    self.resync.note_damage();
                    self.reports.push(report);
                }
                Action::Fight { writer, .. } => self.fights.push(writer),
                Action::Resync(reason) => {
                    self.requests += 1;
                    self.resync.note_doubt(reason, world.now);
                }
                Action::Decided(decision) => self.decisions.push(decision.reason),
                Action::FindOwners => {}
                Action::Confirm | Action::Synced(_) | Action::Warn(_) => {}
            }
        }
        is_released
    }

    fn observe(&mut self, update: Update, world: &World) {
        self.was_blind |= matches!(update.writer, Writer::Unknown(_));
        self.tell(Input::Presence(&vec![world.proxy; self.policy.owners.len()]), world);
        self.tell(Input::Update(update), world);
        self.knows_script &= self.guard.has_drift();
    }

    /// Reads everything, as after lost events.
    pub fn reread(&mut self, world: &mut World) {
        while let Some(update) = self.updates.pop_front() {
            self.observe(update, world);
        }
        world.commits.clear();
        let is_one = world.mode != Mode::Legacy && world.kernel.generation - self.generation <= 1;
        let span = if is_one { Span::One } else { Span::Many };
        let changes = changes(self.guard.live(), &world.kernel.rules);
        (self.generation, self.planned) = (world.kernel.generation, None);
        let update = Update::unexplained(Writer::Unknown(None), world.now);
        self.observe(Update { changes, span, ..update }, world);
        self.tell(Input::InitialReadDone, world);
    }

    pub fn save(&mut self) {
        self.saved = (self.guard.save(), self.generation);
    }

    /// Comes back from `kill -9` with whatever it last saved.
    pub fn restart(&mut self, world: &mut World) {
        self.guard = Guard::new(&Words, self.policy.clone(), world.now);
        (self.desired, self.mismatches, self.updates) = Default::default();
        self.resync = ResyncPolicy::new(RESYNC_INTERVAL, 0.0);
        (self.generation, self.knows_script) = (self.saved.1, false);
        self.tell(Input::Restore(self.saved.0.clone(), world.now), world);
        self.reread(world);
    }

    pub fn reload(&mut self, settings: &Settings, world: &World) {
        self.policy = policy(settings, self.policy.has_api);
        self.planned = None;
        self.tell(Input::Reconfigure(self.policy.clone()), world);
        self.tell(Input::InitialReadDone, world);
    }

    pub fn pause(&mut self, is_paused: bool, world: &World) {
        self.planned = None;
        self.tell(Input::Suspension(is_paused.then_some(Suspension::Paused)), world);
    }

    /// Takes in one update, if any waits.
    pub fn read_one(&mut self, world: &mut World) -> bool {
        if self.updates.is_empty() {
            self.fetch(world);
        }
        let Some(update) = self.updates.pop_front() else { return false };
        self.knows_script |= world.script.is_some() && update.writer == program("firewall");
        self.observe(update, world);
        true
    }

    /// nf_tables tells of each commit. A read of legacy iptables finds all since the last one.
    fn fetch(&mut self, world: &mut World) {
        let Some(Commit { changes: first, writer, at }) = world.commits.pop_front() else { return };
        let is_named = world.names_writers || writer == Writer::Nfmend;
        let named = if is_named { writer.clone() } else { Writer::Unknown(None) };
        let update = Update {
            changes: first,
            writer: named,
            span: Span::One,
            source: Source::Event,
            since: at,
        };
        if world.mode != Mode::Legacy || writer == Writer::Nfmend || world.commits.is_empty() {
            self.generation += u32::from(!update.changes.is_empty());
            self.updates.extend((!update.changes.is_empty()).then_some(update));
            return self.fetch_if_empty(world);
        }
        let mut update = Update { changes: Vec::new(), ..update };
        if !is_named || world.commits.iter().any(|commit| commit.writer != writer) {
            (update.writer, update.span) = (Writer::Unknown(None), Span::Many);
        }
        world.commits.clear();
        self.generation = world.kernel.generation;
        let all = changes(self.guard.live(), &world.kernel.rules);
        for scope in all.iter().map(|(key, _)| &key.scope).collect::<BTreeSet<_>>() {
            let changes = all.iter().filter(|(key, _)| key.scope == *scope).cloned().collect();
            self.updates.push_back(Update { changes, ..update.clone() });
        }
    }

    fn fetch_if_empty(&mut self, world: &mut World) {
        if self.updates.is_empty() {
            self.fetch(world);
        }
    }

    pub fn ask_api(&mut self, world: &World) {
        if self.policy.has_api {
            let desired = world.desired();
            for (frontend, wanted) in desired.frontends.iter() {
                self.confirmed.extend(wanted.allowed.iter().map(|&pod| (frontend.port, pod)));
            }
            self.views.push(world.services.clone());
            self.desired = Some(desired);
        }
    }

    /// Compares the rules with the API, as the loop's worker does.
    pub fn examine(&mut self, world: &World) {
        let Some(desired) = self.desired.as_ref().filter(|_| world.proxy != Presence::Gone) else {
            return;
        };
        let comparison = Comparison {
            stores: vec![self.guard.snapshot()],
            desired: desired.clone(),
            is_service: |_| true,
            first_seen: self.mismatches.first_seen(),
            taken: world.now,
        };
        let findings = comparison.run(&mut self.paths);
        let walked = Words.paths(&comparison.stores[0].rules);
        assert_eq!(endpoints(self.paths[0].paths()), endpoints(&walked), "the cache is behind");
        self.mismatches.record(&findings, Duration::from_secs(15));
        for input in findings.inputs_for(0) {
            let earlier = self.decisions.len();
            self.planned = None;
            self.tell(input, world);
            let is_reverted = self.decisions[earlier..].contains(&Reason::ContradictedByApi);
            self.reverts += usize::from(is_reverted && self.guard.has_drift());
        }
    }

    /// Returns whether there is a plan.
    pub fn plan(&mut self, world: &World) -> bool {
        self.planned = None;
        if !self.updates.is_empty() {
            return false;
        }
        let (desired, standby_load) = (self.desired.clone(), Some(Duration::from_micros(100)));
        let carries = self.standby_carries;
        let is_carried = &|_: &[_], _: &_, _: &_| carries;
        while self
            .tell(Input::CaughtUp { desired: desired.as_ref(), standby_load, is_carried }, world)
        {
        }
        if world.commits.is_empty() {
            promises::check_standby(self, world);
        }
        self.planned.is_some()
    }

    pub fn apply(&mut self, world: &mut World) {
        let Some((plan, generation)) = self.planned.take() else { return };
        let answer = if generation == world.kernel.generation && self.updates.is_empty() {
            world.commits.clear();
            let applied = world.commit(Writer::Nfmend, |kernel| kernel.apply(&plan));
            let blame = |key| ApplyError::Objects { keys: vec![key], reason: "in use".into() };
            applied.map(drop).map_err(blame)
        } else {
            Err(ApplyError::Conflict)
        };
        if answer.is_ok() {
            promises::check_repair(&plan, self, world);
        }
        self.tell(Input::Applied { plan: &plan, answer: &answer, sent: world.now }, world);
    }

    /// Reads and repairs until there is nothing left to do at this moment.
    pub fn work(&mut self, world: &mut World) {
        self.tell(Input::Presence(&vec![world.proxy; self.policy.owners.len()]), world);
        for _ in 0..30 {
            while self.read_one(world) {}
            if !self.plan(world) {
                break;
            }
            self.apply(world);
        }
        self.tell(Input::Tick, world);
        let damage = self.guard.needs_resync(world.now).then(|| ResyncCause {
            reason: "nothing to replay".into(),
            damaged_at: self.guard.proxy_damaged_at(),
        });
        let causes = damage.into_iter().chain(self.mismatches.resync_cause());
        self.resync.tick(causes.collect(), world.now);
        let facts = ProxyFacts {
            first_sync: self.guard.proxy_first_write(),
            method: ResyncMethod::Canary,
            running_since: match world.proxy {
                Presence::Running { since } => Some(since),
                Presence::Gone => None,
            },
            tools_since: Vec::new(),
            is_held: !self.guard.guards_services(world.now),
            is_dark: false,
        };
        self.resyncs += usize::from(self.resync.take_due(&facts, world.now).is_some());
    }

    /// Like `work`, but also waits out an unnamed writer's quiet time.
    pub fn settle(&mut self, world: &mut World) {
        self.work(world);
        if self.guard.is_waiting(world.now) {
            world.now += Duration::from_millis(200);
            self.work(world);
        }
    }
}
