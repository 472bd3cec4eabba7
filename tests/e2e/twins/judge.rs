//! Compares the nodes by real TCP and UDP, by other programs' rules, and by `nfmend status`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use super::site::{Site, dns, far};
use crate::support::wait::within;
use crate::support::*;

/// With three pods, a wrong one then goes unseen about once in 25 tries.
const REQUESTS_PER_FLOW: usize = 8;
/// Far shorter than kube-proxy's own recovery from a failed sync.
const MAX_SECONDS_TO_CATCH_UP: f64 = 20.0;
const MAX_PAUSE: Duration = Duration::from_millis(800);

struct Flow<'a> {
    name: String,
    from: &'a Netns,
    to: SocketAddr,
    is_udp: bool,
    /// The pods that may answer. None may where a NetworkPolicy forbids the flow.
    allowed: BTreeSet<String>,
}

/// What went wrong with one flow's requests.
#[derive(Debug, Default)]
struct Failure {
    /// It is allowed, and some request got no answer.
    is_cut: bool,
    /// The removed or forbidden pods that answered.
    wrong_pods: BTreeSet<String>,
}

fn flows(site: &Site) -> Vec<Flow<'_>> {
    let node = &site.cluster;
    let pods: BTreeSet<_> = site.pods.iter().map(|pod| format!("pod-{pod}")).collect();
    let mut all =
        vec![("policy".into(), &node.pods[2], (V4.pod(0), POD_PORT).into(), false, [].into())];
    for plan in [V4, V6] {
        let family = plan.family;
        let [dns, far] = [dns(), far()].map(|service| (plan.cluster_ip(service.host), 80).into());
        all.extend([
            (format!("{family} web"), &node.app, plan.web(), false, pods.clone()),
            (
                format!("{family} port"),
                &node.client,
                plan.node_port(NODE_PORT),
                false,
                pods.clone(),
            ),
            (format!("{family} dns"), &node.app, dns, true, pods.clone()),
            (format!("{family} far"), &node.app, far, false, ["far".into()].into()),
        ]);
    }
    let all = all.into_iter();
    all.map(|(name, from, to, is_udp, allowed)| Flow { name, from, to, is_udp, allowed }).collect()
}

impl Flow<'_> {
    fn send(&self) -> Option<Failure> {
        let mut failure = Failure::default();
        self.from.enter(|| {
            for _ in 0..REQUESTS_PER_FLOW {
                let reply =
                    if self.is_udp { self.from.get_udp(self.to) } else { self.from.get(self.to) };
                let Some(Reply { pod, .. }) = reply else {
                    failure.is_cut = !self.allowed.is_empty();
                    return;
                };
                if !self.allowed.contains(&pod) {
                    failure.wrong_pods.insert(pod);
                }
            }
        });
        (failure.is_cut || !failure.wrong_pods.is_empty()).then_some(failure)
    }
}

/// All flows at once, since each that is dropped waits for its time-out. Returns those that fail.
fn failures<'a>(flows: impl IntoIterator<Item = Flow<'a>>) -> BTreeMap<String, Failure> {
    thread::scope(|scope| {
        let start = |flow: Flow<'a>| scope.spawn(move || Some((flow.name.clone(), flow.send()?)));
        let senders: Vec<_> = flows.into_iter().map(start).collect();
        senders.into_iter().filter_map(|sender| sender.join().expect("a flow")).collect()
    })
}

/// While a step's disturbance lasts, a flow may only fail as it does without nfmend.
#[track_caller]
pub fn assert_no_worse(guarded: &mut Site, bare: &Site) {
    catch_up("the node with nfmend to be no worse", || {
        guarded.serve_resync();
        let ours = failures(flows(guarded));
        let mut theirs = failures(flows(bare).into_iter().filter(|it| ours.contains_key(&it.name)));
        for (name, ours) in &ours {
            let theirs = theirs.remove(name).unwrap_or_default();
            if ours.is_cut && !theirs.is_cut || !ours.wrong_pods.is_subset(&theirs.wrong_pods) {
                return Err(format!("{name}: {ours:?}, but without nfmend {theirs:?}"));
            }
        }
        status_agrees(guarded, &ours)
    });
}

/// After the step no flow may fail, and other programs' rules are those without nfmend.
#[track_caller]
pub fn assert_whole(guarded: &mut Site, wanted: &Rules) {
    catch_up("the node with nfmend to be whole", || {
        guarded.serve_resync();
        let failures = failures(flows(guarded));
        if !failures.is_empty() {
            return Err(format!("{failures:?}"));
        }
        status_agrees(guarded, &failures)?;
        wanted.same_as(&foreign_rules(guarded))
    });
}

/// Each check sends many requests and starts programs, so the pauses between them grow quickly.
#[track_caller]
fn catch_up(what: &str, mut check: impl FnMut() -> Result<(), String>) {
    let mut pause = Duration::from_millis(100);
    within(MAX_SECONDS_TO_CATCH_UP, what, || {
        check().inspect_err(|_| {
            thread::sleep(pause);
            pause = MAX_PAUSE.min(2 * pause);
        })
    });
}

fn status_agrees(site: &Site, failures: &BTreeMap<String, Failure>) -> Result<(), String> {
    let cut: Vec<_> = failures.iter().filter(|(_, it)| it.is_cut).map(|(name, _)| name).collect();
    let output = site.cluster.nfmend(&["status", "--json"]);
    let status: serde_json::Value = serde_json::from_str(&output.stdout).expect("a status");
    // Damage that only a pause keeps in place may cut off clients that this test does not have.
    let is_paused = !status["paused_seconds_left"].is_null();
    // The pod network's policy chain may accept ahead of such damage, and the tracer says so.
    let is_unknown = is_paused && status["services"]["unknown"] != 0;
    // A lost NetworkPolicy cuts nothing off, but is drift for as long as it cannot be restored.
    let agrees = if cut.is_empty() {
        output.success() || is_paused || !failures.is_empty()
    } else {
        !output.success() || is_unknown
    };
    if agrees {
        return Ok(());
    }
    Err(format!("cut off: {cut:?}, but\n{}", site.cluster.nfmend(&["status"]).stdout))
}

/// Less the pod network's, which nfmend restores.
pub fn foreign_rules(site: &Site) -> Rules {
    let mut rules = site.cluster.rules_without("kube-proxy");
    rules.0.retain(|name, lines| {
        lines.retain(|line| !line.contains("cali-"));
        !name.contains("cali-")
    });
    rules.foreign()
}
