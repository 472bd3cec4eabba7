//! Why a drifted object is not being repaired, and what to say of those that stay drifted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Schedule, Suspension};
use crate::guard::drift::{DriftTracker, Drifted, IncidentId};
use crate::guard::owners::Owners;
use crate::guard::roster::OwnerId;
use crate::model::incident::{Outcome, Would};
use crate::model::key::Key;
use crate::model::owner::Mode;

/// How long an object that may be stale waits for the API before it is reported.
const MAX_API_WAIT: Duration = Duration::from_secs(5);
/// A lock that is held for longer than this is reported.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(1);

/// Why an object is not being repaired.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    Suspended(Suspension),
    StoodDown,
    /// Since then it is known that its owner may have written unseen.
    MaybeStale(Instant),
    Refused(String),
    Fight,
}

impl Hold {
    /// For an operator.
    fn reason(&self) -> &str {
        match self {
            Self::Suspended(Suspension::Audit) => "nfmend only audits",
            Self::Suspended(Suspension::Paused) => "nfmend is paused",
            Self::StoodDown => "its owner has been gone too long for its rules to be replayed",
            Self::MaybeStale(_) => {
                "its owner may have written unseen, so there is nothing safe to replay"
            }
            Self::Refused(reason) => reason,
            Self::Fight => "another program keeps undoing its repair",
        }
    }
}

/// All that holds repairs back at one moment. It only reads.
pub struct Holds<'a> {
    pub(super) schedule: &'a Schedule,
    pub(super) owners: &'a Owners,
    pub(super) drift: &'a DriftTracker,
    pub(super) now: Instant,
    /// `nfmend repair` overrides audit mode, a pause and a fight.
    pub(super) is_ordered: bool,
}

impl<'a> Holds<'a> {
    /// Each drifted object, and what holds it back.
    pub fn all(&self) -> impl Iterator<Item = (&'a Key, Option<Hold>)> {
        self.drift.iter().map(|(key, drifted)| (key, self.on_object(key, drifted)))
    }

    pub fn has_drifted(&self, key: &Key) -> bool {
        self.drift.holds(key)
    }

    /// Why nothing of an owner's may be written now.
    pub fn on_owner(&self, owner: OwnerId) -> Option<Hold> {
        if self.is_ordered {
            return self.owners.has_stood_down(owner, self.now).then_some(Hold::StoodDown);
        }
        self.standing(owner)
    }

    /// As `on_owner`, but `nfmend repair` lifts nothing: it raises no standby and asks for no resync.
    fn standing(&self, owner: OwnerId) -> Option<Hold> {
        if let Some(suspension) = self.schedule.suspension {
            return Some(Hold::Suspended(suspension));
        }
        if self.owners.roster()[owner].mode() == Mode::Audit {
            return Some(Hold::Suspended(Suspension::Audit));
        }
        self.owners.has_stood_down(owner, self.now).then_some(Hold::StoodDown)
    }

    fn on_object(&self, key: &Key, drifted: &Drifted) -> Option<Hold> {
        if let Some(suspension) = self.schedule.suspension.filter(|_| !self.is_ordered) {
            return Some(Hold::Suspended(suspension));
        }
        // A shared chain is repaired as long as one of the owners with jumps in it is guarded.
        if !drifted.is_cleanup
            && drifted.owners.iter().all(|&owner| self.on_owner(owner).is_some())
            && let Some(&owner) = drifted.owners.first()
        {
            return self.on_owner(owner);
        }
        if let Some(since) = drifted.maybe_stale {
            return Some(Hold::MaybeStale(since));
        }
        let backs_off = self.schedule.fights.backs_off_until(key).is_some_and(|it| self.now < it);
        if backs_off && !self.is_ordered {
            return Some(Hold::Fight);
        }
        let refusal = self.schedule.retries.refusal(key).filter(|it| self.now < it.retry_at)?;
        Some(Hold::Refused(refusal.reason.clone()))
    }

    /// kube-proxy, if its rules would be repaired now.
    pub fn guarded_proxy(&self) -> Option<OwnerId> {
        self.owners.roster().proxy().filter(|&proxy| self.standing(proxy).is_none())
    }

    /// Whether audit mode is why kube-proxy's rules would not be repaired.
    pub fn only_audits_services(&self) -> bool {
        let hold = self.owners.roster().proxy().and_then(|proxy| self.standing(proxy));
        hold == Some(Hold::Suspended(Suspension::Audit))
    }

    /// Whether the standby may serve the expected state: only if the guard would replay it.
    pub fn can_serve(&self) -> bool {
        self.guarded_proxy().is_some_and(|proxy| !self.drift.has_maybe_stale(proxy))
    }

    /// The incidents that are to be reported while they are open, each with its reason.
    pub fn lasting(&self) -> BTreeMap<IncidentId, (Outcome, String)> {
        let mut reasons = BTreeMap::new();
        for (key, drifted) in self.drift.iter() {
            if self.drift.is_unreported(drifted, self.schedule.retries.refusal(key).is_some())
                && let Some(reason) = self.lasting_hold(key, drifted)
            {
                reasons.insert(drifted.incident, reason);
            }
        }
        reasons
    }

    /// What to report of a hold, unless it may end in a moment.
    fn lasting_hold(&self, key: &Key, drifted: &Drifted) -> Option<(Outcome, String)> {
        let has_failed = self.schedule.retries.get(key).is_some_and(|it| {
            it.count > 1 || it.locked_since.is_some_and(|since| self.now >= since + MAX_LOCK_WAIT)
        });
        match self.on_object(key, drifted)? {
            Hold::Refused(reason) if has_failed => {
                Some((Outcome::Failed, format!("{key}: {reason}")))
            }
            Hold::MaybeStale(since) if !self.has_api_had_time(since) => None,
            Hold::Refused(_) | Hold::Fight => None,
            hold => Some((Outcome::Reported, hold.reason().to_owned())),
        }
    }

    /// For each drifted object, why even `nfmend repair` would leave it, if it would.
    pub fn despite_order(self) -> Vec<Option<String>> {
        let ordered = Self { is_ordered: true, ..self };
        ordered.all().map(|(_, hold)| Some(hold?.reason().to_owned())).collect()
    }

    /// What nfmend would have done about `keys`. `None` unless audit mode holds some of them back.
    pub fn would(&self, keys: &[Key]) -> Option<Would> {
        let (mut is_audited, mut restorable, mut doubtful) = (false, 0, 0);
        for (key, drifted) in keys.iter().filter_map(|key| Some((key, self.drift.get(key)?))) {
            if self.on_object(key, drifted) != Some(Hold::Suspended(Suspension::Audit)) {
                continue;
            }
            is_audited = true;
            if drifted.owners.iter().all(|&owner| self.owners.has_stood_down(owner, self.now)) {
                continue;
            }
            if drifted.maybe_stale.is_none() {
                restorable += 1;
            } else if self.owners.roster().proxy().is_some_and(|it| drifted.owners.contains(&it)) {
                doubtful += 1;
            }
        }
        is_audited.then_some(match (restorable, doubtful) {
            (0, 0) => Would::Nothing,
            (_, 0) => Would::Restore(restorable),
            _ if self.schedule.has_api => Would::RestoreIfConfirmed(restorable + doubtful),
            _ => Would::Resync,
        })
    }

    fn has_api_had_time(&self, since: Instant) -> bool {
        self.now >= since + if self.schedule.has_api { MAX_API_WAIT } else { Duration::ZERO }
    }

    /// Since when some of kube-proxy's damage has been held back only because it may be stale.
    pub fn maybe_stale_since(&self) -> Option<Instant> {
        self.drift.of(self.guarded_proxy()?).filter_map(|(_, drifted)| drifted.maybe_stale).min()
    }

    /// Whether some of kube-proxy's damage may be stale, and the API has had its time to say.
    pub fn has_nothing_to_replay(&self) -> bool {
        self.maybe_stale_since().is_some_and(|since| self.has_api_had_time(since))
    }

    /// Whether there is damage that only kube-proxy can mend.
    pub fn needs_resync(&self) -> bool {
        self.has_nothing_to_replay() || self.is_proxy_repair_refused()
    }

    /// Whether the kernel has refused one of kube-proxy's objects more than once, lock waits aside.
    fn is_proxy_repair_refused(&self) -> bool {
        let Some(proxy) = self.guarded_proxy() else { return false };
        let repairs = self.drift.of(proxy).filter(|(_, drifted)| !drifted.is_cleanup);
        let mut attempts = repairs.filter_map(|(key, _)| self.schedule.retries.get(key));
        attempts.any(|it| it.refusal.is_some() && it.count > 1 && it.locked_since.is_none())
    }

    /// Whether any of an owner's restored objects still waits to be taken out.
    pub fn is_cleaning_up(&self, owner: OwnerId) -> bool {
        let mut own = self.drift.of(owner);
        own.any(|(key, drifted)| drifted.is_cleanup && self.schedule.retries.refusal(key).is_none())
    }
}
