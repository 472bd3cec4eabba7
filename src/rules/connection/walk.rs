//! Runs one connection through the chains of each hook, taking both sides of what is in doubt.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::chains::{Chain, Chains};
use super::frontends::Listed;
use super::matching::{Matcher, is_specific};
use super::packet::{End, Host, Packet, Truth};
use super::site::Site;
use crate::model::key::{Key, Kind, Name};
use crate::model::service::Frontend;
use crate::model::traffic::{Blocker, BlockerKind, Extent, Origin, Passage};
use crate::owners::{kube_proxy, neighbours};
use crate::rules::dialect::Hook;
use crate::rules::exempt::MERE_EDITS;
use crate::rules::ir::{self, Action, Element, Lookup, Verdict};
use crate::rules::view::MAX_DEPTH;
use crate::rules::{decoder_of, sets};

/// Rules that multiply their cases end as unknown.
const MAX_STEPS: usize = 50_000;
/// Statements of nftables and targets of iptables that leave a packet's way as it is.
const HARMLESS: [&str; 8] = ["exthdr", "ct", "objref", "dup", "flow_offload", "last", "CT", "TTL"];

/// How one branch ends.
pub enum Outcome {
    Answered,
    Unknown,
    Refused,
    Blocked(Blocker),
    /// It fails for a share of the connections, however the other endpoints fare.
    Lossy(Blocker),
}

#[derive(Clone)]
pub struct Frame {
    chain: Rc<Chain>,
    /// The places of the rules that may match, if not all do.
    places: Option<Rc<[usize]>>,
    next: usize,
    /// The place of the rule that is running.
    at: usize,
    /// It has made a `goto`, so no more of its rules run.
    has_left: bool,
}

/// One way that the connection can take.
#[derive(Clone)]
pub struct Branch {
    pub packet: Packet,
    pub hook: Hook,
    /// How many of the hook's base chains it has entered.
    pub entered: usize,
    pub stack: Vec<Frame>,
    pub client: End,
    pub endpoint: Option<SocketAddr>,
    pub is_reply: bool,
    pub is_masqueraded: bool,
    /// A NAT chain of this hook has translated it, so the others are skipped.
    pub is_bound: bool,
    /// It has come to kube-proxy's list of Services.
    pub is_listed: bool,
    /// What kept it from being translated, if that comes to pass.
    pub suspect: Option<Rc<Blocker>>,
    /// It has passed no test that cannot be followed.
    pub is_sure: bool,
}

pub struct Walker<'a> {
    pub site: &'a Site<'a>,
    pub chains: &'a Chains<'a>,
    pub frontend: &'a Frontend,
    pub listed: &'a Listed,
    pub origin: &'a Origin,
    /// Each with what it does first.
    pub waiting: Vec<(Branch, Vec<Action>)>,
    /// The answer so far, once a branch has got through.
    pub best: Option<Passage>,
}

impl<'a> Walker<'a> {
    pub fn new(
        site: &'a Site<'a>,
        chains: &'a Chains<'a>,
        frontend: &'a Frontend,
        listed: &'a Listed,
        origin: &'a Origin,
    ) -> Self {
        Self { site, chains, frontend, listed, origin, waiting: Vec::new(), best: None }
    }

    pub fn run(mut self) -> Passage {
        match self.start() {
            Ok(branch) => self.waiting.push((branch, Vec::new())),
            Err(Outcome::Blocked(blocker)) => return Passage::Blocked(Arc::new(blocker)),
            Err(_) => return Passage::Unknown,
        }
        let tries_every_endpoint = self.chains.has_empty_endpoints || self.may_lose_replies();
        let (mut blocker, mut steps) = (None, 0);
        while let Some((mut branch, actions)) = self.waiting.pop() {
            let mut outcome = self.act_on_all(&mut branch, actions.iter());
            while outcome.is_none() && steps < MAX_STEPS {
                (outcome, steps) = (self.step(&mut branch), steps + 1);
            }
            match outcome {
                None => return self.best.unwrap_or(Passage::Unknown),
                Some(Outcome::Lossy(cause)) if branch.is_sure => {
                    return Passage::Blocked(cause.into());
                }
                Some(Outcome::Answered) if branch.is_sure => self.best = Some(Passage::Open),
                Some(Outcome::Answered | Outcome::Unknown) => {
                    self.best = self.best.or(Some(Passage::Unknown));
                }
                Some(Outcome::Blocked(cause) | Outcome::Lossy(cause)) => {
                    blocker = blocker.or(Some(cause));
                }
                Some(Outcome::Refused) => {}
            }
            if self.best.is_some() && !tries_every_endpoint {
                break;
            }
        }
        self.best.or(blocker.map(|it| Passage::Blocked(it.into()))).unwrap_or(Passage::Refused)
    }

    /// Runs one rule, or moves on to the next chain or hook.
    fn step(&mut self, branch: &mut Branch) -> Option<Outcome> {
        let Some(frame) = branch.stack.last_mut() else { return self.next_base_chain(branch) };
        let place = match &frame.places {
            _ if frame.has_left => None,
            Some(places) => places.get(frame.next).copied(),
            None => (frame.next < frame.chain.items().len()).then_some(frame.next),
        };
        let Some(at) = place else { return self.leave(branch) };
        (frame.at, frame.next) = (at, frame.next + 1);
        let chain = frame.chain.clone();
        let rule = chain.rule(at);
        // A rule that only counts or logs.
        rule.actions().next()?;
        let holds = self.matcher(&chain, &branch.packet).matches(rule);
        let stops = |it: &Action| matches!(it, Action::Verdict(Verdict::Drop) | Action::Reject(_));
        let mut other = match holds {
            Truth::No => return None,
            Truth::Yes => return self.act_on_all(branch, rule.actions()),
            _ => branch.clone(),
        };
        if holds == Truth::ByChance {
            self.waiting.push((other, Vec::new()));
            return self.act_on_all(branch, rule.actions());
        }
        if holds == Truth::Unknown {
            other.is_sure = false;
            branch.is_sure &= rule.actions().all(|it| *it == Action::Verdict(Verdict::Accept));
        }
        // The clients that it stops cannot get through, so only the others are followed.
        if !rule.actions().any(stops) {
            self.waiting.push((other, rule.actions().cloned().collect()));
        }
        None
    }

    fn matcher<'m>(&'m self, chain: &'m Chain, packet: &'m Packet) -> Matcher<'m> {
        Matcher { site: self.site, chains: self.chains, chain, packet }
    }

    fn act_on_all<'r>(
        &mut self,
        branch: &mut Branch,
        actions: impl Iterator<Item = &'r Action>,
    ) -> Option<Outcome> {
        actions.into_iter().find_map(|action| self.act(branch, action))
    }

    fn act(&mut self, branch: &mut Branch, action: &Action) -> Option<Outcome> {
        let is_kube_proxys = branch.stack.last()?.chain.is_kube_proxys;
        match action {
            Action::Verdict(Verdict::Jump(name)) => return self.jump(branch, name),
            Action::Verdict(Verdict::Goto(name)) => {
                branch.stack.last_mut()?.has_left = true;
                return self.jump(branch, name);
            }
            Action::Verdict(Verdict::Return) => {
                self.note_bypass(branch, branch.stack.len() == 1);
                branch.stack.last_mut()?.has_left = true;
            }
            Action::Verdict(Verdict::Accept) => {
                self.note_bypass(branch, true);
                branch.stack.clear();
            }
            Action::Verdict(Verdict::Drop) | Action::Reject(_) => return Some(stopped(branch)),
            Action::VerdictMap(map) | Action::DnatMap(map) => return self.choose(branch, map),
            Action::Dnat { address, port, .. } if is_kube_proxys => {
                let port = port.unwrap_or(self.frontend.port);
                return self.translate(branch, SocketAddr::new(*address, port));
            }
            Action::Masquerade { .. } | Action::OtherNat(_) if branch.hook == Hook::Postrouting => {
                (branch.is_masqueraded, branch.is_bound) = (true, true);
                branch.packet.source.host = Host::Unknown;
                branch.stack.clear();
            }
            Action::Mark { keep, flip } => {
                let mark = if *keep == 0 { Some(0) } else { branch.packet.mark };
                branch.packet.mark = mark.map(|mark| (mark & keep) ^ flip);
            }
            Action::Notrack if branch.packet.state.is_none() => {
                branch.packet.state = Some(ir::STATE_UNTRACKED);
                branch.suspect = rule_blocker(branch, "keeps them from NAT").map(Rc::new);
            }
            Action::Unknown(name) if name == "CONNMARK" || name == "meta" => {
                branch.packet.mark = None
            }
            Action::Unknown(name)
                if MERE_EDITS.contains(&&**name) || HARMLESS.contains(&&**name) => {}
            Action::Verdict(Verdict::Continue) | Action::Remember { .. } | Action::Notrack => {}
            _ => return Some(Outcome::Unknown),
        }
        None
    }

    /// Follows each element of a map that the packet may match, and the case that it matches none.
    fn choose(&mut self, branch: &mut Branch, map: &Lookup) -> Option<Outcome> {
        let chain = branch.stack.last()?.chain.clone();
        let (holds, elements) = self.matcher(&chain, &branch.packet).look_up(map);
        if holds != Truth::No && elements.is_empty() {
            return Some(Outcome::Unknown);
        }
        let action = |element: &Element| match sets::endpoint(element, self.frontend.port) {
            Some(to) => Action::Dnat { address: to.ip(), port: Some(to.port()), flags: 0 },
            None => element.verdict.clone().map_or(Action::Unknown(String::new()), Action::Verdict),
        };
        let mut actions: Vec<_> = elements.iter().map(action).collect();
        let first = match holds {
            Truth::No => return None,
            Truth::Yes => actions.pop(),
            _ => None,
        };
        branch.is_sure &= holds != Truth::Unknown;
        self.waiting.extend(actions.into_iter().map(|action| (branch.clone(), vec![action])));
        self.act(branch, &first?)
    }

    fn jump(&mut self, branch: &mut Branch, name: &Name) -> Option<Outcome> {
        let key = branch.stack.last()?.chain.key.scope.key(Kind::Chain, name.clone());
        if branch.stack.len() > 2 * MAX_DEPTH {
            return Some(Outcome::Unknown);
        }
        // What a NetworkPolicy drops is meant to be dropped. The rest is accepted, or comes back.
        if neighbours::enforces_network_policy(&key) {
            let accepted = Branch { stack: Vec::new(), is_sure: false, ..branch.clone() };
            if !self.is_in_nat(branch) {
                self.waiting.push((accepted, Vec::new()));
            }
            return None;
        }
        branch.is_listed |= key.scope == self.listed.scope && kube_proxy::lists_services(&key);
        self.enter(branch, &key);
        None
    }

    pub fn enter(&self, branch: &mut Branch, key: &Key) {
        let (chain, places) = self.chains.enter(key, &branch.packet.destination);
        branch.stack.push(Frame { chain, places, next: 0, at: 0, has_left: false });
    }

    fn is_in_nat(&self, branch: &Branch) -> bool {
        let base_chain =
            branch.entered.checked_sub(1).and_then(|at| self.chains.hook(branch.hook).get(at));
        base_chain.is_some_and(|it| it.is_nat)
    }

    /// Ends the chain that has no more rules for the packet.
    fn leave(&mut self, branch: &mut Branch) -> Option<Outcome> {
        let Frame { chain, .. } = branch.stack.pop()?;
        let key = &chain.key;
        if branch.stack.is_empty() {
            let object =
                chain.object.as_deref().filter(|it| decoder_of(key).blocks_traffic(key, it));
            let text = || format!("the policy of {key} is to drop");
            return object
                .map(|_| Outcome::Blocked(blocker(&chain, true, Extent::General, text())));
        }
        let must_translate =
            kube_proxy::picks_endpoint(&key.name) || kube_proxy::is_endpoint_chain(key);
        let is_empty = chain.items().is_empty();
        // The chain that only marks is entered in the same way, and a Service works without it.
        let is_on_the_way = must_translate || is_empty && !key.name.as_bytes().ends_with(b"MASQ");
        if chain.is_kube_proxys && is_on_the_way && self.awaits_translation(branch) {
            let fault = if is_empty { "is empty" } else { "leads to no endpoint" };
            let cause =
                || Rc::new(blocker(&chain, true, Extent::General, format!("{key} {fault}")));
            // An empty list of node ports is no fault to a cluster IP that passes it.
            if must_translate || self.frontend.address.is_none() || kube_proxy::lists_services(key)
            {
                branch.suspect.get_or_insert_with(cause);
            }
        }
        None
    }

    fn awaits_translation(&self, branch: &Branch) -> bool {
        branch.endpoint.is_none()
            && self.is_in_nat(branch)
            && branch.stack.first().is_some_and(|it| it.chain.key.scope == self.listed.scope)
    }

    /// Remembers a rule that ends the walk through kube-proxy's NAT before it has translated.
    fn note_bypass(&self, branch: &mut Branch, leaves_hook: bool) {
        let Some(frame) = branch.stack.last().filter(|_| self.awaits_translation(branch)) else {
            return;
        };
        let is_bypass = if frame.chain.is_kube_proxys {
            frame.chain.rule(frame.at).conditions().next().is_none()
        } else {
            leaves_hook && !branch.is_listed
        };
        if is_bypass && branch.suspect.is_none() {
            branch.suspect = rule_blocker(branch, "lets them past kube-proxy's NAT").map(Rc::new);
        }
    }
}

/// kube-proxy's chain is at fault only for what it does to every packet.
fn blocker(chain: &Chain, is_unconditional: bool, extent: Extent, text: String) -> Blocker {
    let is_fault = chain.is_kube_proxys && is_unconditional;
    let kind = if is_fault { BlockerKind::ProxyFault } else { BlockerKind::Rule };
    Blocker { kind, extent, text, keys: vec![chain.key.clone()], rule: None }
}

/// Blames the rule that is running.
fn rule_blocker(branch: &Branch, effect: &str) -> Option<Blocker> {
    let Frame { chain, at, .. } = branch.stack.last()?;
    let (key, item) = (&chain.key, chain.items().get(*at)?);
    let shown = decoder_of(key).show_item(key, chain.object.as_deref()?, item);
    let is_narrow = branch.stack.iter().any(|frame| is_specific(frame.chain.rule(frame.at)));
    let extent = if is_narrow { Extent::Specific } else { Extent::General };
    let text = format!("the rule `{shown:.300}` in {key} {effect}");
    let rule = chain.rule(*at);
    let is_unconditional = rule.conditions().next().is_none() && !rule.actions().any(is_map);
    let mut blocker = blocker(chain, is_unconditional, extent, text);
    blocker.keys.extend(branch.stack.iter().rev().skip(1).map(|frame| frame.chain.key.clone()));
    Some(Blocker { rule: Some(item.hash), ..blocker })
}

fn is_map(action: &Action) -> bool {
    matches!(action, Action::VerdictMap(_))
}

fn stopped(branch: &Branch) -> Outcome {
    let is_on_purpose = branch.stack.iter().any(|frame| {
        let rule = frame.chain.rule(frame.at);
        kube_proxy::refuses_on_purpose(&frame.chain.key)
            && (rule.conditions().next().is_some() || rule.actions().any(is_map))
    });
    if is_on_purpose {
        return Outcome::Refused;
    }
    let effect = if branch.is_reply { "stops their replies" } else { "stops them" };
    rule_blocker(branch, effect).map_or(Outcome::Unknown, Outcome::Blocked)
}
