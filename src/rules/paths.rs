//! The second half of every path: all that lies behind a frontend's dispatch rules, for any client.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::dialect::Dialect;
use super::dispatch::{self, DispatchRule};
use super::ir::{Action, Condition, Lookup, Set, Step, Test, Verdict};
use super::sets;
use super::view;
use super::view::View;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::Ruleset;
use crate::model::service::{Frontend, ServicePath, ServicePaths};
use crate::model::{HashMap, HashSet};

/// What some steps lead to directly.
#[derive(Default)]
pub(super) struct Targets {
    /// Port 0 stands for the frontend's own.
    pub endpoints: Vec<SocketAddr>,
    pub objects: Vec<Key>,
}

impl Targets {
    /// True if no later rule is ever reached.
    pub fn add(&mut self, view: &View<'_>, scope: &Scope, steps: &[Step]) -> bool {
        let mut always = true;
        for step in steps {
            match step {
                Step::If(Condition { test, .. }) => {
                    always = false;
                    if let Test::Member(Lookup { set: Set::Named(name), .. }) = test {
                        self.objects.push(scope.key(Kind::Set, name.clone()));
                    }
                }
                Step::Do(Action::VerdictMap(map) | Action::DnatMap(map)) => {
                    always = false;
                    if let Set::Named(name) = &map.set {
                        self.objects.push(scope.key(Kind::Set, name.clone()));
                    }
                    for element in view.elements(scope, &map.set).iter() {
                        self.verdict(scope, element.verdict.as_ref());
                        self.endpoints.extend(sets::endpoint(element, 0));
                    }
                }
                Step::Do(action) => {
                    match action {
                        Action::Verdict(verdict) => self.verdict(scope, Some(verdict)),
                        Action::Dnat { address, port, .. } => {
                            self.endpoints.push(SocketAddr::new(*address, port.unwrap_or(0)));
                        }
                        _ => {}
                    }
                    if action.is_final() {
                        return always;
                    }
                }
                _ => {}
            }
        }
        false
    }

    pub fn verdict(&mut self, scope: &Scope, verdict: Option<&Verdict>) {
        let chain = verdict.and_then(Verdict::chain);
        self.objects.extend(chain.map(|name| scope.key(Kind::Chain, name.clone())));
    }
}

/// Follows leads to their ends, reading each chain once.
pub(super) struct Reach<'a> {
    pub view: &'a View<'a>,
    chains: HashMap<Key, Targets>,
}

impl<'a> Reach<'a> {
    pub fn new(view: &'a View<'a>) -> Self {
        Self { view, chains: HashMap::default() }
    }

    /// Everything behind `start`, each object once. Objects that are missing are named too.
    pub fn all(&mut self, mut start: Targets, port: u16) -> Targets {
        let view = self.view;
        let read = |key: &Key| {
            let mut leads = Targets::default();
            let chain = if key.kind == Kind::Chain { view.rules.get(key) } else { None };
            for item in chain.iter().flat_map(|chain| &chain.items) {
                if leads.add(view, &key.scope, &view.dialect.rule(key, item).steps) {
                    break;
                }
            }
            leads
        };
        let mut seen = HashSet::default();
        let mut waiting = std::mem::take(&mut start.objects);
        while let Some(key) = waiting.pop() {
            if seen.insert(key.clone()) {
                let leads = self.chains.entry(key.clone()).or_insert_with_key(read);
                start.endpoints.extend(&leads.endpoints);
                waiting.extend(leads.objects.iter().rev().cloned());
                start.objects.push(key);
            }
        }
        start.endpoints.iter_mut().filter(|it| it.port() == 0).for_each(|it| it.set_port(port));
        start
    }

    /// What lies behind the dispatch rules that packets come to.
    pub fn behind(&mut self, dispatch_rules: &[DispatchRule], port: u16) -> Targets {
        let mut leads = Targets::default();
        let mut shut = Vec::new();
        for dispatch_rule in dispatch_rules {
            let Some(entry) = dispatch_rule.way.entry.filter(|entry| !shut.contains(entry)) else {
                continue;
            };
            if leads.add(self.view, &dispatch_rule.way.chain.scope, &dispatch_rule.steps)
                && dispatch_rule.way.guards.is_empty()
            {
                shut.push(entry);
            }
        }
        self.all(leads, port)
    }
}

/// Every Service frontend and hostPort. Those that no base chain leads to have no endpoints.
pub fn routes(dialect: &dyn Dialect, rules: &Ruleset) -> ServicePaths {
    let view = View::new(dialect, rules);
    let mut reach = Reach::new(&view);
    let route = |(frontend, dispatch_rules): (Frontend, Vec<DispatchRule>)| {
        let behind = reach.behind(&dispatch_rules, frontend.port);
        let mut via: Vec<Key> = Vec::new();
        for dispatch_rule in &dispatch_rules {
            for key in
                dispatch_rule.way.chains().chain(dispatch_rule.element.iter().map(|(set, _)| set))
            {
                if !via.contains(key) {
                    via.push(key.clone());
                }
            }
        }
        let before = via.len();
        for key in behind.objects {
            if !via[..before].contains(&key) {
                via.push(key);
            }
        }
        let service = dispatch_rules.into_iter().find_map(|dispatch_rule| dispatch_rule.service);
        (frontend, ServicePath { service, endpoints: BTreeSet::from_iter(behind.endpoints), via })
    };
    dispatch::find(&view).of.into_iter().map(route).collect()
}

/// Whether a route is a pod's hostPort, of which the Services in the API know nothing.
pub fn is_host_port(route: &ServicePath) -> bool {
    route.service.is_none() && route.via.iter().any(view::is_portmaps)
}
