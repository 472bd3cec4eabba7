//! Puts the standby's tables into the kernel, keeps them current and takes them out again.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::{Duration, Instant};

use super::TABLE_PREFIX;
use super::lease;
use super::mirror::Mirror;
use super::shared::ForeignWrite;
use super::table::{self, Stage};
use crate::kernel::nftables::{self, session::Session};
use crate::kernel::polled::pace::Pace;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::object::Ruleset;
use crate::model::service::Frontend;
use crate::model::update::{Edit, Plan};
use crate::wire::nftables::batch::Batch;
use crate::wire::nftables::commit::distance;

const RETRY: Duration = Duration::from_secs(30);
const DOUBT_INTERVAL: Duration = Duration::from_secs(60);
/// Encoding a raise ahead of time takes at most one part in this many of a core.
const REST_PER_PREPARATION: u32 = 2000;
const MAX_REST: Duration = Duration::from_secs(30);
/// The kernel's time for a table with few elements, and for each further one.
const TABLE_COST: Duration = Duration::from_micros(600);
const ELEMENT_COST: Duration = Duration::from_micros(6);
/// A smaller table loads in about a millisecond, so a second commit would only add to that.
const MIN_STAGED_ELEMENTS: usize = 200;
const NO_OWNER_TABLES: &str = "this kernel has no owner tables (Linux 5.12 or later has), so repair \
                               goes on without the standby; `standby = \"auto\"` needs none";

/// Why the kernel has no table for a family.
pub struct Failure {
    pub reason: String,
    pub retry: Option<Instant>,
}

/// What the kernel holds under a family's name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Down,
    /// The mirror's table, sent when the kernel was at this generation.
    Up(u32),
    /// A table that may differ from the mirror's. The next raise replaces it in one commit, and
    /// keeps its name, which a running script may have listed.
    Stale,
}

/// One IP family, which may fail without the other.
pub struct FamilyStandby {
    pub mirror: Mirror,
    pub failure: Option<Failure>,
    presence: Presence,
    /// The name of its table, or of the next one.
    scope: Scope,
}

/// The standby's tables in the kernel, for both families.
pub struct Loader {
    pub families: [FamilyStandby; 2],
    /// The kernel removes owned tables when this socket closes.
    session: Session,
    is_owned: bool,
    /// The first commit of a raise, encoded ahead of the damage.
    prepared: Option<Batch>,
    /// The earliest time at which it is encoded again.
    rest_until: Instant,
    is_rehearsed: bool,
    /// When the oldest lease began.
    leased: Instant,
    /// Events have been lost since the tables were made.
    is_doubted: bool,
    /// The earliest time at which that has them made again.
    next_doubt: Instant,
}

/// Each refused message's place in the plan, from 1, and its error.
type Errors = Vec<(usize, io::Error)>;

/// A table name that no saved ruleset holds.
pub fn new_scope(family: Family) -> Scope {
    let name = format!("{TABLE_PREFIX}{:08x}", RandomState::new().hash_one(family) as u32);
    Scope::new(Backend::Nftables, family, name.as_str())
}

pub fn encode(plan: &[Edit]) -> Batch {
    Batch::new(plan, &Ruleset::default(), &|_, _| Vec::new(), 0)
}

impl FamilyStandby {
    fn new(family: Family) -> Self {
        let (mirror, scope) = (Mirror::new(family), new_scope(family));
        Self { mirror, failure: None, presence: Presence::Down, scope }
    }

    /// Whether the kernel has the mirror's table.
    pub fn is_up(&self) -> bool {
        matches!(self.presence, Presence::Up(_))
    }

    fn is_loadable(&self) -> bool {
        self.failure.is_none() && !self.mirror.table.is_empty()
    }

    fn is_missing(&self) -> bool {
        self.is_loadable() && !self.is_up()
    }

    fn set_down(&mut self) {
        if std::mem::replace(&mut self.presence, Presence::Down) != Presence::Down {
            self.scope = new_scope(self.scope.family);
        }
    }

    fn set_stale(&mut self) {
        if self.is_up() {
            self.presence = Presence::Stale;
        }
    }
}

impl Loader {
    pub fn new(session: Session) -> Self {
        Self {
            families: [Family::Ipv4, Family::Ipv6].map(FamilyStandby::new),
            session,
            is_owned: false,
            prepared: None,
            rest_until: Instant::now(),
            is_rehearsed: false,
            leased: Instant::now(),
            is_doubted: false,
            next_doubt: Instant::now(),
        }
    }

    /// Lowers the tables, and forgets what they held.
    pub fn clear(&mut self) {
        self.lower();
        self.families = [Family::Ipv4, Family::Ipv6].map(FamilyStandby::new);
        (self.prepared, self.is_rehearsed) = (None, false);
    }

    /// The kernel cannot change a table's owner, so tables that are up are made again.
    pub fn set_owned(&mut self, is_owned: bool) {
        if std::mem::replace(&mut self.is_owned, is_owned) != is_owned {
            for family in &mut self.families {
                family.failure = None;
                family.set_stale();
            }
            (self.prepared, self.is_rehearsed) = (None, false);
        }
    }

    pub fn is_up(&self) -> bool {
        self.families.iter().any(FamilyStandby::is_up)
    }

    /// The frontends that the kernel's tables translate.
    pub fn translated(&self) -> BTreeSet<Frontend> {
        let mut frontends = BTreeSet::new();
        for family in self.families.iter().filter(|family| family.is_up()) {
            frontends.extend(family.mirror.table.translated());
            frontends.extend(family.mirror.host_ports().map(|(frontend, _)| frontend));
        }
        frontends
    }

    fn element_count(&self) -> usize {
        let loadable = self.families.iter().filter(|family| family.is_loadable());
        loadable.map(|family| family.mirror.table.element_count()).sum()
    }

    pub fn load_time(&self) -> Option<Duration> {
        let elements = self.element_count();
        (elements > 0).then(|| TABLE_COST + ELEMENT_COST * elements as u32)
    }

    /// When there is something to do, though the loop asks for nothing.
    pub fn next_due(&self) -> Option<Instant> {
        let retries = self.families.iter().filter_map(|family| family.failure.as_ref()?.retry);
        retries.chain(self.needs_preparing().then_some(self.rest_until)).min()
    }

    fn needs_preparing(&self) -> bool {
        self.prepared.is_none() && self.families.iter().any(FamilyStandby::is_missing)
    }

    /// Takes in that another program has written to a standby table, or may have.
    pub fn note_foreign_write(&mut self, write: ForeignWrite) {
        for family in &mut self.families {
            // That write may be why the kernel refused the table.
            family.failure.take_if(|failure| failure.retry.is_some());
            let (Presence::Up(sent), false) = (family.presence, self.is_owned) else { continue };
            self.is_doubted |= write.unseen.is_some_and(|last| distance(sent, last) > 0);
            if write.seen.is_some_and(|last| distance(sent, last) > 0) {
                family.set_stale();
            }
        }
    }

    /// Has tables that may have been edited unseen made again, but rarely: that commit can itself
    /// overflow the queue of events, and doing it after each overflow would starve every repair.
    fn settle_doubt(&mut self, now: Instant) {
        if self.is_doubted && now >= self.next_doubt {
            (self.is_doubted, self.next_doubt) = (false, now + DOUBT_INTERVAL);
            self.families.iter_mut().for_each(FamilyStandby::set_stale);
        }
    }

    /// Asks the kernel whether the tables still exist. After `nft flush ruleset`, that answers long
    /// before the commit's events have all been read.
    pub fn note_deletions(&mut self) {
        if self.is_owned || self.families.iter().all(|it| it.presence == Presence::Down) {
            return;
        }
        let Ok(present) = nftables::standby_tables() else { return };
        for family in self.families.iter_mut().filter(|it| !present.contains(&it.scope)) {
            family.presence = Presence::Down;
        }
    }

    /// Takes in what the mirrors have changed, edits the tables that are up to match, and renews
    /// their leases if that is due.
    pub fn update(&mut self) {
        let (mut plan, now) = (Plan::new(), Instant::now());
        self.settle_doubt(now);
        let renews = now >= self.leased + lease::RENEW_AFTER;
        if renews {
            self.leased = now;
        }
        for family in &mut self.families {
            if family.mirror.table.is_empty() {
                family.set_stale();
            }
            if family.is_up() {
                plan.extend(family.mirror.table.edits(&family.scope));
                plan.extend(renews.then(|| lease::renewal(&family.scope)));
            }
            if family.failure.take_if(|it| it.retry.is_some_and(|at| at <= now)).is_some() {
                (self.prepared, self.is_rehearsed) = (None, false);
            }
            if family.mirror.table.settle() {
                self.prepared = None;
            }
        }
        if !plan.is_empty() && !self.send(&encode(&plan)).is_empty() {
            self.families.iter_mut().for_each(FamilyStandby::set_stale);
        }
    }

    /// Has the next raise ready to send. On a large cluster that changes all the time, the raise
    /// itself may have to encode it.
    pub fn prepare(&mut self) {
        if !self.needs_preparing() || self.is_rehearsed && Instant::now() < self.rest_until {
            return;
        }
        if !std::mem::replace(&mut self.is_rehearsed, true) {
            self.rehearse();
        }
        let work = Pace::start();
        self.prepared = Some(encode(&self.creation(self.first_stage())));
        self.rest_until = work.at + MAX_REST.min(work.cost() * REST_PER_PREPARATION);
    }

    /// Has the kernel check the tables, in a transaction that its last message undoes. That loads
    /// the modules which they need, and finds a kernel that cannot hold them, before any damage.
    fn rehearse(&mut self) {
        let mut plan = self.creation(Stage::First);
        plan.push(table::deletion(&new_scope(Family::Ipv4)));
        let mut errors = self.send(&encode(&plan));
        errors.retain(|(place, _)| *place != plan.len());
        self.fail(&plan, &errors);
    }

    /// Loads the tables that are missing or stale. Returns when they began to carry traffic, if
    /// any did.
    pub fn raise(&mut self) -> Option<Instant> {
        let mut arrived = None;
        while self.families.iter().any(FamilyStandby::is_missing) {
            arrived = self.load();
        }
        self.lower_where(|family| !family.is_up());
        arrived
    }

    /// One try. If it fails, a family has been given up, or a stale table has turned out to be gone.
    fn load(&mut self) -> Option<Instant> {
        let stale = self.stale_count();
        let (stage, generation) = (self.first_stage(), self.session.generation().unwrap_or(0));
        if !self.is_up() {
            self.leased = Instant::now();
        }
        // Both families go in one commit, because the tool that did the damage takes the kernel's
        // lock again as it exits, and holds it until its rules are freed.
        let batch = self.prepared.take().unwrap_or_else(|| encode(&self.creation(stage)));
        let (errors, arrived) = (self.send(&batch), Instant::now());
        if !errors.is_empty() {
            let plan = self.creation(stage);
            self.note_deletions();
            if self.stale_count() == stale {
                self.fail(&plan, &errors);
            }
            return None;
        }
        let rest = if stage == Stage::First { self.creation(Stage::Rest) } else { Plan::new() };
        let errors = if rest.is_empty() { Errors::new() } else { self.send(&encode(&rest)) };
        let presence = if errors.is_empty() { Presence::Up(generation) } else { Presence::Stale };
        for family in self.families.iter_mut().filter(|family| family.is_missing()) {
            family.presence = presence;
        }
        errors.is_empty().then_some(arrived)
    }

    /// Deletes the tables in a commit. Closing the socket would remove owned ones without a new
    /// generation, so a tool that was listing the ruleset would not know to start again.
    pub fn lower(&mut self) {
        self.lower_where(|_| true);
    }

    fn lower_where(&mut self, is_unwanted: fn(&FamilyStandby) -> bool) {
        let mut scopes = Vec::new();
        for family in &mut self.families {
            if family.presence != Presence::Down && is_unwanted(family) {
                scopes.push(family.scope.clone());
                family.set_down();
                // Damage often comes again soon.
                (self.prepared, self.rest_until) = (None, Instant::now());
            }
        }
        self.delete(&scopes);
    }

    /// Deletes every standby table but those that are up: one that an earlier nfmend left behind,
    /// or that came back with a saved ruleset. Returns what they held.
    pub fn delete_old_copies(&mut self) -> io::Result<Ruleset> {
        let mut old = nftables::standby_tables()?;
        old.retain(|scope| !self.families.iter().any(|it| it.is_up() && it.scope == *scope));
        if old.is_empty() {
            return Ok(Ruleset::default());
        }
        let content = nftables::read_whole_tables(old.clone());
        self.delete(&old);
        content
    }

    /// One table that is gone already must not keep the others. Its lease ends any that stays.
    fn delete(&mut self, scopes: &[Scope]) {
        let plan: Plan = scopes.iter().map(table::deletion).collect();
        if !plan.is_empty() && !self.send(&encode(&plan)).is_empty() {
            for deletion in plan {
                self.send(&encode(&[deletion]));
            }
        }
    }

    fn stale_count(&self) -> usize {
        self.families.iter().filter(|family| family.presence == Presence::Stale).count()
    }

    /// A stale table serves until its replacement is whole.
    fn first_stage(&self) -> Stage {
        let is_small = self.element_count() < MIN_STAGED_ELEMENTS;
        if is_small || self.stale_count() > 0 { Stage::Both } else { Stage::First }
    }

    fn creation(&self, stage: Stage) -> Plan {
        let mut plan = Plan::new();
        for family in self.families.iter().filter(|family| family.is_missing()) {
            let scope = &family.scope;
            if stage != Stage::Rest {
                plan.extend((family.presence == Presence::Stale).then(|| table::deletion(scope)));
                plan.extend([table::declaration(scope, self.is_owned), lease::grant(scope)]);
            }
            plan.extend(family.mirror.table.creation(scope, stage));
        }
        plan
    }

    fn send(&mut self, batch: &Batch) -> Errors {
        match self.session.send(batch) {
            Ok(errors) => errors
                .into_iter()
                .map(|(sequence, errno)| (sequence as usize, io::Error::from_raw_os_error(errno)))
                .collect(),
            Err(error) => vec![(0, error)],
        }
    }

    /// Gives up on the family that the first error is about, or on all that `plan` was for.
    fn fail(&mut self, plan: &[Edit], errors: &Errors) {
        let Some((place, error)) = errors.first() else { return };
        let key = place.checked_sub(1).and_then(|at| plan.get(at)).map(|edit| &edit.key);
        let is_unknown = matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP));
        for family in self.families.iter_mut().filter(|family| family.is_missing()) {
            let name = family.scope.family;
            let what = match key {
                Some(key) if key.kind == Kind::Table && is_unknown && self.is_owned => {
                    family.failure = Some(Failure { reason: NO_OWNER_TABLES.into(), retry: None });
                    continue;
                }
                Some(key) if key.scope.family != name => continue,
                Some(key) if key.kind != Kind::Table => format!("{} {}", key.kind, key.name),
                _ => "its table".into(),
            };
            let reason = format!("no {name} standby: the kernel refused {what}: {error}");
            family.failure = Some(Failure { reason, retry: Some(Instant::now() + RETRY) });
        }
    }
}
