//! Other programs' rules, routes and settings that can stop a connection, as the baseline knows them.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::HashMap;
use super::key::{Family, Key};
use super::traffic::{Blocker, NO_ROUTE};

const MAX_TEXT_CHARS: usize = 400;

/// Something that can stop a connection, whether or not it does now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// Its name in the baseline, which is the same after a reload or a reboot.
    pub text: Arc<str>,
    /// Of the kernel's bytes, which stay the same when nfmend prints a rule in other words.
    pub fingerprint: u64,
    /// A hash of what decides which packets get as far as it. An old DROP policy starts to block
    /// when the ACCEPT ahead of it is removed, and that changes its context.
    pub context: u64,
    /// It is the route for the unused addresses among this node's pods, such as Calico keeps.
    pub is_pod_block: bool,
}

impl Obstacle {
    /// One that is known by its text alone.
    pub fn new(text: &str, context: u64) -> Self {
        let fingerprint = xxh3_64(text.as_bytes());
        let text = if text.chars().count() > MAX_TEXT_CHARS {
            format!("{text:.MAX_TEXT_CHARS$}... ({fingerprint:016x})").into()
        } else {
            text.into()
        };
        Self { text, fingerprint, context, is_pod_block: false }
    }
}

/// All the obstacles on a node.
#[derive(Clone, Debug, Default)]
pub struct Obstacles {
    /// By the object, and for a rule by its hash too, as a `Blocker` names them.
    pub objects: HashMap<(Key, Option<u64>), Obstacle>,
    /// For each family, what stops a packet that no route matches.
    pub no_route: HashMap<Family, Obstacle>,
}

impl Obstacles {
    /// Each of them, in no order.
    pub fn iter(&self) -> impl Iterator<Item = &Obstacle> {
        self.objects.values().chain(self.no_route.values())
    }

    /// The obstacle that has stopped a connection. One that is not listed, such as a link that is
    /// down, is known only while it blocks, and by the blocker's text.
    pub fn of(&self, blocker: &Blocker, family: Family) -> Obstacle {
        let listed = match blocker.keys.first() {
            Some(key) => self.objects.get(&(key.clone(), blocker.rule)),
            None => self.no_route.get(&family).filter(|_| blocker.text == NO_ROUTE),
        };
        listed.cloned().unwrap_or_else(|| Obstacle::new(&blocker.text, 0))
    }
}
