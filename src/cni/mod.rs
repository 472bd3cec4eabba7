//! The reference CNI plugins: `bridge` and `ptp` masquerading, and `portmap`'s hostPorts.
//!
//! They run once for each pod and never look again, so nothing else restores their rules. A DEL
//! that finds the rules missing succeeds without a write, so the writes cannot tell whether a pod
//! lives. Its link can: each pod is tied to the link that led to its address when its rules
//! appeared. That link goes with the pod, and the kernel does not reuse its index.

mod attachment;
mod departed;
mod links;
mod saved;
mod tracker;

use std::path::PathBuf;
use std::time::Instant;

pub use self::attachment::is_pods_chain;
pub use self::departed::{Departed, Reason};
use self::links::NodeLinks;
use self::saved::Saver;
use self::tracker::PodTracker;
use crate::model::key::Backend;
use crate::model::object::Ruleset;
use crate::model::owner::{Claim, Habits, Owner, Style};

/// The owner's name.
pub const NAME: &str = "cni";

/// The plugins as an owner. Every claim is an exact form, since other plugins use `CNI-` too.
pub fn owner() -> Owner {
    let marks = ["CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"].map(Claim::chains);
    let shared = marks.clone().into_iter().chain([Claim::chains("CNI-HOSTPORT-DNAT")]);
    let chains = shared.chain(attachment::pods_chains()).map(|claim| claim.in_table("nat"));
    let tables = attachment::TABLES.map(|name| Claim::table(None, name));
    let [host_ports, masquerade] = attachment::TABLES;
    let hooks = [(host_ports, "prerouting"), (host_ports, "output"), (masquerade, "postrouting")]
        .map(|(table, chain)| Claim::named(Backend::Nftables, chain).in_table(table));
    Owner {
        name: NAME.into(),
        writers: ["bridge", "ptp", "portmap"].map(String::from).into(),
        allies: Vec::new(),
        claims: chains.chain(tables).collect(),
        habits: Habits {
            style: Style::Edits,
            direct: true,
            fixed: marks.into_iter().chain(hooks).collect(),
            ..Habits::default()
        },
    }
}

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
        if let Some(saver) = self.saver.as_mut().filter(|_| after != before) {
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
    let _ = (saved::decode(data), links::far_end(data), links::address(data));
}

#[cfg(test)]
mod tests;
