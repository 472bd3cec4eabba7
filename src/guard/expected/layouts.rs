//! Where the guarded jumps stood among other programs' rules in each shared chain.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::guard::jumps;
use crate::model::key::Key;
use crate::model::object::{Item, Object, Ruleset, Version, items_of, put};
use crate::model::{HashMap, HashSet};

/// How long after a repair a firewall may take to bring its own rules back.
const RELOAD_TIME: Duration = Duration::from_secs(300);
const MAX_LOST_PREDECESSORS: usize = 1024;

/// A foreign rule that stood ahead of a guarded jump, and went with the same damage.
struct LostPredecessor {
    rule: Item,
    /// The fingerprint of the first jump behind it.
    jump: u64,
    until: Instant,
}

#[derive(Default)]
pub struct Layouts {
    /// Each shared chain as it last was in sync, to tell a lost jump's neighbours.
    chains: Ruleset,
    /// Shared chains whose jumps have drifted.
    unhooked: HashSet<Key>,
    lost_predecessors: HashMap<Key, Vec<LostPredecessor>>,
}

impl Layouts {
    pub fn get(&self, key: &Key) -> Option<&Arc<Object>> {
        self.chains.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Arc<Object>)> {
        self.chains.iter()
    }

    pub fn set(&mut self, key: &Key, layout: Version) {
        put(&mut self.chains, key, layout);
    }

    /// Forgets a chain that has no guarded jump left.
    pub fn remove(&mut self, key: &Key) {
        self.chains.remove(key);
        self.unhooked.remove(key);
    }

    pub fn note_unhooked(&mut self, key: &Key) {
        self.unhooked.insert(key.clone());
    }

    /// Takes a chain whose `guarded` jumps are in place, and notes which foreign rules ahead of
    /// them went with the damage.
    pub fn note_in_sync(
        &mut self,
        key: &Key,
        chain: &Arc<Object>,
        guarded: &[Item],
        is_foreign: impl Fn(&Item) -> bool,
        now: Instant,
    ) {
        let mut lost = self.lost_predecessors.remove(key).unwrap_or_default();
        let earlier = self.chains.insert(key.clone(), chain.clone());
        let layout = if self.unhooked.remove(key) { items_of(earlier.as_ref()) } else { &[] };
        let mut next_jump = None;
        for rule in layout.iter().rev() {
            if jumps::contains(guarded, rule) {
                next_jump = Some(rule.hash);
            } else if let Some(jump) = next_jump.filter(|_| is_foreign(rule)) {
                lost.push(LostPredecessor { rule: rule.clone(), jump, until: now + RELOAD_TIME });
            }
        }
        lost.retain(|it| {
            !jumps::contains(&chain.items, &it.rule) && guarded.iter().any(|j| j.hash == it.jump)
        });
        lost.truncate(MAX_LOST_PREDECESSORS);
        if !lost.is_empty() {
            self.lost_predecessors.insert(key.clone(), lost);
        }
    }

    pub fn has_lost_rules(&self, key: &Key) -> bool {
        self.lost_predecessors.contains_key(key)
    }

    pub fn forget_lost_rules(&mut self, key: &Key) {
        self.lost_predecessors.remove(key);
    }

    pub fn expire(&mut self, now: Instant) {
        self.lost_predecessors.retain(|_, lost| {
            lost.retain(|it| now < it.until);
            !lost.is_empty()
        });
    }

    /// The jumps that stand ahead of a returned foreign rule which used to precede them.
    pub fn overtaking_jumps(&self, key: &Key, live: &[Item], guarded: &[Item]) -> Vec<Item> {
        let place = |hash: u64| live.iter().position(|item| item.hash == hash);
        let mut overtaking = Vec::new();
        for lost in self.lost_predecessors.get(key).into_iter().flatten() {
            let Some(returned) = place(lost.rule.hash) else { continue };
            let behind = guarded.iter().skip_while(|jump| jump.hash != lost.jump);
            overtaking.extend(
                behind.filter(|it| place(it.hash).is_some_and(|at| at < returned)).cloned(),
            );
        }
        overtaking
    }

    /// A shared chain as it last was in sync, with the lost foreign rules in their old places.
    pub fn with_lost_rules(&self, key: &Key) -> Vec<Item> {
        let mut layout = items_of(self.chains.get(key)).to_vec();
        for lost in self.lost_predecessors.get(key).into_iter().flatten().rev() {
            if let Some(place) = layout.iter().position(|item| item.hash == lost.jump) {
                layout.insert(place, lost.rule.clone());
            }
        }
        layout
    }
}
