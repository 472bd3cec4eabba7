//! Findings on how nfmend is set up: its config, its directory, its daemon and its API access.

use std::net::TcpListener;

use rustix::fs::{Access, access, statvfs};

use super::{Finding, Topic};
use crate::cluster::{ApiStatus, CONDITION, Connector, Failure, Rights, try_rights};
use crate::config::{ApiAccess, Config, Options, Settings};
use crate::daemon::control::{Overview, client};
use crate::daemon::lock;
use crate::report::metrics::ApiFailure;

/// Room for the journal and two copies of a large cluster's state.
const ROOM: u64 = 64 << 20;

/// With a bad file, the other checks go by the flags and the defaults.
pub fn config(options: &Options) -> (Config, Finding) {
    let (topic, path) = (Topic("config"), options.path());
    match options.load() {
        Ok(config) if path.exists() => (config, topic.ok(format!("{} is valid", path.display()))),
        Ok(config) => (config, topic.ok("no file, so the defaults apply")),
        Err(error) => (
            options.over(Config::default()),
            topic.problem(format!("{error:#}"), "correct the file; nfmend cannot start with it"),
        ),
    }
}

pub fn state_dir(settings: &Settings) -> Finding {
    let (topic, name) = (Topic("state"), settings.state_dir.display());
    let path = std::path::absolute(&settings.state_dir).unwrap_or_default();
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(&path);
    if !existing.is_dir() || access(existing, Access::WRITE_OK).is_err() {
        return topic.problem(format!("cannot write to {name}"), "use sudo, or --state-dir");
    }
    match statvfs(existing).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
        Ok(free) if free < ROOM => topic.warning(
            format!("only {} MiB are free for {name}", free >> 20),
            "free some space, or damage during a restart may go unrepaired",
        ),
        _ => topic.ok(format!("{name} is writable")),
    }
}

/// What the daemon says of itself, if it answers, and the findings on that.
pub fn daemon(settings: &Settings) -> (Option<Overview>, Vec<Finding>) {
    let topic = Topic("daemon");
    if lock::marks().unwrap_or_default().is_empty() {
        let finding = match TcpListener::bind(settings.listen) {
            Ok(_) => topic.warning("not running", "`systemctl start nfmend`, or `nfmend run`"),
            Err(error) => topic.problem(
                format!("not running, and could not listen on {}: {error}", settings.listen),
                "choose another address with `listen`",
            ),
        };
        return (None, vec![finding]);
    }
    let overview = match client::status(&settings.state_dir) {
        Ok(overview) => overview,
        Err(client::Error::OtherVersion(version)) => {
            let detail = format!("running, but of another version ({version}) than this command");
            let mend = "restart the daemon, or use its own binary";
            return (None, vec![topic.warning(detail, mend)]);
        }
        Err(_) => {
            let detail = format!("running, but not reached in {}", settings.state_dir.display());
            let mend = "use sudo, or name its directory with --state-dir";
            return (None, vec![topic.warning(detail, mend)]);
        }
    };
    let guard = &overview.guard;
    let running =
        format!("{} is running, with attribution {}", overview.version, guard.attribution);
    let mut findings = vec![topic.ok(running)];
    if guard.paused_seconds_left.is_some() {
        findings.push(topic.warning("paused", "`nfmend resume`"));
    }
    findings.extend(guard.watchers.iter().filter_map(|watcher| {
        let detail = format!("its {} watcher fails: {}", watcher.name, watcher.error.as_ref()?);
        Some(topic.problem(detail, "give the daemon the privileges of the shipped unit or chart"))
    }));
    findings.extend(guard.warnings.iter().map(|text| topic.warning(text, "see `nfmend status`")));
    (Some(overview), findings)
}

/// For credentials that only the daemon was given, its own word is all that there is to go by.
fn daemons_api(api: &ApiStatus) -> Finding {
    let (topic, mend) = (Topic("api"), "run `nfmend doctor` with the daemon's --kubeconfig");
    match &api.error {
        Some(error) => topic.problem(format!("the daemon cannot use it: {error}"), mend),
        None if api.synced => topic.ok(format!("the daemon lists and watches it for {}", api.node)),
        None => topic.warning("the daemon has not finished listing it", mend),
    }
}

fn node_condition(error: Option<String>) -> Finding {
    let topic = Topic("condition");
    match error {
        None => topic.ok(format!("sets {CONDITION} on the Node")),
        Some(error) => topic.warning(
            format!("cannot set {CONDITION} on the Node, and does all else: {error}"),
            "allow its user to patch nodes/status, as the chart does",
        ),
    }
}

pub fn api(access: &ApiAccess, daemon: Option<ApiStatus>) -> Vec<Finding> {
    let topic = Topic("api");
    let connector = match Connector::new(access) {
        Ok(Some(connector)) => connector,
        Ok(None) => {
            if let Some(api) = daemon {
                let condition = api.synced.then(|| node_condition(api.condition_error.clone()));
                return [daemons_api(&api)].into_iter().chain(condition).collect();
            }
            return vec![topic.warning(
                "not used, so damage by an unknown writer is often only reported",
                "set `kubeconfig`; kube-proxy's own will do",
            )];
        }
        Err(error) => return vec![topic.problem(format!("{error:#}"), "correct `kubeconfig`")],
    };
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            return vec![topic.problem(error.to_string(), "raise the limit on open files")];
        }
    };
    let rights = runtime.block_on(try_rights(&connector));
    runtime.shutdown_background();
    let on_node = rights.as_ref().ok().filter(|rights| rights.node_exists);
    let condition =
        on_node.map(|it| node_condition(it.condition.as_ref().map(ToString::to_string)));
    [own_api(&connector, rights)].into_iter().chain(condition).collect()
}

fn own_api(connector: &Connector, rights: Result<Rights, Failure>) -> Finding {
    let topic = Topic("api");
    let (node, grant) = (&connector.node, "bind the user to the ClusterRole system:node-proxier");
    match rights {
        Err(failure) => {
            let mend = match failure.kind {
                ApiFailure::Forbidden => grant,
                ApiFailure::Unauthorized => "check the kubeconfig's credentials",
                _ => "check the server's address and certificate, or set `api_server`",
            };
            topic.problem(format!("{}: {failure}", failure.kind), mend)
        }
        Ok(Rights { node_exists: false, .. }) => topic.warning(
            format!("there is no Node called {node}"),
            "set `node_name` to the name that `kubectl get nodes` shows",
        ),
        Ok(Rights { events: Some(failure), .. }) => {
            topic.warning(format!("cannot post Events: {failure}"), grant)
        }
        Ok(_) if connector.needs_cluster_ip() => topic.warning(
            "reached through the ClusterIP, which fails when the rules do",
            "set `api_server` to the control plane's own address",
        ),
        Ok(_) => topic.ok(format!("can list, watch and post Events for {node}")),
    }
}
