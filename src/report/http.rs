//! /metrics, /healthz and /readyz.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE};
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::clients::Clients;
use super::metrics::Metrics;
use crate::channel::Heartbeat;
use crate::model::status::Status;

const MAX_CLIENTS: usize = 64;
const CLIENT_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// Prometheus and the agents that are built like it send this with every scrape.
const SCRAPER_HEADER: &str = "x-prometheus-scrape-timeout-seconds";
/// Longer than the biggest repair takes.
const MAX_SILENCE: Duration = Duration::from_secs(20);

pub struct Pages {
    pub metrics: Arc<Metrics>,
    pub status: watch::Receiver<Option<Status>>,
    pub heartbeat: Arc<Heartbeat>,
}

pub fn is_alive(heartbeat: &Heartbeat) -> bool {
    heartbeat.silence() < MAX_SILENCE
}

pub fn is_ready(heartbeat: &Heartbeat) -> bool {
    is_alive(heartbeat) && heartbeat.is_ready()
}

pub async fn serve(listener: TcpListener, pages: Pages) {
    let pages = Arc::new(pages);
    let mut clients = Clients::new(MAX_CLIENTS);
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors or memory, which trying again at once would not mend.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        clients.admit(converse(stream, peer.ip(), pages.clone())).await;
    }
}

async fn converse(stream: TcpStream, peer: IpAddr, pages: Arc<Pages>) {
    let service = service_fn(|request| {
        let scraper = request.headers().contains_key(SCRAPER_HEADER).then_some(peer);
        let response = pages.answer(request.method(), request.uri().path(), scraper);
        async { Ok::<_, Infallible>(response) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client's failure is its own business.
    let _ = timeout(CLIENT_TIME, connection).await;
}

impl Pages {
    fn answer(
        &self,
        method: &Method,
        path: &str,
        scraper: Option<IpAddr>,
    ) -> Response<Full<Bytes>> {
        if method != Method::GET && method != Method::HEAD {
            let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "use GET\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        let unavailable = StatusCode::SERVICE_UNAVAILABLE;
        match path {
            "/metrics" => self.metrics_page(scraper),
            "/healthz" | "/readyz" if !is_alive(&self.heartbeat) => {
                text(unavailable, "the guard loop is stuck\n")
            }
            "/readyz" if !self.heartbeat.is_ready() => {
                text(unavailable, "starting, or a watcher is failing; see `nfmend status`\n")
            }
            "/healthz" | "/readyz" => text(StatusCode::OK, "ok\n"),
            _ => text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n"),
        }
    }

    fn metrics_page(&self, scraper: Option<IpAddr>) -> Response<Full<Bytes>> {
        // A copy, because the guard loop cannot publish while this is borrowed.
        let status = self.status.borrow().clone();
        match self.metrics.render(status.as_ref(), &self.heartbeat, scraper) {
            Ok(page) => {
                let mut response = text(StatusCode::OK, page);
                let format = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
                response.headers_mut().insert(CONTENT_TYPE, format);
                response
            }
            Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        }
    }
}

fn text(status: StatusCode, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_follows_the_guard_loop() {
        let (_inside, outside) = crate::channel::channels().unwrap();
        let metrics = Arc::new(Metrics::new().unwrap());
        let pages = Pages { metrics, status: outside.status, heartbeat: outside.heartbeat };
        let codes =
            || ["/healthz", "/readyz"].map(|path| pages.answer(&Method::GET, path, None).status());
        pages.heartbeat.beat(false);
        assert_eq!(codes(), [200, 503]);
        pages.heartbeat.beat(true);
        assert_eq!(codes(), [200, 200]);
    }
}
