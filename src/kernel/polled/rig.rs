//! Drives a store in a test, as the guard loop would.

use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::kernel::store::{ReadMode, Store};
use crate::model::object::{Ruleset, changes, put};
use crate::model::owner::{Claim, Owner};
use crate::model::update::{ApplyError, Edit, Plan, Update, Writer};

pub struct Rig {
    pub store: Box<dyn Store>,
    pub live: Ruleset,
}

impl Rig {
    pub fn new(mut store: Box<dyn Store>, claims: Vec<Claim>) -> Self {
        store.configure(&Settings::default(), &[Owner { claims, ..Owner::default() }]);
        let mut rig = Self { store, live: Ruleset::default() };
        rig.look(ReadMode::Full);
        rig
    }

    pub fn look(&mut self, mut look: ReadMode) -> Vec<Update> {
        let mut updates = Vec::new();
        while let Some(update) = self.store.next(&self.live, look).unwrap() {
            for (key, version) in &update.changes {
                put(&mut self.live, key, version.clone());
            }
            updates.push(update);
            look = ReadMode::Events;
        }
        updates
    }

    /// Looks until something is reported.
    pub fn wait(&mut self, look: ReadMode) -> Vec<Update> {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let updates = self.look(look);
            if !updates.is_empty() {
                return updates;
            }
            assert!(Instant::now() < deadline, "the store reported nothing");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Looks until the store says that a refused plan may work.
    pub fn wait_for_retry(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(120);
        self.store.take_retry();
        while !self.store.take_retry() {
            assert!(Instant::now() < deadline, "the store asked for no retry");
            std::thread::sleep(Duration::from_millis(10));
            assert!(self.look(ReadMode::Events).is_empty());
        }
    }

    pub fn plan(&self, want: &Ruleset) -> Plan {
        let edit = |(key, want)| Edit { live: self.live.get(&key).cloned(), key, want };
        let mut plan: Plan = changes(&self.live, want).into_iter().map(edit).collect();
        plan.sort_by(|one, other| one.key.cmp(&other.key));
        plan
    }

    pub fn apply(&mut self, want: &Ruleset) -> Result<(), ApplyError> {
        self.store.apply(&self.plan(want), &self.live)
    }

    /// Catches up, puts `want` back, and checks that the store told the truth about the result.
    pub fn restore(&mut self, want: &Ruleset) {
        self.look(ReadMode::Full);
        assert_ne!(self.live, *want, "nothing was damaged");
        self.apply(want).unwrap();
        assert_eq!(self.look(ReadMode::Events)[0].writer, Writer::Nfmend);
        self.look(ReadMode::Full);
        assert_eq!(self.live, *want);
    }

    /// Every object and item as the decoder prints it, objects in order of their keys.
    pub fn lines(&self) -> Vec<String> {
        let decoder = self.store.decoder();
        let mut objects: Vec<_> = self.live.iter().collect();
        objects.sort_by_key(|(key, _)| *key);
        let mut lines = Vec::new();
        for (key, object) in objects {
            lines.push(decoder.show_object(key, object));
            lines.extend(object.items.iter().map(|item| decoder.show_item(key, object, item)));
        }
        lines
    }

    /// Feeds a decoder with the live objects' bytes, a few of them changed each time.
    pub fn mutate_into(&self, decode: fn(&[u8])) {
        let mut rng = fastrand::Rng::with_seed(1);
        for object in self.live.values() {
            for seed in object.items.iter().map(|item| &item.body).chain([&object.attrs]) {
                mutations(&mut rng, seed, 100).for_each(|bytes| decode(&bytes));
            }
        }
    }
}

pub fn mutations(
    rng: &mut fastrand::Rng,
    seed: &[u8],
    count: usize,
) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(move |round| {
        let mut bytes = seed.to_vec();
        for _ in 0..seed.len().min(1 + seed.len() / 100) {
            bytes[rng.usize(..seed.len())] = rng.u8(..);
        }
        bytes.truncate(if round % 4 == 0 { rng.usize(..=seed.len()) } else { seed.len() });
        bytes
    })
}
