//! The first half of every path: from the base chains to the rule or map element that picks out
//! one frontend. It is found once for all frontends, which keeps the walk linear.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::dialect::{Entry, Hook};
use super::ir;
use super::ir::{Action, Condition, Element, Field, Lookup, Rule, Set, Side, Step};
use super::ir::{Test, Verdict};
use super::view;
use super::view::{MAX_DEPTH, View};
use crate::model::key::{Family, Key, Kind};
use crate::model::service::{Frontend, Protocol};
use crate::model::{HashMap, HashSet};
use crate::owners::is_kube_proxys;

/// How often one base chain's walk may enter a chain: once for each node port address.
const MAX_VISITS: usize = 64;
/// Where kube-proxy lists frontends. They are read even if nothing leads to them.
const LISTS: [&str; 3] = ["KUBE-SERVICES", "KUBE-NODEPORTS", "services"];

/// How packets come to a chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JumpPath {
    /// `None` where no base chain leads here.
    pub entry: Option<Entry>,
    /// Each chain before this one, with the place of the rule that leads on.
    pub hops: Vec<(Key, usize)>,
    pub chain: Key,
    /// What those rules test.
    pub guards: Vec<Condition>,
}

impl JumpPath {
    pub fn chains(&self) -> impl Iterator<Item = &Key> {
        self.hops.iter().map(|(key, _)| key).chain([&self.chain])
    }
}

/// A rule that applies to one frontend.
#[derive(Clone, Debug)]
pub struct DispatchRule {
    pub way: Rc<JumpPath>,
    /// The rule's place in `way.chain`.
    pub rule: usize,
    /// Where the frontend is an element, its set and its place among the set's items.
    pub element: Option<(Key, usize)>,
    /// What is left of the rule once the frontend is known to match.
    pub steps: Vec<Step>,
    pub service: Option<String>,
    /// Dispatch rules are met in this order.
    pub order: usize,
    /// It is one of `DispatchRules::common`.
    pub is_common: bool,
}

impl DispatchRule {
    pub fn is_host_port(&self) -> bool {
        view::is_portmaps(&self.way.chain)
    }
}

/// Each frontend's dispatch rules.
#[derive(Default)]
pub struct DispatchRules {
    pub of: BTreeMap<Frontend, Vec<DispatchRule>>,
    /// Rules in kube-proxy's NAT lists that apply to any frontend, such as a blanket RETURN.
    pub common: Vec<DispatchRule>,
    /// Every object that was looked for. Only these and new base chains can change the result.
    pub read: HashSet<Key>,
}

impl DispatchRules {
    /// The dispatch rules that a connection to a frontend meets at one hook, in order: with `nat`,
    /// those up to its translation, and otherwise those of the filters after it.
    pub fn at(&self, frontend: &Frontend, hook: Hook, nat: bool) -> Vec<&DispatchRule> {
        let translates_here = matches!(hook, Hook::Prerouting | Hook::Output);
        let is_early = |entry: Entry| translates_here && (entry.nat || entry.priority < -100);
        let is_met = |dispatch_rule: &&DispatchRule| {
            dispatch_rule.way.entry.is_some_and(|it| it.hook == hook && is_early(it) == nat)
        };
        let own = self.of.get(frontend).into_iter().flatten();
        let mut dispatch_rules: Vec<_> = own.filter(is_met).collect();
        if let Some(last) = dispatch_rules.last().map(|dispatch_rule| dispatch_rule.order) {
            dispatch_rules.extend(
                self.common
                    .iter()
                    .filter(is_met)
                    .filter(|dispatch_rule| dispatch_rule.order < last),
            );
            dispatch_rules.sort_by_key(|dispatch_rule| dispatch_rule.order);
        }
        dispatch_rules
    }
}

/// Whether two runs of dispatch rules do the same to a packet.
pub fn same(a: &[&DispatchRule], b: &[&DispatchRule]) -> bool {
    let alike = |(a, b): (&&DispatchRule, &&DispatchRule)| {
        (&a.way.chain, &a.way.guards, &a.steps) == (&b.way.chain, &b.way.guards, &b.steps)
    };
    a.len() == b.len() && a.iter().zip(b).all(alike)
}

struct Walk<'a> {
    view: &'a View<'a>,
    dispatch_rules: DispatchRules,
    visits: HashMap<Key, usize>,
    order: usize,
}

/// Walks from the base chains to the rules that pick out a frontend.
pub fn find(view: &View<'_>) -> DispatchRules {
    let mut walk = Walk {
        view,
        dispatch_rules: DispatchRules::default(),
        visits: HashMap::default(),
        order: 0,
    };
    let start = |entry, chain| JumpPath { entry, hops: Vec::new(), chain, guards: Vec::new() };
    for (entry, key) in view.entries() {
        walk.visits.clear();
        walk.chain(start(Some(entry), key.clone()));
    }
    let is_list = |key: &&Key| LISTS.iter().any(|name| key.name == **name);
    let mut lists: Vec<_> = view.rules.keys().filter(is_list).collect();
    lists.sort_unstable_by(|a, b| b.cmp(a));
    for key in lists {
        if view.covers(key) && key.kind == Kind::Chain && !walk.dispatch_rules.read.contains(key) {
            walk.chain(start(None, key.clone()));
        }
    }
    walk.dispatch_rules
}

impl Walk<'_> {
    /// True if no packet comes back from it.
    fn chain(&mut self, way: JumpPath) -> bool {
        let visits = self.visits.entry(way.chain.clone()).or_default();
        *visits += 1;
        let loops = way.hops.iter().any(|(key, _)| *key == way.chain);
        // Someone else's chain can hold nothing new the second time.
        let is_ours = is_kube_proxys(&way.chain) || view::is_portmaps(&way.chain);
        if loops || *visits > if is_ours { MAX_VISITS } else { 1 } || way.hops.len() > MAX_DEPTH {
            return false;
        }
        self.dispatch_rules.read.insert(way.chain.clone());
        let Some(chain) = self.view.rules.get(&way.chain) else { return false };
        let way = Rc::new(way);
        for (index, item) in chain.items.iter().enumerate() {
            let rule = self.view.dialect.rule(&way.chain, item);
            if is_ours && self.pick(&way, index, &rule) {
                continue;
            }
            let always = rule.conditions().next().is_none();
            for action in rule.actions() {
                let mut swallows = action.is_final() && *action != Action::Verdict(Verdict::Return);
                if let Action::Verdict(Verdict::Jump(name) | Verdict::Goto(name)) = action {
                    let mut next = JumpPath::clone(&way);
                    next.hops.push((way.chain.clone(), index));
                    next.chain = way.chain.scope.key(Kind::Chain, name.clone());
                    next.guards.extend(rule.conditions().cloned());
                    swallows = self.chain(next);
                } else if is_kube_proxys(&way.chain) && way.entry.is_some_and(|it| it.nat) {
                    let dispatch_rule = self.dispatch_rule(&way, index, rule.steps.clone(), None);
                    self.dispatch_rules
                        .common
                        .push(DispatchRule { is_common: true, ..dispatch_rule });
                    if !(always && action.is_final()) {
                        break;
                    }
                }
                if always && (swallows || action.is_final()) {
                    return swallows;
                }
            }
        }
        false
    }

    fn dispatch_rule(
        &mut self,
        way: &Rc<JumpPath>,
        rule: usize,
        steps: Vec<Step>,
        name: Option<&str>,
    ) -> DispatchRule {
        let target = steps.iter().find_map(|step| match step {
            Step::Do(Action::Verdict(verdict)) => Some(verdict.chain()?.as_bytes()),
            _ => None,
        });
        let service =
            if view::is_portmaps(&way.chain) { None } else { view::service_named(name, target) };
        self.order += 1;
        DispatchRule {
            way: way.clone(),
            rule,
            element: None,
            steps,
            service,
            order: self.order,
            is_common: false,
        }
    }

    /// Notes the frontends that a rule picks out. False if it is not that kind of rule.
    fn pick(&mut self, way: &Rc<JumpPath>, index: usize, rule: &Rule) -> bool {
        let scope = &way.chain.scope;
        let rest = |skip: &dyn Fn(usize, &Step) -> bool| -> Vec<Step> {
            let counts = |(at, step): &(usize, &Step)| {
                matches!(step, Step::If(_) | Step::Do(_)) && !skip(*at, step)
            };
            rule.steps.iter().enumerate().filter(counts).map(|(_, step)| step.clone()).collect()
        };
        if let Some((at, lookup)) = rule.steps.iter().enumerate().find_map(keyed_by_frontend) {
            let set = match &lookup.set {
                Set::Named(name) => Some(scope.key(Kind::Set, name.clone())),
                Set::Inline(_) => None,
            };
            self.dispatch_rules.read.extend(set.clone());
            for element in self.view.elements(scope, &lookup.set).iter() {
                let Some(frontend) = frontend_of(scope.family, &lookup.key, element) else {
                    continue;
                };
                let mut steps = rest(&|place, _| place == at);
                steps.extend(element.verdict.clone().map(Action::Verdict).map(Step::Do));
                let mut dispatch_rule =
                    self.dispatch_rule(way, index, steps, element.comment.as_deref());
                dispatch_rule.element = set.clone().map(|set| (set, element.index));
                self.dispatch_rules.of.entry(frontend).or_default().push(dispatch_rule);
            }
            return true;
        }
        let Some(frontend) = matched(scope.family, rule) else { return false };
        // portmap goes on to a chain that tells the host's addresses apart.
        let leads_on = |action: &Action| matches!(action, Action::Verdict(_));
        if view::is_portmaps(&way.chain) && rule.actions().any(leads_on) {
            return false;
        }
        let steps = rest(&|_, step| match step {
            Step::If(Condition { test, negated: false }) => match test {
                Test::Address(Side::Destination, _) => frontend.address.is_some(),
                _ => matches!(test, Test::Protocol(_) | Test::Port(Side::Destination, _)),
            },
            _ => false,
        });
        // A health check port is let in, and is no frontend.
        if steps != [Step::Do(Action::Verdict(Verdict::Accept))] || way.chain.scope.table == *"nat"
        {
            let dispatch_rule = self.dispatch_rule(way, index, steps, rule.comment());
            self.dispatch_rules.of.entry(frontend).or_default().push(dispatch_rule);
        }
        true
    }
}

fn keyed_by_frontend((at, step): (usize, &Step)) -> Option<(usize, &Lookup)> {
    let (Step::Do(Action::VerdictMap(lookup))
    | Step::If(Condition { test: Test::Member(lookup), negated: false })) = step
    else {
        return None;
    };
    let address = lookup.key.strip_suffix(&[Field::Protocol, Field::Port(Side::Destination)])?;
    matches!(address, [] | [Field::Address { side: Side::Destination, .. }]).then_some((at, lookup))
}

pub fn frontend_of(family: Family, key: &[Field], element: &Element) -> Option<Frontend> {
    let fields: Vec<_> = ir::split(key.iter().map(Field::length), &element.key).collect();
    let (address, &[&[protocol], &[high, low]]) = fields.split_last_chunk()? else { return None };
    Some(Frontend {
        family,
        protocol: Protocol::from_number(protocol)?,
        address: address.first().and_then(|bytes| ir::address(bytes)),
        port: u16::from_be_bytes([high, low]),
    })
}

/// The frontend that a rule picks out, if it picks one.
pub fn matched(family: Family, rule: &Rule) -> Option<Frontend> {
    let (mut address, mut protocol, mut port) = (None, None, None);
    for condition in rule.conditions().filter(|condition| !condition.negated) {
        match &condition.test {
            Test::Protocol(number) => protocol = Protocol::from_number(*number),
            Test::Port(Side::Destination, ranges) => match ranges[..] {
                [(low, high)] if low == high => port = Some(low),
                _ => return None,
            },
            Test::Address(Side::Destination, nets) => match nets[..] {
                [net] if net.prefix_len() == net.max_prefix_len() => address = Some(net.addr()),
                _ => {}
            },
            _ => {}
        }
    }
    Some(Frontend { family, protocol: protocol?, address, port: port? })
}
