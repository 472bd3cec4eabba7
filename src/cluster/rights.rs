//! Tries each kind of request that the daemon makes, and changes nothing.

use std::time::Duration;

use kube::api::PostParams;
use serde::de::IgnoredAny;
use serde_json::json;

use super::client::{Connector, Failure};
use super::collection::Collection;
use super::condition;
use super::objects::Page;

const REQUEST_TIME: Duration = Duration::from_secs(8);

/// What `doctor` found out about the daemon's access.
pub struct Rights {
    pub node_exists: bool,
    /// Why Events cannot be posted.
    pub events: Option<Failure>,
    /// Why the Node's condition cannot be set.
    pub condition: Option<Failure>,
}

/// The error is why the rules could not be compared with the API.
pub async fn try_rights(api: &Connector) -> Result<Rights, Failure> {
    try_collection(api, Collection::services()).await?;
    try_collection(api, Collection::slices()).await?;
    let node_exists = try_collection(api, Collection::node(&api.node)).await?;
    let event = &serde_json::from_value(json!({
        "metadata": { "generateName": "nfmend-" },
        "involvedObject": { "kind": "Node", "name": api.node },
    }))?;
    let dry_run = &PostParams { dry_run: true, field_manager: None };
    let posted =
        api.on_events(REQUEST_TIME, |events| async move { events.create(dry_run, event).await });
    let events = posted.await.err();
    Ok(Rights { node_exists, events, condition: condition::try_right(api).await.err() })
}

/// Whether it has any object.
async fn try_collection(api: &Connector, collection: Collection) -> Result<bool, Failure> {
    let page: Page<IgnoredAny> = api.list(collection.page(1, "")?, REQUEST_TIME).await?;
    api.watch(collection.watch(&page.metadata.resource_version, REQUEST_TIME)?, REQUEST_TIME)
        .await?;
    Ok(!page.items.is_empty())
}
