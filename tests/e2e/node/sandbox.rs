//! The rest of a machine for kubelet and containerd: files, a host name and cgroups of their own.
//!
//! PIDs stay shared, as `hostPID` needs, so nothing here or in a pod may signal by name.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use crate::support::{NODE_NAME, Netns, Process, wait_until};

/// Memory is left out, so that the limit on the test also holds for its pods.
const CONTROLLERS: [&str; 6] = ["cpu", "cpuacct", "cpuset", "devices", "freezer", "pids"];

/// kubelet demands these values of settings that the whole machine shares. It gets plain files.
const FAKE_SYSCTLS: [(&str, u32); 6] = [
    ("kernel/keys/root_maxbytes", 25_000_000),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
];

/// Waits for the end of its input, then empties and removes the cgroups in its arguments.
const REAP: &str = r#"trap '' HUP INT TERM; read -r _
for try in $(seq 300); do
  groups=$(find "$@" -depth -type d)
  [ -n "$groups" ] || exit 0
  for group in $groups; do
    [ ! -e "$group/freezer.state" ] || echo THAWED >"$group/freezer.state"
    xargs -r kill -s KILL <"$group/cgroup.procs"
    rmdir "$group"
  done
  sleep 0.1
done
exit 1"#;

/// Dropping it, or the death of the test, ends all that it started, containerd's shims included.
pub struct Sandbox {
    reaper: Child,
    /// Keeps the namespaces alive.
    holder: Option<Process>,
    /// Each cgroup v1 hierarchy's controllers, and the sandbox's cgroup in it.
    cgroups: Vec<(String, PathBuf)>,
    netns: Netns,
}

impl Sandbox {
    pub fn new(netns: &Netns) -> Self {
        let cgroups = cgroups_for(netns.dir());
        let mut reap = netns.command(&["sh", "-c", REAP, "reaper"]);
        reap.args(cgroups.iter().map(|(_, group)| group));
        reap.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let reaper = reap.process_group(0).spawn().expect("starting a shell");
        let mut sandbox = Self { reaper, holder: None, cgroups, netns: netns.clone() };
        sandbox.cgroups.iter().for_each(|(_, group)| create_cgroup(group));

        let script = sandbox.mount_script();
        let unshare = "unshare --mount --uts --ipc --cgroup --propagation=private sh -ec";
        let argv: Vec<_> = unshare.split(' ').chain([script.as_str()]).collect();
        let mut holder = sandbox.spawn_in_cgroups("the node's namespaces", &argv);
        wait_until("the node's namespaces", || {
            assert_eq!(holder.exited(), None, "cannot isolate the node");
            netns.dir().join("isolated").exists()
        });
        sandbox.holder = Some(holder);
        sandbox
    }

    /// Starts a shell script inside.
    pub fn spawn(&self, name: &str, script: &str) -> Process {
        let holder = self.holder.as_ref().expect("the namespaces").pid().to_string();
        let script = format!("cd '{}'; export TMPDIR=/run\n{script}", self.netns.dir().display());
        let enter = ["nsenter", "--target", &holder, "--mount", "--uts", "--ipc", "--cgroup"];
        self.spawn_in_cgroups(name, &[&enter[..], &["sh", "-ec", &script]].concat())
    }

    /// Runs a script inside, which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) {
        assert_eq!(self.spawn(script, script).wait(), 0, "`{script}` failed");
    }

    fn spawn_in_cgroups(&self, name: &str, argv: &[&str]) -> Process {
        let joins = self.cgroups.iter().map(|(_, group)| group.join("cgroup.procs"));
        let joins: Vec<_> = joins.map(|file| format!("echo $$ >'{}'", file.display())).collect();
        let script = format!("{}\nexec \"$@\"", joins.join("\n"));
        self.netns.spawn(name, &[&["sh", "-ec", &script, "sh"], argv].concat())
    }

    /// The root file system becomes read-only, and what a node writes goes to the scratch directory.
    fn mount_script(&self) -> String {
        let mut script = format!(
            r#"printf {NODE_NAME} >/proc/sys/kernel/hostname
            mount --bind "$PWD" "$PWD"; cd "$PWD"
            mkdir var-lib var-log; mount --bind var-lib /var/lib; mount --bind var-log /var/log
            mount -t tmpfs tmpfs /run
            touch xtables.lock /run/xtables.lock; mount --bind xtables.lock /run/xtables.lock
            umount --lazy /sys; mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs /sys/fs/cgroup
            "#
        );
        for (controllers, _) in &self.cgroups {
            let path = format!("/sys/fs/cgroup/{controllers}");
            script += &format!("mkdir {path}; mount -t cgroup -o {controllers} cgroup {path}\n");
        }
        for (name, value) in FAKE_SYSCTLS {
            let file = format!("/run/{}", name.replace('/', "."));
            script += &format!("echo {value} >{file}; mount --bind {file} /proc/sys/{name}\n");
        }
        script
            + "mount -o remount,bind,ro /; mount --make-rshared /; touch isolated; exec sleep infinity"
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let is_clean = self.reaper.wait().is_ok_and(|status| status.success());
        assert!(is_clean || std::thread::panicking(), "cannot remove {:?}", self.cgroups);
    }
}

/// New cgroups below the test's own, named after its scratch directory.
fn cgroups_for(dir: &Path) -> Vec<(String, PathBuf)> {
    let name = dir.file_name().expect("a name");
    let own = fs::read_to_string("/proc/self/cgroup").expect("the test's cgroups");
    let mut cgroups = Vec::new();
    for line in own.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        if controllers.split(',').any(|controller| CONTROLLERS.contains(&controller)) {
            let parent = PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}"));
            cgroups.push((controllers.to_owned(), parent.join(name)));
        }
    }
    let found: usize = cgroups.iter().map(|(names, _)| names.split(',').count()).sum();
    assert!(found >= CONTROLLERS.len(), "a real node needs cgroup v1; see docs/testing.md");
    cgroups
}

/// A new cpuset has no processors, and takes no process until it has.
fn create_cgroup(group: &Path) {
    fs::create_dir(group).unwrap_or_else(|error| panic!("cannot create {group:?}: {error}"));
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if let Ok(inherited) = fs::read(group.with_file_name(file)) {
            fs::write(group.join(file), inherited).expect(file);
        }
    }
}
