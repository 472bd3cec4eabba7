//! Child processes that cannot outlive the test.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
pub use rustix::process::Signal;
use rustix::process::{Pid, PidfdFlags, kill_process, pidfd_open};

use super::wait::patience;

/// A shell that runs a clean-up script when this value is dropped or the test dies: either closes
/// the pipe that it reads. It leads a process group of its own.
pub(super) struct Reaper(Child);

impl Reaper {
    pub(super) fn new(cleanup: &str, argument: &Path) -> Self {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("trap '' HUP INT TERM; read -r _; {cleanup}"), "reaper"]);
        shell.arg(argument).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(shell.process_group(0).spawn().expect("starting /bin/sh"))
    }

    /// Kills the processes that have joined its group.
    pub(super) fn of_its_group() -> Self {
        Self::new("kill -s KILL 0", Path::new(""))
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}

#[derive(Clone, Debug)]
pub struct Output {
    /// The exit status, or 128 plus the signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn success(&self) -> bool {
        self.code == 0
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn expect(self, what: &str) -> String {
        assert!(self.success(), "`{what}` exited {}\n{}{}", self.code, self.stdout, self.stderr);
        self.stdout
    }
}

/// A background process. Dropping it kills it and its descendants; a failing test prints its log.
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
    reaper: Option<Reaper>,
    pub(super) lines_on_failure: usize,
}

impl Process {
    pub(super) fn start(name: &str, command: Command, log: PathBuf) -> Self {
        let reaper = Reaper::of_its_group();
        let mut process = Self::start_under(&reaper, name, command, log);
        process.reaper = Some(reaper);
        process
    }

    /// Leaves its descendants to a reaper that it shares with other processes.
    pub(super) fn start_under(
        reaper: &Reaper,
        name: &str,
        mut command: Command,
        log: PathBuf,
    ) -> Self {
        let child = command.process_group(reaper.0.id() as i32).spawn();
        let child = child.unwrap_or_else(|error| {
            panic!("cannot start {:?}: {error}; scripts/test installs it", command.get_program())
        });
        Self { name: name.into(), child, log, reaper: None, lines_on_failure: 12 }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output and error so far.
    pub fn log(&self) -> String {
        read_lossy(&self.log)
    }

    /// Signals the process alone, not its descendants.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("signalling a child");
    }

    /// Its exit status, if it has ended.
    pub fn exited(&mut self) -> Option<i32> {
        let status = self.child.try_wait().expect("waiting for a child")?;
        status.code().or(status.signal().map(|signal| 128 + signal))
    }

    #[track_caller]
    pub fn wait(&mut self) -> i32 {
        self.wait_within(120.0)
    }

    #[track_caller]
    pub fn wait_within(&mut self, seconds: f64) -> i32 {
        if let Some(code) = self.exited() {
            return code;
        }
        let exit = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty()).expect("pidfd");
        let deadline = Instant::now() + patience(seconds);
        loop {
            let second = Timespec { tv_sec: 1, tv_nsec: 0 };
            let _ = poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&second));
            if let Some(code) = self.exited() {
                return code;
            }
            assert!(Instant::now() < deadline, "`{}` did not end", self.name);
        }
    }

    /// Signals it unless it has ended, and waits for the end.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> i32 {
        if self.exited().is_none() {
            self.signal(signal);
        }
        self.wait()
    }

    pub fn rss_bytes(&self) -> u64 {
        rss_bytes(self.pid())
    }

    /// The processor time of all its threads, ended ones too, but not of its children.
    pub fn cpu_time(&self) -> Duration {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: both calls only write to the locals that they are given.
        let read = unsafe {
            libc::clock_getcpuclockid(self.pid() as i32, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        assert!(read, "`{}` is not running", self.name);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.reaper.take());
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the log of {} ends:", self.name);
            for line in &lines[lines.len().saturating_sub(self.lines_on_failure)..] {
                eprintln!("{line:.900}");
            }
        }
    }
}

/// A long-lived program with a chosen name, which runs commands as its own children.
pub struct Resident(pub(super) Process);

impl Resident {
    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Runs shell commands without a subshell. The last one must succeed.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> String {
        let log = self.0.log.display();
        let input = self.0.child.stdin.as_mut().expect("a pipe");
        writeln!(input, "{{ {script}\n}} </dev/null >'{log}' 2>&1; echo $?").expect("a resident");
        let mut code = String::new();
        let output = self.0.child.stdout.as_mut().expect("a pipe");
        BufReader::new(output).read_line(&mut code).expect("a resident");
        assert_eq!(code.trim(), "0", "`{script}` failed: {}", self.0.log());
        self.0.log()
    }
}

pub(super) fn rss_bytes(pid: u32) -> u64 {
    let status = read_lossy(format!("/proc/{pid}/status").as_ref());
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kilobytes = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kilobytes.expect("a running process") * 1024
}

/// The directory that `scripts/test` unpacks Debian packages in. `file` must be among them.
#[track_caller]
pub fn unpacked(file: &str) -> PathBuf {
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache/nfmend");
    let root = std::env::var_os("NFMEND_CACHE").map_or(home, PathBuf::from).join("debian");
    assert!(root.join(file).exists(), "no {file} in {root:?}; scripts/test unpacks it");
    root
}

pub(super) fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub(super) fn append_to(path: &Path) -> File {
    File::options().create(true).append(true).open(path).expect("creating a log")
}

/// The path of a program that the tests need.
#[track_caller]
pub fn locate(program: &str) -> PathBuf {
    let found = std::env::split_paths(&search_path())
        .map(|directory| directory.join(program))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{program} is not in K8S_BIN or PATH; scripts/test installs it"))
}

pub(super) fn search_path() -> String {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let system = Some("/usr/sbin:/usr/bin:/sbin:/bin".to_owned());
    let parts = [variable("K8S_BIN"), variable("PATH"), system];
    parts.into_iter().flatten().collect::<Vec<_>>().join(":")
}
