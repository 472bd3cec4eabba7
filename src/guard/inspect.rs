//! What the guard can tell without changing anything.

use std::sync::Arc;
use std::time::Instant;

use super::book::OwnerId;
use super::cases::Verdict;
use super::change::{Change, missing_from};
use super::standing::Brake;
use super::{Action, Guard, jumps};
use crate::model::diff::{Step, steps};
use crate::model::incident::{Drift, DriftKind};
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Item, Object, items_of};
use crate::model::status::{Difference, OwnerStatus, State};
use crate::model::update::Update;

const MOST_LINES: usize = 200;

/// The kinds that a back end's gauges show even at zero.
fn usual_kinds(backend: Backend) -> &'static [&'static str] {
    match backend {
        Backend::IptablesNft | Backend::IptablesLegacy => &["chain", "rule", "jump"],
        Backend::Nftables => &["table", "chain", "rule", "set", "element"],
        Backend::Ipvs => &["virtual-server", "element"],
        Backend::Ipset => &["set", "element"],
        Backend::Address => &["address"],
        Backend::Route => &["route", "ip-rule"],
        Backend::Sysctl => &["setting"],
    }
}

impl Guard {
    /// One entry for each owner that claims something on one of `backends`.
    pub fn status(&self, backends: &[Backend], now: Instant) -> Vec<OwnerStatus> {
        let mut live_tallies = self.book.tallies.clone();
        for key in self.cases.drifted.keys() {
            self.book.count(
                &mut live_tallies,
                key,
                self.book.expected().get(key).map(Arc::as_ref),
                -1,
            );
            self.book.count(&mut live_tallies, key, self.book.guarded_live(key).as_deref(), 1);
        }
        let mut statuses = Vec::new();
        for (id, owner) in self.policy.owners.iter().enumerate() {
            for &backend in backends
                .iter()
                .filter(|backend| owner.claims.iter().any(|claim| claim.backends.contains(backend)))
            {
                let [tally, live] = [&self.book.tallies, &live_tallies]
                    .map(|tallies| tallies.get(&(id, backend)).cloned().unwrap_or_default());
                let here = |key: &Key| key.scope.backend == backend;
                let drifted = self
                    .cases
                    .drifted
                    .iter()
                    .filter(|(key, drifted)| here(key) && drifted.owners.contains(&id))
                    .count();
                let fight =
                    self.fights.fights.iter().find(|(key, _)| here(key) && self.concerns(key, id));
                let is_empty = tally.counts.values().all(|&count| count == 0) && drifted == 0;
                let zeros = usual_kinds(backend).iter().map(|&kind| (kind, 0));
                statuses.push(OwnerStatus {
                    owner: owner.name.clone(),
                    backend,
                    state: match self.brake {
                        _ if is_empty => State::Waiting,
                        Some(Brake::Audit) => State::Audit,
                        Some(Brake::Paused) => State::Paused,
                        None if self.has_stood_down(id, now) => State::StoodDown,
                        None if fight.is_some() => State::Fighting,
                        None => State::Guarding,
                    },
                    in_sync: drifted == 0,
                    running: None,
                    objects: zeros
                        .chain(tally.counts)
                        .map(|(kind, count)| (kind.to_owned(), count.unsigned_abs()))
                        .collect(),
                    drifted,
                    fingerprint: format!("{:016x}", tally.fingerprint),
                    live_fingerprint: format!("{:016x}", live.fingerprint),
                    fighting_with: fight.map(|(_, fight)| fight.writer.clone()),
                });
            }
        }
        statuses
    }

    fn concerns(&self, key: &Key, owner: OwnerId) -> bool {
        let jumps_there = || {
            items_of(self.book.expected().get(key))
                .iter()
                .any(|item| self.book.jump_owner(key, item) == Some(owner))
        };
        self.book.owner_of(key).map_or_else(jumps_there, |holder| holder == owner)
    }

    pub fn has_drift(&self) -> bool {
        !self.cases.drifted.is_empty()
    }

    pub fn drifted(&self) -> Vec<Key> {
        let mut keys = self.cases.keys();
        keys.sort();
        keys
    }

    /// How one drifted object differs, in its stock tool's syntax.
    pub fn difference(&self, key: &Key) -> Difference {
        let (lens, live) = (self.book.lens, self.book.guarded_live(key));
        let (live, expected) = (live.as_deref(), self.book.expected().get(key).map(Arc::as_ref));
        let is_owned = self.book.owner_of(key).is_some();
        let mut lines = Vec::new();
        if live
            .zip(expected)
            .is_none_or(|(live, expected)| is_owned && live.attrs != expected.attrs)
        {
            lines.extend(expected.map(|object| format!("- {}", lens.show_object(key, object))));
            lines.extend(live.map(|object| format!("+ {}", lens.show_object(key, object))));
        }
        let nothing = Object::default();
        let (live, expected) = (live.unwrap_or(&nothing), expected.unwrap_or(&nothing));
        let mut edits =
            steps(&live.items, &expected.items).into_iter().filter_map(|step| match step {
                Step::Add(item) => Some(('-', expected, item)),
                Step::Remove(item) => Some(('+', live, item)),
                Step::Keep(_) => None,
            });
        lines.extend(
            edits.by_ref().take(MOST_LINES).map(|(sign, object, item)| {
                format!("{sign} {}", lens.show_item(key, object, item))
            }),
        );
        lines.extend(
            Some(edits.count()).filter(|&more| more > 0).map(|more| format!("  and {more} more")),
        );
        let owners = self.cases.drifted.get(key).into_iter().flat_map(|drifted| &drifted.owners);
        let owner =
            owners.map(|&id| self.policy.owners[id].name.as_str()).collect::<Vec<_>>().join(", ");
        Difference { owner, backend: key.scope.backend, object: key.to_string(), lines }
    }

    /// Reports what someone has put in the way of Service traffic, and leaves it there.
    pub(super) fn note_obstructions(&mut self, changes: &[Change], update: &Update, now: Instant) {
        let Some(id) = self.policy.owners.iter().position(|owner| owner.habits.routes_services)
        else {
            return;
        };
        let shared = changes.iter().filter(|change| change.owner.is_none());
        let found: Vec<_> = shared
            .filter_map(|change| Some((change.key.clone(), self.obstruction(id, change)?)))
            .collect();
        let Some((first, reason)) = found.first().cloned() else { return };
        let owner = self.policy.owners[id].name.clone();
        let drift = vec![Drift {
            backend: first.scope.backend,
            owner,
            kind: DriftKind::Obstructed,
            objects: found.len(),
        }];
        let verdict =
            Verdict::new(update, drift, found.into_iter().map(|(key, _)| key).collect(), now);
        self.actions.push(Action::Report(Verdict { reason: Some(reason), ..verdict }));
    }

    fn obstruction(&self, owner: OwnerId, change: &Change) -> Option<String> {
        let (lens, key, new) = (self.book.lens, &change.key, change.new.as_deref()?);
        let is_in_use = match key.kind {
            Kind::Table => self.book.objects_of(owner).any(|(other, _)| other.scope == key.scope),
            _ => self.concerns(key, owner),
        };
        if !is_in_use {
            return None;
        }
        if lens.shuts_out(key, new)
            && !change.old.as_ref().is_some_and(|old| lens.shuts_out(key, old))
        {
            return Some(format!("not guarded, so left in place: {}", lens.show_object(key, new)));
        }
        let guarded = items_of(self.book.expected().get(key));
        let last_jump = new.items.iter().rposition(|item| {
            jumps::contains(guarded, item) && self.book.jump_owner(key, item) == Some(owner)
        })?;
        let is_foreign = |item: &&Item| !jumps::contains(guarded, item);
        let ahead = missing_from(&new.items[..last_jump], change.old_items())
            .into_iter()
            .find(is_foreign)?;
        Some(format!(
            "not guarded, so left ahead of the jumps: {}",
            lens.show_item(key, new, ahead)
        ))
    }
}
