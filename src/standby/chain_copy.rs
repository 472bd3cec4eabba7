//! Copies the rules that share a chain with kube-proxy's jump, rule by rule. No I/O.
//!
//! An owner's DNAT, masquerading and marks are copied as they are. Any other rule that accepts or
//! translates a packet becomes an exemption: the standby leaves that packet alone. Where a match
//! cannot be copied, the standby leaves more packets alone, never fewer.

use std::net::SocketAddr;

use super::expr::{self, Builder};
use super::layout;
use crate::model::key::{Family, Key, Kind, Name};
use crate::model::object::{Item, Object};
use crate::model::service::Frontend;
use crate::owners::is_kube_proxys;
use crate::rules::dispatch::matched;
use crate::rules::ir::{Action, Condition, Field, Lookup, Rule, Set, Test, Verdict};
use crate::rules::view::MAX_DEPTH;
use crate::rules::{dialect_of, sets};
use crate::wire::nftables::uapi::{NF_ACCEPT, NFT_RETURN};

const MAX_READ_RULES: usize = 4096;
/// How many rules a list of addresses or ports may be spread over.
const MAX_ALTERNATIVES: usize = 64;

/// A rule to copy.
#[derive(Clone)]
pub struct SourceRule {
    pub item: Item,
    /// nfmend would restore it, so the standby may do what it does.
    pub is_owned: bool,
}

/// The copy of a run of rules.
#[derive(Clone, Default)]
pub struct CopiedRules {
    pub items: Vec<Item>,
    /// The chains that `items` lead to.
    pub chains: Vec<(String, Object)>,
    /// The ports that it translates, each with where to.
    pub routes: Vec<(Frontend, SocketAddr)>,
    /// It translates or marks, and does not only exempt.
    pub acts: bool,
    /// No packet gets past it.
    pub is_shut: bool,
    /// A chain with an exemption that had to be widened.
    pub widened: Option<Key>,
    /// A chain with an owner's rule whose work is not done.
    pub left_out: Option<Key>,
    /// Some of `items` return to the calling chain.
    returns: usize,
}

impl CopiedRules {
    /// What stands for rules that are too many to copy.
    pub fn shut(family: Family, chain: &Key) -> Self {
        let items = vec![Builder::when(family, &[]).verdict(NF_ACCEPT).item()];
        let (widened, left_out) = (Some(chain.clone()), Some(chain.clone()));
        Self { items, is_shut: true, widened, left_out, ..Self::default() }
    }

    pub fn append(&mut self, next: Self) {
        self.items.extend(next.items);
        self.chains.extend(next.chains);
        self.routes.extend(next.routes);
        self.acts |= next.acts;
        self.is_shut |= next.is_shut && self.returns == 0;
        self.widened = self.widened.take().or(next.widened);
        self.left_out = self.left_out.take().or(next.left_out);
        self.returns += next.returns;
    }

    /// How many rules it has, in all its chains.
    pub fn size(&self) -> usize {
        self.items.len() + self.chains.iter().map(|(_, chain)| chain.items.len()).sum::<usize>()
    }
}

/// Where a rule stands.
#[derive(Clone, Copy)]
struct Place<'a> {
    chain: &'a Key,
    /// 0 in the base chain.
    depth: usize,
    /// In another table than kube-proxy's jump, where only a translation keeps a packet from it.
    is_elsewhere: bool,
    /// The same packets come here in the copy as in the real rules. If not, more do.
    is_exact: bool,
}

/// A rule's matches, as far as they can be copied.
struct Matches {
    family: Family,
    alternatives: Vec<Vec<Condition>>,
    is_exact: bool,
}

impl Matches {
    fn of(family: Family, rule: &Rule) -> Self {
        let mut known = Vec::new();
        let mut is_exact = true;
        for condition in rule.conditions() {
            match condition.test {
                Test::Family(wanted) if (wanted == family) == condition.negated => {
                    return Self { family, alternatives: Vec::new(), is_exact: true };
                }
                Test::Family(_) => {}
                _ if expr::can_test(condition) => known.push(condition.clone()),
                _ => match as_list(&condition.test) {
                    Some(test) => known.push(Condition { test, negated: condition.negated }),
                    None => is_exact = false,
                },
            }
        }
        let spread = expr::alternatives(&known, MAX_ALTERNATIVES);
        is_exact &= spread.is_some();
        Self { family, alternatives: spread.unwrap_or_else(|| vec![Vec::new()]), is_exact }
    }

    fn is_always(&self) -> bool {
        self.alternatives.iter().any(Vec::is_empty)
    }

    fn then(&self, action: impl Fn(Builder) -> Builder) -> CopiedRules {
        let rules = self.alternatives.iter().map(|when| action(Builder::when(self.family, when)));
        CopiedRules { items: rules.map(Builder::item).collect(), ..CopiedRules::default() }
    }

    fn exempt(&self, chain: &Key, is_exact: bool) -> CopiedRules {
        let widened = (!is_exact && !self.alternatives.is_empty()).then(|| chain.clone());
        CopiedRules { is_shut: self.is_always(), widened, ..self.then(|it| it.verdict(NF_ACCEPT)) }
    }
}

/// A lookup in a rule's own set of addresses or ports, as a test that can be copied.
fn as_list(test: &Test) -> Option<Test> {
    let Test::Member(Lookup { key, set: Set::Inline(elements) }) = test else { return None };
    match key[..] {
        [Field::Address { side, .. }] => {
            Some(Test::Address(side, sets::field_networks(key, 0, elements)))
        }
        [Field::Port(side)] => {
            let ranges = elements.iter().map(|element| match element.bounds(key, 0) {
                (&[a, b], &[c, d]) => {
                    Some((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
                }
                _ => None,
            });
            Some(Test::Port(side, ranges.collect::<Option<_>>()?))
        }
        _ => None,
    }
}

/// Copies one base chain, and the chains behind it.
pub struct Copier<'a> {
    family: Family,
    read_chain: &'a mut dyn FnMut(&Key) -> Vec<SourceRule>,
    read_rules: usize,
}

impl<'a> Copier<'a> {
    pub fn new(family: Family, read_chain: &'a mut dyn FnMut(&Key) -> Vec<SourceRule>) -> Self {
        Self { family, read_chain, read_rules: 0 }
    }

    /// The copy of one rule of the base chain.
    pub fn base_rule(&mut self, chain: &Key, source: &SourceRule) -> CopiedRules {
        self.rule(&mut Place { chain, depth: 0, is_elsewhere: false, is_exact: true }, source)
    }

    /// Exempts what another table's base chain translates before kube-proxy's rules can.
    pub fn diversions(&mut self, chain: &Key) -> CopiedRules {
        let always = Matches::of(self.family, &Rule::default());
        let place = Place { chain, depth: 0, is_elsewhere: true, is_exact: true };
        self.jump(place, &always, &chain.name)
    }

    fn rule(&mut self, place: &mut Place<'_>, source: &SourceRule) -> CopiedRules {
        let (chain, family) = (place.chain, self.family);
        self.read_rules += 1;
        if self.read_rules > MAX_READ_RULES || place.depth > MAX_DEPTH {
            return CopiedRules::shut(family, chain);
        }
        let rule = dialect_of(chain).rule(chain, &source.item);
        let matches = Matches::of(family, &rule);
        let mut copy = CopiedRules::default();
        for action in rule.actions() {
            if let Action::Verdict(verdict) = action {
                copy.append(self.verdict(place, &matches, verdict));
                continue;
            }
            if place.is_elsewhere && source.is_owned {
                continue;
            }
            let is_exact = place.is_exact && matches.is_exact;
            match carry(&rule, &matches, action).filter(|_| source.is_owned && is_exact) {
                Some(carried) => copy.append(CopiedRules { acts: true, ..carried }),
                None => copy.append(CopiedRules {
                    left_out: source.is_owned.then(|| chain.clone()),
                    ..stand_aside(chain, &matches, action, is_exact)
                }),
            }
        }
        copy
    }

    fn verdict(&mut self, place: &mut Place<'_>, matches: &Matches, to: &Verdict) -> CopiedRules {
        let is_exact = place.is_exact && matches.is_exact;
        let mut copy = match to.chain() {
            Some(name) => self.jump(Place { is_exact, ..*place }, matches, name),
            None => CopiedRules::default(),
        };
        let returns = matches!(to, Verdict::Accept | Verdict::Return | Verdict::Goto(_));
        if *to == Verdict::Accept && !place.is_elsewhere || returns && place.depth == 0 {
            copy.append(matches.exempt(place.chain, is_exact));
        } else if returns && matches.is_exact {
            let rules = matches.then(|it| it.verdict(NFT_RETURN));
            copy.append(CopiedRules { returns: rules.items.len(), ..rules });
        } else if returns {
            place.is_exact = false;
        }
        copy
    }

    fn jump(&mut self, from: Place<'_>, matches: &Matches, name: &Name) -> CopiedRules {
        let chain = &from.chain.scope.key(Kind::Chain, name.clone());
        let mut inside = CopiedRules::default();
        if is_kube_proxys(chain) || matches.alternatives.is_empty() {
            return inside;
        }
        let mut place = Place { chain, depth: from.depth + 1, ..from };
        for source in (self.read_chain)(chain) {
            inside.append(self.rule(&mut place, &source));
            if inside.is_shut || self.read_rules > MAX_READ_RULES {
                break;
            }
        }
        if inside.items.len() == inside.returns {
            return CopiedRules { left_out: inside.left_out, ..CopiedRules::default() };
        }
        let items = std::mem::take(&mut inside.items);
        let name = layout::name_for("shared", Vec::from_iter(items.iter().map(|item| item.hash)));
        let jumps = matches.then(|it| it.jump(&name)).items;
        inside.chains.push((name, Object { items, ..Object::default() }));
        let is_shut = inside.is_shut && matches.is_always();
        CopiedRules { items: jumps, is_shut, returns: 0, ..inside }
    }
}

/// The rule with its own action, if the standby can do that.
fn carry(rule: &Rule, matches: &Matches, action: &Action) -> Option<CopiedRules> {
    match *action {
        Action::Masquerade { flags } => Some(matches.then(|it| it.masquerade(flags))),
        // The real rule may have run already, so one that flips a bit would undo it.
        Action::Mark { keep, flip } if keep & flip == 0 => {
            Some(matches.then(|it| it.mark(keep, flip)))
        }
        Action::Dnat { address, port, flags } => {
            let route = matched(matches.family, rule).map(|frontend| {
                (frontend, SocketAddr::new(address, port.unwrap_or(frontend.port)))
            });
            let routes = Vec::from_iter(route);
            Some(CopiedRules { routes, ..matches.then(|it| it.dnat(address, port, flags)) })
        }
        _ => None,
    }
}

/// What the standby does in place of an action that it does not carry out.
fn stand_aside(chain: &Key, matches: &Matches, action: &Action, is_exact: bool) -> CopiedRules {
    match action {
        Action::Dnat { .. } | Action::OtherNat(_) => matches.exempt(chain, is_exact),
        _ if action.is_mere_edit() => CopiedRules::default(),
        Action::Unknown(_) | Action::VerdictMap(_) | Action::DnatMap(_) => {
            matches.exempt(chain, false)
        }
        // Masquerading needs no exemption, since a later rule could only masquerade too.
        _ => CopiedRules::default(),
    }
}
