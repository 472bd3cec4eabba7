//! Requests to the API server, each bounded in time and size.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::{Method, Request};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::objects::ApiError;
use crate::config::ApiAccess;
use crate::report::metrics::ApiFailure;

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
pub const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub kind: ApiFailure,
    pub detail: String,
}

impl Failure {
    pub fn new(kind: ApiFailure, cause: &dyn Error) -> Self {
        // The outer layers only repeat that a request failed.
        let root = std::iter::successors(Some(cause), |&cause| cause.source()).last();
        Self { kind, detail: root.unwrap_or(cause).to_string().chars().take(300).collect() }
    }

    pub fn timeout() -> Self {
        Self { kind: ApiFailure::Timeout, detail: "the API server does not answer in time".into() }
    }
}

impl From<ApiError> for Failure {
    fn from(ApiError { code, message }: ApiError) -> Self {
        let (kind, mend) = match code {
            401 => (ApiFailure::Unauthorized, "; renew the credentials"),
            403 => (ApiFailure::Forbidden, "; grant the ClusterRole system:node-proxier"),
            410 => (ApiFailure::Gone, ""),
            429 => (ApiFailure::Throttled, ""),
            _ => (ApiFailure::Server, ""),
        };
        let message: String = message.chars().take(300).collect();
        Self { kind, detail: format!("status {code}: {message}{mend}") }
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::new(ApiFailure::Server, &error)
    }
}

pub struct Connector {
    access: Arc<ApiAccess>,
    pub node: String,
    /// Made again after a failure, which picks up rotated credentials.
    client: Mutex<Option<kube::Client>>,
}

impl Connector {
    /// `None` without a kubeconfig and outside a pod.
    pub fn new(access: &ApiAccess) -> anyhow::Result<Option<Self>> {
        if let Some(path) = &access.kubeconfig {
            let file = Kubeconfig::read_from(path).map_err(|error| {
                anyhow::anyhow!(Failure::new(ApiFailure::Unreachable, &error).detail)
            });
            let path = path.display();
            let file = file.with_context(|| format!("cannot read the kubeconfig {path}"))?;
            anyhow::ensure!(!file.clusters.is_empty(), "the kubeconfig {path} names no cluster");
        } else if !in_pod() {
            let alone = "an API server is set, but no credentials; add --kubeconfig";
            anyhow::ensure!(access.server.is_none(), alone);
            return Ok(None);
        }
        let host = || rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase();
        let node = access.node_name.clone().unwrap_or_else(host);
        Ok(Some(Self { access: Arc::new(access.clone()), node, client: Mutex::default() }))
    }

    /// Whether the way to the API leads through the rules that nfmend guards.
    pub fn needs_cluster_ip(&self) -> bool {
        self.access.kubeconfig.is_none() && self.access.server.is_none()
    }

    async fn client(&self) -> Result<kube::Client, Failure> {
        let mut slot = self.client.lock().await;
        if let Some(client) = &*slot {
            return Ok(client.clone());
        }
        // A credential plugin is a program, which may take its time.
        let (access, runtime) = (self.access.clone(), tokio::runtime::Handle::current());
        let built = tokio::task::spawn_blocking(move || runtime.block_on(build(&access))).await;
        let built = built.unwrap_or_else(|error| Err(error.into()));
        let client = built.map_err(|error| Failure::new(ApiFailure::Unauthorized, &*error))?;
        Ok(slot.insert(client).clone())
    }

    /// The body of a successful answer, still to be read. The caller bounds the time.
    pub async fn open(&self, method: Method, path: &str, body: &Value) -> Result<Body, Failure> {
        let kind = if method == Method::PATCH { "merge-patch+json" } else { "json" };
        let bytes = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request = (Request::builder().method(method).uri(path))
            .header("content-type", format!("application/{kind}"))
            .header("user-agent", concat!("nfmend/", env!("CARGO_PKG_VERSION")))
            .body(Body::from(bytes))
            .map_err(|error| Failure::new(ApiFailure::Server, &error))?;
        let failure = match self.client().await?.send(request).await {
            Ok(response) if response.status().is_success() => return Ok(response.into_body()),
            Ok(response) => {
                let code = response.status().as_u16();
                let said: ApiError = read(response.into_body()).await.unwrap_or_default();
                ApiError { code, ..said }.into()
            }
            Err(error) => Failure::new(ApiFailure::Unreachable, &error),
        };
        if matches!(failure.kind, ApiFailure::Unreachable | ApiFailure::Unauthorized) {
            *self.client.lock().await = None;
        }
        Err(failure)
    }

    pub async fn request<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &Value,
        limit: Duration,
    ) -> Result<T, Failure> {
        let exchange = async { read(self.open(method, path, body).await?).await };
        timeout(limit, exchange).await.map_err(|_| Failure::timeout())?
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        limit: Duration,
    ) -> Result<T, Failure> {
        self.request(Method::GET, path, &Value::Null, limit).await
    }
}

fn in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && Path::new(POD_TOKEN).exists()
}

async fn build(access: &ApiAccess) -> anyhow::Result<kube::Client> {
    let mut config = match &access.kubeconfig {
        Some(path) => {
            let file = Kubeconfig::read_from(path)?;
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None => kube::Config::incluster()?,
    };
    if let Some(server) = &access.server {
        config.cluster_url = server.clone();
    }
    super::transport::client(&config)
}

async fn read<T: DeserializeOwned>(body: Body) -> Result<T, Failure> {
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
    let body = body.map_err(|error| Failure::new(ApiFailure::Unreachable, &*error))?;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}

/// Makes any text safe as a value in a URL's query.
pub fn escape(text: &str) -> String {
    let one = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(one).collect()
}
