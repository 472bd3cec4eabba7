//! Telling a program that undoes each repair from a drill or a purge, and backing off from it.
//!
//! A fight is the same damage to the same object, soon after each repair, for longer than any
//! drill goes on. A purge deletes a different rule each time, so it never adds up to one.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use crate::guard::change::missing_from;
use crate::model::HashMap;
use crate::model::key::Key;
use crate::model::object::items_of;
use crate::model::update::Edit;

const ROUNDS_TO_A_FIGHT: u32 = 120;
/// A repair that stands this long ends a streak.
const MAX_ROUND_GAP: Duration = Duration::from_secs(5);
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 4;
const MAX_STREAKS: usize = 200_000;

struct Streak {
    rounds: u32,
    repaired: Instant,
}

/// A program that keeps damaging one object.
struct Fight {
    writer: String,
    /// The object is left alone until then.
    until: Instant,
}

/// The recent repairs of one store.
#[derive(Default)]
pub struct Fights {
    /// By a hash of the object and what it had lost.
    streaks: HashMap<u64, Streak>,
    fights: HashMap<Key, Fight>,
    /// When each base chain, and each chain of a detected owner, was last repaired.
    entries: HashMap<Key, Instant>,
}

impl Fights {
    /// Counts a repair of damage done at `damaged`. Returns whether a fight has just begun.
    pub fn count(&mut self, edit: &Edit, damaged: Instant, writer: &str, now: Instant) -> bool {
        let lost = missing_from(items_of(edit.want.as_ref()), items_of(edit.live.as_ref()));
        let lost = lost.iter().fold(0u64, |sum, item| sum.wrapping_add(item.hash));
        let signature = self.streaks.hasher().hash_one((&edit.key, lost));
        if self.streaks.len() >= MAX_STREAKS && !self.streaks.contains_key(&signature) {
            return false;
        }
        let streak = self.streaks.entry(signature).or_insert(Streak { rounds: 0, repaired: now });
        streak.rounds = if damaged <= streak.repaired + MAX_ROUND_GAP {
            streak.rounds.saturating_add(1)
        } else {
            1
        };
        streak.repaired = now;
        let Some(excess) = streak.rounds.checked_sub(ROUNDS_TO_A_FIGHT) else { return false };
        let until = now + FIRST_BACK_OFF * (1 << excess.min(MAX_DOUBLINGS));
        self.fights.insert(edit.key.clone(), Fight { writer: writer.to_owned(), until }).is_none()
    }

    pub fn note_repaired(&mut self, key: &Key, now: Instant) {
        self.entries.insert(key.clone(), now);
    }

    /// Each object that is being fought over, with the other program's name.
    pub fn iter(&self) -> impl Iterator<Item = (&Key, &str)> {
        self.fights.iter().map(|(key, fight)| (key, fight.writer.as_str()))
    }

    pub fn backs_off_until(&self, key: &Key) -> Option<Instant> {
        self.fights.get(key).map(|fight| fight.until)
    }

    pub fn repaired_lately(&self, key: &Key, now: Instant) -> bool {
        self.entries.get(key).is_some_and(|&repaired| now < repaired + MAX_ROUND_GAP)
    }

    pub fn expire(&mut self, is_drifted: impl Fn(&Key) -> bool, now: Instant) {
        let longest = FIRST_BACK_OFF * (1 << MAX_DOUBLINGS);
        self.streaks.retain(|_, streak| {
            now < streak.repaired
                + MAX_ROUND_GAP
                + if streak.rounds >= ROUNDS_TO_A_FIGHT { longest } else { Duration::ZERO }
        });
        self.streaks.shrink_to(self.streaks.len() * 2);
        self.fights.retain(|key, fight| is_drifted(key) || now < fight.until + MAX_ROUND_GAP);
        self.entries.retain(|_, repaired| now < *repaired + MAX_ROUND_GAP);
    }
}
