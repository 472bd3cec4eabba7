//! Each owner's row in `nfmend status`.

use std::sync::Arc;

use crate::guard::roster::OwnerId;
use crate::guard::schedule::Suspension;
use crate::guard::view::View;
use crate::model::key::Backend;
use crate::model::owner::Mode;
use crate::model::status::{OwnerStatus, State};

/// One entry for each owner that claims something on one of `backends`.
pub fn status(view: &View<'_>, backends: &[Backend]) -> Vec<OwnerStatus> {
    let (rules, mut live) = (view.rules, view.rules.totals().clone());
    for (key, _) in view.drift.iter() {
        let expected = rules.expected().get(key).map(Arc::as_ref);
        live.replace(rules, key, expected, rules.guarded_live(key).as_deref());
    }
    let mut statuses = Vec::new();
    for (id, owner) in view.roster.iter() {
        for &backend in backends {
            let is_shown = if owner.is_detected {
                rules.totals().has_objects_on(id, backend)
            } else {
                owner.claims_on(backend)
            };
            if is_shown {
                statuses.push(owner_status(view, id, backend, live.of(id, backend).fingerprint));
            }
        }
    }
    statuses
}

fn owner_status(
    view: &View<'_>,
    id: OwnerId,
    backend: Backend,
    live_fingerprint: u64,
) -> OwnerStatus {
    let (owner, is_gone) = (&view.roster[id], view.owners.is_gone(id));
    let total = view.rules.totals().of(id, backend);
    let drifted = view.drift.of(id).filter(|(key, _)| key.scope.backend == backend).count();
    let mut fights = view.schedule.fights.iter();
    let fight =
        fights.find(|(key, _)| key.scope.backend == backend && view.rules.concerns(key, id));
    let state = match view.schedule.suspension {
        _ if drifted == 0 && total.counts.values().all(|&count| count == 0) => State::Waiting,
        _ if view.owners.is_released(id) => State::Waiting,
        _ if owner.mode() == Mode::Audit => State::Audit,
        Some(Suspension::Audit) => State::Audit,
        Some(Suspension::Paused) => State::Paused,
        None if view.owners.has_stood_down(id, view.now) => State::StoodDown,
        None if fight.is_some() => State::Fighting,
        None => State::Guarding,
    };
    let counts = backend.usual_kinds().iter().map(|&kind| (kind, 0)).chain(total.counts);
    OwnerStatus {
        owner: owner.name.clone(),
        backend,
        state,
        in_sync: drifted == 0,
        mode: owner.mode(),
        // Nothing is amiss when Docker, say, is stopped and leaves its rules.
        running: (owner.profile.resident && !(owner.is_detected && is_gone)).then_some(!is_gone),
        objects: counts.map(|(kind, count)| (kind.to_owned(), count.unsigned_abs())).collect(),
        drifted,
        fingerprint: format!("{:016x}", total.fingerprint),
        live_fingerprint: format!("{live_fingerprint:016x}"),
        fighting_with: fight.map(|(_, writer)| writer.to_owned()),
    }
}
