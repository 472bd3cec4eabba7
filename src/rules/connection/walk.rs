//! Runs one connection through the chains of each hook, taking both sides of what is in doubt.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use super::chains::Chains;
use super::endpoints::Endpoints;
use super::routing::Routing;
use super::targets::Target;
use crate::model::key::Key;
use crate::model::traffic::{Blocker, BlockerKind, Extent, Origin};
use crate::owners::{cni, kube_proxy, neighbours};
use crate::rules::decoder_of;
use crate::rules::dialect::Hook;
use crate::rules::ir::{self, Action, Lookup, Rule, Test, Verdict};
use crate::rules::machine::{self, Chain, Found, Frame, Matcher, Stop, Truth, Walk};
use crate::rules::machine::{End, Host, Link, Packet};
use crate::rules::site::{Site, is_of};

/// Rules that multiply their cases end as unknown.
const MAX_STEPS: usize = 50_000;

/// How one branch ends.
pub enum Outcome {
    Answered,
    Unknown,
    Refused,
    Blocked(Blocker),
    /// It fails for a share of the connections, however the other branches fare.
    Lossy(Blocker),
}

pub type Branch = machine::Branch<Progress>;

/// Which of a connection's packets is on its way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leg {
    First,
    Reply,
    /// The client's next, which meets no NAT chain and so has none of their marks.
    Later,
    /// One to or from the node that the connection relies on.
    Alone,
}

/// How far a connection has come.
#[derive(Clone)]
pub struct Progress {
    pub hook: Hook,
    /// How many of the hook's base chains it has entered.
    pub entered: usize,
    pub client: End,
    pub endpoint: Option<SocketAddr>,
    pub leg: Leg,
    /// A rule has sent it to its endpoint.
    pub is_translated: bool,
    pub masqueraded_as: Option<Host>,
    /// A NAT chain of this hook has translated it, so the others are skipped.
    pub is_bound: bool,
    /// It has come to kube-proxy's list of Services.
    pub is_listed: bool,
    /// What kept it from being translated, if that comes to pass.
    pub suspect: Option<Rc<Blocker>>,
    /// It has passed no test that cannot be followed.
    pub is_sure: bool,
}

impl Progress {
    pub fn new(hook: Hook, client: End) -> Self {
        Self {
            hook,
            entered: 0,
            client,
            endpoint: None,
            leg: Leg::First,
            is_translated: false,
            masqueraded_as: None,
            is_bound: false,
            is_listed: false,
            suspect: None,
            is_sure: true,
        }
    }
}

/// Traces one kind of client to one target.
pub struct Walker<'a> {
    pub site: &'a Site<'a>,
    pub routing: &'a Routing<'a>,
    pub chains: &'a Chains<'a>,
    pub target: &'a Target,
    pub origin: &'a Origin,
    pub waiting: Vec<Branch>,
    endpoints: Endpoints,
}

impl<'a> Walker<'a> {
    pub fn new(
        routing: &'a Routing<'a>,
        chains: &'a Chains<'a>,
        target: &'a Target,
        origin: &'a Origin,
    ) -> Self {
        let (waiting, endpoints) = Default::default();
        Self { site: routing.site, routing, chains, target, origin, waiting, endpoints }
    }

    pub fn run(mut self) -> Endpoints {
        match self.start() {
            Ok(branch) => return self.run_from(branch),
            Err(outcome) => self.endpoints.note(None, outcome, true),
        }
        self.endpoints
    }

    pub fn run_from(mut self, branch: Branch) -> Endpoints {
        self.waiting.push(branch);
        machine::run(&mut self, MAX_STEPS);
        self.endpoints
    }

    /// Whether it is this chain's job to send the connection to an endpoint.
    fn translates(&self, chain: &Chain) -> bool {
        if self.target.path.is_some() {
            cni::is_portmaps(&chain.key)
        } else {
            chain.is_kube_proxys()
        }
    }

    /// Does what ends a base chain. `None` if the connection goes on to the next.
    fn end_base_chain(&self, branch: &mut Branch, stop: Stop) -> Option<Outcome> {
        let action = match stop {
            Stop::Returned(chain) => return policy_blocker(&*chain?).map(Outcome::Blocked),
            Stop::At(action) => action,
        };
        match action {
            Action::Verdict(Verdict::Accept) => self.note_bypass(branch, true),
            Action::Verdict(Verdict::Drop) | Action::Reject(_) => return Some(stopped(branch)),
            Action::Dnat { address, port, .. } if self.translates(&*branch.chain()?) => {
                let port = port.unwrap_or(self.target.frontend.port);
                self.translate(branch, SocketAddr::new(address, port));
            }
            Action::Masquerade { .. } | Action::OtherNat(_)
                if branch.state.hook == Hook::Postrouting =>
            {
                let host = self
                    .masqueraded_source(&branch.packet, &action)
                    .map_or(Host::Unknown, Host::Known);
                (branch.state.masqueraded_as, branch.state.is_bound) = (Some(host), true);
                branch.packet.source.host = host;
            }
            _ => return Some(Outcome::Unknown),
        }
        branch.stack.clear();
        None
    }

    /// The address that masquerading gives, if the link has only one to choose from.
    fn masqueraded_source(&self, packet: &Packet, action: &Action) -> Option<IpAddr> {
        let (Action::Masquerade { .. }, Link::Known(index)) = (action, packet.destination.link)
        else {
            return None;
        };
        let addresses = self.site.link(index)?.addresses.iter();
        let mut addresses = addresses.filter(|&&it| is_of(packet.family, it));
        addresses.next().filter(|_| addresses.next().is_none()).copied()
    }

    fn matcher<'m>(&'m self, branch: &'m Branch) -> Option<Matcher<'m>> {
        let (chain, packet) = (&*branch.stack.last()?.chain, &branch.packet);
        Some(Matcher { site: Some(self.site), sets: self.chains, chain, packet })
    }

    fn is_in_nat(&self, branch: &Branch) -> bool {
        let base_chain = branch
            .state
            .entered
            .checked_sub(1)
            .and_then(|at| self.chains.hook(branch.state.hook).get(at));
        base_chain.is_some_and(|it| it.is_nat)
    }

    fn awaits_translation(&self, branch: &Branch) -> bool {
        branch.state.endpoint.is_none()
            && self.target.path.is_none()
            && self.is_in_nat(branch)
            && branch.stack.first().is_some_and(|it| it.chain.key.scope == self.target.listed.scope)
    }

    /// Remembers a rule that ends the walk through kube-proxy's NAT before it has translated.
    fn note_bypass(&self, branch: &mut Branch, leaves_hook: bool) {
        let Some(frame) = branch.stack.last().filter(|_| self.awaits_translation(branch)) else {
            return;
        };
        let is_bypass = if frame.chain.is_kube_proxys() {
            frame.rule().conditions().next().is_none()
        } else {
            leaves_hook && !branch.state.is_listed
        };
        if is_bypass && branch.state.suspect.is_none() {
            branch.state.suspect =
                rule_blocker(branch, "lets them past kube-proxy's NAT").map(Rc::new);
        }
    }
}

impl Walk for Walker<'_> {
    type State = Progress;

    fn waiting(&mut self) -> &mut Vec<Branch> {
        &mut self.waiting
    }

    fn takes(&mut self, branch: &mut Branch, rule: &Rule) -> bool {
        // A rule that only counts or logs.
        if rule.actions().next().is_none() {
            return false;
        }
        let holds = self.matcher(branch).map_or(Truth::No, |it| it.matches(rule));
        match holds {
            Truth::No | Truth::Yes => {}
            Truth::Unknown if branch.blur_marks(rule) => {}
            Truth::ByChance => self.waiting.push(branch.clone()),
            Truth::Unknown | Truth::ForSomeClients => {
                let mut taken = branch.doing(rule.actions());
                if holds == Truth::Unknown {
                    taken.state.is_sure = false;
                    branch.state.is_sure &=
                        rule.actions().all(|it| *it == Action::Verdict(Verdict::Accept));
                }
                // The clients that it stops cannot get through, so only the others are followed.
                if !rule.actions().any(Action::stops) {
                    self.waiting.push(taken);
                }
            }
        }
        holds >= Truth::ByChance
    }

    fn look_up(&mut self, branch: &mut Branch, map: &Lookup) -> Found {
        let found = self.matcher(branch).map_or(Found::none(Truth::No), |it| it.look_up(map));
        branch.state.is_sure &= found.holds != Truth::Unknown;
        found
    }

    fn allows(&mut self, branch: &mut Branch, action: &Action) -> bool {
        match action {
            Action::Verdict(Verdict::Return) => self.note_bypass(branch, branch.stack.len() == 1),
            Action::Notrack if branch.packet.state.is_none() => {
                branch.state.suspect = rule_blocker(branch, "keeps them from NAT").map(Rc::new);
            }
            _ => {}
        }
        true
    }

    fn enter(&mut self, branch: &mut Branch, key: Key) -> Option<Frame> {
        // What a NetworkPolicy drops is meant to be dropped. The rest is accepted, or comes back.
        if neighbours::enforces_network_policy(&key) {
            if !self.is_in_nat(branch) {
                let mut accepted = branch.doing(&[Action::Verdict(Verdict::Accept)]);
                accepted.state.is_sure = false;
                self.waiting.push(accepted);
            }
            return None;
        }
        branch.state.is_listed |=
            key.scope == self.target.listed.scope && kube_proxy::lists_services(&key);
        Some(self.chains.enter(&key, &branch.packet.destination))
    }

    /// Remembers a chain of kube-proxy's that should have translated the connection.
    fn left(&mut self, branch: &mut Branch, chain: &Chain) {
        let key = &chain.key;
        let must_translate =
            kube_proxy::picks_endpoint(&key.name) || kube_proxy::is_endpoint_chain(key);
        // The chain that only marks is entered in the same way, and a Service works without it.
        // An empty list of node ports is no fault to a cluster IP that passes it.
        let is_empty_list = chain.is_empty()
            && !key.name.as_bytes().ends_with(b"MASQ")
            && (self.target.frontend.address.is_none() || kube_proxy::lists_services(key));
        if (must_translate || is_empty_list)
            && branch.state.suspect.is_none()
            && chain.is_kube_proxys()
            && self.awaits_translation(branch)
        {
            let fault = if chain.is_empty() { "is empty" } else { "leads to no endpoint" };
            let cause = blocker(chain, true, Extent::General, format!("{key} {fault}"));
            branch.state.suspect = Some(cause.into());
        }
    }

    fn stopped(&mut self, mut branch: Branch, stop: Stop) {
        let outcome =
            self.end_base_chain(&mut branch, stop).or_else(|| self.next_base_chain(&mut branch));
        let Progress { endpoint, is_sure, .. } = branch.state;
        if let Some(outcome) = outcome {
            self.endpoints.note(endpoint, outcome, is_sure);
        } else if self.endpoints.needs(endpoint, is_sure) || self.may_lose_replies() {
            self.waiting.push(branch);
        }
    }
}

fn policy_blocker(chain: &Chain) -> Option<Blocker> {
    let key = &chain.key;
    let drops = decoder_of(key).blocks_traffic(key, chain.object.as_deref()?);
    drops.then(|| blocker(chain, true, Extent::General, format!("the policy of {key} is to drop")))
}

/// kube-proxy's chain is at fault only for what it does to every packet.
fn blocker(chain: &Chain, is_unconditional: bool, extent: Extent, text: String) -> Blocker {
    let is_fault = chain.is_kube_proxys() && is_unconditional;
    let kind = if is_fault { BlockerKind::ProxyFault } else { BlockerKind::Rule };
    Blocker { kind, extent, text, keys: vec![chain.key.clone()], rule: None }
}

/// Blames the rule that is running.
fn rule_blocker(branch: &Branch, effect: &str) -> Option<Blocker> {
    let Frame { chain, at, .. } = branch.stack.last()?;
    let (key, item) = (&chain.key, chain.items().get(*at)?);
    let shown = decoder_of(key).show_item(key, chain.object.as_deref()?, item);
    let is_narrow = branch.stack.iter().any(|frame| is_specific(frame.rule()));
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
        let rule = frame.rule();
        kube_proxy::refuses_on_purpose(&frame.chain.key)
            && (rule.conditions().next().is_some() || rule.actions().any(is_map))
    });
    if is_on_purpose {
        return Outcome::Refused;
    }
    let effect = if branch.state.leg == Leg::Reply { "stops their replies" } else { "stops them" };
    rule_blocker(branch, effect).map_or(Outcome::Unknown, Outcome::Blocked)
}

/// Whether a rule picks out certain Services or pods: by a host's address, or by a port.
fn is_specific(rule: &Rule) -> bool {
    rule.conditions().filter(|it| !it.negated).any(|condition| match &condition.test {
        Test::Address(_, nets) => nets.iter().all(|net| net.prefix_len() == net.max_prefix_len()),
        Test::Port(..) | Test::Ipset { .. } => true,
        Test::Member(lookup) => !lookup.key.contains(&ir::Field::State),
        _ => false,
    })
}
