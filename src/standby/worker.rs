//! The standby's thread: it traces the rules that the loop hands over, and talks to the kernel.

use std::collections::BTreeSet;
use std::io;
use std::mem::take;
use std::time::Instant;

use super::dialect;
use super::loader::Loader;
use super::pinned::Offered;
use super::shared::{Coverage, Request, Shared, Snapshot, State, lock};
use super::table::Table;
use crate::kernel::conntrack;
use crate::model::key::Key;
use crate::model::object::{Object, put};
use crate::model::status::{StandbyMode, StandbyState, StandbyStatus};
use crate::owners::is_kube_proxys;

/// More stays than this cannot pass while an incident waits to be written up.
const MAX_HISTORY: usize = 32;

struct Worker {
    loader: Loader,
    rules: Option<Snapshot>,
    mode: StandbyMode,
    offered: Offered,
    /// The failures that the loop has been told of.
    told: BTreeSet<String>,
}

/// Serves requests until one says to stop.
pub fn run(shared: &Shared, wake: impl Fn()) {
    let mut worker = Worker {
        loader: Loader::new(),
        rules: None,
        mode: StandbyMode::Never,
        offered: Offered::default(),
        told: BTreeSet::new(),
    };
    loop {
        let mut state =
            shared.wait(worker.loader.next_retry(), |state| state.requested > state.done);
        let (number, pending) = (state.requested, &mut state.request);
        let request = Request {
            restart: pending.restart.take(),
            changes: take(&mut pending.changes),
            ..*pending
        };
        drop(state);
        if request.is_stopping {
            return worker.loader.lower();
        }

        let is_wanted = request.is_raised || request.mode == StandbyMode::KeptUp;
        let mut left = Instant::now();
        worker.follow(request);
        worker.loader.update();
        let stayed = is_wanted && worker.loader.is_up();
        let arrived = if is_wanted {
            worker.loader.raise()
        } else {
            left = Instant::now();
            worker.loader.lower();
            worker.loader.prepare();
            None
        };

        let status = worker.status();
        let load_time = worker.loader.load_time();
        let mut state = lock(&shared.state);
        worker.record(&mut state, (!stayed).then_some(left), arrived);
        let has_news = worker.tell_failures(&mut state) || state.status != status;
        (state.status, state.load_time, state.done) = (status, load_time, number);
        drop(state);
        shared.progress.notify_all();
        if has_news {
            wake();
        }
        if arrived.is_some() {
            // A flow that began in the gap stays untranslated until its entry goes. If this
            // fails, the release after the repair fails too, and that one is reported.
            let mut released = lock(&shared.released);
            *released = conntrack::release(&worker.loader.translated()).unwrap_or(0);
        }
        if let Err(error) = worker.free_pinned_flows() {
            tracing::warn!(%error, "cannot free the UDP flows to removed endpoints");
        }
    }
}

/// Whether the live version of an object can exempt traffic from kube-proxy's rules.
fn may_exempt(key: &Key, object: &Object) -> bool {
    object.is_base_chain || !is_kube_proxys(key)
}

impl Worker {
    fn follow(&mut self, request: Request) {
        let mut is_stale = std::mem::replace(&mut self.mode, request.mode) != request.mode;
        if let Some(rules) = request.restart {
            self.loader.lower();
            (self.loader, self.rules, is_stale) = (Loader::new(), rules, true);
            if let Some(rules) = &mut self.rules {
                rules.live.retain(|key, object| may_exempt(key, object));
                rules.live.shrink_to_fit();
            }
        }
        let Some(Snapshot { is_legacy, expected, live }) = &mut self.rules else { return };
        let mut changed = Vec::new();
        for (key, (wanted, mut actual)) in request.changes {
            actual.take_if(|object| !may_exempt(&key, object));
            let expected_moved = put(expected, &key, wanted.clone()) != wanted;
            let live_moved = put(live, &key, actual.clone()) != actual;
            if expected_moved || live_moved {
                changed.push(key);
            }
        }
        if is_stale || !changed.is_empty() {
            // Only a table that is up beside kube-proxy's rules sees which pods they pick.
            let learns_affinity = self.mode == StandbyMode::KeptUp;
            for family in &mut self.loader.families {
                family.mirror.follow(
                    dialect(*is_legacy),
                    expected,
                    live,
                    &changed,
                    learns_affinity,
                );
            }
        }
    }

    fn free_pinned_flows(&mut self) -> io::Result<()> {
        // Without kube-proxy's rules, nothing says which endpoints have been removed.
        if self.rules.is_none() {
            return Ok(());
        }
        let tables = self.loader.families.iter().map(|family| &family.mirror.table);
        let current = tables.flat_map(Table::udp_routes).collect();
        if self.loader.is_up() {
            self.offered.note(&current);
        }
        self.offered.free_removed(&current)
    }

    /// Notes when the tables left the kernel or arrived in it, and what they carry.
    fn record(&self, state: &mut State, left: Option<Instant>, arrived: Option<Instant>) {
        // A stay also ends when a second family joins, which was not carried until then.
        if let Some(last) = state.history.back_mut() {
            last.until = last.until.or(left).or(arrived);
        }
        let is_open = state.history.back().is_some_and(|last| last.until.is_none());
        let open = if is_open { state.history.pop_back() } else { None };
        let since = open.map(|last| last.since).or(arrived);
        let (Some(since), Some(rules)) = (since, &self.rules) else { return };
        let all = self.loader.families.iter();
        let exact = all.clone().filter(|family| family.is_up && family.mirror.is_exact());
        state.history.push_back(Coverage {
            since,
            until: None,
            is_legacy: rules.is_legacy,
            families: exact.map(|family| family.mirror.family).collect(),
            left_out: all.flat_map(|family| family.mirror.left_out()).copied().collect(),
        });
        if state.history.len() > MAX_HISTORY {
            state.history.pop_front();
        }
    }

    /// Hands over each failure that is new. Returns whether there was one.
    fn tell_failures(&mut self, state: &mut State) -> bool {
        let failures = self.loader.families.iter().filter_map(|family| family.failure.as_ref());
        let now: BTreeSet<_> = failures.map(|failure| failure.reason.clone()).collect();
        state.failures.extend(now.difference(&self.told).cloned());
        self.told = now;
        !state.failures.is_empty()
    }

    fn status(&self) -> StandbyStatus {
        let (mut frontends, mut notes, mut has_failed) = (0, Vec::new(), false);
        for family in &self.loader.families {
            if let Some(failure) = &family.failure {
                notes.push(failure.reason.clone());
                has_failed = true;
            } else {
                frontends += family.mirror.frontends();
                notes.extend(family.mirror.notes());
            }
        }
        notes.dedup();
        let state = if self.loader.is_up() {
            StandbyState::Active
        } else if self.mode != StandbyMode::KeptUp {
            StandbyState::Off
        } else if self.rules.is_none() {
            StandbyState::Lifted
        } else if has_failed {
            StandbyState::Unavailable
        } else {
            notes.push(
                "nothing to copy: kube-proxy translates no Service with netfilter rules".into(),
            );
            StandbyState::Active
        };
        StandbyStatus { state, frontends, notes }
    }
}
