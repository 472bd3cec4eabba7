//! Decides which pods have gone. No I/O.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::attachment::{Attachment, attachment, may_hold_pods};
use crate::model::key::{Key, Name};
use crate::model::object::{Item, Ruleset, items_of};
use crate::model::{HashMap, HashSet};

/// A repair may fall between `portmap`'s DEL and the removal of the link by the next plugin.
const WATCHED_FOR: Duration = Duration::from_secs(300);

/// Each attachment's link, by index.
pub type Ties = BTreeMap<String, u32>;

pub trait Links {
    fn exists(&mut self, index: u32) -> bool;

    /// The node's link behind which each pod address lives.
    fn by_address(&mut self) -> HashMap<IpAddr, u32>;
}

struct Pod {
    /// `None` where nothing shows that the pod lives.
    link: Option<u32>,
    live_rules: usize,
    watched_until: Option<Instant>,
}

/// A pod's expected rules, by chain and fingerprint.
#[derive(Default)]
struct Sighting<'a> {
    address: Option<IpAddr>,
    live: Vec<(&'a Key, u64)>,
    missing: Vec<(&'a Key, u64)>,
}

#[derive(Debug, Default)]
pub struct Departed {
    /// For each rule, whether its pod is known to have gone.
    rules: HashMap<Key, HashMap<u64, bool>>,
}

impl Departed {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub fn has(&self, key: &Key, item: &Item) -> bool {
        self.rules.get(key).is_some_and(|hashes| hashes.contains_key(&item.hash))
    }

    /// Leaves out the pods of which nothing is known.
    pub fn has_gone(&self, key: &Key, item: &Item) -> bool {
        self.rules.get(key).is_some_and(|hashes| hashes.get(&item.hash) == Some(&true))
    }

    /// For the operator, where rules are given up for want of evidence.
    pub fn warning(&self) -> Option<String> {
        let unproven = self.rules.values().flatten().filter(|(_, gone)| !**gone).count();
        (unproven > 0).then(|| {
            format!(
                "{unproven} lost CNI rules are not restored, because no link shows that their pods still \
                 run; restart any pod that has lost its hostPort or masquerading"
            )
        })
    }

    fn add(&mut self, rules: &[(&Key, u64)], gone: bool) {
        for &(key, hash) in rules {
            self.rules.entry(key.clone()).or_default().insert(hash, gone);
        }
    }
}

pub struct Ledger {
    pods: HashMap<Name, Pod>,
    /// From the last run, until the first review.
    saved: Option<Ties>,
    /// Decoded rules, so that a repair need not wait for that.
    readings: HashMap<(Name, u64), Option<Attachment>>,
}

impl Ledger {
    pub fn new(saved: Ties) -> Self {
        Self { pods: HashMap::default(), saved: Some(saved), readings: HashMap::default() }
    }

    pub fn ties(&self) -> Ties {
        self.pods.iter().filter_map(|(id, pod)| Some((id.to_string(), pod.link?))).collect()
    }

    pub fn is_watching(&self) -> bool {
        self.pods.values().any(|pod| pod.watched_until.is_some())
    }

    pub fn review(
        &mut self,
        expected: &Ruleset,
        live: &Ruleset,
        links: &mut impl Links,
        now: Instant,
    ) -> Departed {
        let sightings = self.sight(expected, live);
        self.pods.retain(|id, _| sightings.contains_key(id));
        let (saved, mut addresses, mut departed) = (self.saved.take(), None, Departed::default());
        for (id, seen) in sightings {
            let mut link_now = |links: &mut dyn Links| {
                let address = seen.address?;
                addresses.get_or_insert_with(|| links.by_address()).get(&address).copied()
            };
            let tie = saved.as_ref().and_then(|ties| ties.get(&id.to_string()).copied());
            let pod = self.pods.entry(id).or_insert_with(|| {
                // A rule from before this run vouches for the holder of its address only if it is
                // still in the kernel, where a DEL would have found it.
                let is_current = saved.is_none() || !seen.live.is_empty();
                let link = match tie {
                    Some(index) if seen.live.is_empty() || links.exists(index) => tie,
                    None if is_current => link_now(links),
                    _ => None,
                };
                Pod { link, live_rules: seen.live.len(), watched_until: None }
            });
            // An ADD is several writes, and a container may be added again under its old id.
            let grew = seen.live.len() > std::mem::replace(&mut pod.live_rules, seen.live.len());
            if grew && !pod.link.is_some_and(|index| links.exists(index)) {
                pod.link = link_now(links).or(pod.link);
            }

            pod.watched_until = pod.watched_until.filter(|until| now < *until);
            if !seen.missing.is_empty() {
                pod.watched_until = Some(now + WATCHED_FOR);
            }
            match pod.link {
                // What is still in the kernel may serve a living pod.
                None => departed.add(&seen.missing, false),
                Some(index) if pod.watched_until.is_some() && !links.exists(index) => {
                    departed.add(&seen.missing, true);
                    departed.add(&seen.live, true);
                }
                Some(_) => {}
            }
        }
        departed
    }

    fn sight<'a>(&mut self, expected: &'a Ruleset, live: &Ruleset) -> HashMap<Name, Sighting<'a>> {
        let mut sightings: HashMap<Name, Sighting<'_>> = HashMap::default();
        let mut readings = HashMap::default();
        for (key, chain) in expected.iter().filter(|(key, chain)| may_hold_pods(key, chain)) {
            let present: HashSet<_> =
                items_of(live.get(key)).iter().map(|item| item.hash).collect();
            for item in &chain.items {
                let name = (key.name.clone(), item.hash);
                let reading = self.readings.remove(&name).unwrap_or_else(|| attachment(key, item));
                if let Some(Attachment { id, address }) = &reading {
                    let seen = sightings.entry(id.clone()).or_default();
                    seen.address = seen.address.or(*address);
                    let list = if present.contains(&item.hash) {
                        &mut seen.live
                    } else {
                        &mut seen.missing
                    };
                    list.push((key, item.hash));
                }
                readings.insert(name, reading);
            }
        }
        self.readings = readings;
        sightings
    }
}
