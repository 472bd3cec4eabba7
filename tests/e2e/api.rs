//! The daemon's side of the Kubernetes API, against a real server, and a mock one whose cache is old.

mod node_condition;
mod resyncs;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cli::{flush_and_see_it_healed, guard};
use crate::support::api::{MARKED_NAME, SERVICES, SLICES};
use crate::support::wait::within;
use crate::support::*;

const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";

/// An API server, and the chain that `cli::guard` pins.
pub fn cluster() -> Cluster {
    let cluster = Cluster::without_proxy(Mode::IptablesNft);
    cluster.sh("iptables -N SITE; iptables -A SITE -s 198.51.100.7 -j DROP");
    cluster
}

#[track_caller]
pub fn wait_synced(daemon: &Daemon, synced: bool) {
    within(120.0, "the API's standing", || {
        let api = daemon.status()["api"].clone();
        if api["synced"] == synced { Ok(()) } else { Err(api.to_string()) }
    });
    assert_eq!(daemon.metric("nfmend_api_synced", &[]), f64::from(synced));
}

#[track_caller]
fn wait_for_error(daemon: &Daemon, reason: &str) {
    let errors = || daemon.metric("nfmend_api_errors_total", &[("reason", reason)]);
    within(120.0, reason, || if errors() > 0.0 { Ok(()) } else { Err(daemon.log()) });
}

#[track_caller]
fn wait_for_frontends(daemon: &Daemon, count: f64) {
    eventually("the API's frontends", || match daemon.metric("nfmend_api_frontends", &[]) {
        found if found == count => Ok(()),
        found => Err(format!("{found}, not {count}")),
    });
}

/// The count of each Event on the Node about a repair.
pub fn repair_events(cluster: &Cluster) -> Vec<Value> {
    let selector = format!("involvedObject.uid={NODE_NAME},reason=RulesRepaired");
    let list = cluster.api.get(&format!("/api/v1/events?fieldSelector={selector}"));
    list["items"].as_array().unwrap().iter().map(|event| event["count"].clone()).collect()
}

#[test]
fn with_kube_proxys_rights_it_follows_services_and_aggregates_events() {
    let cluster = cluster();
    // An answer of many chunks.
    (0..110).for_each(|index| cluster.api.create(&Service::filler(index, 1).ipv4_only()));
    let daemon = guard(&cluster).api(&cluster).start();
    wait_synced(&daemon, true);
    // `kubernetes`, the fillers, and web's cluster IP and node port in both families.
    let listed = 1.0 + 110.0 + 4.0;
    wait_for_frontends(&daemon, listed);

    let other = json!({"service.kubernetes.io/service-proxy-name": "other"});
    cluster.api.patch(&format!("{SERVICES}/web"), &json!({"metadata": {"labels": other}}));
    wait_for_frontends(&daemon, listed - 4.0);
    let headless = json!({"clusterIP": "None", "ports": [{"port": 80}]});
    cluster.api.post(SERVICES, &json!({"metadata": {"name": "headless"}, "spec": headless}));
    cluster.api.post(SLICES, &json!({"metadata": {"name": "bare"}, "addressType": "FQDN"}));
    cluster.api.create(&Service::new("balanced", 90).load_balancer(30090));
    wait_for_frontends(&daemon, listed - 4.0 + 6.0);

    for seen in 0..3 {
        flush_and_see_it_healed(&cluster);
        daemon.wait_for_incident(seen, |_| true);
    }
    wait_until("one Event that counts three", || repair_events(&cluster) == [3]);
    assert_eq!(daemon.metric("nfmend_api_errors_total", &[]), 0.0, "{}", daemon.log());
}

#[test]
fn a_forbidding_slow_or_dead_server_is_no_evidence_and_delays_no_repair() {
    let mut cluster = cluster();
    let nobody = cluster.api.kubeconfig("nobody");
    let flags = ["--kubeconfig", nobody.to_str().unwrap(), "--node-name", NODE_NAME];
    let daemon = guard(&cluster).args(&flags).start();

    wait_for_error(&daemon, "forbidden");
    assert!(daemon.status()["api"]["error"].to_string().contains("system:node-proxier"));
    flush_and_see_it_healed(&cluster);
    let role = json!({"kind": "ClusterRole", "name": "system:node-proxier"});
    let subjects = json!([{"kind": "User", "name": "nobody"}]);
    let binding = json!({"metadata": {"name": "late"}, "roleRef": role, "subjects": subjects});
    cluster.api.post(BINDINGS, &binding);
    wait_synced(&daemon, true);
    wait_until("the Event that had to wait", || repair_events(&cluster) == [1]);

    // Stopped, the server keeps its connections open and says nothing.
    cluster.api.server.signal(Signal::STOP);
    flush_and_see_it_healed(&cluster);
    wait_for_error(&daemon, "timeout");
    wait_synced(&daemon, false);
    cluster.api.server.signal(Signal::CONT);
    wait_synced(&daemon, true);

    cluster.api.stop_server();
    wait_for_error(&daemon, "unreachable");
    wait_synced(&daemon, false);
    flush_and_see_it_healed(&cluster);

    // A new server has no history, so the daemon's versions are gone and it must list again.
    daemon.signal(Signal::STOP);
    cluster.api.start_server();
    cluster.api.remove(&Service::web());
    cluster.api.stop_server();
    cluster.api.start_server();
    daemon.signal(Signal::CONT);
    wait_for_error(&daemon, "gone");
    wait_synced(&daemon, true);
    wait_for_frontends(&daemon, 1.0);
}

#[test]
fn a_certificate_marked_as_a_cas_is_trusted_only_if_the_kubeconfig_names_it() {
    let cluster = cluster();
    let usual = std::fs::read(cluster.api.kubeconfig("proxier")).unwrap();
    let mut config: Value = serde_json::from_slice(&usual).unwrap();
    config["clusters"][0]["cluster"]["tls-server-name"] = MARKED_NAME.into();
    cluster.write("other.kubeconfig", config.to_string());
    let refused = cluster.nfmend(&["doctor", "--kubeconfig", "other.kubeconfig"]);
    assert!(refused.code == 1 && refused.stdout.contains("UnknownIssuer"), "{refused:?}");

    config["clusters"][0]["cluster"]["certificate-authority"] = "marked.crt".into();
    cluster.write("marked.kubeconfig", config.to_string());
    let flags = ["--kubeconfig", "marked.kubeconfig", "--node-name", NODE_NAME];
    wait_synced(&guard(&cluster).args(&flags).start(), true);
}

/// A server whose watch cache is at version 5 and empty. Only its Services have changed since.
struct MockApi {
    listener: TcpListener,
    /// The version to which a consistent read of Services says that they have moved.
    newest: u32,
    /// The targets of the requests for Services.
    requests: Vec<String>,
    service_watches: Vec<TcpStream>,
    other_watches: Vec<TcpStream>,
    /// The status lines and headers with which the next requests for Services are refused.
    refusals: Vec<&'static str>,
    /// A list of Services that is not paged takes 61 MiB.
    is_huge: bool,
}

/// What a server before 1.31 says to a field selector for Services.
const TOO_OLD: &str = "400 Bad Request";

impl MockApi {
    fn start(node: &Netns, newest: u32) -> (Self, Daemon) {
        let listener = node.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let config = json!({
            "current-context": "mock",
            "clusters": [{"name": "mock", "cluster": {"server": server}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
        });
        let config = node.write("mock.kubeconfig", config.to_string());
        let daemon = Daemon::on(node).args(&["--kubeconfig", config.to_str().unwrap()]).start();
        let (requests, service_watches, other_watches, refusals) = Default::default();
        let is_huge = false;
        let api =
            Self { listener, newest, requests, service_watches, other_watches, refusals, is_huge };
        (api, daemon)
    }

    /// Answers the requests that have arrived. Watches stay open and silent.
    fn serve(&mut self) {
        while let Ok((mut stream, _)) = self.listener.accept() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let Some(target) = head.first().and_then(|line| line.split(' ').nth(1)) else {
                continue;
            };
            let is_services = target.contains("/services?");
            if is_services {
                self.requests.push(target.into());
                if let Some(refusal) = self.refusals.pop() {
                    write!(stream, "HTTP/1.1 {refusal}\r\nConnection: close\r\n\r\n").unwrap();
                    continue;
                }
            }
            write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n").unwrap();
            let is_list = !target.contains("watch=true");
            let is_unpaged = is_list && !target.contains("limit=");
            assert!(!is_unpaged || head.contains(&"accept-encoding: gzip".into()), "{head:?}");
            if is_unpaged && is_services && self.is_huge {
                // The daemon hangs up before the end.
                let _ = stream.write_all(&vec![0; 61 << 20]);
            } else if is_list {
                let is_cached = target.contains("resourceVersion=0");
                let version = if is_services && !is_cached { self.newest } else { 5 };
                let metadata = json!({"resourceVersion": version.to_string()});
                write!(stream, "{}", json!({"metadata": metadata, "items": []})).unwrap();
            } else if is_services {
                self.service_watches.push(stream);
            } else {
                self.other_watches.push(stream);
            }
        }
    }

    #[track_caller]
    fn serve_until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        wait_until(what, || {
            self.serve();
            condition(self)
        });
    }
}

fn is_synced(daemon: &Daemon) -> bool {
    daemon.metric("nfmend_api_synced", &[]) == 1.0
}

#[test]
fn a_list_from_the_watch_cache_counts_only_once_it_has_caught_up() {
    let node = Netns::new(Iptables::Nft);
    let (mut api, daemon) = MockApi::start(&node, 9);
    api.refusals = vec![TOO_OLD];
    api.serve_until("a watch of each kind", |api| {
        api.service_watches.len() == 1 && api.other_watches.len() == 2
    });
    let list = &api.requests[1];
    assert!(list.contains("resourceVersion=0") && !list.contains("limit="), "{list}");
    holds_for(0.5, "the old list is not used", || !is_synced(&daemon));

    let metadata = json!({"name": "new", "namespace": "default", "resourceVersion": "9"});
    let spec = json!({"clusterIP": "10.96.0.9", "ports": [{"port": 80}]});
    let added = json!({"type": "ADDED", "object": {"metadata": metadata, "spec": spec}});
    writeln!(api.service_watches[0], "{added}").unwrap();
    api.serve_until("a current view", |_| is_synced(&daemon));
    assert_eq!(daemon.metric("nfmend_api_frontends", &[]), 1.0);
}

#[test]
fn a_watch_cache_that_is_ahead_of_etcd_leads_to_a_consistent_list() {
    let node = Netns::new(Iptables::Nft);
    let (mut api, daemon) = MockApi::start(&node, 3);
    api.refusals = vec![TOO_OLD];
    api.serve_until("a current view", |_| is_synced(&daemon));
    let [.., list, watch] = &api.requests[..] else { panic!("{:?}", api.requests) };
    assert!(list.contains("limit=500") && !list.contains("resourceVersion"), "{list}");
    assert!(watch.contains("resourceVersion=3"), "{watch}");
}

#[test]
fn a_recent_server_gets_one_consistent_list_and_one_watch() {
    let node = Netns::new(Iptables::Nft);
    let (mut api, daemon) = MockApi::start(&node, 9);
    api.serve_until("a current view", |_| is_synced(&daemon));
    let [list, watch] = &api.requests[..] else { panic!("{:?}", api.requests) };
    assert!(!list.contains("resourceVersion") && !list.contains("limit="), "{list}");
    assert!(watch.contains("resourceVersion=9"), "{watch}");
}

#[test]
fn a_list_of_over_60_mib_is_asked_for_once_and_then_in_pages() {
    let node = Netns::new(Iptables::Nft);
    let (mut api, _daemon) = MockApi::start(&node, 5);
    api.is_huge = true;
    api.serve_until("a watch", |api| api.service_watches.len() == 1);
    writeln!(api.service_watches[0], "{}", json!({"type": "ERROR", "object": {"code": 410}}))
        .unwrap();
    api.serve_until("a watch after the next list", |api| api.service_watches.len() == 2);
    let lists = api.requests.iter().filter(|it| !it.contains("watch=true"));
    assert_eq!(Vec::from_iter(lists.map(|it| it.contains("limit=500"))), [false, true, true]);
}

#[test]
fn a_busy_server_gets_its_rest_and_an_old_one_no_field_selector() {
    let node = Netns::new(Iptables::Nft);
    let (mut api, daemon) = MockApi::start(&node, 5);
    api.refusals = vec![TOO_OLD, "429 Too Many Requests\r\nRetry-After: 2"];
    let mut refused = Instant::now();
    wait_until("the first request", || {
        refused = Instant::now();
        api.serve();
        !api.requests.is_empty()
    });
    api.serve_until("the second request", |api| api.requests.len() > 1);
    assert!(refused.elapsed() >= Duration::from_secs(2));
    api.serve_until("a current view", |_| is_synced(&daemon));
    let has_selector: Vec<_> = api.requests.iter().map(|it| it.contains("clusterIP")).collect();
    assert_eq!(has_selector, [true, true, false, false, false]);
}

/// Everything that decides on endpoints, and what any tenant may create and kube-proxy ignores.
#[test]
fn what_kube_proxy_selects_or_ignores_is_no_mismatch() {
    let mut cluster = Cluster::without_proxy(Mode::IptablesNft);
    Service::shapes().iter().for_each(|service| cluster.api.create(service));
    cluster.api.create(&Service::new("odd", 90));
    let headless = json!({"metadata": {"labels": {"service.kubernetes.io/headless": ""}}});
    cluster.api.patch(&format!("{SERVICES}/odd"), &headless);
    cluster.start_proxy();
    let daemon = Daemon::on(&cluster).api(&cluster).config("proxy_lag = '1s'").start();
    wait_synced(&daemon, true);

    let draining = json!({"ready": false, "serving": true, "terminating": true});
    let near = json!({"forNodes": [{"name": NODE_NAME}]});
    let far = json!({"forNodes": [{"name": "elsewhere"}]});
    let pod = |number: u8, field: &str, value: &Value| json!({"addresses": [format!("10.244.9.{number}")], field: value});
    let ready = json!([pod(1, "conditions", &json!({"ready": true}))]);
    for (name, service, kind, label, endpoints) in [
        ("foreign", "web", "IPv4", "service.kubernetes.io/service-proxy-name", ready.clone()),
        ("names", "web", "FQDN", "any", ready),
        ("unready", "web", "IPv4", "any", json!([pod(2, "conditions", &json!({"ready": false}))])),
        ("draining", "empty", "IPv4", "any", json!([pod(3, "conditions", &draining)])),
        ("hinted", "near", "IPv4", "any", json!([pod(4, "hints", &near), pod(5, "hints", &far)])),
    ] {
        let labels = json!({"kubernetes.io/service-name": service, label: "x"});
        let slice = json!({
            "metadata": {"name": name, "labels": labels}, "addressType": kind,
            "ports": [{"name": "p", "port": POD_PORT}], "endpoints": endpoints,
        });
        cluster.api.post(SLICES, &slice);
    }
    cluster.api.create(&Service::new("near", 91).pods(&[]));
    cluster.settle();
    holds_for(4.0, "no mismatch", || cluster.nfmend(&["status"]).success());

    cluster.proxy().signal(Signal::STOP);
    cluster.api.scale(&Service::web().pods(&[0]));
    daemon.wait_for_incident(0, |it| it["services"] == json!(["default/web"]));
}
