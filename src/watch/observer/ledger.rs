//! Turns writes into records of who owns what, and keeps each pod's record with its container.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::{Job, file};
use crate::kernel::ipset;
use crate::kernel::process::ProcessTracker;
use crate::kernel::process::pods::{self, Container};
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Object, Ruleset, Version, items_of};
use crate::model::owner::{Owner, covered};
use crate::model::update::{Update, Writer, WriterProcess};
use crate::model::{HashMap, HashSet};
use crate::owners::observed::{self, MAX_ITEMS, MAX_PODS, Pod, Record, Records};
use crate::owners::pod_range_chains;
use crate::rules::decoder_of;
use crate::wire::references;

/// A pod that has not come back by then is gone for good.
const MAX_ABSENCE: Duration = Duration::from_secs(600);
/// A younger container may be a one-off, its cgroup may not have been read yet, and kubelet may not
/// have named its log.
const MIN_AGE: Duration = Duration::from_millis(500);
/// Each name becomes a label in the metrics. Beyond this many, pods go by numbers.
const MAX_NAMES: usize = 2 * MAX_PODS;
const MAX_NAME_LENGTH: usize = 48;
/// A record with more is rid of what no longer exists.
const MAX_UNPRUNED: usize = MAX_ITEMS / 4;

/// One write that may show what its writer owns.
#[derive(Clone)]
pub struct Sighting {
    writer: WriterProcess,
    /// Each object before and after.
    objects: Vec<(Key, Version, Version)>,
    seen_at: Instant,
}

impl Sighting {
    /// The chains that an update leaves, if its writer is known and none of the strict `owners`.
    pub fn of(update: &Update, live: &Ruleset, owners: &[Owner]) -> Option<Self> {
        let Writer::Known(writer) = &update.writer else { return None };
        if !may_own(writer, owners) {
            return None;
        }
        let chains = update.changes.iter().filter(|(key, new)| {
            key.kind == Kind::Chain && new.is_some() && observed::may_be_owned(key)
        });
        let chains = chains.take(MAX_ITEMS);
        let objects = chains.map(|(key, new)| (key.clone(), live.get(key).cloned(), new.clone()));
        let (objects, seen_at) = (Vec::from_iter(objects), Instant::now());
        (!objects.is_empty()).then(|| Self { writer: *writer.clone(), objects, seen_at })
    }

    /// The making of an object that no store follows.
    pub fn of_creation((key, writer): (Key, WriterProcess)) -> Self {
        Self { writer, objects: vec![(key, None, None)], seen_at: Instant::now() }
    }
}

fn may_own(writer: &WriterProcess, owners: &[Owner]) -> bool {
    !owners.iter().any(|owner| !owner.is_detected && owner.wrote(writer))
        && !writer.program.name.starts_with("nfmend")
        && !writer.is_drill()
}

/// The records, and their file.
pub struct Ledger {
    path: PathBuf,
    processes: ProcessTracker,
    records: Records,
    absent_since: HashMap<String, Instant>,
    /// Every name that a pod has been given.
    names: BTreeSet<String>,
    /// The writes whose containers were, or may have been, too young at the last round.
    deferred: Vec<Sighting>,
}

impl Ledger {
    pub fn load(path: PathBuf, processes: ProcessTracker) -> Self {
        let records = file::read(&path).unwrap_or_else(|error| {
            tracing::warn!(file = %path.display(), %error, "pods own only what they write from now on");
            Records::new()
        });
        let names = records.keys().cloned().collect();
        let (absent_since, deferred) = Default::default();
        let mut ledger = Self { path, processes, records, absent_since, names, deferred };
        ledger.note_exits(Instant::now());
        ledger
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    /// Runs one round, and returns the records after it.
    pub fn learn(&mut self, job: &Job) -> &Records {
        let before = self.records.clone();
        let sightings = [&std::mem::take(&mut self.deferred)[..], &job.sightings].concat();
        // The guards must see a pod without a container before they see it with the next.
        let has_exits = self.note_exits(Instant::now());
        let is_searching = !sightings.is_empty() || !self.absent_since.is_empty();
        let containers = if is_searching { self.processes.containers() } else { Vec::new() };
        if !has_exits {
            self.find_successors(&containers);
        }
        for sighting in sightings.into_iter().filter(|it| may_own(&it.writer, &job.owners)) {
            let detected =
                job.owners.iter().find(|it| !it.writers.is_empty() && it.wrote(&sighting.writer));
            let container = containers.iter().find(|it| sighting.writer.descends_from(it.main.pid));
            // A container that is not known yet is at least as old as its write.
            let age = container.map_or(sighting.seen_at, |it| it.started).elapsed();
            let name = match detected {
                Some(owner) => Some(owner.name.clone()),
                None if has_exits || age < MIN_AGE => {
                    self.deferred.push(sighting);
                    continue;
                }
                None => container.and_then(|it| self.owner_in(it)),
            };
            if let Some(name) = name {
                note(self.records.entry(name).or_default(), &sighting, job);
            }
        }
        self.note_pod_ranges(job);
        if self.records != before
            && let Err(error) = file::write(&self.path, &self.records)
        {
            tracing::warn!(file = %self.path.display(), %error, "cannot save what the pods own");
        }
        &self.records
    }

    /// Whether a round should follow even if nothing is written.
    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Forgets the containers that have ended, and in time their pods. Says whether any just ended.
    fn note_exits(&mut self, now: Instant) -> bool {
        let mut has_exits = false;
        self.records.retain(|name, record| {
            let Some(pod) = &mut record.pod else { return true };
            has_exits |= pod.running.take_if(|(id, pid)| !pods::runs_in(*pid, id)).is_some();
            let is_kept = pod.running.is_some()
                || now < *self.absent_since.entry(name.clone()).or_insert(now) + MAX_ABSENCE;
            if pod.running.is_some() || !is_kept {
                self.absent_since.remove(name);
            }
            is_kept
        });
        has_exits
    }

    fn find_successors(&mut self, containers: &[Container]) {
        if self.absent_since.is_empty() {
            return;
        }
        for container in containers {
            let (identity, _) = identify(container);
            for pod in self.records.values_mut().filter_map(|record| record.pod.as_mut()) {
                if pod.running.is_none() && pod.identity == identity {
                    pod.running = Some((container.id.clone(), container.main.pid));
                }
            }
        }
    }

    /// The name of the owner that a container is, or now becomes.
    fn owner_in(&mut self, container: &Container) -> Option<String> {
        let running = Some((container.id.clone(), container.main.pid));
        if let Some((name, _)) = self.pods().find(|(_, pod)| pod.running == running) {
            return Some(name.clone());
        }
        let (identity, workload) = identify(container);
        // A second pod of the same workload, as during a rollout, adds to the first one's record.
        if let Some((name, _)) = self.pods().find(|(_, pod)| pod.identity == identity) {
            return Some(name.clone());
        }
        if !container.is_unattended_pod() || !self.make_room() {
            return None;
        }
        let name = self.name_for(&workload)?;
        tracing::info!(
            owner = name,
            "a host-network pod writes rules or routes; they are restored after a wipe"
        );
        self.records.entry(name.clone()).or_default().pod = Some(Pod { identity, running });
        Some(name)
    }

    fn pods(&self) -> impl Iterator<Item = (&String, &Pod)> {
        self.records.iter().filter_map(|(name, record)| Some((name, record.pod.as_ref()?)))
    }

    /// Gives up the pod that has been gone longest, if that is needed for another.
    fn make_room(&mut self) -> bool {
        if self.pods().count() < MAX_PODS {
            return true;
        }
        let absent = self.pods().filter(|(_, pod)| pod.running.is_none()).map(|(name, _)| name);
        let Some(name) = absent.min_by_key(|name| self.absent_since.get(*name)).cloned() else {
            return false;
        };
        self.absent_since.remove(&name);
        self.records.remove(&name).is_some()
    }

    fn name_for(&mut self, workload: &str) -> Option<String> {
        let plain = workload.chars().filter(|c| c.is_ascii_alphanumeric() || "-_.".contains(*c));
        let own = format!("pod-{}", String::from_iter(plain.take(MAX_NAME_LENGTH)));
        let own = (self.names.len() < MAX_NAMES || self.names.contains(&own)).then_some(own);
        let mut names = own.into_iter().chain((1..=MAX_PODS).map(|number| format!("pod-{number}")));
        let name = names.find(|name| !self.records.contains_key(name))?;
        self.names.insert(name.clone());
        Some(name)
    }

    /// Direct routes to other nodes look like any other. The pod network's rules tell them apart.
    fn note_pod_ranges(&mut self, job: &Job) {
        // The next pod network may use the same range.
        if !job.stores.is_empty() {
            self.records.values_mut().for_each(|record| record.pod_ranges.clear());
        }
        for (owner, key) in pod_range_chains() {
            let Some(chain) = job.stores.iter().find_map(|[expected, _]| expected.get(&key)) else {
                continue;
            };
            for rule in &chain.items {
                let line = decoder_of(&key).show_item(&key, chain, rule);
                let ranges = line.split(' ').filter_map(|word| word.parse::<IpNet>().ok());
                for range in ranges.filter(|range| range.prefix_len() > 0) {
                    let known = &mut self.records.entry(owner.into()).or_default().pod_ranges;
                    known.extend((known.len() < MAX_ITEMS).then(|| range.to_string()));
                }
            }
        }
    }
}

/// What a container has in common with its successors, and a short name for that.
fn identify(container: &Container) -> (String, String) {
    let Some([namespace, pod, name]) = container.names() else {
        let program = &container.main;
        let command = program.cmdline.as_deref().unwrap_or_default();
        let hash = xxhash_rust::xxh3::xxh3_64(command.as_bytes());
        return (format!("{} {hash:x}", program.name), program.name.clone());
    };
    // A DaemonSet ends each pod's name in five random characters.
    let workload = pod.rsplit_once('-').filter(|(_, end)| end.len() == 5).map_or(&*pod, |it| it.0);
    (format!("{namespace}/{workload}/{name}"), workload.to_owned())
}

fn is_claimed(key: &Key, job: &Job) -> bool {
    job.owners.iter().any(|owner| covered(&owner.claims, key))
}

/// Adds to a record what one write has made, and nobody else claims.
fn note(record: &mut Record, sighting: &Sighting, job: &Job) {
    prune(record, job);
    for (key, old, new) in &sighting.objects {
        let Some(chain) = new else {
            if observed::may_be_owned(key) && !is_claimed(key, job) {
                record.add(key.clone());
            }
            continue;
        };
        let earlier: HashSet<_> = items_of(old.as_ref()).iter().map(|rule| rule.hash).collect();
        let added: Vec<_> = chain.items.iter().filter(|it| !earlier.contains(&it.hash)).collect();
        if chain.is_base_chain {
            added.iter().for_each(|rule| note_plain_rule(record, key, chain, rule, job));
        } else if !is_claimed(key, job) {
            // One more rule in someone else's chain makes neither of them the writer's.
            if old.is_some() && (added.is_empty() || added.len() < chain.items.len()) {
                continue;
            }
            record.add(key.clone());
        }
        for rule in added.iter().filter(|it| !references::ipset_fields(key, &it.body).is_empty()) {
            let sets = references::names(key, &rule.body).into_iter().map(ipset::key);
            sets.filter(|set| !is_claimed(set, job)).for_each(|set| record.add(set));
        }
    }
}

fn note_plain_rule(record: &mut Record, key: &Key, chain: &Object, rule: &Item, job: &Job) {
    let decoder = decoder_of(key);
    let is_guarded = job.stores.iter().any(|[expected, _]| holds(expected, key, rule.hash));
    if !is_guarded && decoder.refs(key, rule).is_empty() && record.rules.len() < MAX_ITEMS {
        let line = format!("-t {} {}", key.scope.table, decoder.show_item(key, chain, rule));
        record.rules.insert((key.clone(), rule.hash), line);
    }
}

fn holds(rules: &Ruleset, key: &Key, hash: u64) -> bool {
    items_of(rules.get(key)).iter().any(|rule| rule.hash == hash)
}

fn prune(record: &mut Record, job: &Job) {
    let stores = job.stores.as_flattened();
    if record.objects.len() > MAX_UNPRUNED && !stores.is_empty() {
        // No store follows a new table or ipset yet.
        record
            .objects
            .retain(|key| !is_claimed(key, job) || stores.iter().any(|it| it.contains_key(key)));
    }
    if record.rules.len() > MAX_UNPRUNED && !stores.is_empty() {
        record.rules.retain(|(key, hash), _| stores.iter().any(|it| holds(it, key, *hash)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_that_come_and_go_get_few_and_plain_names() {
        let folder = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::load(folder.path().join("owners"), ProcessTracker::start());
        assert_eq!(ledger.name_for("a\"} 1\n").unwrap(), "pod-a1");
        let names = (0..500).map(|number| ledger.name_for(&format!("job{number}")).unwrap());
        let names = BTreeSet::from_iter(names);
        assert!(names.len() == MAX_NAMES && names.contains("pod-1"), "{names:?}");
    }

    #[test]
    fn a_write_is_kept_until_its_container_must_be_known() {
        let folder = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::load(folder.path().join("owners"), ProcessTracker::start());
        let mut is_kept = |seen_at| {
            let sighting = Sighting { writer: WriterProcess::default(), objects: vec![], seen_at };
            ledger.learn(&Job { owners: [].into(), sightings: vec![sighting], stores: vec![] });
            ledger.has_deferred()
        };
        assert!(!is_kept(Instant::now() - MIN_AGE));
        assert!(is_kept(Instant::now() + MAX_ABSENCE));
    }
}
