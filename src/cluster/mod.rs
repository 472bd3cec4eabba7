//! What the Kubernetes API wants on this node, and Events.
use crate::daemon::link::Commander;
use crate::report::metrics::Metrics;
use std::sync::Arc;
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct ApiStatus {
    pub node: String,
    pub synced: bool,
    pub frontends: usize,
    pub error: Option<String>,
}
pub enum Connector {}
impl Connector {
    pub fn new(access: &crate::config::ApiAccess) -> anyhow::Result<Option<Self>> {
        if access.kubeconfig.is_some() {
            crate::report::log::warning("this build does not use the Kubernetes API");
        }
        Ok(None)
    }
}
#[derive(Clone)]
pub enum Witness {}
impl Witness {
    pub fn start(
        to: Connector,
        _: &Commander,
        _: &Arc<Metrics>,
        _: &mut tokio::task::JoinSet<()>,
    ) -> Self {
        match to {}
    }
    pub fn announce(&self, _: &crate::model::incident::Incident) {
        match *self {}
    }
    pub fn confirm(&self) {
        match *self {}
    }
    pub fn warning(&self) -> Option<String> {
        match *self {}
    }
    pub fn status(&self) -> ApiStatus {
        match *self {}
    }
}
