//! What the guard loop needs of a back end.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Family, Key, Scope};
use crate::model::object::Ruleset;
use crate::model::owner::Owner;
use crate::model::update::{ApplyError, Plan, Update, Writer, WriterProcess};
use crate::model::volatile::VolatileSets;
use crate::wire::nftables::commit::Commit;

/// Why the loop is asking for updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// The wake-up descriptor is readable, or a plan was just applied or refused.
    Events,
    /// The poll interval has passed: make the cheapest sound check.
    Poll,
    /// Read everything. The first look is one of these. Later ones may go on in the background:
    /// see `Store::is_verifying`.
    Full,
}

/// One part of the kernel that can be read, watched and written.
pub trait Store: Send {
    /// Names the watcher in `status`, metrics and the saved state.
    fn name(&self) -> &'static str;

    fn backends(&self) -> &'static [Backend];

    fn decoder(&self) -> &'static dyn RuleDecoder;

    /// Called before the first look, and before the full look that follows a reload.
    fn configure(&mut self, _settings: &Settings, _owners: &[Owner]) {}

    /// Says in which IP families the node routes Services. Called about once a second.
    fn set_service_families(&mut self, _families: &[Family]) {}

    /// Readable when there may be something new. `next` must drain it.
    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The time until the next poll, where the store paces itself.
    fn poll_interval(&self) -> Option<Duration> {
        None
    }

    /// The next change to `live`, which is every earlier update applied in order. After an update
    /// the loop asks again with `ReadMode::Events` until there is none. A failed read is an error,
    /// never an empty store.
    fn next(&mut self, live: &Ruleset, look: ReadMode) -> io::Result<Option<Update>>;

    /// Whether something has happened since the last call that may let a refused plan work, such as
    /// a link that is back or a lock that is free.
    fn take_retry(&mut self) -> bool {
        false
    }

    /// Whether the first events of the next commit show a wipe of guarded rules. It reads only a
    /// few of them, so it answers long before `next` can, and `next` goes on from there.
    fn wipe_under_way(&mut self, _live: &Ruleset) -> bool {
        false
    }

    /// The last few programs that, in the last second and since the last call, wrote only to
    /// tables that are not followed, and so caused no update. The standby is never among them.
    fn take_untracked_writers(&mut self) -> Vec<Writer> {
        Vec::new()
    }

    /// The tables that are not followed and were written since the last call, each with its last
    /// writer.
    fn take_untracked_tables(&mut self) -> Vec<(Scope, Writer)> {
        Vec::new()
    }

    /// The latest commits that wrote to a standby table, or may have, since the last call.
    fn take_standby_commits(&mut self) -> Vec<Commit> {
        Vec::new()
    }

    /// Some of the tables and routes that were made since the last call and that nobody claims, so
    /// that they caused no update, each with its maker.
    fn take_unclaimed(&mut self) -> Vec<(Key, WriterProcess)> {
        Vec::new()
    }

    /// Whether a full read is still going on, on another thread. Its end wakes the loop.
    fn is_verifying(&self) -> bool {
        false
    }

    /// Applies a plan made from `live`, unless a guarded or planned object has changed since. What
    /// it changed comes back through `next`, written by `Writer::Nfmend`, after any unrelated
    /// writes that came first.
    fn apply(&mut self, plan: &Plan, live: &Ruleset) -> Result<(), ApplyError>;

    /// When the last plan left for the kernel, where encoding it takes time.
    fn handed_over(&self) -> Option<Instant> {
        None
    }

    /// The kernel's count of commits as of the last update, where it keeps one.
    fn generation(&self) -> Option<u32> {
        None
    }

    /// Says which generation the saved `live` had, before the first look.
    fn resume_from(&mut self, _generation: u32) {}

    /// The set elements that it keeps outside `live`, for the saved state.
    fn volatile_sets(&self) -> VolatileSets {
        VolatileSets::new()
    }

    /// Gives the saved ones back, before the first look.
    fn resume_volatile_sets(&mut self, _sets: VolatileSets) {}

    /// How often it lost events and read everything again.
    fn rereads(&self) -> u64 {
        0
    }

    /// Conditions that last and that an operator should know of.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
