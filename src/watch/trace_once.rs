//! Traces the Services once, from a fresh read of the kernel, for commands that need no daemon.

use std::io;
use std::time::Instant;

use crate::guard::impact::{Impact, ProxyDamage};
use crate::kernel::route::topology;
use crate::kernel::{ipset, nftables};
use crate::model::object::Ruleset;
use crate::model::traffic::{ClientKind, ServicesStatus, Traced};
use crate::model::update::Writer;
use crate::owners::kube_proxy::has_kube_prefix;
use crate::rules::connection::{Tracer, list_frontends, untraceable};

/// `rules` holds what nf_tables, legacy iptables and IPVS do. With no past to compare with, only
/// a block that nobody means counts as broken.
pub fn trace_once(
    mut rules: Ruleset,
    clients: &[ClientKind],
    expects_rules: bool,
) -> io::Result<(ServicesStatus, Vec<Traced>)> {
    rules.retain(|key, _| !nftables::is_standby(&key.scope));
    let mut client = ipset::Client::open()?;
    for name in client.names()?.iter().filter(|name| has_kube_prefix(name)) {
        rules.extend(client.set(name)?.map(|set| (ipset::key(name.as_bytes()), set)));
    }
    let (frontends, mut tracer) = (list_frontends(&rules), Tracer::default());
    tracer.set_store(0, rules);
    tracer.set_topology(topology::read()?);
    tracer.set_clients(clients);
    tracer.trace(&frontends);
    let lost = untraceable(tracer.stores(), tracer.topology(), &frontends, expects_rules);
    let (damage, now) = (ProxyDamage::default(), Instant::now());
    let judgement =
        Impact::default().judge(tracer.traces(), &lost, damage, |_| Writer::Unknown(None), now);
    Ok((judgement.status, tracer.traces().cloned().collect()))
}
