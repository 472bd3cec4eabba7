//! Keeps the Node's condition `ServiceRoutingProblem` in step with the tracer's verdict.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::Request;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::client::{Connector, Failure};
use super::{Shared, locked};
use crate::guard::node::resync::is_dark;
use crate::model::status::Status;
use crate::model::traffic::ServicesStatus;
use crate::report::metrics::ApiFailure;

/// The condition's type.
pub const CONDITION: &str = "ServiceRoutingProblem";
const DARK: &str = "NodeDark";
/// A problem that nfmend or kube-proxy mends within this time is no news for the cluster.
const MIN_PROBLEM: Duration = Duration::from_secs(5);
const MIN_WRITE_GAP: Duration = Duration::from_secs(2);
const MAX_RETRY: Duration = Duration::from_secs(60);
/// A whole fleet may lack the right, so it asks again only rarely.
const FORBIDDEN_RETRY: Duration = Duration::from_secs(600);
const REQUEST_TIME: Duration = Duration::from_secs(10);
const MAX_MESSAGE_CHARS: usize = 240;

/// What the condition should say. It holds no counts, so that churn does not change it.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Verdict {
    status: &'static str,
    reason: &'static str,
    message: String,
}

impl Verdict {
    fn of(services: &ServicesStatus) -> Self {
        let cause = services.causes.first().map_or("Services are broken", |cause| &cause.what);
        let (status, reason, message) = match &services.error {
            _ if is_dark(services) => ("True", DARK, cause),
            _ if services.broken > 0 => ("True", "ServicesBroken", cause),
            Some(error) => ("Unknown", "CannotTrace", error.as_str()),
            None => ("False", "NoProblemReported", "nfmend finds no broken Service"),
        };
        Self { status, reason, message: message.chars().take(MAX_MESSAGE_CHARS).collect() }
    }

    fn is_problem(&self) -> bool {
        self.status != "False"
    }

    /// The patch merges by type, and so leaves the Node's other conditions alone.
    fn request(
        &self,
        node: &str,
        is_transition: bool,
        params: &PatchParams,
    ) -> Result<Request<Vec<u8>>, Failure> {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let mut condition = json!({
            "type": CONDITION, "status": self.status, "reason": self.reason,
            "message": self.message, "lastHeartbeatTime": now,
        });
        if is_transition {
            condition["lastTransitionTime"] = now.into();
        }
        let patch = Patch::Strategic(json!({ "status": { "conditions": [condition] } }));
        let nodes = kube::core::Request::new("/api/v1/nodes");
        Ok(nodes.patch_subresource("status", node, params, &patch)?)
    }
}

/// Whether the condition could be set. Nothing is stored.
pub async fn try_right(api: &Connector) -> Result<(), Failure> {
    let dry_run = PatchParams { dry_run: true, ..PatchParams::default() };
    let request = Verdict::of(&ServicesStatus::default()).request(&api.node, true, &dry_run)?;
    api.write(request, REQUEST_TIME).await
}

/// Writes the condition whenever the verdict changes, or the Node says otherwise.
pub struct ConditionWriter {
    shared: Arc<Shared>,
    status: watch::Receiver<Option<Status>>,
    written: Option<Verdict>,
    problem_since: Option<Instant>,
    retry: Duration,
}

impl ConditionWriter {
    pub fn new(shared: Arc<Shared>, status: watch::Receiver<Option<Status>>) -> Self {
        Self { shared, status, written: None, problem_since: None, retry: MIN_WRITE_GAP }
    }

    pub async fn run(mut self) {
        loop {
            let (verdict, now) = (self.verdict(), Instant::now());
            let is_problem = verdict.as_ref().is_some_and(Verdict::is_problem);
            self.problem_since = is_problem.then(|| self.problem_since.unwrap_or(now));
            let ripe_at = self.problem_since.map(|it| it + MIN_PROBLEM).filter(|&at| now < at);
            if let Some(verdict) = verdict.filter(|it| ripe_at.is_none() && self.is_news(it)) {
                let rest = self.write(verdict).await;
                sleep(rest).await;
                continue;
            }
            tokio::select! {
                Ok(()) = self.status.changed() => {}
                () = self.shared.node_changed.notified() => {}
                () = sleep_until(ripe_at.unwrap_or(now)), if ripe_at.is_some() => {}
            }
        }
    }

    /// `None` until the first trace.
    fn verdict(&mut self) -> Option<Verdict> {
        self.status.borrow_and_update().as_ref()?.services.as_ref().map(Verdict::of)
    }

    /// node-problem-detector may word the condition its way. But its plugin has no reason for a
    /// dark node, and operators list those by theirs.
    fn is_news(&mut self, verdict: &Verdict) -> bool {
        let cache = locked(&self.shared.cache);
        if !cache.has_node() {
            return false;
        }
        let shown = &cache.condition;
        if shown.status != verdict.status || verdict.reason == DARK && shown.reason != DARK {
            return true;
        }
        // A daemon that starts on a healthy node has nothing to add.
        if !verdict.is_problem() {
            self.written = Some(verdict.clone());
        }
        self.written.as_ref() != Some(verdict)
    }

    /// Returns how long to wait before the next write.
    async fn write(&mut self, verdict: Verdict) -> Duration {
        let outcome = self.send(&verdict).await;
        let failure = outcome.as_ref().err().map(ToString::to_string);
        let earlier = std::mem::replace(&mut *locked(&self.shared.condition_error), failure);
        let Err(failure) = outcome else {
            let shown = &mut locked(&self.shared.cache).condition;
            (shown.status, shown.reason) = (verdict.status.into(), verdict.reason.into());
            (self.written, self.retry) = (Some(verdict), MIN_WRITE_GAP);
            return MIN_WRITE_GAP;
        };
        if earlier.is_none() {
            tracing::warn!(%failure, "cannot set the Node condition {CONDITION}; all else goes on");
        }
        self.retry = MAX_RETRY.min(self.retry * 2);
        if failure.kind == ApiFailure::Forbidden {
            self.wait_for_other_status(&verdict).await;
            return MIN_WRITE_GAP;
        }
        self.retry
    }

    async fn send(&self, verdict: &Verdict) -> Result<(), Failure> {
        let Shared { api, cache, .. } = &*self.shared;
        let is_transition = locked(cache).condition.status != verdict.status;
        let request = verdict.request(&api.node, is_transition, &PatchParams::default())?;
        api.write(request, REQUEST_TIME).await
    }

    /// The right may have been granted by the time that there is something else to say.
    async fn wait_for_other_status(&mut self, refused: &Verdict) {
        let changed = self.status.wait_for(|status| {
            let services = status.as_ref().and_then(|status| status.services.as_ref());
            services.is_some_and(|it| Verdict::of(it).status != refused.status)
        });
        let _ = tokio::time::timeout(FORBIDDEN_RETRY, changed).await;
    }
}
