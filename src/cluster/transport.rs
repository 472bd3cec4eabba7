//! The connection to the API server, and which certificates it trusts.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::header::{HeaderMap, RETRY_AFTER};
use http_body_util::Limited;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ConfigExt};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use tower::{BoxError, ServiceBuilder};

use super::locked;

/// The largest answer, and the largest object in a watch.
pub const MAX_ANSWER_BYTES: usize = 64 << 20;
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// Finds a quiet watch's connection dead, and keeps load balancers from dropping it.
const KEEPALIVE_TIME: Duration = Duration::from_secs(120);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// Until when an overloaded server has asked to be left alone. It holds for every kind of request.
#[derive(Clone, Default)]
pub struct RetryAfter(Arc<Mutex<Option<Instant>>>);

impl RetryAfter {
    pub fn moment(&self) -> Option<Instant> {
        *locked(&self.0)
    }

    fn note(&self, headers: &HeaderMap) {
        let seconds = headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        if let Some(wait) = seconds.map(Duration::from_secs) {
            let mut moment = locked(&self.0);
            *moment = (*moment).max(Some(Instant::now() + wait.min(MAX_RETRY_AFTER)));
        }
    }
}

/// Unlike kube's own client, this uses no proxy, since HTTPS_PROXY on a node is meant for image
/// pulls. Nor does it retry, which would hide the failures that decide whether the API is evidence.
pub fn client(config: &kube::Config, retry_after: RetryAfter) -> anyhow::Result<kube::Client> {
    let mut tls = config.rustls_client_config()?;
    if let Some(named) = &config.root_cert
        && !config.accept_invalid_certs
    {
        let verifier = Verifier::new(named, &tls)?;
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECT_TIME));
    tcp.set_keepalive(Some(KEEPALIVE_TIME));
    let connector = https.enable_http1().wrap_connector(tcp);
    let http = Client::builder(TokioExecutor::new()).build::<_, Body>(connector);
    let bounded = tower::service_fn(move |request: http::Request<Body>| {
        let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
        tracing::debug!(method = %request.method(), path = request.uri().path(), "API request");
        let (answer, retry_after) = (http.request(request), retry_after.clone());
        async move {
            let answer = answer.await?;
            retry_after.note(answer.headers());
            // A running watch has no end; its reader bounds each object.
            let limit = if is_watch && answer.status().is_success() {
                usize::MAX
            } else {
                MAX_ANSWER_BYTES
            };
            Ok::<_, BoxError>(answer.map(|body| Limited::new(body, limit)))
        }
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service(bounded);
    Ok(kube::Client::new(service, &config.default_namespace))
}

/// The usual checks, with one exception that Go makes too, and so kube-proxy: the server may show
/// the very certificate that the kubeconfig names, even if that is marked as a CA's.
#[derive(Debug)]
struct Verifier {
    named: Vec<Vec<u8>>,
    usual: Arc<WebPkiServerVerifier>,
}

impl Verifier {
    fn new(named: &[Vec<u8>], tls: &ClientConfig) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in named {
            roots.add(certificate[..].into())?;
        }
        let usual = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            tls.crypto_provider().clone(),
        )
        .build()?;
        Ok(Self { named: named.to_vec(), usual })
    }
}

fn is_marked_as_ca(error: &Error) -> bool {
    let Error::InvalidCertificate(CertificateError::Other(cause)) = error else { return false };
    matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(shown, intermediates, name, ocsp, now) {
            Err(error) if is_marked_as_ca(&error) => {
                if !self.named.iter().any(|named| named[..] == shown[..]) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                // webpki checks the dates before the CA mark, and the name after it.
                verify_server_name(&ParsedCertificate::try_from(shown)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const DAY: i64 = 24 * 3600;

    /// Self-signed for `api.test`, marked as a CA's, and valid for two days.
    fn certificate() -> Vec<u8> {
        let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 \
            -keyout key -outform der -subj /CN=api -config /dev/null \
            -addext subjectAltName=DNS:api.test -addext basicConstraints=critical,CA:TRUE";
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new("openssl").args(words.split(' ')).current_dir(&folder).output();
        let output = output.expect("openssl; scripts/test installs it");
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    fn verdict(named: &[u8], shown: &[u8], name: &str, seconds_from_now: i64) -> String {
        let time = UnixTime::now().as_secs().saturating_add_signed(seconds_from_now);
        let time = UnixTime::since_unix_epoch(Duration::from_secs(time));
        let mut config = kube::Config::new(Default::default());
        config.root_cert = Some(vec![named.to_vec()]);
        let tls = config.rustls_client_config().unwrap();
        let verifier = Verifier::new(&[named.to_vec()], &tls).unwrap();
        let name = name.try_into().unwrap();
        format!("{:?}", verifier.verify_server_cert(&shown.into(), &[], &name, &[], time))
    }

    #[test]
    fn only_the_named_certificate_passes_and_only_with_its_name_and_in_its_time() {
        let (named, lookalike) = (certificate(), certificate());
        for (shown, name, when, expected) in [
            (&named, "api.test", DAY, "Ok("),
            (&lookalike, "api.test", DAY, "UnknownIssuer"),
            (&named, "other.test", DAY, "NotValidForName"),
            (&named, "api.test", 3 * DAY, "Expired"),
            (&named, "api.test", -DAY, "NotValidYet"),
        ] {
            let verdict = verdict(&named, shown, name, when);
            assert!(verdict.contains(expected), "{verdict}, not {expected}");
        }
    }
}
