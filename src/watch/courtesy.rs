//! Lets a firewall finish a reset that a repair in the middle would make fail.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::model::key::{Backend, Key};
use crate::model::object::{Ruleset, Version, items_of};
use crate::model::update::{Update, Writer};

/// The longest wait for `iptables -X` after ufw's `iptables -F`.
const FOR_UFW: Duration = Duration::from_secs(2);
/// The longest wait for a restore's next table, and the wait where its end cannot be seen.
const FOR_A_RESTORE: Duration = Duration::from_millis(500);
const FOR_AN_UNSEEN_RESTORE: Duration = Duration::from_millis(50);
const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// Repairs wait until a time, the end of a tool or the next change, whichever comes first.
pub struct Courtesy {
    until: Instant,
    tool: Option<OwnedFd>,
}

impl Courtesy {
    pub fn owed(update: &Update, live: &Ruleset, now: Instant) -> Option<Self> {
        let wait = |length, tool| Some(Self { until: now + length, tool });
        match &update.writer {
            writer if writer.name() == "ufw-init" && empties_a_chain(update, live) => {
                wait(FOR_UFW, None)
            }
            Writer::Known(culprit) if is_restoring(&culprit.tool.name, update) => {
                let pid = Pid::from_raw(culprit.tool.pid.try_into().ok()?)?;
                wait(FOR_A_RESTORE, Some(pidfd_open(pid, PidfdFlags::empty()).ok()?))
            }
            Writer::Unknown(Some(tool)) if is_restoring(tool, update) => {
                wait(FOR_AN_UNSEEN_RESTORE, None)
            }
            _ => None,
        }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        let has_ended = |tool: &OwnedFd| {
            poll(&mut [PollFd::new(tool, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
        };
        now >= self.until || self.tool.as_ref().is_some_and(has_ended)
    }

    pub fn next_due(&self, now: Instant) -> Instant {
        if self.tool.is_some() { now + LOOK_AGAIN } else { self.until }
    }
}

/// A jump that is put back between `iptables -F` and `-X` makes the latter fail.
fn empties_a_chain(update: &Update, live: &Ruleset) -> bool {
    update.changes.iter().any(|(key, new): &(Key, Version)| {
        new.as_ref().is_some_and(|chain| !chain.entry && chain.items.is_empty())
            && !items_of(live.get(key)).is_empty()
    })
}

/// `iptables-restore` commits table by table. While a transaction that adds chains is open, the
/// kernel lists those of later tables twice, and `-X` fails on the second of each.
fn is_restoring(tool: &str, update: &Update) -> bool {
    let deletes =
        |(key, new): &(Key, Version)| new.is_none() && key.scope.backend == Backend::IptablesNft;
    // The kernel keeps 15 bytes of a name.
    ["iptables-restor", "ip6tables-resto", "iptables-nft-re", "ip6tables-nft-r"]
        .iter()
        .any(|name| tool.starts_with(name))
        && update.changes.iter().any(deletes)
}
