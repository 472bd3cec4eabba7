//! Requests to the API server, each bounded in time and size.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::header::{ACCEPT, ACCEPT_ENCODING, HeaderValue};
use http::{Request, Response};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::client::{AuthError, Body};
use kube::config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::{sleep_until, timeout};

use super::decode::{self, Changes};
use super::objects::{ApiError, Page};
use super::protobuf::Schema;
use super::transport::{MAX_ANSWER_BYTES, RetryAfter};
use crate::config::ApiAccess;
use crate::model::key::shorten;
use crate::report::metrics::ApiFailure;

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
/// Below the transport's own limit, whose error looks like that of a lost connection.
const MAX_LIST_BYTES: usize = MAX_ANSWER_BYTES - (4 << 20);
const MAX_DETAIL_BYTES: usize = 300;

/// Why a request failed, with the label for metrics.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub kind: ApiFailure,
    pub detail: String,
    /// The HTTP status, if the server has answered.
    pub code: Option<u16>,
}

impl Failure {
    pub fn new(kind: ApiFailure, cause: &(dyn Error + 'static)) -> Self {
        let chain = Vec::from_iter(std::iter::successors(Some(cause), |&cause| cause.source()));
        // The outer layers only repeat that a request failed.
        let root = chain.last().unwrap_or(&cause);
        let detail = chain.iter().find_map(|&cause| without_credentials(cause));
        Self::said(kind, &detail.unwrap_or_else(|| root.to_string()))
    }

    pub fn said(kind: ApiFailure, detail: &str) -> Self {
        Self { kind, detail: shorten(detail.to_owned(), MAX_DETAIL_BYTES), code: None }
    }

    pub fn timeout() -> Self {
        Self::said(ApiFailure::Timeout, "the API server does not answer in time")
    }
}

/// In place of the errors in which kube quotes the kubeconfig, or what a credential plugin was given
/// and printed.
fn without_credentials(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(KubeconfigError::Parse(yaml)) = error.downcast_ref() {
        let line = yaml.location().map(|place| format!(" near line {}", place.line()));
        return Some(format!("it is not a valid kubeconfig{}", line.unwrap_or_default()));
    }
    let outcome = match error.downcast_ref()? {
        AuthError::AuthExecRun { out, .. } => out.status.to_string(),
        AuthError::AuthExec(_) | AuthError::AuthExecParse(_) | AuthError::ParseTokenKey(_) => {
            "no usable answer".into()
        }
        _ => return None,
    };
    Some(format!("the credential plugin failed ({outcome}); run it by hand to see its output"))
}

impl From<ApiError> for Failure {
    fn from(ApiError { code, message }: ApiError) -> Self {
        let (kind, mend) = match code {
            401 => (ApiFailure::Unauthorized, "; renew the credentials"),
            403 => (ApiFailure::Forbidden, ""),
            410 => (ApiFailure::Gone, ""),
            429 => (ApiFailure::Throttled, ""),
            _ => (ApiFailure::Server, ""),
        };
        let message = shorten(message, MAX_DETAIL_BYTES);
        Self { kind, detail: format!("status {code}: {message}{mend}"), code: Some(code) }
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                ApiError { code: status.code, message: status.message }.into()
            }
            kube::Error::SerdeError(error) => error.into(),
            other => Self::new(ApiFailure::Unreachable, &other),
        }
    }
}

impl From<kube::core::request::Error> for Failure {
    fn from(error: kube::core::request::Error) -> Self {
        Self::new(ApiFailure::Server, &error)
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::new(ApiFailure::Server, &error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(ApiFailure::Server, &error)
    }
}

/// The way to the API server.
pub struct Connector {
    access: Arc<ApiAccess>,
    pub node: String,
    /// Made again after a failure, which picks up rotated credentials.
    client: Mutex<Option<kube::Client>>,
    retry_after: RetryAfter,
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
        let (client, retry_after) = Default::default();
        Ok(Some(Self { access: Arc::new(access.clone()), node, client, retry_after }))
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
        let retry_after = self.retry_after.clone();
        let built =
            tokio::task::spawn_blocking(move || runtime.block_on(build(&access, retry_after)));
        let built = built.await;
        let built = built.unwrap_or_else(|error| Err(error.into()));
        let client = built.map_err(|error| Failure::new(ApiFailure::Unauthorized, &*error))?;
        Ok(slot.insert(client).clone())
    }

    /// Runs one exchange within a time limit, which starts once the server is willing.
    async fn exchange<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        limit: Duration,
        run: impl FnOnce(kube::Client) -> F,
    ) -> Result<T, Failure> {
        if let Some(moment) = self.retry_after.moment() {
            sleep_until(moment.into()).await;
        }
        let outcome = timeout(limit, async { run(self.client().await?).await }).await;
        let outcome = outcome.map_err(|_| Failure::timeout())?;
        if let Err(Failure { kind: ApiFailure::Unreachable | ApiFailure::Unauthorized, .. }) =
            outcome
        {
            *self.client.lock().await = None;
        }
        outcome
    }

    /// A short answer in JSON, decoded into one of our own small types.
    pub async fn list<T: DeserializeOwned>(
        &self,
        request: Request<Vec<u8>>,
        limit: Duration,
    ) -> Result<T, Failure> {
        self.exchange(limit, |client| async move { Ok(client.request(request).await?) }).await
    }

    /// One page of a list, in the most compact encoding that the server has.
    pub async fn page<T: DeserializeOwned + Send + 'static>(
        &self,
        request: Request<Vec<u8>>,
        schema: Schema,
        limit: Duration,
    ) -> Result<Page<T>, Failure> {
        let page = self.list_unpaged(request, schema, limit).await?;
        page.ok_or_else(|| Failure::said(ApiFailure::Server, "a page of a list is too long"))
    }

    /// A whole list in one answer. `None` if that is too long.
    pub async fn list_unpaged<T: DeserializeOwned + Send + 'static>(
        &self,
        mut request: Request<Vec<u8>>,
        schema: Schema,
        limit: Duration,
    ) -> Result<Option<Page<T>>, Failure> {
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        self.exchange(limit, |client| async {
            decode::page(open(client, request).await?, schema, MAX_LIST_BYTES).await
        })
        .await
    }

    /// A request whose answer is of no interest unless it fails.
    pub async fn write(&self, request: Request<Vec<u8>>, limit: Duration) -> Result<(), Failure> {
        self.exchange(limit, |client| open(client, request)).await.map(drop)
    }

    /// Opens a watch, whose body the caller reads. `Api::watch` is of no use for that: it takes a
    /// cut connection for a clean end, which would pass for a proof of freshness.
    pub async fn watch(
        &self,
        request: Request<Vec<u8>>,
        limit: Duration,
    ) -> Result<Changes, Failure> {
        self.exchange(limit, |client| open(client, request)).await.map(Changes::new)
    }

    /// Runs one request on the Events of objects without a namespace, such as Nodes.
    pub async fn on_events<F: Future<Output = kube::Result<DynamicObject>>>(
        &self,
        limit: Duration,
        request: impl FnOnce(Api<DynamicObject>) -> F,
    ) -> Result<(), Failure> {
        let events = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Event"));
        let run = |client: kube::Client| async move {
            request(Api::namespaced_with(client, "default", &events)).await?;
            Ok(())
        };
        self.exchange(limit, run).await
    }
}

/// A successful answer, with its body unread.
async fn open(
    client: kube::Client,
    mut request: Request<Vec<u8>>,
) -> Result<Response<Body>, Failure> {
    request.headers_mut().insert(ACCEPT, HeaderValue::from_static(decode::ENCODINGS));
    let response = client.send(request.map(Body::from)).await?;
    if response.status().is_success() { Ok(response) } else { Err(decode::failure(response).await) }
}

fn in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && Path::new(POD_TOKEN).exists()
}

async fn build(access: &ApiAccess, retry_after: RetryAfter) -> anyhow::Result<kube::Client> {
    let mut config = match &access.kubeconfig {
        Some(path) => {
            let file = Kubeconfig::read_from(path)?;
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None => kube::Config::incluster()?,
    };
    if let Some(plugin) = &mut config.auth_info.exec {
        // An interactive plugin would write to the log.
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    if let Some(server) = &access.server {
        config.cluster_url = server.clone();
    }
    let agent = concat!("nfmend/", env!("CARGO_PKG_VERSION"));
    config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(agent)));
    super::transport::client(&config, retry_after)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBECONFIG: &str = "current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: 'http://127.0.0.1:1'}}]
users: [{name: u, user: USER}]";

    #[tokio::test]
    async fn a_failure_quotes_neither_the_kubeconfig_nor_its_plugin() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kubeconfig");
        let access = ApiAccess { kubeconfig: Some(path.clone()), ..ApiAccess::default() };
        for (user, cause) in [
            ("{token: S3 S3: [}", "near line 4"),
            ("S3", "near line 4"),
            ("{exec: {command: sh, args: [-c, 'echo S3; exit 3']}}", "exit status: 3"),
            ("{exec: {command: echo, args: [S3]}}", "no usable answer"),
        ] {
            std::fs::write(&path, KUBECONFIG.replace("USER", user)).unwrap();
            let text = match Connector::new(&access) {
                Ok(connector) => connector.unwrap().client().await.err().unwrap().detail,
                Err(error) => format!("{error:#}"),
            };
            assert!(text.contains(cause) && !text.contains("S3"), "{text}");
        }
    }
}
