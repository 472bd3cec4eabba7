//! The drifted objects that the kernel has refused, and when to try each again.

use std::time::{Duration, Instant};

use crate::guard::drift::DriftTracker;
use crate::guard::expected::Rulesets;
use crate::model::key::Key;
use crate::model::object::items_of;
use crate::model::update::Plan;
use crate::model::{HashMap, HashSet};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const MAX_DOUBLINGS: u32 = 8;
const MIN_LOCK_RETRY: Duration = Duration::from_millis(20);
/// A store may need a few transactions for one object. More mean that it is not converging.
const MAX_ACCEPTED_ATTEMPTS: u32 = 4;

/// Why an object's last repair failed, and when to try again.
pub struct Refusal {
    pub reason: String,
    pub retry_at: Instant,
}

/// The attempts to repair one object.
#[derive(Default)]
pub struct Attempts {
    /// Plans that held it and did not mend it.
    pub count: u32,
    pub refusal: Option<Refusal>,
    /// Since when another program has held the lock that its repair needs.
    pub locked_since: Option<Instant>,
}

#[derive(Default)]
pub struct Retries(HashMap<Key, Attempts>);

impl Retries {
    pub fn get(&self, key: &Key) -> Option<&Attempts> {
        if self.0.is_empty() { None } else { self.0.get(key) }
    }

    pub fn refusal(&self, key: &Key) -> Option<&Refusal> {
        self.get(key)?.refusal.as_ref()
    }

    /// When a refused object is to be tried again.
    pub fn due(&self, key: &Key) -> Option<Instant> {
        Some(self.refusal(key)?.retry_at)
    }

    /// Has every refused object tried again at once.
    pub fn retry_all(&mut self, now: Instant) {
        for refusal in self.0.values_mut().filter_map(|attempts| attempts.refusal.as_mut()) {
            refusal.retry_at = now;
        }
    }

    pub fn forget(&mut self, mended: &[Key]) {
        for key in mended {
            self.0.remove(key);
        }
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
    }

    /// Counts a plan that the kernel took. Returns the objects that too many such have not mended.
    pub(super) fn count_accepted<'a>(
        &mut self,
        keys: Vec<&'a Key>,
        drift: &DriftTracker,
    ) -> Vec<&'a Key> {
        self.0.reserve(keys.len().saturating_sub(self.0.len()));
        let mut unmended = Vec::new();
        for key in keys.into_iter().filter(|key| drift.holds(key)) {
            let attempts = self.0.entry(key.clone()).or_default();
            if attempts.count >= MAX_ACCEPTED_ATTEMPTS {
                unmended.push(key);
            } else {
                attempts.count += 1;
            }
        }
        unmended
    }

    pub(super) fn await_lock(
        &mut self,
        keys: &[&Key],
        reason: &str,
        drift: &DriftTracker,
        now: Instant,
    ) {
        for &key in keys.iter().filter(|key| drift.holds(key)) {
            let attempts = self.0.entry(key.clone()).or_default();
            let waited = now - *attempts.locked_since.get_or_insert(now);
            let retry_at = now + MIN_LOCK_RETRY.max(waited / 8);
            attempts.refusal = Some(Refusal { reason: reason.to_owned(), retry_at });
        }
    }

    pub(super) fn try_later(
        &mut self,
        keys: &[&Key],
        reason: &str,
        drift: &DriftTracker,
        now: Instant,
    ) {
        for &key in keys.iter().filter(|key| drift.holds(key)) {
            let attempts = self.0.entry(key.clone()).or_default();
            let retry_at = now + FIRST_RETRY * (1 << attempts.count.min(MAX_DOUBLINGS));
            attempts.refusal = Some(Refusal { reason: reason.to_owned(), retry_at });
            attempts.count += 1;
        }
    }

    /// The objects to leave out of the next plan, given those that the kernel's errors name.
    pub(super) fn to_leave_out<'a>(
        &self,
        plan: &'a Plan,
        named: &[Key],
        rules: &Rulesets,
        drift: &DriftTracker,
        now: Instant,
    ) -> Vec<&'a Key> {
        // A jump fails if its chain was refused just before, which is not the jump's fault.
        let missing =
            named.iter().filter(|key| drift.holds(key) && !rules.live().contains_key(key));
        let just_refused: HashSet<_> = missing.filter(|key| self.refusal(key).is_none()).collect();
        let (named, mut refused): (HashSet<_>, _) = (named.iter().collect(), Vec::new());
        for edit in plan.iter().filter(|edit| named.contains(&edit.key)) {
            let mut targets = rules.refs(&edit.key, items_of(edit.want.as_ref()));
            if !targets.any(|target| just_refused.contains(&target)) {
                refused.push(&edit.key);
            }
        }
        if refused.iter().any(|key| drift.holds(key) && self.due(key).is_none_or(|due| now >= due))
        {
            return refused;
        }
        // The errors name only a table or an empty stand-in, so all that needs it must wait.
        let tables: HashSet<_> = named.iter().map(|key| &key.scope).collect();
        let all = plan.iter().map(|edit| &edit.key);
        all.filter(|key| tables.is_empty() || tables.contains(&key.scope)).collect()
    }
}
