//! What nfmend would have done about drift, had it not been told only to audit.

use std::time::Instant;

use super::Guard;
use super::hold::Hold;
use super::owner_state::Suspension;
use crate::model::incident::Would;
use crate::model::key::Key;

impl Guard {
    /// `None` unless audit mode is what holds some of `keys` back.
    pub(super) fn would(&self, keys: &[Key], now: Instant) -> Option<Would> {
        let (mut is_audited, mut restorable, mut doubtful) = (false, 0, 0);
        for (key, drifted) in keys.iter().filter_map(|key| self.drift.drifted.get_key_value(key)) {
            if self.hold(key, drifted, now) != Some(Hold::Suspended(Suspension::Audit)) {
                continue;
            }
            is_audited = true;
            if drifted.owners.iter().all(|&owner| self.has_stood_down(owner, now)) {
                continue;
            }
            if drifted.maybe_stale.is_none() {
                restorable += 1;
            } else if self.proxy().is_some_and(|proxy| drifted.owners.contains(&proxy)) {
                doubtful += 1;
            }
        }
        is_audited.then_some(match (restorable, doubtful) {
            (0, 0) => Would::Nothing,
            (_, 0) => Would::Restore(restorable),
            _ if self.policy.has_api => Would::RestoreIfConfirmed(restorable + doubtful),
            _ => Would::Resync,
        })
    }

    /// Whether audit mode is why kube-proxy would not be asked to resync.
    pub fn only_audits_services(&self, now: Instant) -> bool {
        let hold = self.proxy().and_then(|proxy| self.hold_on(proxy, now));
        hold == Some(Hold::Suspended(Suspension::Audit))
    }
}
