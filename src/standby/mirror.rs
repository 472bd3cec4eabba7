//! Works out what a change of the rules means for one family's standby table. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::copy::{self, Copy, LANES};
use super::gates::Gate;
use super::layout::{self, POSTROUTING};
use super::table::Table;
use crate::model::HashMap;
use crate::model::key::{Family, Key, Scope};
use crate::model::object::Ruleset;
use crate::model::service::{Frontend, Protocol};
use crate::model::update::Plan;
use crate::rules::NftLens;
use crate::rules::doors::{self, Doors};
use crate::rules::masquerade::{Masquerade, masquerade};
use crate::rules::view::View;

const MOST_NAMED: usize = 8;
const LEAST: Frontend =
    Frontend { family: Family::Ipv4, protocol: Protocol::Tcp, address: None, port: 0 };

pub struct Mirror {
    family: Family,
    table: Table,
    doors: Doors,
    /// The fingerprints of what `doors` came from; `None` before the first look.
    door_sources: Option<HashMap<Key, u64>>,
    masquerade: Option<Masquerade>,
    gates: [Gate; LANES.len()],
    masquerade_gate: Gate,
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
    pub fn new(scope: Scope) -> Self {
        Self {
            family: scope.family,
            table: Table::new(scope),
            doors: Doors::default(),
            door_sources: None,
            masquerade: None,
            gates: Default::default(),
            masquerade_gate: Gate::default(),
            readers: BTreeMap::new(),
            sources: HashMap::default(),
            hasher: RandomState::default(),
            left_out: BTreeMap::new(),
        }
    }

    /// The edits to the table, which are none if nothing that it copies has changed.
    pub fn follow(&mut self, expected: &Ruleset, live: &Ruleset, changed: &[Key]) -> Plan {
        let view = View::new(&NftLens, expected).only(self.family);
        let changed = || changed.iter().filter(|key| view.covers(key));
        let mut stale = BTreeSet::new();
        let moves_doors = |sources: &HashMap<Key, u64>| {
            changed().any(|key| match sources.get(key) {
                Some(before) => *before != fingerprint(expected, key),
                None => expected.get(key).is_some_and(|object| object.entry),
            })
        };
        let doors_moved = self.door_sources.as_ref().is_none_or(moves_doors);
        if doors_moved {
            self.find_doors(&view, &mut stale);
        }
        for key in changed() {
            let hash = self.hasher.hash_one(key);
            let readers =
                self.readers.range((hash, LEAST)..).take_while(|((it, _), _)| *it == hash);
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
        let live = View::new(&NftLens, live);
        for gate in self.gates.iter_mut().chain([&mut self.masquerade_gate]) {
            if doors_moved || changed().any(|key| gate.depends_on(key)) {
                gate.look(&live);
            }
        }
        if self.table.is_empty() { Plan::new() } else { self.plan() }
    }

    fn find_doors(&mut self, view: &View<'_>, stale: &mut BTreeSet<Frontend>) {
        let old = std::mem::replace(&mut self.doors, doors::doors(view));
        let masquerade = masquerade(view);
        let hairpins = |it: &Option<Masquerade>| it.as_ref().map(|it| (it.hairpins, it.mark));
        let all_moved = hairpins(&masquerade) != hairpins(&self.masquerade);
        self.masquerade = masquerade;
        self.masquerade_gate.aim(view, &Vec::from_iter(self.masquerade.iter().map(|it| &it.jump)));

        stale.extend(old.of.keys().filter(|frontend| !self.doors.of.contains_key(frontend)));
        for (lane, gate) in LANES.iter().zip(&mut self.gates) {
            let mut jumps = Vec::new();
            for frontend in self.doors.of.keys() {
                let met = lane.doors(&self.doors, frontend);
                if all_moved || !doors::same(&met, &lane.doors(&old, frontend)) {
                    stale.insert(*frontend);
                }
                for jump in met.iter().filter_map(|door| door.way.hops.first()) {
                    if !jumps.contains(&jump) {
                        jumps.push(jump);
                    }
                }
            }
            gate.aim(view, &jumps);
        }
        let read = std::mem::take(&mut self.doors.read);
        let tables: Vec<_> = view.entry_tables();
        let sourced = |key: Key| {
            let fingerprint = fingerprint(view.rules, &key);
            (key, fingerprint)
        };
        self.door_sources = Some(read.into_iter().chain(tables).map(sourced).collect());
    }

    fn copy(&mut self, view: &View<'_>, frontend: Frontend, known: &mut HashMap<u64, u64>) {
        let mut read = Vec::new();
        let copy = copy::copy(view, &self.doors, self.masquerade.as_ref(), &frontend, &mut read);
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
        let copy = copy.unwrap_or_else(|reason| {
            self.left_out.insert(frontend, reason);
            Copy::default()
        });
        self.table.put(frontend, copy);
    }

    fn plan(&mut self) -> Plan {
        let mut base = Vec::new();
        for (index, (lane, gate)) in LANES.iter().zip(&self.gates).enumerate() {
            let is_used = self.table.in_lane[index] > 0;
            let rules = is_used.then(|| layout::lane_rules(self.family, index, &gate.exempt));
            base.push((*lane, rules.unwrap_or_default()));
        }
        let exempt = &self.masquerade_gate.exempt;
        let rules =
            self.masquerade.as_ref().map(|it| layout::masquerade_rules(self.family, it, exempt));
        base.push((POSTROUTING, rules.unwrap_or_default()));
        self.table.plan(base)
    }

    /// With nothing to copy there should be no table; this forgets the one that there was.
    pub fn take_if_empty(&mut self, scope: impl FnOnce() -> Scope) -> bool {
        let is_empty = self.table.is_empty();
        if is_empty {
            self.table = Table::new(scope());
        }
        is_empty
    }

    fn is_shut(&self) -> bool {
        self.gates[0].is_shut() && self.gates[1].is_shut()
    }

    pub fn carries(&self, frontend: &Frontend) -> bool {
        self.table.translates(frontend) && !self.gates[0].is_shut() && !self.gates[1].is_shut()
    }

    pub fn frontends(&self) -> usize {
        if self.is_shut() { 0 } else { self.table.translated }
    }

    pub fn notes(&self) -> Vec<String> {
        let family = self.family;
        let gates = LANES.iter().zip(&self.gates).chain([(&POSTROUTING, &self.masquerade_gate)]);
        let mut notes: Vec<_> = gates.filter_map(|(lane, gate)| gate.note(*lane)).collect();
        for (frontend, reason) in self.left_out.iter().take(MOST_NAMED) {
            let doors = self.doors.of.get(frontend).into_iter().flatten();
            let service = doors.filter_map(|door| door.service.as_deref()).next();
            let service = service.map(|name| format!(" of {name}")).unwrap_or_default();
            notes.push(format!("leaves out {frontend}{service}: {reason}"));
        }
        if let more @ 1.. = self.left_out.len().saturating_sub(MOST_NAMED) {
            notes.push(format!("leaves out {more} more {family} frontends"));
        }
        if let count @ 1.. = self.table.sticky {
            notes.push(format!(
                "keeps affinity by client address on {count} {family} frontend(s), \
                 but may pick another pod than kube-proxy did"
            ));
        }
        notes
    }
}
