//! A node in which every step is taken by hand, and every repair is checked as it lands.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::kernel::{Kernel, Words, endpoint, frontend, texts};
use super::proxy::{Mode, Services, Sync, Write};
use crate::config::{Settings, builtin};
use crate::guard::{Action, Brake, Guard, Policy, Saved, Verdict};
use crate::model::key::Key;
use crate::model::object::changes;
use crate::model::owner::Presence;
use crate::model::service::{Wanted, Wants};
use crate::model::update::{Culprit, Plan, Process, Refusal, Source, Span, Update, Writer};

#[derive(Clone)]
pub struct World {
    pub mode: Mode,
    pub kernel: Kernel,
    /// What the kernel would hold if only kube-proxy had ever written.
    pub meant: Kernel,
    /// What the API wants.
    pub services: Services,
    pub sync: Option<(Arc<Sync>, Vec<Write>)>,
    pub synced: Option<Services>,
    pub names_writers: bool,
    pub now: Instant,
    events: VecDeque<Update>,
}

pub struct Watcher {
    pub guard: Guard,
    policy: Policy,
    generation: u32,
    planned: Option<(Plan, u32)>,
    saved: (Saved, u32),
    running_since: Instant,
    pub verdicts: Vec<Verdict>,
    pub fights: Vec<String>,
    pub resyncs: usize,
    /// It has taken the API's word, which may be ahead of kube-proxy.
    pub has_vetted: bool,
}

pub fn program(name: &str) -> Writer {
    let program = Process { name: name.into(), ..Process::default() };
    Writer::Known(Box::new(Culprit { program, ..Culprit::default() }))
}

impl World {
    pub fn new(mode: Mode, services: Services) -> Self {
        let (kernel, meant, events) = Default::default();
        let mut world = Self {
            mode,
            kernel,
            meant,
            services,
            sync: None,
            synced: None,
            names_writers: true,
            now: Instant::now(),
            events,
        };
        world.sync_now();
        world
    }

    pub fn commit(
        &mut self,
        writer: Writer,
        write: impl FnOnce(&mut Kernel) -> Result<(), Key>,
    ) -> Result<(), Key> {
        let changes = self.kernel.commit(write)?;
        self.now += Duration::from_millis(1);
        let writer = if self.names_writers || writer == Writer::Nfmend {
            writer
        } else {
            Writer::Unknown(None)
        };
        if !changes.is_empty() {
            self.events.push_back(Update {
                changes,
                writer,
                span: Span::One,
                source: Source::Event,
                since: self.now,
            });
        }
        Ok(())
    }

    /// The kernel may refuse it, as it may refuse any script's.
    pub fn tamper(&mut self, write: impl FnOnce(&mut Kernel)) {
        let _ = self.commit(program("script"), |kernel| {
            write(kernel);
            Ok(())
        });
    }

    /// kube-proxy's next commit.
    pub fn proxy_step(&mut self) {
        let (sync, mut writes) = self.sync.take().unwrap_or_else(|| {
            let sync = Sync { services: self.services.clone(), earlier: self.synced.take() };
            let writes = sync.writes(self.mode);
            (Arc::new(sync), writes)
        });
        let write = writes.pop().unwrap();
        if self.commit(program("kube-proxy"), |kernel| sync.write(&write, kernel)).is_err() {
            return;
        }
        match write {
            Write::Jump(index) if !Sync::lacks_jump(&self.meant, index) => {}
            _ => sync.write(&write, &mut self.meant).unwrap(),
        }
        match write {
            Write::Ensure(index) if Sync::lacks_jump(&self.kernel, index) => {
                writes.push(Write::Jump(index))
            }
            _ => {}
        }
        if writes.is_empty() {
            self.synced = Some(sync.services.clone());
        } else {
            self.sync = Some((sync, writes));
        }
    }

    /// Lets kube-proxy catch up with the API, if it can.
    pub fn sync_now(&mut self) {
        for _ in 0..30 {
            if self.sync.is_some() || self.synced.as_ref() != Some(&self.services) {
                self.proxy_step();
            }
        }
    }

    pub fn wants(&self) -> Wants {
        let wanted = |(&service, pods): (&u8, &std::collections::BTreeSet<u8>)| {
            let selected: std::collections::BTreeSet<_> =
                pods.iter().map(|&pod| endpoint(pod)).collect();
            (
                frontend(service),
                Wanted {
                    service: service.to_string(),
                    allowed: selected.clone(),
                    selected,
                    changed_at: self.now,
                },
            )
        };
        Wants { as_of: self.now, frontends: Arc::new(self.services.iter().map(wanted).collect()) }
    }
}

impl Watcher {
    pub fn start(world: &mut World, settings: &Settings) -> Self {
        let policy = Policy {
            owners: builtin::owners(settings).into(),
            stand_down_after: settings.stand_down_after,
            has_api: false,
        };
        let guard = Guard::new(&Words, policy.clone(), world.now);
        let (saved, verdicts, fights) = Default::default();
        let mut watcher = Self {
            guard,
            policy,
            generation: 0,
            planned: None,
            saved,
            running_since: world.now,
            verdicts,
            fights,
            resyncs: 0,
            has_vetted: false,
        };
        watcher.reread(world);
        watcher.save();
        watcher
    }

    pub fn reread(&mut self, world: &mut World) {
        world.events.clear();
        let span =
            if world.kernel.generation - self.generation > 1 { Span::Many } else { Span::One };
        let changes = changes(self.guard.live(), &world.kernel.rules);
        (self.generation, self.planned) = (world.kernel.generation, None);
        self.guard.set_presence(&[Presence::Running { since: self.running_since }; 2], world.now);
        self.guard.observe(
            Update { changes, span, ..Update::unexplained(Writer::Unknown(None), world.now) },
            world.now,
        );
        self.guard.surveyed();
    }

    pub fn save(&mut self) {
        self.saved = (self.guard.save(), self.generation);
    }

    /// Comes back from `kill -9` with whatever it last saved.
    pub fn restart(&mut self, world: &mut World) {
        self.guard = Guard::new(&Words, self.policy.clone(), world.now);
        self.guard.restore(self.saved.0.clone(), world.now, world.now);
        self.generation = self.saved.1;
        self.reread(world);
    }

    pub fn read_one(&mut self, world: &mut World) -> bool {
        let Some(update) = world.events.pop_front() else { return false };
        self.generation += 1;
        self.guard.observe(update, world.now);
        true
    }

    pub fn vet(&mut self, world: &World) {
        self.guard.vet(&world.wants(), world.now);
        self.has_vetted = true;
    }

    pub fn plan(&mut self, world: &World) -> bool {
        let plan = self.guard.plan(world.now);
        self.planned = (!plan.is_empty()).then_some((plan, self.generation));
        self.planned.is_some()
    }

    pub fn apply(&mut self, world: &mut World) {
        let Some((plan, generation)) = self.planned.take() else { return };
        let answer = if generation == world.kernel.generation {
            let applied = world.commit(Writer::Nfmend, |kernel| kernel.apply(&plan));
            applied.map_err(|key| Refusal::Objects { keys: vec![key], reason: "in use".into() })
        } else {
            Err(Refusal::Raced)
        };
        if answer.is_ok() {
            self.judge(&plan, world);
        }
        self.guard.applied(&plan, &answer, world.now, world.now);
    }

    /// The promises, for one repair. Rules that start with `x` are other people's.
    fn judge(&self, plan: &Plan, world: &World) {
        for edit in plan {
            let key = &edit.key;
            let [before, after, meant] =
                [edit.live.as_ref(), edit.want.as_ref(), world.meant.rules.get(key)].map(texts);
            for added in
                after.iter().filter(|rule| !before.contains(rule) && !rule.starts_with('x'))
            {
                // The API vouches for endpoints alone; a resync is asked for to set the rest right.
                let is_excused = self.has_vetted && world.is_excused(added);
                assert!(meant.contains(added) || is_excused, "stale restore of `{added}` in {key}");
            }
            for removed in before.iter().filter(|rule| !after.contains(rule)) {
                assert!(
                    !meant.contains(removed) || self.has_vetted && !world.is_wanted(removed),
                    "lost the owner's `{removed}` in {key}"
                );
            }
            if self.guard.book.owner_of(key).is_none() {
                let foreign = |rules: &[&str]| {
                    rules
                        .iter()
                        .filter(|rule| rule.starts_with('x'))
                        .map(|rule| rule.to_string())
                        .collect::<Vec<_>>()
                };
                assert_eq!(foreign(&before), foreign(&after), "touched a foreign rule in {key}");
                let policy = edit.live.as_ref().map(|live| live.attrs.clone()).unwrap_or_default();
                assert_eq!(
                    edit.want.as_ref().map(|want| &want.attrs),
                    Some(&policy),
                    "touched the policy of {key}"
                );
            }
        }
    }

    /// Reads and repairs until there is nothing left to do.
    pub fn work(&mut self, world: &mut World) {
        for _ in 0..30 {
            while self.read_one(world) {}
            if !self.plan(world) {
                break;
            }
            self.apply(world);
        }
        self.guard.review(world.now);
        self.guard.tick(world.now);
        for action in self.guard.take_actions() {
            match action {
                Action::Report(verdict) => self.verdicts.push(verdict),
                Action::Fight { writer, .. } => self.fights.push(writer),
                Action::Resync(_) => self.resyncs += 1,
                Action::Confirm => {}
            }
        }
    }

    pub fn pause(&mut self, is_paused: bool) {
        self.guard.set_brake(is_paused.then_some(Brake::Paused));
        self.planned = None;
    }
}

impl World {
    /// Whether the API wants the endpoint that a rule leads to.
    fn is_wanted(&self, rule: &str) -> bool {
        match rule.split_once("KUBE-SEP-").map(|(_, name)| name.as_bytes()) {
            Some(&[service, pod]) => self
                .services
                .get(&(service - b'0'))
                .is_some_and(|pods| pods.contains(&(pod - b'0'))),
            _ => rule != "mark",
        }
    }

    fn is_excused(&self, rule: &str) -> bool {
        !rule.starts_with(">KUBE-SEP-") || self.is_wanted(rule)
    }
}
