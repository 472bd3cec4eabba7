//! The traffic that other people's rules accept or divert ahead of kube-proxy's jump in a shared chain.

use super::ir::{Action, Condition, Rule, Verdict};
use super::machine::{self, Frame, Packet, Stop, Walk};
use super::view::View;
use crate::model::key::Key;
use crate::owners::is_kube_proxys;

/// Beyond these, everything is taken to be exempt.
const MAX_EXEMPTIONS: usize = 256;
const MAX_STEPS: usize = 16_384;

/// Traffic that a foreign rule keeps from kube-proxy's jump.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exemption {
    pub when: Vec<Condition>,
    /// The chain that holds the rule.
    pub chain: Key,
    /// If not, `when` holds for more traffic than is exempt; never for less.
    pub exact: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exemptions {
    pub found: Vec<Exemption>,
    /// The chains that they depend on.
    pub read: Vec<Key>,
}

type Branch = machine::Branch<()>;

struct Finder<'a> {
    view: &'a View<'a>,
    /// How many rules of the base chain count.
    count: usize,
    all: Exemptions,
    waiting: Vec<Branch>,
}

/// Reads the first `count` rules of a base chain.
pub fn exemptions(view: &View<'_>, entry: &Key, count: usize) -> Exemptions {
    let mut start = Branch::new(Packet::any(entry.scope.family), ());
    start.stack.push(Frame::new(view.chain(entry)));
    let all = Exemptions { found: Vec::new(), read: vec![entry.clone()] };
    let mut finder = Finder { view, count, all, waiting: vec![start] };
    if !machine::run(&mut finder, MAX_STEPS) || finder.all.found.len() > MAX_EXEMPTIONS {
        finder.all.found = vec![Exemption { when: Vec::new(), chain: entry.clone(), exact: false }];
    }
    finder.all
}

fn leaves_chain(action: &Action) -> bool {
    matches!(action, Action::Verdict(Verdict::Return | Verdict::Goto(_)))
}

impl Walk for Finder<'_> {
    type State = ();

    fn waiting(&mut self) -> &mut Vec<Branch> {
        &mut self.waiting
    }

    fn takes(&mut self, branch: &mut Branch, rule: &Rule) -> bool {
        let is_ahead = branch.stack.first().is_some_and(|base| base.at < self.count);
        if is_ahead {
            branch.take_aside(rule, &mut self.waiting);
        }
        is_ahead
    }

    /// To leave the base chain is to leave the hook.
    fn allows(&mut self, branch: &mut Branch, action: &Action) -> bool {
        action.map().is_none() && !(branch.stack.len() == 1 && leaves_chain(action))
    }

    fn enter(&mut self, _branch: &mut Branch, key: Key) -> Option<Frame> {
        let frame = (!is_kube_proxys(&key)).then(|| Frame::new(self.view.chain(&key)))?;
        self.all.read.push(key);
        Some(frame)
    }

    fn stopped(&mut self, branch: Branch, stop: Stop) {
        let (Stop::At(action), Some(chain)) = (stop, branch.chain()) else { return };
        // To masquerade is what kube-proxy's chain would do too.
        if action.stops() || matches!(action, Action::Masquerade { .. }) {
            return;
        }
        let when = branch.stack.iter().flat_map(|it| it.rule().conditions()).cloned().collect();
        // `when` does not exclude the packets that have left a chain by an earlier rule.
        let earlier = branch.stack[1..].iter().flat_map(|it| it.chain.rules().take(it.at));
        let exact = !earlier.flat_map(Rule::actions).any(leaves_chain)
            && action.map().is_none()
            && !matches!(action, Action::Unknown(_));
        self.all.found.push(Exemption { when, chain: chain.key.clone(), exact });
    }
}
