//! Finds the one kube-proxy of this network namespace, and ends it if something will start it again.

use std::fmt;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, test_kill_process};

use super::{cgroup, names, procfs};
use crate::model::update::Process;
use crate::owners::kube_proxy::EMBEDDERS;
use crate::owners::kubelet;

/// An older kube-proxy has had its first sync.
const MAX_FIRST_SYNC: Duration = Duration::from_secs(300);
const BUSY_SAMPLE: Duration = Duration::from_secs(1);
/// In clock ticks over that time.
const MAX_IDLE_TICKS: u64 = 10;
/// In systemd's order of precedence.
const UNIT_FOLDERS: [&str; 6] = [
    "etc/systemd/system",
    "run/systemd/transient",
    "run/systemd/system",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
];

/// What will start kube-proxy again.
#[derive(Debug, PartialEq, Eq)]
pub enum Supervisor {
    Kubelet,
    /// With `Restart=on-failure`, systemd takes an end by SIGTERM for a clean one.
    Systemd {
        unit: String,
        needs_failure: bool,
    },
}

impl fmt::Display for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kubelet => f.write_str("kubelet"),
            Self::Systemd { unit, .. } => write!(f, "systemd, as {unit}"),
        }
    }
}

/// A kube-proxy that will be started again if it ends.
pub struct Supervised {
    pub pid: u32,
    pub supervisor: Supervisor,
    /// Stays with this very process, even if its id is given to another.
    handle: OwnedFd,
}

/// The long-running processes of this network namespace that are one of `programs`.
fn running_here<'a>(programs: impl Iterator<Item = &'a str> + Clone) -> Vec<u32> {
    let here = procfs::network("thread-self");
    let is_one = |&pid: &u32| {
        let Some(status) = procfs::status(pid).filter(|_| procfs::network(pid) == here) else {
            return false;
        };
        let Some(details) = procfs::details(pid).filter(|details| !details.is_oneshot) else {
            return false;
        };
        let process = Process {
            pid,
            name: status.name,
            exe: details.exe,
            cmdline: details.cmdline,
            ..Process::default()
        };
        programs.clone().any(|program| process.is(program))
    };
    let found: Vec<_> = procfs::pids().into_iter().filter(is_one).collect();
    // A child that has not run its own program yet looks like its parent.
    let is_copy = |pid| procfs::status(pid).is_some_and(|status| found.contains(&status.parent));
    found.iter().copied().filter(|&pid| !is_copy(pid)).collect()
}

/// `writers` are kube-proxy's names. The error says why it cannot be restarted.
pub fn find(writers: &[String]) -> anyhow::Result<Supervised> {
    let own_names = writers.iter().map(String::as_str).filter(|name| !EMBEDDERS.contains(name));
    let pid = match running_here(own_names.clone())[..] {
        [pid] => pid,
        [] if !running_here(EMBEDDERS.into_iter()).is_empty() => {
            bail!("it is part of a larger program, such as k3s")
        }
        [] => bail!("its process cannot be seen from here"),
        _ => bail!("more than one kube-proxy runs in this network namespace"),
    };
    let id = i32::try_from(pid).ok().and_then(Pid::from_raw).context("it has an odd process id")?;
    let handle = pidfd_open(id, PidfdFlags::empty()).context("cannot open its pidfd")?;
    // From here on the id cannot be another process's without the handle showing it.
    if running_here(own_names) != [pid] {
        bail!("it has just ended");
    }
    let supervisor = supervisor(pid)?;
    test_kill_process(id).context("nfmend may not signal it; grant CAP_KILL")?;
    Ok(Supervised { pid, supervisor, handle })
}

/// kubelet mounts this file in each of its containers.
fn is_in_pod(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/mountinfo"))
        .is_ok_and(|it| it.contains(" /dev/termination-log "))
}

fn supervisor(pid: u32) -> anyhow::Result<Supervisor> {
    let parent_of = |pid| procfs::status(pid).and_then(|status| procfs::status(status.parent));
    let parent = parent_of(pid).context("it has no parent that can be seen")?;
    if is_in_pod(pid) {
        let is_launcher = names::is_shell(&parent.name) || parent.name == "go-runner";
        let main = if is_in_pod(parent.pid) && is_launcher { parent.pid } else { pid };
        if parent_of(main).is_none_or(|it| is_in_pod(it.pid)) {
            bail!("it is not its container's main process");
        }
        if running_here(EMBEDDERS.into_iter().chain([kubelet::NAME])).is_empty() {
            bail!("it runs in a pod, but kubelet does not run");
        }
        return Ok(Supervisor::Kubelet);
    }
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let unit = cgroup::unit(&cgroups).filter(|unit| unit.ends_with(".service") && parent.pid == 1);
    let unit = unit.context("neither kubelet nor systemd has started it")?.to_owned();
    match restart_policy(Path::new("/proc/1/root"), &unit).as_deref() {
        Some("always") => Ok(Supervisor::Systemd { unit, needs_failure: false }),
        Some("on-failure" | "on-abnormal" | "on-abort") => {
            Ok(Supervisor::Systemd { unit, needs_failure: true })
        }
        _ => bail!("its unit {unit} is not seen to have Restart=always or Restart=on-failure"),
    }
}

/// The last `Restart=` in a unit's file and its drop-ins. The image has no `systemctl` to ask.
fn restart_policy(root: &Path, unit: &str) -> Option<String> {
    let folders = UNIT_FOLDERS.map(|folder| root.join(folder));
    let main = folders.iter().map(|folder| folder.join(unit)).find(|path| path.exists())?;
    let listings = folders.iter().filter_map(|it| fs::read_dir(it.join(format!("{unit}.d"))).ok());
    let mut drop_ins: Vec<_> = listings.flatten().flatten().map(|entry| entry.path()).collect();
    drop_ins.retain(|path| path.extension().is_some_and(|it| it == "conf"));
    drop_ins.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
    drop_ins.dedup_by(|a, b| a.file_name() == b.file_name());
    let text = [main]
        .iter()
        .chain(&drop_ins)
        .filter_map(|it| fs::read_to_string(it).ok())
        .collect::<Vec<_>>()
        .join("\n");
    let mut settings = text.lines().filter_map(|line| line.split_once('='));
    settings.rfind(|(key, _)| key.trim() == "Restart").map(|(_, value)| value.trim().to_owned())
}

impl Supervised {
    /// Whether it may be in the middle of its first sync, which a restart would only begin anew.
    /// Takes a second to tell.
    pub fn is_starting(&self) -> bool {
        if procfs::started(self.pid).is_some_and(|started| started.elapsed() > MAX_FIRST_SYNC) {
            return false;
        }
        let (ticks, children) = (procfs::cpu_ticks(self.pid), procfs::children(self.pid));
        std::thread::sleep(BUSY_SAMPLE);
        procfs::cpu_ticks(self.pid) > ticks + MAX_IDLE_TICKS
            || procfs::children(self.pid).iter().any(|child| children.contains(child))
    }

    pub fn end(&self) -> anyhow::Result<()> {
        let needs_failure =
            matches!(self.supervisor, Supervisor::Systemd { needs_failure: true, .. });
        let signal = if needs_failure { Signal::KILL } else { Signal::TERM };
        pidfd_send_signal(&self.handle, signal).context("cannot signal it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_in_overrides_the_units_restart_policy() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            restart_policy(root.path(), "a.service")
        };
        assert_eq!(write("lib/systemd/system/a.service", "#Restart=always\nRestartSec=1"), None);
        assert_eq!(write("etc/systemd/system/a.service", "Restart = always\n").unwrap(), "always");
        assert_eq!(write("lib/systemd/system/a.service.d/x.conf", "Restart=no").unwrap(), "no");
        assert_eq!(write("etc/systemd/system/a.service.d/x.conf", "").unwrap(), "always");
    }
}
