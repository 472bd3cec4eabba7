//! A process between two execs, and the program for which it acts.
//!
//! The answer is settled when a process is born or execs, so neither an ancestor's exit nor the
//! reparenting of an orphan can change it, and only a few ancestors are kept, for reports.

use std::sync::{Arc, OnceLock};

use super::names::{is_firewall_tool, is_go_between, is_shell};
use crate::model::update::{Process, WriterProcess};
use crate::model::who::{MAX_ANCESTORS, Notes};

/// What only `/proc` can tell, and only while the process lives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    pub exe: Option<String>,
    pub cmdline: Option<String>,
    /// The same, argument by argument.
    pub arguments: Vec<String>,
    /// Identifies its network namespace.
    pub network: Option<u64>,
    /// It was started to do one job and leave.
    pub is_oneshot: bool,
}

/// Filled in once, some time after the exec; forks share it.
pub type Slot = Arc<OnceLock<Details>>;

/// A process's id and name, and what `/proc` has told of it.
#[derive(Clone, Debug, Default)]
pub struct ProcessInfo {
    pub pid: u32,
    /// Empty where it is not known.
    pub name: Arc<str>,
    pub details: Slot,
    pub notes: Notes,
}

impl ProcessInfo {
    pub fn new(pid: u32, name: &str) -> Self {
        Self { pid, name: name.into(), details: Slot::default(), notes: Notes::default() }
    }

    pub fn set_details(&self, mut details: Details) {
        let _ = self.notes.arguments.set(std::mem::take(&mut details.arguments));
        let _ = self.details.set(details);
    }

    pub fn process(&self) -> Process {
        let details = self.details.get();
        Process {
            pid: self.pid,
            name: self.name.to_string(),
            exe: details.and_then(|details| details.exe.clone()),
            cmdline: details.and_then(|details| details.cmdline.clone()),
            notes: self.notes.clone(),
        }
    }
}

#[derive(Clone, Debug)]
struct Program {
    who: ProcessInfo,
    parent: Option<ProcessInfo>,
    elders: Arc<[ProcessInfo]>,
}

/// A process between two execs, with the program that started it.
#[derive(Clone, Debug, Default)]
pub struct Image {
    pub who: ProcessInfo,
    parent: Option<ProcessInfo>,
    /// The ancestors above `parent`, the nearest first.
    elders: Arc<[ProcessInfo]>,
    /// The program that started this one, where that is certain.
    starter: Option<Program>,
    /// Forked, and yet to exec.
    pub copy: bool,
    /// A shell that interprets a script with a tool's name.
    script: bool,
}

impl Image {
    /// A process whose start was not seen.
    pub fn found(who: ProcessInfo, parent: Option<&Self>) -> Self {
        let starter = parent.and_then(Self::program);
        let elders = parent.iter().flat_map(|image| image.parent.iter().chain(&*image.elders));
        let elders = elders.filter(|it| !it.name.is_empty()).take(MAX_ANCESTORS - 1).cloned();
        let (elders, parent) = (elders.collect(), parent.map(|image| image.who.clone()));
        Self { who, parent, elders, starter, ..Self::default() }
    }

    pub fn fork(&self, pid: u32) -> Self {
        let who = ProcessInfo { pid, ..self.who.clone() };
        Self { copy: true, script: self.script, ..Self::found(who, Some(self)) }
    }

    /// A shell that ends by replacing itself with a tool still counts as having started it.
    pub fn exec(&self, name: &str) -> Self {
        Self {
            who: ProcessInfo::new(self.who.pid, name),
            parent: self.parent.clone(),
            elders: self.elders.clone(),
            starter: if self.copy { self.starter.clone() } else { self.program() },
            copy: false,
            script: !self.copy && is_firewall_tool(&self.who.name) && is_shell(name),
        }
    }

    pub fn is_nameless(&self) -> bool {
        self.who.name.is_empty()
    }

    fn program(&self) -> Option<Program> {
        let subshell = self.copy && is_shell(&self.who.name);
        if self.is_nameless() {
            None
        } else if self.script || subshell || is_go_between(&self.who.name) {
            self.starter.clone()
        } else {
            let parent = self.parent.clone().filter(|parent| !parent.name.is_empty());
            Some(Program { who: self.who.clone(), parent, elders: self.elders.clone() })
        }
    }

    /// This process as a writer. `None` if the program behind it is not known.
    pub fn writer_process(&self) -> Option<WriterProcess> {
        let Program { who, parent, elders } = self.program()?;
        let parent = parent.as_ref().map(ProcessInfo::process);
        let elders = elders.iter().map(ProcessInfo::process).collect();
        Some(WriterProcess { tool: self.who.process(), program: who.process(), parent, elders })
    }
}
