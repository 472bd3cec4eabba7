//! Which objects nfmend lists and watches, narrowed as kube-proxy narrows them.

use std::time::Duration;

use http::Request;
use kube::api::{ListParams, WatchParams};

use super::client::Failure;

/// A namespace that holds nothing makes for the cheapest consistent read.
const EMPTY_NAMESPACE: &str = "nfmend-none";

/// The objects of one kind that matter on this node.
pub struct Collection {
    all: kube::core::Request,
    selectors: ListParams,
    /// The same kind's, chosen to be nearly empty.
    probe: kube::core::Request,
    /// Its field selector only saves bytes, and servers before 1.31 refuse it.
    has_optional_selector: bool,
}

impl Collection {
    pub fn services() -> Self {
        Self::namespaced("/api/v1", "services", "!service.kubernetes.io/service-proxy-name")
    }

    pub fn slices() -> Self {
        Self::namespaced(
            "/apis/discovery.k8s.io/v1",
            "endpointslices",
            "!service.kubernetes.io/headless",
        )
    }

    pub fn node(name: &str) -> Self {
        let nodes = kube::core::Request::new("/api/v1/nodes");
        let selectors = ListParams::default().fields(&format!("metadata.name={name}"));
        Self { all: nodes.clone(), selectors, probe: nodes, has_optional_selector: false }
    }

    fn namespaced(group: &str, plural: &str, labels: &str) -> Self {
        Self {
            all: kube::core::Request::new(format!("{group}/{plural}")),
            selectors: ListParams::default().labels(labels),
            probe: kube::core::Request::new(format!(
                "{group}/namespaces/{EMPTY_NAMESPACE}/{plural}"
            )),
            has_optional_selector: false,
        }
    }

    /// Leaves out the Services that have no cluster IP, which kube-proxy does not route.
    pub fn without_headless(mut self) -> Self {
        self.selectors = self.selectors.fields("spec.clusterIP!=None");
        Self { has_optional_selector: true, ..self }
    }

    /// Returns whether there was one to drop.
    pub fn drop_optional_selector(&mut self) -> bool {
        let is_optional = std::mem::take(&mut self.has_optional_selector);
        self.selectors.field_selector.take_if(|_| is_optional).is_some()
    }

    /// Whether the server answers a consistent read from its watch cache. Kubernetes 1.31 brought
    /// both that and the optional selector, so an older server refuses such a read unserved.
    pub fn has_consistent_cache(&self) -> bool {
        self.has_optional_selector
    }

    /// Every object, from the server's watch cache. It may be old unless that is consistent.
    pub fn cached(&self) -> Result<Request<Vec<u8>>, Failure> {
        let selectors = self.selectors.clone();
        let params = if self.has_consistent_cache() { selectors } else { selectors.match_any() };
        Ok(self.all.list(&params)?)
    }

    /// One page of a consistent read; `token` is the last page's, or empty.
    pub fn page(&self, limit: u32, token: &str) -> Result<Request<Vec<u8>>, Failure> {
        let first = self.selectors.clone().limit(limit);
        Ok(self.all.list(&if token.is_empty() { first } else { first.continue_token(token) })?)
    }

    /// A consistent read that gives the newest version and next to nothing else.
    pub fn probe(&self) -> Result<Request<Vec<u8>>, Failure> {
        Ok(self.probe.list(&self.selectors.clone().limit(1))?)
    }

    /// A watch with bookmarks, which the server ends after `length`.
    pub fn watch(&self, version: &str, length: Duration) -> Result<Request<Vec<u8>>, Failure> {
        let params = WatchParams {
            label_selector: self.selectors.label_selector.clone(),
            field_selector: self.selectors.field_selector.clone(),
            timeout: Some(length.as_secs() as u32),
            ..WatchParams::default()
        };
        Ok(self.all.watch(&params, version)?)
    }
}
