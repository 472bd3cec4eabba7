//! A process's unit, container and login, and the names that go with them.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use super::image::ProcessInfo;
use super::{cgroup, procfs};
use crate::model::key::printable;
use crate::model::update::{Process, WriterProcess};
use crate::model::who::{MAX_ANCESTORS, Place, Who};

const MAX_CGROUP_BYTES: u64 = 16 << 10;
const MAX_PASSWD_BYTES: u64 = 4 << 20;
const MAX_LOG_NAMES: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 256;
/// The login id of a process that descends from no login.
const NO_LOGIN: u32 = u32::MAX;

fn read_text(path: &str, limit: u64) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn bounded(name: &str) -> String {
    printable(&name.as_bytes()[..name.len().min(MAX_NAME_BYTES)])
}

/// May wait for the kernel's cgroup lock, which a starting container holds.
pub(super) fn read(pid: u32) -> Option<Place> {
    let cgroups = read_text(&format!("/proc/{pid}/cgroup"), MAX_CGROUP_BYTES)?;
    // Under cgroup v1, a process that is exiting shows the root of every hierarchy.
    procfs::network(pid)?;
    let login = read_text(&format!("/proc/{pid}/loginuid"), 16);
    let login_uid = login.and_then(|text| text.trim().parse().ok()).filter(|&id| id != NO_LOGIN);
    let (container_id, pod_uid) = cgroup::container(&cgroups);
    // Under cgroup v1, a container stays in its runtime's unit for the controllers it does not use.
    let unit = cgroup::unit(&cgroups).filter(|&it| container_id.is_none() && it != "init.scope");
    Some(Place {
        unit: unit.map(bounded),
        container_id: container_id.map(String::from),
        pod_uid,
        login_uid,
    })
}

/// A process that still runs, with its ancestors. Blocks while any of them is stuck.
pub fn living(pid: u32) -> Option<WriterProcess> {
    let statuses = std::iter::successors(procfs::status(pid), |it| procfs::status(it.parent));
    let mut line = statuses.take(1 + MAX_ANCESTORS).map(|status| {
        let who = ProcessInfo::new(status.pid, &status.name);
        if let Some(details) = procfs::details(status.pid) {
            who.set_details(details);
        }
        who.process()
    });
    let program: Process = line.next()?;
    if let Some(place) = read(pid) {
        program.notes.set_place(place);
    }
    let parent = line.next();
    Some(WriterProcess { tool: program.clone(), program, parent, elders: line.collect() })
}

/// Adds the names of the pod and the user, from the disk.
pub fn look_up_names(who: &mut Who) {
    // In a pod, the daemon's parent is the container runtime, whose root is the node's.
    let parents_logs = format!("/proc/{}/root/var/log", std::os::unix::process::parent_id());
    for logs in ["/var/log", &parents_logs] {
        if who.pod.is_none() {
            name_pod(who, Path::new(logs));
        }
    }
    // In a container, only the first of these is the node's.
    let files = ["/proc/1/root/etc/passwd", "/etc/passwd"];
    who.user = who.place.login_uid.and_then(|uid| {
        user_name(&files.iter().find_map(|path| read_text(path, MAX_PASSWD_BYTES))?, uid)
    });
}

fn user_name(passwd: &str, uid: u32) -> Option<String> {
    let uid = uid.to_string();
    let line = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid))?;
    line.split(':').next().map(bounded)
}

/// kubelet names its logs `containers/POD_NAMESPACE_CONTAINER-ID.log` and `pods/NAMESPACE_POD_UID`.
fn name_pod(who: &mut Who, logs: &Path) {
    let Place { container_id, pod_uid, .. } = &who.place;
    let by_id =
        container_id.as_ref().and_then(|id| find(logs, "containers", &format!("-{id}.log")));
    if let Some([pod, namespace, container]) = by_id.as_deref() {
        (who.namespace, who.pod) = (Some(namespace.clone()), Some(pod.clone()));
        who.container = Some(container.clone());
    } else if let Some([namespace, pod]) =
        pod_uid.as_ref().and_then(|uid| find(logs, "pods", &format!("_{uid}"))).as_deref()
    {
        (who.namespace, who.pod) = (Some(namespace.clone()), Some(pod.clone()));
    }
}

/// The parts of the name that has this ending.
fn find(logs: &Path, folder: &str, ending: &str) -> Option<Vec<String>> {
    fs::read_dir(logs.join(folder)).ok()?.take(MAX_LOG_NAMES).flatten().find_map(|entry| {
        Some(entry.file_name().to_str()?.strip_suffix(ending)?.split('_').map(bounded).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_named_by_its_container_or_else_by_its_uid() {
        let logs = tempfile::tempdir().unwrap();
        for name in ["containers/web-1_shop_side-car-abc.log", "pods/shop_web-1_u-1"] {
            fs::create_dir_all(logs.path().join(name)).unwrap();
        }
        let named = |id: &str, uid: &str| {
            let (container_id, pod_uid) = (Some(id.into()), Some(uid.into()));
            let place = Place { container_id, pod_uid, ..Place::default() };
            let mut who = Who { place, ..Who::default() };
            name_pod(&mut who, logs.path());
            [who.namespace, who.pod, who.container].map(Option::unwrap_or_default)
        };
        assert_eq!(named("abc", "other"), ["shop", "web-1", "side-car"]);
        assert_eq!(named("other", "u-1"), ["shop", "web-1", ""]);
        assert_eq!(named("other", "other"), ["", "", ""]);
    }

    #[test]
    fn a_user_is_found_by_id_and_not_by_group() {
        let passwd = "torn\nbob:x:7:1000::/:/bin/sh\nalice:x:1000:7::/:/bin/sh";
        assert_eq!([1000, 8].map(|uid| user_name(passwd, uid)), [Some("alice".into()), None]);
    }
}
