//! The reference CNI plugins: `bridge` and `ptp` masquerading, and `portmap`'s hostPorts.
//!
//! They run once for each pod and never look again, so nothing else restores their rules. A DEL
//! that finds the rules missing succeeds without a write, so the writes cannot tell whether a pod
//! lives. Its link can: each pod is tied to the link that led to its address when its rules
//! appeared. That link goes with the pod, and the kernel does not reuse its index.

pub mod attachment;
mod departed;
mod links;
mod saved;
mod tracker;

use std::path::PathBuf;
use std::time::Instant;

pub use self::departed::{Departed, Reason};
use self::links::NodeLinks;
use self::saved::Saver;
use self::tracker::PodTracker;
use crate::model::object::Ruleset;
pub use crate::owners::cni::is_pods_chain;

/// The pods that have rules in one store.
pub struct Pods {
    tracker: PodTracker,
    links: NodeLinks,
    saver: Option<Saver>,
}

impl Pods {
    /// With a `file`, what is learnt survives a restart.
    pub fn new(file: Option<PathBuf>) -> Self {
        let saved = file.as_deref().map(saved::load).unwrap_or_default();
        Self {
            tracker: PodTracker::new(saved),
            links: NodeLinks::default(),
            saver: file.map(Saver::new),
        }
    }

    /// The expected rules that must not come back. Ask after the first read, and after each change
    /// to the plugins' objects but before its repair.
    pub fn departed(&mut self, expected: &Ruleset, live: &Ruleset, now: Instant) -> Departed {
        let before = self.tracker.pod_links();
        let departed = self.tracker.review(expected, live, &mut self.links, now);
        let after = self.tracker.pod_links();
        if after != before
            && let Some(saver) = &mut self.saver
        {
            saver.save(after);
        }
        departed
    }

    /// Whether a pod with lost rules has gone since `departed` was last asked. Cheap.
    pub fn has_lost_link(&mut self) -> bool {
        self.tracker.has_lost_link(&mut self.links)
    }

    /// Whether rules were lately missing, so that `departed` should be asked every second.
    pub fn is_watching(&self) -> bool {
        self.tracker.is_watching()
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let _ = (saved::decode(data), links::far_end(data), crate::wire::route::own_address(data));
}

#[cfg(test)]
mod tests;
