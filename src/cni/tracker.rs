//! Decides which pods have gone, and when their rules may be removed. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::attachment::{Attachment, attachment};
use super::departed::{Departed, Reason};
use crate::model::key::{Key, Name};
use crate::model::object::{Ruleset, items_of};
use crate::model::{HashMap, HashSet};
use crate::owners::cni::{is_host_port, is_pods_chain, may_hold_pods};

/// A repair may fall between `portmap`'s DEL and the removal of the link by the next plugin.
const WATCHED_FOR: Duration = Duration::from_secs(300);
/// kubelet's default deadline for a request to the runtime, and so for an ADD or a DEL.
const MAX_PLUGIN_RUN: Duration = Duration::from_secs(120);

/// What is known of the pods across a restart, by attachment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodLinks {
    /// Each one's link, by index.
    pub links: BTreeMap<String, u32>,
    /// Those whose rules were lately restored.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub restored: BTreeSet<String>,
}

/// The node's links to its pods.
pub trait Links {
    fn exists(&mut self, index: u32) -> bool;

    /// The node's link behind which each pod address lives.
    fn by_address(&mut self) -> HashMap<IpAddr, u32>;
}

#[derive(Default)]
struct Pod {
    /// `None` where nothing shows that the pod lives.
    link: Option<u32>,
    rule_count: usize,
    /// Its ADD has not yet written the rule that gives its address.
    adding_until: Option<Instant>,
    /// Its rules were restored, perhaps after a DEL had missed them.
    watched_until: Option<Instant>,
    /// When a watched pod's link was first missed.
    gone_since: Option<Instant>,
    /// What it lacks went in a wipe, whatever has been added again since.
    is_wiped: bool,
}

/// A pod's expected rules, by chain and fingerprint.
#[derive(Default)]
struct PodRules<'a> {
    address: Option<IpAddr>,
    is_host_port: bool,
    live: Vec<(&'a Key, u64)>,
    missing: Vec<(&'a Key, u64)>,
}

impl PodRules<'_> {
    /// Rises with the plugins' writes, but not with a repair.
    fn count(&self) -> usize {
        self.live.len() + self.missing.len()
    }
}

/// The plugins' expected rules, compared with the kernel's.
#[derive(Default)]
struct Comparison<'a> {
    pods: HashMap<Name, PodRules<'a>>,
    /// A rule is missing that belongs to no one pod, and that no DEL removes.
    lacks_shared_rule: bool,
    lacks_empty_chain: bool,
}

/// Ties each pod's rules to its link.
pub struct PodTracker {
    pods: HashMap<Name, Pod>,
    /// From the last run, until the first review.
    saved: Option<PodLinks>,
    /// Decoded rules, so that a repair need not wait for that.
    decoded: HashMap<(Name, u64), Option<Attachment>>,
}

impl PodTracker {
    pub fn new(saved: PodLinks) -> Self {
        Self { pods: HashMap::default(), saved: Some(saved), decoded: HashMap::default() }
    }

    /// What to save.
    pub fn pod_links(&self) -> PodLinks {
        let mut known = PodLinks::default();
        for (id, pod) in &self.pods {
            known.links.extend(pod.link.map(|index| (id.to_string(), index)));
            known.restored.extend(pod.watched_until.map(|_| id.to_string()));
        }
        known
    }

    pub fn is_watching(&self) -> bool {
        self.pods.values().any(|pod| pod.watched_until.is_some())
    }

    /// Whether a watched pod's link has gone since the last review.
    pub fn has_lost_link(&self, links: &mut impl Links) -> bool {
        let mut watched = self
            .pods
            .values()
            .filter(|pod| pod.watched_until.is_some() && pod.gone_since.is_none());
        watched.any(|pod| pod.link.is_some_and(|index| !links.exists(index)))
    }

    /// Ties new pods to their links, and says which expected rules must not come back.
    pub fn review(
        &mut self,
        expected: &Ruleset,
        live: &Ruleset,
        links: &mut impl Links,
        now: Instant,
    ) -> Departed {
        let found = self.compare(expected, live);
        let may_be_wipe = self.may_be_wipe(&found);
        self.pods.retain(|id, _| found.pods.contains_key(id));
        let (saved, mut links) = (self.saved.take(), Lookup { links, addresses: None });
        let mut departed = Departed::default();
        departed.has_empty_chain = found.lacks_empty_chain;
        for (id, rules) in &found.pods {
            let pod = self.pods.entry(id.clone()).or_insert_with(|| match &saved {
                Some(saved) => Pod::from_before(&id.to_string(), rules, saved, &mut links, now),
                None => Pod { adding_until: Some(now + MAX_PLUGIN_RUN), ..Pod::default() },
            });
            pod.follow_add(rules, &mut links, now);
            pod.is_wiped = !rules.missing.is_empty() && (pod.is_wiped || may_be_wipe);
            pod.judge(id, rules, links.links, &mut departed, now);
        }
        departed
    }

    /// An ADD makes the shared rules again, so after one only an older pod's rule shows that there
    /// was no wipe.
    fn may_be_wipe(&self, found: &Comparison<'_>) -> bool {
        let is_known = |id| self.pods.contains_key(id);
        let has_survivor =
            found.pods.iter().any(|(id, rules)| is_known(id) && !rules.live.is_empty());
        found.lacks_shared_rule || !found.pods.keys().all(is_known) && !has_survivor
    }

    fn compare<'a>(&mut self, expected: &'a Ruleset, live: &Ruleset) -> Comparison<'a> {
        let (mut found, mut decoded) = (Comparison::default(), HashMap::default());
        for (key, chain) in expected.iter().filter(|(key, chain)| may_hold_pods(key, chain)) {
            found.lacks_empty_chain |=
                chain.items.is_empty() && is_pods_chain(&key.name) && !live.contains_key(key);
            let present: HashSet<_> =
                items_of(live.get(key)).iter().map(|item| item.hash).collect();
            for item in &chain.items {
                let (name, is_live) = ((key.name.clone(), item.hash), present.contains(&item.hash));
                let owner = self.decoded.remove(&name).unwrap_or_else(|| attachment(key, item));
                if let Some(Attachment { id, address }) = &owner {
                    let rules = found.pods.entry(id.clone()).or_default();
                    rules.address = rules.address.or(*address);
                    rules.is_host_port = is_host_port(key, id);
                    let list = if is_live { &mut rules.live } else { &mut rules.missing };
                    list.push((key, item.hash));
                } else {
                    found.lacks_shared_rule |= !is_live;
                }
                decoded.insert(name, owner);
            }
        }
        self.decoded = decoded;
        found
    }
}

/// Reads the pods' addresses at most once in a review.
struct Lookup<'a> {
    links: &'a mut dyn Links,
    addresses: Option<HashMap<IpAddr, u32>>,
}

impl Lookup<'_> {
    fn link_of(&mut self, rules: &PodRules<'_>) -> Option<u32> {
        let address = rules.address?;
        self.addresses.get_or_insert_with(|| self.links.by_address()).get(&address).copied()
    }
}

impl Pod {
    /// A pod whose rules are older than this run. They speak for the holder of their address only
    /// if they are still in the kernel, where a DEL would have found them.
    fn from_before(
        id: &str,
        rules: &PodRules<'_>,
        saved: &PodLinks,
        lookup: &mut Lookup<'_>,
        now: Instant,
    ) -> Self {
        let (is_live, is_restored) = (!rules.live.is_empty(), saved.restored.contains(id));
        let link = match saved.links.get(id) {
            Some(&index) if !is_live || is_restored || lookup.links.exists(index) => Some(index),
            None if is_live => lookup.link_of(rules),
            _ => None,
        };
        Self {
            link,
            rule_count: rules.count(),
            watched_until: is_restored.then(|| now + WATCHED_FOR),
            ..Self::default()
        }
    }

    /// An ADD is several writes, and a container may be added again under its old id.
    fn follow_add(&mut self, rules: &PodRules<'_>, lookup: &mut Lookup<'_>, now: Instant) {
        let has_grown = rules.count() > self.rule_count;
        self.rule_count = rules.count();
        if (has_grown || self.adding_until.is_some())
            && !self.link.is_some_and(|index| lookup.links.exists(index))
            && let Some(index) = lookup.link_of(rules)
        {
            (self.link, self.gone_since) = (Some(index), None);
        }
        self.adding_until.take_if(|until| rules.address.is_some() || now >= *until);
    }

    fn judge(
        &mut self,
        id: &Name,
        rules: &PodRules<'_>,
        links: &mut dyn Links,
        departed: &mut Departed,
        now: Instant,
    ) {
        if self.gone_since.is_none() {
            self.watched_until.take_if(|until| now >= *until);
        }
        let Some(index) = self.link else {
            // A half-built chain comes back for its ADD to finish. Nothing jumps to it yet.
            if self.adding_until.is_none() {
                departed.add(&rules.missing, Reason::NoLink);
            }
            return;
        };
        if rules.missing.is_empty() && self.watched_until.is_none() {
            return;
        }
        if !links.exists(index) {
            departed.add(&rules.missing, Reason::PodGone);
            if self.watched_until.is_some() {
                let gone_for = now - *self.gone_since.get_or_insert(now);
                if is_past_del(id, rules, gone_for) {
                    departed.add(&rules.live, Reason::PodGone);
                }
            }
        } else if !rules.missing.is_empty() {
            self.watched_until = Some(now + WATCHED_FOR);
            if rules.is_host_port && !self.is_wiped {
                departed.add(&rules.missing, Reason::LooksDeleted);
            }
        }
    }
}

/// Whether no DEL will still ask for these rules of a pod whose link has gone.
///
/// Plugins run their DELs in reverse order, so `portmap` has finished, and its leftovers would hide
/// the hostPort's next pod. `bridge` and `ptp` remove the link first and the rules after it, and
/// fail if their chain is missing by then.
fn is_past_del(id: &Name, rules: &PodRules<'_>, gone_for: Duration) -> bool {
    // The DEL has emptied the chain. A jump that it missed makes its next step, `-X`, fail.
    let is_only_a_jump = is_pods_chain(id)
        && rules.missing.is_empty()
        && rules.live.iter().all(|(key, _)| key.name != *id);
    rules.is_host_port || is_only_a_jump || gone_for >= MAX_PLUGIN_RUN
}
