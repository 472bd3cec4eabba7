//! What the loop may ask of a guard. Nothing here changes it.

use std::time::Instant;

use super::node::comparison::StoreSnapshot;
use super::{DriftSnapshot, Guard, Saved, inspect, judge, plan};
use crate::model::HashSet;
use crate::model::key::{Backend, Key};
use crate::model::object::{Ruleset, Version};
use crate::model::status::OwnerStatus;
use crate::model::update::{Plan, Writer};

impl Guard {
    /// What the next start needs. Cheap: it shares the objects.
    pub fn save(&self) -> Saved {
        let mut saved = Saved::default();
        self.rules.save(&mut saved);
        self.owners.save(&mut saved);
        self.drift.save(&self.rules, &mut saved);
        saved
    }

    /// Rises whenever there is something new to save.
    pub fn revision(&self) -> u64 {
        self.rules.revision() + self.owners.revision()
    }

    /// Everything in the store, as last read.
    pub fn live(&self) -> &Ruleset {
        self.rules.live()
    }

    /// The owners' objects, and the shared chains with only the guarded jumps.
    pub fn expected(&self) -> &Ruleset {
        self.rules.expected()
    }

    /// The expected state, less what a wipe would not bring back.
    pub fn protected(&self) -> Ruleset {
        inspect::protected(&self.rules, &self.owners)
    }

    /// One entry for each owner that claims something on one of `backends`.
    pub fn status(&self, backends: &[Backend], now: Instant) -> Vec<OwnerStatus> {
        inspect::status(&self.view(now), backends)
    }

    /// Conditions that last, and that an operator should know of.
    pub fn warnings(&self, now: Instant) -> impl Iterator<Item = String> {
        let slow = self.slow_script(now).map(|script| {
            format!("a repair waits for {} to finish, since it has flushed chains that it may yet delete", script.name())
        });
        self.drift.editors.warnings().chain(slow)
    }

    /// Whether an owner, by its place in the policy, has anything here.
    pub fn holds_objects_of(&self, place: usize) -> bool {
        self.owners.roster().ids().get(place).is_some_and(|&id| self.rules.totals().has_objects(id))
    }

    /// Rises with each update that touches an owner's objects.
    pub fn updates_to(&self, owner: &str) -> u64 {
        self.owners.roster().named(owner).map_or(0, |id| self.owners.state(id).updates)
    }

    pub fn has_drift(&self) -> bool {
        !self.drift.is_empty()
    }

    pub fn has_proxy_drift(&self) -> bool {
        self.proxy().is_some_and(|proxy| self.drift.affects(proxy))
    }

    pub fn drift_snapshot(&self) -> DriftSnapshot {
        DriftSnapshot::new(&self.rules, &self.drift)
    }

    /// An owner's drifted objects whose writer is unknown.
    pub fn unattributed_drift(&self, owner: &str) -> HashSet<Key> {
        inspect::unattributed_drift(&self.rules, &self.drift, owner)
    }

    /// Whether a repair is waiting for a writer to finish.
    pub fn is_waiting(&self, now: Instant) -> bool {
        self.schedule.is_waiting(&self.drift, now)
    }

    /// The script that a repair has been waiting for so long that it is no longer about to start.
    pub fn slow_script(&self, now: Instant) -> Option<&Writer> {
        self.schedule.writers.slow_script(now).filter(|_| self.has_drift())
    }

    /// When a held repair comes due.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.schedule.next_due(&self.drift, now)
    }

    /// Whether the rules that route Services would be repaired now.
    pub fn guards_services(&self, now: Instant) -> bool {
        self.holds(now).guarded_proxy().is_some()
    }

    /// Whether audit mode is why they would not.
    pub fn only_audits_services(&self, now: Instant) -> bool {
        self.holds(now).only_audits_services()
    }

    /// How many chains that route Services this store holds.
    pub fn service_objects(&self) -> usize {
        self.proxy().map_or(0, |proxy| self.rules.totals().chains_of(proxy))
    }

    /// Whether the standby may serve the expected state.
    pub fn can_serve(&self, now: Instant) -> bool {
        self.holds(now).can_serve()
    }

    /// Whether an on-demand standby should be up.
    pub fn needs_standby(&self) -> bool {
        self.schedule.standby.is_raised() || self.schedule.writers.is_wrapped()
    }

    /// Whether there is damage that only kube-proxy can mend.
    pub fn needs_resync(&self, now: Instant) -> bool {
        self.holds(now).needs_resync()
    }

    /// When the last of kube-proxy's drifted objects was damaged.
    pub fn proxy_damaged_at(&self) -> Option<Instant> {
        self.drift.newest(self.proxy()?)
    }

    /// Whether kube-proxy may keep a canary chain in this store.
    pub fn may_have_canary(&self) -> bool {
        plan::canaries::may_exist(&self.rules)
    }

    pub fn is_canary_deletion(&self, plan: &Plan) -> bool {
        plan::canaries::is_deletion(plan, &self.rules)
    }

    /// Whether kube-proxy has started under nfmend's eyes, and has written nothing to this store.
    pub fn is_proxy_starting(&self) -> bool {
        self.proxy().is_some_and(|proxy| self.owners.state(proxy).is_starting)
    }

    /// When a kube-proxy that started under nfmend's eyes first wrote to this store.
    pub fn proxy_first_write(&self) -> Option<Instant> {
        self.owners.state(self.proxy()?).first_write
    }

    /// Whether kube-proxy has been gone so long that its expected rules say nothing of the Services.
    pub fn has_proxy_stood_down(&self, now: Instant) -> bool {
        self.proxy().is_some_and(|proxy| self.owners.has_stood_down(proxy, now))
    }

    /// This store as it is to be compared with the API.
    pub fn snapshot(&self) -> StoreSnapshot {
        inspect::for_api(&self.rules, &self.drift, &self.unchecked)
    }

    /// Whether some writes of unknown origin wait for the API's word.
    pub fn has_unverified(&self) -> bool {
        !self.rules.undo_log().unverified().is_empty()
    }

    /// Whether a comparison with the API has repairs to settle.
    pub fn has_unchecked_repairs(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// The drifted objects that an `accept` would take: one owner's, or all.
    pub fn acceptable(&self, owner: Option<&str>) -> Vec<Key> {
        judge::accept::acceptable(self.owners.roster(), &self.drift, owner)
    }

    /// For each drifted object, why `nfmend repair` would leave it, if it would.
    pub fn repair_obstacles(&self, now: Instant) -> Vec<Option<String>> {
        self.holds(now).despite_order()
    }

    /// How many objects `Input::UndoAccept` would take back.
    pub fn undoable(&self) -> usize {
        judge::accept::undoable(&self.rules, &self.owners).count()
    }

    /// kube-proxy's objects as they were before an `accept` that it has not synced over.
    pub fn before_accept(&self) -> impl Iterator<Item = (&Key, &Version)> {
        inspect::before_accept(&self.rules, &self.owners)
    }
}
