//! What a process's cgroup says of the unit or the container that it runs in.

const CONTAINER_ID_LENGTH: usize = 64;
/// A static pod's UID is a hash, without the dashes.
const POD_UID_LENGTHS: [usize; 2] = [32, 36];

/// The parts of each path in `/proc/PID/cgroup`, the innermost first.
fn parts(cgroups: &str) -> impl Iterator<Item = &str> {
    cgroups.lines().flat_map(|line| line.splitn(3, ':').last().unwrap_or_default().rsplit('/'))
}

/// The systemd service, or else the scope, such as a login session.
pub fn unit(cgroups: &str) -> Option<&str> {
    let is_unit = |part: &&str| part.ends_with(".service") || part.ends_with(".scope");
    parts(cgroups).find(is_unit).filter(|unit| container_id(unit).is_none())
}

/// As in `/kubepods/pod…/ID` or `cri-containerd-ID.scope`.
pub fn container_id(cgroups: &str) -> Option<&str> {
    let is_id = |word: &&str| {
        word.len() == CONTAINER_ID_LENGTH && word.bytes().all(|it| it.is_ascii_hexdigit())
    };
    parts(cgroups).flat_map(|part| part.split(['-', '.', ':', ' '])).find(is_id)
}

/// The container's id and its pod's UID.
pub fn container(cgroups: &str) -> (Option<&str>, Option<String>) {
    // A node that is itself a container has that one's id further up, or in other controllers.
    let found = cgroups.lines().filter_map(|line| {
        let id = parts(line).take(2).find_map(container_id)?;
        Some((id, parts(line).find_map(pod_uid), parts(line).count()))
    });
    let best = found.max_by_key(|(_, uid, depth)| (uid.is_some(), *depth));
    best.map_or((None, None), |(id, uid, _)| (Some(id), uid))
}

/// As in `podUID`, or `kubepods-burstable-podUID.slice` with `_` for each dash.
fn pod_uid(part: &str) -> Option<String> {
    let uid = part.split('.').next()?.rsplit_once("pod")?.1.replace('_', "-");
    let is_hex = uid.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
    (is_hex && POD_UID_LENGTHS.contains(&uid.len())).then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_under_both_drivers_and_in_a_node_that_is_a_container() {
        let (id, outer, uid) =
            ("5f".repeat(32), "ab".repeat(32), "0a1b2c3d-0000-4000-8000-123456789abc");
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for cgroups in [
            format!(
                "0::/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{id}.scope"
            ),
            format!("0::/../../{slice}/crio-{id}.scope/container"),
            format!("3:pids:/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
            format!("5:rdma:/docker/{outer}\n4:cpu:/docker/{outer}/kubepods/pod{uid}/{id}"),
        ] {
            assert_eq!(container(&cgroups), (Some(&*id), Some(uid.into())), "{cgroups}");
        }
        assert_eq!(container(&format!("0::/system.slice/docker-{id}.scope")), (Some(&*id), None));
        assert_eq!(container(&format!("0::/docker/{outer}/system.slice/a.service")), (None, None));
    }

    #[test]
    fn units_and_containers_are_found_in_both_layouts() {
        let id = "5f".repeat(32);
        for (cgroups, expected) in [
            ("0::/system.slice/cron.service", (Some("cron.service"), None)),
            (
                "2:pids:/\n1:name=systemd:/user.slice/session-4.scope",
                (Some("session-4.scope"), None),
            ),
            (&format!("0::/../../kubepods-pod1_2.slice/crio-{id}.scope"), (None, Some(&*id))),
            (&format!("4:cpu:/kubepods/besteffort/pod1-2/{id}"), (None, Some(&*id))),
            ("0::/", (None, None)),
        ] {
            assert_eq!((unit(cgroups), container_id(cgroups)), expected, "{cgroups}");
        }
    }
}
