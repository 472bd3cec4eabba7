//! The ipsets that some owner claims. The kernel sends no events for them.

mod client;
mod numbers;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[cfg(any(test, fuzzing))]
pub use crate::rules::ipvs::ipset::fuzz;
pub use crate::wire::ipset::listener;
pub use client::Client;
pub use numbers::Numbers;

use super::polled::attribution;
use super::polled::attribution::Tool;
use super::polled::{Changes, Polled, Subsystem, counterpart, only_in};
use super::process::ProcessTracker;
use super::store::Store;
use crate::config::Settings;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Family, Key, Kind, Name, Scope};
use crate::model::object::{Object, Ruleset, Version};
use crate::model::owner::{Mode, Owner};
use crate::model::update::{Edit, Writer};
use crate::owners::kube_proxy::has_kube_prefix;

/// The name of a set that exists only during a repair.
const SCRATCH: &str = "nfmend-scratch-swap";
/// The most members of a set that is read at every poll.
const MAX_SENTINEL: usize = 256;
/// A larger set is only counted, and listed again when its count changes.
const MAX_ALWAYS_LISTED: usize = 4096;
const COUNT_INTERVAL: Duration = Duration::from_secs(10);
/// After a run of `ipset`, which may have swapped members, it is listed in any case this much later.
const RELIST_DELAY: Duration = Duration::from_secs(120);

pub fn open(processes: ProcessTracker) -> io::Result<Box<dyn Store>> {
    Ok(Polled::boxed(Ipsets {
        processes,
        client: Client::open()?,
        owners: Vec::new(),
        earlier_owners: None,
        sentinel: None,
        is_urgent: false,
        has_large_sets: false,
        looked_at: Instant::now(),
        count_at: Instant::now(),
        relist_at: None,
    }))
}

/// Only kube-proxy's sets: a list of banned addresses is large, and says nothing about Services.
pub fn read() -> io::Result<Ruleset> {
    let (mut client, mut sets) = (Client::open()?, Ruleset::default());
    for name in client.names()?.iter().filter(|name| has_kube_prefix(name)) {
        sets.extend(client.set(name)?.map(|set| (key(name.as_bytes()), set)));
    }
    Ok(sets)
}

/// The key of the ipset with this name.
pub fn key(name: &[u8]) -> Key {
    Scope::new(Backend::Ipset, Family::Inet, "").key(Kind::Set, name)
}

struct Ipsets {
    processes: ProcessTracker,
    client: Client,
    owners: Vec<Owner>,
    /// The owners at the last read, if they have been configured anew since.
    earlier_owners: Option<Vec<Owner>>,
    /// The smallest set with members, as last read. A flush of all sets shows in it.
    sentinel: Option<(Name, Arc<Object>)>,
    is_urgent: bool,
    has_large_sets: bool,
    looked_at: Instant,
    /// When the large sets are next counted, and listed.
    count_at: Instant,
    relist_at: Option<Instant>,
}

impl Ipsets {
    /// A set as it is now. Listing a large one holds every repair up, so `known` stands for it
    /// while nothing speaks against that.
    fn current(
        &mut self,
        name: &Name,
        known: Option<&Arc<Object>>,
        now: Instant,
    ) -> io::Result<Version> {
        let is_due = self.relist_at.is_some_and(|at| now >= at);
        match known.filter(|set| set.items.len() > MAX_ALWAYS_LISTED && !is_due) {
            Some(set)
                if now < self.count_at || self.client.count(name)? == Some(set.items.len()) =>
            {
                Ok(Some(set.clone()))
            }
            _ => self.client.set(name),
        }
    }

    /// A set that rules refer to cannot be destroyed, only swapped with one of a like type.
    fn redefine(&mut self, name: &Name, set: &Object) -> io::Result<()> {
        if self.client.destroy(name).is_ok() {
            return self.client.create(name, set);
        }
        let scratch = Name::from(SCRATCH);
        self.client.create(&scratch, set)?;
        let swapped = self.client.swap(name, &scratch);
        self.client.destroy(&scratch).and(swapped)
    }

    fn restore(&mut self, edit: &Edit) -> io::Result<()> {
        let name = &edit.key.name;
        let Some(want) = &edit.want else { return self.client.destroy(name) };
        let mut live = edit.live.clone();
        match live.take_if(|live| live.attrs != want.attrs) {
            Some(_) => self.redefine(name, want)?,
            None if live.is_none() => self.client.create(name, want)?,
            None => {}
        }
        only_in(&edit.want, &live).try_for_each(|member| self.client.add(name, member))?;
        let mut extra =
            only_in(&live, &edit.want).filter(|old| counterpart(&edit.want, old).is_none());
        extra.try_for_each(|member| self.client.delete(name, member))
    }
}

impl Subsystem for Ipsets {
    const BACKEND: &'static [Backend; 1] = &[Backend::Ipset];
    const IDLE_SHARE: u32 = 50;

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &crate::rules::ipvs::ipset::IpsetDecoder
    }

    fn configure(&mut self, _settings: &Settings, owners: &[Owner]) {
        let claimants = attribution::claimants(owners, Backend::Ipset);
        self.earlier_owners.get_or_insert(std::mem::replace(&mut self.owners, claimants));
    }

    fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    fn has_changes(&mut self) -> io::Result<bool> {
        let now = Instant::now();
        let since = std::mem::replace(&mut self.looked_at, now);
        // Where routine reads are rare or partial, a run of the tool calls for one.
        let follows_runs = self.has_large_sets || !self.is_urgent && self.sentinel.is_some();
        let has_run = follows_runs
            && attribution::writers(&self.processes, Tool::Ipset, since)
                .is_some_and(|runs| !runs.is_empty());
        let has_shrunk = match &self.sentinel {
            Some((name, was)) => {
                self.client.set(name)?.is_none_or(|set| set.items.len() < was.items.len())
            }
            None => false,
        };
        if has_run || has_shrunk {
            self.count_at = now;
            self.relist_at = self.relist_at.or(Some(now + RELIST_DELAY));
        }
        Ok(has_run || has_shrunk)
    }

    fn read(&mut self, live: &Ruleset) -> io::Result<Ruleset> {
        let (mut sets, now) = (Ruleset::default(), Instant::now());
        self.is_urgent = false;
        for name in self.client.names()? {
            let key = key(name.as_bytes());
            if let Some(owner) = attribution::holder(&self.owners, &key) {
                self.is_urgent |= owner.mode() != Mode::RestoreOnly;
                let known = live.get(&key);
                // An unchanged set is shared, so that it is not held twice.
                let set = self
                    .current(&name, known, now)?
                    .map(|set| known.filter(|it| **it == set).cloned().unwrap_or(set));
                sets.extend(set.map(|set| (key, set)));
            }
        }
        self.has_large_sets = sets.values().any(|set| set.items.len() > MAX_ALWAYS_LISTED);
        self.relist_at.take_if(|at| now >= *at);
        // A read that shows losses is repeated, and must not then find the old set again.
        if now >= self.count_at && sets == *live {
            self.count_at = now + COUNT_INTERVAL;
        }
        let small = sets.iter().filter(|(_, set)| (1..=MAX_SENTINEL).contains(&set.items.len()));
        let smallest = small.min_by_key(|(_, set)| set.items.len());
        self.sentinel = smallest.map(|(key, set)| (key.name.clone(), set.clone()));
        Ok(sets)
    }

    fn blame(&mut self, changes: &Changes, _live: &Ruleset, since: Instant) -> Vec<Writer> {
        let earlier_owners = self.earlier_owners.take();
        if changes.is_empty() {
            return Vec::new();
        }
        let runs = attribution::writers(&self.processes, Tool::Ipset, since).unwrap_or_default();
        let writer = |(key, _): &(Key, Version)| {
            // A set that a new claim brings into view may be older than any of these runs.
            if earlier_owners.as_ref().is_some_and(|it| attribution::holder(it, key).is_none()) {
                return Writer::Unknown(None);
            }
            let holder = attribution::holder(&self.owners, key);
            attribution::writer_for(&runs, holder.as_slice(), &self.owners)
        };
        changes.iter().map(writer).collect()
    }

    fn write(&mut self, edit: &Edit) -> io::Result<()> {
        self.restore(edit).map_err(|error| {
            io::Error::other(format!("cannot restore ipset {}: {error}", edit.key.name))
        })
    }
}
