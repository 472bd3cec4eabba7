//! Every decision about one kernel store. No I/O and no clock: an `Input` and the time go into
//! `Guard::handle`, and `Action`s come out. The methods in `queries` only read.
//!
//! `Guard` decides nothing itself. It routes each input to these parts, which own their fields:
//!
//! | part | job |
//! | --- | --- |
//! | `judge` | Rules on each change: is it followed, or is it drift? It only reads. |
//! | `expected` | Holds the live and the expected state, and alone applies rulings to them. |
//! | `owners` | Knows whether each owner runs, and how far its syncs have come. |
//! | `drift` | Groups what differs into incidents. |
//! | `schedule` | Says when to repair, and when to raise the standby. |
//! | `plan` | Turns drift into a transaction. It only reads. |
//! | `node` | Decides what concerns all of a node's stores together. |

#![forbid(unsafe_code)]

pub mod attribution;
mod change;
mod drift;
mod expected;
mod inspect;
mod judge;
mod jumps;
mod message;
pub mod node;
mod owners;
mod plan;
mod queries;
mod repair_check;
mod roster;
mod ruling;
mod saved;
mod schedule;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::attribution::is_same_operation;
use self::change::Change;
pub use self::drift::DriftReport;
use self::drift::{Cause, DriftTracker, IncidentId};
use self::expected::Rulesets;
pub use self::inspect::DriftSnapshot;
use self::judge::{Case, Role, Roles, ownership, teardown, unattributed, unused};
use self::message::IsCarried;
pub use self::message::{Action, Input, Policy};
use self::node::comparison::Reversal;
use self::owners::Owners;
use self::repair_check::{MISSED_ELEMENTS, RepairCheck, RepairResult, UncheckedRepairs};
use self::roster::{OwnerId, Roster};
use self::ruling::{Effect, Ruling};
pub use self::saved::{Saved, SavedRules};
use self::schedule::Schedule;
pub use self::schedule::Suspension;
use self::schedule::hold::Holds;
pub use self::schedule::holdoff::AwaitedWriter;
use self::view::View;
use crate::model::decoder::RuleDecoder;
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::Item;
use crate::model::owner::Presence;
use crate::model::reason::Reason;
use crate::model::service::DesiredState;
use crate::model::update::{ApplyError, Plan, Update, Writer};

/// One store's live and expected rules, and all that is decided about them.
pub struct Guard {
    policy: Policy,
    rules: Rulesets,
    owners: Owners,
    drift: DriftTracker,
    schedule: Schedule,
    unchecked: UncheckedRepairs,
    /// What has come of the input that is being handled.
    actions: Vec<Action>,
}

impl Guard {
    pub fn new(decoder: &'static dyn RuleDecoder, policy: Policy, now: Instant) -> Self {
        let roster = Arc::new(Roster::default().with(&policy.owners));
        Self {
            rules: Rulesets::new(decoder, roster.clone()),
            owners: Owners::new(roster, policy.stand_down_after, now),
            drift: DriftTracker::default(),
            schedule: Schedule::new(policy.has_api),
            unchecked: UncheckedRepairs::default(),
            actions: Vec::new(),
            policy,
        }
    }

    /// Takes one input, and returns what is to be done about it.
    #[must_use]
    pub fn handle(&mut self, input: Input<'_>, now: Instant) -> Vec<Action> {
        match input {
            Input::Restore(saved, since) => {
                self.owners.restore(&saved);
                self.load(&saved, since, now);
            }
            Input::WipeUnderWay if self.can_serve(now) => self.schedule.standby.raise(),
            Input::WipeUnderWay => {}
            Input::Update(update) => self.observe(update, now),
            Input::Retry => self.schedule.retries.retry_all(now),
            Input::InitialReadDone => self.rules.end_initial_read(),
            Input::CaughtUp { desired, standby_load, is_carried } => {
                self.ask_standby(is_carried, now);
                self.repair(desired, standby_load, now);
            }
            Input::UntrackedWrite(writer) => self.schedule.writers.note_write(writer, now),
            Input::Suspects(writer) => self.schedule.writers.note_suspects(writer),
            Input::WriterIdle(writer) => self.schedule.writers.note_idle(writer),
            Input::Applied { plan, answer, sent } => self.applied(plan, answer, sent, now),
            Input::Presence(presence) => self.set_presence(presence, now),
            Input::Synced(backend) => {
                if let Some(proxy) = self.proxy() {
                    self.owners.note_backend(proxy, backend);
                }
            }
            Input::Suspension(suspension) => self.schedule.suspension = suspension,
            Input::RepairOrdered(is_ordered) => self.schedule.is_ordered = is_ordered,
            Input::Wrap(is_wrapped) => self.schedule.writers.set_wrapped(is_wrapped, now),
            Input::Verified(taken) => self.rules.mark_verified(taken),
            Input::Contradicted(reversal) => self.revert(reversal, now),
            Input::RepairsChecked(check) => self.correct_repairs(check, now),
            Input::PrepareRestart => {
                self.conclude(
                    judge::faults::before_restart(&self.view(now)),
                    Outcome::Resolved,
                    now,
                );
            }
            Input::DeleteCanaries => self.schedule.canaries.request(now),
            Input::Obsolete { owner, is_obsolete } => self.forget(owner, is_obsolete, now),
            Input::Accept(owner) => self.accept(owner, now),
            Input::ForgetAccept => self.rules.forget_accept(),
            Input::UndoAccept => {
                self.enforce(judge::accept::undo(&self.view(now)), now);
                self.settle_unexplained(now, Outcome::Resolved, now);
                self.schedule.note_drift(&self.rules, &self.drift, now);
            }
            Input::Faults(found) => {
                if let Some(proxy) = self.proxy().filter(|&id| !self.drift.affects(id)) {
                    self.rules.note_faults(proxy, found);
                }
            }
            Input::Reconfigure(policy) => self.reconfigure(policy, now),
            Input::Tick => self.tick(now),
        }
        self.take_actions()
    }

    fn take_actions(&mut self) -> Vec<Action> {
        for action in &mut self.actions {
            match action {
                // A decision is made before the drift that it causes is on record.
                Action::Decided(decision) => self.drift.note(decision.reason, &decision.key),
                Action::Report(report) if !report.follow_up => {
                    report.unguarded = self.drift.unguarded.take_lost(report, &self.rules);
                }
                _ => {}
            }
        }
        std::mem::take(&mut self.actions)
    }

    fn proxy(&self) -> Option<OwnerId> {
        self.owners.roster().proxy()
    }

    fn holds(&self, now: Instant) -> Holds<'_> {
        self.schedule.holds(&self.owners, &self.drift, now)
    }

    // Rulings

    fn view(&self, now: Instant) -> View<'_> {
        let Self { rules, owners, drift, schedule, policy, .. } = self;
        View {
            roster: owners.roster(),
            owners,
            rules,
            drift,
            schedule,
            has_api: policy.has_api,
            now,
        }
    }

    /// Hands each ruling to the part that it is for.
    fn enforce<'a>(&mut self, rulings: impl IntoIterator<Item = Ruling<'a>>, now: Instant) {
        for ruling in rulings {
            self.actions.extend(Action::decided(ruling.reason, &ruling.keys));
            match ruling.effect {
                Effect::None => {}
                Effect::Amend(_) => self.rules.apply(ruling),
                Effect::Follow(owner, changes) => self.follow(ruling.reason, owner, &changes, now),
                Effect::MaybeStale => self.drift.doubt(ruling.keys),
                Effect::Resync(why) => self.actions.push(Action::Resync(why.to_owned())),
            }
        }
    }

    /// Brings the record of drift up to date with the rulesets. Returns the incident of new drift.
    fn settle(
        &mut self,
        cause: Option<Cause<'_>>,
        outcome: Outcome,
        now: Instant,
    ) -> Option<IncidentId> {
        let changed = self.rules.settle(now);
        let settled = self.drift.update(&self.rules, changed, cause, outcome, now);
        self.schedule.retries.forget(&settled.mended);
        self.actions.extend(Action::decided(Reason::ForeignRuleReturned, &settled.overtaken));
        self.actions.extend(settled.reports.into_iter().map(Action::Report));
        settled.incident
    }

    /// Settles drift that has been there `since` then, and that no single update explains.
    fn settle_unexplained(&mut self, since: Instant, outcome: Outcome, now: Instant) {
        let update = &Update::unexplained(Writer::Unknown(None), since);
        self.settle(Some(Cause { update, incident: None }), outcome, now);
    }

    /// Enforces rulings that are nfmend's own doing, so that any drift they leave is no incident.
    fn conclude<'a>(
        &mut self,
        rulings: impl IntoIterator<Item = Ruling<'a>>,
        outcome: Outcome,
        now: Instant,
    ) {
        self.enforce(rulings, now);
        self.settle(None, outcome, now);
    }

    // Updates

    fn observe(&mut self, mut update: Update, now: Instant) {
        let mut changes = self.rules.record(std::mem::take(&mut update.changes));
        if update.writer == Writer::Nfmend {
            self.owners.note_update(self.rules.by_owner(&changes).keys());
            self.settle(None, Outcome::Repaired, now);
            return self.schedule.note_drift(&self.rules, &self.drift, now);
        }
        let (roster, faults) = (self.owners.roster().clone(), self.rules.standing_faults());
        let roles = judge::roles(&self.view(now), &update.writer);
        let strangers = self.assign_owners(&mut changes, &roles, now);
        if matches!(update.writer, Writer::Unknown(_))
            && !self.rules.is_initial_read()
            && self.owners.note_strangers(&strangers, now)
        {
            self.actions.push(Action::FindOwners);
        }
        self.drift.unguarded.note(&changes, &update.writer, &self.owners, now);
        self.enforce([judge::reencoded::judge(&self.view(now), &changes)], now);
        self.enforce([ownership::plain_rules(&self.view(now), &changes, &roles)], now);

        let by_owner = self.rules.by_owner(&changes);
        self.owners.note_update(by_owner.keys());
        let cases = judge::cases(&roster, &self.drift, by_owner, &roles, &changes, &update);
        cases.iter().for_each(|case| self.judge(case, now));
        let earlier = self.schedule.writers.incident_of(&update.writer);
        let cause = Cause { update: &update, incident: earlier };
        let incident = self.settle(Some(cause), Outcome::Resolved, now);
        self.yield_faulty_objects(&faults, &roles, now);

        let damage = judge::damage_to_wait_for(&self.drift, &cases, incident.is_some());
        if !damage.is_empty() {
            let is_joined = incident.is_some() && incident == earlier;
            let reason = if is_joined { Reason::SameOperation } else { Reason::WaitedForWriter };
            self.enforce([Ruling::stand(reason, &damage)], now);
            self.schedule.writers.note_damage(&update, &damage, incident, now);
        } else if incident.is_some()
            || !changes.is_empty() && changes.iter().all(|it| it.owner.is_none())
        {
            self.schedule.writers.note_write(&update.writer, now);
        }
        if !cases.is_empty() {
            self.schedule.note_drift(&self.rules, &self.drift, now);
        }
    }

    /// Returns the new objects whose names alone do not make them an owner's.
    fn assign_owners(
        &mut self,
        changes: &mut Vec<Change>,
        roles: &Roles,
        now: Instant,
    ) -> Vec<Key> {
        changes.sort_by_key(|change| change.key.kind != Kind::Table);
        let strangers = ownership::strangers(&self.view(now), changes, roles);
        self.enforce([ownership::disown(&strangers)], now);
        if self.rules.has_foreign() {
            let taken = ownership::taken_over(&self.view(now), changes, roles);
            self.enforce(ownership::take_over(&self.view(now), &taken, strangers.clone()), now);
            self.rules.update_owners(changes, taken);
        }
        strangers
    }

    /// Asks the judge that suits the owner and the writer.
    fn judge(&mut self, case: &Case<'_>, now: Instant) {
        if case.role == Role::Owner {
            self.owners.note_setup(case.id, now);
            return self.enforce([judge::strict::judge(&self.view(now), case)], now);
        }
        if self.owners.roster().is_restore_only(case.id) {
            return self.enforce(judge::restore_only::judge(&self.view(now), case), now);
        }
        let mut case = case.clone();
        if let Some(found) = teardown::judge(&self.view(now), &case) {
            self.owners.note_teardown(case.id, &found.removals, found.remover);
            self.enforce([found.ruling], now);
            self.enforce([unused::jumps_to_deleted(&self.view(now), &found.removals)], now);
            case.own = found.rest;
        }
        if case.role == Role::Foreign {
            self.enforce([judge::strict::judge(&self.view(now), &case)], now);
            let editor = judge::strict::editor(&self.view(now), &case);
            let warning = editor.and_then(|it| self.drift.editors.count(&case.owner.name, it, now));
            self.actions.extend(warning.map(Action::Warn));
        } else if case.owner.is_pinned() {
            self.enforce([unattributed::pin_new_objects(&self.view(now), &case)], now);
        } else {
            let (rulings, remainder) = unattributed::judge(&self.view(now), &case);
            self.enforce(rulings, now);
            self.enforce(unattributed::judge_remainder(&self.view(now), remainder), now);
        }
    }

    fn follow(&mut self, reason: Reason, owner: OwnerId, changes: &[&Change], now: Instant) {
        let is_damaged = self.drift.affects(owner);
        let mut released =
            self.rules.targets(changes.iter().filter(|_| is_damaged).map(|it| &it.key));
        self.enforce(judge::follow::judge(&self.view(now), reason, owner, changes), now);
        let synced = self.note_writes(owner, changes, now);
        if !is_damaged {
            return;
        }
        let emptied = unused::emptied_by_sync(&self.view(now), owner, &synced);
        released.extend(self.rules.targets(&emptied.keys));
        // A chain that the sync has no use for would otherwise count as maybe stale for ever.
        released.extend(self.drift.maybe_stale().filter(|it| synced.contains(&it.scope)).cloned());
        self.enforce([emptied], now);
        self.enforce([unused::used_after_all(&self.view(now), owner, changes)], now);
        self.enforce([unused::jumps_to_deleted(&self.view(now), changes)], now);
        self.enforce(
            [unused::drop_orphans(&self.view(now), self.expected(), owner, released)],
            now,
        );
    }

    /// Tells the other parts of an owner's writes. Returns the tables in which they were a sync.
    fn note_writes(&mut self, owner: OwnerId, changes: &[&Change], now: Instant) -> Vec<Scope> {
        let sync = self.owners.note_writes(owner, changes, now);
        if !sync.overlapping.is_empty() {
            // A full sync in nftables mode deletes only the elements that it listed at its start.
            let is_checked = self.unchecked.note_gap();
            let effect = if is_checked { Effect::None } else { Effect::Resync(MISSED_ELEMENTS) };
            self.enforce([Ruling::new(Reason::SyncListedTheGap, sync.overlapping, effect)], now);
        }
        if self.proxy() == Some(owner) {
            // kube-proxy deletes unused chains in a transaction of their own, ahead of a sync.
            let written = changes.iter().filter(|it| it.owner.is_some() && it.new.is_some());
            written.for_each(|change| self.unchecked.note_sync(&change.key.scope));
        }
        if let Some(backend) = self.owners.backend_shown_by(owner, changes)
            && !self.rules.is_initial_read()
            && self.owners.note_backend(owner, backend)
        {
            self.actions.push(Action::Synced(backend));
        }
        sync.tables
    }

    fn yield_faulty_objects(&mut self, faults: &[Key], roles: &Roles, now: Instant) {
        let rulings = judge::faults::judge(&self.view(now), faults, roles);
        // Their incidents may end here, before `take_actions` adds reasons to those that are open.
        for ruling in &rulings {
            ruling.keys.iter().for_each(|key| self.drift.note(ruling.reason, key));
        }
        self.conclude(rulings, Outcome::Accepted, now);
    }

    // Repairs

    /// A script may pause for long only while the standby carries all that was lost.
    fn ask_standby(&mut self, is_carried: IsCarried<'_>, now: Instant) {
        if self.has_drift()
            && self.schedule.writers.depends_on_standby(now)
            && is_carried(&self.drift.keys(), self.expected(), self.live())
        {
            self.schedule.writers.note_carried(now);
        }
    }

    /// Waits for the writers, repairs what can be repaired, and reports the rest.
    fn repair(
        &mut self,
        desired: Option<&DesiredState>,
        standby_load: Option<Duration>,
        now: Instant,
    ) {
        for &owner in self.owners.roster().clone().ids() {
            self.clean_up(owner, now);
        }
        let is_waiting = self.is_waiting(now);
        // While it waits, only the standby needs the API's word.
        if let Some(desired) = desired.filter(|_| !is_waiting || !self.can_serve(now)) {
            self.prune(desired, now);
        }
        self.conclude(
            unattributed::staleness::invisible_syncs(&self.view(now)),
            Outcome::Resolved,
            now,
        );
        let repair_starts = self.schedule.writers.quiet_until(now).unwrap_or(now);
        self.schedule.standby.decide(&self.drift, standby_load, repair_starts);
        if is_waiting {
            let writers = self.schedule.writers.awaited_writers(now).into_iter();
            return self.actions.extend(writers.map(|writer| Action::WatchWriter(writer.into())));
        }
        let whole = plan::repair(&self.rules, &self.holds(now));
        let mut plan = plan::parts::first_part(whole, self.schedule.parts.max_items(), &self.rules);
        if plan.is_empty() {
            self.schedule.note_nothing_to_repair();
            self.report_held(now);
            if self.schedule.suspension.is_none() {
                plan =
                    self.schedule.canaries.take_due(|| plan::canaries::deletion(&self.rules), now);
            }
        }
        self.actions.extend((!plan.is_empty()).then_some(Action::Apply(plan)));
    }

    /// Takes out what was restored for an owner that is not coming back to it, and gives up the
    /// back ends that it has left.
    fn clean_up(&mut self, owner: OwnerId, now: Instant) {
        let restored = self.owners.take_unwanted_restores(owner, now);
        if !restored.is_empty() {
            self.conclude(
                [teardown::withdraw(&self.view(now), owner, &restored)],
                Outcome::Accepted,
                now,
            );
            self.drift.mark_cleanup(restored.keys());
        }
        if let Some(used) = self.owners.state(owner).moved_to
            && !self.holds(now).is_cleaning_up(owner)
        {
            self.owners.end_move(owner);
            let ruling = teardown::leave_other_backends(&self.view(now), owner, used);
            self.conclude([ruling], Outcome::Accepted, now);
        }
    }

    /// Checks damage that is old or may be stale against the API. Fresh damage by a known writer is
    /// not held up for this.
    fn prune(&mut self, desired: &DesiredState, now: Instant) {
        let Some(proxy) = self.proxy().filter(|&id| self.drift.affects(id)) else { return };
        let is_recent = judge::api::is_recent_enough(&self.view(now), proxy, desired);
        if self.holds(now).on_owner(proxy).is_some() {
            // The view must be fit for use the moment that a pause ends, or a repair is ordered.
            let has_doubt =
                self.drift.of(proxy).any(|(_, it)| it.maybe_stale > Some(desired.as_of));
            self.actions.extend((!is_recent || has_doubt).then_some(Action::Confirm));
        } else if is_recent
            && let Some(was_maybe_stale) = self.drift.mark_pruned(proxy, desired.as_of, now)
        {
            let rulings = judge::api::prune(&self.view(now), proxy, desired, was_maybe_stale);
            self.conclude(rulings, Outcome::Resolved, now);
        }
    }

    /// Reports the drift that is left when nothing more can be planned.
    fn report_held(&mut self, now: Instant) {
        // Drift that nothing holds back and no plan covers must not go unreported.
        if self.holds(now).all().all(|(_, hold)| hold.is_none()) {
            self.drift.mark_maybe_stale(&self.drift.keys(), now);
        }
        for mut report in self.drift.report(self.holds(now).lasting()) {
            report.would = self.holds(now).would(&report.keys);
            self.actions.push(Action::Report(report));
        }
        if self.policy.has_api && self.holds(now).maybe_stale_since().is_some() {
            self.actions.push(Action::Confirm);
        }
    }

    /// Takes the kernel's answer to a plan that was handed over at `sent`.
    fn applied(
        &mut self,
        plan: &Plan,
        answer: &Result<(), ApplyError>,
        sent: Instant,
        now: Instant,
    ) {
        if self.is_canary_deletion(plan) {
            return self.schedule.canaries.note_answer(answer, now);
        }
        self.actions.extend(self.schedule.note_answer(plan, answer, &self.rules, &self.drift, now));
        if answer.is_err() {
            return;
        }
        self.drift.note_repair(plan, sent, now);
        let checked = self.proxy().filter(|_| self.policy.has_api);
        for edit in plan {
            let holder = self.rules.owner_of(&edit.key);
            self.owners.note_repair(edit, holder, self.drift.restored_for(&edit.key), now);
            if checked.is_some() && holder == checked {
                self.unchecked.note_repair(edit, now);
            }
        }
    }

    // The API, the operator and the clock

    fn revert(&mut self, reversal: &Reversal, now: Instant) {
        if let Some((ruling, since)) = judge::api::revert(&self.view(now), reversal) {
            self.enforce([ruling], now);
            self.settle_unexplained(since, Outcome::Resolved, now);
        }
    }

    fn correct_repairs(&mut self, check: &RepairCheck, now: Instant) {
        match &check.result {
            _ if !self.unchecked.is_current(check) => {}
            RepairResult::Clean => {
                let ruling = judge::api::drop_unlisted(&self.view(now), &self.unchecked);
                self.conclude(ruling, Outcome::Resolved, now);
                self.unchecked.clear();
            }
            RepairResult::Stale(edits) => {
                let rulings = judge::api::correct(&self.view(now), &self.unchecked, edits);
                self.conclude(rulings, Outcome::Resolved, now);
            }
            _ => {}
        }
    }

    fn set_presence(&mut self, presence: &[Presence], now: Instant) {
        for owner in self.owners.set_presence(presence, now) {
            if self.drift.affects(owner) {
                self.conclude(
                    [teardown::drop_drift(&self.view(now), owner)],
                    Outcome::Accepted,
                    now,
                );
            }
        }
        let keys = self.owners.take_first_writes();
        if !keys.is_empty() {
            self.conclude(
                [ownership::first_writes(&self.view(now), &keys)],
                Outcome::Resolved,
                now,
            );
        }
    }

    fn forget(&mut self, owner: &str, is_obsolete: &dyn Fn(&Key, &Item) -> bool, now: Instant) {
        let Some(owner) = self.owners.roster().named(owner) else { return };
        self.conclude(
            judge::departed::judge(&self.view(now), owner, is_obsolete),
            Outcome::Resolved,
            now,
        );
        // The rules of a pod that has gone were no damage.
        self.actions.retain(|it| !matches!(it, Action::Report(report) if !report.has_had_effect()));
    }

    fn accept(&mut self, owner: Option<&str>, now: Instant) {
        self.enforce([judge::accept::judge(&self.view(now), owner)], now);
        self.conclude(
            [judge::accept::pinned_additions(&self.view(now), owner)],
            Outcome::Accepted,
            now,
        );
        if owner.is_none_or(|name| self.owners.roster().named(name) == self.proxy()) {
            self.rules.mark_verified(now);
            self.schedule.fights = Default::default();
        }
    }

    fn tick(&mut self, now: Instant) {
        self.rules.tick(now);
        self.drift.tick(now);
        self.schedule.tick(&self.drift, now);
        if self.unchecked.expire(now) {
            self.enforce([Ruling::resync(Reason::SyncListedTheGap, MISSED_ELEMENTS)], now);
        }
    }

    /// What the new owners claim is expected as it is; drift that they still claim stays drift.
    fn reconfigure(&mut self, policy: Policy, now: Instant) {
        let saved = (policy.owners != self.policy.owners).then(|| self.save());
        let roster = Arc::new(self.owners.roster().with(&policy.owners));
        self.owners.reconfigure(roster.clone(), policy.stand_down_after, now);
        self.schedule.reconfigure(policy.has_api);
        self.policy = policy;
        if let Some(saved) = saved {
            self.drift.reconfigure(&roster);
            self.rules.reconfigure(roster);
            self.load(&saved, now, now);
        }
    }

    /// Takes up where a guard left off at `since`.
    fn load(&mut self, saved: &Saved, since: Instant, now: Instant) {
        let mut objects = self.rules.load_live(saved);
        let roles = self.owners.roster().ids().iter().map(|&id| (id, Role::Unknown)).collect();
        if saved.foreign.is_none() {
            self.assign_owners(&mut objects, &roles, now);
        }
        self.enforce([ownership::plain_rules(&self.view(now), &objects, &roles)], now);
        self.rules.load_expected(saved);
        self.drift.restore(saved);
        self.settle_unexplained(since, Outcome::Accepted, now);
        self.schedule.note_drift(&self.rules, &self.drift, now);
    }
}
