//! Checks against the API what nfmend has just put back of kube-proxy's.
//!
//! Damage can swallow a removal. It fails the sync that was under way, which kube-proxy repeats
//! only 30 s later. Or a full sync lists a map while it is empty, and so deletes nothing from it.
//! Either way the repair brings back what kube-proxy meant to remove, so nfmend takes it out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::HashSet;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Item, Ruleset, Version};
use crate::model::service::{DesiredState, Frontend, Listed};
use crate::model::update::{Edit, Plan};

/// kube-proxy gets this long to make a removal itself. By default it syncs once a second at most.
const GRACE: Duration = Duration::from_millis(1500);
/// A repair that the API has not settled by then stands.
const MAX_UNCHECKED: Duration = Duration::from_secs(60);

/// Why kube-proxy must resync if a gap cannot be checked.
pub const MISSED_ELEMENTS: &str = "its sync may have missed restored elements";

/// The objects of kube-proxy's that nfmend has written, until the API has been heard on them.
#[derive(Clone, Default)]
pub struct UncheckedRepairs {
    /// Each as it was restored.
    objects: Ruleset,
    /// The tables that kube-proxy has written since, so that no failed sync is outstanding there.
    synced: HashSet<Scope>,
    last_repair: Option<Instant>,
    /// A full sync may have listed the restored maps while they were empty.
    has_gap: bool,
    /// The API has found nothing stale in the last repairs.
    is_settled: bool,
    /// Rises with each change, so that a check of an earlier state is dropped.
    revision: u64,
}

/// What one comparison with the API says of the repairs.
pub struct RepairCheck {
    revision: u64,
    pub result: RepairResult,
}

pub enum RepairResult {
    /// It is too early to tell.
    Open,
    /// Something is stale, if a fresh view of the API agrees.
    NeedsProof,
    /// Each `live` version, which is the expected one that was compared, is to become its `want`.
    Stale(Plan),
    Clean,
}

/// The API's side of a check.
pub struct ApiEvidence<'a> {
    pub desired: &'a DesiredState,
    /// The frontends that differ from the API, each with the time since when.
    pub mismatched: Vec<(Frontend, Instant)>,
    pub taken: Instant,
}

impl UncheckedRepairs {
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    pub fn last_repair(&self) -> Option<Instant> {
        self.last_repair
    }

    pub fn holds(&self, key: &Key) -> bool {
        self.objects.contains_key(key)
    }

    pub fn note_repair(&mut self, edit: &Edit, now: Instant) {
        let Some(restored) = &edit.want else { return };
        self.objects.insert(edit.key.clone(), restored.clone());
        self.synced.remove(&edit.key.scope);
        self.last_repair = Some(now);
        self.revision += 1;
    }

    pub fn note_sync(&mut self, table: &Scope) {
        if !self.is_empty() && self.synced.insert(table.clone()) {
            self.revision += 1;
        }
    }

    /// Returns whether the API has checked the restored maps, or may yet.
    pub fn note_gap(&mut self) -> bool {
        self.has_gap = !self.is_empty();
        self.has_gap || self.is_settled
    }

    /// The restored chains that a full sync may have left out of its list, and so never emptied.
    pub fn chains_in_gap(&self) -> Vec<Key> {
        let chains = self.objects.iter().filter(|(key, chain)| {
            self.has_gap
                && key.kind == Kind::Chain
                && !chain.is_base_chain
                && !chain.items.is_empty()
        });
        chains.map(|(key, _)| key.clone()).collect()
    }

    pub fn is_current(&self, check: &RepairCheck) -> bool {
        check.revision == self.revision
    }

    pub fn clear(&mut self) {
        *self = Self { is_settled: true, revision: self.revision + 1, ..Self::default() };
    }

    /// Gives up on old repairs. Returns whether that leaves a sync's gap unchecked.
    pub fn expire(&mut self, now: Instant) -> bool {
        if self.last_repair.is_none_or(|at| now < at + MAX_UNCHECKED) {
            return false;
        }
        let has_gap = self.has_gap;
        self.clear();
        self.is_settled = false;
        has_gap
    }

    /// The answer for rules that cannot be read in full: the repairs stand as they are.
    pub fn unchecked(&self) -> RepairCheck {
        RepairCheck { revision: self.revision, result: RepairResult::Clean }
    }

    /// Looks for what the API has dropped among the restored parts of `rules`.
    pub fn check(
        &self,
        decoder: &dyn RuleDecoder,
        rules: &Ruleset,
        api: &ApiEvidence<'_>,
    ) -> RepairCheck {
        RepairCheck { revision: self.revision, result: self.result(decoder, rules, api) }
    }

    fn result(
        &self,
        decoder: &dyn RuleDecoder,
        rules: &Ruleset,
        api: &ApiEvidence<'_>,
    ) -> RepairResult {
        let Some(repaired) = self.last_repair else { return RepairResult::Open };
        if self.stale(decoder, rules, api, api.taken + GRACE).is_empty() {
            // The view may not yet hold a change that kube-proxy had heard of.
            let is_early = api.taken < repaired + GRACE;
            return if is_early { RepairResult::Open } else { RepairResult::Clean };
        }
        // An older view may simply be behind kube-proxy's.
        if api.desired.as_of < repaired {
            return RepairResult::NeedsProof;
        }
        let settled = self.stale(decoder, rules, api, api.taken);
        if settled.is_empty() { RepairResult::Open } else { RepairResult::Stale(settled) }
    }

    /// The edits that take out what had been stale for `GRACE` at the time `at`.
    fn stale(
        &self,
        decoder: &dyn RuleDecoder,
        rules: &Ruleset,
        api: &ApiEvidence<'_>,
        at: Instant,
    ) -> Plan {
        let mut thinned = self.without_stale_endpoints(decoder, rules, api, at);
        for (key, restored) in self.objects.iter().filter(|(key, _)| key.kind == Kind::Set) {
            let Some(present) = rules.get(key) else { continue };
            let set = thinned.get(key).unwrap_or(present);
            let mut kept = ids(&set.items);
            for (index, listed) in decoder.listed(key, set) {
                if api.desired.contradicts(listed) && api.has_settled(listed, at) {
                    kept.remove(&set.items[index].id);
                }
            }
            // What kube-proxy has added since may be newer than the view.
            let restored = ids(&restored.items);
            let mut items = present.items.clone();
            items.retain(|item| kept.contains(&item.id) || !restored.contains(&item.id));
            thinned.insert(key.clone(), Arc::new(present.with_items(items)));
        }
        let edits = thinned.into_iter().map(|(key, want)| Edit {
            live: rules.get(&key).cloned(),
            want: Some(want),
            key,
        });
        edits.filter(|edit| edit.live != edit.want).collect()
    }

    fn without_stale_endpoints(
        &self,
        decoder: &dyn RuleDecoder,
        rules: &Ruleset,
        api: &ApiEvidence<'_>,
        at: Instant,
    ) -> Ruleset {
        if api.mismatched.is_empty() || !self.objects.keys().any(|key| self.awaits_sync(key)) {
            return Ruleset::default();
        }
        let thinned: Vec<(Key, Version)> =
            decoder.without(rules, &|frontend: &Frontend, endpoint: &SocketAddr| {
                !api.desired.allows(frontend, endpoint)
                    && api.has_settled(Listed::Served(*frontend), at)
            });
        let restored = thinned.into_iter().filter(|(key, _)| self.awaits_sync(key));
        restored.filter_map(|(key, version)| Some((key, version?))).collect()
    }

    fn awaits_sync(&self, key: &Key) -> bool {
        self.holds(key) && !self.synced.contains(&key.scope)
    }
}

impl ApiEvidence<'_> {
    /// Whether kube-proxy had had its time to follow the API on this, by `at`.
    fn has_settled(&self, listed: Listed, at: Instant) -> bool {
        let wanted = listed.frontend().and_then(|it| self.desired.frontends.get(&it));
        // The API keeps no date for a Service that has been deleted.
        let mut mismatched = self.mismatched.iter().filter(|(frontend, _)| listed.covers(frontend));
        match wanted {
            Some(wanted) => wanted.changed_at + GRACE <= at,
            None => mismatched.all(|&(_, since)| since + GRACE <= at),
        }
    }
}

fn ids(items: &[Item]) -> HashSet<u64> {
    items.iter().map(|item| item.id).collect()
}
