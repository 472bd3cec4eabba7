//! Reports what someone has put in the way of Service traffic, and leaves it there.

use std::time::Instant;

use super::change::{Change, missing_from};
use super::drift::DriftReport;
use super::ruleset_state::OwnerId;
use super::{Action, Guard, jumps};
use crate::model::incident::{Drift, DriftKind};
use crate::model::key::Kind;
use crate::model::object::items_of;
use crate::model::update::Update;

impl Guard {
    pub(super) fn report_obstructions(
        &mut self,
        changes: &[Change],
        update: &Update,
        now: Instant,
    ) {
        let Some(proxy) = self.proxy() else { return };
        let shared = changes.iter().filter(|change| change.owner.is_none());
        let (keys, reasons): (Vec<_>, Vec<_>) =
            shared.filter_map(|it| Some((it.key.clone(), self.obstruction(proxy, it)?))).unzip();
        let Some(first) = keys.first() else { return };
        let (backend, owner) = (first.scope.backend, self.policy.owners[proxy].name.clone());
        let drift = Drift { backend, owner, kind: DriftKind::Obstructed, objects: keys.len() };
        let report = DriftReport::new(update, vec![drift], keys, now);
        self.actions
            .push(Action::Report(DriftReport { reason: reasons.into_iter().next(), ..report }));
    }

    /// Describes a new DROP policy, dormant table, or foreign rule ahead of kube-proxy's jumps.
    fn obstruction(&self, proxy: OwnerId, change: &Change) -> Option<String> {
        let (decoder, key, new) = (self.rules.decoder, &change.key, change.new.as_deref()?);
        let is_in_use = match key.kind {
            Kind::Table => self.rules.objects_of(proxy).any(|(other, _)| other.scope == key.scope),
            _ => self.rules.concerns(key, proxy),
        };
        if !is_in_use {
            return None;
        }
        let was_blocking = change.old.as_ref().is_some_and(|old| decoder.blocks_traffic(key, old));
        if decoder.blocks_traffic(key, new) && !was_blocking {
            return Some(format!(
                "not guarded, so left in place: {}",
                decoder.show_object(key, new)
            ));
        }
        // While the jumps are missing, a new rule is a reloading firewall's own.
        if self.drift.holds(key) {
            return None;
        }
        let guarded = items_of(self.rules.expected().get(key));
        let last_jump = new.items.iter().rposition(|rule| {
            jumps::contains(guarded, rule) && self.rules.jump_owner(key, rule) == Some(proxy)
        })?;
        let added = missing_from(&new.items[..last_jump], change.old_items());
        let ahead = added.into_iter().find(|rule| !jumps::contains(guarded, rule))?;
        Some(format!(
            "not guarded, so left ahead of the jumps: {}",
            decoder.show_item(key, new, ahead)
        ))
    }
}
