//! Getting kube-proxy to write everything again, but not too often.

use std::time::Instant;

use super::{NF_TABLES, Watch};
use crate::config::builtin::{CANARY, KUBE_PROXY};
use crate::daemon::link::{Report, ResyncMethod};
use crate::guard::Input;
use crate::guard::resync::ProxyState;
use crate::kernel::store::Look;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::status::State;
use crate::model::update::{Edit, Plan, Refusal};

const MOST_TRIES: usize = 8;

impl Watch {
    pub(super) fn resync_if_due(&mut self, now: Instant) {
        let proxy = if !self.census.has_proxy(&self.policy) {
            ProxyState::Gone
        } else if self.posts[NF_TABLES].guard.guards_services(now) && self.wraps == 0 {
            ProxyState::Running
        } else {
            ProxyState::OffLimits
        };
        let need = if self.posts.iter().any(|post| post.guard.needs_resync(now)) {
            Some("nfmend has nothing safe to replay")
        } else {
            self.inquiry.is_broken().then_some("its rules disagree with the Kubernetes API")
        };
        let Some(reason) = self.resync.take_due(proxy, need, self.settings.resync_interval, now)
        else {
            return;
        };
        let method = if !self.settings.resync_command.is_empty() {
            let (post, mut around) = self.post(NF_TABLES);
            post.tell(Input::PrepareResync, now);
            post.repair(&mut around);
            ResyncMethod::Command
        } else if self.delete_canaries(now) {
            ResyncMethod::Canary
        } else {
            ResyncMethod::None
        };
        self.inside.reporter.send(Report::Resync { method, reason });
    }

    /// Returns whether kube-proxy will find a canary gone, be it by nfmend's doing or the damage's.
    fn delete_canaries(&mut self, now: Instant) -> bool {
        let mut is_gone = false;
        for index in 0..self.posts.len() {
            let (post, mut around) = self.post(index);
            let is_iptables = |backend: &&Backend| {
                matches!(backend, Backend::IptablesNft | Backend::IptablesLegacy)
            };
            let Some(&backend) = post.store.backends().iter().find(is_iptables) else { continue };
            let keys = [Family::Ipv4, Family::Ipv6]
                .map(|family| Scope::new(backend, family, "mangle").key(Kind::Chain, CANARY));
            let statuses = post.guard.status(&[backend], now);
            let mut had_one = statuses
                .iter()
                .any(|status| status.owner == KUBE_PROXY && status.state != State::Waiting);
            for _ in 0..MOST_TRIES {
                let edit = |key| {
                    Some(Edit { live: Some(post.guard.live().get(&key)?.clone()), want: None, key })
                };
                let plan: Plan = keys.iter().cloned().filter_map(edit).collect();
                if plan.is_empty() {
                    is_gone |= had_one;
                    break;
                }
                had_one = true;
                let answer = post.store.apply(&plan, post.guard.live());
                post.read(Look::Poll, &mut around);
                post.is_behind = true;
                if answer.is_err_and(|refusal| refusal != Refusal::Raced) {
                    break;
                }
            }
        }
        is_gone
    }
}
