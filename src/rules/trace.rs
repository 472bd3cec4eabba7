//! Runs the rules for a new connection to one frontend, taking both sides of every test that
//! depends on the client or on chance.

use std::net::SocketAddr;
use std::rc::Rc;

use super::client::{self, Answer};
use super::dispatch::DispatchRule;
use super::ir::{Action, CERTAIN, Condition, Field, Lookup, Set, Side, Step, Test, Verdict};
use super::sets;
use super::view::{MAX_DEPTH, View};
use crate::model::HashMap;
use crate::model::key::{Key, Kind, Name};
use crate::model::service::Frontend;

/// Bounds on rules that multiply their cases. 5,000 endpoints take about 20,000 steps a client.
const MAX_STEPS: usize = 500_000;
const MAX_TESTS: usize = 256;

/// Where a traced connection ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Endpoint(SocketAddr),
    Dropped,
    Rejected,
    /// A rule let it pass untranslated.
    Exempt,
    /// It ran out of rules.
    Untranslated,
    /// With what could not be followed.
    Unclear(String),
}

/// One way that a connection can take, and the clients that take it.
#[derive(Clone, Debug, PartialEq)]
pub struct Path {
    /// What is true of the clients that take it.
    pub client: Vec<Condition>,
    /// The part of their connections that does.
    pub share: f64,
    /// The bits set in the packet's mark.
    pub mark: u32,
    /// The bits set as well if the endpoint is the client itself.
    pub hairpin: u32,
    /// The chains behind the dispatch rule that it ends in.
    pub chains: Vec<Key>,
    pub end: End,
}

/// Every path of one frontend.
#[derive(Debug, Default)]
pub struct Trace {
    /// Where a test splits them, those that pass it come first.
    pub paths: Vec<Path>,
    /// For how many seconds a client keeps its endpoint.
    pub affinity: Option<u32>,
    /// Chains that are empty, or that were picked to translate and did not.
    pub broken: Vec<Key>,
    /// Every object behind the dispatch rules that it depends on.
    pub read: Vec<Key>,
}

impl Trace {
    /// The paths of each kind of client.
    pub fn classes(&self) -> impl Iterator<Item = &[Path]> {
        self.paths.chunk_by(|a, b| a.client == b.client)
    }
}

/// The dispatch rules make a chain with no key, in which each rule has the table of its own dispatch rule.
struct Chain {
    key: Option<Key>,
    rules: Vec<Vec<Step>>,
}

#[derive(Clone)]
struct Frame {
    chain: Rc<Chain>,
    next: usize,
    /// It was entered by chance, so it should not be left again.
    picked: bool,
    /// It has made a `goto`: no more of its rules run.
    left: bool,
}

#[derive(Clone)]
struct Branch {
    stack: Vec<Frame>,
    path: Path,
}

struct Tracer<'a> {
    view: &'a View<'a>,
    frontend: &'a Frontend,
    dispatch_rules: &'a [&'a DispatchRule],
    chains: HashMap<Key, Rc<Chain>>,
    /// Before the first rule, with nothing known of the client.
    start: Branch,
    waiting: Vec<Branch>,
    trace: Trace,
}

/// Follows a new connection to a frontend from its dispatch rules on.
pub fn trace(view: &View<'_>, frontend: &Frontend, dispatch_rules: &[&DispatchRule]) -> Trace {
    let rule = |dispatch_rule: &&DispatchRule| {
        dispatch_rule
            .way
            .guards
            .iter()
            .cloned()
            .map(Step::If)
            .chain(dispatch_rule.steps.iter().cloned())
            .collect()
    };
    let chain = Rc::new(Chain { key: None, rules: dispatch_rules.iter().map(rule).collect() });
    let (client, chains, end) = (Vec::new(), Vec::new(), End::Untranslated);
    let path = Path { client, share: 1.0, mark: 0, hairpin: 0, chains, end };
    let stack = vec![Frame { chain, next: 0, picked: false, left: false }];
    let start = Branch { stack, path };
    let (chains, waiting, trace) = (HashMap::default(), vec![start.clone()], Trace::default());
    let mut tracer = Tracer { view, frontend, dispatch_rules, chains, start, waiting, trace };
    let mut steps = 0;
    while let Some(mut branch) = tracer.waiting.pop() {
        branch.path.end = loop {
            steps += 1;
            if steps > MAX_STEPS || branch.path.client.len() > MAX_TESTS {
                break End::Unclear("too many cases".into());
            }
            if let Some(end) = tracer.step(&mut branch) {
                break end;
            }
        };
        tracer.trace.paths.push(branch.path);
    }
    let mut trace = tracer.trace;
    trace.paths = client::simplify(trace.paths, 0);
    trace
}

impl Tracer<'_> {
    /// Runs one rule.
    fn step(&mut self, branch: &mut Branch) -> Option<End> {
        let Some(frame) = branch.stack.last_mut() else { return Some(End::Untranslated) };
        let (chain, index) = (frame.chain.clone(), frame.next);
        let (Some(steps), false) = (chain.rules.get(index), frame.left) else {
            self.leave(branch);
            return None;
        };
        frame.next += 1;
        let from = chain.key.as_ref().unwrap_or_else(|| &self.dispatch_rules[index].way.chain);
        if is_hairpin(&chain, steps) {
            branch.path.hairpin |= self.marks(from, steps, true);
            return None;
        }
        let mut chance = 1.0;
        let mut open = None;
        for step in steps {
            let Step::If(condition) = step else { continue };
            if let Test::Member(Lookup { set: Set::Named(name), .. }) = &condition.test {
                self.trace.read.push(from.scope.key(Kind::Set, name.clone()));
            }
            let (known, is_dispatch) = (&branch.path.client, chain.key.is_none());
            let holds =
                match client::ask(self.view, from, self.frontend, known, is_dispatch, condition) {
                    Answer::Known(holds) => holds,
                    Answer::Remembered(seconds) => {
                        self.trace.affinity = Some(seconds);
                        false
                    }
                    Answer::Chance(times) => {
                        let odds = f64::from(times.min(CERTAIN)) / f64::from(CERTAIN);
                        chance *= if condition.negated { 1.0 - odds } else { odds };
                        continue;
                    }
                    Answer::Open(test) => {
                        open.get_or_insert(test);
                        continue;
                    }
                };
            if holds == condition.negated {
                return None;
            }
        }
        if let Some(test) = open {
            branch.stack.last_mut()?.next = index;
            self.split_clients(branch, test);
            return None;
        }
        if chance == 0.0 {
            return None;
        }
        if chance < 1.0 {
            let mut other = branch.clone();
            other.path.share *= 1.0 - chance;
            self.waiting.push(other);
            branch.path.share *= chance;
        }
        steps.iter().find_map(|step| match step {
            Step::Do(action) => self.act(branch, from, action, chance < 1.0),
            _ => None,
        })
    }

    /// Goes on with the clients that pass a test, and leaves the others for later.
    fn split_clients(&mut self, branch: &mut Branch, test: Test) {
        // What chance has already split off is for both kinds, so both start again.
        if branch.path.share < 1.0 {
            let client = std::mem::take(&mut branch.path.client);
            while self.waiting.pop_if(|other| other.path.client == client).is_some() {}
            while self.trace.paths.pop_if(|path| path.client == client).is_some() {}
            *branch = self.start.clone();
            branch.path.client = client;
        }
        let mut other = branch.clone();
        other.path.client.push(Condition { test: test.clone(), negated: true });
        self.waiting.push(other);
        branch.path.client.push(Condition { test, negated: false });
    }

    fn act(
        &mut self,
        branch: &mut Branch,
        from: &Key,
        action: &Action,
        picked: bool,
    ) -> Option<End> {
        Some(match action {
            Action::Mark { keep, flip } if *keep == !flip => {
                branch.path.mark |= flip;
                return None;
            }
            Action::Remember { .. } | Action::Verdict(Verdict::Continue) => return None,
            Action::Verdict(Verdict::Jump(name)) => return self.enter(branch, from, name, picked),
            Action::Verdict(Verdict::Goto(name)) => {
                let frame = branch.stack.last_mut()?;
                frame.left = frame.chain.key.is_some();
                return self.enter(branch, from, name, picked);
            }
            Action::Verdict(Verdict::Return) if branch.stack.len() > 1 => {
                self.leave(branch);
                return None;
            }
            Action::Verdict(Verdict::Return | Verdict::Accept) => End::Exempt,
            Action::Verdict(Verdict::Drop) => End::Dropped,
            Action::Reject(_) => End::Rejected,
            Action::Dnat { address, port, .. } => {
                End::Endpoint(SocketAddr::new(*address, port.unwrap_or(self.frontend.port)))
            }
            Action::VerdictMap(map) | Action::DnatMap(map) => return self.draw(branch, from, map),
            Action::Unknown(name) | Action::OtherNat(name) => End::Unclear(name.clone()),
            Action::Mark { .. } => End::Unclear("a rule that clears a mark".into()),
            Action::Masquerade { .. } => End::Unclear("masquerade".into()),
            Action::Notrack => End::Unclear("notrack".into()),
        })
    }

    /// Splits a branch over a map that is keyed by a random number.
    fn draw(&mut self, branch: &mut Branch, from: &Key, map: &Lookup) -> Option<End> {
        let ([Field::Random(count @ 1..)], Set::Inline(elements)) = (&map.key[..], &map.set) else {
            return Some(End::Unclear("a map".into()));
        };
        let mut drawn: Vec<_> = elements.iter().filter(|it| it.last.is_none()).collect();
        if drawn.len() < elements.len() {
            return Some(End::Unclear("a map of ranges".into()));
        }
        drawn.retain(|element| sets::number(&element.key).is_some_and(|number| number < *count));
        drawn.sort_by_key(|element| sets::number(&element.key));
        let each = branch.path.share / f64::from(*count);
        let missed = (*count as usize).saturating_sub(drawn.len());
        if missed > 0 {
            self.trace.broken.push(from.clone());
            let mut rest = branch.clone();
            rest.path.share = each * missed as f64;
            self.waiting.push(rest);
        }
        // Each choice goes on as a chain of one rule.
        for element in drawn.into_iter().rev() {
            let dnat =
                |to: SocketAddr| Action::Dnat { address: to.ip(), port: Some(to.port()), flags: 0 };
            let action = element.verdict.clone().map(Action::Verdict);
            let action = action.or_else(|| sets::endpoint(element, self.frontend.port).map(dnat));
            let rules = vec![vec![Step::Do(action.unwrap_or(Action::Unknown("a map".into())))]];
            let mut choice = branch.clone();
            choice.path.share = each;
            let frame = choice.stack.last_mut()?;
            frame.left =
                frame.chain.key.is_some() && matches!(element.verdict, Some(Verdict::Goto(_)));
            let chain = Rc::new(Chain { key: Some(from.clone()), rules });
            choice.stack.push(Frame { chain, next: 0, picked: false, left: false });
            self.waiting.push(choice);
        }
        *branch = self.waiting.pop()?;
        None
    }

    fn chain(&mut self, from: &Key, name: &Name) -> Rc<Chain> {
        let Self { view, trace, chains, .. } = self;
        let read = |key: &Key| {
            let items = view.rules.get(key).map_or(&[][..], |chain| &chain.items);
            trace.read.push(key.clone());
            trace.broken.extend(items.is_empty().then(|| key.clone()));
            let rules = items.iter().map(|item| view.dialect.rule(key, item).steps).collect();
            Rc::new(Chain { key: Some(key.clone()), rules })
        };
        chains.entry(from.scope.key(Kind::Chain, name.clone())).or_insert_with_key(read).clone()
    }

    fn enter(&mut self, branch: &mut Branch, from: &Key, name: &Name, picked: bool) -> Option<End> {
        if branch.stack.len() > 2 * MAX_DEPTH {
            return Some(End::Unclear("a loop".into()));
        }
        let chain = self.chain(from, name);
        let only_marks = |steps: &Vec<Step>| {
            steps.iter().all(|step| matches!(step, Step::Do(Action::Mark { .. }) | Step::Remark(_)))
        };
        if chain.rules.is_empty() || !chain.rules.iter().all(only_marks) {
            branch.path.chains.extend(chain.key.clone());
        }
        branch.stack.push(Frame { chain, next: 0, picked, left: false });
        None
    }

    fn leave(&mut self, branch: &mut Branch) {
        let Some(Frame { chain, picked, .. }) = branch.stack.pop() else { return };
        if picked {
            self.trace.broken.extend(chain.key.clone());
        }
        // A path that runs out of rules keeps its chains, to show where.
        let goes_on = |frame: &Frame| !frame.left && frame.next < frame.chain.rules.len();
        if branch.stack.iter().any(goes_on)
            && let Some(at) =
                branch.path.chains.iter().rposition(|it| Some(it) == chain.key.as_ref())
        {
            branch.path.chains.truncate(at);
        }
    }

    /// The mark bits that a rule sets, by itself or through one jump.
    fn marks(&mut self, from: &Key, steps: &[Step], may_jump: bool) -> u32 {
        let bits = |step: &Step| match step {
            Step::Do(Action::Mark { keep, flip }) if *keep == !flip => *flip,
            Step::Do(Action::Verdict(Verdict::Jump(name))) if may_jump => {
                let chain = self.chain(from, name);
                chain.rules.iter().fold(0, |all, steps| all | self.marks(from, steps, false))
            }
            _ => 0,
        };
        steps.iter().map(bits).fold(0, |all, bits| all | bits)
    }
}

/// Whether a rule is for the one client that is also the endpoint of its chain.
fn is_hairpin(chain: &Chain, steps: &[Step]) -> bool {
    let mut tests = steps.iter().filter(|step| matches!(step, Step::If(_)));
    let (
        Some(Step::If(Condition { test: Test::Address(Side::Source, nets), negated: false })),
        None,
    ) = (tests.next(), tests.next())
    else {
        return false;
    };
    let translates = |step: &Step| matches!(step, Step::Do(Action::Dnat { address, .. }) if nets[..] == [(*address).into()]);
    let is_final = |step: &Step| matches!(step, Step::Do(action) if action.is_final());
    !steps.iter().any(is_final) && chain.rules.iter().flatten().any(translates)
}
