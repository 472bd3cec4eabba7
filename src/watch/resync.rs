//! Getting kube-proxy to write everything again, but not too often.

use std::time::{Duration, Instant};

use super::{NF_TABLES, Watch};
use crate::config::builtin::{CANARY, KUBE_PROXY};
use crate::daemon::link::{Report, ResyncMethod};
use crate::kernel::store::Look;
use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::status::State;
use crate::model::update::{Edit, Plan, Refusal};

const MOST_TRIES: usize = 8;
const MOST_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub struct Resync {
    asked: Option<String>,
    last: Option<Instant>,
    /// Requests since the node last needed none.
    in_vain: u32,
}

impl Resync {
    pub fn ask(&mut self, reason: String) {
        self.asked = Some(reason);
    }

    /// The reason for a request that is due. One that comes too early waits.
    fn take_due(&mut self, need: Option<&str>, interval: Duration, now: Instant) -> Option<String> {
        let rest = interval.saturating_mul(1 << self.in_vain.saturating_sub(1).min(MOST_DOUBLINGS));
        if self.last.is_some_and(|last| now.saturating_duration_since(last) < rest) {
            return None;
        }
        self.in_vain = if need.is_some() { self.in_vain.saturating_add(1) } else { 0 };
        let reason = self.asked.take().or(need.map(String::from))?;
        self.last = Some(now);
        Some(reason)
    }
}

impl Watch {
    pub(super) fn resync_if_due(&mut self, now: Instant) {
        if !self.posts[NF_TABLES].guard.guards_services(now) || !self.census.has_proxy(&self.policy)
        {
            // A kube-proxy that starts writes everything anyway.
            self.resync.asked = None;
            return;
        }
        let need = if self.posts.iter().any(|post| post.guard.needs_resync(now)) {
            Some("nfmend has nothing safe to replay")
        } else {
            self.inquiry.is_broken().then_some("its rules disagree with the Kubernetes API")
        };
        let Some(reason) = self.resync.take_due(need, self.settings.resync_interval, now) else {
            return;
        };
        let method = if !self.settings.resync_command.is_empty() {
            let (post, mut around) = self.post(NF_TABLES);
            post.guard.drop_hollows(now);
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

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(10);

    #[test]
    fn requests_that_do_not_help_get_rarer() {
        let (mut resync, start) = (Resync::default(), Instant::now());
        let is_due = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            resync.take_due(Some("broken"), INTERVAL, now).is_some()
        };
        let requests: Vec<_> = (0..1000).filter(is_due).collect();
        assert_eq!(requests, [0, 10, 30, 70, 150, 310, 630, 950]);
    }

    #[test]
    fn an_early_request_waits_for_its_turn() {
        let (mut resync, start) = (Resync::default(), Instant::now());
        resync.take_due(Some("broken"), INTERVAL, start);
        resync.ask("again".into());
        assert_eq!(resync.take_due(None, INTERVAL, start + INTERVAL / 2), None);
        assert_eq!(resync.take_due(None, INTERVAL, start + INTERVAL).as_deref(), Some("again"));
        assert_eq!(resync.take_due(None, INTERVAL, start + INTERVAL * 9), None);
    }
}
