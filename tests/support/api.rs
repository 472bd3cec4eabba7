//! One test's Kubernetes API, on port 6443 of its node.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde_json::Value;

use super::api_server::{ApiServer, EMPTIED, kubeconfig};
use super::netns::Netns;
use super::process::Signal;
use super::relay::Relay;

pub const API_PORT: u16 = 6443;
pub const NODES: &str = "/api/v1/nodes";
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// Asked for by this name, the server shows `marked.crt`: self-signed, and marked as a CA's.
pub const MARKED_NAME: &str = "marked.test";

/// Starting a new server is quicker than deleting more objects than this.
const MAX_OBJECTS_TO_DELETE: usize = 300;

/// Dereferences to its [`ApiServer`], which no other test uses meanwhile.
pub struct Api {
    /// `None` while the server is stopped.
    relay: Option<Relay>,
    /// `None` only while this is dropped.
    servers: Option<Arc<ApiServer>>,
    netns: Netns,
    last_write: Arc<Mutex<SystemTime>>,
    created: AtomicUsize,
    /// The test may have changed something that is not emptied for the next one.
    is_altered: AtomicBool,
}

impl Api {
    pub fn start(netns: &Netns) -> Self {
        Self::on(netns, Arc::new(ApiServer::take()), Arc::new(SystemTime::UNIX_EPOCH.into()))
    }

    /// The same API for a node of another [`super::Cluster`]. Its server can then not be stopped.
    pub fn share_with(&self, netns: &Netns) -> Self {
        let api = Self::on(netns, self.servers.clone().expect("a server"), self.last_write.clone());
        api.is_altered.store(true, Ordering::Relaxed);
        api
    }

    fn on(netns: &Netns, servers: Arc<ApiServer>, last_write: Arc<Mutex<SystemTime>>) -> Self {
        for file in ["api.crt", "marked.crt"] {
            fs::copy(servers.netns.dir().join(file), netns.dir().join(file)).expect(file);
        }
        Self {
            relay: Some(Relay::start(netns, &servers.netns, API_PORT)),
            servers: Some(servers),
            netns: netns.clone(),
            last_write,
            created: AtomicUsize::new(0),
            is_altered: AtomicBool::new(false),
        }
    }

    /// Serves the same API on another node too.
    pub fn relay_to(&self, netns: &Netns) -> Relay {
        Relay::start(netns, &self.deref().netns, API_PORT)
    }

    pub fn stop_server(&mut self) {
        self.relay = None;
        self.own_servers().server.stop(Signal::KILL);
    }

    pub fn start_server(&mut self) {
        self.own_servers().restart();
        self.relay = Some(self.relay_to(&self.netns));
    }

    fn own_servers(&mut self) -> &mut ApiServer {
        self.servers.as_mut().and_then(Arc::get_mut).expect("a server that is not shared")
    }

    /// For `admin`, `proxier` (only `system:node-proxier`) or `nobody` (no rights).
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.is_altered.fetch_or(user == "admin", Ordering::Relaxed);
        kubeconfig(&self.netns, user)
    }

    /// As the administrator. A PATCH is a merge patch; an answer that is not JSON is a string.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        if method != "GET" {
            *self.last_write.lock().expect("a lock") = SystemTime::now();
            let is_emptied = EMPTIED.iter().any(|collection| path.starts_with(collection));
            self.is_altered.fetch_or(!is_emptied, Ordering::Relaxed);
            self.created.fetch_add(usize::from(method == "POST"), Ordering::Relaxed);
        }
        self.send(method, path, body)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.request("GET", path, &Value::Null).unwrap()
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Value {
        self.request("POST", path, body).unwrap()
    }

    #[track_caller]
    pub fn patch(&self, path: &str, body: &Value) -> Value {
        self.request("PATCH", path, body).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request("DELETE", path, &Value::Null).unwrap();
    }

    pub(super) fn last_write(&self) -> SystemTime {
        *self.last_write.lock().expect("a lock")
    }
}

impl Deref for Api {
    type Target = ApiServer;

    fn deref(&self) -> &ApiServer {
        self.servers.as_ref().expect("a server")
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        let is_reusable = self.relay.is_some()
            && !*self.is_altered.get_mut()
            && *self.created.get_mut() <= MAX_OBJECTS_TO_DELETE
            && !std::thread::panicking();
        if let Some(servers) = self.servers.take().and_then(Arc::into_inner).filter(|_| is_reusable)
        {
            // The test may have frozen it.
            servers.server.signal(Signal::CONT);
            servers.put_back();
        }
    }
}
