//! The tracer's jobs, done once on a fresh read of the kernel, for commands that need no daemon.

use std::io;
use std::time::Instant;

use super::{baseline_file, policy};
use crate::config::Settings;
use crate::guard::node::impact::Impact;
use crate::guard::node::proxy_view::ProxyDamage;
use crate::guard::node::verdict::Round;
use crate::guard::{Guard, Input};
use crate::kernel::process::ProcessTracker;
use crate::kernel::route::topology;
use crate::kernel::{ipset, nftables};
use crate::model::key::Backend;
use crate::model::object::Ruleset;
use crate::model::status::Unguarded;
use crate::model::traffic::{ServicesStatus, Traced};
use crate::model::update::{Update, Writer};
use crate::owners::kube_proxy::has_kube_prefix;
use crate::rules::connection::{Tracer, list_frontends};
use crate::rules::decoder_of;
use crate::rules::inventory::Inventory;
use crate::rules::unguarded::discover;

/// `rules` holds what nf_tables, legacy iptables and IPVS do. With no stored baseline, it judges
/// as a daemon would at its first start.
pub fn trace_once(
    mut rules: Ruleset,
    settings: &Settings,
    expects_rules: bool,
) -> io::Result<(ServicesStatus, Vec<Traced>)> {
    rules.retain(|key, _| !nftables::is_standby(&key.scope));
    let mut client = ipset::Client::open()?;
    for name in client.names()?.iter().filter(|name| has_kube_prefix(name)) {
        rules.extend(client.set(name)?.map(|set| (ipset::key(name.as_bytes()), set)));
    }
    let stored = baseline_file::read(&settings.state_dir).ok().flatten();
    let (baseline, pod_routes) = stored.map(|it| (it.baseline, it.pod_routes)).unzip();
    let (frontends, mut tracer) =
        (list_frontends(&rules), Tracer::new(pod_routes.unwrap_or_default()));
    tracer.set_store(0, rules);
    tracer.set_topology(topology::read()?);
    tracer.set_clients(&settings.trace_from);
    tracer.trace(&frontends, &topology::router()?);
    let lost = tracer.untraceable(&frontends, expects_rules);
    let mut inventory = Inventory::default();
    inventory.set_topology(tracer.topology());
    let round = Round {
        traces: tracer.traces().collect(),
        untraceable: &lost,
        obstacles: &inventory.obstacles(tracer.common()),
        damage: ProxyDamage::default(),
        expects_rules,
        must_work: &settings.must_work,
        wanted: None,
    };
    let mut impact = Impact::new(baseline, Vec::new());
    let judgement = impact.judge(&round, |_| Writer::Unknown(None), Instant::now());
    Ok((judgement.status, tracer.traces().cloned().collect()))
}

/// The rules among `rules` that a daemon would not guard if it started now. No writer is known.
pub fn discover_once(mut rules: Ruleset, settings: &Settings) -> Vec<Unguarded> {
    rules.retain(|key, _| !nftables::is_standby(&key.scope));
    let (now, policy, processes) =
        (Instant::now(), policy(settings, false), ProcessTracker::start());
    let presence: Vec<_> = policy.owners.iter().map(|owner| processes.presence(owner)).collect();
    let mut protected = Ruleset::default();
    for is_legacy in [false, true] {
        let in_store = rules
            .iter()
            .filter(|(key, _)| (key.scope.backend == Backend::IptablesLegacy) == is_legacy);
        let changes: Vec<_> = in_store.map(|(key, it)| (key.clone(), Some(it.clone()))).collect();
        let Some((first, _)) = changes.first() else { continue };
        let mut guard = Guard::new(decoder_of(first), policy.clone(), now);
        let update = Update { changes, ..Update::unexplained(Writer::Unknown(None), now) };
        for input in [Input::Presence(&presence), Input::Update(update)] {
            // A first read asks for nothing to be done.
            let _ = guard.handle(input, now);
        }
        protected.extend(guard.protected());
    }
    discover(&[rules], &protected, &|_, _| None)
}
