//! The second half of every path: all that lies behind a frontend's dispatch rules, for any client.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::dialect::Dialect;
use super::dispatch::{self, DispatchRule};
use super::ir::{Action, Lookup, Rule, Side, Step, Test};
use super::machine::{self, Chain, Found, Frame, Packet, Stop, Truth, Walk};
use super::view::{self, View};
use crate::model::key::{Backend, Key};
use crate::model::object::Ruleset;
use crate::model::service::{Frontend, ServicePath, ServicePaths};

type Branch = machine::Branch<()>;

/// Where some rules lead one frontend.
#[derive(Default)]
pub(super) struct Behind {
    pub endpoints: BTreeSet<SocketAddr>,
    /// The chains and sets on the way, missing ones included.
    pub objects: IndexSet<Key, RandomState>,
    /// Something on the way cannot be followed, so `endpoints` may be wrong.
    pub is_unknown: bool,
}

struct Reach<'a> {
    view: &'a View<'a>,
    behind: Behind,
    waiting: Vec<Branch>,
}

/// Follows rules, each with the chain that it is in, to all their ends.
pub(super) fn behind<'r>(
    view: &View<'_>,
    frontend: &Frontend,
    rules: impl IntoIterator<Item = (&'r Key, &'r [Step])>,
) -> Behind {
    let mut reach = Reach { view, behind: Behind::default(), waiting: Vec::new() };
    for (key, steps) in rules {
        let mut branch = Branch::new(Packet::to(frontend), ());
        branch.stack.push(Frame::new(Chain::of_rules(key, [Rule { steps: steps.into() }])));
        reach.waiting.push(branch);
        machine::run(&mut reach, usize::MAX);
    }
    reach.behind
}

/// What lies behind those of a frontend's dispatch rules that packets come to.
pub(super) fn behind_dispatch(
    view: &View<'_>,
    frontend: &Frontend,
    all: &[DispatchRule],
) -> Behind {
    let (mut met, mut shut) = (Vec::new(), Vec::new());
    for DispatchRule { way, steps, .. } in all {
        let Some(entry) = way.entry.filter(|entry| !shut.contains(entry)) else { continue };
        met.push((&way.chain, &steps[..]));
        if way.guards.is_empty() && matches!(&steps[..], [Step::Do(action)] if action.is_final()) {
            shut.push(entry);
        }
    }
    behind(view, frontend, met)
}

impl Walk for Reach<'_> {
    type State = ();

    fn waiting(&mut self) -> &mut Vec<Branch> {
        &mut self.waiting
    }

    /// Any rule but those for other frontends: some client may pass every other test.
    fn takes(&mut self, branch: &mut Branch, rule: &Rule) -> bool {
        let Some(chain) = branch.chain() else { return false };
        for condition in rule.conditions() {
            match &condition.test {
                test @ (Test::Protocol(_)
                | Test::Port(Side::Destination, _)
                | Test::Address(Side::Destination, _)) => {
                    let holds = self.view.matcher(&chain, &branch.packet).test(test);
                    if holds == Truth::from(condition.negated) {
                        return false;
                    }
                }
                Test::Member(lookup) => {
                    self.behind.objects.extend(lookup.set.key(&chain.key.scope))
                }
                _ => {}
            }
        }
        branch.take_aside(rule, &mut self.waiting);
        true
    }

    fn look_up(&mut self, branch: &mut Branch, map: &Lookup) -> Found {
        let Some(chain) = branch.chain() else { return Found::none(Truth::No) };
        self.behind.objects.extend(map.set.key(&chain.key.scope));
        let found = self.view.matcher(&chain, &branch.packet).look_up(map);
        // Its elements may be those of every Service.
        if found.holds == Truth::Unknown { Found::none(Truth::Unknown) } else { found }
    }

    fn enter(&mut self, _branch: &mut Branch, key: Key) -> Option<Frame> {
        self.behind.objects.insert(key.clone()).then(|| Frame::new(self.view.chain(&key)))
    }

    fn stopped(&mut self, branch: Branch, stop: Stop) {
        match stop {
            Stop::At(Action::Dnat { address, port, .. }) => {
                let port = port.or(branch.packet.destination.port).unwrap_or(0);
                self.behind.endpoints.insert(SocketAddr::new(address, port));
            }
            Stop::At(Action::Unknown(_) | Action::OtherNat(_)) => self.behind.is_unknown = true,
            _ => {}
        }
    }
}

/// Every Service frontend and hostPort. Those that no base chain leads to have no endpoints.
pub fn routes(dialect: &dyn Dialect, rules: &Ruleset) -> ServicePaths {
    let view = View::new(dialect, rules);
    let mut routes = ServicePaths::new();
    for (frontend, dispatch_rules) in dispatch::find(&view).of {
        let Behind { endpoints, objects, is_unknown } =
            behind_dispatch(&view, &frontend, &dispatch_rules);
        let mut via = IndexSet::<_, RandomState>::default();
        for DispatchRule { way, element, .. } in &dispatch_rules {
            via.extend(way.chains().chain(element.iter().map(|(set, _)| set)).cloned());
        }
        via.extend(objects);
        let service = dispatch_rules.into_iter().find_map(|dispatch_rule| dispatch_rule.service);
        let via = Vec::from_iter(via);
        routes.insert(frontend, ServicePath { service, endpoints, via, is_unknown });
    }
    routes
}

/// Whether kube-proxy's own table looks packets up in a map whose keys are not read as frontends.
pub fn hides_frontends(dialect: &dyn Dialect, rules: &Ruleset) -> bool {
    let common = dispatch::find(&View::new(dialect, rules)).common;
    let native = common.iter().filter(|it| it.way.chain.scope.backend == Backend::Nftables);
    native.flat_map(|it| &it.steps).any(|step| matches!(step, Step::Do(it) if it.map().is_some()))
}

/// Whether a route is a pod's hostPort, of which the Services in the API know nothing.
pub fn is_host_port(route: &ServicePath) -> bool {
    route.service.is_none() && route.via.iter().any(view::is_portmaps)
}
