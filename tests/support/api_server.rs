//! A real etcd and kube-apiserver, in a namespace of their own. Starting them takes more processor
//! time than most tests do, so one test after another uses the same pair.

use std::path::PathBuf;
use std::sync::Mutex;

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::api::{API_PORT, MARKED_NAME, NODES, SERVICES, SLICES};
use super::netns::Netns;
use super::node::{Iptables, V4, V6};
use super::process::{Process, locate};
use super::wait::within;

/// All that is emptied between two tests.
pub(super) const EMPTIED: [&str; 4] =
    [SERVICES, SLICES, NODES, "/api/v1/namespaces/default/events"];

/// Each user's token is its name: nothing outside the namespace can reach the server.
const USERS: &str = "admin,admin,1,system:masters\nproxier,system:kube-proxy,2\nnobody,nobody,3\n";
const CERTIFICATE: &str = "[req]\ndistinguished_name=name\nx509_extensions=server\n[name]\n\
    [server]\nbasicConstraints=CA:FALSE\n\
    subjectAltName=DNS:localhost,IP:127.0.0.1,IP:192.0.2.1,IP:10.96.0.1\n";

static IDLE: Mutex<Vec<ApiServer>> = Mutex::new(Vec::new());

pub struct ApiServer {
    pub server: Process,
    pub etcd: Process,
    client: kube::Client,
    runtime: Runtime,
    pub(super) netns: Netns,
}

impl ApiServer {
    /// One that holds only what a new one does.
    pub(super) fn take() -> Self {
        let idle = IDLE.lock().expect("a lock").pop();
        let Some(server) = idle else { return Self::start() };
        for path in EMPTIED {
            let others = format!("{path}?fieldSelector=metadata.name!%3Dkubernetes");
            server.send("DELETE", &others, &Value::Null).unwrap();
        }
        server
    }

    /// Leaves it to the next test.
    pub(super) fn put_back(self) {
        IDLE.lock().expect("a lock").push(self);
    }

    fn start() -> Self {
        let netns = &Netns::new(Iptables::Nft);
        netns.write("tokens.csv", USERS);
        netns.write("openssl.cnf", CERTIFICATE);
        netns.sh("openssl req -x509 -config openssl.cnf -subj /CN=api -nodes -newkey ec \
                  -pkeyopt ec_paramgen_curve:prime256v1 -keyout api.key -out api.crt");
        netns.sh(&format!(
            "openssl req -x509 -config /dev/null -subj /CN=marked -nodes -newkey ec \
             -pkeyopt ec_paramgen_curve:prime256v1 -keyout marked.key -out marked.crt \
             -addext subjectAltName=DNS:{MARKED_NAME} -addext basicConstraints=critical,CA:TRUE"
        ));
        let flags = "--data-dir=etcd --unsafe-no-fsync --heartbeat-interval=100 \
            --election-timeout=500 --listen-peer-urls=http://127.0.0.1:2380 \
            --listen-client-urls=http://127.0.0.1:2379 \
            --advertise-client-urls=http://127.0.0.1:2379";
        let etcd = launch(netns, "etcd", flags);
        within(60.0, "etcd", || match netns.http(2379, "/health") {
            Ok((200, _)) => Ok(()),
            other => Err(format!("{other:?}")),
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("a runtime");
        let client = runtime.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig(netns, "admin")).expect("a kubeconfig");
            let options = KubeConfigOptions::default();
            let config = kube::Config::from_custom_kubeconfig(file, &options).await;
            let mut config = config.expect("a kubeconfig");
            config.proxy_url = None;
            kube::Client::try_from(config).expect("an API client")
        });
        let api =
            Self { server: launch_server(netns), etcd, client, runtime, netns: netns.clone() };
        api.wait_ready();
        api
    }

    /// Starts kube-apiserver again, on the same etcd.
    pub(super) fn restart(&mut self) {
        self.server = launch_server(&self.netns);
        self.wait_ready();
    }

    fn wait_ready(&self) {
        within(120.0, "kube-apiserver", || {
            self.send("GET", "/readyz", &Value::Null)?;
            self.send("GET", &format!("{SLICES}/kubernetes"), &Value::Null)
        });
    }

    pub(super) fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = http::Request::builder().method(method).uri(path);
        let request = request.header("content-type", format!("application/{kind}"));
        let bytes = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = request.body(bytes).expect("a request");
        // The runtime has no threads of its own, so every connection is made inside.
        let text = self.netns.enter(|| self.runtime.block_on(self.client.request_text(request)));
        let text = text.map_err(|error| format!("{method} {path}: {error}"))?;
        Ok(serde_json::from_str(&text).unwrap_or(Value::String(text)))
    }
}

fn launch(netns: &Netns, program: &str, flags: &str) -> Process {
    let mut command = netns.command(&[locate(program)]);
    command.args(flags.split_whitespace());
    // These settings save a quarter of the processor time that a start takes.
    command.env("GOGC", "400").env("GOMAXPROCS", "1");
    let mut process = netns.spawn_command(program, command);
    process.lines_on_failure = 2;
    process
}

fn launch_server(netns: &Netns) -> Process {
    let flags = format!(
        "--etcd-servers=http://127.0.0.1:2379 --advertise-address={} --cert-dir=. \
         --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv \
         --tls-sni-cert-key=marked.crt,marked.key \
         --authorization-mode=RBAC --service-account-key-file=api.crt \
         --service-account-signing-key-file=api.key --service-account-issuer=https://api.invalid \
         --enable-priority-and-fairness=false --allow-privileged --profiling=false \
         --service-cluster-ip-range={},{}",
        V4.node, V4.service_cidr, V6.service_cidr
    );
    launch(netns, "kube-apiserver", &flags)
}

/// Writes a user's kubeconfig in the directory of `netns`, which must have `api.crt`.
pub(super) fn kubeconfig(netns: &Netns, user: &str) -> PathBuf {
    let path = netns.dir().join(format!("{user}.kubeconfig"));
    let cluster = json!({
        "server": format!("https://127.0.0.1:{API_PORT}"),
        "certificate-authority": netns.dir().join("api.crt"),
    });
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": user}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    if !path.exists() {
        std::fs::write(&path, config.to_string()).expect("writing a kubeconfig");
    }
    path
}
