//! Runs the rules for a new connection to one frontend, taking both sides of every test that
//! depends on the client or on chance.

use std::net::SocketAddr;
use std::rc::Rc;

use super::client::{self, Answer};
use super::dispatch::DispatchRule;
use super::ir::{Action, CERTAIN, Condition, Field, Lookup, Rule, Side, Step, Test, Verdict};
use super::machine::{self, Chain, Found, Frame, Packet, Stop, Truth, Walk};
use super::view::View;
use crate::model::HashMap;
use crate::model::key::{Key, Kind};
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
    /// The bits cleared in it.
    pub cleared: u32,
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

/// What a branch notes for its `Path`.
#[derive(Clone, Default)]
struct Notes {
    /// How many of the dispatch rules it has met.
    dispatched: usize,
    client: Vec<Condition>,
    hairpin: u32,
    chains: Vec<Key>,
}

type Branch = machine::Branch<Notes>;

struct Tracer<'a> {
    view: &'a View<'a>,
    frontend: &'a Frontend,
    /// Each as a chain of one rule.
    dispatch_rules: Vec<Rc<Chain>>,
    chains: HashMap<Key, Rc<Chain>>,
    waiting: Vec<Branch>,
    trace: Trace,
}

/// Follows a new connection to a frontend from its dispatch rules on.
pub fn trace(view: &View<'_>, frontend: &Frontend, dispatch_rules: &[&DispatchRule]) -> Trace {
    let dispatch_rules = dispatch_rules.iter().map(|it| as_chain(it)).collect();
    let waiting = vec![Branch::new(Packet::to(frontend), Notes::default())];
    let (chains, trace) = Default::default();
    let mut tracer = Tracer { view, frontend, dispatch_rules, chains, waiting, trace };
    machine::run(&mut tracer, MAX_STEPS);
    Trace { paths: client::simplify(tracer.trace.paths, 0), ..tracer.trace }
}

/// A dispatch rule with the tests on the way to it. To return from its list is to stay untranslated.
fn as_chain(dispatch_rule: &DispatchRule) -> Rc<Chain> {
    let guards = dispatch_rule.way.guards.iter().cloned().map(Step::If);
    let own = dispatch_rule.steps.iter().map(|step| match step {
        Step::Do(Action::Verdict(Verdict::Return)) => Step::Do(Action::Verdict(Verdict::Accept)),
        _ => step.clone(),
    });
    Chain::of_rules(&dispatch_rule.way.chain, [Rule { steps: guards.chain(own).collect() }])
}

impl Walk for Tracer<'_> {
    type State = Notes;

    fn waiting(&mut self) -> &mut Vec<Branch> {
        &mut self.waiting
    }

    fn takes(&mut self, branch: &mut Branch, rule: &Rule) -> bool {
        let Some(chain) = branch.chain() else { return false };
        if is_hairpin(&chain, rule) {
            branch.state.hairpin |= self.marks(&chain.key, rule, true);
            return false;
        }
        let (mut chance, mut open) = (1.0, None);
        for Condition { test, negated } in rule.conditions() {
            match self.ask(branch, &chain, test) {
                Answer::Known(holds) if holds == *negated => return false,
                Answer::Known(_) => {}
                Answer::Remembered(seconds) => {
                    self.trace.affinity = Some(seconds);
                    if !negated {
                        return false;
                    }
                }
                Answer::Chance(times) => {
                    let odds = f64::from(times.min(CERTAIN)) / f64::from(CERTAIN);
                    chance *= if *negated { 1.0 - odds } else { odds };
                }
                Answer::Open(test) => open = open.or(Some(test)),
            }
        }
        if let Some(test) = open {
            self.split_clients(branch, test);
            return false;
        }
        if 0.0 < chance && chance < 1.0 {
            let mut other = branch.clone();
            other.share *= 1.0 - chance;
            self.waiting.push(other);
            branch.share *= chance;
        }
        chance > 0.0
    }

    /// A map is followed only if the frontend and chance decide what it gives.
    fn look_up(&mut self, branch: &mut Branch, map: &Lookup) -> Found {
        let Some(chain) = branch.chain() else { return Found::none(Truth::No) };
        self.note_set(&chain, map);
        let matcher = self.view.matcher(&chain, &branch.packet);
        let found = matcher.look_up(map);
        let is_by_client = matches!(found.holds, Truth::Unknown | Truth::ForSomeClients)
            || client::remembers_seconds(self.view, &matcher, &map.set).is_some();
        if is_by_client || found.draws > 1 && found.elements.iter().any(|it| it.last.is_some()) {
            return Found::none(Truth::Unknown);
        }
        if found.holds != Truth::Yes && map.key.iter().any(|it| matches!(it, Field::Random(_))) {
            self.trace.broken.push(chain.key.clone());
        }
        found
    }

    /// A `Path` has no words for the other changes to a packet.
    fn allows(&mut self, branch: &mut Branch, action: &Action) -> bool {
        match action {
            // Whether this sets or clears a bit depends on the rules ahead of kube-proxy's.
            Action::Mark { keep, flip } => branch.packet.mark.is(0, keep & flip) != Truth::Unknown,
            _ => !matches!(action, Action::CtMark { .. } | Action::Notrack | Action::Unknown(_)),
        }
    }

    fn enter(&mut self, branch: &mut Branch, key: Key) -> Option<Frame> {
        let chain = self.chain(key);
        let mut steps = chain.rules().flat_map(|rule| &rule.steps);
        let only_marks =
            steps.all(|it| matches!(it, Step::Do(Action::Mark { .. }) | Step::Remark(_)));
        if chain.is_empty() || !only_marks {
            branch.state.chains.push(chain.key.clone());
        }
        Some(Frame::new(chain.clone()))
    }

    fn left(&mut self, branch: &mut Branch, chain: &Chain) {
        // A chain that was entered by chance should not be left again.
        let mut tests = branch.stack.last().into_iter().flat_map(|it| it.rule().conditions());
        if tests.any(|it| matches!(it.test, Test::Chance(..CERTAIN))) {
            self.trace.broken.push(chain.key.clone());
        }
        // A path that runs out of rules keeps its chains, to show where.
        let goes_on = branch.state.dispatched < self.dispatch_rules.len()
            || branch.stack.iter().any(|frame| frame.upcoming().is_some());
        if goes_on && let Some(at) = branch.state.chains.iter().rposition(|it| *it == chain.key) {
            branch.state.chains.truncate(at);
        }
    }

    fn stopped(&mut self, mut branch: Branch, stop: Stop) {
        let end = match (stop, self.dispatch_rules.get(branch.state.dispatched)) {
            (Stop::Returned(_), Some(next)) => {
                branch.stack.push(Frame::new(next.clone()));
                branch.state.dispatched += 1;
                return self.waiting.push(branch);
            }
            (Stop::Returned(_), None) => End::Untranslated,
            (Stop::At(action), _) => end_at(action, self.frontend.port),
        };
        let mark = branch.packet.mark.set;
        let (share, cleared) = (branch.share, branch.packet.mark.clear());
        let Notes { client, hairpin, chains, .. } = branch.state;
        self.trace.paths.push(Path { client, share, mark, cleared, hairpin, chains, end });
    }
}

fn end_at(action: Action, own_port: u16) -> End {
    match action {
        Action::Dnat { address, port, .. } => {
            End::Endpoint(SocketAddr::new(address, port.unwrap_or(own_port)))
        }
        Action::Verdict(Verdict::Drop) => End::Dropped,
        Action::Verdict(_) => End::Exempt,
        Action::Reject(_) => End::Rejected,
        Action::Unknown(name) | Action::OtherNat(name) => End::Unclear(name),
        Action::Mark { .. } => End::Unclear("a rule that flips a mark".into()),
        Action::CtMark { .. } => End::Unclear("a connection's mark".into()),
        Action::Notrack => End::Unclear("notrack".into()),
        _ => End::Unclear("masquerade".into()),
    }
}

impl Tracer<'_> {
    fn ask(&mut self, branch: &Branch, chain: &Chain, test: &Test) -> Answer {
        match test {
            Test::Member(lookup) => self.note_set(chain, lookup),
            // A Service's chain asks for its cluster IP, which is never a node's address.
            Test::Address(Side::Destination, nets)
                if self.frontend.address.is_none()
                    && branch.stack.len() > 1
                    && nets.iter().all(|net| net.prefix_len() == net.max_prefix_len()) =>
            {
                return Answer::Known(false);
            }
            _ => {}
        }
        client::ask(
            self.view,
            &self.view.matcher(chain, &branch.packet),
            &branch.state.client,
            test,
        )
    }

    fn note_set(&mut self, chain: &Chain, lookup: &Lookup) {
        self.trace.read.extend(lookup.set.key(&chain.key.scope));
    }

    /// Runs the rule again for the clients that pass a test, and leaves the others for later.
    fn split_clients(&mut self, branch: &mut Branch, test: Test) {
        if branch.state.client.len() >= MAX_TESTS {
            return *branch = branch.doing(&[Action::Unknown("too many cases".into())]);
        }
        branch.stack.last_mut().into_iter().for_each(Frame::repeat);
        // What chance has already split off is for both kinds, so both start again.
        if branch.share < 1.0 {
            let client = std::mem::take(&mut branch.state.client);
            while self.waiting.pop_if(|other| other.state.client == client).is_some() {}
            while self.trace.paths.pop_if(|path| path.client == client).is_some() {}
            *branch = Branch::new(Packet::to(self.frontend), Notes { client, ..Notes::default() });
        }
        let mut other = branch.clone();
        other.state.client.push(Condition { test: test.clone(), negated: true });
        self.waiting.push(other);
        branch.state.client.push(Condition { test, negated: false });
    }

    fn chain(&mut self, key: Key) -> Rc<Chain> {
        let chain = self.chains.entry(key).or_insert_with_key(|key| {
            let chain = self.view.chain(key);
            self.trace.read.push(key.clone());
            self.trace.broken.extend(chain.is_empty().then(|| key.clone()));
            chain
        });
        chain.clone()
    }

    /// The mark bits that a rule sets, by itself or through one jump.
    fn marks(&mut self, from: &Key, rule: &Rule, may_jump: bool) -> u32 {
        let mut bits = 0;
        for action in rule.actions() {
            match action {
                Action::Mark { keep, flip } if *keep == !flip => bits |= flip,
                Action::Verdict(Verdict::Jump(name)) if may_jump => {
                    for rule in self.chain(from.scope.key(Kind::Chain, name.clone())).rules() {
                        bits |= self.marks(from, rule, false);
                    }
                }
                _ => {}
            }
        }
        bits
    }
}

/// Whether a rule is for the one client that is also the endpoint of its chain.
fn is_hairpin(chain: &Chain, rule: &Rule) -> bool {
    let mut tests = rule.conditions();
    let (Some(Condition { test: Test::Address(Side::Source, nets), negated: false }), None) =
        (tests.next(), tests.next())
    else {
        return false;
    };
    !rule.actions().any(Action::is_final)
        && chain
            .rules()
            .flat_map(Rule::actions)
            .any(|it| matches!(it, Action::Dnat { address, .. } if nets[..] == [(*address).into()]))
}
