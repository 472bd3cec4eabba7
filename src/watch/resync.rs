//! Getting kube-proxy to write everything again, but not too often.

use std::time::Instant;

use super::{NF_TABLES, Watch};
use crate::channel::{Report, ResyncMethod};
use crate::guard::Input;
use crate::guard::resync::ProxyState;
use crate::kernel::store::ReadMode;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::status::State;
use crate::model::update::{ApplyError, Edit, Plan};
use crate::owners::{CANARY, KUBE_PROXY};

const MAX_TRIES: usize = 8;

impl Watch {
    pub(super) fn resync_if_due(&mut self, now: Instant) {
        let proxy = if !self.liveness.has_proxy(&self.policy) {
            ProxyState::Gone
        } else if self.reconcilers[NF_TABLES].guard.guards_services(now) && self.wraps == 0 {
            ProxyState::Running
        } else {
            ProxyState::OffLimits
        };
        let need = if self.reconcilers.iter().any(|reconciler| reconciler.guard.needs_resync(now)) {
            Some("nfmend has nothing safe to replay")
        } else {
            self.api_check.is_broken().then_some("its rules disagree with the Kubernetes API")
        };
        let Some(reason) = self.resync.take_due(proxy, need, self.settings.resync_interval, now)
        else {
            return;
        };
        let method = if !self.settings.resync_command.is_empty() {
            let (reconciler, mut context) = self.reconciler(NF_TABLES);
            reconciler.tell(Input::PrepareResync, now);
            reconciler.repair(&mut context);
            ResyncMethod::Command
        } else if self.delete_canaries(now) {
            ResyncMethod::Canary
        } else {
            ResyncMethod::None
        };
        self.channels.reporter.send(Report::Resync { method, reason });
    }

    /// Returns whether kube-proxy will find a canary gone, be it by nfmend's doing or the damage's.
    fn delete_canaries(&mut self, now: Instant) -> bool {
        let mut is_gone = false;
        for index in 0..self.reconcilers.len() {
            let (reconciler, mut context) = self.reconciler(index);
            let is_iptables = |backend: &&Backend| {
                matches!(backend, Backend::IptablesNft | Backend::IptablesLegacy)
            };
            let Some(&backend) = reconciler.store.backends().iter().find(is_iptables) else {
                continue;
            };
            let keys = [Family::Ipv4, Family::Ipv6]
                .map(|family| Scope::new(backend, family, "mangle").key(Kind::Chain, CANARY));
            let statuses = reconciler.guard.status(&[backend], now);
            let mut had_one = statuses
                .iter()
                .any(|status| status.owner == KUBE_PROXY && status.state != State::Waiting);
            for _ in 0..MAX_TRIES {
                let edit = |key| {
                    Some(Edit {
                        live: Some(reconciler.guard.live().get(&key)?.clone()),
                        want: None,
                        key,
                    })
                };
                let plan: Plan = keys.iter().cloned().filter_map(edit).collect();
                if plan.is_empty() {
                    is_gone |= had_one;
                    break;
                }
                had_one = true;
                let answer = reconciler.store.apply(&plan, reconciler.guard.live());
                reconciler.read(ReadMode::Poll, &mut context);
                reconciler.is_behind = true;
                if answer.is_err_and(|refusal| refusal != ApplyError::Conflict) {
                    break;
                }
            }
        }
        is_gone
    }
}
