//! Tries each kind of request that the daemon makes, and changes nothing.

use std::time::Duration;

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::client::{Connector, Failure};
use super::objects::Page;
use super::{collections, events};

const REQUEST_TIME: Duration = Duration::from_secs(8);

pub struct Rights {
    pub node_exists: bool,
    /// Why Events cannot be posted.
    pub events: Option<Failure>,
}

/// The error is why the API could not be a witness.
pub async fn try_rights(api: &Connector) -> Result<Rights, Failure> {
    let [services, slices, node] = collections(&api.node);
    try_collection(api, &services).await?;
    try_collection(api, &slices).await?;
    let node_exists = try_collection(api, &node).await?;
    let event = json!({
        "metadata": { "generateName": "nfmend-" },
        "involvedObject": { "kind": "Node", "name": api.node },
    });
    let path = format!("{}?dryRun=All", events::PATH);
    let posted = api.request::<IgnoredAny>(Method::POST, &path, &event, REQUEST_TIME).await;
    Ok(Rights { node_exists, events: posted.err() })
}

/// Whether it has any object.
async fn try_collection(api: &Connector, path: &str) -> Result<bool, Failure> {
    let page: Page<IgnoredAny> = api.get(&format!("{path}&limit=1"), REQUEST_TIME).await?;
    let watch = format!("{path}&watch=true&resourceVersion={}", page.metadata.resource_version);
    let opening = timeout(REQUEST_TIME, api.open(Method::GET, &watch, &Value::Null));
    opening.await.map_err(|_| Failure::timeout())??;
    Ok(!page.items.is_empty())
}
