//! Whether one owner runs, and how far its syncs have come.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::guard::change::Change;
use crate::model::HashMap;
use crate::model::key::{Backend, Family, Key, Scope};
use crate::model::object::Version;
use crate::model::owner::{Claim, Presence, WriteProfile, covered};

/// How long after its start an owner may still be removing another mode's rules.
const MAX_START_UP: Duration = Duration::from_secs(10);
const MAX_SYNC_TIME: Duration = Duration::from_secs(120);
/// Pinned objects that appear while nfmend runs are pinned once they are left alone this long.
const SETUP_TIME: Duration = Duration::from_secs(2);

/// What one guard knows of one owner. Only `Owners` can change it.
pub struct OwnerState {
    /// It has been known to run, under a name that nfmend recognises.
    pub seen: bool,
    /// `None` while it runs.
    pub(super) gone_since: Option<Instant>,
    /// The start of the last process, or failing that of nfmend.
    started: Instant,
    /// The start of the last process, be it before nfmend's.
    running_since: Option<Instant>,
    /// It started while nfmend was running, and has not written its rules yet.
    pub is_starting: bool,
    /// When it last ceased to be starting.
    pub first_write: Option<Instant>,
    setup_until: Option<Instant>,
    /// Counts the updates that touched its objects.
    pub updates: u64,
    pub last_write: Option<Instant>,
    /// When it last wrote its lists of all Services.
    pub last_sync: Option<Instant>,
    /// Where it has committed the first tables of a sync but not the last.
    pub(super) mid_sync: BTreeSet<(Backend, Family)>,
    /// When nfmend put a table's sets back, if the owner has not written there since.
    pub(super) restored_sets: HashMap<Scope, Instant>,
    /// What nfmend restored while the owner was gone, each object as the repair found it.
    pub(super) restored: HashMap<Key, Version>,
    /// Objects under its names that an unknown writer made before it was seen, and when.
    pub(super) strangers: HashMap<Key, Instant>,
    /// The process that has begun to remove its objects since it has gone.
    pub remover: Option<u32>,
    /// Where it last synced.
    pub(super) backend: Option<Backend>,
    /// Its new back end, until the others have been given up.
    pub moved_to: Option<Backend>,
}

/// How much of a sync some writes of an owner's are.
#[derive(Default)]
pub struct SyncProgress {
    /// The tables in which they are a whole one.
    pub tables: Vec<Scope>,
    /// The chains that show a full sync which may have begun before nfmend restored the sets.
    pub overlapping: Vec<Key>,
}

/// Without handles an unchanged marker chain shows nothing, so any refill in its table is a sync.
fn shows_sync(marker: &Claim, change: &Change) -> bool {
    let is_marked = if change.has_handles() {
        marker.covers(&change.key)
    } else {
        marker.covers_scope(&change.key.scope)
    };
    is_marked && change.is_refill()
}

impl OwnerState {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            seen: false,
            gone_since: Some(now),
            started: now,
            running_since: None,
            is_starting: false,
            first_write: None,
            setup_until: None,
            updates: 0,
            last_write: None,
            last_sync: None,
            mid_sync: BTreeSet::new(),
            restored_sets: HashMap::default(),
            restored: HashMap::default(),
            strangers: HashMap::default(),
            remover: None,
            backend: None,
            moved_to: None,
        }
    }

    pub(super) fn set_presence(&mut self, presence: Presence, now: Instant) {
        let Presence::Running { since } = presence else {
            self.gone_since.get_or_insert(now);
            return;
        };
        self.strangers.retain(|_, made| *made >= since);
        if since > self.started {
            self.started = since;
            self.is_starting = self.last_write.is_none_or(|written| written < since);
        }
        (self.seen, self.gone_since, self.remover) = (true, None, None);
        self.running_since = Some(since);
    }

    pub(super) fn note_writes(
        &mut self,
        profile: &WriteProfile,
        changes: &[&Change],
        now: Instant,
    ) -> SyncProgress {
        let own: Vec<_> = changes.iter().copied().filter(|change| change.owner.is_some()).collect();
        for change in &own {
            self.restored.remove(&change.key);
            self.last_write = Some(now);
            // kube-proxy starts with deletions, which are no sign that its rules are there.
            if self.is_starting && change.is_refill() {
                (self.is_starting, self.first_write) = (false, Some(now));
            }
        }
        let mut sync = SyncProgress::default();
        for (step, marker) in profile.every_sync.iter().enumerate() {
            for change in own.iter().filter(|change| shows_sync(marker, change)) {
                self.note_sync(&change.key.scope, step + 1 == profile.every_sync.len());
                sync.tables.push(change.key.scope.clone());
            }
        }
        for change in own.iter().filter(|it| covered(&profile.full_sync, &it.key) && it.is_refill())
        {
            if self.may_have_listed_the_gap(&change.key.scope, now) {
                sync.overlapping.push(change.key.clone());
            }
            sync.tables.push(change.key.scope.clone());
        }
        if !sync.tables.is_empty() {
            self.last_sync = Some(now);
        }
        self.restored_sets.retain(|scope, _| own.iter().all(|change| change.key.scope != *scope));
        sync.tables.dedup();
        sync
    }

    fn note_sync(&mut self, scope: &Scope, is_last_table: bool) {
        if is_last_table {
            self.mid_sync.remove(&(scope.backend, scope.family));
        } else {
            self.mid_sync.insert((scope.backend, scope.family));
        }
    }

    /// Whether a sync that has just committed may have begun before nfmend restored the sets.
    fn may_have_listed_the_gap(&self, scope: &Scope, now: Instant) -> bool {
        self.restored_sets
            .get(scope)
            .is_some_and(|&at| now < at + MAX_SYNC_TIME && self.is_same_run(at))
    }

    pub(super) fn has_run_for(&self, time: Duration, now: Instant) -> bool {
        self.gone_since.is_none() && now >= self.started + time
    }

    pub(super) fn note_setup(&mut self, now: Instant) {
        self.setup_until = Some(now + SETUP_TIME);
    }

    pub fn is_mid_sync(&self, scope: &Scope) -> bool {
        self.mid_sync.contains(&(scope.backend, scope.family))
    }

    /// Whether it may be removing its rules, as kube-proxy does with `--cleanup` and at its start.
    pub fn may_clean_up(&self, now: Instant) -> bool {
        self.seen
            && (self.gone_since.is_some() || self.is_starting && now < self.started + MAX_START_UP)
    }

    /// One process has run all the while, so no upgrade can have brought another layout.
    pub fn is_same_run(&self, since: Instant) -> bool {
        self.gone_since.is_none()
            && !self.is_starting
            && self.running_since.is_some_and(|start| start < since)
    }

    /// Whether a pinned owner's objects are still being set up.
    pub fn is_setting_up(&self, now: Instant) -> bool {
        self.setup_until.is_some_and(|until| now < until)
    }
}
