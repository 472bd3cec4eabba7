//! The chain machine: it runs a packet through chains as the kernel does.
//!
//! A packet here is known only in part, so a rule may hold for some packets and not for others.
//! What to do then is up to the [`Walk`], which is all that the machine's users differ in:
//!
//! | walk | packet | where a rule may hold | serves |
//! | --- | --- | --- | --- |
//! | `connection` | one kind of client, on this node | tries both ways | the tracer |
//! | `trace` | any client, to one frontend | splits the clients | `explain`, the standby |
//! | `paths` | the same | takes it aside | the API check, pruning |
//! | `dispatch`, `exempt` | any | takes it aside | `explain`, the standby, the API check |

mod chain;
mod lookup;
mod matching;
mod packet;

use std::rc::Rc;

pub use self::chain::{Chain, Frame, Selector, Selectors};
pub use self::lookup::Found;
pub use self::matching::{Matcher, Sets};
pub use self::packet::{ACK, End, Host, Link, Mark, Packet, SYN, Truth};
use super::ir::{self, Action, Element, Lookup, Rule, Verdict};
use super::sets;
use super::view::MAX_DEPTH;
use crate::model::key::{Key, Kind, Name};

/// One way that a packet can take. `state` is what its walk notes on the way.
#[derive(Clone)]
pub struct Branch<S> {
    pub packet: Packet,
    /// The chains that it is in, the base chain first.
    pub stack: Vec<Frame>,
    /// The part of the connections that chance sends this way.
    pub share: f64,
    /// What the running rule has yet to do.
    pending: Vec<Action>,
    pub state: S,
}

/// Why the machine hands a branch back.
pub enum Stop {
    /// It has run out of rules, in this base chain unless it was in none.
    Returned(Option<Rc<Chain>>),
    /// It has come to a verdict, a translation, or something that cannot be followed.
    At(Action),
}

/// One use of the machine.
pub trait Walk {
    type State: Clone;

    /// The branches that have yet to run. The last one is next.
    fn waiting(&mut self) -> &mut Vec<Branch<Self::State>>;

    /// Whether the branch is to do what the rule at hand says. It may leave others waiting.
    fn takes(&mut self, branch: &mut Branch<Self::State>, rule: &Rule) -> bool;

    /// The elements of a map that the branch may match.
    fn look_up(&mut self, _branch: &mut Branch<Self::State>, _map: &Lookup) -> Found {
        Found::none(Truth::No)
    }

    /// Asked before each action. If not, the branch stops there.
    fn allows(&mut self, _branch: &mut Branch<Self::State>, _action: &Action) -> bool {
        true
    }

    /// The chain that a jump leads to, or `None` to pass over it.
    fn enter(&mut self, branch: &mut Branch<Self::State>, key: Key) -> Option<Frame>;

    /// The branch has come back from a chain that it had jumped to.
    fn left(&mut self, _branch: &mut Branch<Self::State>, _chain: &Chain) {}

    /// Takes a branch that has stopped. To go on with it, the walk leaves it waiting.
    fn stopped(&mut self, _branch: Branch<Self::State>, _stop: Stop) {}
}

impl<S: Clone> Branch<S> {
    pub fn new(packet: Packet, state: S) -> Self {
        Self { packet, stack: Vec::new(), share: 1.0, pending: Vec::new(), state }
    }

    /// The chain whose rule is running.
    pub fn chain(&self) -> Option<Rc<Chain>> {
        self.stack.last().map(|frame| frame.chain.clone())
    }

    /// A copy that does these things first.
    pub fn doing<'a>(&self, actions: impl IntoIterator<Item = &'a Action>) -> Self {
        Self { pending: actions.into_iter().cloned().collect(), ..self.clone() }
    }

    /// For a rule that may or may not hold. If it only sets marks, the bits that it would change
    /// become unknown, and the result is true.
    pub fn blur_marks(&mut self, rule: &Rule) -> bool {
        if !rule.actions().all(|it| matches!(it, Action::Mark { .. } | Action::CtMark { .. })) {
            return false;
        }
        let (packet, mut marked) = (self.packet, self.packet);
        rule.actions().for_each(|action| edit(&mut marked, action));
        (self.packet.mark, self.packet.ct_mark) =
            (packet.mark.or(marked.mark), packet.ct_mark.or(marked.ct_mark));
        true
    }

    /// Prepares to take a rule that only some packets do, in a walk that meets each rule once.
    /// The rules after it are left to a waiting branch, so this one ends when it comes back.
    pub fn take_aside(&mut self, rule: &Rule, waiting: &mut Vec<Self>) {
        if rule.is_certain() {
            return;
        }
        let mut rest = self.clone();
        // The packets that return early go on in the calling chain, whatever becomes of the rest.
        let returns = rule.actions().any(|it| *it == Action::Verdict(Verdict::Return));
        if returns && self.stack.len() > 1 {
            let callers = rest.stack.len().saturating_sub(1);
            rest.stack[..callers].iter_mut().for_each(Frame::finish);
            waiting.push(self.doing(rule.actions()));
        }
        waiting.push(rest);
        self.stack.iter_mut().for_each(Frame::finish);
    }
}

/// Runs the waiting branches until none is left. After `max_steps` rules, they all stop as unknown,
/// and the result is false.
pub fn run<W: Walk>(walk: &mut W, max_steps: usize) -> bool {
    let mut steps = 0;
    while let Some(mut branch) = walk.waiting().pop() {
        let stop = loop {
            steps += 1;
            if steps > max_steps {
                break unknown("too many cases");
            }
            if let Some(stop) = step(walk, &mut branch) {
                break stop;
            }
        };
        walk.stopped(branch, stop);
    }
    steps <= max_steps
}

fn unknown(what: &str) -> Stop {
    Stop::At(Action::Unknown(what.into()))
}

/// Runs one rule, or leaves a chain that has no more.
fn step<W: Walk>(walk: &mut W, branch: &mut Branch<W::State>) -> Option<Stop> {
    if !branch.pending.is_empty() {
        let actions = std::mem::take(&mut branch.pending);
        return actions.iter().find_map(|action| act(walk, branch, action));
    }
    let Some(frame) = branch.stack.last_mut() else { return Some(Stop::Returned(None)) };
    let chain = frame.chain.clone();
    let Some(at) = frame.advance() else {
        branch.stack.pop();
        if branch.stack.is_empty() {
            return Some(Stop::Returned(Some(chain)));
        }
        walk.left(branch, &chain);
        return None;
    };
    let rule = chain.rule(at);
    if !walk.takes(branch, rule) {
        return None;
    }
    rule.actions().find_map(|action| act(walk, branch, action))
}

fn act<W: Walk>(walk: &mut W, branch: &mut Branch<W::State>, action: &Action) -> Option<Stop> {
    if !walk.allows(branch, action) {
        return Some(Stop::At(action.clone()));
    }
    match action {
        Action::Verdict(Verdict::Jump(name)) => return jump(walk, branch, name),
        Action::Verdict(Verdict::Goto(name)) => {
            branch.stack.last_mut()?.finish();
            return jump(walk, branch, name);
        }
        Action::Verdict(Verdict::Return) => branch.stack.last_mut()?.finish(),
        Action::VerdictMap(map) | Action::DnatMap(map) => return choose(walk, branch, map),
        Action::Verdict(Verdict::Continue) | Action::Remember => {}
        Action::Mark { .. } | Action::CtMark { .. } | Action::Notrack => {
            edit(&mut branch.packet, action);
        }
        _ if action.is_mere_edit() => edit(&mut branch.packet, action),
        _ => return Some(Stop::At(action.clone())),
    }
    None
}

/// Does what a rule does to the marks of a packet, and to its tracking.
fn edit(packet: &mut Packet, action: &Action) {
    let (mark, ct_mark) = (packet.mark, packet.ct_mark);
    match *action {
        Action::Mark { keep, flip } => packet.mark.change(keep, (ct_mark, 0), flip),
        Action::CtMark { .. } if !packet.is_tracked() => {}
        Action::CtMark { restores: true, keep, take, flip } => {
            packet.mark.change(keep, (ct_mark, take), flip);
        }
        Action::CtMark { keep, take, flip, .. } => packet.ct_mark.change(keep, (mark, take), flip),
        Action::Notrack => packet.state = packet.state.or(Some(ir::STATE_UNTRACKED)),
        Action::Unknown(ref name) if ["CONNMARK", "meta mark", "ct mark"].contains(&&**name) => {
            (packet.mark, packet.ct_mark) = (Mark::UNKNOWN, Mark::UNKNOWN);
        }
        _ => {}
    }
}

fn jump<W: Walk>(walk: &mut W, branch: &mut Branch<W::State>, name: &Name) -> Option<Stop> {
    if branch.stack.len() > 2 * MAX_DEPTH {
        return Some(unknown("a loop"));
    }
    let key = branch.stack.last()?.chain.key.scope.key(Kind::Chain, name.clone());
    let frame = walk.enter(branch, key)?;
    branch.stack.push(frame);
    None
}

/// Follows each element of a map that the packet may match, and last the case that it matches none.
fn choose<W: Walk>(walk: &mut W, branch: &mut Branch<W::State>, map: &Lookup) -> Option<Stop> {
    let Found { holds, elements, draws } = walk.look_up(branch, map);
    if holds == Truth::No {
        return None;
    }
    if elements.is_empty() {
        return Some(unknown("a map"));
    }
    let each = branch.share / f64::from(draws);
    if holds != Truth::Yes {
        let missed = (draws as usize).saturating_sub(elements.len());
        walk.waiting().push(Branch { share: each * missed as f64, ..branch.clone() });
    }
    for element in elements.iter().rev() {
        let pending = vec![action_of(element)];
        walk.waiting().push(Branch { share: each, pending, ..branch.clone() });
    }
    *branch = walk.waiting().pop()?;
    None
}

/// What a map's element does to a packet.
pub fn action_of(element: &Element) -> Action {
    match (&element.verdict, sets::endpoint(element)) {
        (Some(verdict), _) => Action::Verdict(verdict.clone()),
        (None, Some((address, port))) => Action::Dnat { address, port, flags: 0 },
        (None, None) => Action::Unknown("a map".into()),
    }
}
