//! Asks kube-proxy to write everything again, by the command or by deleting its canary chains.

use std::time::Instant;

use super::Watch;
use crate::channel::{Report, ResyncMethod};
use crate::guard::Input;
use crate::guard::resync::ProxyState;

impl Watch {
    pub(super) fn resync_if_due(&mut self, now: Instant) {
        let proxy = if !self.liveness.has_proxy(&self.policy) {
            ProxyState::Gone
        } else if self.wraps == 0 && self.guards().all(|guard| guard.guards_services(now)) {
            ProxyState::Running
        } else {
            ProxyState::OffLimits
        };
        let need = if self.guards().any(|guard| guard.needs_resync(now)) {
            Some("nfmend has nothing safe to replay, or the kernel refuses it")
        } else {
            self.api_check.is_broken().then_some("its rules disagree with the Kubernetes API")
        };
        let Some(reason) = self.resync.take_due(proxy, need, self.settings.resync_interval, now)
        else {
            return;
        };
        let method = if !self.settings.resync_command.is_empty() {
            self.tell_all(|| Input::PrepareRestart, now);
            ResyncMethod::Command
        } else if self.guards().any(|guard| guard.has_canary_lever()) {
            self.tell_all(|| Input::DeleteCanaries, now);
            ResyncMethod::Canary
        } else {
            ResyncMethod::None
        };
        self.serve_all();
        self.channels.reporter.send(Report::Resync { method, reason });
    }
}
