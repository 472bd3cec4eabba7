//! Works out what a change of the rules means for one family's standby table. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::net::SocketAddr;

use foldhash::quality::RandomState;

use super::copy::{self, FrontendRules, HOOK_POINTS};
use super::hook_rules::HookRules;
use super::layout::{self, POSTROUTING, Role};
use super::table::Table;
use crate::model::HashMap;
use crate::model::key::{Backend, Family, Key};
use crate::model::object::Ruleset;
use crate::model::service::{Frontend, Protocol};
use crate::owners::is_kube_proxys;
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
    hooks: [HookRules; HOOK_POINTS.len()],
    postrouting: HookRules,
    /// The first NAT chain of another owner's own table. None of those is copied.
    native_nat: Option<Key>,
    /// For the hash of each key that a frontend's copy came from, the object's fingerprint then.
    /// Hashes, because there is a key for every endpoint in the cluster.
    readers: BTreeMap<(u64, Frontend), u64>,
    sources: HashMap<Frontend, Box<[u64]>>,
    hasher: RandomState,
    left_out: BTreeMap<Frontend, copy::CopyError>,
}

fn fingerprint(rules: &Ruleset, key: &Key) -> u64 {
    rules.get(key).map_or(0, |object| object.fingerprint(key))
}

/// Whether it is one of kube-proxy's chains that hold a rule for each frontend. kube-proxy writes
/// them in another order at each sync.
pub fn is_frontend_list(key: &Key) -> bool {
    ["KUBE-SERVICES", "KUBE-NODEPORTS", "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL"]
        .iter()
        .any(|name| key.name == **name)
}

impl Mirror {
    /// What tells whether `dispatch` must be found again. The order of a list matters only if it
    /// has rules for all frontends.
    fn dispatch_fingerprint(&self, rules: &Ruleset, key: &Key) -> u64 {
        if !is_frontend_list(key) || self.dispatch.common.iter().any(|it| it.way.chain == *key) {
            return fingerprint(rules, key);
        }
        rules.get(key).map_or(0, |list| list.unordered_fingerprint())
    }

    pub fn new(family: Family) -> Self {
        Self {
            family,
            table: Table::new(family),
            learns_affinity: false,
            dispatch: DispatchRules::default(),
            dispatch_sources: None,
            masquerade: None,
            hooks: HOOK_POINTS.map(|point| HookRules::new(family, point)),
            postrouting: HookRules::new(family, POSTROUTING),
            native_nat: None,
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
        let (all_changed, changed) = (changed, || changed.iter().filter(|key| view.covers(key)));
        let mut stale = BTreeSet::new();
        if std::mem::replace(&mut self.learns_affinity, learns_affinity) != learns_affinity {
            stale.extend(self.dispatch.of.keys());
        }
        let moves_dispatch = |sources: &HashMap<Key, u64>| {
            changed().any(|key| match sources.get(key) {
                Some(before) => *before != self.dispatch_fingerprint(expected, key),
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
        for rules in self.hooks.iter_mut().chain([&mut self.postrouting]) {
            rules.follow(expected, live, all_changed);
        }
        self.set_common_chains();
    }

    fn find_dispatch(&mut self, view: &View<'_>, stale: &mut BTreeSet<Frontend>) {
        let old = std::mem::replace(&mut self.dispatch, dispatch::find(view));
        self.masquerade = masquerade(view);
        self.postrouting
            .aim(view.rules, &Vec::from_iter(self.masquerade.iter().map(|it| &it.jump)));
        let nat_chains = view.entries().into_iter().filter(|(entry, _)| entry.nat);
        self.native_nat = nat_chains
            .map(|(_, key)| key.clone())
            .find(|key| key.scope.backend == Backend::Nftables && !is_kube_proxys(key));

        stale.extend(old.of.keys().filter(|frontend| !self.dispatch.of.contains_key(frontend)));
        for (point, rules) in HOOK_POINTS.iter().zip(&mut self.hooks) {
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
            rules.aim(view.rules, &jumps);
        }
        let read = std::mem::take(&mut self.dispatch.read);
        let tables: Vec<_> = view.entry_tables();
        let sourced = |key: Key| {
            let fingerprint = self.dispatch_fingerprint(view.rules, &key);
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

    fn set_common_chains(&mut self) {
        let mut chains = Vec::new();
        for (index, rules) in self.hooks.iter().enumerate() {
            let roles = [Role::Shapes(index), Role::NatShapes];
            let maps = self.table.maps(if rules.point.nat { &roles } else { &roles[..1] });
            if !maps.is_empty() {
                chains.extend(rules.chains(layout::lookup_rules(self.family, &maps)));
            }
        }
        if let Some(masquerade) = &self.masquerade {
            chains
                .extend(self.postrouting.chains(layout::masquerade_rules(self.family, masquerade)));
        }
        let maps = self.table.maps(&[Role::Affinity]);
        if !maps.is_empty() {
            chains.extend(layout::affinity_base_chains(self.family, &maps));
        }
        self.table.set_common_chains(chains);
    }

    fn is_shut(&self) -> bool {
        self.hooks[0].is_shut() && self.hooks[1].is_shut()
    }

    fn masquerades_alike(&self) -> bool {
        self.masquerade.as_ref().is_some_and(|masquerade| masquerade.is_understood)
    }

    /// Whether the frontends that it holds are served for every client, as kube-proxy serves them.
    pub fn is_exact(&self) -> bool {
        self.masquerades_alike() && self.nat_hooks().into_iter().all(HookRules::is_exact)
    }

    fn nat_hooks(&self) -> [&HookRules; 3] {
        [&self.hooks[0], &self.hooks[1], &self.postrouting]
    }

    /// Whether it also does the work of all other owners' rules in iptables' `nat` table.
    pub fn carries_other_owners(&self) -> bool {
        self.nat_hooks().iter().all(|rules| rules.has_jumps() && rules.left_out().is_none())
    }

    /// The hostPorts that it translates, each with its pod.
    pub fn host_ports(&self) -> impl Iterator<Item = (Frontend, SocketAddr)> {
        self.hooks.iter().flat_map(HookRules::routes).copied()
    }

    /// Each UDP frontend and hostPort with each of its endpoints.
    pub fn udp_routes(&self) -> impl Iterator<Item = (Frontend, SocketAddr)> {
        let host_ports = self.host_ports().filter(|(to, _)| to.protocol == Protocol::Udp);
        self.table.udp_routes().chain(host_ports)
    }

    /// Whether kube-proxy has no Service in this family. It writes its chains all the same.
    pub fn is_unused(&self) -> bool {
        self.table.is_empty() && self.left_out.is_empty()
    }

    pub fn left_out(&self) -> impl Iterator<Item = &Frontend> {
        self.left_out.keys()
    }

    pub fn frontends(&self) -> usize {
        if self.is_shut() { 0 } else { self.table.translated().count() }
    }

    pub fn notes(&self) -> Vec<String> {
        let family = self.family;
        let hooks = self.hooks.iter().chain([&self.postrouting]);
        let mut notes: Vec<_> = hooks.filter_map(HookRules::note).collect();
        let not_copied = self.nat_hooks().into_iter().filter_map(HookRules::left_out);
        for chain in BTreeSet::from_iter(not_copied.chain(&self.native_nat)) {
            notes
                .push(format!("does not carry all of {chain}: it cannot copy those rules exactly"));
        }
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
