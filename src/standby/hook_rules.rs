//! The other rules at one of kube-proxy's hooks: exemptions, hostPorts and the pods' masquerading.
//!
//! While kube-proxy's jumps are in place, these are copied from the live rules, so the copy does
//! nothing that they do not. While a jump is missing, they stay as they last were.

use std::net::SocketAddr;

use super::chain_copy::{CopiedRules, Copier, SourceRule};
use super::copy::HookPoint;
use super::layout;
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Item, Object, Ruleset, items_of};
use crate::model::service::Frontend;
use crate::model::{HashMap, HashSet};
use crate::owners::is_kube_proxys;
use crate::rules::dialect_of;

/// Every new connection passes these, only so that the standby may refuse a few.
const MAX_FILTER_RULES: usize = 256;
/// Where kube-proxy translates.
const DESTINATION_NAT_PRIORITY: i32 = -100;

/// What stands around kube-proxy's jumps at one hook point.
pub struct HookRules {
    pub point: HookPoint,
    family: Family,
    /// Each jump's base chain and fingerprint.
    jumps: Vec<(Key, u64)>,
    has_new_jumps: bool,
    /// The chains that the copy was made from.
    sources: HashMap<Key, Vec<SourceRule>>,
    /// Other tables' base chains that may translate a packet before kube-proxy's does.
    rivals: Vec<Key>,
    before: CopiedRules,
    after: CopiedRules,
}

impl HookRules {
    pub fn new(family: Family, point: HookPoint) -> Self {
        let (jumps, sources, rivals, before, after) = Default::default();
        Self { point, family, jumps, has_new_jumps: false, sources, rivals, before, after }
    }

    /// `jumps` are base chains of `expected` with places in them.
    pub fn aim(&mut self, expected: &Ruleset, jumps: &[&(Key, usize)]) {
        let jumps = jumps.iter().filter_map(|(key, at)| {
            Some((key.clone(), items_of(expected.get(key)).get(*at)?.hash))
        });
        self.has_new_jumps |= std::mem::replace(&mut self.jumps, jumps.collect()) != self.jumps;
    }

    pub fn has_jumps(&self) -> bool {
        !self.jumps.is_empty()
    }

    /// Makes the copy again, if anything that it came from has changed.
    pub fn follow(&mut self, expected: &Ruleset, live: &Ruleset, changed: &[Key]) {
        let mut changed = changed.iter();
        if std::mem::take(&mut self.has_new_jumps)
            || changed.any(|key| self.depends_on(key) || self.is_rival(live, key))
        {
            self.copy(expected, live);
        }
    }

    fn depends_on(&self, key: &Key) -> bool {
        self.sources.contains_key(key) || self.jumps.iter().any(|(chain, _)| chain == key)
    }

    fn is_rival(&self, live: &Ruleset, key: &Key) -> bool {
        let Some(chain) = live.get(key).filter(|chain| chain.is_base_chain) else { return false };
        // Of two chains with one priority, the newer runs first, and a repair can change which it is.
        let is_ahead = dialect_of(key).entry(key, chain).is_some_and(|entry| {
            entry.nat && entry.hook == self.point.hook && entry.priority <= DESTINATION_NAT_PRIORITY
        });
        is_ahead
            && self.point.nat
            && [self.family, Family::Inet].contains(&key.scope.family)
            && !is_kube_proxys(key)
            && !self.jumps.iter().any(|(chain, _)| chain == key)
    }

    /// The iptables chain to copy. Beside kube-proxy's own table, only its NAT rules matter.
    fn shared_chain(&self) -> Option<Key> {
        let mut chains = self.jumps.iter().map(|(chain, _)| chain);
        let shared = chains.find(|chain| chain.scope.backend != Backend::Nftables).cloned();
        let nat = Scope::new(Backend::IptablesNft, self.family, "nat");
        let beside = nat.key(Kind::Chain, self.point.hook.name().to_uppercase().as_str());
        shared.or((self.point.nat && self.has_jumps()).then_some(beside))
    }

    fn copy(&mut self, expected: &Ruleset, live: &Ruleset) {
        let earlier = std::mem::take(&mut self.sources);
        (self.before, self.after) = Default::default();
        let Some(base) = self.shared_chain() else { return };
        let is_hooked = self.jumps.iter().all(|(key, jump)| hashes(live, key).contains(jump));
        if is_hooked || earlier.is_empty() {
            let base_chains = live.base_chains().map(|(key, _)| key);
            self.rivals = base_chains.filter(|key| self.is_rival(live, key)).cloned().collect();
            self.rivals.sort_unstable();
        }
        let history = (!is_hooked).then_some(&earlier);
        let mut sources = Sources { expected, live, history, read: HashMap::default() };
        let rules = sources.read(&base);
        let last_jump =
            rules.iter().rposition(|it| self.jumps.contains(&(base.clone(), it.item.hash)));
        let (ahead, behind) =
            last_jump.map_or((&[][..], &rules[..]), |at| (&rules[..at], &rules[at + 1..]));
        let read_chain = &mut |key: &Key| sources.read(key);
        let mut copier = Copier::new(self.family, read_chain);
        for rival in &self.rivals {
            self.before.append(copier.diversions(rival));
        }
        for rule in ahead {
            if !self.before.is_shut {
                self.before.append(copier.base_rule(&base, rule));
            }
        }
        if self.point.nat {
            self.after = up_to_the_last_action(behind.iter().map(|it| copier.base_rule(&base, it)));
        } else if self.before.size() > MAX_FILTER_RULES {
            self.before = CopiedRules::shut(self.family, &base);
        }
        self.sources = sources.read;
    }

    /// The hook's base chain, with `own` where kube-proxy's jump is, and the chains behind it.
    /// A filter hook that is shut needs none.
    pub fn chains(&self, own: Vec<Item>) -> Vec<(String, Object)> {
        if self.is_shut() && !self.point.nat {
            return Vec::new();
        }
        let rules = [&self.before.items[..], &own, &self.after.items].concat();
        let base = layout::base_chain(self.family, self.point, rules);
        [&[base], &self.before.chains[..], &self.after.chains].concat()
    }

    pub fn routes(&self) -> impl Iterator<Item = &(Frontend, SocketAddr)> {
        self.before.routes.iter().chain(&self.after.routes)
    }

    /// Whether no packet gets as far as kube-proxy's jump.
    pub fn is_shut(&self) -> bool {
        self.before.is_shut
    }

    /// Whether the standby takes all the traffic that kube-proxy's rules would.
    pub fn is_exact(&self) -> bool {
        self.before.widened.is_none() && !self.is_shut()
    }

    /// A chain of another owner's whose work the standby does not do in full.
    pub fn left_out(&self) -> Option<&Key> {
        let left_out = self.before.left_out.as_ref().or(self.after.left_out.as_ref());
        left_out.or(self.after.widened.as_ref()).filter(|_| self.point.nat)
    }

    /// What `status` says about exemptions.
    pub fn note(&self) -> Option<String> {
        let chain = self.before.widened.clone().or_else(|| self.shared_chain())?;
        let work = match self.point {
            layout::POSTROUTING => "masquerades",
            HookPoint { nat: true, .. } => "translates",
            HookPoint { nat: false, .. } => "refuses",
        };
        let hook = self.point.hook.name();
        if self.is_shut() {
            return Some(format!(
                "{work} nothing at {hook}: a rule in {chain} may exempt any traffic"
            ));
        }
        self.before.widened.as_ref().map(|_| {
            format!("{work} less at {hook}: an exemption in {chain} cannot be copied exactly, so it is widened")
        })
    }
}

/// An exemption behind the last rule that acts has nothing to exempt from.
fn up_to_the_last_action(copies: impl Iterator<Item = CopiedRules>) -> CopiedRules {
    let (mut kept, mut rest) = (CopiedRules::default(), CopiedRules::default());
    for copy in copies {
        rest.append(copy);
        if rest.acts {
            kept.append(std::mem::take(&mut rest));
        }
    }
    kept.left_out = kept.left_out.or(rest.left_out);
    kept
}

fn hashes(rules: &Ruleset, key: &Key) -> HashSet<u64> {
    items_of(rules.get(key)).iter().map(|item| item.hash).collect()
}

/// Picks the version of each chain that is to be copied.
struct Sources<'a> {
    expected: &'a Ruleset,
    live: &'a Ruleset,
    /// While a jump is missing, the chains as they last were.
    history: Option<&'a HashMap<Key, Vec<SourceRule>>>,
    read: HashMap<Key, Vec<SourceRule>>,
}

impl Sources<'_> {
    fn read(&mut self, key: &Key) -> Vec<SourceRule> {
        let owned = hashes(self.expected, key);
        let rules: Vec<_> = match self.history.and_then(|history| history.get(key)) {
            // A pod's rules go with the pod, also while they are flushed.
            Some(rules) => {
                let left = rules.iter().filter(|it| !it.is_owned || owned.contains(&it.item.hash));
                left.cloned().collect()
            }
            None => {
                let present = hashes(self.live, key);
                let lost = items_of(self.expected.get(key)).iter();
                let lost = lost.filter(|it| self.history.is_some() && !present.contains(&it.hash));
                let items = items_of(self.live.get(key)).iter().chain(lost).cloned();
                items
                    .map(|item| SourceRule { is_owned: owned.contains(&item.hash), item })
                    .collect()
            }
        };
        self.read.insert(key.clone(), rules.clone());
        rules
    }
}
