//! What the Kubernetes API wants on this node; Events, and the Node's condition.

mod cache;
mod client;
mod collection;
mod condition;
mod decode;
mod events;
mod feed;
pub mod objects;
mod protobuf;
mod rights;
mod select;
mod transport;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::cache::Cache;
pub use self::client::{Connector, Failure};
use self::collection::Collection;
pub use self::condition::CONDITION;
use self::condition::ConditionWriter;
use self::feed::Feed;
use self::objects::{Node, Service, Slice};
pub use self::rights::{Rights, try_rights};
use crate::channel::{Command, Commander};
use crate::model::incident::Incident;
use crate::model::service::DesiredState;
use crate::model::status::Status;
use crate::report::metrics::{ApiFailure, Metrics};

const FEEDS: usize = 3;
/// Changes within this time reach the guard loop together.
const COALESCE: Duration = Duration::from_millis(20);
/// After working out a view, rest this many times as long, which bounds the CPU under churn.
const REST: u32 = 20;

/// The API's part of `status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ApiStatus {
    pub node: String,
    pub synced: bool,
    pub frontends: usize,
    /// Why the API is unavailable.
    pub error: Option<String>,
    /// Why the last write of the Node's condition failed, if it did.
    pub condition_error: Option<String>,
}

/// The daemon's handle on the tasks that talk to the API. No method waits.
#[derive(Clone)]
pub struct ApiWatcher(Arc<Shared>);

struct Shared {
    api: Connector,
    metrics: Arc<Metrics>,
    cache: Mutex<Cache>,
    /// For each feed, the moment as of which it is current, or why it is not.
    feeds: Mutex<BTreeMap<&'static str, Result<Instant, Failure>>>,
    /// When any watch last had an event.
    heard: Mutex<Instant>,
    changed: Notify,
    /// When a proof of freshness was last asked for.
    asked: watch::Sender<Instant>,
    /// How long this daemon waits before it lists.
    list_delay: Duration,
    outbox: Mutex<events::Outbox>,
    announced: Notify,
    node_changed: Notify,
    condition_error: Mutex<Option<String>>,
}

/// A panic in any task ends the daemon, so a poisoned lock is never used for long.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ApiWatcher {
    pub fn start(
        api: Connector,
        commander: &Commander,
        metrics: &Arc<Metrics>,
        status: watch::Receiver<Option<Status>>,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let node = Collection::node(&api.node);
        let shared = Arc::new(Shared {
            api,
            metrics: metrics.clone(),
            cache: Mutex::default(),
            feeds: Mutex::default(),
            heard: Mutex::new(Instant::now()),
            changed: Notify::new(),
            asked: watch::Sender::new(Instant::now()),
            list_delay: feed::random_list_delay(),
            outbox: Mutex::default(),
            announced: Notify::new(),
            node_changed: Notify::new(),
            condition_error: Mutex::default(),
        });
        tasks.spawn(Feed::<Service>::new(&shared, Collection::services().without_headless()).run());
        tasks.spawn(Feed::<Slice>::new(&shared, Collection::slices()).run());
        tasks.spawn(Feed::<Node>::new(&shared, node).run());
        tasks.spawn(events::post_all(shared.clone()));
        tasks.spawn(ConditionWriter::new(shared.clone(), status).run());
        tasks.spawn(publish(shared.clone(), commander.clone()));
        Self(shared)
    }

    /// Leads to a `DesiredState` that is later than now, or to none if the API cannot prove one.
    pub fn confirm(&self) {
        self.0.asked.send_replace(Instant::now());
    }

    pub fn announce(&self, incident: &Incident) {
        locked(&self.0.outbox).add(incident, SystemTime::now());
        self.0.announced.notify_one();
    }

    /// Posts that nfmend has restarted kube-proxy.
    pub fn announce_restart(&self, message: &str) {
        locked(&self.0.outbox).add_restart(message, SystemTime::now());
        self.0.announced.notify_one();
    }

    pub fn status(&self) -> ApiStatus {
        let Shared { api, metrics, .. } = &*self.0;
        ApiStatus {
            node: api.node.clone(),
            synced: metrics.api_synced.get() == 1,
            frontends: metrics.api_frontends.get() as usize,
            error: self.0.error(),
            condition_error: locked(&self.0.condition_error).clone(),
        }
    }

    pub fn warning(&self) -> Option<String> {
        self.0.warning()
    }
}

impl Shared {
    fn edit(&self, change: impl FnOnce(&mut Cache)) {
        let mut cache = locked(&self.cache);
        change(&mut cache);
        if std::mem::take(&mut cache.has_node_changed) {
            self.node_changed.notify_one();
        }
        self.changed.notify_one();
    }

    fn mark_current(&self, feed: &'static str, as_of: Instant) {
        locked(&self.feeds).insert(feed, Ok(as_of));
        self.changed.notify_one();
    }

    fn lose(&self, feed: &'static str, mut failure: Failure) {
        if failure.kind == ApiFailure::Forbidden {
            failure.detail += "; grant the ClusterRole system:node-proxier";
        }
        self.metrics.api_errors.with_label_values(&[failure.kind.label()]).inc();
        let mut feeds = locked(&self.feeds);
        if !feeds
            .values()
            .flat_map(|state| state.as_ref().err())
            .any(|old| old.kind == failure.kind)
        {
            tracing::warn!(feed, %failure, "Kubernetes API unavailable; skipping endpoint checks, and repairs go on");
        }
        feeds.insert(feed, Err(failure));
        self.changed.notify_one();
    }

    fn error(&self) -> Option<String> {
        let feeds = locked(&self.feeds);
        feeds.iter().find_map(|(feed, state)| Some(format!("{feed}: {}", state.as_ref().err()?)))
    }

    fn warning(&self) -> Option<String> {
        if self.as_of().is_some() && !locked(&self.cache).has_node() {
            return Some(format!(
                "the API has no Node called {}, so Local traffic policies cannot be checked; \
                 set --node-name",
                self.api.node
            ));
        }
        let mend = "the API is reached through the rules that nfmend guards; set --api-server";
        self.api.needs_cluster_ip().then(|| mend.into())
    }

    fn as_of(&self) -> Option<Instant> {
        let feeds = locked(&self.feeds);
        if feeds.len() < FEEDS {
            return None;
        }
        // `None` is the least, so one failing feed decides.
        feeds.values().map(|state| state.as_ref().ok().copied()).min().flatten()
    }

    fn desired(&self) -> Option<DesiredState> {
        let as_of = self.as_of()?;
        Some(DesiredState { as_of, frontends: locked(&self.cache).frontends(Instant::now()) })
    }
}

/// Tells the guard loop of each new view.
async fn publish(shared: Arc<Shared>, commander: Commander) {
    let mut sent: Option<DesiredState> = None;
    loop {
        shared.changed.notified().await;
        let started = Instant::now();
        let desired = shared.desired();
        let rest = COALESCE.max(started.elapsed().min(Duration::from_millis(50)) * REST);
        let identity =
            |desired: &DesiredState| (desired.as_of, Arc::as_ptr(&desired.frontends).addr());
        if desired.as_ref().map(identity) == sent.as_ref().map(identity) {
            continue;
        }
        if commander.send(Command::DesiredState(desired.clone())) {
            let frontends = desired.as_ref().map_or(0, |desired| desired.frontends.len());
            shared.metrics.api_frontends.set(frontends as i64);
            shared.metrics.api_synced.set(desired.is_some().into());
            if sent.is_none() {
                tracing::info!(frontends, "in step with the Kubernetes API");
                if let Some(warning) = shared.warning() {
                    tracing::warn!("{warning}");
                }
            }
            sent = desired;
        } else {
            shared.changed.notify_one();
        }
        sleep(rest).await;
    }
}
