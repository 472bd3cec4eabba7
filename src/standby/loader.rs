//! Puts the standby's tables into the kernel, keeps them current and takes them out again.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::{Duration, Instant};

use super::TABLE_PREFIX;
use super::mirror::Mirror;
use super::table::{self, Stage};
use crate::kernel::nftables::session::Session;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::object::Ruleset;
use crate::model::service::Frontend;
use crate::model::update::{Edit, Plan};
use crate::wire::nftables::batch::Batch;

const RETRY: Duration = Duration::from_secs(30);
/// The kernel's time for a table with few elements, and for each further one.
const TABLE_COST: Duration = Duration::from_micros(600);
const ELEMENT_COST: Duration = Duration::from_micros(6);
/// A smaller table loads in about a millisecond, so a second commit would only add to that.
const MIN_STAGED_ELEMENTS: usize = 200;
const NO_OWNER_TABLES: &str =
    "this kernel has no owner tables (Linux 5.12 or later has); repair goes on without the standby";

/// Why the kernel has no table for a family.
pub struct Failure {
    pub reason: String,
    pub retry: Option<Instant>,
}

/// One IP family, which may fail without the other.
pub struct FamilyStandby {
    pub mirror: Mirror,
    pub failure: Option<Failure>,
    /// Its table is in the kernel.
    pub is_up: bool,
    /// The name of that table, or of the next one.
    scope: Scope,
}

/// The standby's tables in the kernel, for both families.
pub struct Loader {
    pub families: [FamilyStandby; 2],
    /// The kernel removes the tables when this socket closes.
    owner: Option<Session>,
    /// The first commit of a raise, encoded ahead of the damage.
    prepared: Option<Batch>,
    is_rehearsed: bool,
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
    fn is_loadable(&self) -> bool {
        self.failure.is_none() && !self.mirror.table.is_empty()
    }

    fn is_missing(&self) -> bool {
        self.is_loadable() && !self.is_up
    }

    fn set_down(&mut self) {
        if std::mem::take(&mut self.is_up) {
            self.scope = new_scope(self.scope.family);
        }
    }
}

impl Loader {
    pub fn new() -> Self {
        let families = [Family::Ipv4, Family::Ipv6].map(|family| FamilyStandby {
            mirror: Mirror::new(family),
            failure: None,
            is_up: false,
            scope: new_scope(family),
        });
        Self { families, owner: None, prepared: None, is_rehearsed: false }
    }

    pub fn is_up(&self) -> bool {
        self.families.iter().any(|family| family.is_up)
    }

    /// The frontends that the kernel's tables translate.
    pub fn translated(&self) -> BTreeSet<Frontend> {
        let up = self.families.iter().filter(|family| family.is_up);
        up.flat_map(|family| family.mirror.table.translated()).copied().collect()
    }

    fn element_count(&self) -> usize {
        let loadable = self.families.iter().filter(|family| family.is_loadable());
        loadable.map(|family| family.mirror.table.element_count()).sum()
    }

    pub fn load_time(&self) -> Option<Duration> {
        let elements = self.element_count();
        (elements > 0).then(|| TABLE_COST + ELEMENT_COST * elements as u32)
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.families.iter().filter_map(|family| family.failure.as_ref()?.retry).min()
    }

    /// Takes in what the mirrors have changed, and edits the tables that are up to match.
    pub fn update(&mut self) {
        let (mut plan, now) = (Plan::new(), Instant::now());
        for family in &mut self.families {
            if family.is_up && family.mirror.table.is_empty() {
                plan.push(table::deletion(&family.scope));
                family.set_down();
            } else if family.is_up {
                plan.extend(family.mirror.table.edits(&family.scope));
            }
            if family.failure.take_if(|it| it.retry.is_some_and(|at| at <= now)).is_some() {
                (self.prepared, self.is_rehearsed) = (None, false);
            }
            if family.mirror.table.settle() {
                self.prepared = None;
            }
        }
        // A table that missed an edit is stale, so it goes. A fresh one may yet work.
        if !plan.is_empty() && !self.send(&encode(&plan)).is_empty() {
            self.close();
        }
    }

    /// Has the next raise ready to send.
    pub fn prepare(&mut self) {
        if self.prepared.is_some() || !self.families.iter().any(FamilyStandby::is_missing) {
            return;
        }
        if !std::mem::replace(&mut self.is_rehearsed, true) {
            self.rehearse();
        }
        self.prepared = Some(encode(&self.creation(self.first_stage())));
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

    /// Loads the tables that are missing. Returns when they began to carry traffic, if any did.
    pub fn raise(&mut self) -> Option<Instant> {
        // Both families go in one commit, because the tool that did the damage takes the kernel's
        // lock again as it exits, and holds it until its rules are freed.
        while self.families.iter().any(FamilyStandby::is_missing) {
            let prepared = self.prepared.take();
            let batch = prepared.unwrap_or_else(|| encode(&self.creation(self.first_stage())));
            let errors = self.send(&batch);
            let (arrived, stage) = (Instant::now(), self.first_stage());
            if !errors.is_empty() {
                self.fail(&self.creation(stage), &errors);
                continue;
            }
            let rest = if stage == Stage::First { self.creation(Stage::Rest) } else { Plan::new() };
            let errors = if rest.is_empty() { Errors::new() } else { self.send(&encode(&rest)) };
            self.fail(&rest, &errors);
            for family in &mut self.families {
                family.is_up |= family.is_loadable();
            }
            if errors.is_empty() {
                return Some(arrived);
            }
            self.close();
        }
        None
    }

    /// Deletes the tables in a commit. Closing the socket would remove them without a new
    /// generation, so a tool that was listing the ruleset would not know to start again.
    pub fn lower(&mut self) {
        let up = self.families.iter().filter(|family| family.is_up);
        let plan: Plan = up.map(|family| table::deletion(&family.scope)).collect();
        if plan.is_empty() {
            return;
        }
        if !self.send(&encode(&plan)).is_empty() {
            self.owner = None;
        }
        self.families.iter_mut().for_each(FamilyStandby::set_down);
        self.prepared = None;
    }

    fn close(&mut self) {
        (self.owner, self.prepared) = (None, None);
        self.families.iter_mut().for_each(FamilyStandby::set_down);
    }

    fn first_stage(&self) -> Stage {
        if self.element_count() < MIN_STAGED_ELEMENTS { Stage::Both } else { Stage::First }
    }

    fn creation(&self, stage: Stage) -> Plan {
        let missing = self.families.iter().filter(|family| family.is_missing());
        missing.flat_map(|family| family.mirror.table.creation(&family.scope, stage)).collect()
    }

    fn send(&mut self, batch: &Batch) -> Errors {
        let session = self.owner.take().map_or_else(Session::open, Ok);
        match session.and_then(|session| self.owner.insert(session).send(batch)) {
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
                Some(key) if key.kind == Kind::Table && is_unknown => {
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
