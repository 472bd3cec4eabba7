//! A nameless network namespace: the only way that the tests run anything.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, panic, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::node::Iptables;
use super::process::{
    Output, Process, Reaper, Resident, append_to, locate, read_lossy, search_path,
};

thread_local! {
    /// The namespace that `enter` made this thread for. The thread ends before that can go.
    static ENTERED: Cell<Option<RawFd>> = const { Cell::new(None) };
}

/// Cheap to clone. The kernel frees the namespace when its last clone, socket and process go.
#[derive(Clone)]
pub struct Netns {
    handle: Arc<OwnedFd>,
    home: Arc<Home>,
    /// Counts the source ports handed out.
    pub(super) ports: Arc<AtomicUsize>,
}

/// The files and environment that the namespaces of one node share.
struct Home {
    dir: PathBuf,
    files: AtomicUsize,
    /// For the commands that run to their end. A reaper for each would double the tests' forks.
    commands: Reaper,
    _reaper: Reaper,
}

impl Netns {
    /// An empty namespace with its loopback up, in which `iptables` means that back end.
    pub fn new(iptables: Iptables) -> Self {
        let dir = tempfile::Builder::new().prefix("nfmend-").tempdir().expect("a directory").keep();
        // The second try is for a killed test, whose children may still be writing.
        let reaper = Reaper::new(r#"rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#, &dir);
        fs::create_dir(dir.join("bin")).expect("a directory");
        let (files, commands) = (AtomicUsize::new(0), Reaper::of_its_group());
        let netns = Self::create(Arc::new(Home { dir, files, commands, _reaper: reaper }));
        netns.use_iptables(iptables);
        netns
    }

    /// Makes the `iptables` commands mean that back end from now on.
    pub fn use_iptables(&self, iptables: Iptables) {
        let tools = locate(match iptables {
            Iptables::Nft => "xtables-nft-multi",
            Iptables::Legacy => "xtables-legacy-multi",
        });
        for tool in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                let link = self.dir().join(format!("bin/{tool}{suffix}"));
                let _ = fs::remove_file(&link);
                symlink(&tools, link).expect("a link");
            }
        }
    }

    /// Another empty namespace, with the same directory and environment.
    pub fn sibling(&self) -> Self {
        Self::create(self.home.clone())
    }

    fn create(home: Arc<Home>) -> Self {
        let unshare = || {
            // SAFETY: a new network namespace changes nothing that Rust relies on, and applies
            // only to this thread, which ends at once.
            if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
                return Err(io::Error::last_os_error());
            }
            File::open("/proc/thread-self/ns/net")
        };
        let handle = thread::spawn(unshare).join().expect("a thread").unwrap_or_else(|error| {
            panic!("cannot make a network namespace: {error}; run as root, as scripts/test does")
        });
        let netns = Self { handle: Arc::new(handle.into()), home, ports: Arc::default() };
        netns.set_sysctl("net.ipv6.conf.default.accept_dad", "0");
        netns.run(&["ip", "link", "set", "lo", "up"]);
        netns
    }

    /// A scratch directory that goes with the node. Its `bin` comes first in `PATH`.
    pub fn dir(&self) -> &Path {
        &self.home.dir
    }

    /// Writes a file in that directory.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        fs::write(&path, content).expect("writing a scratch file");
        path
    }

    /// A path in that directory that nothing has yet.
    pub fn fresh_path(&self, stem: &str) -> PathBuf {
        self.dir().join(format!("{stem}-{}", self.home.files.fetch_add(1, Ordering::Relaxed)))
    }

    /// What `ip link set netns`, `nsenter --net=` and `CNI_NETNS` take.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.handle.as_raw_fd())
    }

    /// Calls `work` on a thread inside. Sockets and threads that it makes stay inside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        if ENTERED.get() == Some(self.handle.as_raw_fd()) {
            return work();
        }
        let inside = || {
            join(&self.handle).expect("entering a namespace");
            ENTERED.set(Some(self.handle.as_raw_fd()));
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    pub fn sysctl(&self, name: &str) -> String {
        self.enter(|| fs::read_to_string(sysctl_path(name))).expect(name).trim().to_owned()
    }

    pub fn set_sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(sysctl_path(name), value)).expect(name);
    }

    /// A command that starts inside, with none of the caller's environment.
    pub fn command(&self, argv: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]).current_dir(self.dir()).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("{}/bin:{}", self.dir().display(), search_path()));
        command.env("HOME", self.dir()).env("NFMEND_STATE_DIR", self.dir().join("state"));
        // The default lock is shared by the whole machine.
        command.env("XTABLES_LOCKFILE", self.dir().join("xtables.lock"));
        self.confine(&mut command);
        command
    }

    fn confine(&self, command: &mut Command) {
        let handle = self.handle.clone();
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || join(&handle)) };
    }

    pub fn spawn(&self, name: &str, argv: &[impl AsRef<OsStr>]) -> Process {
        self.spawn_command(name, self.command(argv))
    }

    /// Starts what [`Self::command`] made, with both outputs going to its log.
    pub fn spawn_command(&self, name: &str, mut command: Command) -> Process {
        let log = self.fresh_path("log");
        self.confine(&mut command);
        command.stdout(append_to(&log)).stderr(append_to(&log));
        Process::start(name, command, log)
    }

    /// Runs what [`Self::command`] made to its end, with `input` on its standard input.
    #[track_caller]
    pub fn output(&self, mut command: Command, input: &str) -> Output {
        let [stdin, stdout, stderr] = ["in", "out", "err"].map(|stem| self.fresh_path(stem));
        fs::write(&stdin, input).expect("writing a scratch file");
        self.confine(&mut command);
        command.stdin(File::open(&stdin).expect("a scratch file"));
        command.stdout(append_to(&stdout)).stderr(append_to(&stderr));
        let name = format!("{:?} {:?}", command.get_program(), command.get_args());
        let code = Process::start_under(&self.home.commands, &name, command, stderr.clone())
            .wait_within(300.0);
        let output = Output { code, stdout: read_lossy(&stdout), stderr: read_lossy(&stderr) };
        for path in [stdin, stdout, stderr] {
            let _ = fs::remove_file(path);
        }
        output
    }

    #[track_caller]
    pub fn try_run(&self, argv: &[impl AsRef<OsStr>]) -> Output {
        self.output(self.command(argv), "")
    }

    /// The standard output of a program that must succeed.
    #[track_caller]
    pub fn run(&self, argv: &[impl AsRef<OsStr>]) -> String {
        self.feed(argv, "")
    }

    #[track_caller]
    pub fn feed(&self, argv: &[impl AsRef<OsStr>], input: &str) -> String {
        let words: Vec<_> = argv.iter().map(|word| word.as_ref().to_string_lossy()).collect();
        self.output(self.command(argv), input).expect(&words.join(" "))
    }

    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Output {
        self.try_run(&["sh", "-ec", script])
    }

    /// The standard output of a script in which every command must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).expect(script)
    }

    /// A shell whose name and executable are `name`.
    pub fn shell_named(&self, name: &str) -> PathBuf {
        let path = self.dir().join("named").join(name);
        if !path.exists() {
            // A copy made by this process could still be open in a fork, and then not run.
            self.run(&["install".as_ref(), "-D".as_ref(), Path::new("/bin/sh"), &path]);
        }
        path
    }

    /// Runs a script's commands as children of a short-lived program called `name`.
    #[track_caller]
    pub fn sh_as(&self, name: &str, script: &str) -> String {
        self.output(self.command_as(name, script), "").expect(script)
    }

    pub fn spawn_as(&self, name: &str, script: &str) -> Process {
        self.spawn_command(name, self.command_as(name, script))
    }

    fn command_as(&self, name: &str, script: &str) -> Command {
        let mut command = self.command(&[self.shell_named(name)]);
        // Without the `exit`, the shell would replace itself with the last command.
        command.arg("-ec").arg(format!("{script}\nexit"));
        command
    }

    /// A program called `name` that stays until it is dropped.
    pub fn resident(&self, name: &str) -> Resident {
        let mut command = self.command(&[self.shell_named(name)]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Resident(Process::start(name, command, self.fresh_path("log")))
    }
}

fn join(handle: &OwnedFd) -> io::Result<()> {
    Ok(move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn sysctl_path(name: &str) -> String {
    assert!(name.starts_with("net."), "{name} is shared with the whole machine");
    format!("/proc/sys/{}", name.replace('.', "/"))
}
