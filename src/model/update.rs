//! What passes between a kernel store and the guard: updates in, plans out.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::key::{Key, Kind, labelled};
use super::object::Version;
use super::who::Notes;

/// New versions of the objects that changed.
#[derive(Clone, Debug)]
pub struct Update {
    pub changes: Vec<(Key, Version)>,
    pub writer: Writer,
    pub span: Span,
    pub source: Source,
    /// The last moment at which the change is known not to have happened.
    pub since: Instant,
}

impl Update {
    /// The cause of drift that no single update explains.
    pub fn unexplained(writer: Writer, since: Instant) -> Self {
        Self { changes: Vec::new(), writer, span: Span::Many, source: Source::Poll, since }
    }
}

/// How many writes an update may hide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// One commit, or one short poll interval.
    One,
    /// Any number by anyone: events were lost, or nfmend was down.
    Many,
    /// One operation that took things without regard to whose they were, where only the store can
    /// tell: a link went down, say.
    Sweep,
}

labelled! {
    /// How a change was noticed.
    Source {
        Event = "event",
        Poll = "poll",
    }
}

/// Who made a change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Writer {
    /// nfmend's own repair.
    Nfmend,
    Known(Box<WriterProcess>),
    /// One of several programs that wrote at the same time, none of them the object's owner.
    OneOf(Box<Candidates>),
    /// With the name of the tool, where the kernel gave one.
    Unknown(Option<String>),
}

impl Writer {
    pub fn name(&self) -> &str {
        match self {
            Self::Nfmend => "nfmend",
            Self::Known(writer) => writer.program.shown_name(),
            Self::OneOf(candidates) => &candidates.name,
            Self::Unknown(_) => "unknown",
        }
    }

    /// The processes that made the write, or may have.
    pub fn runs(&self) -> &[WriterProcess] {
        match self {
            Self::Known(writer) => std::slice::from_ref(writer),
            Self::OneOf(candidates) => &candidates.runs,
            Self::Nfmend | Self::Unknown(_) => &[],
        }
    }
}

/// The programs that may have made a write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidates {
    /// What reports call them, such as "cron or firewall".
    pub name: String,
    /// The last run of each, the latest first.
    pub runs: Vec<WriterProcess>,
}

/// The processes behind one write.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WriterProcess {
    /// The process that talked to the kernel, such as `iptables-restore`.
    pub tool: Process,
    /// The nearest ancestor that is no tool or wrapper. It may be `tool` itself.
    pub program: Process,
    /// The parent of `program`.
    pub parent: Option<Process>,
    /// A few ancestors above `parent`, the nearest first. Only reports use them.
    pub elders: Vec<Process>,
}

/// All text in here is printable and bounded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// The kernel's name for it: at most 15 bytes.
    pub name: String,
    /// Its executable, which like its command line is known only if it was read in time.
    pub exe: Option<String>,
    /// It may hold secrets, so only a `redacted` process goes into a record.
    pub cmdline: Option<String>,
    #[serde(skip)]
    pub notes: Notes,
}

/// One transaction. Tables come before their contents, and objects in order of creation.
pub type Plan = Vec<Edit>;

/// Tables first, then every object in the order in which it was first made, so that the tools list
/// a repaired ruleset as they did before.
pub fn sort_for_kernel(plan: &mut Plan) {
    plan.sort_by_cached_key(|edit| {
        (edit.key.kind != Kind::Table, edit.want.as_ref().map(|want| want.handle))
    });
}

/// Turns one object from `live` into `want`. In a shared chain, `want` includes other people's
/// rules; `diff::steps` tells which items to touch.
#[derive(Clone, Debug)]
pub struct Edit {
    pub key: Key,
    pub live: Version,
    pub want: Version,
}

/// Why a plan was not applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApplyError {
    #[error("someone else wrote first")]
    Conflict,
    /// The rest of the plan may work without these objects.
    #[error("{reason}")]
    Objects { keys: Vec<Key>, reason: String },
    /// Another program holds the back end's lock. The store wakes the loop when it is free.
    #[error("{0}")]
    Locked(String),
    /// No object is to blame: a lack of memory, say.
    #[error("{0}")]
    Whole(String),
}
