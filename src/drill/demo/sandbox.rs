//! Moves this process into namespaces that end with it, so that there is nothing to clean up.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, anyhow};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{self, Signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::drill::tools;

/// Hidden under a private tmpfs, which also keeps the host's locks and sockets out of reach.
pub const SCRATCH: &str = "/run";

/// Proof that the host's network is out of reach.
pub struct Sandbox(());

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: no caller unshares the descriptor table, so every descriptor stays valid.
    Ok(unsafe { unshare_unsafe(flags) }?)
}

impl Sandbox {
    /// The process must still have a single thread.
    pub fn enter() -> anyhow::Result<Self> {
        let own = UnshareFlags::NEWNET | UnshareFlags::NEWNS;
        let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
        let as_user = |_| {
            unshare(own | UnshareFlags::NEWUSER)?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
            fs::write("/proc/self/gid_map", format!("0 {group} 1"))
        };
        let private = |()| {
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            Ok(mount("tmpfs", SCRATCH, "tmpfs", MountFlags::NODEV, c"size=64m")?)
        };
        unshare(own).or_else(as_user).and_then(private).context(
            "cannot make namespaces for the demo; run it as root, or allow unprivileged user \
             namespaces",
        )?;
        Ok(Self(()))
    }

    pub fn new_network(&self) -> anyhow::Result<Network> {
        let make =
            || unshare(UnshareFlags::NEWNET).and_then(|()| File::open("/proc/thread-self/ns/net"));
        Ok(Network(on_thread(|| make().context("cannot make a network namespace"))?))
    }

    /// A command with none of the caller's environment, whose process dies with the calling thread.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", tools::search_path()).current_dir(SCRATCH);
        let parent = process::getpid();
        let tie = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            let in_time = process::getppid() == Some(parent);
            if in_time { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe { command.pre_exec(tie) };
        command
    }
}

/// Killed when it is dropped.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        // Both fail only if it has already been waited for.
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// A network namespace with no name.
pub struct Network(File);

impl Network {
    /// As `ip` takes it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Sockets, threads and processes that `work` makes stay inside.
    pub fn inside<T: Send>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<T> {
        on_thread(|| {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
                .context("cannot enter a network namespace")?;
            work()
        })
    }
}

fn on_thread<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join())
        .map_err(|_| anyhow!("a thread panicked"))?
}
