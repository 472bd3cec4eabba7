//! Reading nf_tables while other programs commit.
//!
//! There is one generation for the whole network namespace, so on a busy node no long read sees it
//! stand still. Each object is read by itself instead, which only a change to that very object can
//! spoil. Events tell which those were, and they are read again until none is left.

use std::io;
use std::sync::Arc;

use super::events::{Events, is_overflow};
use super::interest::{Filter, Interest};
use super::reader::Reader;
use super::session::Session;
use crate::model::key::{Key, Kind, Name, Scope};
use crate::model::object::{Object, Ruleset};
use crate::model::{HashMap, HashSet};
use crate::wire::nftables::codec;
use crate::wire::nftables::commit::distance;
use crate::wire::nftables::uapi::{self, *};

/// A round reads only what changed during the one before, so a few are usual.
const MAX_ROUNDS: usize = 100;
const MAX_OVERFLOWS: usize = 3;
/// Listings in a row that may find nothing new before the kernel's count is taken to be wrong.
const MAX_FRUITLESS_LISTINGS: usize = 2;

/// Tables as they were at one generation.
pub struct Snapshot {
    pub generation: u32,
    pub rules: Ruleset,
    /// How many commits during the read were to other tables.
    pub unrelated_commits: i32,
}

/// Reads the tables of `interest`. Whatever is unchanged is shared with `live`, to save memory.
pub fn snapshot(live: &Ruleset, interest: &Interest) -> io::Result<Snapshot> {
    snapshot_within(live, interest, None)
}

/// Like `snapshot`, without the elements of any set that has more than `max_elements`.
pub fn snapshot_within(
    live: &Ruleset,
    interest: &Interest,
    max_elements: Option<usize>,
) -> io::Result<Snapshot> {
    for _ in 0..MAX_OVERFLOWS {
        let mut dump = Dump::begin(live, interest)?;
        dump.reader.max_elements = max_elements;
        match dump.run() {
            Err(error) if is_overflow(&error) => {}
            result => return result,
        }
    }
    Err(keeps_changing())
}

fn keeps_changing() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "nf_tables keeps changing while it is read")
}

struct Dump<'a> {
    live: &'a Ruleset,
    events: Events,
    session: Session,
    reader: Reader,
    filter: Filter,
    snapshot: Snapshot,
    /// The last known name of each chain, by table and handle.
    chain_names: HashMap<(Scope, u64), Name>,
    /// The commit whose events are arriving has touched a table of interest.
    is_related: bool,
}

impl<'a> Dump<'a> {
    fn begin(live: &'a Ruleset, interest: &Interest) -> io::Result<Self> {
        let (events, mut session) = (Events::subscribe()?, Session::open()?);
        // Every later commit sends its events, and this one is complete after the wait.
        let generation = session.generation()?;
        session.settle()?;
        Ok(Self {
            live,
            events,
            session,
            reader: Reader::open()?,
            filter: Filter::new(interest.clone()),
            snapshot: Snapshot { generation, rules: Ruleset::default(), unrelated_commits: 0 },
            chain_names: HashMap::default(),
            is_related: false,
        })
    }

    fn run(mut self) -> io::Result<Snapshot> {
        self.read_unknown()?;
        let mut fruitless = 0;
        for _ in 0..MAX_ROUNDS {
            let counts = self.reader.object_counts(&mut self.filter)?;
            let changed = self.changed()?;
            if !changed.is_empty() {
                self.read_again(changed)?;
            } else if fruitless == MAX_FRUITLESS_LISTINGS || counts == self.object_counts() {
                return Ok(self.snapshot);
            } else {
                // A listing skips an entry when an earlier one is deleted, in whichever table.
                fruitless = if self.read_unknown()? { 0 } else { fruitless + 1 };
            }
        }
        Err(keeps_changing())
    }

    /// Lists the objects and reads those not read yet. Says whether there were any.
    fn read_unknown(&mut self) -> io::Result<bool> {
        let mut listed = self.reader.list(&mut self.filter)?;
        listed.retain(|(key, _)| !self.snapshot.rules.contains_key(key));
        let has_found = !listed.is_empty();
        listed.into_iter().try_for_each(|(key, object)| self.fill(key, object))?;
        self.reader.forget_listing();
        Ok(has_found)
    }

    fn read_again(&mut self, keys: HashSet<Key>) -> io::Result<()> {
        for key in keys {
            self.snapshot.rules.remove(&key);
            if let Some(object) = self.reader.declaration(&key)? {
                self.fill(key, object)?;
            }
        }
        Ok(())
    }

    fn fill(&mut self, key: Key, mut object: Object) -> io::Result<()> {
        if key.kind == Kind::Chain {
            self.chain_names.entry((key.scope.clone(), object.handle)).or_insert(key.name.clone());
        }
        let known = self.live.get_key_value(&key);
        self.reader.fill(&key, &mut object)?;
        let (key, object) = match known {
            Some((key, known)) if **known == object => (key.clone(), known.clone()),
            Some((key, known)) => (key.clone(), Arc::new(object.sharing_with(known))),
            None => (key, Arc::new(object)),
        };
        self.snapshot.rules.insert(key, object);
        Ok(())
    }

    /// The objects that commits have touched since the last call.
    fn changed(&mut self) -> io::Result<HashSet<Key>> {
        self.session.settle()?;
        let (mut changed, mut whole_tables) = (HashSet::default(), HashSet::default());
        while let Some(commit) = self.events.take_commit(|message| {
            let Some((key, attrs)) = self.filter.object(message) else { return };
            self.is_related = true;
            let changes_more = match uapi::operation(message) {
                Some(NFT_MSG_DELTABLE) => true,
                // A rename changes every jump to the chain, with no event.
                Some(NFT_MSG_NEWCHAIN) => {
                    let id = (key.scope.clone(), attrs.be64(NFTA_CHAIN_HANDLE).unwrap_or(0));
                    self.chain_names.insert(id, key.name.clone()).is_some_and(|old| old != key.name)
                }
                _ => false,
            };
            if changes_more {
                whole_tables.insert(key.scope.clone());
            }
            changed.insert(key);
        })? {
            let is_related = std::mem::take(&mut self.is_related);
            if distance(self.snapshot.generation, commit.generation) > 0 {
                self.snapshot.generation = commit.generation;
                self.snapshot.unrelated_commits += i32::from(!is_related);
            }
        }
        if !whole_tables.is_empty() {
            let keys = self.snapshot.rules.keys();
            changed.extend(keys.filter(|key| whole_tables.contains(&key.scope)).cloned());
        }
        Ok(changed)
    }

    /// What `Reader::object_counts` gives if nothing was missed.
    fn object_counts(&self) -> HashMap<Scope, usize> {
        let mut counts = HashMap::default();
        for (key, object) in &self.snapshot.rules {
            *counts.entry(key.scope.clone()).or_default() += match key.kind {
                Kind::Table => 0,
                Kind::Chain => 1 + object.items.iter().map(codec::inline_sets).sum::<usize>(),
                _ => 1,
            };
        }
        counts
    }
}
