//! The baseline: the rules, routes and settings of other programs that the operator means.
//!
//! Only the first start, `accept --blocks` and an object that has blocked nothing add to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::model::obstacle::Obstacle;
use crate::model::{HashMap, HashSet};

/// A new object is meant once it has blocked nothing for this long.
const QUIET: Duration = Duration::from_secs(60);
/// The same for one that has caused an outage: its Service may only lack endpoints for a while.
/// A connection that a firewall has let through for this long is no longer meant to be blocked.
const LONG_QUIET: Duration = Duration::from_secs(3600);
const MAX_ENTRIES: usize = 8192;
const MAX_CONNECTIONS: usize = 1 << 17;

/// A hash of a frontend and a kind of client. The baseline stores it, so it must never change.
pub type Connection = u64;

/// What the operator means, as it is stored. The names of the fields are the format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    /// By the obstacle's text.
    obstacles: BTreeMap<Arc<str>, Entry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    fingerprint: u64,
    /// The context in which all that it blocks is meant. `None` if there never was one.
    context: Option<u64>,
    /// What it is meant to block in any context.
    connections: BTreeSet<Connection>,
    caused_outage: bool,
}

/// What one obstacle did in one round of traces.
pub struct Effect {
    pub obstacle: Obstacle,
    /// The connections that it blocks as it is meant to.
    pub meant: Vec<Connection>,
    pub is_outage: bool,
}

/// How the baseline has changed in one round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    #[default]
    None,
    /// If it is lost, a later round learns it again.
    Routine,
    /// If it is lost, a verdict changes.
    Urgent,
}

/// Keeps a baseline up to date.
#[derive(Default)]
pub struct Learner {
    baseline: Baseline,
    /// Since when each obstacle that waits for a quiet time has been as it is.
    quiet_since: HashMap<Arc<str>, Instant>,
    news: News,
}

impl Learner {
    /// Goes on from a stored baseline.
    pub fn resume(baseline: Baseline) -> Self {
        Self { baseline, ..Self::default() }
    }

    /// Whether this obstacle is meant to block this connection.
    pub fn means(&self, obstacle: &Obstacle, connection: Connection) -> bool {
        self.baseline.obstacles.get(&obstacle.text).is_some_and(|entry| {
            entry.context == Some(obstacle.context) || entry.connections.contains(&connection)
        })
    }

    /// Finds the entries of rules that another release of nfmend printed in other words.
    pub fn recognise<'a>(&mut self, present: impl Iterator<Item = &'a Obstacle>) {
        let entries = &mut self.baseline.obstacles;
        let new = present.filter(|it| !entries.contains_key(&it.text));
        let new: HashMap<_, _> = new.map(|it| (it.fingerprint, &it.text)).collect();
        let renamed: Vec<_> = entries
            .iter()
            .filter_map(|(old, entry)| Some((old.clone(), *new.get(&entry.fingerprint)?)))
            .collect();
        for (old, text) in renamed {
            if let Some(entry) = entries.remove(&old) {
                entries.insert(text.clone(), entry);
                self.news = self.news.max(News::Routine);
            }
        }
    }

    /// Takes an obstacle as meant, as it stands now.
    pub fn accept(&mut self, obstacle: &Obstacle) {
        self.edit(obstacle, News::Urgent, |entry| entry.mean(obstacle));
    }

    /// Keeps an obstacle that has caused an outage from passing for a quiet one.
    pub fn note_outage(&mut self, obstacle: &Obstacle) {
        self.quiet_since.remove(&obstacle.text);
        self.edit(obstacle, News::Urgent, |entry| {
            !std::mem::replace(&mut entry.caused_outage, true)
        });
    }

    /// Remembers the connections that are blocked as meant, so that an edit elsewhere in the
    /// firewall does not turn them into an outage.
    pub fn note_meant(&mut self, effect: &Effect) {
        if !effect.meant.is_empty() {
            self.edit(&effect.obstacle, News::Routine, |entry| {
                let known = entry.connections.len();
                entry.connections.extend(&effect.meant);
                entry.connections.len() > known
            });
        }
    }

    /// Takes a round in which the node had no outage, and so every obstacle was quiet. Returns when
    /// the next quiet time ends.
    pub fn note_quiet(&mut self, effects: &[Effect], now: Instant) -> Option<Instant> {
        let earlier = std::mem::take(&mut self.quiet_since);
        let mut next: Option<Instant> = None;
        for Effect { obstacle, meant, .. } in effects {
            let mut since = earlier.get(&obstacle.text).copied().unwrap_or(now);
            if self.follow_context(obstacle) {
                since = now;
            }
            let Some(quiet) = self.quiet_time(obstacle, meant) else { continue };
            if now >= since + quiet {
                self.edit(obstacle, News::Routine, |entry| {
                    entry.mean(obstacle);
                    entry.connections = meant.iter().copied().collect();
                    true
                });
            } else {
                self.quiet_since.insert(obstacle.text.clone(), since);
                next = Some(next.map_or(since + quiet, |next| next.min(since + quiet)));
            }
        }
        next
    }

    /// A meant obstacle stays meant through an edit that blocks nothing new, and one that has
    /// caused an outage is meant again once the edit is undone. Returns whether it changed.
    fn follow_context(&mut self, obstacle: &Obstacle) -> bool {
        let Some(entry) = self.baseline.obstacles.get_mut(&obstacle.text) else { return false };
        let is_meant = if entry.caused_outage {
            entry.context == Some(obstacle.context)
        } else {
            entry.context.is_some()
        };
        let has_changed = is_meant && entry.mean(obstacle);
        if has_changed {
            self.news = self.news.max(News::Routine);
        }
        has_changed
    }

    /// How long an obstacle must stay as it is for its entry to say just that. `None` if it does.
    fn quiet_time(&self, obstacle: &Obstacle, meant: &[Connection]) -> Option<Duration> {
        match self.baseline.obstacles.get(&obstacle.text) {
            Some(entry) if entry.caused_outage => Some(LONG_QUIET),
            Some(entry) if entry.context.is_some() => {
                (entry.connections.len() > meant.len()).then_some(LONG_QUIET)
            }
            _ if obstacle.is_pod_block => Some(Duration::ZERO),
            _ => Some(QUIET),
        }
    }

    /// `change` says whether it changed anything.
    fn edit(&mut self, obstacle: &Obstacle, news: News, change: impl FnOnce(&mut Entry) -> bool) {
        let entry = self.baseline.obstacles.entry(obstacle.text.clone()).or_default();
        entry.fingerprint = obstacle.fingerprint;
        if change(entry) {
            self.news = self.news.max(news);
        }
    }

    /// Ends a round. Returns the baseline, within its bounds, if the round has changed it.
    pub fn finish(&mut self, effects: &[Effect]) -> Option<(Baseline, News)> {
        let news = std::mem::take(&mut self.news);
        if news == News::None {
            return None;
        }
        self.baseline.shrink(effects);
        Some((self.baseline.clone(), news))
    }
}

impl Entry {
    /// Returns whether it was not so already.
    fn mean(&mut self, obstacle: &Obstacle) -> bool {
        let wanted = (Some(obstacle.context), false);
        let has_changed = (self.context, self.caused_outage) != wanted;
        (self.context, self.caused_outage) = wanted;
        has_changed
    }
}

impl Baseline {
    /// Beyond its bounds it gives up what is gone: first the obstacles that never mattered.
    fn shrink(&mut self, effects: &[Effect]) {
        let present: HashMap<_, _> = effects.iter().map(|it| (&it.obstacle.text, it)).collect();
        let entries = &mut self.obstacles;
        if entries.len() > MAX_ENTRIES {
            entries.retain(|text, entry| {
                present.contains_key(text) || entry.caused_outage || !entry.connections.is_empty()
            });
        }
        if entries.len() > MAX_ENTRIES {
            entries.retain(|text, _| present.contains_key(text));
        }
        while entries.len() > MAX_ENTRIES {
            entries.pop_last();
        }
        if entries.values().map(|entry| entry.connections.len()).sum::<usize>() <= MAX_CONNECTIONS {
            return;
        }
        let blocked: HashSet<_> = effects.iter().flat_map(|it| &it.meant).collect();
        let mut room = MAX_CONNECTIONS;
        for entry in entries.values_mut() {
            let kept = entry.connections.iter().filter(|it| blocked.contains(it)).take(room);
            entry.connections = kept.copied().collect();
            room -= entry.connections.len();
        }
    }
}
