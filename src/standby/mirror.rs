//! Works out what a change of the rules means for one family's standby table. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::copy::{self, FrontendRules, HOOK_POINTS};
use super::exemptions::ExemptionRules;
use super::layout::{self, POSTROUTING, Role};
use super::table::Table;
use crate::model::HashMap;
use crate::model::key::{Family, Key};
use crate::model::object::Ruleset;
use crate::model::service::{Frontend, Protocol};
use crate::rules::dialect::Dialect;
use crate::rules::dispatch;
use crate::rules::dispatch::DispatchRules;
use crate::rules::masquerade::{Masquerade, masquerade};
use crate::rules::view::View;

const MAX_NAMED: usize = 8;
const MIN_FRONTEND: Frontend =
    Frontend { family: Family::Ipv4, protocol: Protocol::Tcp, address: None, port: 0 };

/// One family's copy of kube-proxy's forwarding.
pub struct Mirror {
    pub family: Family,
    pub table: Table,
    /// Whether the table notes which pod kube-proxy gives each client with session affinity.
    learns_affinity: bool,
    dispatch: DispatchRules,
    /// The fingerprints of what `dispatch` came from; `None` before the first look.
    dispatch_sources: Option<HashMap<Key, u64>>,
    masquerade: Option<Masquerade>,
    exemptions: [ExemptionRules; HOOK_POINTS.len()],
    masquerade_exemptions: ExemptionRules,
    /// For the hash of each key that a frontend's copy came from, the object's fingerprint then.
    /// Hashes, because there is a key for every endpoint in the cluster.
    readers: BTreeMap<(u64, Frontend), u64>,
    sources: HashMap<Frontend, Box<[u64]>>,
    hasher: RandomState,
    left_out: BTreeMap<Frontend, String>,
}

fn fingerprint(rules: &Ruleset, key: &Key) -> u64 {
    rules.get(key).map_or(0, |object| object.fingerprint(key))
}

impl Mirror {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            table: Table::new(family),
            learns_affinity: false,
            dispatch: DispatchRules::default(),
            dispatch_sources: None,
            masquerade: None,
            exemptions: Default::default(),
            masquerade_exemptions: ExemptionRules::default(),
            readers: BTreeMap::new(),
            sources: HashMap::default(),
            hasher: RandomState::default(),
            left_out: BTreeMap::new(),
        }
    }

    /// Brings `table` up to date. Of `live`, only base chains and other people's are read.
    pub fn follow(
        &mut self,
        dialect: &dyn Dialect,
        expected: &Ruleset,
        live: &Ruleset,
        changed: &[Key],
        learns_affinity: bool,
    ) {
        let view = View::new(dialect, expected).only(self.family);
        let changed = || changed.iter().filter(|key| view.covers(key));
        let mut stale = BTreeSet::new();
        if std::mem::replace(&mut self.learns_affinity, learns_affinity) != learns_affinity {
            stale.extend(self.dispatch.of.keys());
        }
        let moves_dispatch = |sources: &HashMap<Key, u64>| {
            changed().any(|key| match sources.get(key) {
                Some(before) => *before != fingerprint(expected, key),
                None => expected.get(key).is_some_and(|object| object.is_base_chain),
            })
        };
        let dispatch_moved = self.dispatch_sources.as_ref().is_none_or(moves_dispatch);
        if dispatch_moved {
            self.find_dispatch(&view, &mut stale);
        }
        for key in changed() {
            let hash = self.hasher.hash_one(key);
            let readers =
                self.readers.range((hash, MIN_FRONTEND)..).take_while(|((it, _), _)| *it == hash);
            let mut readers = readers.peekable();
            // They all saw the same version, so the first speaks for the rest.
            if readers.peek().is_some_and(|(_, before)| **before != fingerprint(expected, key)) {
                stale.extend(readers.map(|((_, frontend), _)| *frontend));
            }
        }
        let mut fingerprints = HashMap::default();
        for frontend in stale {
            self.copy(&view, frontend, &mut fingerprints);
        }
        let live = View::new(dialect, live);
        for rules in self.exemptions.iter_mut().chain([&mut self.masquerade_exemptions]) {
            if dispatch_moved || changed().any(|key| rules.depends_on(key)) {
                rules.look(&live);
            }
        }
        self.set_base_chains();
    }

    fn find_dispatch(&mut self, view: &View<'_>, stale: &mut BTreeSet<Frontend>) {
        let old = std::mem::replace(&mut self.dispatch, dispatch::find(view));
        self.masquerade = masquerade(view);
        self.masquerade_exemptions
            .aim(view, &Vec::from_iter(self.masquerade.iter().map(|it| &it.jump)));

        stale.extend(old.of.keys().filter(|frontend| !self.dispatch.of.contains_key(frontend)));
        for (point, rules) in HOOK_POINTS.iter().zip(&mut self.exemptions) {
            let mut jumps = Vec::new();
            for frontend in self.dispatch.of.keys() {
                let met = point.dispatch_rules(&self.dispatch, frontend);
                if !dispatch::same(&met, &point.dispatch_rules(&old, frontend)) {
                    stale.insert(*frontend);
                }
                for jump in met.iter().filter_map(|rule| rule.way.hops.first()) {
                    if !jumps.contains(&jump) {
                        jumps.push(jump);
                    }
                }
            }
            rules.aim(view, &jumps);
        }
        let read = std::mem::take(&mut self.dispatch.read);
        let tables: Vec<_> = view.entry_tables();
        let sourced = |key: Key| {
            let fingerprint = fingerprint(view.rules, &key);
            (key, fingerprint)
        };
        self.dispatch_sources = Some(read.into_iter().chain(tables).map(sourced).collect());
    }

    fn copy(&mut self, view: &View<'_>, frontend: Frontend, known: &mut HashMap<u64, u64>) {
        let mut read = Vec::new();
        let copy = copy::copy(view, &self.dispatch, &frontend, &mut read);
        for hash in self.sources.remove(&frontend).unwrap_or_default() {
            self.readers.remove(&(hash, frontend));
        }
        let mut sources = Vec::new();
        for key in &read {
            let hash = self.hasher.hash_one(key);
            let fingerprint = *known.entry(hash).or_insert_with(|| fingerprint(view.rules, key));
            if self.readers.insert((hash, frontend), fingerprint).is_none() {
                sources.push(hash);
            }
        }
        if !sources.is_empty() {
            self.sources.insert(frontend, sources.into());
        }
        self.left_out.remove(&frontend);
        let mut copy = copy.unwrap_or_else(|reason| {
            self.left_out.insert(frontend, reason);
            FrontendRules::default()
        });
        if !self.learns_affinity {
            copy.affinity.clear();
        }
        self.table.put(frontend, &copy);
    }

    fn set_base_chains(&mut self) {
        let mut chains = Vec::new();
        for (index, (point, rules)) in HOOK_POINTS.into_iter().zip(&self.exemptions).enumerate() {
            let roles = [Role::Shapes(index), Role::NatShapes];
            let maps = self.table.maps(if point.nat { &roles } else { &roles[..1] });
            if !maps.is_empty() {
                let rules = layout::lookup_rules(self.family, point, &rules.exempt, &maps);
                chains.push(layout::base_chain(point, rules));
            }
        }
        if let Some(masquerade) = &self.masquerade {
            let rules = layout::masquerade_rules(
                self.family,
                masquerade,
                &self.masquerade_exemptions.exempt,
            );
            chains.push(layout::base_chain(POSTROUTING, rules));
        }
        let maps = self.table.maps(&[Role::Affinity]);
        if !maps.is_empty() {
            chains.extend(layout::affinity_base_chains(self.family, &maps));
        }
        self.table.set_base_chains(chains);
    }

    fn is_shut(&self) -> bool {
        self.exemptions[0].is_shut() && self.exemptions[1].is_shut()
    }

    fn masquerades_alike(&self) -> bool {
        self.masquerade.as_ref().is_some_and(|masquerade| masquerade.is_understood)
    }

    /// Whether the frontends that it holds are served for every client, as kube-proxy serves them.
    pub fn is_exact(&self) -> bool {
        let exemptions = [&self.exemptions[0], &self.exemptions[1], &self.masquerade_exemptions];
        self.masquerades_alike() && exemptions.into_iter().all(ExemptionRules::is_exact)
    }

    /// Whether kube-proxy has no Service in this family. It writes its chains all the same.
    pub fn is_unused(&self) -> bool {
        self.dispatch.of.is_empty()
    }

    pub fn left_out(&self) -> impl Iterator<Item = &Frontend> {
        self.left_out.keys()
    }

    pub fn frontends(&self) -> usize {
        if self.is_shut() { 0 } else { self.table.translated().count() }
    }

    pub fn notes(&self) -> Vec<String> {
        let family = self.family;
        let exemptions = HOOK_POINTS
            .iter()
            .zip(&self.exemptions)
            .chain([(&POSTROUTING, &self.masquerade_exemptions)]);
        let mut notes: Vec<_> =
            exemptions.filter_map(|(point, rules)| rules.note(*point)).collect();
        for (frontend, reason) in self.left_out.iter().take(MAX_NAMED) {
            let rules = self.dispatch.of.get(frontend).into_iter().flatten();
            let service = rules.filter_map(|rule| rule.service.as_deref()).next();
            let service = service.map(|name| format!(" of {name}")).unwrap_or_default();
            notes.push(format!("leaves out {frontend}{service}: {reason}"));
        }
        if let more @ 1.. = self.left_out.len().saturating_sub(MAX_NAMED) {
            notes.push(format!("leaves out {more} more {family} frontends"));
        }
        if self.frontends() > 0 && !self.masquerades_alike() {
            notes.push(format!(
                "may not masquerade {family} traffic as kube-proxy does: its rules for that are \
                 missing or of an unknown form"
            ));
        }
        if !self.learns_affinity
            && let count @ 1.. = self.table.sticky()
        {
            notes.push(format!(
                "may pick another pod than kube-proxy did on {count} {family} frontend(s) with \
                 session affinity; `standby = true` keeps the pod"
            ));
        }
        notes
    }
}
