//! Asks kube-proxy to write everything again: by the command, by deleting its canary chains, or by
//! having it restarted.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::Watch;
use crate::channel::{Report, ResyncMethod};
use crate::guard::resync::ProxyState;
use crate::guard::{Guard, Input};
use crate::kernel::process::names::is_firewall_tool;
use crate::model::incident::Would;
use crate::model::key::Backend;

/// A younger kube-proxy is about to write everything anyway.
const MIN_AGE_FOR_RESTART: Duration = Duration::from_secs(10);
/// On a large cluster, kube-proxy's `iptables-restore` can run for many minutes. A resync would
/// only begin it anew. After the end of this range, the tool is taken for hung.
const LONG_SYNC: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(1800);

impl Watch {
    pub(super) fn resync_if_due(&mut self, now: Instant) {
        let need = self.resync_need(now);
        if need.is_none() && !self.resync.has_pending() {
            return self.resync.note_no_need(self.settings.resync_interval, now);
        }
        let method = self.resync_method();
        let proxy = self.proxy_state(method, now);
        // A restart is for Services that are broken, not for a doubt.
        if method == ResyncMethod::Restart && need.is_none() && proxy == ProxyState::Running {
            if let Some(reason) = self.resync.take_pending() {
                self.channels.reporter.send(Report::Resync { method: ResyncMethod::None, reason });
            }
            return;
        }
        let Some(reason) =
            self.resync.take_due(proxy, need.as_deref(), self.settings.resync_interval, now)
        else {
            return;
        };
        match method {
            ResyncMethod::Command | ResyncMethod::Restart => {
                self.tell_all(|| Input::PrepareRestart, now)
            }
            ResyncMethod::Canary => self.tell_all(|| Input::DeleteCanaries, now),
            ResyncMethod::None => {}
        }
        self.serve_all();
        self.channels.reporter.send(Report::Resync { method, reason });
    }

    /// In audit mode, what enforcing would do about a fault that it has no rules to restore for.
    pub(super) fn would_resync(&self, would_help: bool, now: Instant) -> Option<Would> {
        if !self.guards().any(|guard| guard.only_audits_services(now)) {
            return None;
        }
        let can_ask = self.resync_method() != ResyncMethod::None
            && self.liveness.proxy_since(&self.policy).is_some();
        Some(if would_help && can_ask { Would::Resync } else { Would::Nothing })
    }

    /// A fault that lasts until kube-proxy resyncs.
    fn resync_need(&self, now: Instant) -> Option<String> {
        if self.guards().any(|guard| guard.needs_resync(now)) {
            Some("nfmend has nothing safe to replay, or the kernel refuses it".into())
        } else if self.api_check.is_broken() {
            Some("its rules disagree with the Kubernetes API".into())
        } else {
            self.tracer.resync_reason.clone()
        }
    }

    fn resync_method(&self) -> ResyncMethod {
        // IPVS mode has iptables rules too, but no canary.
        let is_ipvs = self.reconcilers.iter().any(|it| {
            matches!(it.store.backends(), [Backend::Ipvs | Backend::Address])
                && !it.guard.expected().is_empty()
        });
        if !self.settings.resync_command.is_empty() {
            ResyncMethod::Command
        } else if !is_ipvs && self.guards().any(Guard::may_have_canary) {
            ResyncMethod::Canary
        } else if self.settings.restart_kube_proxy {
            ResyncMethod::Restart
        } else {
            ResyncMethod::None
        }
    }

    fn proxy_state(&self, method: ResyncMethod, now: Instant) -> ProxyState {
        let Some(since) = self.liveness.proxy_since(&self.policy) else { return ProxyState::Gone };
        let is_too_young = method == ResyncMethod::Restart && now < since + MIN_AGE_FOR_RESTART;
        let is_held = self.wraps > 0 || !self.guards().all(|guard| guard.guards_services(now));
        if self.is_in_long_sync(now) {
            ProxyState::InLongSync
        } else if is_held || is_too_young {
            ProxyState::OffLimits
        } else {
            ProxyState::Running
        }
    }

    fn is_in_long_sync(&self, now: Instant) -> bool {
        let Some(proxy) = self.policy.owners.iter().find(|it| it.profile.routes_services) else {
            return false;
        };
        let runs = self.liveness.processes.runs_since(now, &|tool| is_firewall_tool(&tool.name));
        runs.unwrap_or_default().iter().any(|run| {
            run.ended.is_none()
                && proxy.wrote(&run.writer_process)
                && LONG_SYNC.contains(&now.saturating_duration_since(run.started))
        })
    }
}
