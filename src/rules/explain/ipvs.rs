//! Explains virtual servers. Masquerading is still decided by iptables rules, by way of ipsets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use super::chains::{check_masquerading, push_new, who};
use super::{Clients, Explained, Node, Outcome, Target, Way};
use crate::model::key::{Backend, Key};
use crate::model::object::{Item, Object};
use crate::model::service::Frontend;
use crate::owners::kube_proxy;
use crate::rules::dialect::Dialect;
use crate::rules::dispatch;
use crate::rules::dispatch::DispatchRule;
use crate::rules::ipvs::{frontend, persistence, scheduler, serving};
use crate::rules::ir::{Action, Condition, Rule, Side, Step, Test, Verdict};
use crate::rules::trace::{End, trace};
use crate::rules::view::View;

/// A port, with an address and a protocol number unless the set holds bare ports.
pub type Listener = (Option<(IpAddr, u8)>, u16);
/// Each ipset's name and members, by the number that rules know it by.
pub type Ipsets = BTreeMap<u16, (String, Vec<Listener>)>;

pub fn explain(
    node: &Node<'_>,
    target: &Target,
    is_wanted: &dyn Fn(&Frontend) -> bool,
) -> Vec<Explained> {
    // A node port has a virtual server on each of the node's addresses.
    let mut servers: BTreeMap<Frontend, BTreeMap<&Key, &Object>> = BTreeMap::new();
    for (key, server) in node.ipvs {
        if let Some(frontend) = frontend(server).filter(is_wanted) {
            servers.entry(frontend).or_default().insert(key, server);
        }
    }
    let mut all = Vec::new();
    for (frontend, servers) in &servers {
        let mut alike: Vec<(&Object, Explained)> = Vec::new();
        for (key, server) in servers {
            let entry = vec![key.to_string()];
            match alike.iter_mut().find(|(other, _)| other.same_items(server)) {
                Some((_, it)) => it.entries.push(entry),
                None => {
                    let mut it =
                        Explained::new(frontend, Backend::Ipvs, target.service().map(Into::into));
                    it.entries.push(entry);
                    describe(node, frontend, server, &mut it);
                    alike.push((server, it));
                }
            }
        }
        all.extend(alike.into_iter().map(|(_, it)| it));
    }
    all
}

fn describe(node: &Node<'_>, frontend: &Frontend, server: &Object, it: &mut Explained) {
    let scheduler = &*scheduler(server);
    it.affinity_seconds = persistence(server);
    it.notes.push(match scheduler {
        "rr" | "wrr" => format!("scheduler {scheduler}"),
        _ => format!("scheduler {scheduler}: shares are averages, and depend on load or client"),
    });
    let mut reals: Vec<_> = server.items.iter().filter_map(serving).collect();
    reals.sort_unstable();
    if let draining @ 1.. = server.items.len() - reals.len() {
        it.notes.push(format!("{draining} more being drained, with weight 0"));
    }
    let share =
        |weight: u32| if matches!(scheduler, "rr" | "lc") { 1.0 } else { f64::from(weight) };
    let total: f64 = reals.iter().map(|&(_, weight)| share(weight)).sum();
    let way = |share, outcome, endpoint| Way { share, outcome, endpoint, chains: Vec::new() };
    let ways =
        reals.iter().map(|&(to, weight)| way(share(weight) / total, Outcome::Endpoint, Some(to)));
    let mut ways: Vec<_> = ways.collect();
    if ways.is_empty() {
        ways.push(way(1.0, Outcome::Rejected, None));
        it.notes.push("the virtual server has no real servers".into());
    }
    if let Some(address) = frontend.address.filter(|address| !(node.is_local)(*address)) {
        it.breaks.push(format!("{address} is not on kube-ipvs0, so its packets never reach IPVS"));
    }

    let resolved = |view: &View<'_>| {
        let list = |key: &&Key| {
            key.scope.family == frontend.family
                && kube_proxy::is_nat_chain(key)
                && kube_proxy::lists_services(key)
        };
        view.rules.keys().find(list).cloned()
    };
    let Some((view, list)) = node.views.iter().find_map(|view| Some((view, resolved(view)?)))
    else {
        it.breaks.push("the chain KUBE-SERVICES is gone, so nothing is masqueraded".into());
        return it.clients.push(Clients { from: who(&[]), masqueraded: false, paths: ways });
    };
    let dialect = Resolved { inner: view.dialect, ipsets: node.ipsets, frontend };
    let steps = vec![Step::Do(Action::Verdict(Verdict::Jump(list.name.clone())))];
    let way_in = Rc::new(dispatch::JumpPath {
        entry: None,
        hops: Vec::new(),
        chain: list,
        guards: Vec::new(),
    });
    let dispatch_rule = DispatchRule {
        way: way_in,
        rule: 0,
        element: None,
        steps,
        service: None,
        order: 0,
        is_common: false,
    };
    let paths = trace(&View::new(&dialect, view.rules), frontend, &[&dispatch_rule]).paths;
    for path in &paths {
        let paths = if path.end == End::Dropped {
            vec![way(1.0, Outcome::Dropped, None)]
        } else {
            ways.clone()
        };
        push_new(
            &mut it.clients,
            Clients { from: who(&path.client), masqueraded: path.mark != 0, paths },
        );
    }
    let is_ranged = |(name, members): &(String, Vec<Listener>)| {
        name.ends_with("LOAD-BALANCER-FW") && members.iter().any(|member| holds(frontend, member))
    };
    if node.ipsets.values().any(is_ranged) {
        it.notes.push("clients outside the load balancer's source ranges are dropped".into());
    }
    check_masquerading(view, frontend, &paths, it);
}

fn holds(frontend: &Frontend, (host, port): &Listener) -> bool {
    let own = frontend.address.map(|address| (address, frontend.protocol.number()));
    *port == frontend.port && (*host == own || host.is_none() && own.is_none())
}

/// Reads rules as they apply to one frontend, whose address is local and whose ipsets are known.
struct Resolved<'a> {
    inner: &'a dyn Dialect,
    ipsets: &'a Ipsets,
    frontend: &'a Frontend,
}

impl Dialect for Resolved<'_> {
    fn rule(&self, key: &Key, item: &Item) -> Rule {
        let mut rule = Rule::default();
        for step in self.inner.rule(key, item).steps {
            let (is_true, negated) = match &step {
                Step::If(Condition { test: Test::AddressType(Side::Destination, _), negated }) => {
                    (true, negated)
                }
                Step::If(Condition { test: Test::Ipset { index, sides }, negated }) => {
                    let set = self.ipsets.get(index);
                    let set = set
                        .filter(|(_, members)| members.iter().any(|it| holds(self.frontend, it)));
                    if let Some((name, _)) = set
                        && sides.contains("src")
                    {
                        rule.steps.push(Step::test(Test::Other(format!("ipset {name}")), *negated));
                        continue;
                    }
                    (set.is_some(), negated)
                }
                _ => {
                    rule.steps.push(step);
                    continue;
                }
            };
            if is_true == *negated {
                return Rule::default();
            }
        }
        rule
    }

    fn with_chance(&self, _key: &Key, _item: &Item, _chance: Option<u32>) -> Option<Item> {
        None
    }
}
