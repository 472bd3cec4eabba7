//! Whether each owner runs, and how far its syncs have come.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Guard;

use super::ruleset_state::OwnerId;
use crate::model::HashMap;
use crate::model::incident::Outcome;
use crate::model::key::{Backend, Family, Key, Scope};
use crate::model::object::Version;
use crate::model::owner::Presence;

/// How long after its start an owner may still be removing another mode's rules.
const MAX_START_UP: Duration = Duration::from_secs(10);
const MAX_SYNC_TIME: Duration = Duration::from_secs(120);
/// Pinned objects that appear while nfmend runs are pinned once they are left alone this long.
const SETUP_TIME: Duration = Duration::from_secs(2);

/// Why the operator wants nothing written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspension {
    Audit,
    Paused,
}

/// What one guard knows of one owner.
#[derive(Clone)]
pub struct OwnerState {
    /// It has been known to run, under a name that nfmend recognises.
    pub seen: bool,
    /// `None` while it runs.
    gone_since: Option<Instant>,
    /// The start of the last process, or failing that of nfmend.
    started: Instant,
    /// The start of the last process, be it before nfmend's.
    running_since: Option<Instant>,
    /// It started while nfmend was running, and has not written its rules yet.
    is_starting: bool,
    setup_until: Option<Instant>,
    /// Counts the updates that touched its objects.
    pub updates: u64,
    pub last_write: Option<Instant>,
    /// When it last wrote its lists of all Services.
    pub last_sync: Option<Instant>,
    /// Where it has committed the first tables of a sync but not the last.
    pub mid_sync: BTreeSet<(Backend, Family)>,
    /// When nfmend put a table's sets back, if the owner has not written there since.
    pub restored_sets: HashMap<Scope, Instant>,
    /// What nfmend restored while the owner was gone, each object as the repair found it.
    pub restored: HashMap<Key, Version>,
    /// The process that has begun to remove its objects since it has gone.
    pub remover: Option<u32>,
    /// Where it last synced.
    pub backend: Option<Backend>,
    /// Its new back end, until the others have been given up.
    pub moved_to: Option<Backend>,
}

impl OwnerState {
    pub fn new(now: Instant) -> Self {
        Self {
            seen: false,
            gone_since: Some(now),
            started: now,
            running_since: None,
            is_starting: false,
            setup_until: None,
            updates: 0,
            last_write: None,
            last_sync: None,
            mid_sync: BTreeSet::new(),
            restored_sets: HashMap::default(),
            restored: HashMap::default(),
            remover: None,
            backend: None,
            moved_to: None,
        }
    }

    /// `is_refill` tells a write of rules from the deletions with which kube-proxy starts.
    pub fn note_write(&mut self, is_refill: bool, now: Instant) {
        self.last_write = Some(now);
        self.is_starting &= !is_refill;
    }

    pub fn note_sync(&mut self, scope: &Scope, is_last_table: bool) {
        if is_last_table {
            self.mid_sync.remove(&(scope.backend, scope.family));
        } else {
            self.mid_sync.insert((scope.backend, scope.family));
        }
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

    /// Whether a sync that has just committed may have begun before nfmend restored the sets.
    pub fn may_have_listed_the_gap(&self, scope: &Scope, now: Instant) -> bool {
        self.restored_sets
            .get(scope)
            .is_some_and(|&at| now < at + MAX_SYNC_TIME && self.is_same_run(at))
    }

    pub fn has_run_for(&self, time: Duration, now: Instant) -> bool {
        self.gone_since.is_none() && now >= self.started + time
    }

    /// Whether a pinned owner's objects are still being set up.
    pub fn is_setting_up(&self, now: Instant) -> bool {
        self.setup_until.is_some_and(|until| now < until)
    }

    pub fn note_setup(&mut self, now: Instant) {
        self.setup_until = Some(now + SETUP_TIME);
    }
}

impl Guard {
    /// Whether an owner that should run all the time does not.
    pub(super) fn is_gone(&self, owner: OwnerId) -> bool {
        self.policy.owners[owner].profile.resident && self.owner_states[owner].gone_since.is_some()
    }

    /// Says whether each owner runs, in the order of the policy's owners.
    pub(super) fn set_presence(&mut self, presence: &[Presence], now: Instant) {
        for (owner, &presence) in presence.iter().enumerate().take(self.owner_states.len()) {
            let Presence::Running { since } = presence else {
                self.owner_states[owner].gone_since.get_or_insert(now);
                self.release_if_restore_only(owner, now);
                continue;
            };
            // What it wrote before a long absence is not worth replaying: it is about to write anew.
            if self.has_stood_down(owner, now) {
                for key in self.drift.keys_of(owner) {
                    self.rules.adopt(&key, Some(owner));
                }
                self.update_drift(None, Outcome::Accepted, now);
            }
            let state = &mut self.owner_states[owner];
            self.rules.revision += u64::from(!state.seen);
            if since > state.started {
                state.started = since;
                state.is_starting = state.last_write.is_none_or(|written| written < since);
            }
            (state.seen, state.gone_since, state.remover) = (true, None, None);
            state.running_since = Some(since);
        }
    }

    /// Whether kube-proxy has started under nfmend's eyes, and has written nothing to this store.
    pub fn is_proxy_starting(&self) -> bool {
        self.proxy().is_some_and(|proxy| self.owner_states[proxy].is_starting)
    }

    /// Whether kube-proxy has been gone so long that its expected rules say nothing of the Services.
    pub fn has_proxy_stood_down(&self, now: Instant) -> bool {
        self.proxy().is_some_and(|proxy| self.has_stood_down(proxy, now))
    }

    pub(super) fn has_stood_down(&self, owner: OwnerId, now: Instant) -> bool {
        let gone_for =
            self.owner_states[owner].gone_since.map(|since| now.saturating_duration_since(since));
        self.policy.owners[owner].profile.resident
            && !self.is_restore_only(owner)
            && gone_for.is_some_and(|gone_for| gone_for >= self.policy.stand_down_after)
    }
}
