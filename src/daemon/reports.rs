//! Hands each report of the guard loop to those who want it.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::records::Records;
use super::resync;
use crate::channel::{Command, Commander, Report};
use crate::cluster::ApiWatcher;
use crate::config::Settings;
use crate::guard::node::resync::ResyncMethod;
use crate::kernel::drill_lock;
use crate::model::HashSet;
use crate::model::incident::Incident;
use crate::model::key::Backend;
use crate::model::record::Record;
use crate::report::metrics::Metrics;

pub struct Reports {
    pub commander: Commander,
    pub metrics: Arc<Metrics>,
    pub records: Arc<Records>,
    /// Where the last incident by an unknown writer was put down to a drill.
    pub drilled: HashSet<Backend>,
    pub api_watcher: Option<ApiWatcher>,
    pub settings: watch::Receiver<Arc<Settings>>,
    pub resync: Option<JoinHandle<()>>,
}

impl Reports {
    pub fn handle(&mut self, report: Report) {
        let metrics = &self.metrics;
        match report {
            Report::Incident(mut incident) => {
                self.mark_drill(&mut incident);
                self.records.add(Record::Incident(incident));
            }
            Report::Event(outage) => self.api_watcher.iter().for_each(|it| it.announce(&outage)),
            Report::Repair(backend, result) => {
                metrics.repairs.with_label_values(&[backend.label(), result.label()]).inc();
            }
            Report::Confirm => self.api_watcher.iter().for_each(ApiWatcher::confirm),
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
            ResyncMethod::Restart => return self.restart_proxy(reason.to_owned()),
            ResyncMethod::Canary => "deleted its canary chain, which it notices within about 35 s",
            ResyncMethod::Command => "running resync_command",
            ResyncMethod::None => {
                "nfmend does not restart it for this: restart it, or set resync_command"
            }
        };
        self.metrics.resyncs.with_label_values(&[method.label()]).inc();
        tracing::warn!(%method, reason, "kube-proxy must resync; {how}");
        if method != ResyncMethod::Command {
            return;
        }
        if self.resync.as_ref().is_some_and(|task| !task.is_finished()) {
            return tracing::warn!("resync_command is still running, so it is not started again");
        }
        announce(self.api_watcher.as_ref(), reason, how);
        let command = self.settings.borrow().resync_command.clone();
        let failures = self.metrics.resync_failures.clone();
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

    fn restart_proxy(&self, reason: String) {
        let (writers, resyncs) =
            (self.settings.borrow().proxy_writers(), self.metrics.resyncs.clone());
        let (api_watcher, commander) = (self.api_watcher.clone(), self.commander.clone());
        tokio::task::spawn_blocking(move || {
            let (method, how) = match resync::restart(&writers) {
                Ok(done) => (ResyncMethod::Restart, done),
                Err(error) => (
                    ResyncMethod::None,
                    format!(
                        "nfmend has no way to ask, as {error:#}: restart it, or set resync_command"
                    ),
                ),
            };
            if method == ResyncMethod::Restart {
                announce(api_watcher.as_ref(), &reason, &how);
            } else if !commander.send(Command::RestartRefused) {
                tracing::warn!("the guard loop is too busy to try the restart again");
            }
            resyncs.with_label_values(&[method.label()]).inc();
            tracing::warn!(%method, reason, "kube-proxy must resync; {how}");
        });
    }
}

fn announce(api_watcher: Option<&ApiWatcher>, reason: &str, how: &str) {
    if let Some(api_watcher) = api_watcher {
        api_watcher.announce_restart(&format!("kube-proxy must resync ({reason}); {how}"));
    }
}
