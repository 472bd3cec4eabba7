//! What a process's cgroup says of the unit or the container that it runs in.

const CONTAINER_ID_LENGTH: usize = 64;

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

#[cfg(test)]
mod tests {
    use super::*;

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
