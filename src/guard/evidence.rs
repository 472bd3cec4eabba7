//! Judging a change whose writer is not known, by what a running owner never does to itself.
//!
//! Whatever could be the owner's work is followed, and kept as a suspect for the API to confirm
//! or contradict. Damage is replayed only if the owner cannot have written unseen; otherwise it
//! is held in doubt.

use std::time::Instant;

use super::change::{Change, missing_from};
use super::ruleset_state::OwnerId;
use super::{Action, Guard};
use crate::model::incident::Outcome;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Object, items_of};
use crate::model::owner::{Style, covered};
use crate::model::update::{Span, Update};
use crate::model::{HashMap, HashSet};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChangeClass {
    /// The owner may have done it.
    Plausible,
    /// The owner did not, and what it wrote last is what is expected.
    Tampering,
    /// An object or all its items went: damage if it is still needed.
    Loss,
}

/// What the whole of an update says about one owner.
struct Context<'a> {
    owner: OwnerId,
    own: &'a [&'a Change],
    changed: HashSet<&'a Key>,
    /// It took other people's objects or fixed ones too, as a flush does and an owner does not.
    is_indiscriminate: bool,
    is_same_run: bool,
}

impl Guard {
    /// Moves the expected state as far as the evidence allows. Returns the keys in doubt.
    pub(super) fn classify_unattributed(
        &mut self,
        owner: OwnerId,
        own: &[&Change],
        all: &[Change],
        update: &Update,
        now: Instant,
    ) -> Vec<Key> {
        let changed = own.iter().map(|change| &change.key).collect();
        let context = Context {
            owner,
            own,
            changed,
            is_indiscriminate: self.is_indiscriminate(owner, own, all),
            is_same_run: self.owner_states[owner].is_same_run(update.since),
        };
        let policy = self.policy.clone();
        let spec = &policy.owners[owner];
        if spec.is_pinned() {
            self.survey(owner, own, now);
            return Vec::new();
        }
        // An owner that is stopped or starting may be cleaning up after itself.
        let may_clean_up = spec.profile.resident && self.owner_states[owner].may_clean_up(now);
        let unsynced = self.unsynced_scopes(&context);
        let vouched = self.vouched_scopes(owner, &unsynced);

        let strays = self.strays(&context);

        let (mut plausible, mut tampered, mut lost) = (Vec::new(), Vec::new(), Vec::new());
        for &change in own {
            match self.read(&context, change, &unsynced, may_clean_up) {
                _ if strays.contains(&change.key) => tampered.push(change),
                ChangeClass::Plausible => plausible.push(change),
                ChangeClass::Tampering => tampered.push(change),
                ChangeClass::Loss => lost.push(change),
            }
        }
        for change in tampered.iter().filter(|change| change.owner.is_none()) {
            self.follow_jumps(owner, change, false, now);
        }
        self.follow_unverified(owner, &plausible, now);
        // A shared chain that lost only others' rules says nothing about this owner's losses.
        let hits_own = |change: &&Change| {
            change.owner.is_some()
                || change.new.is_none()
                || self.losers(change).any(|loser| loser == Some(owner))
        };
        let is_tampered = tampered.iter().any(hits_own);
        let (damaged, dropped) = self.sort_losses(&context, lost, is_tampered, update.span);
        self.follow_unverified(owner, &dropped, now);

        if update.span == Span::One || spec.profile.style == Style::Edits {
            return Vec::new();
        }
        // The API has no word on fixed objects, nor on much else that a stranger may have done
        // behind one of the owner's syncs.
        let is_odd = |change: &&Change| {
            covered(&spec.profile.static_objects, &change.key)
                && (change.is_loss() || context.is_same_run && change.changes_items())
        };
        let had_a_visitor = is_tampered && plausible.iter().any(|change| change.owner.is_some());
        if spec.profile.routes_services
            && !may_clean_up
            && (had_a_visitor || plausible.iter().any(is_odd))
        {
            self.actions.push(Action::Resync("someone else may have edited what it wrote".into()));
        }
        let earlier =
            self.drift.keys().into_iter().filter(|key| self.rules.owner_of(key) == Some(owner));
        let is_doubtful = |key: &Key| {
            let can_be_refilled =
                covered(&spec.profile.written_once, key) && self.rules.live.contains_key(key);
            !vouched.contains(&key.scope)
                && !covered(&spec.profile.static_objects, key)
                && !can_be_refilled
        };
        damaged.iter().map(|change| change.key.clone()).chain(earlier).filter(is_doubtful).collect()
    }

    /// On legacy iptables, a sync that leaves a dispatch chain empty shows nothing, so not even a
    /// resync would end the doubt about one. Once nothing else is in doubt, it is followed.
    pub(super) fn follow_invisible_syncs(&mut self, now: Instant) {
        let Some(proxy) = self.proxy().filter(|&id| self.drift.has_doubt(id)) else { return };
        let profile = &self.policy.owners[proxy].profile;
        let may_be_synced = |key: &Key| {
            covered(&profile.rewritten_on_sync, key)
                && !profile.is_sync_marker(key)
                && self.rules.live.get(key).is_some_and(|it| it.handle == 0 && key.is_in_table())
        };
        if !self.needs_resync(now) || !self.drift.doubted().all(may_be_synced) {
            return;
        }
        let mut released = Vec::new();
        for key in self.drift.doubted().cloned().collect::<Vec<_>>() {
            let earlier = self.rules.expect(&key, self.rules.live.get(&key).cloned());
            released.extend(self.rules.refs(&key, items_of(earlier.as_ref())));
        }
        self.drop_orphans(proxy, released);
        self.settle(None, Outcome::Resolved, now);
        self.actions.push(Action::Resync("someone else may have emptied one of its chains".into()));
    }

    /// Pins what a new claim finds.
    fn survey(&mut self, owner: OwnerId, own: &[&Change], now: Instant) {
        for change in own.iter().filter(|change| change.old.is_none()) {
            if !self.rules.expected().contains_key(&change.key) || change.owner.is_none() {
                self.follow(owner, &[change], now);
            }
        }
    }

    /// The owner, if any, of each rule that a shared chain lost.
    fn losers(&self, change: &Change) -> impl Iterator<Item = Option<OwnerId>> {
        let lost = missing_from(change.old_items(), change.new_items());
        lost.into_iter().map(|item| self.rules.jump_owner(&change.key, item))
    }

    fn is_indiscriminate(&self, owner: OwnerId, own: &[&Change], all: &[Change]) -> bool {
        let hits_others = |change: &Change| match change.owner {
            Some(other) => other != owner && change.is_loss(),
            None if change.new.is_none() => true,
            None => self.losers(change).any(|loser| loser != Some(owner)),
        };
        // An owner that tears down its chains unhooks them in a step of its own.
        let flushes_all = own.len() > 1
            && own.iter().all(|change| change.is_loss() && change.new.is_some())
            && own.iter().any(|change| change.owner.is_none());
        let fixed = &self.policy.owners[owner].profile.static_objects;
        flushes_all
            || own.iter().any(|change| change.is_loss() && covered(fixed, &change.key))
            || all.iter().filter(|change| change.key.kind != Kind::Set).any(hits_others)
    }

    /// New objects, in a table that it had before, of sorts that the owner makes only at its start
    /// or never: base chains, unused sets, and chains under a new name.
    fn strays<'a>(&self, context: &Context<'a>) -> HashSet<&'a Key> {
        let (profile, expected) =
            (&self.policy.owners[context.owner].profile, self.rules.expected());
        let is_new = |change: &&&Change| {
            let key = &change.key;
            let markers = profile.every_sync.iter().chain(&profile.full_sync);
            let mut markers = markers.filter_map(|marker| marker.key_in(&key.scope));
            change.old.is_none()
                && change.owner.is_some()
                && !expected.contains_key(key)
                && !covered(&profile.static_objects, key)
                && !covered(&profile.rewritten_on_sync, key)
                && markers.any(|marker| expected.contains_key(&marker))
        };
        let new: Vec<_> =
            context.own.iter().filter(|_| context.is_same_run).filter(is_new).collect();
        let all = || context.own.iter().take_while(|_| !new.is_empty());
        let used: HashSet<_> =
            all().flat_map(|change| self.rules.refs(&change.key, change.new_items())).collect();
        let old_handles: HashSet<_> = all()
            .filter(|change| change.key.kind == Kind::Chain && !change.reborn)
            .filter_map(|change| Some((&change.key.scope, change.old.as_ref()?.handle)))
            .filter(|(_, handle)| *handle != 0)
            .collect();
        let is_stray = |key: &Key, object: &Object| match key.kind {
            Kind::Chain => {
                object.is_base_chain || old_handles.contains(&(&key.scope, object.handle))
            }
            _ => !used.contains(key),
        };
        let is_one =
            |change: &&&&Change| change.new.as_ref().is_some_and(|new| is_stray(&change.key, new));
        new.iter().filter(is_one).map(|change| &change.key).collect()
    }

    /// The tables that the owner cannot have synced, because a chain that it refills on every
    /// sync still has rules from before.
    fn unsynced_scopes(&self, context: &Context<'_>) -> Vec<(Scope, usize)> {
        let markers = &self.policy.owners[context.owner].profile.every_sync;
        let tables = self.rules.live.keys().filter(|key| key.kind == Kind::Table);
        let mut unsynced = Vec::new();
        for scope in tables.map(|key| &key.scope).take_while(|_| !markers.is_empty()) {
            for (step, key) in markers
                .iter()
                .enumerate()
                .filter_map(|(step, marker)| Some((step, marker.key_in(scope)?)))
            {
                let survives = match context.own.iter().find(|change| change.key == key) {
                    Some(change) => change.is_in_place(),
                    None => items_of(self.rules.live.get(&key))
                        .first()
                        .is_some_and(|item| item.handle != 0),
                };
                unsynced.extend(survives.then(|| (scope.clone(), step)));
            }
        }
        unsynced
    }

    /// The tables whose expected state is current. A sync that never reached its first table
    /// did not reach the others, unless it was already under way.
    fn vouched_scopes(&self, owner: OwnerId, unsynced: &[(Scope, usize)]) -> Vec<Scope> {
        let markers = &self.policy.owners[owner].profile.every_sync;
        let mut vouched = Vec::new();
        for (scope, step) in unsynced {
            vouched.push(scope.clone());
            if !self.owner_states[owner].is_mid_sync(scope) {
                let later = markers[step + 1..].iter().filter_map(|marker| marker.table.as_deref());
                vouched.extend(later.map(|table| Scope::new(scope.backend, scope.family, table)));
            }
        }
        vouched
    }

    fn read(
        &self,
        context: &Context<'_>,
        change: &Change,
        unsynced: &[(Scope, usize)],
        may_clean_up: bool,
    ) -> ChangeClass {
        let (owner, key) = (&self.policy.owners[context.owner], &change.key);
        let tampering_if =
            |certain| if certain { ChangeClass::Tampering } else { ChangeClass::Plausible };
        if key.kind == Kind::Setting {
            return tampering_if(change.is_loss() && self.owner_states[context.owner].seen);
        }
        if may_clean_up || change.old.is_none() {
            return ChangeClass::Plausible;
        }
        if change.owner.is_none() {
            return tampering_if(owner.profile.direct || context.is_indiscriminate);
        }
        let rewrites = owner.style_of(key) == Style::Rewrites;
        let is_fixed = covered(&owner.profile.static_objects, key);
        let same_object = !change.reborn
            && change
                .old
                .as_ref()
                .zip(change.new.as_ref())
                .is_some_and(|(old, new)| old.handle == new.handle);
        let is_marker = |other: &&Change| {
            let markers = [&owner.profile.every_sync, &owner.profile.full_sync];
            other.key.scope == key.scope
                && other.is_refill()
                && markers.iter().any(|claims| covered(claims, &other.key))
        };
        let is_swept = || {
            change.new.is_some()
                && covered(&owner.profile.rewritten_on_sync, key)
                && context.own.iter().any(is_marker)
        };
        if rewrites
            && (change.is_in_place() || unsynced.iter().any(|(scope, _)| *scope == key.scope))
            || is_fixed && change.changes_attrs() && (same_object || context.is_same_run)
            || is_fixed && change.is_in_place() && !change.removed().is_empty()
            || is_fixed && change.is_loss() && !is_swept()
        {
            return ChangeClass::Tampering;
        }
        if change.is_loss() && !is_swept() { ChangeClass::Loss } else { ChangeClass::Plausible }
    }

    /// Splits losses into damage, and what the owner may have dropped.
    fn sort_losses<'a>(
        &self,
        context: &Context<'_>,
        lost: Vec<&'a Change>,
        with_tampering: bool,
        span: Span,
    ) -> (Vec<&'a Change>, Vec<&'a Change>) {
        let profile = &self.policy.owners[context.owner].profile;
        if lost.is_empty()
            || with_tampering && span == Span::One
            || !profile.routes_services && context.is_indiscriminate
        {
            return (lost, Vec::new());
        }
        if !profile.routes_services {
            return (Vec::new(), lost);
        }
        let mut wiped = self.wiped_kinds(context.owner, &lost);
        // kube-proxy deletes a Service's chains with its last element; `nft flush map` does not.
        if !with_tampering && lost.iter().any(|change| change.key.kind == Kind::Chain) {
            wiped.retain(|&kind| kind != Kind::Set);
        }
        // When it empties a map, it empties the chains that the map led to.
        let strands_chains = |change: &Change| {
            context.own.len() == lost.len()
                && self.rules.refs(&change.key, change.old_items()).any(|target| {
                    !context.changed.contains(&target) && !covered(&profile.static_objects, &target)
                })
                && lost.iter().all(|other| other.key.kind == Kind::Set)
        };
        let is_emptied_map = |change: &Change| change.key.kind == Kind::Set && change.new.is_some();
        // Without handles, a sync that leaves its marker chain as it was shows only this loss.
        let may_be_swept = |change: &Change| {
            !with_tampering
                && change.key.kind == Kind::Chain
                && change.new.is_some()
                && !change.has_handles()
                && covered(&profile.rewritten_on_sync, &change.key)
                && !profile.is_sync_marker(&change.key)
        };
        let may_be_emptied = |change: &&&Change| {
            may_be_swept(change)
                || is_emptied_map(change)
                    && !with_tampering
                    && !wiped.contains(&Kind::Set)
                    && !strands_chains(change)
        };
        let emptied: Vec<_> =
            lost.iter().filter(may_be_emptied).map(|change| &change.key).collect();
        let needed = self.rules.reachable(&emptied);
        let is_damage = |change: &&Change| match change.key.kind {
            kind if wiped.contains(&kind) => true,
            _ if may_be_swept(change) => false,
            _ if is_emptied_map(change) => strands_chains(change),
            _ => {
                needed.contains(&change.key)
                    && self.policy.owners[context.owner].style_of(&change.key) == Style::Rewrites
            }
        };
        let (damaged, dropped): (Vec<_>, Vec<_>) = lost.iter().copied().partition(is_damage);
        (damaged, dropped)
    }

    /// The kinds of which the owner would have nothing left on a back end, had it made these
    /// losses itself. There is always a Service, so it did not.
    fn wiped_kinds(&self, owner: OwnerId, lost: &[&Change]) -> Vec<Kind> {
        let by_key: HashMap<_, _> = lost.iter().map(|change| (&change.key, change)).collect();
        let remains = |key: &Key, object: &Object| match by_key.get(key) {
            Some(change) if change.new.is_none() => false,
            _ if key.kind != Kind::Set => true,
            Some(change) => !missing_from(&object.items, change.old_items()).is_empty(),
            None => !object.items.is_empty(),
        };
        let class = |key: &Key| (key.kind, key.scope.backend);
        let mut wiped: HashSet<_> = lost.iter().map(|change| class(&change.key)).collect();
        for (key, object) in self.rules.expected() {
            if wiped.contains(&class(key))
                && remains(key, object)
                && self.rules.owner_of(key) == Some(owner)
            {
                wiped.remove(&class(key));
            }
        }
        wiped.into_iter().map(|(kind, _)| kind).collect()
    }
}
