//! A process between two execs, and the program for which it acts.
//!
//! The answer is settled when a process is born or execs, so neither an ancestor's exit nor the
//! reparenting of an orphan can change it, and no chain of ancestors is kept.

use std::sync::{Arc, OnceLock};

use super::names::{is_firewall_tool, is_go_between, is_shell};
use crate::model::update::{Process, WriterProcess};

/// What only `/proc` can tell, and only while the process lives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    pub exe: Option<String>,
    pub cmdline: Option<String>,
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
}

impl ProcessInfo {
    pub fn new(pid: u32, name: &str) -> Self {
        Self { pid, name: name.into(), details: Slot::default() }
    }

    pub fn process(&self) -> Process {
        let details = self.details.get();
        Process {
            pid: self.pid,
            name: self.name.to_string(),
            exe: details.and_then(|details| details.exe.clone()),
            cmdline: details.and_then(|details| details.cmdline.clone()),
        }
    }
}

#[derive(Clone, Debug)]
struct Program {
    who: ProcessInfo,
    parent: Option<ProcessInfo>,
}

/// A process between two execs, with the program that started it.
#[derive(Clone, Debug, Default)]
pub struct Image {
    pub who: ProcessInfo,
    parent: Option<ProcessInfo>,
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
        Self { who, parent: parent.map(|image| image.who.clone()), starter, ..Self::default() }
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
            Some(Program { who: self.who.clone(), parent })
        }
    }

    pub fn writer_process(&self) -> Option<WriterProcess> {
        let Program { who, parent } = self.program()?;
        let parent = parent.as_ref().map(ProcessInfo::process);
        Some(WriterProcess { tool: self.who.process(), program: who.process(), parent })
    }
}
