//! Gathers the facts for the resync policy, and carries its requests out.

use std::time::Instant;

use super::Watch;
use crate::channel::Report;
use crate::guard::node::resync::{self, ProxyFacts, Resync, ResyncCause, ResyncMethod};
use crate::guard::{DriftReport, Guard, Input};
use crate::kernel::process::names::is_firewall_tool;
use crate::model::incident::Would;
use crate::model::key::Backend;
use crate::owners::KUBE_PROXY;

impl Watch {
    /// Damage to kube-proxy's rules is what can make a mismatch with the API this node's own.
    pub(super) fn note_damage(&mut self, report: &DriftReport, now: Instant) {
        if report.drift.iter().any(|it| it.owner == KUBE_PROXY && it.backend != Backend::Sysctl) {
            self.api_check.mismatches.note_damage(report.since, now);
            self.resync.note_damage();
        }
    }

    pub(super) fn resync_if_due(&mut self, now: Instant) {
        self.resync.reconfigure(self.settings.resync_interval);
        // The repair may cure what the last trace found, as after `accept --undo`.
        if self.guards().any(Guard::has_proxy_drift) {
            self.tracer.resync_reason = None;
        }
        self.resync.tick(self.resync_causes(now), now);
        if let Some(reason) = self.resync.take_newly_in_vain(now) {
            tracing::warn!(reason, "a resync has not helped, and nfmend does not ask again");
        }
        if !self.resync.is_wanted() {
            return;
        }
        let facts = self.proxy_facts(now);
        let Some(Resync { method, reason }) = self.resync.take_due(&facts, now) else { return };
        if method.restarts() {
            self.tell_all(|| Input::PrepareRestart, now);
        } else if method == ResyncMethod::Canary {
            self.tell_all(|| Input::DeleteCanaries, now);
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

    fn resync_causes(&self, now: Instant) -> Vec<ResyncCause> {
        let damage = self.guards().filter(|guard| guard.needs_resync(now)).map(|it| ResyncCause {
            reason: "nfmend has nothing safe to replay, or the kernel refuses it".into(),
            damaged_at: it.proxy_damaged_at(),
        });
        let traced = self.tracer.resync_reason.iter().cloned();
        let traced = traced.map(|reason| ResyncCause { reason, damaged_at: None });
        damage.chain(traced).chain(self.api_check.mismatches.resync_cause()).collect()
    }

    fn resync_method(&self) -> ResyncMethod {
        // IPVS mode has iptables rules too, but no canary.
        let is_ipvs = self.reconcilers.iter().any(|it| {
            matches!(it.store.backends(), [Backend::Ipvs | Backend::Address])
                && !it.guard.expected().is_empty()
        });
        ResyncMethod::choose(
            !self.settings.resync_command.is_empty(),
            !is_ipvs && self.guards().any(Guard::may_have_canary),
            self.settings.restart_kube_proxy,
        )
    }

    fn proxy_facts(&self, now: Instant) -> ProxyFacts {
        let proxy = self.policy.owners.iter().find(|it| it.profile.routes_services);
        let runs = self.liveness.processes.runs_since(now, &|tool| is_firewall_tool(&tool.name));
        let mut runs = runs.unwrap_or_default();
        runs.retain(|run| {
            run.ended.is_none() && proxy.is_some_and(|it| it.wrote(&run.writer_process))
        });
        ProxyFacts {
            method: self.resync_method(),
            running_since: self.liveness.proxy_since(&self.policy),
            first_sync: self.guards().filter_map(Guard::proxy_first_write).max(),
            tools_since: runs.iter().map(|run| run.started).collect(),
            is_held: self.wraps > 0 || !self.guards().all(|guard| guard.guards_services(now)),
            is_dark: self.tracer.health.status().is_some_and(resync::is_dark),
        }
    }
}
