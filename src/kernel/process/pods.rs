//! The containers of host-network pods, and which process is the main one in each.

use std::time::Instant;

use super::image::ProcessInfo;
use super::{ProcessTracker, place, procfs};
use crate::model::HashMap;
use crate::model::update::{Process, WriterProcess};
use crate::model::who::{Place, Who};
use crate::owners::KUBE_PROXY;

/// A running container in this network namespace.
pub struct Container {
    pub id: String,
    /// What the pod's spec starts. A `kubectl exec` does not descend from it.
    pub main: Process,
    pub started: Instant,
    place: Place,
}

impl Container {
    /// Its namespace, pod and name, from kubelet's logs on the disk.
    pub fn names(&self) -> Option<[String; 3]> {
        let mut who = Who { place: self.place.clone(), ..Who::default() };
        place::look_up_names(&mut who);
        Some([who.namespace?, who.pod?, who.container.unwrap_or_default()])
    }

    /// Whether kubelet runs it, and nobody sits at it as with `kubectl debug`. Without cgroups for
    /// each QoS class, only its log shows that it is a pod's.
    pub fn is_unattended_pod(&self) -> bool {
        (self.place.pod_uid.is_some() || self.names().is_some())
            && !procfs::has_terminal(self.main.pid)
    }
}

/// Whether a process still runs in this container. It may block, as `place::read` does.
pub fn runs_in(pid: u32, container: &str) -> bool {
    place::read(pid).is_some_and(|place| place.container_id.as_deref() == Some(container))
}

impl ProcessTracker {
    /// Places are read only for the processes in this network namespace.
    fn pod_processes(&self) -> Vec<ProcessInfo> {
        let state = self.0.current();
        let living = state.table.living().map(|entry| &entry.image.who);
        living.filter(|who| who.notes.is_in_container()).cloned().collect()
    }

    /// Reads `/proc`, so it is not for the guard's thread.
    pub fn containers(&self) -> Vec<Container> {
        let mut oldest = HashMap::<String, (u64, Container)>::default();
        for who in self.pod_processes() {
            let Some(place) = who.notes.place() else { continue };
            let (Some(id), Some(ticks), Some(started)) = (
                place.container_id.clone(),
                procfs::start_ticks(who.pid),
                procfs::started(who.pid),
            ) else {
                continue;
            };
            if oldest.get(&id).is_none_or(|(first, it)| (ticks, who.pid) < (*first, it.main.pid)) {
                oldest.insert(
                    id.clone(),
                    (ticks, Container { id, main: who.process(), started, place }),
                );
            }
        }
        oldest.into_values().map(|(_, container)| container).collect()
    }

    /// Whether a process has a PID namespace of its own.
    pub fn has_own_pids(&self, pid: u32) -> bool {
        procfs::status(pid).is_some_and(|status| status.own_pid != pid)
    }

    /// The one process in a pod that may change routes, and has this number in its own namespace.
    pub fn pod_process_numbered(&self, number: u32) -> Option<WriterProcess> {
        let mut found = self.pod_processes();
        found.retain(|who| {
            *who.name != *KUBE_PROXY
                && procfs::status(who.pid).is_some_and(|it| it.own_pid == number && it.is_net_admin)
        });
        let [who] = &found[..] else { return None };
        self.0.current().table.get(who.pid)?.image.writer_process()
    }
}
