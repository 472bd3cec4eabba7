//! The standby's thread: it traces the rules that the loop hands over, and talks to the kernel.

use std::collections::BTreeSet;
use std::io;
use std::mem::take;
use std::time::Instant;

use super::loader::{FamilyStandby, Loader};
use super::mirror::Mirror;
use super::pinned::Offered;
use super::shared::{Coverage, Request, Shared, Snapshot, State, lock};
use super::{dialect, layout};
use crate::kernel::conntrack;
use crate::kernel::nftables::session::Session;
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Difference, Object, Ruleset, put};
use crate::model::status::{StandbyMode, StandbyState, StandbyStatus};
use crate::owners::{is_kube_proxys, kube_proxy};

/// More stays than this cannot pass while an incident waits to be written up.
const MAX_HISTORY: usize = 32;

struct Worker {
    loader: Loader,
    rules: Option<Snapshot>,
    /// The live objects of `rules` that can exempt traffic from kube-proxy's rules.
    exempting: Ruleset,
    mode: StandbyMode,
    is_raised: bool,
    /// kube-proxy was in an iptables mode when its rules were last seen.
    is_iptables: bool,
    offered: Offered,
    /// The failures that the loop has been told of.
    told: BTreeSet<String>,
}

/// Serves requests until one says to stop.
pub fn run(shared: &Shared, session: Session, wake: impl Fn()) {
    let mut worker = Worker {
        loader: Loader::new(session),
        rules: None,
        exempting: Ruleset::default(),
        mode: StandbyMode::Never,
        is_raised: false,
        is_iptables: false,
        offered: Offered::default(),
        told: BTreeSet::new(),
    };
    loop {
        let mut state = shared.wait(worker.loader.next_due(), |state| state.requested > state.done);
        let (number, pending) = (state.requested, &mut state.request);
        let request = Request {
            starts_afresh: take(&mut pending.starts_afresh),
            rules: pending.rules.clone(),
            foreign_write: pending.foreign_write.take(),
            ..*pending
        };
        drop(state);
        if request.is_stopping {
            return worker.loader.lower();
        }

        let foreign_write = request.foreign_write;
        let mut left = foreign_write.map_or_else(Instant::now, |write| write.since);
        worker.check_tables(&request);
        worker.follow(request);
        worker.loader.update();
        let is_wanted = worker.is_raised || worker.is_kept_up();
        let stayed = is_wanted && worker.loader.is_up();
        let arrived = if is_wanted {
            worker.loader.raise()
        } else {
            if worker.loader.is_up() {
                left = Instant::now();
            }
            worker.loader.lower();
            worker.loader.prepare();
            None
        };
        if foreign_write.is_some() {
            match worker.loader.delete_old_copies() {
                Ok(copies) => worker.offered.note(&layout::udp_routes(&copies)),
                Err(error) => tracing::warn!(%error, "cannot look for old copies of the standby"),
            }
        }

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
            *released = conntrack::release_each(&worker.loader.translated()).unwrap_or_default();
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

/// Whether kube-proxy writes these rules with iptables.
fn is_iptables(expected: &Ruleset) -> bool {
    [Backend::IptablesNft, Backend::IptablesLegacy].into_iter().any(|backend| {
        let tables = [Family::Ipv4, Family::Ipv6].map(|it| Scope::new(backend, it, "nat"));
        tables.iter().any(|nat| expected.contains_key(&nat.key(Kind::Chain, kube_proxy::SERVICES)))
    })
}

impl Worker {
    /// In nftables mode, what flushes kube-proxy's table mostly takes an unowned standby with it,
    /// and one that is up slows kube-proxy's syncs. So there `auto` waits for the damage.
    fn is_kept_up(&self) -> bool {
        self.mode == StandbyMode::KeptUp || self.mode == StandbyMode::Auto && self.is_iptables
    }

    /// Finds out what other programs have done to the tables.
    fn check_tables(&mut self, request: &Request) {
        let was_raised = std::mem::replace(&mut self.is_raised, request.is_raised);
        if let Some(write) = request.foreign_write {
            self.loader.note_foreign_write(write);
        }
        if request.foreign_write.is_some() || self.is_raised && !was_raised {
            self.loader.note_deletions();
        }
    }

    fn follow(&mut self, request: Request) {
        let mut is_stale = std::mem::replace(&mut self.mode, request.mode) != request.mode;
        self.loader.set_owned(self.mode == StandbyMode::KeptUp);
        if request.starts_afresh {
            self.loader.clear();
            (self.rules, self.exempting, is_stale) = (None, Ruleset::default(), true);
        }
        let Some(rules) = request.rules else { return };
        let earlier = self.rules.replace(rules.clone()).unwrap_or_default();
        let written = rules.expected.differences(&earlier.expected);
        let mut changed: Vec<_> = written.map(|it| it.key.clone()).collect();
        let live = rules.live.differences(&earlier.live);
        for Difference { key, .. } in live.chain(rules.untracked.differences(&earlier.untracked)) {
            let version = rules.live.get(key).or_else(|| rules.untracked.get(key));
            let version = version.filter(|object| may_exempt(key, object)).cloned();
            if put(&mut self.exempting, key, version.clone()) != version {
                changed.push(key.clone());
            }
        }
        if !is_stale && changed.is_empty() {
            return;
        }
        self.is_iptables = is_iptables(&rules.expected);
        // Only a table that is up beside kube-proxy's rules sees which pods they pick.
        let (dialect, learns_affinity) = (dialect(rules.is_legacy()), self.is_kept_up());
        for FamilyStandby { mirror, .. } in &mut self.loader.families {
            mirror.follow(dialect, &rules.expected, &self.exempting, &changed, learns_affinity);
        }
    }

    fn free_pinned_flows(&mut self) -> io::Result<()> {
        let mirrors = self.loader.families.iter().map(|family| &family.mirror);
        // Without kube-proxy's rules, nothing says which endpoints have been removed.
        if mirrors.clone().all(|mirror| mirror.table.is_empty()) {
            return Ok(());
        }
        let current = mirrors.flat_map(Mirror::udp_routes).collect();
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
        let exact =
            all.clone().filter(|it| it.is_up() && it.mirror.is_exact() || it.mirror.is_unused());
        let whole = exact.clone().filter(|it| it.is_up() && it.mirror.carries_other_owners());
        state.history.push_back(Coverage {
            with_other_owners: whole.map(|family| family.mirror.family).collect(),
            since,
            until: None,
            is_legacy: rules.is_legacy(),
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
        } else if !self.is_kept_up() {
            StandbyState::Off
        } else if self.rules.is_none() {
            StandbyState::Lifted
        } else if has_failed {
            StandbyState::Unavailable
        } else if self.mode == StandbyMode::Auto {
            StandbyState::Off
        } else {
            notes.push(
                "nothing to copy: kube-proxy translates no Service with netfilter rules".into(),
            );
            StandbyState::Active
        };
        StandbyStatus { state, frontends, notes }
    }
}
