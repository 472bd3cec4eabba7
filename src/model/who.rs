//! Who is behind a write or a command, in the words that an operator searches for.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde::{Deserialize, Serialize};

use super::redact;
use super::update::{Process, WriterProcess};

/// How many of a program's ancestors are named, its parent included.
pub const MAX_ANCESTORS: usize = 5;

/// Where a process runs, and whose login it descends from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub unit: Option<String>,
    pub container_id: Option<String>,
    pub pod_uid: Option<String>,
    pub login_uid: Option<u32>,
}

/// What is read of a process for reports alone. It may arrive after the write was judged.
#[derive(Clone, Debug, Default)]
pub struct Notes(Arc<NoteSlots>);

#[derive(Debug, Default)]
pub struct NoteSlots {
    /// Unlike `Process::cmdline`, these show where an argument with spaces ends.
    pub arguments: OnceLock<Vec<String>>,
    place: Mutex<Option<Place>>,
}

impl NoteSlots {
    pub fn is_in_container(&self) -> bool {
        let place = self.place.lock().unwrap_or_else(PoisonError::into_inner);
        place.as_ref().is_some_and(|place| place.container_id.is_some())
    }

    pub fn place(&self) -> Option<Place> {
        self.place.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// An exiting process shows no cgroup, so an empty place must not hide a known one.
    pub fn set_place(&self, place: Place) {
        if place != Place::default() {
            *self.place.lock().unwrap_or_else(PoisonError::into_inner) = Some(place);
        }
    }
}

impl std::ops::Deref for Notes {
    type Target = NoteSlots;

    fn deref(&self) -> &NoteSlots {
        &self.0
    }
}

/// Two writes by one process have one writer, whether or not its notes had been read in between.
impl PartialEq for Notes {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Notes {}

/// A program as a record names it. It holds no argument but the script's path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Who {
    /// The script's or the program's file name, in full.
    pub name: String,
    pub script: Option<String>,
    #[serde(flatten)]
    pub place: Place,
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub container: Option<String>,
    /// The name that goes with the login's user id.
    pub user: Option<String>,
    /// The parent first.
    #[serde(default)]
    pub ancestors: Vec<Ancestor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ancestor {
    pub pid: u32,
    pub name: String,
}

impl Who {
    /// The names of the pod and the user are on disk, and are left for the caller to look up.
    pub fn of(writer: &WriterProcess) -> Self {
        // The tool's place comes first: systemd and runc start it in a cgroup that is not theirs.
        let place = writer.tool.notes.place().or_else(|| writer.program.notes.place());
        let ancestor = |it: &Process| Ancestor { pid: it.pid, name: it.full_name() };
        let is_exec = writer.program.is_container_runtime();
        let named = if is_exec { &writer.tool } else { &writer.program };
        let runtime = is_exec.then_some(&writer.program);
        let ancestors = runtime.into_iter().chain(writer.ancestors()).take(MAX_ANCESTORS);
        Self {
            name: named.full_name(),
            script: named.script(),
            place: place.unwrap_or_default(),
            ancestors: ancestors.map(ancestor).collect(),
            ..Self::default()
        }
    }
}

impl WriterProcess {
    fn ancestors(&self) -> impl Iterator<Item = &Process> {
        self.parent.iter().chain(&self.elders)
    }

    /// Whether the writer is this process, or one that it started.
    pub fn descends_from(&self, pid: u32) -> bool {
        self.program.pid == pid || self.ancestors().any(|ancestor| ancestor.pid == pid)
    }

    /// Whether `nfmend drill` made the write, by itself or through a script.
    pub fn is_drill(&self) -> bool {
        let is_drill = |it: &Process| match &it.arguments()[..] {
            [program, command, ..] => {
                redact::file_name(program).starts_with("nfmend") && *command == "drill"
            }
            _ => false,
        };
        is_drill(&self.program) || self.ancestors().any(is_drill)
    }
}

impl Process {
    /// It starts the command of a `kubectl exec`, so its own name says nothing of that command.
    pub fn is_container_runtime(&self) -> bool {
        self.name.starts_with("runc:[") || ["runc", "crun"].contains(&self.name.as_str())
    }

    fn arguments(&self) -> Vec<&str> {
        match self.notes.arguments.get() {
            Some(arguments) => arguments.iter().map(String::as_str).collect(),
            None => self.cmdline.iter().flat_map(|line| line.split(' ')).collect(),
        }
    }

    fn script(&self) -> Option<String> {
        let arguments = self.arguments();
        Some((*arguments.get(redact::script_index(&self.name, &arguments)?)?).to_owned())
    }

    /// The script that it runs, or else its program's file name. Never a title.
    fn full_name(&self) -> String {
        if let Some(script) = self.script() {
            return redact::file_name(&script).to_owned();
        }
        let arguments = self.arguments();
        let name = self.named_file(&arguments).or(self.exe_under_title(&arguments));
        name.unwrap_or(&self.name).to_owned()
    }

    /// The file after which the kernel named it, without the kernel's limit of 15 bytes.
    fn named_file<'a>(&'a self, arguments: &[&'a str]) -> Option<&'a str> {
        let script = redact::script_index(&self.name, arguments).map(|at| arguments[at]);
        let link = arguments.first().copied().filter(|first| first.starts_with(['/', '.']));
        let link = link.and_then(|path| path.split(' ').next());
        let mut files = [script, link, self.exe.as_deref()].into_iter().flatten();
        files.find_map(|path| {
            Some(redact::file_name(path)).filter(|file| redact::is_named(&self.name, file))
        })
    }

    /// Its executable's file name, if it has given itself a title, which may hold anything. A name
    /// that no file bears out is a title, unless it is a plain word, as for a link on the `PATH`.
    fn exe_under_title(&self, arguments: &[&str]) -> Option<&str> {
        let exe = redact::file_name(self.exe.as_deref()?);
        let is_word =
            self.name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        let may_be_link =
            is_word && (redact::is_interpreter(&self.name) || !redact::is_interpreter(exe));
        let is_true = may_be_link || self.is_container_runtime();
        (!is_true && self.named_file(arguments).is_none()).then_some(exe)
    }

    /// The kernel's name for it, unless that is a title.
    pub fn shown_name(&self) -> &str {
        self.exe_under_title(&self.arguments()).unwrap_or(&self.name)
    }

    /// The only form in which a process may be logged or saved.
    pub fn redacted(&self) -> Self {
        let arguments = self.arguments();
        let (name, words) = match self.exe_under_title(&arguments) {
            Some(exe) => (exe, vec![exe.into(), redact::HIDDEN.into()]),
            None => (&*self.name, redact::command(&self.name, &arguments)),
        };
        let cmdline = (!words.is_empty()).then(|| words.join(" "));
        Self { name: name.into(), cmdline, notes: Notes::default(), ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(name: &str, cmdline: &str) -> Process {
        Process { name: name.into(), cmdline: Some(cmdline.into()), ..Process::default() }
    }

    #[test]
    fn a_script_or_a_long_name_is_given_in_full() {
        for (name, cmdline, expected) in [
            ("sh", "sh -e /etc/cron.daily/harden now", "harden"),
            ("nightly-complia", "/bin/sh /opt/nightly-compliance-job", "nightly-compliance-job"),
            ("a-very-long-pro", "/opt/a-very-long-program -v", "a-very-long-program"),
            ("sh", "sh -c /etc/harden", "sh"),
            ("sshd", "sshd: alice [priv]", "sshd"),
        ] {
            assert_eq!(process(name, cmdline).full_name(), expected, "{cmdline}");
        }
    }

    #[test]
    fn a_title_is_never_shown_but_the_name_of_a_link_is() {
        for (name, cmdline, exe, expected) in [
            ("tenant-S3-00000", "tenant-S3-00000-S3", "/usr/bin/perl", "perl"),
            ("tenant-S3", "perl /opt/job.pl", "/usr/bin/perl", "job.pl"),
            ("sync key=S3", "sync key=S3", "/opt/agent", "agent"),
            ("python3", "python3 -c S3", "/usr/bin/python3.11", "python3"),
            ("sh", "sh -c S3", "/usr/bin/dash", "sh"),
            ("flanneld", "/opt/flanneld", "/usr/bin/python3.11", "flanneld"),
        ] {
            let process = Process { exe: Some(exe.into()), ..process(name, cmdline) };
            assert_eq!(process.full_name(), expected);
            assert!(!format!("{:?}", process.redacted()).contains("S3"), "{cmdline}");
        }
    }

    #[test]
    fn a_command_that_a_container_runtime_starts_goes_by_its_own_name() {
        let who = Who::of(&WriterProcess {
            program: process("runc:[1:CHILD]", "runc init"),
            tool: process("iptables", "iptables -F"),
            ..WriterProcess::default()
        });
        assert_eq!((&*who.name, &*who.ancestors[0].name), ("iptables", "runc:[1:CHILD]"));
    }

    #[test]
    fn a_drill_is_known_by_an_ancestor_but_not_by_a_wrapped_commands_name() {
        let under = |cmdline| WriterProcess {
            program: process("sh", "sh -ec true"),
            elders: vec![process("nfmend", cmdline)],
            ..WriterProcess::default()
        };
        assert!(under("/usr/bin/nfmend drill --prompt").is_drill());
        assert!(!under("/usr/bin/nfmend wrap -- drill").is_drill());
    }
}
