//! Findings on whether Services work, on how kube-proxy can be made to resync, and on what a flush
//! would take for good.

use super::proxy::Usage;
use super::{Finding, Topic};
use crate::config::Settings;
use crate::daemon::control::client;
use crate::kernel::process::supervised;
use crate::model::incident::MAX_NAMED;
use crate::model::object::Ruleset;
use crate::model::probe::ProbeStatus;
use crate::model::traffic::ServicesStatus;
use crate::report::health::{describe_cause, describe_failed_probe};
use crate::report::summary::{count, describe_unguarded};
use crate::watch::{discover_once, trace_once};

/// The daemon's word counts where there is one, because it knows the drift and the writers.
pub fn services(
    daemons: Option<ServicesStatus>,
    rules: Ruleset,
    settings: &Settings,
    is_proxy_running: bool,
) -> Vec<Finding> {
    let topic = Topic("services");
    let trace = || trace_once(rules, settings, is_proxy_running).map(|(status, _)| status);
    let status = daemons.map_or_else(trace, Ok);
    let status = status.unwrap_or_else(|error| ServicesStatus {
        error: Some(error.to_string()),
        ..ServicesStatus::default()
    });
    if let Some(error) = status.error {
        return vec![topic.problem(
            format!("cannot be traced: {error}"),
            "run as root, and see the daemon's log",
        )];
    }
    if !status.is_cut_off() {
        return vec![topic.ok(format!("none of {} is broken", count(status.traced, "frontend")))];
    }
    let mend = "undo that; if the rules are kube-proxy's, see the runbook NfmendServicesBroken";
    status
        .causes
        .iter()
        .map(|cause| topic.problem(format!("broken: {}", describe_cause(cause, MAX_NAMED)), mend))
        .collect()
}

/// One finding for each of the daemon's probes that fails.
pub fn probes(probes: &[ProbeStatus]) -> impl Iterator<Item = Finding> {
    let mend = "if other nodes reach it, check this node's network; if not, the Service's pods";
    let failed = probes.iter().filter(|probe| probe.counts_as_failed());
    failed.map(move |probe| Topic("probes").problem(describe_failed_probe(probe), mend))
}

/// How nfmend would make kube-proxy resync, if it can.
pub fn resync(usage: &Usage, settings: &Settings) -> Finding {
    let (topic, mend) =
        (Topic("resync"), "set `resync_command` to something that restarts kube-proxy");
    if let Some(program) = settings.resync_command.first() {
        return topic.ok(format!("by resync_command, which runs {program}"));
    }
    if usage.has_canary() {
        return topic
            .ok("by deleting kube-proxy's canary chain, which it notices within about 35 s");
    }
    if !settings.restart_kube_proxy {
        return topic.warning(
            "no way to ask: restart_kube_proxy is off, and this mode has no canary",
            mend,
        );
    }
    match supervised::find(&settings.proxy_writers()) {
        Ok(proxy) => topic.ok(format!(
            "by ending kube-proxy (pid {}), to be started again by {}",
            proxy.pid, proxy.supervisor
        )),
        Err(error) => {
            topic.warning(format!("no way to ask: this mode has no canary, and {error:#}"), mend)
        }
    }
}

pub fn unguarded(rules: &Ruleset, settings: &Settings) -> Vec<Finding> {
    let topic = Topic("unguarded");
    let groups = client::discover(&settings.state_dir)
        .unwrap_or_else(|_| discover_once(rules.clone(), settings));
    if groups.is_empty() {
        return vec![topic.ok("every rule is guarded")];
    }
    let mend = "if they should come back after a flush, `nfmend discover` prints the config";
    groups.iter().map(|group| topic.warning(describe_unguarded(group), mend)).collect()
}
