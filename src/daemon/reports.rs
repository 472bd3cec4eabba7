//! Hands each report of the guard loop to those who want it.

use std::sync::Arc;

use tokio::task::JoinHandle;

use super::resync;
use super::shared::Shared;
use crate::channel::{Command, Report};
use crate::cluster::ApiWatcher;
use crate::guard::node::resync::ResyncMethod;
use crate::kernel::drill_lock;
use crate::model::HashSet;
use crate::model::incident::Incident;
use crate::model::key::Backend;
use crate::model::record::Record;

/// Acts on reports, and remembers what later ones depend on.
pub struct Reports {
    shared: Arc<Shared>,
    /// Where the last incident by an unknown writer was put down to a drill.
    drilled: HashSet<Backend>,
    resync: Option<JoinHandle<()>>,
}

impl Reports {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, drilled: HashSet::default(), resync: None }
    }

    pub fn handle(&mut self, report: Report) {
        let Shared { metrics, api_watcher, .. } = &*self.shared;
        match report {
            Report::Incident(mut incident) => {
                self.mark_drill(&mut incident);
                self.shared.records.add(Record::Incident(incident));
            }
            Report::Event(outage) => api_watcher.iter().for_each(|it| it.announce(&outage)),
            Report::Repair(backend, result) => {
                metrics.repairs.with_label_values(&[backend.label(), result.label()]).inc();
            }
            Report::Confirm => api_watcher.iter().for_each(ApiWatcher::confirm),
            Report::Resync { method, reason } => self.resync(method, &reason),
            Report::Fight { backend, owner } => {
                metrics.fights.with_label_values(&[backend.label(), &owner]).inc();
            }
            Report::SaveFailed => metrics.save_failures.with_label_values(&["state"]).inc(),
        }
    }

    /// Nothing names the writer of a sysctl, so a drill that runs at the time is taken for it.
    fn mark_drill(&mut self, incident: &mut Incident) {
        if incident.program.is_some() {
            return;
        }
        if !incident.follow_up && drill_lock::is_held_by_root() {
            self.drilled.insert(incident.backend);
        } else if !incident.follow_up {
            self.drilled.remove(&incident.backend);
        }
        incident.drill = self.drilled.contains(&incident.backend);
    }

    fn resync(&mut self, method: ResyncMethod, reason: &str) {
        let how = match method {
            ResyncMethod::Restart => {
                let (shared, reason) = (self.shared.clone(), reason.to_owned());
                tokio::task::spawn_blocking(move || restart_proxy(&shared, &reason));
                return;
            }
            ResyncMethod::Canary => "deleted its canary chain, which it notices within about 35 s",
            ResyncMethod::Command => "running resync_command",
            ResyncMethod::None => {
                "nfmend does not restart it for this: restart it, or set resync_command"
            }
        };
        note_resync(&self.shared, method, reason, how);
        if method != ResyncMethod::Command {
            return;
        }
        if self.resync.as_ref().is_some_and(|task| !task.is_finished()) {
            return tracing::warn!("resync_command is still running, so it is not started again");
        }
        announce(&self.shared, reason, how);
        let command = self.shared.settings().resync_command;
        let failures = self.shared.metrics.resync_failures.clone();
        self.resync = Some(tokio::spawn(async move {
            match resync::run(&command, resync::TIME_LIMIT).await {
                Ok(()) => tracing::info!("resync_command succeeded"),
                Err(error) => {
                    failures.inc();
                    tracing::warn!(%error, "resync_command failed");
                }
            }
        }));
    }
}

fn restart_proxy(shared: &Shared, reason: &str) {
    match resync::restart(&shared.settings().proxy_writers()) {
        Ok(how) => {
            announce(shared, reason, &how);
            note_resync(shared, ResyncMethod::Restart, reason, &how);
        }
        Err(error) => {
            if !shared.commander.send(Command::RestartRefused) {
                tracing::warn!("the guard loop is too busy to try the restart again");
            }
            let how = format!(
                "nfmend has no way to ask, as {error:#}: restart it, or set resync_command"
            );
            note_resync(shared, ResyncMethod::None, reason, &how);
        }
    }
}

fn note_resync(shared: &Shared, method: ResyncMethod, reason: &str, how: &str) {
    shared.metrics.resyncs.with_label_values(&[method.label()]).inc();
    tracing::warn!(%method, reason, how, "kube-proxy must resync");
}

fn announce(shared: &Shared, reason: &str, how: &str) {
    if let Some(api_watcher) = &shared.api_watcher {
        api_watcher.announce_restart(&format!("kube-proxy must resync ({reason}); {how}"));
    }
}
