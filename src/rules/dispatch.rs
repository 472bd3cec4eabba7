//! The first half of every path: from the base chains to the rule or map element that picks out
//! one frontend. It is found once for all frontends, which keeps the walk linear.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::dialect::{Entry, Hook};
use super::ir;
use super::ir::{Action, Condition, Element, Field, Lookup, Rule, Set, Side, Step};
use super::ir::{Test, Verdict};
use super::machine::{self, Chain, Frame, Packet, Sets, Walk};
use super::view::{self, View};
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

struct Finder<'a> {
    view: &'a View<'a>,
    dispatch_rules: DispatchRules,
    visits: HashMap<Key, usize>,
    order: usize,
    waiting: Vec<Branch>,
}

/// With the way to each chain that it is in.
type Branch = machine::Branch<Vec<Rc<JumpPath>>>;

/// Walks from the base chains to the rules that pick out a frontend.
pub fn find(view: &View<'_>) -> DispatchRules {
    let (dispatch_rules, visits, waiting) = Default::default();
    let mut finder = Finder { view, dispatch_rules, visits, order: 0, waiting };
    for (entry, key) in view.entries() {
        finder.visits.clear();
        finder.walk(Some(entry), key);
    }
    let is_list = |key: &&Key| LISTS.iter().any(|name| key.name == **name);
    let mut lists: Vec<_> = view.rules.keys().filter(is_list).collect();
    lists.sort_unstable_by(|a, b| b.cmp(a));
    for key in lists {
        if view.covers(key) && key.kind == Kind::Chain && !finder.dispatch_rules.read.contains(key)
        {
            finder.walk(None, key);
        }
    }
    finder.dispatch_rules
}

impl Walk for Finder<'_> {
    type State = Vec<Rc<JumpPath>>;

    fn waiting(&mut self) -> &mut Vec<Branch> {
        &mut self.waiting
    }

    fn takes(&mut self, branch: &mut Branch, rule: &Rule) -> bool {
        let Some((frame, way)) = branch.stack.last().zip(branch.state.last()) else { return false };
        let is_kube_proxys = frame.chain.is_kube_proxys();
        if (is_kube_proxys || view::is_portmaps(&way.chain)) && self.pick(way, frame.at, rule) {
            return false;
        }
        let is_nat = is_kube_proxys && way.entry.is_some_and(|it| it.nat);
        if is_nat && rule.actions().next().is_some_and(|it| it.chain().is_none()) {
            let common = self.dispatch_rule(way, frame.at, rule.steps.clone(), None);
            self.dispatch_rules.common.push(DispatchRule { is_common: true, ..common });
        }
        branch.take_aside(rule, &mut self.waiting);
        true
    }

    fn enter(&mut self, branch: &mut Branch, chain: Key) -> Option<Frame> {
        let (caller, mut way) = (branch.stack.last()?, JumpPath::clone(branch.state.last()?));
        way.hops.push((std::mem::replace(&mut way.chain, chain), caller.at));
        way.guards.extend(caller.rule().conditions().cloned());
        self.visit(branch, way)
    }

    fn left(&mut self, branch: &mut Branch, _chain: &Chain) {
        branch.state.pop();
    }
}

impl Finder<'_> {
    fn walk(&mut self, entry: Option<Entry>, chain: &Key) {
        let mut branch = Branch::new(Packet::any(chain.scope.family), Vec::new());
        let way = JumpPath { entry, hops: Vec::new(), chain: chain.clone(), guards: Vec::new() };
        branch.stack = Vec::from_iter(self.visit(&mut branch, way));
        self.waiting.push(branch);
        machine::run(self, usize::MAX);
    }

    /// The chain at the end of `way`, unless it can hold nothing new.
    fn visit(&mut self, branch: &mut Branch, way: JumpPath) -> Option<Frame> {
        let visits = self.visits.entry(way.chain.clone()).or_default();
        *visits += 1;
        let loops = way.hops.iter().any(|(key, _)| *key == way.chain);
        let is_ours = is_kube_proxys(&way.chain) || view::is_portmaps(&way.chain);
        if loops || *visits > if is_ours { MAX_VISITS } else { 1 } {
            return None;
        }
        self.dispatch_rules.read.insert(way.chain.clone());
        let frame = Frame::new(self.view.chain(&way.chain));
        branch.state.push(Rc::new(way));
        Some(frame)
    }

    fn dispatch_rule(
        &mut self,
        way: &Rc<JumpPath>,
        rule: usize,
        steps: Vec<Step>,
        name: Option<&str>,
    ) -> DispatchRule {
        let target = steps.iter().find_map(|step| match step {
            Step::Do(action) => Some(action.chain()?.as_bytes()),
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
            let set = lookup.set.key(scope);
            self.dispatch_rules.read.extend(set.clone());
            let stored = set.as_ref().and_then(|set| self.view.elements(set, None));
            let elements = match &lookup.set {
                Set::Inline(elements) => elements,
                Set::Named(_) => stored.as_deref().unwrap_or_default(),
            };
            for element in elements {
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
