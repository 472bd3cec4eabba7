//! Whose a rule in a built-in chain is when it jumps to no chain, such as Docker's masquerading.

use super::Guard;
use super::change::{Change, missing_from};
use super::observe::Role;
use super::ruleset_state::OwnerId;
use crate::model::HashSet;
use crate::model::key::Key;
use crate::model::object::{Item, Object, items_of};
use crate::model::owner::Style;

impl Guard {
    /// Gives each new plain rule to the owner that wrote it, or may have and is known to write such.
    pub(super) fn assign_plain_rules(&mut self, changes: &[Change], roles: &[Role]) {
        let owners = self.policy.owners.clone();
        let mut candidates: Vec<_> = owners.iter().enumerate().collect();
        candidates
            .retain(|(id, owner)| roles[*id] != Role::Foreign && !owner.plain_rules.is_empty());
        for change in changes.iter().filter(|it| !candidates.is_empty() && it.owner.is_none()) {
            let Some(chain) = change.new.as_ref().filter(|it| it.is_base_chain) else { continue };
            let key = &change.key;
            for rule in missing_from(&chain.items, change.old_items()) {
                if !self.rules.decoder.refs(key, rule).is_empty()
                    || self.rules.jump_owner(key, rule).is_some()
                {
                    continue;
                }
                let line = self.show_plain_rule(key, chain, rule);
                let is_its = candidates.iter().find(|(id, owner)| {
                    // A bridge can have any name. An owner that rewrites whole tables writes other
                    // people's rules too.
                    let wrote_it = owner.is_detected
                        && roles[*id] == Role::Owner
                        && owner.profile.style == Style::Edits;
                    owner.claims_on(key.scope.backend) && (wrote_it || owner.has_plain_rule(&line))
                });
                if let Some(&(owner, _)) = is_its {
                    self.rules.plain_rules.entry(key.clone()).or_default().insert(rule.hash, owner);
                }
            }
        }
    }

    pub(super) fn show_plain_rule(&self, key: &Key, chain: &Object, rule: &Item) -> String {
        format!("-t {} {}", key.scope.table, self.rules.decoder.show_item(key, chain, rule))
    }

    /// Forgets the plain rules that their owners have removed. An `accept --undo`, or a removal
    /// that is taken back, may need them.
    pub(super) fn expire_plain_rules(&mut self) {
        let mut all = std::mem::take(&mut self.rules.plain_rules);
        all.retain(|key, owners| {
            let accepted = self.accepted.iter().filter(|it| it.key == *key).map(|it| &it.earlier);
            let removed = self.removals.iter().filter(|it| it.key == *key).map(|it| &it.before);
            let earlier = accepted.chain(removed).flat_map(|version| items_of(version.as_ref()));
            let kept =
                items_of(self.rules.expected().get(key)).iter().chain(self.rules.retired(key));
            let kept: HashSet<_> = kept.chain(earlier).map(|rule| rule.hash).collect();
            owners.retain(|hash, _| kept.contains(hash));
            !owners.is_empty()
        });
        self.rules.plain_rules = all;
    }

    pub(super) fn plain_rules(&self) -> impl Iterator<Item = (&Key, u64, OwnerId)> {
        let chains = self.rules.plain_rules.iter();
        chains
            .flat_map(|(key, owners)| owners.iter().map(move |(&hash, &owner)| (key, hash, owner)))
    }
}
